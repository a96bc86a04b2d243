"""The graph of a transformed model is what runs: fx's passes work on it, or refuse and change nothing."""

import copy
import functools
import gc
import io
import operator
import pickle
import random
import weakref
from dataclasses import replace

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.shape_prop import ShapeProp
from torch.fx.passes.split_module import split_module
from torch.fx.passes.tools_common import legalize_graph

import fxmem
from fxmem.errors import InputError, RewriteError
from fxmem.recipes import Region
from fxmem.rewrite import apply
from tests.random_models import assert_trains_alike, call
from tests.rewrite import architectures
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, held_bytes, look, random_regions, span

X = batches(1, size=64)[0]
CALLS = ("call_function", "call_method")


class Net(Stack):
    """Some of what it does has no result that it uses."""

    def __init__(self):
        super().__init__()
        self.statistics, self.spare, self.gain = nn.BatchNorm1d(8), nn.Linear(8, 8), 2.0

    def forward(self, x):
        x = self.embed(x)
        self.statistics(x)
        torch.rand_like(x)
        x = x * self.gain if x.shape[1] == 8 else x
        x.add_(1)
        for block in self.blocks:
            x = block(x)
        return self.head(torch.relu(x))


class Untraceable(Net):
    def forward(self, x, scale=1.0, *, shift=None, **more):
        y = super().forward(x) * scale + (shift or 0) + sum(more.values())
        return y if y.sum() > -1e9 else -y


def rewritten(make=Net, dtype=None, whole=False):
    """Return a model with a whole block, part of a block and, if it traces, a span as regions; and a copy."""
    torch.manual_seed(0)
    model = make()
    found = look(model, X, dtype)
    regions = [Region("blocks.0"), Region("blocks.2", span(found.graphs["blocks.2"], "act", "down"))]
    if "" in found.graphs:
        regions.append(Region("", span(found.graphs[""], "blocks.0", "blocks.1")))
    reference, recipe = copy.deepcopy(model), found.recipe(regions)
    lean = apply(model, replace(recipe, regions=(*regions, Region(""))) if whole else recipe, linked=True)
    lean.plan = "a plan"
    return lean, apply(reference, found.recipe([])) if dtype else reference


