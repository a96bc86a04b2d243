"""Set the forwards that a recipe asks for on a model's modules, in place."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fxmem.errors import PlanError
from fxmem.recipes import Recipe, Region, Trace
from fxmem.rewrite.codegen import Generated, Span, generate
from fxmem.rewrite.forwards import PATCH, Forward, call_patch
from fxmem.rewrite.graph_data import from_data, refuse_call
from fxmem.rewrite.techniques import load_recipe, techniques_of
from fxmem.rewrite.techniques.offload import Overlap
from fxmem.rewrite.tracer.trace import Refusal, Traced, retrace, unshared


def install(
    model: nn.Module,
    recipe: Recipe,
    *,
    cls: type | None = None,
    mark: Callable[..., None] | None = None,
    problems: list[str] | None = None,
    known: Mapping[str, Traced] | None = None,
) -> Forward:
    """Rewrite the model's descendants, and return the forward for the model itself, of class `cls`.

    With `mark`, every traced module runs as generated code. With `problems`, a module whose code is not
    what was traced becomes one whole region and is listed there; otherwise it raises PlanError.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    forwards: dict[int, Forward] = {}
    if problems is not None:  # the user may have removed modules before saving
        recipe = dataclasses.replace(recipe, regions=tuple(r for r in recipe.regions if r.module in modules))
    ranges = recipe.ranges()

    def class_of(module: nn.Module) -> Any:
        return cls or type(model) if module is model else type(module)

    def module_at(path: str) -> nn.Module:
        if path not in modules:
            raise PlanError(f"The plan was made for another model: this one has no module {path!r}.")
        return modules[path]

    def forward_of(path: str) -> Forward:
        module = module_at(path)
        if id(module) not in forwards:
            own = call_patch if _is_patched(module) else class_of(module).forward
            forwards[id(module)] = Forward(module, path, own, Recipe())
        return forwards[id(module)]

    root = forward_of("")
    for region in recipe.regions:
        forward = forward_of(region.module)
        forward.whole |= region.nodes is None and not region.offload
    library = _Library(known or {})
    for trace in recipe.traces:
        for path in trace.modules:
            is_needed = path in ranges or mark is not None
            if not is_needed and path not in modules:
                continue
            module = module_at(path)
            try:
                if _is_patched(module):
                    raise _differs(path, "it has a forward of its own")
                traced = library.traced(path, module, class_of(module), trace)
                if not (path or is_needed):
                    traced = unshared(module, traced)
                generated = library.generated(path, traced, ranges.get(path, ()), mark is not None)
            except PlanError as error:
                if not is_needed:  # its own forward saves as much
                    continue
                if problems is None:
                    raise
                problems.append(f"{error} It is one whole region instead.")
                forward_of(path).whole = True
                continue
            forward = forward_of(path)
            forward.generated = generated
            forward.whole_fallback = trace.whole_fallback
            forward.marker = mark and functools.partial(mark, path)
            own_regions = tuple(Region("", span) for span in ranges.get(path, ()))
            forward.recipe = Recipe(own_regions, (dataclasses.replace(trace, modules=("",)),))
    for technique in techniques_of(recipe):
        for path, wrapper in technique.wrappers(model):
            if problems is not None and path not in modules:
                continue
            forward = forward_of(path)
            if forward.wrapper(type(wrapper)) is None:  # a module may have several paths
                forward.wrappers += (wrapper,)
            if technique.serves_regions and technique not in forward.recipe.techniques:
                forward.recipe = dataclasses.replace(
                    forward.recipe, techniques=(*forward.recipe.techniques, technique)
                )
    offloaded = {id(modules[region.module]) for region in recipe.regions if region.offload}

    for key, forward in forwards.items():
        regions = forward.recipe.regions + ((Region(""),) if forward.whole else ())
        techniques = forward.recipe.techniques
        if key in offloaded:
            techniques += (Overlap(),) if Overlap.of(recipe) else ()
            regions += (Region("", offload=True),)
            forward.whole_when_compiled = sum(not wrapper.is_traced for wrapper in forward.wrappers) == 1
        forward.recipe = dataclasses.replace(forward.recipe, regions=regions, techniques=techniques)
        attributes = vars(forward.module())
        if _is_patch(attributes.get("forward")):
            attributes[PATCH] = attributes["forward"]
        if forward is root:
            attributes.pop("forward", None)
        else:
            attributes["forward"] = forward
    return root


def load_forward(module: nn.Module, recipe: dict[str, Any], *edit: Any) -> Any:
    return _Pending(module, recipe, *edit)


class _Pending:
    """The forward of a part that was saved without its model, whose attributes are not loaded yet."""

    def __init__(self, module: nn.Module, recipe: dict[str, Any], *edit: Any) -> None:
        self.module, self.recipe, self.edit = module, recipe, edit  # its edited graph, if it has one

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = install(self.module, load_recipe(self.recipe), problems=[])
        for data in self.edit:
            if data is None or forward.generated is None:
                vars(self.module)["forward"] = self
                refuse_call()
            forward.generated = forward.generated.edited(from_data(data))
        vars(self.module)["forward"] = forward
        return forward(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_forward, (self.module, self.recipe, *self.edit)


def _is_patched(module: nn.Module) -> bool:
    return PATCH in vars(module) or _is_patch(vars(module).get("forward"))


def _is_patch(forward: Any) -> bool:
    return forward is not None and not type(forward).__module__.startswith("fxmem.")


def _differs(path: str, why: str) -> PlanError:
    return PlanError(f"The plan was made for other code than {path or 'the model'} has: {why}.")


class _Library:
    """Traces and compiles identical modules once."""

    def __init__(self, known: Mapping[str, Traced]) -> None:
        self._known = known
        self._traced: dict[int, list[Traced]] = {}
        self._generated: dict[tuple[int, tuple[Span, ...]], Generated] = {}

    def traced(self, path: str, module: nn.Module, cls: type, trace: Trace) -> Traced:
        if path in self._known:
            return self._known[path]
        made = self._traced.setdefault(id(trace), [])
        for traced in made:
            if traced.fits(module):
                return traced
        try:
            traced = retrace(module, trace.assumptions, cls)
        except Refusal as refusal:
            raise _differs(path, str(refusal)) from None
        if traced.fingerprint != trace.fingerprint:
            raise _differs(path, "its forward runs other operations")
        made.append(traced)
        return traced

    def generated(self, path: str, traced: Traced, spans: tuple[Span, ...], marked: bool) -> Generated:
        if any(stop > len(traced.texts) for _, stop in spans):
            raise _differs(path, f"its graph has only {len(traced.texts)} nodes")
        key = (id(traced), spans)
        if key not in self._generated:
            self._generated[key] = generate(traced, spans, f"a {traced.cls.__name__}", marked)
        return self._generated[key]
