"""From a trial's placement to its placeholders, and to the meeting of its nodes."""

from __future__ import annotations

from typing import Any

from benchfleet.suite.base import digest
from benchfleet.trial.desk import Step, StepMailbox
from benchfleet.trial.node import Node
from benchfleet.trial.peers.group import Peers
from benchfleet.trial.spec import Placement, TrialSpec

# Below torchrun's default ports, Kubernetes's node ports and those that Linux gives to outgoing connections.
_MASTER_PORTS = range(20_000, 29_000, 2)


def master_port(trial_id: str) -> int:
    """The job's own. The nodes meet on the next one."""
    return _MASTER_PORTS[int(digest(trial_id), 16) % len(_MASTER_PORTS)]


def node_values(trial: TrialSpec) -> dict[str, Any]:
    placement = trial.placement or Placement()
    return {
        "node_rank": placement.rank,
        "node_count": len(placement.nodes) or 1,
        "master_addr": placement.master_addr,
        "master_port": master_port(trial.id),
    }


def join_peers(node: Node, trial: TrialSpec, step: Step) -> None:
    """Sets `node.peers`, which the caller closes, and waits for every node to begin this step."""

    def stop(reason: str) -> None:
        node.stop_reason = node.stop_reason or reason
        if step != "measure":  # Only the keeper can end a download or a build.
            StepMailbox(node.folder, trial.id).cancel(node.stop_reason)

    if (placement := trial.placement) and len(placement.nodes) > 1:
        node.peers = Peers(placement.nodes, placement.rank, lambda: node.stop_reason, stop)
        port = master_port(trial.id) + 1
        node.peers.join(placement.master_addr, port, f"{trial.id} {step}", trial.entry.down_after_s)
        node.peers.wait_for_turn()