KINDS = {
    "traced": rewritten,
    "traced with casts": functools.partial(rewritten, dtype=torch.bfloat16),
    "one region": functools.partial(rewritten, whole=True),
    "untraceable": functools.partial(rewritten, Untraceable),
    "untraceable with casts": functools.partial(rewritten, Untraceable, torch.bfloat16),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def seeded(function, /, *args, **kwargs):
    torch.manual_seed(3)
    return function(*args, **kwargs)


def clean_up(model):
    for _, graph in model.named_graphs():
        graph.lint()
        assert not graph.eliminate_dead_code()
    model.delete_all_unused_submodules()
    model.recompile()


def insert_after(node, function, *args):
    with node.graph.inserting_after(node):
        new = node.graph.call_function(function, (node, *args))
    node.replace_all_uses_with(new, lambda user: user is not new)


def result_of(graph):
    return graph.find_nodes(op="output")[0].args[0]


def doubled(model):
    insert_after(result_of(model.graph), operator.mul, 2)
    model.recompile()
    return model


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def calling(graph, target):
    return next(node for node in graph.nodes if node.target == target)


def double_first(output):
    return 2 * (output.loss if hasattr(output, "loss") else output)


@pytest.mark.parametrize("make", [architectures.resnet, architectures.vit, architectures.llama])
@pytest.mark.slow(after=1)
def test_a_planned_architecture_takes_passes_and_edits(make):
    model, inputs = make()
    if make is architectures.llama:
        inputs = {name: tensor.clone() for name, tensor in architectures.tokens(8, 32).items()}
    else:
        inputs = architectures.images(16)
    reference = copy.deepcopy(model)
    if make is architectures.llama:
        reference.config.use_cache = False
    lean = fxmem.transform(model, inputs, budget="min", device="cpu", optimizer=None)
    plan, held = lean.plan, held_bytes(copy.deepcopy(lean), inputs)
    assert held < held_bytes(copy.deepcopy(reference), inputs) / 2
    assert len(lean.graph.find_nodes(op="call_module")) >= 1 and "call_forward" not in lean.code

    clean_up(lean)
    assert lean.plan is plan and held_bytes(copy.deepcopy(lean), inputs) == held
    assert_trains_alike(lean, reference, [inputs] * 2)

    tensors = inputs.values() if isinstance(inputs, dict) else [inputs]
    expected, interpreted = seeded(call, lean, inputs), seeded(fx.Interpreter(lean).run, *tensors)
    if make is architectures.llama:
        assert type(interpreted) is type(expected) and list(interpreted) == list(expected)
        assert torch.equal(interpreted.logits, expected.logits)
    assert torch.equal(double_first(interpreted), double_first(expected))

    insert_after(result_of(lean.graph), double_first)
    lean.recompile()
    assert torch.equal(seeded(call, lean, inputs), double_first(expected)) and lean.plan is None
    with torch.no_grad():
        torch.testing.assert_close(seeded(call, lean, inputs), double_first(expected))
    assert held_bytes(lean, inputs) < 1.1 * held
    with torch.no_grad():
        torch.testing.assert_close(call(lean.eval(), inputs), double_first(call(model.eval(), inputs)))


@pytest.mark.parametrize("make", [architectures.resnet, architectures.vit, architectures.llama])
def test_an_architecture_with_no_example_input_takes_passes_and_edits(make):
    model, inputs = make()
    reference, lean = copy.deepcopy(model), fxmem.transform(model)
    if make is architectures.llama:
        reference.config.use_cache = False
    assert ("call_forward" in lean.code) == (make is not architectures.resnet)
    clean_up(lean)
    assert_trains_alike(lean, reference, [inputs])
    assert held_bytes(lean, inputs) < 0.55 * held_bytes(reference, inputs)

    x = inputs["input_ids"] if isinstance(inputs, dict) else inputs
    expected = seeded(lean, x)[0]
    assert torch.equal(seeded(fx.Interpreter(lean).run, x)[0], expected)
    insert_after(result_of(lean.graph), operator.getitem, 0)
    assert torch.equal(seeded(doubled(lean), x), 2 * expected)


@every_kind
def test_passes_that_edit_nothing_lose_nothing(kind):
    lean, reference = KINDS[kind]()
    held, code = held_bytes(copy.deepcopy(lean), X), lean.code
    clean_up(lean)
    ShapeProp(copy.deepcopy(lean)).propagate(X)
    lean.graph = lean.graph
    assert (lean.plan, lean.code) == ("a plan", code)
    assert (
        held_bytes(pickle.loads(pickle.dumps(lean)), X)
        == held
        < held_bytes(copy.deepcopy(reference), X) * 2 / 3
    )
    assert_trains_alike(lean, reference, batches())
    lean.gain = reference.gain = 3.0  # fails a guard
    assert_trains_alike(lean, reference, batches())


@every_kind
def test_the_interpreter_gives_the_forwards_output_and_gradients(kind):
    lean, _ = KINDS[kind]()
    outputs = [seeded(run, X) for run in (lean, fx.Interpreter(lean).run)]
    gradients = [torch.autograd.grad(output.sum(), lean.embed.weight) for output in outputs]
    assert torch.equal(*outputs) and torch.equal(gradients[0][0], gradients[1][0])
    assert held_bytes_of(lambda x: fx.Interpreter(lean).run(x), lean) == held_bytes(lean, X)


def held_bytes_of(function, model):
    caller = nn.Module()
    caller.model, caller.forward = model, function
    return held_bytes(caller, X)


@every_kind
def test_an_edit_runs_in_every_call_and_every_copy(kind):
    lean, reference = KINDS[kind]()
    held = held_bytes(lean, X)
    insert_after(result_of(lean.graph), operator.mul, 2)
    assert torch.equal(seeded(lean, X), seeded(reference, X)) and " * 2\n" not in lean.code
    lean.recompile()
    assert lean.plan is None and "* 2;" in lean.code and held_bytes(lean, X) == held
    for model in (lean, copy.deepcopy(lean), copy.copy(lean), saved(saved(lean))):
        assert torch.equal(seeded(model, x=X[:5]), 2 * seeded(reference, X[:5]))
        with torch.no_grad():
            assert torch.equal(seeded(model, X), 2 * seeded(reference, X))
    twin = doubled(copy.deepcopy(lean))
    assert torch.equal(twin.eval()(X), 2 * lean.eval()(X))


def test_an_edited_call_of_the_own_forward_takes_all_of_its_arguments():
    lean, reference = rewritten(Untraceable)
    assert lean.code.startswith("# The forward has no traced graph")
    keywords = {"shift": 1.0, "other": 2.0}
    assert torch.equal(seeded(doubled(lean), X, 3.0, **keywords), 2 * seeded(reference, X, 3.0, **keywords))


@every_kind
@pytest.mark.slow(after=1)
def test_an_edit_inside_a_region_reaches_that_module_alone_and_is_recomputed(kind):
    lean, reference = KINDS[kind]()
    held = held_bytes(copy.deepcopy(lean), X)
    insert_after(calling(dict(lean.named_graphs())["blocks.2:checkpoint_2_5"], "act"), torch.sin)
    lean.recompile()
    reference.blocks[2].act.register_forward_hook(lambda _, __, output: output.sin())
    assert lean.plan is None and "torch.sin" in lean.code and held_bytes(copy.deepcopy(lean), X) == held
    assert_trains_alike(lean, reference, batches())
    with torch.no_grad():
        assert torch.equal(seeded(lean, X), seeded(reference, X))
    loaded, part = saved(lean), saved(lean.blocks[2])
    assert torch.equal(seeded(part, X), seeded(reference.blocks[2], X)) and loaded.code == lean.code
    assert_trains_alike(loaded, reference, batches())


def test_identical_blocks_are_edited_one_by_one():
    model = Stack()
    found = look(model, X)
    lean = apply(model, found.recipe([Region(path, (1, 4)) for path in found.blocks]))
    insert_after(result_of(dict(lean.named_graphs())["blocks.1"]), operator.neg)
    lean.recompile()
    for index, sign in enumerate((1, -1, 1)):
        assert torch.equal(seeded(lean.blocks[index], X), sign * seeded(model.blocks[index], X))


def test_a_module_and_a_function_added_to_a_region_keep_their_state_once():
    lean, _ = rewritten()
    calls = [0]

    def counted(x):
        calls[0] += 1
        return x * calls[0]

    (body,) = (node.target.graph for node in lean.graph.nodes if hasattr(node.target, "graph"))
    first = calling(body, "blocks.0")
    assert lean.add_submodule("norm", nn.BatchNorm1d(8))
    with body.inserting_before(first):
        first.args = (body.call_function(counted, (body.call_module("norm", first.args),)),)
    lean.recompile()
    lean(X).sum().backward()
    assert calls == [1] and lean.norm.num_batches_tracked == 1 and lean.norm.weight.grad is not None
    fx.Interpreter(lean).run(X)
    assert calls == [2]


@pytest.mark.parametrize("seed", range(5))
def test_an_edit_at_any_node_of_any_regions_equals_a_hook(seed):
    rng, model = random.Random(seed), Stack()
    found, reference = look(model, X), copy.deepcopy(model)
    lean = apply(model, found.recipe(random_regions(found, rng)))
    nodes = [
        (f"{name.partition(':')[0]}.{node.target}".lstrip("."), node)
        for name, graph in lean.named_graphs()
        for node in graph.find_nodes(op="call_module")
    ]
    for path, node in rng.sample(nodes, 2):
        insert_after(node, torch.tanh)
        reference.get_submodule(path).register_forward_hook(lambda _, __, output: output.tanh())
    clean_up(lean)
    assert_trains_alike(copy.deepcopy(lean), reference, batches(2))


def test_an_edited_graph_raises_where_the_forward_would_have_fallen_back():
    lean, _ = rewritten()
    doubled(lean)
    with pytest.raises(RewriteError, match="other arguments"):
        lean([X])
    with pytest.raises(RewriteError, match="of rank 3"):
        lean(X.view(8, 8, 8))
    lean.gain = 3.0
    for run in (lean, fx.Interpreter(lean).run):
        with pytest.raises(RewriteError, match="an attribute"):
            run(X)


def test_an_edited_graph_that_read_the_training_flag_raises_in_the_other_mode():
    class Dropping(Stack):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x), 0.5, self.training)

    lean = doubled(rewritten(Dropping)[0])
    with pytest.raises(RewriteError, match="a training flag"):
        lean.eval()(X)


