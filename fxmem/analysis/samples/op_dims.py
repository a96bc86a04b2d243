"""Which dimensions of its arguments each ATen operation keeps apart, in the manner of `einsum`.

Dimensions with one label run together. An operation mixes the entries along a dimension that has no label,
along one whose label its result lacks, and along all of an argument that is not listed.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fxmem.capture.tensors.op_schema import tensors_in

Labels = tuple[Hashable, ...]


class Dims(NamedTuple):
    arguments: Mapping[str, Labels]
    results: Sequence[Labels]  # those beyond it are a kernel's workspace
    degree: int | None = None  # it sums (1) or averages (0) over the labels that its result lacks


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Beside those that torch tags as pointwise.
_POINTWISE = _names(
    """_to_copy copy clone fill where masked_fill native_dropout bernoulli normal poisson binomial
    _standard_gamma gelu silu mish elu celu leaky_relu _prelu_kernel rrelu_with_noise hardtanh hardswish
    hardsigmoid hardshrink softshrink softplus threshold log_sigmoid_forward floor_divide rsub complex polar
    __and__ __or__ __iand__ __ior__ __lshift__ __rshift__ _conj_physical lift_fresh_copy
    fake_quantize_per_tensor_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams"""
)
_ELEMENT_LOSSES = _names(
    """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits"""
)
_ALONG = _names(
    """sum nansum mean prod amax amin aminmax max min argmax argmin any all var std var_mean std_mean norm
    linalg_vector_norm logsumexp median nanmedian mode kthvalue count_nonzero _softmax _log_softmax
    _safe_softmax cumsum cumprod cummax cummin logcumsumexp sort topk flip roll glu gather scatter scatter_add
    scatter_reduce _fft_r2c _fft_c2r _fft_c2c cat rot90 linalg_cross slice_scatter narrow_copy"""
)
_MATRIX = _names(
    """tril triu linalg_cholesky_ex linalg_inv_ex linalg_solve_triangular _linalg_solve_ex cholesky_solve
    cholesky_inverse _linalg_det _linalg_slogdet _linalg_svd _linalg_eigh linalg_qr linalg_pinv
    linalg_matrix_exp"""
)
# Each works on so many last dimensions, and keeps the others apart.
_LAST = {
    **dict.fromkeys(_names("multinomial searchsorted _sample_dirichlet gemm_4bit gemv_4bit"), 1),
    **dict.fromkeys(_MATRIX, 2),
    **dict.fromkeys(_names("pixel_shuffle pixel_unshuffle im2col"), 3),
}
_SPATIAL = ("pool1d", "pool2d", "pool3d", "_pad1d", "_pad2d", "_pad3d")
_ATTENTION = "query key value attn_mask attn_bias"
# The first dimension of these arguments, and of every result, is the batch.
_FIRST = {
    **dict.fromkeys(_names("convolution _convolution native_group_norm"), "input"),
    **dict.fromkeys(_names("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler"), "input self grid"),
    **dict.fromkeys(_names("col2im channel_shuffle affine_grid_generator"), "self theta"),
    "_thnn_fused_lstm_cell": "input_gates hidden_gates cx",
    "_thnn_fused_gru_cell": "input_gates hidden_gates hx",
    "_trilinear": "i1 i3",
    "_grouped_mm": "self",
    "deform_conv2d": "input offset mask",
}
_PRODUCTS = {
    "mm": "self:ik mat2:kj ij",
    "addmm": "self:ij mat1:ik mat2:kj ij",
    "bmm": "self:bik mat2:bkj bij",
    "baddbmm": "self:bij batch1:bik batch2:bkj bij",
    "mv": "self:ik vec:k i",
    "addmv": "self:i mat:ik vec:k i",
    "dot": "self:k tensor:k ",
}
_DEGREES = {"sum": 1, "nansum": 1, "mean": 0}
_BY_REDUCTION = (None, 0, 1)


def is_pointwise(op: Any, name: str) -> bool:
    return torch.Tag.pointwise in op.tags or name in _POINTWISE


def is_batch_norm(name: str) -> bool:
    return "batch_norm" in name


def takes_statistics(name: str, given: Mapping[str, Any]) -> bool:
    return given.get("training", "_no_" not in name)


def dims_of(op: Any, name: str, given: Mapping[str, Any], results: Sequence[torch.Tensor]) -> Dims | None:
    """Labels are aligned with a tensor's last dimensions, as broadcasting aligns them."""
    tensors = {key: found for key, item in given.items() if (found := tensors_in(item))}
    first = next(iter(tensors.values()))[0]
    every = tuple(range(first.dim()))

    def leading(count: int, keys: Any) -> Dims:
        def labels(tensor: torch.Tensor) -> Labels:
            return tuple(dim if dim < count else None for dim in range(tensor.dim()))

        listed = {key: labels(tensors[key][0]) for key in keys if key in tensors}
        return Dims(listed, [labels(result) for result in results])

    if is_pointwise(op, name) or name in _ELEMENT_LOSSES:
        every = tuple(range(max(found[0].dim() for found in tensors.values())))
        degree = _BY_REDUCTION[given.get("reduction", 0)]
        return Dims(dict.fromkeys(tensors, every), [every if degree is None else ()] * len(results), degree)
    if name in _ALONG:
        return _along(name, given, tensors, results)
    if name in _PRODUCTS:
        *operands, result = _PRODUCTS[name].split(" ")
        return Dims({each.split(":")[0]: tuple(each.split(":")[1]) for each in operands}, [tuple(result)], 1)
    if name in ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"):
        rows, degree = every[:1] + every[2:] if first.dim() > 1 else (), _BY_REDUCTION[given["reduction"]]
        scores = (*rows[:1], None, *rows[1:])
        return Dims({"self": scores, "target": rows}, [rows if degree is None else (), ()], degree)
    if name == "multilabel_margin_loss_forward":
        rows, degree = every[:-1], _BY_REDUCTION[given["reduction"]]
        return Dims(dict.fromkeys(tensors, (*rows, None)), [rows if degree is None else ()], degree)
    if name in ("_cdist_forward", "_euclidean_dist"):
        outer = every[:-2]
        return Dims({"x1": (*outer, "i", None), "x2": (*outer, "j", None)}, [(*outer, "i", "j")])
    if name == "diag_embed":
        return leading(min(given[key] % (first.dim() + 1) for key in ("dim1", "dim2")), ["self"])
    if name == "unfold_backward":
        return leading(given["dim"] % (first.dim() - 1), ["grad_in"])
    if name in ("_ctc_loss", "_cudnn_ctc_loss"):  # targets that are not padded follow their lengths
        targets = (0, None) if given["targets"].dim() == 2 else (0,)
        lengths = dict.fromkeys(("input_lengths", "target_lengths"), (0,))
        return Dims({"log_probs": (None, 0, None), "targets": targets, **lengths}, [(0,)])
    if name == "embedding":
        rows = tuple(range(given["indices"].dim()))
        return Dims({"indices": rows}, [(*rows, None)])
    if name == "stack":
        at = given["dim"] % (first.dim() + 1)
        return Dims({"tensors": every}, [(*every[:at], None, *every[at:])])
    if name == "repeat":
        kept = tuple(dim if count == 1 else None for dim, count in enumerate(given["repeats"]))
        return Dims({"self": kept}, [kept])
    if name == "constant_pad_nd":
        padded = {first.dim() - 1 - at // 2 for at, amount in enumerate(given["pad"]) if amount}
        kept = tuple(None if dim in padded else dim for dim in every)
        return Dims({"self": kept}, [kept])
    if name in ("isin", "bucketize"):
        return Dims({"elements": every, "self": every}, [every])
    if name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        state: Labels = (0, None)
        steps: Labels = (0, None, None) if given["batch_first"] and name == "_cudnn_rnn" else state
        return Dims(
            {"input": steps, **dict.fromkeys(("hx", "cx", "hx_", "cx_"), state)}, [steps, state, state]
        )
    if is_batch_norm(name):  # a channel of its own for each sample is InstanceNorm
        kept = tuple(dim if dim == 1 or not takes_statistics(name, given) else None for dim in every)
        return Dims({"input": kept}, [kept])
    if name in ("native_layer_norm", "_fused_rms_norm"):
        return leading(first.dim() - len(given["normalized_shape"]), ["input"])
    if name in _LAST:
        alike = [key for key, found in tensors.items() if found[0].dim() == first.dim()]
        return leading(first.dim() - _LAST[name], alike[:1] if name.endswith("_4bit") else alike)
    if spatial := next((word for word in _SPATIAL if word in name), None):
        return leading(first.dim() - int(spatial[-2]), ["self", "indices"])
    if "upsample_" in name:
        return leading(2, ["self"])
    if name.startswith("_scaled_dot_product"):
        dims = leading(1, _ATTENTION.split())
        return Dims(dict.fromkeys(dims.arguments, dims.arguments["query"]), dims.results[:1])
    return leading(1, _FIRST[name].split()) if name in _FIRST else None


def _along(
    name: str, given: Mapping[str, Any], tensors: Mapping[str, list[torch.Tensor]], results: Sequence[Any]
) -> Dims:
    rank = max(tensor.dim() for found in tensors.values() for tensor in found)
    named = given.get("dim", given.get("dims"))
    named = [named] if isinstance(named, int) else named or range(rank)
    acted = {dim % max(rank, 1) for dim in named}
    kept = tuple(None if dim in acted else dim for dim in range(rank))
    fewer = tuple(label for label in kept if label is not None)
    labels = [kept if result.dim() == rank else fewer for result in results]
    if name in _DEGREES:
        return Dims({"self": tuple(range(rank))}, labels, _DEGREES[name])
    return Dims(dict.fromkeys(tensors, kept), labels)
