"""Slurm as a pool's scheduler, through its own commands, here or on a login node."""

import re
import shlex
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, cast

from benchfleet.backends.base import HostUnavailable, HostUnreachable, Interruption
from benchfleet.backends.pool import holder
from benchfleet.backends.pool.allocations import Allocation, Claim, Machine, Scheduler
from benchfleet.backends.remote.backend import Channel
from benchfleet.backends.remote.bootstrap import UNREACHABLE
from benchfleet.backends.remote.ssh import Address, Shell, lacks_python, quoted_path
from benchfleet.schema.measurement import Finding
from benchfleet.suite.fleet import Host
from benchfleet.suite.job import VISIBILITY_VARIABLES, looks_secret
from benchfleet.trial.launch.output import last_line
from benchfleet.trial.spec import NodeRequest, TrialSpec

_TIME_FIELDS = ("SubmitTime", "StartTime", "EndTime", "PreemptTime", "TimeLimit")
# The name comes last: those of the user's other jobs may hold anything.
_FIELDS = ("JobID", "State", "Reason", "NodeList", *_TIME_FIELDS, "Name")
_WAITING = ("PENDING", "CONFIGURING")
_LIVE = ("RUNNING", "SIGNALING", "RESIZING")
_CAUSES: dict[str, Interruption] = {
    "PREEMPTED": "preempted",
    "SUSPENDED": "preempted",
    "REQUEUED": "preempted",
    "NODE_FAIL": "node_failed",
    "BOOT_FAIL": "node_failed",
    "TIMEOUT": "time_limit",
    "DEADLINE": "time_limit",
}
# A job that is still COMPLETING doesn't show its last state, but has the reason for it.
_CAUSES_BY_REASON: dict[str, Interruption] = {
    "Preempted": "preempted",
    "NodeDown": "node_failed",
    "TimeLimit": "time_limit",
}
# The request is more than the partition or the account will ever allow.
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|\w+NotAllowed|\w+PerJob\w*"
)
_CONTROLLER_IS_AWAY = re.compile(
    "Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted"
)
_OF_AN_OUTER_JOB = re.compile("SLURM_(?!CONF|JWT|CLUSTERS)")
_IN_SERVICE = ("idle", "allocated", "mixed", "completing", "planned", "reserved")
# `srun` gets only the GPUs that it asks for. If it fails, the job lasts until a request has found out why.
_SCRIPT = """#!/bin/sh
{hide_gpus}
srun --overlap --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit --export=ALL --mpi=none \\
    ${{SLURM_GPUS_ON_NODE:+--gres=gpu:$SLURM_GPUS_ON_NODE}} sh -c {holder} || sleep 30
"""


