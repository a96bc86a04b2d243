"""The one rewrite: a `forward` set on a module that keeps its class."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import logging
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem._torch.compiler import Compilation, ask
from fxmem.errors import RewriteError
from fxmem.recipes import Recipe
from fxmem.rewrite.checkpoint.regions import Site, checkpoint, rewinder
from fxmem.rewrite.codegen import Generated
from fxmem.rewrite.state.hooks import has_global_hooks
from fxmem.rewrite.state.kernel_flags import Settings
from fxmem.rewrite.state.snapshots import Snapshot
from fxmem.rewrite.techniques.base import Call, Wrapper
from fxmem.rewrite.tracer.graph_builder import Fragility
from fxmem.rewrite.tracer.runtime_asserts import Unexpected
from fxmem.rewrite.tracer.trace import Traced

logger = logging.getLogger("fxmem")

PATCH = "_fxmem_own_forward"  # where a `forward` that the user had set on the instance goes
_MOST_VERDICTS = 4096
_DECLINED: Any = object()
_W = TypeVar("_W", bound=Wrapper)


class _Declines(threading.local):
    """The `listener` hears of each graph that declines a call, and says whether that needs no warning."""

    listener: Callable[[Forward], bool] | None = None


DECLINES = _Declines()


def call_patch(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, PATCH)(*args, **kwargs)


class Forward:
    """Runs a module's regions when gradients are on, and its own forward otherwise.

    It refers to the module weakly, so that dropping a model frees its memory at once.
    """

    def __init__(self, module: nn.Module, path: str, own: Callable[..., Any], recipe: Recipe) -> None:
        self.module = weakref.ref(module)
        self.own = own  # takes the module first
        self.recipe = recipe  # this module's part alone, with "" for its path
        self.site = Site(path or "of the whole model")
        self.path, self.name = path, path or "the model"
        self.whole = False
        self.whole_when_compiled = False  # compiled code cannot offload
        self.whole_fallback = False
        self.generated: Generated | None = None
        self.marker: Callable[..., None] | None = None
        self.wrappers: tuple[Wrapper, ...] = ()  # outermost first
        self._verdicts: dict[Any, bool] = {}  # whether the graph's checks hold for a kind of input
        self.warns = True  # of the first call that its graph declines
        self._has_declined = False
        self._is_unsettled = False  # a call has changed what its graph reads

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            raise RewriteError("This forward has outlived its module. Keep the model, not only its forward.")
        if not (torch.is_grad_enabled() or self.is_edited):
            if not any(wrapper.in_every_call for wrapper in self.wrappers):
                return self.own(module, *args, **kwargs)
            return self.wrapped(lambda a, k: self.own(module, *a, **k), module, False)(args, kwargs)
        if torch.compiler.is_compiling():
            ask(_recompute_safely)
        return self.wrapped(functools.partial(self._call, module), module, self.is_edited)(args, kwargs)

    def wrapped(self, call: Call, module: nn.Module, is_edited: bool) -> Call:
        """Return `call` inside the wrappers that apply now."""
        for wrapper in reversed(self.wrappers):
            applies = torch.is_grad_enabled() and (module.training or not wrapper.only_in_training)
            if applies or wrapper.in_every_call or (is_edited and wrapper.is_traced):
                call = functools.partial(wrapper.run, module, call)
        return call

    def likeness(self) -> tuple[Any, list[dict[Any, Any]]] | None:
        """Return what decides its calls, and where they note what they learn, for `capture.repeats`."""
        wrappers = [wrapper.likeness() for wrapper in self.wrappers]
        if self._has_declined or None in wrappers:
            return None
        sites = [self.site, *(each[1] for each in wrappers if each)]
        sites += self.generated.sites if self.generated else ()
        if any(site.warned or site.kept for site in sites):
            return None
        settings = self.own, self.whole, self.whole_fallback, id(self.generated)
        return (*settings, *(each[0] for each in wrappers if each)), [self._verdicts, *map(vars, sites)]

    def wrapper(self, kind: type[_W]) -> _W | None:
        return next((wrapper for wrapper in self.wrappers if isinstance(wrapper, kind)), None)

    @property
    def is_bare(self) -> bool:
        """Say whether a call runs nothing around the module's graph that a trace would leave out."""
        return not self.whole and all(wrapper.is_traced for wrapper in self.wrappers)

    @property
    def is_edited(self) -> bool:
        return self.generated is not None and self.generated.is_edited

    def run_edited(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Call an edited graph with a call's tensors. To fall back would be to drop the edit."""
        assert self.generated is not None
        inputs = self._inputs(self.generated, args, kwargs)
        if inputs is None:
            raise self._not_as_traced(
                "the call has other arguments than the example, or shares other tensors"
            )
        try:
            return run(module, *inputs)
        except Unexpected as error:
            raise self._not_as_traced(f"it met {error}") from None

    def check_guards(self, module: nn.Module, inputs: Any) -> None:
        assert self.generated is not None
        if not _guards_hold(self.generated.traced, module, cautious=False):
            raise self._not_as_traced(
                "a training flag, an attribute, a child, a hook or a global that it read has changed"
            )
        if self.generated.admit is not None:
            self.generated.admit(module, *inputs)

    def _not_as_traced(self, why: str) -> RewriteError:
        return RewriteError(
            f"The graph of {self.name} does not hold for this call: {why}. An edited or interpreted graph "
            "cannot fall back on the module's own forward. For such calls use the original model, which has "
            "the same weights."
        )

    def _checked(self, module: nn.Module, /, *inputs: Any) -> Any:
        self.check_guards(module, inputs)
        return self.generated.run(module, *inputs)  # type: ignore[union-attr]

    def _call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        is_region = self.whole or (self.whole_when_compiled and torch.compiler.is_compiling())
        if is_region and torch.is_grad_enabled():
            return self._as_region(module, self._run, args, kwargs)
        return self._run(module, *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        """Libraries read a forward's signature to choose what to pass."""
        module = self.module()
        return getattr(module, PATCH) if self.own is call_patch else types.MethodType(self.own, module)

    def for_module(self, module: Any) -> Forward:
        twin = object.__new__(Forward)
        vars(twin).update(vars(self), site=dataclasses.replace(self.site), _verdicts={})
        twin.module, twin.wrappers = weakref.ref(module), tuple(each.for_copy() for each in self.wrappers)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        return self.for_module(copy.deepcopy(self.module(), memo))

    def _as_region(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        state = private.children(module).values(), (module,)
        return checkpoint(self.site, state, functools.partial(function, module), *args, **kwargs)

    def _run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        generated = self.generated
        if self.is_edited:
            return self.run_edited(self._checked, module, args, kwargs)
        if generated is None or (generated.is_optional and torch.compiler.is_compiling()):
            return self.own(module, *args, **kwargs)
        result = self._run_graph(generated, module, args, kwargs)
        if result is not _DECLINED:
            return result
        if generated.is_optional:
            return self.own(module, *args, **kwargs)
        if torch.compiler.is_compiling():
            if module.training:
                ask(_warn_declined_once_compiled, self)
        else:
            self._has_declined = True
            if not (DECLINES.listener and DECLINES.listener(self)) and module.training:
                self.warn_declined()
        if self.whole_fallback and not self.whole:
            return self._as_region(module, self.own, args, kwargs)
        return self.own(module, *args, **kwargs)

    def warn_declined(self) -> None:
        if self.warns:
            self.warns = False
            logger.warning(
                "%s is not called as it was when it was traced, or has changed since. It runs its own "
                "forward%s, so the planned memory may not hold.",
                self.site.name.replace("of the whole model", "The model"),
                " as one region" if self.whole or self.whole_fallback else ", without its regions",
            )

    def _run_graph(self, generated: Generated, module: nn.Module, args: Any, kwargs: Any) -> Any:
        traced, compiling = generated.traced, torch.compiler.is_compiling()
        inputs = self._inputs(generated, args, kwargs)
        if inputs is None or not _guards_hold(traced, module):
            return _DECLINED
        if generated.admit is not None:
            try:
                generated.admit(module, *inputs)
            except Unexpected:
                return _DECLINED
        extra = () if self.marker is None else (self.marker,)
        run = functools.partial(generated.run, module, *extra, *inputs)
        if not compiling:
            if self._is_unsettled:
                return _DECLINED
            run = functools.partial(self._settled, run, traced, module)
        if traced.fragility == Fragility.NONE:
            return run()
        shapes, examples = tuple(tuple(tensor.shape) for tensor in inputs), traced.assumptions.shapes or ()
        if [len(shape) for shape in shapes] != [len(shape) for shape in examples]:
            return _DECLINED
        safe = traced.fragility == Fragility.STRUCTURE or (
            traced.fragility == Fragility.SIZES and shapes == examples
        )
        if compiling:
            return run() if safe else _DECLINED
        kind = None if safe else (shapes, *[(t.dtype, t.device) for t in inputs], Settings.now().autocast)
        verdict = self._verdicts.get(kind, safe or None)
        if verdict is None or (verdict and generated.is_optional):  # such a graph must never cost a step
            return self._attempt(run, kind, module, inputs)
        try:
            return run() if verdict else _DECLINED
        except Unexpected as error:
            self._verdicts[kind] = False
            raise self._stranded(error) from None

    def _settled(self, run: Callable[[], Any], traced: Traced, module: nn.Module) -> Any:
        """A hook or a child may have changed what the guard read, as by adding a loss to a list."""
        result = run()
        if not traced.has_same_code(module) or traced.surroundings.has_gained_a_graph():
            self._is_unsettled = True
            traced.surroundings.restore()
            raise self._stranded(Unexpected("an attribute or a global that changed during the call"))
        return result

    def _inputs(self, generated: Generated, args: Any, kwargs: Any) -> list[torch.Tensor] | None:
        """Return the tensor arguments, if the others are those of the example."""
        expected, inputs = generated.traced.assumptions.layout, generated.traced.inputs_of((args, kwargs))
        if inputs is not None or torch.compiler.is_compiling():
            return inputs
        # The same arguments may come by name in place of by position, or in another order.
        count, keys = len(expected[1]) - 1, expected[2][1]
        names = positional_names(self.own)
        if max(count, len(args)) > len(names) or kwargs.keys() & set(names[: len(args)]):
            return None
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if given.keys() != {*names[:count], *keys}:
            return None
        arranged = tuple(given[name] for name in names[:count]), {key: given[key] for key in keys}
        return generated.traced.inputs_of(arranged)

    def _attempt(self, run: Callable[[], Any], kind: Any, module: nn.Module, inputs: list[Any]) -> Any:
        """Run the graph on a new kind of input, ready to undo it if one of its checks fails."""
        snapshot = Snapshot([*private.children(module).values(), tuple(inputs)], [module])
        if snapshot.hooked or has_global_hooks():  # they would fire twice
            return _DECLINED
        draws, rewind = snapshot.draws(inputs), rewinder()
        if len(self._verdicts) >= _MOST_VERDICTS:
            self._verdicts.clear()
        try:
            result = run()
        except Unexpected as error:
            self._verdicts[kind] = False
            if snapshot.written():
                raise self._stranded(error) from None
            snapshot.restore()
            draws.rewind()
            rewind()
            return _DECLINED
        self._verdicts[kind] = True
        return result

    def _stranded(self, error: Unexpected) -> RewriteError:
        return RewriteError(
            f"The generated forward of {self.name} met {error}, too late to go back. Discard this "
            "step; the next one runs the module's own forward."
        )


def _guards_hold(traced: Traced, module: nn.Module, cautious: bool = True) -> bool:
    if not traced.guard(module, cautious):
        return False
    return not (
        ask(_is_outdated_when_compiled, traced) if torch.compiler.is_compiling() else _is_outdated(traced)
    )


def _is_outdated(traced: Traced) -> bool:
    is_hooked = bool(traced.inlined) and has_global_hooks()
    return is_hooked or traced.surroundings.changed() or traced.ambient.changed()


def _is_outdated_when_compiled(compilation: Compilation, traced: Traced) -> bool:
    """The compiler sees the graph, and so none of the globals that the module's own code reads."""
    known = compilation.notes.setdefault("outdated", {})
    if traced not in known:
        answer = known[traced] = _is_outdated(traced)
        compilation.require(lambda: _is_outdated(traced) == answer, f"what {traced.cls.__name__} reads")
    return known[traced]


def _recompute_safely(compilation: Compilation) -> None:
    compilation.recompute_safely()


def _warn_declined_once_compiled(compilation: Compilation, forward: Forward) -> None:
    compilation.when_finished(forward.warn_declined)


@functools.lru_cache(maxsize=256)
def positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
