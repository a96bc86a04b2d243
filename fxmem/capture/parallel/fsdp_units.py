"""Which modules `fully_shard` is called on, and which parameters each call takes."""

from __future__ import annotations

import difflib
from collections import Counter, defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from fxmem.capture.blocks import find_blocks
from fxmem.errors import InputError
from fxmem.parallel import FSDP, Mesh


def find_units(model: nn.Module, options: FSDP | Mesh) -> dict[str, str]:
    """Return the paths of the sharded modules below the root, in the order of `named_modules()`.

    Each leads to the path that names its unit: its own, or that of the first module in its group.
    """
    if options.units is None:
        blocks = {path: path for path in find_blocks(model)}
        tied = {path for paths in _split_parameters(model, blocks).values() for path in paths}
        return {path: path for path in blocks if path not in tied}
    modules = dict(model.named_modules())
    chosen: dict[str, str] = {}
    for entry in options.units:
        if isinstance(entry, tuple):
            members = {path for unit in entry for path in _matches(unit, modules) if path}
            chosen |= dict.fromkeys(members, next((path for path in modules if path in members), ""))
        else:
            chosen |= {path: path for path in _matches(entry, modules) if path not in chosen}
    units = {path: chosen[path] for path in modules if path and path in chosen}
    for name, paths in _split_parameters(model, units).items():
        first, second = (path or "the root" for path in sorted(paths)[:2])
        raise InputError(
            f"{name} is shared by the units {first} and {second}, which fully_shard refuses. Leave the "
            "modules that share it out of units=, or put them in one list there."
        )
    return units


def find_ignored(model: nn.Module, mesh: Mesh) -> set[str]:
    """Return the names of the parameters that `ignored_params` leaves whole."""
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    found = names.intersection(mesh.ignored_params)
    for pattern in sorted(set(mesh.ignored_params) - names):
        if not (matched := {name for name in names if fnmatchcase(name, pattern)}):
            raise InputError(f"ignored_params= names {pattern!r}, and the model has no such parameter.")
        found |= matched
    return found


def packed_as_integers(model: nn.Module) -> list[str]:
    """Return the names of the 4-bit weights that Accelerate's `fsdp2_prepare_model` leaves whole."""
    return [
        name
        for name, weight in model.named_parameters()
        if "quant_state" in vars(weight)
        and not vars(weight).get("quant_storage", weight.dtype).is_floating_point
    ]


def describe_units(model: nn.Module, units: Mapping[str, str]) -> str:
    classes: dict[str, list[str]] = defaultdict(list)
    for path, unit in units.items():
        classes[unit].append(type(model.get_submodule(path)).__name__)
    counts = Counter("+".join(names) for names in classes.values())
    listed = ", ".join(f"{count} x {name}" for name, count in counts.items())
    return f"{listed} and the root" if listed else "the root alone"


def _matches(unit: Any, modules: dict[str, nn.Module]) -> list[str]:
    def is_meant(path: str, module: nn.Module) -> bool:
        if not isinstance(unit, str):
            return isinstance(module, unit)
        by_path = path.count(".") == unit.count(".") and fnmatchcase(path, unit)
        return path == unit or by_path or any(cls.__name__ == unit for cls in type(module).__mro__)

    paths = [path for path, module in modules.items() if is_meant(path, module)]
    name = getattr(unit, "__name__", unit)
    if not paths:
        known = {*modules, *(type(module).__name__ for module in modules.values())}
        close = difflib.get_close_matches(name, sorted(known), n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"units= names {name!r}, and the model has no such module or class.{hint}")
    for path in paths:
        if type(modules[path]).forward is nn.Module.forward:
            raise InputError(
                f"units= names {path}, a {type(modules[path]).__name__} that is never called, so nothing "
                f"would gather its weights. Name its members: {path + '.*'!r}."
            )
    return paths


def _split_parameters(model: nn.Module, units: Mapping[str, str]) -> dict[str, set[str]]:
    """Return, by name, the parameters that lie in several units, and those units."""
    paths = {module: path for path, module in model.named_modules()}
    owners: dict[str, set[str]] = defaultdict(set)
    names: dict[nn.Parameter, str] = {}

    def visit(module: nn.Module, unit: str) -> None:
        unit = units.get(paths[module], unit)
        for name, parameter in module.named_parameters(paths[module], recurse=False):
            owners[names.setdefault(parameter, name)].add(unit)
        for child in module.children():
            visit(child, unit)

    visit(model, "")
    return {name: found for name, found in owners.items() if len(found) > 1}
