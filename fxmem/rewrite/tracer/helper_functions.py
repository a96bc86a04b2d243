"""Hand the tracer each call of a global function, so that it can make one a leaf, as `torch.fx.wrap` does.

`torch.fx` patches the globals for that, which other threads and the guards would see. Here the calling
function is copied, with globals of its own. The copy has the same code object, so its guards are the same.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from fxmem._utils.bytecode import Variable, mentions
from fxmem.rewrite.state.arg_spec import is_constant
from fxmem.rewrite.state.bytecode_refs import function_references, is_trusted
from fxmem.rewrite.tracer.guards import is_fixed


def is_helper(value: Any) -> bool:
    return type(value) is types.FunctionType and not is_trusted(value.__module__)


def intercepting(function: Any, on_call: Callable[..., Any]) -> Any:
    """Return a copy of a function, and of those that it decorates, that calls `on_call(helper, ...)`."""
    if not is_helper(function):
        return function
    code, namespace = function.__code__, function.__globals__
    said = mentions(code)
    if said.stored & said.globals:  # the copy would write to its own globals, unnoticed
        return function
    helpers = {
        name: functools.partial(on_call, namespace[name])
        for name in said.globals
        if is_helper(namespace.get(name))
    }
    wrapped = getattr(function, "__wrapped__", function)
    closure = [
        types.CellType(intercepting(wrapped, on_call))
        if wrapped is not function and Variable(cell, name).get() is wrapped
        else cell
        for cell, name in zip(function.__closure__ or (), code.co_freevars, strict=True)
    ]
    twin = types.FunctionType(code, namespace | helpers, None, function.__defaults__, tuple(closure))
    twin.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(twin, function)


def variables_of(function: types.FunctionType) -> list[Variable] | None:
    """Return the variables that a function names; None if it can reach an object that it might change."""
    references = function_references(function)
    values = [*references.values, *(variable.get() for variable in references.variables)]
    return references.variables if all(is_constant(value) or is_fixed(value) for value in values) else None
