from itertools import pairwise
from statistics import median

import pytest
from pytest import approx

from benchfleet.schema.metrics import METRICS
from benchfleet.suite.fleet import Host
from tests.fakes.host_tree import ONE_PACKAGE, POWERCAP, host_tree, set_rapl_j
from tests.fakes.replay_gpu import Frame
from tests.quality.verdicts import codes, validated
from tests.trial.replay import frames, recording, replay


def rapl_at(root, range_j=262_143, **watts):
    zones = {"package_w": "intel-rapl:0", "dram_w": "intel-rapl:0:0"}
    return lambda clock: [set_rapl_j(root, zones[n], w * clock.now_s % range_j) for n, w in watts.items()]


def test_without_a_counter_power_is_integrated():
    trial = validated(replay(frames(counter_j=lambda _: None)))
    assert (trial.gpu_energy_j, trial.gpu_energy_method) == (approx(2500), "integrated_power")
    assert trial.verdict == "trusted"


def test_a_counter_and_power_that_disagree_are_both_kept():
    trial = validated(replay(frames(power_w=lambda _: 65, counter_j=lambda t_s: 1000 + 37 * t_s)))
    assert (trial.gpu_energy_j, trial.gpu_energy_integrated_j) == (approx(370, rel=0.01), approx(650))
    assert (codes(trial), trial.verdict) == ({"energy_disagreement"}, "suspect")


@pytest.mark.parametrize(
    "counter_j",
    [
        lambda _: 0,
        lambda _: 5000,
        lambda t_s: 5000 + 250 * min(t_s, 5),
        lambda t_s: 5000 + 250 * min(t_s, 9.3),
        lambda t_s: 1e6 + 250 * t_s if t_s < 5 else 250 * (t_s - 5),
        lambda t_s: 250 * (t_s + 1) + (1e9 if t_s > 5 else 0),
        lambda t_s: 250 * (t_s + 1) + (4000 if t_s > 5 else 0),
        lambda t_s: 250 * (t_s + 1) + (500 if t_s > 10.05 else 0),
        lambda t_s: 250_000 * (t_s + 1),
        lambda t_s: 0.25 * (t_s + 1),
    ],
    ids=[
        "always 0",
        "stuck",
        "stops half-way",
        "stops near the end",
        "resets",
        "jumps far",
        "jumps",
        "jumps in one tick",
        "counts 250 kW",
        "counts 0.25 W",
    ],
)
def test_a_faulty_counter_gives_way_to_power(counter_j):
    trial = replay(frames(counter_j=counter_j))
    assert (trial.gpu_energy_j, trial.gpu_energy_method) == (approx(2500), "integrated_power")
    assert codes(trial) == {"energy_counter_fault"}


def test_a_counter_that_jumps_is_null_where_there_are_no_power_readings():
    trial = replay(frames(power_w=lambda _: None, counter_j=lambda t_s: 250 * (t_s + 1) + 1e6 * (t_s > 5)))
    assert (trial.gpu_energy_j, codes(trial)) == (None, {"energy_counter_fault"})


@pytest.mark.parametrize("impossible_w", [0, -250, 9000, float("nan")])
def test_an_impossible_power_reading_is_left_out(impossible_w):
    card = frames(power_w=lambda t_s: impossible_w if 4 < t_s < 4.5 else 250, counter_j=lambda _: None)
    assert replay(card).gpu_energy_j == approx(2500)


def test_one_card_without_energy_makes_the_sum_null():
    trial = replay(frames(), frames(power_w=lambda _: None, counter_j=lambda _: None))
    assert [gpu.energy_j for gpu in trial.gpus] == [approx(2500, rel=0.01), None]
    assert trial.gpu_energy_j is None
    assert "no power reading" in trial.unmeasured["gpu_energy_j"]


def test_a_long_gap_in_power_is_not_bridged():
    card = frames(power_w=lambda t_s: None if 2 < t_s < 8 else 250, counter_j=lambda _: None)
    assert replay(card).gpu_energy_j is None


@pytest.mark.parametrize("cards", [0, 1])
def test_each_null_has_a_reason_and_missing_sensors_leave_a_trial_trusted(cards):
    trial = validated(replay(*[frames()] * cards))
    assert {name for name in METRICS if getattr(trial, name) is None} == trial.unmeasured.keys()
    assert all(trial.unmeasured.values())
    assert (trial.cpu_energy_j, trial.verdict) == (None, "trusted")


