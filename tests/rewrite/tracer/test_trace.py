"""Programs do what their module's forward does, or are not used."""

import copy
import json
import random
import time
import types

import pytest
import torch
from torch import nn

from fxmem import Config
from fxmem.capture import record
from fxmem.errors import PlanError, RewriteError
from fxmem.recipes import Region
from fxmem.rewrite import apply, find_legal_regions
from fxmem.rewrite.techniques import load_recipe
from fxmem.step import Step
from tests.random_models import Opaque, Reverse, assert_trains_alike, call, random_model
from tests.rewrite import architectures
from tests.rewrite.rewriting import Block, Stack, batches, check, held_bytes, look, random_regions, span

X = batches()[0]
SETTINGS = {"gain": 1.0}


def everywhere(model, example=X):
    """Make each block's whole graph a region."""
    found = look(model, example)
    regions = [Region(path, (0, len(found.graphs[path].nodes))) for path in found.blocks]
    return apply(model, found.recipe(regions))


def through_json(recipe):
    return load_recipe(json.loads(json.dumps(recipe.to_dict())))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow(after=8)
def test_random_graphs_with_random_nested_regions_train_alike(seed):
    model, x = random_model(seed)
    found = look(model, x)
    assert "" in found.graphs
    recipe = through_json(found.recipe(random_regions(found, random.Random(seed))))
    check(model, [x, x[:3], x.flip(0), x[1:]], lambda model: apply(model, recipe))


@pytest.mark.parametrize("seed", range(60, 70))
def test_random_graphs_train_alike_with_no_example(seed):
    model, x = random_model(seed)
    check(model, [x, x[:3], x.flip(0)])


@pytest.mark.parametrize("make", architectures.ALL)
@pytest.mark.slow(after=5)
def test_real_architectures_with_random_regions_train_alike_as_generated_code(make, caplog):
    model, inputs = make()
    found = look(model, inputs)
    assert set(found.blocks) <= found.graphs.keys() & found.wholes
    recipe = through_json(found.recipe(random_regions(found, random.Random(0))))
    check(model, [inputs] * 2, lambda model: apply(model, recipe))
    assert not [entry for entry in caplog.records if entry.name == "fxmem"]


@pytest.mark.parametrize(
    ("make", "first", "last"),
    [
        (architectures.vit, "norm1: layer_norm", "attn.qkv"),
        (architectures.vit, "mlp.act", "mlp.fc2"),
        (architectures.llama, "input_layernorm: to", "self_attn: scaled_dot_product_attention"),
        (architectures.gpt2, "ln_1", "attn: scaled_dot_product_attention"),
    ],
)
def test_a_region_can_cross_from_one_child_into_another(make, first, last):
    found = look(*make())
    graph = found.graphs[found.blocks[1]]
    assert graph.allows(*span(graph, first, last))


def test_a_resnets_graph_has_its_stem_and_its_blocks_as_nodes():
    found = look(*architectures.resnet())
    graph = found.graphs[""]
    assert [node.text for node in graph.nodes][:9] == ["conv1", "bn1", "relu", "maxpool", *found.blocks]
    assert graph.allows(0, 7) and graph.allows(1, 3)
    assert not graph.allows(2, 4), "it would start by overwriting its input"
    with pytest.raises(RewriteError, match="not one that this model allows"):
        found.recipe([Region("", (2, 4))])


def test_identical_blocks_share_one_trace_and_one_function():
    rewritten = everywhere(Stack())
    assert len(rewritten.recipe.traces) == 1
    assert len({graph.key for graph in look(Stack(), X).graphs.values()}) == 2
    assert len({id(block.forward.generated) for block in rewritten.blocks}) == 1


def test_a_region_that_ends_in_a_product_does_not_repeat_it():
    model = Stack()
    found = look(model, X)
    regions = [Region(path, span(found.graphs[path], "act", "down")) for path in found.blocks]
    graph = record(Step.parse(apply(model, found.recipe(regions)), X, {}, "cpu")).graph
    repeated = {str(node.target) for node in graph.nodes if node.meta["fxmem"].recomputed}
    assert "aten.gelu.default" in repeated and "aten.addmm.default" not in repeated


