"""The probe in real PyTorch. `make test-gpu` runs these on a GPU too.

Asking for a script's trial also checks that it ended with the same code and losses as without the probe.
"""

import math
from statistics import fmean

import pytest
from pytest import approx

from benchfleet.trial.probe.folder import step_series
from tests.quality.verdicts import codes
from tests.trial.probe.running import Runs

pytestmark = pytest.mark.heavy
MLP_FORWARD_FLOPS = 2 * 8 * (16 * 32 + 32 * 4)
# Forward and weights' gradients of both layers, and the second layer's gradient for its input.
MLP_FLOPS = 2 * MLP_FORWARD_FLOPS + 2 * 8 * 32 * 4


@pytest.fixture(scope="module")
def ran(tmp_path_factory, device):
    return Runs("torch_scripts.py", tmp_path_factory.mktemp("scripts"), device, ("train", "inference"))


def test_a_plain_loop_is_timed_without_its_warm_up(ran):
    trial, told = ran("plain")
    assert (trial.steps, trial.samples_per_step, trial.flops_per_step) == (30, 8, MLP_FLOPS)
    assert 0.01 < trial.step_time_p50_s <= trial.step_time_p99_s < 0.25
    assert (trial.throughput_method, trial.stopped_when_measured) == ("probe", False)
    assert (trial.loss, trial.framework_version[:2]) == (approx(told["losses"][-1]), "2.")
    assert (trial.compile_s, trial.recompilations, trial.paused_pct) == (0, 0, 0)
    assert "DataLoader" in trial.unmeasured["data_wait_pct"]
    assert "token ids" in trial.unmeasured["tokens_per_s"]


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("several_epochs", 80),
        ("forks", 12),
        ("fails", 6),
        ("traces", 9),
        ("scripts_a_gradient", 8),
        ("compiles_twice_and_builds_more_modules", 8),
        ("profiles", 12),
        ("counts_its_own_flops", 8),
    ],
)
def test_a_job_is_unharmed_whatever_it_forks_traces_or_profiles(ran, name, steps):
    trial, _ = ran(name)
    assert (trial.steps, trial.samples_per_step) == (steps, 8)


def test_a_pickled_model_loads_without_the_probe(ran):
    assert ran("pickles")[1]["names_probe"] is False


@pytest.mark.parametrize(("name", "steps"), [("endless", 6), ("optimiser_in_backward", 10)])
def test_an_endless_script_is_stopped_then_profiled_and_cleans_up(ran, name, steps):
    trial, told = ran(name)
    assert (trial.steps, trial.stopped_when_measured, trial.flops_per_step) == (steps, True, MLP_FLOPS)
    assert (len(told["losses"]), told["cleaned_up"], told["has_trace"]) == (steps + 3, True, True)
    assert trial.loss == approx(told["losses"][steps - 1])


def test_a_script_is_stopped_once_its_step_time_is_known(ran):
    trial, _ = ran("until_precise")
    assert (trial.stopped_when_measured, trial.steps >= 25, "steps_imprecise" in codes(trial)) == (
        True,
        True,
        False,
    )


def test_a_script_that_catches_the_exit_is_still_stopped_and_that_is_said(ran):
    trial, _ = ran("catches_everything")
    assert (trial.steps, "exit_forced" in codes(trial)) == (5, True)


def test_a_finally_block_takes_as_long_as_it_likes_and_only_then_are_idle_threads_ended(ran):
    trial, told = ran("cleans_up_slowly")
    assert (told["cleaned_up"], "exit_forced" in codes(trial)) == (True, True)


def test_the_jobs_profiler_comes_before_the_probes(ran):
    _, told = ran("profiles_later")
    assert (told["events"] > 0, told["has_trace"]) == (True, False)


@pytest.mark.parametrize(
    ("name", "samples", "flops"),
    [
        ("by_hand_with_accumulation", 24, 3 * MLP_FLOPS),
        ("by_hand_through_data", 8, MLP_FLOPS),
        ("by_hand_and_stopped", 8, MLP_FLOPS),
        ("adversarial", 8, 3 * MLP_FLOPS + 2 * 8 * (16 * 32 + 2 * 4 * 16)),
        ("optimiser_for_each_group", 8, MLP_FLOPS),
        ("optimiser_within_optimiser", 8, MLP_FLOPS),
        ("overflows", 8, MLP_FLOPS),
        ("goes_over_its_batch_again", 8, 3 * MLP_FLOPS),
    ],
)
def test_a_step_is_one_update_of_the_weights(ran, name, samples, flops):
    trial, _ = ran(name)
    assert (trial.steps, trial.samples_per_step, trial.flops_per_step) == (12, samples, flops)


