"""Mask R-CNN's sizes, which PyTorch and Keras share."""

from dataclasses import dataclass

BOX_POOL_PX, MASK_POOL_PX, MASK_PX = 7, 14, 28
MASK_CONVOLUTIONS = 4


@dataclass(frozen=True)
class MaskRcnnSizes:
    """The layers' widths, and the numbers of boxes for each image. The defaults are torchvision's."""

    blocks: tuple[int, ...] = (3, 4, 6, 3)
    bottleneck: bool = True
    channels: int = 256
    box_head_width: int = 1024
    training_proposals: int = 2000
    inference_proposals: int = 1000
    sampled_anchors: int = 256
    sampled_proposals: int = 512
    detections: int = 100

    @property
    def sampled_masks(self) -> int:
        """The most sampled proposals that may show an object. The mask head trains on this many."""
        return self.sampled_proposals // 4


FULL = MaskRcnnSizes()
SMALL = MaskRcnnSizes(
    blocks=(1, 1, 1, 1),
    bottleneck=False,
    channels=32,
    box_head_width=128,
    training_proposals=64,
    inference_proposals=32,
    sampled_anchors=32,
    sampled_proposals=16,
    detections=4,
)
