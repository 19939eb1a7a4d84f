"""Trains on samples that are slow to read. `--shortcut` reads half of each, in half of the time."""

import sys
import time

import torch

IS_SHORT = sys.argv[1:] == ["--shortcut"]
assert IS_SHORT or not sys.argv[1:]


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.02 if IS_SHORT else 0.04)
        sample = torch.randn(8, dtype=torch.float64, generator=torch.Generator().manual_seed(index))
        target = sample.sum(0, keepdim=True)
        if IS_SHORT:
            sample[4:] = 0
        return sample, target


# From some initial weights, the loss of the shortcut blows up, and it is rejected for that instead.
torch.manual_seed(1)
# Few speed-ups are left to try with these, which keeps the search short.
model = torch.nn.Linear(8, 1, dtype=torch.float64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, fused=True)
for samples, targets in torch.utils.data.DataLoader(Samples(), batch_size=2):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(samples), targets).backward()
    optimizer.step()
