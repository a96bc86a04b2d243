"""Note a loop's events as they happen, and say whether a known round covers them."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fxmem._torch import autograd
from fxmem._utils.pytree import is_kv_cache, named_tensors
from fxmem.recipes import Recipe
from fxmem.rewrite.techniques.chunked_loss.lazy_logits import DeferredLogits, sources_of
from fxmem.training.example_inputs import Shapes
from fxmem.training.loop import own_code
from fxmem.training.loop.calls import Look, Sketch
from fxmem.training.loop.rounds import (
    Backward,
    Call,
    Event,
    Link,
    Round,
    continued,
    is_part_of,
    place_of,
    resized,
)
from fxmem.training.optimizer.backward_roots import root_nodes

_MARK = "fxmem"  # in the metadata of a result's autograd node
_MOST_ROUNDS = 8  # a plan is proven on all of them, one after another


class _Entry:
    """An event of the present round. Its graph is alive for as long as a node holds its `token`."""

    __slots__ = ("__weakref__", "event", "is_open", "number", "recipe", "result", "tensors", "token")

    def __init__(self, event: Event, number: int) -> None:
        self.event, self.number, self.is_open = event, number, False
        self.recipe: Recipe | None = None  # that the call ran under
        self.result = 0, 0  # the bytes of its largest result, and of labels for it
        self.tensors: list[weakref.ref[torch.Tensor]] = []  # its arguments and results
        self.token: Any = None


class _Token:
    __slots__ = ("__weakref__", "entry")

    def __init__(self, entry: _Entry) -> None:
        self.entry = weakref.ref(entry)


class CallLog:
    """`rounds` are the costliest seen. It holds no tensor, no graph and no module."""

    __slots__ = (
        *("_aside", "_dropped", "_entries", "_is_new", "_places", "_trained"),
        *("_again", "_has_repeated", "is_in_first_step", "is_plain", "resizes", "rounds", "strayed"),
    )

    def __init__(self) -> None:
        self.rounds: tuple[Round, ...] = ()
        self.is_plain = True  # each round was one call, and a loss that the assumed one stands for
        self.resizes = False
        self._entries: list[_Entry] = []
        self._aside: dict[weakref.ref[nn.Module], Call] = {}  # the last call without a graph, between rounds
        self._dropped: list[_Entry] = []
        self._again: tuple[Event, dict[int, int]] | None = None  # a round's first call, and its places
        self._places: dict[int, int] = {}  # how far the present round has come in each that covers it
        self._is_new = False  # it has an event that was not covered when it came
        self.strayed: set[str] = set()  # the modules whose graphs have declined a call in it
        # The first step lasts until a round repeats, or trains nothing that no earlier one did.
        self.is_in_first_step, self._has_repeated = True, False
        self._trained: set[weakref.ref[nn.Module]] = set()

    @property
    def events(self) -> Round:
        return tuple(entry.event for entry in self._entries)

    @property
    def recipes(self) -> list[Recipe | None]:
        return [entry.recipe for entry in self._entries]

    @property
    def calls_since_backward(self) -> int:
        """Those with a graph."""
        calls = itertools.takewhile(lambda event: type(event) is Call, reversed(self.events))
        return sum(call.has_graph for call in calls if isinstance(call, Call))

    @property
    def is_empty(self) -> bool:
        return not self._entries

    @property
    def is_covered(self) -> bool:
        return bool(self._places)

    def is_open(self) -> bool:
        """Say whether a graph of the present round still waits for its backward."""
        is_open = False
        for entry in self._entries:
            if entry.is_open and entry.token() is None:
                entry.is_open = False
                self._dropped.append(entry)
            is_open |= entry.is_open
        return is_open

    def take_over(self, others: Iterable[CallLog]) -> None:
        """Go on with the rounds that other logs are in."""
        for other in others:
            self._aside.update(other._aside)
            for entry in other._entries if other.is_open() else ():
                entry.number, entry.recipe = len(self._entries), None
                self._entries.append(entry)
                self._is_new = True

    def call(self, module: nn.Module, arguments: Any, look: Look, autocast: torch.dtype | None) -> bool:
        """Note a call before it runs. Say whether it is part of a round."""
        has_graph = torch.is_grad_enabled()
        if not self._entries:
            self._places, self._is_new = dict.fromkeys(range(len(self.rounds)), 0), False
            self.strayed = set()
            if not has_graph:  # a teacher's, or the start of an evaluation
                last = self._aside.get(weakref.ref(module))
                if last is None or (last.kind, last.shapes) != (look.kind, look.shapes):
                    self._aside[weakref.ref(module)] = lone_call(module, arguments, look, autocast)
                return False
            aside, self._aside = self._aside, {}
            for earlier in aside.values():
                if (other := earlier.module()) is not None and other not in module.modules():
                    self._match(earlier)
                    self._add(earlier)
        call = Call(weakref.ref(module), has_graph, autocast, look.kind, look.shapes)
        known = self._match(call)
        before = known.links if type(known) is Call else (None,) * len(look.tensors)
        with autograd.without_subclass_functions():
            pairs = zip(look.tensors, before, strict=False)
            links = tuple([self._link([t], link) if t.grad_fn else None for t, link in pairs])
        if type(known) is Call:
            self._add(known if links == known.links else replace(known, links=links))
        else:
            trained = tuple(parameter.requires_grad for parameter in module.parameters())
            self._add(replace(call, links=links, arguments=Sketch(arguments), trained=trained))
        self._entries[-1].tensors = [*map(weakref.ref, look.tensors)]
        return True

    def remember_call(self) -> bool:
        """Keep the round's first call for `call_again`. Say whether a known round has it."""
        event = self._entries[0].event
        is_known = self.is_covered and type(event) is Call and not any(event.links)
        self._again = (event, self._places) if is_known else None
        return is_known

    def call_again(self, look: Look) -> bool:
        """Start a round with a call like the remembered one, unless earlier code has a part in it."""
        if self._again is None or self._aside or any([tensor.requires_grad for tensor in look.tensors]):  # noqa: C419
            return False
        event, self._places = self._again
        entry = _Entry(event, 0)
        entry.tensors = [*map(weakref.ref, look.tensors)]
        self._entries, self._dropped, self._is_new, self.strayed = [entry], [], False, set()
        return True

    def runs_under(self, recipe: Recipe) -> None:
        self._entries[-1].recipe = recipe

    def returned(self, result: Any) -> None:
        """Mark the results of the last event, so that later graphs show where they start."""
        entry = self._entries[-1]
        token = _Token(entry)
        entry.token = weakref.ref(token)
        with autograd.without_subclass_functions():
            tensors = {"": result} if type(result) is torch.Tensor else named_tensors(result, "", is_kv_cache)
            has_own_loss = any(tensor.requires_grad and not tensor.dim() for tensor in tensors.values())
            for name, whole, tensor in ((n, t, each) for n, t in tensors.items() for each in sources_of(t)):
                entry.tensors.append(weakref.ref(tensor))
                node: Any = tensor.grad_fn
                if node is not None and self._source(node, tensor.output_nr) is None:
                    node.metadata.setdefault(_MARK, {})[tensor.output_nr] = token, name
                    entry.is_open = True
                    entry.result = entry.result if has_own_loss else max(entry.result, _with_labels(whole))

    def failed(self) -> None:
        self._entries.pop()
        self._places = {}

    def backward(self, roots: Sequence[Any], keeps: bool, creates: bool, accumulates: bool) -> bool:
        """Note a backward before it runs. Say whether it reaches this round."""
        if not self.is_open():
            return False
        event = Backward(self._walk(roots)[0], keeps, creates, accumulates)
        if not event.loss.sources:
            return False
        places, known = self._places, None if self._is_new else self._match(event)
        if type(known) is Backward:
            event = replace(event, loss=known.loss._replace(sources=event.loss.sources))
        else:
            event, self._places = replace(event, loss=self._link(roots, None, is_loss=True)), places
            self._match(event)
        self._add(event)
        pending, reached = [] if keeps else [len(self._entries) - 1], []
        while pending:
            reached.append(at := pending.pop())
            earlier = self._entries[at].event
            links = earlier.links if isinstance(earlier, Call) else (earlier.loss,)
            for source in {at - ago for link in links if link for ago, _ in link.sources if ago <= at}:
                pending += [source] * self._entries[source].is_open
                self._entries[source].is_open = False
        done = (self._entries[at].event for at in reached)
        trained = {call.module for call in done if type(call) is Call and any(call.trained)}
        self.is_in_first_step = not self._has_repeated and (not self.rounds or not trained <= self._trained)
        self._trained |= trained
        return True

    def looks_plain(self, root: nn.Module | None, has_loss: bool) -> bool:
        """Say whether the present round is one call of `root`, and a loss that the planned one stands for."""
        return _is_plain(self.events, root, *((math.inf,) * 2 if has_loss else self._entries[0].result))

    def give_up(self) -> None:
        """End a round that is not going to be finished, and learn what it has shown."""
        events, self._entries, self._dropped, self._places, self.is_plain = self.events, [], [], {}, False
        self.learn([events])

    def finish(self, root: nn.Module | None, has_loss: bool) -> bool:
        """End the round, if it is over. Say whether it was a new one. A plain one calls `root`."""
        if not self._entries:
            return False
        entries, is_open = self._entries, self.is_open()
        if Backward not in [type(entry.event) for entry in entries]:  # graphs that nobody uses
            if not is_open:
                entries.clear()
                return False
            first = next((at for at, entry in enumerate(entries) if entry.is_open), len(entries))
            if first and any(entry.token is not None and entry in self._dropped for entry in entries[:first]):
                del entries[:first]
            return False
        if is_open and not self._repeats():
            return False
        is_known = self.is_covered and not self._is_new
        self._has_repeated |= is_known
        self.is_plain &= is_known or self.looks_plain(root, has_loss)
        events, self._entries, self._dropped = self.events, [], []
        if is_known:
            return False
        return self.learn([events])

    def foresee(self, grows: bool, roomy: Shapes | None = None) -> bool:
        """Add the rounds that the present one may turn out to be. Say whether any starts as it does.

        With `roomy`, they are as if its last call had these shapes.
        """
        events = self.events
        found = [each for known in self.rounds if (each := continued(events, known, grows))]
        if roomy is not None and isinstance(last := events[-1], Call):
            found = [resized(each, last.shapes, roomy) for each in found]
        self.learn(found)
        self._places = {
            at: len(events) for at, known in enumerate(self.rounds) if any(known is each for each in found)
        }
        return bool(found)

    def learn(self, rounds: Iterable[Round]) -> bool:
        before = self.rounds
        for new in rounds:
            if not any(is_part_of(new, known, self.resizes) for known in self.rounds):
                rest = (known for known in self.rounds if not is_part_of(known, new, self.resizes))
                self.rounds = (*rest, new)[-_MOST_ROUNDS:]
        return self.rounds is not before

    def unlearn(self, rounds: tuple[Round, ...]) -> None:
        self.rounds, self._places = rounds, {}

    def _match(self, event: Event) -> Event | None:
        places = ((i, place_of(event, self.rounds[i], at, self.resizes)) for i, at in self._places.items())
        self._places = {index: at + 1 for index, at in places if at is not None}
        self._is_new |= not self._places
        return next((self.rounds[index][at - 1] for index, at in self._places.items()), None)

    def _add(self, event: Event) -> None:
        number = self._entries[-1].number + 1 if self._entries else 0
        dropped = tuple(number - entry.number for entry in self._dropped if entry in self._entries)
        self._entries.append(
            _Entry(event if dropped == event.dropped else replace(event, dropped=dropped), number)
        )
        self._dropped = []

    def _repeats(self) -> bool:
        """A loop that always holds some graph has come round when its calls up to a backward do."""
        parts: list[list[Any]] = [[]]
        for event in self.events:
            if isinstance(event, Call):
                parts[-1].append(event.module)
            elif not event.keeps_graph:
                parts.append([])
        return not parts.pop() and bool(parts) and bool(parts[-1]) and parts[-1] in parts[:-1]

    def _source(self, node: Any, position: int) -> tuple[int, str] | None:
        token, name = node.metadata.get(_MARK, {}).get(position, (None, ""))
        entry = token and token.entry()
        return (self._entries[-1].number + 1 - entry.number, name) if entry in self._entries else None

    def _link(self, roots: Sequence[Any], known: Link | None, is_loss: bool = False) -> Link:
        """Measure the loop's own code behind the roots, unless a `known` link has as much of it."""
        link, edges, nodes, ends = self._walk(roots)
        if known is not None and link.is_within(known):
            return known._replace(sources=link.sources)
        tensors = (
            tensor for entry in self._entries for each in entry.tensors if (tensor := each()) is not None
        )
        dense = (
            t for t in tensors if type(t) is torch.Tensor and t.layout is torch.strided and not t.is_nested
        )
        return own_code.measured(link, edges, nodes, ends, dense, is_loss) if link.nodes else link

    def _walk(self, roots: Sequence[Any]) -> tuple[Link, list[Any], set[Any], set[Any]]:
        """Walk back to the results of earlier events. The graphs inside the calls are not visited."""
        roots = [root for root in roots if getattr(root, "requires_grad", True)]
        edges = list(zip(root_nodes(roots), (root.output_nr for root in roots), strict=True))
        sources: dict[tuple[int, str] | None, None] = {}
        pending, nodes, ends, largest = list(edges), set(), set(), 0
        while pending:
            node, position = pending.pop()
            if node is None or node in nodes or not node.next_functions:
                continue
            if _MARK in node.metadata:
                sources[self._source(node, position)] = None
                ends.add((node, position))
                continue
            nodes.add(node)
            pending += node.next_functions
            largest = max(
                largest, sum([math.prod(s) * dtype.itemsize for s, dtype in autograd.result_forms(node)])
            )
        link = Link(
            tuple(filter(None, sources)), frozenset(map(type, nodes)), len(nodes), largest_bytes=largest
        )
        return link, edges, nodes, ends


