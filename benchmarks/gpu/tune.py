"""`tune` on public scripts with its default budget, and each claimed gain against the pasted lines.

python benchmarks/gpu/tune.py run SCRIPTS OUT [NAME...]
python benchmarks/gpu/tune.py pasted SCRIPTS OUT NAME [PAIRS]

SCRIPTS has checkouts of pytorch/examples and of karpathy's minGPT, nanoGPT, makemore and ng-video-lecture.
chargpt.py needs an input.txt beside it, nanoGPT its prepared shakespeare_char, and examples/data MNIST.
`pasted` edits a copy of the checkout as the answer says, and times both by hand, with no probe.
"""

import ast
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

WARM_UP_STEPS, WARM_UP_S, TIMED_S = 10, 1.5, 3


class Script(NamedTuple):
    folder: str
    arguments: str
    loop: str
    """The file that has the training loop, and how the loop's first line begins."""
    stretch_steps: int = 28
    """An epoch if that is short, or else whole turns of 4 or 14 workers, whose batches come in bursts."""

    @property
    def checkout(self):
        return Path(self.folder).parts[0]


SCRIPTS = {
    "mingpt": Script(
        "minGPT/projects/chargpt",
        "chargpt.py --model.model_type=gpt2 --trainer.batch_size=32 --data.block_size=512",
        "trainer.py:while True",
    ),
    "imagenet": Script(
        "examples/imagenet",
        "main.py -a resnet50 --dummy --dist-url tcp://127.0.0.1:23456",
        "main.py:for epoch",
    ),
    "dcgan": Script("examples/dcgan", "main.py --dataset fake --accel", "main.py:for epoch", 16),
    "nanogpt": Script("nanoGPT", "train.py config/train_shakespeare_char.py", "train.py:while True"),
    "lecture": Script("ng-video-lecture", "gpt.py", "gpt.py:for iter"),
    "makemore": Script("makemore", "makemore.py --device cuda", "makemore.py:while True"),
    "vae": Script("examples/vae", "main.py", "main.py:for epoch", 469),
}


def options_for(scripts, script):
    """Returns the options of `subprocess` that run in a script's folder, with its checkout importable."""
    checkout = Path(scripts, script.checkout).absolute()
    path = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
    return {"cwd": Path(scripts, script.folder), "env": os.environ | {"PYTHONPATH": path}}


def run(scripts, out, *names):
    for name in names or SCRIPTS:
        tune = [sys.executable, "-m", "benchfleet", "tune", "--out", Path(out, name).absolute()]
        tune += ["--total-steps", "1e5", "--price-usd-per-hour", "3"]
        began_s = time.monotonic()
        command = [*tune, "--", sys.executable, *SCRIPTS[name].arguments.split()]
        code = subprocess.run(command, **options_for(scripts, SCRIPTS[name])).returncode
        print(f"== {name} exited with {code} after {time.monotonic() - began_s:.0f} s.", flush=True)


class EditedCopy:
    """A copy of a script's checkout, which takes an answer's lines as a person would paste them."""

    def __init__(self, scripts, script):
        self.folder, self.checkout = Path(scripts, script.folder), Path(scripts, script.checkout)
        self.loop_file, self.loop_text = script.loop.split(":")
        self.trees = {}

    def paste(self, heading, lines):
        statements = ast.parse(lines).body
        file, number = next(iter(re.findall(r"(\S+\.py):(\d+)", heading)), (self.loop_file, 0))
        if heading.startswith("# Before the training loop"):
            body, index = self.find(file, lambda node: ast.unparse(node).startswith(self.loop_text))
            body[index:index] = statements
        elif heading.startswith("# Where the optimiser is made"):
            for path in {*self.folder.glob("*.py"), *self.path_of(file).parent.glob("*.py")}:
                add_arguments(self.tree_of(path), statements[0].value)
        else:
            body, index = self.find(file, lambda node: is_simple_and_at(node, int(number)))
            if heading.startswith("# In place of"):
                body[index : index + 1] = statements
            elif "write .reshape in place of .view" in heading:
                body[index] = ast.parse(ast.unparse(body[index]).replace(".view(", ".reshape(")).body[0]
            else:
                add_arguments(body[index], statements[0].value)

    def save(self):
        for path, tree in self.trees.items():
            path.write_text(ast.unparse(tree))

    def find(self, file, matches):
        """Returns the last statement that matches, as the block that holds it and its index there."""
        nodes = ast.walk(self.tree_of(self.path_of(file)))
        blocks = (getattr(node, name, None) for node in nodes for name in ("body", "orelse"))
        places = ((block, n) for block in blocks if isinstance(block, list) for n in range(len(block)))
        return max(((b, n) for b, n in places if matches(b[n])), key=lambda place: place[0][place[1]].lineno)

    def path_of(self, file):
        return next(self.folder.glob(file), None) or next(self.checkout.rglob(file))

    def tree_of(self, path):
        return self.trees.setdefault(path, ast.parse(path.read_text()))