def test_an_error_in_an_edited_graph_leaves_no_casts_on():
    lean, _ = rewritten(dtype=torch.bfloat16)
    insert_after(calling(lean.graph, "head"), torch.reshape, (7, 7))
    lean.recompile()
    with pytest.raises(RuntimeError, match="shape"):
        lean(X)
    assert not torch.is_autocast_enabled("cpu") and not torch.overrides.has_torch_function((X,))


def test_replace_pattern_changes_the_output():
    lean, reference = rewritten()
    assert len(fx.replace_pattern(lean, lambda x: torch.relu(x), nn.Sequential(nn.Softplus()))) == 1
    last = []
    reference.head.register_forward_pre_hook(lambda *_: nn.functional.softplus(last[-1]))
    reference.blocks[2].register_forward_hook(lambda _, __, output: last.append(output))
    assert torch.equal(seeded(lean, X), seeded(reference, X))


def test_dead_code_and_modules_that_an_edit_leaves_go():
    model = Net()
    found = look(model, X)
    lean = apply(model, found.recipe([Region("blocks.2"), Region("", (0, 1))]), linked=True)
    keys, last = list(model.state_dict()), calling(lean.graph, "blocks.2")
    last.replace_all_uses_with(last.args[0])
    assert lean.graph.eliminate_dead_code()
    lean.delete_all_unused_submodules()
    lean.recompile()
    assert len(lean.blocks) == 2 and not hasattr(lean, "spare") and "blocks.2" not in lean.code
    output = lean.eval()(X)
    assert list(model.state_dict()) == keys
    assert torch.equal(saved(lean)(X), output) and list(saved(lean).state_dict()) == list(lean.state_dict())
    model.blocks[2] = nn.Identity()
    assert torch.equal(output, model.eval()(X))


