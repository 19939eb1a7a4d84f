"""Supervising through pauses, on a fake clock."""

from types import SimpleNamespace

import pytest
from pytest import approx

from benchfleet.trial.launch import base as supervision
from benchfleet.trial.launch.base import ProcessExit
from tests.fakes.gpus import FakeClock


class PausedRunner:
    """The first wait is held up, and returns before the job's exit has been noticed."""

    def __init__(self, clock, pause_s, has_ended):
        self.clock, self.pause_s, self.has_ended, self.exit = clock, pause_s, has_ended, None

    def wait(self, timeout_s):
        if self.has_ended and not self.pause_s and timeout_s:
            self.exit = self.exit or ProcessExit(0, 0, self.clock.now_s, 0)
        if self.exit is None:
            self.clock.now_s += timeout_s + self.pause_s
            self.pause_s = 0
        return self.exit

    def stop(self):
        self.clock.now_s += 3
        self.exit = ProcessExit(-15, 0, self.clock.now_s, 0)


@pytest.mark.parametrize(
    ("pause_s", "has_ended", "expected"),
    [
        (8, True, (None, 8.25, 8.25)),
        (8, False, ("timed_out", 8.25, 0)),
        (0.4, True, (None, 0, 0)),
        (0, False, ("timed_out", 0, 0)),
    ],
    ids=["ended in the pause", "ran on", "a busy host", "no pause"],
)
def test_a_pause_is_kept_and_is_no_timeout(monkeypatch, pause_s, has_ended, expected):
    clock = FakeClock(100)
    time = SimpleNamespace(monotonic=clock.monotonic_s, clock_gettime=lambda _: clock.now_s, CLOCK_BOOTTIME=7)
    monkeypatch.setattr(supervision, "time", time)
    ending = supervision.follow_job(PausedRunner(clock, pause_s, has_ended), 5, clock, lambda: None)
    status = ending.interruption and ending.interruption[0]
    assert (status, ending.paused_s, ending.exit_late_s) == approx(expected)
