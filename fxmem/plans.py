"""A plan: what to rewrite, what that saves and costs, and the file that holds it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from fxmem._utils import display
from fxmem._utils.files import read_json
from fxmem._utils.privacy import without_folders
from fxmem._utils.units import format_bytes
from fxmem.errors import PlanError
from fxmem.recipes import Recipe, check_version
from fxmem.rewrite.techniques import load_recipe, techniques_of

FORMAT, VERSION = "fxmem.plan", 1
_CURVE_ROWS = 8


@dataclass(frozen=True)
class PlannedRegion:
    """Why one of the recipe's regions is there."""

    module: str
    operations: str  # its first and last node, or "whole call"
    saved_bytes: int  # what it keeps from staying allocated until backward, taken by itself
    extra_flops: float
    reason: str


@dataclass(frozen=True)
class CurvePoint:
    """A plan that another budget would give. Its figures are simulated, not proven by a capture."""

    peak_bytes: int
    extra_flops: float
    slowdown: float


class Unfinished(NamedTuple):
    """A recipe with all its regions and techniques, and what adds the graphs that hold none."""

    recipe: Recipe
    finish: Callable[[], Recipe]


class _RecipeField:
    """Finishes a plan's recipe when it is first read."""

    def __get__(self, plan: Plan | None, owner: type) -> Recipe:
        if plan is None:
            raise AttributeError("recipe")  # so the field has no default
        if type(held := vars(plan)["recipe"]) is Unfinished:
            held = vars(plan)["recipe"] = held.finish()
        return held

    def __set__(self, plan: Plan, recipe: Recipe | Unfinished) -> None:
        vars(plan)["recipe"] = recipe


