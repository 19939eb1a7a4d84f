"""A job in an Apptainer container. To the host that is an ordinary process, so ProcessRunner runs it."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from benchfleet.errors import BenchfleetError
from benchfleet.suite.job import Container
from benchfleet.trial.launch.base import Launch
from benchfleet.trial.launch.docker import Mount, mounts_of
from benchfleet.trial.launch.process import job_environment

_GPU_FLAGS = {"nvidia": ["--nv"], "amd": ["--rocm"], None: []}


def find_program(env: Mapping[str, str]) -> str:
    """Returns the path of `apptainer` or else `singularity`, or raises an error that says how to get one."""
    for name in ("apptainer", "singularity"):
        if path := shutil.which(name, path=env.get("PATH")):
            return path
    raise BenchfleetError(
        "this host has no `apptainer` or `singularity` on its PATH; install one, or load its module in "
        "~/.bashrc"
    )


def variable_prefix(program: str) -> str:
    """Returns how the program's own variables begin. Singularity doesn't read Apptainer's."""
    return Path(program).name.upper()


def in_apptainer(
    job: Launch, container: Container, host_env: Mapping[str, str], trial_dir: Path, gpu_vendor: str | None
) -> Launch:
    """Returns the job as an `apptainer exec` command. `job.env` is all that the container gets."""
    mounts = mounts_of(container, job.workdir)
    if container.workdir is None:
        mounts.insert(0, Mount(job.workdir, str(job.workdir)))
    program = find_program(host_env)
    command = [
        *(program, "--quiet", "exec", "--no-privs", *_GPU_FLAGS[gpu_vendor]),
        # Without --no-eval, Apptainer expands `$(…)` in the values of variables.
        *("--cleanenv", "--no-eval"),
        # Not the user's own home, whose Python packages would come before the image's.
        *("--home", str(trial_dir), "--no-mount", "cwd"),
        *(word for mount in mounts for word in ("--mount", _as_option(mount))),
        *("--pwd", container.workdir or str(job.workdir)),
        *(container.image, *(container.entrypoint or ()), *job.command),
    ]
    # Not with --env, since anyone can read a command line.
    passed = {f"{variable_prefix(program)}ENV_{name}": value for name, value in job_environment(job).items()}
    return replace(job, command=command, env={**host_env, **passed})


def variable_in(
    name: str, job: Launch, container: Container, host_env: Mapping[str, str], trial_dir: Path
) -> str:
    """Returns a variable as the job would see it. An image sets them in scripts, so only a run tells."""
    job = replace(job, command=["/bin/sh", "-c", f'printf "\\n%s" "${name}"'])
    launch = in_apptainer(job, container.model_copy(update={"entrypoint": None}), host_env, trial_dir, None)
    answer = subprocess.run(launch.command, env=launch.env, stdin=subprocess.DEVNULL, capture_output=True)
    return os.fsdecode(answer.stdout.rpartition(b"\n")[2])


def _as_option(mount: Mount) -> str:
    if not mount.source.exists():
        raise BenchfleetError(f"{mount.source} doesn't exist; make it, or correct container.mounts")
    fields = ["type=bind", f"source={mount.source}", f"destination={mount.target}", *["ro"] * mount.read_only]
    # Apptainer reads it as a line of CSV.
    return ",".join('"{}"'.format(field.replace('"', '""')) for field in fields)
