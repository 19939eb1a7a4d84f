"""Slurm as a pool's scheduler, through its own commands, here or on a login node."""

import logging
import re
import shlex
import time
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, cast

from benchfleet.backends.base import HostUnavailable, HostUnreachable, Interruption, JobFailure
from benchfleet.backends.pool import holder
from benchfleet.backends.pool.allocations import Allocation, Claim, Machine, Scheduler
from benchfleet.backends.remote.backend import Channel
from benchfleet.backends.remote.bootstrap import NODES_VARIABLE, UNREACHABLE
from benchfleet.backends.remote.ssh import Address, Shell, lacks_python, quoted_path
from benchfleet.schema.measurement import Finding
from benchfleet.suite.fleet import Host
from benchfleet.suite.job import VISIBILITY_VARIABLES, looks_secret
from benchfleet.trial.launch.output import last_line
from benchfleet.trial.spec import NodeRequest, TrialSpec

log = logging.getLogger(__name__)
_TIME_FIELDS = ("SubmitTime", "StartTime", "EndTime", "PreemptTime", "TimeLimit")
# The name comes last: those of the user's other jobs may hold anything.
_FIELDS = ("JobID", "State", "Reason", "NodeList", *_TIME_FIELDS, "Name")
_WAITING = ("PENDING", "CONFIGURING")
_LIVE = ("RUNNING", "SIGNALING", "RESIZING")
_CAUSES: dict[str, Interruption | JobFailure] = {
    "PREEMPTED": "preempted",
    "SUSPENDED": "preempted",
    "REQUEUED": "preempted",
    "NODE_FAIL": "node_failed",
    "BOOT_FAIL": "node_failed",
    "TIMEOUT": "time_limit",
    "DEADLINE": "time_limit",
    "OUT_OF_MEMORY": "out_of_memory",
}
# A job that is still COMPLETING doesn't show its last state, but has the reason for it.
_CAUSES_BY_REASON: dict[str, Interruption] = {
    "Preempted": "preempted",
    "NodeDown": "node_failed",
    "TimeLimit": "time_limit",
}
# These follow from the request alone, so no other job's end can clear them.
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|\w+NotAllowed|QOSMin\w+"
    r"|\w+Per(Job\w*|Node)|MaxMemPerLimit|DependencyNeverSatisfied|Reservation(Deleted|Invalid)"
)
_CONTROLLER_IS_AWAY = re.compile(
    "Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted"
)
_OF_AN_OUTER_JOB = re.compile("SLURM_(?!CONF|JWT|CLUSTERS)")
_IN_SERVICE = ("idle", "allocated", "mixed", "completing", "planned", "reserved")
# A login's defaults would hide jobs from `squeue`, and keep `scancel` from ending ours.
_FILTERS = {
    "squeue": ("ACCOUNT", "LICENSES", "NAMES", "PARTITION", "QOS", "USERS"),
    "scancel": ("ACCOUNT", "BATCH", "INTERACTIVE", "NAME", "PARTITION", "QOS", "STATE", "USER", "WCKEY"),
}
# `squeue` forgets an ended job after MinJobAge, which is 300 s unless a site shortens it.
_JOBS_ARE_REMEMBERED_S = 60
_GPU_OPTIONS = ("--gres", "--gpus", "--gpus-per-node", "--gpus-per-task", "-G")
_CPU_OPTIONS = ("--cpus-per-task", "-c", "--cpus-per-gpu", "--mincpus", "--tres-per-task")
_MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
_CLUSTER_OPTIONS = ("--clusters", "--cluster", "-M")
# A node may keep some of its cores and memory from all jobs.
_USABLE_SHARE = 0.9
_SHARES_OF_A_NODE_WITHOUT_GPUS = 4
# From these, `srun` would give the holder what one task was to have, and so confine every rank to that.
_PER_TASK_VARIABLES = (
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU", "SLURM_TRES_PER_TASK"),
    *("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_EXACT"),
)
# `srun` gets only the GPUs that it asks for. If it fails, the job lasts until a request has found out why.
_SCRIPT = """#!/bin/sh
{hide_gpus}
env {unset} \\
    srun --overlap --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit --export=ALL --mpi=none \\
    ${{SLURM_GPUS_ON_NODE:+--gres=gpu:$SLURM_GPUS_ON_NODE}} \\
    env ${{SLURM_CPUS_PER_TASK:+SLURM_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK}} sh -c {holder} || sleep 30
"""


