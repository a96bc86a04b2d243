"""Compiled steps against real ones. Inductor's real runs have kernels that do nothing, so no C++ is built."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from benchmarks.workloads import Case, build, trainer
from fxmem.capture import record
from fxmem.capture.compiled.runtime import RUNNING
from fxmem.graph import Phase, operation
from fxmem.step import Step

MIB = 2**20


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 128, bias=False), nn.Linear(128, 32, bias=False)

    def forward(self, x):
        return self.down(self.up(x).sin().cos())


def blocks(count=1, **step):
    return Case(
        nn.Sequential(*(Block() for _ in range(count))), torch.randn(2048, 32), loss=torch.sum, **step
    )


def analyze(case, device="cpu", **step):
    return fxmem.analyze(case.model, case.inputs, device=device, **case.step, **step)


def recorded(model, inputs, **step):
    recording = record(Step.parse(model, inputs, {"loss": torch.sum, **step}))
    assert recording.is_compiled, recording.warnings
    return [operation(node) for node in recording.graph.nodes if operation(node).target]


def by_block(case, **keywords):
    for block in case.model:
        block.compile(**keywords)
    return case.model


@pytest.fixture(autouse=True)
def no_compiled_code(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    yield
    torch.compiler.reset()


@pytest.fixture
def idle_kernels():
    from torch._inductor import async_compile, codecache, config

    with (
        mock.patch.object(async_compile.AsyncCompile, "cpp_pybinding", lambda *_: lambda *_: None),
        mock.patch.object(codecache, "torch_key", lambda: b""),
        config.patch({"cpp.vec_isa_ok": True, "compile_threads": 1}),
    ):
        yield


@pytest.fixture
def lowered(monkeypatch):
    """The graphs that Inductor generates code for."""
    from torch._inductor.graph import GraphLowering

    seen, codegen = [], GraphLowering.codegen

    def noted(self):
        seen.append(all(each.recorder.busy for each in RUNNING))  # else the watchdog would end a long one
        return codegen(self)

    monkeypatch.setattr(GraphLowering, "codegen", noted)
    return seen


def test_blocks_are_compiled_once_and_predicted_to_the_byte(idle_kernels, lowered, tmp_path, monkeypatch):
    monkeypatch.setenv("FXMEM_CACHE_DIR", str(tmp_path / "ours"))
    case, settings = blocks(4), (dict(os.environ), torch._inductor.config.get_config_copy())
    case.inputs.requires_grad_()
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        report = analyze(case, compile={"blocks": True})
        assert torch.compiler.save_cache_artifacts() is None
    assert lowered == [True, True]  # forward and backward
    assert not list(tmp_path.rglob("*.py"))  # torch would never replace a damaged one
    assert report.to_dict()["compiled"] and "compiled" in str(report).splitlines()[0]
    assert (dict(os.environ), torch._inductor.config.get_config_copy()) == settings
    assert os.listdir(tmp_path) == ["ours"] and os.listdir(tmp_path / "ours/compile") == [torch.__version__]

    by_block(case)
    assert analyze(case).peak_bytes == report.peak_bytes and len(lowered) == 2
    (entry,) = tmp_path.glob("ours/compile/*/aotautograd/*/*")
    entry.write_bytes(b"cut short")
    assert analyze(case).peak_bytes == report.peak_bytes and len(lowered) == 2
    assert b"cut short" not in [each.read_bytes() for each in entry.parent.iterdir()]
    assert analyze(case, compile=False).peak_bytes > 1.3 * report.peak_bytes

    def real(case):
        case.inputs.requires_grad_()
        return by_block(case)

    assert report.peak_bytes == pytest.approx(true_peak(trainer(lambda: blocks(4), real)), abs=512)


def test_fsdp_around_compiled_blocks(idle_kernels):
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def sharded(case):
        mesh = torch.distributed.init_device_mesh("cpu", (4,))
        for module in (*by_block(case), case.model):
            fully_shard(module, mesh=mesh)
        return case.model

    def make():
        case = blocks(3)
        case.inputs.requires_grad_()
        return case

    report = analyze(make(), compile={"blocks": True}, parallel=fxmem.FSDP(4))
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        true = true_peak(trainer(make, sharded))
    finally:
        torch.distributed.destroy_process_group()
    assert report.to_dict()["compiled"] and report.peak_bytes == pytest.approx(true, rel=0.002)


class Broken(Block):
    def forward(self, x):
        kept = (x[:, 0] > 1).sum()
        torch._dynamo.graph_break()
        return super().forward(x[: int(kept)])


def test_a_size_crosses_a_graph_break_under_autocast_with_a_compiled_loss():
    def make():
        loss = torch.compile(lambda output: output.float().exp().sum(), backend="aot_eager", dynamic=True)
        return Case(Broken(), torch.randn(8192, 32), loss=loss, autocast=torch.bfloat16)

    report = analyze(build(make), compile={"backend": "aot_eager"})
    true = true_peak(trainer(make, lambda case: torch.compile(case.model, backend="aot_eager")))
    assert report.to_dict()["compiled"] and not any("guess" in text for text in report.warnings)
    assert report.peak_bytes == pytest.approx(true, rel=0.01)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 64, bias=False)

    def forward(self, x):
        assert x.is_cuda and x.device.type == "cuda"
        q = self.qkv(x * torch.ones(64, device="cuda"))
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)


def test_a_gpu_gets_its_own_kernels_and_buffers_keep_their_lines():
    model, step = nn.Sequential(Attention()), {"device": "A100-40GB", "autocast": "bf16"}
    operations = recorded(model, torch.randn(2, 2, 125, 64), **step, compile={"mode": "reduce-overhead"})
    for name, phase in (("attention", Phase.FORWARD), ("attention_backward", Phase.BACKWARD)):
        (found,) = (op for op in operations if op.target.name().endswith(f"flash_{name}"))
        assert (found.phase, found.site.module, found.site.file) == (phase, "0", __file__)
        assert found.site.line == Attention.forward.__code__.co_firstlineno + 3
        assert found.allocates[0].value.dtype == torch.bfloat16
    assert {op.site.module for op in operations if op.target.name() == "aten::mm.out"} == {"0.qkv"}
    assert all("CUDA graphs" in op.scratch.reason for op in operations)
    assert any("pads this matmul" in op.scratch.reason for op in operations)  # 500 rows of bf16
    assert any("autotuning" in op.scratch.reason and op.scratch.unknown > 256 * MIB for op in operations)


def test_the_users_compiled_code_stays_and_is_not_used_up():
    graphs = []
    case = blocks()
    theirs = torch.compile(
        case.model[0], backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    with torch._dynamo.config.patch(recompile_limit=2):
        theirs(case.inputs)
        for _ in range(2):
            assert analyze(case, compile={"backend": "aot_eager", "blocks": False}).to_dict()["compiled"]
            recorded(case.model[0], case.inputs, device="cpu", compile={"backend": "aot_eager"})
        theirs(case.inputs)
        assert len(graphs) == 1
        theirs(case.inputs[:5])
    assert len(graphs) == 2


def test_many_analyses_do_not_use_up_the_limit_on_all_entries():
    graphs, case = [], blocks()
    theirs = torch.compile(case.model[0], backend=lambda graph, _: graphs.append(graph) or graph)
    with torch._dynamo.config.patch(accumulated_recompile_limit=3):
        theirs(case.inputs)
        for _ in range(2):
            recorded(case.model[0], case.inputs, device="cpu", compile={"backend": "aot_eager"})
        theirs(case.inputs[:5])
    assert len(graphs) == 2


def test_no_cpp_compiler_and_no_writable_cache_is_needed(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FXMEM_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr("torch._inductor.cpp_builder.get_cpp_compiler", None)
    monkeypatch.delattr(subprocess.Popen, "_execute_child")
    recorded(Block(), torch.randn(8, 32), device="cpu", compile=True)


class Handwritten(Attention):
    def forward(self, x):
        q = self.qkv(x)
        return torch.matmul(q, q.transpose(-2, -1)).div(8.0).softmax(dim=-1).matmul(q)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_fuses_no_float32_attention_without_tf32(dtype):
    step = {"device": "A100-40GB", "dtype": dtype, "training": False, "compile": True}
    operations = recorded(Handwritten(), torch.randn(2, 2, 128, 64, dtype=dtype), **step)
    assert any("attention" in op.target.name() for op in operations) == (dtype is torch.bfloat16)


def test_a_compiled_model_with_a_compiled_part_is_compiled_whole():
    case = blocks(2)
    whole = analyze(case, compile={"backend": "aot_eager"}).peak_bytes
    case.model[0].compile(backend="aot_eager")
    assert analyze(case).peak_bytes != whole
    case.model = torch.compile(case.model, backend="aot_eager")
    assert analyze(case).peak_bytes == whole


def test_compiled_blocks_on_a_torch_without_the_private_modules(monkeypatch):
    case = blocks()
    by_block(case)
    monkeypatch.setitem(sys.modules, "fxmem._torch.compiled.frames", None)
    assert "EAGER" in analyze(case).warnings[0] and not RUNNING


def test_a_torch_that_cannot_be_followed_gives_eagers_figure_and_says_so(monkeypatch):
    case = blocks()
    monkeypatch.delattr("torch._inductor.graph.GraphLowering._compile_to_module_lines")
    with torch._dynamo.config.patch(suppress_errors=True):
        report = analyze(case, compile=True)
    assert report.peak_bytes == analyze(case).peak_bytes and not report.to_dict()["compiled"]
    assert "EAGER" in report.warnings[0] and "_compile_to_module_lines" in report.warnings[0]


@pytest.mark.parametrize("wrong", ["yes", {"mod": "default"}, {"mode": "fastest"}, {"options": {"x": 1}}])
def test_wrong_keywords_are_named(wrong):
    with pytest.raises(fxmem.InputError, match="compile="):
        analyze(blocks(), compile=wrong)


def test_a_trainer_with_torch_compile_needs_no_keyword(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(Block):
        def forward(self, x, labels):
            return {"loss": super().forward(x).sum()}

    rows = [{"x": torch.randn(256, 32), "labels": 0}] * 8
    arguments = transformers.TrainingArguments(tmp_path, torch_compile_backend="aot_eager", report_to=[])
    trainer = transformers.Trainer(Model(), arguments, train_dataset=rows)
    compiled, eager = (fxmem.analyze(trainer, device="T4", **step) for step in ({}, {"compile": False}))
    assert compiled.to_dict()["compiled"] and not eager.to_dict()["compiled"], compiled.warnings
    assert compiled.peak_bytes != eager.peak_bytes


def test_a_compiled_step_may_keep_its_graph_and_run_its_optimizer():
    @torch.compile(backend="aot_eager")
    def step(model, x, optimizer):
        output = model(x)
        output.sum().backward(retain_graph=True)
        output.mean().backward()
        optimizer.step()

    case = blocks()
    report = fxmem.analyze(case.model, case.inputs, step=step, device="cpu")
    assert report.to_dict()["compiled"] and "optimizer's compiled step" in report.warnings[0]