def test_marks_come_before_each_node_with_the_tensors_that_it_reads():
    found, marks = look(Stack(depth=1), X), []
    found.marked(lambda path, index, values: marks.append((path, index, [v.shape[1] for v in values])))(X)
    inside = [[8], [8], [32], [32], [32], [8, 8], []]
    expected = [("blocks.0", index, widths) for index, widths in enumerate(inside)]
    assert marks == [("", 0, [8]), ("", 1, [8]), *expected, ("", 2, [8]), ("", 3, [])]


def test_the_legality_analysis_follows_the_users_own_step():
    def step(model, batch, optimizer):
        for half in batch["pixels"].chunk(2):
            model(half).sum().backward()
            optimizer.step()

    found, plain = look(Stack(), {"pixels": X}, step=step), look(Stack(), X)
    assert (found.graphs, found.wholes) == (plain.graphs, plain.wholes)


def test_a_recipe_of_the_first_version_still_applies():
    trace = {
        "modules": ["blocks.0"],
        "layout": ["tuple", ["tuple", ["tensor"]], ["dict", []]],
        "shapes": [[16, 8]],
        "answers": [[6, 2], [7, True]],
        "opaque": [],
        "fingerprint": "747c27a1f67bf644",
        "whole_fallback": True,
    }
    regions = [{"module": "blocks.0", "nodes": [2, 5]}, {"module": "blocks.1", "nodes": None}]
    saved = {"version": 1, "regions": regions, "traces": [trace], "cast_dtype": None, "cache_off": False}
    rewritten, _ = check(Stack(BySize), batches(), lambda model: apply(model, load_recipe(saved)))
    assert "act ... down" in rewritten.code


def _no_grad(self, x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x * scale


def _float32_island(self, x):
    with torch.autocast("cpu", enabled=False):
        return x.tanh()


def _append(self, x):
    self.history.append(1)
    return x


def _count(self, x):
    self.helper.calls += 1
    return x


def _change_global(self, x):
    SETTINGS["calls"] = SETTINGS.get("calls", 0) + 1
    return x


@pytest.mark.parametrize(
    "quirk",
    [
        _no_grad,
        _float32_island,
        _append,
        _count,
        _change_global,
        lambda self, x: Reverse.apply(x),
        lambda self, x: x * random.random(),
        lambda self, x: x * (time.time() > 0),
        lambda self, x: x * 2 if torch.is_autocast_enabled("cpu") else x,
        lambda self, x: x * 2 if x.dtype is torch.float16 else x,
        lambda self, x: x * 2 if type(x) is torch.Tensor or type(x).__name__ == "StandIn" else x * 3,
        lambda self, x: x * 2 if torch.rand(()) < 0.5 else x,
        lambda self, x: x * 2 if x.requires_grad else x,
        lambda self, x: x.tanh().unsqueeze_(0)[0],
    ],
)
def test_code_that_a_graph_cannot_repeat_stays_a_call(quirk):
    class Quirky(nn.Module):
        def __init__(self):
            super().__init__()
            self.history, self.helper = [], types.SimpleNamespace(calls=0)

        forward = quirk

    model = nn.Sequential(nn.Linear(8, 8), Quirky(), nn.Linear(8, 8))
    found = look(model, X)
    assert "1" not in found.graphs
    assert [node.text for node in found.graphs[""].nodes] == ["0", "1", "2"]
    assert (model[1].history, model[1].helper.calls) == ([], 0)


def test_an_untraceable_modules_children_have_graphs_of_their_own():
    opaque = Opaque(8)
    opaque.inner = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    assert set(look(nn.Sequential(opaque, nn.Tanh()), X).graphs) == {"", "0.inner"}


class Inner(nn.Module):
    extra = None

    def __init__(self):
        super().__init__()
        self.scale, self.config = 2.0, types.SimpleNamespace(powers=[1])
        self.bias = nn.Parameter(torch.ones(8))

    def forward(self, x):
        x = x * self.scale * SETTINGS["gain"] * (3 if self.training else 1)
        x = x.pow(sum(self.config.powers))
        x = x if self.bias is None else x + self.bias
        return x.tanh() if self.extra is None else x.sin()


class Outer(Block):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(Inner())

    def forward(self, x, mask=None, negate=False):
        assert isinstance(x, torch.Tensor) and isinstance(x.shape[0], int)
        x = self.inner(x if mask is None else x * mask)
        return super().forward(-x if negate is True else x)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.inner[0].eval(),
        lambda block: setattr(block.inner[0], "scale", 0.5),
        lambda block: setattr(block.inner[0], "bias", None),
        lambda block: setattr(block.inner[0], "extra", 1),
        lambda block: block.inner[0].config.powers.append(1),
        lambda block: block.inner.append(nn.Sigmoid()),
        lambda block: block.inner.__setitem__(0, nn.Softplus()),
        lambda block: block.inner[0].register_forward_hook(lambda m, a, out: out * 2),
        lambda block: setattr(block.inner[0], "forward", torch.cos),
        lambda block: block.register_forward_pre_hook(lambda m, args: (*args, args[0].sigmoid())),
        lambda block: block.register_forward_pre_hook(
            lambda m, a, k: (a, {"negate": True}), with_kwargs=True
        ),
    ],
)
def test_a_later_change_fails_a_guard_and_the_module_runs_its_own_forward(change, caplog):
    model = Stack(Outer)
    reference, rewritten = copy.deepcopy(model), everywhere(model)
    assert "inner.0: pow" in [node.text for node in look(model, X).graphs["blocks.1"].nodes]
    change(rewritten.blocks[1])
    change(reference.blocks[1])
    assert_trains_alike(rewritten, reference, batches())
    assert caplog.text.count("runs its own forward as one region") == 1


