"""Images with objects. A batch lists its images' objects end to end, and "counts" says whose they are."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from trainer.data.average_precision import BoxAveragePrecision
from trainer.data.coco import Scene, SceneObject, read_coco
from trainer.data.examples import (
    SYNTHETIC_HELD_OUT_EXAMPLES,
    Array,
    Batch,
    Data,
    Examples,
    synthetic_train_examples,
)
from trainer.data.images import Shape, distort_colours, open_image, pixels, resize
from trainer.options import Options

COCO_CLASSES = 80
COCO_OBJECTS_PER_IMAGE = 7


@dataclass(frozen=True)
class Scenes(Examples):
    scenes: list[Scene]
    shape: Shape
    with_masks: bool
    distortions: bool = False
    in_files: bool = False

    def __len__(self) -> int:
        return len(self.scenes)

    def batch(self, indices: Array, seed: int) -> Batch:
        parts = [self._example(self.scenes[index], np.random.default_rng([seed, index])) for index in indices]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _example(self, scene: Scene, random: np.random.Generator) -> Batch:
        height, width, _ = self.shape
        image = resize(open_image(scene.file), self.shape) if scene.file else self._paint(scene, random)
        objects = scene.objects
        if self.distortions:
            image = distort_colours(image, random)
            if random.random() < 0.5:
                image, objects = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), list(map(mirror, objects))
        boxes = np.reshape([item.box for item in objects], (-1, 4)) * [width, height, width, height]
        example = {
            "inputs": pixels(image, self.shape)[None],
            "counts": np.array([len(objects)]),
            "boxes": boxes.astype(np.float32),
            "labels": np.array([item.label for item in objects], dtype=np.int64),
            "crowds": np.array([item.crowd for item in objects], dtype=bool),
        }
        if self.with_masks:
            example["masks"] = np.stack([self._mask(item) for item in objects])
        return example

    def _mask(self, item: SceneObject) -> Array:
        mask = Image.new("L", (self.shape[1], self.shape[0]))
        for polygon in item.polygons:
            ImageDraw.Draw(mask).polygon((polygon * mask.size).ravel().tolist(), fill=1)
        return np.asarray(mask)

    def _paint(self, scene: Scene, random: np.random.Generator) -> Image.Image:
        canvas = random.integers(64, size=self.shape, dtype=np.uint8)
        for item in scene.objects:
            canvas[self._mask(item) == 1] = np.random.default_rng(item.label).integers(64, 256, size=3)
        return Image.fromarray(canvas)


def mirror(item: SceneObject) -> SceneObject:
    left, top, right, bottom = item.box
    polygons = [polygon * [-1, 1] + [1, 0] for polygon in item.polygons]
    return replace(item, box=(1 - right, top, 1 - left, bottom), polygons=polygons)


def synthetic_scenes(count: int, classes: int, objects: int, random: np.random.Generator) -> list[Scene]:
    """Rectangles whose colour gives their class away."""

    def rectangle() -> SceneObject:
        size = random.uniform(0.25, 0.6, 2)
        corner = random.uniform(0, 1 - size)
        (left, top), (right, bottom) = corner, corner + size
        outline = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
        return SceneObject(int(random.integers(1, classes + 1)), (left, top, right, bottom), [outline])

    return [Scene(None, [rectangle() for _ in range(objects)]) for _ in range(count)]


def load(options: Options) -> Data:
    with_masks, in_files = options.model == "maskrcnn", not options.synthetic
    if in_files:
        train, held_out, classes = read_coco(Path(options.data), options.data_fraction, with_masks)
    else:
        classes, objects = (2, 1) if options.small else (COCO_CLASSES, COCO_OBJECTS_PER_IMAGE)
        random = np.random.default_rng(options.seed)
        train = synthetic_scenes(synthetic_train_examples(options), classes, objects, random)
        held_out = synthetic_scenes(SYNTHETIC_HELD_OUT_EXAMPLES, classes, objects, random)
    return Data(
        Scenes(train, options.image_shape, with_masks and options.training, options.distortions, in_files),
        Scenes(held_out, options.image_shape, with_masks=False, in_files=in_files),
        BoxAveragePrecision(),
        classes=classes + 1,  # 0 is the background
    )
