import json
import re
from datetime import timedelta

import pytest
from pytest import approx
from typer.testing import CliRunner

from benchfleet.cli.main import app
from benchfleet.cli.warehouse import import_results
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.results.analysis import analyse
from benchfleet.results.migrate import open_warehouse
from benchfleet.schema.outcome import Outcome
from benchfleet.settings import Settings
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import load, load_outcome
from benchfleet.store.warehouse.query import run_sql
from tests.store.warehouse.trials import FIRST_NIGHT, history, trial

STEADY = [100] * 16
STEP = [100] * 10 + [110] * 6


@pytest.fixture(autouse=True)
def warehouse(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path))
    return open_warehouse(Settings.from_env())


def run(command):
    return CliRunner().invoke(app, command, catch_exceptions=False)


def rows(command, *columns):
    return [
        tuple(row[name] for name in columns) for row in json.loads(run(f"{command} --format json").stdout)
    ]


def fails(command, message):
    with pytest.raises(BenchfleetError, match=message) as raised:
        run(command)
    return raised.type is BenchfleetError


def frameworks(jax_s, repetitions=6, **fields):
    return [
        row
        for name, duration_s in (("jax", jax_s), ("pytorch", 100))
        for row in history([duration_s], repetitions=repetitions, parameters={"framework": name}, **fields)
    ]


def test_compare_gives_the_ratio_and_counts_what_it_left_out(warehouse):
    jax = {"parameters": {"framework": "jax"}, "duration_s": 900}
    unusable = [
        trial(0, 7, verdict="suspect", **jax),
        trial(0, 8, verdict="rejected", **jax),
        trial(0, 9, verdict="rejected", status="cancelled", started_at=None, **jax),
    ]
    load(warehouse, frameworks(120) + unusable)
    columns = "job", "value", "baseline", "metric", "ratio", "p_value", "p_adjusted", "a12", "trials_left_out"
    p = approx(2 / 924)
    assert rows("compare --by framework", *columns) == [
        ("resnet", "jax", "pytorch", "duration_s", approx(1.2, abs=0.01), p, p, 1, 3),
        ("resnet", "jax", "pytorch", "failed_pct", None, approx(8 / 14), approx(8 / 14), None, 3),
    ]
    table = run("compare --by framework")
    assert "Read 15 trials. Left out: 1 that did not succeed, 1 rejected, 1 suspect." in table.stderr
    assert "worse" in table.stdout and "NULL" not in table.stdout


def test_the_comparison_gate_fails_past_its_threshold_and_only_for_the_worse(warehouse):
    load(warehouse, frameworks(120))
    assert fails(
        "compare --by framework --baseline pytorch --fail-above-pct 15",
        r"duration_s of jax against pytorch is \+",
    )
    assert "gate passed" in run("compare --by framework --baseline pytorch --fail-above-pct 25").stderr
    assert "gate passed" in run("compare --by framework --baseline jax --fail-above-pct 0").stderr


def test_the_comparison_gate_does_not_pass_what_it_cannot_judge(warehouse):
    gate = "compare --by framework --baseline pytorch --fail-above-pct 5"
    assert fails(f"{gate} --allow-unjudged", "nothing could be judged")
    load(warehouse, frameworks(100, job="enough") + frameworks(150, repetitions=2, job="few"))
    assert fails(gate, "1 could not be judged")
    assert fails(f"{gate} --job few --allow-unjudged", "nothing could be judged")
    assert "at least 3 usable trials" in run(f"{gate} --allow-unjudged").stderr


def test_a_large_difference_that_is_too_noisy_to_be_sure_does_not_pass(warehouse):
    noisy = [trial(night, host="b", duration_s=s) for night, s in enumerate([90, 200, 95, 210, 92, 190])]
    load(warehouse, noisy + history([100] * 6, repetitions=1))
    assert rows("compare --by host --baseline a", "outcome") == [("no clear difference",)]
    assert fails("compare --by host --baseline a --fail-above-pct 5", "nothing could be judged")


def branch(name, durations_s, **fields):
    return [
        trial(0, n, parameters={"branch": name}, duration_s=duration_s, **fields)
        if duration_s
        else trial(0, n, parameters={"branch": name}, status="out_of_memory", verdict="rejected", **fields)
        for n, duration_s in enumerate(durations_s)
    ]


EVEN = [100, 101, 99, 100.5, 99.5, 100.2, 99.8, 100.1, 99.9, 100]
BRANCH_GATE = "compare --by branch --baseline main --fail-above-pct 5"


