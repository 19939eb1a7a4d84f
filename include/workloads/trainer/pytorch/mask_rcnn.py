"""torchvision's Mask R-CNN, with the same work in every step.

Left alone, its heads see only the boxes that qualify. A training step then does up to a third more work as
the proposals improve, and no step could be compared with XLA's, whose shapes are fixed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models import resnet
from torchvision.models.detection import backbone_utils, faster_rcnn, mask_rcnn, roi_heads
from torchvision.ops import batched_nms, clip_boxes_to_image, remove_small_boxes, roi_align

from trainer.data.examples import IGNORED_LABEL, Data
from trainer.mask_rcnn_sizes import BOX_POOL_PX, FULL, MASK_CONVOLUTIONS, MASK_PX, SMALL, MaskRcnnSizes
from trainer.options import Options
from trainer.pytorch.task import Task, Tensors
from trainer.pytorch.weights import load_weights


def build_network(options: Options, sizes: MaskRcnnSizes, classes: int) -> Any:
    """Returns torchvision's network. At full size it is `maskrcnn_resnet50_fpn`."""
    block = resnet.Bottleneck if sizes.bottleneck else resnet.BasicBlock
    trunk = resnet.ResNet(block, sizes.blocks)
    if options.backbone_weights:
        load_weights(trunk, options.backbone_weights)
    stages = {f"layer{stage + 1}": str(stage) for stage in range(4)}
    widths = [64 * block.expansion << stage for stage in range(4)]
    return mask_rcnn.MaskRCNN(
        backbone_utils.BackboneWithFPN(trunk, stages, widths, sizes.channels),
        min_size=options.image_shape[0],
        max_size=options.image_shape[1],
        rpn_pre_nms_top_n_train=sizes.training_proposals,
        rpn_post_nms_top_n_train=sizes.training_proposals,
        rpn_pre_nms_top_n_test=sizes.inference_proposals,
        rpn_post_nms_top_n_test=sizes.inference_proposals,
        rpn_batch_size_per_image=sizes.sampled_anchors,
        box_head=faster_rcnn.TwoMLPHead(sizes.channels * BOX_POOL_PX**2, sizes.box_head_width),
        box_predictor=faster_rcnn.FastRCNNPredictor(sizes.box_head_width, classes),
        box_batch_size_per_image=sizes.sampled_proposals,
        box_detections_per_img=sizes.detections,
        mask_head=mask_rcnn.MaskRCNNHeads(sizes.channels, [sizes.channels] * MASK_CONVOLUTIONS, 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(sizes.channels, sizes.channels, classes),
    )


def padded(by_image: list[Tensor], count: int, value: int = 0) -> Tensor:
    """Returns the images' rows in one tensor, with `count` rows for each image."""
    stacked = by_image[0].new_full((len(by_image), count, *by_image[0].shape[1:]), value)
    for destination, rows in zip(stacked, by_image, strict=True):
        destination[: len(rows)] = rows
    return stacked


def best_detections(boxes: Tensor, scores: Tensor, count: int) -> Tensor:
    """Returns an image's best boxes after suppression within each class, as rows of box, score and label.

    `boxes` and `scores` are by proposal and class, without the background. No score is too low, so that
    the mask head gets `count` boxes whatever the weights.
    """
    classes, boxes, scores = scores.shape[1], boxes.flatten(0, 1), scores.flatten()
    order = remove_small_boxes(boxes, min_size=1e-2)
    order = order[scores[order] > 0]
    order = order[scores[order].argsort(descending=True, stable=True)]
    # On a GPU torchvision compares all pairs, even across classes, which for all 80,000 boxes would be most
    # of a step. Only a better box can suppress another, so the best few give the same result.
    candidates = 10 * count
    while True:
        best = order[:candidates]
        kept = best[batched_nms(boxes[best], scores[best], best % classes, 0.5)[:count]]
        if len(kept) == count or candidates >= len(order):
            return torch.column_stack([boxes[kept], scores[kept], kept % classes + 1])
        candidates *= 4


def mask_targets(batch: Tensors, matches: Tensor, boxes: Tensor) -> Tensor:
    """Returns what each box shows of its object's mask. The masks are cropped to the objects' boxes."""
    images = torch.arange(len(matches), device=matches.device)[:, None]
    masks, objects = batch["masks"][images, matches], batch["boxes"][images, matches].unflatten(-1, (2, 2))
    first, last = objects[:, :, :1], objects[:, :, 1:]
    corners = (boxes.unflatten(-1, (2, 2)) - first) * masks.shape[-1] / (last - first)
    corners = corners.reshape(-1, 4) - 0.5  # a pixel's value is at its centre
    regions = torch.column_stack([torch.arange(len(corners), device=corners.device), corners])
    targets: Tensor = roi_align(masks.flatten(0, 1)[:, None].float(), regions, MASK_PX, sampling_ratio=2)
    return targets.view(*matches.shape, MASK_PX, MASK_PX)


class MaskRcnn(Task):
    """Mask R-CNN. Its heads get the same number of boxes whatever an image shows. Spare ones add no loss."""

    def __init__(self, options: Options, data: Data) -> None:
        super().__init__()
        self._sizes, self._image_px = SMALL if options.small else FULL, options.image_shape[:2]
        self.network = build_network(options, self._sizes, data.classes)

    def forward(self, batch: Tensors) -> Tensor:
        """Returns the sum of the proposal, box and mask heads' losses."""
        counts = (batch["labels"] > 0).sum(dim=1).tolist()
        objects = [
            {name: batch[name][image, :count] for name in ("boxes", "labels", "masks")}
            for image, count in enumerate(counts)
        ]
        features, proposals, proposal_losses = self._propose(batch, objects)
        samples = self.network.roi_heads.select_training_samples(proposals, objects)
        boxes, matches, labels, offsets = (
            padded(by_image, self._sizes.sampled_proposals, value)
            for by_image, value in zip(samples, (0, 0, IGNORED_LABEL, 0), strict=True)
        )
        box_losses = roi_heads.fastrcnn_loss(*self._box_outputs(features, boxes), list(labels), list(offsets))

        positives_first = labels.argsort(dim=1, descending=True)[:, : self._sizes.sampled_masks]
        boxes = boxes.take_along_dim(positives_first[..., None], dim=1)
        matches, labels = matches.gather(1, positives_first), labels.gather(1, positives_first).clamp(min=0)
        mask_losses = functional.binary_cross_entropy_with_logits(
            self._mask_logits(features, boxes, labels), mask_targets(batch, matches, boxes), reduction="none"
        )
        mask_loss = (mask_losses.mean(dim=(2, 3)) * (labels > 0)).sum() / (labels > 0).sum().clamp(min=1)
        return torch.stack(
            [loss.float() for loss in (*proposal_losses.values(), *box_losses, mask_loss)]
        ).sum()

    def predict(self, batch: Tensors) -> Tensor:
        """Returns each image's detections, without their masks."""
        features, proposals, _ = self._propose(batch)
        return self._detect(features, proposals)

    def infer(self, batch: Tensors) -> Tensor:
        """Returns each detection's mask within its box. Pasting them into the image is a loop on the host."""
        features, proposals, _ = self._propose(batch)
        found = self._detect(features, proposals)
        return self._mask_logits(features, found[..., :4], found[..., 5].long()).sigmoid()

    def _propose(
        self, batch: Tensors, objects: list[Tensors] | None = None
    ) -> tuple[Tensors, list[Tensor], Tensors]:
        """Returns the pyramid's levels, each image's proposals, and in training their losses."""
        images, _ = self.network.transform(list(batch["inputs"].permute(0, 3, 1, 2) / 255))
        features = self.network.backbone(images.tensors)
        return features, *self.network.rpn(images, features, objects)

    def _detect(self, features: Tensors, proposals: list[Tensor]) -> Tensor:
        """Returns rows of box, score and label, the best first."""
        proposed, count = padded(proposals, self._sizes.inference_proposals), self._sizes.detections
        logits, offsets = self._box_outputs(features, proposed)
        boxes = self.network.roi_heads.box_coder.decode(offsets.float(), list(proposed))
        boxes, scores = (
            by_class[:, 1:].unflatten(0, proposed.shape[:2])
            for by_class in (clip_boxes_to_image(boxes, self._image_px), logits.float().softmax(dim=1))
        )
        return padded([best_detections(*image, count) for image in zip(boxes, scores, strict=True)], count)

    def _box_outputs(self, features: Tensors, boxes: Tensor) -> Any:
        """Returns each class's logit and offsets, for all images' boxes end to end."""
        heads = self.network.roi_heads
        return heads.box_predictor(
            heads.box_head(heads.box_roi_pool(features, list(boxes), [self._image_px]))
        )

    def _mask_logits(self, features: Tensors, boxes: Tensor, labels: Tensor) -> Tensor:
        """Returns each box's mask for its label."""
        heads = self.network.roi_heads
        pooled = heads.mask_roi_pool(features, list(boxes), [self._image_px])
        by_class: Tensor = heads.mask_predictor(heads.mask_head(pooled)).unflatten(0, labels.shape)
        return by_class.take_along_dim(labels[..., None, None, None], dim=2)[:, :, 0]
