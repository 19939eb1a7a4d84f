"""Mask R-CNN on a ResNet with a feature pyramid, layer for layer as in torchvision, in fixed shapes."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops
from keras.initializers import RandomNormal, VarianceScaling

from trainer.data.examples import Array, Data
from trainer.keras3.boxes import (
    areas,
    decode,
    encode,
    gather,
    overlaps,
    roi_align,
    sides,
    smooth_l1,
    suppress,
)
from trainer.keras3.resnet import he_normal, stages
from trainer.keras3.task import Task, Tensors
from trainer.mask_rcnn_sizes import (
    BOX_POOL_PX,
    FULL,
    MASK_CONVOLUTIONS,
    MASK_POOL_PX,
    MASK_PX,
    SMALL,
    MaskRcnnSizes,
)
from trainer.options import Options
from trainer.presets import IMAGENET_MEAN, IMAGENET_STD

FINEST_STRIDE_PX, FINEST_ANCHOR_PX = 4, 32  # both double with each level of the pyramid
POOLED_LEVELS = 4  # the fifth only proposes boxes
SECOND_LEVEL_BOX_PX = 112  # smaller boxes are pooled from the first, and each level takes twice the size
ASPECT_RATIOS = (0.5, 1.0, 2.0)
BOX_HEAD_SCALES = np.array([10, 10, 5, 5], np.float32)  # of its offsets
SMOOTH_L1_BETA = 1 / 9


def build_pyramid(image_shape: tuple[int, int, int], sizes: MaskRcnnSizes) -> Any:
    """Returns the network from images to five levels of features, the finest first."""

    def convolution(features: Any, size: int) -> Any:
        initial = VarianceScaling(1, "fan_in", "uniform")
        return layers.Conv2D(sizes.channels, size, padding="same", kernel_initializer=initial)(features)

    images = keras.Input(image_shape)
    levels = [convolution(stage, 1) for stage in stages(images, sizes.blocks, sizes.bottleneck)]
    for level in reversed(range(POOLED_LEVELS - 1)):
        levels[level] += layers.UpSampling2D(2)(levels[level + 1])
    levels = [convolution(features, 3) for features in levels]
    return keras.Model(images, [*levels, levels[-1][:, ::2, ::2]])


def build_proposal_head(shapes: list[tuple[int, int, int]], channels: int) -> Any:
    """Returns the network from the pyramid to each anchor's logit of showing an object, and four offsets."""
    levels = [keras.Input(shape) for shape in shapes]
    shared = layers.Conv2D(
        channels, 3, padding="same", activation="relu", kernel_initializer=RandomNormal(0, 0.01)
    )
    hidden = layers.Concatenate(axis=1)([layers.Reshape((-1, channels))(shared(level)) for level in levels])
    # These are torchvision's two 1×1 convolutions on five levels. XLA would tune each of the ten by itself.
    outputs = layers.Dense(5 * len(ASPECT_RATIOS), kernel_initializer=RandomNormal(0, 0.01))(hidden)
    return keras.Model(levels, layers.Reshape((-1, 5))(outputs))


def build_box_head(sizes: MaskRcnnSizes, classes: int) -> Any:
    """Returns the network from a box's features to each class's logit, and each class's four offsets."""

    def dense(features: Any, width: int) -> Any:
        return layers.Dense(width, kernel_initializer=VarianceScaling(1 / 3, "fan_in", "uniform"))(features)

    pooled = keras.Input((BOX_POOL_PX, BOX_POOL_PX, sizes.channels))
    hidden = layers.Flatten()(pooled)
    for _ in range(2):
        hidden = ops.relu(dense(hidden, sizes.box_head_width))
    return keras.Model(pooled, [dense(hidden, classes), layers.Reshape((-1, 4))(dense(hidden, 4 * classes))])


