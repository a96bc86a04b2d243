"""Find the largest batch that a dataset and its collator can give, and leave both as they were."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fxmem._utils.pytree import named_tensors
from fxmem.capture.sandbox.process_state import explained, isolated
from fxmem.capture.sandbox.swap import Sandbox
from fxmem.errors import CaptureError, InputError

Collate = Callable[[list[Any]], Any]

_SECONDS = 2.0  # for reading rows one by one
_STREAMED_ROWS, _STREAMED_ELEMENTS = 1000, 2**26  # a stream's rows have to be kept
_ARROW_ROWS = 5_000_000  # whose lengths are read from the table's offsets
_LONGEST = 32  # rows that are kept, at least, to make batches of other sizes
_CORE = 3  # rows of a batch that are searched for; the others are the longest
_MOST_COLUMNS = 8  # whose pairs are looked at
_GROWING = ("input_ids", "chosen_ids", "rejected_ids")


class Rows:
    """The longest rows of a dataset, and some shorter ones."""

    __slots__ = ("batch_size", "is_complete", "rows", "seen")  # no sandbox or copy looks inside

    def __init__(self, dataset: Any, batch_size: int) -> None:
        self.batch_size = batch_size
        datasets = sys.modules.get("datasets")
        # These can be read again and again, and may do so over a network, which a sandbox refuses.
        is_theirs = datasets and isinstance(dataset, datasets.Dataset | datasets.IterableDataset)
        with _undone(None if is_theirs else dataset) as protected:
            dataset = copy.copy(dataset) if is_theirs else protected
            if is_theirs and hasattr(dataset, "data") and dataset.format["type"] != "custom":
                sizes, row_at, self.is_complete = _read_table(dataset)
            elif isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__getitem__"):
                sizes, row_at, self.is_complete = _read_stream(dataset)
            else:
                sizes, row_at, self.is_complete = _read_indexed(dataset)
            self.seen = len(sizes)
            if not self.seen:
                raise InputError("The training data is empty.")
            self.rows = [row_at(index) for index in _candidates(sizes, max(batch_size, _LONGEST))]

    def longest_batch(self, collate: Collate, size: int, length: int | None = None, cut: bool = True) -> Any:
        """Return the batch of `size` rows with the most elements, with padding in it if the data has any.

        With a `length`, each row's tokens are brought to it; unless they may be `cut`, only upwards.
        """
        rows = self.rows if length is None else [_with_length(row, length, cut) for row in self.rows]
        with _undone(collate) as collate:

            def elements(rows: list[Any]) -> int:
                return _elements(collate([copy.copy(row) for row in rows]))  # collators pop keys

            ranked = sorted(((elements([row]), row) for row in rows), key=lambda pair: -pair[0])
            order = [row for _, row in ranked]
            core = _widest(order, min(size, _CORE), elements)
            rest = [row for row in order if not any(row is other for other in core)]
            chosen = list(itertools.islice(itertools.cycle([*core, *rest][: _LONGEST + size]), size))
            most = elements(chosen)
            # Models skip the attention mask of a batch that has no padding.
            shorter = [row for count, row in ranked if count < ranked[0][0]]
            if (shorter or length is not None) and (tokens := _tokens_of(chosen[-1])) > 1:
                shorter.insert(0, _with_length(chosen[-1], tokens - 1, True))  # fused heads skip padding
            if size > 1 and len({elements([row]) for row in chosen}) == 1:
                others = ([*chosen[:-1], row] for row in shorter[:2] if elements([row]) < ranked[0][0])
                chosen = next((other for other in others if elements(other) == most), chosen)
            return collate([copy.copy(row) for row in chosen])

    def have_tokens(self) -> bool:
        return isinstance(self.rows[0], Mapping) and any(key in self.rows[0] for key in _GROWING)

    def note(self) -> list[str]:
        text = (
            f"The batch is the longest that {self.seen:,} rows of the data give; the others were not read. "
            "If they may be longer, pass the longest batch as the second argument."
        )
        return [] if self.is_complete else [text]


def rows_of(loader: Any) -> tuple[Rows, Collate | None]:
    """Return a loader's rows and its collator. With no collator the rows are whole batches."""
    if not isinstance(loader, DataLoader):
        return Rows(loader, 1), None
    if loader.batch_size is not None:
        return Rows(loader.dataset, loader.batch_size), loader.collate_fn
    alone = copy.copy(loader)
    vars(alone).update(num_workers=0, persistent_workers=False, pin_memory=False)
    return Rows(alone, 1), None


def only_row(rows: list[Any]) -> Any:
    return rows[0]


@contextlib.contextmanager
def _undone(root: Any) -> Iterator[Any]:
    """Undo what reading does to random generators, files and all that `root` leads to."""
    sandbox = Sandbox(lambda tensor, _: tensor)
    try:
        with isolated(), torch.random.fork_rng(devices=[]), explained():
            try:
                yield None if root is None else sandbox.protect(root)[0]
            finally:
                sandbox.restore()
    except CaptureError as error:
        raise CaptureError(
            f"The training data cannot be read. {error}\nPass the longest batch as the second argument."
        ) from error


_Read = tuple[torch.Tensor, Callable[[int], Any], bool]  # each row's sizes, the rows, and if those are all


def _read_table(dataset: Any) -> _Read:
    count, indices = min(len(dataset), _ARROW_ROWS), dataset._indices  # a shuffle or a selection
    chosen = None if indices is None else torch.tensor(indices.column(0)[:count].to_numpy().astype("int64"))
    stop = count if chosen is None or not count else int(chosen.max()) + 1
    columns = [dataset.data.column(name)[:stop].chunks for name in dataset.column_names]
    if not count or not columns:
        return torch.zeros(0, 0), dataset.__getitem__, True
    sizes = torch.stack([torch.cat([_arrow_sizes(part) for part in parts]) for parts in columns], 1)
    return sizes if chosen is None else sizes[chosen], dataset.__getitem__, count == len(dataset)


