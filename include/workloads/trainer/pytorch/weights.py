"""Read a state dict into a network."""

import pickle
from pathlib import Path

import torch
from torch import nn

from trainer.errors import BadInputError


def load_weights(network: nn.Module, path: Path) -> None:
    try:
        network.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
    except (RuntimeError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise BadInputError(f"{path} doesn't hold weights for this model: {str(error)[:300]}") from error
