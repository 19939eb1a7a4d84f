from datetime import UTC, datetime

import pytest
from airflow.sdk.exceptions import ParamValidationError

from benchfleet.airflow.client import typed_config
from benchfleet.airflow.embedded import factory_file
from benchfleet.airflow.factory import make_dags
from benchfleet.campaign import planning
from benchfleet.errors import BadInput
from benchfleet.settings import SHIPPED, Settings
from benchfleet.suite.files import read_suite
from tests.scheduler.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def dags_of(dags_folder):
    return {dag.dag_id: dag for dag in make_dags(dags_folder / "benchfleet_suites.py")}


def test_every_shipped_suite_is_a_sound_dag_with_no_schedule():
    campaigns = [dag for dag in dags_of(SHIPPED / "dags").values() if "benchfleet" in dag.tags]
    assert len(campaigns) == len(list((SHIPPED / "include/suites").glob("*.yaml")))
    for dag in campaigns:
        assert "broken" not in dag.tags, dag.description
        assert dag.schedule is None
        dag.params.validate()


def test_a_nightly_has_no_catch_up_and_each_host_has_its_queue(project):
    (project.include / "fleet.yaml").write_text("hosts: {one: {}, two: {queue: mine}}")
    project.write_suite("night", schedule="0 2 * * *", timezone="Asia/Tokyo")
    dags = dags_of(project.dags)
    night = dags["benchfleet.night"]
    assert (night.timetable.expression, night.timetable.timezone, night.catchup) == (
        "0 2 * * *",
        "Asia/Tokyo",
        False,
    )
    for host, queue in (("local", "default"), ("one", "benchfleet.one"), ("two", "mine")):
        trials = dags[f"benchfleet_host.{host}"]
        assert (trials.max_active_runs, {task.queue for task in trials.tasks}) == (1, {queue})


def test_the_form_is_typed_and_takes_what_the_command_line_sends(project):
    variables = {"n": 2, "rate": 0.5, "on": True, "text": "", "sizes": [8, 16]}
    variables |= {"kind": {"default": "a", "choices": ["a", 1]}, "many": {"default": [1], "choices": [1, 2]}}
    suite = read_suite(project.write_suite("form", variables=variables))
    params = dags_of(project.dags)["benchfleet.form"].params
    types = {name: params.get_param(name).schema["type"] for name in ("on", "kind", "jobs")}
    assert types == {"on": "boolean", "kind": "string", "jobs": "array"}
    given = {"n": "3", "rate": "1", "on": "false", "text": "7", "sizes": "4,8", "kind": "1", "many": "1,2"}
    params.update(typed_config(suite, given))
    assert (params["n"], params["on"], params["text"], params["many"]) == (3, False, "7", ["1", "2"])
    for name, wrong in (("n", "x"), ("jobs", ["other"]), ("hosts", ["mars"]), ("repetitions", 0)):
        with pytest.raises(Exception, match=name):
            params[name] = wrong


def planned_from_the_form(project, config):
    """As Airflow does: the config is checked against the form, and the plan then reads it."""
    job = project.job("numbers", "ok", "{n}", "{rate}")
    path = project.write_suite("numbers", job, variables={"n": 2, "rate": 1e-05})
    params = dags_of(project.dags)["benchfleet.numbers"].params
    params.update(config)
    now = datetime(2026, 1, 1, tzinfo=UTC)
    return planning.plan(
        Settings(project.folder, project.include), path, params.validate(), "", now, "manual"
    )


@pytest.mark.parametrize(
    ("typed", "as_json"),
    [
        ({}, {"n": 2, "rate": 1e-05, "repetitions": 1}),
        ({"rate": "1e-4", "n": "-3"}, {"rate": 0.0001, "n": -3}),
        ({"rate": " .50 ", "n": str(2**53 + 1)}, {"rate": 0.5, "n": 2**53 + 1}),
        ({"rate": "1", "repetitions": "10", "seed": "0"}, {"rate": 1, "repetitions": 10, "seed": 0}),
    ],
)
def test_typed_numbers_and_json_numbers_plan_the_same_trials(project, typed, as_json):
    campaigns = [planned_from_the_form(project, config) for config in (typed, as_json)]
    assert len({(c.cases[0].id, c.max_repetitions, c.seed) for c in campaigns}) == 1
    assert campaigns[0].cases[0].parameters["rate"] == as_json["rate"]


def planned_with_lists(project, **config):
    job = project.job("lists", "ok", "{size}", "{name}", matrix={"size": "{sizes}", "name": "{names}"})
    path = project.write_suite("lists", job, variables={"sizes": [4], "names": ["a"]})
    params = dags_of(project.dags)["benchfleet.lists"].params
    params.update(config)
    settings = Settings(project.folder, project.include)
    return planning.plan(settings, path, params.validate(), "", datetime.now(UTC), "manual")


