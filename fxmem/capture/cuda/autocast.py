"""CUDA's autocast, for stand-ins: the lists of ATen/autocast_mode.h, and its cache of converted weights.

Whether it is on, and its dtype, are torch's own thread-local state, which every build has.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fxmem._torch import cuda as private
from fxmem._torch import dispatch
from fxmem.capture.cuda.routes import Kernel, Resume, is_routed
from fxmem.capture.recorder.dispatch_mode import Recorder
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.tensors.op_schema import map_tensors, tensors_in

aten = torch.ops.aten

_LOWER = """
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution cudnn_convolution cudnn_convolution_transpose prelu addmm addmv addr
    matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp linalg_matrix_sqrth upsample_nearest1d
    _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
    upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
"""
_FLOAT32_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
# torchvision/_autograd_registrations.py
_VISION = " ".join(
    f"torchvision::{name}"
    for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
)


def _eligible(item: Any) -> bool:
    """Any host tensor but a scalar would be on the GPU in a real run, or the operation would refuse it."""
    if not isinstance(item, Tensor) or not item.is_floating_point() or item.dtype == torch.float64:
        return False
    return is_routed(item) or item.dim() > 0


class _Policies:
    """Each policy takes the operation, how to run it, its arguments and its keyword arguments."""

    def __init__(self) -> None:
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a weight, and its converted copy
        self.inside = False  # an operation that a policy covers is running; its parts are left alone

    def lower(self, op: Any, run: Resume, args: Any, kwargs: dict[str, Any]) -> Any:
        return run(*self._cast_all(torch.get_autocast_dtype("cuda"), args), **kwargs)

    def float32(self, op: Any, run: Resume, args: Any, kwargs: dict[str, Any]) -> Any:
        return run(*self._cast_all(torch.float32, args), **kwargs)

    def float32_inside(self, op: Any, run: Resume, args: Any, kwargs: dict[str, Any]) -> Any:
        return map_tensors(self.float32(op, run, args, kwargs), lambda result: result.to(args[0].dtype))

    def widest(self, op: Any, run: Resume, args: Any, kwargs: dict[str, Any]) -> Any:
        wide = any(_eligible(tensor) and tensor.dtype == torch.float32 for tensor in tensors_in(args))
        return (self.float32 if wide else self.lower)(op, run, args, kwargs)

    def float32_result(self, op: Any, run: Resume, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _eligible(args[0]) or private.named_arguments(op, args, kwargs).dtype is not None:
            return run(*args, **kwargs)
        if op in (aten.softmax.int, aten.log_softmax.int):
            return run(*args[:2], torch.float32)
        return run(*args, **{**kwargs, "dtype": torch.float32})

    def norm(self, op: Any, run: Resume, args: Any, kwargs: dict[str, Any]) -> Any:
        call = private.named_arguments(op, args, kwargs)
        dtype = torch.float32 if _eligible(call.self) else call.self.dtype
        return aten.norm(
            call.self, call.p, getattr(call, "dim", []), getattr(call, "keepdim", False), dtype=dtype
        )

    def refused(self, op: Any, run: Resume, args: Any, kwargs: dict[str, Any]) -> Any:
        raise RuntimeError(
            "binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them. "
            "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
        )

    def _cast_all(self, dtype: torch.dtype, args: Any) -> list[Any]:
        # Last argument first, as compiled: the order decides when backward converts each gradient.
        return [self._cast(dtype, item) for item in reversed(args)][::-1]

    def _cast(self, dtype: torch.dtype, item: Any) -> Any:
        if isinstance(item, list):
            return [self._cast(dtype, entry) for entry in item]
        if not _eligible(item) or item.dtype == dtype:
            return item
        is_weight = (
            item.dtype == torch.float32 and item.requires_grad and item.is_leaf and not dispatch.is_view(item)
        )
        if not is_weight or not torch.is_autocast_cache_enabled() or torch.is_inference_mode_enabled():
            return item.to(dtype)
        if id(item) not in self.cache:
            self.cache[id(item)] = item, item.to(dtype)
        return self.cache[id(item)][1]


def policy_names() -> dict[Any, str]:
    """Return the name of the policy for each overload that CUDA's autocast covers in this version."""
    lists = {
        "lower": _LOWER,
        "float32": f"{_FLOAT32} torchvision::nms",
        "float32_inside": _VISION,
        "float32_result": _FLOAT32_RESULT,
        "widest": _WIDEST,
        "norm": "norm.Scalar norm.ScalarOpt_dim",
        "refused": "binary_cross_entropy",
    }
    found = {}
    for policy, names in lists.items():
        for name in names.split():
            qualified = name if "::" in name else f"aten::{name}"
            if private.has_kernel(qualified, "AutocastCUDA"):
                path = qualified.replace("::", ".") + ("" if "." in name else ".default")
                found[operator.attrgetter(path)(torch.ops)] = policy
    return found


def _under_autocast(op: Any, policies: _Policies, policy: str, route: Kernel | None) -> Kernel:
    def kernel(resume: Resume, *args: Any, **kwargs: Any) -> Any:
        run = resume if route is None else functools.partial(route, resume)
        if (
            policies.inside
            or not torch.is_autocast_enabled("cuda")
            or not any(map(is_routed, tensors_in(args)))
        ):
            return run(*args, **kwargs)
        try:
            policies.inside = True
            return getattr(policies, policy)(op, run, args, kwargs)
        finally:
            policies.inside = False

    return kernel


@contextlib.contextmanager
def cuda_autocast(recorder: Recorder, routes: Mapping[Any, Kernel]) -> Iterator[dict[Any, Kernel]]:
    """Yield `routes` with autocast in front of them, for the caller to register.

    Other operations get their kernels when autocast is first turned on, so a step without it pays nothing.
    """
    policies, has_gpu = _Policies(), torch.cuda.is_available()
    kernels = {op: _under_autocast(op, policies, name, routes.get(op)) for op, name in policy_names().items()}
    waiting = {op: kernel for op, kernel in kernels.items() if op not in routes}
    made_here = weakref.WeakSet[torch.autocast]()

    def switch(original: Any, *args: Any) -> None:
        original(*args)
        if waiting and torch.is_autocast_enabled("cuda"):
            stack.enter_context(dispatch.routes(waiting))
            waiting.clear()

    def clear(original: Any) -> None:
        original()
        policies.cache.clear()

    def make(original: Any, context: torch.autocast, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        made_here.add(context)

    def enter(original: Any, context: torch.autocast) -> Any:
        result = original(context)
        turned_off = context.device == "cuda" and not torch.is_autocast_enabled("cuda") and not context.prev
        if turned_off and context not in made_here and not has_gpu:
            recorder.warn(
                "enters a torch.autocast that was made before the analysis and is off, as all are "
                "without a GPU. If it should be on, make it inside the step, or pass autocast=."
            )
        return result

    with contextlib.ExitStack() as stack:
        stack.callback(policies.cache.clear)
        stack.enter_context(for_this_thread(torch, "set_autocast_enabled", switch))
        stack.enter_context(for_this_thread(torch, "clear_autocast_cache", clear))
        stack.enter_context(for_this_thread(torch.autocast, "__init__", make))
        stack.enter_context(for_this_thread(torch.autocast, "__enter__", enter))
        yield {op: kernels.get(op, route) for op, route in routes.items()}
