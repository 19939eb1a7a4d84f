"""Two homes with stores of their own share a warehouse, and lose none of each other's decisions or trials."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from benchfleet.cli.main import app
from benchfleet.results.analysis import analyse
from benchfleet.results.results import Results
from benchfleet.store import decisions
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.query import run_sql
from tests.store.warehouse.trials import history

NOTHING = ([], [], [], False)


class Member:
    """Runs commands in one home."""

    def __init__(self, settings, monkeypatch):
        self.settings, self._monkeypatch = settings, monkeypatch
        self.store = Store.of(settings)

    def enter(self):
        self._monkeypatch.setenv("BENCHFLEET_HOME", str(self.settings.home))
        self._monkeypatch.setenv("BENCHFLEET_WAREHOUSE", self.settings.warehouse_url)

    def run(self, line):
        self.enter()
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    def rebuild(self):
        self.run("migrate")
        self.run("rebuild")

    def change(self):
        [change] = json.loads(self.run("changes --format json").stdout)
        return change

    def sees(self):
        """The exclusions' notes, the campaigns set aside, the annotations, and if the change is accepted."""
        self.enter()
        queries = (
            "SELECT note FROM exclusions",
            "SELECT campaign_id FROM results WHERE set_aside = 'excluded'",
            "SELECT text FROM annotations",
        )
        return *(sorted(Results().sql(query).iloc[:, 0]) for query in queries), self.change()["accepted"]

    def decide(self):
        """Returns what everyone should then see."""
        self.run("exclude --campaign nightly-1 --note Fire")
        self.run("annotate Fans --at 2025-03-02")
        self.run(f"accept {self.change()['change_id']}")
        return ["Fire"], ["nightly-1"], ["Fans"], True

    def undo(self):
        self.run("exclude --campaign nightly-1 --undo")
        self.run(f"annotate {Results().sql('SELECT annotation_id FROM annotations').iloc[0, 0]} --undo")
        self.run(f"accept --undo {self.change()['change_id']}")

    def with_new_warehouse(self, name):
        url = f"sqlite:///{self.settings.home.parent / name}.db"
        return Member(replace(self.settings, warehouse_url=url), self._monkeypatch)


@pytest.fixture
def team(settings, warehouse, tmp_path, monkeypatch):
    """The owner's store has every trial, and the teammate has only the warehouse's URL."""
    url = warehouse.engine.url.render_as_string(hide_password=False)
    owner, mate = (
        Member(replace(settings, home=tmp_path / name, warehouse_url=url), monkeypatch)
        for name in ("owner", "mate")
    )
    for trial in history([100] * 10 + [120] * 6, repetitions=1, source="csv"):
        owner.store.write_measurement(trial)
    owner.rebuild()
    return owner, mate


def test_a_teammates_commands_keep_the_teams_decisions_and_trials(team, warehouse, tmp_path):
    owner, mate = team
    decided = owner.decide()
    trials = run_sql(warehouse, "SELECT * FROM results ORDER BY trial_id")[1]
    assert mate.sees() == decided

    (tmp_path / "own.csv").write_text("job,started_at,duration_s\nown,2025-03-01T00:00:00Z,5\n")
    mate.run(f"import csv {tmp_path / 'own.csv'}")
    mate.rebuild()
    assert owner.sees() == mate.sees() == decided
    assert "gate passed" in mate.run("changes --suite nightly --fail-above-pct 5").stderr
    assert run_sql(warehouse, "SELECT * FROM results WHERE job != 'own' ORDER BY trial_id")[1] == trials
    owner.rebuild()
    assert run_sql(warehouse, "SELECT COUNT(*) FROM results WHERE job = 'own'")[1] == [(1,)]


def test_a_teammates_decisions_outlast_a_rebuild_and_then_the_warehouse(team):
    owner, mate = team
    decided = mate.decide()
    owner.rebuild()
    assert owner.sees() == mate.sees() == decided
    after_loss = owner.with_new_warehouse("new")
    after_loss.rebuild()
    assert after_loss.sees() == decided


def test_what_was_undone_does_not_come_back_from_a_stale_store(team, tmp_path):
    owner, mate = team
    decided = owner.decide()
    backup = shutil.copytree(owner.settings.home, tmp_path / "backup")
    mate.undo()
    owner.rebuild()
    assert owner.sees() == mate.sees() == NOTHING

    shutil.rmtree(owner.settings.home)
    shutil.copytree(backup, owner.settings.home)
    for name, order in (("stale-last", (mate, owner)), ("stale-first", (owner, mate))):
        for member in order:
            member.with_new_warehouse(name).rebuild()
        assert owner.with_new_warehouse(name).sees() == NOTHING
        shutil.rmtree(owner.settings.home)
        shutil.copytree(backup, owner.settings.home)

    owner.decide()
    mate.rebuild()
    assert mate.sees() == decided


def test_decisions_made_at_once_are_all_kept(team, tmp_path):
    owner, mate = team
    lines = [f"exclude --campaign nightly-{night} --note Night{night}" for night in (1, 2, 3)]
    lines += ["annotate Fans --at 2025-03-02", f"accept {owner.change()['change_id']}"]
    processes = []
    for member, line in zip((owner, mate, owner, mate, mate), lines, strict=True):
        member.enter()
        processes.append(subprocess.Popen([sys.executable, "-m", "benchfleet", *line.split()]))
    assert [process.wait(300) for process in processes] == [0] * 5
    decided = ["Night1", "Night2", "Night3"], ["nightly-1", "nightly-2", "nightly-3"], ["Fans"], True
    assert owner.sees() == mate.sees() == decided


@pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
def test_an_undo_wins_although_its_machines_clock_is_behind(team, monkeypatch):
    owner, mate = team
    owner.decide()
    monkeypatch.setattr(decisions, "time", SimpleNamespace(time_ns=lambda: 10**9))
    mate.undo()
    owner.rebuild()
    assert owner.sees() == NOTHING


def test_a_change_is_told_once_whichever_home_analyses(team, warehouse):
    owner, mate = team
    assert analyse(warehouse, owner.store, lambda message: None)
    assert analyse(warehouse, mate.store, pytest.fail) == []


@pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
def test_a_decision_stands_while_the_store_fails_and_is_copied_later(team, caplog):
    owner, mate = team
    mate.settings.home.mkdir()
    (mate.settings.home / "raw").write_text("A file is in the way.")
    decided = mate.decide()
    assert "has no copy" in caplog.text
    owner.rebuild()
    after_loss = owner.with_new_warehouse("new")
    after_loss.rebuild()
    assert after_loss.sees() == decided


@pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
def test_what_needs_raw_files_says_where_they_are(team):
    owner, mate = team
    owner.enter()
    first, second = Results().trials()["trial_id"][:2]
    assert "BENCHFLEET_STORE" not in owner.run(f"why {first} {second}").stderr
    assert owner.store.uri("campaigns") in mate.run(f"why {first} {second}").stderr
    with pytest.warns(UserWarning, match=f"raw files of {first}.*BENCHFLEET_STORE"):
        assert Results().timeline(first).empty
