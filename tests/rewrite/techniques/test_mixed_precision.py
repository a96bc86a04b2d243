import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fxmem.recipes import Recipe
from fxmem.rewrite import apply
from fxmem.rewrite.techniques.mixed_precision import Casts
from tests.random_models import assert_trains_alike, call, loss_of
from tests.rewrite import architectures
from tests.rewrite.rewriting import Block, Stack, batches, blockwise, held_bytes, look

CASTS = Recipe(techniques=(Casts(torch.bfloat16),))


class Dtypes(TorchDispatchMode):
    """The dtype of each operation's first result."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        self.seen.setdefault(func.overloadpacket.__name__, set()).add(getattr(first, "dtype", None))
        return result


class Sensitive(Block):
    def forward(self, x):
        y = self.up(self.norm(x))
        return self.down(y.softmax(-1) + y.exp() / y.pow(2).sum() + torch.log_softmax(y, -1))


@pytest.mark.parametrize("rewrite", [lambda m: apply(m, CASTS), lambda m: blockwise(m, None, torch.bfloat16)])
def test_products_run_in_sixteen_bits_and_sensitive_operations_in_float32(rewrite, device):
    model = rewrite(Stack(Sensitive).to(device))
    with Dtypes() as dtypes:
        output = model(batches()[0].to(device))
    assert dtypes.seen["addmm"] == {torch.bfloat16}
    for name in ("native_layer_norm", "_softmax", "_log_softmax", "exp", "pow", "sum"):
        assert dtypes.seen[name] == {torch.float32}, name
    output.sum().backward()
    assert output.dtype == torch.float32
    assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32, torch.float32)}
    assert not torch.is_autocast_enabled(device)


def test_casts_save_memory_and_stay_close():
    model, x = Stack().eval(), batches(1, size=512)[0]
    rewritten = apply(model, CASTS)
    assert held_bytes(rewritten, x) < 0.7 * held_bytes(model, x)
    with torch.no_grad():
        torch.testing.assert_close(rewritten(x), model(x), atol=0.05, rtol=0.05)
        assert not torch.equal(rewritten(x), model(x))


def test_the_graph_shows_the_casts_and_runs_as_the_model_does():
    model = blockwise(Stack(), None, torch.bfloat16).eval()
    targets = [getattr(node.target, "__name__", "") for node in model.graph.nodes]
    assert {"run_with_casts", "cast_back", "checkpoint_in"} <= set(targets)
    assert "torch.bfloat16" in model.code
    x = batches()[0]
    assert torch.equal(torch.fx.Interpreter(model).run(x), model(x))


@pytest.mark.parametrize("make", [architectures.llama, architectures.t5, architectures.resnet])
@pytest.mark.slow(after=1)
def test_regions_do_not_change_what_casts_compute(make, caplog):
    model, inputs = make()
    found = look(model, inputs, torch.bfloat16)
    reference = apply(copy.deepcopy(model), Recipe(techniques=found.techniques))
    halves = [(path, (0, len(found.graphs[path].nodes) - 3)) for path in found.blocks]
    regions = [type(found.default_regions()[0])(*half) for half in halves]
    rewritten = apply(model, found.recipe(regions))
    assert_trains_alike(rewritten, reference, [inputs] * 2)
    output = call(rewritten, inputs)
    assert type(output) is type(call(model, inputs))
    assert getattr(output, "logits", output).dtype == loss_of(output).dtype == torch.float32
    assert "own forward" not in caplog.text


@dataclass(frozen=True)
class Result:
    scores: torch.Tensor
    extras: dict


def test_nested_outputs_keep_their_dtypes():
    class Model(Stack):
        def forward(self, x):
            y = super().forward(x)
            return Result(y, {"same": y, "best": [y.argmax(1)], "name": "a"})

    output = apply(Model(), CASTS)(batches()[0])
    assert output.scores.dtype == torch.float32
    assert output.extras["same"] is output.scores
    assert output.extras["best"][0].dtype == torch.int64


def test_a_models_own_checkpoints_and_float32_islands_work(device):
    class Own(Sensitive):
        def forward(self, x):
            with torch.autocast(device, enabled=False):
                assert self.up(x.float()).dtype == torch.float32
            return checkpoint(super().forward, x, use_reentrant=False)

    model = apply(Stack(Own).to(device), CASTS)
    model(batches()[0].to(device)).sum().backward()
    assert model.embed.weight.grad.isfinite().all()


def test_an_error_in_forward_leaves_autocast_off(device):
    with pytest.raises(RuntimeError):
        apply(Stack().to(device), CASTS)(torch.randn(2, 3, device=device))
    assert not torch.is_autocast_enabled(device)


def test_float16_warns_of_underflow():
    assert "GradScaler" in apply(nn.Linear(2, 2), Recipe(techniques=(Casts(torch.float16),))).warnings[0]
