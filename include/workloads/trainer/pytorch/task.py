"""What the PyTorch engine needs of a model."""

from torch import Tensor, nn

Tensors = dict[str, Tensor]


class Task(nn.Module):
    """A network with its loss, which `forward` returns."""

    def predict(self, batch: Tensors) -> Tensor:
        """The outputs that accuracy is judged on."""
        raise NotImplementedError

    def infer(self, batch: Tensors) -> Tensor:
        """The work that --mode inference times."""
        return self.predict(batch)