def test_an_overflow_under_a_scaler_is_no_divergence(ran):
    trial, told = ran("overflows")
    assert sum(not math.isfinite(step.loss) for step in step_series(told["lines"].splitlines())) == 1
    assert "loss_diverged" not in codes(trial)


def test_a_job_that_trains_is_mislabelled_as_inference(ran):
    assert "mislabelled" in codes(ran("trains_and_evaluates")[0]) - codes(ran("infers")[0])


def test_a_loss_is_that_of_the_whole_step_without_its_scale(ran):
    trial, told = ran("overflows")
    assert trial.loss == approx(told["losses"][-1])
    trial, told = ran("goes_over_its_batch_again")
    assert trial.loss == approx(told["losses"][-1])
    trial, told = ran("by_hand_with_accumulation")
    assert trial.loss == approx(fmean(told["losses"][-3:]))


@pytest.mark.parametrize("name", ["many_steps", "overwrites_its_loss"])
def test_every_step_has_its_own_loss(ran, name):
    _, told = ran(name)
    assert [point.loss for point in step_series(told["lines"].splitlines())] == approx(told["losses"])


def test_waiting_for_a_loader_is_seen(ran):
    trial, _ = ran("slow_loader")
    assert trial.data_wait_pct / 100 * 8 / trial.throughput >= 0.029
    assert trial.data_wait_pct < 100


@pytest.mark.parametrize(
    ("name", "pause"),
    [
        ("evaluates", "evaluation"),
        ("evaluates_in_training_mode", "evaluation"),
        ("evaluates_with_gradients", "evaluation"),
        ("evaluates_a_copy", "evaluation"),
        ("pickles_its_weights", "checkpoint"),
        ("saves", "checkpoint"),
    ],
)
def test_a_pause_is_left_out_and_named(ran, name, pause):
    trial, _ = ran(name)
    assert (trial.samples_per_step, trial.flops_per_step, trial.step_time_p99_s < 0.3) == (8, MLP_FLOPS, True)
    assert pause in next(finding.evidence for finding in trial.findings if finding.code == "steps_paused")


@pytest.mark.parametrize("name", ["rollouts", "rollouts_in_evaluation_mode"])
def test_rollouts_are_part_of_training(ran, name):
    trial, told = ran(name)
    assert trial.throughput == approx(told["samples_per_s"], rel=0.25)
    # A step has a quarter of the rollouts, which are over 1 + 2 + 3 + 4 positions of 32 rows.
    assert trial.flops_per_step == approx(2 * 8 * 50 * (3 * 8 * 5 + 10 * 32 / 4), rel=0.1)


def test_recompiling_is_left_out_counted_and_named(ran):
    trial, told = ran("recompiles")
    assert (told["compilations"], trial.compile_s > 4 * 0.3, trial.step_time_p99_s < 0.3) == (4, True, True)
    assert (trial.recompilations, "recompiling" in codes(trial)) == (3, True)


def test_a_model_that_was_trained_before_the_real_one_is_left_out(ran):
    trial, _ = ran("two_models")
    assert (trial.samples_per_step, trial.flops_per_step) == (8, MLP_FLOPS)


def test_a_model_that_was_trained_earlier_can_be_a_frozen_part_of_the_next(ran):
    trial, _ = ran("linear_probe")
    assert (trial.steps, trial.samples_per_step) == (20, 8)
    assert trial.flops_per_step == 2 * 8 * 16 * (16 + 2 * 4)


def test_the_first_steps_flops_do_not_stand_for_a_model_that_changes_within(ran):
    flops = ran("unfreezes")[0].flops_per_step
    assert flops is None or flops == approx(MLP_FLOPS, rel=0.1)


def test_a_parents_steps_do_not_stand_for_those_of_a_child_that_it_forks(ran):
    assert "forked process" in ran("forks_to_train")[0].unmeasured["throughput"]


def test_a_leak_is_measured_and_named(ran, device):
    trial, _ = ran("leaks")
    growth = (
        trial.gpu_allocated_growth_bytes_per_step if device == "cuda" else trial.memory_growth_bytes_per_step
    )
    assert (growth, "memory_leak" in codes(trial)) == (approx(4 * 2**20, rel=0.1), True)
    assert "memory_leak" not in codes(ran("plain")[0])


