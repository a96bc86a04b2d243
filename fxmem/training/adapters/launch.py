"""How Accelerate, or a trainer on top of it, is set to spread a model: from an Accelerator, or its YAML file.

Sources: accelerator.py, utils/fsdp_utils.py and commands/launch.py of Accelerate.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxmem._utils.deepspeed_config import ZERO, DeepSpeedConfig, read_text
from fxmem._utils.units import parse_dtype
from fxmem.capture.parallel.fsdp_units import find_units, packed_as_integers
from fxmem.errors import InputError
from fxmem.parallel import DDP, FSDP1, STRATEGIES, Mesh, Parallel, ZeRO
from fxmem.recipes import Recipe, Region

_PRECISIONS = {"no": None, "false": None, "none": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_DEGREES = {
    "replicate": "dp_replicate_size",
    "shard": "dp_shard_size",
    "tensor": "tp_size",
    "context": "cp_size",
}
_POLICIES = {
    "transformer_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "size_based_auto_wrap_policy": "SIZE_BASED_WRAP",
}
_LAUNCHERS = {  # what `accelerate launch` takes where the file says nothing
    "version": 1,
    "auto_wrap_policy": "NO_WRAP",
    "min_num_params": 100_000_000,
    "use_orig_params": True,
}


@dataclass(frozen=True)
class Launch:
    """`fsdp` has the entries of the file's `fsdp_config`, without their prefix."""

    ranks: int
    precision: torch.dtype | None = None
    accumulation: int | None = None
    deepspeed: Mapping[str, Any] | None = None
    fsdp: Mapping[str, Any] | None = None
    degrees: Mapping[str, int] = field(default_factory=dict)  # those above 1, by `Mesh`'s names
    ranks_per_machine: int | None = None

    def keywords(self, model: nn.Module, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the step's keywords. Those that are `given` win."""
        precision = given.get("autocast", self.precision)
        precision = precision and parse_dtype(precision, "autocast")
        own: dict[str, Any] = {}
        is_built_in = given.get("step") is None
        if is_built_in:
            own = {"autocast": self.precision, "accumulation": self.accumulation}
        if self.fsdp is not None and precision and _trains_whole(model):
            own["dtype"] = torch.float32  # Accelerate converts what is trained
        parallel = self._parallel(model, precision)
        if parallel is not None:
            parallel = dataclasses.replace(parallel, no_sync=is_built_in)
        return {**{k: v for k, v in own.items() if v is not None}, **given, "parallel": parallel}

    def checkpointing(self, model: nn.Module) -> Recipe | None:
        """Return the regions that stand for FSDP's own activation checkpointing."""
        if self.fsdp is None or not self._is_on("activation_checkpointing"):
            return None
        return Recipe(tuple(map(Region, find_units(model, Mesh(units=self._wrapped(model))))))

    def _parallel(self, model: nn.Module, precision: torch.dtype | None) -> Parallel | None:
        if self.deepspeed is not None:
            return ZeRO(self.ranks, config=self.deepspeed).with_precision(precision)
        degrees: dict[str, Any] = dict(self.degrees)
        if self.fsdp is None:
            return Mesh(**degrees) if degrees else DDP(self.ranks) if self.ranks > 1 else None
        from torch.distributed import fsdp

        units, policy = self._wrapped(model), self.fsdp.get("mixed_precision_policy")
        offloads = self._is_on("offload_params") or self._is_on("cpu_offload")
        ignored = _parameters_in(model, self.fsdp.get("ignored_modules") or ())
        if str(self.fsdp["version"]) == "1":
            if ignored:
                raise InputError("fxmem predicts fsdp_ignored_modules only for fsdp_version 2.")
            named = (self.fsdp.get(key) for key in ("sharding_strategy", "reshard_after_forward"))
            strategy = next((each for each in named if each and str(each).lower() != "true"), "FULL_SHARD")
            prefetch = self.fsdp.get("backward_prefetch")
            if hasattr(model, "peft_config"):  # the Trainer takes PEFT's policy, which wraps each adapter
                units += [path for path, module in model.named_modules() if _is_trained_leaf(module)]
            return FSDP1(
                self.ranks,
                sharding_strategy=dict(zip("12345", STRATEGIES, strict=True)).get(str(strategy), strategy),
                units=units,
                mixed_precision=policy
                or (precision and fsdp.MixedPrecision(precision, precision, precision)),
                cpu_offload=offloads,
                backward_prefetch=None if str(prefetch).upper() == "NO_PREFETCH" else prefetch,
                forward_prefetch=self._is_on("forward_prefetch"),
                use_orig_params=self._is_on("use_orig_params"),
                ranks_per_machine=self.ranks_per_machine,
            )
        # Accelerate keeps the head gathered from forward to backward, as the root does.
        table, head = (getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
        if getattr(table, "weight", None) is not getattr(head, "weight", None):
            units += [path for path, module in model.named_modules() if module is table]
        return Mesh(
            **(degrees or {"shard": self.ranks}),
            units=units,
            ignored_params={*ignored, *packed_as_integers(model)},
            reshard_after_forward=None if self._is_on("reshard_after_forward", True) else False,
            mp_policy=policy or (fsdp.MixedPrecisionPolicy(precision, precision) if precision else None),
            cpu_offload=offloads,
        )

    def _is_on(self, name: str, default: bool = False) -> bool:
        value = (self.fsdp or {}).get(name)
        if (word := str(value).lower()) not in ("none", "true", "false", "1", "0"):
            raise InputError(f"fsdp_{name} is {value!r}, and must be true or false.")
        return default if value is None else word in ("true", "1")

    def _wrapped(self, model: nn.Module) -> list[str]:
        """Return the class names or the paths that the wrapping policy picks."""
        assert self.fsdp is not None
        policy = str(self.fsdp["auto_wrap_policy"]).upper()
        if policy == "TRANSFORMER_BASED_WRAP":
            names = self.fsdp.get("transformer_layer_cls_to_wrap")
            present = {type(module).__name__ for module in model.modules()}
            names = names or sorted(present.intersection(getattr(model, "_no_split_modules", None) or ()))
            return [name.strip() for name in (names.split(",") if isinstance(names, str) else names)]
        if policy == "SIZE_BASED_WRAP":
            least = _number(self.fsdp, "min_num_params", 0) or 0
            return _by_size(model, "", least, counts_units=str(self.fsdp["version"]) != "1")[0] * bool(least)
        if policy != "NO_WRAP":
            raise InputError(
                f"fxmem does not read the wrapping policy {policy!r}. Pass parallel= with units=."
            )
        return []


def launch_of(source: Any) -> Launch | None:
    """Return the settings that `parallel=` gives as a file or as an Accelerator, and None for all else."""
    if isinstance(source, str | os.PathLike):
        if Path(source).suffix.lower() not in (".yaml", ".yml"):
            raise InputError(
                f"parallel={source!r} must be a layout such as fxmem.DDP(world_size), or a .yaml config of "
                "Accelerate. A DeepSpeed config goes in fxmem.ZeRO(world_size, config=...)."
            )
        return _of_file(Path(source))
    if any(cls.__module__ == "accelerate.accelerator" for cls in type(source).__mro__):
        return _of_accelerator(source)
    return None


def _of_accelerator(accelerator: Any) -> Launch:
    state, sizes = accelerator.state, accelerator.parallelism_config
    deepspeed, plugin = (getattr(state, f"{name}_plugin", None) for name in ("deepspeed", "fsdp"))
    fsdp = None
    if plugin is not None:
        fsdp = {name.removeprefix("fsdp_"): value for name, value in vars(plugin).items()}
        policy, offload = (
            getattr(plugin.auto_wrap_policy, "func", plugin.auto_wrap_policy),
            plugin.cpu_offload,
        )
        name = getattr(policy, "__name__", str(policy or "NO_WRAP"))
        fsdp["auto_wrap_policy"] = _POLICIES.get(name, name)
        fsdp["transformer_layer_cls_to_wrap"] = plugin.transformer_cls_names_to_wrap
        fsdp["cpu_offload"] = getattr(offload, "offload_params", hasattr(offload, "pin_memory"))
    is_configs = deepspeed and not deepspeed.is_auto("gradient_accumulation_steps")
    return Launch(
        accelerator.num_processes,
        _precision(accelerator.mixed_precision),
        None if is_configs else accelerator.gradient_accumulation_steps,
        deepspeed and deepspeed.deepspeed_config,
        fsdp,
        _degrees({name: getattr(sizes, name, 1) for name in (*_DEGREES.values(), "sp_size")}),
        int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or None,
    )


def _of_file(file: Path) -> Launch:
    try:
        import yaml  # type: ignore[import-untyped]
    except ImportError:
        raise InputError(f"Reading {file} takes PyYAML: pip install pyyaml.") from None
    try:
        entries = yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(entries, dict) or not (ranks := _number(entries, "num_processes")):
        raise InputError(f"{file} has no num_processes, so it is not a config of Accelerate.")

    def section(name: str, prefix: str) -> dict[str, Any]:
        if not isinstance(found := entries.get(name) or {}, dict):
            raise InputError(f"In {file}, {name} must have entries below it, not {found!r}.")
        return {str(key).removeprefix(prefix): value for key, value in found.items() if value is not None}

    kind, zero = str(entries.get("distributed_type")).upper(), section("deepspeed_config", "deepspeed_")
    if kind not in ("NO", "FALSE", "NONE", "FSDP", "DEEPSPEED") and not kind.startswith("MULTI_"):
        raise InputError(f"{file} has distributed_type {kind}, which fxmem does not predict.")
    degrees = _degrees(section("parallelism_config", "parallelism_config_"))
    if degrees and Mesh(**degrees).world_size != ranks:  # type: ignore[arg-type]
        raise InputError(
            f"In {file}, the sizes of parallelism_config do not multiply to num_processes, {ranks}."
        )
    return Launch(
        1 if kind in ("NO", "FALSE") else ranks,
        _precision(entries.get("mixed_precision")),
        deepspeed=_deepspeed_config(zero, file) if kind == "DEEPSPEED" else None,
        fsdp={**_LAUNCHERS, **section("fsdp_config", "fsdp_")} if kind == "FSDP" else None,
        degrees=degrees,
        ranks_per_machine=max(ranks // (_number(entries, "num_machines") or 1), 1),
    )


def _deepspeed_config(section: dict[str, Any], file: Path) -> dict[str, Any]:
    if named := section.get("config_file"):
        beside = (
            file.parent / Path(str(named)).name
        )  # the launcher's own paths start at the working directory
        return DeepSpeedConfig(beside if beside.exists() and not Path(str(named)).exists() else named).entries
    offloads = {
        f"offload_{name}": {"device": section.get(f"offload_{name}_device")}
        for name in ("optimizer", "param")
    }
    return {
        "gradient_accumulation_steps": section.get("gradient_accumulation_steps"),
        ZERO: {"stage": section.get("zero_stage", 2), **offloads},
    }


def _degrees(sizes: Mapping[str, Any]) -> dict[str, int]:
    if (_number(sizes, "sp_size") or 1) > 1:
        raise InputError("fxmem does not model sp_size, DeepSpeed's sequence parallelism.")
    return {ours: size for ours, name in _DEGREES.items() if (size := _number(sizes, name) or 1) > 1}


def _number(entries: Mapping[str, Any], name: str, least: int = 1) -> int | None:
    if (value := entries.get(name)) is None:
        return None
    try:
        if (number := int(float(value))) >= least:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"Accelerate's {name} is {value!r}, and must be a whole number, {least} or more.")


def _precision(name: Any) -> torch.dtype | None:
    if (word := str(name).lower()) not in _PRECISIONS:
        raise InputError(f"fxmem predicts a mixed_precision of no, bf16 or fp16, not {name!r}.")
    return _PRECISIONS[word]


def _trains_whole(model: nn.Module) -> bool:
    """Adapters are fp32 as PEFT makes them, and the frozen weights beside them stay as they are."""
    trained = [p for p in model.parameters() if p.requires_grad]
    return any(p.dtype is not torch.float32 for p in trained) and not hasattr(model, "peft_config")


def _parameters_in(model: nn.Module, modules: Any) -> list[str]:
    """Return the names of the parameters in some modules, or in those whose path a regex matches."""
    if isinstance(modules, str):
        try:
            modules = [each for path, each in model.named_modules() if re.fullmatch(modules, path)]
        except re.error as error:
            raise InputError(f"fsdp_ignored_modules is {modules!r}, which is no regex: {error}.") from None
    if not (isinstance(modules, Iterable) and all(isinstance(each, nn.Module) for each in modules)):
        raise InputError(f"fsdp_ignored_modules is {modules!r}, and must be one regex of module paths.")
    inside = {id(parameter) for each in modules for parameter in each.parameters()}
    return [name for name, parameter in model.named_parameters() if id(parameter) in inside]


def _is_trained_leaf(module: nn.Module) -> bool:
    return not any(module.children()) and getattr(getattr(module, "weight", None), "requires_grad", False)


def _by_size(module: nn.Module, path: str, least: int, *, counts_units: bool) -> tuple[list[str], int]:
    """Return the paths of the units, and the elements outside them. FSDP2 counts those inside too."""
    units: list[str] = []
    size = sum(parameter.numel() for parameter in module.parameters(recurse=False))
    for name, child in module.named_children():
        inner, left = _by_size(child, f"{path}.{name}".lstrip("."), least, counts_units=counts_units)
        units, size = units + inner, size + left
    if path and size >= least + counts_units and type(module).forward is not nn.Module.forward:
        return [*units, path], size * counts_units
    return units, size
