"""Changing a host's settings and emptying its caches through the privileged helper."""

from __future__ import annotations

import getpass
import json
import logging
import os
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from benchfleet.atomic import write_atomically
from benchfleet.schema.measurement import Action
from benchfleet.suite.job import Tuning
from benchfleet.trial.host import helper
from benchfleet.trial.host.helper import CPUS
from benchfleet.trial.sensors.activity import memory_sizes, read_lines
from benchfleet.trial.sensors.gpu import Gpu, GpuLost, GpuSetting

log = logging.getLogger(__name__)
HELPER = "/usr/local/sbin/benchfleet-helper"
Values = dict[str, str]
"""By CPU number or GPU UUID, or under "" for the host as a whole."""
_PER_CPU_FILES = {
    "cpu_governor": "scaling_governor",
    "cpu_energy_preference": "energy_performance_preference",
}
_CLOCK_LOCK = "gpu_clock_lock"
_SWAP_HEADROOM = 1.25


def run_as_root(verb: str, *arguments: str) -> str | None:
    """Runs one of the helper's verbs through sudo, and returns why that was refused, if it was."""
    return _sudo(HELPER, verb, *arguments)


def helper_is_permitted() -> bool:
    """Returns whether sudo lets this user run the helper without a password."""
    return _sudo("--list", HELPER) is None


def install_commands() -> str:
    """Returns the shell commands that install the helper and let this user run it."""
    line = shlex.quote(f"{_sudoers_user()} ALL=(root) NOPASSWD: {HELPER}")
    return (
        f"sudo install -o root -m 755 {shlex.quote(helper.__file__)} {HELPER} && "
        f"echo {line} | sudo tee /etc/sudoers.d/benchfleet"
    )


def _sudoers_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A pod's user is often in no /etc/passwd.
        return f"#{os.getuid()}"


