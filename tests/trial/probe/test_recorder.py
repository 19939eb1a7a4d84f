"""The recorder without a framework: over many steps, and in several threads."""

import json
import threading
import tracemalloc

import pytest
from pytest import approx

from benchfleet.trial.probe.folder import step_series
from benchfleet.trial.probe.inside.framework import Framework
from benchfleet.trial.probe.inside.log import Log, StepKinds, Timeline
from benchfleet.trial.probe.inside.recorder import Recorder
from benchfleet.trial.probe.inside.steps import EVALUATION, OpenStep
from tests.quality.verdicts import codes
from tests.trial.replay import replay

STEPS = 60_000


class Clock:
    now_s = 0.0

    def monotonic(self):
        return self.now_s


@pytest.mark.heavy
def test_every_step_of_a_long_run_counts_in_a_small_log_and_memory_that_does_not_grow(tmp_path, monkeypatch):
    clock, log, used_bytes = Clock(), Log(tmp_path), {}
    for module in ("framework", "log"):
        monkeypatch.setattr(f"benchfleet.trial.probe.inside.{module}.time", clock)
    log.open({"rank": 0})
    timeline, kinds = Timeline(log, keeps_steps=False), StepKinds(log, is_counting=True)
    for number in range(1, STEPS + 1):
        (step := OpenStep()).model.append((8, 0, 0))
        step.add_call("model", (8, number), 8)  # No two steps have the same shape.
        clock.now_s += 0.1 if number > 0.9 * STEPS else 0.001
        if number % 1000 == 0:
            clock.now_s += 5
            step.pauses.add(EVALUATION)
        step.number = number
        kinds.add(step)
        timeline.add(Framework(), step)
        if number == STEPS - 20_000:
            tracemalloc.start()
        if number in (STEPS - 16_000, STEPS - 32):
            used_bytes[number] = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    timeline.flush(is_last=True)
    assert max(used_bytes.values()) < 100_000

    lines = next(tmp_path.glob("*.jsonl")).read_text() + json.dumps({"steps": STEPS}) + "\n"
    assert len(step_series(lines.splitlines())) < 5_500
    trial = replay(probe={}, probe_lines=lines)
    assert (trial.throughput, trial.paused_pct) == approx((8 / 0.0109, 100 * 300 / 954), rel=0.01)
    assert (trial.step_time_p50_s, trial.step_time_p99_s) == approx((0.001, 0.1))
    assert codes(trial) == {"steps_paused", "steps_drifted"}


def test_two_threads_that_end_their_first_step_at_once_leave_one_log_that_says_so(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "options.json").write_text("{}")
    recorder = Recorder(tmp_path, {})

    class Interrupted(Framework):
        def rank_and_count(self):
            other = threading.Thread(target=recorder.end_step, args=[Framework()])
            other.start()
            other.join()
            return 0, 1

    recorder.end_step(Interrupted())
    [log] = (tmp_path / "out").iterdir()
    assert "Several threads" in replay(probe={}, probe_lines=log.read_text()).unmeasured["throughput"]
