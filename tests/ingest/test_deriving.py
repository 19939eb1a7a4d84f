from unittest.mock import Mock, patch

import pytest
import s3fs
from fsspec.implementations.local import LocalFileSystem

from benchfleet.errors import BenchfleetError
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import derive_again
from benchfleet.schema.event import Event
from benchfleet.schema.metrics import METRICS
from benchfleet.schema.raw_format import decode_as, encode
from benchfleet.schema.record import ParseStats, Record
from benchfleet.store.raw import StoreUnavailable, trial_key
from benchfleet.trial.figures import derive
from benchfleet.trial.figures.findings import findings_of_report
from benchfleet.trial.figures.job_report import JobReport
from benchfleet.trial.figures.nodes import NodeFigures, combine_nodes
from tests.ingest.homes import collect, correct_a_formula
from tests.store.warehouse.trials import trial
from tests.trial.conftest import Machine


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.heavy)])
def each_home(home, request, monkeypatch):
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        home.use(store_url=f"{s3.url}/deriving")
    return home


def test_deriving_again_gives_exactly_the_hosts_measurement(home, real_trial):
    store, _, stored = collect(home, real_trial)
    derived = derive_again(stored, store)
    assert derived is not stored and encode(derived) == encode(stored)
    assert stored.gpu_energy_j and stored.throughput and stored.findings and len(stored.epochs) == 2


def test_a_rebuild_changes_a_row_only_when_a_formula_has_changed(each_home, real_trial, monkeypatch):
    store, key, stored = collect(each_home, real_trial)
    raw, co2_g, ingest = store.read(f"{key}/measurement.json"), stored.co2_g, each_home.ingest
    ingest.validate(Batch.of_campaign(stored.campaign_id, [stored]))
    ingest.load([stored])
    assert "0 were new or changed" in each_home.rebuild()
    correct_a_formula(monkeypatch)
    assert "1 were new or changed" in each_home.rebuild()
    assert each_home.rows("SELECT co2_g FROM results") == [(pytest.approx(2 * co2_g),)]
    assert store.read(f"{key}/measurement.json") == raw


@pytest.mark.parametrize(("joules", "error"), [(None, "TypeError"), (0, "ZeroDivisionError")])
def test_an_error_in_a_formula_fails_the_rebuild_as_ours(
    home, real_trial, monkeypatch, caplog, joules, error
):
    store, _, stored = collect(home, real_trial)
    store.write_measurement(trial())
    query = f"SELECT co2_g, duration_s FROM results WHERE trial_id = '{stored.trial_id}'"
    with monkeypatch.context() as broken:
        broken.setattr(derive, "_JOULES_PER_KWH", joules)
        message = rf"{stored.trial_id}. A formula of benchfleet's own failed in derive.py, line \d+: {error}"
        with pytest.raises(BenchfleetError, match=message):
            home.rebuild()
    assert "can't be read" not in caplog.text
    assert home.rows("SELECT COUNT(*) FROM results") == [(2,)]
    assert home.rows(query) == [(None, None)]
    home.rebuild()
    assert home.rows(query) == [(stored.co2_g, stored.duration_s)]


def fail(*_, **__):
    raise ValueError("math domain error")


def assert_blamed_on_us(measurement):
    assert [f.verdict for f in measurement.findings if f.code == "formula_failed"] == ["rejected"]
    assert {getattr(measurement, name) for name in METRICS} == {None}
    assert set(measurement.unmeasured.values()) == {"A formula of benchfleet's own failed."}
    assert not (measurement.phases or measurement.epochs or measurement.gpus)


