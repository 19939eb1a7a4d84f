"""Running commands through OpenSSH's client, so that `~/.ssh/config` applies."""

import os
import re
import shlex
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, cast

from benchfleet.backends.base import HostUnavailable, HostUnreachable
from benchfleet.backends.remote.backend import LONGEST_SILENCE_S, Pipe
from benchfleet.backends.remote.bootstrap import UNREACHABLE
from benchfleet.suite.base import digest

# For each of these, ssh takes the first value that it is given: a fleet entry's, then ours, then its files'.
_OPTIONS = {
    "BatchMode": "yes",
    "StrictHostKeyChecking": "yes",
    "ConnectTimeout": "10",
    "ServerAliveInterval": "10",
    "ServerAliveCountMax": "3",
    "RequestTTY": "no",
    "RemoteCommand": "none",
    "ClearAllForwardings": "yes",
    # A trial makes a dozen calls, and a handshake for each would be dead time.
    "ControlMaster": "auto",
    "ControlPersist": "15",
}
_FIXES = {
    "IDENTIFICATION HAS CHANGED": (
        "Its host key has changed. Ask its owner whether it should have; then remove the old key with "
        "`ssh-keygen -R`, and log in once with `{ssh}` to accept the new one."
    ),
    "Host key verification failed": "Its host key is not known. Log in once with `{ssh}` to accept it.",
    "Permission denied": (
        "It refused the login. Make `{ssh}` work without a prompt: copy your key there with `ssh-copy-id`, "
        "and load it with `ssh-add` if it has a passphrase."
    ),
    "Too many authentication failures": "It refused the login. Name the key with `-i` in its `options`.",
    "Bad configuration option": "Correct its `options` in fleet.yaml, or your ssh configuration.",
    "usage: ssh": "Correct its `options` in fleet.yaml.",
}


@dataclass(frozen=True)
class Address:
    target: str
    options: list[str] = field(default_factory=list)
    key_files: dict[str, str] = field(default_factory=dict, repr=False)
    """The text of the file for each of ssh's options. The files last only as long as a call."""

    def host_name(self) -> str:
        """As `~/.ssh/config` resolves the target. If ssh can't say, the first call to the host tells why."""
        with suppress(FileNotFoundError):
            command = ["ssh", "-G", *self.options, "--", self.target]
            said = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, text=True).stdout
            if found := re.search(r"^hostname (\S+)$", said, re.MULTILINE):
                return found[1]
        return self.target


@dataclass(frozen=True)
class Shell:
    name: str
    """Of the fleet's entry, for errors."""
    address: Address | None
    """None for this machine."""
    env: Mapping[str, str] | None = field(default=None, repr=False)
    """For commands on this machine."""

    def run(self, command: str, given: str = "") -> "subprocess.CompletedProcess[str]":
        """Raises HostUnavailable if ssh fails. A command's own failure is the caller's to explain."""
        with self._started(command, subprocess.PIPE) as process:
            try:
                output, said = process.communicate(given.encode(), LONGEST_SILENCE_S)
            except subprocess.TimeoutExpired:
                raise HostUnreachable(f"{self.name}: no answer within {LONGEST_SILENCE_S} s.") from None
        texts = (stream.decode(errors="replace") for stream in (output, said))
        done = subprocess.CompletedProcess(command, process.returncode, *texts)
        if self.address and done.returncode == UNREACHABLE:
            raise self.explain_ssh(done.stderr)
        return done

    @contextmanager
    def pipe(self, command: str, explain: Callable[[int, str], HostUnavailable]) -> Iterator[Pipe]:
        """`explain` gets the exit status, and what the command said on standard error."""
        with tempfile.TemporaryFile() as said, self._started(command, said) as process:

            def explained() -> HostUnavailable:
                status = process.wait()
                said.seek(0)
                return explain(status, said.read().decode(errors="replace"))

            streams = (cast(IO[bytes], stream) for stream in (process.stdin, process.stdout))
            yield Pipe(next(streams), next(streams), process.terminate, explained)

    def explain_ssh(self, said: str) -> HostUnavailable:
        assert self.address is not None
        last, by_hand = last_line(said), shlex.join(["ssh", *self.address.options, self.address.target])
        if fix := next((fix for sign, fix in _FIXES.items() if sign in said), None):
            return HostUnavailable(f"{self.name}: {fix.format(ssh=by_hand)} ssh said: {last}")
        return HostUnreachable(
            f"{self.name} can't be reached: {last.rstrip('.') or 'it stopped answering'}. "
            f"Check that it is up, and that `{by_hand}` works where Airflow's tasks run."
        )

    @contextmanager
    def _started(self, command: str, stderr: int | IO[bytes]) -> Iterator["subprocess.Popen[bytes]"]:
        with self._runner() as runner:
            try:
                process = subprocess.Popen(
                    [*runner, command if self.address else f"exec {command}"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    env=None if self.address else self.env,
                    start_new_session=True,  # With no terminal, not even a jump host's ssh can prompt.
                )
            except FileNotFoundError:
                raise HostUnavailable(
                    f"{self.name}: this machine has no `ssh`; install OpenSSH's client."
                ) from None
            try:
                yield process
            finally:
                process.terminate()
                with suppress(BrokenPipeError), process:
                    pass

    @contextmanager
    def _runner(self) -> Iterator[list[str]]:
        if (address := self.address) is None:
            yield ["/bin/sh", "-c"]
            return
        options = _OPTIONS | {"ControlPath": str(_private_folder() / digest(asdict(address)))}
        with ExitStack() as files:
            for name, text in address.key_files.items():
                file = files.enter_context(tempfile.NamedTemporaryFile("w", dir=_private_folder()))
                print(text.strip(), file=file, flush=True)
                options[name] = file.name
            ours = [f"-o{name}={value}" for name, value in options.items()]
            yield ["ssh", *address.options, *ours, "--", address.target]


def last_line(said: str) -> str:
    return next((line.strip()[:300] for line in reversed(said.splitlines()) if line.strip()), "")


def quoted_path(path: str) -> str:
    """For a shell, which is left to fill in a leading `~/`."""
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def _private_folder() -> Path:
    """For sockets, whose paths must be short, and for keys."""
    folder = Path(f"/tmp/benchfleet-ssh-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    state = folder.lstat()
    if state.st_uid != os.getuid() or not stat.S_ISDIR(state.st_mode) or state.st_mode & 0o077:
        raise HostUnavailable(f"{folder} is not a folder of this user's alone; remove it.")
    return folder


@dataclass(frozen=True)
class SshChannel:
    shell: Shell
    python: str

    def __call__(self, arguments: Sequence[str]) -> AbstractContextManager[Pipe]:
        return self.shell.pipe(f"{quoted_path(self.python)} {shlex.join(arguments)}", self._explain)

    def _explain(self, status: int, said: str) -> HostUnavailable:
        if status == UNREACHABLE or status < 0:
            return self.shell.explain_ssh(said)
        if status in (126, 127):
            return lacks_python(self.shell.name, self.python, last_line(said))
        return HostUnavailable(
            f"{self.shell.name}: {self.python} exited with {status}: {last_line(said).rstrip('.')}. "
            "It must be Python 3.9 or later, and programs must be allowed to run from its home folder. "
            "Name another as `python` in the host's fleet entry, or set BENCHFLEET_HOME there."
        )


def lacks_python(name: str, python: str, said: str) -> HostUnavailable:
    return HostUnavailable(
        f"{name} has no {python}: {said}. "
        "Install Python 3.9 or later there, or give its path as `python` in the host's fleet entry."
    )
