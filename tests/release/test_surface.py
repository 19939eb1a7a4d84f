"""Each release's commands, operators, suite files and DAG files."""

import pytest

from benchfleet.airflow.operators import RESULTS, Job, TrialConfig
from benchfleet.airflow.plugin import BenchfleetPlugin
from benchfleet.settings import SHIPPED
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.suite import Suite
from tests.release import surface
from tests.release.frozen_files import RELEASES, assert_same_rows

PLANS = [(release, words) for release in RELEASES for words in release["plans"]]
SHIPPED_PLANS = [plan for plan in PLANS if not plan[1].startswith(("nightly", "probed"))]
CHANGED_PLANS = {
    "mlperf-ssd",  # Its SSD stands on ResNet-34, no longer on VGG-16.
    "mlperf-ssd size=small",
    "cat program=original",  # Its revision and its TensorFlow are pinned.
    "lambda program=original",  # So are these, and it compiles with XLA.
}
"""The shipped plans that run something else than they did, and so must not continue their histories."""
CHANGED_MODELS = {"green-ai": ("ssd", "mask_rcnn")}
"""The same for single models of a plan."""


def assert_accepts_the_same_calls(today, then, name):
    assert then.keys() - today.keys() == set(), f"gone from {name}"
    newly_required = [
        key for key in today if today[key]["required"] and not then.get(key, {}).get("required")
    ]
    assert newly_required == [], name


def test_every_command_takes_its_flags_and_arguments(release):
    commands = surface.commands()
    for command, parameters in release["commands"].items():
        assert_accepts_the_same_calls(commands[command], parameters, command)
        for spelling, then in parameters.items():
            today, name = commands[command][spelling], f"{command} {spelling}"
            assert today["takes_value"] == then["takes_value"], name
            assert today["repeats"] or not then["repeats"], name
            assert not today["choices"] or set(then["choices"]) <= set(today["choices"]), name
            assert then["default"] in (None, today["default"]), name


def test_every_operator_and_the_factory_take_their_arguments(release):
    signatures = surface.signatures()
    for name, parameters in release["signatures"].items():
        assert_accepts_the_same_calls(signatures[name], parameters, name)
        for parameter, then in parameters.items():
            assert then["position"] in (None, signatures[name][parameter]["position"]), (name, parameter)


def test_the_asset_and_the_pages_keep_their_addresses():

    assert RESULTS.uri.rstrip("/") == "benchfleet://results"
    assert "/benchfleet" in [app["url_prefix"] for app in BenchfleetPlugin.fastapi_apps]


@pytest.mark.parametrize("model", [Suite, Fleet, Job, TrialConfig])
def test_every_key_and_choice_is_still_there(release, model):
    assert set(release["keys"][model.__name__]) - set(surface.keys(model.model_json_schema())) == set()


def test_measure_writes_every_released_key(release, project, tmp_path):
    assert set(release["keys"]["measurement.json"]) - surface.measured(tmp_path / "out").keys() == set()


@pytest.mark.parametrize(("release", "words"), PLANS, ids=str)
def test_a_released_suite_plans_the_same_cases_in_the_same_order(release, project, words):
    suite, *assignments = words.split()
    today, then = surface.plan(suite, assignments), release["plans"][words]
    assert_same_rows(today["cases"], then["cases"])
    assert today["order"] == then["order"]


@pytest.mark.parametrize(("release", "words"), SHIPPED_PLANS, ids=str)
def test_a_suite_that_is_shipped_today_keeps_its_case_ids(release, project, words):
    """Whoever runs `benchfleet run demo` without a project gets today's file, and keeps their history."""
    suite, *assignments = words.split()
    today = surface.plan(str(SHIPPED / f"include/suites/{suite}.yaml"), assignments)
    then = set(release["plans"][words]["order"].split())
    cases = release["plans"][words]["cases"]
    changed = {row["case_id"] for row in cases if row.get("model") in CHANGED_MODELS.get(words, ())}
    assert then & set(today["order"].split()) == (set() if words in CHANGED_PLANS else then - changed)


def test_the_released_dag_files_make_the_same_dags(release, project):
    """tests/scheduler runs the released example on a real scheduler."""
    for file, dags in release["dags"].items():
        made = surface.dags(project / "dags" / file)
        for dag_id, then in dags.items():
            assert not made[dag_id]["broken"], dag_id
            assert set(then["form"]) <= set(made[dag_id]["form"]), dag_id


@pytest.mark.parametrize("shipped", [False, True], ids=["released", "today's"])
def test_the_example_dag_keeps_its_order_of_tasks(release, project, shipped):
    file = (SHIPPED if shipped else project) / "dags/benchfleet_example.py"
    assert surface.dags(file) == release["dags"][file.name]
