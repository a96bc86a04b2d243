"""Inductor up to the wrapper that it generates, which lists every allocation. No kernel is built."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import inspect
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import codecache, compile_fx, config, cpp_builder, cpu_vec_isa, pattern_matcher
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.compiler._cache import CacheArtifactManager
from torch.utils._pytree import tree_map_only

from fxmem._torch.compiled.frames import _routed, replaced
from fxmem._torch.cuda import attention_priority

_CUDA = torch.device("cuda", 0)
_RUNTIME = "fxmem.capture.compiled.runtime"  # has the names that a wrapper calls
_FRAME = re.compile(r'File "(.+)", line (\d+)')
# These run kernels, or keep something of them.
_OFF = """
    max_autotune max_autotune_gemm max_autotune_pointwise coordinate_descent_tuning benchmark_kernel
    benchmark_fusion benchmark_combo_kernel benchmark_harness shape_padding cpp_wrapper triton.cudagraphs
    triton.autotune_at_compile_time size_asserts alignment_asserts nan_asserts fx_graph_remote_cache
    bundle_triton_into_fx_graph_cache use_static_cuda_launcher autotune_local_cache
"""
_SETTINGS = {
    **dict.fromkeys(_OFF.split(), False),
    "triton.multi_kernel": 0,
    "compile_threads": 1,
    "cpp.vec_isa_ok": True,
}
# The modules whose functions remember what they have been told of the GPU.
_MEMOS = "torch.utils._triton", "torch._inductor.utils", "torch._inductor.codegen.common"


def is_set(options: dict[str, Any], name: str) -> bool:
    """Say whether one of Inductor's settings is on, by `torch.compile`'s keywords or for the process."""
    return bool(options.get(name, functools.reduce(getattr, name.split("."), config)))


def without_fusion(graph: fx.GraphModule, inputs: list[Any], device: torch.device) -> Callable[..., Any]:
    """Return what the backend "aot_eager" makes of a graph."""

    def run(part: fx.GraphModule, example: list[Any]) -> Any:
        _move(part, device, None)
        return boxed_nop(part, example)

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False):
        return aot_autograd(
            fw_compiler=run,
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )(graph, inputs)


def without_kernels(
    graph: fx.GraphModule,
    inputs: list[Any],
    options: dict[str, Any],
    gpu: dict[str, int] | None,
    folder: Path,
    is_users: Callable[[str], bool],
) -> Callable[..., Any]:
    """Return what Inductor makes of a graph, for a GPU with these `DeviceProperties` or for the CPU.

    Inductor's own caches keep the result, in `folder` if that can be written.
    """

    def load(original: Any, lowering: Any, code: Any) -> Any:
        code.value, code.line_map = _rewritten(code.value, functools.partial(_origin, lowering, is_users)), []
        return original(lowering, code)

    def lower(part: fx.GraphModule, example: list[Any], **keywords: Any) -> Any:
        with _routed(False), _told_of(gpu) if gpu else contextlib.nullcontext():
            return compile_fx.compile_fx_inner(part, _to_cuda(part, example) if gpu else example, **keywords)

    # What decides the wrapper, and is not in torch's keys.
    parts = [each for each in graph.modules() if isinstance(each, fx.GraphModule)]
    lines = [(node.stack_trace, _scope(node)) for each in parts for node in each.graph.nodes]
    backends = torch.backends.cuda
    kernels = [getattr(backends, f"{name}_sdp_enabled")() for name in ("flash", "mem_efficient", "cudnn")]
    tagging: Any = torch.compiler.config
    tag = repr(
        (tagging.cache_key_tag, gpu, lines, kernels, attention_priority(), torch.backends.cudnn.enabled)
    )
    with (
        _own_caches(folder / torch.__version__),
        mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", lambda: [cpu_vec_isa.VecAVX2()]),  # it builds
        mock.patch.multiple(cpp_builder, is_gcc=lambda: True, is_msvc_cl=lambda: False),
        replaced(pattern_matcher.ReplacementPatternEntry, "apply", _if_a_gpu_would)
        if gpu
        else contextlib.nullcontext(),
        tagging.patch(cache_key_tag=hashlib.sha256(tag.encode()).hexdigest()),
        torch._functorch.config.patch(
            force_non_lazy_backward_lowering=True, enable_remote_autograd_cache=False
        ),
        replaced(GraphLowering, "_compile_to_module_lines", load),
    ):
        return compile_fx.compile_fx(graph, inputs, lower, {**options, **_SETTINGS})  # type: ignore[return-value]


@contextlib.contextmanager
def _own_caches(folder: Path) -> Iterator[None]:
    def get_path(original: Any, name: str, extension: str, specified_dir: str = "") -> Any:
        # An entry holds its wrapper, and torch would trust a damaged file of that for ever.
        return original(name, extension, scratch if extension == "py" else specified_dir)

    def intact_entries(cache: Any, local: bool, remote: Any, key: str) -> Any:
        # Each is named by its hash. torch would log a damaged one at every use, or believe it.
        for file in Path(cache._get_tmp_dir_for_key(key)).glob("[!.]*"):
            with contextlib.suppress(OSError):
                if file.is_relative_to(folder) and file.name != codecache.sha256_hash(file.read_bytes()):
                    file.unlink()
        return entries(cache, local, remote, key)

    entries, folder = vars(codecache.GuardedCache)["iterate_over_candidates"].__func__, folder.absolute()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(
            os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder) if os.access(folder, os.W_OK) else scratch
        ),
        replaced(codecache, "get_path", get_path),
        mock.patch.object(codecache.GuardedCache, "iterate_over_candidates", classmethod(intact_entries)),
        mock.patch.object(codecache, "torch_key", _own_key),
        mock.patch.object(codecache.CacheBase, "get_system", lambda: {"hash": ""}),
        CacheArtifactManager.with_fresh_cache(),  # which `save_cache_artifacts` would give the user
    ):
        yield


def _if_a_gpu_would(original: Any, entry: Any, match: Any, *rest: Any) -> None:
    """Handwritten attention is fused while it is still on the CPU, and a GPU's rules are stricter."""
    if "query" in match.kwargs:
        check = inspect.getclosurevars(entry.extra_check).nonlocals["extra_check"]
        with contextlib.ExitStack() as stack:
            for node in {each for matched in match.nodes for each in matched.all_input_nodes}:
                moved = tree_map_only(FakeTensor, _on_cuda, node.meta.get("val"))
                stack.enter_context(mock.patch.dict(node.meta, val=moved))
            if not check(match):
                return
    original(entry, match, *rest)


