"""Holds the CPU's rules to real kernels: their outputs, and the peak of the allocations inside them."""

from __future__ import annotations

from bisect import bisect
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from fxmem.devices.cpu import cpu_kernels

MARK = "probe::"


def layout(value):
    """What must agree between a real and a predicted output. A dimension of one has no stride to speak of."""
    if not isinstance(value, torch.Tensor) or value.numel() == 0:
        return None
    strides = tuple(
        stride if size > 1 else 0 for size, stride in zip(value.shape, value.stride(), strict=True)
    )
    return tuple(value.shape), strides, value.dtype, value.untyped_storage().nbytes()


def describe(value):
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_contiguous() else f"@{value.stride()}"
        return f"{str(value.dtype)[6:]}{list(value.shape)}{strides}".replace(" ", "")
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(describe, value))}]"
    return repr(value)


def to_meta(value):
    if isinstance(value, torch.device):
        return torch.device("meta")
    if not isinstance(value, torch.Tensor):
        return value
    storage = torch.empty(
        value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype, device="meta"
    )
    return storage.as_strided(value.shape, value.stride(), value.storage_offset())


@dataclass
class Finding:
    """One distinct call. Peaks count the new outputs and the scratch space."""

    op: object
    arguments: str
    real_outputs: list
    predicted_outputs: list
    new_bytes: int
    predicted: int
    unknown: int
    events: tuple = ()
    real: int = 0

    def __str__(self):
        text = f"{self.op}{self.arguments}: predicted {self.predicted}, real {self.real}, {self.events[:30]}"
        if self.real_outputs != self.predicted_outputs:
            text += f"\n  outputs: predicted {self.predicted_outputs}, real {self.real_outputs}"
        return text


class SavedTensorTrace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = cpu_kernels()
        self.findings = []
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        arguments = describe(args) + describe(list(kwargs.items()))
        valued = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags)
        if op is torch.ops.aten.masked_select.default:
            valued = False
        if op is torch.ops.aten.index.Tensor:
            valued = any(index is not None and index.dtype == torch.bool for index in args[1])
        if (op, arguments) in self.seen or valued or op.namespace == "profiler" or op.is_view:
            return op(*args, **kwargs)
        self.seen.add((op, arguments))
        meta_args, meta_kwargs = tree_map(to_meta, (args, kwargs))
        given = {
            t.untyped_storage()._cdata for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)
        }
        with record_function(f"{MARK}{len(self.findings)}"):
            result = op(*args, **kwargs)
        storages = [t.untyped_storage() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        new = {s._cdata: s.nbytes() for s in storages if s._cdata not in given}
        if op is torch.ops.aten.masked_select.default:
            predicted = to_meta(result)  # its length depends on values; its scratch space does not
        else:
            predicted = self.kernels.outputs(op, meta_args, meta_kwargs)
        scratch = self.kernels.scratch(op, meta_args, meta_kwargs, predicted)
        real_outputs, predicted_outputs = ([layout(t) for t in tree_leaves(r)] for r in (result, predicted))
        size = sum(new.values())
        self.findings.append(
            Finding(
                op,
                arguments,
                real_outputs,
                predicted_outputs,
                size,
                size + sum(scratch.blocks),
                scratch.unknown,
            )
        )
        return result


def probe(run):
    """Call `run`, and return a finding for each distinct operation in it."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as prof, SavedTensorTrace() as mode:
        run()
    events = prof.profiler.kineto_results.events()
    memory = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    for mark in (e for e in events if e.name().startswith(MARK)):
        finding = mode.findings[int(mark.name().removeprefix(MARK))]
        first, last = (bisect(memory, (time,)) for time in (mark.start_ns(), mark.end_ns() + 1))
        finding.events = tuple(size for _, size in memory[first:last])
        finding.real = max(accumulate(finding.events, initial=0))
    return mode.findings
