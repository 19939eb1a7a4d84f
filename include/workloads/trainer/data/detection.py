"""Images with objects. Each image's objects are padded with label 0, so that all batches have one shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from trainer.data.average_precision import BoxAveragePrecision, overlaps
from trainer.data.coco import Scene, SceneObject, read_coco
from trainer.data.examples import (
    SYNTHETIC_HELD_OUT_EXAMPLES,
    Array,
    Batch,
    Data,
    Examples,
    InMemory,
    Metric,
    choose,
    synthetic_train_examples,
)
from trainer.data.images import Box, Shape, distort_colours, open_image, pixels, resize
from trainer.data.ssd import DefaultBoxes, SsdAveragePrecision, SsdTargets, random_crop
from trainer.options import Options

COCO_CLASSES = 80
COCO_OBJECTS_PER_IMAGE = 7
MASK_PX = 112
GENERATED_TRAIN_IMAGES = 960
GENERATED_HELD_OUT_IMAGES = 128
GENERATED_MOST_OBJECTS = 3

# Outlines that fill a box whose sides are 1.
RECTANGLE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
TRIANGLE = np.array([(0.5, 0), (1, 1), (0, 1)])
ELLIPSE = np.array([(1 + np.cos(angle), 1 + np.sin(angle)) for angle in np.arange(32) * np.pi / 16]) / 2
GENERATED_OUTLINES = (RECTANGLE, TRIANGLE, ELLIPSE)


@dataclass(frozen=True)
class Scenes(Examples):
    """Images with their objects' boxes in pixels, labels and, if asked, masks that each span their box."""

    scenes: list[Scene]
    shape: Shape
    with_masks: bool = False
    distortions: bool = False
    crops: bool = False
    in_files: bool = False

    def __len__(self) -> int:
        return len(self.scenes)

    def batch(self, indices: Array, seed: int) -> Batch:
        parts = [self._example(self.scenes[index], np.random.default_rng([seed, index])) for index in indices]
        return {name: np.stack([part[name] for part in parts]) for name in parts[0]}

    @cached_property
    def _most_objects(self) -> int:
        return max(len(scene.objects) for scene in self.scenes)

    def _example(self, scene: Scene, random: np.random.Generator) -> Batch:
        height, width, _ = self.shape
        image, objects = open_image(scene.file) if scene.file else self._paint(scene, random), scene.objects
        if self.crops:
            image, objects = crop(image, objects, random)
        image = resize(image, self.shape)
        if self.distortions:
            image = distort_colours(image, random)
            if random.random() < 0.5:
                image, objects = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), list(map(mirror, objects))
        rows = self._most_objects
        example = {
            "inputs": pixels(image, self.shape),
            "boxes": np.zeros((rows, 4), np.float32),
            "labels": np.zeros(rows, np.int64),
            "crowds": np.zeros(rows, bool),
        }
        if self.with_masks:
            example["masks"] = np.zeros((rows, MASK_PX, MASK_PX), np.uint8)
        for row, item in enumerate(objects):
            example["boxes"][row] = np.multiply(item.box, [width, height, width, height])
            example["labels"][row], example["crowds"][row] = item.label, item.crowd
            if self.with_masks:
                example["masks"][row] = box_mask(item)
        return example

    def _paint(self, scene: Scene, random: np.random.Generator) -> Image.Image:
        image = Image.fromarray(random.integers(64, size=self.shape, dtype=np.uint8))
        for item in scene.objects:
            colour = tuple(np.random.default_rng(item.label).integers(64, 256, size=3).tolist())
            draw(image, item, colour)
        return image


def draw(image: Image.Image, item: SceneObject, colour: int | tuple[int, ...]) -> None:
    """Fills an object's polygons on the image."""
    for polygon in item.polygons:
        ImageDraw.Draw(image).polygon((polygon * image.size).ravel().tolist(), fill=colour)


def mirror(item: SceneObject) -> SceneObject:
    """Returns the object as it is in an image flipped from left to right."""
    left, top, right, bottom = item.box
    polygons = [polygon * [-1, 1] + [1, 0] for polygon in item.polygons]
    return replace(item, box=(1 - right, top, 1 - left, bottom), polygons=polygons)


def within(item: SceneObject, window: Box) -> SceneObject:
    """Returns the object as it is in an image cropped to the window."""
    corner, size = window[:2], np.subtract(window[2:], window[:2])
    left, top, right, bottom = ((np.reshape(item.box, (2, 2)) - corner) / size).clip(0, 1).ravel()
    polygons = [(polygon - corner) / size for polygon in item.polygons]
    return replace(item, box=(left, top, right, bottom), polygons=polygons)


