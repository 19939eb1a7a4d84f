import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import fisher_exact

from benchfleet.errors import BadInput
from benchfleet.schema.metrics import METRICS
from benchfleet.stats.compare.comparison import compare
from benchfleet.stats.compare.effects import Sample, effect, holm
from benchfleet.stats.compare.outcomes import outcome_of
from benchmarks import night_noise
from benchmarks.simulation import FIRST_NIGHT


def case(durations_s, parameters=None, day=0, **columns):
    name = json.dumps([parameters, columns, day])
    return pd.DataFrame(
        {
            "trial_id": [f"{name} {index}" for index in range(len(durations_s))],
            "campaign_id": f"night-{day}",
            "case_id": json.dumps(parameters),
            "job": "lenet",
            "parameters": json.dumps(parameters or {}),
            "started_at": FIRST_NIGHT + pd.to_timedelta(1440 * day + np.arange(len(durations_s)), unit="min"),
            "duration_s": durations_s,
        }
        | columns
    )


def around(mean, count=8):
    return mean * (1 + np.linspace(-0.01, 0.01, count))


def compared(by, *cases, **options):
    return compare(pd.concat(cases), by, **options)


def test_each_metric_knows_which_way_is_better():
    jax = case(around(110), framework="jax", throughput=110.0)
    torch = case(around(100), framework="torch", throughput=100.0)
    time, throughput = compared("framework", jax, torch)
    assert (time.value, time.baseline, time.job, time.framework) == ("jax", "torch", "lenet", None)
    assert (time.outcome, throughput.outcome) == ("worse", "better")
    assert (time.ratio, time.a12) == pytest.approx((1.1, 1))
    assert time.ratio_low < 1.1 < time.ratio_high
    assert time.p_value == pytest.approx(2 / 12870)
    assert time.p_adjusted == pytest.approx(2 * time.p_value)


def test_the_baseline_can_be_chosen():
    cases = case(around(110), framework="jax"), case(around(100), framework="torch")
    (row,) = compared("framework", *cases, baseline="jax")
    assert (row.value, row.outcome, row.a12) == ("torch", "better", 0)


@pytest.mark.parametrize(
    ("by", "first", "second", "baseline"),
    [
        ("wrapper", {"wrapper": "strace"}, {}, "none"),
        ("driver", {"driver_version": "99"}, {"driver_version": "100"}, "99"),
        ("campaign", {"driver_version": "1"}, {"driver_version": "2"}, "night-0"),
        ("batch_size", {"batch_size": 128}, {"batch_size": 32}, "32"),
        ("gpu", {"gpu_name": "A", "host": "a"}, {"gpu_name": "B", "host": "b"}, "B"),
        ("model", {"model": "a", "job": "a"}, {"model": "b", "job": "b"}, "b"),
        ("lr", {"parameters": {"lr": 0.1}}, {"parameters": {"lr": 0.01}}, "0.01"),
        (
            "gpus",
            {"parameters": {"gpus": 1}, "gpu_count": 1},
            {"parameters": {"gpus": 8}, "gpu_count": 8},
            "1",
        ),
    ],
)
def test_any_field_can_be_compared(by, first, second, baseline):
    (row,) = compared(by, case(around(100), **first), case(around(100), day=1, **second))
    assert (row.baseline, row.outcome, row.ratio) == (baseline, "no clear difference", 1)


@pytest.mark.parametrize("field", ["precision", "gpu_name", "host", "driver_version", "job"])
def test_a_refusal_says_what_differs_and_can_be_overruled(field):
    cases = (
        case(around(110), framework="jax", **{field: "a"}),
        case(around(100), framework="torch", **{field: "b"}),
    )
    (row,) = compared("framework", *cases)
    assert (row.outcome, row.reason, row.ratio) == ("not comparable", f"{field}: a against b", None)
    (row,) = compared("framework", *cases, ignore=[field])
    assert (row.outcome, row.also_differs) == ("worse", (f"{field}: a against b",))


def test_refusals_come_after_the_answers():
    alike = (case(around(100), framework=name, job="z") for name in ("jax", "torch"))
    rows = compared("framework", case(around(100), framework="other", job="a"), *alike)
    assert [row.outcome for row in rows] == ["no clear difference", "not comparable"]


