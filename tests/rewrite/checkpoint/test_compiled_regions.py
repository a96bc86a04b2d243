"""A rewritten model under torch.compile."""

import copy

import pytest
import torch
from torch import nn

import fxmem
from fxmem.recipes import Recipe, Region
from fxmem.rewrite import apply
from tests.random_models import train
from tests.rewrite.checkpoint.recomputing import keeping, recomputing
from tests.rewrite.engine_models import Steady, logged
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, look

X = batches(1, size=64)[0]


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(8), nn.Identity()

    def forward(self, x):
        y = super().forward(x)
        batch, width = y.shape
        return y.view(batch, 2, width // 2).softmax(-1).flatten(1) if batch > 1 else y


def partly(model, example=X):
    found = look(model, example)
    regions = [Region(path, (0, len(found.graphs[path].nodes) - 2)) for path in found.blocks]
    return apply(model, found.recipe([*regions, Region(found.blocks[0])]))


def regions_in(graph):
    modules = (module for module in graph.modules() if isinstance(module, torch.fx.GraphModule))
    return sum(
        "checkpoint" in str(node.target)
        for module in modules
        for node in module.graph.nodes
        if node.op == "call_function"
    )


def compiled(model, fullgraph=True):
    """Compile a model, whose `.regions` then lists how many the compiler got in each graph."""

    def backend(graph, inputs):
        regions.append(regions_in(graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    regions, subject = [], torch.compile(model, backend=backend, fullgraph=fullgraph)
    vars(subject)["regions"] = regions
    return subject


def values(history):
    return [[step["loss"], *step["gradients"].values(), *step["buffers"].values()] for step in history]


@pytest.mark.parametrize("rewrite", [blockwise, partly])
def test_it_compiles_into_one_graph_and_updates_buffers_once(rewrite):
    model = Stack(Normed, depth=2)
    expected = train(copy.deepcopy(model), [X, X])
    subject = compiled(rewrite(model))
    torch.testing.assert_close(values(train(subject, [X, X])), values(expected))
    assert subject.regions == [2 if rewrite is blockwise else 3]


class Counting(Normed):
    calls = 0

    def forward(self, x):
        self.calls += 1
        self.last = super().forward(x)
        return self.last.tanh()


class Breaking(Counting):
    def forward(self, x):
        y = super().forward(x)
        torch._dynamo.graph_break()
        return y.sin()


@pytest.mark.parametrize("block", [Counting, Breaking])
def test_side_effects_happen_once_under_the_compiler_also_after_a_graph_break(block):
    model = Stack(block, depth=2)
    reference, rewritten = copy.deepcopy(model), blockwise(model)
    subject = compiled(rewritten, fullgraph=False)
    with recomputing(2 if block is Breaking else 0):
        history = train(subject, [X, X])
    assert block is Breaking or set(subject.regions) == {2}
    torch.testing.assert_close(values(history), values(train(reference, [X, X])))
    torch.testing.assert_close(rewritten.blocks[1].last, reference.blocks[1].last)
    assert rewritten.blocks[1].calls == 2


def test_casts_compile_into_one_graph():
    rewritten = blockwise(Stack(Normed, depth=2), None, torch.bfloat16)
    expected = train(copy.deepcopy(rewritten), [X])
    subject = compiled(rewritten)
    torch.testing.assert_close(values(train(subject, [X])), values(expected), atol=0.01, rtol=0.05)
    assert subject.regions == [2]


GAIN = 1.0


class Scaled(Steady):
    def forward(self, x):
        return super().forward(x * GAIN)


def test_a_compiled_graph_notices_a_changed_global_and_says_so(monkeypatch):
    model = Stack(Scaled, depth=2)
    subject = compiled(partly(model))
    for gain in (1.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        with logged() as warnings:
            torch.testing.assert_close(subject(X), model(X))
        assert bool(warnings) == (gain == 3.0)
    assert subject.regions == [3, 2]


def test_offloading_adds_no_graph_break_and_says_what_it_does_instead():
    model = Stack(Steady, depth=2)
    expected = train(copy.deepcopy(model), [X])
    subject = compiled(apply(model, Recipe([Region(f"blocks.{i}", offload=True) for i in range(2)])))
    with logged() as warnings:
        torch.testing.assert_close(values(train(subject, [X])), values(expected))
    assert ["cannot offload" in text for text in warnings] == [True]
    assert subject.regions == [2]


@pytest.mark.parametrize("rewrite", [blockwise, partly])
def test_blocks_that_are_compiled_one_by_one_share_their_graphs(rewrite):
    graphs = []
    model = rewrite(Stack(Steady, depth=10))
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    model(X)
    assert len(graphs) == (1 if rewrite is blockwise else 2)  # its first block has one more region
    assert all(map(regions_in, graphs))


def test_a_compiled_layer_inside_a_region_is_compiled_once_and_recomputed():
    graphs, model = [], blockwise(Stack(Steady, depth=2))
    torch.compiler.reset()
    wave = torch.compile(lambda x: x.sin().cos(), backend=lambda graph, _: graphs.append(graph) or graph)
    for block in model.blocks:
        block.act.forward = wave
    with keeping("", 0), recomputing(2):
        train(model, [X] * 3)
    assert len(graphs) == 1


def test_models_of_many_classes_do_not_share_the_limit_on_compiling_again():
    torch.compiler.reset()
    for index in range(10):
        namespace = {}
        exec(f"def forward(self, x): return x + {index}", namespace)
        model = apply(type(f"Model{index}", (nn.Module,), namespace)(), Recipe())
        assert torch.compile(model, backend="eager", fullgraph=True)(torch.zeros(())) == index


@pytest.mark.parametrize("rewrite", [lambda model: model, blockwise])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_can_be_analysed_as_the_eager_one(rewrite, in_place):
    model = rewrite(Stack())
    expected = fxmem.analyze(model, X, device="cpu")
    if in_place:
        model.compile()
    report = fxmem.analyze(model if in_place else torch.compile(model), X, device="cpu", compile=False)
    assert report.peak_bytes == expected.peak_bytes
    assert any("analysed as eager" in text for text in report.warnings)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_is_transformed_into_a_compiled_one(in_place):
    torch.compiler.reset()
    graphs, model = [], Stack()
    settings = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    if in_place:
        model.compile(**settings)
    fxmem.transform(model if in_place else torch.compile(model, **settings))(X)
    assert len(graphs) == 1 and "checkpoint" in graphs[0].code
