"""How many rows of logits a chunked loss makes at once."""

from __future__ import annotations

from dataclasses import replace

from fxmem.planning.pareto import Estimate, ParetoFrontier
from fxmem.recipes import ChunkedLoss

# Each chunk reads the head's weight and updates its gradient, so few rows are slow. Past the upper figure
# that traffic no longer shows beside the products on any card in the catalogue.
_FEWEST_ROWS, _MOST_ROWS = 128, 2048
_MOST_CHUNKS = 64
_BYTES_PER_LOGIT = 12  # the logits, and what a cast and soft-capping keep of them, at worst in float32


def smallest_chunks(loss: ChunkedLoss | None, rows: int) -> ChunkedLoss | None:
    """Return the loss with which regions are planned."""
    if loss is None:
        return None
    size = _FEWEST_ROWS
    while size < _MOST_ROWS and size * _MOST_CHUNKS < rows:
        size *= 2
    return replace(loss, chunk_rows=size)


def roomiest_chunks(
    loss: ChunkedLoss | None, frontier: ParetoFrontier, estimate: Estimate
) -> ChunkedLoss | None:
    """Return the loss with the largest chunks that leave the estimate's peak as it is."""
    if loss is None:
        return None
    simulator = frontier.simulator
    chunk = (loss.chunk_rows, loss.classes)
    times = [time for storage, time in simulator.born.items() if storage.value.shape == chunk]
    if not times:  # one chunk holds all rows
        return loss
    effects = frontier.effects(estimate.regions)
    during = simulator.peak(effects, simulator.changes(effects), [(min(times), max(times) + 1)])
    spare_rows = (estimate.peak - during) // (_BYTES_PER_LOGIT * loss.classes)
    size = loss.chunk_rows
    while size < _MOST_ROWS and 2 * size <= loss.chunk_rows + spare_rows:
        size *= 2
    return replace(loss, chunk_rows=size)
