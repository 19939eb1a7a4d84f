"""What MLPerf's SSD does outside the network: cropping, matching, decoding and suppression.

It runs on the host, as in MLPerf's reference, so every framework gets the same targets and the same judge.
"""

import numpy as np

from trainer.data.average_precision import BoxAveragePrecision, overlaps
from trainer.data.examples import Array, Batch, Examples
from trainer.data.images import Box
from trainer.presets import SsdShape

MIN_MATCH_OVERLAP = 0.5
CENTRE_SCALE, SIZE_SCALE = 0.1, 0.2  # the units of a box's offsets
MAX_LOG_SIZE = 10  # keeps the boxes of an untrained network finite
MIN_SCORE = 0.05
MAX_OVERLAP = 0.5
MAX_BOXES = 200  # of each class before suppression, and of all classes after it
CROP_MIN_OVERLAPS = (0, 0.1, 0.3, 0.5, 0.7, 0.9)
CROP_ATTEMPTS = 50


class DefaultBoxes:
    """The boxes that SSD's outputs are offsets from, in pixels, by feature map, row, column and shape."""

    def __init__(self, shape: SsdShape, image_px: int) -> None:
        boxes = []
        for level in shape.levels:
            centres = (np.arange(level.cells) + 0.5) * level.step_px
            boxes += [(x, y, *size) for y in centres for x in centres for size in level.box_sizes_px]
        self._centres, self._sizes = np.hsplit(np.array(boxes, np.float32).clip(0, image_px), 2)
        self.corners = corners(self._centres, self._sizes)

    def encode(self, boxes: Array, labels: Array) -> tuple[Array, Array]:
        """Returns each default box's label, or 0 for the background, and its offsets to its object."""
        overlap = overlaps(boxes, self.corners)
        # Each object takes its nearest default box, however small their overlap is.
        overlap[np.arange(len(boxes)), overlap.argmax(axis=1)] = 2
        matched = np.flatnonzero(overlap.max(axis=0) > MIN_MATCH_OVERLAP)
        objects = overlap[:, matched].argmax(axis=0)
        starts, ends = np.hsplit(boxes[objects], 2)
        targets, offsets = np.zeros(len(self.corners), np.int32), np.zeros_like(self.corners)
        targets[matched], sizes = labels[objects], self._sizes[matched]
        offsets[matched, :2] = ((starts + ends) / 2 - self._centres[matched]) / sizes / CENTRE_SCALE
        offsets[matched, 2:] = np.log((ends - starts) / sizes) / SIZE_SCALE
        return targets, offsets

    def decode(self, indices: Array, offsets: Array) -> Array:
        """Returns the boxes that lie at the offsets from the default boxes with these indices."""
        centres = self._centres[indices] + offsets[:, :2] * CENTRE_SCALE * self._sizes[indices]
        return corners(
            centres, self._sizes[indices] * np.exp((offsets[:, 2:] * SIZE_SCALE).clip(max=MAX_LOG_SIZE))
        )


def corners(centres: Array, sizes: Array) -> Array:
    """Returns boxes as rows of left, top, right and bottom."""
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


class SsdTargets(Examples):
    """Images with the label and the offsets that each default box should give."""

    def __init__(self, scenes: Examples, default_boxes: DefaultBoxes) -> None:
        self._scenes, self._default_boxes, self.in_files = scenes, default_boxes, scenes.in_files

    def __len__(self) -> int:
        return len(self._scenes)

    def batch(self, indices: Array, seed: int) -> Batch:
        scenes = self._scenes.batch(indices, seed)
        targets = [
            self._default_boxes.encode(boxes[labels > 0], labels[labels > 0])
            for boxes, labels in zip(scenes["boxes"], scenes["labels"], strict=True)
        ]
        labels, offsets = map(np.stack, zip(*targets, strict=True))
        return {"inputs": scenes["inputs"], "labels": labels, "offsets": offsets}


class SsdAveragePrecision(BoxAveragePrecision):
    """Box mAP from SSD's outputs: four offsets and each class's probability, for each default box."""

    def __init__(self, default_boxes: DefaultBoxes) -> None:
        self._default_boxes = default_boxes

    def detections(self, outputs: Array) -> Array:
        """Returns the likeliest boxes of an image that no likelier box of their class overlaps much."""
        indices, labels = np.nonzero(outputs[:, 5:] > MIN_SCORE)
        scores = outputs[indices, labels + 5]
        order = np.argsort(-scores, kind="stable")
        found = [np.zeros((0, 6))]
        for label in np.unique(labels):
            best = order[labels[order] == label][:MAX_BOXES]
            boxes = self._default_boxes.decode(indices[best], outputs[indices[best], :4])
            found.append(np.column_stack([boxes, scores[best], labels[best] + 1])[unsuppressed(boxes)])
        rows = np.concatenate(found)
        return rows[np.argsort(-rows[:, 4], kind="stable")[:MAX_BOXES]]


def unsuppressed(boxes: Array) -> Array:
    """Returns a mask of the boxes that greedy non-maximum suppression keeps, given the likeliest first."""
    spared = np.triu(overlaps(boxes, boxes), 1) < MAX_OVERLAP
    kept = np.ones(len(boxes), bool)
    for index in range(len(boxes)):
        if kept[index]:
            kept &= spared[index]
    return kept


def random_crop(boxes: Array, random: np.random.Generator) -> tuple[Box, Array]:
    """Returns a window on an image whose sides are 1, and a mask of the boxes whose centres are in it.

    The window overlaps every box by more than a share that is drawn first, or it is the whole image.
    """
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    while (choice := random.integers(len(CROP_MIN_OVERLAPS) + 1)) < len(CROP_MIN_OVERLAPS):
        sizes = random.uniform(0.3, 1, (CROP_ATTEMPTS, 2))
        starts = random.uniform(0, 1 - sizes)
        windows = np.hstack([starts, starts + sizes])
        inside = ((windows[:, None, :2] < centres) & (centres < windows[:, None, 2:])).all(axis=2)
        suitable = (overlaps(windows, boxes) > CROP_MIN_OVERLAPS[choice]).all(axis=1) & inside.any(axis=1)
        suitable &= sizes.max(axis=1) < 2 * sizes.min(axis=1)
        if suitable.any():
            left, top, right, bottom = windows[suitable.argmax()]
            return (left, top, right, bottom), inside[suitable.argmax()]
    return (0, 0, 1, 1), np.ones(len(boxes), bool)
