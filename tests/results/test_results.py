import subprocess
import sys
from datetime import date

import pytest
from pytest import approx

import benchfleet
from benchfleet.campaign.sample import load_sample
from benchfleet.errors import BadInput
from benchfleet.ingest.pipeline import Ingest
from benchfleet.settings import SHIPPED, Settings
from benchfleet.store.warehouse.load import load
from tests.store.warehouse.trials import history


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path))
    return benchfleet.Results()


def test_the_manuals_example_runs_on_the_sample(results):
    load_sample(Ingest(Settings.from_env()))
    page = (SHIPPED / "docs/warehouse.md").read_text(encoding="utf-8")
    exec(page.partition("```python\n")[2].partition("```")[0], names := {})
    trial, readings = names["trials"].iloc[0], names["readings"]
    power_w = readings[(readings["device"] == "GPU 0") & readings["t_s"].between(0, trial["duration_s"])][
        "power_w"
    ]
    assert power_w.mean() == approx(trial["gpu_power_mean_w"], rel=0.1)
    assert len(names["ratios"].dropna(subset="ratio")) > 0


def test_it_takes_the_commands_filters(results):
    jax = {"parameters": {"framework": "jax"}}
    load(results.warehouse, history([100] * 10 + [120] * 5, **jax) + history([100] * 15, "b", **jax))
    load(results.warehouse, history([100] * 2, parameters={"framework": "pytorch"}))

    assert len(results.trials(host=["a", "b"], campaign="nightly-0", where={"framework": "jax"})) == 6
    assert len(results.trials(where="framework=jax", since=date(2025, 3, 14), until="2025-03-14")) == 6
    ratios = results.compare(
        "framework", baseline="pytorch", metric="duration_s", host="a", until="2025-03-02"
    )
    assert list(ratios["ratio"]) == [approx(1, abs=0.01)]
    assert list(results.changes(job="resnet")["change_pct"]) == [approx(20, abs=0.5)]
    assert results.sick_hosts()[["host", "symptom"]].to_numpy().tolist() == [["a", "slower"]]
    assert results.sql("SELECT COUNT(*) AS n FROM results")["n"].item() == 96
    assert list(results.changes(host="b")["change_id"]) == list(results.timeline(host="b")["power_w"]) == []
    for filters, words in (
        ({"job": "rsnet"}, "no trial has job"),
        ({"jbo": "x"}, "'job'"),
        ({"host": []}, "no value"),
    ):
        with pytest.raises(BadInput, match=words):
            results.trials(**filters)


def test_a_url_chooses_the_warehouse(results, tmp_path):
    load(results.warehouse, history([100]))
    assert benchfleet.Results(f"sqlite:///{tmp_path}/other.db").changes().empty
    assert len(benchfleet.Results(f"sqlite:///{tmp_path}/warehouse.db").trials()) == 3


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, benchfleet; print({'pandas', 'sqlalchemy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
