"""A job of matrix products, in windows of a given length or count. Each window is an epoch.

With --reference it also reads the energy counter's ticks from 0.2 s before each window to 0.3 s after it.
"""

import argparse
import json
import random
import statistics
import time

import pynvml
import torch


def report(**fields):
    print(json.dumps({"monotonic_s": time.monotonic(), **fields}), flush=True)


def next_tick(handle):
    first_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    while (now_mj := pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) == first_mj:
        pass
    return time.monotonic(), now_mj / 1000


def idle_power_w(handle, seconds):
    readings_w, end_s = [], time.monotonic() + seconds
    while time.monotonic() < end_s:
        [field] = pynvml.nvmlDeviceGetFieldValues(handle, [pynvml.NVML_FI_DEV_POWER_INSTANT])
        readings_w.append(field.value.uiVal / 1000)
        time.sleep(0.02)
    return statistics.median(readings_w)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, nargs="*", default=[])
    parser.add_argument("--products", type=int, default=0)
    parser.add_argument("--reference", metavar="FILE")
    flags = parser.parse_args()
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)

    def multiply(count):
        for _ in range(count):
            matrix @ matrix
        torch.cuda.synchronize()

    multiply(1)
    if flags.products:
        report(phase="train", epoch=1, throughput_unit="products/s")
        multiply(flags.products)
        report(samples=flags.products)
    references_j, jitter = [], random.Random(0)
    for epoch, seconds in enumerate(flags.seconds, 1):
        time.sleep(0.4)
        before_s, before_j = next_tick(handle)
        before_w = idle_power_w(handle, 0.2)
        time.sleep(jitter.uniform(0, 0.1))  # So that edges fall anywhere within a tick.
        report(phase="train", epoch=epoch)
        start_s = time.monotonic()
        while time.monotonic() < start_s + seconds:
            multiply(4)
        end_s = time.monotonic()
        report(phase="evaluation")
        time.sleep(0.3)
        after_s, after_j = next_tick(handle)
        padding_j = before_w * (start_s - before_s) + idle_power_w(handle, 0.2) * (after_s - end_s)
        references_j.append(after_j - before_j - padding_j)
    report(phase="teardown")
    if flags.reference:
        with open(flags.reference, "w") as file:  # noqa: PTH123
            json.dump(references_j, file)


if __name__ == "__main__":
    main()
