import inspect

import torch
import torch.nn.functional as F
from torch import fx, nn

import fxmem
from fxmem.graph import Phase, operation

aten = torch.ops.aten


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)

    def forward(self, x):
        hidden = self.norm(self.first(x)).tanh()
        return self.second(hidden)


def graph(**step):
    target = torch.zeros(5, dtype=torch.long)
    return fxmem.analyze(
        Net(), torch.randn(5, 8), loss=F.cross_entropy, target=target, device="cpu", **step
    ).graph


def test_the_graph_lints_and_runs_on_its_own_meta_tensors():
    step = graph(optimizer="sgd")
    step.lint()
    values = {}
    for node in step.nodes:
        if node.op == "placeholder":
            values[node] = node.meta["val"]
        elif node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
            if isinstance(values[node], torch.Tensor):
                recorded = node.meta["val"]
                assert recorded.is_meta
                assert (values[node].shape, values[node].dtype) == (recorded.shape, recorded.dtype)


def test_views_share_their_base_storage():
    views = graph().find_nodes(op="call_function", target=aten.t.default)
    assert views
    assert all(
        node.meta["val"].untyped_storage() is node.args[0].meta["val"].untyped_storage() for node in views
    )


def test_phases_come_in_order():
    phases = [operation(node).phase for node in graph().nodes if node.op == "call_function"]
    assert list(dict.fromkeys(phases)) == list(Phase)
    assert phases == sorted(phases, key=list(Phase).index)


def test_backward_has_the_module_and_line_of_its_forward():
    step = graph()
    line = inspect.getsourcelines(Net.forward)[1] + 1
    for target, module in ((aten.tanh_backward, ""), (aten.native_layer_norm_backward, "norm")):
        (node,) = step.find_nodes(op="call_function", target=target.default)
        site = operation(node).site
        assert (site.module, site.file, site.line) == (module, __file__, line)


def test_the_target_dtype_reaches_every_product():
    products = graph(dtype="bf16").find_nodes(op="call_function", target=aten.mm.default)
    assert {node.meta["val"].dtype for node in products} == {torch.bfloat16}
