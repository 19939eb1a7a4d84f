"""The models, and the defaults that they share across frameworks."""

from dataclasses import dataclass
from typing import Literal

Family = Literal["images", "detection", "ratings", "translation", "language", "sentiment"]

THROUGHPUT_UNITS: dict[Family, str] = {
    "images": "images/s",
    "detection": "images/s",
    "ratings": "samples/s",
    "sentiment": "samples/s",
    "translation": "tokens/s",
    "language": "tokens/s",
}
MOMENTUM = 0.9
ADAM_EPSILON = 1e-8


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    batch_size: int
    optimizer: str
    learning_rate: float
    image_shape: tuple[int, int, int] = (224, 224, 3)  # height, width, channels
    small_image_px: int = 64
    max_gradient_norm: float | None = None
    in_keras: bool = False


MODELS = {
    "lenet": ModelSpec("images", 32, "adam", 1e-3, (28, 28, 1), 28, in_keras=True),
    "alexnet": ModelSpec("images", 256, "momentum", 1e-2, in_keras=True),
    "vgg16": ModelSpec("images", 64, "momentum", 1e-3),
    "resnet50": ModelSpec("images", 64, "momentum", 1e-3, in_keras=True),
    "resnet101": ModelSpec("images", 64, "momentum", 1e-3),
    "resnet152": ModelSpec("images", 32, "momentum", 1e-3),
    "inception3": ModelSpec("images", 64, "momentum", 1e-3, (299, 299, 3), 80),
    "inception4": ModelSpec("images", 32, "momentum", 1e-3, (299, 299, 3), 80),
    "ssd300": ModelSpec("detection", 32, "momentum", 1e-3, (300, 300, 3), max_gradient_norm=10),
    "ssd300-resnet34": ModelSpec("detection", 32, "momentum", 1e-3, (300, 300, 3), in_keras=True),
    "maskrcnn": ModelSpec(
        "detection", 4, "momentum", 1e-3, (800, 1088, 3), max_gradient_norm=10, in_keras=True
    ),
    "ncf": ModelSpec("ratings", 2048, "adam", 1e-3, in_keras=True),
    "gnmt": ModelSpec("translation", 128, "adam", 1e-3, max_gradient_norm=5, in_keras=True),
    "transformer-xl": ModelSpec("language", 32, "adam", 2.5e-4, max_gradient_norm=0.25, in_keras=True),
    "lstm": ModelSpec("sentiment", 32, "adam", 1e-3, in_keras=True),
    "llm-tiny": ModelSpec("language", 8, "adam", 1e-3, max_gradient_norm=1),
    "llm-130m": ModelSpec("language", 16, "adam", 3e-4, max_gradient_norm=1),
    "llm-1b": ModelSpec("language", 8, "adam", 1e-4, max_gradient_norm=1),
    "llm-3b": ModelSpec("language", 4, "adam", 1e-4, max_gradient_norm=1),
    "llm-7b": ModelSpec("language", 2, "adam", 1e-4, max_gradient_norm=1),
}
