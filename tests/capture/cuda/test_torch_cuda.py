"""Code that was written for a GPU runs as written under analysis, and the process is left as it was."""

import functools
import inspect
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from fxmem._torch.cuda import foreach_classes
from fxmem.graph import operation
from tests.spy import Spy

MIB = 2**20
CUDA = torch.device("cuda", 0)


def without_gpu(test):
    on_cpu = pytest.mark.parametrize("device", ["cpu"])(test)
    return pytest.mark.skipif(torch.cuda.is_available(), reason="about machines that have no GPU")(on_cpu)


@pytest.fixture(autouse=True)
def machine(device):
    """Each test runs with no GPU in use, and with one that has a context."""
    torch.ones(1, device=device)


def run(body, device="A100-80GB", **step):
    return fxmem.analyze(nn.Identity(), (), step=lambda *_: body(), optimizer=None, device=device, **step)


def in_default_device():
    with torch.device("cuda"):
        return torch.zeros(MIB)


ON_THE_GPU = {
    "cuda()": lambda: torch.zeros(MIB).cuda(non_blocking=True),
    "to a name": lambda: torch.zeros(MIB, dtype=torch.float64).to("cuda:0", torch.float32),
    "to an index": lambda: torch.zeros(MIB).to(0),
    "to a keyword": lambda: torch.zeros(MIB).to(device=torch.device("cuda")),
    "factory": lambda: torch.randn(MIB, device="cuda", generator=torch.Generator("cuda").manual_seed(0)),
    "factory by index": lambda: torch.zeros(MIB, device=torch.cuda.current_device()),
    "pinned": lambda: torch.zeros(MIB, pin_memory=True).pin_memory().cuda(),
    "data": lambda: torch.tensor([0.0] * MIB, device="cuda", requires_grad=True),
    "as_tensor": lambda: torch.as_tensor(torch.zeros(MIB), device="cuda"),
    "new": lambda: torch.zeros(0, device="cuda").new(MIB),
    "new_tensor": lambda: torch.zeros(0, device="cuda").new_tensor([0.0] * MIB),
    "legacy type": lambda: torch.zeros(MIB).type(torch.cuda.FloatTensor),
    "type of another": lambda: torch.zeros(MIB).type(torch.zeros(0, device="cuda").type()),
    "default device": in_default_device,
    "module": lambda: nn.Linear(1024, 1024, bias=False).to("cuda").weight,
}


@pytest.mark.parametrize("way", ON_THE_GPU)
def test_every_way_to_the_gpu_is_counted_there(way):
    def body():
        tensor = ON_THE_GPU[way]()
        assert (tensor.device, tensor.is_cuda, tensor.is_cpu, tensor.get_device()) == (CUDA, True, False, 0)

    report = run(body)
    assert (report.peak_bytes, report.warnings) == (4 * MIB, [])


