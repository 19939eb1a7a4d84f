"""Peak memory over a long replay on 8 GPUs, millions of reports and gigabytes of output, each beside less.

python benchmarks/flat_memory.py [CASE...]
"""

import resource
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from benchfleet.campaign.specs import SingleRun
from benchfleet.clock import Clock
from benchfleet.schema.measurement import Measurement
from benchfleet.settings import SHIPPED, Settings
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
from benchfleet.trial.sensors.gpu import GpuInfo, Health
from benchfleet.trial.sensors.sampler import Sampler
from tests.fakes.replay_gpu import Frame, ReplayGpu

GPU_COUNT, POWER_W, EPOCH_S = 8, 500, 600
PRINTER = """
import sys
block = (b"x" * 99 + b"\\n") * 9999 + b'{"samples": 1}'.ljust(99) + b"\\n"
for _ in range(int(sys.argv[1])):
    sys.stdout.buffer.write(block)
"""


class ReplayClock(Clock):
    now_s = 0.0

    def monotonic_s(self):
        return self.now_s


def replay(folder, hours):
    clock, duration_s = ReplayClock(), hours * 3600
    health = Health(60, 95, 40, 2**34, 1500, 0, frozenset())
    frames = [Frame(tick / 10, POWER_W + tick % 3 - 1, POWER_W * tick / 10, health) for tick in range(301)]
    gpus = [ReplayGpu(GpuInfo(f"GPU-{i}", i), frames, clock.monotonic_s, 30) for i in range(GPU_COUNT)]
    sampler = Sampler(gpus, folder, folder, Sampling(), clock, lambda _: "job")
    listener = OutputListener(JsonLines(), JobReport(on_edge=sampler.edge), folder, clock)

    def sample_until(end_s):
        while (due_s := sampler.step()) < end_s:
            clock.now_s = max(due_s, clock.now_s + 1e-4)
        clock.now_s = end_s

    sampler.job_starts()
    for second in range(duration_s):
        listener.hear(b'{"phase": "train", "epoch": %d}' % (second // EPOCH_S))
        sample_until(second + 1)
        listener.hear(b'{"samples": 1000, "throughput": 1000, "loss": 1}')
    sampler.job_ended()
    sample_until(duration_s + 0.25)
    sampler.close()
    listener.close()
    output = JobOutput(folder / "output.log", Secrets())
    run = ObservedRun(
        datetime.now(UTC), JobExit(ProcessExit(0, 0, duration_s, 0), None), sampler, listener, output
    )
    result = Measurement(trial_id="replay", campaign_id="replay", case_id="replay", job="replay")
    result = save_and_derive(build_record(run, result, Preparation(), {}, Host()), folder, listener.progress)
    assert abs(result.gpu_energy_j / (GPU_COUNT * POWER_W * duration_s) - 1) < 1e-3, result.gpu_energy_j


def flood(folder, megabytes):
    command = [sys.executable, "-c", PRINTER, str(megabytes)]
    run = SingleRun(Settings(folder, SHIPPED / "include"), folder / "out", command, {}, "none", None)
    assert run.run("flood").samples == megabytes


def reports(folder, count):
    """Each has another throughput, and every fourth is slow."""
    listener = OutputListener(JsonLines(), JobReport(), folder, Clock(), limit_bytes=64e6)
    for step in range(count):
        rate = (1000 if step % 4 else 400) + step / count
        listener.hear(b'[rank0]: {"step": %d, "samples": 32, "throughput": %r}\n' % (step, rate))
    listener.close()
    assert listener.progress.samples == 32 * count
    assert abs(listener.progress.throughput(None).value / 1000.333 - 1) < 1e-4


CASES = {
    "1h": (replay, 1),
    "6h": (replay, 6),
    "48h": (replay, 48),
    "50k-reports": (reports, 50_000),
    "2M-reports": (reports, 2_000_000),
    "5MB": (flood, 5),
    "5GB": (flood, 5000),
}


def main(names):
    if len(names) > 1:  # A peak never falls, so each case gets a process.
        for name in names:
            subprocess.run([sys.executable, __file__, name], check=True)
        return
    case, size = CASES[names[0]]
    with tempfile.TemporaryDirectory() as folder:
        case(Path(folder), size)
    print(f"{names[0]}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
