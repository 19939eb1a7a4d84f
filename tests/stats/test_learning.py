"""The comparison of learning from losses alone, as any job can report them."""

import math
import random

import pytest

from benchfleet.schema.event import Event
from benchfleet.schema.learning import LearningRecord
from benchfleet.stats.learning import compare_learning, why_blown_up
from benchfleet.trial.figures.job_report import JobReport

CURVE = [4.87654 * 0.93**step for step in range(10)]
STEPS = list(range(1, 11))


def run(losses=CURVE, steps=STEPS):
    return LearningRecord(source="report", losses=losses, steps=steps)


def times(factor, start=0, losses=CURVE):
    return [loss * (factor if index >= start else 1) for index, loss in enumerate(losses)]


@pytest.mark.parametrize(
    ("baseline", "other", "verdict", "evidence"),
    [
        (run(), run(), "identical", "10 losses"),
        (run(), run(times(1.002)), "within noise", "within 0.2%"),
        (run(), run(times(1.03, start=3)), "differs", "from step 4, the loss at step 4 is 4.0402 for 3.9225"),
        (run(), run(times(0.72)), "differs", "from step 1"),
        (run(), run([*CURVE[:5], None, *CURVE[6:]]), "differs", "step 6 is not finite"),
        # Rounding has had longer to grow.
        (run(steps=[*range(20, 201, 20)]), run(times(1.02), [*range(20, 201, 20)]), "within noise", ""),
        (run(steps=[*range(500, 5001, 500)]), run(times(1.1), [*range(500, 5001, 500)]), "unjudged", "25%"),
        (run(steps=[*range(5001, 5011)]), run(times(1.03), [*range(5001, 5011)]), "differs", "step 5001"),
        (run([2.345], None), run([2.391], None), "unjudged", "report the loss of each step"),
        (run([2.345], None), run([4.1], None), "differs", "the loss is 4.1 for 2.345"),
        # The last printed digit, and the last bit of bf16.
        (run([0.512, 0.014], [1, 2]), run([0.514, 0.015], [1, 2]), "within noise", ""),
        (run([4.09375, 4.03125], [1, 2]), run([4.125, 4.03125], [1, 2]), "within noise", ""),
        (run(), run(steps=[*range(11, 21)]), "unjudged", "no early step"),
        (run([None] * 10), run([None] * 10), "unjudged", "finite loss"),
    ],
)
def test_seeded_runs(baseline, other, verdict, evidence):
    comparison = compare_learning([baseline] * 3, [other] * 3)
    assert comparison.verdict == verdict and evidence in comparison.reason, comparison.reason


def test_a_loss_that_is_not_finite_differs_from_a_single_run():
    comparison = compare_learning([run()], [run([*CURVE[:5], *[None] * 5])])
    assert comparison.verdict == "differs" and comparison.reason.startswith("from step 6, the loss at step 6")


@pytest.mark.parametrize("noise", [0.001, 0.02, 0.2])
def test_runs_with_no_seed_do_not_differ_by_chance(noise):
    chance = random.Random(0)

    def five_runs():
        levels = (chance.gauss(1, noise) for _ in range(5))  # As from other initial weights.
        return [run([level * loss * chance.gauss(1, noise) for loss in CURVE]) for level in levels]

    verdicts = {compare_learning(five_runs(), five_runs()).verdict for _ in range(200)}
    assert "differs" not in verdicts and ("unjudged" in verdicts) == (noise > 0.01)


@pytest.mark.parametrize(
    ("baseline", "curve", "step"),
    [
        ([{1: 7, 8: 11, 16: 12}], {1: 7, 8: 11, 16: 100}, 16),
        ([{1: 7, 8: 11, 16: 12}], {1: 7, 8: 11, 16: 20}, None),
        ([{1: 7, 8: 11}, {1: 7, 8: 90}], {1: 7, 8: 100}, None),  # The baseline does so too at times.
        ([{1: 7, 8: 11}], {1: 7, 8: 11, 16: 100}, None),  # It may, had it run as far.
        ([{1: 4, 8: 3}], {1: 16, 8: 12}, None),
        ([{1: -5, 8: -9}], {1: -5, 8: -4}, None),
        ([{1: -5, 8: -9}], {1: -5, 8: 3}, 8),
        ([{}], {1: 1, 8: 9}, None),
    ],
)
def test_a_loss_blows_up_if_it_rises_far_above_the_baselines(baseline, curve, step):
    why = why_blown_up(baseline, curve)
    assert (
        why is None if step is None else why.startswith(f"from step {step} its loss is about {curve[step]},")
    )


def test_a_jobs_early_losses_are_its_first_of_training_averaged_over_its_ranks():
    report = JobReport()
    report.add(Event(phase="evaluation", loss=9.0, step=0), 0)
    for epoch in (1, 2):
        for step in range(1, 13):
            for rank in (0, 1):
                loss = math.nan if step == 2 else 100 * epoch + step + rank
                report.add(Event(phase="train", epoch=epoch, step=step, loss=loss, rank=str(rank)), step)
    assert report.early_losses.record() == run([101.5, None, *(step + 100.5 for step in range(3, 11))])