@pytest.mark.parametrize(
    ("main", "new", "words"),
    [
        (EVEN, EVEN[:6] + [None] * 4, "failed_pct of new against main has risen: 4 of 10"),
        (EVEN[:3], [None] * 3, "failed_pct of new against main has risen: 3 of 3"),
        (EVEN, [*EVEN[:9], None], "has risen: 1 of 10"),
        (EVEN[:3], [200, 202, 197], r"duration_s of new against main is \+99"),
    ],
    ids=["4 in 10 fail", "all fail", "a first failure", "twice as slow in 3 trials"],
)
def test_a_regression_fails_the_gate_whatever_else_is_allowed(warehouse, main, new, words):
    load(warehouse, branch("main", main) + branch("new", new))
    load(warehouse, branch("main", EVEN, job="fine") + branch("new", EVEN, job="fine"))
    assert fails(f"{BRANCH_GATE} --allow-unjudged", words)


@pytest.mark.parametrize(
    ("trials", "words"),
    [
        (branch("new", [90, 109, 100]), "reaches past the threshold"),
        (branch("new", [104 + n % 2 * 1.9 for n in range(10)]), "reaches past the threshold"),
        (branch("new", EVEN, verdict="suspect") + branch("new", EVEN[:4]), "6 of its 10 finished trials"),
        (
            branch("new", EVEN[:7] + [None] * 3) + branch("main", [None]),
            "3 of 10 trials against 1 of 10 may be",
        ),
    ],
    ids=["wide", "worse by nearly the threshold", "most are suspect", "perhaps more failures"],
)
def test_the_comparison_gate_needs_evidence_that_all_is_well(warehouse, trials, words):
    load(warehouse, branch("main", EVEN) + trials)
    result = CliRunner().invoke(app, BRANCH_GATE)
    assert "judged" in str(result.exception) and words in result.stderr


def test_equal_sides_pass_on_three_trials_each_or_with_equal_failures(warehouse):
    load(warehouse, branch("main", EVEN[:3]) + branch("new", EVEN[:3]))
    load(warehouse, [row for name in ("main", "new") for row in branch(name, [*EVEN, None], job="flaky")])
    assert "gate passed: 2 judged" in run(BRANCH_GATE).stderr


def test_a_gate_between_names_needs_a_baseline(warehouse):
    load(warehouse, branch("main", EVEN) + branch("slower", [1.13 * s for s in EVEN]))
    result = CliRunner().invoke(app, "compare --by branch --fail-above-pct 5 --allow-unjudged")
    assert "nothing could be judged" in str(result.exception) and "give --baseline" in result.stderr


def test_filtering_changes_by_host_or_date_keeps_their_peers_and_past(warehouse):
    load(warehouse, [row for host in "abc" for row in history(STEP, host)])
    assert rows(
        "changes --host b --since 2025-03-11", "job", "host", "metric", "first_at", "change_pct", "scope"
    ) == [("resnet", "b", "duration_s", "2025-03-11T02:01:00+00:00", approx(10, abs=0.3), "fleet")]
    assert rows("changes --since 2025-03-12") == rows("changes --until 2025-03-10") == []
    assert rows("changes --host b --until 2025-03-12", "provisional") == [(True,)]
    assert "Read 48 trials" in run("changes --host b").stderr


@pytest.mark.parametrize(
    ("durations_s", "passes"),
    [
        (STEP, False),
        ([100] * 8 + [103] * 8, True),
        ([100] * 8 + [103] * 8 + [106] * 8, False),
        ([100] * 8 + [120] * 8 + [100] * 8, True),
        ([100] * 8 + [70] * 8 + [85] * 8, False),
        ([100] * 8 + [80] * 8, True),
        ([100] * 10 + [200] * 2, False),
        ([100] * 10 + [200], False),
        ([100] * 10 + [200, 200, 100], True),
        ([100] * 10 + [120] * 5 + [100], False),
        ([100] * 10 + [50], True),
    ],
    ids=[
        "large",
        "small",
        "small ones add up",
        "fixed",
        "after a gain",
        "better",
        "two bad nights",
        "one",
        "withdrawn",
        "one good night",
        "suddenly better",
    ],
)
def test_the_gate_on_changes_judges_what_still_stands(warehouse, durations_s, passes):
    load(warehouse, history(durations_s))
    if passes:
        assert "gate passed" in run("changes --fail-above-pct 5").stderr
    else:
        assert fails("changes --fail-above-pct 5", "It stands at")


