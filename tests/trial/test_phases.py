import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from tests.fakes.gpus import FIRST_UNIX_S
from tests.quality.verdicts import codes, validated
from tests.trial.replay import frames, replay

TRAINING = [
    (1, {"phase": "warmup"}),
    (3, {"samples": 10}),
    (3, {"phase": "train", "epoch": 1}),
    (5, {"samples": 2000, "loss": 2.0}),
    (5, {"phase": "evaluation"}),
    (6, {"samples": 77, "accuracy": 0.5}),
    (6, {"phase": "train", "epoch": 2}),
    (8, {"samples": 2000, "loss": 1.0}),
    (8, {"phase": "evaluation"}),
    (9, {"accuracy": 0.8}),
    (9, {"phase": "teardown"}),
]


def test_each_phase_and_epoch_gets_its_own_time_and_energy():
    trial = replay(frames(power_w=lambda t_s: 500 if 3 <= t_s < 5 or 6 <= t_s < 8 else 100), lines=TRAINING)
    assert [phase.duration_s for phase in trial.phases] == [1, 2, 2, 1, 2, 1, 1]
    assert [p.gpu_energy_j for p in trial.phases] == approx([100, 200, 1000, 100, 1000, 100, 100], abs=15)
    assert [(e.epoch, e.duration_s, e.samples, e.loss, e.accuracy) for e in trial.epochs] == [
        (1, 2, 2000, 2.0, 0.5),
        (2, 2, 2000, 1.0, 0.8),
    ]
    assert (trial.throughput, trial.samples) == (1000, 4000)
    assert trial.gpu_energy_per_sample_j == approx(0.5, rel=0.02)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.floats(0, 3), st.sampled_from(["setup", "warmup", "train"])), min_size=1))
def test_phases_sum_to_the_total(marks):
    lines = [(3, {"phase": phase, "monotonic_s": at_s}) for at_s, phase in marks]
    trial = replay(frames(3, power_w=lambda t_s: 100 + 400 * (t_s % 1 < 0.5)), seconds=3, lines=lines)
    assert sum(phase.duration_s for phase in trial.phases) == approx(3)
    assert sum(phase.gpu_energy_j for phase in trial.phases) == approx(trial.gpu_energy_j)
    assert all(phase.duration_s >= 0 and phase.gpu_energy_j >= 0 for phase in trial.phases)


@pytest.mark.parametrize(("key", "origin_s"), [("monotonic_s", 0), ("time", FIRST_UNIX_S)])
def test_buffered_lines_are_placed_by_their_own_times(key, origin_s):
    timed = [(10, line | {key: origin_s + at_s}) for at_s, line in TRAINING]
    trial = replay(lines=[(10, {"framework_version": "2.1"}), *timed])
    assert [phase.duration_s for phase in trial.phases] == [1, 2, 2, 1, 2, 1, 1]
    assert (trial.throughput, codes(trial)) == (1000, set())


@pytest.mark.parametrize("first", [[], [(1, {"phase": "setup"})]])
def test_buffered_lines_without_times_give_no_figures(first):
    trial = replay(lines=[*first, *((10 - 1e-3 + at_s / 1e5, line) for at_s, line in TRAINING)], target=0.7)
    assert (trial.phases, trial.throughput, trial.time_to_target_s) == ([], None, None)
    assert codes(trial) == {"phases_unplaced"}


@pytest.mark.parametrize("rest", [[], [(5, {"throughput": 7})]])
def test_phases_named_in_quick_succession_are_no_burst(rest):
    trial = replay(lines=[(1, {"phase": "warmup"}), (1.001, {"phase": "train"}), *rest])
    assert (trial.phases[-1].duration_s, codes(trial)) == (approx(8.999), set())


def test_a_step_of_the_wall_clock_moves_nothing():
    def step(clock):
        clock.wall_step_s = -3600 * (clock.now_s > 4)

    lines = [(t_s + 0.5, line | {"time": FIRST_UNIX_S + t_s - 3600 * (t_s > 4)}) for t_s, line in TRAINING]
    trial = replay(lines=lines, each_step=step)
    assert [phase.duration_s for phase in trial.phases] == [1, 2, 2, 1, 2, 1, 1]


