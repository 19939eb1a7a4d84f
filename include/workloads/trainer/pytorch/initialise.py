"""Keras's default initial weights, so that a model learns at the same pace in every framework."""

from torch import nn


def initialise_like_keras(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    elif isinstance(layer, nn.Embedding):
        nn.init.uniform_(layer.weight, -0.05, 0.05)
    elif isinstance(layer, nn.LSTM):
        for name, parameter in layer.named_parameters():
            if name.startswith("weight"):
                (nn.init.xavier_uniform_ if name.startswith("weight_ih") else nn.init.orthogonal_)(parameter)
            else:
                nn.init.zeros_(parameter)
            if name.startswith("bias_ih"):
                nn.init.ones_(parameter[layer.hidden_size : 2 * layer.hidden_size])  # the forget gate
