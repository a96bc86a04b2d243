import dataclasses

import pytest
import torch

import fxmem
from fxmem.capture.batch import Batch


def test_shared_tensors_stay_and_labels_that_are_the_ids_stay_one_tensor():
    ids = torch.randint(9, (2, 6))
    batch = Batch({"positions": torch.arange(6)[None], "ids": ids, "labels": ids, "mask": torch.ones(6, 6)})
    inputs, _ = batch.resized(5)
    assert inputs["ids"] is inputs["labels"] and torch.equal(inputs["ids"], ids[[0, 1, 0, 1, 0]])
    assert batch.unchanged == ["inputs['positions']", "inputs['mask']"]


@pytest.mark.parametrize("dim", [0, 1])
def test_a_flattened_target_follows_its_samples(dim):
    ids = torch.arange(24).view(4, 6)
    batch = Batch(ids, ids.flatten(), dim)
    for inputs, target in (batch.part(1, 3), batch.resized(9), batch.lengthened(11)):
        assert inputs.shape != ids.shape and torch.equal(inputs.flatten(), target)


def test_a_longer_sequence_keeps_its_padding_at_the_end_and_its_positions_in_order():
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])
    given = {"mask": mask, "positions": torch.arange(4).expand(2, 4), "features": torch.ones(2, 4, 4)}
    inputs, _ = Batch(given).lengthened(7)
    assert inputs["mask"].diff().le(0).all() and inputs["mask"][:, -1].tolist() == [1, 0]
    assert inputs["positions"].tolist() == [list(range(7))] * 2 and inputs["features"].shape == (2, 7, 4)


def test_a_detectors_lists_are_its_samples():
    images = [torch.ones(3, 4, 5), torch.ones(3, 6, 5)]
    inputs, _ = Batch((images, [{"boxes": torch.ones(3, 4)}, {"boxes": torch.ones(1, 4)}])).resized(3)
    assert [image.shape[1] for image in inputs[0]] == [4, 6, 4] and len(inputs[1]) == 3
    assert inputs[0][0] is not inputs[0][2]


def test_dataclasses_layouts_and_gradients_carry_over():
    @dataclasses.dataclass(frozen=True)
    class Pictures:
        pixels: torch.Tensor
        names: list

    pixels = torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    inputs, _ = Batch(Pictures(pixels, ["a", "b"])).resized(3)
    assert inputs.names == ["a", "b", "a"] and inputs.pixels.requires_grad and inputs.pixels.is_leaf
    assert inputs.pixels.is_contiguous(memory_format=torch.channels_last)


def test_a_packed_sequence_is_refused():
    with pytest.raises(fxmem.InputError, match="PackedSequence"):
        Batch(torch.nn.utils.rnn.pack_sequence([torch.ones(2, 3)]))