@functools.cache
def _own_key() -> bytes:
    """Stands for torch's hash of all its source, which takes a second. The folder has the version."""
    package = Path(__file__).parents[2]
    patterns = "_torch/compiled/*.py", "capture/cuda/*.py", "devices/cuda/attention*.py"
    files = [file for pattern in patterns for file in package.glob(pattern)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()


def _move(graph: fx.GraphModule, device: torch.device, moved: Callable[[FakeTensor], Any] | None) -> None:
    for part in graph.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        for node in list(part.graph.nodes):
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda item: device if isinstance(item, torch.device) else item
            )
            if moved is None:
                continue
            if node.op == "get_attr" and isinstance(value := node.meta.get("val"), FakeTensor):
                with part.graph.inserting_after(node):  # a real constant, which cannot be on the GPU
                    settings: Any = {"dtype": value.dtype, "device": device}
                    ones = part.graph.call_function(
                        torch.ops.aten.full.default, ([*value.shape], 1), settings
                    )
                ones.meta = {**node.meta, "val": moved(value)}
                node.replace_all_uses_with(ones)
                part.graph.erase_node(node)
            elif "val" in node.meta:
                node.meta["val"] = tree_map_only(FakeTensor, moved, node.meta["val"])
        part.recompile()


def _on_cuda(tensor: FakeTensor) -> FakeTensor:
    with in_kernel_invocation_manager(tensor.fake_mode), torch.no_grad():
        meta = tensor.detach()
    return FakeTensor(tensor.fake_mode, meta, _CUDA)


