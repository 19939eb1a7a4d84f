"""The jobs' own metrics, and the columns that a suite declares, from the warehouse to every answer."""

import random

import pytest
from pytest import approx
from scipy import stats

from benchfleet.errors import BadInput
from benchfleet.results import selection
from benchfleet.results.analysis import analyse
from benchfleet.results.decisions import accept
from benchfleet.results.filters import Filter
from benchfleet.results.messages import comparison_gate
from benchfleet.results.results import Results
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import load
from tests.store.warehouse.trials import trial
from tests.web.site import Site

LOWER = {"better": "lower", "unit": "ms"}
on_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


@pytest.fixture
def results(warehouse, settings):
    return Results.of(warehouse, Store.of(settings))


def nights(levels, declared=LOWER, name="p99", noise=0.2, first=0, repetitions=3, column=False, **fields):
    rng = random.Random(f"{levels} {fields}")
    fields["declared_metrics"] = {} if declared is None else {name: declared}
    return [
        trial(night, repetition, **({name: value} if column else {"metrics": {name: value}}), **fields)
        for night, level in enumerate(levels, first)
        for repetition in range(1, repetitions + 1)
        for value in [rng.gauss(level, noise)]
    ]


def step(before, after):
    return [before] * 10 + [after] * 6


def sides(baseline, other, **keys):
    return [
        row
        for n, level in enumerate((baseline, other))
        for row in nights([level], repetitions=6, parameters={"n": n}, **keys)
    ]


def alerts(results):
    return "\n".join(analyse(results.warehouse, results.store, lambda _: None))


def gate_on_changes(results, threshold_pct, metrics=()):
    return results.select(Filter()).judge_changes(metrics, threshold_pct=threshold_pct)[1]


def test_a_planted_step_in_a_declared_metric_raises_one_alert(results):
    load(results.warehouse, nights(step(100, 110)))
    assert "nightly/resnet on a: p99 +10.1% (worse) from 2025-03-11" in alerts(results)
    load(results.warehouse, nights([110], first=16))
    assert alerts(results) == ""
    stored = results.sql("SELECT metric, unit, difference FROM changes").to_numpy().tolist()
    assert stored == [["p99", "ms", approx(10, abs=0.3)]]
    view = results.sql("SELECT * FROM metrics")
    assert (list(view), len(view), set(view["unit"])) == (["trial_id", "name", "value", "unit"], 51, {"ms"})


@on_sqlite
def test_only_the_jobs_that_declare_a_metric_are_alerted_on_it(results):
    for column, name in ((False, "p99"), (True, "loss")):
        for suite, declared in (("quiet", None), ("watched", {})):
            load(
                results.warehouse,
                nights(step(100, 120), declared, name, column=column, suite=suite, job=name),
            )
    told = alerts(results)
    assert "quiet" not in told and "watched/loss on a: loss +" in told and "% (higher)" in told
    assert sorted(results.changes(metric=["p99", "loss"])["suite"]) == [
        "quiet",
        "quiet",
        "watched",
        "watched",
    ]
    assert set(results.sql("SELECT name FROM metrics")["name"]) == {"p99"}
    with pytest.raises(BadInput, match="did you mean 'p99'"):
        results.changes(metric="p9")


@on_sqlite
@pytest.mark.parametrize(
    ("before", "after", "noise", "words"),
    [
        (-200, -100, 0, "+100 ms (worse)"),
        (0, 4, 0, "+4 ms (worse)"),
        (3, -3, 0, "-6 ms (better)"),
        (0, 5, 0.1, " ms (worse)"),
    ],
)
def test_a_history_with_zero_or_less_has_differences_and_no_percentage(results, before, after, noise, words):
    load(results.warehouse, nights(step(before, after), noise=noise))
    assert words in (told := alerts(results)) and "%" not in told
    [change] = results.changes().itertuples()
    assert (change.change_pct, change.difference) == (None, approx(after - before, abs=0.1))
    assert bool(gate_on_changes(results, 5).failures) == (after > before)
    accept(results.select(Filter()), [change.change_id], None)
    assert gate_on_changes(results, 5).passes()


@on_sqlite
def test_a_first_zero_does_not_tell_an_old_change_again(results):
    load(results.warehouse, nights(step(100, 120)))
    assert alerts(results)
    load(results.warehouse, nights([0], first=16, repetitions=1, noise=0) + nights([120], first=17))
    assert alerts(results) == ""


@on_sqlite
@pytest.mark.parametrize(
    ("levels", "passes"),
    [([0] * 16, True), (step(100, 80), False), (step(100, 120), False), (step(100, 120) + [100] * 6, True)],
)
def test_a_metric_with_no_direction_must_stay_where_it_was(results, levels, passes):
    load(results.warehouse, nights(levels, {}, noise=0))
    assert gate_on_changes(results, 5, ["p99"]).passes() == passes
    assert results.changes()["worse"].isna().all()