@pytest.mark.parametrize(
    "formula",
    [
        "trial.figures.timeline.gpu_energy",
        "trial.figures.phases.Phases.add",
        "trial.figures.job_report.Event",
    ],
)
def test_a_campaigns_load_rejects_a_trial_that_a_formula_fails_on(home, real_trial, monkeypatch, formula):
    _, _, stored = collect(home, real_trial)
    monkeypatch.setattr(f"benchfleet.{formula}", fail)
    ingest = home.ingest
    ingest.derive(batch := Batch.of_campaign(stored.campaign_id, [stored]))
    ingest.validate(batch)
    ingest.load(batch.trials)
    assert_blamed_on_us(batch.trials[0])
    assert home.rows("SELECT verdict, throughput, gpu_energy_j FROM results") == [("rejected", None, None)]
    assert home.rows("SELECT code FROM trial_findings WHERE expectation_column IS NOT NULL") == []


@pytest.mark.parametrize("formula", ["timeline.Timeline.host_j", "phases.Phases.add"])
def test_a_host_whose_formula_fails_leaves_all_that_a_later_version_needs(home, tmp_path, formula):
    machine = Machine(tmp_path / "machine")
    with patch(f"benchfleet.trial.figures.{formula}", fail):
        measured = machine.measure("say throughput=50")
    assert_blamed_on_us(measured)
    assert measured.status == "succeeded"
    store, _, stored = collect(home, (measured, machine.settings.home / "host/outbox" / measured.trial_id))
    corrected = derive_again(stored, store)
    assert corrected.throughput == 50
    assert not {"formula_failed", "unreadable_report"} & {finding.code for finding in corrected.findings}


def test_an_error_in_combining_nodes_leaves_their_count_for_a_later_version(monkeypatch):
    monkeypatch.setattr("benchfleet.trial.figures.nodes.sum_if_all", fail)
    whole = combine_nodes([NodeFigures(trial(nodes="a,b", node_rank=rank)) for rank in range(2)])
    assert_blamed_on_us(whole)
    assert [node.node for node in whole.node_results] == ["a", "b"] and whole.node_rank is None


def test_an_imported_log_is_not_blamed_for_an_error_in_a_formula(monkeypatch):
    monkeypatch.setattr("benchfleet.trial.figures.phases.Phases.add", fail)
    report = JobReport()
    report.add(Event(throughput=50), None)
    assert [code for code, _ in findings_of_report(report, ParseStats(), None)] == ["formula_failed"]


def with_cut_events(content):
    record = decode_as(Record, content, "")
    record.heard.events_are_cut = True
    return encode(record).ljust(len(content))


def with_flipped_bits(content):
    return content[:60] + bytes(byte ^ 1 for byte in content[60:64]) + content[64:]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("gpu_samples.parquet", None),
        ("events.jsonl", None),
        ("record.json", None),
        ("record.json", with_cut_events),
        ("record.json", lambda content: content.replace(b"300.0", b"900.0")),
        ("events.jsonl", lambda content: content[: content.index(b"\n") + 1]),
        ("events.jsonl", lambda content: content.replace(b"700", b"900")),
        ("gpu_samples.parquet", lambda content: bytes(len(content))),
        ("gpu_samples.parquet", with_flipped_bits),
    ],
)
def test_the_stored_figures_stand_where_a_file_is_pruned_cut_or_damaged(home, real_trial, name, damage):
    store, key, stored = collect(home, real_trial)
    if damage:
        store.write(f"{key}/{name}", damage(store.read(f"{key}/{name}")))
    else:
        store.delete(f"{key}/{name}")
    assert derive_again(stored, store) is stored


def test_samples_that_were_never_sealed_are_not_taken_for_no_samples(home, real_trial):
    host, folder = real_trial
    store = home.ingest.store
    for name in host.files:
        store.upload(folder / name, f"{trial_key(host.campaign_id, host.trial_id)}/{name}")
    assert derive_again(host, store) is host


def test_an_outage_is_not_taken_for_damage(home, real_trial, monkeypatch):
    store, _, stored = collect(home, real_trial)
    monkeypatch.setattr(LocalFileSystem, "get_file", Mock(side_effect=OSError("Stale file handle")))
    with pytest.raises(StoreUnavailable):
        derive_again(stored, store)
