"""MLPerf's SSD300, on ResNet-34."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, ResNet

from trainer.options import Options
from trainer.presets import IMAGENET_MEAN, IMAGENET_STD, SSD_NEGATIVES_PER_POSITIVE, SsdShape
from trainer.pytorch.classifiers import memory_format
from trainer.pytorch.initialise import initialise_like_keras
from trainer.pytorch.task import Task, Tensors
from trainer.pytorch.weights import load_weights


def backbone(shape: SsdShape, options: Options) -> nn.Module:
    """Returns a ResNet's first three stages. The third has no stride, so that small objects stay visible."""
    resnet = ResNet(BasicBlock, shape.resnet_blocks)
    if options.backbone_weights:
        load_weights(resnet, options.backbone_weights)
    resnet.layer3[0].conv1.stride = resnet.layer3[0].downsample[0].stride = (1, 1)
    return nn.Sequential(*list(resnet.children())[:7])


class Ssd(Task):
    """A detector that gives four offsets and each class's score for every default box."""

    mean: Tensor
    std: Tensor

    def __init__(self, options: Options, shape: SsdShape, classes: int) -> None:
        super().__init__()
        self._format, self._outputs_per_box = memory_format(options), 4 + classes
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD), persistent=False)
        self.stages = nn.ModuleList([backbone(shape, options)])
        for before, level in pairwise(shape.levels):
            stage = nn.Sequential(
                nn.Conv2d(before.channels, level.channels // 2, 1),
                nn.ReLU(inplace=True),
                nn.Conv2d(level.channels // 2, level.channels, 3, level.stride, padding=level.stride - 1),
                nn.ReLU(inplace=True),
            )
            self.stages.append(stage.apply(initialise_like_keras))
        self.heads = nn.ModuleList(
            nn.Conv2d(level.channels, len(level.box_sizes_px) * self._outputs_per_box, 3, padding=1)
            for level in shape.levels
        ).apply(initialise_like_keras)
        self.to(memory_format=self._format)

    def _offsets_and_logits(self, batch: Tensors) -> tuple[Tensor, Tensor]:
        images = (batch["inputs"] - self.mean) / self.std
        features, outputs = images.permute(0, 3, 1, 2).contiguous(memory_format=self._format), []
        for stage, head in zip(self.stages, self.heads, strict=True):
            features = stage(features)
            outputs.append(head(features).permute(0, 2, 3, 1).reshape(len(images), -1, self._outputs_per_box))
        offsets, logits = torch.cat(outputs, dim=1).float().tensor_split([4], dim=2)
        return offsets, logits

    def predict(self, batch: Tensors) -> Tensor:
        offsets, logits = self._offsets_and_logits(batch)
        return torch.cat([offsets, logits.softmax(dim=2)], dim=2)

    def forward(self, batch: Tensors) -> Tensor:
        """Returns the loss of the matched boxes and of the background boxes that are most wrong."""
        offsets, logits = self._offsets_and_logits(batch)
        labels = batch["labels"].long()
        matched = labels > 0
        matches = matched.sum(dim=1, keepdim=True)
        box_losses = nn.functional.smooth_l1_loss(offsets, batch["offsets"], reduction="none").sum(dim=2)
        class_losses = -logits.log_softmax(dim=2).gather(2, labels[..., None])[..., 0]
        ranks = class_losses.detach().masked_fill(matched, -1).argsort(dim=1, descending=True).argsort(dim=1)
        counted = matched | (ranks < SSD_NEGATIVES_PER_POSITIVE * matches)
        return ((box_losses * matched + class_losses * counted) / matches).sum(dim=1).mean()
