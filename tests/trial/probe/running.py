"""Running a file of scripts with the probe and without it, and making trials of what they leave."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchfleet.suite.job import Probe
from benchfleet.trial.probe.folder import ProbeFolder
from tests.trial.replay import replay

# With these, cuBLAS and the CPU's kernels give the same bits at every run.
_ENV = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


class Runs:
    def __init__(self, file_name, folder, device, modes=("train",)):
        self._folder, self._started_s = folder, time.monotonic()
        processes = []
        for mode in modes:
            (probe := ProbeFolder(folder / mode, Probe(), mode)).fill()
            for side, env in (("probed", probe.env(lambda: os.environ.get("PYTHONPATH"))), ("plain", {})):
                command = [sys.executable, Path(__file__).with_name(file_name), folder / mode / side, device]
                command += [mode, *os.environ.get("PROBE_SCRIPTS", "").split()]
                processes.append(subprocess.Popen(command, env=os.environ | _ENV | env))
        assert [process.wait(900) for process in processes] == [0] * len(processes)

    def __call__(self, name, may_fault=False):
        """Returns a script's trial, and what it told. Each rank must end as it does without the probe."""
        (own,) = self._folder.glob(f"*/probed/{name}")
        options = json.loads((own / "options.json").read_text())
        ranks = _endings(own)
        if options:
            assert {code for code, _ in ranks} == {"0"}
        else:
            plain = _endings(own.parents[1] / "plain" / name)
            assert [(code, told["losses"]) for code, told in ranks] == [(c, t["losses"]) for c, t in plain]
            assert {code for code, _ in ranks} == {str(ranks[0][1].get("exit_code", 0))}
        lines = "".join(path.read_text() for path in own.glob("*.jsonl"))
        described = {"mode": own.parents[1].name}
        trial = replay(
            start_s=self._started_s, seconds=900, probe=options, probe_lines=lines, described=described
        )
        assert may_fault or "The probe met" not in lines
        return trial, ranks[-1][1] | {"has_trace": (own / "trace.json.gz").exists(), "lines": lines}


def _endings(folder):
    told = [path.with_name(f"told-{path.name[5:]}.json") for path in sorted(folder.glob("exit-*"))]
    return [
        (
            path.with_name(f"exit-{path.stem[5:]}").read_text(),
            json.loads(path.read_text()) if path.exists() else {},
        )
        for path in told
    ]
