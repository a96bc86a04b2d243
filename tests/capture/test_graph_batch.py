import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from fxmem._utils.pytree import named_tensors
from fxmem.capture.batch import Batch

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


@pytest.fixture
def pyg():
    torch.manual_seed(0)
    return pytest.importorskip("torch_geometric")


def graphs(pyg, sizes=(5, 9, 14, 6, 21, 13)):
    """Micro-batches of four have as many nodes in the first as in the second."""
    return [
        pyg.data.Data(
            x=torch.randn(nodes, 8),
            edge_index=torch.randint(nodes, (2, 3 * nodes)),
            edge_weight=torch.rand(3 * nodes),
            y=torch.randint(3, (1,)),
            name=str(nodes),
        )
        for nodes in sizes
    ]


class Net(nn.Module):
    def __init__(self, layer, pool=None, between=torch.relu):
        super().__init__()
        self.first, self.second, self.pool, self.between = layer(8, 16), layer(16, 3), pool, between

    def forward(self, data):
        edges = data.edge_index, *[data.edge_weight] * (type(self.first).__name__ == "GCNConv")
        nodes = self.second(self.between(self.first(data.x, *edges)), *edges)
        return self.pool(nodes, data.batch) if self.pool else nodes


def assert_whole_gradient(model, batch, loss, target):
    expected = torch.autograd.grad(loss(model(batch), target), list(model.parameters()))
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))


@pytest.mark.parametrize("size", [1, 7, 12, 20])
def test_a_repeated_batch_is_the_one_that_collating_gives(pyg, size):
    each = graphs(pyg)
    batch = pyg.data.Batch.from_data_list(each, follow_batch=["x"])
    batch.late = batch.x + 1
    made, target = Batch(batch, batch.x * 2).resized(size)
    expected = pyg.data.Batch.from_data_list((each * 4)[:size], follow_batch=["x"])
    expected.late = expected.x + 1
    torch.testing.assert_close(named_tensors((made, target)), named_tensors((expected, expected.x * 2)))
    assert (made.num_graphs, made.name, made[size - 1].num_nodes) == (
        size,
        expected.name,
        expected[size - 1].num_nodes,
    )


def test_graphs_of_several_kinds_of_node_are_repeated_too(pyg):
    each = [pyg.data.HeteroData() for _ in range(2)]
    for count, graph in enumerate(each, 2):
        graph["user"].x, graph["item"].x = torch.randn(count, 4), torch.randn(count + 3, 2)
        graph["user", "item"].edge_index = torch.randint(count, (2, 7))
    made, _ = Batch(pyg.data.Batch.from_data_list(each)).resized(7)
    expected = pyg.data.Batch.from_data_list((each * 4)[:7])
    torch.testing.assert_close(made.to_dict(), expected.to_dict())


def test_fit_counts_graphs(pyg):
    each, model = graphs(pyg), Net(pyg.nn.GCNConv, pyg.nn.global_mean_pool)
    batch, step = pyg.data.Batch.from_data_list(each), {"loss": F.cross_entropy, "device": "cpu"}
    found = fxmem.fit(model, batch, budget="1MiB", target=batch.y, **step)
    batch = pyg.data.Batch.from_data_list((each * 100)[: found.batch_size])
    real = fxmem.measure(model, batch, target=batch.y, **step).peak_bytes
    assert real == pytest.approx(found.peak_bytes, rel=0.01) and 0.97 * 2**20 < found.peak_bytes <= 2**20
    with pytest.raises(fxmem.InputError, match="one graph"):
        fxmem.fit(model, each[0], budget="1MiB", device="cpu")


@pytest.mark.parametrize(
    ("layer", "pool"), [("GCNConv", None), ("SAGEConv", "global_max_pool"), ("GATConv", "global_add_pool")]
)
def test_accumulate_cuts_by_graphs_and_weights_by_what_the_loss_counts(pyg, layer, pool):
    batch = pyg.data.Batch.from_data_list(graphs(pyg))
    model = Net(getattr(pyg.nn, layer), pool and getattr(pyg.nn, pool))
    loss, target = (F.cross_entropy, batch.y) if pool else (F.mse_loss, torch.randn(batch.num_nodes, 3))
    fxmem.accumulate(model, batch, micro_batch=4, loss=loss, target=target)
    assert_whole_gradient(model, batch, loss, target)


@pytest.mark.parametrize("between", [nn.BatchNorm1d(16), lambda x: x - x.mean(0), lambda x: x.roll(1, 0)])
def test_accumulate_refuses_what_mixes_graphs(pyg, between):
    batch, model = pyg.data.Batch.from_data_list(graphs(pyg)), Net(pyg.nn.GCNConv, between=between)
    with pytest.raises(fxmem.InputError, match="whole batch's gradient"):
        fxmem.accumulate(model, batch, micro_batch=4, loss=lambda nodes: nodes.square().mean())


@pytest.mark.parametrize("device", ["cpu", "T4"])
def test_a_graph_is_transformed_and_left_as_it_was(pyg, device):
    (graph,), model = graphs(pyg, [300]), Net(pyg.nn.GCNConv)
    before, target = named_tensors(graph), torch.randn(300, 3)
    lean = fxmem.transform(model, graph, budget="min", loss=F.mse_loss, target=target, device=device)
    assert all(tensor is before[name] for name, tensor in named_tensors(graph).items())
    F.mse_loss(lean(graph), target).backward()
    assert_whole_gradient(model, graph, F.mse_loss, target)
