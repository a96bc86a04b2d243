"""The sizes of one convolution."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from fxmem.devices.sizes import round_up


@dataclass(frozen=True, slots=True)
class Geometry:
    """An ordinary (not transposed) convolution in two or three dimensions. Width is the last axis."""

    batch: int
    groups: int
    inputs: int  # channels in one group
    outputs: int
    source: tuple[int, ...]
    target: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    itemsize: int
    channels_last: bool = False

    @property
    def strided(self) -> bool:
        return max(self.stride) > 1

    @property
    def whole_strides(self) -> bool:
        return all(size % step == 0 for size, step in zip(self.source, self.stride, strict=True))

    @property
    def dilated(self) -> bool:
        return max(self.dilation) > 1

    @property
    def dilates_a_strided_axis(self) -> bool:
        return any(gap > 1 and step > 1 for gap, step in zip(self.dilation, self.stride, strict=True))

    @property
    def first_layer(self) -> bool:
        """Whether AVX-512's kernels take it for a network's first: one group, whose inputs fill no vector."""
        return self.groups == 1 and self.inputs < 16

    @property
    def taps(self) -> int:
        return prod(self.kernel)

    @property
    def pointwise(self) -> bool:
        """Whether the input is its own unfolding."""
        return self.taps == 1 and not self.strided and not any(self.padding)

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.inputs == self.outputs == 1

    @property
    def columns(self) -> int:
        """Elements in the unfolding of one group of one image."""
        return self.inputs * self.taps * prod(self.target)

    @property
    def reach(self) -> tuple[int, ...]:
        """The kernel's extent, gaps included."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def end_padding(self) -> tuple[int, ...]:
        """How far the last window overhangs; negative where it stops short of the end."""
        axes = zip(self.target, self.stride, self.reach, self.source, self.padding, strict=True)
        return tuple((out - 1) * step + reach - size - pad for out, step, reach, size, pad in axes)

    @property
    def windows_touch_input(self) -> bool:
        return all(max(a, b) < r for a, b, r in zip(self.padding, self.end_padding, self.reach, strict=True))

    def source_bytes(self, block: int = 1) -> int:
        return self.batch * round_up(self.groups * self.inputs, block) * prod(self.source) * self.itemsize

    def target_bytes(self, block: int = 1) -> int:
        return self.batch * round_up(self.groups * self.outputs, block) * prod(self.target) * self.itemsize

    def weight_bytes(self, input_block: int = 1, output_block: int = 1) -> int:
        channels = round_up(self.inputs, input_block) * round_up(self.outputs, output_block)
        return self.groups * channels * self.taps * self.itemsize

    @staticmethod
    def layouts_agree(channels: int, spatial: tuple[int, ...]) -> bool:
        """Whether channels first and channels last are the same bytes."""
        return channels == 1 or prod(spatial) == 1
