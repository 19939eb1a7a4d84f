"""The host side as a program.

run SPEC.json    runs a whole trial here, and prints the path of its folder
serve            answers one request of a remote backend
keep DESK        becomes a trial's keeper
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path


def main(program: Sequence[str], arguments: Sequence[str]) -> None:
    """`program` is the command that runs this again."""
    if list(arguments) == ["serve"]:
        from benchfleet.trial.server import serve

        serve(program)
    elif len(arguments) == 2 and arguments[0] == "keep":
        _keep(Path(arguments[1]))
    elif len(arguments) == 2 and arguments[0] == "run":
        _run(program, Path(arguments[1]).read_text(encoding="utf-8"))
    else:
        sys.exit(__doc__)


def _keep(folder: Path) -> None:
    confidential = sys.stdin.read()
    if os.fork():  # An orphan, so that nothing that ends its starter's children ends the trial.
        os._exit(0)
    from benchfleet.settings import Settings
    from benchfleet.trial.mailbox import StepMailbox
    from benchfleet.trial.spec import Confidential
    from benchfleet.trial.supervisor import TrialSupervisor

    desk = StepMailbox(folder.parents[1], folder.name)
    settings = replace(Settings.from_env(), home=desk.node_folder.parent)
    TrialSupervisor(settings, desk, Confidential.model_validate(json.loads(confidential))).keep()
    os._exit(0)  # Tearing the interpreter down would take time from the next trial.


def _run(program: Sequence[str], spec: str) -> None:
    from benchfleet.settings import Settings
    from benchfleet.trial.mailbox import STEPS, StepMailbox

    def pause(seconds: float) -> bool:
        time.sleep(seconds)
        return False

    asked = json.loads(spec)
    names = asked["suite"]["jobs"][0]["env"]
    if missing := [name for name in names if name not in os.environ]:
        sys.exit(f"A spec has no values for its job's env; set {', '.join(missing)} in this environment.")
    confidential = json.dumps({"env": {name: os.environ[name] for name in names}})
    desk, is_over = StepMailbox(Settings.from_env().home / "host", asked["id"]), False
    try:
        for step in STEPS:
            if step == "restore" or not is_over:
                desk.start(step, spec, confidential, program, os.environ)
                ending = desk.follow(step, 0, lambda text, _: print(text, end="", file=sys.stderr), pause)
                assert ending is not None
                is_over = ending.ends_trial or ending.is_lost
    finally:
        desk.cancel("Interrupted.")
    print(desk.node_folder / "outbox" / desk.trial_id)


if __name__ == "__main__":
    main([sys.executable, "-P", "-m", "benchfleet.trial"], sys.argv[1:])
