"""The probe on a GPU, through the host side alone: against timing by hand, its cost, and planted slowdowns.

python benchmarks/gpu/probe.py FOLDER [NAME...]     keeps each trial as FOLDER/NAME, for `benchfleet why`

The jobs start together and train in turn, so each has the others as a finding. TINY=1 rehearses on the CPU.
"""

import os
import shutil
import sys
from datetime import UTC, datetime
from itertools import pairwise
from multiprocessing import Process
from pathlib import Path
from statistics import median
from uuid import uuid4

import psutil
from trials import fresh_worker

from benchfleet.campaign.specs import spec_of
from benchfleet.schema.metrics import STEP_METRICS
from benchfleet.suite.campaign import TrialConfig
from benchfleet.suite.fleet import Fleet
from benchfleet.trial import steps

HERE = Path(__file__).parent
STOP = {"stop_after_steps": 25}
RUNS = {
    "eager_attention": (["training.py", "loop", "--plant", "eager_attention"], STOP),
    "slow_loader": (["training.py", "loop", "--plant", "slow_loader"], STOP),
    "tf32": (["training.py", "loop", "--fp32"], {"stop_after_steps": 12}),
    "no_tf32": (["training.py", "loop", "--fp32", "--plant", "no_tf32"], {"stop_after_steps": 12}),
    "trainer": (["training.py", "trainer"], {"stop_within_pct": 1, "stop_after_steps": 60}),
    "loop": (["training.py", "loop"], STOP),
    "loop_again": (["training.py", "loop"], STOP),
    "item": (["training.py", "loop", "--plant", "item"], STOP),
    "lightning": (["training.py", "lightning"], {"stop_after_steps": 60}),
    "cost": (["probe_cost.py"], True),
    "compiled": (["training.py", "trainer", "--compile"], STOP),
    "compiled_without_probe": (["training.py", "trainer", "--compile", "--steps", "25"], False),
    "cost_padded": (["probe_cost.py", "padded"], True),
}
# Six for each weight in a product, and twelve for each layer, channel and position attended to.
GPT2_FLOPS_PER_TOKEN = 6 * (12 * 12 * 768**2 + 50257 * 768) + 12 * 12 * 768 * 1024


def run(folder, name, previous):
    (script, *arguments), probe = RUNS[name]
    turn = [HERE / "in_turn.py", folder / f"{previous}.ended", folder / f"{name}.ended", HERE / script]
    command = ["{python}", *map(str, turn), *arguments, *(["--tiny"] if "TINY" in os.environ else [])]
    config = TrialConfig(suite="probe", job={"name": name, "command": command, "probe": probe})
    planned = config.trial(HERE / script, Fleet(), uuid4().hex, datetime.now(UTC), "manual")
    with fresh_worker() as worker:
        trial = steps.measure(worker, spec_of(planned, worker.settings, datetime.now(UTC)))
        shutil.copytree(worker.outbox.folder / trial.trial_id, folder / name)
    after_first_step_s = (datetime.now(UTC) - trial.started_at).total_seconds() - (trial.first_step_s or 0)
    (folder / f"{name}.ended").touch()
    output = (folder / name / "output.log").read_text()
    left = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("BENCHFLEET_TRIAL_ID") == trial.trial_id
    ]
    print(f"\n{name} on {trial.gpu_name}: {trial.status_reason or trial.status}, {len(left)} processes left")
    print(f"  {after_first_step_s:.1f} s after the first step")
    for metric in (*STEP_METRICS, "mfu_pct", "gpu_energy_per_step_j", "gpu_energy_per_token_j"):
        print(f"  {metric}={value:.6g}" if (value := getattr(trial, metric)) else "", end="")
    print("\n ", [finding.evidence for finding in trial.findings], trial.unmeasured.get("flops_per_step", ""))
    hand = [line.split()[1:] for line in output.splitlines() if line.startswith("hand ")]
    if hand_s := [float(s) for number, s in hand if 5 < int(number) <= (trial.steps or 25)]:
        print(f"  by hand {median(hand_s):.6f} s")
    if trial.flops_per_step and trial.tokens_per_step == 16 * 1024:
        print(
            f"  FLOPs / analytic = {trial.flops_per_step / trial.tokens_per_step / GPT2_FLOPS_PER_TOKEN:.4f}"
        )
    print(*(line for line in output.splitlines() if line.startswith(("cost", "benchfleet"))), flush=True)


if __name__ == "__main__":
    folder, names = Path(sys.argv[1]).resolve(), sys.argv[2:] or list(RUNS)
    folder.mkdir()
    (folder / "nothing.ended").touch()
    for previous, name in pairwise(["nothing", *names]):
        Process(target=run, args=(folder, name, previous)).start()