def test_a_module_added_to_a_sequential_runs_only_where_a_node_calls_it():
    model = nn.Sequential(Block(), Block(), Block()).eval()
    lean = apply(model, look(model, X).recipe([Region("", (0, 2))]), linked=True)
    assert lean.add_submodule("extra", nn.Tanh())
    assert len(model) == 3 and torch.equal(lean(X), model(X))
    result = result_of(lean.graph)
    with lean.graph.inserting_after(result):
        lean.graph.find_nodes(op="output")[0].args = (lean.graph.call_module("extra", (result,)),)
    lean.recompile()
    for edited in (lean, copy.deepcopy(lean), saved(lean)):
        assert torch.equal(edited(X), model(X).tanh()) and len(model) == 3


@every_kind
def test_another_graph_can_be_assigned(kind):
    lean, reference = KINDS[kind]()
    graph = copy.deepcopy(lean.graph)
    insert_after(result_of(graph), operator.neg)
    lean.graph = graph
    assert lean.graph is graph and torch.equal(seeded(lean, X), -seeded(reference, X))
    lean.graph = fx.symbolic_trace(lambda y: y + 1).graph
    assert torch.equal(lean(X), X + 1)


def erase_a_label(model):
    model.graph.erase_node(next(node for node in model.graph.nodes if node.name == "checkpoint_in"))
    model.recompile()


def assign_a_broken_graph(model):
    graph = copy.deepcopy(model.graph)
    graph.find_nodes(op="output")[0].args = (result_of(model.graph),)
    model.graph = graph


REFUSED = {
    "label": (erase_a_label, RewriteError),
    "module in use": (lambda model: model.delete_submodule("blocks.1.up"), RewriteError),
    "source code": (lambda model: model.to_folder("folder"), RewriteError),
    "package": (
        lambda model: torch.package.PackageExporter(io.BytesIO()).save_pickle("a", "b", model),
        RewriteError,
    ),
    "no graph": (lambda model: setattr(model, "graph", "graph"), InputError),
    "broken graph": (assign_a_broken_graph, RuntimeError),
}