def test_rapl_counts_through_its_wraps_and_keeps_dram_apart(tmp_path):
    host_tree(tmp_path, rapl=ONE_PACKAGE, rapl_range_j=100)
    trial = replay(root=tmp_path, each_step=rapl_at(tmp_path, 100, package_w=35, dram_w=2))
    assert (trial.cpu_energy_j, trial.dram_energy_j) == (approx(350), approx(20))


def test_a_wrap_of_unknown_size_is_null_and_a_finding(tmp_path):
    host_tree(tmp_path, rapl=ONE_PACKAGE, rapl_range_j=100)
    (tmp_path / POWERCAP / "intel-rapl:0/max_energy_range_uj").unlink()
    trial = replay(root=tmp_path, each_step=rapl_at(tmp_path, 100, package_w=35, dram_w=2))
    assert (trial.cpu_energy_j, trial.dram_energy_j) == (None, approx(20))
    assert codes(trial) == {"rapl_wrap_lost"}


def test_rapl_that_never_moves_or_answers_late_is_null(tmp_path):
    host_tree(tmp_path, rapl=ONE_PACKAGE)
    (tmp_path / POWERCAP / "intel-rapl:0/energy_uj").write_text("")
    advance = rapl_at(tmp_path, package_w=35)
    trial = replay(root=tmp_path, each_step=lambda clock: clock.now_s > 0.5 and advance(clock))
    assert (trial.cpu_energy_j, trial.dram_energy_j) == (None, None)


def test_net_energy_cost_and_co2(tmp_path):
    host_tree(tmp_path, rapl=ONE_PACKAGE)
    entry = Host(price_usd_per_hour=3.6, grid_g_co2_per_kwh=360)
    trial = replay(frames(), root=tmp_path, each_step=rapl_at(tmp_path, package_w=10, dram_w=2), entry=entry)
    assert trial.gpu_energy_net_j == approx(2500 - 50 * 10, rel=0.01)
    assert (trial.cost_usd, trial.co2_g) == (approx(0.01), approx(0.262, rel=0.01))


def test_co2_is_null_where_the_gpus_energy_is(tmp_path):
    host_tree(tmp_path, rapl=ONE_PACKAGE)
    dead, entry = frames(power_w=lambda _: None, counter_j=lambda _: None), Host(grid_g_co2_per_kwh=360)
    trial = replay(dead, root=tmp_path, each_step=rapl_at(tmp_path, package_w=10), entry=entry)
    assert (trial.cpu_energy_j, trial.co2_g) == (approx(100), None)


@pytest.mark.parametrize("window", range(3, 11))
def test_phase_energy_on_a_recorded_h200_matches_the_padded_counter(window):
    load = recording("windows.csv")[window]
    start_s, end_s = float(load["start_s"]), float(load["end_s"])
    card = [
        Frame(float(row["t_s"]), int(row["power_instant_mw"]) / 1000, int(row["energy_mj"]) / 1000)
        for row in recording("window-samples.csv")
        if row["window"] == load["window"]
    ]
    ticks = [later for earlier, later in pairwise(card) if later.energy_j != earlier.energy_j]
    first = [tick for tick in ticks if tick.t_s <= start_s - 0.2][-1]
    last = next(tick for tick in ticks if tick.t_s >= end_s + 0.3)
    idle_w = median(frame.power_w for frame in card if frame.t_s < start_s)
    reference_j = last.energy_j - first.energy_j - idle_w * (start_s - first.t_s + last.t_s - end_s)
    lines = [(start_s, {"phase": "train"}), (end_s, {"phase": "teardown"})]
    for began_s in (0.2, 0.23, 0.27):
        trial = replay(card, start_s=began_s, seconds=end_s + 0.35 - began_s, lines=lines)
        assert trial.gpu_energy_method == "counter"
        assert trial.phases[1].gpu_energy_j == approx(reference_j, rel=0.01)
        assert abs(trial.phases[1].gpu_energy_j - reference_j) < trial.phases[1].gpu_energy_error_j
