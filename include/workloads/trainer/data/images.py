"""Images to classify, as bytes in height, width, channel order."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from trainer.data.examples import (
    SYNTHETIC_HELD_OUT_EXAMPLES,
    Array,
    Batch,
    Data,
    Examples,
    InMemory,
    choose,
    split,
    synthetic_train_examples,
)
from trainer.data.metrics import TopOne
from trainer.errors import BadInputError
from trainer.options import Options

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}
IMAGENET_CLASSES = 1000
CENTRE_CROP_SHARE = 0.875
Shape = tuple[int, int, int]
Box = tuple[float, float, float, float]


def load(options: Options) -> Data:
    if options.synthetic:
        return synthetic(options)
    return digits(options) if options.data == "digits" else folders(options)


def synthetic(options: Options) -> Data:
    """Noise over a coarse pattern that gives the class away."""
    height, width, channels = options.image_shape
    classes = 10 if options.small or options.model == "lenet" else IMAGENET_CLASSES
    random = np.random.default_rng(options.seed)
    patterns = random.integers(192, size=(classes, 4, 4, channels), dtype=np.uint8)

    def examples(count: int) -> InMemory:
        labels = random.integers(classes, size=count)
        images = random.integers(64, size=(count, height, width, channels), dtype=np.uint8)
        images += (
            patterns[labels].take(np.arange(width) * 4 // width, 2).take(np.arange(height) * 4 // height, 1)
        )
        return InMemory(inputs=images, labels=labels)

    return Data(
        examples(synthetic_train_examples(options)), examples(SYNTHETIC_HELD_OUT_EXAMPLES), TopOne(), classes
    )


def digits(options: Options) -> Data:
    from sklearn.datasets import load_digits

    source, shape = load_digits(), options.image_shape
    scans = (source.images * 255 / 16).astype(np.uint8)
    images = np.stack([pixels(Image.fromarray(scan), shape) for scan in scans])
    everything = InMemory(inputs=images, labels=source.target)
    train, held_out = split(len(everything), options.data_fraction)
    return Data(everything.subset(train), everything.subset(held_out), TopOne(), classes=10)


def folders(options: Options) -> Data:
    """PATH/train/CLASS/* with PATH/val/CLASS/*, or PATH/CLASS/*."""
    root, fraction = Path(options.data), options.data_fraction
    files = image_files(root / "train" if (root / "train").is_dir() else root)
    labels = {name: label for label, name in enumerate(sorted({file.parent.name for file in files}))}
    if len(labels) < 2:
        raise BadInputError(f"{root} has one class, {files[0].parent.name}: give a folder of class folders")
    if (root / "train").is_dir() and (root / "val").is_dir():
        validation = image_files(root / "val")
        if unknown := {file.parent.name for file in validation} - set(labels):
            raise BadInputError(f"{root / 'val'} has the class {min(unknown)}, which {root / 'train'} lacks")
        train = [files[index] for index in choose(len(files), fraction)]
        held_out = [validation[index] for index in choose(len(validation), fraction)]
    else:
        train, held_out = ([files[index] for index in part] for part in split(len(files), fraction))
    return Data(
        ImageFiles(train, labels, options.image_shape, options.distortions),
        ImageFiles(held_out, labels, options.image_shape, distortions=False),
        TopOne(),
        classes=len(labels),
    )


def image_files(folder: Path) -> list[Path]:
    files = sorted(
        file
        for file in folder.glob("*/*")
        if file.suffix.lower() in IMAGE_SUFFIXES and "." not in (file.name[0], file.parent.name[0])
    )
    if not files:
        raise BadInputError(f"{folder} has no images in class folders, such as {folder / 'cat' / '1.jpg'}")
    return files


class ImageFiles(Examples):
    in_files = True

    def __init__(self, files: list[Path], labels: dict[str, int], shape: Shape, distortions: bool) -> None:
        self._files = [str(file) for file in files]  # far cheaper than Paths to send to each worker
        self._labels = np.array([labels[file.parent.name] for file in files])
        self._shape, self._distortions = shape, distortions

    def __len__(self) -> int:
        return len(self._files)

    def batch(self, indices: Array, seed: int) -> Batch:
        images = np.stack([self._read(int(index), seed) for index in indices])
        return {"inputs": images, "labels": self._labels[indices]}

    def _read(self, index: int, seed: int) -> Array:
        image = open_image(self._files[index])
        if not self._distortions:
            return pixels(image, self._shape, centre_crop(*image.size))
        random = np.random.default_rng([seed, index])
        image = resize(image, self._shape, random_crop(*image.size, random))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return pixels(distort_colours(image, random), self._shape)


def open_image(file: str) -> Image.Image:
    try:
        with Image.open(file) as image:
            return image.convert("RGB")
    except OSError as error:
        raise BadInputError(f"can't read the image {file}: {error}") from error


def resize(image: Image.Image, shape: Shape, crop: Box | None = None) -> Image.Image:
    return image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR, crop)


def pixels(image: Image.Image, shape: Shape, crop: Box | None = None) -> Array:
    return np.asarray(resize(image, shape, crop).convert("L" if shape[2] == 1 else "RGB")).reshape(shape)


def centre_crop(width: int, height: int) -> Box:
    side = min(width, height) * CENTRE_CROP_SHARE
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def random_crop(width: int, height: int, random: np.random.Generator) -> Box:
    area, aspect = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
    crop_width = min(width, math.ceil(math.sqrt(area * aspect)))
    crop_height = min(height, math.ceil(math.sqrt(area / aspect)))
    left, top = random.integers([width - crop_width + 1, height - crop_height + 1]).tolist()
    return left, top, left + crop_width, top + crop_height


def distort_colours(image: Image.Image, random: np.random.Generator) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(random.uniform(0.6, 1.4))
    return image
