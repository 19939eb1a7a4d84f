"""A job that keeps its own diary, and misbehaves on request: job.py DIARY BEHAVIOUR [TEXT]."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

diary, behaviour, *text = sys.argv[1:]


def note(what, **fields):
    entry = {"what": what, "trial": os.environ["BENCHFLEET_TRIAL_ID"], "at": time.time(), "pid": os.getpid()}
    with Path(diary).open("a") as file:
        file.write(json.dumps(entry | fields) + "\n")


if behaviour == "deaf":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
note("start", text=text)
print("token:", os.environ.get("API_TOKEN"))
print(json.dumps({"phase": "train", "epoch": 1}))
if behaviour == "daemon":
    note("daemon", daemon=subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
if behaviour == "crash":
    os.abort()
time.sleep({"hang": 600, "deaf": 600, "slow": 25}.get(behaviour, 1.1))
while behaviour == "gated" and not Path(f"{diary}.go").exists():
    time.sleep(0.1)
print(json.dumps({"samples": 100}))
note("end")
