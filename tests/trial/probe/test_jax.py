"""The probe in real JAX."""

import pytest
from pytest import approx

from tests.trial.probe.running import compiling_once, probed, told_by

pytestmark = pytest.mark.heavy
FILE = "jax_scripts.py"
# Forward and weights' gradients of three layers, and the gradients for the inputs of the last two.
MLP_FLOPS = 2 * 8 * (2 * 16 * 8 + 3 * 8 * 4 + 3 * 4 * 4)
OF_THE_MLP = (
    "plain",
    "donates_all_that_it_returns",
    "updates_in_place",
    "compiled_ahead",
    "updates_apart",
    "recomputes",
    "maps_over_samples",
    "picks_its_batch",
    "with_pmap",
    "sharded",
    "scans_steps",
    "scans_steps_without_jit",
    "accumulates",
    "never_updates",
    "evaluates_with_the_same_function",
    "uses_the_whole_interface",
)
FLOPS = {
    **dict.fromkeys(OF_THE_MLP, MLP_FLOPS),
    # The judge's own turn, the maker's two layers, and the way through the judge and back.
    "adversarial": MLP_FLOPS + 2 * 8 * 5 * 16 * 5 + 2 * 8 * 2 * (16 * 8 + 8 * 4 + 4 * 4),
    # The adapter needs no gradient for its input, and the frozen words none for themselves.
    "language_model": 2 * 80 * (2 * 16 * 16 + 3 * 2 * 10 * 16 + 2 * 16 * 100),
    "recurrent_and_time_first": 2 * 5 * 8 * (3 * 4 * 4 + 2 * 6 * 4),
    "convolves": 2 * 8 * (2 * 7 * 7 * 4 * 27 + 3 * 3 * 3 * 5 * 36),
    "never_waits": 2 * 8 * 350 * 700 * 700,
}
UNKNOWN = {
    "without_jit": ("flops_per_step", "outside `jax.jit`"),
    "draws_its_batch": ("samples_per_step", "State samples_per_step"),
    "loops_as_long_as_needed": ("flops_per_step", "loop whose length"),
}
ACCUMULATING = ("accumulates_call_by_call", "accumulates_unevenly_without_jit")
# The pause of the steps that follow the calls without gradients, and those calls' samples that are training.
ALTERNATING = {
    "learns_from_large_rollouts": (None, 4 * 32),
    "acts_on_a_few_samples": ("generating", 4 * 2),
    "evaluates_first": ("evaluation", 0),
}
COMPARED = ("plain", "donates_all_that_it_returns", "updates_apart", "with_pmap", "uses_the_whole_interface")


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    two_devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    return two_devices | compiling_once(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, env):
    return probed(
        tmp_path_factory.mktemp("probe"), FILE, [*FLOPS, *UNKNOWN, *ACCUMULATING, *ALTERNATING], env
    )


@pytest.mark.parametrize("name", FLOPS)
def test_steps_samples_and_flops_are_exact(runs, name):
    trial, steps, told = runs[name]
    assert (trial.steps, steps[-1].number) == (told["steps"], told["steps"])
    assert (trial.samples_per_step, trial.flops_per_step) == (told["samples_per_step"], FLOPS[name])
    assert trial.tokens_per_step == told.get("tokens_per_step")


@pytest.mark.parametrize("name", [*OF_THE_MLP, "language_model", "without_jit"])
def test_each_steps_loss_is_the_one_that_it_returned(runs, name):
    _, steps, told = runs[name]
    assert [step.loss for step in steps if step.loss is not None] == approx(told["losses"])


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_cannot_be_known_is_null_with_a_reason_and_the_rest_is_measured(runs, name):
    (trial, _, told), (metric, reason) = runs[name], UNKNOWN[name]
    assert getattr(trial, metric) is None and reason in trial.unmeasured[metric]
    assert trial.steps == told["steps"]
    assert trial.samples_per_step == 8 or trial.flops_per_step == MLP_FLOPS


def test_the_job_traces_computes_and_sees_the_same_as_without_the_probe(runs, env):
    for name, told in told_by(FILE, COMPARED, env).items():
        assert runs[name].told | {"step_s": 0} == told | {"step_s": 0}


def test_evaluation_and_compiling_are_named(runs):
    trial, steps, _ = runs["evaluates_with_the_same_function"]
    pauses = {step.number: step.pause for step in steps if step.pause}
    assert pauses == {1: "compiling", 5: "evaluation", 9: "evaluation"}
    assert (trial.compile_s > 0, trial.recompilations, trial.framework_version[:2]) == (True, 0, "0.")


@pytest.mark.parametrize("name", ACCUMULATING)
def test_the_calls_between_two_updates_are_one_step(runs, name):
    trial, steps, told = runs[name]
    samples = [step.model.samples for step in steps]
    assert (trial.steps, sum(samples)) == (told["steps"], sum(told["samples"]))
    assert samples[2:] == told["samples"][2:]
    assert [step.loss for step in steps[1:]] == approx(told["losses"][1:])
    if name == "accumulates_call_by_call":
        assert (trial.samples_per_step, trial.flops_per_step) == (8, MLP_FLOPS)


def test_a_script_that_never_updates_is_still_stopped(tmp_path, env):
    (run,) = probed(tmp_path, FILE, ["never_updates_or_ends"], env, stop_after_steps=6).values()
    assert (run.trial.steps, run.trial.stopped_when_measured, run.trial.samples_per_step) == (6, True, 8)


@pytest.mark.parametrize("name", ALTERNATING)
def test_rollouts_are_part_of_training_and_evaluation_is_not(runs, name):
    (trial, steps, _), (pause, samples) = runs[name], ALTERNATING[name]
    assert [step.pause for step in steps[4:]] == [pause, None, None, None] * 2
    assert (steps[4].kinds != steps[5].kinds) == bool(samples)
    # Noise decides how many steps are warm-up, and so the share of those that follow rollouts.
    rollout_flops = 2 * samples * (16 * 8 + 8 * 4 + 4 * 4)
    assert MLP_FLOPS + rollout_flops / 10 <= trial.flops_per_step <= MLP_FLOPS + rollout_flops / 2


def test_a_stopped_script_still_has_the_weights_that_it_donates(tmp_path, env):
    trial, _, told = probed(tmp_path, FILE, ["endless"], env, stop_after_steps=6)["endless"]
    assert (trial.steps, trial.stopped_when_measured, trial.flops_per_step) == (6, True, MLP_FLOPS)
    assert (told["steps"], told["saved"]) == (9, [16, 8])


def test_in_inference_a_step_is_a_call_of_the_model(tmp_path, env):
    trial, generating = (
        run.trial for run in probed(tmp_path, FILE, ["infers", "generates"], env, "inference").values()
    )
    assert (generating.samples_per_step, generating.tokens_per_step) == (8, None)
    assert (trial.steps, trial.samples_per_step) == (12, 8)
    assert trial.flops_per_step == 2 * 8 * (16 * 8 + 8 * 4 + 4 * 4)
