"""What a campaign's page says and offers in each state. `tests/browser` has the states from Airflow."""

import re
from datetime import UTC, datetime

import pytest

from benchfleet.campaign.storage import write_campaign
from benchfleet.schema.outcome import HostProgress
from benchfleet.web.formatting import last_lines
from benchfleet.web.source import Run, Visitor
from tests.campaign.plans import planned_campaign
from tests.store.warehouse.trials import trial
from tests.web.nights import campaign
from tests.web.site import Site

PLANNED = planned_campaign(repetitions=3)


class Watching(Visitor):
    def __init__(self, state, **fields):
        self._run = Run("suite", "dag", "run", state, campaign=PLANNED, resume_run_id="next", **fields)

    def dag_of(self, suite):
        return "dag"

    def run_of(self, campaign):
        return self._run


def watched(site, state, **fields):
    write_campaign(site.store, PLANNED)
    return Site(site.settings, Watching(state, **fields))


@pytest.mark.parametrize(
    ("state", "cancelled", "words", "buttons"),
    [
        ("waiting", True, "Resumed, as of", ["Cancel"]),
        ("cancelling", False, "are loaded once", ["Resume"]),
        ("cancelled", False, "Cancelled, as of", ["Resume", "Exclude"]),
        ("ended", True, "Cancelled, as of", ["Resume", "Exclude"]),
        ("ended", False, "Finished, as of", ["Exclude"]),
    ],
)
def test_a_campaign_with_no_cancelled_trial_as_an_ab_between_pairs(site, state, cancelled, words, buttons):
    site.load([trial(campaign_id=PLANNED.id, suite="suite")])
    campaign(site, 0, campaign_id=PLANNED.id, suite="suite", cancelled=cancelled)
    site = watched(site, state)
    assert words in site.html("campaign", id=PLANNED.id)
    assert list(site.buttons("campaign", id=PLANNED.id)) == buttons


def test_a_running_campaign_tells_failed_trials_from_done_ones_and_says_why_it_waits(site):
    progress = {"local": HostProgress(next_position=5, waiting_for=[3, 4])}
    waits_for = {"local": ("other", "benchfleet.other", "theirs")}
    site = watched(site, "running", progress=progress, failed={"local": {1, 3}}, waits_for=waits_for)
    [lane] = site.table("campaign", "lanes", id=PLANNED.id)
    assert (lane["Done"], lane["Failed"], lane["To come"]) == ("2", "1", "3")
    assert lane["Now"] == "Another campaign has the host."
    assert site.link("See which", "campaign", id=PLANNED.id).endswith("run=theirs")
    linked = re.findall(r"trial=([^\"]+)", site.html("campaign", id=PLANNED.id))
    assert linked == [PLANNED.trial("local", 1).id]


def test_last_night_does_not_call_a_resumed_campaign_cancelled(site):
    site.load([trial(campaign_id=PLANNED.id, suite="suite")])
    campaign(site, 0, campaign_id=PLANNED.id, suite="suite", cancelled=True)
    for state, is_resumed in (("cancelled", False), ("running", True)):
        html = watched(site, state).html("")
        assert ("has not finished" in html, "can resume it" in html) == (is_resumed, not is_resumed)


def test_last_night_does_not_wait_for_the_campaign_of_imported_trials(site):
    campaign_id = f"suite-{datetime.now(UTC):%Y%m%dT%H%M%S}-0000"
    site.load([imported := trial(campaign_id=campaign_id, suite="suite")])
    site.store.write_measurement(imported)
    assert "has not finished" not in site.html("")
    write_campaign(site.store, PLANNED.changed(id=campaign_id))
    assert "has not finished" in site.html("")


def test_a_progress_bar_does_not_push_a_jobs_other_lines_out():
    bars = [f"\x1b[32m{pct}%|##" for pct in range(100)]
    assert last_lines(["Epoch 1", "", *bars, "loss 3", "1/2 ━━━", "2/2 ━━━"]) == [
        "Epoch 1",
        "99%|##",
        "loss 3",
        "2/2 ━━━",
    ]
