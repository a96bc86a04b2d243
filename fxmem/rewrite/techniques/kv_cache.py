"""The adapter for transformers: its models fill a key-value cache in training unless told not to.

A checkpoint region cannot recompute a write to a cache, so training calls fill none. In its place the output
holds an object that raises when it is used, since `None` would let a loop go on without its prompt.
"""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from fxmem.errors import RewriteError
from fxmem.recipes import require
from fxmem.rewrite.techniques.base import Call, Context, Technique, Wrapper

_SWITCH = "use_cache"
_CHECKPOINTING = "gradient_checkpointing"  # transformers' own, which turns the cache off too
_CACHES = ("cache", "past_key_values", "cache_params")
# What a filled cache holds. `hasattr` must not deny these quietly, as it does what walkers of outputs try.
_CONTENTS = ("layers", "self_attention_cache", "cross_attention_cache", "is_updated")

_WARNING = (
    "Training calls no longer fill a key-value cache, which regions could not recompute; using the one that "
    "they return raises. A call with use_cache=True gets its cache, and saves no memory where that is filled."
)
_NOT_FILLED = (
    "This key-value cache comes from a training call of a model with checkpoint regions, which does not fill "
    "it. Pass use_cache=True to the call that makes the cache."
)


@dataclass(frozen=True)
class NoCache(Technique):
    """Training calls fill no key-value cache unless they ask for one."""

    key = "cache_off"
    serves_regions = True

    @classmethod
    def propose(cls, context: Context) -> NoCache | None:
        return cls() if any(cls().wrappers(context.step.model)) else None

    def wrappers(self, model: nn.Module) -> Iterator[tuple[str, Wrapper]]:
        for path, module in model.named_modules():
            if switch := cache_switch(module):
                yield path, switch

    def warnings(self) -> list[str]:
        return [_WARNING]

    def to_data(self) -> bool:
        return True

    @classmethod
    def from_data(cls, data: Any) -> NoCache:
        require(data is True, f"cache_off is {data!r}")
        return cls()


