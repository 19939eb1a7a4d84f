"""The PyTorch model of each family."""

from trainer.data.examples import Data
from trainer.options import Options
from trainer.pytorch.classifiers import ImageClassifier
from trainer.pytorch.task import Task


def build_task(options: Options, data: Data) -> Task:
    return ImageClassifier(options, data)
