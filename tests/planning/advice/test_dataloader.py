import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import fxmem
from fxmem.planning.advice.dataloader import inspect_loader

SAMPLE = 4 * 300


class Held(Dataset):
    def __init__(self, held):
        self.held, self.labels = held, list(range(1000))

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        raise AssertionError("a sample was read")


def facts(dataset, **settings):
    return inspect_loader(DataLoader(dataset, 10, **settings), torch.ones(4, 300), None, True)


def test_a_preloaded_dataset_is_told_from_one_read_on_demand(tmp_path):
    numpy = pytest.importorskip("numpy")
    data = torch.randn(1000, 300)
    assert facts(Subset(TensorDataset(data), range(10))).dataset_bytes == 1000 * SAMPLE
    for held in (
        data,
        [{"x": row.clone()} for row in data],
        numpy.ones((1000, 300), "uint8"),
        ["a word " * 40 + str(i) for i in range(1000)],
    ):
        assert facts(Held(held)).preloaded
    numpy.save(tmp_path / "data.npy", data.numpy())
    for held in (
        numpy.load(tmp_path / "data.npy", mmap_mode="r"),
        [f"{'folder/' * 20}{i}.png" for i in range(1000)],
    ):
        assert not facts(Held(held)).preloaded


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_report_says_what_is_pinned_and_prefetched():
    loader = DataLoader(Held(None), 10, num_workers=2, prefetch_factor=3, pin_memory=True)
    advice = fxmem.analyze(nn.Linear(300, 2), torch.ones(4, 300), loader=loader, training=False).advice
    assert advice.loader.pinned and advice.to_dict()["loader"]["prefetch_bytes"] == 2 * 3 * 10 * SAMPLE
    assert "on demand" in repr(advice) and advice.cards == 1
    assert facts(Held(None)).prefetch_bytes == 0 and "not pinned" in facts(Held(None)).notes[1]


def test_anything_else_is_refused():
    with pytest.raises(fxmem.InputError, match="must be a torch"):
        fxmem.analyze(nn.Linear(3, 2), torch.ones(4, 3), loader=[1, 2])