def box_mask(item: SceneObject) -> Array:
    """Returns the object's mask over its own box. Masks of whole images would be most of a batch's bytes."""
    mask = Image.new("L", (MASK_PX, MASK_PX))
    draw(mask, within(item, item.box), 1)
    return np.asarray(mask)


def crop(
    image: Image.Image, objects: list[SceneObject], random: np.random.Generator
) -> tuple[Image.Image, list[SceneObject]]:
    """Returns a random part of the image, and the objects whose centres are in it."""
    window, kept = random_crop(np.array([item.box for item in objects]), random)
    left, top, right, bottom = np.multiply(window, image.size * 2)
    objects = [within(objects[index], window) for index in np.flatnonzero(kept)]
    return image.crop((left, top, right, bottom)), objects


def random_object(
    outlines: Sequence[Array], sides: tuple[float, float], random: np.random.Generator
) -> SceneObject:
    """Returns an object of a random class, with that class's outline and sides in the given range."""
    size = random.uniform(*sides, 2)
    corner = random.uniform(0, 1 - size)
    (left, top), (right, bottom) = corner, corner + size
    label = int(random.integers(1, len(outlines) + 1))
    return SceneObject(label, (left, top, right, bottom), [corner + outlines[label - 1] * size])


def synthetic_scenes(options: Options) -> tuple[list[Scene], list[Scene], int]:
    """Returns scenes to train on and to hold out, and the number of classes: rectangles of a colour each."""
    classes, objects = (2, 1) if options.small else (COCO_CLASSES, COCO_OBJECTS_PER_IMAGE)
    random, outlines = np.random.default_rng(options.seed), [RECTANGLE] * classes
    train, held_out = (
        [
            Scene(None, [random_object(outlines, (0.25, 0.6), random) for _ in range(objects)])
            for _ in range(n)
        ]
        for n in (synthetic_train_examples(options), SYNTHETIC_HELD_OUT_EXAMPLES)
    )
    return train, held_out, classes


def generated_scenes(fraction: float) -> tuple[list[Scene], list[Scene], int]:
    """Returns the generated set as `synthetic_scenes` does: separate shapes, the same in every run."""
    random = np.random.default_rng(0)

    def scene() -> Scene:
        objects = [
            random_object(GENERATED_OUTLINES, (0.2, 0.5), random) for _ in range(GENERATED_MOST_OBJECTS)
        ]
        boxes = np.array([item.box for item in objects])
        touches_earlier = np.tril(overlaps(boxes, boxes), -1).any(axis=1)
        return Scene(None, [objects[index] for index in np.flatnonzero(~touches_earlier)])

    parts = [[scene() for _ in range(count)] for count in (GENERATED_TRAIN_IMAGES, GENERATED_HELD_OUT_IMAGES)]
    train, held_out = ([part[index] for index in choose(len(part), fraction)] for part in parts)
    return train, held_out, len(GENERATED_OUTLINES)


def load(options: Options) -> Data:
    """Returns the detection data that --data names, in the form that the model trains on."""
    with_masks, shape = options.model == "maskrcnn" and options.training, options.image_shape
    if options.synthetic:
        train_scenes, held_out_scenes, classes = synthetic_scenes(options)
    elif options.data == "generated":
        train_scenes, held_out_scenes, classes = generated_scenes(options.data_fraction)
    else:
        train_scenes, held_out_scenes, classes = read_coco(
            Path(options.data), options.data_fraction, with_masks
        )
    crops = options.distortions and options.ssd is not None
    train: Examples = Scenes(
        train_scenes, shape, with_masks, options.distortions, crops, options.data_in_files
    )
    held_out: Examples = Scenes(held_out_scenes, shape, in_files=options.data_in_files)
    metric: Metric = BoxAveragePrecision()
    if options.ssd:
        default_boxes = DefaultBoxes(options.ssd, shape[0])
        metric = SsdAveragePrecision(default_boxes)
        train = SsdTargets(train, default_boxes) if options.training else train
    if options.data == "generated":
        # Evaluating counts towards the time to a target, and painting must not.
        held_out = InMemory(**held_out.batch(np.arange(len(held_out)), 0))
    return Data(train, held_out, metric, classes=classes + 1)  # 0 is the background
