"""The time from one job's exit to the next one's start on the embedded Airflow, by the jobs' own clocks."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

TRIALS = 13

with tempfile.TemporaryDirectory() as scratch:
    diary, suite = Path(scratch, "diary"), Path(scratch, "suite.yaml")
    script = 'date +%s.%N >> "$1"; sleep 2; date +%s.%N >> "$1"'
    job = {"name": "rest", "command": ["sh", "-c", script, "sh", str(diary)], "gpus": 0}
    suite.write_text(json.dumps({"name": "dead-time", "repetitions": TRIALS, "jobs": [job]}))
    subprocess.run(
        [sys.executable, "-m", "benchfleet", "run", suite],
        env=os.environ | {"BENCHFLEET_HOME": scratch},
        check=True,
    )
    times_s = [float(line) for line in diary.read_text().split()]

gaps_s = [start - end for end, start in zip(times_s[1:-1:2], times_s[2::2], strict=True)]
print(f"{len(gaps_s)} gaps: median {median(gaps_s):.1f} s, from {min(gaps_s):.1f} to {max(gaps_s):.1f} s")
