"""The sampler's CPU, memory and effect on ResNet-50 training, beside Zeus and CodeCarbon.

One training loop runs throughout. The monitors are paused with SIGSTOP, and take turns in a seeded order.
"""

import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, stdev

import psutil
import torch
import torchvision

MONITORS = ("benchfleet", "zeus", "codecarbon")
CPU_WINDOW_S = 20
ROUNDS, STEPS_PER_TURN, BATCH_SIZE = 12, 36, 256


def start(name):
    command = [sys.executable, Path(__file__).with_name("monitor.py"), name]
    return psutil.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )


def cpu_s(processes):
    """From the scheduler's nanoseconds: the usual times count in hundredths of a second."""
    threads = (
        path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    )
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9 or sum(
        sum(process.cpu_times()[:2]) for process in processes
    )


def trainer():
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)
    images = torch.randn(BATCH_SIZE, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (BATCH_SIZE,), device="cuda")

    def train(steps):
        start_s = time.monotonic()
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.monotonic() - start_s

    return train


def compare(train, trees):
    def only(running):
        for name, tree in trees.items():
            for process in tree:
                process.resume() if name == running else process.suspend()

    for name, tree in trees.items():
        only(name)
        train(10)
        before_cpu_s, start_s = cpu_s(tree), time.monotonic()
        while time.monotonic() < start_s + CPU_WINDOW_S:
            train(10)
        cpu_pct = 100 * (cpu_s(tree) - before_cpu_s) / (time.monotonic() - start_s)
        memory_mib = sum(process.memory_info().rss for process in tree) / 2**20
        print(f"{name}: {cpu_pct:.2f}% of a core, {memory_mib:.0f} MiB in {len(tree)} processes", flush=True)
    slowdowns_pct, order = {name: [] for name in trees}, random.Random(0)
    for _ in range(ROUNDS):
        turn_s = {}
        for name in order.sample([None, *trees], len(trees) + 1):
            only(name)
            turn_s[name] = train(STEPS_PER_TURN)
        for name in trees:
            slowdowns_pct[name].append(100 * (turn_s[name] / turn_s[None] - 1))
    for name, each in slowdowns_pct.items():
        print(
            f"{name}: training is {fmean(each):+.3f}% slower, ± {stdev(each) / ROUNDS**0.5:.3f} (standard error)"
        )


def main():
    monitors = {name: start(name) for name in MONITORS}
    trees = {}
    try:
        train = trainer()
        train(20)
        for name, monitor in monitors.items():
            assert any("monitoring" in line for line in monitor.stdout), f"{name} did not start"
            trees[name] = [monitor, *monitor.children(recursive=True)]
        print(torch.cuda.get_device_name())
        compare(train, trees)
    finally:
        for process in {*monitors.values(), *(process for tree in trees.values() for process in tree)}:
            if process.is_running():
                process.kill()


if __name__ == "__main__":
    main()