@on_sqlite
def test_another_unit_starts_another_history_but_a_first_declaration_covers_the_past(results):
    in_seconds = nights([0.11] * 6, LOWER | {"unit": "s"}, noise=0.0002, first=16)
    load(results.warehouse, nights([100] * 10, None) + nights([110] * 6, first=10) + in_seconds)
    [change] = results.changes().itertuples()
    assert (change.unit, change.worse, change.nights_before) == ("ms", True, 10)
    last = results.compare("campaign", metric="p99").set_index("value").loc["nightly-21"]
    assert (last["outcome"], last["reason"]) == ("not comparable", "the unit of p99: ms against s")


@on_sqlite
def test_each_suite_has_its_own_direction_for_a_name(results):
    for way in ("lower", "higher"):
        load(results.warehouse, nights(step(100, 120), {"better": way}, suite=way))
    assert dict(results.changes()[["suite", "worse"]].to_numpy()) == {"lower": True, "higher": False}


@on_sqlite
@pytest.mark.parametrize(
    ("baseline", "other", "declared", "outcome", "ratio", "passes"),
    [
        (100, 120, LOWER, "worse", approx(1.2, abs=0.01), False),
        (-100, -120, LOWER, "better", None, True),
        (-100, -98, LOWER, "worse", None, True),
        (-100, -80, LOWER, "worse", None, False),
        (0, 3, LOWER, "worse", None, False),
        (100, 80, {}, "lower", approx(0.8, abs=0.01), False),
    ],
)
def test_compare_and_its_gate(results, baseline, other, declared, outcome, ratio, passes):
    load(results.warehouse, trials := sides(baseline, other, declared=declared))
    _, row = results.select(Filter()).compare("n")
    assert (row.metric, row.outcome, row.ratio) == ("p99", outcome, ratio)
    values = [each.metrics["p99"] for each in trials]
    interval = stats.ttest_ind(values[6:], values[:6], equal_var=False).confidence_interval()
    assert (row.difference_low, row.difference_high) == approx(interval)
    assert comparison_gate([row], 5).passes() == passes


@on_sqlite
def test_a_column_keeps_its_name_unless_it_is_empty_and_a_variable_is_not_in_the_way(results):
    trials = sides(10, 20, name="loss", declared=None)
    for each in trials:
        each.metrics |= dict.fromkeys(["duration_s", "n", "host", "night"], each.metrics["loss"])
    load(results.warehouse, trials)
    rows = results.compare("n", metric=["loss", "duration_s", "metrics.duration_s", "n", "host", "night"])
    assert dict(zip(rows["metric"], rows["ratio"].round(), strict=True)) == {
        "duration_s": 1,
        **dict.fromkeys(["metrics.loss", "metrics.duration_s", "n", "host", "night"], 2),
    }


@on_sqlite
def test_the_pages_show_a_metric_its_unit_and_its_difference(settings):
    name, site = "eval/p99.9", Site(settings)
    trials = nights(step(-4, 4), LOWER | {"unit": "<b>ms"}, name, noise=0)
    site.load(trials)
    case = trials[0].case_id
    assert [row["Change (%)"] for row in site.table("history", "changes", case=case)] == ["'+8 <b>ms"]
    assert site.table("history", "nights", case=case, metric=name)[0][name] == "4.0"
    assert site.figures("history", case=case, metric=name)[0]["data"][0]["y"] == step(-4, 4)
    rows = site.table("compare", "comparison", by="campaign", metric=name, baseline="nightly-8")
    assert {row["Difference"] for row in rows} == {"0.0", "8.0"}
    for html in (site.html(""), site.html("trial", id=trials[0].trial_id)):
        assert name in html and "&lt;b&gt;ms" in html and "<b>ms" not in html


@on_sqlite
def test_filters_that_leave_no_trial_give_no_rows(results):
    load(results.warehouse, nights(step(100, 110)))
    assert results.compare("host", metric="p99", until="2020-01-01").empty
    assert results.changes(metric=["p99", "loss"], until="2020-01-01").empty


@on_sqlite
def test_a_step_below_zero_is_found_on_a_pool_whose_nodes_differ(results):
    for node, offset in (("n1", 0), ("n2", -30)):
        trials = nights(step(-100 + offset, -80 + offset), nodes=node)
        load(
            results.warehouse, [each.model_copy(update={"trial_id": node + each.trial_id}) for each in trials]
        )
    [change] = results.changes().itertuples()
    assert (change.change_pct, change.difference) == (None, approx(20, abs=0.5))


@on_sqlite
@pytest.mark.filterwarnings("error")
def test_accepting_reads_the_unwatched_metrics_only_for_an_id_of_theirs(results, monkeypatch):
    trials = nights(step(100, 120))
    for row in trials:
        row.metrics |= {f"layer{n}": 5.0 for n in range(60)} | {"unwatched": row.metrics["p99"]}
    load(results.warehouse, trials)
    ids = results.changes(metric=["p99", "unwatched"]).set_index("metric")["change_id"]
    counts, read = [], selection.with_metrics
    monkeypatch.setattr(
        selection, "with_metrics", lambda *given: counts.append(len(given[3])) or read(*given)
    )

    assert [row.metric for row in accept(results.select(Filter()), [ids["p99"]], None)] == ["p99"]
    assert set(counts) == {1}
    assert [row.metric for row in accept(results.select(Filter()), [ids["unwatched"]], None)] == ["unwatched"]
    assert sum(count > 1 for count in counts) == 1
