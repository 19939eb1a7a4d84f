"""The probe in real Transformers, Lightning, DeepSpeed, and PyTorch's kinds of parallelism."""

from statistics import fmean

import pytest
from pytest import approx

from tests.trial.probe.running import Runs
from tests.trial.probe.test_scripts import MLP_FLOPS

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def ran(tmp_path_factory, device):
    return Runs("library_scripts.py", tmp_path_factory.mktemp("libraries"), device, ("train", "inference"))


def test_hugging_faces_trainer_with_accumulation_and_padding(ran):
    trial, _ = ran("hugging_face")
    assert (trial.steps, trial.samples_per_step, trial.tokens_per_step) == (8, 12, 12 * 20)
    per_position = 6 * (2 * 12 * 48**2 + 100 * 48) + 12 * 2 * 48 * 32
    assert trial.flops_per_step == approx(12 * 32 * per_position)
    assert (trial.tokens_per_s, trial.padding_pct) == approx((20 * trial.throughput, 37.5))


def test_speedups_under_a_trainer_are_each_one_of_its_arguments(ran):
    trial, _ = ran("hugging_face_with_speedups")
    assert sorted(line for speedup in trial.speedups for line in speedup.lines) == [
        "TrainingArguments(..., bf16=True)",
        "TrainingArguments(..., dataloader_num_workers=3)",
    ]


def test_a_mixture_of_experts_has_the_flops_of_the_experts_that_are_used(ran):
    weights = 2 * (2 * 64**2 + 2 * 64 * 32 + 64 * 4 + 2 * 3 * 64 * 96) + 64 * 128
    assert ran("mixture_of_experts")[0].flops_per_step == approx(
        32 * (6 * weights + 12 * 2 * 64 * 16), rel=1e-3
    )


@pytest.mark.parametrize(("name", "tokens"), [("generates", 3 * 7), ("generates_until_the_end", 3 + 2 * 7)])
def test_generating_is_counted_in_new_tokens(ran, name, tokens):
    trial, _ = ran(name)
    assert (trial.steps, trial.samples_per_step, trial.tokens_per_step) == (6, 3, tokens)


def test_lightning_with_accumulation_and_validation(ran):
    trial, told = ran("lightning_for_three_epochs")
    assert (trial.steps, trial.samples_per_step, trial.flops_per_step) == (15, 16, 2 * MLP_FLOPS)
    assert (trial.data_wait_pct > 0, trial.loss) == (True, approx(fmean(told["losses"][-2:])))


def test_lightnings_finders_are_no_part_of_the_fit(ran):
    trial, _ = ran("tuner_before_fit")
    assert (trial.steps, trial.samples_per_step, trial.flops_per_step) == (12, 64, 8 * MLP_FLOPS)


@pytest.mark.parametrize(("name", "batches"), [("fully_sharded", 1), ("zero_2", 2), ("zero_3", 1)])
def test_ranks_that_shard_a_model_each_have_batches_of_their_own(ran, device, name, batches):
    batches *= 2 if device == "cpu" else 1
    trial, _ = ran(name)
    assert (trial.steps, trial.samples_per_step, trial.flops_per_step) == (
        12,
        8 * batches,
        batches * MLP_FLOPS,
    )


@pytest.mark.parametrize(
    ("name", "batches", "loss"),
    [
        ("tensor_parallel", 1, None),
        ("pipelined", 1, 3),
        ("deepspeed_pipeline", 2, 3),
        ("copies_by_hand", 2, None),
    ],
)
def test_a_batch_that_several_ranks_see_counts_once(ran, name, batches, loss):
    trial, _ = ran(name)
    assert (trial.steps, trial.samples_per_step, trial.flops_per_step) == (
        12,
        8 * batches,
        batches * MLP_FLOPS,
    )
    assert trial.loss == loss if loss else trial.loss > 0


def test_deepspeeds_tensor_parallelism(ran):
    trial, _ = ran("deepspeed_tensor_parallel")
    assert (trial.steps, trial.samples_per_step, trial.tokens_per_step) == (12, 8, 80)


def test_ranks_with_different_weights_and_no_library_to_say_why_give_no_throughput(ran):
    trial, _ = ran("divided_by_hand")
    assert (trial.steps, "different weights" in trial.unmeasured["throughput"]) == (12, True)


def test_ranks_end_together_though_one_took_steps_alone(ran):
    trial, told = ran("one_rank_is_ahead")
    assert (trial.stopped_when_measured, told["cleaned_up"]) == (True, True)


def test_gradients_that_zero_puts_away_are_not_taken_for_discarded_ones(ran):
    assert ran("zero_2_on_one_rank")[0].samples_per_step == 16
