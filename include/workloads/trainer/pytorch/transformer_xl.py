"""Transformer-XL (Dai et al., 2019): relative attention over a segment and a memory of the one before."""

from typing import Self

import torch
from torch import Tensor, nn

from trainer.pytorch.task import Task, Tensors
from trainer.sizes import XL_DROPOUT, XL_HEADS, xl_cutoffs


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.position, self.output = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(XL_HEADS, 1, width // XL_HEADS))
        self.position_bias = nn.Parameter(torch.zeros(XL_HEADS, 1, width // XL_HEADS))
        self.dropout = nn.Dropout(XL_DROPOUT)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(), nn.Dropout(XL_DROPOUT), nn.Linear(4 * width, width)
        )
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, hidden: Tensor, memory: Tensor, encodings: Tensor, distances: Tensor) -> Tensor:
        def by_head(features: Tensor) -> Tensor:
            return torch.unflatten(features, -1, (XL_HEADS, -1)).transpose(-2, -3)

        keys, values = map(by_head, self.key_value(torch.cat([memory, hidden], dim=1)).chunk(2, dim=2))
        queries = by_head(self.query(hidden))
        by_distance = (queries + self.position_bias) @ by_head(self.position(encodings)).mT
        by_position = by_distance.gather(3, distances.clamp(min=0).expand_as(by_distance))
        scores = ((queries + self.content_bias) @ keys.mT + by_position) * queries.shape[3] ** -0.5
        attended = scores.masked_fill(distances < 0, -torch.inf).softmax(dim=3) @ values
        hidden = self.attention_norm(hidden + self.dropout(self.output(attended.transpose(1, 2).flatten(2))))
        output: Tensor = self.feed_forward_norm(hidden + self.dropout(self.feed_forward(hidden)))
        return output


class TransformerXl(Task):
    def __init__(self, vocabulary: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.dropout = nn.Dropout(XL_DROPOUT)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(width, vocabulary, xl_cutoffs(vocabulary), div_value=1)
        self._memories: list[Tensor] = []

    def train(self, mode: bool = True) -> Self:
        self._memories = []  # training and evaluation read different texts
        return super().train(mode)

    def features(self, words: Tensor) -> Tensor:
        hidden: Tensor = self.dropout(self.embedding(words))
        _, length, width = hidden.shape
        positions = torch.arange(2 * length, device=words.device)
        angles = positions[:, None] * 10_000 ** (-torch.arange(0, width, 2, device=words.device) / width)
        encodings = torch.cat([angles.sin(), angles.cos()], dim=1)
        distances = positions[length:, None] - positions
        if not self._memories or self._memories[0].shape != hidden.shape:
            self._memories = [torch.zeros_like(hidden) for _ in self.layers]
        for depth, layer in enumerate(self.layers):
            memory, self._memories[depth] = self._memories[depth], hidden.detach()
            hidden = layer(hidden, memory, encodings, distances)
        return nn.functional.dropout(hidden, XL_DROPOUT, self.training)

    def forward(self, batch: Tensors) -> Tensor:
        # The module's own loss skips clusters that a batch lacks, which stalls DistributedDataParallel.
        features, labels = self.features(batch["inputs"]).flatten(0, 1), batch["labels"].flatten().long()
        head_labels, losses, cutoffs = labels, [], self.softmax.cutoffs
        for cluster, tail in enumerate(self.softmax.tail):
            [rows] = torch.where((labels >= cutoffs[cluster]) & (labels < cutoffs[cluster + 1]))
            head_labels = head_labels.index_fill(0, rows, cutoffs[0] + cluster)
            losses.append(summed_loss(tail(features[rows]), labels[rows] - cutoffs[cluster]))
        return sum(losses, summed_loss(self.softmax.head(features), head_labels)) / len(labels)

    def predict(self, batch: Tensors) -> Tensor:
        # Row by row: a whole batch's probabilities of every word take gigabytes.
        return torch.stack(
            [self.softmax.log_prob(row).argmax(dim=1) for row in self.features(batch["inputs"])]
        )

    def infer(self, batch: Tensors) -> Tensor:
        """Scoring the text, as for a perplexity."""
        return self.forward(batch)


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), labels, reduction="sum")
