from unittest.mock import Mock

import pytest
import s3fs
from fsspec.implementations.local import LocalFileSystem

from benchfleet.errors import BenchfleetError
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.deriving import derive_again
from benchfleet.schema.raw_format import decode_as, encode
from benchfleet.schema.record import Record
from benchfleet.store.raw import StoreUnavailable, trial_key
from benchfleet.trial.figures import derive
from tests.ingest.homes import collect, correct_a_formula
from tests.store.warehouse.trials import trial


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
    monkeypatch.setattr(derive, "_JOULES_PER_KWH", joules)
    with pytest.raises(BenchfleetError, match=f"formula of benchfleet's own .*{stored.trial_id}: {error}"):
        home.rebuild()
    assert "derive.py" in caplog.text and "can't be read" not in caplog.text
    assert home.rows("SELECT COUNT(*) FROM results") == [(2,)]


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
