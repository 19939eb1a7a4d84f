"""Image classifiers."""

import torch
from torch import Tensor, nn

from trainer.data.examples import Data
from trainer.options import Options
from trainer.pytorch.initialise import initialise_like_keras
from trainer.pytorch.task import Task, Tensors


def lenet(classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
    )


def build_network(model: str, classes: int) -> nn.Module:
    # timm and torchvision take seconds to import, which would count towards LeNet's duration and energy.
    network: nn.Module
    if model == "lenet":
        network = lenet(classes)
    elif model.startswith("inception"):
        import timm

        network = timm.create_model(model.replace("inception", "inception_v"), num_classes=classes)
    else:
        import torchvision

        network = torchvision.models.get_model(model, num_classes=classes)
    return network.apply(initialise_like_keras) if model in ("lenet", "alexnet") else network


def memory_format(options: Options) -> torch.memory_format:
    """Channels last is for tensor cores, which plain fp32 does not use."""
    return torch.contiguous_format if options.precision == "fp32" else torch.channels_last


class ImageClassifier(Task):
    def __init__(self, options: Options, data: Data) -> None:
        super().__init__()
        self._format = memory_format(options)
        self.network = build_network(options.model, data.classes).to(memory_format=self._format)

    def predict(self, batch: Tensors) -> Tensor:
        images = batch["inputs"].permute(0, 3, 1, 2).contiguous(memory_format=self._format)
        logits: Tensor = self.network((images / 127.5).sub_(1))
        return logits

    def forward(self, batch: Tensors) -> Tensor:
        return nn.functional.cross_entropy(self.predict(batch), batch["labels"])
