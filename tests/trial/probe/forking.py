"""Running many scripts with one import of PyTorch, which takes seconds: each runs in a fork of this process.

python FILE FOLDER DEVICE MODE [NAME...] runs the scripts of that mode. FOLDER/NAME then has the probe's
files, and for each rank `told-RANK.json`, with what the script itself saw, and `exit-RANK`.
"""

import json
import os
import sys
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

DEVICE = sys.argv[2]
told = {"losses": []}


class Script(NamedTuple):
    function: object
    options: dict
    mode: str
    ranks: int
    devices: tuple


_SCRIPTS = {}


def script(mode="train", ranks=None, devices=("cpu", "cuda"), **options):
    """Registers a script, with the probe's options for it."""

    def register(function):
        if function.__module__ == "__main__":  # One file of scripts may import another's helpers.
            _SCRIPTS[function.__name__] = Script(function, options, mode, ranks, devices)
        return function

    return register


def _run(entry, folder, rank):
    os.chdir(folder)
    if entry.ranks:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(entry.ranks))
    if probe := sys.modules.get("benchfleet_probe.recorder"):
        (recorder,) = probe._recorders
        recorder.options.update(entry.options)
        recorder.log.folder = folder
    try:
        entry.function()
    finally:
        told["losses"] = [float(loss) for loss in told["losses"]]
        Path(f"told-{rank}.json").write_text(json.dumps(told))


def main():
    has_probe = "benchfleet_probe" in sys.modules
    for name in (name for name in _SCRIPTS if name in (sys.argv[4:] or _SCRIPTS)):
        entry = _SCRIPTS[name]
        # Without the probe, nothing would end a script that it is meant to stop.
        if entry.mode != sys.argv[3] or DEVICE not in entry.devices or (entry.options and not has_probe):
            continue
        (folder := Path(sys.argv[1], name)).mkdir(parents=True)
        (folder / "options.json").write_text(json.dumps(entry.options))
        ranks = [
            get_context("fork").Process(target=_run, args=(entry, folder, n)) for n in range(entry.ranks or 1)
        ]
        for process in ranks:
            process.start()
        for rank, process in enumerate(ranks):
            process.join(float(os.environ.get("PROBE_PATIENCE_S", 180)))
            process.kill()
            (folder / f"exit-{rank}").write_text(str(process.exitcode))
