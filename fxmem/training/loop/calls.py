"""What memory depends on in a call's arguments, and a copy of them that holds none of their memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from fxmem._torch import dispatch
from fxmem._utils.pytree import map_leaves, map_tensors
from fxmem.rewrite.forwards import positional_names
from fxmem.training.example_inputs import Shapes

_MASK, _POSITIONS = "attention_mask']", "position_ids']"  # transformers branches on their values
_LEAVES = frozenset({torch.Tensor, bool, int, float, str, type(None)})
_MOST_IDS, _MOST_FLOATS = 2**18, 2**12  # elements whose values a sketch keeps: ids and masks; boxes


class Look(NamedTuple):
    """Among calls of one `kind`, with the same `constants`, memory is taken to grow with the `shapes`."""

    kind: tuple[Any, ...]
    constants: tuple[Any, ...]
    shapes: Shapes
    tensors: list[torch.Tensor]

    @property
    def flags(self) -> tuple[bool, ...]:
        return tuple(each[1] for each in self.kind if type(each[1]) is bool)


def autocast_now() -> torch.dtype | None:
    device = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def by_name(module: nn.Module, args: Any, kwargs: Any) -> dict[Any, Any]:
    names = positional_names(type(module).forward)
    if not kwargs and len(args) <= len(names):
        return dict(zip(names, args, strict=False))
    return {**{names[at] if at < len(names) else at: value for at, value in enumerate(args)}, **kwargs}


def look_at(batch: Any) -> Look:
    kind: list[Any] = []
    constants, tensors = [], []

    def note(leaf: Any, name: str) -> Any:
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            kind.append((name, leaf.dtype, leaf.dim(), leaf.requires_grad, _is_irregular(leaf, name)))
        elif leaf is None or type(leaf) is bool:
            kind.append((name, leaf))
        elif type(leaf) in (int, float, str):
            constants.append(leaf)
        return leaf

    if type(batch) is dict and _LEAVES.issuperset(map(type, batch.values())):  # as below, but quicker
        for key, leaf in batch.items():
            note(leaf, f"[{key!r}]")
    else:
        map_leaves(note, batch)
    shapes = tuple([(t.numel(),) if t.is_nested else tuple(t.shape) for t in tensors])
    return Look(tuple(kind), tuple(constants), shapes, tensors)


def _is_irregular(tensor: torch.Tensor, name: str) -> bool:
    """Say whether a mask has padding, or positions are those of packed sequences."""
    if not name.endswith((_MASK, _POSITIONS)) or tensor.is_meta or tensor.dim() != 2:
        return False
    return not bool((tensor if name.endswith(_MASK) else tensor.diff() == 1).all())


def least_padded(model: nn.Module, batch: Any) -> Any:
    """FlashAttention runs on the tokens that are not padding, so the fullest padded batch costs most."""
    configs = (vars(module).get("config") for module in model.modules())
    if not any("flash" in str(getattr(config, "_attn_implementation", "")) for config in configs):
        return batch

    def fuller(leaf: Any, name: str) -> Any:
        if not (isinstance(leaf, torch.Tensor) and name.endswith(_MASK) and _is_irregular(leaf, name)):
            return leaf
        mask = torch.ones_like(leaf)
        mask[-1, -1 if leaf[:, 0].all() else 0] = 0
        return mask

    return map_leaves(fuller, batch)


class _Outline:
    __slots__ = ("device", "dtype", "requires_grad", "shape", "stride", "values")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.requires_grad, self.values = tensor.requires_grad, None
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        self.stride = torch.empty_like(tensor, device="meta").stride() if is_dense else None
        most = _MOST_FLOATS if tensor.is_floating_point() else _MOST_IDS
        if is_dense and not tensor.is_meta and tensor.numel() <= most:
            self.values = tensor.detach().flatten().tolist()

    def __call__(self) -> torch.Tensor:
        if self.values is not None:
            tensor = torch.tensor(self.values, dtype=self.dtype, device=self.device).reshape(self.shape)
        else:
            tensor = torch.empty(self.shape, dtype=self.dtype, device="meta")
            tensor = tensor if self.stride is None else tensor.as_strided(self.shape, self.stride)
        return tensor.requires_grad_(self.requires_grad)


class Sketch:
    """A call's arguments, with the values of those tensors that code may branch on."""

    __slots__ = ("_arguments", "slices")

    def __init__(self, arguments: Any) -> None:
        self.slices: list[tuple[int, int, int]] = []  # of larger storages: its id, its bytes, the slice's
        self._arguments = map_tensors(self._outline, arguments)

    def _outline(self, tensor: torch.Tensor) -> _Outline:
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.requires_grad:
            whole = tensor.untyped_storage().nbytes()
            self.slices += [(dispatch.storage_id(tensor), whole, tensor.nbytes)] * (whole > tensor.nbytes)
        return _Outline(tensor)

    def build(self) -> Any:
        made: dict[int, torch.Tensor] = {}

        def tensor(leaf: Any, _: str) -> Any:
            if type(leaf) is _Outline and id(leaf) not in made:
                made[id(leaf)] = leaf()
            return made.get(id(leaf), leaf)

        return map_leaves(tensor, self._arguments)