@pytest.mark.parametrize("typed", [["8 16"], ["8, 16,"], ["8,8,16"], ["8", "16", "08"]])
def test_a_list_in_the_form_is_taken_as_it_was_meant(project, typed):
    cases = planned_with_lists(project, sizes=typed, names=["b c", "b c"]).cases
    assert [(case.parameters["size"], case.parameters["name"]) for case in cases] == [(8, "b c"), (16, "b c")]


@pytest.mark.parametrize("config", [{"sizes": [","]}, {"repetitions": "999999999"}, {"sises": ["8"]}])
def test_a_mistake_in_the_form_is_not_blamed_on_the_file(project, config):
    with pytest.raises(BadInput) as refusal:
        planned_with_lists(project, **config)
    assert "lists.yaml" not in str(refusal.value)


def test_the_form_refuses_what_it_cannot_take_as_typed(project):
    wrong = {
        "rate": ["1,5", "1e", "nan", "1 2", "", None, True],
        "n": ["1e3", "1.5", "1,000", 1.5],
        "repetitions": ["0", "-1", "2.5", 0],
        "seed": ["-1", -1],
        "note": ["x" * 2001],
    }
    for name, values in wrong.items():
        for value in values:
            with pytest.raises(ParamValidationError, match=name):
                planned_from_the_form(project, {name: value})


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("name: [", "line 1"),
        ("name: good\njobs: [{name: j, command: [x]}]", "is also named 'good'"),
        ("name: z\nhosts: [mars]\njobs: [{name: j, command: [x]}]", "'mars'"),
        ("name: z\njobs: [{name: j, command: ['{what}']}]", "{what}"),
    ],
)
def test_a_broken_suite_shows_its_error_and_leaves_the_others_scheduled(project, text, error):
    project.write_suite("good", schedule="0 2 * * *")
    (project.include / "suites/z.yaml").write_text(text)
    dags = dags_of(project.dags)
    [broken] = [dag for dag in dags.values() if "broken" in dag.tags]
    assert "z.yaml" in broken.description
    assert error in broken.description
    assert dags["benchfleet.good"].timetable.expression == "0 2 * * *"


def test_a_broken_nightly_keeps_its_schedule_so_that_its_night_is_red(project):
    project.write_suite("night", schedule="0 2 * * *", repetitions=-1)
    broken = dags_of(project.dags)["benchfleet.night"]
    assert ("broken" in broken.tags, broken.timetable.expression) == (True, "0 2 * * *")


def test_a_mistake_in_the_fleet_takes_nothing_from_running_campaigns(project):
    project.write_suite("night")
    (fleet := project.include / "fleet.yaml").write_text("hosts: {one: {queue: mine}}")
    before = dags_of(project.dags)
    fleet.write_text("hosts: {one: {queue: mine, draned: fans}}")
    after = dags_of(project.dags)
    assert "draned" in after["benchfleet.night"].description
    assert {key: dag.task_ids for key, dag in after.items()} == {
        key: dag.task_ids for key, dag in before.items()
    }
    assert after["benchfleet_host.one"].tasks[0].queue == "mine"


NIGHT = """name: night  # Not the file's name.
schedule: "0 2 * * *"
timezone: Asia/Tokyo
jobs:
  - name: job
    command: [x]
"""
SYNTAX_ERRORS = {
    "a bracket": NIGHT.replace("[x]", "[x"),
    "a tab": NIGHT.replace("    command", "\tcommand"),
    "a quote in the schedule": NIGHT.replace('*"', "*"),
    "a key twice": f"{NIGHT}jobs: []",
}
ILLEGIBLE = {
    "empty": "",
    "indented": f" {NIGHT.replace('schedule', ' schedule')}",
    "misspelt": NIGHT.replace("schedule", "shedule").replace("name: night", "nam: night"),
}


def assert_is_a_broken_nightly(project):
    [night] = [dag for dag in dags_of(project.dags).values() if "benchfleet" in dag.tags]
    assert (night.dag_id, "broken" in night.tags) == ("benchfleet.night", True)
    assert (night.timetable.expression, night.timetable.timezone) == ("0 2 * * *", "Asia/Tokyo")


@pytest.mark.parametrize("text", SYNTAX_ERRORS.values(), ids=SYNTAX_ERRORS)
def test_a_nightly_that_is_deployed_with_a_syntax_error_has_its_name_and_schedule(project, text):
    (project.include / "suites/other.yaml").write_text(text)
    assert_is_a_broken_nightly(project)


