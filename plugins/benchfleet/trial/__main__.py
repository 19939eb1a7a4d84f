"""The host side as a program.

run SPEC.json    runs a whole trial here, and prints the path of its folder
serve            answers one request of a remote backend
keep MAILBOX     becomes a trial's supervisor
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path


def main(program: Sequence[str], arguments: Sequence[str]) -> None:
    """Runs what `arguments` ask for. `program` is the command that runs the host side again."""
    if list(arguments) == ["serve"]:
        from benchfleet.trial.server import serve

        serve(program)
    elif len(arguments) == 2 and arguments[0] == "keep":
        _supervise(Path(arguments[1]))
    elif len(arguments) == 2 and arguments[0] == "run":
        _run_trial(program, Path(arguments[1]).read_text(encoding="utf-8"))
    else:
        sys.exit(__doc__)


def _supervise(folder: Path) -> None:
    confidential = sys.stdin.read()
    if os.fork():  # An orphan, so that nothing that ends its starter's children ends the trial.
        os._exit(0)
    from benchfleet.settings import Settings
    from benchfleet.trial.mailbox import StepMailbox
    from benchfleet.trial.spec import Confidential
    from benchfleet.trial.supervisor import TrialSupervisor

    mailbox = StepMailbox(folder.parents[1], folder.name)
    settings = replace(Settings.from_env(), home=mailbox.node_folder.parent)
    TrialSupervisor(settings, mailbox, Confidential.model_validate(json.loads(confidential))).run()
    os._exit(0)  # Tearing the interpreter down would take time from the next trial.


def _run_trial(program: Sequence[str], spec: str) -> None:
    from benchfleet.settings import Settings
    from benchfleet.trial.mailbox import STEPS, StepMailbox

    spec_fields = json.loads(spec)
    env_names = spec_fields["suite"]["jobs"][0]["env"]
    if missing := [name for name in env_names if name not in os.environ]:
        sys.exit(f"A spec has no values for its job's env; set {', '.join(missing)} in this environment.")
    confidential = json.dumps({"env": {name: os.environ[name] for name in env_names}})
    mailbox, is_over = StepMailbox(Settings.from_env().home / "host", spec_fields["id"]), False
    try:
        for step in STEPS:
            if step == "restore" or not is_over:
                mailbox.start(step, spec, confidential, program, os.environ)
                result = mailbox.follow(step, 0, lambda text, _: print(text, end="", file=sys.stderr))
                assert result is not None
                is_over = result.ends_trial or result.is_lost
    finally:
        mailbox.cancel("Interrupted.")
    print(mailbox.trial_folder)


if __name__ == "__main__":
    main([sys.executable, "-P", "-m", "benchfleet.trial"], sys.argv[1:])
