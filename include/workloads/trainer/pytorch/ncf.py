"""Neural collaborative filtering (He et al., 2017): matrix factorisation beside a perceptron."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from trainer.pytorch.initialise import initialise_like_keras
from trainer.pytorch.task import Task, Tensors
from trainer.sizes import NCF_FACTORS, NCF_LAYERS


class Ncf(Task):
    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        self.user_factors = nn.Embedding(users, NCF_FACTORS)
        self.item_factors = nn.Embedding(items, NCF_FACTORS)
        self.user_features = nn.Embedding(users, NCF_LAYERS[0] // 2)
        self.item_features = nn.Embedding(items, NCF_LAYERS[0] // 2)
        self.perceptron = nn.Sequential(
            *(layer for widths in pairwise(NCF_LAYERS) for layer in (nn.Linear(*widths), nn.ReLU()))
        )
        self.head = nn.Linear(NCF_FACTORS + NCF_LAYERS[-1], 1)
        self.apply(initialise_like_keras)

    def predict(self, batch: Tensors) -> Tensor:
        users, items = batch["inputs"].unbind(dim=-1)
        product = self.user_factors(users) * self.item_factors(items)
        hidden = self.perceptron(torch.cat([self.user_features(users), self.item_features(items)], dim=-1))
        logits: Tensor = self.head(torch.cat([product, hidden], dim=-1))
        return logits.squeeze(-1)

    def forward(self, batch: Tensors) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self.predict(batch), batch["labels"])