@pytest.mark.parametrize("kind", ["traced", "untraceable"])
def test_a_refusal_changes_nothing(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lean, reference = KINDS[kind]()
    for attempt, error in REFUSED.values():
        with pytest.raises(error):
            attempt(lean)
        lean.recompile()
        assert lean.plan == "a plan" and not list(tmp_path.iterdir())
    assert not lean.delete_submodule("no.such")
    assert_trains_alike(lean, reference, batches())


def test_a_sequential_with_no_traced_graph_refuses_a_new_layer():
    lean = blockwise(nn.Sequential(Block(), Block()))
    with pytest.raises(RewriteError, match="example input"):
        lean.add_submodule("extra", nn.Tanh())
    assert len(lean) == 2


@pytest.mark.parametrize("kind", ["traced", "untraceable"])
def test_an_edited_model_can_be_analysed_but_not_rewritten(kind):
    lean, reference = KINDS[kind]()
    doubled(lean)
    peaks = [
        fxmem.analyze(model, torch.randn(4096, 8), device="cpu").peak_bytes for model in (lean, reference)
    ]
    assert peaks[0] < peaks[1]
    with pytest.raises(RewriteError, match="would lose the edit"):
        fxmem.transform(lean)


def test_an_edit_is_saved_with_any_of_torchs_functions():
    lean, _ = rewritten()
    for function, *args in [
        (torch.ops.aten.mul.Scalar, 2),
        (torch.ops.aten.neg,),
        (nn.functional.max_pool1d, 1),
    ]:
        insert_after(result_of(lean.graph), function, *args)
    loaded = saved(lean)
    assert loaded.code == lean.code and held_bytes(loaded, X) == held_bytes(lean, X)
    assert_trains_alike(loaded, lean, batches())


def test_an_edited_model_that_was_a_graph_module_is_saved():
    lean = doubled(fxmem.transform(fx.symbolic_trace(nn.Sequential(Block(), Block())), X, budget="min"))
    assert_trains_alike(saved(lean), lean, batches())


@pytest.mark.parametrize("name", ["", "blocks.2", "plain", "changed"])
def test_an_edit_that_cannot_come_back_leaves_a_file_with_the_weights(name, monkeypatch, caplog):
    lean, _ = rewritten()
    graph = dict(lean.named_graphs()).get(name, lean.graph)
    insert_after(result_of(graph), operator.neg if name == "changed" else lambda y: -y)
    lean.recompile()
    lean = fx.Transformer(lean).transform() if name == "plain" else lean
    if name == "changed":
        monkeypatch.setattr(Net, "forward", Stack.forward)
    loaded = saved(saved(lean))
    assert name == "changed" or "will not run" in caplog.text
    torch.testing.assert_close(loaded.state_dict(), lean.state_dict())
    with pytest.raises(RewriteError, match="state_dict"):
        loaded(X)


def test_a_model_with_half_an_edit_is_saved_as_it_runs(caplog):
    lean, reference = rewritten()
    result = result_of(lean.graph)
    result.args[0].prepend(result)
    assert_trains_alike(saved(lean), reference, batches())
    assert "does not compile" in caplog.text


def test_a_model_is_saved_after_a_module_with_a_region_was_replaced():
    model = Net()
    lean = apply(model, look(model, X).recipe([Region("blocks.0.up"), Region("blocks.1")]), linked=True)
    model.blocks[0] = nn.Identity()
    assert_trains_alike(saved(lean), copy.deepcopy(model), batches())


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"whole": True}])
def test_a_partitioner_may_move_any_node_into_a_submodule(options):
    lean, reference = rewritten(Stack, **options)
    held, support = held_bytes(copy.deepcopy(lean), X), create_op_support(lambda _, n: n.op in CALLS)
    CapabilityBasedPartitioner(lean, support, allows_single_node_partition=True).partition_and_fuse()
    lean.delete_all_unused_submodules()
    assert "fused_0" in lean.code and held_bytes(copy.deepcopy(lean), X) <= 1.2 * held
    for model in (saved(lean), lean):
        assert torch.equal(seeded(model.eval(), X), seeded(reference.eval(), X))


