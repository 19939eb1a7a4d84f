"""The data of each family of models."""

from collections.abc import Callable

from trainer.catalogue import Family
from trainer.data import images
from trainer.data.examples import Data
from trainer.options import Options

LOADERS: dict[Family, Callable[[Options], Data]] = {
    "images": images.load,
}


def load(options: Options) -> Data:
    return LOADERS[options.spec.family](options)
