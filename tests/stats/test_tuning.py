import math
from dataclasses import dataclass, field, replace
from itertools import cycle
from statistics import fmean

import pytest
from scipy.stats import ttest_1samp

from benchfleet.stats.sequential.tuning import BASELINE, Change, Run, TuningSearch
from benchmarks import tuning as replay

SPEEDUPS = ("tf32", "bf16", "fused_optimizer", "loader", "compile")


def names(setting):
    return {str(change) for change in setting}


@dataclass
class Bench:
    """`step_s` gives a setting's step time from its changes' names, or None where it crashes."""

    step_s: object
    breaks: object = lambda has: False
    in_pairs: object = None
    fields: object = lambda has: {}
    ran: list = field(default_factory=list)
    left_s = math.inf

    def run(self, setting, number):
        self.ran.append(has := names(setting))
        step_s = self.step_s(has)
        run = Run(step_s and -math.log(step_s), job_failed=step_s is None, available=SPEEDUPS)
        return replace(run, **self.fields(has))

    def pair(self, setting, number):
        step_s = (self.in_pairs or self.step_s)(names(setting))
        return Run(step_s and math.log(self.step_s(set()) / step_s), job_failed=step_s is None)

    def learning(self, setting):
        return self.breaks(names(setting)) or "within noise"


def searched(bench, *values):
    search = TuningSearch(bench, [Change(*value.split("=")) for value in values], ["loader"])
    search.run()
    return search


def test_it_finds_gains_that_show_only_together_and_keeps_no_idle_change():
    def step_s(has):
        return max(40 if "bf16" in has else 100, 30 if "loader" in has else 100)

    search = searched(Bench(step_s, fields=lambda has: {"suggested": ["loader"] * ("bf16" in has)}))
    assert names(search.recommended) == {"bf16", "loader"}
    search = searched(Bench(lambda has: 50 if {"a=1", "b=1"} <= has else 100), "a=1", "b=1", "c=1")
    assert names(search.recommended) == {"a=1", "b=1"}


def test_of_two_changes_that_do_one_job_it_keeps_the_better():
    for tf32, bf16, kept in ((60, 50, "bf16"), (50, 60, "tf32")):
        bench = Bench(lambda has, a=tf32, b=bf16: b if "bf16" in has else a if "tf32" in has else 100)
        assert names(searched(bench).recommended) == {kept}


@pytest.mark.parametrize("with_loader_s", [70, 100])
def test_it_finds_a_number_of_workers_that_loader_overrides(with_loader_s):
    def step_s(has):
        return with_loader_s if "loader" in has else 50 if "workers=4" in has else 100

    search = searched(Bench(step_s, fields=lambda has: {"suggested": ["loader"]}), "workers=4")
    assert names(search.recommended) == {"workers=4"}


def test_no_setting_wins_on_one_lucky_run():
    for seed in range(100):
        search = replay.searched(replay.made_up_grid(seed, noise=0.05), seed)
        assert all(len(search.runs[winner]) > 1 for winner in search.pairs), seed


def test_a_host_that_slows_after_the_baseline_does_not_hide_a_gain():
    def step_s(has):
        return (80 if "bf16" in has else 100) * (1.4 if len(bench.ran) > 1 else 1)

    bench = Bench(step_s)
    assert names(searched(bench).recommended) == {"bf16"}


def test_it_survives_two_changes_that_crash():
    search = searched(
        Bench(lambda has: None if has & {"bf16", "tf32"} else 100 - 20 * ("fused_optimizer" in has))
    )
    assert names(search.recommended) == {"fused_optimizer"}


def test_a_change_that_made_the_job_fail_is_not_run_again():
    searched(bench := Bench(lambda has: None if "bf16" in has else 100 - 20 * ("a=1" in has)), "a=1")
    assert sum("bf16" in has for has in bench.ran) == 1


def test_a_change_that_breaks_learning_gives_way_to_the_best_without_it():
    def step_s(has):
        return (30 if "bf16" in has else 60 if "tf32" in has else 100) / (1 + ("compile" in has))

    for verdict in ("differs", "unjudged"):
        search = searched(bench := Bench(step_s, lambda has, verdict=verdict: "bf16" in has and verdict))
        assert (names(search.recommended), names(search.left_out)) == ({"tf32", "compile"}, {"bf16"})
        assert not any({"bf16", "compile"} <= has for has in bench.ran)