def _arrow_sizes(array: Any) -> torch.Tensor:
    import pyarrow
    import pyarrow.compute

    array, kinds = getattr(array, "storage", array), pyarrow.types
    if kinds.is_struct(array.type):
        return sum(map(_arrow_sizes, array.flatten()), torch.zeros(len(array), dtype=torch.long))
    if not _has_length(array.type):
        return torch.ones(len(array), dtype=torch.long)
    inner = getattr(array.type, "value_type", None)
    length = pyarrow.compute.binary_length if inner is None else pyarrow.compute.list_value_length
    lengths = torch.tensor(length(array).fill_null(0).to_numpy()).long()
    if inner is None or not (_has_length(inner) or kinds.is_struct(inner)):
        return lengths
    owners = torch.repeat_interleave(lengths)
    return torch.zeros_like(lengths).index_add_(0, owners, _arrow_sizes(array.flatten()))


def _has_length(kind: Any) -> bool:
    return str(kind).removeprefix("large_").startswith(("list", "fixed_size_list", "string", "binary"))


def _read_stream(dataset: Iterable[Any]) -> _Read:
    rows, sizes, elements, end = [], [], 0, math.inf
    for row in dataset:
        end = min(end, time.monotonic() + _SECONDS)  # opening a stream may take long
        rows.append(copy.copy(row))
        sizes.append(_sizes(row))
        elements += sum(sizes[-1])
        if len(rows) == _STREAMED_ROWS or elements > _STREAMED_ELEMENTS or time.monotonic() > end:
            return _table(sizes), rows.__getitem__, False
    return _table(sizes), rows.__getitem__, True


def _read_indexed(dataset: Any) -> _Read:
    count, end = len(dataset), time.monotonic() + _SECONDS
    sizes: list[list[int]] = []
    # The golden ratio spreads any number of first rows evenly, as data that is sorted by length needs.
    stride = next(s for s in itertools.count(int(count * 0.618) + 1) if math.gcd(s, count) <= 1)
    while len(sizes) < count and (len(sizes) < _LONGEST or time.monotonic() < end):
        sizes.append(_sizes(dataset[(len(sizes) * stride - 1) % count]))
    return _table(sizes), lambda index: dataset[(index * stride - 1) % count], len(sizes) == count


def _table(sizes: list[list[int]]) -> torch.Tensor:
    width = max(map(len, sizes), default=0)
    return torch.tensor([row + [0] * (width - len(row)) for row in sizes], dtype=torch.long)


def _sizes(row: Any) -> list[int]:
    is_record = isinstance(row, tuple) or (isinstance(row, list) and len(row) <= _MOST_COLUMNS)
    return [*map(_size, row.values() if isinstance(row, Mapping) else row if is_record else [row])]


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | tuple):
        return len(value) if value and isinstance(value[0], int | float) else sum(map(_size, value))
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    shape = getattr(value, "shape", None) or getattr(value, "size", None)  # an image has a size
    return math.prod(shape) if isinstance(shape, tuple) else 1


def _elements(batch: Any) -> int:
    return sum(tensor.numel() for tensor in named_tensors(batch).values())


def _candidates(sizes: torch.Tensor, count: int) -> list[int]:
    """Return the longest rows, the longest in each column and pair of columns, and ever shorter ones."""
    totals = sizes.sum(1)
    found = totals.topk(min(count, len(totals))).indices.tolist()
    columns = sizes[:, (sizes.amax(0) - sizes.amin(0)).argsort(descending=True)[:_MOST_COLUMNS]].unbind(1)
    found += [int((a + b).argmax()) for a, b in itertools.combinations_with_replacement(columns, 2)]
    lengths = totals.unique()
    for length in lengths[torch.linspace(0, max(len(lengths) - 2, 0), 8).long()]:
        found.append(int((totals == length).nonzero()[0]))
    return list(dict.fromkeys(found))


def _widest(rows: list[Any], count: int, elements: Callable[[list[Any]], int]) -> list[Any]:
    """Each column is padded to its own longest entry: exchange rows while that adds elements."""
    chosen, others = rows[:count], rows[count:]
    most, before = elements(chosen), -1
    while count > 1 and most > before:
        before = most
        for place, index in itertools.product(range(len(chosen)), range(len(others))):
            trial = [*chosen[:place], others[index], *chosen[place + 1 :]]
            if (found := elements(trial)) > most:
                others[index], chosen, most = chosen[place], trial, found
    return chosen


def _with_length(row: Mapping[str, Any], length: int, cut: bool) -> dict[str, Any]:
    """Repeat the last token, or drop the first ones: labels are mostly at the end."""

    def changed(key: str, value: Any) -> Any:
        if key == "seq_lengths":  # of the documents that are packed into the row
            return [length] if cut or sum(value) < length else value
        is_sequence = isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1
        if isinstance(value, str) or not is_sequence or not len(value):
            return value
        if key not in _GROWING and len(value) != _tokens_of(row):
            return value
        stop = max(len(value), length)
        places = [min(place, len(value) - 1) for place in range(stop - length if cut else 0, stop)]
        return [value[place] for place in places] if isinstance(value, Sequence) else value[places]

    return {key: changed(key, value) for key, value in row.items()}


def _tokens_of(row: Any) -> int:
    return len(row.get("input_ids", ())) if isinstance(row, Mapping) else 0
