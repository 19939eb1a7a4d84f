import json
from datetime import timedelta

import pytest

from benchfleet.campaign import finish
from benchfleet.campaign.rebuild import stored_campaigns
from benchfleet.campaign.storage import BULKY_BYTES, gather_measurement, prune, read_campaign, write_campaign
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.outcome import HostProgress
from benchfleet.schema.raw_format import reference
from benchfleet.settings import Settings
from benchfleet.store.raw import Store, trial_key
from benchfleet.trial.figures.findings import make_finding
from tests.campaign.plans import NOW, measured, planned_campaign


@pytest.fixture
def settings(tmp_path):
    return Settings(tmp_path / "home", tmp_path / "include")


@pytest.fixture
def store(settings):
    return Store.of(settings)


@pytest.fixture
def saved(store):
    """A trial, the key of its measurement, and what its host put in XCom."""
    trial = planned_campaign().trial("local", 0)
    store.write_measurement(measurement := measured(trial))
    return trial, f"{trial_key(trial.campaign.id, trial.id)}/measurement.json", reference(measurement)


def found(measurement):
    return [(finding.code, finding.verdict) for finding in measurement.findings]


def settled(settings, store, campaign, progress):
    measurements = finish.gather_all(store, campaign, progress, lambda _: None)
    Ingest(settings).validate(Batch.of_campaign(campaign.id, measurements))
    return measurements, finish.closing_outcome(store, campaign, progress, measurements, NOW)


def test_trials_that_never_ran_are_rejected_with_their_reasons(settings, store, saved):
    progress = {"local": HostProgress(next_position=3, waiting_for=[2], ended_early="The host is down.")}
    measurements, outcome = settled(settings, store, saved[0].campaign, progress)
    assert [m.verdict for m in measurements] == ["trusted"] + ["rejected"] * 5
    assert [m.status_reason for m in measurements] == [None, finish.NO_MEASUREMENT] + [
        "The host is down."
    ] * 4
    assert measurements[-1].unmeasured["duration_s"] == "The trial never ran."
    assert outcome.problem.startswith("Only 1 of 6 trials are usable")
    assert outcome.unfinished.startswith("4 cancelled: The host is down.")


def test_a_drained_host_does_not_fail_the_night(settings, store):
    campaign = planned_campaign({"off": {"drained": "fans"}}, hosts=["local", "off"])
    for trial in campaign.trials("local"):
        store.write_measurement(measured(trial))
    _, outcome = settled(settings, store, campaign, {})
    assert (outcome.usable_trials, outcome.planned_trials, outcome.problem) == (6, 12, None)


def test_a_broken_expectation_rejects_trials_and_loses_none(settings, store, saved):
    (settings.include / "expectations").mkdir(parents=True)
    (settings.include / "expectations/mine.yaml").write_text(
        "name: mine\nexpectations: [{type: expect_luck}]"
    )
    measurements, outcome = settled(settings, store, saved[0].campaign, {})
    assert found(measurements[0]) == [("not_validated", "rejected")]
    assert "mine.yaml" in outcome.problem
    assert Ingest(settings).load(measurements, [outcome]) == 6


@pytest.mark.parametrize(
    "damage", [lambda b: b[:200], lambda b: b.replace(b"10.0", b"70.0"), lambda b: b"[]"]
)
def test_no_number_from_a_damaged_file_is_believed(store, saved, damage):
    trial, key, ref = saved
    store.write(key, damaged := damage(store.read(key)))
    with_xcom, without = gather_measurement(store, trial, ref, ""), gather_measurement(store, trial, None, "")
    assert (with_xcom.duration_s, found(with_xcom)) == (10, [("raw_file_damaged", "suspect")])
    assert (without.duration_s, found(without)) == (None, [("raw_file_damaged", "rejected")])
    assert store.read(key) == damaged


def test_a_file_from_a_newer_worker_is_kept_and_named(settings, store, saved):
    trial, key, ref = saved
    store.write(key, newer := json.dumps(json.loads(store.read(key)) | {"format_version": 99}).encode())
    measurement = gather_measurement(store, trial, ref, "")
    assert (measurement.duration_s, found(measurement)) == (None, [("raw_file_newer", "rejected")])
    settled(settings, store, trial.campaign, {})
    [stored] = stored_campaigns(store, Ingest(settings).warehouse, problems := [])
    assert [found(m) for m in stored.trials] == [[]] * 5 + [[("raw_file_newer", "rejected")]]
    assert f"{store.uri(key)} has format version 99" in problems[0]
    assert store.read(key) == newer


