"""A bidirectional LSTM that classifies text."""

import torch
from torch import Tensor, nn

from trainer.pytorch.initialise import initialise_like_keras
from trainer.pytorch.recurrent import run_lstm
from trainer.pytorch.task import Task, Tensors
from trainer.sizes import LSTM_EMBEDDING, LSTM_UNITS


class BidirectionalLstm(Task):
    def __init__(self, vocabulary: int, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, LSTM_EMBEDDING)
        self.lstm = nn.LSTM(LSTM_EMBEDDING, LSTM_UNITS, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(2 * LSTM_UNITS, classes))
        self.apply(initialise_like_keras)

    def predict(self, batch: Tensors) -> Tensor:
        _, (final, _) = run_lstm(self.lstm, self.embedding(batch["inputs"]))
        logits: Tensor = self.head(torch.cat([final[0], final[1]], dim=1))
        return logits

    def forward(self, batch: Tensors) -> Tensor:
        return nn.functional.cross_entropy(self.predict(batch), batch["labels"])
