"""A batch in other sizes: some of its samples, more of them, longer or larger ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from fxmem._utils.pytree import map_leaves, map_tensors, named_tensors
from fxmem._utils.units import MIB
from fxmem.capture.graph_batch import Graphs
from fxmem.errors import InputError

_LARGEST_REAL = 64 * MIB  # a resized tensor above this has a shape and no data


@dataclass(frozen=True, slots=True)
class _Axis:
    """The dimension that runs over a tensor's samples, flattened with others outside and inside them."""

    dim: int
    outer: int = 1
    inner: int = 1


class Batch:
    """An example input and its target. The first tensor says how many samples there are.

    >>> batch = Batch({"ids": torch.ones(4, 9), "positions": torch.arange(9)}, torch.ones(36))
    >>> inputs, target = batch.resized(6)
    >>> tuple(inputs["ids"].shape), len(inputs["positions"]), len(target)
    ((6, 9), 9, 54)
    """

    def __init__(self, inputs: Any, target: Any = None, dim: int = 0) -> None:
        if type(dim) is not int or dim < 0:
            raise InputError(f"batch_dim={dim!r} must be a whole number, 0 or more.")
        self._inputs, self._target, self.dim = inputs, target, dim
        self._map(_refuse_uncuttable, lambda item: isinstance(item, PackedSequence))
        self.graphs = Graphs.among(inputs, target)
        self.shape: tuple[int, ...] = ()  # of the first tensor
        self.length: int | None = None
        self.images: tuple[
            int, ...
        ] = ()  # for a detector's list, the shape that it has when padded and stacked
        if self.graphs is not None:
            self.size, self._is_listed = self.graphs.count, False
            return
        tensors = named_tensors(inputs, "inputs")
        shaped = [tensor for tensor in tensors.values() if tensor.dim() > dim]
        if not shaped:
            raise InputError(f"The batch holds no tensor with a dimension {dim} to count its samples by.")
        # A tensor with one row, such as position ids, is broadcast over the others of its kind.
        first = shaped[0]
        kind = _without(first.shape, dim), first.dtype
        alike = [tensor for tensor in shaped if (_without(tensor.shape, dim), tensor.dtype) == kind]
        lead = max(alike, key=lambda tensor: tensor.shape[dim]) if first.shape[dim] == 1 else first
        count = self._listed_samples(first)
        self._is_listed = count is not None
        self.size = lead.shape[dim] if count is None else count
        self.shape = () if self._is_listed else tuple(lead.shape)
        if self._is_listed and first.dim() == 3:
            images = [tensor.shape for tensor in shaped[: self.size] if tensor.dim() == 3]
            self.images = self.size, *map(max, zip(*images, strict=True))
        self.length = next(iter(_without(self.shape, dim)), None)
        if not self.size:
            raise InputError("The batch is empty.")

    @property
    def unchanged(self) -> list[str]:
        """The names of the tensors that all samples share."""
        if self.graphs is not None:
            return self.graphs.unchanged
        names: list[str] = []

        def note(item: Any, name: str) -> Any:
            if isinstance(item, torch.Tensor) and item.dim() and self._axis(item, name) is None:
                names.append(name)
            return item

        self._map(note, self._is_samples)
        return names

    @property
    def has_lists(self) -> bool:
        """Does it hold a list with an entry for each sample?"""
        if self.graphs is not None:
            return False
        leaves: list[Any] = []
        self._map(lambda item, _: leaves.append(item) or item, self._is_samples)  # type: ignore[func-returns-value]
        return any(map(self._is_samples, leaves))

    def owners(self) -> dict[str, tuple[int | None, int]]:
        """For each tensor that is cut: the dimension and a sample's run along it, or None and its sample."""
        if self.graphs is not None:
            return dict(self.graphs.owners())
        found: dict[str, tuple[int | None, int]] = {}

        def note(item: Any, name: str) -> Any:
            if isinstance(item, torch.Tensor) and (axis := self._axis(item, name)):
                found[name] = axis.dim, axis.inner
            for index, sample in enumerate(item) if self._is_samples(item) else ():
                found.update(dict.fromkeys(named_tensors(sample, f"{name}[{index}]"), (None, index)))
            return item

        self._map(note, self._is_samples)
        return found

    def part(self, start: int, stop: int) -> tuple[Any, Any]:
        """Return some samples' input and target, as views where that can be."""
        if self.graphs is not None:
            return self.graphs.picked(range(start, stop))
        return self._mapped(
            lambda samples: samples[start:stop],
            lambda tensor, axis: self._along(tensor, axis, lambda t, dim: t.narrow(dim, start, stop - start)),
        )

    def resized(self, size: int, in_order: bool = False) -> tuple[Any, Any]:
        """Return an input and a target of `size` samples, which repeat the example's, to analyse.

        With `in_order`, a batch that is sorted stays so, and graphs are all of one size.
        """
        if self.graphs is not None:
            return self.graphs.alike(size) if in_order else self.graphs.repeated(size, _LARGEST_REAL)

        def source(index: Any) -> Any:
            return index * self.size // size if in_order else index % self.size

        def repeated(tensor: torch.Tensor, dim: int) -> torch.Tensor:
            return _picked(tensor, dim, size, lambda: source(torch.arange(size)))

        def copies(samples: list[Any]) -> list[Any]:
            def fresh(tensor: torch.Tensor) -> torch.Tensor:
                return _like(tensor.detach().clone(), tensor)

            return [map_tensors(fresh, samples[source(index)]) for index in range(size)]

        return self._mapped(copies, lambda t, axis: _like(self._along(t.detach(), axis, repeated), t))

    def lengthened(self, length: int) -> tuple[Any, Any]:
        """Return the samples stretched to `length`, so that padding stays at its end, to analyse."""
        old = self.length
        if not old:
            raise InputError("The batch's first tensor has no dimension beside the batch's to be its length.")

        def stretched(tensor: torch.Tensor, dim: int) -> torch.Tensor:
            result = _stretched(tensor, dim, length)
            if not result.is_meta and _counts_up(tensor, dim):
                positions = torch.arange(length, device=result.device)
                result.movedim(dim, -1).copy_(tensor.movedim(dim, -1)[..., :1] + positions)
            return result

        def change(tensor: torch.Tensor, axis: _Axis | None, name: str) -> torch.Tensor:
            result = tensor.detach()
            if axis is not None and axis.outer * axis.inner == old > 1:
                result = self._along(result, axis, stretched, side=1 if axis.inner > 1 else -1)
            else:
                dims = [d for d, n in enumerate(tensor.shape) if n == old and (axis is None or d != axis.dim)]
                is_mask = axis is None or tensor.dtype is torch.bool or "mask" in name or tensor.dim() > 3
                for dim in dims if is_mask else dims[:1]:
                    result = stretched(result, dim)
            return _like(result, tensor)

        return self._each_tensor(lambda samples: samples, change)

    @property
    def sides(self) -> tuple[int, ...]:
        """The first tensor's dimensions after the channels."""
        return (self.images or self.shape)[2:] if self.dim < 2 else ()

    def scaled(self, sides: tuple[int, ...]) -> tuple[Any, Any]:
        """Return images or volumes with other `sides`, to analyse. Whatever has their proportions follows.

        >>> images, masks = Batch(torch.ones(2, 3, 8, 4), torch.ones(2, 4, 2)).scaled((12, 6))
        >>> tuple(images.shape), tuple(masks.shape)
        ((2, 3, 12, 6), (2, 6, 3))
        """
        if self.images:
            return self._scaled_list(sides)
        old, count = self.sides, len(sides)

        def follows(shape: torch.Size, start: int) -> bool:
            own = shape[start : start + count]
            if own == old:
                return True
            # Deep supervision and super-resolution: a multiple or a part of the sides.
            is_map = (
                start + count == len(shape) and start > 0 and (count > 1 or len(shape) == len(self.shape))
            )
            in_proportion = all(side * old[0] == usual * own[0] for side, usual in zip(own, old, strict=True))
            return is_map and in_proportion and min(own) > 1 and not (own[0] % old[0] and old[0] % own[0])

        def change(tensor: torch.Tensor, axis: _Axis | None, _: str) -> torch.Tensor:
            result, shape = tensor.detach(), tensor.shape
            if axis is not None and axis.inner == math.prod(old) > 1:  # a flattened target
                result = self._along(
                    result, axis, lambda t, dim: _stretched(t, dim, math.prod(sides)), side=1
                )
                return _like(result, tensor)
            starts = range(len(shape) - count, -1 if axis is None else axis.dim, -1)
            exact_first = sorted(starts, key=lambda start: shape[start : start + count] != old)
            start = next((start for start in exact_first if follows(shape, start)), None)
            for dim, (before, after) in (
                () if start is None else enumerate(zip(old, sides, strict=True), start)
            ):
                result = _stretched(result, dim, max(1, shape[dim] * after // before))
            return _like(result, tensor)

        return self._each_tensor(lambda samples: samples, change)

    def _scaled_list(self, sides: tuple[int, ...]) -> tuple[Any, Any]:
        """Scale each of a detector's images alike, with its masks and its boxes."""
        images = list(named_tensors(self._inputs).values())[: self.size]
        maps = {image.shape[-2:] for image in images}

        def change(tensor: Any, name: str) -> Any:
            if not isinstance(tensor, torch.Tensor):
                return tensor
            result = tensor.detach()
            if name.endswith("['boxes']") and tensor.is_floating_point() and tensor.shape[-1:] == (4,):
                down, across = (after / before for before, after in zip(self.sides, sides, strict=True))
                return result * result.new_tensor([across, down] * 2)
            if tensor.shape[-2:] not in maps:
                return tensor
            for dim, (before, after) in enumerate(zip(self.sides, sides, strict=True), tensor.dim() - 2):
                result = _stretched(result, dim, max(1, tensor.shape[dim] * after // before))
            return _like(result, tensor)

        return self._map(change, lambda _: False)

    def _listed_samples(self, first: torch.Tensor) -> int | None:
        """Count a batch that is a list of tensors beside a list of mappings, as a detector's is."""
        lists: list[Any] = []

        def note(item: Any, _: str) -> Any:
            lists.append(item)
            return item

        self._map(note, lambda item: type(item) is list)
        lists = [item for item in lists if type(item) is list and item]
        records = {len(item) for item in lists if isinstance(item[0], Mapping)}
        return next((len(item) for item in lists if item[0] is first and len(item) in records), None)

    def _is_samples(self, item: Any) -> bool:
        if type(item) is not list or len(item) != self.size:
            return False
        return self._is_listed or not any(isinstance(entry, torch.Tensor) for entry in item)

    def _axis(self, tensor: torch.Tensor, name: str) -> _Axis | None:
        if self._is_listed or not tensor.dim():
            return None
        for dim in (self.dim, 0):
            if tensor.dim() > dim and tensor.shape[dim] == self.size:
                return _Axis(dim)
        each, rest = divmod(len(tensor), self.size)
        # Targets are often flattened. In an input that is sure only for labels, since a tensor of the
        # sequence's length may be a multiple of the batch by chance.
        is_label = name.startswith("target") or "label" in name
        if rest or not each or not (is_label or (self.size > 1 and each == self.length)):
            return None
        return _Axis(0, outer=each) if self.dim else _Axis(0, inner=each)

    def _along(
        self, tensor: torch.Tensor, axis: _Axis, change: Callable[[Any, int], Any], side: int = 0
    ) -> torch.Tensor:
        """Change a tensor along its samples, or along the dimension flattened in on one side of them."""
        if axis.outer == axis.inner == 1:
            return change(tensor, axis.dim)
        return change(tensor.unflatten(0, (axis.outer, self.size, axis.inner)), 1 + side).flatten(0, 2)

    def _mapped(self, samples: Callable[[Any], Any], batched: Callable[[Any, _Axis], Any]) -> tuple[Any, Any]:
        return self._each_tensor(samples, lambda t, axis, _: t if axis is None else batched(t, axis))

    def _each_tensor(self, samples: Callable[[Any], Any], change: Callable[..., Any]) -> tuple[Any, Any]:
        done: dict[tuple[int, _Axis | None], torch.Tensor] = {}  # labels that are the ids stay one tensor

        def visit(item: Any, name: str) -> Any:
            if not isinstance(item, torch.Tensor):
                return samples(item) if self._is_samples(item) else item
            key = id(item), self._axis(item, name)
            if key not in done:
                done[key] = change(item, key[1], name)
            return done[key]

        return self._map(visit, self._is_samples)

    def _map(self, function: Callable[[Any, str], Any], is_leaf: Callable[[Any], bool]) -> tuple[Any, Any]:
        inputs = map_leaves(function, self._inputs, "inputs", is_leaf)
        return inputs, map_leaves(function, self._target, "target", is_leaf)


def _refuse_uncuttable(item: Any, name: str) -> Any:
    if isinstance(item, torch.Tensor) and (item.is_nested or item.layout is not torch.strided):
        raise InputError(f"{name} is a sparse or nested tensor, which fxmem cannot cut into samples.")
    if isinstance(item, PackedSequence):
        raise InputError(f"{name} is a PackedSequence, which fxmem cannot cut into samples.")
    return item


def _without(shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return (*shape[:dim], *shape[dim + 1 :])


def _picked(tensor: torch.Tensor, dim: int, count: int, indices: Callable[[], torch.Tensor]) -> torch.Tensor:
    shape = (*tensor.shape[:dim], count, *tensor.shape[dim + 1 :])
    if tensor.is_meta or math.prod(shape) * tensor.element_size() > _LARGEST_REAL:
        return torch.empty(shape, dtype=tensor.dtype, device="meta")
    return tensor.index_select(dim, indices().to(tensor.device))


def _stretched(tensor: torch.Tensor, dim: int, count: int) -> torch.Tensor:
    last = tensor.shape[dim] - 1
    return _picked(tensor, dim, count, lambda: torch.linspace(0, last, count).round().long())


def _counts_up(tensor: torch.Tensor, dim: int) -> bool:
    """Are these positions, which libraries read to find where packed sequences start?"""
    return tensor.dtype in (torch.int32, torch.int64) and bool((tensor.diff(dim=dim) == 1).all())


def _like(result: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    for layout in (torch.channels_last, torch.channels_last_3d):
        if not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout):
            result = result.contiguous(memory_format=layout)
    return result.requires_grad_(tensor.requires_grad)