def test_xcom_stands_in_for_files_that_are_still_on_the_host(store, saved):
    trial, key, ref = saved
    store.delete(key)
    measurement = gather_measurement(store, trial, ref, "")
    assert (measurement.duration_s, found(measurement)) == (10, [("raw_files_pending", "trusted")])


def test_retention_deletes_only_old_bulky_files(settings, store):
    trial = planned_campaign().trial("local", 0)
    measurement, folder = measured(trial), trial_key(trial.campaign.id, trial.id)
    measurement.files = {"small.log": 10, "big.parquet": BULKY_BYTES + 1}
    for name, size_bytes in measurement.files.items():
        store.write(f"{folder}/{name}", bytes(size_bytes))
    store.write_measurement(measurement)
    settled(settings, store, trial.campaign, {})
    prune(store, 30, NOW + timedelta(days=29))
    assert "big.parquet" in store.children(folder)
    prune(store, 30, NOW + timedelta(days=31))
    assert store.children(folder) == ["measurement.json", "small.log"]


def test_a_late_load_of_the_first_run_does_not_undo_a_resumed_trial(settings, store, saved):
    trial = saved[0]
    cancelled = trial.unmeasured("cancelled", "Stopped.")
    resumed = gather_measurement(store, trial, reference(cancelled), "")
    assert (resumed.status, found(resumed)) == ("succeeded", [])
    Ingest(settings).validate(Batch([resumed, cancelled]))
    assert [Ingest(settings).load([each], []) for each in (resumed, cancelled)] == [1, 0]


@pytest.mark.parametrize(
    ("diverged", "verdict", "fails"), [(3, "rejected", True), (2, "rejected", False), (3, "trusted", False)]
)
def test_a_case_that_always_diverges_fails_the_campaign_among_any_number_of_others(
    store, diverged, verdict, fails
):
    campaign = planned_campaign()
    campaign = campaign.model_copy(update={"suite": campaign.suite.model_copy(update={"min_usable_pct": 10})})
    trials = [measured(trial) for trial in campaign.trials("local")]
    of_case = [trial for trial in trials if trial.case_id == trials[0].case_id]
    assert len(of_case) == 3
    for trial in of_case[:diverged]:
        trial.findings, trial.verdict = [make_finding("loss_diverged", "NaN.", verdict == "trusted")], verdict
    problem = finish.closing_outcome(store, campaign, {}, trials, NOW).problem
    assert problem == (f"The loss diverged in every trial of a case of {trials[0].job}." if fails else None)


def test_a_suspect_trial_is_not_usable_and_does_not_fail_the_campaign(settings, store):
    campaign = planned_campaign()
    trials = [measured(trial) for trial in campaign.trials("local")]
    for trial, verdict in zip(trials, ["trusted"] * 2 + ["suspect"] * 4, strict=True):
        trial.verdict = verdict
    outcome = finish.closing_outcome(store, campaign, {}, trials, NOW)
    assert (outcome.usable_trials, outcome.problem) == (2, None)


@pytest.mark.parametrize(("ran", "problem"), [(0, None), (1, None), (3, "Only 1 of 3 trials are usable")])
def test_a_cancelled_campaign_has_failed_only_if_the_trials_that_ran_have(settings, store, ran, problem):
    campaign = planned_campaign(min_usable_pct=80)
    for trial in list(campaign.trials("local"))[:ran]:
        store.write_measurement(
            trial.unmeasured("failed", "It crashed.") if trial.position else measured(trial)
        )
    _, outcome = settled(
        settings, store, campaign, {"local": HostProgress(next_position=ran, cancelled=True)}
    )
    assert (outcome.cancelled, outcome.problem and outcome.problem.partition(".")[0]) == (True, problem)
    assert outcome.unfinished.startswith(f"{6 - ran} cancelled")


def test_a_run_that_ends_late_does_not_hide_the_one_that_resumed_it(settings, store):
    first = planned_campaign()
    write_campaign(store, first.model_copy(update={"runs": ["run", "resumed"]}))
    settled(settings, store, first, {})
    assert read_campaign(store, first.id).runs == ["run", "resumed"]
