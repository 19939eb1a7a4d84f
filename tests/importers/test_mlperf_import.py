import json
import shutil

import pytest
from pytest import approx

from benchfleet.importers.mlperf import node_energy_j
from benchfleet.results.migrate import migrate
from benchfleet.schema.measurement import Measurement
from benchfleet.settings import Settings
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.load import load

FOLDER = "v9.0/acme/results/box/ssd"


def entry(time_s, key, value=None, **metadata):
    body = {"time_ms": (1_700_000_000 + time_s) * 1000, "key": key, "value": value, "metadata": metadata}
    return f":::MLLOG {json.dumps(body)}\n"


@pytest.fixture
def submit(write):
    def submit(*runs):
        for number, (run_s, status, *nodes_w) in enumerate(runs):
            log = entry(0, "submission_benchmark", "ssd") + entry(0, "run_start")
            log += entry(run_s, "run_stop", status=status) if status else ""
            path = write(f"{FOLDER}/result_{number}.txt", log)
            for node, power_w in enumerate(nodes_w):
                power = entry(0, "power_measurement_start") + entry(run_s, "power_reading", power_w)
                write(f"{FOLDER}/power/result_{number}/node_{node}.txt", power)
        return path.parent

    return submit


def score(home):
    (row,) = home.rows("SELECT * FROM mlperf_scores")
    return row


def test_energy_keeps_the_runs_that_time_kept_and_both_are_scaled(home, submit, write):
    folder = submit(
        (10, "success", 9, 1), (20, "success", 1, 1), (30, "success", 90, 10), (70, "success", 5, 5)
    )
    home.take("mlperf", folder)
    assert (score(home)["score_s"], score(home)["energy_j"]) == (25, (40 + 3000) / 2)
    write(f"{FOLDER}/scaling.json", '{"scaling_factor": 1.5}')
    home.take("mlperf", folder)
    assert (score(home)["score_s"], score(home)["energy_j"], score(home)["runs"]) == (37.5, 2280, 4)


@pytest.mark.parametrize(
    ("first", "second", "score_s"),
    [("aborted", "success", 30), (None, "success", 30), ("aborted", None, None)],
)
def test_one_run_that_did_not_converge_is_the_slowest_and_two_void(home, submit, first, second, score_s):
    home.take("mlperf", submit((1, first), (10, second), (20, "success"), (30, "success"), (40, "success")))
    assert score(home)["score_s"] == score_s
    assert (score(home)["void_reason"] is None) == (score_s is not None)


def test_a_kept_run_that_lacks_a_node_voids_only_the_energy(home, submit):
    home.take("mlperf", submit((10, "success", 5, 5), (20, "success", 5), (30, "success", 5, 5)))
    assert (score(home)["score_s"], score(home)["energy_j"]) == (20, None)


def test_ssd_lands_in_the_suite_that_measures_it(home, submit):
    home.take("mlperf", submit((10, "success")))
    assert [row["suite"] for row in home.rows("SELECT suite FROM results")] == ["mlperf-ssd"]


def test_a_copy_elsewhere_changes_nothing(home, submit, tmp_path):
    folder = submit((10, "success"), (20, "success"))
    home.take("mlperf", folder)
    assert home.take("mlperf", shutil.copytree(folder, tmp_path / "copy")).changed == 0
    assert home.take("mlperf", folder / "result_1.txt").changed == 0


def test_a_damaged_log_is_named_and_a_bad_factor_gives_no_score(home, submit, write):
    folder = submit((10, "success"))
    write(f"{FOLDER}/result_7.txt", entry(0, "run_start") + entry(5, "run_stop")[:-20])
    imported = home.take("mlperf", folder)
    assert imported.changed == 1
    assert "result_7.txt, line 2: the run_stop entry is damaged" in imported.messages.problems[0]
    write(f"{FOLDER}/scaling.json", '{"scaling_factor": "big"}')
    imported = home.take("mlperf", folder)
    assert not imported.verdicts
    assert "scaling.json: scaling_factor is 'big'" in imported.messages.problems[1]


