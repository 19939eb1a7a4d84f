import json

import pytest

from benchfleet.errors import BadInput
from benchfleet.suite.job import ParserChoice
from benchfleet.trial.figures.job_report import combine_own_metrics
from benchfleet.trial.parsers.registry import make_parser
from tests.campaign.plans import planned_campaign
from tests.trial.replay import replay


def printing(*metrics, declared=()):
    [case, _] = planned_campaign(metrics=dict.fromkeys(declared)).cases
    described = case.unmeasured("succeeded", None, trial_id="t", campaign_id="c")
    fields = {"metrics": described.metrics, "declared_metrics": described.declared_metrics}
    return replay(lines=[(1, {"metrics": each}) for each in metrics], described=fields)


def test_the_last_value_counts_and_may_be_zero_or_negative():
    trial = printing({"reward": 5, "errors": 2}, {"reward": -1.5, "eval/p99.9": "7"}, {"errors": 0})
    assert (trial.metrics, trial.findings) == ({"reward": -1.5, "errors": 0, "eval/p99.9": 7}, [])


@pytest.mark.parametrize("last", [float("nan"), float("inf"), 1e200, 10**400, None, "fast", [1], {"a": 1}])
def test_a_bad_last_value_is_null_with_a_reason_and_no_earlier_one_stands_in(last):
    trial = printing({"p99": 3}, {"p99": last, "p50": 2})
    assert trial.metrics == {"p99": None, "p50": 2}
    assert "not a number" in trial.unmeasured["p99"]
    assert {finding.verdict for finding in trial.findings} <= {"trusted"}


def test_a_declared_metric_that_is_missing_is_null_with_a_reason():
    trial = printing({"other": 1}, declared=["p99", "loss"])
    assert trial.metrics == {"p99": None, "other": 1}
    assert trial.unmeasured["p99"] == "The job didn't report it."


def test_a_columns_name_leaves_the_column_alone():
    trial = printing({"duration_s": float("nan"), "loss": 2})
    assert (trial.duration_s, trial.loss, trial.metrics["loss"]) == (10, None, 2)
    assert "metrics.duration_s" in trial.unmeasured and "duration_s" not in trial.unmeasured


def test_names_past_the_limits_are_reported_and_never_displace_a_declared_one():
    trial = printing(
        {f"m{n}": n for n in range(150)}, {"loss": 1, "p99": 4, "<b>": 1}, declared=["p99", "loss"]
    )
    assert (len(trial.metrics), trial.metrics["p99"], trial.metrics["loss"]) == (100, 4, 1)
    assert {finding.code for finding in trial.findings} == {"too_many_metrics", "unreadable_report"}


def test_labelled_ranks_give_the_mean_of_their_last_values(measure):
    printed = [(0, 9), (1, 9), (1, 4), (0, 2)]
    text = "\n".join(f"[rank{rank}]:{json.dumps({'metrics': {'p99': value}})}" for rank, value in printed)
    assert measure("jsonl", text).metrics == {"p99": 3}


def test_a_configurations_list_of_metrics_is_no_report(measure):
    trial = measure("jsonl", '{"metrics": ["accuracy", "f1"], "loss": 1}')
    assert (trial.metrics, trial.loss, trial.findings) == ({}, 1, [])


@pytest.mark.parametrize(
    ("pattern", "line", "value"),
    [
        (r"reward: (?P<reward>\S+)", "reward: -3.5,", -3.5),
        (r"reward.*?(?P<reward>[\d.]+)", "reward: -3.5", -3.5),
        (r"reward=(?P<reward>-?[\d.]+)", "reward=-1.5e-3", -0.0015),
        (r"reward (?P<reward>[\d.]+)", "reward 12,500.5", 12500.5),
        (r"(?P<reward>[\d.]+)$", "run-7", 7),
        (r"reward (?P<reward>\S+)", "reward nan", None),
    ],
)
def test_a_patterns_other_groups_are_metrics_with_their_sign_and_exponent(measure, pattern, line, value):
    assert measure("regex", line, pattern=pattern).metrics == {"reward": value}


def test_a_group_that_looks_misspelt_must_be_declared():
    choice = ParserChoice(name="regex", pattern=r"(?P<epochs>\d+) (?P<val_loss>\S+)")
    with pytest.raises(BadInput, match="did you mean 'epoch'"):
        make_parser(choice)
    [event] = make_parser(choice, ["epochs"]).parse("3 0.5")
    assert event.metrics == {"epochs": 3, "val_loss": 0.5}


def test_nodes_count_as_ranks_if_they_printed_the_metric():
    printed = ({"loss_scale": 1}, {"p99": 2, "loss_scale": None}, {"p99": 4, "reward": -1})
    first, *_ = nodes = [printing(metrics, declared=["p99"]) for metrics in printed]
    combine_own_metrics(first, nodes)
    assert first.metrics == {"p99": 3, "loss_scale": None, "reward": -1}
