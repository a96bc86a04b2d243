"""What can be rewritten in a model."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxmem._torch import rewrite as private
from fxmem.capture import Guesser, capture_context, past_checks
from fxmem.capture.blocks import find_blocks, is_layer
from fxmem.capture.repeats.stacks import with_stacks
from fxmem.config import Config
from fxmem.errors import RewriteError
from fxmem.graph import is_within
from fxmem.recipes import Recipe, Region, Trace
from fxmem.rewrite.graph_module import apply
from fxmem.rewrite.install import install
from fxmem.rewrite.legality.alike_blocks import AlikeBlocks
from fxmem.rewrite.legality.call_tree import Observer
from fxmem.rewrite.legality.hazards import Hazards
from fxmem.rewrite.legality.trace_check import ForwardGraph, Prover, forward_graph_of
from fxmem.rewrite.state.arg_spec import layout_of
from fxmem.rewrite.structural_copy import check_model, structural_copy
from fxmem.rewrite.techniques import propose_techniques
from fxmem.rewrite.techniques.base import Context, Technique
from fxmem.rewrite.techniques.mixed_precision import Casts
from fxmem.rewrite.techniques.offload import Overlap
from fxmem.rewrite.techniques.tiling.technique import Tiling
from fxmem.rewrite.tracer.graph_builder import STEP
from fxmem.rewrite.tracer.trace import Refusal, Traced, trace
from fxmem.step import Step

_FEWEST_LAYERS = 3  # a shorter run saves little more than the input that a region must keep


@dataclass
class LegalRegions:
    """The regions that a model allows. With no example input they follow from its structure alone."""

    model: nn.Module = field(repr=False)
    blocks: list[str]  # the outermost repeated blocks
    wholes: set[str]  # the modules whose whole call may be a region; none of them is inlined
    graphs: dict[str, ForwardGraph]
    techniques: tuple[Technique, ...]  # that the config asks for; the regions go with them
    warnings: list[str]
    offloads: set[str] = field(default_factory=set)  # the modules whose call may offload; `wholes` and more

    @functools.cached_property
    def tiles(self) -> dict[str, int]:
        """The tiled modules, with their number of tiles. Those are their only regions."""
        tiling = Tiling.of(Recipe(techniques=self.techniques))
        return dict(zip(tiling.paths, tiling.tiles, strict=True)) if tiling else {}

    def holds_a_technique(self, path: str) -> bool:
        return any(is_within(inner, path) for technique in self.techniques for inner in technique.modules)

    def default_regions(self) -> list[Region]:
        """Return every block, and the runs of plain layers that come before the last block."""
        regions = [Region(path) for path in self.blocks if path in self.wholes]
        order = {path: index for index, (path, _) in enumerate(self.model.named_modules())}
        last = max((order[path] for path in self.blocks), default=len(order))
        for path, graph in self.graphs.items():
            if order[path] < last and not any(is_within(path, block) for block in self.blocks):
                regions += [Region(path, span) for span in self._runs(graph, order, last, not path)]
        return regions

    def recipe(self, regions: Iterable[Region], techniques: Iterable[Technique] | None = None) -> Recipe:
        """Return the recipe for these regions, by default with the techniques as they were proposed."""
        regions = tuple(dict.fromkeys(regions))
        for region in regions:
            graph = self.graphs.get(region.module)
            calls = self.wholes | self.offloads if region.offload else self.wholes
            if not (graph and graph.allows(*region.nodes) if region.nodes else region.module in calls):
                raise RewriteError(f"{region} is not one that this model allows.")
        paths = dict.fromkeys(region.module for region in regions if region.nodes is not None)
        techniques = self.techniques if techniques is None else techniques
        needed = tuple(technique for technique in techniques if regions or not technique.serves_regions)
        needed += (Overlap(),) if any(region.offload for region in regions) else ()
        return Recipe(regions, self._traces(paths), needed)

    def marked(self, mark: Callable[..., None]) -> nn.Module:
        """Return a copy with no regions whose graphs call `mark(path, index, tensors_read)` before each
        node, and `mark(path, len(nodes), ())` after the last."""
        recipe = Recipe((), self._traces(self.graphs, fallback=False), self.techniques)
        known = {path: graph.traced for path, graph in self.graphs.items()}
        return apply(self.model, recipe, mark=mark, known=known)

    def _traces(self, paths: Iterable[str], fallback: bool = True) -> tuple[Trace, ...]:
        groups: dict[tuple[Any, ...], list[str]] = {}
        for path in paths:
            traced = self.graphs[path].traced
            whole = fallback and path in self.wholes and path in self.blocks
            groups.setdefault((traced.assumptions, traced.fingerprint, whole), []).append(path)
        return tuple(Trace(tuple(members), *key) for key, members in groups.items())

    def _runs(
        self, graph: ForwardGraph, order: dict[str, int], last: int, is_root: bool
    ) -> Iterator[tuple[int, int]]:
        """Yield regions over the stretches without blocks, each of about the square root of its length."""

        def is_plain(index: int) -> bool:
            path = graph.nodes[index].module
            if path is None:
                return True
            holds_regions = any(is_within(other, path) for other in (*self.blocks, *self.graphs))
            return order.get(path, 0) < last and not holds_regions

        for plain, group in itertools.groupby(range(len(graph.nodes)), is_plain):
            indices = list(group)
            layers = [index for index in indices if graph.nodes[index].module is not None]
            if not plain or len(layers) < _FEWEST_LAYERS:
                continue
            length = max(_FEWEST_LAYERS + 1, round(math.sqrt(2 * len(layers))))
            starts = [0]
            for position, index in enumerate(layers):
                far_enough = position - starts[-1] >= length and len(layers) - position >= _FEWEST_LAYERS
                if far_enough and self._has_matrix(graph, index) and graph.allows(index, index + 1):
                    starts.append(position)
            cuts = [*(layers[position] for position in starts), indices[-1] + 1]
            if not self.blocks and cuts[-1] == len(graph.nodes) and (is_root or len(cuts) > 2):
                cuts.pop()  # backward starts there, so it would be repeated at once
            yield from (span for span in itertools.pairwise(cuts) if graph.allows(*span))

    def _has_matrix(self, graph: ForwardGraph, index: int) -> bool:
        """Such a layer keeps its input anyway, so a region that starts there holds nothing extra."""
        module = self.model.get_submodule(graph.nodes[index].module or "")
        return any(parameter.dim() > 1 for parameter in module.parameters())


def find_legal_regions(
    step: Step,
    config: Config,
    scales_loss: bool = False,
    *,
    traces: bool = True,
    techniques: tuple[Technique, ...] | None = None,
) -> LegalRegions:
    """Find what can be rewritten in a model, which stays as it is. The example input may be None.

    The techniques are proposed first, unless they are given: code that branches on a dtype traces differently
    under casts. Without `traces`, only whole calls are regions.
    """
    check_model(step.model)
    subject, _ = structural_copy(step.model)
    modules, blocks = dict(subject.named_modules()), find_blocks(subject)
    context = Context(step, config, blocks, scales_loss, apply, warnings=[])
    techniques = propose_techniques(context) if techniques is None else techniques
    result = LegalRegions(step.model, blocks, set(), {}, techniques, context.warnings)
    if step.example_input is None:
        _from_structure(result, modules, traces)
    else:
        with_observer = functools.partial(_from_example, result, modules, traces)
        observe(step.replace(model=subject), Recipe(techniques=result.techniques), with_observer)
    return result


def observe(
    step: Step,
    recipe: Recipe,
    with_observer: Callable[[Observer, Callable[[Hazards], None]], None],
    for_regions: bool = True,
) -> None:
    """Watch a structural copy run with the recipe's casts and cache, and no regions.

    `with_observer` also gets a check to make before it takes one block's verdicts for another's. It is
    called anew if that fails.
    """
    subject = step.model
    root = install(subject, Recipe(techniques=tuple(t for t in recipe.techniques if t.serves_regions)))
    if root.wrappers or root.own is not type(subject).forward:
        subject.forward = root

    def watch(guesser: Guesser, stacks: list[list[nn.Module]]) -> None:
        with capture_context(step, guesser) as run:
            observer = Observer(run, for_regions)
            alike = AlikeBlocks(observer, subject, stacks)
            run.turn = alike.turn
            observer.observe(subject, Casts.of(recipe))
            with_observer(observer, alike.check)

    past_checks(lambda guesser: with_stacks(functools.partial(watch, guesser), step, guesser), step)


def _from_example(
    result: LegalRegions,
    modules: dict[str, nn.Module],
    traces: bool,
    observer: Observer,
    check: Callable[[Hazards], None],
) -> None:
    result.wholes, result.offloads, result.graphs = set(), set(), {}
    replaced = [
        each for technique in result.techniques for each in technique.replaces(observer.run.operations)
    ]
    hazards = Hazards(observer.run, modules[""], replaced, observer.exposures)
    check(hazards)
    allows_call = functools.cache(hazards.allows_call)
    wrapped = [path for technique in result.techniques for path in technique.modules]
    prover = Prover(observer, hazards, [modules[path] for path in (*result.blocks, *wrapped)])
    inlined = {id(inner) for path in result.tiles for inner in modules[path].modules()}
    for path, module in modules.items():
        if id(module) in inlined:
            continue
        calls = [call for call in observer.calls.get(id(module), []) if call.settings.grad]  # type: ignore[union-attr]
        if path and calls and all(map(allows_call, calls)):
            result.wholes.add(path)
        if path in result.wholes or (calls and all(map(hazards.allows_offload, calls))):
            result.offloads.add(path)
        if traces and (graph := prover.graph(path, module)):
            result.graphs[path] = graph
            inlined.update(id(module.get_submodule(inner)) for inner in graph.traced.inlined)
    for path, module in modules.items():
        if id(module) in inlined:  # by a graph that comes later, through another path
            result.wholes.discard(path)
            result.offloads.discard(path)
            result.graphs.pop(path, None)
    called = [path for path in result.blocks if id(modules[path]) in observer.calls]
    if refused := [
        path for path in called if path not in result.wholes and not result.holds_a_technique(path)
    ]:
        result.warnings.append(
            f"{len(refused)} of {len(called)} blocks, {refused[0]} first, cannot be whole regions: they run "
            "without gradients, write to a cache or a weight, read values that depend on weights, have "
            "a hook that changes values or an effect that cannot be had twice (a file, a clock, cuDNN's RNN "
            "dropout), or a tensor of theirs is overwritten."
        )


def _from_structure(result: LegalRegions, modules: dict[str, nn.Module], traces: bool) -> None:
    """Trace only what needs no answers: calls of children, and operations that ask nothing of a tensor."""
    blocks = {id(modules[path]) for path in result.blocks}
    inlined: set[int] = set()
    inside_blocks = {id(inner) for path in result.blocks for inner in modules[path].modules()}
    for path, module in modules.items():
        if id(module) in inlined or type(module).forward is nn.Module.forward:
            continue
        if path and not any(isinstance(inner, torch.jit.ScriptModule) for inner in module.modules()):
            result.wholes.update(() if result.holds_a_technique(path) else (path,))
        if not traces or id(module) in inside_blocks or is_layer(module) or "forward" in vars(module):
            continue
        if len(private.children(module)) < 2 - isinstance(module, nn.Sequential):
            continue
        try:
            traced = trace(module, _required_arguments(module), blocks)
        except Refusal:
            continue
        in_place = {
            node.meta[STEP]
            for node in traced.graph.nodes
            if node.op == "call_module" and getattr(module.get_submodule(node.target), "inplace", False)
        }
        count = len(traced.texts)
        end = _before_techniques(traced, path, result)
        limits = [start if start in in_place else max(start, end) for start in range(count)]
        result.graphs[path] = forward_graph_of(path, module, traced, limits)
        inlined.update(id(module.get_submodule(inner)) for inner in traced.inlined)


def _before_techniques(traced: Traced, path: str, result: LegalRegions) -> int:
    """Return how many nodes of a traced forward come before any in which a technique may work."""
    if not result.holds_a_technique(path):
        return len(traced.texts)
    calls = traced.graph.find_nodes(op="call_module")
    steps = [
        node.meta[STEP] for node in calls if result.holds_a_technique(f"{path}.{node.target}".lstrip("."))
    ]
    return min(steps, default=0)


def _required_arguments(module: nn.Module) -> tuple[Any, ...]:
    """Return the layout of a call with a tensor for each parameter that has no default."""
    parameters = inspect.signature(module.forward).parameters.values()
    count = sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters
    )
    return ("tuple", ("tuple", *[("tensor",)] * count), layout_of({}, []))
