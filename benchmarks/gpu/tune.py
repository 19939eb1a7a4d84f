"""`tune` on public scripts with its default budget, and the check of a claimed gain with no probe.

python benchmarks/gpu/tune.py run SCRIPTS OUT [NAME...]
python benchmarks/gpu/tune.py pasted OUT/NAME 100,400 "python old.py -n {steps}" "python new.py -n {steps}"

SCRIPTS has checkouts of karpathy/minGPT, karpathy/nanoGPT and pytorch/examples under their own names, with
minGPT installed, an input.txt beside chargpt.py, and MNIST in examples/data. `pasted` times the script and a
copy that has the recommended lines, each for two lengths, so that start-up and compiling cancel out.
"""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

GPT2 = "chargpt.py --model.model_type=gpt2 --trainer.batch_size=32 --data.block_size=512"
IMAGENET = "main.py -a resnet50 --dummy --gpu 0 --dist-url tcp://127.0.0.1:23456"
# Each has its folder, its arguments and what is expected.
SCRIPTS = {
    "mingpt": ("minGPT/projects/chargpt", GPT2, "at least 6 times"),
    "imagenet": ("examples/imagenet", IMAGENET, "at least 1.9 times"),
    "dcgan": ("examples/dcgan", "main.py --dataset fake --accel --niter 1000", "no bf16"),
    "tuned": ("nanoGPT", "train.py config/train_shakespeare_char.py --eval_iters=1", "no gain"),
    "adder": ("minGPT/projects/adder", "adder.py", "any answer"),
    "mnist": ("examples/mnist", "main.py", "any answer"),
    "words": ("examples/word_language_model", "main.py --accel", "any answer"),
}


def run(scripts, out, *names):
    for name in names or SCRIPTS:
        folder, arguments, expected = SCRIPTS[name]
        tune = [
            sys.executable,
            "-m",
            "benchfleet",
            "tune",
            "--out",
            Path(out, name).absolute(),
            "--gpus",
            "0",
        ]
        began_s = time.monotonic()
        done = subprocess.run([*tune, "--", sys.executable, *arguments.split()], cwd=Path(scripts, folder))
        took_s = time.monotonic() - began_s
        print(
            f"== {name} exited with {done.returncode} after {took_s:.0f} s. Expected: {expected}.", flush=True
        )


def step_s(command, lengths):
    """Returns the time of a step. The first run only fills the compiler's cache."""
    times_s = []
    for steps in (lengths[0], *lengths):
        began_s = time.monotonic()
        subprocess.run(shlex.split(command.replace("{steps}", str(steps))), check=True, capture_output=True)
        times_s.append(time.monotonic() - began_s)
    return (times_s[2] - times_s[1]) / (lengths[1] - lengths[0])


def pasted(out, lengths, before, after):
    claimed = json.loads(Path(out, "answer.json").read_text())["rows"][0]["ratio"]
    # The faster copy takes more steps, so that the noise of its start-up counts no more.
    before_s, after_s = (
        step_s(command, [round(scale * int(steps)) for steps in lengths.split(",")])
        for command, scale in ((before, 1), (after, claimed))
    )
    gain = before_s / after_s
    print(f"{1000 * before_s:.4g} ms, then {1000 * after_s:.4g} ms: {gain:.3f} times.")
    print(f"tune claimed {claimed:.3f}, and this is {gain / claimed - 1:+.1%} from it.")


if __name__ == "__main__":
    {"run": run, "pasted": pasted}[sys.argv[1]](*sys.argv[2:])