class SlurmScheduler(Scheduler):
    """Slurm, asked for nodes as an ordinary user. `srun` reaches them."""

    def __init__(self, name: str, entry: Host, login: Address | None, worker_env: dict[str, str]) -> None:
        assert entry.slurm is not None
        self._name, self._entry, self._slurm = name, entry, entry.slurm
        self._python = entry.python or "python3"
        # Slurm keeps a job's environment on its controller's disk.
        env = {
            name: value
            for name, value in worker_env.items()
            if not (looks_secret(name) or name in VISIBILITY_VARIABLES or _OF_AN_OUTER_JOB.match(name))
        }
        self._shell = Shell(name, login, env)
        self.identity = repr(login or (env.get("SLURM_CONF"), env.get("SLURM_CLUSTERS")))

    def allocations(self) -> list[Allocation]:
        return list(allocations_in(self._squeue(_FIELDS, "--me")))

    def order(self, request: NodeRequest, spec: TrialSpec | None) -> list[str]:
        """Returns the options of `sbatch`. The fleet's come after our defaults, and so replace them."""
        slurm = self._slurm
        ours = ["--exclusive"] if slurm.exclusive else []
        if slurm.exclusive and not self._option("--mem", "--mem-per-cpu", "--mem-per-gpu"):
            ours.append("--mem=0")
        gpus = request.gpus if slurm.exclusive or request.gpus is not None else 1
        if gpus and not self._option("--gres", "--gpus", "--gpus-per-node", "--gpus-per-task", "-G"):
            ours.append(f"--gres=gpu:{gpus}")
        named = {"partition": slurm.partition, "account": slurm.account}
        ours += [f"--{option}={value}" for option, value in named.items() if value]
        fixed = [f"--nodes={request.nodes}", "--ntasks-per-node=1", "--no-requeue"]
        fixed += [f"--nodelist={request.node}"] if request.node else []
        return ["--output=/dev/null", *ours, *slurm.options, *fixed]

    def submit(self, order: Any, claim: Claim, spec: TrialSpec | None) -> None:
        source = Path(holder.__file__).read_text(encoding="utf-8")
        name, idle_s = '"benchfleet-$SLURM_JOB_ID-$SLURMD_NODENAME"', self._entry.release_after_s
        command = f"exec {quoted_path(self._python)} -I -S -c {shlex.quote(source)} {name} {idle_s}"
        # On a shared node, a job that was given no GPU must not see those of others.
        hide_gpus = "" if self._slurm.exclusive else 'export CUDA_VISIBLE_DEVICES="$CUDA_VISIBLE_DEVICES"'
        script = _SCRIPT.format(hide_gpus=hide_gpus, holder=shlex.quote(command))
        unset = [f"--unset={name}" for name in (spec.confidential.variables if spec else ())]
        self._run(["env", *unset, "sbatch", *order, f"--job-name={claim}"], script)

    def reclaim(self, allocation: Allocation, claim: Claim) -> None:
        try:
            self._run(["scontrol", "update", f"JobId={allocation.id}", f"JobName={claim}"])
        except HostUnavailable as error:  # It has most likely just ended, which the next try will see.
            raise HostUnreachable(str(error)) from None

    def release(self, allocation: Allocation) -> None:
        self._run(["scancel", "--quiet", allocation.id])

    def channel(self, allocation: Allocation, machine: Machine) -> Channel:
        srun = ["srun", f"--jobid={allocation.id}", f"--nodelist={machine.node}", "--nodes=1", "--ntasks=1"]
        srun += ["--overlap", "--mem=0", "--gres=none", "--mpi=none", "--export=ALL"]
        srun += ["--quiet", "--job-name=benchfleet"]

        def explain(status: int, errors: str) -> HostUnavailable:
            name = f"{self._name} ({machine.node})"
            if missing := re.search(r"execve\(\).*", errors):
                return lacks_python(name, self._python, missing[0])
            if self._shell.address and status == UNREACHABLE and "srun:" not in errors:
                return self._shell.explain_ssh(errors)
            return HostUnreachable(
                f"{name} can't be reached: {' '.join(errors.split())[-300:] or 'no answer'}"
            )

        return partial(self._shell.pipe, f"{shlex.join(srun)} {quoted_path(self._python)}", explain)

    def nodes(self) -> list[str]:
        partition = self._option("--partition", "-p") or self._slurm.partition
        only = {"partition": partition, "nodes": self._option("--nodelist", "-w")}
        sinfo = ["sinfo", "--noheader", "--Node", "--format=%N|%T|%P"]
        rows = self._run([*sinfo, *(f"--{option}={value}" for option, value in only.items() if value)])
        in_service = {
            node
            for node, state, part in (line.split("|") for line in rows.split())
            if state.rstrip("+~#-").startswith(_IN_SERVICE)
            and "*" not in state
            and (partition or "*" in part)
        }
        return [node for node in sorted(in_service) if not self._slurm.options or self._would_get(node)]

    def findings(self, allocation: Allocation, since: datetime) -> list[Finding]:
        if self._slurm.exclusive and not self._option("--oversubscribe", "-s"):
            return []
        nodes = {machine.node for machine in allocation.machines_in_use}
        rows = self._squeue(["JobID", "State", "EndTime", "NodeList"], f"--nodelist={','.join(nodes)}")
        others = [
            number
            for number, state, end, hostlist, *_ in (line.split("|") for line in rows.split())
            if number != allocation.id
            and nodes.intersection(hosts_in(hostlist))
            and (state == "RUNNING" or (end.isdecimal() and int(end) > since.timestamp()))
        ]
        if not others:
            return []
        evidence = (
            f"Slurm also ran job {', '.join(others[:10])} on {', '.join(sorted(nodes))} during the trial."
        )
        remedy = "Ask for whole nodes: remove `exclusive: false` from the pool's entry."
        return [Finding(code="node_shared", verdict="suspect", evidence=evidence, remedy=remedy)]

    def _would_get(self, node: str) -> bool:
        """Returns whether Slurm would grant this node under the fleet's options, such as a constraint."""
        order = self.order(NodeRequest(node=node), None)
        return self._shell.run(shlex.join(["sbatch", "--test-only", *order, "--wrap=true"])).returncode == 0

    def _option(self, *names: str) -> str | None:
        """Returns the value that the fleet's `options` give one of these options, or None."""
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument(*names, dest="value", nargs="?", const="given")
        return cast(str | None, parser.parse_known_args(self._slurm.options)[0].value)

    def _squeue(self, fields: Sequence[str], *options: str) -> str:
        form = "--Format=" + ",".join(f"{field}:|" for field in fields)
        squeue = ["env", "SLURM_TIME_FORMAT=%s", "squeue", "--noheader", "--all", "--states=all"]
        return self._run([*squeue, form, *options])

    def _run(self, command: Sequence[str], given: str = "") -> str:
        done = self._shell.run(shlex.join(command), given)
        if done.returncode == 127:
            raise HostUnavailable(
                f"{self._name}: {last_line(done.stderr)}. Put Slurm's commands on the PATH where Airflow's "
                "tasks run, or give the pool's entry `ssh` to a login node."
            )
        if done.returncode:
            error = HostUnreachable if _CONTROLLER_IS_AWAY.search(done.stderr) else HostUnavailable
            raise error(f"{self._name}: Slurm said: {' '.join(done.stderr.split())[-400:]}")
        return done.stdout


