"""A trial that was stopped when measured is judged on its steps, never on its length."""

import random

import pytest

from benchfleet.results.analysis import analyse
from benchfleet.results.results import Results
from benchfleet.schema.metrics import value_in_summary
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import load
from tests.store.warehouse.trials import trial


@pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
def test_only_figures_per_step_make_changes_alerts_comparisons_and_summaries(warehouse, settings):
    draw, store = random.Random(0), Store.of(settings)
    trials = [
        trial(
            night,
            repetition,
            stopped_when_measured=True,
            throughput=None,
            duration_s=(20 if night < 10 else 60) * repetition,
            gpu_energy_j=2000 if night < 10 else 6000,
            step_time_p50_s=draw.gauss(0.1 if night < 10 else 0.12, 0.0005),
            driver_version="1" if night < 10 else "2",
        )
        for night in range(16)
        for repetition in (1, 2, 3)
    ]
    load(warehouse, trials)
    results = Results.of(warehouse, store)
    assert set(results.changes()["metric"]) == {"step_time_p50_s"}
    [alert] = analyse(warehouse, store, None)
    assert ("step_time_p50_s" in alert, "duration_s" in alert) == (True, False)
    assert set(results.compare("driver_version")["metric"]) == {"step_time_p50_s"}
    summary = results.sql("SELECT MAX(duration_mean_s) AS s, MAX(unstable) AS unstable FROM case_summary")
    assert summary.iloc[0].tolist() == [None, 0]
    assert results.trials()["duration_s"].notna().all()
    assert value_in_summary(trials[0].model_dump(), "duration_s") is None
