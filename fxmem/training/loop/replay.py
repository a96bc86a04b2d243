"""Rounds as a `step`, to capture and to plan for."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from fxmem._torch.dispatch import CALL_OVERRIDE
from fxmem._utils.pytree import is_kv_cache, map_leaves, named_tensors
from fxmem.capture import Guesser, capture_context, past_checks
from fxmem.optimizers import instances_in
from fxmem.rewrite.techniques.chunked_loss.lazy_logits import sources_of
from fxmem.step import Networks, Step, StepOptions
from fxmem.training.example_inputs import Shapes, with_shapes
from fxmem.training.loop.calls import by_name, look_at
from fxmem.training.loop.rounds import Backward, Call, Link, Round


def as_step(
    model: nn.Module,
    rounds: Sequence[Round],
    keeping: Collection[int],
    options: StepOptions,
    unseen_bytes: int,
    copies: Sequence[int],
) -> tuple[Any, StepOptions]:
    """Return an example and options. The networks at the positions `keeping` never lose their gradients.

    With `copies`, the step is for a list of copies of the model, and each event has one's position.
    """
    paths = {id(module): path for path, module in model.named_modules()}
    example: list[list[Any]] = []
    script, wholes, used = [], {}, Counter[int]()
    for events in rounds:
        script.append([(paths[id(e.module())] if isinstance(e, Call) else "", _Held(e)) for e in events])
        example.append([])
        for event in events:
            sketch = event.arguments if isinstance(event, Call) else None
            example[-1].append(sketch and with_shapes(sketch.build(), event.shapes))  # type: ignore[union-attr]
            for key, whole, part in sketch.slices if sketch else ():
                wholes[key], used[key] = whole, used[key] + part
    # The rest of the data that batches are cut from.
    rest = sum(max(whole - used[key], 0) for key, whole in wholes.items())
    losses = (event.loss for events in rounds for event in events if isinstance(event, Backward))
    rest += unseen_bytes + max((loss.data_bytes for loss in losses), default=0)
    inputs = [
        [_without_results(*pair) for pair in zip(*each, strict=True)]
        for each in zip(rounds, example, strict=True)
    ]
    step = functools.partial(_step, script, frozenset(keeping), tuple(copies), {})
    unused = {"loss": None, "target": None, "autocast": None, "accumulation": 1, "keep_output": True}
    parallel = options.parallel and dataclasses.replace(options.parallel, no_sync=False)
    batch = {"calls": inputs, "data": torch.empty(rest, dtype=torch.uint8, device="meta")}
    return batch, dataclasses.replace(options, step=step, parallel=parallel, **unused)  # type: ignore[arg-type]


class _Held:
    """Keeps sandboxes and copies from looking into an event."""

    __slots__ = ("event",)

    def __init__(self, event: Any) -> None:
        self.event = event


class _Result:
    """In place of an argument that the step computes from earlier results."""

    __slots__ = ("dtype", "link", "shape")

    def __init__(self, link: Link, like: torch.Tensor) -> None:
        self.link, self.shape, self.dtype = link, like.shape, like.dtype

    def __call__(self, results: list[dict[str, torch.Tensor]], device: torch.device) -> torch.Tensor:
        sources = _sources(self.link, results)
        if len(sources) == 1 and not self.link.nodes:
            return sources[0]
        start = torch.empty(0, device=device, requires_grad=True)
        return _OwnCode.apply(self.link, self.shape, self.dtype, start, *sources)


def _without_results(event: Any, arguments: Any) -> Any:
    links = iter(event.links if isinstance(event, Call) else ())

    def replaced(leaf: Any, _: str) -> Any:
        link = next(links) if isinstance(leaf, torch.Tensor) else None
        return leaf if link is None else _Result(link, leaf)

    return map_leaves(replaced, arguments)


def _with_results(arguments: Any, results: list[dict[str, torch.Tensor]], device: torch.device) -> Any:
    return map_leaves(lambda leaf, _: leaf(results, device) if type(leaf) is _Result else leaf, arguments)


class _OwnCode(torch.autograd.Function):
    """Takes the memory of the loop's code between calls: what it saves, and its temporaries."""

    @staticmethod
    def forward(ctx: Any, link: Link, shape: Any, dtype: torch.dtype, *sources: torch.Tensor) -> Any:
        ctx.link, ctx.sources = link, [(t.shape, t.dtype) for t in sources]
        ctx.save_for_backward(sources[0].new_empty(link.saved_bytes, dtype=torch.uint8))
        sources[0].new_empty(2 * link.largest_bytes, dtype=torch.uint8)
        return sources[0].new_empty(shape, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (saved,) = ctx.saved_tensors
        gradients = [gradient.new_empty(shape, dtype=dtype) for shape, dtype in ctx.sources]
        returned = sum(each.numel() * each.element_size() for each in gradients)
        saved.new_empty(max(ctx.link.temporary_bytes - returned, 0))
        return None, None, None, *gradients


def _sources(link: Link, results: list[dict[str, torch.Tensor]]) -> list[torch.Tensor]:
    found = (results[-ago].get(name) for ago, name in link.sources if ago <= len(results))
    return _with_gradients(tensor for tensor in found if tensor is not None)


def _with_gradients(results: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for result in results for tensor in sources_of(result) if tensor.requires_grad]


def _step(
    script: Any,
    keeping: frozenset[int],
    copies: tuple[int, ...],
    held: dict[Any, Any],
    given_model: Any,
    batch: Any,
    optimizer: Any,
) -> None:
    """`held` has each call's result until the next takes its place, as a loop's variables do."""
    model = given_model[0] if copies else given_model
    device, networks = next(model.parameters()).device, model if isinstance(model, Networks) else [model]
    optimizers = instances_in(optimizer)

    def update(waiting: Collection[nn.Module]) -> None:
        busy = {id(parameter) for module in waiting for parameter in module.parameters()}
        for each in optimizers:
            parameters = [p for group in each.param_groups for p in group["params"] if p.grad is not None]
            if parameters and busy.isdisjoint(map(id, parameters)):
                each.step()
        for position, network in enumerate(networks):
            if position not in keeping:
                network.zero_grad()

    if not any(type(each.event) is Backward for events in script for _, each in events):
        # An evaluation finds the optimizers' states there, and the gradients that are kept.
        unused = (each for each in optimizers if not each.state)
        weights = [p for each in unused for group in each.param_groups for p in group["params"]]
        for parameter in (p for p in weights if p.requires_grad and p.grad is None):
            parameter.grad = torch.zeros_like(parameter)
        if weights:
            update(())
    for events, calls in zip(script, batch["calls"], strict=True):
        results: list[dict[str, torch.Tensor]] = []
        given: list[list[torch.Tensor]] = []
        waiting: dict[int, nn.Module] = {}
        turns = Counter[str | None]()  # calls by their path, and losses
        keys: dict[int, Any] = {}
        for at, ((path, each), arguments) in enumerate(zip(events, calls, strict=True)):
            event, result = each.event, None
            for gone in (at - ago for ago in event.dropped if ago <= at):
                results[gone], given[gone] = {}, []
                waiting.pop(gone, None)
                held.pop(keys.get(gone), None)
            given.append([])
            if isinstance(event, Call):
                module = (given_model[copies[at]] if copies else model).get_submodule(path)
                keys[at] = path, turns[path]
                turns[path] += 1
                for parameter, is_trained in zip(module.parameters(), event.trained, strict=False):
                    parameter.requires_grad_(is_trained)
                arguments = _with_results(arguments, results, device)
                given[at] = [t for t in named_tensors(arguments).values() if t.requires_grad]
                casts = torch.autocast(device.type, event.autocast, enabled=event.autocast is not None)
                with torch.set_grad_enabled(event.has_graph), casts:
                    result = held[keys[at]] = module(*arguments[0], **arguments[1])
                waiting.update({at: module} if event.has_graph else {})
            elif sources := _sources(event.loss, results):
                inputs = [t for ago, _ in event.loss.sources if ago <= at for t in given[at - ago]]
                held[None, turns[None]] = None
                held[None, turns[None]] = sources[0].new_empty(event.loss.held_bytes, dtype=torch.uint8)
                turns[None] += 1
                result = _backward(event, sources, inputs, model)
                if not event.keeps_graph:
                    for reached in _reached(events, at):
                        waiting.pop(reached, None)
                        given[reached] = []
                    update(waiting.values())
                del sources, inputs
            results.append(named_tensors(result, "", is_kv_cache))
        # A graph that outlasts its round is taken to be used in the next.
        whole = (at for at in waiting if _reached(events, at) <= waiting.keys())
        if rest := _with_gradients(tensor for at in whole for tensor in results[at].values()):
            _OwnCode.apply(Link(), (), rest[0].dtype, *rest).backward()
            update(())


def _backward(
    event: Backward, sources: list[torch.Tensor], inputs: list[torch.Tensor], model: nn.Module
) -> Any:
    loss = _OwnCode.apply(event.loss, (), sources[0].dtype, *sources)
    if event.accumulates:
        return loss.backward(retain_graph=event.keeps_graph)
    inputs = inputs or [parameter for parameter in model.parameters() if parameter.requires_grad]
    flags: Any = {"retain_graph": event.keeps_graph, "create_graph": event.creates_graph}
    return torch.autograd.grad(loss, inputs, allow_unused=True, **flags)


def _reached(events: Any, start: int) -> set[int]:
    found = {start}
    for at in range(start, -1, -1):
        event = events[at][1].event
        links = event.links if isinstance(event, Call) else (event.loss,)
        sources = itertools.chain.from_iterable(link.sources for link in links if link and at in found)
        found.update([at - ago for ago, _ in sources if ago <= at])
    return found


def calls_of(step: Step) -> list[tuple[str, Hashable, Shapes]]:
    """Return the path, the kind and the shapes of each outermost call that a user's step makes."""

    def attempt(guesser: Guesser) -> list[tuple[str, Hashable, Shapes]]:
        found, inside = [], list[str]()

        def noted(path: str, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not inside:
                look = look_at(by_name(module, args, kwargs))
                found.append((path, look.kind, look.shapes))
            inside.append(path)
            try:
                return call(*args, **kwargs)
            finally:
                inside.pop()

        with capture_context(step, guesser) as run, run.driver() as driver:
            for path, module in step.model.named_modules():
                vars(module)[CALL_OVERRIDE] = functools.partial(
                    noted, path, module, vars(module)[CALL_OVERRIDE]
                )
            run.loop.build_optimizer()
            driver.step()
            while driver.may_vary and driver.advance():
                driver.step()
            return list(found)

    return past_checks(attempt, step)
