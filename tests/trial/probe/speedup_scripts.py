"""Scripts that the probe applies speed-ups to. `forking.py` says how they are run."""

import copy
import multiprocessing
import os
import pickle
import time
from pathlib import Path

import torch
from forking import DEVICE, main, script, told
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torch_scripts import BATCH, WIDTH, Net, ids, inputs, mlp, rows, train

SPEEDUPS = ["tf32", "bf16", "fused_optimizer", "channels_last", "cudnn_benchmark", "compile", "loader"]

# Inductor would take half a minute for each script.
torch.compiler.set_stance(force_backend="aot_eager")
torch.use_deterministic_algorithms(False)
os.sched_getaffinity = lambda _: {0, 1, 2}


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 1), nn.Sigmoid())

    def forward(self, images):
        return self.layers(images)


def gan():
    critic, maker = Critic().to(DEVICE), nn.Sequential(nn.ConvTranspose2d(2, 3, 8), nn.Tanh())
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, maker)]
    maker.to(DEVICE)
    loss_of, ones = nn.BCELoss(), torch.ones(BATCH, 1, device=DEVICE)
    for (real,) in DataLoader([(torch.randn(3, 8, 8),)] * 12 * BATCH, BATCH):
        of_real = critic(real.to(DEVICE))
        fake = maker(inputs(BATCH, 2, 1, 1))
        of_fake = critic(fake.detach())
        (loss_of(of_real, ones) + loss_of(of_fake, 0 * ones)).backward()
        optimizers[0].step()
        of_fake = critic(fake)
        (loss := loss_of(of_fake, ones)).backward()
        optimizers[1].step()
        critic.zero_grad(), maker.zero_grad()
        told["losses"].append(loss.detach())
    told["fused"] = [optimizer.param_groups[0]["fused"] for optimizer in optimizers]
    told["channels_last"] = [next(model.parameters()).stride(1) == 1 for model in (critic, maker)]
    told["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    pickle.dumps(copy.deepcopy([critic, maker]))


@script(apply=[])
def gan_as_it_is():
    gan()


@script(apply=SPEEDUPS)
def gan_with_all():
    gan()


def train_critic(loss_of, prepare=lambda critic: critic):
    optimizer = torch.optim.SGD((critic := prepare(Critic().to(DEVICE))).parameters())
    for _ in range(5):
        loss_of(critic(inputs(BATCH, 3, 8, 8)).view(-1)).backward()
        optimizer.step()


@script(apply=[])
def loss_by_hand():
    train_critic(lambda chance: -torch.log(1 - chance + 1e-8).mean())


def against_ones(chance):
    return nn.functional.binary_cross_entropy(chance, torch.ones_like(chance))


@script(apply=[])
def sigmoid_in_compiled_model():
    train_critic(against_ones, torch.compile)


@script(apply=[])
def sigmoid_outside_the_model():
    train_critic(lambda logits: against_ones(logits.sigmoid()), lambda critic: critic.layers[:-1])


@script(apply=[])
def softmax_after_a_sigmoid():
    train_critic(lambda gates: -gates.softmax(0).log().mean())


@script(apply=[])
def sigmoid_with_squared_error():
    train_critic(lambda chance: chance.square().mean())


class Viewer(Critic):
    def forward(self, images):
        return self.layers[2](self.layers[0](images).view(BATCH, -1))


@script(apply=["channels_last", "compile"])
def flattens_with_view():
    train(Viewer().to(DEVICE), 6, ([inputs(BATCH, 3, 8, 8)] for _ in range(6)))


class Reader(nn.Module):
    """It takes time first, and returns its own loss."""

    def __init__(self):
        super().__init__()
        self.words, self.attention = nn.Embedding(50, WIDTH), nn.MultiheadAttention(WIDTH, 2)
        self.head = nn.Linear(WIDTH, 50)

    def forward(self, text):
        words = self.words(text)
        logits = self.head(self.attention(words, words, words)[0])
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), text.flatten())


def reads():
    model = Reader().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        logits, loss = model(ids(5, BATCH))
        loss.backward()
        optimizer.step()
        told["dtype"] = str(logits.dtype)


@script(stop_after_steps=12)
def reads_as_it_is():
    reads()


@script(stop_after_steps=12, apply=["bf16", "compile"])
def reads_compiled():
    reads()


@script(apply=["compile"])
def samples_after_its_first_step():
    model = Reader().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(6):
        model(ids(5, BATCH))[1].backward()
        optimizer.step()
        with torch.no_grad():
            for length in range(2, 5) if step == 0 else ():
                model(ids(length, 1))
    told["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]


class Stream(IterableDataset):
    def __iter__(self):
        return ([torch.randn(WIDTH)] for _ in range(6 * BATCH))


@script(apply=SPEEDUPS)
def has_its_own():
    model = torch.compile(Net())
    with torch.autocast(DEVICE, torch.bfloat16):
        optimizer = torch.optim.RMSprop(model.parameters())
        train(model, batches=map(list, DataLoader(Stream(), BATCH)), update=lambda _: optimizer.step)


@script(apply=[])
def has_autocast_within():
    model = Net()
    model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)
    train(model, 6)


@script(apply=["loader"], cpu_limit=2.5)
def spawns():
    multiprocessing.set_start_method("spawn", force=True)
    train(mlp(), 6, loader := DataLoader(rows(), BATCH, collate_fn=lambda rows: [torch.stack(rows[0])]))
    told["workers"] = loader.num_workers


@script(apply=["loader"], stop_within_pct=1000)
def has_many_workers():
    os.sched_getaffinity = lambda _: range(11)
    train(mlp(), batches=DataLoader(rows(), BATCH), each_step=lambda _: time.sleep(0.1))


@script(apply=["loader"])
def makes_several_loaders():
    _, longest, _ = [DataLoader(rows(batches * BATCH), BATCH) for batches in (4, 12, 8)]

    @torch.no_grad()
    def evaluate(_):
        told["workers"] = DataLoader(rows(), BATCH).num_workers

    train(mlp(), 6, longest, each_step=evaluate)


def takes_epochs(batches):
    """Each step takes two batches, and each epoch's worker needs 0.3 s to start."""
    loader = DataLoader(rows(batches * BATCH), BATCH, num_workers=1, worker_init_fn=lambda _: time.sleep(0.3))
    model, starts_s = mlp(), told.setdefault("starts_s", [])
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        asked_s = time.monotonic()
        for number, (batch,) in enumerate(loader):
            starts_s += [time.monotonic() - asked_s] * (number == 0)
            model(batch.to(DEVICE)).sum().backward()
            if number % 2:
                optimizer.step()


@script(stop_after_steps=14)
def takes_short_epochs():
    takes_epochs(12)


@script(stop_after_steps=14)
def is_stopped_in_its_first_epoch():
    takes_epochs(60)


@script(ranks=2, apply=SPEEDUPS, stop_after_steps=6)
def two_ranks():
    torch.distributed.init_process_group(
        "gloo", f"file://{Path.cwd()}/store", rank=int(os.environ["RANK"]), world_size=2
    )
    model = nn.parallel.DistributedDataParallel(Critic().to(DEVICE))
    train(model, batches=DataLoader([(torch.randn(3, 8, 8),)] * 999, BATCH))


@script(devices=["cuda"], apply=["tf32", "cudnn_benchmark"])
def turns_a_flag_off():
    def turn_off(step):
        torch.backends.cudnn.benchmark &= step < 4

    train(Critic().to(DEVICE), 8, ([inputs(BATCH, 3, 8, 8)] for _ in range(8)), each_step=turn_off)


if __name__ == "__main__":
    main()
