"""Convolutions: ATen's choice of backend and the copies around it (Convolution.cpp, mkldnn/Conv.cpp)."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from fxmem.devices.cpu.onednn import kernels
from fxmem.devices.cpu.onednn.geometry import Geometry
from fxmem.devices.cpu.onednn.kernels import Primitive
from fxmem.devices.cpu.onednn.scratchpads import PAGE, brgemm_strided
from fxmem.devices.cpu.reductions import widened_for_sum
from fxmem.devices.registry import CPU, OpCall
from fxmem.devices.sizes import Allocations, channels_last, copied, empty, nbytes, suggested_layout
from fxmem.graph import Scratch

_CONTIGUOUS = torch.contiguous_format


class _Convolution:
    """A call as ATen sees it once it has chosen a backend: 1-D has become 2-D."""

    def __init__(self, call: OpCall) -> None:
        self.machine = call.machine
        self.transposed: bool = call.transposed
        self.input: Tensor = call.input
        self.weight: Tensor = call.weight
        self.grad: Tensor | None = call.arguments.get("grad_output")
        rank = self.weight.dim() - 2
        self.lifted = rank == 1

        def per_axis(values: list[int], neutral: int) -> tuple[int, ...]:
            return (neutral,) * self.lifted + tuple(values) * (rank if len(values) == 1 else 1)

        self.early_copy = 0
        if self.lifted:
            self.early_copy = copied(self.input)
            self.input = self.input.contiguous().unsqueeze(2)
            self.weight = self.weight.unsqueeze(2)
            self.grad = None if self.grad is None else self.grad.unsqueeze(2)
        stride, padding, dilation = (
            per_axis(call.stride, 1),
            per_axis(call.padding, 0),
            per_axis(call.dilation, 1),
        )
        extra = per_axis(call.output_padding, 0)
        kernel, here = tuple(self.weight.shape[2:]), tuple(self.input.shape[2:])
        axes = list(zip(here, kernel, stride, padding, dilation, extra, strict=True))
        if self.transposed:
            there = tuple((n - 1) * s - 2 * p + d * (k - 1) + e + 1 for n, k, s, p, d, e in axes)
        else:
            there = tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d, _ in axes)
        # A transposed convolution is the gradient of the ordinary one that this geometry describes.
        self.geometry = Geometry(
            batch=self.input.size(0),
            groups=call.groups,
            inputs=self.weight.size(1),
            outputs=self.weight.size(0) // call.groups,
            source=there if self.transposed else here,
            target=here if self.transposed else there,
            kernel=kernel,
            stride=stride,
            padding=padding,
            dilation=dilation,
            itemsize=self.input.itemsize,
        )
        channels = self.weight.size(1) * call.groups if self.transposed else self.weight.size(0)
        self.shape = (self.input.size(0), channels, *there)
        self.onednn = self._goes_to_onednn() and not (self.transposed and any(map(int.__ge__, extra, stride)))
        last = channels_last(self.input.dim())
        wanted = last in (suggested_layout(self.input), suggested_layout(self.weight))
        self.layout = last if wanted and (self.onednn or rank < 3) else _CONTIGUOUS
        # `slow_conv3d` takes all groups at once; ATen calls its other kernels for each in turn.
        self.calls = 1 if rank == 3 and not self.transposed and not self.geometry.dilated else call.groups
        self.unfolds = not self.geometry.pointwise or self.calls < call.groups
        self.geometry = replace(self.geometry, channels_last=self.layout != _CONTIGUOUS)

    def _goes_to_onednn(self) -> bool:
        """`ConvParams::use_mkldnn`."""
        g = self.geometry
        if self.input.dtype not in self.machine.onednn:
            return False
        if self.input.dtype != torch.float32:
            return True
        trivial = not g.strided and not g.dilated and g.kernel[-2:] == (1, 1)
        if trivial and g.batch < 16 and self.machine.threads == 1:
            return False
        return g.groups > 1 or min(g.kernel[-2:]) > 3 or g.batch > 1 or prod(self.input.shape[:4]) > 20480

    def tensor(self, shape: Any) -> Tensor:
        made = empty(shape, self.input.dtype, self.layout)
        return made.squeeze(2) if self.lifted else made

    def opening(self) -> Allocations:
        allocations = Allocations()
        allocations.keep(self.early_copy, copied(self.input, layout=self.layout))
        if self.lifted and copied(self.input, layout=self.layout):
            allocations.free(self.early_copy)
        allocations.keep(copied(self.weight, layout=self.layout))
        return allocations


def _check(call: OpCall) -> None:
    """Raise what the real kernel raises and the meta kernel lets through."""
    x, weight, bias = call.input, call.weight, call.bias
    if x.dim() != weight.dim():
        raise RuntimeError(f"Expected a {weight.dim()}-dimensional input for weight {list(weight.shape)}")
    channels = weight.size(0) if call.transposed else weight.size(1) * call.groups
    if x.size(1) != channels:
        raise RuntimeError(
            f"Given groups={call.groups}, weight of size {list(weight.shape)}, expected input{list(x.shape)} "
            f"to have {channels} channels, but got {x.size(1)} channels instead"
        )
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype != x.dtype:
            raise RuntimeError(f"Input type ({x.dtype}) and {name} type ({other.dtype}) should be the same")


@CPU.outputs_of("convolution")
def _forward_outputs(call: OpCall) -> Tensor:
    _check(call)
    conv = _Convolution(call)
    if min(conv.shape[2:]) < 1:
        raise RuntimeError(
            f"The padded input {list(call.input.shape)} is smaller than the kernel {conv.geometry.kernel}"
        )
    result = conv.tensor(conv.shape)
    if conv.transposed and not conv.onednn and call.groups == 1 and result.dim() == 5:
        # This kernel resizes a tensor like its input, and a storage never shrinks.
        return empty(call.input.shape, result.dtype).resize_(conv.shape)
    return result


@CPU.outputs_of("convolution_backward")
def _backward_outputs(call: OpCall) -> tuple[Tensor | None, ...]:
    conv = _Convolution(call)
    for_input, for_weight, for_bias = call.output_mask
    return (
        conv.tensor(conv.input.shape) if for_input else None,
        conv.tensor(conv.weight.shape) if for_weight or (for_bias and conv.onednn) else None,
        empty(conv.shape[1:2], call.weight.dtype) if for_bias else None,
    )


@CPU.scratch_of("convolution")
def _forward(call: OpCall) -> int | Scratch:
    if call.result.numel() == 0 or call.input.numel() == 0:
        return 0
    conv = _Convolution(call)
    allocations = conv.opening()
    if not conv.onednn:
        _unfolded_forward(conv, allocations, call.bias is not None)
        return call.beyond_result(allocations.peak)
    g, size = conv.geometry, nbytes(call.result)
    if conv.transposed:
        p = kernels.transposed(conv.machine, g, call.bias is not None)
        if call.bias is not None and not p.adds_bias:
            p = replace(p, scratchpad=p.scratchpad + (p.source or size) * 4 // g.itemsize)
        _run(
            allocations,
            g,
            p,
            reads=p.target,
            writes=p.source,
            size=size,
            channels=conv.shape[1],
            spatial=g.source,
        )
    else:
        p = kernels.forward(conv.machine, g, call.bias is not None)
        _run(
            allocations,
            g,
            p,
            reads=p.source,
            writes=p.target,
            size=size,
            channels=conv.shape[1],
            spatial=g.target,
        )
    return _with_doubt(call, conv, allocations)


@CPU.scratch_of("convolution_backward")
def _backward(call: OpCall) -> int | Scratch:
    if call.grad_output.numel() == 0 or call.input.numel() == 0:
        return 0
    conv = _Convolution(call)
    allocations = conv.opening()
    for_input, for_weight, for_bias = call.output_mask
    if not conv.onednn:
        _unfolded_backward(conv, allocations, for_input, for_weight, for_bias)
        return call.beyond_result(allocations.peak)
    g, size, channels = conv.geometry, nbytes(conv.input), conv.input.size(1)
    allocations.keep(copied(conv.grad, layout=conv.layout))
    if for_input and conv.transposed:
        p = kernels.forward(conv.machine, g, bias=False)
        _run(
            allocations, g, p, reads=p.source, writes=p.target, size=size, channels=channels, spatial=g.target
        )
    elif for_input:
        p = kernels.backward_data(conv.machine, g)
        _run(
            allocations, g, p, reads=p.target, writes=p.source, size=size, channels=channels, spatial=g.source
        )
    if for_weight or for_bias:
        p = kernels.backward_weights(conv.machine, g, for_bias and not conv.transposed)
        weights, bias = nbytes(conv.weight), for_bias * conv.shape[1] * g.itemsize
        allocations.keep(p.weights or weights, bias)
        allocations.borrow(p.source, p.target, p.scratchpad, unknown=p.unknown)
        allocations.keep(bias, weights)
        if g.channels_last:
            allocations.borrow(weights)  # the gradient comes out contiguous, and is converted
    return _with_doubt(call, conv, allocations)


def _run(
    allocations: Allocations,
    g: Geometry,
    p: Primitive,
    *,
    reads: int,
    writes: int,
    size: int,
    channels: int,
    spatial: tuple[int, ...],
) -> None:
    """One primitive that makes an activation or its gradient, of `size` bytes, and leave that alive."""
    if g.channels_last:
        allocations.keep(size)
        allocations.borrow(reads, writes, p.weights, p.scratchpad, unknown=p.unknown)
        return
    own = writes or size
    allocations.keep(own)
    allocations.borrow(reads, p.weights, p.scratchpad, unknown=p.unknown)
    allocations.keep(size)
    if p.channels_last and not g.layouts_agree(channels, spatial):
        allocations.borrow(size)  # `mkldnn_to_dense` keeps a plain layout, and then makes it contiguous
    allocations.free(own)


def _with_doubt(call: OpCall, conv: _Convolution, allocations: Allocations) -> int | Scratch:
    extra, unknown = call.beyond_result(allocations.peak), allocations.bound - allocations.peak
    reason = "oneDNN's cost models size some buffers of a convolution"
    if not kernels.is_described(conv.machine, conv.geometry):
        # At most, each thread has its own weight gradient, an unfolded image, and fp32 copies of its images.
        g = conv.geometry
        images = (g.source_bytes(16) + g.target_bytes(16)) * 4 // g.itemsize
        weights = 16 * g.weight_bytes(16, 16) // g.itemsize
        # A single channel, laid out last, was seen to be unfolded as if there were no stride.
        columns = g.columns * (prod(g.stride) if g.channels_last and g.groups == g.inputs == 1 else 1)
        unknown += images + conv.machine.threads * (weights + 4 * columns + 8 * PAGE)
        if g.strided and (conv.transposed or (g.groups > 1 and not g.depthwise)):
            unknown += brgemm_strided(conv.machine, replace(g, itemsize=4))
        reason = f"oneDNN's buffers for this {conv.input.dtype} convolution on this CPU are estimated"
    return Scratch((extra,), unknown, reason) if unknown else extra


def _unfolded_forward(conv: _Convolution, allocations: Allocations, bias: bool) -> None:
    """ATen's own kernels unfold the input and multiply (ConvolutionMM2d.cpp and its kin)."""
    g = conv.geometry
    size = results = prod(conv.shape) * g.itemsize
    columns = g.columns * g.itemsize * g.groups // conv.calls
    if conv.transposed and len(g.kernel) == 3:
        columns += bias * prod(g.source) * g.itemsize
        results = max(size, nbytes(conv.input))
    elif conv.transposed or not g.dilated:
        columns *= g.batch * (conv.transposed or conv.unfolds)
    allocations.keep(results)
    allocations.borrow(columns, _group_copy(conv, conv.input))
    if conv.calls > 1:
        allocations.borrow(size)  # the groups' results are concatenated