def test_a_regression_fails_the_gate_however_long_ago_it_began_unless_its_case_no_longer_runs(warehouse):
    load(warehouse, history(STEP) + history([100] * 20, job="other"))
    assert fails("changes --since 2025-03-14 --fail-above-pct 5", "It stands at")
    assert "gate passed" in run("changes --since 2025-03-18 --fail-above-pct 5").stderr


def test_a_large_least_change_hides_no_regression_from_the_gate(warehouse):
    load(warehouse, history(STEP))
    assert rows("changes --least-pct 20") == []
    assert fails("changes --least-pct 20 --fail-above-pct 5", "It stands at")


def test_failures_that_rise_fail_the_gate_on_changes_until_accepted(warehouse):
    failed = {"status": "timed_out", "verdict": "rejected"}
    load(warehouse, history(STEADY) + [trial(night, n, **failed) for night in range(12, 16) for n in (4, 5)])
    assert fails("changes --fail-above-pct 50 --metric duration_s", r"failed_pct \+40.0 points")
    run(f"accept {rows('changes', 'change_id')[0][0]}")
    assert "gate passed" in run("changes --fail-above-pct 5").stderr


@pytest.mark.parametrize(
    ("trials", "words"),
    [
        (history([100, 112, 91, 108, 95, 110, 90, 104]), "could hide a change"),
        (history([*STEADY, 104]), "on its latest night, and it is too early"),
        ([*history(STEADY), trial(15, 4, status="failed", verdict="rejected")], "failed_pct is 25"),
        (
            history([100] * 12) + [trial(n, 4, status="failed", verdict="rejected") for n in range(8, 12)],
            "may have risen",
        ),
        (
            history(STEADY) + [trial(16, n, duration_s=s) for n, s in enumerate([99, 99, 300, 300])],
            "no usable",
        ),
        ([*history(STEADY), trial(16, started_at=None, status="cancelled", verdict="rejected")], "no usable"),
    ],
    ids=[
        "noisy",
        "a doubtful night",
        "a first failure",
        "a few nights of failures",
        "unstable",
        "nothing ran",
    ],
)
def test_the_gate_on_changes_needs_evidence_that_all_is_well(warehouse, trials, words):
    load(warehouse, trials)
    names = {"campaign_id": "nightly-16", "suite": "nightly", "started_by": "scheduled"}
    load_outcome(
        warehouse, Outcome(started_at=FIRST_NIGHT + timedelta(days=16), seed=1, planned_trials=1, **names)
    )
    result = CliRunner().invoke(app, "changes --fail-above-pct 3")
    assert "nothing could be judged" in str(result.exception) and words in result.stderr


def test_a_provisional_change_is_judged_by_its_latest_night_and_not_by_its_mean(warehouse):
    load(warehouse, history([100] * 20 + [108, 130]) + history(STEADY, job="fine"))
    assert rows("changes", "change_pct", "provisional") == [(approx(18.5, abs=0.3), True)]
    assert fails("changes --fail-above-pct 20 --allow-unjudged", r"It stands at \+(29|30)\.\d%")
    assert "gate passed" in run("changes --fail-above-pct 35").stderr


@pytest.mark.parametrize(
    ("later_s", "words"),
    [
        ([], None),
        ([112], None),
        ([110] * 5, None),
        ([140], r"at \+2[67]\.\d% from the accepted"),
        ([120] * 3, r"at \+[67]\.\d% from the accepted"),
    ],
)
def test_accepting_a_change_allows_only_the_size_that_it_had_then(warehouse, later_s, words):
    load(warehouse, history([100] * 20 + [110]))
    run(f"accept {rows('changes', 'change_id')[0][0]}")
    load(warehouse, history(later_s, first_night=21))
    assert rows("changes", "accepted") == [(True,)]
    result = CliRunner().invoke(app, "changes --fail-above-pct 5")
    assert result.exit_code == bool(words)
    assert re.search(words or "gate passed", f"{result.stderr} {result.exception}")


def test_accepting_a_change_of_the_fleet_allows_each_host_its_own_size(warehouse):
    load(
        warehouse, history(STEP) + history([100] * 10 + [118] * 6, "b") + history([100] * 10 + [118] * 6, "c")
    )
    run(f"accept {rows('changes --host a', 'change_id')[0][0]}")
    assert "gate passed: 3 judged" in run("changes --fail-above-pct 5").stderr


