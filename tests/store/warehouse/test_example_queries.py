from datetime import UTC, datetime, timedelta

import pytest
from pytest import approx

from benchfleet.results.analysis import analyse
from benchfleet.schema.measurement import Finding, GpuResult, Phase
from benchfleet.schema.outcome import Outcome
from benchfleet.settings import SHIPPED
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import load, load_outcome
from benchfleet.store.warehouse.query import run_sql
from tests.store.warehouse.trials import DATABASES, FIRST_NIGHT, migrated, new_settings, trial

QUERIES = {path.stem: path.read_text(encoding="utf-8") for path in (SHIPPED / "include/sql").glob("*.sql")}
ANSWERS = {
    "night_summary": (
        "job host trials trusted_trials duration_median_s",
        [("bert", "b", 2, 0, None), ("resnet", "a", 3, 2, 132), ("resnet", "b", 1, 1, 90)],
    ),
    "night_failures": (
        "job status status_reason",
        [("bert", "failed", "exit 3"), ("bert", "cancelled", "no time")],
    ),
    "night_findings": ("code trials hosts", [("failed", 2, 1), ("hot", 1, 1)]),
    "night_unmeasured": ("metric reason host trials", [("cpu_energy_j", "no RAPL", "b", 1)]),
    "night_against_previous": (
        "job host previous_median_s difference_pct",
        [("resnet", "a", 120, approx(10)), ("bert", "b", None, None), ("resnet", "b", None, None)],
    ),
    "case_history": ("host duration_median_s", [("a", 100)] * 8 + [("a", 120)] * 7 + [("a", 132)]),
    "case_by_host": ("host duration_median_s", [("b", 90), ("a", 132)]),
    "case_environments": ("driver_version trials", [("550", 8), ("560", 9)]),
    "trial_phases": ("phase duration_s gpu_energy_j", [("setup", 13, None), ("train", 120, 900)]),
    "host_health": ("trials suspect_trials gpu_temp_max_c", [(1, 0, None)] * 15 + [(3, 1, 91)]),
    "host_gpus": ("uuid trials temp_max_c idle_power_mean_w", [("GPU-1", 1, 91, 70), ("GPU-0", 2, 72, 55)]),
    "open_regressions": (
        "job host change_pct environment_changes",
        [("resnet", "a", approx(20), "driver_version: 550 -> 560")],
    ),
    "gpu_hours": (
        "job trials trials_counted gpu_hours rejected_gpu_hours",
        [("bert", 2, 1, 2, 2), ("resnet", 19, 1, approx(0.05), 0)],
    ),
}


def latest_night():
    hot, failed = (
        Finding(code=c, verdict=v, evidence="e", remedy="r")
        for c, v in (("hot", "suspect"), ("failed", "rejected"))
    )
    phases = [
        Phase(phase=name, start_s=0, duration_s=duration_s, gpu_energy_j=energy_j)
        for name, duration_s, energy_j in (
            ("setup", 10, 50),
            ("train", 60, 400),
            ("setup", 3, None),
            ("train", 60, 500),
        )
    ]
    cool, warm, hottest = (
        [GpuResult(uuid=uuid, temp_max_c=temp_c, idle_power_w=idle_w)]
        for uuid, temp_c, idle_w in (("GPU-0", 70, 50), ("GPU-0", 72, 60), ("GPU-1", 91, 70))
    )
    bert = {"host": "b", "job": "bert", "verdict": "rejected", "findings": [failed], "gpu_count": 8}
    return [
        trial(15, 1, duration_s=131, driver_version="560", gpus=cool),
        trial(15, 2, duration_s=133, driver_version="560", gpus=warm, phases=phases),
        trial(15, 3, duration_s=500, verdict="suspect", findings=[hot], gpus=hottest, gpu_temp_max_c=91),
        trial(
            15, 1, "b", duration_s=90, gpu_count=2, unmeasured={"cpu_energy_j": "no RAPL", "loss": "silent"}
        ),
        trial(15, 1, duration_s=900, status="failed", status_reason="exit 3", **bert),
        trial(15, 2, duration_s=None, status="cancelled", status_reason="no time", started_at=None, **bert),
    ]


@pytest.fixture(scope="module", params=DATABASES)
def filled(request, tmp_path_factory):
    settings = new_settings(request, tmp_path_factory.mktemp("home"))
    warehouse = migrated(settings)
    before = [trial(night, duration_s=100, driver_version="550") for night in range(8)]
    after = [trial(night, duration_s=120, driver_version="560") for night in range(8, 15)]
    load(warehouse, before + after + latest_night())
    campaigns = [("nightly", night, FIRST_NIGHT + timedelta(days=night)) for night in (13, 14, 15)]
    for suite, night, at in [*campaigns, ("other", 0, datetime(2025, 3, 15, 12, tzinfo=UTC))]:
        fields = {"started_at": at, "started_by": "scheduled", "seed": 1, "planned_trials": 1}
        load_outcome(warehouse, Outcome(campaign_id=f"{suite}-{night}", suite=suite, **fields))
    analyse(warehouse, Store.of(settings), None)
    return warehouse


@pytest.mark.parametrize("name", sorted({*QUERIES, *ANSWERS}))
def test_the_query_says_what_it_answers_and_answers_it(filled, name):
    comment, second_line, *_ = QUERIES[name].splitlines()
    assert comment.startswith("-- ") and not second_line.startswith("--")
    wanted, expected = ANSWERS[name]
    columns, rows = run_sql(filled, QUERIES[name])
    assert [tuple(row[columns.index(column)] for column in wanted.split()) for row in rows] == expected