def _unfolded_backward(
    conv: _Convolution, allocations: Allocations, for_input: bool, for_weight: bool, for_bias: bool
) -> None:
    g = conv.geometry
    assert conv.grad is not None
    columns = g.columns * g.itemsize * g.groups // conv.calls
    if conv.transposed:
        columns *= g.dilated or not g.pointwise
    elif not g.dilated:
        # In 2-D the input's gradient is folded from a buffer that is not the allocator's.
        columns *= g.batch * ((for_weight and conv.unfolds) or (for_input and len(g.kernel) == 3))
    copies = _group_copy(conv, conv.grad) + _group_copy(conv, conv.input)
    allocations.keep(for_input * nbytes(conv.input), copies)
    summed = conv.grad
    if conv.calls > 1:
        summed = empty((g.batch, conv.shape[1] // conv.calls, *conv.shape[2:]), summed.dtype, conv.layout)
    widened = for_bias * widened_for_sum(summed, [0, *range(2, summed.dim())])
    bias_comes_last = conv.transposed and len(g.kernel) == 3
    if not bias_comes_last and (conv.transposed or not g.dilated):
        allocations.borrow(widened)
    allocations.keep(for_weight * nbytes(conv.weight))
    allocations.borrow(
        columns, bias_comes_last * widened, (conv.calls == 1) * copied(conv.grad, layout=conv.layout)
    )
    allocations.free(copies)
    if conv.calls > 1:
        allocations.borrow(allocations.live - conv.opening().live)  # the groups' gradients are concatenated


def _group_copy(conv: _Convolution, tensor: Tensor) -> int:
    if conv.calls == 1:
        return 0
    return copied(tensor.narrow(1, 0, tensor.size(1) // conv.calls), layout=conv.layout)