def test_a_changed_global_fails_a_guard(monkeypatch):
    model = Stack(Outer)
    reference, rewritten = copy.deepcopy(model), everywhere(model)
    monkeypatch.setitem(SETTINGS, "gain", 0.5)
    assert_trains_alike(rewritten, reference, batches())


def test_a_hook_on_all_modules_reaches_those_that_were_inlined():
    model = Stack(Outer)
    reference, rewritten = copy.deepcopy(model), everywhere(model)
    with nn.modules.module.register_module_forward_hook(lambda m, a, out: out / (1 + isinstance(m, Inner))):
        assert_trains_alike(rewritten, reference, batches())


def test_a_child_that_is_only_called_may_be_replaced_but_not_one_whose_class_was_asked_for(caplog):
    class Asking(Block):
        def forward(self, x):
            return super().forward(x * 2 if isinstance(self.act, nn.GELU) else x)

    model = Stack(Asking)
    reference, rewritten = copy.deepcopy(model), everywhere(model)
    for name, falls_back in (("drop", False), ("act", True)):
        for subject in (reference, rewritten):
            setattr(subject.blocks[0], name, nn.Tanh())
        assert_trains_alike(rewritten, reference, batches(1))
        assert ("own forward" in caplog.text) == falls_back


@pytest.mark.parametrize("make", [architectures.llama, architectures.vit, architectures.transformer])
@pytest.mark.parametrize("step", [{"autocast": "bf16"}, {"dtype": "bf16"}])
@pytest.mark.slow(after=2)
def test_the_legality_analysis_for_a_gpu_finds_graphs_that_hold_on_any_device(make, step, caplog):
    model, inputs = make()
    on_gpu = Step.parse(model, inputs, step, "A100-80GB")
    found = find_legal_regions(on_gpu, Config())
    assert found.graphs[found.blocks[0]].key == look(model, inputs).graphs[found.blocks[0]].key
    regions = [Region(path, (0, len(found.graphs[path].nodes))) for path in found.blocks]
    rewritten, _ = check(model, [inputs], lambda model: apply(model, found.recipe(regions)))
    assert any(node.meta["fxmem"].recomputed for node in record(on_gpu.replace(model=rewritten)).graph.nodes)
    assert "own forward" not in caplog.text