@pytest.mark.parametrize(
    ("durations_s", "threshold_pct"),
    [
        ([100] * 15 + [104] * 15 + [108.5], 5),
        ([100] * 15 + [104] * 15 + [108.5] * 2, 5),
        ([100 + 8 * night / 29 for night in range(30)], 6),
    ],
    ids=["one night on a small step", "two nights", "drift"],
)
def test_the_latest_nights_add_to_the_small_steps_before_them(warehouse, durations_s, threshold_pct):
    load(warehouse, history(durations_s))
    result = CliRunner().invoke(app, f"changes --fail-above-pct {threshold_pct}")
    assert result.exit_code == 1 and re.search(r"duration_s .* \+[678]\.\d%", result.stderr)
    assert "gate passed" in run("changes --fail-above-pct 10").stderr


@pytest.mark.parametrize(
    "gate", ["changes --fail-above-pct 5", "compare --by host --baseline a --fail-above-pct 5"]
)
def test_a_metric_that_was_named_and_never_measured_is_unjudged(warehouse, gate):
    load(warehouse, history(STEADY) + history(STEADY, "b"))
    result = CliRunner().invoke(app, f"{gate} --metric duration_s --metric gpu_energy_j")
    assert result.exit_code == 1 and "gpu_energy_j" in result.stderr and "measured" in result.stderr
    assert "gate passed" in run(gate).stderr


def test_a_named_metric_that_one_host_never_measured_can_be_allowed(warehouse):
    load(warehouse, history(STEADY) + history(STEADY, "b", gpu_energy_j=500))
    gate = "changes --fail-above-pct 5 --metric duration_s --metric gpu_energy_j"
    assert fails(gate, "1 could not be judged")
    assert "on a: gpu_energy_j was never measured" in run(f"{gate} --allow-unjudged").stderr


def test_a_host_that_has_just_got_far_slower_does_not_pass_as_healthy(warehouse):
    load(warehouse, history([*STEADY[1:], 200]) + history(STEADY, "b"))
    assert fails("sick-hosts --fail", "1 could not be judged")


def test_the_gate_on_changes_does_not_pass_what_it_cannot_judge(warehouse):
    gate = "changes --fail-above-pct 5"
    assert fails(gate, "nothing could be judged")
    never_ran = trial(
        15, job="skipped", started_at=None, status="cancelled", verdict="rejected", duration_s=None
    )
    broken = history(STEADY[:12], job="broken") + history(
        [300] * 4, first_night=12, job="broken", verdict="suspect"
    )
    load(warehouse, [*history(STEADY), *history([100] * 5, job="retired"), *broken])
    load(warehouse, [*history(STEADY[:15], job="skipped"), never_ran])
    notes = run("changes").stderr
    assert "retired on a: fewer than 6 nights" in notes
    assert "broken on a: its latest night has no usable duration_s" in notes
    assert "skipped on a: its latest night" in notes
    assert fails(gate, "3 could not be judged")
    assert fails(f"{gate} --since 2025-03-10", "2 could not be judged")
    assert fails(f"{gate} --since 2025-04-01", "nothing could be judged")
    assert fails(f"{gate} --metric gpu_energy_j --allow-unjudged", "nothing could be judged")
    assert "1 judged, 3 not" in run(f"{gate} --allow-unjudged").stderr


def test_an_accepted_change_is_the_new_baseline_even_after_a_rebuild(warehouse, tmp_path):
    trials = history(STEP) + history(STEADY, "b")
    load(warehouse, trials)
    assert rows("sick-hosts", "host", "symptom") == [("a", "slower")]
    assert fails("sick-hosts --fail", "a is slower")
    assert "gate passed" in run("sick-hosts --fail --host b").stderr
    ((change_id,),) = rows("changes", "change_id")

    assert "Accepted: nightly/resnet on a" in run(f"accept {change_id} --note 'new fans'").stderr

    assert run_sql(warehouse, "SELECT accepted FROM changes")[1] == [(True,)]
    (tmp_path / "warehouse.db").unlink()
    load(open_warehouse(Settings.from_env()), trials)
    assert rows("changes --fail-above-pct 5", "accepted") == [(True,)]
    assert rows("sick-hosts --fail") == []
    assert analyse(warehouse, Store.of(Settings.from_env()), pytest.fail) == []
    run(f"accept --undo {change_id}")
    assert fails("changes --fail-above-pct 5", change_id)
    with pytest.raises(BadInput, match="has not been accepted"):
        run(f"accept --undo {change_id}")


