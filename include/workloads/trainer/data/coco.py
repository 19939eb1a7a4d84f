"""Read COCO's annotations. Coordinates become shares of the image's width and height."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.examples import Array, choose
from trainer.errors import BadInputError


@dataclass(frozen=True)
class SceneObject:
    """One object, or a crowd of them, with its class and its outline."""

    label: int
    box: tuple[float, float, float, float]  # left, top, right, bottom
    polygons: list[Array]
    crowd: bool = False


@dataclass(frozen=True)
class Scene:
    """One image and the objects in it."""

    file: str | None  # None for a synthetic scene
    objects: list[SceneObject]


def read_coco(root: Path, fraction: float, with_polygons: bool) -> tuple[list[Scene], list[Scene], int]:
    """The scenes to train on, those held out, and the number of classes."""
    labels: dict[int, int] = {}
    train = [
        Scene(scene.file, objects)
        for scene in read_split(root, "train", labels, with_polygons)
        if (objects := [item for item in scene.objects if not item.crowd and has_area(item)])
    ]
    held_out = read_split(root, "val", labels, with_polygons=False)
    train, held_out = ([part[index] for index in choose(len(part), fraction)] for part in (train, held_out))
    if not any(not item.crowd for scene in held_out for item in scene.objects):
        raise BadInputError(f"the validation images chosen from {root} have no objects")
    return train, held_out, len(labels)


def has_area(item: SceneObject) -> bool:
    """Returns whether any of the object's box is inside its image."""
    left, top, right, bottom = item.box
    return min(min(right, 1) - max(left, 0), min(bottom, 1) - max(top, 0)) > 1e-5


def read_split(root: Path, split: str, labels: dict[int, int], with_polygons: bool) -> list[Scene]:
    """Adds the file's categories to `labels`."""
    files = sorted(root.glob(f"annotations/instances_{split}*.json"))
    if not files:
        raise BadInputError(
            f"{root} is not in COCO's layout: it has no annotations/instances_{split}2017.json"
        )
    file = files[-1]
    folder = root / file.stem.removeprefix("instances_")
    if not folder.is_dir():
        raise BadInputError(f"the images of {file} should be in {folder}")
    try:
        content = json.loads(file.read_bytes())
        for category in content["categories"]:
            labels.setdefault(category["id"], len(labels) + 1)
        sizes = {image["id"]: (image["width"], image["height"]) for image in content["images"]}
        scenes = {image["id"]: Scene(str(folder / image["file_name"]), []) for image in content["images"]}
        for entry in content["annotations"]:
            item = read_object(entry, labels, sizes[entry["image_id"]], with_polygons)
            scenes[entry["image_id"]].objects.append(item)
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise BadInputError(f"{file} is not a COCO instances file: {error!r}") from error
    return list(scenes.values())


def read_object(
    entry: Any, labels: dict[int, int], size: tuple[int, int], with_polygons: bool
) -> SceneObject:
    """Returns the object of one annotation, in an image of the given width and height."""
    left, top, width, height = entry["bbox"]
    box = left / size[0], top / size[1], (left + width) / size[0], (top + height) / size[1]
    crowd, polygons = bool(entry.get("iscrowd")), []
    if with_polygons and not crowd:
        if not isinstance(entry.get("segmentation"), list):
            raise ValueError(f"annotation {entry.get('id')} has no polygons, which maskrcnn needs")
        polygons = [
            np.reshape(points, (-1, 2)) / size for points in entry["segmentation"] if len(points) >= 6
        ]
    return SceneObject(labels[entry["category_id"]], box, polygons, crowd)