@pytest.mark.parametrize(
    ("stop_s", "mean_w"), [(4, 175), (-1_698_300_000, 287.5), (1_700_000_000_000, 287.5), (None, 287.5)]
)
def test_readings_are_weighed_by_the_time_since_the_one_before(write, stop_s, mean_w):
    log = (
        entry(-1, "power_reading", 999)
        + entry(0, "power_measurement_start")
        + entry(0, "conversion_eff", 0.5)
    )
    log += entry(1, "power_reading", 100) + entry(4, "power_reading", 200) + entry(8, "power_reading", 400)
    log += entry(stop_s, "power_measurement_stop") if stop_s else ""
    run_s = 5 if stop_s == 4 else 9
    assert node_energy_j(write("node_0.txt", log), run_s) == approx(mean_w * run_s * 0.5)


@pytest.mark.parametrize(
    ("times_s", "stop_s", "energy_j"),
    [
        (range(1, 51), 100, None),
        (range(1, 51), None, None),
        ([*range(1, 21), *range(80, 101)], 100, None),
        (range(1, 97), 100, 70_000),
    ],
    ids=["the meter died", "the file is cut", "a long gap", "a short tail"],
)
def test_a_power_log_that_lacks_readings_never_reads_low(home, submit, write, times_s, stop_s, energy_j):
    folder = submit((100, "success"))
    log = entry(0, "power_measurement_start") + "".join(entry(t_s, "power_reading", 700) for t_s in times_s)
    write(
        f"{FOLDER}/power/result_0/node_0.txt", log + (entry(100, "power_measurement_stop") if stop_s else "")
    )
    assert home.take("mlperf", folder).messages.problems == []
    assert [(row["duration_s"], row["system_energy_j"]) for row in home.rows()] == [(100, energy_j)]
    assert energy_j or "has readings for" in home.reason("system_energy_j")


def test_a_power_log_of_two_measurements_gives_no_energy(home, submit, write):
    folder = submit((10, "success"))
    log = "".join(
        entry(t_s, "power_measurement_start") + entry(t_s + 10, "power_reading", 5) for t_s in (0, 99)
    )
    write(f"{FOLDER}/power/result_0/node_0.txt", log)
    home.take("mlperf", folder)
    assert "more than one measurement" in home.reason("system_energy_j")


@pytest.mark.parametrize(
    ("before", "sign", "run_s"),
    [
        ("", entry(7190, "init_start"), 600),
        ("", "", 600),
        (entry(500, "run_stop", status="success"), "", 500),
    ],
)
def test_appended_attempts_are_told_apart(home, write, before, sign, run_s):
    log = entry(0, "run_start") + before + sign + entry(7200, "run_start")
    home.take("mlperf", write(f"{FOLDER}/result_0.txt", log + entry(7800, "run_stop", status="success")))
    assert [(row["duration_s"], row["verdict"]) for row in home.rows()] == [(run_s, "suspect")]
    assert home.findings() == ["job_restarted"]


def test_measured_trials_have_a_score_and_no_power_supply_energy(home):
    case = {"campaign_id": "night", "case_id": "ssd", "job": "ssd", "verdict": "trusted", "converged": True}
    trials = [
        Measurement(trial_id=f"{run_s}", time_to_target_s=run_s, gpu_energy_to_target_j=7 * run_s, **case)
        for run_s in (1, 10, 20, 30)
    ]
    trials[0].verdict = "rejected"
    trials.append(Measurement(trial_id="cancelled", status="cancelled", **case | {"converged": False}))
    trials.append(Measurement(trial_id="no target", **case | {"converged": None, "case_id": "other"}))
    load(home.warehouse, trials)
    assert (score(home)["score_s"], score(home)["gpu_energy_j"], score(home)["energy_j"]) == (25, 175, None)


def test_the_score_on_postgresql(home, submit, postgres, tmp_path):
    home.warehouse = Warehouse.of(Settings(tmp_path, tmp_path, warehouse_url=postgres.new_database()))
    migrate(home.warehouse)
    folder = submit((1, "aborted", 9), (10, "success", 1), (20, "success", 2), (30, "success", 4))
    assert [home.take("mlperf", folder).changed for _ in range(2)] == [4, 0]
    assert (score(home)["score_s"], score(home)["energy_j"], score(home)["converged_runs"]) == (25, 80, 3)
