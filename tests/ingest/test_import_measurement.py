import hashlib
import json
import os
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from benchfleet.cli.analyse import compare
from benchfleet.cli.terminal import Format
from benchfleet.schema.raw_format import decode, decode_as, encode
from benchfleet.schema.record import Record
from benchfleet.trial.figures.findings import make_finding
from tests.campaign.plans import planned_campaign
from tests.fakes.host_tree import host_tree
from tests.ingest.homes import collect, contents, correct_a_formula, expect
from tests.web.site import Site

NAMES = {"suite": "nightly", "job": "train", "host": "lab-1"}
DAY = datetime(2026, 3, 2, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A folder of `benchfleet measure`, in a project whose expectations reject it."""
    folder = tmp_path_factory.mktemp("measured")
    env = os.environ | {
        "BENCHFLEET_HOME": str(folder / "home"),
        "BENCHFLEET_HOST_ROOT": str(host_tree(folder / "root")),
        "BENCHFLEET_INCLUDE": str(expect(folder / "include", max_value=0.5)),
    }
    (out := folder / "out").mkdir()
    (out / "notes.txt").write_text("private")
    options = ["--out", out, "--gpus", "none", "--timeout-s", "99"]
    job = ["sh", "-c", """sleep 1; echo '{"throughput": 5, "metrics": {"reward": -2}}'"""]
    done = subprocess.run([sys.executable, "-m", "benchfleet", "measure", *options, "--", *job], env=env)
    assert done.returncode == 1
    return out


def read(folder):
    return decode((folder / "measurement.json").read_bytes(), "")


def copied(source, target, duration_s=None, **fields):
    """Another run, as its host would have written it."""
    shutil.copytree(source, target)
    record = decode_as(Record, (target / "record.json").read_bytes(), "")
    record.described, record.duration_s = (
        record.described.model_copy(update=fields),
        duration_s or record.duration_s,
    )
    (target / "record.json").write_bytes(encode(record))
    trial = read(target).model_copy(update=fields | {"duration_s": record.duration_s})
    trial.files["record.json"] = len(encode(record))
    (target / "measurement.json").write_bytes(encode(trial))
    return target


def test_a_measurement_continues_the_suites_job_and_is_validated_afresh(home, measured):
    before = contents(measured)
    assert read(measured).verdict == "rejected"
    assert home.take("measurement", measured, **NAMES).verdicts == {"trusted": 1}
    [case] = planned_campaign(name="nightly", jobs=[{"name": "train", "command": ["true"]}]).cases
    assert home.rows("SELECT case_id, host, throughput FROM results") == [(case.id, "lab-1", 5)]
    stored = contents(home.settings.home / "raw")
    assert b"private" not in stored.values()

    for names in (NAMES, {}):
        assert home.take("measurement", measured / "measurement.json", **names).changed == 0
    assert "0 were new or changed" in home.rebuild()
    assert read(measured).metrics == dict(home.rows("SELECT name, value FROM metrics")) == {"reward": -2}
    assert (contents(home.settings.home / "raw"), contents(measured)) == (stored, before)
    assert "output.log" in Site(home.settings).html("trial", id=read(measured).trial_id)


def test_a_folder_of_the_first_release_loses_its_verdict_and_keeps_its_hosts_findings(
    home, measured, tmp_path
):
    trial, folder = read(measured), shutil.copytree(measured, tmp_path / "old")
    for name in ("record.json", "events.jsonl"):
        (folder / name).unlink()
        del trial.files[name]
    seen = make_finding("stranger_on_gpu", f"GPU 0 also ran a process: {trial.findings[-1].evidence}")
    trial.format_version, trial.findings = 1, [seen, *trial.findings]
    content = trial.model_dump(mode="json", exclude={"findings": {"__all__": {"expectation_column"}}})
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    (folder / "measurement.json").write_text(json.dumps(content | {"checksum": checksum}))
    home.take("measurement", folder, **NAMES)
    assert home.rows("SELECT code FROM findings") == [("stranger_on_gpu",)]
    assert home.rows("SELECT verdict, throughput FROM results") == [("suspect", 5)]


def test_other_names_move_the_trial_with_its_files(home, measured, tmp_path):
    assert "--suite" in home.take("measurement", measured).messages.notices[0]
    (shutil.copytree(measured, tmp_path / "thinned") / "events.jsonl").unlink()
    assert home.take("measurement", tmp_path / "thinned", **NAMES).changed == 1
    home.lose_warehouse()
    home.rebuild()
    assert home.rows("SELECT suite, job, host FROM results") == [tuple(NAMES.values())]
    assert len(list(home.settings.home.glob("raw/campaigns/*/trials/*/events.jsonl"))) == 1


def test_a_hosts_own_folder_keeps_its_names_and_is_sealed_in_the_store(home, real_trial, monkeypatch):
    host, folder = real_trial
    before = contents(folder)
    assert folder / "gpu_samples.csv" in before
    assert [home.take("measurement", folder).changed for _ in range(2)] == [1, 0]
    columns = ("trial_id", "campaign_id", "case_id", "host", "gpu_energy_j", "gpu_energy_per_sample_j")
    assert home.rows(f"SELECT {', '.join(columns)} FROM results") == [tuple(vars(host)[c] for c in columns)]
    assert contents(folder) == before
    assert "Power" in json.dumps(Site(home.settings).figures("trial", id=host.trial_id))

    home.take("measurement", folder, job="renamed")
    correct_a_formula(monkeypatch)
    home.rebuild()
    assert home.rows("SELECT job, co2_g FROM results") == [("renamed", pytest.approx(2 * host.co2_g))]


def test_a_cut_file_never_gives_new_figures(home, real_trial, tmp_path):
    host, folder = real_trial
    events = shutil.copytree(folder, tmp_path / "trial") / "events.jsonl"
    events.write_text("".join(events.read_text().splitlines(keepends=True)[:-1]))
    assert "events.jsonl is cut" in home.take("measurement", tmp_path / "trial").messages.notices[0]
    assert home.rows("SELECT samples FROM results") == [(host.samples,)]


def test_a_campaigns_own_trial_is_neither_rewritten_nor_counted_twice(home, real_trial):
    store, key, _ = collect(home, real_trial)
    raw = store.read(f"{key}/measurement.json")
    home.take("measurement", real_trial[1], **NAMES)
    assert (home.rows("SELECT job FROM results"), store.read(f"{key}/measurement.json")) == ([("job",)], raw)


def test_two_runs_with_one_id_both_load_and_bad_folders_are_named(home, measured, tmp_path):
    for name in "ab":
        copied(measured, tmp_path / "runs" / name, hostname=name)
    copied(measured, tmp_path / "runs/outside", trial_id="../../../outside")
    (copied(measured, tmp_path / "runs/damaged") / "measurement.json").write_text("{")
    (copied(measured, tmp_path / "runs/killed") / "measurement.json").unlink()
    for changed in (2, 0):
        imported = home.take("measurement", tmp_path / "runs", **NAMES)
        assert imported.changed == changed
    causes = ("damaged or cut short", "still running, or was killed", "can't name a folder")
    assert all(cause in problem for cause, problem in zip(causes, imported.messages.problems, strict=True))


def test_a_days_runs_are_one_night_however_they_are_imported(home, measured, tmp_path, capsys):
    def run(host, night, number, duration_s):
        name, started_at = f"{host}/{night}-{number}", DAY + timedelta(days=night, minutes=number)
        ids = {"trial_id": name.replace("/", "-"), "campaign_id": f"measure-{night}-{number}"}
        duration_s += (night * number) % 3 / 10
        return copied(measured, tmp_path / name, duration_s, started_at=started_at, **ids)

    for night in range(12):
        for number in (1, 2):
            run("a", night, number, 100 if night < 7 else 150)
    home.take("measurement", tmp_path / "a", **NAMES)
    assert home.take("measurement", run("a", 11, 3, 150), **NAMES).verdicts == {"trusted": 1}
    assert home.rows("SELECT COUNT(*) FROM case_summary") == [(12,)]
    [(change_pct,)] = home.rows("SELECT change_pct FROM changes WHERE metric = 'duration_s'")
    assert change_pct == pytest.approx(50, abs=1)
    assert home.take("measurement", tmp_path / "a/11-1", **NAMES).changed == 0

    for night in range(6):
        run("b", night, 1, 50)
    home.take("measurement", tmp_path / "b", **NAMES | {"host": "lab-2"})
    capsys.readouterr()
    compare("host", "lab-1", ["duration_s"], until="2026-03-08", format=Format.JSON)
    assert json.loads(capsys.readouterr().out)[0]["ratio"] == pytest.approx(0.5, abs=0.01)
