"""The commands for clusters that the test cluster can't be: newer, larger, or one of several."""

import os
import subprocess
from datetime import UTC, datetime

import pytest

from benchfleet.backends.base import HostUnavailable
from benchfleet.backends.pool.allocations import Allocation, Claim, Machine
from benchfleet.backends.pool.slurm import SlurmScheduler
from benchfleet.suite.fleet import Host
from benchfleet.trial.spec import NodeRequest

CLAIM = Claim("a", "b", "c", "d", "e", 1, 0)
HELD = Allocation("7", CLAIM, "running", 0, machines=[Machine("g1", "g1", "holder")])
PROGRAMS = ("sbatch", "squeue", "sinfo", "scancel", "scontrol", "srun", "sacct")
RECORDING = """#!/bin/sh
echo "$*" >> "$0.calls"; env > "$0.env"; [ "${0##*/}" != sbatch ] || cat > "$0.script"
[ ! -e "$0.says" ] || cat "$0.says"; [ ! -e "$0.refuses" ] || ! echo "$*" | grep -qf "$0.refuses"
"""
NODES = """Welcome to the cluster
g1|mixed|gpu*|128|1000000|gpu:h100:8(S:0-1),shard:h100:64(S:0-1)
g2|idle|gpu*|80|1000000|gpu:2080ti:2(S:0),gpu:2080ti:2(S:1)
c1|idle|gpu*|8|16000|(null)
c2|idle|cpu|40|1|(null)
"""


class Commands:
    def __init__(self, folder):
        self.folder = folder
        for name in PROGRAMS:
            (folder / name).write_text(RECORDING)
            (folder / name).chmod(0o755)
        (folder / "sinfo.says").write_text(NODES)

    def scheduler(self, **slurm):
        return SlurmScheduler("pool", Host(slurm=slurm), None, dict(os.environ))

    def submit(self, gpus=1, **slurm):
        scheduler = self.scheduler(**slurm)
        scheduler.submit(scheduler.order(NodeRequest(gpus=gpus), None), CLAIM, None)
        return self.calls("sbatch")[-1]

    def calls(self, name):
        return [line.split() for line in (self.folder / f"{name}.calls").read_text().splitlines()]

    def env(self, name):
        return {line.partition("=")[0] for line in (self.folder / f"{name}.env").read_text().splitlines()}


@pytest.fixture
def commands(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return Commands(tmp_path)


def sizes(sbatch):
    return [word for word in sbatch if word.startswith(("--cpus", "--mem", "-c"))]


@pytest.mark.parametrize(
    ("gpus", "options", "expected"),
    [
        (1, [], ["--cpus-per-task=14", "--mem=112500M"]),
        (None, [], ["--cpus-per-task=14", "--mem=112500M"]),
        (8, [], ["--cpus-per-task=115", "--mem=900000M"]),
        (1, ["--gres=gpu:h100:4"], ["--cpus-per-task=58", "--mem=450000M"]),
        (1, ["-c4"], ["-c4", "--mem=112500M"]),
        (1, ["--mem-per-gpu=9G", "--cpus-per-gpu=3"], ["--mem-per-gpu=9G", "--cpus-per-gpu=3"]),
    ],
)
def test_a_shared_node_is_asked_for_the_share_of_the_jobs_gpus(commands, gpus, options, expected):
    assert sizes(commands.submit(gpus, exclusive=False, options=options)) == expected


def test_a_node_without_gpus_or_counted_memory_is_asked_for_some_of_its_cpus(commands):
    (commands.folder / "sinfo.says").write_text(NODES.splitlines()[-1])
    assert sizes(commands.submit(0, exclusive=False, partition="cpu")) == ["--cpus-per-task=9"]


def test_a_site_that_refuses_the_share_gives_its_own_default(commands):
    (commands.folder / "sbatch.refuses").write_text("cpus-per-task\n")
    assert (sizes(commands.submit(exclusive=False)), len(commands.calls("sbatch"))) == ([], 2)


def test_the_holders_step_inherits_no_size_of_one_task(commands):
    """These are what `sbatch --cpus-per-task=8 --gpus-per-task=1` sets in 23.11, and its `srun` reads."""
    commands.submit(options=["--cpus-per-task=8", "--gpus-per-task=1"])
    per_task = {"SLURM_CPUS_PER_TASK": "8", "SLURM_TRES_PER_TASK": "cpu:8", "SLURM_GPUS_PER_TASK": "1"}
    subprocess.run(["sh", commands.folder / "sbatch.script"], env=os.environ | per_task, check=True)
    srun = commands.calls("srun")[0]
    assert (commands.env("srun") & per_task.keys(), sizes(srun[: srun.index("env")])) == (set(), [])


@pytest.mark.parametrize("options", [["--clusters=far"], ["-M", "far"], ["--cluster", "far"]])
def test_every_command_goes_to_the_cluster_that_options_name(commands, options):
    commands.submit(exclusive=False, options=options)
    scheduler = commands.scheduler(options=options)
    scheduler.allocations()
    scheduler.reclaim(HELD, CLAIM)
    scheduler.findings(HELD, datetime.fromtimestamp(0, UTC))
    scheduler.release(HELD)
    with scheduler.channel(HELD, HELD.machines[0])(["-V"]) as pipe:
        pipe.stdout.read()
    assert {commands.calls(name)[0][0] for name in PROGRAMS} == {"--clusters=far"}
    assert scheduler.identity != commands.scheduler().identity


def test_a_logins_default_filters_hide_no_job(commands, monkeypatch):
    filters = {"SQUEUE_PARTITION", "SCANCEL_STATE"}
    for name in filters:
        monkeypatch.setenv(name, "other")
    commands.scheduler().allocations()
    commands.scheduler().release(HELD)
    assert (commands.env("squeue") & filters, commands.env("scancel") & filters) == (
        {"SCANCEL_STATE"},
        {"SQUEUE_PARTITION"},
    )


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("--container-image=registry.example#team/model:1", "would run outside its image.*apptainer"),
        ("--clusters=near,far", "must name one cluster"),
        ("-Mall", "must name one cluster"),
    ],
)
def test_an_option_that_cannot_work_is_refused_with_the_reason(commands, option, reason):
    with pytest.raises(HostUnavailable, match=reason):
        commands.submit(options=[option])


def test_neighbours_are_the_jobs_that_ran_meanwhile_even_if_only_the_accounts_remember_them(commands):
    jobs = ["7|RUNNING|900|g1|", "4|SUSPENDED|900|g1|", "5|COMPLETED|50|g1|", "6|COMPLETED|150|g[1-2]|"]
    (commands.folder / "squeue.says").write_text("\n".join(["Welcome to the cluster", *jobs, ""]))
    (commands.folder / "sacct.says").write_text("3|CANCELLED by 12|120|g1\n6|COMPLETED|150|g[1-2]\n")

    def evidence():
        [finding] = commands.scheduler().findings(HELD, datetime.fromtimestamp(100, UTC))
        return finding.evidence

    assert evidence() == "Slurm also ran job 3, 6 on g1 during the trial."
    (commands.folder / "sacct.refuses").write_text("allusers\n")
    assert evidence() == "Slurm also ran job 6 on g1 during the trial."
