"""A model from a function in the user's own file."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from fxmem.capture.models.example import Example, Sizes
from fxmem.errors import FxmemError, InputError

_MODULE = "fxmem_factory"  # not the file's own name, which could hide a library


def from_factory(file: Path, name: str, sizes: Sizes) -> Example:
    """Call the factory with those of `batch`, `length` and `input_shape` that it takes, if given."""
    if not file.is_file():
        raise InputError(f"Cannot read {str(file)!r}: there is no such file.")
    with _blaming(file):
        factory = getattr(_imported(file), name, None)
    if not callable(factory):
        raise InputError(f"{file} has no function or class {name!r}.")
    if isinstance(factory, nn.Module):
        made, passed = factory, {}
    else:
        taken = inspect.signature(factory).parameters
        passed = {key: value for key, value in vars(sizes).items() if key in taken and value is not None}
        with _blaming(file):
            made = factory(**passed)

    if isinstance(made, nn.Module):
        return Example(made, _batch_for(made, sizes, name))
    parts = made if isinstance(made, tuple) else ()
    if len(parts) not in (2, 3) or not all(isinstance(step, Mapping) for step in parts[2:]):
        raise InputError(
            f"{name} must return a model, (model, example_input) or (model, example_input, step keywords), "
            f"not {type(made).__name__}."
        )
    for key in (field.name for field in dataclasses.fields(sizes) if field.name not in passed):
        sizes.refuse(key, f"{name} makes the batch itself, and has no parameter {key}")
    return Example(parts[0], parts[1], dict(*parts[2:]))


def _imported(file: Path) -> Any:
    spec = importlib.util.spec_from_file_location(_MODULE, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.resolve().parent))  # as for a script, so that it finds its neighbours
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except FxmemError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if Path(frame.filename).resolve() == file.resolve()]
        raise InputError(f"{file}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error


def _batch_for(model: nn.Module, sizes: Sizes, name: str) -> Any:
    if sizes.input_shape:
        sizes.refuse("length", "--input-shape gives the sample already")
        return sizes.floats(sizes.input_shape)
    table = next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
    if sizes.length and table is not None:
        tokens = sizes.tokens(table.num_embeddings, sizes.length)
        if {"input_ids", "labels"} <= inspect.signature(model.forward).parameters.keys():
            return {"input_ids": tokens, "labels": tokens}
        return tokens
    raise InputError(
        f"{name} gives no example input. Give --input-shape, or --length for a model with an embedding, or "
        "return (model, example_input)."
    )
