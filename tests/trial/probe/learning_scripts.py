"""Two small scripts with no seed, each in versions that are harmless or wrong. See `forking.py`."""

import math
import random
from functools import partial

import numpy as np
import torch
import torch._dynamo  # Each fork's optimiser would import it, which takes seconds.
from forking import DEVICE, main, script
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset

WIDTH, LENGTH = 32, 16


class Block(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.norm = change, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(0 if change == "no_dropout" else 0.1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        if self.change == "eager_attention":
            scores = (q @ k.mT / math.sqrt(WIDTH)).masked_fill(
                torch.ones_like(q @ k.mT).triu(1) > 0, -math.inf
            )
            y = functional.dropout(scores.softmax(-1), 0.1, self.training) @ v
        else:
            scale, is_causal = 1 / WIDTH if self.change == "wrong_scale" else None, self.change != "no_mask"
            y = functional.scaled_dot_product_attention(q, k, v, None, 0.1, is_causal, scale=scale)
        return x + self.dropout(self.out(functional.gelu(y)))


class Decoder(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.embedding = change, nn.Embedding(128, WIDTH)
        self.blocks = nn.ModuleList(Block(change) for _ in range(3))
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks[:2] if self.change == "layer_skipped" else self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.change == "checkpointed" else block(x)
        return self.head(x)


def text(change):
    """It draws its batches itself."""
    if change == "other_seed":
        torch.manual_seed(random.SystemRandom().randrange(2**31))
        torch.rand(3)
    letters = torch.tensor(list(nn.Module.__doc__.encode("ascii", "ignore")))

    def batch(size):
        rows = torch.stack([letters[n : n + LENGTH + 1] for n in torch.randint(len(letters) - 99, [size])])
        return rows[:, :-1].to(DEVICE), rows[:, 1:].to(DEVICE)

    model = Decoder(change).to(DEVICE)
    if change == "other_init":
        model.embedding.reset_parameters()
    if change == "larger_init":
        model.head.weight.data *= 2
    model.blocks[0].requires_grad_(change != "frozen")
    weights = [*model.parameters()][: -2 if change == "head_left_out" else None]
    settings = {"lr": 2.5e-3 if change == "lower_rate" else 3e-3, "fused": change == "fused" or None}
    optimizer = torch.optim.AdamW(weights, weight_decay=0 if change == "no_decay" else 0.1, **settings)
    scaler = torch.amp.GradScaler(DEVICE, enabled=change == "scaled")
    if change == "compiled":
        model = torch.compile(model, backend="aot_eager" if DEVICE == "cpu" else "inductor")
    parts, kept = 2 if change == "accumulated" else 1, None
    while True:
        if change == "reseeded":
            torch.manual_seed(0)
        if change == "evaluated":
            with torch.no_grad():
                model.eval()(batch(4)[0])
            model.train()
        for _ in range(parts):
            ids, targets = kept = kept if change == "one_batch" and kept else batch(16 // parts)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=change == "bf16"):
                loss = functional.cross_entropy(model(ids).flatten(0, 1), targets.flatten()) / parts
            scaler.scale(loss * math.nan if change == "nan" else loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if change != "never_zeroed":
            optimizer.zero_grad()


class Pictures(Dataset):
    """Its augmentation draws from PyTorch, NumPy and Python."""

    def __init__(self, change):
        self.change, self.labels = change, np.random.default_rng().integers(4, size=400)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        label = int(self.labels[index])
        picture = torch.randn(3, 12, 12) + torch.linspace(0, label, 12) + np.random.normal(0, 0.1)
        is_flipped = random.random() < 0.5 and self.change != "no_flip"
        return picture.flip(-1) if is_flipped else picture, label


class Stream(IterableDataset):
    def __iter__(self):
        pictures = Pictures("")
        return (pictures[index] for index in range(400))


class Copied(IterableDataset):
    """Each worker gives the same samples."""

    def __iter__(self):
        return ((torch.full([3, 12, 12], n / 400).cumsum(-1), n % 4) for n in range(400))


def vision(change):
    """It has a loader, augmentation, batch norm and dropout."""
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
    ]
    if change == "renamed":
        layers.insert(0, nn.Identity())
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.3), nn.Linear(512, 4)).to(DEVICE)
    model.to(memory_format=torch.channels_last if change == "channels_last" else torch.contiguous_format)
    model.train(change != "left_in_eval")
    is_stream, workers = change.startswith("stream"), 2 if change.endswith("workers") else 0
    dataset = (Copied() if "copied" in change else Stream()) if is_stream else Pictures(change)
    loader = DataLoader(dataset, 16, not is_stream and change != "unshuffled", num_workers=workers)
    optimizer = None if change.startswith("by_hand") else torch.optim.SGD(model.parameters(), 0.01)
    if change == "looked_at":
        next(iter(loader))
    for pictures, labels in loader:
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=change == "bf16"):
            functional.cross_entropy(model(pictures.to(DEVICE)), labels.to(DEVICE)).backward()
        if optimizer:
            optimizer.step()
            continue
        with torch.no_grad():
            for weight in model.parameters():
                weight -= (0.005 if change == "by_hand_slower" else 0.01) * weight.grad


def towers(change):
    """It calls three models of one class, and saves a checkpoint in each step."""
    models = [nn.Sequential(nn.Linear(width, 8 * width // 4)).to(DEVICE) for width in (4, 8, 16)]
    optimizer = torch.optim.Adam([weight for model in models for weight in model.parameters()])

    def passes():
        optimizer.zero_grad()
        x = torch.randn(16, 4).to(DEVICE)
        for model in models:
            x = model(x)
        functional.cross_entropy(x / 2 if change == "halved" else x, torch.arange(16).to(DEVICE)).backward()

    while True:
        optimizer.step(passes if change == "closure" else passes())
        torch.save(models[0].state_dict(), "last.pt")


_VERSIONS = {
    text: "base again nudged other_seed fused scaled compiled accumulated evaluated bf16 eager_attention "
    "checkpointed other_init larger_init no_dropout wrong_scale no_mask layer_skipped frozen head_left_out "
    "lower_rate no_decay one_batch never_zeroed nan reseeded",
    vision: "base again nudged workers renamed channels_last bf16 by_hand by_hand_slower no_flip unshuffled "
    "left_in_eval stream stream_workers stream_copied stream_copied_workers looked_at",
    towers: "base nudged closure halved",
}
for train, changes in _VERSIONS.items():
    for change in changes.split():
        version = partial(train, change)
        version.__name__, version.__module__ = f"{train.__name__}_{change}", __name__
        script(nudges=int(change == "nudged"))(version)

if __name__ == "__main__":
    main()
