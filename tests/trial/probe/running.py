"""Running a file of scripts with the probe and without it, and making trials of what they leave."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchfleet.schema.measurement import Measurement
from benchfleet.suite.job import Probe
from benchfleet.trial.probe.folder import ProbeFolder, parse_ranks
from benchfleet.trial.probe.inside.steps import Step
from tests.trial.replay import replay

# With these, cuBLAS and the CPU's kernels give the same bits at every run.
_ENV = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
_ON_THE_CPU = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def _probe_env(folder, mode, **options):
    """Puts the probe into a folder, and returns the variables that load it from there."""
    (probe := ProbeFolder(folder, Probe(**options), mode)).fill()
    return probe.env(lambda: os.environ.get("PYTHONPATH"))


class Runs:
    """The runs of a file of PyTorch scripts, which `forking.py` starts."""

    def __init__(self, file_name, folder, device, modes=("train",), has_plain_side=True):
        self._folder, self._started_s = folder, time.monotonic()
        processes = []
        for mode in modes:
            with_probe = _probe_env(folder / mode, mode)
            for side, env in (("probed", with_probe), ("plain", {}))[: 1 + has_plain_side]:
                command = [sys.executable, Path(__file__).with_name(file_name), folder / mode / side, device]
                command += [mode, *os.environ.get("PROBE_SCRIPTS", "").split()]
                processes.append(subprocess.Popen(command, env=os.environ | _ENV | env))
        assert [process.wait(900) for process in processes] == [0] * len(processes)

    def __call__(self, name, may_fault=False):
        """Returns a script's trial, and what it told. Each rank must end as it does without the probe."""
        (folder,) = self._folder.glob(f"*/probed/{name}")
        options = json.loads((folder / "options.json").read_text())
        ranks = _endings(folder)
        if options:
            assert {code for code, _ in ranks} == {"0"}
        else:
            plain = _endings(folder.parents[1] / "plain" / name)
            assert [(code, told["losses"]) for code, told in ranks] == [(c, t["losses"]) for c, t in plain]
            assert {code for code, _ in ranks} == {str(ranks[0][1].get("exit_code", 0))}
        lines = "".join(path.read_text() for path in folder.glob("*.jsonl"))
        described = {"mode": folder.parents[1].name}
        trial = replay(
            start_s=self._started_s, seconds=900, probe=options, probe_lines=lines, described=described
        )
        assert may_fault or "The probe met" not in lines
        return trial, ranks[-1][1] | {"has_trace": (folder / "trace.json.gz").exists(), "lines": lines}


def _endings(folder):
    told = [path.with_name(f"told-{path.name[5:]}.json") for path in sorted(folder.glob("exit-*"))]
    return [
        (
            path.with_name(f"exit-{path.stem[5:]}").read_text(),
            json.loads(path.read_text()) if path.exists() else {},
        )
        for path in told
    ]


def compiling_once(folder):
    """Returns the variables by which scripts share what JAX compiles, which is most of their time."""
    return {"JAX_COMPILATION_CACHE_DIR": str(folder), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


class Run(NamedTuple):
    trial: Measurement
    steps: list[Step]
    told: dict


def told_by(file, names, env):
    """Returns what each JAX or Keras script printed."""
    command = [sys.executable, Path(__file__).with_name(file), *names]
    env = os.environ | _ON_THE_CPU | env
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0 and "benchfleet:" not in ended.stderr, ended.stderr
    return dict(zip(names, map(json.loads, ended.stdout.splitlines()), strict=True))


def probed(folder, file, names, env, mode=None, **options):
    """Returns each JAX or Keras script's run. Each must take steps, so that it leaves one log."""
    started_s = time.monotonic()
    told = told_by(file, names, env | _probe_env(folder, mode, **options))
    logs = sorted(folder.glob(".probe/out/*.jsonl"), key=lambda path: path.stat().st_mtime_ns)
    runs = {}
    for name, lines in zip(names, map(Path.read_text, logs), strict=True):
        trial = replay(start_s=started_s, seconds=900, probe=options, probe_lines=lines)
        runs[name] = Run(trial, parse_ranks(lines.splitlines())[0].timed, told[name])
    return runs