@dataclass(frozen=True)
class _Node:
    name: str
    is_in_service: bool
    cpus: int
    memory_mib: int
    gpus: int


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
        self._cluster = self._option(*_CLUSTER_OPTIONS)
        self.identity = repr((login or (env.get("SLURM_CONF"), env.get("SLURM_CLUSTERS")), self._cluster))

    def allocations(self) -> list[Allocation]:
        return list(allocations_in(self._squeue(_FIELDS, "--me")))

    def order(self, request: NodeRequest, spec: TrialSpec | None) -> list[str]:
        """Returns the options of `sbatch`. The fleet's come after our defaults, and so replace them."""
        self._check_options()
        slurm = self._slurm
        ours = ["--exclusive"] if slurm.exclusive else []
        if slurm.exclusive and not self._option(*_MEMORY_OPTIONS):
            ours.append("--mem=0")
        gpus = request.gpus if slurm.exclusive or request.gpus is not None else 1
        if gpus and not self._option(*_GPU_OPTIONS):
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
        per_task = " ".join(f"--unset={name}" for name in _PER_TASK_VARIABLES)
        script = _SCRIPT.format(hide_gpus=hide_gpus, unset=per_task, holder=shlex.quote(command))
        secrets = list(spec.confidential.variables) if spec else []
        sbatch = partial(self._run, "sbatch", *order, f"--job-name={claim}", given=script, unset=secrets)
        share = self._fair_share(order)
        try:
            sbatch(*share)
        except HostUnavailable as error:
            if not share or isinstance(error, HostUnreachable):
                raise
            log.warning("Asking for the site's default in place of %s. %s", shlex.join(share), error)
            sbatch()

    def reclaim(self, allocation: Allocation, claim: Claim) -> None:
        try:
            self._run("scontrol", "update", f"JobId={allocation.id}", f"JobName={claim}")
        except HostUnavailable as error:  # It has most likely just ended, which the next try will see.
            raise HostUnreachable(str(error)) from None

    def release(self, allocation: Allocation) -> None:
        self._run("scancel", "--quiet", allocation.id)

    def channel(self, allocation: Allocation, machine: Machine) -> Channel:
        nodes = ",".join(each.node for each in allocation.machines_in_use)
        srun = ["env", f"{NODES_VARIABLE}={nodes}", *self._program("srun"), f"--jobid={allocation.id}"]
        srun += [f"--nodelist={machine.node}", "--nodes=1", "--ntasks=1"]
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
        in_service = {node.name for node in self._partitions_nodes() if node.is_in_service}
        return [node for node in sorted(in_service) if not self._slurm.options or self._would_get(node)]

    def findings(self, allocation: Allocation, since: datetime) -> list[Finding]:
        """Returns a finding if the trial had neighbours. A partition can allow them despite `--exclusive`."""
        nodes = {machine.node for machine in allocation.machines_in_use}
        on_nodes, age_s = f"--nodelist={','.join(nodes)}", round(time.time() - since.timestamp())
        printed = self._squeue(["JobID", "State", "EndTime", "NodeList"], on_nodes)
        if age_s > _JOBS_ARE_REMEMBERED_S:
            sacct = ["--noheader", "--parsable2", "--allusers", "--allocations", "--state=RUNNING", on_nodes]
            sacct += [f"--starttime=now-{age_s}", "--endtime=now", "--format=JobIDRaw,State,End,NodeList"]
            with suppress(HostUnavailable):  # Not every cluster keeps accounts.
                printed += self._run("sacct", *sacct)
        others = {
            number
            for number, state, end, hostlist in _rows(printed, 4)
            if number != allocation.id
            and nodes.intersection(hosts_in(hostlist))
            and state != "SUSPENDED"  # It has made way, and its end is still to come.
            and (state == "RUNNING" or (end.isdecimal() and int(end) > since.timestamp()))
        }
        if not others:
            return []
        jobs = ", ".join(sorted(others)[:10])
        evidence = f"Slurm also ran job {jobs} on {', '.join(sorted(nodes))} during the trial."
        remedy = "Ask for whole nodes: remove `exclusive: false` from the pool's entry."
        if self._slurm.exclusive:
            remedy = "Choose a partition without OverSubscribe=FORCE, and no `options` that share nodes."
        return [Finding(code="node_shared", verdict="suspect", evidence=evidence, remedy=remedy)]

    def _check_options(self) -> None:
        if self._option("--container-image", "--container-name", "--container"):
            raise HostUnavailable(
                f"{self._name}: `options` can't name a container, such as Pyxis's --container-image. It "
                "would hold only the batch script, so the job would run outside its image. Give the job "
                "`container: {engine: apptainer, image: IMAGE}`."
            )
        if self._cluster == "all" or "," in (self._cluster or ""):
            raise HostUnavailable(
                f"{self._name}: --clusters must name one cluster, since each has its own job numbers and "
                "hardware. Give each an entry in the fleet."
            )

    def _fair_share(self, order: Sequence[str]) -> list[str]:
        """Returns the options that ask for a share of a node, where the fleet's leave its size to Slurm.

        It is the share of the GPUs that the order takes, on the node that has the least for each.
        """
        if self._slurm.exclusive:
            return []
        count = re.search(r"(?:^|:)(\d+)(?:,|$)", _option_in(order, _GPU_OPTIONS) or "")
        gpus, nodes = max(int(count[1]), 1) if count else 1, self._partitions_nodes()
        parts = {
            node: _USABLE_SHARE * min(gpus / (node.gpus or _SHARES_OF_A_NODE_WITHOUT_GPUS), 1)
            for node in [node for node in nodes if node.gpus >= gpus] or nodes
        }
        share = []
        if parts and not self._option(*_CPU_OPTIONS):
            cpus = min(node.cpus * part for node, part in parts.items())
            share.append(f"--cpus-per-task={max(round(cpus), 1)}")
        # Where Slurm doesn't count memory, a node says that it has 1 MiB.
        memory_mib = min((int(node.memory_mib * part) for node, part in parts.items()), default=0)
        if memory_mib and not self._option(*_MEMORY_OPTIONS):
            share.append(f"--mem={memory_mib}M")
        return share

    def _partitions_nodes(self) -> list[_Node]:
        partition = self._option("--partition", "-p") or self._slurm.partition
        only = {"partition": partition, "nodes": self._option("--nodelist", "-w")}
        options = [f"--{option}={value}" for option, value in only.items() if value]
        printed = self._run("sinfo", "--noheader", "--Node", "--format=%N|%T|%P|%c|%m|%G", *options)
        return [
            _Node(
                name,
                state.rstrip("+~#-").startswith(_IN_SERVICE) and "*" not in state,
                int(cpus),
                int(memory_mib),
                sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)", gres))),
            )
            for name, state, part, cpus, memory_mib, gres in _rows(printed, 6)
            if (cpus + memory_mib).isdecimal() and (partition or "*" in part)
        ]

    def _would_get(self, node: str) -> bool:
        """Returns whether Slurm would grant this node under the fleet's options, such as a constraint."""
        order = self.order(NodeRequest(node=node), None)
        return self._shell.run(shlex.join(["sbatch", "--test-only", *order, "--wrap=true"])).returncode == 0

    def _option(self, *names: str) -> str | None:
        """Returns the value that the fleet's `options` give one of these options, or None."""
        return _option_in(self._slurm.options, names)

    def _squeue(self, fields: Sequence[str], *options: str) -> str:
        form = "--Format=" + ",".join(f"{field}:|" for field in fields)
        return self._run("squeue", "--noheader", "--all", "--states=all", form, *options)

    def _program(self, name: str) -> list[str]:
        """Returns the start of one of Slurm's commands, aimed at the cluster that `options` name."""
        return [name, f"--clusters={self._cluster}"] if self._cluster else [name]

    def _run(self, program: str, *arguments: str, given: str = "", unset: Sequence[str] = ()) -> str:
        filters = (f"{program.upper()}_{name}" for name in _FILTERS.get(program, ()))
        env = ["env", *(f"--unset={name}" for name in (*unset, *filters))]
        env += ["SLURM_TIME_FORMAT=%s"] if program in ("squeue", "sacct") else []
        done = self._shell.run(shlex.join([*env, *self._program(program), *arguments]), given)
        if done.returncode == 127:
            raise HostUnavailable(
                f"{self._name}: {last_line(done.stderr)}. Put Slurm's commands on the PATH where Airflow's "
                "tasks run, or give the pool's entry `ssh` to a login node."
            )
        if done.returncode:
            error = HostUnreachable if _CONTROLLER_IS_AWAY.search(done.stderr) else HostUnavailable
            raise error(f"{self._name}: Slurm said: {' '.join(done.stderr.split())[-400:]}")
        return done.stdout


def _option_in(arguments: Sequence[str], names: Sequence[str]) -> str | None:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*names, dest="value", nargs="?", const="given")
    return cast(str | None, parser.parse_known_args(arguments)[0].value)


def _rows(printed: str, field_count: int) -> Iterator[list[str]]:
    """Yields the first fields of each line that has enough of them, which a login's greeting hasn't."""
    for line in printed.splitlines():
        if len(fields := line.split("|")) >= field_count:
            yield [field.strip() for field in fields[:field_count]]


def allocations_in(output: str) -> Iterator[Allocation]:
    """Yields the allocations among the lines that `squeue` printed."""
    for fields in _rows(output, len(_FIELDS)):
        if claim := Claim.parse(fields[-1]):
            yield _allocation(dict(zip(_FIELDS, fields, strict=True)), claim)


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
