"""What a function's bytecode names, and the variables behind those names."""

from __future__ import annotations

import dis
import importlib.util
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

MISSING: Any = object()


@dataclass(frozen=True, eq=False, slots=True)
class Variable:
    """A global, a variable of a closure, an attribute of a class, or a slot."""

    owner: Any  # a dictionary, a cell, a class or an object
    name: str

    def get(self) -> Any:
        owner = self.owner
        if type(owner) is dict:
            return owner.get(self.name, MISSING)
        if isinstance(owner, type):
            return vars(owner).get(self.name, MISSING)
        if type(owner) is not types.CellType:
            return getattr(owner, self.name, MISSING)
        try:
            return owner.cell_contents
        except ValueError:
            return MISSING

    def set(self, value: Any) -> None:
        owner = self.owner
        name = "cell_contents" if isinstance(owner, types.CellType) else self.name
        if type(owner) is dict:
            if value is MISSING:
                del owner[name]
            else:
                owner[name] = value
        elif value is MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


class Mentions(NamedTuple):
    """What one piece of bytecode names, with the functions defined inside it."""

    attributes: set[str]
    globals: set[str]
    stored: set[str]  # of either kind
    imports: set[str]  # a relative one keeps its dots
    tests_identity: bool
    tests_dtype_identity: bool


def imported_by(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """Yield the loaded modules that `import` statements inside a function name."""
    for name in sorted(mentions(function.__code__).imports):
        try:
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        except ImportError:
            continue
        for part in dict.fromkeys((name.partition(".")[0], name)):
            if isinstance(module := sys.modules.get(part), types.ModuleType):
                yield module


@lru_cache(maxsize=32)  # several readers take their turn on one function
def instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@lru_cache(maxsize=4096)
def mentions(code: types.CodeType) -> Mentions:
    attributes, global_names, stored, imports = set(), set(), set(), set()
    identity = dtype_identity = False
    recent: list[Any] = []
    for instruction in (entry for part in codes_in(code) for entry in instructions(part)):
        name = instruction.opname
        if name.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")) and isinstance(instruction.argval, str):
            attributes.add(instruction.argval)
        elif name.endswith("_GLOBAL"):
            global_names.add(instruction.argval)
        elif name == "IMPORT_NAME":
            imports.add("." * recent[-2] + instruction.argval)
        elif name == "IS_OP" or name.endswith("_NONE"):
            identity = True
            if name == "IS_OP" and recent[-1] is not None:
                dtype_identity |= any("dtype" in str(value) for value in recent[-4:])
        if name in ("STORE_ATTR", "STORE_GLOBAL"):
            stored.add(instruction.argval)
        if name != "EXTENDED_ARG":
            recent.append(instruction.argval)
    return Mentions(attributes, global_names, stored, imports, identity, dtype_identity)


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def mark_as_patch(function: Any) -> None:
    """Mark a wrapper that stands for its `__wrapped__` during one capture."""
    function._fxmem_patch = id(function)  # `functools.wraps` hands a plain flag on to other wrappers


def unpatched(value: Any) -> Any:
    """Return what a variable holds outside a capture."""
    while type(value) is types.FunctionType and vars(value).get("_fxmem_patch") == id(value):
        value = vars(value)["__wrapped__"]
    return value
