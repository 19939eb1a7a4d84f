"""What `doctor` and `restore` do on a host."""

from __future__ import annotations

import time

from benchfleet.settings import Settings
from benchfleet.suite.fleet import Host
from benchfleet.trial import steps
from benchfleet.trial.desk import StepMailbox, StepResult
from benchfleet.trial.host import diagnosis
from benchfleet.trial.host.diagnosis import Check
from benchfleet.trial.node import Node


def diagnose_host(settings: Settings, entry: Host) -> list[Check]:
    node = Node(settings)
    checks = diagnosis.diagnose(settings, entry, node.system, node.journal_file)
    if uncollected := node.outbox.uncollected():
        checks.append(
            Check(
                "outbox", False, f"{len(uncollected)} trials are not in the store yet.", "benchfleet restore"
            )
        )
    return checks


def restore_host(settings: Settings, cancelling: str | None) -> StepResult:
    """See `Backend.restore`."""
    node = Node(settings)
    folders = [] if cancelling is None else (node.folder / "desks").glob("[!.]*")
    desks = [
        StepMailbox(node.folder, folder.name)
        for folder in folders
        if folder.name.startswith(cancelling or "")
    ]
    for desk in desks:
        desk.cancel("The campaign was stopped.")
    while any(desk.is_open() for desk in desks):
        time.sleep(0.1)
    problems = [
        problem for desk in desks if (ending := desk.ending("restore")) for problem in ending.problems
    ]
    if lease := node.lock.lease():
        desk = StepMailbox(node.folder, lease.trial_id)
        if desk.folder.exists() and not desk.is_open():  # Its keeper died, so there is nothing to wait for.
            problems = steps.restore(node, lease.trial_id)
    if not cancelling:
        problems = steps.restore(node)
    return StepResult(problems=problems, uncollected=node.outbox.uncollected())
