"""A trial's sampling and figures on a fake clock."""

import csv
import json
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from benchfleet.schema.measurement import Measurement
from benchfleet.schema.record import IdleReading
from benchfleet.suite.fleet import Host
from benchfleet.suite.job import Sampling
from benchfleet.trial.figures.job_report import JobReport
from benchfleet.trial.launch.base import JobExit, ProcessExit
from benchfleet.trial.launch.output import JobOutput
from benchfleet.trial.listener import OutputListener
from benchfleet.trial.measure import ObservedRun, build_record, save_and_derive
from benchfleet.trial.node import Preparation
from benchfleet.trial.parsers.jsonl import JsonLines
from benchfleet.trial.secrets import Secrets
from benchfleet.trial.sensors.gpu import GpuInfo, Health, Totals
from benchfleet.trial.sensors.sampler import Sampler
from tests.fakes.gpus import FakeClock
from tests.fakes.replay_gpu import Frame, ReplayGpu
from tests.skips import shared_data

JOB_PID = 100
WORKING = {"temp_c": 40, "util_pct": 90, "clock_events": 0, "pids": frozenset({JOB_PID})}


def recording(name):
    with (shared_data() / "h200" / name).open() as file:
        return list(csv.DictReader(file))


def frames(seconds=10, power_w=lambda _: 250, counter_j=None, health=lambda _: {}, totals=lambda _: {}):
    """Ten a second. Unless it is given, the counter agrees with the power."""
    made, energy_j = [], 1e6
    for t_s in (tick / 10 for tick in range(-1, seconds * 10 + 10)):
        state = WORKING | ({} if t_s > 0 else {"pids": frozenset()}) | health(t_s)
        counted_j = counter_j(t_s) if counter_j else energy_j
        made.append(Frame(t_s, power_w(t_s), counted_j, Health(**state), Totals(**totals(t_s))))
        energy_j += (power_w(t_s) or 0) / 10
    return made


def replay(*cards, seconds=10, start_s=0.0, lines=(), root=None, each_step=None, target=None, **fill):
    """A card is its frames, or a function that makes it from its info and the clock.

    `lines` are (when it arrives, what the job printed). `each_step` gets the clock.
    """
    clock = FakeClock(start_s)
    gpus = [_gpu(card, GpuInfo(f"GPU-{n}", n), clock) for n, card in enumerate(cards)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sampler = Sampler(gpus, root or folder, folder, Sampling(), clock, _owner)
        listener = OutputListener(
            fill.get("parser") or JsonLines(), JobReport(target, sampler.edge), folder, clock
        )

        busy_until_s = start_s

        def move_to(t_s):
            clock.now_s = t_s
            if each_step:
                each_step(clock)

        def sample_until(end_s):
            """A slow reading can run past the end. Lines still arrive on time; the sampler resumes late."""
            nonlocal busy_until_s
            clock.now_s = max(clock.now_s, busy_until_s)
            while clock.now_s <= end_s and (due_s := max(sampler.step(), clock.now_s + 1e-4)) < end_s:
                move_to(due_s)
            busy_until_s = clock.now_s
            move_to(end_s)

        sampler.job_starts()
        for at_s, line in lines:
            sample_until(at_s)
            listener.hear((line if isinstance(line, str) else json.dumps(line)).encode() + b"\n")
        sample_until(start_s + seconds)
        clock.now_s = max(clock.now_s, busy_until_s)
        sampler.job_ended()
        sample_until(start_s + seconds + 0.3)
        sampler.close()
        listener.close()
        (output := JobOutput(folder / "output.log", Secrets())).close()
        ending = JobExit(
            ProcessExit(0, start_s, start_s + seconds, fill.get("cpu_s", 0)), None, fill.get("paused_s", 0)
        )
        run = ObservedRun(
            datetime.now(UTC), ending, sampler, listener, output, rank_count=fill.get("rank_count", 0)
        )
        names = {"trial_id": "t", "campaign_id": "c", "case_id": str(folder), "job": "job"}
        names |= {"gpu_count": len(gpus)} | fill.get("described", {})
        described = Measurement(**names, status="succeeded", target_accuracy=target)
        idle = {gpu.info.uuid: IdleReading(temp_c=40, power_w=50) for gpu in gpus}
        record = build_record(run, described, Preparation(idle=idle), idle, fill.get("entry", Host()))
        record.asked_for_gpus, record.throughput_unit = True, fill.get("throughput_unit")
        record.probe, record.may_diverge = fill.get("probe"), fill.get("may_diverge", False)
        if "probe_lines" in fill:
            (folder / "probe.jsonl").write_text(fill["probe_lines"])
        return save_and_derive(record, folder, listener.progress)


def _gpu(card, info, clock):
    return card(info, clock) if callable(card) else ReplayGpu(info, card, clock.monotonic_s)


def _owner(pid):
    return "job" if pid == JOB_PID else "stranger"
