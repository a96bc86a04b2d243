"""Let torch's own distributed code run on stand-ins, as one rank of a job that does not exist."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fxmem._torch import dispatch
from fxmem._torch import distributed as private
from fxmem._torch.cuda import no_function_modes
from fxmem.capture.cuda.launches import launch
from fxmem.capture.sandbox.patches import for_this_thread
from fxmem.capture.tensors.op_schema import map_arguments, tensors_in
from fxmem.capture.tensors.standin import HOST, StandIn
from fxmem.errors import InputError
from fxmem.graph import Category, Collective, Scratch, Site, Storage

# By a part of the name of the `c10d` operation.
_KINDS = {
    "allgather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
}
_REDUCING = ("norm", "max", "powsum")  # the foreach operations that are not element-wise


@functools.cache  # DTensor's caches keep meshes for good, and with them later captures are faster
def _world(size: int, rank: int) -> tuple[private.FakeWorld, dict[Any, Any]]:
    return private.FakeWorld(size, rank), {}


class Job:
    """Until the capture ends, this thread is `rank` of `size`, and its collectives are recorded."""

    def __init__(self, recorder: Any, size: int, rank: int = 0) -> None:
        if not dist.is_available():
            raise InputError("This build of torch has no torch.distributed, which this parallel= needs.")
        self.recorder, self._points = recorder, private.patch_points()
        self._world, self._meshes = _world(size, rank)
        recorder.exits.enter_context(self._world.entered())
        # The mesh's dimensions, by group. DTensor's caches may hand back an equal part of an earlier mesh.
        self._names: dict[str, str] = {
            mesh.get_group(name).group_name: name
            for sizes, mesh in self._meshes.items()
            for name, count in sizes
            if 1 < count < size
        }
        recorder.distributed = _on_dtensors
        recorder.opened |= {"c10d": self._collective, "_c10d_functional": dispatch.run_cpu_kernel}
        for point in ("submesh", "propagate", "global_shape"):  # their tensors are no part of the step
            self.patch(point, _unrecorded)
        self.patch("mesh", self._new_mesh)
        self.patch("new", _new_dtensor)
        self.patch("from_local", _where_it_is)
        self.patch("defer_wait", lambda _, tensor: torch.ops._c10d_functional.wait_tensor(tensor))

    def patch(self, point: str, replacement: Callable[..., Any]) -> None:
        self.recorder.exits.enter_context(for_this_thread(*self._points[point], replacement))

    def mesh(self, *keep: str, **sizes: int) -> Any:
        """Return a DeviceMesh of all ranks, without dimensions of 1 but for those in `keep`.

        Its type is "cpu", as is the simulated GPU's to C++.
        """
        sizes = {name: size for name, size in sizes.items() if size > 1 or name in keep}
        key = tuple(sizes.items())
        if key not in self._meshes:
            make = private.module("device_mesh").init_device_mesh
            self._meshes[key] = _unrecorded(make, "cpu", (*sizes.values(),), mesh_dim_names=(*sizes,))
        mesh = self._meshes[key]
        self._names |= {mesh.get_group(name).group_name: name for name in sizes if sizes[name] > 1}
        return mesh

    def _new_mesh(self, original: Any, mesh: Any, *args: Any, **kwargs: Any) -> None:
        _unrecorded(original, mesh, *args, **kwargs)
        self._world.claim(mesh)

    def _collective(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        group, name = private.process_group(args), op.name().removeprefix("c10d::").strip("_")
        kind = next((kind for part, kind in _KINDS.items() if part in name), name)
        filled, tensors = private.filled_by(op, args, kwargs), tensors_in(args)
        written = tensors_in(filled)
        read = tensors[len(written) :]
        nbytes = max(sum(tensor.nbytes for tensor in each) for each in (written, read))
        members = dist.get_process_group_ranks(group)
        dimension = self._names.get(group.group_name, "shard")
        stride = members[1] - members[0] if len(members) > 1 else 1
        communicate(self.recorder, Collective(kind, nbytes, dimension, len(members), stride), written, read)
        if kind == "all_to_all" and len(tensors) == 2 and not written[0].is_floating_point():
            self._as_from_like_ranks(written[0], read[0], group)
        return private.finished(op, filled)

    def _as_from_like_ranks(self, received: torch.Tensor, sent: torch.Tensor, group: Any) -> None:
        """Give exchanged counts the values that they have if every rank sends what this one does."""
        if received.shape == sent.shape and not sent.numel() % group.size():
            counts = sent.reshape(group.size(), -1)[group.rank()].repeat(group.size())
            self.recorder.handle_of(received).allocation.value = self.recorder.handle_of(
                counts
            ).allocation.value


def communicate(
    recorder: Any, collective: Collective, written: Sequence[torch.Tensor], read: Sequence[torch.Tensor] = ()
) -> None:
    """Record a collective. One that is in place keeps its values, as if all ranks had the same."""
    # gloo gathers into a flat copy, and reduces a clone of all that it is to scatter (ProcessGroupGloo.cpp).
    copies = recorder.device is HOST and collective.kind in ("all_gather", "reduce_scatter")
    allocations = [recorder.handle_of(tensor).allocation for tensor in written if not read]
    values = [allocation.value for allocation in allocations]
    launch(recorder, collective.kind, written, read, Scratch((collective.nbytes,) * copies))
    recorder.tracker.last.collective = collective
    for allocation, value in zip(allocations, values, strict=True):
        allocation.value = None if collective.kind == "recv" else value


def resize(recorder: Any, tensor: torch.Tensor, numel: int) -> None:
    """Record `untyped_storage().resize_` to nothing or from nothing. All views of the tensor follow."""
    allocation, tracker = recorder.handle_of(tensor).allocation, recorder.tracker
    if not numel:
        tracker.release(allocation.storage)
        allocation.storage = Storage(0, Category.TEMPORARIES, allocation.storage.value, Site(), "freed")
    elif not allocation.storage.nbytes:
        made = recorder.handle_of(room := tensor.new_empty(numel))
        allocation.storage, recorder.handle_of(tensor).node = made.allocation.storage, made.node
        tracker.track(allocation)  # in place of `room`'s
        del room


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    with private.without_dispatch_modes(), no_function_modes():
        yield


def _unrecorded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with unrecorded():
        return function(*args, **kwargs)


def _where_it_is(from_local: Any, *args: Any, **kwargs: Any) -> Any:
    with no_function_modes():  # a tensor that said "cuda" would be moved to the mesh's device
        return from_local(*args, **kwargs)


def _new_dtensor(original: Any, cls: type, local: Any, spec: Any, *, requires_grad: bool) -> Any:
    if type(local) is not StandIn:
        return original(cls, local, spec, requires_grad=requires_grad)
    return private.new_dtensor(cls, local, spec).requires_grad_(requires_grad)


def _on_dtensors(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An optimizer's lists go straight to the shards. DTensor would plan for each tensor in each step."""
    name = op.overloadpacket.__name__
    if not name.startswith(("_foreach_", "_fused_adam", "_fused_sgd")) or name.endswith(_REDUCING):
        return NotImplemented
    local_args, local_kwargs = map_arguments(args, kwargs, private.local_part)
    results = op(*local_args, **local_kwargs)
    return results and list(map(private.distributed_like, args[0], results))
