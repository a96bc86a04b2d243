"""A happens-before checker for CUDA streams, with vector clocks. It needs no race to occur.

`Log` takes down what the host queues. `races` then orders it as CUDA would: by each stream's own order and by
waits for events. It knows the caching allocator's rule too: a freed block goes to the next tensor of the
stream that allocated it, at once, unless `record_stream` has named other streams.
"""

import contextlib
import itertools
import sys
import weakref
from collections import Counter, defaultdict
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from fxmem._torch.rewrite import DispatchMode
from fxmem.rewrite.techniques import transfers


def _name(stream):
    return stream.device_index, stream.stream_id


def _site():
    """Return the line of `transfers` that is running, and whether that is in backward."""
    frame = sys._getframe()
    while frame is not None and frame.f_code.co_filename != transfers.__file__:
        frame = frame.f_back
    return frame and (frame.f_lineno, torch._C._current_graph_task_id() != -1)


class Log(DispatchMode):
    """Entries are (kind, stream, event or storage, detail)."""

    def __init__(self):
        super().__init__()
        self.entries, self._storages, self._numbers = [], {}, itertools.count()

    def _storage(self, tensor, stream):
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            home = stream or (tensor.is_cuda and _name(torch.cuda.default_stream(tensor.device)))
            self._storages[id(storage)] = next(self._numbers)
            weakref.finalize(storage, self._freed, id(storage), home or None)
        return self._storages[id(storage)]

    def _freed(self, key, stream):
        number = self._storages.pop(key)
        if stream is not None:  # the pinned allocator waits for a page's copies by itself
            self.entries.append(("free", stream, number, None))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        if device is not None and not op.is_view:
            stream = _name(torch.cuda.current_stream(device))
            # An operation in place returns what it writes to. `empty` stands for the memory's last owner.
            written = set(map(id, tree_leaves(result)))
            given = set(map(id, tree_leaves((args, kwargs))))
            for tensor in tensors:
                kind = "write" if id(tensor) in written else "read"
                storage = self._storage(tensor, None if id(tensor) in given else stream)
                self.entries.append((kind, stream, storage, op.__name__))
        return result

    @contextlib.contextmanager
    def taken(self):
        def watch(owner, name, entry):
            real = getattr(owner, name)

            def watched(subject, stream):
                self.entries.append((name, _name(stream), entry(subject, stream), _site()))
                with torch._C._DisableTorchDispatch():
                    return real(subject, stream)

            return mock.patch.object(owner, name, watched)

        with (
            watch(torch.cuda.Event, "record", lambda event, _: event),
            watch(torch.cuda.Event, "wait", lambda event, _: event),  # `wait_stream` and `wait_event` call it
            watch(torch.Tensor, "record_stream", lambda tensor, _: self._storage(tensor, None)),
            self,
        ):
            yield self


def races(entries, side, without=None):
    """Return the unordered uses of the storages that the stream `side` touches, if a site did nothing."""
    clocks, events = defaultdict(Counter), {}
    uses, recorded, found = defaultdict(dict), defaultdict(list), []
    shared = {entry[2] for entry in entries if entry[0] in ("read", "write") and entry[1] == _name(side)}
    for kind, stream, subject, detail in entries:
        clock = clocks[stream]
        if kind == "record":
            events[subject] = clock.copy()
        elif kind in ("wait", "record_stream"):
            if without is not None and detail == without:
                continue
            if kind == "wait":
                clock |= events[subject]
            else:
                recorded[subject].append(stream)
        elif subject in shared:
            clock[stream] += 1
            for other in recorded[subject] if kind == "free" else ():
                clock = clock | clocks[other]
            found += [
                f"{kind} by {detail} against {earlier} by {what}"
                for (other, earlier), (time, what) in uses[subject].items()
                if time > clock[other] and not kind == earlier == "read"
            ]
            uses[subject][stream, kind] = clock[stream], detail
    return found


def matmuls_beside_copies(entries, side):
    """Return, for each transfer, how many matmuls are queued between its start and the first wait for it."""
    counts, running = {}, set()
    for kind, stream, subject, detail in entries:
        if kind == "record" and stream == _name(side):
            counts[subject] = 0
            running.add(subject)
        elif kind == "wait":
            running.discard(subject)
        elif kind == "write" and "mm" in detail:
            counts.update({event: counts[event] + 1 for event in running})
    return list(counts.values())
