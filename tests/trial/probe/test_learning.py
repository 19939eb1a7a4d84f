"""Learning runs of real PyTorch scripts, and what the comparison says of each change to them."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import pytest

from benchfleet.stats.learning import compare_learning
from benchfleet.suite.job import Probe
from benchfleet.trial.probe.folder import ProbeFolder
from tests.trial.replay import replay


def learning_runs(folder, device):
    """Returns each script's trial. Forks share their parent's random state, so the repeats have another."""
    probe = ProbeFolder(folder, Probe(stop_after_steps=10), learning_seed=7, nudges=0, inspects=0)
    probe.fill()
    env = os.environ | {"OMP_NUM_THREADS": "1"} | probe.env(lambda: os.environ.get("PYTHONPATH"))
    started_s, trials = time.monotonic(), {}
    for part, names in {"all": [], "repeats": ["text_again", "vision_again"]}.items():
        command = [sys.executable, Path(__file__).with_name("learning_scripts.py"), folder / part, device]
        subprocess.run([*command, "train", *names], env=env, check=True, timeout=900)
        for run in (folder / part).iterdir():
            lines = "".join(path.read_text() for path in run.glob("*.jsonl"))
            assert (run / "exit-0").read_text() == "0" and "The probe met" not in lines, run.name
            assert not (run / "last.pt").exists()
            trials[run.name] = replay(start_s=started_s, seconds=900, probe=probe.options, probe_lines=lines)
    return trials


@pytest.fixture(scope="module")
def trials(tmp_path_factory, device):
    return learning_runs(tmp_path_factory.mktemp("learning"), device)


def compared(trials, name, baseline=("base", "nudged")):
    kind = name.partition("_")[0]
    records = [trials[f"{kind}_{each}"].learning_record for each in baseline]
    return compare_learning(records, [trials[name].learning_record])


@pytest.mark.parametrize(
    "name",
    [
        "text_again",
        "text_other_seed",
        "text_evaluated",
        "vision_workers",
        "vision_looked_at",
        "towers_closure",
    ],
)
def test_other_random_numbers_change_nothing(trials, name):
    assert compared(trials, name, ["base"]).verdict == "identical"


@pytest.mark.parametrize(
    "name",
    [
        *("text_fused", "text_scaled", "text_compiled", "text_accumulated", "text_bf16"),
        *("text_eager_attention", "text_checkpointed", "vision_again", "vision_renamed"),
        *("vision_channels_last", "vision_bf16", "vision_by_hand"),
    ],
)
def test_a_harmless_change_is_within_noise(trials, name):
    comparison = compared(trials, name)
    assert comparison.verdict in ("identical", "within noise"), comparison.reason


@pytest.mark.parametrize(
    ("name", "evidence"),
    [
        ("text_no_mask", "from step 1, the gradients of"),
        ("text_wrong_scale", "from step 1, the gradients of"),
        ("text_layer_skipped", "from step 1, it doesn't train blocks.2.norm.weight"),
        ("text_no_dropout", "from step 1"),
        ("text_larger_init", "head.weight starts with an RMS of"),
        ("text_lower_rate", "has lr 0.0025 for 0.003"),
        ("text_no_decay", "has weight_decay 0 for 0.1"),
        ("text_head_left_out", "it doesn't train head.weight, head.bias"),
        ("text_frozen", "from step"),
        ("text_one_batch", "from step 2"),
        ("text_never_zeroed", "from step 2"),
        ("text_reseeded", "from step 2"),
        ("towers_halved", "Sequential#"),
        ("text_nan", "not finite"),
        ("vision_by_hand_slower", "from step 1, the moves of"),
        ("vision_no_flip", "from step 1"),
        ("vision_unshuffled", "it is given another first batch"),
        ("vision_left_in_eval", "from step 1"),
    ],
)
def test_a_bug_differs_and_says_where(trials, name, evidence):
    comparison = compared(trials, name)
    assert comparison.verdict == "differs" and evidence in comparison.reason, comparison.reason


def test_random_numbers_that_cannot_be_shared_are_no_difference(trials):
    other_weights = compared(trials, "text_other_init")
    assert other_weights.verdict == "unjudged" and "other random weights" in other_weights.reason
    other_order = compared(trials, "vision_stream_workers", ["stream", "stream"])
    assert other_order.verdict == "unjudged" and "iterable dataset" in other_order.reason
    assert compared(trials, "vision_stream_copied_workers", ["stream_copied"] * 2).verdict == "differs"


def test_only_a_difference_that_noise_could_explain_needs_a_repeat_of_the_baseline(trials):
    assert compared(trials, "text_no_mask", ["base"]).needs_repeat
    assert {compared(trials, name, ["base"]).verdict for name in ("text_layer_skipped", "text_nan")} == {
        "differs"
    }
    assert compared(trials, "text_fused", ["base"]).verdict == "within noise"


def test_the_curve_has_the_median_loss_of_each_stretch(trials):
    losses = trials["text_base"].learning_record.losses
    assert trials["text_base"].loss_curve == {1: median(losses[:7]), 8: median(losses[7:])}


def test_a_learning_run_takes_ten_steps_and_counts_the_trained_parameters(trials):
    base, frozen = trials["text_base"], trials["text_frozen"]
    assert (base.steps, base.flops_per_step, base.learning_record.steps) == (10, None, [*range(1, 11)])
    assert "first timed trial" in base.unmeasured["flops_per_step"]
    models = base.learning_record.model, frozen.learning_record.model
    assert [model.trained_parameters for model in models] == [21_184, 21_184 - 4_288]
