"""Operations on boxes, in fixed shapes so that XLA can compile them.

A box is its left, top, right and bottom, in float32. The first axis of every tensor is the image.
"""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

MAX_LOG_GROWTH = math.log(1000 / 16)
WORD_BITS = 32


def gather(tables: Any, indices: Any) -> Any:
    """Returns the rows at `indices`, each image's from its own table."""
    if keras.backend.backend() == "tensorflow":
        # There, `take_along_axis` builds an index for each element of a row, and the gradient of
        # `vectorized_map` makes XLA take the batch for a constant, and so compile again for each batch.
        import tensorflow as tf

        return tf.gather(tables, indices, batch_dims=1)
    return ops.vectorized_map(lambda pair: ops.take(*pair, axis=0), (tables, indices))


def sides(boxes: Any) -> Any:
    """Returns each box's width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def areas(boxes: Any) -> Any:
    """Returns each box's area."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def overlaps(boxes: Any, others: Any) -> Any:
    """Returns the intersection over union of each of the boxes (rows) with each of the others (columns)."""
    rows, columns = boxes[..., :, None, :], others[..., None, :, :]
    width, height = (
        ops.minimum(rows[..., end], columns[..., end]) - ops.maximum(rows[..., start], columns[..., start])
        for start, end in ((0, 2), (1, 3))
    )
    shared = ops.relu(width) * ops.relu(height)
    return shared / ops.maximum(areas(rows) + areas(columns) - shared, 1e-12)


def encode(boxes: Any, anchors: Any) -> Any:
    """Returns the offsets from anchors to boxes: the centre's shift in sides, and the log of the growth."""
    growth = sides(boxes) / sides(anchors)
    shift = (boxes[..., :2] - anchors[..., :2]) / sides(anchors) + (growth - 1) / 2
    return ops.concatenate([shift, ops.log(growth)], axis=-1)


def decode(offsets: Any, anchors: Any, height: int, width: int) -> Any:
    """Returns the boxes at these offsets from their anchors, clipped to an image of this size."""
    centres = anchors[..., :2] + (offsets[..., :2] + 0.5) * sides(anchors)
    halves = ops.exp(ops.minimum(offsets[..., 2:], MAX_LOG_GROWTH)) * sides(anchors) / 2
    boxes = ops.concatenate([centres - halves, centres + halves], axis=-1)
    return ops.minimum(ops.relu(boxes), np.array([width, height, width, height], np.float32))


def smooth_l1(errors: Any, beta: float) -> Any:
    """Returns each error's loss, which is quadratic up to `beta` and linear beyond."""
    sizes = ops.abs(errors)
    return ops.where(sizes < beta, ops.square(errors) / (2 * beta), sizes - beta / 2)


def suppress(boxes: Any, scores: Any, max_overlap: float, count: int) -> Any:
    """Returns each image's best boxes after non-maximum suppression, as rows of box, score and group.

    `scores` is by image, group and box, and only boxes of one group suppress each other. Groups count
    from 1, and rows of zeros make up the `count`. A box whose score isn't positive is left out.
    """
    images, groups, size = scores.shape
    # Of two boxes with one score, the first wins.
    is_earlier = ops.arange(size)[None, :] < ops.arange(size)[:, None]
    own, other = scores[..., :, None], scores[..., None, :]
    is_better = (other > own) | (ops.equal(other, own) & is_earlier)
    rivals = _as_bits(is_better & (overlaps(boxes, boxes) > max_overlap))

    # A box is kept if no rival is. Applied to all boxes at once until nothing changes, that rule gives
    # the result of the usual greedy loop, in a round for each link of the longest chain of rivals.
    def next_round(kept: Any, _: Any) -> tuple[Any, Any]:
        kept_rivals = ops.bitwise_and(rivals, _as_bits(kept)[..., None, :])
        survivors = (scores > 0) & ops.all(ops.equal(kept_rivals, 0), axis=-1)
        return survivors, ops.any(ops.not_equal(survivors, kept))

    kept, _ = ops.while_loop(lambda _, changed: changed, next_round, (scores > 0, ops.array(True)))
    best_scores, best = ops.top_k(ops.reshape(ops.where(kept, scores, 0), (images, groups * size)), count)
    best_boxes = gather(ops.reshape(boxes, (images, groups * size, 4)), best)
    best_groups = ops.cast(best // size + 1, "float32")
    rows = ops.concatenate([best_boxes, best_scores[..., None], best_groups[..., None]], axis=-1)
    return ops.where(best_scores[..., None] > 0, rows, 0)


def _as_bits(flags: Any) -> Any:
    """Returns the last axis packed into words, so that a round of suppression reads an eighth as much."""
    *leading, size = flags.shape
    padded = ops.pad(ops.cast(flags, "int32"), [(0, 0)] * len(leading) + [(0, -size % WORD_BITS)])
    words = ops.reshape(padded, (*leading, -1, WORD_BITS))
    return ops.sum(ops.left_shift(words, ops.arange(WORD_BITS, dtype="int32")), axis=-1)


def roi_align(pixels: Any, maps: Any, boxes: Any, size: int) -> Any:
    """Returns `size` × `size` cells for each box, each the mean of 2 × 2 bilinear samples of the box's map.

    `pixels` lists an image's maps end to end, row by row, so that each box reads only its own.
    `maps` has the first pixel, the width and the height of each box's map. Boxes are in its pixels.
    """
    first, width, height = ops.unstack(maps, axis=-1)
    columns, column_weights = _taps(boxes[..., 0], boxes[..., 2], width, size)
    rows, row_weights = _taps(boxes[..., 1], boxes[..., 3], height, size)
    row_starts = first[..., None, None] + rows * width[..., None, None]
    down, across = np.s_[..., :, None, :, None], np.s_[..., None, :, None, :]
    by_cell = (*boxes.shape[:2], size, size, 16)
    indices = ops.reshape(row_starts[down] + columns[across], by_cell)
    weights = ops.reshape(row_weights[down] * column_weights[across], by_cell)
    # XLA fuses the gather into the sum. Like torchvision's, this works in float32 at any precision,
    # because the gradient adds thousands of small terms to a pixel.
    return ops.sum(gather(ops.cast(pixels, "float32"), indices) * weights[..., None], axis=-2)


def _taps(start: Any, end: Any, length: Any, size: int) -> tuple[Any, Any]:
    """Returns the four pixels that each cell reads along one axis, and their weights."""
    shares = (np.arange(2 * size, dtype=np.float32).reshape(size, 2) + 0.5) / (2 * size)
    points = start[..., None, None] + ops.maximum(end - start, 1)[..., None, None] * shares
    last = ops.cast(length - 1, "float32")[..., None, None]
    sample_weights = ops.cast((points >= -1) & (points <= last + 1), "float32") / 2
    points = ops.minimum(ops.relu(points), last)
    before = ops.floor(points)
    pixels = ops.concatenate([before, ops.minimum(before + 1, last)], axis=-1)
    weights = [(1 - (points - before)) * sample_weights, (points - before) * sample_weights]
    return ops.cast(pixels, "int32"), ops.concatenate(weights, axis=-1)
