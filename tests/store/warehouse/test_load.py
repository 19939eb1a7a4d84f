from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from threading import Barrier

import pytest
from pytest import approx

from benchfleet.errors import BadInput
from benchfleet.schema.measurement import Finding
from benchfleet.schema.outcome import Outcome, Stop
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.load import load, load_outcome
from benchfleet.store.warehouse.query import run_sql
from tests.store.warehouse.trials import history, trial

HOT = Finding(code="hot", verdict="trusted", evidence="91 °C", remedy="Cool it.")


def rows(warehouse, query):
    return run_sql(warehouse, query)[1]


def everything(warehouse):
    return {
        name: sorted(rows(warehouse, f"SELECT * FROM {name}"), key=str) for name in schema.metadata.tables
    }


def outcome(started_at):
    stops = [Stop(case_id="c", host="a", repetitions=3, reason="precise")]
    fields = {"started_by": "manual", "seed": 1, "planned_trials": 3, "stops": stops}
    return Outcome(campaign_id="nightly-0", suite="nightly", started_at=started_at, **fields)


def test_loading_twice_changes_nothing(warehouse):
    trials = history([100, 101], findings=[HOT], unmeasured={"loss": "not reported"})
    assert load(warehouse, trials) == 6
    load_outcome(warehouse, outcome(trials[0].started_at))
    once = everything(warehouse)
    assert load(warehouse, trials + trials) == 0
    load_outcome(warehouse, outcome(trials[0].started_at))
    assert everything(warehouse) == once
    assert [len(once[name]) for name in ("trials", "trial_findings", "case_statistics", "stops")] == [
        6,
        6,
        2,
        1,
    ]


def test_two_loaders_at_once_store_each_trial_once(warehouse):
    trials, start = history([100], repetitions=60, findings=[HOT], unmeasured={"loss": "none"}), Barrier(2)

    def loader(own):
        start.wait()
        return load(warehouse, own)

    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(loader, [trials[:40], trials[20:]])) == 60
    assert rows(warehouse, "SELECT trials FROM case_summary") == [(60,)]
    assert (
        rows(warehouse, "SELECT COUNT(*) FROM findings")
        == rows(warehouse, "SELECT COUNT(*) FROM unmeasured")
        == [(60,)]
    )


def test_a_changed_trial_leaves_nothing_of_its_old_self_and_a_failed_load_nothing_at_all(warehouse):
    load(warehouse, [trial(findings=[HOT])])
    assert load(warehouse, [trial(campaign_id="moved", duration_s=50)]) == 1
    with pytest.raises(ValueError, match="has no verdict"):
        load(warehouse, [trial(duration_s=1), trial(1, verdict=None)])
    assert rows(warehouse, "SELECT campaign_id, duration_mean_s FROM case_summary") == [("moved", 50)]
    assert rows(warehouse, "SELECT duration_s FROM results") == [(50,)]
    assert rows(warehouse, "SELECT * FROM findings") == []


def test_awkward_text_stays_text(warehouse):
    texts = ['it\'s; -- "100%" :name %(x)s ? \\', "=1+1", "007", "NULL", "", "模型 🙂\r\n\t{{ x }}"]
    load(warehouse, [trial(0, n, job=text, note=text) for n, text in enumerate(texts)])
    assert rows(warehouse, "SELECT job, note FROM results ORDER BY repetition") == list(
        zip(texts, texts, strict=True)
    )
    assert rows(warehouse, "SELECT ':name 5% ?' FROM results WHERE job LIKE '00%'") == [(":name 5% ?",)]
    load(warehouse, [trial(1, status_reason="binary\0output")])
    assert rows(warehouse, "SELECT MAX(status_reason) FROM results") == [("binary�output",)]


def test_a_time_in_another_zone_is_stored_as_utc(warehouse):
    local = datetime.fromisoformat("2025-03-01T01:30+05:30")
    load(warehouse, [trial(started_at=local)])
    load_outcome(warehouse, outcome(local))
    for name in ("results", "case_summary", "campaigns"):
        assert str(rows(warehouse, f"SELECT started_at FROM {name}")[0][0]).startswith("2025-02-28 20:00:00")


def test_a_case_that_splits_into_groups_is_unstable_and_has_no_mean(warehouse):
    durations_s = [410, 405, 398, 120, 31, 30, 30, 31, 30, 30]
    trials = [trial(0, n, duration_s=s, gpu_energy_j=300 * s) for n, s in enumerate(durations_s)]
    query = "SELECT unstable, duration_mean_s, duration_median_s, gpu_energy_mean_j FROM case_summary"
    load(warehouse, trials[:3])
    assert rows(warehouse, query) == [(False, approx(404.333333), 405, approx(121_300))]
    load(warehouse, trials)
    assert rows(warehouse, query) == [(True, None, None, None)]
    load(replace(warehouse, unstable_pct=5000), trials)
    assert rows(warehouse, "SELECT unstable FROM case_summary") == [(False,)]


