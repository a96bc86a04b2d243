import dataclasses

import pytest
import torch

from fxmem._utils.units import GIB, MIB
from fxmem.devices.catalogue import CARDS, DEFAULT_CARD, Card, resolve_device
from fxmem.errors import InputError


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("a100 80gb", "A100-80GB"),
        ("A100_80G", "A100-80GB"),
        ("a100-80", "A100-80GB"),
        ("a10080gb", "A100-80GB"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("A100 40 GB", "A100-40GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100 sxm5", "H100"),
        ("Tesla V100-SXM2-16GB", "V100"),
        ("Tesla V100-PCIE-32GB", "V100-32GB"),
        (" tesla t4 ", "T4"),
        ("4090", "RTX 4090"),
        ("rtx4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 3060", "RTX 3060"),
        ("l40s", "L40S"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("a10g", "A10G"),
        ("A10 24G", "A10"),
        ("4070ti", "RTX 4070 Ti"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super"),
        ("rtx 3080 12gb", "RTX 3080 12GB"),
        ("4060 ti 16g", "RTX 4060 Ti 16GB"),
    ],
)
def test_names_match_as_people_type_them(typed, name):
    assert resolve_device(typed).name == name


def test_every_card_answers_to_its_own_name():
    assert [resolve_device(name) for name in CARDS] == list(CARDS.values())


def test_the_figures_of_each_card_are_plausible():
    for card in CARDS.values():
        assert card.fp32_flops <= card.tf32_flops < card.half_flops
        # Every GPU's clock is between 1.3 and 2.9 GHz, with 64 or 128 lanes a multiprocessor.
        lanes = 64 if card.capability < (8, 6) else 128
        assert 1.3e9 < card.fp32_flops / (2 * lanes * card.multiprocessors) < 2.9e9, card.name
        assert "github.com" in card.source


@pytest.mark.parametrize(
    ("name", "reported_mib"),
    [("T4", 128), ("RTX 3090", 323), ("RTX 4090", 495), ("A100-40GB", 501), ("L40S", 507), ("RTX 5090", 595)],
)
def test_the_context_is_at_or_a_little_above_what_was_reported(name, reported_mib):
    assert 0 <= CARDS[name].context_bytes / MIB - reported_mib <= 64


def test_an_ambiguous_name_lists_its_candidates():
    with pytest.raises(InputError, match=r"ambiguous.*'A100-40GB', 'A100-80GB'"):
        resolve_device("A100")


@pytest.mark.parametrize(
    "typed", ["", "RTX", "A1000", "T400", "L40", "A100 60GB", "RTX 4090 Laptop GPU", "mps", "cuda:x", "显卡"]
)
def test_an_unknown_name_is_never_taken_for_a_similar_card(typed):
    with pytest.raises(InputError, match=r"'T4'.*fxmem\.Card"):
        resolve_device(typed)


@pytest.mark.parametrize("device", [None, 0, ["T4"]])
def test_what_is_no_name_is_refused(device):
    with pytest.raises(InputError, match="must be"):
        resolve_device(device)


@pytest.mark.parametrize("device", ["cpu", "CPU", torch.device("cpu"), "cpu:0"])
def test_the_cpu_is_no_card(device):
    assert resolve_device(device) is None


@pytest.mark.parametrize("device", ["cuda", "cuda:0", torch.device("cuda")])
def test_cuda_is_the_gpu_present_or_the_default(device):
    card = resolve_device(device)
    if torch.cuda.is_available():
        assert card.memory_bytes == torch.cuda.get_device_properties(0).total_memory
    else:
        assert card is DEFAULT_CARD


def test_any_other_card_can_be_described():
    card = Card(name="mine", memory_bytes=24e9, capability=[8, 6])
    assert resolve_device(card) is card
    assert {card: 1}[Card(name="mine", memory_bytes=24 * 10**9, capability=(8, 6))] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        card.name = "other"


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("name", ""),
        ("memory_bytes", 24),
        ("memory_bytes", "24GB"),
        ("memory_bytes", float("nan")),
        ("capability", 8.6),
        ("capability", (8,)),
        ("bandwidth", 0),
        ("context_bytes", -1),
        ("multiprocessors", True),
    ],
)
def test_a_bad_description_names_its_field(keyword, value):
    with pytest.raises(InputError, match=keyword):
        Card(**{"name": "mine", "memory_bytes": 8 * GIB, "capability": (8, 6), keyword: value})
