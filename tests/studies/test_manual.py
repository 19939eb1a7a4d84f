import json
import re
import shlex
import subprocess
import sys

import pytest
import sqlalchemy as sa

from benchfleet.cli.plan import checked, init
from benchfleet.results.migrate import open_warehouse
from benchfleet.settings import SHIPPED, Settings
from benchfleet.store.warehouse.load import load
from benchfleet.suite.placeholders import fill_command


def page(name):
    return (SHIPPED / "docs" / name).read_text()


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.S)


@pytest.fixture
def include(tmp_path, monkeypatch):
    init(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path / "home"))
    return tmp_path / "include"


def test_the_first_suite_plans_runs_its_job_and_answers_its_queries(include):
    (include / "suites/multiply.py").write_text(*blocks("first-suite.md", "python"))
    (include / "suites/multiply.yaml").write_text("".join(blocks("first-suite.md", "yaml")))
    *_, campaign = checked("multiply", ["seconds=0"])
    assert campaign.suite.schedule
    command = fill_command(
        campaign.cases[0].job.command, campaign.cases[0].values | {"python": sys.executable}
    )
    output = subprocess.check_output(command, cwd=include / "suites")
    assert [list(json.loads(line)) for line in output.splitlines()] == [
        ["phase", "throughput_unit"],
        ["samples"],
    ]

    outcome = {"verdict": "trusted", "throughput": 10.0}
    trials = [
        trial.unmeasured("succeeded", None).model_copy(update=outcome) for trial in campaign.trials("local")
    ]
    load(warehouse := open_warehouse(Settings.from_env()), trials)
    queries = [shlex.split(line)[2] for line in re.findall("benchfleet sql .*", page("first-suite.md"))]
    with warehouse.reading() as connection:
        means, each, findings, imported = (
            connection.execute(sa.text(query)).all() for query in (*queries, *blocks("studies.md", "sql"))
        )
    assert (sorted(means), len(each)) == ([("float32", 3, 10), ("float64", 3, 10)], 6)
    assert findings == imported == []


def test_the_references_examples_plan(include):
    suite, fleet = blocks("suites.md", "yaml")
    (include / "suites/sizes.yaml").write_text(suite)
    (include / "fleet.yaml").write_text(fleet)
    *_, campaign = checked("sizes", ["models=resnet50,vgg16"], hosts=["h100"])
    assert (len(campaign.cases), list(campaign.hosts)) == (3, ["gpu-1"])