def test_a_summary_averages_only_trusted_trials_in_one_unit(warehouse):
    mixed = [
        trial(0, n, throughput=5, throughput_unit=unit) for n, unit in enumerate(["images/s", "steps/s"])
    ]
    traced = trial(parameters={"wrapper": "strace"}, wrapper="strace", duration_s=150, job="traced")
    plain = trial(parameters={"wrapper": "none"}, wrapper="none", job="traced")
    load(warehouse, [*mixed, trial(0, 3, duration_s=900, verdict="suspect"), traced, plain])
    query = "SELECT trials, duration_mean_s, throughput_mean FROM case_summary WHERE job = 'resnet'"
    assert rows(warehouse, query) == [(3, 100, None)]
    assert rows(warehouse, "SELECT wrapper, duration_overhead_pct FROM wrapper_overhead") == [("strace", 50)]


@pytest.mark.parametrize(("crashes", "score_s"), [(0, 30), (1, 35), (2, None)])
def test_a_score_counts_crashes_where_only_the_log_has_the_target(warehouse, crashes, score_s):
    finished = [trial(0, n, converged=True, time_to_target_s=10 * n) for n in range(1, 6)]
    crashed = [trial(0, 6 + n, status="failed", verdict="rejected") for n in range(crashes)]
    load(warehouse, [*finished, *crashed, trial(job="no target")])
    assert rows(warehouse, "SELECT runs, score_s FROM mlperf_scores") == [(5 + crashes, score_s)]


@pytest.mark.parametrize(
    ("source", "suspects", "score_s"), [("benchfleet", 1, 40), ("benchfleet", 2, None), ("mlperf", 2, 30)]
)
def test_a_suspect_run_counts_as_the_slowest_unless_mlperf_scored_it(warehouse, source, suspects, score_s):
    runs = [trial(0, n, converged=True, time_to_target_s=10 * n, source=source) for n in range(1, 6)]
    for run in runs[1 : 1 + suspects]:
        run.verdict = "suspect"
    load(warehouse, runs)
    assert rows(warehouse, "SELECT suspect_runs, score_s FROM mlperf_scores") == [(suspects, score_s)]


@pytest.mark.parametrize(
    ("codes", "timed", "score_s"), [(["cold_first_trial"], 5, 30), (["cold_first_trial", "throttled"], 4, 40)]
)
def test_a_run_that_is_suspect_only_as_a_cold_first_one_keeps_its_time(warehouse, codes, timed, score_s):
    runs = [trial(0, n, converged=True, time_to_target_s=10 * n) for n in range(1, 6)]
    runs[0].verdict = "suspect"
    runs[0].findings = [HOT, *(HOT.model_copy(update={"code": code, "verdict": "suspect"}) for code in codes)]
    load(warehouse, runs)
    assert rows(warehouse, "SELECT converged_runs, score_s FROM mlperf_scores") == [(timed, score_s)]


@pytest.mark.parametrize(("missed", "score_s"), [(4, 25), (5, None)])
def test_mlperf_drops_four_runs_of_unet3d_at_each_end(warehouse, missed, score_s):
    names = {"job": "unet3d", "source": "mlperf"}
    runs = [trial(0, n, converged=n <= 9 - missed, time_to_target_s=n * n, **names) for n in range(1, 10)]
    load(warehouse, runs)
    assert rows(warehouse, "SELECT score_s FROM mlperf_scores") == [(score_s,)]


def test_a_wrapper_is_set_against_its_own_night_of_a_long_import(warehouse):
    for name, durations_s in (("none", [100, 200]), ("strace", [110, 300])):
        fields = {"parameters": {"wrapper": name}, "campaign_id": "file", "source": "csv"}
        load(warehouse, [trial(night, duration_s=s, **fields) for night, s in enumerate(durations_s)])
    assert sorted(rows(warehouse, "SELECT duration_overhead_pct FROM wrapper_overhead")) == [
        (approx(10),),
        (50,),
    ]


def test_a_query_cannot_write(warehouse):
    load(warehouse, [trial()])
    before = everything(warehouse)
    for statement in (
        "DELETE FROM trials",
        "UPDATE trials SET duration_s = 1 RETURNING trial_id",
        "DROP VIEW trusted_results",
        "CREATE TABLE mine AS SELECT * FROM results",
        "BEGIN; SELECT 1; COMMIT; DELETE FROM trials; COMMIT",
        "SELECT nothing FROM results",
        "",
    ):
        with pytest.raises(BadInput):
            run_sql(warehouse, statement)
    assert everything(warehouse) == before
    assert len(rows(warehouse, "SELECT * FROM trusted_results;")) == 1
