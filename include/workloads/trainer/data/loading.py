"""The data of each family of models."""

from collections.abc import Callable

from trainer.catalogue import Family
from trainer.data import detection, images, language, ratings, sentiment, translation
from trainer.data.examples import Data
from trainer.options import Options

LOADERS: dict[Family, Callable[[Options], Data]] = {
    "images": images.load,
    "detection": detection.load,
    "ratings": ratings.load,
    "sentiment": sentiment.load,
    "translation": translation.load,
    "language": language.load,
}


def load(options: Options) -> Data:
    return LOADERS[options.spec.family](options)