def test_what_moves_to_the_host_is_not_counted():
    def body():
        kept = [torch.ones(MIB // 4, device="cuda").cpu() for _ in range(8)]
        assert torch.cat(kept).device == torch.device("cpu")

    assert run(body).peak_bytes == MIB


def test_a_second_gpu_is_counted_on_the_first_with_a_warning():
    report = run(lambda: torch.ones(8, device="cuda:1"))
    assert "cuda:1" in report.warnings[0] and __file__ in report.warnings[0]


def test_a_model_can_be_moved_inside_the_step():
    def step(model, x, optimizer):
        model.cuda().to("cuda")(x.cuda())[0].sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model, x = nn.GRU(64, 64), torch.ones(5, 3, 64)
    moved, plain = (fxmem.analyze(model, x, step=step), fxmem.analyze(model, x))
    assert moved.breakdown["parameters"] == plain.breakdown["parameters"]
    assert all(parameter.is_cpu for parameter in model.parameters())


def test_backward_code_sees_the_gpu_too():
    seen = Spy()

    class Doubled(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            seen.append(x.dtype)
            return x * 2

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, grad):
            seen.append(grad.device)
            return grad * torch.full((1,), 2.0, device="cuda")

    fxmem.analyze(nn.Linear(4, 4), torch.ones(2, 4), loss=lambda y: Doubled.apply(y).sum(), autocast="fp16")
    assert set(seen) == {torch.float32, CUDA}


def test_empty_cache_lowers_the_reserve():
    def body(empty):
        torch.empty(40 * MIB, dtype=torch.uint8, device="cuda")
        empty()
        torch.empty(60 * MIB, dtype=torch.uint8, device="cuda")
        empty()

    assert run(lambda: body(lambda: None)).reserved_bytes == 100 * MIB
    assert run(lambda: body(torch.cuda.empty_cache)).reserved_bytes == 60 * MIB


def test_the_runtime_answers_for_the_simulated_card():
    def body():
        assert torch.cuda.is_available() and torch.cuda.device_count() == 1
        assert torch.cuda.get_device_capability() == (7, 5) and "T4" in torch.cuda.get_device_name(0)
        assert not torch.cuda.is_bf16_supported(including_emulation=False)
        assert torch.accelerator.current_accelerator().type == "cuda"
        torch.cuda.reset_peak_memory_stats()
        start, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
        start.record()
        with (
            torch.cuda.device(0),
            torch.cuda.stream(stream),
            torch.cuda.nvtx.range("x"),
            torch.random.fork_rng([0]),
        ):
            kept = torch.ones(MIB, device="cuda") + 1
        kept.record_stream(torch.cuda.current_stream())
        torch.cuda.synchronize()
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4 * MIB, 8 * MIB)
        assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties(0).total_memory

    assert run(body, "T4").peak_bytes == 8 * MIB


@pytest.mark.parametrize("fused", [None, True])
def test_a_scaled_and_clipped_step_reaches_the_optimizer_in_one_capture(fused):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)

        def step(model, x, optimizer):
            scaler = torch.cuda.amp.GradScaler()
            with torch.cuda.amp.autocast():
                output = model(x)
            assert output.dtype == torch.float16
            scaler.scale(output.sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            assert {state["step"].is_cuda for state in optimizer.state.values()} == {bool(fused)}

        optimizer = functools.partial(torch.optim.AdamW, fused=fused)
        report = fxmem.analyze(nn.Linear(64, 64), torch.ones(2, 64), step=step, optimizer=optimizer)
    names = {
        str(operation(node).target).split(".")[1] for node in report.graph.nodes if operation(node).writes
    }
    assert {"_fused_adamw_" if fused else "_foreach_addcdiv_", "_foreach_mul_", "_amp_update_scale_"} <= names
    assert report.breakdown["optimizer"] == 2 * 4 * (64 * 64 + 64) + (2 * 4 if fused else 0)
    assert not report.warnings


@pytest.mark.parametrize(
    ("kind", "settings", "copies"),
    [
        ("SGD", {"momentum": 0.9}, 1),
        ("SGD", {"momentum": 0.9, "fused": True}, 1),
        ("Adam", {"amsgrad": True}, 3),
        ("RMSprop", {}, 1),
        ("Adagrad", {}, 1),
        ("NAdam", {}, 2),
        ("RAdam", {}, 2),
        ("Adamax", {}, 2),
    ],
)
def test_optimizers_keep_their_state_on_the_gpu_and_their_counters_off_it(kind, settings, copies):
    optimizer = functools.partial(getattr(torch.optim, kind), **settings)
    report = fxmem.analyze(nn.Linear(64, 64, bias=False), torch.ones(2, 64), optimizer=optimizer)
    assert (report.breakdown["optimizer"], report.warnings) == (copies * 4 * 64 * 64, [])


@without_gpu
def test_an_autocast_that_torch_turned_off_beforehand_is_pointed_out():
    with pytest.warns(UserWarning, match="Disabling"):
        context = torch.autocast("cuda")

    def body():
        with context:
            torch.ones(2, device="cuda")

    assert "autocast" in run(body).warnings[0]


@without_gpu
def test_libraries_and_imports_keep_no_answer_about_a_gpu_that_is_not_there(tmp_path, monkeypatch):
    installed = tmp_path / "site-packages"
    installed.mkdir()
    (installed / "cached_library.py").write_text(
        "import functools, torch\n"
        "@functools.cache\ndef has_gpu(): return torch.cuda.is_available()\n"
        "@functools.cache\ndef capability(): return torch.cuda.get_device_capability()\n"
    )
    (tmp_path / "own_settings.py").write_text("import torch\nHAS_GPU = torch.cuda.is_available()\n")
    monkeypatch.syspath_prepend(installed)
    monkeypatch.syspath_prepend(tmp_path)
    seen = Spy()

    def body():
        import cached_library
        import own_settings

        seen.append((cached_library.has_gpu(), own_settings.HAS_GPU, cached_library.capability()))

    try:
        run(body, "T4")
        run(body, "H100")
    finally:
        del sys.modules["cached_library"], sys.modules["own_settings"]
    assert set(seen) == {(False, False, (7, 5)), (False, False, (9, 0))}


def process_state():
    owners = [torch, torch.cuda, torch.cuda.memory, torch.cuda.nvtx, torch.cuda.amp.common, torch.accelerator]
    owners += [torch.autograd, torch.autocast, torch.cuda.Stream, torch.cuda.Event, nn.RNNBase, torch.Tensor]
    owners += [
        torch.autograd.Function,
        torch.cuda.random,
        torch.cuda.CUDAGraph,
        torch.accelerator.device_index,
    ]
    return (
        [
            {
                name: id(item)
                for name, item in vars(owner).items()
                if inspect.isroutine(item) or callable(item)
            }
            for owner in owners
        ],
        [list(classes) for classes in foreach_classes()],
        torch._C._dispatch_get_registrations_for_dispatch_key("AutocastIPU"),
        torch._C._len_torch_function_stack(),
        torch.is_autocast_enabled("cuda"),
        torch.get_autocast_dtype("cuda"),
    )


@pytest.mark.parametrize("failure", [None, ValueError, KeyboardInterrupt])
def test_nothing_stays_patched_or_registered(failure):
    def body():
        with torch.autocast("cuda", torch.bfloat16):
            torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")
            if failure:
                raise failure

    run(lambda: None)  # for the imports that a first capture makes
    before = process_state()
    if failure:
        with pytest.raises(KeyboardInterrupt if failure is KeyboardInterrupt else fxmem.CaptureError):
            run(body)
    else:
        run(body)
    assert process_state() == before


def test_real_training_in_another_thread_is_unaffected():
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.TransformerEncoderLayer(8, 2, 16), nn.BatchNorm1d(3), nn.RMSNorm(8), nn.GRU(8, 4)
        )
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            with torch.autocast("cpu"):
                output = model(torch.randn(5, 3, 8, generator=torch.Generator().manual_seed(1)))[0]
            F.dropout(output.float()).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return [parameter.tolist() for parameter in model.parameters()], torch.cuda.is_available()

    meanwhile = Spy()

    def body():
        with torch.autocast("cuda"):
            thread = threading.Thread(target=lambda: meanwhile.append(train()))
            thread.start()
            thread.join()

    run(body)
    assert meanwhile == [train()] * 2


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_a_model_that_is_on_a_gpu_allocates_nothing_there():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)), torch.ones(8, 64)
    expected = fxmem.analyze(model, x, autocast="fp16").peak_bytes
    model, x = model.cuda(), x.cuda()
    torch.cuda.reset_peak_memory_stats()
    assert fxmem.analyze(model, x, autocast="fp16").peak_bytes == expected
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
