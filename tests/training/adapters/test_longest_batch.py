import itertools
import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import fxmem
from fxmem.training.adapters import longest_batch
from fxmem.training.adapters.longest_batch import Rows, only_row, rows_of


def padded(rows):
    return {key: pad_sequence([torch.tensor(row[key]) for row in rows], True) for key in rows[0]}


def joined(rows):
    return {key: torch.tensor([token for row in rows for token in row[key]]) for key in rows[0]}


def as_pairs(rows):
    return padded([{"ids": row["a"] + row[key]} for key in "bc" for row in rows])


def elements(batch):
    return sum(tensor.numel() for tensor in batch.values())


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.drawn = rows, 0

    def __iter__(self):
        for row in self.rows:
            self.drawn += 1
            yield row


@pytest.mark.parametrize("source", ["list", "stream", "table", "selection"])
@pytest.mark.parametrize("collate", [padded, joined, as_pairs])
@pytest.mark.parametrize("seed", range(3))
def test_no_pair_of_rows_gives_a_larger_batch(source, collate, seed):
    draw = random.Random(seed)
    keys = "abc" if collate is as_pairs else "ab"
    rows = [{key: [1] * int(draw.paretovariate(2) * 3) for key in keys} for _ in range(50)]
    data = Stream(rows) if source == "stream" else rows
    if source in ("table", "selection"):
        data = pytest.importorskip("datasets").Dataset.from_list(rows)
        data = data.shuffle(seed).select(range(40)) if source == "selection" else data
        rows = list(data)
    found = Rows(data, 2)
    most = max(elements(collate(pair)) for pair in itertools.combinations(rows, 2))
    assert elements(found.longest_batch(collate, 2)) == most and found.is_complete and not found.note()


def test_the_batch_has_padding_only_if_the_data_does():
    def masks(lengths):
        rows = [{"input_ids": [1] * length} for length in lengths]
        return Rows(rows, 3).longest_batch(padded, 3)["input_ids"].sum(1).tolist()

    assert masks([8] * 50) == [8, 8, 8] and masks([8] * 50 + [2]) == [8, 8, 7]


def test_the_longest_conversation_is_found_in_a_table():
    turns = [
        [{"role": "user", "content": "x" * length}] * count for length, count in [(5, 3)] * 40 + [(90, 1)]
    ]
    data = pytest.importorskip("datasets").Dataset.from_dict({"prompt": turns})
    assert Rows(data, 1).rows[0]["prompt"] == turns[-1]


def test_data_that_is_not_read_to_its_end_says_so_and_stays_as_it_was(monkeypatch):
    stream = Stream(itertools.cycle([{"a": [1]}]))
    assert "1,000 rows" in Rows(stream, 2).note()[0] and stream.drawn == 0

    class Sorted(torch.utils.data.Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            return {"a": [1] * (1 + index // 10**7)}

    monkeypatch.setattr(longest_batch, "_SECONDS", 0)
    found = Rows(Sorted(), 2)
    assert len(found.rows[0]["a"]) == 100 and found.note()


def test_an_iterator_that_cannot_be_rewound_is_not_used_up():
    rows = ({"a": [index]} for index in range(3))
    with pytest.raises(fxmem.CaptureError, match="Pass the longest batch"):
        Rows(Stream(rows), 2)
    assert len(list(rows)) == 3


def test_a_batch_sampler_gives_its_own_batches():
    rows = [{"a": [1] * length} for length in (9, 2, 4, 4, 4)]
    loader = torch.utils.data.DataLoader(rows, batch_sampler=[[0], [2, 3, 4], [1]], collate_fn=padded)
    found, collate = rows_of(loader)
    assert collate is None and found.longest_batch(only_row, 1)["a"].shape == (3, 4)
