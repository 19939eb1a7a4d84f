"""What a job could really use, and whether that held it back."""

import math
import os
import sys

import pytest

from benchfleet.trial.host.limits import Limits, Usage, job_limits, process_limits, starvation
from tests.fakes.host_tree import write
from tests.quality.verdicts import codes

GIB = 2**30
NODE = Limits(64, 512 * GIB)
SPIN = f"{sys.executable} -c 'while __import__(\"time\").process_time() < 0.3: pass'"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/memory.max": 8 * GIB,
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/step_0/cpu.max": "max 100000",
                "slurm/job_8/memory.max": GIB,
            },
            Limits(16, 8 * GIB),
        ),
        (
            "0::/",
            {"cpu.max": "250000 100000", "cpu.stat": "nr_throttled 9\nthrottled_usec 1500000"}
            | {"memory.max": 8 * GIB, "memory.high": 6 * GIB},
            Limits(2.5, 6 * GIB, 1.5),
        ),
        (
            "4:memory:/kubepods/pod1/job\n2:cpu,cpuacct:/kubepods/pod1/job\n1:name=systemd:/a:b",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 50000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/cpu.stat": "throttled_time 2000000000",
                "memory/memory.limit_in_bytes": GIB,
            },
            Limits(0.5, GIB, 2),
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, Limits(16, math.inf)),
    ],
    ids=["a Slurm step", "a pod", "a pod under version 1", "no quota"],
)
def test_the_tightest_of_the_affinity_and_every_cgroup_above_counts(tmp_path, membership, files, expected):
    write(tmp_path / "proc/self/cgroup", membership)
    for name, text in files.items():
        write(tmp_path / "sys/fs/cgroup" / name, text)
    assert process_limits(tmp_path, affinity_cpus=16) == expected


def test_the_columns_are_never_more_than_the_host_has():
    assert Limits(2.5, 2**63).columns(NODE) == {"cpu_count": 3, "memory_bytes": 512 * GIB}
    assert Limits(2.5, GIB).columns(Limits(0, 0)) == {"cpu_count": None, "memory_bytes": None}


@pytest.mark.parametrize(
    ("limits", "used", "evidence"),
    [
        (Limits(1), {"cpu_s": 97}, "had 1 of the host's 64 CPUs, and kept them 97% busy"),
        (Limits(8), {"cpu_s": 300}, None),
        (Limits(8), {"cpu_s": 800, "has_gpus": False}, None),
        (Limits(62), {"cpu_s": 6200}, None),
        (Limits(4), {"throttled_s": 40, "has_gpus": False}, "waited 40.0 s in all for that quota"),
        (Limits(4), {"throttled_s": 1}, None),
        (Limits(64, 8 * GIB), {"memory_peak_bytes": 7.5 * GIB}, "held 7,680 of its 8,192 MiB"),
        (Limits(64, 8 * GIB), {"memory_peak_bytes": 4 * GIB}, None),
    ],
)
def test_a_job_is_starved_only_if_it_ran_into_a_limit_below_its_hosts(limits, used, evidence):
    idle = {"duration_s": 100, "cpu_s": None, "throttled_s": 0, "memory_peak_bytes": 0, "has_gpus": True}
    found = list(starvation(limits, Usage(**idle | used), NODE))
    assert [evidence in text for text in found] == ([True] if evidence else [])


def test_a_docker_container_has_its_own_limit_and_not_the_workers(machine):
    trial = machine.trial("true", container={"image": "any", "memory": "2g"})
    assert job_limits(trial) == Limits(math.inf, 2 * GIB)


def test_a_trial_records_its_affinity_and_is_flagged_when_that_holds_it_back(machine, monkeypatch):
    machine.add_gpu()
    # A busy test machine gives the job only some of its one CPU.
    monkeypatch.setattr("benchfleet.trial.host.limits._SATURATED_CPU_SHARE", 0.001)
    every_cpu = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(every_cpu)})
    try:
        on_a_gpu, on_the_cpu = (machine.measure(SPIN, gpus=count) for count in (1, 0))
    finally:
        os.sched_setaffinity(0, every_cpu)
    assert (on_a_gpu.cpu_count, "starved" in codes(on_a_gpu)) == (1, True)
    assert (on_the_cpu.cpu_count, "starved" in codes(on_the_cpu)) == (1, False)
