import math

import pytest
from pytest import approx

from benchfleet.schema.record import IdleReading
from benchfleet.suite.job import Cooldown
from benchfleet.trial.cooldown import POKE_INTERVAL_S, CooldownWait, idle_without_waiting
from benchfleet.trial.host.state import RestLog
from benchfleet.trial.node import Preparation
from benchfleet.trial.sensors.gpu import GpuInfo, Health
from tests.fakes.gpus import FakeClock
from tests.fakes.replay_gpu import Frame, ReplayGpu
from tests.quality.verdicts import codes
from tests.trial.replay import recording


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def rest(tmp_path, clock):
    log = RestLog(tmp_path / "rest.json", clock)
    log.learn({"GPU-0": IdleReading(temp_c=36, power_w=80)})
    log.job_exited()
    return log


def card(temp_c=lambda _: 36, power_w=80, **health):
    return [Frame(t_s, power_w, health=Health(round(temp_c(t_s)), **health)) for t_s in range(1000)]


def cool(frames, rest, clock, is_brief=False, **rules):
    gpus = [ReplayGpu(GpuInfo("GPU-0", 0), frames, clock.monotonic_s)] if frames else []
    wait, preparation = (
        CooldownWait(gpus, Cooldown(**rules), rest, clock, lambda: None, is_brief),
        Preparation(),
    )
    while not wait.poke():
        clock.sleep(POKE_INTERVAL_S)
    wait.finish(preparation)
    return preparation


@pytest.mark.parametrize(("has_baseline", "waited_s"), [(True, 16), (False, 0.5)])
def test_a_brief_rest_ends_once_the_card_is_not_hot_and_gives_no_idle_power(
    rest, clock, tmp_path, has_baseline, waited_s
):
    rest, began_s = rest if has_baseline else RestLog(tmp_path / "new.json", clock), clock.now_s
    frames = card(lambda t_s: max(60 - t_s + began_s, 36), power_w=120)
    preparation = cool(frames, rest, clock, is_brief=True)
    assert clock.now_s - began_s == approx(waited_s, abs=0.5)
    assert (preparation.idle, preparation.findings) == ({}, [])


def test_a_recorded_h200_rests_under_a_quarter_of_a_minute(rest, clock):
    rows = recording("burn-and-cool.csv")
    frames = [
        Frame(float(r["t_s"]), int(r["power_instant_mw"]) / 1000, health=Health(int(r["temp_c"])))
        for r in rows
    ]
    clock.now_s = max(frame.t_s for frame in frames if frame.power_w > 500)
    rest.job_exited()
    done = cool(frames, rest, clock)
    assert 2 < done.rest_s < 15
    assert (done.idle["GPU-0"].power_w, done.findings) == (approx(80, rel=0.15), [])


@pytest.mark.parametrize(
    ("rules", "rest_s"), [({}, 7.45), ({"min_s": 20}, 20), ({"fixed_s": 60}, 60), ({"fixed_s": 0}, 7.45)]
)
def test_rests_count_from_the_previous_jobs_exit(rest, clock, rules, rest_s):
    clock.sleep(7)
    done = cool(card(), rest, clock, **rules)
    assert (done.rest_s, done.idle["GPU-0"].power_w) == (approx(rest_s, abs=0.11), 80)


def test_a_host_without_gpus_does_not_wait(rest, clock):
    assert cool(None, rest, clock).rest_s == 0


@pytest.mark.parametrize(
    "frames",
    [card(lambda _: 70), card(power_w=125), card(pids=frozenset({7})), card(util_pct=100)],
    ids=["hot", "drawing power", "a stranger", "a stranger that the driver hides"],
)
def test_running_out_of_time_is_a_finding(rest, clock, frames):
    done = cool(frames, rest, clock, max_s=20)
    assert (done.rest_s, codes(done)) == (approx(20, abs=0.11), {"cooldown_timeout"})
    assert not done.actions[0].done


