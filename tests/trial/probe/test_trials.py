"""Whole trials under the probe."""

import sys

import pytest
from pytest import approx

from benchfleet.errors import BadInput
from benchfleet.ingest.pipeline import derive_again
from benchfleet.store.raw import Store, trial_key
from tests.backends.site import processes_of
from tests.fakes.host_tree import write
from tests.quality.verdicts import codes

TWO_RANKS = """
import os, time, torch
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(9, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
try:
    for step in range(1, 100_001):
        time.sleep(0.1 * rank)
        model(torch.ones(2 + rank, 10, dtype=torch.long)).sum().backward()
        optimizer.step()
finally:
    os.write(1, f"ended at {step}\\n".encode())
"""
FAILS_LATER = """
import torch
optimizer = torch.optim.SGD([torch.ones(1)], lr=0.01)
for _ in range(6):
    optimizer.step()
raise RuntimeError("CUDA out of memory")
"""
FORKS = """
import os, time
shared = b"x" * 100 * 2**20
is_child = not (os.fork() and os.fork())
own = b"y" * 50 * 2**20 if is_child else b""
time.sleep(3)
"""


@pytest.mark.heavy
def test_two_ranks_under_torchrun_stop_at_one_step_count_once_and_survive_a_rebuild(machine):
    write(script := machine.folder / "train.py", TWO_RANKS)
    machine.env["GLOO_SOCKET_IFNAME"] = "lo"
    torchrun = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    probe = {"stop_within_pct": 50, "flops_per_step": 1e6, "peak_flops_per_s": 1e9}
    trial = machine.measure(f"{torchrun} {rendezvous} {script}", probe=probe, gpus=0)
    folder = machine.files(trial)
    assert (trial.status, trial.stopped_when_measured, processes_of(trial.trial_id)) == (
        "succeeded",
        True,
        [],
    )
    assert (folder / "output.log").read_text().count(f"ended at {trial.steps + 3:.0f}\n") == 2
    assert (trial.samples_per_step, trial.tokens_per_step, trial.slowest_rank) == (5, 50, 1)
    assert (trial.mfu_pct, "slow_rank" in codes(trial)) == (approx(trial.throughput / 50), True)

    store, key = Store.of(machine.settings), trial_key(trial.campaign_id, trial.trial_id)
    trial.files = {path.name: path.stat().st_size for path in folder.iterdir()}
    for name in trial.files:
        store.upload(folder / name, f"{key}/{name}")
    assert "trace.json.gz" in trial.files
    derived = derive_again(trial.model_copy(update={"tokens_per_s": 1, "learning": None}), store)
    assert (derived.tokens_per_s, derived.learning) == (trial.tokens_per_s, trial.learning)
    assert trial.learning is not None


@pytest.mark.heavy
def test_a_failure_after_the_last_measured_step_costs_only_the_profile(machine):
    write(script := machine.folder / "train.py", FAILS_LATER)
    trial = machine.measure(f"{sys.executable} {script}", probe={"stop_after_steps": 5})
    assert (trial.status, trial.steps, trial.flops_per_step) == ("succeeded", 5, None)
    assert "inspection_failed" in codes(trial)


@pytest.mark.heavy
def test_memory_that_forked_processes_share_counts_once(machine):
    write(script := machine.folder / "forks.py", FORKS)
    assert 200 < machine.measure(f"{sys.executable} {script}").memory_peak_bytes / 2**20 < 260


def test_the_jobs_own_sitecustomize_and_path_work_and_its_hooks_get_no_probe(machine):
    write(machine.folder / "own/sitecustomize.py", "ANSWER = 42")
    check = f"{sys.executable} -c 'import sys; print(sys.modules[\"sitecustomize\"].ANSWER)'"
    env, after = {"PYTHONPATH": str(machine.folder / "own")}, [["printenv", "PYTHONPATH"]]
    trial = machine.measure(check, probe=True, env=env, after=after)
    folder = machine.files(trial)
    assert (folder / "output.log").read_text() == "42\n"
    assert (folder / "hooks.log").read_text().strip() == env["PYTHONPATH"]
    assert (trial.status, trial.steps, codes(trial)) == ("succeeded", None, {"steps_unseen"})
    assert "imported PyTorch" in trial.unmeasured["throughput"]


@pytest.mark.parametrize(
    ("probe", "message"), [({"stop_after_step": 9}, "stop_after_steps"), ({"stop_after_steps": 2}, "3")]
)
def test_bad_options_are_refused(machine, probe, message):
    with pytest.raises(BadInput, match=message):
        machine.trial("true", probe=probe)
