"""GNMT (Wu et al., 2016) with four layers a side: residual LSTMs joined by additive attention."""

import torch
from torch import Tensor, nn

from trainer.data.examples import IGNORED_LABEL
from trainer.data.vocabulary import PADDING
from trainer.pytorch.recurrent import LstmState, run_lstm
from trainer.pytorch.task import Task, Tensors
from trainer.sizes import GNMT_DROPOUT, GNMT_LABEL_SMOOTHING

Source = tuple[Tensor, Tensor, Tensor]  # encoded words, their attention keys, and where the padding is


class Gnmt(Task):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()

        def lstms(*input_widths: int) -> list[nn.LSTM]:
            return [nn.LSTM(inputs, width, batch_first=True) for inputs in input_widths]

        self.embedding = nn.Embedding(vocabulary, width)
        self.dropout = nn.Dropout(GNMT_DROPOUT)
        self.rightward, self.leftward = lstms(width, width)
        self._encoder = lstms(2 * width, width, width)
        self._decoder = lstms(width, 2 * width, 2 * width, 2 * width)
        self.layers = nn.ModuleList(self._encoder + self._decoder)
        self.query, self.key = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.alignment = nn.Linear(width, 1, bias=False)
        self.classifier = nn.Linear(width, vocabulary)

    def encode(self, words: Tensor) -> Source:
        padding = words == PADDING
        # Each sentence is reversed within its own length, so that the leftward pass meets padding last.
        positions = torch.arange(words.shape[1], device=words.device)
        lengths = (~padding).sum(dim=1, keepdim=True)
        reversal = torch.where(padding, positions, lengths - 1 - positions)[..., None]
        embedded = self.dropout(self.embedding(words))
        leftward = run_lstm(self.leftward, embedded.take_along_dim(reversal, 1))[0].take_along_dim(
            reversal, 1
        )
        hidden = torch.cat([run_lstm(self.rightward, embedded)[0], leftward], dim=2)
        for depth, layer in enumerate(self._encoder):
            output, _ = run_lstm(layer, self.dropout(hidden))
            hidden = output + hidden if depth else output
        return hidden, self.key(hidden), padding

    def decode(self, words: Tensor, source: Source, states: list[LstmState | None]) -> Tensor:
        """Logits of the words that follow `words`. Advances `states`."""
        encoded, keys, padding = source
        hidden, states[0] = run_lstm(self._decoder[0], self.dropout(self.embedding(words)), states[0])
        scores = self.alignment(torch.tanh(self.query(hidden)[:, :, None] + keys[:, None])).squeeze(3)
        context = scores.masked_fill(padding[:, None], -torch.inf).softmax(dim=2) @ encoded
        for depth, layer in enumerate(self._decoder[1:], 1):
            inputs = self.dropout(torch.cat([hidden, context], dim=2))
            output, states[depth] = run_lstm(layer, inputs, states[depth])
            hidden = output + hidden if depth > 1 else output
        logits: Tensor = self.classifier(hidden)
        return logits

    def _teacher_forced(self, batch: Tensors) -> Tensor:
        return self.decode(batch["earlier_words"], self.encode(batch["inputs"]), [None] * len(self._decoder))

    def forward(self, batch: Tensors) -> Tensor:
        logits, labels = self._teacher_forced(batch).flatten(0, 1), batch["labels"].flatten()
        return nn.functional.cross_entropy(
            logits, labels, ignore_index=IGNORED_LABEL, label_smoothing=GNMT_LABEL_SMOOTHING
        )

    def predict(self, batch: Tensors) -> Tensor:
        return self._teacher_forced(batch).argmax(dim=2)

    def infer(self, batch: Tensors) -> Tensor:
        """Greedy decoding for as long as the reference, so that the work doesn't depend on the weights."""
        source = self.encode(batch["inputs"])
        states: list[LstmState | None] = [None] * len(self._decoder)
        words = [batch["earlier_words"][:, :1]]
        for _ in range(batch["labels"].shape[1]):
            words.append(self.decode(words[-1], source, states).argmax(dim=2))
        return torch.cat(words[1:], dim=1)