@dataclass(frozen=True)
class CacheSwitch(Wrapper):
    """Turns off the cache of a call that neither asks for one nor passes one."""

    only_in_training = is_traced = True

    names: tuple[str, ...]  # of the forward's positional parameters
    makers: tuple[tuple[str, ...], ...]  # the parts that would make a cache: without labels, and with them

    def run(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        given = self._given(args, kwargs)
        args, kwargs = self.turn_off(args, kwargs)
        if _is_decided(given) or not self.would_fill(module, given.get("labels") is not None):
            return call(args, kwargs)
        as_dict = given.get("return_dict")
        if getattr(module.config, "return_dict", True) if as_dict is None else as_dict:
            return with_unfilled_cache(call(args, kwargs))
        output = with_unfilled_cache(call(*self._with("return_dict", True, args, kwargs)))
        return output if isinstance(output, tuple) else output.to_tuple()

    def turn_off(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if _is_decided(self._given(args, kwargs)):
            return args, kwargs
        return self._with(_SWITCH, False, args, kwargs)

    def would_fill(self, module: Any, has_labels: bool) -> bool:
        """Trainers change both settings after the model is rewritten."""
        for path in self.makers[has_labels]:
            maker = module
            for name in path.split(".")[1:]:
                maker = getattr(maker, name, maker)
            if _is_on(getattr(maker, "config", module.config)) and not getattr(maker, _CHECKPOINTING, False):
                return True
        return False

    def _given(self, args: Any, kwargs: Any) -> dict[str, Any]:
        return {**dict(zip(self.names, args, strict=False)), **kwargs}

    def _with(self, name: str, value: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if name not in self.names[: len(args)]:
            return args, {**kwargs, name: value}
        position = self.names.index(name)
        return (*args[:position], value, *args[position + 1 :]), kwargs


def cache_switch(module: nn.Module) -> CacheSwitch | None:
    """Return the switch of a model that fills a cache by default; None for other modules."""
    library, cls = sys.modules.get("transformers.modeling_utils"), type(module)
    if library is None or not isinstance(module, library.PreTrainedModel) or not _is_on(module.config):
        return None
    parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
    if not any(parameter.name == _SWITCH for parameter in parameters):
        return None
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    _make_unfilled_cache()
    return CacheSwitch(names, tuple(tuple(_makers(module, cls, labels)) for labels in (None, object())))


def with_unfilled_cache(output: Any) -> Any:
    """Put a cache that raises where a model's output would have had its cache."""
    fields = list(getattr(type(output), "__dataclass_fields__", ()))
    names = [name for name in _CACHES if name in fields]
    if names and isinstance(output, dict) and getattr(output, names[0]) is None:
        output[names[0]] = _unfilled[0]
        for later in fields[fields.index(names[0]) + 1 :]:  # an index counts the keys, in their order
            if later in output:
                output.move_to_end(later)  # type: ignore[attr-defined]
    return output


def _is_decided(given: dict[str, Any]) -> bool:
    """Has the caller decided, by the switch or by passing a cache?"""
    return any(given.get(name) is not None for name in (_SWITCH, *_CACHES))


def _is_on(config: Any) -> bool:
    return bool(getattr(config, _SWITCH, False) or getattr(config.get_text_config(), _SWITCH, False))


def _makers(model: Any, cls: Any, labels: Any, path: str = "") -> Iterator[str]:
    """Yield the paths of the innermost models that make a cache in a training call.

    Encoders, Mamba and BART with labels turn theirs off themselves, and their outputs must not gain an item.
    Only their code says so, so the lines that decide it are run.
    """
    state = {**vars(model), "training": True, _CHECKPOINTING: False}
    scope = {"self": types.SimpleNamespace(**state), "labels": labels, _SWITCH: None}
    with suppress(AttributeError, NameError, OSError):  # they need more than this, or there is no source
        exec(_deciding_lines(cls), scope)
    if scope[_SWITCH] is not False:
        inner = list(_models_in(model, path))
        yield from (found for at, part in inner for found in _makers(part, type(part), None, at))
        yield from () if inner else (path,)


def _models_in(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost models inside a module that take the switch."""
    for name, child in module.named_children():
        is_model = isinstance(child, sys.modules["transformers.modeling_utils"].PreTrainedModel)
        if is_model and _SWITCH in inspect.signature(type(child).forward).parameters:
            yield f"{path}.{name}", child
        else:
            yield from _models_in(child, f"{path}.{name}")


@functools.lru_cache(maxsize=64)
def _deciding_lines(cls: Any) -> types.CodeType:
    def assignments(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
        for line in statements:
            if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == _SWITCH:
                if not any(isinstance(node, ast.Call) for node in ast.walk(line)):
                    yield line
            elif isinstance(line, ast.If) and not any(isinstance(n, ast.Call) for n in ast.walk(line.test)):
                body, otherwise = list(assignments(line.body)), list(assignments(line.orelse))
                if body or otherwise:
                    yield ast.If(line.test, body or [ast.Pass()], otherwise)

    source = inspect.getsource(cls.forward)
    # As the body of an `if`, a method parses whatever the indentation of the strings in it.
    tree: Any = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    function = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    lines = ast.Module(list(assignments(function.body if function else [])), [])
    return compile(ast.fix_missing_locations(lines), "<use_cache>", "exec")


class _AbsentAttribute(RewriteError, AttributeError):
    """`hasattr` says no, as it would for a filled cache."""


class _Unfilled:
    def __getattr__(self, name: str) -> NoReturn:
        raise (RewriteError if name in _CONTENTS else _AbsentAttribute)(_NOT_FILLED)

    def __len__(self, *_: Any) -> NoReturn:
        raise RewriteError(_NOT_FILLED)

    __iter__ = __getitem__ = __len__

    def __repr__(self) -> str:
        return "UnfilledCache(pass use_cache=True to get a filled one)"

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_unfilled_cache, ()


_unfilled: list[Any] = []  # made once transformers is there, and before anything is compiled


def _make_unfilled_cache() -> Any:
    if not _unfilled:
        from transformers import DynamicCache

        _unfilled.append(object.__new__(type("UnfilledCache", (_Unfilled, DynamicCache), {})))
    return _unfilled[0]