def test_parameters_split_cases_and_row_order_does_not_matter():
    results = pd.concat(
        case(around(100 * epochs), {"framework": framework, "epochs": epochs})
        for framework in ("jax", "torch")
        for epochs in (1, 2)
    )
    rows = compare(results, "framework")
    assert [(row.parameters, row.ratio) for row in rows] == [('{"epochs": 1}', 1), ('{"epochs": 2}', 1)]
    assert compare(results.sample(frac=1, random_state=1), "framework") == rows


def test_a_derived_value_is_reported_not_refused():
    half = case(around(60), {"precision": "fp16"}, batch_size=64, derived='{"batch_size": 64}')
    full = case(around(100), {"precision": "fp32"}, batch_size=32, derived='{"batch_size": 32}')
    (row,) = compared("precision", half, full)
    assert (row.outcome, row.also_differs) == ("better", ("batch_size: 64 against 32",))


def test_throughputs_in_different_units_are_refused():
    cases = (case(around(100), framework=name, throughput=1.0, throughput_unit=name) for name in "ab")
    (row,) = compared("framework", *cases, metrics=["throughput"])
    assert (row.outcome, row.ratio) == ("not comparable", None)


@pytest.mark.parametrize(
    ("durations_s", "outcome"),
    [
        ([200], "not enough data"),
        ([200, 200], "not enough data"),
        ([200, 200, 200], "worse"),
        ([190, 204, 250], "worse"),
        ([49, 50, 52], "better"),
        ([102, 104, 107], "not enough data"),
    ],
)
def test_three_trials_show_a_plain_difference_and_no_other(durations_s, outcome):
    others = {"throughput": 1.0, "gpu_energy_j": 1.0, "cpu_energy_j": 1.0}
    rows = compared(
        "framework", case(durations_s, framework="a", **others), case([98, 100, 101], framework="b", **others)
    )
    assert [row.outcome for row in rows] == [outcome, *["not enough data"] * 3]


def test_three_trials_of_equal_sides_seldom_differ():
    generator = np.random.default_rng(11)
    effects = [effect(*map(Sample, generator.normal(100, 2, (2, 3)))) for _ in range(400)]
    assert (
        np.mean([outcome_of(METRICS["duration_s"], found, 1, 1)[0] != "not enough data" for found in effects])
        <= 0.05
    )


def test_failures_have_a_row_even_where_they_came_before_the_host_was_recorded():
    known = {"framework": "a", "gpu_name": "H100", "driver_version": "580"}
    failed = case([np.nan] * 4, framework="a", status="out_of_memory")
    _, row = compared(
        "framework",
        case(around(100, 6), **known),
        failed,
        case(around(100, 10), **known | {"framework": "b"}),
    )
    assert (row.metric, row.outcome, row.mean, row.baseline_mean, row.ratio) == (
        "failed_pct",
        "worse",
        40,
        0,
        None,
    )
    assert row.p_value == pytest.approx(fisher_exact([[4, 6], [0, 10]], alternative="greater").pvalue)


@pytest.mark.parametrize(
    ("by", "first", "second", "is_a_guess"),
    [
        ("framework", "main", "slower", True),
        ("wrapper", "none", "strace", False),
        ("batch_size", 32, 128, False),
        ("precision", "2.9", "2.10", True),
        ("precision", "0.25", "0.5", False),
        ("commits", "a", "b", True),
    ],
)
def test_a_default_baseline_says_when_it_is_a_guess(by, first, second, is_a_guess):
    (row,) = compared(by, case(around(100), **{by: first}), case(around(100), **{by: second}))
    assert (row.doubt is not None) == is_a_guess
    assert is_a_guess or row.baseline == str(first)


def test_tuning_must_match_and_a_timeout_variable_need_not():
    def side(framework, limit_s, tuning):
        return case(
            around(100), {"limit": limit_s}, framework=framework, timeout_variables='["limit"]', tuning=tuning
        )

    (row,) = compared("framework", side("a", 60, None), side("b", 90, "{}"))
    assert row.ratio == 1
    (row,) = compared("framework", side("a", 60, '{"turbo": false}'), side("b", 60, "{}"))
    assert (row.outcome, row.reason) == ("not comparable", 'tuning: {"turbo": false} against none')


