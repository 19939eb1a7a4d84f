"""A rebuild gives the same verdicts from any folder."""

import shutil

import pytest

from benchfleet.campaign import finish
from benchfleet.campaign.storage import write_validated
from benchfleet.ingest.batch import Batch
from tests.campaign.plans import measured, planned_campaign
from tests.ingest.homes import NO_PROJECT, expect

CSV = "job,started_at,duration_s\nimported,2024-01-01 02:00,10\n"


def verdicts(home):
    """Of the imported trial, and of the measured one."""
    return [verdict for (verdict,) in home.rows("SELECT verdict FROM results ORDER BY job")]


def forget_whose(home):
    """As the first release left a home."""
    shutil.rmtree(home.settings.home / "raw/imports/expectations")
    next(home.settings.home.glob("raw/campaigns/*/expectations.json")).unlink()


@pytest.fixture
def project(home, tmp_path):
    """It has rejected a measured trial and an imported one."""
    home.use(include=expect(tmp_path / "project/include"))
    ingest, trial = home.ingest, planned_campaign().trial("local", 0)
    ingest.store.write_measurement(measurement := measured(trial))
    ingest.validate(Batch.of_campaign(trial.campaign.id, [measurement]))
    write_validated(ingest.store, [measurement], [finish.opening_outcome(trial.campaign)])
    ingest.load([measurement])
    (tmp_path / "old.csv").write_text(CSV)
    home.take("csv", tmp_path / "old.csv")
    assert verdicts(home) == ["rejected"] * 2
    return home.settings.include


@pytest.fixture
def other(tmp_path):
    return expect(tmp_path / "other/include", "loss")


def test_trials_are_judged_by_their_own_project_as_it_is_today(home, project, other):
    home.use(include=other)
    home.lose_warehouse()
    assert f"2 trials were judged by their own project's {project}" in home.rebuild()
    assert verdicts(home) == ["rejected"] * 2
    home.use(include=NO_PROJECT)
    (project / "expectations/mine.yaml").unlink()
    home.rebuild()
    assert verdicts(home) == ["trusted"] * 2


def test_a_project_that_is_gone_judges_by_its_stored_copy_until_it_is_overruled(home, project, other):
    shutil.rmtree(project)
    home.use(include=other)
    assert "0 were new or changed" in (said := home.rebuild()) and "stored copy" in said
    home.rebuild(project=other.parent)
    assert verdicts(home) == ["trusted"] * 2
    assert "0 were new or changed" in (said := home.rebuild()) and "--project" not in said


def test_without_a_record_only_the_project_that_has_the_rule_lifts_a_verdict(home, project, other):
    forget_whose(home)
    for elsewhere in (NO_PROJECT, other):
        home.use(include=elsewhere)
        assert "0 were new or changed" in (said := home.rebuild()) and "2 trials keep findings" in said
    home.use(include=expect(project, max_value=50))
    home.rebuild()
    assert verdicts(home) == ["trusted"] * 2


def test_without_a_record_or_a_warehouse_a_campaigns_own_validation_stands(home, project):
    forget_whose(home)
    home.lose_warehouse()
    home.use(include=NO_PROJECT)
    home.rebuild()
    assert home.rows("SELECT verdict FROM results WHERE job = 'job'") == [("rejected",)]


def test_importing_from_another_folder_trusts_only_what_was_corrected(home, project, tmp_path):
    home.use(include=NO_PROJECT)
    assert home.take("csv", tmp_path / "old.csv").changed == 0
    (tmp_path / "old.csv").write_text(CSV + "imported,2024-01-02 02:00,3\n")
    assert home.take("csv", tmp_path / "old.csv").verdicts == {"rejected": 1, "trusted": 1}
    assert "0 were new or changed" in home.rebuild()
    (tmp_path / "old.csv").write_text(CSV.replace(",10", ",4"))
    assert home.take("csv", tmp_path / "old.csv").verdicts == {"trusted": 1}


def test_trials_from_outside_any_project_go_to_the_first_that_rebuilds(home, tmp_path):
    (tmp_path / "old.csv").write_text(CSV)
    home.take("csv", tmp_path / "old.csv")
    [record] = home.settings.home.glob("raw/imports/expectations/*")
    record.write_text(record.read_text().replace(str(NO_PROJECT), "/an/earlier/installation"))
    for include in (expect(tmp_path / "include"), NO_PROJECT):
        home.use(include=include)
        home.rebuild()
        assert verdicts(home) == ["rejected"]