@pytest.mark.parametrize(
    ("name", "samples", "tokens", "padding_pct"),
    [
        ("time_first", 20, 700, 0),
        ("time_first_in_parts", 20, 700, 0),
        ("batch_first", 35, 700, 0),
        ("positions_first", 20, 700, 0),
        ("two_looks_at_a_batch", 8, None, None),
        ("padding_on_the_left", 4, 30, 25),
        ("infers_with_an_ensemble", 8, None, None),
        ("decodes_by_itself", 3, 3, 0),
        ("recurrent_cell", 8, None, None),
        ("graphs_in_short_epochs", approx(10.5, rel=0.15), None, None),
        ("padding_without_a_mask", 4, 30, 25),
    ],
)
def test_a_batch_is_counted_right(ran, name, samples, tokens, padding_pct):
    trial, _ = ran(name)
    assert (trial.samples_per_step, trial.tokens_per_step, trial.padding_pct) == (
        samples,
        tokens,
        padding_pct,
    )


@pytest.mark.parametrize(
    ("name", "flops", "tolerance"),
    [
        ("recomputes", MLP_FLOPS, 0),
        ("depthwise", 2 * (2 * 25 * 6) * (2 * 3 + 3 * 9), 0),
        ("time_first", 6 * 700 * 4 * 16 * (8 + 16 + 16 + 16), 0),
        ("batch_first", 6 * 700 * 3 * 16 * (8 + 16), 0.02),  # The CPU needs no gradient for the first state.
        ("multi_scale", 3456 * fmean(side**2 for side in (16, 48, 32, 24)), 0.08),
        (
            "many_lengths",
            fmean(6 * 2 * n * (4 * 16**2 + 2 * 16 * 32 + 2 * 16 * n) for n in range(10, 111)),
            0.05,
        ),
    ],
)
def test_flops_are_those_that_the_model_needs_in_its_mean_step(ran, name, flops, tolerance):
    assert ran(name)[0].flops_per_step == approx(flops, rel=tolerance)


@pytest.mark.parametrize(
    ("name", "metric", "reason"),
    [
        ("custom_kernel", "flops_per_step", "mine::fused"),
        ("compiled_model", "mfu_pct", "stop_after_steps"),
        ("without_modules", "throughput", "State samples_per_step"),
        ("hostile_batch", "throughput", "The probe met a RuntimeError"),
    ],
)
def test_what_cannot_be_known_is_null_with_a_reason_and_the_steps_are_still_timed(ran, name, metric, reason):
    trial, _ = ran(name, may_fault=name == "hostile_batch")
    assert (getattr(trial, metric), trial.step_time_p50_s > 0) == (None, True)
    assert reason in trial.unmeasured[metric]


@pytest.mark.parametrize(
    ("name", "compiled_steps", "flops"),
    [
        ("compiled_model", 10, None),
        ("compiled_and_stopped", 9, MLP_FLOPS),
        ("compiled_function", 9, MLP_FLOPS),
        ("infers_compiled", 15, MLP_FORWARD_FLOPS),
    ],
)
def test_a_compiled_model_is_compiled_once_and_stays_so_while_it_is_measured(
    ran, name, compiled_steps, flops
):
    trial, told = ran(name)
    assert (told["compilations"], told["compiled_calls"]) == (1, compiled_steps)
    assert (trial.samples_per_step, trial.flops_per_step, trial.recompilations) == (8, flops, 0)


@pytest.mark.parametrize("name", ["compiled_optimiser", "compiled_step"])
def test_a_compiled_update_is_a_step(ran, name):
    trial, _ = ran(name)
    assert (trial.steps, trial.samples_per_step, trial.flops_per_step) == (6, 8, MLP_FLOPS)


def test_a_step_of_inference_is_a_call_of_the_largest_model_with_all_that_came_before_it(ran):
    trial, _ = ran("infers")
    assert (trial.steps, trial.samples_per_step) == (12, 8)
    assert trial.flops_per_step == MLP_FORWARD_FLOPS + 2 * 8 * 16 * 16


def test_an_ensemble_takes_one_step_together(ran):
    trial, _ = ran("infers_with_an_ensemble")
    assert (trial.steps, trial.flops_per_step) == (12, 3 * MLP_FORWARD_FLOPS)


def test_inference_in_several_threads_is_not_taken_for_one_threads(ran):
    assert "Several threads" in ran("infers_in_threads")[0].unmeasured["throughput"]


def test_a_job_that_only_infers_is_told_of_the_mode(ran):
    assert "`mode: inference`" in ran("only_infers")[0].unmeasured["throughput"]
