"""COCO's box mAP: the mean over classes and over overlap thresholds from 0.5 to 0.95."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from trainer.data.examples import Array, Batch

MAX_DETECTIONS = 100
OVERLAP_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_LEVELS = np.linspace(0, 1, 101)
MISS, HIT, IN_CROWD = range(3)


class Matches(NamedTuple):
    """One class in one image."""

    label: int
    objects: int
    scores: Array
    outcomes: Array  # by detection and threshold


class BoxAveragePrecision:
    """The metric of a detector. Label 0 is padding, among detections and among objects."""

    def detections(self, outputs: Array) -> Array:
        """Returns an image's outputs as rows of left, top, right, bottom, score and label."""
        return outputs

    def judge(self, batch: Batch, outputs: Array) -> list[list[Matches]]:
        truths = (batch[name] for name in ("boxes", "labels", "crowds"))
        return [
            [
                match(label, found[found[:, 5] == label], boxes[labels == label], crowds[labels == label])
                for label in {*labels.tolist(), *found[:, 5].astype(int).tolist()} - {0}
            ]
            for found, boxes, labels, crowds in zip(map(self.detections, outputs), *truths, strict=True)
        ]

    def summarise(self, records: list[list[Matches]]) -> dict[str, float]:
        by_label = defaultdict(list)
        for image in records:
            for matches in image:
                by_label[matches.label].append(matches)
        present = [images for images in by_label.values() if any(image.objects for image in images)]
        return {"accuracy": float(np.mean([average_precision(images) for images in present]))}


def overlaps(found: Array, boxes: Array, crowds: Array | bool = False) -> Array:
    """Returns each pair's intersection over union; for a crowd, over the found box's own area."""
    found_left, found_top, found_right, found_bottom = found.T[:4, :, None]
    left, top, right, bottom = np.ascontiguousarray(boxes.T)
    shared_widths = (np.minimum(found_right, right) - np.maximum(found_left, left)).clip(min=0)
    shared = shared_widths * (np.minimum(found_bottom, bottom) - np.maximum(found_top, top)).clip(min=0)
    found_areas = (found_right - found_left) * (found_bottom - found_top)
    unions = found_areas + (right - left) * (bottom - top) - shared
    return np.asarray(shared / np.where(crowds, found_areas, unions).clip(min=1e-12))


def match(label: int, found: Array, boxes: Array, crowds: Array) -> Matches:
    """Returns one class's matches. The likeliest detection takes the free object that it overlaps most."""
    found = found[np.argsort(-found[:, 4], kind="stable")[:MAX_DETECTIONS]]
    outcomes = np.full((len(found), len(OVERLAP_THRESHOLDS)), MISS, dtype=np.int8)
    free = np.tile(~crowds, (len(OVERLAP_THRESHOLDS), 1))
    all_overlaps = overlaps(found, boxes, crowds)
    for detection in np.flatnonzero((all_overlaps >= OVERLAP_THRESHOLDS[0]).any(axis=1)):
        close = all_overlaps[detection] >= OVERLAP_THRESHOLDS[:, None]
        hits = (close & free).any(axis=1)
        best = (all_overlaps[detection] * free).argmax(axis=1)
        free[hits, best[hits]] = False
        outcomes[detection] = np.select([hits, (close & crowds).any(axis=1)], [HIT, IN_CROWD], MISS)
    return Matches(label, int((~crowds).sum()), found[:, 4], outcomes)


def average_precision(images: list[Matches]) -> float:
    """Returns one class's precision, averaged over recall levels and overlap thresholds."""
    order = np.argsort(-np.concatenate([image.scores for image in images]), kind="stable")
    objects = sum(image.objects for image in images)
    precisions = []
    for outcomes in np.concatenate([image.outcomes for image in images])[order].T:
        hits = np.cumsum(outcomes[outcomes != IN_CROWD] == HIT)
        precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        precisions.append(best_from_here[np.searchsorted(hits / objects, RECALL_LEVELS)])
    return float(np.mean(precisions))
