"""Call the real `fully_shard`, and say what the tensors that it makes are for."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fxmem._torch import dispatch
from fxmem._torch import distributed as private
from fxmem.capture.cuda.launches import launch
from fxmem.capture.parallel.job import Job, resize
from fxmem.capture.parallel.rank import GATHER_STREAM, REDUCE_STREAM, Rank
from fxmem.capture.tensors.standin import StandIn
from fxmem.errors import InputError
from fxmem.graph import Category
from fxmem.parallel import Mesh


def shard(
    job: Job, root: nn.Module, units: Iterable[tuple[list[nn.Module], Any]], mesh: Mesh, ignored: set[Any]
) -> None:
    """Shard the meta parameters of each unit, a list of modules, over its DeviceMesh. Inner ones first."""
    fsdp = private.module("fsdp")
    options: dict[str, Any] = {"mp_policy": mesh.mp_policy or fsdp.MixedPrecisionPolicy()}
    options["ignored_params"] = ignored | {p for p in root.parameters() if not p.is_meta} or None
    if mesh.cpu_offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=False)  # which stand-ins cannot be
    job.patch("device", lambda *_: job.recorder.device)
    job.recorder.exits.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # the real run will say it
    job.patch("chunk", _cached_chunks())
    for modules, ranks in units:
        for module in modules:
            job.recorder.exits.callback(private.forget_fsdp, module, type(module))
        after = mesh.reshard_after_forward
        if after is None and mesh.pipeline > 1:  # as torchtitan: every micro-batch would gather again
            after = False
        elif type(after) is int:
            after = after > 1 and (ranks.shape[-1] % after > 0 or after)
        fsdp.fully_shard(
            modules[0] if len(modules) == 1 else modules, mesh=ranks, reshard_after_forward=after, **options
        )


def _cached_chunks() -> Callable[..., Any]:
    """FSDP cuts each weight for all ranks, to take one part. Meta weights of one shape have the same."""
    known: dict[Any, Any] = {}

    def chunks(original: Any, tensor: torch.Tensor, count: int, dim: int) -> Any:
        key = tensor.shape, tensor.dtype, count, dim
        return known[key] if key in known else known.setdefault(key, original(tensor, count, dim))

    return chunks


class Labels:
    """Records FSDP2's storage resizing, and names what it allocates."""

    def __init__(
        self, job: Job, rank: Rank, names: Mapping[int, str], paths: Mapping[nn.Module, str]
    ) -> None:
        """`names` are those of the sharded parameters, by id."""
        self._rank, self._names, self._paths, self._recorder = rank, names, paths, job.recorder
        self._hooked: set[int] = set()
        self._unit = ""  # whose gradients are being reduced
        recorder = job.recorder
        recorder.opened["fsdp"] = self._copy
        job.patch("alloc", lambda _, tensor: resize(recorder, tensor, tensor.numel()))
        job.patch("free", lambda _, tensor: resize(recorder, tensor, 0))
        job.patch("end_backward", rank.as_backward)
        for point in ("gather", "copy_out", "reshard", "after_backward", "reduce"):
            job.patch(point, getattr(self, f"_{point}"))

    def _copy(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """CUDA's kernels for these copies allocate nothing, and their meta kernels are slow."""
        name = op.overloadpacket.__name__
        if name == "all_gather_copy_in":
            parts, whole, _, numel, rank = args
            launch(self._recorder, name, [whole], parts)
            return whole.narrow(0, numel * rank, numel), whole
        if name == "split_with_sizes_copy":
            return launch(self._recorder, name, kwargs["out"], args[:1])
        if name == "chunk_cat" and not self._rank.on_cpu:
            return launch(self._recorder, name, [kwargs["out"]], args[0])
        return dispatch.run_cpu_kernel(op, args, kwargs)

    def _path(self, group: Any) -> str:
        return self._paths.get(group.modules[0], "")

    def _label(self, tensor: Any, category: Category, what: str, weight: Any) -> None:
        if type(local := private.local_part(tensor)) is StandIn:
            name = self._names[id(weight.sharded_param)]
            self._rank.label(local, category, f"{what} {name}", name.rpartition(".")[0])

    def _gather(self, original: Any, group: Any, *args: Any, **kwargs: Any) -> None:
        with self._rank.allocations() as made:
            original(group, *args, **kwargs)
        self._rank.label_unit(
            made, Category.TEMPORARIES, "all-gather buffer", self._path(group), GATHER_STREAM
        )

    def _copy_out(self, original: Any, group: Any) -> None:
        with self._rank.allocations() as made:
            original(group)
        if not made:
            return
        for weight in group.fsdp_params:
            self._label(weight.all_gather_outputs[0], Category.PARAMETERS, "gathered", weight)
            whole = weight.unsharded_param
            if id(whole) in self._hooked:
                continue
            self._hooked.add(id(whole))
            if "quant_state" in vars(weight.sharded_param):  # bitsandbytes' scales are no parameters
                whole.quant_state = weight.sharded_param.quant_state
            if whole.requires_grad:
                whole.register_post_accumulate_grad_hook(functools.partial(self._name_gradient, weight))

    def _name_gradient(self, weight: Any, whole: torch.Tensor) -> None:
        self._recorder.tracker.settle()
        self._label(whole.grad, Category.GRADIENTS, "whole gradient of", weight)

    def _reshard(self, original: Any, group: Any) -> None:
        with self._rank.allocations() as made:
            original(group)
        self._rank.label_unit(made, Category.PARAMETERS, "larger shard", self._path(group))

    def _after_backward(self, original: Any, group: Any, *args: Any) -> None:
        self._unit = self._path(group)
        original(group, *args)
        for weight in group.fsdp_params:
            self._label(weight.unsharded_accumulated_grad, Category.GRADIENTS, "whole gradient of", weight)

    def _reduce(self, original: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        with self._rank.allocations() as made:
            result = original(weights, *args, **kwargs)
        self._rank.label_unit(made[:1], Category.TEMPORARIES, "reduce-scatter buffer", self._unit)
        self._rank.label_unit(made[1:], Category.GRADIENTS, "sharded gradients", self._unit, REDUCE_STREAM)
        return result


def check_dtypes(groups: Iterable[Any], paths: Mapping[nn.Module, str]) -> None:
    for group in groups:
        dtypes = {str(w.sharded_param.dtype) for w in group.fsdp_params if w.sharded_param.requires_grad}
        if len(dtypes) > 1:
            raise InputError(
                f"The trainable parameters of {paths.get(group.modules[0]) or 'the root'} are "
                f"{' and '.join(sorted(dtypes))}. fully_shard needs one dtype in a unit: convert them, or "
                "pass dtype=."
            )
