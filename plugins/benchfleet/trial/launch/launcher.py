"""Turning a trial into commands that can run on this machine."""

from __future__ import annotations

import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from benchfleet.errors import BadInput, TrialNotRun
from benchfleet.schema.measurement import Status
from benchfleet.suite.job import VISIBILITY_VARIABLES, Container, Wrapper
from benchfleet.suite.placeholders import fill, fill_command
from benchfleet.trial.host.limits import job_limits
from benchfleet.trial.launch.apptainer import in_apptainer, variable_in
from benchfleet.trial.launch.base import EarlyStop, Launch, Runner, follow_job, inheritable_env
from benchfleet.trial.launch.docker import ContainerRunner, docker_client, image_env, required_login
from benchfleet.trial.launch.output import JobOutput
from benchfleet.trial.launch.process import ProcessRunner
from benchfleet.trial.launch.wrappers import bpftrace_launcher, strace_summary
from benchfleet.trial.node import Node, Preparation
from benchfleet.trial.probe.folder import ProbeFolder
from benchfleet.trial.resources.base import ResourceContext
from benchfleet.trial.secrets import Secrets
from benchfleet.trial.spec import TrialSpec

_COMPILER_CACHE_KEPT_S = 24 * 3600
_STRACE_FILE = "strace.json"
_BPFTRACE_FILE = "bpftrace.json"
# Isolated, so that the job's PYTHONPATH or virtual environment can't change what these scripts import.
_PYTHON = [sys.executable, "-I", "-S"]


