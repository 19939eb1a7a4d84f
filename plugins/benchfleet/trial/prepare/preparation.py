"""What a trial's steps pass on to its measured run, through the host's lease."""

from __future__ import annotations

from pydantic import BaseModel

from benchfleet.schema.finding import Finding
from benchfleet.schema.measurement import Action
from benchfleet.schema.record import IdleReading
from benchfleet.trial.resources.provide import Provided


class Preparation(BaseModel):
    provisioned: bool = False
    """By ProvisionHostOperator, so a restore follows."""
    provided: Provided | None = None
    batch_size: int | None = None
    """Where a rule chose it."""
    idle: dict[str, IdleReading] = {}
    """By GPU UUID, where the cooldown saw the card at rest."""
    rest_s: float | None = None
    actions: list[Action] = []
    findings: list[Finding] = []
    release: list[str] | None = None
    """The command that ends the host's reservation."""
    uses_docker: bool = False
    docker_url: str | None = None

    def record(self, *actions: Action) -> None:
        """A step that runs again replaces what it said before."""
        names = {action.action for action in actions}
        self.actions = [*(action for action in self.actions if action.action not in names), *actions]
