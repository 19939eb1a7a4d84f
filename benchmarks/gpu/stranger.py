"""The verdicts of an undisturbed trial, and of one during which a second process uses the GPU."""

import subprocess
import sys
import threading

from trials import LOAD, fresh_worker, run_trial

from benchfleet.quality.validator import Validator

with fresh_worker() as worker:
    undisturbed = run_trial(worker, "--products", 2000)
    command = [sys.executable, LOAD, "--products", "1000"]

    def start_stranger(output):
        if '"train"' in output:
            stranger.start()

    stranger = threading.Thread(target=subprocess.run, args=(command,), kwargs={"capture_output": True})
    worker.echo = start_stranger
    disturbed = run_trial(worker, "--products", 6000)
    stranger.join()
    Validator(worker.settings.include).validate([undisturbed, disturbed])
    for name, trial in (("undisturbed", undisturbed), ("with a second process", disturbed)):
        print(f"{name}: {trial.verdict}", *(f"{f.code}: {f.evidence}" for f in trial.findings), sep="\n  ")
