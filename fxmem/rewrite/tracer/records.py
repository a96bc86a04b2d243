"""Results with named fields: dataclasses, named tuples and transformers' ModelOutput."""

from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any

import torch

from fxmem.rewrite.state.arg_spec import leaves
from fxmem.rewrite.tracer import huggingface


def is_record(cls: type) -> bool:
    """Does the constructor of this class do nothing but store the fields that it is given?"""
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields") and all(
            "_fields" in vars(base)
            for base in cls.__mro__[:-2]
            if vars(base).keys() & {"__new__", "__init__"}
        )
    if not dataclasses.is_dataclass(cls) or not all(field.init for field in dataclasses.fields(cls)):
        return False
    if any("__post_init__" in vars(base) and not huggingface.is_output_base(base) for base in cls.__mro__):
        return False
    constructor = getattr(cls.__init__, "__wrapped__", cls.__init__)
    is_generated = getattr(getattr(constructor, "__code__", None), "co_filename", "") == "<string>"
    return is_generated and (huggingface.is_output(cls) or not issubclass(cls, dict))


def fields_of(record: Any) -> dict[str, Any]:
    """Return the keyword arguments that make the record again."""
    if isinstance(record, tuple):
        return dict(zip(record._fields, record, strict=True))  # type: ignore[attr-defined]
    if isinstance(record, dict):
        return dict(record.items())
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def has_only_its_fields(record: Any) -> bool:
    """Would the constructor make it as it is? Code may have added to it since."""
    given = fields_of(record)
    if isinstance(record, tuple):
        return not getattr(record, "__dict__", None)
    names = [field.name for field in dataclasses.fields(record)]
    stored = getattr(record, "__dict__", {})
    in_order = list(given) == [name for name in names if name in given]
    return in_order and all(name in names and value is given.get(name) for name, value in stored.items())


def tensors_of(result: Any) -> list[Any]:
    """Return the tensors of a pytree that may hold records."""
    found = []
    for leaf in leaves(result):
        if is_record(type(leaf)):
            found += tensors_of(fields_of(leaf))
        elif isinstance(leaf, torch.Tensor):
            found.append(leaf)
    return found


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def class_named(name: Any) -> type | None:
    """Return a record class that is already loaded. The name may come from a file, so nothing is imported."""
    module, _, path = str(name).partition(":")
    found = functools.reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part), path.split("."), sys.modules.get(module)
    )
    return found if isinstance(found, type) and is_record(found) else None
