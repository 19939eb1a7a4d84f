"""A correction of benchfleet's own method is never the user's regression, and hides none of theirs."""

import random
from dataclasses import replace

import pytest

from benchfleet.results.analysis import analyse
from benchfleet.results.decisions import accept
from benchfleet.results.filters import Filter
from benchfleet.results.results import Results
from benchfleet.schema.corrections import (
    CORRECTIONS,
    corrections_after_deriving,
    corrections_of_new_trial,
    traits_of,
)
from benchfleet.schema.measurement import Declaration
from benchfleet.schema.metrics import METRICS, SHARES
from benchfleet.settings import SHIPPED
from benchfleet.stats.history.changes import find_suspects
from benchfleet.store.decisions import MarkedChanges, decide
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import load
from benchmarks import corrections
from tests.results.judging import gate
from tests.store.warehouse.trials import trial

on_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
PROBED = corrections_of_new_trial(traits_of("jsonl", []))
STOPPED = corrections_of_new_trial(traits_of("jsonl", ["stop_within_pct"]))


class Nights:
    """A job that runs night after night, three times on each host."""

    def __init__(self, warehouse, store):
        self.results, self.count, self._noise = Results.of(warehouse, store), 0, random.Random(0)

    def run(self, throughputs, hosts="a", **fields):
        """Returns the alerts."""
        fields = {"throughput_unit": "samples/s"} | fields
        trials = [
            trial(night, n, host, throughput=level and level * self._noise.gauss(1, 0.004), **fields)
            for night, level in enumerate(throughputs, self.count)
            for host in hosts
            for n in (1, 2, 3)
        ]
        self.count += len(throughputs)
        load(self.results.warehouse, trials)
        return analyse(self.results.warehouse, self.results.store, lambda _: None)

    def changes(self):
        return self.results.select(Filter()).changes()

    def open_regressions(self):
        """The shipped query and the pages must agree."""
        found = self.results.sql((SHIPPED / "include/sql/open_regressions.sql").read_text())
        assert set(found["change_id"]) == {row.change_id for row in self.changes() if row.state == "open"}
        return found["change_pct"].round().tolist()

    def suspects(self):
        trials = self.results.select(Filter()).histories
        return find_suspects(trials, f"nightly-{self.count - 1}", ["throughput"], 2)


@pytest.fixture
def nights(warehouse, settings):
    return Nights(warehouse, Store.of(settings))


def test_corrections_name_real_metrics_and_apply_to_their_own_jobs():
    assert {name for one in CORRECTIONS for name in one.metrics} <= {*METRICS, *SHARES}
    assert corrections_of_new_trial(traits_of("keras", None)) == "peaks_2,terminal_2,verdicts_2"
    assert corrections_of_new_trial(traits_of("megatron", None)) == "parsers_2,peaks_2,terminal_2,verdicts_2"
    assert PROBED == "peaks_2,probe_log_2,probe_rates_2,terminal_2,verdicts_2"
    assert corrections_after_deriving(None, traits_of(None, ["stop_within_pct"])) == "peaks_2,probe_rates_2"
    assert corrections_after_deriving(STOPPED, traits_of(None, ["stop_within_pct"])) == STOPPED


@on_sqlite
@pytest.mark.parametrize("level", [50, 200])
def test_a_step_at_a_correction_is_listed_as_ours_on_every_night_after_it(nights, level):
    nights.run([100] * 8)
    for _ in range(4):
        assert nights.run([level], corrections=PROBED, framework_version="2.11") == []
        assert gate(nights.results).passes()
        assert (nights.open_regressions(), nights.suspects()) == ([], [])
        [ours] = nights.changes()
        assert (ours.is_correction, ours.accepted, ours.worse) == (True, True, None)
        assert (ours.before, ours.after) == pytest.approx((100, level), rel=0.01)
        [cause] = ours.environment_changes
        assert cause.startswith("benchfleet's own method (the probe sees steps")


@on_sqlite
def test_a_correction_that_moves_nothing_is_not_listed(nights):
    nights.run([100] * 8)
    nights.run([100] * 8, corrections=PROBED)
    assert nights.changes() == []


@on_sqlite
@pytest.mark.parametrize("nights_between", [1, 2, 7])
def test_a_later_slowdown_alerts_at_once_and_stays_open(nights, nights_between):
    nights.run([100] * 8)
    nights.run([200] * nights_between, corrections=PROBED)
    [alert] = nights.run([180], corrections=PROBED)
    assert "(worse, provisional)" in alert
    assert len(nights.suspects()) == 1
    for _ in range(6):
        assert nights.run([180], corrections=PROBED) == []
        assert nights.open_regressions() == [-10]
    assert len(gate(nights.results).failures) == 1


@on_sqlite
def test_a_slow_first_night_after_a_correction_is_a_spike(nights):
    nights.run([100] * 8)
    assert nights.run([150, 200, 200, 200], corrections=PROBED) == []
    assert [row.is_correction for row in nights.changes()] == [True]


@on_sqlite
def test_a_slowdown_on_the_night_before_an_upgrade_that_moves_nothing_still_stands(nights):
    assert len(nights.run([100] * 8 + [80])) == 1
    assert nights.run([80] * 4, corrections=PROBED) == []
    assert nights.open_regressions() == [-20]


