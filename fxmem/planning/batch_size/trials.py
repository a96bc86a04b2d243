"""One step at the sizes that a search tries: captured, or extended from the captures nearby."""

from __future__ import annotations

from collections.abc import Callable

from fxmem.analysis import Prediction
from fxmem.errors import CaptureError
from fxmem.planning.batch_size.extension import Outline, outline_at, outline_of, resized

_REACH = 2  # times a captured size; further away, kernels have mostly changed
_MOST_MISSES = 2  # of captures that differ from their extension; after them every size is captured


class Trials:
    """`whole_run` adds to an extended steady step what `analyse` adds to a captured one."""

    def __init__(
        self, analyse: Callable[[int], Prediction], whole_run: Callable[[Prediction, int], Prediction]
    ) -> None:
        self._analyse, self._whole_run = analyse, whole_run
        self.predictions: dict[int, Prediction] = {}
        self.errors: dict[int, CaptureError] = {}  # sizes at which the step itself fails
        self.extended: set[int] = set()  # the sizes that were not captured
        self.is_borne_out = False  # the last capture of an extended size had exactly its bytes
        self._outlines: dict[int, Outline] = {}
        self._misses = 0

    def capture(self, size: int) -> None:
        expected = self.forget(size) if size in self.extended else None
        if size not in self.predictions and size not in self.errors:
            try:
                self.predictions[size] = self._analyse(size)
            except CaptureError as error:
                self.errors[size] = error
        if expected is not None:
            self.is_borne_out = size in self.predictions and self._outline(size) == expected
            if not self.is_borne_out:
                self._misses += 1
                for other in list(self.extended):
                    self.forget(other)

    def extend(self, size: int) -> bool:
        """Add the step at `size` from the nearest captures, and say whether that worked."""
        ratios = {n: max(n / size, size / n) for n in self.predictions if n not in self.extended}
        nearest = sorted(ratios, key=ratios.__getitem__)[:3]
        if len(nearest) < 2 or ratios[nearest[0]] > _REACH or self._misses >= _MOST_MISSES or self.errors:
            return False
        if outline := outline_at(size, {n: self._outline(n) for n in nearest}):
            self.predictions[size] = self._whole_run(resized(self.predictions[nearest[0]], outline), size)
            self._outlines[size] = outline
            self.extended.add(size)
        return bool(outline)

    def forget(self, size: int) -> Outline:
        self.extended.remove(size)
        del self.predictions[size]
        return self._outlines.pop(size)

    def _outline(self, size: int) -> Outline:
        if size not in self._outlines:
            self._outlines[size] = outline_of(self.predictions[size])
        return self._outlines[size]
