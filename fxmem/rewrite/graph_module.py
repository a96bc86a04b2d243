"""The rewritten model: a GraphModule that is still an instance of the original's class."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import fx, nn

from fxmem._torch import rewrite as private
from fxmem.errors import InputError, RewriteError
from fxmem.recipes import Recipe
from fxmem.rewrite import root_graph
from fxmem.rewrite.forwards import Forward
from fxmem.rewrite.graph_edits import Graphs, children_as_traced
from fxmem.rewrite.install import install
from fxmem.rewrite.shared_state import Link, Linked, sync
from fxmem.rewrite.structural_copy import STATE, Copier, check_model, plain_class, structural_copy
from fxmem.rewrite.techniques import load_recipe, techniques_of
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.rewrite.tracer.trace import Traced

logger = logging.getLogger("fxmem")
# A model's own attribute of one of these names wins, since its forward may read it.
_YIELDING = ("graph", "code", "meta", "recipe", "warnings")


@dataclass(slots=True)
class Rewrite:
    """All that a rewritten root holds beyond the original's attributes."""

    cls: type[nn.Module]
    recipe: Recipe
    warnings: list[str]
    forward: Forward
    casts: Casts | None
    cache_casts: bool
    graphs: Graphs
    meta: dict[str, Any] | None = None
    link: Link | None = None  # to the original

    def likeness(self) -> Any:
        return self.forward.likeness()