def lone_call(module: nn.Module, arguments: Any, look: Look, autocast: torch.dtype | None) -> Call:
    """Return a call without a graph, outside any round."""
    none = (None,) * len(look.tensors)
    return Call(weakref.ref(module), False, autocast, look.kind, look.shapes, none, (), Sketch(arguments))


def _with_labels(logits: torch.Tensor) -> tuple[int, int]:
    """Return the bytes of a result, and of the labels that the assumed cross-entropy has for it."""
    classes = 1 if logits.dim() < 2 or logits.is_nested else logits.size(-1 if logits.dim() == 3 else 1)
    size = 0 if type(logits) is DeferredLogits else logits.numel() * logits.element_size()
    return size, torch.int64.itemsize * logits.numel() // max(classes, 1)


def _is_plain(events: Round, root: nn.Module | None, result_bytes: float, label_bytes: float) -> bool:
    """Cross-entropy holds its labels, and saves as much as the result. Its backward takes two more."""
    match events:
        case (Call() as call, Backward(loss=loss, creates_graph=False)) if call.module() is root:
            before = sum(link.saved_bytes for link in call.links if link)
            held = before + loss.held_bytes - label_bytes
            if loss.is_chunked_cross_entropy and held + loss.saved_bytes <= own_code.SCALARS:
                return True
            at_once = held + loss.saved_bytes + max(loss.temporary_bytes, 2 * loss.largest_bytes)
            return max(held, at_once - 3 * result_bytes) <= own_code.SCALARS
    return False
