"""The probe in real Keras, on each of its backends."""

from importlib.util import find_spec
from statistics import fmean

import pytest
from pytest import approx

from tests.quality.verdicts import codes
from tests.trial.probe.running import compiling_once, probed, told_by

pytestmark = pytest.mark.heavy
FILE = "keras_scripts.py"
# Forward and weights' gradients of both layers, and the second layer's gradient for its input.
MLP_FLOPS = 2 * 8 * (2 * 16 * 32 + 3 * 32 * 4)
FLOPS = {
    **dict.fromkeys(("plain", "from_a_generator", "from_a_py_dataset", "from_tf_data"), MLP_FLOPS),
    **dict.fromkeys(("with_its_own_step", "several_steps_in_an_execution"), MLP_FLOPS),
    **dict.fromkeys(("accumulates", "accumulates_across_executions"), MLP_FLOPS),
    "attends": 2 * 16 * (2 * 3 * 8 * 8 + 3 * 2 * 2 * 8 + 3 * 8 * 2),
    "batch_by_batch": 2 * 8 * 3 * (10 * 6 * 5 + 8 * 3 * 5 * 4),
}
if not find_spec("tensorflow"):  # A machine for the GPU's tests may lack it.
    del FLOPS["from_tf_data"]
PARTIAL = "validates_and_has_a_partial_batch"


@pytest.fixture(scope="module", params=["jax", "torch", "tensorflow"])
def env(request, tmp_path_factory):
    return {"KERAS_BACKEND": request.param} | compiling_once(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, env):
    # Only the script that never ends takes this many steps.
    return probed(
        tmp_path_factory.mktemp("probe"), FILE, [*FLOPS, PARTIAL, "endless"], env, stop_after_steps=40
    )


@pytest.mark.parametrize("name", FLOPS)
def test_steps_samples_and_flops_are_exact_on_every_backend(runs, env, name):
    trial, _, told = runs[name]
    assert (trial.steps, trial.samples_per_step) == (told["steps"], 8)
    assert trial.tokens_per_step == told.get("tokens_per_step")
    if env["KERAS_BACKEND"] == "tensorflow" and "execution" in name:
        assert "steps_per_execution" in trial.unmeasured["flops_per_step"]
    else:
        assert trial.flops_per_step == FLOPS[name]


def test_each_step_has_its_own_batch_and_loss(runs):
    _, steps, told = runs[PARTIAL]
    assert [step.model.samples for step in steps] == (sizes := [8, 8, 8, 8, 8, 3]) * 2
    losses = [step.loss for step in steps]
    assert [fmean(losses[:6], sizes), fmean(losses[6:], sizes)] == approx(told["losses"])
    _, steps, told = runs["batch_by_batch"]
    assert [step.loss for step in steps] == told["losses"]


def test_a_steps_loss_is_the_mean_over_its_micro_batches(runs):
    for name in ("accumulates", "accumulates_across_executions"):
        _, steps, told = runs[name]
        losses, half = [step.loss for step in steps], len(steps) // 2
        assert [fmean(losses[:half]), fmean(losses[half:])] == approx(told["losses"], rel=1e-5)


def test_what_lies_between_epochs_is_a_pause(runs, env):
    # The first time, JAX also compiles there.
    between = {"plain": 13, PARTIAL: 7}
    pauses = [runs[name].steps[number - 1].pause for name, number in between.items()]
    assert pauses == (["compiling"] * 2 if env["KERAS_BACKEND"] == "jax" else ["checkpoint", "evaluation"])
    assert [step.pause for step in runs["endless"].steps[6:12]] == ["epoch start", None, None] * 2


def test_the_job_learns_the_same_as_without_the_probe(runs, env):
    for name, told in told_by(FILE, [PARTIAL, "several_steps_in_an_execution"], env).items():
        assert runs[name].told["losses"] == told["losses"]


def test_a_stopped_script_still_has_its_weights(runs):
    trial, _, told = runs["endless"]
    assert (trial.steps, trial.stopped_when_measured, told["saved"]) == (40, True, [16, 32])


def test_in_inference_a_step_is_a_batch_or_a_call(tmp_path, env):
    runs = probed(tmp_path, FILE, ["predicts", "calls_its_model", "fits_and_validates"], env, "inference")
    assert "mislabelled" in codes(runs.pop("fits_and_validates").trial) - codes(runs["predicts"].trial)
    assert [(run.trial.steps, run.trial.samples_per_step) for run in runs.values()] == [(12, 8)] * 2
    assert runs["predicts"].trial.flops_per_step == 2 * 8 * (16 * 32 + 32 * 4)