class RewrittenModel(Linked, fx.GraphModule):
    """Copies and pickles as the plain model plus its recipe. A stock GraphModule traces itself again on
    loading, which loses regions, hooks and attributes."""

    _lineno_map: Any = None  # the compiler reads it from every GraphModule

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that builds another of its own kind, as slicing a Sequential does, gets the plain class."""
        return cls._fxmem_plain_class(*args, **kwargs)  # type: ignore[attr-defined]

    @property
    def recipe(self) -> Recipe:
        return rewrite_of(self).recipe

    @property
    def warnings(self) -> list[str]:
        return rewrite_of(self).warnings

    @property
    def meta(self) -> dict[str, Any]:  # type: ignore[override]
        state = rewrite_of(self)
        state.meta = {} if state.meta is None else state.meta
        return state.meta

    @meta.setter
    def meta(self, meta: dict[str, Any]) -> None:
        rewrite_of(self).meta = meta

    @property  # type: ignore[misc]
    def graph(self) -> fx.Graph:
        return rewrite_of(self).graphs.root(self)

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        if not isinstance(graph, fx.Graph):
            raise InputError(f"The graph must be a torch.fx.Graph, not a {type(graph).__name__}.")
        rewrite_of(self).graphs.assign(self, graph)

    @property
    def code(self) -> str:
        return rewrite_of(self).graphs.code(self)

    def named_graphs(self) -> Iterator[tuple[str, fx.Graph]]:
        """Yield the model's graph as "", each generated forward by its module's path, and the body of each
        region in those as "path:checkpoint_2_5". `recompile` makes edits to any of them take effect."""
        return rewrite_of(self).graphs.named(self)

    def recompile(self) -> Any:
        """Make edits take effect. An edited graph runs in every call, and the model loses its `plan`."""
        graphs = rewrite_of(self).graphs
        graphs.recompile(self)
        return graphs.root(self).python_code("self")

    def add_submodule(self, target: str, m: nn.Module) -> bool:
        """As fx's. The original model does not get the module."""
        name, is_flat = target.partition(".")[0], root_graph.is_flat(rewrite_of(self).forward)
        if isinstance(self, nn.Sequential) and not is_flat and name not in private.children(self):
            raise RewriteError(
                "The graph calls the forward of a Sequential, which would run the new module as its last "
                "layer. Give `transform` an example input, so that it traces that forward."
            )
        return _change_children(self, target, functools.partial(super().add_submodule, target, m))

    def delete_submodule(self, target: str) -> bool:
        """As fx's, for a module that the graph does not use. The original model keeps it."""
        if not target or target not in dict(self.named_modules(remove_duplicate=False)):
            return False
        graphs = rewrite_of(self).graphs
        if graphs.uses(self, target):
            raise RewriteError(f"The graph may still use {target!r}. Erase the nodes that lead to it first.")
        graphs.pin(self)  # the model's own forward may need it
        return _change_children(self, target, functools.partial(super().delete_submodule, target))

    def delete_all_unused_submodules(self) -> None:
        """As fx's, once the graph is edited. Until then the model's own forward may use any child."""
        graphs = rewrite_of(self).graphs
        if graphs.is_root_changed():
            for path in [path for path, _ in self.named_modules() if path and not graphs.uses(self, path)]:
                self.delete_submodule(path)

    def print_readable(
        self,
        print_output: bool = True,
        include_stride: bool = False,
        include_device: bool = False,
        colored: bool = False,
        **_: Any,
    ) -> str:
        """Return `code`, with the shapes that a pass such as ShapeProp has noted in the model's graph."""
        options = {"include_stride": include_stride, "include_device": include_device, "colored": colored}
        code = rewrite_of(self).graphs.code(self, **options)
        if print_output:
            print(code)
        return code

    def to_folder(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RewriteError(
            "A transformed model cannot be written as source code, which would lack its regions and guards. "
            "Use torch.save, or save its plan and its state_dict."
        )

    __reduce_package__ = to_folder

    # What the nodes of the root graph reach the model by.

    @property
    def fxmem_model(self) -> root_graph.Handle:
        calls = {node.target for node in rewrite_of(self).graphs.root(self).find_nodes(op="call_module")}
        modules = self.named_modules(remove_duplicate=False)
        return root_graph.Handle(self, [module for path, module in modules if path in calls])

    @property
    def fxmem_whole_model(self) -> root_graph.Handle:
        return root_graph.Handle(self)

    @property
    def fxmem_forward(self) -> Forward:
        return rewrite_of(self).forward

    def fxmem_as_traced(self) -> nn.Module:
        return rewrite_of(self).graphs.as_traced(self)

    def __str__(self) -> str:
        return f"{self!r}\n\n{rewrite_of(self).graphs.code(self)}"

    def __copy__(self) -> Any:
        rewrite_of(self).graphs.recompile(self)  # the copy of any GraphModule runs the graph as it is now
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        _carry_over(self, twin, copy.copy)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rewrite_of(self).graphs.recompile(self)
        twin = memo[id(self)] = object.__new__(type(self))
        cls: Any = rewrite_of(self).cls
        cls.__setstate__(twin, copy.deepcopy(_plain_state(self), memo))
        _carry_over(self, twin, lambda value: copy.deepcopy(value, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__reduce__()

    def __reduce__(self) -> tuple[Any, ...]:
        state = rewrite_of(self)
        try:
            state.graphs.recompile(self)
        except Exception as error:  # `torch.save` has already emptied its file
            logger.warning("The model is saved as it runs, without an edit that does not compile: %s", error)
        rewrite = {"recipe": state.recipe.to_dict(), "warnings": state.warnings}
        if edits := state.graphs.save_edits(self):
            rewrite["edits"] = edits
        if issubclass(state.cls, fx.GraphModule):  # its class is made on the spot, and has no name to save
            copier = Copier()
            copier.copy_modules(self, None)
            return load_graph_module, (copier.copy(self), rewrite, vars(self).get("plan"))
        return load_model, (state.cls, _shadowed(self)), (_plain_state(self), rewrite)

    def __setstate__(self, saved: Any) -> None:
        attributes, rewrite = saved
        cls: Any = self._fxmem_plain_class  # type: ignore[attr-defined]
        cls.__setstate__(self, attributes)
        _load_rewrite(self, cls, rewrite)

    def _replicate_for_data_parallel(self) -> Any:
        raise RewriteError(
            "A transformed model does not support nn.DataParallel. Use DistributedDataParallel."
        )


def apply(
    model: nn.Module,
    recipe: Recipe,
    *,
    mark: Callable[..., None] | None = None,
    known: Mapping[str, Traced] | None = None,
    lenient: bool = False,
    linked: bool = False,
) -> RewrittenModel:
    """Return a structural copy of the model, rewritten as the recipe says.

    If they are `linked`, later changes to either model reach the other.

    >>> from fxmem.recipes import Region
    >>> model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.GELU()), nn.Linear(4, 1))
    >>> "checkpoint" in apply(model, Recipe((Region("0"),))).code
    True
    """
    check_model(model)
    if not isinstance(recipe, Recipe):
        raise InputError(f"The recipe must be a Recipe, not a {type(recipe).__name__}.")
    if STATE not in vars(model) and _has_own(model, "plan"):
        raise RewriteError("The model has an attribute `plan`, where its transformed copy keeps its plan.")
    cls: Any = plain_class(model)
    shadowed = _shadowed(model)
    copier = Copier()
    result, warnings = structural_copy(model, rewritten_class(cls, shadowed), copier)
    warnings += [f"`.{name}` is still the model's own attribute of that name." for name in shadowed]
    warnings += [text for technique in techniques_of(recipe) for text in technique.warnings()]
    rewrite_in_place(result, cls, recipe, warnings, mark=mark, known=known, lenient=lenient)
    if linked:
        rewrite_of(result).link = Link(result, copier)
    return result


def rewrite_in_place(
    model: nn.Module,
    cls: type[nn.Module],
    recipe: Recipe,
    warnings: list[str],
    *,
    mark: Callable[..., None] | None = None,
    known: Mapping[str, Traced] | None = None,
    lenient: bool = False,
) -> None:
    problems: list[str] | None = [] if lenient else None
    forward = install(model, recipe, cls=cls, mark=mark, problems=problems, known=known)
    # Autocast's cache would hold every cast weight until forward ends, which regions are there to avoid.
    cache_casts = not recipe.regions and mark is None
    warnings = [*warnings, *(problems or ())]
    vars(model)[STATE] = Rewrite(
        cls, recipe, warnings, forward, Casts.of(recipe), cache_casts, Graphs(forward, recipe)
    )
    for problem in problems or ():
        logger.warning("%s", problem)


def load_model(cls: Any, shadowed: tuple[str, ...]) -> nn.Module:
    """Return an empty rewritten model, for `__setstate__` to fill."""
    return object.__new__(rewritten_class(cls, shadowed))


def load_graph_module(plain: nn.Module, rewrite: dict[str, Any], plan: Any) -> nn.Module:
    model = apply(plain, Recipe())
    _load_rewrite(model, rewrite_of(model).cls, rewrite)
    model.plan = plan
    return model


def _load_rewrite(model: nn.Module, cls: type[nn.Module], rewrite: dict[str, Any]) -> None:
    edits = rewrite.get("edits", {})
    with children_as_traced(model, edits) as children:
        rewrite_in_place(model, cls, load_recipe(rewrite["recipe"]), rewrite["warnings"], lenient=True)
    rewrite_of(model).graphs.traced_children = children
    rewrite_of(model).graphs.load_edits(model, edits)


def rewrite_of(model: nn.Module) -> Rewrite:
    return model._fxmem  # type: ignore[return-value]


@functools.lru_cache(maxsize=256)
def rewritten_class(cls: Any, shadowed: tuple[str, ...]) -> type[RewrittenModel]:
    """Return the subclass of both. It takes the original's name, by which libraries look things up."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        link = self._fxmem.link
        return _run(self, args, kwargs) if link is None else link.run(self, _run, args, kwargs)

    # The compiler limits how often it compiles one code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    namespace: dict[str, Any] = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__init__": cls.__init__,
        "_fxmem_plain_class": cls,
        "forward": functools.wraps(cls.forward)(forward),
    }
    for name in shadowed:
        declared = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
        namespace[name] = _OwnAttribute(name) if declared is None else declared
    return type(cls)(cls.__name__, (RewrittenModel, cls), namespace)  # type: ignore[misc]


def _run(model: Any, args: Any, kwargs: Any) -> Any:
    state = model._fxmem
    if any(isinstance(value, fx.Proxy) for value in (*args, *kwargs.values())):
        return root_graph.add_to_trace(model, state.forward, state.graphs.root(model), args, kwargs)
    if state.graphs.edited is not None:
        return state.graphs.edited(model, state.forward, args, kwargs)
    if state.casts is None:
        return state.forward(*args, **kwargs)
    return state.casts.run(state.cache_casts, model, state.forward, args, kwargs)


class _OwnAttribute:
    """Hides one of GraphModule's properties, so that lookup goes on as it does in the plain class."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        raise AttributeError(self.name)


def _has_own(model: nn.Module, name: str) -> bool:
    attributes = vars(model)
    tables = (
        attributes,
        *(attributes[key] for key in (private.PARAMETERS, private.BUFFERS, private.CHILDREN)),
    )
    return any(name in table for table in tables) or hasattr(plain_class(model), name)


def _shadowed(model: nn.Module) -> tuple[str, ...]:
    if issubclass(plain_class(model), fx.GraphModule):
        return ()
    return tuple(name for name in _YIELDING if _has_own(model, name))


def _plain_state(model: nn.Module) -> Any:
    sync(model)
    cls: Any = rewrite_of(model).cls
    state = cls.__getstate__(model)
    return {key: value for key, value in state.items() if key != STATE} if isinstance(state, dict) else state


def _carry_over(model: nn.Module, twin: nn.Module, copied: Callable[[Any], Any]) -> None:
    state = rewrite_of(model)
    forward = state.forward.for_module(twin)
    graphs = Graphs(forward, state.recipe, state.graphs.edited, copied(state.graphs.traced_children))
    vars(twin)[STATE] = Rewrite(
        state.cls,
        state.recipe,
        list(state.warnings),
        forward,
        state.casts,
        state.cache_casts,
        graphs,
        copied(state.meta),
    )


def _change_children(model: nn.Module, target: str, change: Callable[[], bool]) -> bool:
    state = rewrite_of(model)
    apart = change if state.link is None else functools.partial(state.link.keep_apart, model, change)
    return state.graphs.change_children(model, target, apart)