class Launcher:
    """The maker of runners for one trial's job and hooks, with its placeholders, GPUs and secrets."""

    def __init__(self, node: Node, trial: TrialSpec, preparation: Preparation) -> None:
        self.node, self.trial, self.preparation = node, trial, preparation
        self.job = trial.case.job
        self.trial_dir = node.trial_dir(trial.id)
        self.suite_dir = node.folder / trial.suite_dir
        self.selection = node.gpus_for(trial)
        self.gpu_uuids = [gpu.info.uuid for gpu in self.selection.gpus]
        self.wrapper_files: list[Path] = []
        self._env_templates = self.job.env | trial.confidential.env
        settings = trial.case.settings
        self.probe = ProbeFolder(self.trial_dir, settings.probe, settings.mode, **trial.probe_task)

    @property
    def values(self) -> dict[str, Any]:
        """The value of each placeholder that is known so far. A suite's own replaces a built-in one."""
        provided, batch_size = self.preparation.provided, self.preparation.batch_size
        return (
            {"suite_dir": self.suite_dir, "workloads": self.node.folder / self.trial.workloads}
            | {"python": sys.executable, "trial_dir": self.trial_dir}
            | {"repetition": self.trial.repetition, "gpu_count": len(self.selection.ids)}
            | self.trial.node_values
            | self.trial.case.values
            | (provided.values if provided else {})
            | ({"batch_size": batch_size} if batch_size else {})
        )

    @property
    def workdir(self) -> Path:
        """The folder that the job starts in."""
        return self.suite_dir / self._path(self.job.workdir)

    @property
    def secrets(self) -> Secrets:
        """The values to mask in the job's output and files."""
        return Secrets.of(self.job, {**self.node.env, **self._env_so_far()})

    @property
    def env_values(self) -> Secrets:
        """The values to mask in text for the warehouse, where anything in `env` counts as a secret."""
        return Secrets([*self.secrets.values, *(v for v in self._env_so_far().values() if len(v) >= 6)])

    def resource_context(self) -> ResourceContext:
        """Returns the context in which this machine makes the trial's resources."""
        node, trial, login_of = self.node, self.trial, self.trial.confidential.registries.get
        return ResourceContext(
            home=node.settings.home,
            entry=trial.entry,
            campaign_id=trial.campaign_id,
            trial_id=trial.id,
            suite_dir=self.suite_dir,
            env=inheritable_env(node.env),
            secrets=self.secrets,
            docker=self._docker,
            registry_login=lambda name: required_login(name, login_of).user_and_password,
        )

    def data_paths(self) -> list[Path]:
        """Returns the paths that the job names as its `data`."""
        return [self.workdir / self._path(path) for path in self.job.data]

    def empty_trial_dir(self) -> None:
        """Makes the job's scratch folder anew."""
        folder = self.trial_dir
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():  # A container leaves files that only root can remove, but anyone can move.
            folder.rename(folder.with_name(f"{folder.name}.left-{uuid4().hex[:8]}"))
        folder.mkdir(parents=True)

    def command(self, extra: Sequence[str] = ()) -> list[str]:
        """Returns the job's command and any extra arguments, with their placeholders filled in."""
        return fill_command([*self.job.command, *extra], self.values)

    def hook_runner(self, command: Sequence[str]) -> Runner:
        """Returns the runner of a `before` or `after` command, which never runs in the container."""
        return self._process_runner(fill_command(command, self.values))

    def job_runner(self, extra: Sequence[str] = (), is_measured: bool = True) -> Runner:
        """Returns the job's runner. Only a run that is measured gets the wrapper and the probe."""
        command = self.command(extra)
        if is_measured:
            self.probe.fill(job_limits(self.trial).cpus)
        if self.job.container and self.trial.pod_image_id:
            return self._pod_runner(command, self.job.container)
        if self.job.container:
            return self._container_runner(command, self.job.container)
        return self._process_runner(*self._wrap(command)) if is_measured else self._process_runner(command)

    def run_unmeasured(
        self, runner: Runner, log_file: Path, timeout_s: float | None, stop_reason: Callable[[], str | None]
    ) -> tuple[Status, str | None]:
        """Runs a hook or a try of a batch size to its end, and returns its status and reason."""

        def interruption() -> EarlyStop | None:
            return ("cancelled", reason) if (reason := stop_reason()) else None

        with closing(JobOutput(log_file, self.secrets, echo=self.node.echo)) as output, closing(runner):
            runner.start(output.add)
            job_exit = follow_job(runner, timeout_s, self.node.clock, interruption)
        return job_exit.status(output)

    def note_success(self) -> None:
        """Notes that the job has succeeded, and so has left its graphs in any cache of its campaign."""
        if self.trial.has_own_compiler_cache:
            with suppress(OSError):  # A job in Docker has no such cache, and a disk can be full.
                self._compiled_marker.touch()

    def _docker(self, base_url: str | None, connection_id: str | None) -> Any:
        return docker_client(base_url, connection_id, self.trial.confidential.registries.get)

    def _env_so_far(self) -> dict[str, str]:
        """Returns the job's `env`, filled in but for the placeholders of resources that are yet to come."""
        env, values = dict(self._env_templates), self.values
        for name, text in self._env_templates.items():
            with suppress(KeyError):
                env[name] = fill(text, values)
        return env

    def _job_env(self) -> dict[str, str]:
        """Returns what the job asks for: the variables in its `secrets`, and its own `env`."""
        listed = {name: self.node.env[name] for name in self.job.secrets if name in self.node.env}
        return listed | {name: fill(text, self.values) for name, text in self._env_templates.items()}

    def _pod_runner(self, command: list[str], container: Container) -> Runner:
        """Returns a plain process, since the pod is the job's container, and began in its image's folder."""
        entrypoint = fill_command(container.entrypoint or [], self.values)
        workdir = Path.cwd() / self._path(container.workdir or ".")
        return self._process_runner([*entrypoint, *command], workdir=workdir)

    def _process_runner(
        self, command: list[str], as_root: bool = False, workdir: Path | None = None
    ) -> Runner:
        env = self._with_gpus(inheritable_env(self.node.env) | self._compiler_cache_env() | self._job_env())
        env |= self.probe.env(lambda: env.get("PYTHONPATH"))
        return ProcessRunner(Launch(self.trial.id, command, env, workdir or self.workdir, as_root))

    def _compiler_cache_env(self) -> dict[str, str]:
        """Returns the variables for a campaign's own cache of `torch.compile`, and removes stale caches."""
        if not self.trial.has_own_compiler_cache:
            return {}
        (cache := self._compiler_cache).mkdir(parents=True, exist_ok=True)
        cache.touch()
        for other in cache.parent.iterdir():
            with suppress(OSError):  # Another node may share this home.
                if other.stat().st_mtime < cache.stat().st_mtime - _COMPILER_CACHE_KEPT_S:
                    shutil.rmtree(other)
        # Even with nothing to compile, the compiler starts its workers. That keeps a core busy during the
        # measured steps, and the job's exit waits for them.
        no_workers = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} if self._compiled_marker.exists() else {}
        return {"TORCHINDUCTOR_CACHE_DIR": str(cache), **no_workers}

    @property
    def _compiler_cache(self) -> Path:
        return self.node.folder / "compiler-caches" / self.trial.campaign_id

    @property
    def _compiled_marker(self) -> Path:
        """A file that says that the campaign's cache has this job's graphs. A learning run has others."""
        name = f"compiled-{self.trial.case.id}" + "-learning" * ("learning_seed" in self.trial.probe_task)
        return self._compiler_cache / name

    def _with_gpus(self, env: dict[str, str]) -> dict[str, str]:
        # Where no card could be listed, a job that named none is left to find what it can.
        if not (self.selection.ids or self.trial.case.settings.gpus is not None or self.node.system.gpus):
            return env
        # Last, because another CUDA_DEVICE_ORDER would make the numbers mean other cards.
        return {name: v for name, v in env.items() if name not in VISIBILITY_VARIABLES} | self.selection.env()

    def _container_runner(self, command: list[str], container: Container) -> Runner:
        assert self.preparation.provided is not None
        values = self.values

        def filled(field: Any) -> Any:
            if isinstance(field, list):
                return fill_command(field, values)
            return fill(field, values) if isinstance(field, str) else field

        options = {name: filled(field) for name, field in container}
        options["image"] = self.preparation.provided.image_id
        if self.node.peers.are_several:  # Behind Docker's bridge, the other nodes couldn't reach the job.
            options["network"] = options["network"] or "host"
        env, container = self._job_env(), container.model_copy(update=options)
        if container.engine == "apptainer":
            job = Launch(self.trial.id, command, self._with_gpus(env), self.workdir.absolute())
            vendor = self.selection.vendor if self.selection.ids else None
            where = (container, inheritable_env(self.node.env), self.trial_dir)
            probe_env = self.probe.env(lambda: variable_in("PYTHONPATH", job, *where))
            return ProcessRunner(in_apptainer(replace(job, env={**job.env, **probe_env}), *where, vendor))
        client = self._docker(self.trial.entry.docker_url, None)
        env |= self.probe.env(lambda: (image_env(client, container.image) | env).get("PYTHONPATH"))
        return ContainerRunner(
            Launch(self.trial.id, command, env, self.workdir),
            container,
            client,
            trial_dir=self.trial_dir,
            gpu_vendor=self.selection.vendor,
            gpu_ids=self.selection.ids,
            host_root=self.node.settings.host_root,
        )

    def _wrap(self, command: list[str]) -> tuple[list[str], bool]:
        """Returns the command under the case's wrapper, and whether that needs root."""
        name = self.trial.case.settings.wrapper
        if wrapper := self.trial.case.suite.wrappers.get(name):
            lists = {key: fill_command(getattr(wrapper, key), self.values) for key in ("command", "paths")}
            wrapper = wrapper.model_copy(update=lists | {"paths": list(filter(None, lists["paths"]))})
        wrapped = wrap(name, wrapper, command, self.trial_dir)
        self.wrapper_files = wrapped.files
        if wrapped.needs_root and "root_wrappers" not in self.trial.entry.allow:
            raise TrialNotRun(
                f"The wrapper {name} needs root, and the host's fleet entry lacks root_wrappers."
            )
        return wrapped.command, wrapped.needs_root

    def _path(self, text: str) -> Path:
        return Path(fill(text, self.values)).expanduser()