@dataclass(frozen=True, repr=False)
class Plan:
    """A rewrite and its predicted effect. Sizes are bytes; 0.05 is 5% more per step."""

    peak_bytes: int
    upper_bound_bytes: int
    baseline_peak_bytes: int
    budget_bytes: int | None
    extra_flops: float
    slowdown: float
    host_bytes: int  # of pinned memory, for what is offloaded
    device: str
    mode: str
    model: str  # its class name
    fingerprint: str  # of its modules and the shapes of its tensors
    regions: tuple[PlannedRegion, ...]
    curve: tuple[CurvePoint, ...]
    warnings: tuple[str, ...]
    recipe: Recipe = _RecipeField()  # type: ignore[assignment]

    def __post_init__(self) -> None:
        object.__setattr__(self, "warnings", tuple(map(without_folders, self.warnings)))

    def check_model(self, model: nn.Module) -> None:
        """Raise PlanError unless the plan was made for a model like this one."""
        if fingerprint_of(model) != self.fingerprint:
            raise PlanError(
                f"The plan was made for another model: a {self.model} whose modules or weight shapes differ "
                f"from this {type(model).__name__}'s. Make a plan for this one."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as JSON-ready data."""
        return {
            "format": FORMAT,
            "version": VERSION,
            **vars(self),
            "regions": [dict(vars(region)) for region in self.regions],
            "curve": [dict(vars(point)) for point in self.curve],
            "warnings": list(self.warnings),
            "recipe": self.recipe.to_dict(),
        }

    @classmethod
    def from_dict(cls, data: Any) -> Plan:
        """Return the plan that `to_dict` described."""
        if not isinstance(data, Mapping) or data.get("format") != FORMAT:
            raise PlanError(f'This is not a plan: it lacks "format": "{FORMAT}".')
        check_version("plans", data.get("version"), VERSION)
        plan = _read(cls, data, "the plan")
        if [region.module for region in plan.regions] != [region.module for region in plan.recipe.regions]:
            raise PlanError("The plan is damaged: its recipe's regions are not the ones that it describes.")
        return plan

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the plan as JSON, and return the path."""
        file = display.as_path(path)
        display.write_file(file, f"{json.dumps(self.to_dict(), indent=1)}\n".encode())
        return file

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read a plan that `save` wrote."""
        file = display.as_path(path)
        data = read_json(file, PlanError)
        try:
            return cls.from_dict(data)
        except PlanError as error:
            raise PlanError(f"{file}: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return load_plan, (self.to_dict(),)  # so a saved model holds the versioned form

    def __repr__(self) -> str:
        return display.as_text(self._sections())

    def _repr_html_(self) -> str:
        return display.as_html(self._sections())

    def _sections(self) -> list[display.Section]:
        held = vars(self)["recipe"]
        recipe = held.recipe if type(held) is Unfinished else held
        change = self.peak_bytes / max(self.baseline_peak_bytes, 1) - 1
        rows = [
            ("Peak before", format_bytes(self.baseline_peak_bytes)),
            ("Peak after", f"{format_bytes(self.peak_bytes)} ({change:+.0%})"),
            ("Budget", "none" if self.budget_bytes is None else format_bytes(self.budget_bytes)),
            ("Extra FLOPs", f"{self.extra_flops:.1%}"),
            ("Estimated slowdown", f"{self.slowdown:.1%}"),
            *(row for technique in techniques_of(recipe) for row in technique.describe()),
        ]
        rows += [("Offloaded to the host", format_bytes(self.host_bytes))] if self.host_bytes else []
        title = f"Plan for {self.model} on {self.device}, {self.mode} (predicted)"
        sections: list[display.Section] = [display.Table(title, (), rows, "ll")]
        if self.regions:
            headers = ("module", "operations", "count", "saves", "reason")
            sections.append(display.Table("Regions", headers, self._region_rows(), "llrrl"))
        if len(self.curve) > 1:
            last = len(self.curve) - 1
            shown = [
                self.curve[i] for i in sorted({last * i // (_CURVE_ROWS - 1) for i in range(_CURVE_ROWS)})
            ]
            points = [
                (format_bytes(p.peak_bytes), f"{p.extra_flops:.1%}", f"{p.slowdown:.1%}") for p in shown
            ]
            sections.append(
                display.Table("Memory against time", ("peak", "FLOPs", "slowdown"), points, "rrr")
            )
        if self.warnings:
            sections.append(display.Notes("Warnings", self.warnings))
        return sections

    def _region_rows(self) -> list[tuple[str, ...]]:
        groups: dict[tuple[str, ...], list[PlannedRegion]] = {}
        for region in self.regions:
            groups.setdefault(
                (re.sub(r"\b\d+\b", "*", region.module), region.operations, region.reason), []
            ).append(region)
        return [
            (
                (pattern if len(members) > 1 else members[0].module) or "(model)",
                operations,
                str(len(members)),
                format_bytes(sum(member.saved_bytes for member in members)),
                reason,
            )
            for (pattern, operations, reason), members in groups.items()
        ]


def load_plan(data: dict[str, Any]) -> Plan:
    """Pickles name this function, so its name and argument can never change."""
    return Plan.from_dict(data)


def fingerprint_of(model: nn.Module) -> str:
    modules = [(path, type(module).__name__) for path, module in model.named_modules()]
    weights = [(name, list(parameter.shape)) for name, parameter in model.named_parameters()]
    return hashlib.sha256(json.dumps([modules, weights]).encode()).hexdigest()[:16]


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


_CHECKS = {
    "int": _is_count,
    "int | None": lambda value: value is None or _is_count(value),
    "float": lambda value: type(value) in (int, float) and math.isfinite(value),
    "str": lambda value: isinstance(value, str),
    "tuple[str, ...]": lambda value: isinstance(value, list) and all(isinstance(v, str) for v in value),
}
_LISTS = {"tuple[PlannedRegion, ...]": PlannedRegion, "tuple[CurvePoint, ...]": CurvePoint}


def _read(cls: Any, data: Any, what: str) -> Any:
    """Build one of this module's dataclasses from JSON data, checking each field by its annotation."""
    if not isinstance(data, Mapping):
        raise PlanError(f"The plan is damaged: {what} is {data!r}.")
    values: dict[str, Any] = {}
    for field in dataclasses.fields(cls):
        if field.name not in data:
            raise PlanError(f"The plan is damaged: {what} has no {field.name!r}.")
        value, kind = data[field.name], str(field.type)
        if kind == "Recipe":
            value = load_recipe(value)
        elif kind in _LISTS and isinstance(value, list):
            value = [_read(_LISTS[kind], entry, f"an entry of {field.name!r}") for entry in value]
        elif kind in _LISTS or not _CHECKS[kind](value):
            raise PlanError(f"The plan is damaged: {field.name!r} of {what} is {value!r}.")
        values[field.name] = tuple(value) if isinstance(value, list) else value
    return cls(**values)
