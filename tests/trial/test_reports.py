"""A figure is about training alone, in one unit, over work that was really done, and counted once."""

import os
import random
from itertools import accumulate
from statistics import median

import pytest
from pytest import approx

from benchfleet.clock import Clock
from benchfleet.schema.event import Event
from benchfleet.trial.figures.job_report import JobReport
from benchfleet.trial.listener import OutputListener
from benchfleet.trial.parsers.jsonl import JsonLines
from tests.quality.verdicts import codes
from tests.trial.replay import frames, replay

TRAIN, EVALUATE = {"phase": "train"}, {"phase": "evaluation"}


def printed(*lines, **options):
    return replay(lines=list(enumerate(lines, 1)), seconds=len(lines) + 1, **options)


@pytest.mark.parametrize("noise", [0, 0.05])
def test_the_median_of_many_reports_counts_each(noise):
    draw, progress = random.Random(0), JobReport()
    rates = [(1000 if step % 4 else 400) * draw.gauss(1, noise) for step in range(24_000)]
    for rate in rates:
        progress.add(Event(throughput=rate), None)
    assert progress.throughput(None).value == approx(median(rates), rel=1e-4)


def test_inference_after_training_is_left_out():
    lines = [
        TRAIN,
        {"samples": 100},
        {"phase": "inference"},
        {"samples": 900, "throughput_unit": "queries/s"},
    ]
    trial = replay(frames(5), lines=list(enumerate(lines, 1)), seconds=5)
    assert (trial.throughput, trial.throughput_unit, trial.samples) == (100, "samples/s", 100)
    assert trial.gpu_energy_per_sample_j == approx(2 * 250 / 100, rel=0.01)


@pytest.mark.parametrize("phase", ["evaluation", "inference"])
def test_a_final_figure_beside_training_does_not_replace_its_own(phase):
    training, other = ({"throughput": rate, "final": True} for rate in (100, 900))
    assert printed(TRAIN, training, {"phase": phase}, other).throughput == 100
    assert printed({"phase": phase}, other, TRAIN, training).throughput == 100
    assert printed(TRAIN, {"samples": 90}, {"phase": phase}, training).throughput == 100


def test_units_are_never_mixed():
    tokens, images = ({"throughput": n, "throughput_unit": u} for n, u in ((9000, "tok/s"), (90, "img/s")))
    mixed = printed(TRAIN, tokens, images)
    assert mixed.throughput is None
    assert "both tok/s and img/s" in mixed.unmeasured["throughput"]
    trial = printed(TRAIN, tokens, EVALUATE, images, TRAIN, {"throughput": 9000})
    assert (trial.throughput, trial.throughput_unit) == (9000, "tok/s")
    trial = printed(*[{"throughput": 9, "throughput_unit": "it/s"}] * 3, tokens | {"final": True})
    assert (trial.throughput, trial.throughput_unit, trial.throughput_outlier_ratio) == (9000, "tok/s", 1)


def test_a_fractional_epoch_belongs_to_its_whole_one():
    trial = printed(TRAIN, *({"epoch": epoch, "samples": 50, "loss": epoch} for epoch in (0.5, 1.0, 1.5)))
    assert (trial.samples, trial.throughput, codes(trial)) == (150, 50, set())
    assert [(epoch.epoch, epoch.loss) for epoch in trial.epochs] == [(0, 0.5), (1, 1.5)]


@pytest.mark.parametrize(
    "counts",
    [
        [100, 200, 300],
        [100, 200, 300, 100, 200, 300],
        [9100, 9200, 9300, 9400],
        list(accumulate([90, 20, 170, 40, 110, 300, 10, 80])),
    ],
    ids=["from the start", "in each epoch", "resumed", "uneven"],
)
def test_a_running_total_is_not_summed(counts):
    lines = list(enumerate([TRAIN, *({"samples": count} for count in counts)]))
    trial = replay(frames(), lines=lines)
    assert (trial.samples, trial.throughput, trial.gpu_energy_per_sample_j) == (None, None, None)
    assert (codes(trial), "running total" in trial.unmeasured["samples"]) == ({"running_total"}, True)


def counted(counts, steps=None, epochs=(None,)):
    reports = list(zip(counts, steps or [None] * len(counts), strict=True))
    lines = ({"epoch": epoch, "step": step, "samples": count} for epoch in epochs for count, step in reports)
    return [{key: value for key, value in line.items() if value is not None} for line in lines]


DOUBLING = [2**power for power in range(11)]
RAMP = [*range(32, 513, 32), *[512] * 9]
NAMED, UNNAMED = range(1, 6), [None] * 5
TOTALS = {
    "once an epoch": [{"epoch": n, "step": 100 * n, "samples": 3200 * n} for n in NAMED],
    "short last window": counted([3200, 6400, 7000], epochs=NAMED),
    "short last window, unnamed epochs": counted([3200, 6400, 7000], epochs=UNNAMED),
    "short last window, steps": counted([3200, 6400, 7000], [100, 200, 219], NAMED),
    "short first window": counted([32, 3232, 6432], epochs=NAMED),
    "short first window, unnamed epochs": counted([32, 3232, 6432], epochs=UNNAMED),
    "short first window, steps": counted([32, 3232, 6432], [0, 100, 200], UNNAMED),
    "twice an epoch": counted([3200, 5000], epochs=NAMED),
    "ever less often": counted([32 * step for step in DOUBLING], DOUBLING),
    "standing still for a while": counted([*RAMP, 544, 576]),
}


@pytest.mark.parametrize("lines", TOTALS.values(), ids=TOTALS)
def test_a_running_total_is_found_whatever_its_epochs_and_steps(lines):
    trial = printed(TRAIN, *lines)
    assert (trial.samples, codes(trial)) == (None, {"running_total"})