def build_mask_head(channels: int, classes: int) -> Any:
    """Returns the network from a box's features to a mask of logits for each class."""
    pooled = hidden = keras.Input((MASK_POOL_PX, MASK_POOL_PX, channels))
    for _ in range(MASK_CONVOLUTIONS):
        hidden = ops.relu(layers.Conv2D(channels, 3, padding="same", kernel_initializer=he_normal())(hidden))
    # This is a 2×2 transposed convolution. JAX would find that layer's gradient with four times the products.
    by_corner = (MASK_POOL_PX, 2, MASK_POOL_PX, 2, channels)
    enlarge = layers.EinsumDense("bhwc,yxdc->bhywxd", by_corner, "relu", "d", he_normal())
    hidden = layers.Reshape((MASK_PX, MASK_PX, channels))(enlarge(hidden))
    return keras.Model(pooled, layers.Conv2D(classes, 1, kernel_initializer=he_normal())(hidden))


def level_anchors(level: int, grid_size: tuple[int, int], image_px: tuple[int, int]) -> Array:
    """Returns the anchors of a level with this grid on an image of this size, by row, column and shape."""
    (rows, columns), (height, width) = grid_size, image_px
    stretch = np.sqrt(ASPECT_RATIOS)
    halves = np.round((FINEST_ANCHOR_PX << level) * np.column_stack([1 / stretch, stretch]) / 2)
    grid = np.meshgrid(np.arange(columns) * (width // columns), np.arange(rows) * (height // rows))
    centres = np.stack(grid, axis=-1)[:, :, None]
    return np.concatenate([centres - halves, centres + halves], axis=-1, dtype=np.float32).reshape(-1, 4)


def mean_where(losses: Any, counted: Any) -> Any:
    """Returns the mean of the losses that are counted."""
    return ops.sum(ops.where(counted, losses, 0)) / ops.maximum(ops.sum(ops.cast(counted, "float32")), 1)


def offset_losses(offsets: Any, targets: Any, is_positive: Any) -> Any:
    """Returns each box's loss for its offsets, which is 0 if it shows no object."""
    # Padding has infinite targets, so it is dropped before it can make a gradient NaN.
    errors = ops.where(is_positive[..., None], offsets - targets, 0)
    return ops.sum(smooth_l1(errors, SMOOTH_L1_BETA), axis=-1)


class MaskRcnn(Task):
    """Mask R-CNN. Its heads get the same number of boxes whatever an image shows, as in PyTorch."""

    def __init__(self, options: Options, data: Data) -> None:
        super().__init__()
        self._sizes = sizes = SMALL if options.small else FULL
        self._image_px, self._classes = options.image_shape[:2], data.classes
        self.pyramid = build_pyramid(options.image_shape, sizes)
        shapes = [level.shape[1:] for level in self.pyramid.outputs]
        self.proposal_head = build_proposal_head(shapes, sizes.channels)
        self.box_head = build_box_head(sizes, data.classes)
        self.mask_head = build_mask_head(sizes.channels, data.classes)
        self.seeds = keras.random.SeedGenerator(options.seed)
        anchors = [level_anchors(level, shape[:2], self._image_px) for level, shape in enumerate(shapes)]
        self._anchors, self._level_ends = np.concatenate(anchors), np.cumsum(list(map(len, anchors)))
        heights, widths, _ = np.transpose(shapes)
        first_pixels = np.cumsum(heights * widths) - heights * widths
        self._maps = np.column_stack([first_pixels, widths, heights]).astype(np.int32)

    def batch_loss(self, batch: Tensors) -> Any:
        """Returns the sum of the proposal, box and mask heads' losses."""
        pixels, by_anchor = self._features(batch["inputs"], training=True)
        objects, labels = batch["boxes"], ops.cast(batch["labels"], "int32")
        # The objects' own boxes give the heads something to learn from while the proposals are poor.
        proposals = self._propose(ops.stop_gradient(by_anchor), self._sizes.training_proposals)
        proposals = ops.concatenate([proposals, objects], axis=1)
        overlap = overlaps(objects, proposals)
        is_close = ops.max(overlap, axis=1) >= 0.5
        chosen, is_positive, is_sampled = self._sample(
            is_close,
            ~is_close & (areas(proposals) > 0),
            self._sizes.sampled_masks,
            self._sizes.sampled_proposals,
        )
        boxes, matches = gather(proposals, chosen), gather(ops.argmax(overlap, axis=1), chosen)
        objects, labels = gather(objects, matches), ops.where(is_positive, gather(labels, matches), 0)

        logits, offsets = self._run_head(self.box_head, pixels, boxes)
        box_losses = ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        offsets = ops.sum(offsets * ops.one_hot(labels, self._classes, dtype="float32")[..., None], axis=2)
        box_losses += offset_losses(offsets, encode(objects, boxes) * BOX_HEAD_SCALES, is_positive)

        first = np.s_[:, : self._sizes.sampled_masks]  # positives come first
        masks = self._mask_logits(pixels, boxes[first], labels[first])
        targets = mask_targets(batch["masks"], matches[first], objects[first], boxes[first])
        mask_losses = ops.mean(ops.binary_crossentropy(targets, masks, from_logits=True), axis=(2, 3))
        return (
            self._proposal_loss(by_anchor, batch["boxes"])
            + mean_where(box_losses, is_sampled)
            + mean_where(mask_losses, is_positive[first])
        )

    def outputs(self, batch: Tensors) -> Any:
        """Returns each image's detections, without their masks."""
        return self._detect(*self._features(batch["inputs"], training=False))

    def infer(self, batch: Tensors) -> Any:
        """Returns the detections, and each one's mask within its box."""
        pixels, by_anchor = self._features(batch["inputs"], training=False)
        found = self._detect(pixels, by_anchor)
        return found, ops.sigmoid(self._mask_logits(pixels, found[..., :4], ops.cast(found[..., 5], "int32")))

    def _features(self, images: Any, training: bool) -> tuple[Any, Any]:
        """Returns the pixels that boxes are pooled from, and each anchor's logit and offsets."""
        mean, deviation = np.array([IMAGENET_MEAN, IMAGENET_STD], np.float32)
        levels = self.pyramid((ops.cast(images, "float32") - mean) / deviation, training=training)
        pixels = [ops.reshape(level, (images.shape[0], -1, self._sizes.channels)) for level in levels]
        return ops.concatenate(pixels[:POOLED_LEVELS], axis=1), ops.cast(
            self.proposal_head(levels), "float32"
        )

    def _propose(self, by_anchor: Any, count: int) -> Any:
        """Returns the likeliest boxes, out of as many from each level. Boxes of zeros make up the count."""
        by_level = []
        for start, end in zip([0, *self._level_ends[:-1].tolist()], self._level_ends.tolist(), strict=True):
            _, best = ops.top_k(by_anchor[:, start:end, 0], min(count, end - start))
            # A small level is filled with copies of its last box, which that box suppresses.
            by_level.append(start + ops.take(best, np.minimum(np.arange(count), end - start - 1), axis=1))
        chosen = ops.stack(by_level, axis=1)
        outputs = gather(by_anchor, chosen)
        boxes = decode(outputs[..., 1:], ops.take(self._anchors, chosen, axis=0), *self._image_px)
        scores = ops.where(ops.min(sides(boxes), axis=-1) >= 1e-3, ops.sigmoid(outputs[..., 0]), 0)
        return suppress(boxes, scores, 0.7, count)[..., :4]

    def _proposal_loss(self, by_anchor: Any, objects: Any) -> Any:
        """Returns the proposal head's loss on a sample of the anchors."""
        overlap = overlaps(objects, ops.array(self._anchors))
        closest = ops.max(overlap, axis=1)
        # An object's closest anchors are positive however far they are. Rounding mustn't break their tie.
        is_best = (overlap > 0) & (overlap >= ops.max(overlap, axis=2, keepdims=True) * (1 - 1e-6))
        is_close = (closest >= 0.7) | ops.any(is_best, axis=1)
        count = self._sizes.sampled_anchors
        chosen, is_positive, is_sampled = self._sample(
            is_close, ~is_close & (closest < 0.3), count // 2, count
        )
        outputs, anchors = gather(by_anchor, chosen), ops.take(self._anchors, chosen, axis=0)
        targets = encode(gather(objects, ops.argmax(overlaps(objects, anchors), axis=1)), anchors)
        losses = ops.binary_crossentropy(ops.cast(is_positive, "float32"), outputs[..., 0], from_logits=True)
        return mean_where(losses + offset_losses(outputs[..., 1:], targets, is_positive), is_sampled)

    def _sample(self, positives: Any, negatives: Any, max_positives: int, count: int) -> tuple[Any, Any, Any]:
        """Returns random indices, positives first, and masks of the positives and of what isn't padding."""
        candidates = ops.stack([positives, negatives], axis=1)
        lots = keras.random.uniform(candidates.shape, 1, 2, dtype="float32", seed=self.seeds)
        lots, drawn = ops.top_k(ops.where(candidates, lots, 0), count)
        positive_count = ops.sum(ops.cast(lots[:, 0, :max_positives] > 0, "int32"), axis=1, keepdims=True)
        slots = ops.arange(count)[None]
        is_positive = slots < positive_count
        places = ops.where(is_positive, slots, count + slots - positive_count)
        drawn, lots = (gather(ops.reshape(both, (-1, 2 * count)), places) for both in (drawn, lots))
        return drawn, is_positive, lots > 0

    def _detect(self, pixels: Any, by_anchor: Any) -> Any:
        """Returns rows of box, score and label, the best first."""
        proposals = self._propose(by_anchor, self._sizes.inference_proposals)
        logits, offsets = self._run_head(self.box_head, pixels, proposals)
        # From here on the second axis is the class, without the background.
        scores = ops.swapaxes(ops.softmax(logits), 1, 2)[:, 1:]
        boxes = decode(
            ops.swapaxes(offsets, 1, 2)[:, 1:] / BOX_HEAD_SCALES, proposals[:, None], *self._image_px
        )
        scores = ops.where(ops.min(sides(boxes), axis=-1) >= 1e-2, scores, 0)
        return suppress(boxes, scores, 0.5, self._sizes.detections)

    def _mask_logits(self, pixels: Any, boxes: Any, labels: Any) -> Any:
        """Returns each box's mask for its label."""
        by_class = self._run_head(self.mask_head, pixels, boxes)
        return ops.sum(
            by_class * ops.one_hot(labels, self._classes, dtype="float32")[:, :, None, None], axis=-1
        )

    def _run_head(self, head: Any, pixels: Any, boxes: Any) -> Any:
        """Returns a head's outputs by image and box, in float32. A box's size decides its level."""
        least_areas = np.float32(SECOND_LEVEL_BOX_PX << np.arange(POOLED_LEVELS - 1)) ** 2
        levels = ops.sum(ops.cast(areas(boxes)[..., None] >= least_areas, "int32"), axis=-1)
        strides_px = ops.cast(ops.left_shift(FINEST_STRIDE_PX, levels), "float32")
        box_shape = head.inputs[0].shape[1:]
        pooled = roi_align(
            pixels, ops.take(self._maps, levels, axis=0), boxes / strides_px[..., None], box_shape[0]
        )
        return keras.tree.map_structure(
            lambda output: ops.reshape(ops.cast(output, "float32"), (*boxes.shape[:2], *output.shape[1:])),
            head(ops.reshape(pooled, (-1, *box_shape))),
        )


def mask_targets(masks: Any, matches: Any, objects: Any, boxes: Any) -> Any:
    """Returns what each box shows of its object's mask. The masks are cropped to the objects' boxes."""
    images, _, side_px, _ = masks.shape
    corners = ops.reshape(boxes, (images, -1, 2, 2)) - objects[..., None, :2]
    # A pixel's value is at its centre. The floor under the sides is for padding, which has none.
    corners = corners * side_px / ops.maximum(sides(objects), 1e-6)[..., None, :] - 0.5
    sides_px = ops.full(matches.shape, side_px, "int32")
    maps = ops.stack([matches * side_px**2, sides_px, sides_px], axis=-1)
    return roi_align(ops.reshape(masks, (images, -1, 1)), maps, ops.reshape(corners, boxes.shape), MASK_PX)[
        ..., 0
    ]
