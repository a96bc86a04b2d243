"""The layout of a model that is parallelized already, to be applied again on the fake process group."""

from __future__ import annotations

import types
from dataclasses import dataclass
from typing import Any

from torch import nn

from fxmem._torch import distributed as private
from fxmem.errors import InputError
from fxmem.parallel import FSDP, Mesh


def live_mesh(model: nn.Module) -> FSDP | Mesh | None:
    settings, split = private.fsdp_settings(model) or {}, list(private.split_weights(model))
    if split:
        sizes = {mesh.shape for _, mesh, _ in split}
        sharing = {group.mesh_info.shard_mesh_size for group in private.fsdp_groups(model)}
        has_experts = any(getattr(module, "_is_expert_parallel", False) for module in model.modules())
        if len(sizes) > 1 or len(shape := sizes.pop()) > 1 or len(sharing) > 1 or has_experts:
            raise InputError(
                "The model's weights are spread over more than FSDP and one tensor dimension, which fxmem "
                "cannot read back. Pass the plain model with parallel=fxmem.Mesh(...)."
            )
        modules = dict(model.named_modules())
        again = Split(
            tuple((name, placements) for name, _, placements in split),
            tuple((path, *hook) for path, each in modules.items() for hook in private.style_hooks(each)),
            tuple(
                (path, each.forward) for path, each in modules.items() if private.is_of_a_style(each.forward)
            ),
        )
        return Mesh(**settings, tensor=shape[0], parallelize=again, loss_parallel=True)
    if settings and [*map(settings.pop, ("replicate", "cpu_offload", "ignored_params"))] == [1, False, []]:
        return FSDP(settings.pop("shard"), **settings)
    return Mesh(**private.fsdp_settings(model) or {}) if settings else None


@dataclass(frozen=True, repr=False)
class Split:
    """Splits a plain twin as the live model is: the same placements and hooks, on another mesh."""

    weights: tuple[tuple[str, Any], ...]
    hooks: tuple[tuple[str, str, Any, bool], ...]
    forwards: tuple[tuple[str, Any], ...]

    def __repr__(self) -> str:
        return "<as the live model>"

    def __call__(self, twin: nn.Module, mesh: Any) -> None:
        # A trainer's method may have put a root of its own around the twin.
        root = next(each for each in twin.modules() if self.weights[0][0] in dict(each.named_parameters()))
        for name, placements in self.weights:
            owner, _, last = name.rpartition(".")
            whole = root.get_parameter(name)
            part = private.module("tensor").distribute_tensor(whole, mesh, placements, src_data_rank=None)
            root.get_submodule(owner).register_parameter(last, nn.Parameter(part, whole.requires_grad))
        for path, register, hook, with_kwargs in self.hooks:
            module = root.get_submodule(path)
            getattr(module, register)(_rebound(hook, module, mesh), with_kwargs=with_kwargs)
        for path, forward in self.forwards:
            module = root.get_submodule(path)
            module.forward = _rebound(forward, module, mesh)


def _rebound(value: Any, module: nn.Module, mesh: Any) -> Any:
    """Return a style's function with `module` and `mesh` in its closure, in place of the live ones."""
    if isinstance(value, nn.Module | type(mesh)):
        return module if isinstance(value, nn.Module) else mesh
    if isinstance(getattr(value, "__self__", None), nn.Module):
        return module.forward
    if type(value) is not types.FunctionType or not private.is_of_a_style(value):
        return dict(value) if type(value) is dict else value
    cells = tuple(
        types.CellType(_rebound(cell.cell_contents, module, mesh)) for cell in value.__closure__ or ()
    )
    return types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
