"""Jobs that were measured in different ways, and metrics near zero, through `compare` and its gate."""

import pytest

from benchfleet.cli.running import say_comparison
from benchfleet.results.filters import Filter
from benchfleet.results.messages import comparison_gate
from benchfleet.results.results import Results
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import load
from tests.store.warehouse.trials import trial

pytestmark = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)

PRINTED = {
    "throughput": 1000,
    "throughput_unit": "tokens/s",
    "tokens_per_s": 1000,
    "step_time_p50_s": 0.2,
    "gpu_energy_j": 5000,
    "gpu_energy_per_step_j": 10,
    "gpu_energy_per_sample_j": 0.05,
    "loss": 2,
}
PROBED = {
    "throughput": 5,
    "throughput_unit": "samples/s",
    "tokens_per_s": 500,
    "step_time_p50_s": 0.4,
    "gpu_energy_j": 100,
    "gpu_energy_per_step_j": 20,
    "gpu_energy_per_sample_j": 10,
    "loss": 6,
    "duration_s": 5,
    "stopped_when_measured": True,
}


@pytest.fixture
def planted(warehouse, settings):
    def plant(old, new):
        """Three trials of each job. A list has a value for each of them."""
        for job, columns in (("old", old), ("new", new)):
            own = [{k: v[n] if isinstance(v, list) else v for k, v in columns.items()} for n in range(3)]
            load(warehouse, [trial(0, n, job=job, **fields) for n, fields in enumerate(own, 1)])
        return Results.of(warehouse, Store.of(settings))

    return plant


def rows_of(results, *metrics):
    return results.select(Filter()).compare("job", metrics, "old", all_needed=bool(metrics))


def test_a_stopped_probed_job_is_compared_with_a_whole_printed_one_in_tokens_and_by_the_step(planted):
    results = planted(PRINTED, PROBED)
    rows = rows_of(results)
    assert {row.metric: (row.outcome, row.ratio) for row in rows} == {
        "throughput": ("worse", pytest.approx(0.5)),
        "step_time_p50_s": ("worse", pytest.approx(2)),
        "gpu_energy_per_step_j": ("worse", pytest.approx(2)),
    }
    assert (rows[0].unit, rows[0].mean, rows[0].baseline_mean) == ("tokens/s", 500, 1000)
    assert rows[0].reason.startswith("in tokens/s, from samples/s and tokens/s")
    assert (comparison_gate(rows, 150).passes(), len(comparison_gate(rows, 5).failures)) == (True, 3)
    assert sorted(set(results.trials()["throughput"])) == [5, 1000]


@pytest.mark.parametrize(
    ("metric", "remedy"),
    [
        ("duration_s", "compare step_time_p50_s"),
        ("gpu_energy_j", "compare gpu_energy_per_step_j"),
        ("gpu_energy_per_sample_j", "compare gpu_energy_per_token_j"),
        ("loss", "the same number of steps"),
    ],
)
def test_what_means_another_thing_on_each_side_has_no_ratio_and_fails_a_gate(planted, metric, remedy):
    [row] = rows_of(planted(PRINTED, PROBED), metric)
    assert (row.outcome, row.ratio) == ("not comparable", None)
    assert row.reason.endswith(remedy)
    assert not comparison_gate([row], 1000).passes()


def test_the_summary_of_a_run_names_the_unit_or_says_why_there_is_none(planted, capsys):
    say_comparison(planted(PRINTED, PROBED), "nightly-0", "job")
    assert "nightly on a, new against old: throughput in tokens/s 0.50 times" in capsys.readouterr().err
    say_comparison(planted(PRINTED, PROBED | {"tokens_per_s": None}), "nightly-0", "job")
    assert "not comparable (throughput_unit: samples/s against tokens/s; measure" in capsys.readouterr().err


@pytest.mark.parametrize("stopped", [True, [True, True, False]], ids=["all", "all that have a price"])
def test_a_cost_that_stopped_trials_measured_is_not_called_unmeasured(planted, stopped):
    side = PROBED | {"stopped_when_measured": stopped, "cost_usd": [0.01, 0.01, None]}
    [row] = rows_of(planted(side, side), "cost_usd")
    assert row.reason == "new was stopped when measured, so it has no totals; compare cost_per_step_usd"


def test_a_side_whose_step_times_split_is_unstable_although_its_trials_were_stopped(warehouse, settings):
    for job, times_s in (("old", [0.1] * 4), ("new", [0.1, 0.2, 0.1, 0.2])):
        stopped = {"job": job, "stopped_when_measured": True}
        load(warehouse, [trial(0, n, step_time_p50_s=s, **stopped) for n, s in enumerate(times_s)])
    [row] = rows_of(Results.of(warehouse, Store.of(settings)), "step_time_p50_s")
    assert (row.outcome, row.ratio) == ("unstable", None)


