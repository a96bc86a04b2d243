import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from fxmem.capture.batch import Batch

MIB = 2**20


class UNet(nn.Module):
    """Its skip connection needs sides that its strides divide."""

    def __init__(self, strides):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 1), nn.Conv2d(16, 4, 1)
        self.down, self.up = nn.AvgPool2d(strides), nn.Upsample(scale_factor=strides)

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.up(self.down(x))], 1))


def data(shape):
    labels = torch.randint(4, (shape[0], *shape[2:]))
    return torch.randn(shape), {"loss": F.cross_entropy, "target": labels, "device": "cpu"}


def test_the_patch_of_a_monai_unet_trains_within_the_budget_and_the_next_does_not():
    nets = pytest.importorskip("monai.networks.nets")
    model = nets.UNet(3, 1, 4, channels=(4, 8, 8, 8, 8), strides=(2, 2, 2, 2))
    volume, step = data((1, 1, 32, 32, 32))
    found = fxmem.fit(model, volume, vary="size", budget="16MiB", **step)
    side = found.shape[-1]
    assert found.shape == (1, 1, side, side, side) and side > 32 and side % 16 == 0
    peaks = []
    for each in (side, side + 16):
        volume, step = data((1, 1, each, each, each))
        peaks.append(fxmem.measure(model, volume, **step).peak_bytes)
    assert peaks[0] <= 16 * MIB < peaks[1]


@pytest.mark.parametrize(("strides", "example"), [((8, 8), (512, 512)), ((6, 2), (24, 12))])
def test_sides_go_in_the_models_steps_and_keep_their_proportion(strides, example):
    model, (x, step) = UNet(strides), data((2, 3, *example))
    found = fxmem.fit(model, x, vary="size", budget="8MiB", **step)
    height, width = found.shape[2:]
    assert height % strides[0] == width % strides[1] == 0 and not found.warnings
    assert abs(width - height * example[1] / example[0]) <= strides[1] / 2
    x, step = data(found.shape)
    assert 7 * MIB < fxmem.analyze(model, x, **step).peak_bytes == found.peak_bytes <= 8 * MIB
    assert f"2 x 3 x {height} x {width}" in repr(found)


def test_a_size_with_a_limit_a_function_and_the_transform():
    model, (x, step) = UNet((8, 8)), data((2, 3, 16, 16))
    found = fxmem.fit(model, x, vary="size", budget="8MiB", max_size=45, config=fxmem.Config(), **step)
    assert json.loads(json.dumps(found.to_dict()))["shape"] == [2, 3, 40, 40]

    def strip(side):
        x, step = data((2, 3, 8, side))
        return x, step["target"]

    found = fxmem.fit(model, x, vary="size", budget="8MiB", max_size=45, resize=strip, **step)
    assert found.shape == (2, 3, 8, 40)


def test_a_model_of_one_size_says_so():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    found = fxmem.fit(model, torch.ones(2, 3, 4, 4), vary="size", budget="8MiB", device="cpu")
    assert found.shape == (2, 3, 4, 4) and "Memory is not the limit. At size 8 x 8" in found.warnings[0]
    with pytest.raises(fxmem.InputError, match="channels and at least one more"):
        fxmem.fit(model, torch.ones(2, 48), vary="size", budget="8MiB", device="cpu")


@pytest.mark.parametrize(("layer", "sides"), [(nn.Conv1d, (8,)), (nn.Conv3d, (8, 8, 8))])
def test_channels_are_no_length(layer, sides):
    with pytest.raises(fxmem.InputError, match='vary="size"'):
        fxmem.fit(layer(1, 4, 1), torch.ones(2, 1, *sides), vary="length", budget="8MiB", device="cpu")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, 8, 8, 8), (2, 8, 12, 12)),  # as many classes as a side has pixels
        ((2, 8, 8, 5), (2, 12, 12, 5)),
        ((2, 3, 32, 32), (2, 3, 48, 48)),
        ((2, 4, 4), (2, 6, 6)),
        ((128,), (288,)),
        ((2, 8), (2, 8)),
        ((2, 7, 16), (2, 7, 16)),
    ],
)
def test_a_target_follows_if_it_has_the_proportions_of_the_image(before, after):
    assert Batch(torch.ones(2, 3, 8, 8), torch.ones(before)).scaled((12, 12))[1].shape == after


def test_a_detectors_list_of_images_is_scaled_with_its_masks_and_boxes():
    class Detector(nn.Conv2d):
        def forward(self, images, targets):
            maps = [nn.Conv2d.forward(self, image) for image in images]
            return sum((m.sigmoid() * t["masks"]).mean() for m, t in zip(maps, targets, strict=True))

    images = [torch.rand(3, 16, 8), torch.rand(3, 8, 12)]
    targets = [{"masks": torch.ones(1, *i.shape[1:]), "boxes": torch.ones(1, 4)} for i in images]
    (larger, followed), _ = Batch((images, targets)).scaled((32, 36))
    assert [image.shape[1:] for image in larger] == [(32, 24), (16, 36)]
    assert followed[1]["masks"].shape == (1, 16, 36) and followed[1]["boxes"].tolist() == [[3, 2, 3, 2]]
    found = fxmem.fit(Detector(3, 4, 1), (images, targets), vary="size", budget="1MiB", device="cpu")
    assert found.shape[:2] == (2, 3) and 0.95 * 2**20 < found.peak_bytes <= 2**20