@pytest.mark.slow
def test_labels_that_were_the_examples_ids_have_a_placeholder_of_their_own():
    model, inputs = architectures.llama()
    ids = inputs["input_ids"]
    lean = fxmem.transform(model, {"input_ids": ids, "labels": ids}, budget="min", device="cpu")
    assert [node.target for node in lean.graph.find_nodes(op="placeholder")] == ["input_ids", "labels"]
    plain = saved(fx.Transformer(lean).transform())
    insert_after(result_of(lean.graph), double_first)
    for labels in (ids, ids.flip(1)):
        expected = seeded(model, input_ids=ids, labels=labels, use_cache=False).loss
        assert torch.equal(seeded(plain, input_ids=ids, labels=labels).loss, expected)
        assert torch.equal(seeded(saved(lean), input_ids=ids, labels=labels), 2 * expected)


class Asks(Stack):
    def forward(self, x, y):
        return super().forward(x if x is y else x - y)


def test_a_forward_that_asks_whether_two_tensors_are_one_is_not_given_two():
    lean = doubled(fxmem.transform(model := Asks(), (X, X), budget="min", device="cpu"))
    assert torch.equal(seeded(lean, X, X), 2 * seeded(model, X, X))
    with pytest.raises(RewriteError, match="shares other tensors"):
        lean(X, X + 1)


def in_two(model):
    nodes = list(model.graph.nodes)
    return split_module(model, model, lambda node: int(nodes.index(node) > len(nodes) * 0.6))


REBUILDS = {
    "transformer": lambda model: fx.Transformer(model).transform(),
    "twice": lambda model: fx.Transformer(fx.Transformer(model).transform()).transform(),
    "constructor": lambda model: fx.GraphModule(model, copy.deepcopy(model.graph)),
    "split": in_two,
    "legalize": lambda model: legalize_graph(copy.deepcopy(model)),
    "trace": fx.symbolic_trace,
    "trace a holder": lambda model: fx.symbolic_trace(nn.Sequential(model)),
}


@pytest.mark.parametrize("kind", ["traced", "traced with casts", "one region"])
@pytest.mark.parametrize("name", REBUILDS)
@pytest.mark.slow(after=7)
def test_a_pass_that_builds_a_new_graph_module_keeps_weights_regions_and_casts(name, kind):
    lean, _ = KINDS[kind]()
    keys, new = list(lean.state_dict()), REBUILDS[name](lean)
    new.delete_all_unused_submodules()
    assert list(lean.state_dict()) == keys and len(list(new.parameters())) >= len(list(lean.parameters())) - 2
    assert torch.equal(copy.deepcopy(new).eval()(X), copy.deepcopy(lean).eval()(X))
    assert held_bytes(new, X) <= held_bytes(lean, X) * 1.2
    assert torch.equal(saved(new).eval()(X), copy.deepcopy(lean).eval()(X))
    modules = dict(new.named_modules())
    assert all(node.target in modules for node in new.graph.find_nodes(op="call_module"))


def test_other_graph_modules_pickle_as_before():
    assert rewritten()[0].graph and b"fxmem" not in pickle.dumps(fx.symbolic_trace(Block()))


def test_shapes_show_after_shape_propagation():
    lean, _ = rewritten()
    ShapeProp(lean).propagate(X)
    assert 'head: "f32[64, 2]"' in lean.print_readable(print_output=False)


@pytest.mark.parametrize("kind", ["traced", "traced with casts"])
@pytest.mark.slow(after=1)
def test_an_edited_model_compiles(kind):
    lean, reference = KINDS[kind]()
    compiled = torch.compile(doubled(lean).eval(), backend="eager", fullgraph=kind == "traced")
    assert torch.equal(compiled(X), 2 * reference.eval()(X))


def test_its_graphs_do_not_keep_a_model_alive():
    lean, _ = rewritten()
    clean_up(doubled(lean))
    gc.collect()
    model = weakref.ref(lean)
    gc.disable()
    try:
        del lean
        assert model() is None
    finally:
        gc.enable()