@pytest.mark.parametrize("name", ["kernel", "nodes", "source", "size"])
def test_a_parameter_wins_over_a_column_of_its_name(warehouse, settings, name):
    for value, duration_s in ((1, 100), (2, 120)):
        load(warehouse, [trial(0, n, parameters={name: value}, duration_s=duration_s) for n in range(6)])
    results = Results.of(warehouse, Store.of(settings))
    for by in (name, f"parameters.{name}"):
        assert results.compare(by, baseline=1)["ratio"].tolist() == [pytest.approx(1.2)]
    assert results.compare("job")["outcome"].tolist() == ["not enough data"] * 2


def test_a_side_that_lacks_a_metric_is_named(planted):
    [row] = rows_of(planted({}, PROBED), "step_time_p50_s")
    assert (row.outcome, row.reason) == ("not enough data", "old did not measure step_time_p50_s")


def test_a_change_in_how_benchfleet_measures_is_never_taken_for_the_jobs(warehouse, settings):
    def night(number, job, throughput, **columns):
        load(warehouse, [trial(number, n, job=job, throughput=throughput, **columns) for n in (1, 2, 3)])

    night(0, "probed", 200, stopped_when_measured=False, corrections="probe_rates_2")
    night(
        1, "probed", 100, stopped_when_measured=False, first_step_s=1, corrections="probe_log_2,probe_rates_2"
    )
    night(1, "printed", 50)
    results = Results.of(warehouse, Store.of(settings))
    duration, throughput = results.compare("campaign", job="probed").itertuples()
    assert (duration.ratio, throughput.outcome) == (1, "not comparable")
    assert "benchfleet's own method" in throughput.reason
    [row] = results.compare("job", metric="throughput", baseline="printed").itertuples()
    assert (row.ratio, row.trials) == (2, 3)


GROWTH = "memory_growth_bytes_per_step"


@pytest.mark.parametrize(
    ("metric", "old", "new", "outcome", "passes"),
    [
        ("recompilations", 0, 3, "worse", False),
        ("recompilations", 3, 0, "better", True),
        ("recompilations", 0, 0, "no clear difference", True),
        ("paused_pct", 0, [20, 21, 22], "worse", False),
        ("paused_pct", 0, 0.01, "no clear difference", True),
        ("compile_s", [30, 30.5, 31], [60, 61, 62], "worse", False),
        ("compile_s", 0, [5, 5.1, 5.2], "worse", False),
        (GROWTH, [10, 11, 12], [20, 21, 22], "no clear difference", True),
        (GROWTH, [1, 300, 5], [2, 400, 3], "no clear difference", True),
        (GROWTH, [-200, 0, 150], [300, -50, 20], "no clear difference", True),
        (GROWTH, [-200, 0, 150], [1e6, 1.01e6, 1.02e6], "worse", False),
        (GROWTH, [-9e4, 0, 8e4], [7e4, -6e4, 1e4], "not enough data", False),
        ("gpu_allocated_growth_bytes_per_step", 0, 2**20, "worse", False),
        ("gpu_allocated_growth_bytes_per_step", 2**20, -512, "better", True),
        ("memory_peak_bytes", 2e9, 3e9, "worse", False),
        ("gpu_allocated_peak_bytes", 3e9, 2e9, "better", True),
        ("cost_per_step_usd", 1e-6, 2e-6, "worse", False),
        ("cost_per_million_tokens_usd", 0.02, 0.01, "better", True),
        ("padding_pct", 0, 40, "higher", False),
        ("loss", [2, 2.01, 2.02], [3, 3.01, 3.02], "worse", False),
        ("loss", [-2, -2.01, -2.02], [-1, -1.01, -1.02], "worse", False),
    ],
)
def test_memory_compiling_cost_and_loss_are_judged_at_and_around_zero(
    planted, metric, old, new, outcome, passes
):
    [row] = rows_of(planted({metric: old}, {metric: new}), metric)
    assert (row.outcome, comparison_gate([row], 5).passes()) == (outcome, passes)


def test_the_summary_of_a_run_leaves_out_pairs_of_unrelated_jobs(warehouse, settings, capsys):
    cases = [("mine", "float32"), ("mine", "float64"), ("other", "fp32")]
    trials = [trial(0, n, job=job, parameters={"precision": name}) for job, name in cases for n in (1, 2, 3)]
    load(warehouse, trials)
    say_comparison(Results.of(warehouse, Store.of(settings)), "nightly-0", "precision")
    said = capsys.readouterr().err
    assert "mine on a, float32 against float64" in said and "not comparable" not in said
