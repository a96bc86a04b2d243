"""Triton kernels on stand-ins. The real runs use Triton's interpreter, on the CPU."""

import builtins
import copy

import pytest
import torch
from torch import nn

import fxmem
from fxmem.capture.cuda.triton_stores import written_arguments
from fxmem.devices import registry
from fxmem.graph import operation
from tests.capture.cuda.interpreter import no_cycles_left
from tests.spy import Spy

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
interpreted = pytest.importorskip("triton.runtime.interpreter").InterpretedFunction

X = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
MIB = 2**20


@pytest.fixture(autouse=True)
def own_rules(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", {})


def product(left, right, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(left + at, at < count) * tl.load(right + at, at < count), at < count)


KERNEL, INTERPRETED = triton.jit(product), interpreted(product)


def multiply(left, right, out=None, kernel=KERNEL, **options):
    out = torch.empty_like(left) if out is None else out
    grid = lambda meta: (triton.cdiv(left.numel(), meta["BLOCK"]),)  # noqa: E731
    kernel[grid](left, right, out, left.numel(), **(options or {"BLOCK": 2**14}))
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, run):
        ctx.save_for_backward(x)
        ctx.run = run
        return run(x, x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.run(ctx.saved_tensors[0], grad.contiguous()).mul_(2), None


class Net(nn.Module):
    def __init__(self, run=multiply):
        super().__init__()
        self.layer, self.run = nn.Linear(256, 256), run

    def forward(self, x):
        return Square.apply(self.layer(x), self.run)


def launches(report):
    return [operation(node) for node in report.graph.nodes if node.target is torch.ops.fxmem.launch.default]


def really(left, right, out=None):
    with no_cycles_left():
        return multiply(left, right, out, INTERPRETED)


def test_the_peak_is_the_real_runs():
    x = torch.ones(1024, 256)
    real = fxmem.measure(Net(really), x, device="cpu").peak_bytes
    for run in (really, multiply):
        report = fxmem.analyze(Net(run), x, device="cpu")
        assert report.peak_bytes == pytest.approx(real, abs=512) and not report.warnings


def test_a_launch_uses_every_tensor_and_writes_to_those_it_stores_through():
    forward, backward = launches(fxmem.analyze(Net(), X, device="T4"))
    assert (len(set(forward.reads)), len(set(backward.reads))) == (2, 3)
    assert [storage.name for storage in forward.writes] == ["empty_like"]


def test_what_a_kernel_writes_is_unknown_and_what_it_reads_stays_known():
    def step(model, x, optimizer):
        given, counts = (
            torch.full((4,), 3, device=x.device),
            torch.zeros(4, dtype=torch.int64, device=x.device),
        )
        multiply(given, given, counts)
        seen.append((given[0].item(), counts[0].item()))

    seen = Spy()
    (warning,) = fxmem.analyze(Net(), X, device="T4", step=step, optimizer=None).warnings
    assert "cannot know" in warning and seen[0] == (3, 1)


def tuned():
    configs = [triton.Config({"BLOCK": size}) for size in (64, 128)]
    return triton.autotune(configs, key=["count"], restore_value=["out"])(KERNEL)


def test_an_autotuner_costs_only_the_first_step_and_keeps_no_choice():
    kernel = tuned()
    report = fxmem.analyze(Net(lambda a, b: multiply(a, b, None, kernel, debug=False)), X, device="T4")
    assert report.peak_bytes == fxmem.analyze(Net(), X, device="T4").peak_bytes
    assert report.reserved_bytes > 256 * MIB and not kernel.cache and "do_bench" not in vars(kernel)


@pytest.mark.parametrize(
    "wrap", [lambda: tuned(), lambda: triton.heuristics({"BLOCK": lambda _: 64})(KERNEL)]
)
def test_a_rule_gets_meta_tensors_and_the_chosen_settings(wrap):
    kernel = wrap()
    fxmem.register_memory_rule(kernel, lambda left, right, out, count, BLOCK: left.is_meta * BLOCK * count)
    report = fxmem.analyze(Net(lambda a, b: multiply(a, b, None, kernel, debug=False)), X, device="T4")
    assert [each.scratch.blocks for each in launches(report)] == [(64 * X.numel(),)] * 2


def in_two_launches(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    assert left.is_cuda
    wide = left.repeat(1000, 1)
    multiply(wide, wide, wide, torch.library.wrap_triton(KERNEL))
    return multiply(left, right, None, torch.library.wrap_triton(KERNEL))


@pytest.mark.parametrize("define", [torch.library.triton_op, torch.library.custom_op])
def test_an_operation_made_of_launches_is_counted_in_full(define):
    op = define(f"rules_triton::{define.__name__}", in_two_launches, mutates_args=())
    report, plain = (fxmem.analyze(Net(run), X, device="T4") for run in (op, in_two_launches))
    assert report.peak_bytes == plain.peak_bytes > 1000 * X.nbytes and not report.warnings


def test_a_compiled_kernel_can_be_asked_and_launched_and_outlasts_the_capture():
    def run(left, right, kernel=KERNEL):
        out = torch.empty_like(left)
        compiled = kernel.warmup(left, right, out, left.numel(), BLOCK=2**14, grid=(1,))
        assert compiled.n_regs and compiled.metadata.shared
        compiled[(1, 1, 1)](left, right, out, left.numel())
        kept.append(compiled)
        return out

    kept = Spy()
    assert len(launches(fxmem.analyze(Net(lambda a, b: run(a, b, INTERPRETED)), X, device="T4"))) == 2
    out = torch.empty_like(X)
    kept[0][(1, 1, 1)](X, X, out, X.numel())
    assert torch.equal(out, X * X)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real driver answers for itself")
def test_the_driver_describes_the_simulated_gpu_and_is_gone_afterwards():
    def run(left, right):
        driver = triton.runtime.driver.active
        properties = driver.utils.get_device_properties(driver.get_current_device())
        seen.append((driver.get_current_target().arch, properties["multiprocessor_count"]))
        return multiply(left, right)

    seen = Spy()
    fxmem.analyze(Net(run), X, device="T4")
    assert seen[0] == (75, 40)
    with pytest.raises(RuntimeError, match="active drivers"):
        triton.runtime.driver.active  # noqa: B018


@pytest.mark.cuda
def test_with_a_gpu_nothing_is_launched_or_allocated_on_it():
    kernel = tuned()

    def run(left, right):
        assert triton.runtime.driver.active.get_current_target().backend == "cuda"
        return multiply(left, right, None, kernel, debug=False)

    model, x = Net(run).cuda(), X.cuda()
    torch.cuda.reset_peak_memory_stats()
    assert len(launches(fxmem.analyze(model, x))) == 2 and not kernel.cache
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@triton.jit
def put(value, where):
    tl.store(where, value)


@triton.jit
def many_stores(index, scattered, helped, counted, block, chosen, other, described, source, passed, given, F):
    at = tl.load(index)
    data = tl.load(source + at).to(source.dtype.element_ty)
    scattered += at
    tl.store(value=data, pointer=scattered)
    put(where=helped + at, value=tl.load(source))
    tl.atomic_add(counted, 1)
    tile = tl.make_block_ptr(block, (8,), (1,), (0,), (8,), (0,))
    for _ in range(2):
        tl.store(tile, data)
        tile = tl.advance(tile, (8,))
    first, _ = (chosen, 0) if at else (other, 0)
    tl.store(first, data)
    described.store([0], data)
    F(passed, given)


def test_stores_are_followed_through_pointers_helpers_and_descriptors():
    names = set(many_stores.arg_names)
    assert names - written_arguments(many_stores.fn) == {"index", "source", "F"}


class SquareInPlace(torch.autograd.Function):
    """Overwrites its input in forward, as Liger's RoPE does, and tells autograd nothing."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return really(x, x, x).view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class SquareSpendingItsInput(torch.autograd.Function):
    """Overwrites its input in backward, as Liger's SwiGLU does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return really(x, x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return really(x, 2 * grad.contiguous(), x)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.up, self.down = function, nn.Linear(256, 512), nn.Linear(512, 256)

    def forward(self, x):
        x = x if self.function is None else self.function.apply(x)
        return self.down(self.up(x.sigmoid()).tanh().sigmoid())


class Overwrites(nn.Module):
    """A block's input is overwritten inside it, or after it."""

    def __init__(self, function, inside):
        super().__init__()
        self.layer, self.after = nn.Linear(256, 256), None if inside else function
        self.blocks = nn.Sequential(*(Block(function if inside else None) for _ in range(2)))

    def forward(self, x):
        hidden = self.layer(x)
        result = self.blocks(hidden)
        return result if self.after is None else result + self.after.apply(hidden)


def gradients(model):
    model.zero_grad()
    model(X).square().sum().backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


@pytest.mark.parametrize("function", [SquareInPlace, SquareSpendingItsInput])
@pytest.mark.parametrize("example", [X.repeat(64, 1), None], ids=["planned", "no example"])
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "after"])
@pytest.mark.filterwarnings("ignore:.*keeps its activations")
def test_regions_around_kernels_that_overwrite_give_eagers_gradients(function, example, inside):
    torch.manual_seed(0)
    model = Overwrites(function, inside)
    expected = gradients(copy.deepcopy(model))
    config = fxmem.Config(mode=fxmem.OptimizationMode.AGGRESSIVE, use_tiling=False)
    step = {} if example is None else {"device": "cpu", "optimizer": None}
    transformed = fxmem.transform(model, example, config=config, **step)
    assert example is None or transformed.plan.regions
    for _ in range(3):
        torch.testing.assert_close(gradients(transformed), expected)


def test_a_kernel_in_a_script_is_read(monkeypatch):
    monkeypatch.setitem(globals(), "__builtins__", builtins)  # a module in `__main__`, elsewhere a dict

    def fill(out, value):
        tl.store(out, value)

    assert written_arguments(triton.jit(fill).fn) == {"out"}
