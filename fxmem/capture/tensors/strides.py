"""How a tensor lies in its storage, in a form that is cheap to compare and to make tensors from."""

from __future__ import annotations

import torch

META = torch.device("meta")


class Layout:
    """Shape, strides, offset, dtype and storage size. Tensors that are alike share one."""

    __slots__ = ("dtype", "exact", "is_conj", "key", "meta", "nbytes", "offset", "shape", "stride", "tight")

    def __init__(self, meta: torch.Tensor) -> None:
        self.meta = meta  # shared too, so its storage stands for no allocation and it must not be changed
        self.shape, self.stride, self.dtype = tuple(meta.shape), meta.stride(), meta.dtype
        self.offset = int(meta.storage_offset())
        self.nbytes = meta.untyped_storage().nbytes()
        self.is_conj = meta.is_conj()
        span = 1 + sum([(size - 1) * step for size, step in zip(self.shape, self.stride, strict=True)])
        self.tight = not self.offset and self.nbytes == span * meta.element_size() and 0 not in self.shape
        # Strings, because they remember their hash. `key` decides a kernel's outputs, `exact` a view's.
        self.key = f"{self.dtype}{self.shape}{self.stride}"
        self.exact = f"{self.key}{self.offset},{self.nbytes}{'*' * self.is_conj}"

    def fresh(self) -> torch.Tensor:
        """Return a meta tensor in this layout, with a storage of its own."""
        if self.tight:
            return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=META)
        whole = torch.empty(-(-self.nbytes // self.dtype.itemsize), dtype=self.dtype, device=META)
        return whole.as_strided(self.shape, self.stride, self.offset)

    def view_of(self, base: torch.Tensor) -> torch.Tensor:
        """Return a tensor in this layout that shares the storage of `base`."""
        if base.dtype is self.dtype:
            return base.as_strided(self.shape, self.stride, self.offset)
        view = torch.empty(0, dtype=self.dtype, device=base.device)
        return view.set_(base.untyped_storage(), self.offset, self.shape, self.stride)
