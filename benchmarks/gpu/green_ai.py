"""One short trial of each of green-ai's models in PyTorch and JAX, in training and in inference.

python benchmarks/gpu/green_ai.py trials.tar.gz [MODEL...] [NAME=VALUE...]

The trials run as in campaign.py, with no rest. First JAX compiles all its cases at once into a cache, so the
trials' durations and energies leave compiling out. `ncf size=small` rehearses on the CPU.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from campaign import plan, run

from benchfleet.settings import SHIPPED
from benchfleet.suite.placeholders import fill_command

# A GPU's use is read once a second, and a trial in which none is seen is suspect. So each works for longer.
STEPS = {
    "mask_rcnn": {"train": 30, "inference": 60},
    "transformer_xl": {"train": 60, "inference": 200},
    "gnmt": {"train": 50, "inference": 80},
    "ssd": {"train": 200, "inference": 800},
    "resnet50": {"train": 120, "inference": 600},
    "ncf": {"train": 2500, "inference": 15000},
}
COMPILE_LIMIT_S = 200
COLUMNS = (
    *("model", "framework", "mode", "status", "duration_s", "throughput", "throughput_unit", "gpu_energy_j"),
    *("gpu_energy_per_sample_j", "energy_disagreement_pct", "other_cpu_pct", "sample_gap_max_s"),
)


def compiles(case):
    """Runs one step of a case, prints how that went, and returns whether it worked."""
    values = case.preview_values | {"python": sys.executable, "workloads": SHIPPED / "include/workloads"}
    command = [*fill_command(case.job.command, values), "--steps=1", "--warmup-steps=1"]
    # This allocator gives memory back, so that all cases fit on one card.
    env, start_s = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, time.monotonic()
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=COMPILE_LIMIT_S)
        error = done.returncode and f"exit {done.returncode}: {done.stderr[-700:]}"
    except subprocess.TimeoutExpired:
        error = "not finished"
    print(case.settings.model, case.settings.mode, f"{time.monotonic() - start_s:.0f} s", error or "compiled")
    return not error


def main(archive, *words):
    given = dict(word.split("=", 1) for word in words if "=" in word)
    trials = [
        trial
        for model in [word for word in words if "=" not in word] or STEPS
        for mode, steps in STEPS[model].items()
        for trial in plan(
            "green-ai",
            {"models": model, "modes": mode, "steps": steps, "frameworks": "PyTorch,JAX", "rest_s": 0}
            | given,
            repetitions=1,
        ).trials("local")
    ]
    in_jax = [trial.case for trial in trials if trial.case.settings.framework.lower() == "jax"]
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(len(in_jax) or 1) as pool:
        os.environ.update(JAX_COMPILATION_CACHE_DIR=cache, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
        worked = list(pool.map(compiles, in_jax))
        failed = {case.id for case, has_worked in zip(in_jax, worked, strict=True) if not has_worked}
        run([trial for trial in trials if trial.case.id not in failed], Path(archive), COLUMNS)


if __name__ == "__main__":
    main(*sys.argv[1:])