@dataclass(frozen=True)
class Wrapped:
    """A job's command under a wrapper, such as a tracer."""

    command: list[str]
    needs_root: bool
    files: list[Path]
    """What the wrapper leaves in the trial's folder, unless it is killed first."""


def wrap(name: str, wrapper: Wrapper | None, command: list[str], trial_dir: Path) -> Wrapped:
    """Returns the command under the wrapper `name`. `wrapper` is the suite's entry for it, filled in."""
    wrapper = wrapper or Wrapper()
    if name == "none":
        return Wrapped(command, needs_root=False, files=[])
    if wrapper.command:
        return Wrapped([*wrapper.command, *command], wrapper.root, files=[])
    if name == "strace":
        summary = trial_dir.absolute() / _STRACE_FILE
        summarise = shlex.join([*_PYTHON, strace_summary.__file__, str(summary), *wrapper.paths])
        strace = ["strace", *strace_summary.STRACE_OPTIONS, "-o", f"|exec {summarise}", "--"]
        return Wrapped([*strace, *command], wrapper.root, [summary])
    if name == "bpftrace":
        summary = trial_dir.absolute() / _BPFTRACE_FILE
        return Wrapped([*_PYTHON, bpftrace_launcher.__file__, str(summary), *command], True, [summary])
    raise BadInput(f"wrappers.{name}: give the `command` to put before the job's")
