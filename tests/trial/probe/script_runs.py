"""Running the scripts of `jax_scripts.py` or `keras_scripts.py`, with the probe or without it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchfleet.schema.measurement import Measurement
from benchfleet.suite.job import Probe
from benchfleet.trial.probe.folder import ProbeFolder
from benchfleet.trial.probe.inside.steps import Step
from benchfleet.trial.probe.reading import parse_ranks
from tests.trial.replay import replay

_ON_THE_CPU = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def compiling_once(folder):
    """Returns the variables by which scripts share what JAX compiles, which is most of their time."""
    return {"JAX_COMPILATION_CACHE_DIR": str(folder), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


class Run(NamedTuple):
    trial: Measurement
    steps: list[Step]
    told: dict


def told_by(file, names, env):
    """Returns what each script printed."""
    command = [sys.executable, Path(__file__).with_name(file), *names]
    env = os.environ | _ON_THE_CPU | env
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0 and "benchfleet:" not in ended.stderr, ended.stderr
    return dict(zip(names, map(json.loads, ended.stdout.splitlines()), strict=True))


def probed(folder, file, names, env, mode=None, **options):
    """Returns each script's run. Each must take steps, so that it leaves one log."""
    started_s = time.monotonic()
    (probe := ProbeFolder(folder, Probe(**options), mode)).fill()
    told = told_by(file, names, env | probe.env(lambda: os.environ.get("PYTHONPATH")))
    logs = sorted((probe.path / "out").glob("*.jsonl"), key=lambda path: path.stat().st_mtime_ns)
    runs = {}
    for name, lines in zip(names, map(Path.read_text, logs), strict=True):
        trial = replay(start_s=started_s, seconds=900, probe=options, probe_lines=lines)
        runs[name] = Run(trial, parse_ranks(lines.splitlines())[0].timed, told[name])
    return runs