def test_reports_paced_by_time_are_summed():
    """As the built-in trainer prints them: one step first, then as many as fit in an interval."""
    draw = random.Random(0)
    for _ in range(300):
        progress, epoch_steps, step, window = JobReport(), draw.randint(2, 200), 0, 1
        for epoch in range(1, draw.randint(2, 12)):
            progress.add(Event(phase="train", epoch=epoch), None)
            while steps := min(window, epoch * epoch_steps - step):
                step, window = step + steps, draw.randint(window, min(2 * window, 80)) - (window > 60) * 20
                progress.add(Event(step=step, samples=32 * steps), None)
        doubt = progress.reporters.doubt(has_restarted=False, is_free_form=True, uses_rates=True)
        assert (progress.samples, progress.restart, doubt) == (32 * step, None, None)


@pytest.mark.parametrize(
    "lines",
    [
        [{"samples": count} for count in (1000, 1010, 1020)],
        [{"samples": count} for count in (32, 64, 32, 64, 32, 64, 32)],
        [{"samples": 32 * steps, "step": step} for steps, step in ((1, 1), (2, 3), (3, 6), (4, 10))],
        counted([32, *(32 * step for step in DOUBLING[:-1])], DOUBLING),
        counted(RAMP),
        counted([*RAMP, 100], range(1, len(RAMP) + 2)),
        counted([32, 3200], [0, 100], NAMED),
        counted([3200, 3200, 600], epochs=NAMED),
        counted([3200], [100], NAMED),
        [{"epoch": n, "samples": 3200 + n % 2} for n in range(12)],
    ],
    ids=[
        "scatter",
        "windows of one step or two",
        "ever longer windows",
        "doubling windows",
        "batch ramp",
        "batch ramp with steps",
        "first step of each epoch",
        "short last window",
        "same step in each epoch",
        "scatter between epochs",
    ],
)
def test_counts_that_vary_are_summed(lines):
    trial = printed(TRAIN, *lines)
    assert (trial.samples, codes(trial)) == (sum(line["samples"] for line in lines), set())


@pytest.mark.parametrize(
    ("key", "numbers", "found"),
    [
        ("epoch", (1, 2, 3, 2), {"job_restarted"}),
        ("step", (100, 200, 300, 200), {"job_restarted"}),
        ("step", (100, 200, 100, 200), set()),
        ("step", (7, 15, 22, 8, 15), set()),
        ("step", (1, 9, 17, 8, 16), set()),
    ],
)
def test_a_job_that_goes_back_has_restarted(key, numbers, found):
    assert codes(printed(TRAIN, *({key: number, "throughput": 5} for number in numbers))) == found


@pytest.mark.parametrize(
    ("good_lines", "bad", "is_biased"),
    [
        (3, {"throughput": "fast"}, True),
        (3, '{"throughput": 5, "lo', True),
        (60, {"throughput": "fast"}, False),
        (60, {"throughput": "fast", "final": True}, True),
        (3, {"accuracy": "90%"}, True),
        (3, {"throughput": 5, "step": "3/10"}, False),
    ],
)
def test_unreadable_lines_that_could_move_a_figure_are_suspect(good_lines, bad, is_biased):
    trial = printed(*[{"throughput": 5, "accuracy": 0.5}] * good_lines, bad)
    assert codes(trial) - {"unreadable_report"} == ({"work_unreadable"} if is_biased else set())


def test_a_bad_value_does_not_take_its_line_with_it():
    trial = printed(TRAIN, {"samples": 100, "loss": "n/a"}, {"samples": 100, "rank": 3, "restart": "yes"})
    assert (trial.samples, codes(trial)) == (200, {"unreadable_report"})


def test_a_target_met_outside_the_jobs_evaluations_is_suspect():
    assert codes(printed(TRAIN, {"accuracy": 0.9}, target=0.8)) == set()
    trial = printed(TRAIN, {"accuracy": 0.9}, EVALUATE, {"accuracy": 0.6}, target=0.8)
    assert codes(trial) == {"target_doubtful"}


@pytest.mark.parametrize(
    ("before", "found"),
    [
        ([TRAIN, {"samples": 100}], set()),
        ([TRAIN], set()),
        ([{"samples": 100}], set()),
        ([], {"target_doubtful"}),
        ([TRAIN | {"epoch": 5}, {"samples": 100}], {"target_doubtful"}),
    ],
)
def test_only_a_late_epoch_named_before_training_shows_a_resumed_job(before, found):
    trial = printed(*before, EVALUATE | {"epoch": 5}, {"accuracy": 0.9}, target=0.8)
    assert (trial.converged, codes(trial)) == (True, found)


@pytest.mark.parametrize(
    ("seconds", "paused_s", "found"),
    [(3, 1.5, {"suspended"}), (10, 0.8, set()), (30, 2.5, {"suspended"})],
)
def test_a_pause_is_weighed_against_the_jobs_length(seconds, paused_s, found):
    assert codes(replay(seconds=seconds, paused_s=paused_s)) == found


@pytest.mark.parametrize(("age_s", "samples"), [(0, 5), (3600, None)])
def test_a_file_that_an_earlier_job_left_is_not_read(tmp_path, age_s, samples):
    listener = OutputListener(JsonLines(), JobReport(), tmp_path, clock := Clock())
    (path := tmp_path / "report.jsonl").write_text('{"samples": 5}\n')
    os.utime(path, (clock.unix_s() - age_s,) * 2)
    listener.read_file(path)
    listener.close()
    assert (listener.progress.samples, listener.heard.unreadable_lines) == (samples, samples is None)
