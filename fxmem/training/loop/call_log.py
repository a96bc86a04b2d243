"""Note a loop's events as they happen, and say whether a known round covers them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fxmem._torch import autograd, dispatch
from fxmem._utils.pytree import is_kv_cache, named_tensors
from fxmem.training.loop.calls import Look, Sketch
from fxmem.training.loop.rounds import Backward, Call, Event, Link, Round, continued, is_part_of, place_of
from fxmem.training.optimizer.backward_roots import root_nodes

_MARK = "fxmem"  # in the metadata of a result's autograd node
_MOST_ROUNDS = 8  # a plan is proven on all of them, one after another
_SCALARS = 1024  # bytes; what weighting a few losses saves for backward
# An element-wise backward holds a gradient, its result and one temporary. Cross-entropy's has no temporary,
# and frees its saved log-softmax for those that follow.
_TEMPORARIES = 3


class _Entry:
    """An event of the present round. Its graph is alive for as long as a node holds its `token`."""

    __slots__ = ("__weakref__", "event", "is_open", "number", "result_bytes", "token")

    def __init__(self, event: Event, number: int) -> None:
        self.event, self.number, self.is_open, self.result_bytes = event, number, False, 0
        self.token: Any = None


class _Token:
    __slots__ = ("__weakref__", "entry")

    def __init__(self, entry: _Entry) -> None:
        self.entry = weakref.ref(entry)


class CallLog:
    """`rounds` are the costliest seen. It holds no tensor, no graph and no module."""

    __slots__ = (
        *("_aside", "_dropped", "_entries", "_is_new", "_places"),
        *("is_plain", "resizes", "rounds"),
    )

    def __init__(self) -> None:
        self.rounds: tuple[Round, ...] = ()
        self.is_plain = True  # each round was one call, and a loss that the assumed one stands for
        self.resizes = False
        self._entries: list[_Entry] = []
        self._aside: dict[weakref.ref[nn.Module], Call] = {}  # the last call without a graph, between rounds
        self._dropped: list[_Entry] = []
        self._places: dict[int, int] = {}  # how far the present round has come in each that covers it
        self._is_new = False  # it has an event that was not covered when it came

    @property
    def events(self) -> Round:
        return tuple(entry.event for entry in self._entries)

    @property
    def is_covered(self) -> bool:
        return bool(self._places)

    def is_open(self) -> bool:
        """Say whether a graph of the present round still waits for its backward."""
        for entry in self._entries:
            if entry.is_open and entry.token() is None:
                entry.is_open = False
                self._dropped.append(entry)
        return any(entry.is_open for entry in self._entries)

    def take_over(self, others: Iterable[CallLog]) -> None:
        """Go on with the rounds that other logs are in."""
        for other in others:
            self._aside.update(other._aside)
            for entry in other._entries if other.is_open() else ():
                entry.number = len(self._entries)
                self._entries.append(entry)
                self._is_new = True

    def call(self, module: nn.Module, arguments: Any, look: Look, autocast: torch.dtype | None) -> bool:
        """Note a call before it runs. Say whether it is part of a round."""
        call = Call(weakref.ref(module), torch.is_grad_enabled(), autocast, look.kind, look.shapes)
        if not self._entries:
            self._places, self._is_new = dict.fromkeys(range(len(self.rounds)), 0), False
            if not call.has_graph:  # a teacher's, or the start of an evaluation
                last = self._aside.get(call.module)
                if last is None or (last.kind, last.shapes) != (call.kind, call.shapes):
                    none = (None,) * len(look.tensors)
                    self._aside[call.module] = replace(call, links=none, arguments=Sketch(arguments))
                return False
            aside, self._aside = self._aside, {}
            for earlier in aside.values():
                if (other := earlier.module()) is not None and other not in module.modules():
                    self._match(earlier)
                    self._add(earlier)
        known = self._match(call)
        with autograd.without_subclass_functions():
            links = tuple(self._link([t]) if t.grad_fn else None for t in look.tensors)
        if type(known) is Call:
            self._add(replace(known, links=links))
        else:
            trained = tuple(parameter.requires_grad for parameter in module.parameters())
            self._add(replace(call, links=links, arguments=Sketch(arguments), trained=trained))
        return True

    def returned(self, result: Any) -> None:
        """Mark the results of the last event, so that later graphs show where they start."""
        entry = self._entries[-1]
        token = _Token(entry)
        entry.token = weakref.ref(token)
        with autograd.without_subclass_functions():
            tensors = named_tensors(result, "", is_kv_cache)
            has_own_loss = any(tensor.requires_grad and not tensor.dim() for tensor in tensors.values())
            for name, tensor in tensors.items():
                node: Any = tensor.grad_fn
                if node is not None and self._source(node, tensor.output_nr) is None:
                    node.metadata.setdefault(_MARK, {})[tensor.output_nr] = token, name
                    entry.is_open = True
                    entry.result_bytes += 0 if has_own_loss else tensor.numel() * tensor.element_size()

    def failed(self) -> None:
        self._entries.pop()
        self._places = {}

    def backward(self, roots: Sequence[Any], keeps: bool, creates: bool, accumulates: bool) -> bool:
        """Note a backward before it runs. Say whether it reaches this round."""
        if not self.is_open():
            return False
        event = Backward(
            self._link(roots, measures=self._is_new, is_loss=self._is_new), keeps, creates, accumulates
        )
        if not event.loss.sources:
            return False
        was_new, known = self._is_new, self._match(event)
        if not was_new and type(known) is Backward:
            event = replace(event, loss=known.loss._replace(sources=event.loss.sources))
        elif not was_new:
            event = replace(event, loss=self._link(roots, is_loss=True))
        self._add(event)
        pending = [] if keeps else [len(self._entries) - 1]
        while pending:
            at = pending.pop()
            earlier = self._entries[at].event
            links = earlier.links if isinstance(earlier, Call) else (earlier.loss,)
            for source in {at - ago for link in links if link for ago, _ in link.sources if ago <= at}:
                pending += [source] * self._entries[source].is_open
                self._entries[source].is_open = False
        return True

    def finish(self, root: nn.Module | None, has_loss: bool) -> bool:
        """End the round, if it is over. Say whether it was a new one. A plain one calls `root`."""
        entries, is_open = self._entries, self.is_open()
        if not any(type(entry.event) is Backward for entry in entries):  # graphs that nobody uses
            first = next((at for at, entry in enumerate(entries) if entry.is_open), len(entries))
            if first and any(entry.token is not None and entry in self._dropped for entry in entries[:first]):
                del entries[:first]
            elif not is_open:
                entries.clear()
            return False
        if is_open and not self._repeats():
            return False
        events, self._entries, self._dropped = self.events, [], []
        if self.is_covered and not self._is_new:
            return False
        self.is_plain &= _is_plain(events, root, math.inf if has_loss else entries[0].result_bytes)
        return self.learn([events])

    def foresee(self, grows: bool) -> bool:
        """Add the rounds that the present one may turn out to be. Say whether any starts as it does."""
        events = self.events
        found = [each for known in self.rounds if (each := continued(events, known, grows))]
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
        self._entries.append(_Entry(replace(event, dropped=dropped), number))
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

    def _link(self, roots: Sequence[Any], measures: bool = True, is_loss: bool = False) -> Link:
        """Walk back to the results of earlier events. The graphs inside the calls are not visited."""
        roots = [root for root in roots if getattr(root, "requires_grad", True)]
        pending = list(zip(root_nodes(roots), (root.output_nr for root in roots), strict=True))
        sources: dict[tuple[int, str] | None, None] = {}
        seen, saved, largest, softmax = set(), {}, 0, 0
        while pending:
            node, position = pending.pop()
            if node is None or node in seen or not node.next_functions:
                continue
            if _MARK in node.metadata:
                sources[self._source(node, position)] = None
                continue
            seen.add(node)
            pending += node.next_functions
            if measures:
                size = autograd.gradient_bytes(node)
                largest, softmax = max(largest, size), max(softmax, size * ("LogSoftmax" in node.name()))
                for tensor in autograd.saved_by(node):
                    if tensor.grad_fn is None or _MARK not in tensor.grad_fn.metadata:  # type: ignore[operator]
                        saved[dispatch.storage_id(tensor)] = tensor.untyped_storage().nbytes()
        alive = autograd.live_results(seen) if is_loss and largest > _SCALARS else []
        held = {dispatch.storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in alive}
        rest = sum(size for key, size in saved.items() if key not in held)
        sizes = rest, largest, sum(held.values()), _TEMPORARIES * largest - softmax
        return Link(tuple(filter(None, sources)), len(seen), *sizes)


def _is_plain(events: Round, root: nn.Module | None, result_bytes: float) -> bool:
    """Cross-entropy saves as much as the result, and its labels. Its backward takes two more."""
    match events:
        case (Call() as call, Backward(creates_graph=False) as backward) if call.module() is root:
            saved = sum(link.saved_bytes + link.held_bytes for link in (*call.links, backward.loss) if link)
            at_once = saved + backward.loss.temporary_bytes
            return max(saved / 1.5, backward.loss.largest_bytes, at_once / 3.5) <= result_bytes + _SCALARS
    return False