def test_the_id_in_an_alert_still_works_after_the_change_has_moved(warehouse):
    load(warehouse, history(STEP))
    analyse(warehouse, Store.of(Settings.from_env()), lambda message: None)
    ((alerted_id,),) = rows("changes", "change_id")
    load(warehouse, history([110], first_night=9))
    run(f"accept {alerted_id}")
    ((change_id, accepted),) = rows("changes", "change_id", "accepted")
    assert accepted and change_id != alerted_id


def test_a_host_without_peers_does_not_pass_as_healthy(warehouse):
    load(warehouse, history(STEP))
    assert "no other host ran it" in run("sick-hosts").stderr
    assert fails("sick-hosts --fail", "nothing could be judged")


def test_the_commands_work_on_an_imported_file_with_one_metric(tmp_path):
    lines = [
        f"bert,{FIRST_NIGHT + timedelta(days=day):%Y-%m-%d},{name},{speed + day % 3 / 10}"
        for day in range(20)
        for name, speed in (("jax", 200 if day < 12 else 160), ("pytorch", 100))
    ]
    (tmp_path / "old.csv").write_text("\n".join(["job,started_at,framework,throughput", *lines]))
    import_results("csv", tmp_path / "old.csv")
    assert rows("changes", "host", "metric", "first_at", "change_pct") == [
        (None, "throughput", "2025-03-13T00:00:00+00:00", approx(-20, abs=0.1))
    ]
    assert rows("compare --by framework --until 2025-03-12", "ratio", "outcome") == [
        (approx(2, abs=0.01), "better")
    ]
    assert rows("changes --where framework=pytorch --fail-above-pct 1") == rows("sick-hosts") == []
    run(f"accept {rows('changes', 'change_id')[0][0]}")
    assert rows("changes --fail-above-pct 1", "accepted") == [(True,)]


def test_bad_input_is_named(warehouse):
    load(warehouse, frameworks(120))
    for command, message in {
        "compare --by colour": "'colour' is not a field",
        "compare --by framework --baseline mxnet": "no trial has framework 'mxnet'",
        "compare --by framework --job resnet --job rsnet": "no trial has job 'rsnet'",
        "changes --where framwork=jax": "did you mean 'framework'",
        "changes --where jax": "not FIELD=VALUE",
        "changes --metric speed": "not a metric",
        "changes --since yesterday": "give a date",
        "changes --since 2025-03-02 --until 2025-03-01": "is after until",
        "changes --fail-above-pct nan": "0 or more",
        "changes --allow-unjudged": "is for a gate",
        "accept ../nothing": "no change has the id",
    }.items():
        with pytest.raises(BadInput, match=message):
            run(command)


def test_a_drained_host_is_listed_as_sick_and_fails_no_gate(warehouse, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_INCLUDE", str(tmp_path))
    load(warehouse, [*history(STEP), *history(STEADY, "b"), *history(STEADY, "c")])
    assert fails("sick-hosts --fail", "a is slower")
    (tmp_path / "fleet.yaml").write_text("hosts: {a: {drained: a new fan}}")
    assert rows("sick-hosts --fail", "host") == [("a",)]


def test_two_campaigns_are_held_to_the_noise_of_all_nights(warehouse):
    two = "compare --by campaign --campaign nightly-10 --campaign nightly-11 --baseline nightly-10"
    noisy = [100, 104, 97, 102, 95, 101, 105, 98, 103, 99]
    for job, earlier_s in (("noisy", noisy), ("quiet", [100] * 10), ("new", [])):
        load(
            warehouse,
            history([*earlier_s, 100, 105], first_night=10 - len(earlier_s), repetitions=8, job=job),
        )
    assert dict(rows(two, "job", "outcome")) == {
        "noisy": "no clear difference",
        "quiet": "worse",
        "new": "not enough data",
    }
    assert fails(f"{two} --job quiet --fail-above-pct 3", r"is \+[45]")
    gate = CliRunner().invoke(app, f"{two} --job noisy --job new --fail-above-pct 3")
    assert gate.exit_code and gate.stderr.count("past the threshold: run more nights") == 2
    assert rows(f"{two} --job new --ignore campaign", "outcome") == [("worse",)]
