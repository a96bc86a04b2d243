"""Which stretches of an observed forward pass can be recomputed in backward."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from fxmem.analysis.logits import Projection
from fxmem.capture.context import CaptureContext
from fxmem.graph import Category, Phase, Storage
from fxmem.rewrite.legality.call_tree import Event, Exposure
from fxmem.rewrite.state.arg_spec import tensors_in
from fxmem.rewrite.state.snapshots import is_small

Step = tuple[Sequence[Event], Iterable[torch.Tensor]]  # what one node runs, and the tensors that it takes


class Hazards:
    """A region cannot be recomputed if something that it reads from before its start is overwritten in it or
    after it. Small buffers are the exception: a region copies them. A write that autograd does not count
    rules out every region that has touched the storage by then, since it may change a saved tensor."""

    def __init__(
        self,
        run: CaptureContext,
        model: nn.Module,
        chunked: Sequence[Projection] = (),
        exposures: Sequence[Exposure] = (),
    ) -> None:
        self._run, self._chunked = run, chunked
        self._born: dict[Storage, int] = {}
        self._last_write: dict[Storage, int] = {}
        after_backward = False
        for index, operation in enumerate(run.operations):
            if operation.target is not None:
                for storage in operation.allocates:
                    self._born[storage] = index
            after_backward |= operation.phase is Phase.BACKWARD
            if operation.phase in (Phase.FORWARD, Phase.LOSS):
                # A step that is itself a module's call, as Lightning's is, updates weights in "forward".
                self._last_write.update(
                    (storage, index)
                    for storage in operation.writes
                    if not (after_backward and storage.category is Category.PARAMETERS)
                )
        self._copied = {
            run.storage_of(tensor)
            for module in model.modules()
            for tensor in (*module.buffers(recurse=False), *vars(module).values())
            if isinstance(tensor, torch.Tensor) and not tensor.requires_grad and is_small(tensor)
        }
        phases = [operation.phase for operation in run.operations]
        backward = phases.index(Phase.BACKWARD) if Phase.BACKWARD in phases else len(phases) + 1
        self._bypassed: dict[Storage, int] = {}  # the last position at which each may be so written
        for position, storage, is_recorded in exposures:
            written = self._last_write.get(storage, -1) if is_recorded else position
            if position <= written < backward and storage not in self._copied:
                self._bypassed[storage] = written

    def allows_call(self, call: Event) -> bool:
        return self.limits(call.start, [([call], tensors_in(call.arguments))]) == [1]

    def spares(self, call: Event, storages: Iterable[Storage]) -> bool:
        """Do the verdicts inside a call, which deals with these storages, depend on nothing outside it?"""
        if self._bypassed or self._touches_logits(call.start, call.stop, tensors_in(call.arguments)):
            return False
        return all(self._last_write.get(storage, -1) < call.stop for storage in storages)

    def allows_offload(self, call: Event) -> bool:
        """Nothing runs twice, so values, effects and caches do not matter. Uncounted writes do."""
        stretch = call.start, call.stop, list(tensors_in(call.arguments))
        return not (self._is_bypassed(*stretch) or self._touches_logits(*stretch))

    def limits(self, position: int, steps: Sequence[Step]) -> list[int]:
        """Return, for each step, the largest stop of a region that starts there."""
        starts, spans = [], []
        for events, tensors in steps:
            starts.append(position)
            stop = events[-1].stop if events else position
            tensors = list(tensors)
            spoiled = any(map(_spoils, events)) or self._touches_logits(position, stop, tensors)
            spoiled = spoiled or self._is_bypassed(position, stop, tensors)
            spans.append(None if spoiled else self._overwritten(position, stop, tensors))
            position = stop
        limits = [len(steps)] * len(steps)
        for index in reversed(range(len(steps))):
            overwritten = spans[index]
            if overwritten is None:
                limits[: index + 1] = [index] * (index + 1)
                continue
            for born, written in overwritten:
                for start in range(index, -1, -1):
                    if starts[start] <= born:
                        break
                    if starts[start] <= written:
                        limits[start] = index
        return limits

    def _is_bypassed(self, start: int, stop: int, tensors: Sequence[torch.Tensor]) -> bool:
        if not self._bypassed:
            return False
        touched = {
            s
            for operation in self._run.operations[start:stop]
            for s in (*operation.reads, *operation.allocates)
        }
        touched.update(map(self._run.storage_of, tensors))
        return any(self._bypassed.get(storage, -1) >= start for storage in touched)

    def _touches_logits(self, start: int, stop: int, tensors: Sequence[torch.Tensor]) -> bool:
        """A region anywhere between a head and its chunked loss would make all the logits."""
        return any(
            (start <= found.loss and stop > found.matmuls[0])
            or any(self._run.storage_of(tensor) in found.logits for tensor in tensors)
            for found in self._chunked
        )

    def _overwritten(self, start: int, stop: int, tensors: Iterable[torch.Tensor]) -> list[tuple[int, int]]:
        """Return the birth and the last write of each storage that these operations read."""
        last_write = self._last_write
        if not last_write:
            return []
        read = {storage for operation in self._run.operations[start:stop] for storage in operation.reads}
        read -= self._copied
        # A copy stands in for a buffer only in its module's attributes, not as a region's input.
        read.update(map(self._run.storage_of, tensors))
        return [
            (self._born.get(storage, -1), last_write[storage]) for storage in read if storage in last_write
        ]


def _spoils(event: Event) -> bool:
    return event.guesses or event.has_a_spoiler()
