"""Memory, compiling and the loss in changes, alerts and gates, with the noise that each has."""

import random

import pytest

from benchfleet.results.analysis import analyse
from benchfleet.results.results import Results
from benchfleet.schema.measurement import Declaration
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import load
from tests.results.judging import gate
from tests.store.warehouse.trials import trial

pytestmark = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
# A name, then the usual level, its standard deviation, and the level after a rise.
RISES = [
    ("memory_peak_bytes", 2e9, 1e7, 2.4e9),
    ("gpu_allocated_peak_bytes", 3e10, 0, 3.3e10),
    ("memory_growth_bytes_per_step", 2000, 15_000, 1e6),
    ("gpu_allocated_growth_bytes_per_step", 0, 0, 50_000),
    ("compile_s", 40, 0.5, 60),
    ("compile_s", 0, 0, 30),
    ("recompilations", 0, 0, 2),
    ("paused_pct", 0, 0, 8),
    ("loss", 2.5, 0.01, 2.9),
    ("cost_per_million_tokens_usd", 0.5, 0.002, 0.6),
]
HARMLESS = {
    "growth leaves zero": ("gpu_allocated_growth_bytes_per_step", [0] * 10 + [512] * 5),
    "a slight growth triples": ("memory_growth_bytes_per_step", [4000] * 10 + [12_000] * 5),
    "a slight growth changes sign": ("memory_growth_bytes_per_step", [-3000] * 10 + [9000] * 5),
    "warm caches take a moment more": ("compile_s", [1.2] * 10 + [1.6] * 5),
    "warm caches jitter": ("compile_s", [4, 4.5, 3.5, 4.2, 3.6] * 2 + [4.8, 3.5, 4, 4.4, 3.7]),
    "one night's cache is cold": ("compile_s", [5] * 10 + [60] + [5] * 4),
}


@pytest.fixture
def results(warehouse, settings):
    return Results.of(warehouse, Store.of(settings))


def add_nights(results, name, levels, first_night=0, noise=0, repetitions=3):
    """Returns the alerts. The suite declares the metric."""
    draw, declared = random.Random(first_night), {name: Declaration()}
    trials = [
        trial(night, repetition, declared_metrics=declared, **{name: draw.gauss(level, noise)})
        for night, level in enumerate(levels, first_night)
        for repetition in range(1, repetitions + 1)
    ]
    load(results.warehouse, trials)
    return analyse(results.warehouse, results.store, lambda _: None)


@pytest.mark.parametrize(("name", "usual", "noise", "risen"), RISES)
def test_a_rise_alerts_once_on_its_first_night_and_fails_the_gate(results, name, usual, noise, risen):
    assert add_nights(results, name, [usual] * 10, noise=noise) == []
    assert gate(results, [name]).passes()

    [alert] = add_nights(results, name, [risen], 10, noise)
    assert f"{name} +" in alert
    assert gate(results).failures

    assert add_nights(results, name, [risen] * 3, 11, noise) == []
    [change] = results.changes().itertuples()
    assert (change.metric, change.worse, change.nights_after, change.provisional) == (name, True, 4, False)
    assert change.after == pytest.approx(risen, rel=0.02)
    [failure] = gate(results, [name]).failures
    assert name in failure


@pytest.mark.parametrize(("name", "levels"), HARMLESS.values(), ids=HARMLESS)
def test_noise_near_zero_and_a_cold_cache_neither_alert_nor_fail_the_gate(results, name, levels):
    assert add_nights(results, name, levels[:11], repetitions=1) == []
    assert gate(results, [name]).failures == []
    assert add_nights(results, name, levels[11:], 11, repetitions=1) == []
    assert gate(results, [name]).passes()


def test_slower_compiling_in_one_trial_a_night_alerts_on_its_third(results):
    assert add_nights(results, "compile_s", [5] * 10 + [60] * 2, repetitions=1) == []
    assert len(add_nights(results, "compile_s", [60], 12, repetitions=1)) == 1