@on_sqlite
def test_an_earlier_regression_stays_open_with_its_figures_until_it_is_fixed(nights):
    nights.run([100] * 8 + [90] * 5)
    [before] = nights.changes()
    assert nights.run([180] * 5, corrections=PROBED) == []
    after, _ = nights.changes()
    assert (after.change_id, nights.open_regressions()) == (before.change_id, [-10])
    assert (after.before, after.after) == pytest.approx((before.before, before.after))
    assert f"It stands at {before.change_pct:+.1f}%" in gate(nights.results).failures[0]
    nights.run([184] * 8, corrections=PROBED)
    assert len(gate(nights.results).failures) == 1, "184 is 92 by the earlier method"
    nights.run([200] * 5, corrections=PROBED)
    assert (gate(nights.results).passes(), nights.open_regressions()) == (True, [])


@on_sqlite
def test_an_accepted_level_holds_across_a_correction(nights):
    nights.run([100] * 8 + [90] * 5)
    accept(nights.results.select(Filter()), [nights.changes()[0].change_id], None)
    assert nights.run([45] * 3, corrections=PROBED) == []
    assert gate(nights.results).passes()


@on_sqlite
@pytest.mark.parametrize(
    ("level", "fields", "metric"),
    [
        (100, {"corrections": PROBED, "duration_s": 120}, "duration_s"),
        (80, {"corrections": corrections_of_new_trial(traits_of("jsonl", None))}, "throughput"),
    ],
)
def test_what_no_correction_moves_is_judged_across_the_upgrade(nights, level, fields, metric):
    nights.run([100] * 8)
    assert len(nights.run([level], **fields)) == 1
    assert [(row.metric, row.worse) for row in nights.changes()] == [(metric, True)]


@on_sqlite
def test_the_first_host_to_be_upgraded_is_not_sick_until_it_slows(nights):
    def run(level, count):
        alerts = nights.run([100] * count, "bcde")
        nights.count -= count
        return alerts + nights.run([level] * count, "a", corrections=PROBED)

    nights.run([100] * 8, "abcde")
    assert run(50, 8) == []
    assert sorted(nights.results.vet()["outcome"]) == ["normal"] * 4 + ["unjudged"]
    run(45, 8)
    assert nights.results.sick_hosts()["host"].tolist() == ["a"]


@on_sqlite
def test_a_job_that_the_probe_now_sees_and_stops_keeps_its_history_and_its_gate(nights):
    nights.run([20] * 8, throughput_unit="steps/s", stopped_when_measured=False, converged=True)
    seen = {
        "corrections": STOPPED,
        "stopped_when_measured": True,
        "step_time_p50_s": 0.05,
        "converged": False,
    }
    for _ in range(4):
        assert nights.run([160], **seen) == []
        assert gate(nights.results).passes()
    [ours] = nights.changes()
    assert (ours.unit, ours.environment_changes[1]) == (None, "unit: steps/s -> samples/s")
    assert len(nights.run([140], **seen)) == 1
    assert nights.changes()[1].unit == "samples/s"
    assert len(gate(nights.results).failures) == 1


@on_sqlite
def test_a_figure_that_the_upgrade_begins_to_measure_does_not_hold_up_the_gate(nights):
    nights.run([None] * 8, corrections=corrections_after_deriving(None, traits_of(None, None)))
    nights.run([100], corrections=corrections_of_new_trial(traits_of("lightning", None)))
    assert gate(nights.results).passes()
    assert not gate(nights.results, ["throughput"]).passes()


@on_sqlite
def test_an_accepted_change_stays_so_when_its_metric_becomes_a_column(nights):
    declared = {"compile_s": Declaration(better="lower")}
    for compile_s in (10, 20):
        nights.run([100] * 6, metrics={"compile_s": compile_s}, declared_metrics=declared)
    [change] = nights.changes()
    record = MarkedChanges.now([replace(change.mark, metric="compile_s")], None)
    decide(nights.results.warehouse, nights.results.store, "accepted", {"earlier": record})
    assert [(row.metric, row.accepted) for row in nights.changes()] == [("metrics.compile_s", True)]


@on_sqlite
def test_a_rebuild_that_can_derive_only_some_trials_again_changes_nothing(nights):
    derived = corrections_after_deriving(None, traits_of(None, []))
    nights.run([100] * 6)
    nights.run([70] * 3, corrections=derived)
    nights.run([100])
    nights.run([70] * 3, corrections=derived)
    load(
        nights.results.warehouse, [trial(12, n, throughput=100, throughput_unit="samples/s") for n in (1, 2)]
    )
    assert nights.run([140], corrections=PROBED) == []
    assert [round(row.change_pct, -1) for row in nights.changes() if row.is_correction] == [-30, 40, -30, 100]
    assert gate(nights.results).passes()


@pytest.mark.parametrize(("on_pool", "count"), [(False, 50), (True, 4)])
def test_noisy_histories_alert_only_on_what_follows_the_correction(on_pool, count):
    no_upgrade, doubled, _, *slower = corrections.rates_pct(3, count, on_pool).values()
    assert (no_upgrade, doubled, slower) == (0, 0, [100, 100])
