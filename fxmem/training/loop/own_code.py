"""What the loop's own code between calls takes, read from its autograd graph before the backward runs."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from fxmem._torch import autograd, dispatch
from fxmem._utils.pytree import map_tensors
from fxmem.capture.tensors.op_schema import tensors_in
from fxmem.devices.catalogue import resolve_device
from fxmem.devices.cpu import cpu_kernels
from fxmem.devices.cuda import cuda_kernels
from fxmem.training.loop.rounds import Link

Edge = tuple[Any, int]  # a node, and which of its forward's results
Shape = tuple[int, ...]

SCALARS = 1024  # bytes; what weighting a few losses saves for backward
_UNSAVED = ("AddBackward", "SubBackward", "RsubBackward", "WhereBackward", "CatBackward", "StackBackward")
_MOST_PARTS = 4  # into which a loss cuts a batch before it pairs them: anchors, positives, negatives


def measured(
    link: Link,
    roots: Sequence[Edge],
    nodes: Collection[Any],
    ends: Collection[Edge],
    counted: Iterable[torch.Tensor],
    is_loss: bool,
) -> Link:
    """Add the sizes of the `nodes` between `roots` and the calls' results, which are `ends`.

    The `counted` tensors are the calls' arguments and results. What variables hold is counted with the loss.
    """
    sources = [_form(edge)[0] for edge in ends]
    results = [form for node in nodes for form in autograd.result_forms(node)]
    counted, made = list(counted), {node for node, _ in ends}
    known = {*map(dispatch.storage_id, counted)}
    is_small = max(link.largest_bytes, *(_bytes(*_form(edge)) for edge in ends), 0) <= SCALARS
    live = (
        autograd.live_tensors() if is_loss and not is_small else []
    )  # before reading the nodes adds to them
    saved = {
        node: {dispatch.storage_id(t): t for t in autograd.saved_by(node) if t.grad_fn not in made}
        for node in nodes
    }
    kept = {key: t for each in saved.values() for key, t in each.items() if key not in known}
    if is_small:
        sizes = sum(map(_own_bytes, kept.values()))
        return link._replace(saved_bytes=sizes, temporary_bytes=3 * link.largest_bytes)
    shapes = {*sources, *(shape for shape, _ in results)}
    held = _held(live, nodes, shapes, kept, counted)
    freed = {key: _own_bytes(t) for key, t in kept.items() if key not in held}
    run = _DryRun(next((tensor.device for tensor in counted), torch.device("cpu")))
    run.backward(roots, {node: saved[node].keys() & freed.keys() for node in nodes}, freed)
    paired = [_bytes(*form) for form in results if _pairs_samples(form[0], sources)]
    chunked = [node.fxmem_footprint for node in nodes if hasattr(node, "fxmem_footprint")]
    return link._replace(
        is_chunked_cross_entropy=[each.is_cross_entropy for each in chunked] == [True],
        saved_bytes=sum(freed.values()),
        largest_bytes=max(link.largest_bytes, run.largest),
        held_bytes=sum(map(_own_bytes, held.values())),
        temporary_bytes=run.peak,
        paired_bytes=max(paired, default=0),
        data_bytes=sum(t.untyped_storage().nbytes() - _own_bytes(t) for t in (kept | held).values()),
    )


def _form(edge: Edge) -> tuple[Shape, torch.dtype]:
    return autograd.result_forms(edge[0])[edge[1]]


def _bytes(shape: Shape, dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def _own_bytes(tensor: torch.Tensor) -> int:
    """A slice of the data grows with the batch, and the rest of the data does not."""
    whole = tensor.untyped_storage().nbytes()
    return whole if tensor.requires_grad else min(whole, tensor.nbytes)


def _held(
    live: list[tuple[torch.Tensor, Any]],
    nodes: Collection[Any],
    shapes: set[Shape],
    saved: dict[int, torch.Tensor],
    counted: list[torch.Tensor],
) -> dict[int, torch.Tensor]:
    """Return what the loop's variables keep through backward: results of the nodes, targets and masks.

    The graph does not show a constant that it did not save, so those are told by their shapes. Of several
    alike, the others are taken for later batches.
    """
    device, known = next((t.device for t in counted), None), {*map(dispatch.storage_id, counted)}
    held, others = {}, dict[Any, dict[int, torch.Tensor]]()
    for tensor, node in live:
        if (key := dispatch.storage_id(tensor)) in known:
            continue
        if node in nodes or key in saved:
            held[key] = saved.get(key, tensor)
        elif not tensor.requires_grad and tensor.device == (device or tensor.device):
            others.setdefault((tuple(tensor.shape), tensor.dtype), {})[key] = tensor
    operands = Counter(
        autograd.result_forms(node)[0]
        for node in nodes
        if node.name().startswith(_UNSAVED) and any(other is None for other, _ in node.next_functions)
    )
    seen = {(tuple(tensor.shape), tensor.dtype) for tensor in (*saved.values(), *counted)}
    for form, tensors in others.items():
        sizes = Counter(size for size in form[0] if size != 1)
        if sizes and any(form[0][:1] == shape[:1] and sizes <= Counter(shape) for shape in shapes):
            held.update(list(tensors.items())[: max(operands[form], form not in seen)])
    return held


def _pairs_samples(shape: Shape, sources: Sequence[Shape]) -> bool:
    """Say whether two dimensions run over the batch, as those of a matrix of similarities do."""
    batches = [source[0] for source in sources if source]
    rest = Counter(shape)
    for source in {*sources}:
        rest -= Counter(source[1:])
    wholes = {*batches, sum(batches)}
    parts = {whole // count for whole in wholes for count in range(1, _MOST_PARTS + 1) if not whole % count}
    return sum(count for size, count in rest.items() if size > 1 and size in parts) > 1


class _DryRun(dispatch.Mode):
    """Runs autograd's own formulas on meta tensors, and counts what they allocate on a device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        card = resolve_device(device) if device.type == "cuda" else None
        self._kernels = cpu_kernels() if card is None else cuda_kernels(card)
        self.peak = self.largest = self._live = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(_without_data, (args, kwargs or {}))
        result = op(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        given = {*map(dispatch.storage_id, tensors_in([*args, *kwargs.values()]))}
        for tensor in tensors_in(result):
            if dispatch.storage_id(tensor) not in given:
                size = tensor.untyped_storage().nbytes()
                weakref.finalize(tensor.untyped_storage(), self._add, -size)
                self._add(size)
                self.largest = max(self.largest, size)
        scratch = sum(self._kernels.scratch(op, args, kwargs, result).blocks)
        self.peak = max(self.peak, self._live + scratch)
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)

    def backward(self, roots: Sequence[Edge], saved: dict[Any, set[int]], sizes: dict[int, int]) -> None:
        """Go through the nodes in the engine's order. Each frees what only it has `saved`."""
        users = Counter(key for keys in saved.values() for key in keys)
        with torch.no_grad(), autograd.without_autocast(), self:
            self._add(
                sum(node.fxmem_footprint.held_bytes for node in saved if hasattr(node, "fxmem_footprint"))
            )
            waiting = {edge: _empty(*_form(edge)) for edge in roots}
            for node in sorted(saved, key=dispatch.sequence_number, reverse=True):
                found = self._gradients(node, waiting)
                for key in saved[node]:
                    users[key] -= 1
                    self._add(0 if users[key] else -sizes[key])
                for edge in list(node.next_functions):
                    gradient = found.pop(0)
                    if edge[0] is not None and gradient is not None:
                        waiting[edge] = waiting[edge] + gradient if edge in waiting else gradient
                    del gradient

    def _gradients(self, node: Any, waiting: dict[Edge, torch.Tensor]) -> list[torch.Tensor | None]:
        forms = autograd.result_forms(node)
        given = [waiting.pop((node, at), None) for at in range(len(forms))]
        wanted = [edge[0] and _form(edge) for edge in node.next_functions]
        with contextlib.suppress(RuntimeError, TypeError):  # it reads values, or has no meta kernel
            if autograd.is_plain_formula(node):
                found = node(*given)
                return [
                    gradient.sum_to_size(form[0]).to(form[1]) if form and gradient is not None else None
                    for gradient, form in zip(found if type(found) is tuple else [found], wanted, strict=True)
                ]
        footprint = getattr(node, "fxmem_footprint", None)  # of a chunked loss
        self._add(-footprint.held_bytes if footprint else 0)
        gradients = [form and _empty(*form) for form in wanted]
        if footprint:
            self.peak = max(self.peak, self._live + footprint.working_bytes)
            return gradients
        _empty((max(_bytes(*form) for form in (*forms, *wanted) if form),), torch.uint8)  # a temporary
        return gradients


def _empty(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor
        if tensor.is_meta
        else torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    )
