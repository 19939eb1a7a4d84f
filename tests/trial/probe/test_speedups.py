"""Speed-ups in real PyTorch. `make test-gpu` runs these on a GPU too."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from pytest import approx

from tests.trial.probe.running import Runs

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def sped_up(tmp_path_factory, device):
    return Runs("speedup_scripts.py", tmp_path_factory.mktemp("speedups"), device, has_plain_side=False)


def states(trial):
    return {speedup.name: speedup.state for speedup in trial.speedups}


def by_name(trial):
    return {speedup.name: speedup for speedup in trial.speedups}


def work(trial):
    return trial.steps, trial.samples_per_step, trial.tokens_per_step


def test_both_models_of_a_gan_get_every_speedup_that_was_available(sped_up, device):
    (plain, before), (fast, after) = sped_up("gan_as_it_is"), sped_up("gan_with_all")
    needs_gpu = {"tf32", "cudnn_benchmark"} if device == "cpu" else set()
    assert {name for name, state in states(plain).items() if state != "available"} == {"bf16", *needs_gpu}
    assert {name for name, state in states(fast).items() if state != "applied"} == needs_gpu
    assert (before["fused"], before["channels_last"], before["graphs"]) == ([None] * 2, [False] * 2, 0)
    assert (after["fused"], after["channels_last"], after["graphs"] > 1) == ([True] * 2, [True] * 2, True)
    assert after["losses"] == approx(before["losses"], rel=0.03) and after["losses"] != before["losses"]
    assert (work(fast), fast.recompilations, fast.compile_s > 0) == (work(plain), 0, True)


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("gan_as_it_is", "unsafe"),
        ("gan_with_all", "applied"),
        ("loss_by_hand", "unsafe"),
        ("sigmoid_in_compiled_model", "unsafe"),
        ("sigmoid_outside_the_model", "available"),
        ("softmax_after_a_sigmoid", "available"),
        ("sigmoid_with_squared_error", "available"),
    ],
)
def test_bf16_is_unsafe_where_the_loss_takes_the_logarithm_of_a_models_sigmoid(sped_up, name, state):
    bf16 = by_name(sped_up(name)[0])["bf16"]
    assert (bf16.state, "logits" in (bf16.reason or "")) == (state, state != "available")


def pasted(source, speedups):
    """Returns the GAN's script with each speed-up's lines where its comments say."""
    lines, once = source.splitlines(), []
    for speedup in speedups:
        text = "\n".join(speedup.lines)
        if speedup.name == "bf16":
            for number, block in re.findall(r"# In place of speedup_scripts.py:(\d+):\n([^#]+)", text):
                lines[int(number) - 1] = textwrap.indent(block, " " * 8)
        elif arguments := re.search(r"(\w+)\(\.\.\.(.*)\)", text):
            call = re.compile(rf"({arguments[1]}\((model.parameters\(\)|\[.*BATCH))\)")
            lines = [call.sub(rf"\1{arguments[2]})", line) for line in lines]
        else:
            once += speedup.lines
    return "\n".join(lines).replace(
        "    loss_of, ones", textwrap.indent("\n".join([*once, "loss_of, ones"]), " " * 4)
    )


def test_the_lines_do_without_the_probe_what_it_did(sped_up, device, tmp_path):
    trial, told = sped_up("gan_with_all")
    source = Path(__file__).with_name("speedup_scripts.py").read_text()
    source = pasted(source, trial.speedups).replace("@script(apply=SPEEDUPS)\ndef gan", "@script()\ndef gan")
    (tmp_path / "edited.py").write_text(source.replace("    pickle.dumps", "    # "))
    command = [sys.executable, tmp_path / "edited.py", tmp_path, device, "train", "gan_with_all"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)}, check=True)
    edited = json.loads((tmp_path / "gan_with_all/told-0.json").read_text())
    assert edited["losses"] == approx(told["losses"], rel=1e-6 if device == "cpu" else 0.01)
    assert (edited["fused"], edited["graphs"]) == (told["fused"], told["graphs"])


def test_a_compiled_model_that_takes_time_first_keeps_its_figures(sped_up):
    (plain, _), (fast, told) = sped_up("reads_as_it_is"), sped_up("reads_compiled")
    assert work(fast) == work(plain) == (12, 8, 40)
    assert (fast.flops_per_step, told["dtype"]) == (plain.flops_per_step, "torch.float32")
    assert by_name(fast)["bf16"].lines[2:] == [
        "    logits, loss = model(ids(5, BATCH))",
        "logits = logits.float()",
    ]
    assert by_name(fast)["compile"].lines[1:] == ["model.compile()"]
    assert (states(fast)["fused_optimizer"], states(fast)["channels_last"]) == ("available", "not_applicable")


def test_the_training_graph_is_the_first_to_be_compiled(sped_up):
    trial, told = sped_up("samples_after_its_first_step")
    assert (states(trial)["compile"], told["graphs"]) == ("applied", 1)


def test_a_view_of_an_image_with_its_channels_last_becomes_a_reshape(sped_up):
    trial, _ = sped_up("flattens_with_view")
    assert (trial.steps, states(trial)["compile"]) == (6, "applied")
    assert re.fullmatch(
        r"# At speedup_scripts.py:\d+, write .reshape.*", by_name(trial)["channels_last"].lines[-1]
    )


def test_what_a_script_has_or_cannot_take_is_left_with_its_reason(sped_up):
    speedups = by_name(sped_up("has_its_own")[0])
    assert (speedups["bf16"].state, speedups["compile"].state) == ("already_on", "already_on")
    assert "RMSprop" in speedups["fused_optimizer"].reason and "iterable" in speedups["loader"].reason
    assert states(sped_up("has_autocast_within")[0])["bf16"] == "already_on"


def test_workers_keep_to_the_cpu_quota_and_need_no_guard_of_main(sped_up):
    trial, told = sped_up("spawns")
    assert (told["workers"], trial.steps) == (2, 6)
    assert "multiprocessing_context='fork'" in by_name(trial)["loader"].lines[1]


def test_a_line_that_makes_several_loaders_gets_one_edit_and_evaluation_gets_none(sped_up):
    trial, told = sped_up("makes_several_loaders")
    _, edit = by_name(trial)["loader"].lines
    assert ("num_workers=3" in edit, told["workers"]) == (True, 0)


def test_a_job_is_not_stopped_before_its_workers_have_had_to_refill_their_queue(sped_up):
    trial, _ = sped_up("has_many_workers")
    assert ("num_workers=10" in by_name(trial)["loader"].lines[1], trial.steps >= 30) == (True, True)


@pytest.mark.parametrize(
    ("script", "steps"), [("takes_short_epochs", 6), ("is_stopped_in_its_first_epoch", 30)]
)
def test_the_start_of_an_epoch_is_a_part_of_each_of_its_steps(sped_up, script, steps):
    trial, told = sped_up(script)
    [part] = [part for part in trial.step_parts if part.kind == "epoch"]
    assert part.name == f"starting an epoch every {steps} steps"
    assert 0.15 < steps * part.time_s < 2 * max(told["starts_s"])


def test_ranks_share_the_cpus_and_compile_within_ddp(sped_up):
    trial, _ = sped_up("two_ranks")
    assert (trial.samples_per_step, by_name(trial)["compile"].lines[1:]) == (16, ["model.module.compile()"])
    assert "num_workers=1" in by_name(trial)["loader"].lines[1]