def is_simple_and_at(statement, line):
    return not hasattr(statement, "body") and statement.lineno <= line <= statement.end_lineno


def add_arguments(tree, example):
    """Gives the keywords of a call, such as `DataLoader(..., num_workers=2)`, to all calls of its class."""
    name = ast.unparse(example.func).rpartition(".")[2]
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] == name:
            # As one dict, they also override those that the call takes from a `**kwargs`.
            given = [*call.keywords, *example.keywords]
            keys = [keyword.arg and ast.Constant(keyword.arg) for keyword in given]
            call.keywords = [ast.keyword(None, ast.Dict(keys, [keyword.value for keyword in given]))]


def pasted(scripts, out, name, pairs=2):
    script, answer = SCRIPTS[name], json.loads(Path(out, name, "answer.json").read_text())
    lines = answer["summary"].partition("\n\n")[2]
    if not lines:
        sys.exit(f"{name} has no recommendation.")
    with tempfile.TemporaryDirectory() as edited:
        shutil.copytree(Path(scripts, script.checkout), Path(edited, script.checkout))
        copy = EditedCopy(edited, script)
        for heading, block in re.findall(r"^(# .*)\n((?:[^#].*\n)*)", lines + "\n", re.MULTILINE):
            copy.paste(heading, block)
        copy.save()
        steps_s = [[step_s(folder, script) for folder in (scripts, edited)] for _ in range(int(pairs))]
    gain, claimed = geometric_mean(before / after for before, after in steps_s), answer["rows"][0]["ratio"]
    print(f"== {name}, by hand:", ", ".join(f"{1000 * b:.4g} → {1000 * a:.4g} ms" for b, a in steps_s))
    print(f"That is {gain:.3f} times, {gain / claimed - 1:+.1%} from the claim of {claimed:.3f}.", flush=True)


def step_s(scripts, script):
    command = [sys.executable, Path(__file__).absolute(), "by_hand", str(script.stretch_steps)]
    output = subprocess.check_output(
        [*command, *script.arguments.split()], **options_for(scripts, script), text=True
    )
    return float(re.search(r"^step_s=(.*)", output, re.MULTILINE)[1])


class Stopwatch:
    """Times stretches of the first optimiser's steps, without checkpoints and evaluation."""

    def __init__(self, stretch_steps, synchronize):
        self.stretch_steps, self.synchronize = stretch_steps, synchronize
        self.optimizer, self.ends_s, self.marks_s = None, [], {}
        self.paused_s, self.paused_at_s = 0, None

    def mode_is_set(self, is_training):
        if is_training and self.paused_at_s:
            self.paused_s, self.paused_at_s = self.paused_s + time.perf_counter() - self.paused_at_s, None
        elif not is_training and not self.paused_at_s:
            self.paused_at_s = time.perf_counter()

    def updated(self, optimizer, *_):
        self.optimizer = self.optimizer or optimizer
        if optimizer is not self.optimizer:
            return
        self.ends_s.append(time.perf_counter())
        if (steps := len(self.ends_s)) < WARM_UP_STEPS or self.ends_s[-1] - self.ends_s[2] < WARM_UP_S:
            return
        if not self.marks_s or steps - self.stretch_steps in self.marks_s:
            self.synchronize()
            self.marks_s[steps] = time.perf_counter() - self.paused_s
            stretches_s = [end - start for start, end in pairwise(self.marks_s.values())]
            if sum(stretches_s) >= TIMED_S:
                print(f"\nstep_s={median(stretches_s) / self.stretch_steps}")
                sys.exit()


def by_hand(stretch_steps, *arguments):
    """Runs a script until it can print the mean step of its median stretch."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    stopwatch = Stopwatch(
        int(stretch_steps), lambda: torch.cuda.is_initialized() and torch.cuda.synchronize()
    )
    set_mode, write = torch.nn.Module.train, torch.save

    def train(module, mode=True):
        stopwatch.mode_is_set(mode)
        return set_mode(module, mode)

    def save(*arguments, **options):
        began_s = time.perf_counter()
        write(*arguments, **options)
        stopwatch.paused_s += (time.perf_counter() - began_s) * (not stopwatch.paused_at_s)

    torch.nn.Module.train, torch.save = train, save
    register_optimizer_step_post_hook(stopwatch.updated)
    sys.argv, sys.path[0] = list(arguments), str(Path.cwd())
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    {"run": run, "pasted": pasted, "by_hand": by_hand}[sys.argv[1]](*sys.argv[2:])
