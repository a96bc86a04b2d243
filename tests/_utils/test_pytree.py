"""Whatever holds a batch or an output, every public function treats its tensors alike."""

import collections
import copy
import dataclasses
import types
from collections.abc import MutableMapping

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import register_pytree_node

import fxmem
from fxmem._utils.pytree import map_tensors, named_tensors


class Plain:
    def __init__(self, x, y):
        self.x, self.y = x, y


class Slots:
    __slots__ = ("__weakref__", "unset", "x", "y")
    __init__ = Plain.__init__


class KeysAsAttributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Table(MutableMapping):
    def __init__(self, **entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class Registered:
    """Only its registration tells where its tensors are."""

    def __init__(self, x, y):
        self.get = lambda: (x, y)

    x = property(lambda self: self.get()[0])
    y = property(lambda self: self.get()[1])


register_pytree_node(Registered, lambda item: (item.get(), None), lambda children, _: Registered(*children))


def model_output(x, y):
    from transformers.modeling_outputs import CausalLMOutput

    return CausalLMOutput(logits=x, hidden_states=y)


def batch_encoding(x, y):
    from transformers import BatchEncoding

    return BatchEncoding({"x": x, "y": y})


CONTAINERS = {
    "tuple": lambda x, y: (x, y),
    "list": lambda x, y: [x, y],
    "deque": lambda x, y: collections.deque([x, y]),
    "dict": dict,
    "namedtuple": collections.namedtuple("Pair", "x y"),
    "dataclass": dataclasses.make_dataclass("Data", "xy"),
    "frozen dataclass": dataclasses.make_dataclass("Frozen", "xy", frozen=True),
    "slots dataclass": dataclasses.make_dataclass("Slotted", "xy", frozen=True, slots=True),
    "slots": Slots,
    "namespace": types.SimpleNamespace,
    "object": Plain,
    "UserDict": collections.UserDict,
    "keys as attributes": KeysAsAttributes,
    "mapping": Table,
    "registered": Registered,
    "BatchEncoding": batch_encoding,
    "ModelOutput": model_output,
}


def unpacked(pair):
    if hasattr(pair, "x"):
        return pair.x, pair.y
    return tuple(pair.values() if hasattr(pair, "values") else pair)


class Net(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack = dict if pack is KeysAsAttributes else pack  # a cycle would keep old outputs alive
        block = [nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)]
        self.blocks = nn.Sequential(*(nn.Sequential(*copy.deepcopy(block)) for _ in range(2)))

    def forward(self, pair):
        x, y = unpacked(pair)
        return self.pack(x=self.blocks(x), y=y * 2)


def loss(output):
    return nn.functional.mse_loss(*unpacked(output))


def results(pack):
    torch.manual_seed(0)
    model, x, y = Net(pack), torch.randn(64, 8), torch.randn(64, 8)
    batch, step = (pack(x=x, y=y),), {"loss": loss, "device": "cpu"}
    found = {
        "analyze": fxmem.analyze(model, batch, device="cpu").peak_bytes,
        "fit": fxmem.fit(model, batch, budget="1MiB", max_size=100, **step).peak_bytes,
        "plan": fxmem.plan(model, batch, budget="min", **step).peak_bytes,
        "accumulate": fxmem.accumulate(model, batch, micro_batch=24, loss=loss).item(),
    }
    cast = fxmem.transform(model, config=fxmem.Config(use_mixed_precision=True))
    found["transform"] = [tensor.dtype for tensor in unpacked(cast(*batch))]
    assert all(now is before for now, before in zip(unpacked(batch[0]), (x, y), strict=True))
    return found


@pytest.fixture(scope="module")
def of_a_tuple():
    return results(CONTAINERS["tuple"])


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.slow(after=8)
def test_every_container_gives_what_a_tuple_gives(name, of_a_tuple):
    pair = CONTAINERS[name](x=torch.ones(1), y=torch.ones(2))
    doubled = map_tensors(lambda tensor: tensor * 2, pair)
    assert type(doubled) is type(pair)
    assert [tensor.sum().item() for each in (pair, doubled) for tensor in unpacked(each)] == [1, 2, 2, 4]
    assert results(CONTAINERS[name]) == of_a_tuple


def test_a_packed_sequence_keeps_its_batch_sizes():
    packed = pack_padded_sequence(torch.ones(3, 2, 1), [2, 3], enforce_sorted=False)
    moved = map_tensors(lambda tensor: tensor.to("meta"), packed)
    assert moved.data.is_meta
    assert moved.batch_sizes is packed.batch_sizes


def test_cycles_end_and_modules_are_not_data():
    batch = Plain(torch.ones(1), nn.Linear(1, 1))
    batch.again = [batch]
    assert list(named_tensors(batch, "batch")) == ["batch.x"]
    assert map_tensors(lambda tensor: tensor, batch) is batch