def _to_cuda(graph: fx.GraphModule, inputs: list[Any]) -> list[Any]:
    _move(graph, _CUDA, _on_cuda)
    return tree_map_only(FakeTensor, _on_cuda, list(inputs))


@contextlib.contextmanager
def _told_of(gpu: dict[str, int]) -> Iterator[None]:
    properties = DeviceProperties(type="cuda", index=0, **gpu)  # type: ignore[arg-type]

    def describe(device: Any = None) -> Any:
        return torch.cuda.get_device_properties(0)  # which the capture answers

    def forget() -> None:
        for module in filter(None, map(sys.modules.get, _MEMOS)):
            for function in list(vars(module).values()):
                if type(function) is type(_own_key) and re.search("gpu|triton|device_mem", function.__name__):
                    function.cache_clear()

    with contextlib.ExitStack() as stack:
        stack.callback(forget)
        forget()
        for owner in (CudaInterface, CudaInterface.Worker):
            stack.enter_context(mock.patch.object(owner, "get_device_properties", describe))
        stack.enter_context(
            mock.patch.object(CudaInterface, "is_bf16_supported", lambda **_: gpu["major"] >= 8)
        )
        stack.enter_context(mock.patch.object(DeviceProperties, "create", lambda device: properties))
        stack.enter_context(mock.patch("torch._inductor.scheduler.has_triton", lambda: True))
        stack.enter_context(mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: ""))
        stack.enter_context(mock.patch("torch._inductor.utils.log.disabled", True))  # "Not enough SMs"
        yield


def _scope(node: fx.Node) -> str:
    """Return how the traced frame reached the module that a node is of, as "self.layers.0.mlp"."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("",)}
    words = re.findall(r"\w+", [*stack.values()][-1][0])
    return ".".join(word for word in words if word not in ("L", "getattr", "_modules"))


def _origin(lowering: Any, is_users: Callable[[str], bool], name: str) -> tuple[str, str, int] | None:
    """Return the scope, file and line of the last operation that is fused into a buffer."""
    buffer = lowering.name_to_buffer.get(name)
    if buffer is None:
        return None
    nodes = sorted(buffer.origins, key=lambda node: node._sort_key)
    for node in filter(None, [buffer.get_origin_node(), *reversed(nodes)]):
        places = [place for place in _FRAME.findall(node.stack_trace or "") if is_users(place[0])]
        if places or _scope(node):
            file, line = places[-1] if places else ("", 0)
            return _scope(node), file, int(line)
    return None


def _rewritten(source: str, origin: Callable[[str], Any]) -> str:
    """Return a wrapper with no kernel in it, whose statements say where they come from."""
    lines = []
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"), kind), given)
            ):
                lines.append(f"{name} = Kernel({name!r}, {_parameters(kind, given)!r})")
            case ast.FunctionDef() | ast.ClassDef():
                for inner in list(ast.walk(statement)):
                    if isinstance(inner, ast.FunctionDef | ast.With):
                        inner.body = [new for old in inner.body for new in _located(old, origin)]
                lines.append(ast.unparse(statement))
            case _ if not re.search("triton|async_compile|guards|_C\\b", text := ast.unparse(statement)):
                lines.append(text)
    names = f"from {_RUNTIME} import *"
    return "\n".join([names, *lines, names, "call = on_stand_ins(call)", ""])


def _parameters(kind: str, given: list[Any]) -> list[str]:
    if kind == "triton":
        found = re.search(rf"def {given[0].value}\((.*?)\):", given[1].value, re.DOTALL)
        return [each.split(":")[0].strip() for each in found[1].split(",")] if found else []
    return ["in_ptr" if each.startswith("const") else "out_ptr" for each in ast.literal_eval(given[0])]


def _located(statement: ast.stmt, origin: Callable[[str], Any]) -> list[ast.stmt]:
    if not isinstance(statement, ast.Assign | ast.Expr) or not isinstance(statement.value, ast.Call):
        return [statement]
    names = re.findall(r"\bbuf\d+\b", ast.unparse(statement))
    found = origin(names[0] if isinstance(statement, ast.Assign) else names[-1]) if names else None
    return [*ast.parse(f"comes_from{found!r}").body, statement] if found else [statement]