def test_the_phase_on_every_report():
    lines = [(t_s, {"phase": "warmup", "samples": 10}) for t_s in (1, 2)]
    lines += [(t_s, {"phase": "train", "epoch": 1 + (t_s > 6), "samples": 100}) for t_s in range(3, 11)]
    trial = replay(frames(), lines=lines)
    assert [(epoch.duration_s, epoch.samples) for epoch in trial.epochs] == [(4, 400), (4, 400)]
    assert (trial.throughput, trial.gpu_energy_per_sample_j) == (100, approx(2.5, rel=0.01))


def test_one_line_at_the_end_of_each_epoch():
    lines = [(4 + 2 * epoch, {"phase": "train", "epoch": epoch, "samples": 200}) for epoch in (1, 2, 3)]
    trial = replay(frames(), lines=lines)
    assert [epoch.duration_s for epoch in trial.epochs] == [None, 2, 2]
    assert (trial.throughput, trial.gpu_energy_per_sample_j) == (100, approx(2.5, rel=0.01))


def test_a_phase_that_runs_through_epochs_is_not_the_first_epochs_time():
    reports = [(3 * epoch, {"epoch": epoch, "samples": 300, "loss": 1}) for epoch in (1, 2, 3)]
    trial = replay(lines=[(0, {"phase": "train", "epoch": 1}), *reports])
    assert ([epoch.duration_s for epoch in trial.epochs], trial.throughput) == ([None] * 3, 100)


@pytest.mark.parametrize(
    ("lines", "throughput", "method"),
    [
        ([{"epoch": n, "throughput": rate} for n, rate in enumerate((5, 100, 102))], 100, "reported_median"),
        ([{"phase": "warmup"}, {"throughput": 5}, {"phase": "train"}, {"throughput": 90}], 90, "reported"),
        ([{"throughput": 100}, {"throughput": 95, "final": True}], 95, "reported"),
        ([{"samples": 300}, '{"samples": 100}{"samples": 100}'], 200, "samples_over_time"),
        ([{"phase": "warmup"}, {"samples": 5, "throughput": 5}], None, None),
        (["{not json}", '{"level": "info"}', '{"throughput": NaN}'], None, None),
    ],
)
def test_how_throughput_is_chosen(lines, throughput, method):
    trial = replay(lines=list(enumerate(lines)))
    assert (trial.throughput, trial.throughput_method, codes(trial)) == (throughput, method, set())


@pytest.mark.parametrize("final", [False, True])
def test_an_absurd_throughput_is_suspect(final):
    lines = [{"throughput": rate} for rate in (990, 1000, 1010)] + [{"throughput": 4e10, "final": final}]
    trial = validated(replay(lines=list(enumerate(lines))))
    assert (codes(trial), trial.verdict) == ({"throughput_outlier"}, "suspect")


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ({"loss": "high"}, {"unreadable_report"}),
        ({"phase": "validation"}, {"unreadable_report", "work_unreadable"}),
        ({"samples": -5}, {"unreadable_report", "work_unreadable"}),
        ('{"samples": 5, "lo', {"unreadable_report", "work_unreadable"}),
        ('{"loss": NaN}', {"loss_diverged"}),
    ],
)
def test_a_bad_report_is_a_finding(line, found):
    assert codes(replay(lines=[*TRAINING, (10, line)])) == found


@pytest.mark.parametrize(
    ("target", "last", "found"), [(0.75, 76, {"target_doubtful"}), (75, 76, set()), (0.75, 1.2, set())]
)
def test_a_percentage_does_not_meet_a_target_that_is_a_fraction(target, last, found):
    assert codes(replay(lines=[(1, {"accuracy": last / 8}), (9, {"accuracy": last})], target=target)) == found


@pytest.mark.parametrize(
    ("target", "before", "after", "converged", "seconds"),
    [
        (0.5, [], [], True, 6),
        (0.7, [(0.5, {"clock": "start"})], [], True, 8.5),
        (0.9, [], [(10, '{"accuracy": Infinity}')], False, None),
        (None, [(1, {"clock": "start"})], [(9.5, {"clock": "stop", "converged": True})], True, 8.5),
        (None, [], [(10, {"converged": False})], False, None),
        (None, [], [], None, None),
    ],
)
def test_time_and_energy_to_a_target(target, before, after, converged, seconds):
    trial = replay(frames(), lines=[*before, *TRAINING, *after], target=target)
    assert (trial.converged, trial.time_to_target_s) == (converged, seconds)
    assert trial.gpu_energy_to_target_j == (seconds and approx(250 * seconds, rel=0.01))
