"""Accuracy for classes, rankings and tokens, computed the same way for every framework."""

import numpy as np

from trainer.data.examples import IGNORED_LABEL, Array, Batch


class TopOne:
    def judge(self, batch: Batch, outputs: Array) -> list[tuple[bool, float]]:
        logits, labels = outputs.astype(np.float64), batch["labels"]
        losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
        return list(zip((logits.argmax(axis=1) == labels).tolist(), losses.tolist(), strict=True))

    def summarise(self, records: list[tuple[bool, float]]) -> dict[str, float]:
        accuracy, loss = np.mean(records, axis=0).tolist()
        return {"accuracy": accuracy, "validation_loss": loss}


class HitRateAtTen:
    """Whether the first candidate, the item that the user chose, is among the ten best scored."""

    def judge(self, batch: Batch, outputs: Array) -> list[bool]:
        # Ties count against it, or a constant output would score 1.
        not_beaten = ~(outputs[:, 1:] < outputs[:, :1])
        return list(not_beaten.sum(axis=1) < 10)

    def summarise(self, records: list[bool]) -> dict[str, float]:
        return {"accuracy": float(np.mean(records))}


class NextToken:
    def judge(self, batch: Batch, outputs: Array) -> list[tuple[int, int]]:
        labels = batch["labels"]
        return list(zip((outputs == labels).sum(axis=1), (labels != IGNORED_LABEL).sum(axis=1), strict=True))

    def summarise(self, records: list[tuple[int, int]]) -> dict[str, float]:
        correct, total = np.sum(records, axis=0)
        return {"accuracy": float(correct / total)}