@pytest.mark.parametrize("name", ["gpu_power_limit_w", "tuning", "history_id"])
def test_a_variable_wins_over_a_later_column_of_its_name(name):
    cases = [
        case(around(s), {name: value}, framework=f, **{name: 700})
        for s, value, f in ((100, 1, "a"), (200, 2, "b"))
    ]
    assert [row.ratio for row in compared(name, *cases, ignore=["framework"])] == [2]
    assert [row.outcome for row in compared("framework", *cases)] == ["not comparable"]


def test_nothing_to_compare_with():
    (row,) = compared("framework", case(around(100), framework="jax"))
    assert (row.outcome, row.baseline) == ("not enough data", None)
    assert compare(pd.DataFrame(), "framework") == []


def test_an_unstable_campaign_is_never_averaged():
    cases = [
        case([410, 405, 398, 120, 31, 30, 30, 31, 30, 30], framework="a"),
        case(around(100), framework="b"),
    ]
    (row,) = compared("framework", *cases)
    assert (row.outcome, row.mean, row.ratio) == ("unstable", None, None)
    (row,) = compared("framework", *cases, case(around(50), framework="a", day=1))
    assert (row.ratio, row.trials, row.trials_unstable) == (pytest.approx(0.5), 8, 10)


def test_untrusted_trials_are_left_out_and_counted():
    bad = case([900, 900], framework="a", verdict="suspect"), case([1], framework="b", status="failed")
    (row,) = compared("framework", case(around(100), framework="a"), case(around(100), framework="b"), *bad)
    assert (row.ratio, row.trials_left_out) == (1, 3)


def test_intervals_allow_for_trials_that_share_a_night():
    generator = np.random.default_rng(11)
    nights = np.repeat(np.arange(6), 5)

    def sample():
        return Sample(100 + generator.normal(0, 2, 6)[nights] + generator.normal(0, 1, 30), [nights])

    effects = [effect(sample(), sample()) for _ in range(300)]
    assert 0.92 <= np.mean([found.low <= 1 <= found.high for found in effects]) <= 0.98


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.9])


@pytest.mark.parametrize(
    "options",
    [{"by": "colour"}, {"by": "driver"}, {"by": "job", "baseline": "x"}, {"by": "job", "metrics": ["x"]}],
)
def test_bad_input(options):
    with pytest.raises(BadInput):
        compare(case(around(100)), **options)


@pytest.mark.parametrize(("by", "nights"), [("campaign", 1), ("driver", 2), ("driver", 6)])
def test_the_noise_between_nights_is_seldom_taken_for_a_difference(by, nights):
    rates = night_noise.rates_pct(seed=5, count=40, by=by, nights=nights)
    assert rates["unchanged: differs"] <= 7.5 and rates["10% step: worse"] >= 90


@pytest.mark.parametrize(("duration_s", "outcome"), [(104, "not enough data"), (120, "worse")])
@pytest.mark.parametrize("field", ["framework", "driver_version"])
def test_two_lone_nights_show_only_a_large_difference(field, duration_s, outcome):
    cases = case(around(100), **{field: "1"}), case(around(duration_s), day=1, **{field: "2"})
    assert [row.outcome for row in compared(field, *cases)] == [outcome]


def test_sides_that_share_their_nights_share_those_nights_noise():
    cases = (case(around(s), framework=name) for s, name in ((100, "1"), (104, "2")))
    assert [row.outcome for row in compared("framework", *cases, every_night=pytest.fail)] == ["worse"]


def test_an_edited_job_is_among_what_also_differs():
    old, new = '{"command": "a", "env.X": "1"}', '{"command": "a", "probe": "2"}'
    (row,) = compared(
        "campaign", case(around(100), job_digests=old), case(around(99), day=1, job_digests=new)
    )
    assert row.also_differs == ("probe: 2 against none", "env.X: none against 1")
