"""Look into a step. fxmem puts back the lists that a step reaches, so a test cannot collect in one."""

import queue
from collections.abc import Sequence


class Spy(Sequence):
    """A list that only grows, and whose entries outlast an analysis."""

    def __init__(self):
        self._entries = queue.SimpleQueue()

    def append(self, entry):
        self._entries.put(entry)

    def __len__(self):
        return self._entries.qsize()

    def __getitem__(self, index):
        entries = [self._entries.get() for _ in range(len(self))]
        for entry in entries:
            self.append(entry)
        return entries[index]

    def __eq__(self, other):
        return self[:] == other

    def __repr__(self):
        return repr(self[:])
