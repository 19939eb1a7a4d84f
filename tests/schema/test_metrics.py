import pytest

from benchfleet.errors import BadInput
from benchfleet.schema.measurement import Result
from benchfleet.schema.metrics import METRICS
from benchfleet.suite.files import validate_block
from benchfleet.suite.suite import Suite


def test_the_registry_has_exactly_the_columns_that_are_metrics():
    assert {name for name, hint in Result.__annotations__.items() if hint == "MetricValue"} == set(METRICS)


def suite(**keys):
    return validate_block({"name": "s", "jobs": [{"name": "j", "command": ["true"]}]} | keys, Suite)


@pytest.mark.parametrize("name", ["cpu_energy_j", "loss", "samples", "p99_ms"])
def test_a_case_repeats_until_precise_in_any_column_or_declared_metric(name):
    rule = {"max": 5, "precision_pct": 2, "metric": name}
    assert suite(repetitions=rule, metrics={"p99_ms": None}).repetitions.metric == name


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"repetitions": {"max": 5, "precision_pct": 2, "metric": "los"}}, "did you mean 'loss'"),
        ({"metrics": {f"m{number}": {} for number in range(101)}}, "the limit is 100"),
        ({"metrics": {"p99 latency": {}}}, "up to 64 letters"),
        ({"metrics": {"m" * 65: {}}}, "up to 64 letters"),
        ({"metrics": {"p99": {"better": "less"}}}, "'lower' or 'higher'"),
        ({"metrics": {"p99": {"unit": "m\ns"}}}, "can't be printed"),
        ({"metrics": {"loss": {"better": "higher"}}}, "where lower is better"),
    ],
)
def test_a_bad_metric_is_refused(keys, cause):
    with pytest.raises(BadInput, match=cause):
        suite(**keys)