@pytest.mark.parametrize("text", ILLEGIBLE.values(), ids=ILLEGIBLE)
def test_a_nightly_that_becomes_illegible_keeps_its_name_and_schedule_until_it_is_deleted(project, text):
    (path := project.include / "suites/other.yaml").write_text(NIGHT)
    dags_of(project.dags)
    path.write_text(text)
    assert_is_a_broken_nightly(project)
    assert_is_a_broken_nightly(project)
    path.unlink()
    assert list(dags_of(project.dags)) == ["benchfleet_host.local"]


def test_a_broken_copy_does_not_take_the_dag_of_its_original(project):
    (project.include / "suites/night.yaml").write_text(NIGHT)
    (project.include / "suites/a copy.yaml").write_text(SYNTAX_ERRORS["a bracket"])
    dags = dags_of(project.dags)
    assert "broken" not in dags["benchfleet.night"].tags
    assert "a copy.yaml" in dags["benchfleet.night.a_copy"].description


@pytest.mark.parametrize(
    ("original", "copy", "was_parsed"),
    [
        ("night.yaml", "night copy.yaml", False),
        ("night.yaml", "a.yaml", False),
        ("other.yaml", "Copy of other.yaml", False),
        ("other.yaml", "a.yaml", True),
        ("other.yaml", "night.yaml", True),
    ],
)
def test_a_copy_takes_neither_the_dag_nor_the_schedule(project, monkeypatch, original, copy, was_parsed):
    (path := project.include / "suites" / original).write_text(NIGHT)
    if was_parsed:
        dags_of(project.dags)
    path.with_name(copy).write_text(NIGHT.replace("0 2", "0 5"))
    for _ in range(2):
        dags = dags_of(project.dags)
        night = dags.pop("benchfleet.night")
        assert (night.get_task("plan").suite_file, night.timetable.expression) == (path, "0 2 * * *")
        [broken] = [dag for dag in dags.values() if "broken" in dag.tags]
        assert f"{copy}: name: {original} is also named 'night'" in broken.description
        assert broken.schedule is None
    monkeypatch.setenv("_AIRFLOW_PARSING_CONTEXT_DAG_ID", "benchfleet.night")
    assert dags_of(project.dags)["benchfleet.night"].get_task("plan").suite_file == path


def test_a_copy_does_not_stand_in_for_an_original_that_breaks(project):
    (path := project.include / "suites/other.yaml").write_text(NIGHT)
    dags_of(project.dags)
    path.with_name("night.yaml").write_text(NIGHT)
    path.write_text(SYNTAX_ERRORS["a bracket"])
    assert "other.yaml: line" in dags_of(project.dags)["benchfleet.night"].get_task("plan").error


def test_a_syntax_error_in_the_fleet_keeps_its_hosts_and_the_schedules(project):
    (project.include / "suites/other.yaml").write_text(NIGHT)
    (fleet := project.include / "fleet.yaml").write_text("hosts: {one: {queue: mine}}")
    dags_of(project.dags)
    fleet.write_text("hosts: {one: {queue: mine")
    assert_is_a_broken_nightly(project)
    assert dags_of(project.dags)["benchfleet_host.one"].tasks[0].queue == "mine"
    fleet.write_text("hosts: {two: {}}")
    assert "benchfleet_host.one" not in dags_of(project.dags)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (NIGHT.replace("name: job", "name: renamed"), None),
        (SYNTAX_ERRORS["a bracket"], "other.yaml: line"),
        ("", "other.yaml: name: is required"),
        (NIGHT.replace("night", "day"), "no longer has this suite"),
    ],
    ids=["a job renamed", "a syntax error", "emptied", "the suite renamed"],
)
def test_the_tasks_of_a_running_campaign_find_their_dag_after_any_edit(project, monkeypatch, text, error):
    (path := project.include / "suites/other.yaml").write_text(NIGHT)
    before = dags_of(project.dags)["benchfleet.night"]
    path.write_text(text)
    (project.include / "fleet.yaml").write_text("hosts: [")
    monkeypatch.setenv("_AIRFLOW_PARSING_CONTEXT_DAG_ID", before.dag_id)
    after = dags_of(project.dags)[before.dag_id]
    assert after.task_ids == before.task_ids
    after.params.update(before.params.validate())  # The config that the form sent.
    assert after.params.validate()["jobs"] == ["job"]
    plan_error = after.get_task("plan").error
    assert error in plan_error if error else plan_error is None


def test_run_reads_the_file_that_has_the_projects_notifiers(project):
    usual = project.dags / "benchfleet_suites.py"
    (project.dags / "a_copy.py").write_text(usual.read_text())
    assert factory_file(project.dags) == usual
    (project.dags / "a_copy.py").write_text("# make_dags(__file__)")
    (project.dags / "gpu").mkdir()
    moved = usual.rename(project.dags / "gpu/nightly.py")
    assert factory_file(project.dags) == moved
    moved.unlink()
    assert factory_file(project.dags) == SHIPPED / "dags/benchfleet_suites.py"
