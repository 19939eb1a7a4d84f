"""Whole trials on a host that misbehaves."""

import itertools
import threading

from benchfleet.clock import Clock
from benchfleet.trial import steps
from benchfleet.trial.sensors.gpu import GpuSystem
from tests.fakes.host_tree import write
from tests.quality.verdicts import codes


def test_a_wall_clock_that_keeps_stepping_back_does_not_reach_the_duration(machine):
    clock, days = Clock(), itertools.count()
    clock.unix_s = lambda: 1_800_000_000 - 86_400 * next(days)
    trial = steps.measure(machine.worker(clock=clock), machine.trial("sleep 0.2"))
    assert 0.2 <= trial.duration_s < 86_400


def test_a_broken_driver_fails_a_gpu_job_and_makes_any_other_suspect(machine):
    worker = machine.worker(find_gpus=lambda _: GpuSystem(vendor="nvidia", problem="version mismatch"))
    asked, silent, cpu = (steps.measure(worker, machine.trial("true", gpus=n)) for n in (1, None, 0))
    assert (asked.status, "version mismatch" in asked.status_reason) == ("failed", True)
    assert (silent.gpu_count, codes(silent), codes(cpu)) == (None, {"gpu_unreadable"}, set())


def test_a_sampler_that_dies_rejects_the_trial(machine):
    def energy_j():
        if threading.current_thread() is not threading.main_thread():
            died.touch()
            raise RuntimeError("a driver's bug")

    died, gpu = machine.folder / "died", machine.add_gpu()
    gpu.energy_j = energy_j
    trial = machine.measure(f"echo $$ > {gpu.users}; until [ -e {died} ]; do sleep 0.05; done", timeout_s=120)
    assert [(finding.code, finding.verdict) for finding in trial.findings] == [("sampler_failed", "rejected")]


def test_a_setting_that_cannot_be_put_back_makes_the_next_trial_suspect(machine):
    write(machine.worker().folder / "journal.json", '{"turbo": {"": "0"}}')
    assert codes(machine.measure("true")) == {"host_not_restored"}


def test_reports_in_the_part_of_the_output_that_is_cut_still_count(machine):
    noise = "yes 0123456789012345678901234567890123456789 | head -n 30000"
    trial = machine.measure(f"{noise}; say samples=7 throughput=7; {noise}", output_limit_mb=0.01)
    assert (trial.samples, codes(trial)) == (7, {"output_cut"})
