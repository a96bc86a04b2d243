"""Observe a few blocks of a stack. The others take the verdicts on a call that they are proven to be like."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxmem.capture.blocks import find_blocks
from fxmem.capture.repeats.calls import Call, Group
from fxmem.capture.repeats.likeness import Likeness, Unlike, Unread
from fxmem.capture.repeats.stacks import Repeats
from fxmem.graph import Storage
from fxmem.rewrite.legality.call_tree import Event, Observer, unprofiled
from fxmem.rewrite.legality.hazards import Hazards
from fxmem.rewrite.state.arg_spec import leaves


class AlikeBlocks(Repeats):
    """Copies forward passes under an observer. `Unlike` says that every block has to be observed."""

    _MODES = 2

    def __init__(self, observer: Observer, model: nn.Module, stacks: list[list[nn.Module]]) -> None:
        self._observer = observer
        self._blocks = set(map(model.get_submodule, find_blocks(model)))  # no graph looks into these
        self._calls: dict[Group, list[tuple[Event, list[Storage]]]] = {}  # the first was run
        super().__init__(observer.run.recorder, None, model, stacks)

    def check(self, hazards: Hazards) -> None:
        """Raise unless the verdicts on each group's first call hold for its copies."""
        for group, calls in self._calls.items():
            if group.has_copies and len({event.has_a_spoiler() for event, _ in calls}) > 1:
                raise Unlike("only some blocks have an effect")
            if group.has_copies and not all(hazards.spares(*call) for call in calls):
                raise Unlike("a block's tensor is written later, or is part of the logits")

    def _may_follow(self, block: nn.Module) -> bool:
        return block in self._blocks and self._observer.current.target is block and super()._may_follow(block)

    def _call(self, block: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            before = sys.getprofile()
            if watch is None:
                return run(*args, **kwargs)
            sys.setprofile(watch)
            try:
                return run(*args, **kwargs)
            finally:
                sys.setprofile(before)

        with unprofiled() as watch:
            return super()._call(block, watched, *args, **kwargs)

    def _run(self, block: nn.Module, call: Call, *rest: Any) -> Any:  # type: ignore[override]
        event = self._observer.current
        result = super()._run(block, call, *rest)
        if Unread in map(type, leaves([(each.arguments, each.result) for each in event.walk()])):
            raise Unlike("a block passes on its number or its name")
        self._calls.setdefault(call.group, []).append((event, call.storages))
        return result

    def _copy(self, block: nn.Module, call: Call, like: Likeness, backward: Any = None) -> Any:
        """No verdict depends on a backward, so a user's step gets one that only hands on a gradient."""
        event, calls = self._observer.current, self._calls[call.group]
        given = next((each for each in like.tensors[: like.arguments] if each.requires_grad), None)
        result = super()._copy(block, call, like, lambda _: torch.empty_like(given))  # type: ignore[arg-type]
        event.like = calls[0][0]
        calls.append((event, call.storages))
        twins = dict(zip(event.like.target.modules(), block.modules(), strict=True))
        for inner in event.like.walk():
            self._observer.calls.setdefault(id(twins.get(inner.target, inner.target)), []).append(inner)
        return result

    def _finish(self, *_: Any) -> None:  # type: ignore[override]
        """The observer holds every tensor, so there are no releases to get right."""
