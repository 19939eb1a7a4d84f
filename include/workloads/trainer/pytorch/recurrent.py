"""An LSTM that runs in the precision that was asked for."""

import warnings

import torch
from torch import Tensor, nn

LstmState = tuple[Tensor, Tensor]

# cuDNN packs the cast weights on every call, as it does under autocast.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def run_lstm(lstm: nn.LSTM, inputs: Tensor, state: LstmState | None = None) -> tuple[Tensor, LstmState]:
    """Autocast runs cuDNN's LSTM in fp16 even when set to bf16, and fails in fp16 on most CPUs."""
    device = inputs.device.type
    dtype = torch.get_autocast_dtype(device)
    if not torch.is_autocast_enabled(device) or (device, dtype) == ("cuda", torch.float16):
        outputs, final = lstm(inputs, state)
        return outputs, final
    weights = {name: weight.to(dtype) for name, weight in lstm.named_parameters()}
    with torch.autocast(device, enabled=False):
        outputs, final = torch.func.functional_call(lstm, weights, (inputs.to(dtype), state))
    return outputs, final