def _sudo(*arguments: str) -> str | None:
    command = ["sudo", "-n", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        return "sudo is not installed"
    if done.returncode:
        return (done.stderr or done.stdout).strip() or f"the helper exited with {done.returncode}"
    return None


def _run_each_as_root(verb: str, calls: Iterable[Sequence[str]]) -> str | None:
    """Runs the verb with each list of arguments, even after a refusal, and returns the last refusal."""
    refusals = [refusal for arguments in calls if (refusal := run_as_root(verb, *arguments))]
    return refusals[-1] if refusals else None


class Tuner:
    """The reader and writer of a host's settings. A journal on disk keeps the values to put back."""

    def __init__(self, journal: Path, host_root: Path, gpus: Callable[[], Sequence[Gpu]]) -> None:
        self._journal_path, self._cpus, self._gpus = journal, host_root / CPUS, gpus

    def apply(self, tuning: Tuning, allowed: Collection[str], gpu_uuids: Collection[str]) -> list[Action]:
        """Changes the settings that are requested and allowed, and returns an action for each request."""
        if tuning.gpu_persistence is None and "gpu_persistence" in allowed:
            # Without it the driver unloads between two steps, and forgets these.
            is_needed = tuning.gpu_power_limit_w or tuning.gpu_clocks_mhz
            tuning = tuning.model_copy(update={"gpu_persistence": True if is_needed else None})
        return [
            self._set(name, value, allowed, gpu_uuids) for name, value in requested_values(tuning).items()
        ]

    def drift(self, tuning: Tuning, gpu_uuids: Collection[str]) -> dict[str, str]:
        """Returns the present value of each setting that is not as requested."""
        drift = {}
        for name, value in requested_values(tuning).items():
            current = self.read(name)
            targets = current.keys() & set(gpu_uuids) if name.startswith("gpu_") else current
            if wrong := {target: current[target] for target in targets if current[target] != value}:
                drift[name] = _summary(wrong)
        return drift

    def cpu_settings(self) -> dict[str, str]:
        """Returns the CPUs' present governor, energy preference and turbo, where the host has them."""
        return {
            name: _summary(current) for name in (*_PER_CPU_FILES, "turbo") if (current := self.read(name))
        }

    def restore(self) -> list[str]:
        """Puts the journal's values back, and returns the failures, which stay in it for the next try."""
        journal = self.journal()
        problems = []
        for name in reversed(list(journal)):
            if name == _CLOCK_LOCK:
                problem = _run_each_as_root("gpu_unlock_clocks", ([uuid] for uuid in journal[name]))
            else:
                problem = self._write(name, journal[name])
            if problem:
                problems.append(f"{name} was not put back to {_summary(journal[name])}: {problem}")
            else:
                log.info("Put %s back to %s", name, _summary(journal.pop(name)))
        self._save(journal)  # Last, so that a full disk can't stop a setting from being put back.
        return problems

    def journal(self) -> dict[str, Values]:
        """Returns the earlier values of the settings that a trial has changed."""
        return json.loads(self._journal_path.read_bytes()) if self._journal_path.exists() else {}

    def read(self, name: str) -> Values:
        """Returns a setting's present values, which are none where the host lacks it."""
        if name in _PER_CPU_FILES:
            files = self._cpus.glob(f"cpu[0-9]*/cpufreq/{_PER_CPU_FILES[name]}")
            return {file.parts[-3][3:]: lines[0] for file in sorted(files) if (lines := read_lines(file))}
        if name == "turbo":
            if no_turbo := read_lines(self._cpus / "intel_pstate/no_turbo"):
                return {"": "1" if no_turbo == ["0"] else "0"}
            return {"": boost[0]} if (boost := read_lines(self._cpus / "cpufreq/boost")) else {}
        return {gpu.info.uuid: value for gpu in self._gpus() if (value := _gpu_setting(gpu, name))}

    def _set(self, name: str, value: str, allowed: Collection[str], gpu_uuids: Collection[str]) -> Action:
        current = self.read(name)
        if name.startswith("gpu_"):
            if not gpu_uuids:
                return Action(action=name, done=True, detail="The job has no GPU to set.")
            current = {uuid: current[uuid] for uuid in gpu_uuids} if current.keys() >= set(gpu_uuids) else {}
            if name == "gpu_clocks" and not current:
                return self._lock_clocks(value, allowed, gpu_uuids)
        differing = {target: earlier for target, earlier in current.items() if earlier != value}
        if not current:
            return Action(action=name, done=False, detail="This host doesn't have that setting.")
        if not differing:
            return Action(action=name, done=True, detail=f"Already {value}.")
        if name not in allowed:
            detail = f"Left at {_summary(current)}: the host's fleet entry doesn't allow {name}."
            return Action(action=name, done=False, detail=detail)
        if name == "cpu_governor":
            # A governor overwrites the preference, and amd-pstate doesn't bring it back with the earlier one.
            self._remember("cpu_energy_preference", self.read("cpu_energy_preference"))
        self._remember(name, differing)
        if problem := self._write(name, dict.fromkeys(differing, value)):
            return Action(action=name, done=False, detail=f"Not set to {value}: {problem}")
        return Action(action=name, done=True, detail=f"Set to {value}, from {_summary(differing)}.")

    def _lock_clocks(self, value: str, allowed: Collection[str], gpu_uuids: Collection[str]) -> Action:
        """Locks the clocks of cards without application clocks. A lock can't be read, only removed."""
        if "gpu_clocks" not in allowed:
            return Action(action="gpu_clocks", done=False, detail="The host's fleet entry doesn't allow it.")
        for uuid in gpu_uuids:
            before = self.journal()
            self._remember(_CLOCK_LOCK, {uuid: "unlocked"})
            if refusal := run_as_root("gpu_lock_clocks", uuid, value):
                self._save(before)
                return Action(action="gpu_clocks", done=False, detail=f"Not locked at {value}: {refusal}")
        return Action(action="gpu_clocks", done=True, detail=f"Locked at {value}.")

    def _remember(self, name: str, earlier: Values) -> None:
        """Adds earlier values to the journal. One that is there already is older, so it stays."""
        if earlier:
            journal = self.journal()
            self._save(journal | {name: earlier | journal.get(name, {})})

    def _write(self, name: str, values: Values) -> str | None:
        """Sets the values, and returns what is wrong when they are read back, if anything."""
        current = self.read(name)
        targets_by_value = defaultdict(list)
        for target, value in values.items():
            if current.get(target) != value:
                targets_by_value[value].append(target)
        calls = []
        for value, targets in targets_by_value.items():
            if name in _PER_CPU_FILES:
                calls.append([value, ",".join(targets)])
            else:
                calls += [[target, value] if target else [value] for target in targets]
        refusal = _run_each_as_root(name, calls)
        now = self.read(name)
        wrong = {target: now.get(target, "nothing") for target in values if now.get(target) != values[target]}
        return (refusal or f"it reads back as {_summary(wrong)}") if wrong else None

    def _save(self, journal: Mapping[str, Values]) -> None:
        if journal:
            write_atomically(self._journal_path, json.dumps(journal).encode())
        else:
            self._journal_path.unlink(missing_ok=True)


def requested_values(tuning: Tuning) -> dict[str, str]:
    """Returns each setting that a suite asks for, as the helper takes it, in the order to set them."""
    clocks, limit_w = tuning.gpu_clocks_mhz, tuning.gpu_power_limit_w
    switch = {True: "1", False: "0", None: None}
    values = {
        "cpu_governor": tuning.cpu_governor,
        "turbo": switch[tuning.turbo],
        # Persistence comes before the other GPU settings, which last only while the driver is loaded.
        "gpu_persistence": switch[tuning.gpu_persistence],
        "gpu_power_limit": None if limit_w is None else f"{limit_w:g}",
        "gpu_clocks": None if clocks is None else f"{clocks.memory},{clocks.graphics}",
    }
    return {name: value for name, value in values.items() if value is not None}


def _gpu_setting(gpu: Gpu, name: str) -> str | None:
    try:
        return gpu.setting(cast(GpuSetting, name))
    except GpuLost:
        return None


def _summary(values: Values) -> str:
    return " and ".join(sorted(set(values.values())))


def drop_caches(allowed: Collection[str], host_root: Path, data: Sequence[Path]) -> list[Action]:
    """Empties swap and the page cache, or else evicts the job's `data` from it. Returns the actions."""
    dropped = _as_root_if_allowed("drop_caches", allowed, "Synced, and dropped the whole page cache.")
    return [dropped, *([] if dropped.done else [_evict(data)]), _reset_swap(allowed, host_root)]


def _as_root_if_allowed(verb: str, allowed: Collection[str], detail: str) -> Action:
    if verb not in allowed:
        return Action(action=verb, done=False, detail=f"The host's fleet entry doesn't allow {verb}.")
    refusal = run_as_root(verb)
    return Action(action=verb, done=not refusal, detail=f"Refused: {refusal}" if refusal else detail)


def _reset_swap(allowed: Collection[str], host_root: Path) -> Action:
    sizes = memory_sizes(host_root / "proc")
    if "reset_swap" in allowed:
        if not sizes.keys() >= {"SwapTotal", "SwapFree", "MemAvailable"}:
            return Action(action="reset_swap", done=False, detail="The use of swap can't be read.")
        swapped_bytes = sizes["SwapTotal"] - sizes["SwapFree"]
        if not swapped_bytes:
            return Action(action="reset_swap", done=True, detail="Swap was already empty.")
        if swapped_bytes * _SWAP_HEADROOM > sizes["MemAvailable"]:
            detail = f"Free memory can't safely hold the {swapped_bytes / 2**20:,.0f} MiB in swap."
            return Action(action="reset_swap", done=False, detail=detail)
    return _as_root_if_allowed("reset_swap", allowed, "Emptied swap.")


def _evict(data: Sequence[Path]) -> Action:
    if not data:
        return Action(action="evict_data", done=False, detail="The job names no `data` to evict.")
    evicted, problems = 0, []
    for path in _files(data):
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                # Pages that are still to be written can't be evicted. A read-only image refuses to sync.
                with suppress(OSError):
                    os.fdatasync(descriptor)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            finally:
                os.close(descriptor)
            evicted += 1
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
    detail = f"Evicted {evicted:,} of the job's files with posix_fadvise."
    failures = f" {len(problems):,} failed, such as {problems[0]}." if problems else ""
    return Action(action="evict_data", done=not problems, detail=detail + failures)


def _files(data: Sequence[Path]) -> Iterator[Path]:
    for path in data:
        yield from (file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
