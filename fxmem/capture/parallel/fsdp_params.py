"""One parameter under FSDP2: a shard that the optimizer sees, and a whole that comes and goes.

Source: torch/distributed/fsdp/_fully_shard/_fsdp_param.py.
"""

from __future__ import annotations

import torch
from torch import nn

from fxmem._torch import dispatch
from fxmem.capture.parallel.rank import Rank
from fxmem.graph import Category


class Weight:
    """Cuts the stand-in of a parameter down to the first rank's shard.

    FSDP2 frees a whole weight by resizing its storage, which autograd may have saved. Here the whole's
    allocation stands for an empty storage, or for that of the tensor that was last gathered.
    """

    def __init__(
        self,
        rank: Rank,
        parameter: nn.Parameter,
        places: list[tuple[str, nn.Module, str]],
        ranks: int,
        dtype: torch.dtype | None,
    ) -> None:
        """`places` has the path, the module and the attribute of each use of the parameter."""
        self._rank, self._places = rank, places
        self.module = places[0][0]
        self.name = f"{self.module}.{places[0][2]}".lstrip(".")
        self.shard = parameter
        self.gathered: torch.Tensor | None = None
        self.kept: torch.Tensor | None = None  # the larger shard of an integer `reshard_after_forward`
        self.accumulated: torch.Tensor | None = None  # unreduced gradients, in the dtype of the reduction

        dtype = dtype if dtype and parameter.is_floating_point() else parameter.dtype
        self.whole = parameter.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
        self._handle = rank.recorder.handle_of(self.whole)
        self._empty = self._handle.allocation.storage
        self._empty.category = Category.PARAMETERS
        _never_loaded(rank, self.whole)
        setattr(self.whole, dispatch.PARAMETER_FLAG, True)
        if "quant_state" in vars(parameter):  # bitsandbytes' scales are no parameters, and stay whole
            vars(self.whole)["quant_state"] = vars(parameter)["quant_state"]
        if parameter.requires_grad:
            self.whole.requires_grad_().register_post_accumulate_grad_hook(self.name_gradient)
        cut_to_shard(rank, parameter, ranks)
        rank.label(parameter, Category.PARAMETERS, f"shard of {self.name}", self.module)

    def gather(self, flat: torch.Tensor) -> None:
        """Make `flat`, which has room for the shards of all ranks, the memory of the whole weight."""
        self._rank.label(flat, Category.PARAMETERS, f"gathered {self.name}", self.module)
        typed = flat if flat.dtype is self.whole.dtype else flat.view(self.whole.dtype)
        self.gathered, self.kept = typed.as_strided(self.whole.shape, self.whole.stride()), None
        source = self._rank.recorder.handle_of(self.gathered)
        self._handle.allocation.storage, self._handle.node = source.allocation.storage, source.node
        self._register(self.whole)

    def free(self) -> None:
        self._register(self.shard)
        self._handle.allocation.storage = self._empty
        self.gathered = self.kept = None

    def name_gradient(self, _: torch.Tensor | None = None) -> None:
        self._rank.recorder.tracker.settle()
        for gradient in (self.whole.grad, self.accumulated):
            if gradient is not None:
                self._rank.label(gradient, Category.GRADIENTS, f"whole gradient of {self.name}", self.module)

    def _register(self, tensor: torch.Tensor) -> None:
        for _, module, name in self._places:
            if type(module).__setattr__ is nn.Module.__setattr__:
                dispatch.own_tensors(module)[0][name] = tensor
            else:  # recurrent layers keep a list of their weights
                setattr(module, name, tensor)


def cut_to_shard(rank: Rank, tensor: torch.Tensor, ranks: int) -> None:
    """Replace a stand-in's data by its first rows, as if no more had ever been on the device."""
    shard = tensor.detach().new_empty(-(-tensor.shape[0] // ranks), *tensor.shape[1:])
    _never_loaded(rank, tensor)
    tensor.data = shard


def _never_loaded(rank: Rank, tensor: torch.Tensor) -> None:
    storage, tracker = rank.storage_of(tensor), rank.recorder.tracker
    tracker.settle()
    tracker.alive.pop(storage, None)
    storage.nbytes = 0
