"""The memory of real processes, when a walk of their pages meets a busy host or a job that is growing."""

import subprocess
import sys
import time

import psutil
import pytest

from benchfleet.trial.sensors import activity
from tests.scheduler.project import wait_for

# It holds 100 MiB, which its children share. For each line it takes 100 MiB, or a new child takes 50.
JOB = """
import os, signal, sys
held = [b"x" * 100 * 2**20]
for line in sys.stdin:
    if line == "grow\\n":
        held.append(b"y" * 100 * 2**20)
        print(flush=True)
    elif not os.fork():
        held.append(b"y" * 50 * 2**20)
        print(flush=True)
        signal.pause()
"""


class Job:
    def __init__(self):
        self.memory = activity.JobMemory(lambda pid: pid in [process.pid for process in self.processes()])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.parent = psutil.Popen([sys.executable, "-c", JOB], text=True, **pipes)

    def processes(self):
        return [self.parent, *self.parent.children()]

    def do(self, command):
        print(command, file=self.parent.stdin, flush=True)
        self.parent.stdout.readline()

    def peak_mib(self):
        """Returns the peak after two more readings, which have seen all that the job has done."""
        now_s = time.monotonic()

        def later():
            return [one for one in self.memory.readings(now_s) if one.t_s > 0]

        wait_for(lambda: len(later()) >= 2, "two readings", timeout_s=30)
        return later()[-1].peak_bytes / 2**20


@pytest.fixture
def job():
    job = Job()
    with job.parent:
        job.do("fork")
        yield job
        job.memory.stop()
        for process in job.processes():
            process.kill()


def before_first_walk(monkeypatch, act):
    sizes, acts = activity._sizes, [act]

    def sizes_after_acting(pid, name):
        if name == "smaps_rollup" and acts:
            acts.pop()()
        return sizes(pid, name)

    monkeypatch.setattr(activity, "_sizes", sizes_after_acting)


def wait_for_a_core():
    time.sleep(0.5)


def walk_many_pages():
    until_s = time.thread_time() + 0.03
    while time.thread_time() < until_s:
        pass


@pytest.mark.parametrize("delay", [wait_for_a_core, walk_many_pages])
def test_a_slow_walk_does_not_hide_later_workers(job, monkeypatch, delay):
    before_first_walk(monkeypatch, delay)
    job.memory.start()
    assert 150 < job.peak_mib() < 180
    job.do("fork")
    assert 200 < job.peak_mib() < 230


def test_memory_taken_during_a_walk_counts_once(job, monkeypatch):
    before_first_walk(monkeypatch, lambda: job.do("grow"))
    job.memory.start()
    assert 250 < job.peak_mib() < 280


def test_walks_stop_once_their_budget_is_spent(job, monkeypatch):
    monkeypatch.setattr(activity, "_WALKS_SPARE_CPU_S", 0)
    monkeypatch.setattr(activity, "_WALKS_CPU_SHARE", 0)
    job.memory.start()
    job.peak_mib()
    job.do("fork")
    assert 150 < job.peak_mib() < 180
    assert job.memory.readings(0)[-1].allocated_bytes is None


def test_a_worker_that_ends_after_it_was_walked_is_not_counted_again(job, monkeypatch):
    sizes, walked = activity._sizes, []

    def end_the_first_once_walked(pid, name):
        found = sizes(pid, name)
        if name == "smaps_rollup" and not walked:
            walked.append(first := psutil.Process(pid))
            first.kill()
            wait_for(lambda: first.status() == psutil.STATUS_ZOMBIE, "its end")
        return found

    processes = job.processes()
    monkeypatch.setattr(job, "processes", lambda: processes)  # The child may outlive its parent.
    monkeypatch.setattr(activity, "_sizes", end_the_first_once_walked)
    job.memory.start()
    assert 100 < job.peak_mib() < 180