def test_changes_that_break_learning_only_together_lose_the_riskier():
    bench = Bench(
        lambda has: 100 - 30 * len(has & {"bf16", "loader"}), lambda has: len(has) > 1 and "differs"
    )
    assert names(searched(bench).recommended) == {"loader"}


def test_a_winner_that_fails_its_confirmation_is_not_recommended():
    def step_s(has):
        return 100 - 30 * len(has & {"bf16", "tf32"})

    assert searched(Bench(step_s, in_pairs=lambda has: 97)).recommended is None
    crashing = Bench(step_s, in_pairs=lambda has: None if "bf16" in has else step_s(has))
    assert "bf16" not in names(searched(crashing).recommended)


@pytest.mark.parametrize(
    ("steps_s", "pairs", "is_recommended"),
    [([50, 50.5], 3, True), ([40, 50, 60], 6, True), ([60, 130], 15, False), ([96, 98], 3, False)],
)
def test_the_confirmation_takes_as_many_pairs_as_its_noise_needs(steps_s, pairs, is_recommended):
    in_turn = cycle(steps_s)
    search = searched(Bench(lambda has: 100 - 50 * ("bf16" in has), in_pairs=lambda has: next(in_turn)))
    [winner] = search.pairs
    assert (len(search.pairs[winner]), search.recommended == winner) == (pairs, is_recommended)
    expected = ttest_1samp(search.confirmed_gains(winner), 0).confidence_interval()
    assert search.interval(winner) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("steps_s", "pairs"), [([50, 50.5], 2), ([80, 90], 3)])
def test_with_no_time_left_two_pairs_decide_only_if_their_interval_shows_the_gain(steps_s, pairs):
    def in_pairs(has):
        bench.left_s = -1
        return next(in_turn)

    in_turn = cycle(steps_s)
    search = searched(bench := Bench(lambda has: 100 - 50 * ("bf16" in has), in_pairs=in_pairs))
    assert len(search.pairs[search.recommended]) == pairs


def test_values_that_keep_the_work_only_together_are_tried_together():
    def work(has):
        return {"other_work": math.log(2) * (("batch=64" in has) - ("accumulate=1" in has)) or None}

    bench = Bench(lambda has: 100 - 30 * ("batch=64" in has), fields=work)
    assert names(searched(bench, "batch=64", "accumulate=1").recommended) == {"batch=64", "accumulate=1"}


def test_the_diagnosis_says_what_is_worth_a_run():
    def diagnosis(has):
        return {"suggested": ["loader"], "mostly_waits": True}

    searched(waiting := Bench(lambda has: 100 - 50 * ("loader" in has), fields=diagnosis))
    assert "loader" in waiting.ran[1] and not any("compile" in has for has in waiting.ran)
    searched(busy := Bench(lambda has: 100))
    assert "loader" not in busy.ran[1] and {"compile"} in busy.ran


def test_the_diagnosis_of_a_first_run_that_was_disturbed_is_kept():
    def fields(has):
        return {"gain": None, "available": ["bf16"]} if len(bench.ran) == 1 else {}

    searched(bench := Bench(lambda has: 100 - 50 * ("bf16" in has), fields=fields))
    assert set().union(*bench.ran) == {"bf16"}


def test_a_baseline_that_crashes_ends_it():
    search = searched(bench := Bench(lambda has: None))
    assert (search.gain(BASELINE), len(bench.ran)) == (None, 1)


def test_with_no_real_gain_it_seldom_recommends():
    assert replay.false_recommendation_pct(200, noise=0.02) <= 5


def test_it_nears_the_best_of_a_grid_in_a_quarter_of_its_runs():
    grids = [replay.made_up_grid(seed, noise=0.02) for seed in range(1000, 1100)]
    found = replay.shortfalls(grids, lambda grid, seed: replay.searched(grid, seed, 24).ranked()[0])
    assert fmean(shortfall >= replay.NEAR_ENOUGH for shortfall in found) >= 0.9
