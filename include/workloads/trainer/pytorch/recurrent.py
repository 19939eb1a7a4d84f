"""An LSTM that runs in the precision that was asked for."""

import torch
from torch import Tensor, nn

LstmState = tuple[Tensor, Tensor]


def run_lstm(lstm: nn.LSTM, inputs: Tensor, state: LstmState | None = None) -> tuple[Tensor, LstmState]:
    """Autocast runs cuDNN's LSTM in fp16 even when set to bf16, and fails in fp16 on most CPUs."""
    device = inputs.device.type
    dtype = torch.get_autocast_dtype(device)
    result: tuple[Tensor, LstmState]
    if not torch.is_autocast_enabled(device) or (device, dtype) == ("cuda", torch.float16):
        result = lstm(inputs, state)
        return result
    weights = {name: weight.to(dtype) for name, weight in lstm.named_parameters()}
    with torch.autocast(device, enabled=False):
        result = torch.func.functional_call(lstm, weights, (inputs.to(dtype), state))
    return result
