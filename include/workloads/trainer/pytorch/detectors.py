"""torchvision's SSD300 on VGG-16."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models import detection

from trainer.data.average_precision import MAX_DETECTIONS
from trainer.data.examples import Data
from trainer.options import Options
from trainer.pytorch.task import Task, Tensors
from trainer.pytorch.weights import load_weights


def ssd(options: Options, classes: int) -> Any:
    """Returns the network, which is on part of ResNet-18 if it is small."""
    shared = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    if options.small:
        features = nn.Sequential(
            *(
                models.resnet18().get_submodule(name)
                for name in ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2")
            )
        )
        anchors = detection.anchor_utils.DefaultBoxGenerator([[2]], scales=[0.3, 0.7])
        return detection.ssd.SSD(
            features,
            anchors,
            options.image_shape[:2],
            classes,
            detections_per_img=20,
            topk_candidates=50,
            **shared,
        )
    network = detection.ssd300_vgg16(weights_backbone=None, num_classes=classes, **shared)
    if options.backbone_weights:
        vgg = models.vgg16()
        load_weights(vgg, options.backbone_weights)
        pretrained, own = convolutions(vgg), convolutions(network.backbone)
        for source, destination in zip(pretrained, own, strict=False):  # SSD's extra layers come last
            destination.load_state_dict(source.state_dict())
    return network


def convolutions(network: nn.Module) -> list[nn.Conv2d]:
    """Returns a network's convolutions, in order."""
    return [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]


class Detector(Task):
    """torchvision's SSD with its own loss and suppression."""

    def __init__(self, options: Options, data: Data) -> None:
        super().__init__()
        self.network = ssd(options, data.classes)

    def _images(self, batch: Tensors) -> Tensor:
        return batch["inputs"].permute(0, 3, 1, 2) / 255

    def forward(self, batch: Tensors) -> Tensor:
        """Returns the sum of the box and class losses."""
        targets = [
            {name: batch[name][image, :count] for name in ("boxes", "labels")}
            for image, count in enumerate((batch["labels"] > 0).sum(dim=1).tolist())
        ]
        losses = self.network(list(self._images(batch)), targets)
        return torch.stack([loss.float() for loss in losses.values()]).sum()

    def predict(self, batch: Tensors) -> Tensor:
        """Returns each image's rows of box, score and label."""
        results = self.network(list(self._images(batch)))
        rows = torch.zeros(len(results), MAX_DETECTIONS, 6, device=batch["inputs"].device)
        for image_rows, result in zip(rows, results, strict=True):
            found = torch.column_stack([result[name].float() for name in ("boxes", "scores", "labels")])
            image_rows[: len(found)] = found[:MAX_DETECTIONS]
        return rows

    def infer(self, batch: Tensors) -> Tensor:
        """SSD stops before non-maximum suppression, a host loop whose length depends on the weights."""
        images, _ = self.network.transform(list(self._images(batch)))
        features = self.network.backbone(images.tensors)
        maps = [features] if isinstance(features, Tensor) else list(features.values())
        logits: Tensor = self.network.head(maps)["cls_logits"]
        return logits
