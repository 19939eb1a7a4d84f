"""The sizes of the decoder language model, with the arithmetic that each takes, and of SSD."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class DecoderShape:
    """The depth and widths of a decoder language model."""

    layers: int
    width: int
    heads: int
    feed_forward: int
    vocabulary: int = 32_000  # a multiple of 128, like the widths, so that the fastest kernels apply
    length: int = 2048

    @property
    def training_flops_per_token(self) -> int:
        """Matrix products alone, at two operations a multiply-add, with a backward pass of twice the forward.

        The embedding is a look-up and counts nothing. Attention counts the whole square of positions, as
        the step probe and the PaLM paper do, although a causal kernel skips half of it.
        """
        weights = self.width * (self.layers * (4 * self.width + 3 * self.feed_forward) + self.vocabulary)
        attention = 2 * self.layers * self.length * self.width
        return 6 * (weights + attention)


PRESETS = {
    "llm-tiny": DecoderShape(layers=2, width=64, heads=2, feed_forward=192, vocabulary=256, length=32),
    "llm-130m": DecoderShape(layers=12, width=768, heads=6, feed_forward=2048),
    "llm-1b": DecoderShape(layers=18, width=2048, heads=16, feed_forward=5632),
    "llm-3b": DecoderShape(layers=25, width=3072, heads=24, feed_forward=8192),
    "llm-7b": DecoderShape(layers=32, width=4096, heads=32, feed_forward=11008),
}


@dataclass(frozen=True)
class SsdLevel:
    """One of SSD's feature maps, and the default boxes of each of its cells."""

    channels: int
    stride: int  # of the 3×3 convolution that makes it from the map before, which pads only at stride 2
    cells: int  # along each side
    step_px: int
    sides_px: tuple[int, int]  # of its own boxes, and of the next map's
    aspect_ratios: tuple[int, ...]

    @property
    def box_sizes_px(self) -> list[tuple[float, float]]:
        """The width and height of each default box: two squares, and a wide and a tall box for each ratio."""
        side, between = self.sides_px[0], math.sqrt(math.prod(self.sides_px))
        wide = [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in self.aspect_ratios]
        return [(side, side), (between, between), *wide, *((height, width) for width, height in wide)]


@dataclass(frozen=True)
class SsdShape:
    """SSD's backbone and feature maps. The first map is the output of the ResNet's third stage."""

    resnet_blocks: tuple[int, int, int, int]
    levels: tuple[SsdLevel, ...]


# As in MLPerf Training v0.5. It has 8,732 default boxes.
SSD300 = SsdShape(
    resnet_blocks=(3, 4, 6, 3),
    levels=(
        SsdLevel(256, 1, 38, 8, (21, 45), (2,)),
        SsdLevel(512, 2, 19, 16, (45, 99), (2, 3)),
        SsdLevel(512, 2, 10, 32, (99, 153), (2, 3)),
        SsdLevel(256, 2, 5, 64, (153, 207), (2, 3)),
        SsdLevel(256, 1, 3, 100, (207, 261), (2,)),
        SsdLevel(256, 1, 1, 300, (261, 315), (2,)),
    ),
)
SMALL_SSD = SsdShape(
    resnet_blocks=(1, 1, 1, 1),
    levels=(SsdLevel(256, 1, 8, 8, (18, 36), (2,)), SsdLevel(64, 2, 4, 16, (36, 56), (2,))),
)
SSD_NEGATIVES_PER_POSITIVE = 3
# Of each colour's bytes, as torchvision's trained ResNets expect them.
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
