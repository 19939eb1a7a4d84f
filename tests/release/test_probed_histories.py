"""Probed histories of a release go on under today's probe, whose figures may differ for the same script."""

from datetime import UTC, datetime, timedelta

import pytest

from benchfleet.campaign.specs import spec_of
from benchfleet.cli.plan import checked
from benchfleet.errors import BenchfleetError
from benchfleet.ingest.pipeline import Ingest
from benchfleet.settings import Settings
from tests.release.frozen_files import WITH_PROBE
from tests.release.surface import benchfleet, printed

pytestmark = pytest.mark.parametrize("release", [WITH_PROBE], ids=str)
# The release's probe logged it, and gave no trial a `framework_version`.
TORCH_VERSION = "2.14.1+cu130"
GATE = ("changes", "--suite", "probed", "--fail-above-pct", "10")


def add_night(release, days, step_time_s):
    """Loads a night of the suite `probed`, with today's description of each trial. Returns the alerts."""
    settings, alerts, trials = Settings.from_env(), [], []
    last = {row["job"]: row for row in release["views"]["results"] if row["trial_id"].startswith("probed-2")}
    *_, campaign = checked("probed", [], seed=7, repetitions=3)
    for trial in campaign.trials("local"):
        measured = spec_of(trial, settings, datetime.now(UTC)).unmeasured("succeeded", None)
        then = last[measured.job]
        figures = {
            "campaign_id": f"probed-later-{days}",
            "trial_id": f"probed-later-{days}-{len(trials)}",
            "started_at": datetime.fromisoformat(f"{then['started_at']}Z") + timedelta(days=days),
            "verdict": "trusted",
            "duration_s": then["duration_s"],
            "stopped_when_measured": measured.job != "whole",
            "step_time_p50_s": step_time_s,
            "throughput": 8 / step_time_s,
            "throughput_unit": "samples/s",
            "loss": 0.1,
            "learning": 0.5,
            "learning_steps": "in probed steps 1-10",
            "framework_version": TORCH_VERSION,
        }
        trials.append(measured.model_copy(update=figures))
    ingest = Ingest(settings)
    ingest.load(trials)
    ingest.analyse(alerts.append, "probed")
    return alerts


@pytest.mark.parametrize(
    ("rebuilt", "step_time_s"), [(False, 0.1), pytest.param(True, 0.025, marks=pytest.mark.heavy)]
)
def test_figures_that_are_twice_or_half_as_large_do_not_alert_and_a_later_slowdown_does(
    release, home, project, rebuilt, step_time_s
):
    if rebuilt:
        benchfleet("rebuild")
    open_regressions = (project / "include/sql/open_regressions.sql").read_text()
    for days in (1, 2, 3):
        assert add_night(release, days, step_time_s) == []
        assert {row["suite"] for row in printed("sql", "-", stdin=open_regressions)} == {"older"}
        changes = printed(*GATE)
    assert {(row["job"], row["metric"]) for row in changes} == {
        ("whole", "throughput"),
        ("stopped", "throughput"),
        ("stopped", "step_time_p50_s"),
        ("by_hand", "throughput"),
    }
    for row in changes:
        assert (row["is_correction"], row["nights_after"]) == (True, 3)
        assert "framework_version" not in row["environment_changes"]

    [alert] = add_night(release, 4, 1.25 * step_time_s)
    assert "+25.0% (worse, provisional)" in alert
    slower = [row for row in printed("changes", "--suite", "probed") if row["worse"]]
    assert {row["job"] for row in slower} == {"whole", "stopped", "by_hand"}
    with pytest.raises(BenchfleetError, match="the gate failed"):
        benchfleet(*GATE)