def allocations_in(output: str) -> Iterator[Allocation]:
    """Yields the allocations among the lines that `squeue` printed."""
    for line in output.splitlines():
        fields = [field.strip() for field in line.split("|")]
        if len(fields) >= len(_FIELDS) and (claim := Claim.parse(fields[len(_FIELDS) - 1])):
            yield _allocation(dict(zip(_FIELDS, fields, strict=False)), claim)


def _allocation(job: dict[str, str], claim: Claim) -> Allocation:
    number, state, reason, submitted_at = job["JobID"], job["State"], job["Reason"], float(job["SubmitTime"])
    if state in _WAITING and not _HOPELESS.fullmatch(reason):
        reason = state.title() if reason == "None" else reason
        return Allocation(number, claim, "waiting", submitted_at, reason)
    nodes = hosts_in(job["NodeList"])
    machines = [Machine(node, node, f"benchfleet-{number}-{node}") for node in nodes]
    is_preempted = job["PreemptTime"].isdecimal()  # Set while the job still runs, in its grace time.
    if state in _LIVE and not is_preempted:
        start, end = job["StartTime"], job["EndTime"]
        ends_at = float(end) if end.isdecimal() and job["TimeLimit"] != "UNLIMITED" else None
        limit_s = ends_at and ends_at - float(start)
        return Allocation(number, claim, "running", submitted_at, "", None, machines, limit_s, ends_at)
    cause = "preempted" if is_preempted else _CAUSES.get(state) or _CAUSES_BY_REASON.get(reason)
    shown_state = ("PREEMPTED" if is_preempted else state) + ("" if reason == "None" else f" ({reason})")
    shown_state += ", and can never start as it was asked for" if state in _WAITING else ""
    where = f" on {job['NodeList']}" if nodes else ""
    cause = cause or ("allocation_ended" if nodes else None)
    reason = f"Slurm's job {number}{where} is {shown_state}."
    return Allocation(number, claim, "ended", submitted_at, reason, cause, machines)


def hosts_in(hostlist: str) -> list[str]:
    """Returns the names in one of Slurm's host lists: `a[08-10,12],b` is a08, a09, a10, a12 and b."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^]]*])+", hostlist):
        parts = re.split(r"\[([^]]*)]", pattern)
        choices = (list(_numbers(part)) if place % 2 else [part] for place, part in enumerate(parts))
        hosts += map("".join, product(*choices))
    return hosts


def _numbers(ranges: str) -> Iterator[str]:
    for first, _, last in (each.partition("-") for each in ranges.split(",")):
        yield from (str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1))