class BySize(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        y = super().forward(x)
        return y.tanh() if y.shape[0] % 2 == 0 else y.sin()


def test_a_late_branch_on_a_size_is_undone_and_taken_the_other_way():
    def rewrite(model):
        found = look(model, X)
        regions = [Region(path, (0, 4)) for path in found.blocks] + [Region("", (1, 4)), Region("blocks.1")]
        return apply(model, found.recipe(regions))

    sizes = (16, 7, 10, 7, 16)
    rewritten, reference = check(Stack(BySize), [batches(1, size)[0] for size in sizes], rewrite)
    assert held_bytes(rewritten, X[:7]) < held_bytes(reference, X[:7]) / 3


def test_a_child_that_starts_to_return_something_else_raises_once():
    class Tolerant(Stack):
        def forward(self, x):
            for block in self.blocks:
                x = block(x)
                x = x[0] if isinstance(x, tuple) else x
            return x

    model = Tolerant()
    reference = copy.deepcopy(model)
    rewritten = apply(model, look(model, X).recipe([Region("", (0, 2))]))
    for subject in (rewritten, reference):
        subject.blocks[2].register_forward_hook(lambda m, a, out: (out, None))
    with pytest.raises(RewriteError, match="Discard this step"):
        rewritten(X)
    assert_trains_alike(rewritten, reference, batches())


def test_regions_are_not_offered_over_guessed_shapes_or_hooks_that_change_values():
    class Routed(Block):
        def forward(self, x):
            y = self.norm(x)
            return super().forward(y) + y[y > 0].mean()

    model = Stack(Routed)
    model.blocks[0] = Block()
    model.blocks[0].up.register_forward_hook(lambda m, a, out: out * 2)
    found = look(model, X)
    assert not found.wholes & set(found.blocks) and "cannot be whole regions" in found.warnings[0]
    assert not any(found.graphs[""].allows(index, index + 1) for index in (1, 2, 3))
    assert found.graphs["blocks.0"].allows(2, 5) and not found.graphs["blocks.0"].allows(1, 3)
    assert found.graphs["blocks.1"].allows(0, 7) and not found.graphs["blocks.1"].allows(0, 9)


def test_a_recipe_applies_to_a_fresh_model_in_eval_mode_with_no_example():
    model, inputs = architectures.gpt2()
    recipe = through_json(everywhere(model, inputs).recipe)
    fresh = apply(architectures.gpt2()[0].eval(), recipe).train()
    assert (
        held_bytes(fresh, inputs) == held_bytes(apply(model, recipe), inputs) < held_bytes(model, inputs) / 3
    )
    assert call(fresh, inputs).loss.isfinite()


def test_a_recipe_is_refused_for_other_code():
    recipe = everywhere(Stack(Outer)).recipe
    rescaled = Stack(Outer)
    rescaled.blocks[2].inner[0].scale = 3.0
    for other, text in [(Stack(), "other code"), (rescaled, "blocks.2"), (Stack(Outer, 2), "no module")]:
        with pytest.raises(PlanError, match=text):
            apply(other, recipe)


def _damage(data, rng):
    """Replace or remove one entry somewhere in a nest."""
    key = rng.choice(list(data) if isinstance(data, dict) else range(len(data)))
    if isinstance(data[key], (dict, list)) and data[key] and rng.random() < 0.85:
        _damage(data[key], rng)
    elif rng.random() < 0.2:
        del data[key]
    else:
        data[key] = rng.choice([None, -1, 99, 1.5, True, "x", [], [[]], {}, ["x", 1]])


def test_a_damaged_recipe_raises_plan_error_or_still_trains_alike():
    model = Stack(BySize, depth=2)
    text = json.dumps(everywhere(model).recipe.to_dict())
    refused = 0
    for seed in range(90):
        data = json.loads(text)
        _damage(data, random.Random(seed))
        try:
            check(model, [X[:5], X], lambda model, data=data: apply(model, load_recipe(data)))
        except PlanError:
            refused += 1
    assert refused > 60