@pytest.mark.parametrize(("dead_s", "rules"), [(0, {"fixed_s": 20}), (0, {"max_s": 20}), (7, {"max_s": 6})])
def test_a_card_that_is_still_cooling_does_not_raise_its_baseline(rest, clock, dead_s, rules):
    clock.sleep(dead_s)
    cool(card(lambda t_s: 36 + 20 * math.exp(-t_s / 120)), rest, clock, **rules)
    assert rest.baselines()["GPU-0"].temp_c == 36


def test_a_warmer_room_stalls_only_one_trial(rest, clock):
    room = card(lambda _: 42)
    assert codes(cool(room, rest, clock, max_s=60)) == {"cooldown_timeout"}
    rest.job_exited()
    assert cool(room, rest, clock, max_s=60).rest_s < 1


@pytest.mark.parametrize(("max_s", "learnt"), [(2, {}), (300, {"GPU-0": IdleReading(temp_c=36, power_w=80)})])
def test_a_new_host_learns_its_idle_state_if_it_may_watch_for_long_enough(tmp_path, clock, max_s, learnt):
    rest = RestLog(tmp_path / "new.json", clock)
    done = cool(card(), rest, clock, max_s=max_s)
    assert (done.findings, done.idle["GPU-0"].power_w, rest.baselines()) == ([], 80, learnt)


@pytest.mark.parametrize("rules", [{"max_s": 900}, {"max_s": 20}, {"fixed_s": 60}])
@pytest.mark.parametrize("is_new_host", [True, False])
def test_idle_is_not_learnt_from_a_card_that_someone_else_left_warm(
    tmp_path, rest, clock, is_new_host, rules
):
    rest = RestLog(tmp_path / "new.json", clock) if is_new_host else rest
    clock.sleep(400)
    frames = card(lambda t_s: 36 + 20 * math.exp(-max(t_s - 400, 0) / 120))
    cool(frames, rest, clock, **rules)
    assert max((idle.temp_c for idle in rest.baselines().values()), default=36) <= 37


def test_the_time_that_a_stranger_kept_a_card_hot_does_not_count_as_settling(tmp_path, clock):
    rest = RestLog(tmp_path / "new.json", clock)
    used = card(lambda t_s: 36 if t_s < 2 else 60, pids=frozenset({7}))[:100]
    cool(used + card(lambda t_s: 36 + 24 * math.exp(-max(t_s - 100, 0) / 120))[100:], rest, clock, max_s=900)
    assert rest.baselines()["GPU-0"].temp_c <= 37


def test_a_cooler_card_lowers_its_baseline_whatever_the_noise_in_its_power(rest, clock):
    cool(card(lambda _: 30, power_w=81), rest, clock)
    assert rest.baselines()["GPU-0"] == IdleReading(temp_c=30, power_w=80)


@pytest.mark.parametrize(
    ("is_learnt", "rested_s", "power_w", "idle_w"),
    [(True, 60, 125, None), (True, 1, 82, 82), (False, 1, 125, None), (False, 60, 82, 82)],
)
def test_without_a_cooldown_a_warm_card_has_no_idle_power(
    tmp_path, rest, clock, is_learnt, rested_s, power_w, idle_w
):
    rest = rest if is_learnt else RestLog(tmp_path / "new.json", clock)
    rest.job_exited()
    clock.sleep(rested_s)
    gpus = [ReplayGpu(GpuInfo("GPU-0", 0), card(power_w=power_w), clock.monotonic_s)]
    idle = idle_without_waiting(gpus, Cooldown(), rest, clock)
    assert [reading.power_w for reading in idle.values()] == ([idle_w] if idle_w else [])


def test_the_rest_survives_a_step_of_the_wall_clock_and_a_reboot(rest, clock):
    clock.now_s, clock.wall_step_s = 100, -5000
    assert rest.rested_s() == 100
    rest.job_exited()
    clock.now_s, clock.wall_step_s = 10, -5000 + 500
    assert rest.rested_s() == approx(410)
