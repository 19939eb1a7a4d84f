"""Running commands through OpenSSH's client, so that `~/.ssh/config` applies."""

import os
import re
import shlex
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, cast

from benchfleet.backends.base import HostUnavailable, HostUnreachable
from benchfleet.backends.remote.backend import LONGEST_SILENCE_S, Channel, Pipe
from benchfleet.backends.remote.bootstrap import UNREACHABLE
from benchfleet.suite.base import digest
from benchfleet.trial.launch.output import last_line

_Explain = Callable[[int, str], HostUnavailable]
"""From a command's exit status and standard error to the error to raise."""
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
_CHECK_S = 10
_FIXES = {
    "IDENTIFICATION HAS CHANGED": (
        "Its host key has changed. Ask its owner whether it should have; then remove the old key with "
        "`ssh-keygen -R`, and log in once with `{ssh}` to accept the new one."
    ),
    "Host key verification failed": "Its host key is not known. Log in once with `{ssh}` to accept it.",
    "Permission denied": (
        "It refused the login. Make `{ssh}` work without a prompt: copy your key there with `ssh-copy-id`, "
        "and load it with `ssh-add` if it has a passphrase. If it wants a second factor, give it a "
        "ControlPath and ControlPersist in your ssh configuration, and log in once with `-M`."
    ),
    "Too many authentication failures": "It refused the login. Name the key with `-i` in its `options`.",
    "Bad configuration option": "Correct its `options` in fleet.yaml, or your ssh configuration.",
    "usage: ssh": "Correct its `options` in fleet.yaml.",
}


@dataclass(frozen=True)
class Address:
    """What ssh needs to reach one machine."""

    target: str
    options: list[str] = field(default_factory=list)
    key_files: dict[str, str] = field(default_factory=dict, repr=False)
    """The text of the file for each of ssh's options. The files last only as long as a call."""

    def host_name(self) -> str:
        """Returns the target's host name as `~/.ssh/config` resolves it, or the target if ssh can't say."""
        with suppress(FileNotFoundError):
            command = ["ssh", "-G", *self.options, "--", self.target]
            config = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, text=True).stdout
            if match := re.search(r"^hostname (\S+)$", config, re.MULTILINE):
                return match[1]
        return self.target

    def has_open_connection(self) -> bool:
        """Returns whether the user keeps a connection open at their own ControlPath.

        Keys of our own rule that out, since nothing says that it was made with them.
        """
        check = ["ssh", "-O", "check", *self.options, "--", self.target]
        with suppress(FileNotFoundError, subprocess.TimeoutExpired):
            run = partial(subprocess.run, capture_output=True, stdin=subprocess.DEVNULL, timeout=_CHECK_S)
            return not self.key_files and run(check).returncode == 0
        return False


@dataclass(frozen=True)
class Shell:
    """A place to run shell commands: this machine, or another one over SSH."""

    name: str
    """The name of the fleet's entry, for errors."""
    address: Address | None
    """None for this machine."""
    env: Mapping[str, str] | None = field(default=None, repr=False)
    """The environment of commands on this machine."""

    def run(self, command: str, given: str = "") -> "subprocess.CompletedProcess[str]":
        """Runs a command to its end. Raises HostUnavailable if ssh fails, but not if the command does."""
        with self._started(command, subprocess.PIPE) as process:
            try:
                output, errors = process.communicate(given.encode(), LONGEST_SILENCE_S)
            except subprocess.TimeoutExpired:
                raise HostUnreachable(f"{self.name}: no answer within {LONGEST_SILENCE_S} s.") from None
        texts = (stream.decode(errors="replace") for stream in (output, errors))
        done = subprocess.CompletedProcess(command, process.returncode, *texts)
        if self.address and done.returncode == UNREACHABLE:
            raise self.explain_ssh(done.stderr)
        return done

    @contextmanager
    def pipe(self, program: str, explain: _Explain, arguments: Sequence[str]) -> Iterator[Pipe]:
        """Starts `program`, which is shell text, with `arguments` quoted, and yields its streams.

        If it ends without an answer, `explain` makes the error from its exit status and stderr.
        """
        command = f"{program} {shlex.join(arguments)}"
        with tempfile.TemporaryFile() as stderr, self._started(command, stderr) as process:

            def explained() -> HostUnavailable:
                status = process.wait()
                stderr.seek(0)
                return explain(status, stderr.read().decode(errors="replace"))

            stdin, stdout = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
            yield Pipe(stdin, stdout, process.terminate, explained)

    def explain_ssh(self, errors: str) -> HostUnavailable:
        """Returns the error, with its fix, for what ssh printed when it failed."""
        assert self.address is not None
        last, by_hand = last_line(errors), shlex.join(["ssh", *self.address.options, self.address.target])
        if fix := next((fix for sign, fix in _FIXES.items() if sign in errors), None):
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
        if address.has_open_connection():  # Behind a second factor, that is the only way in.
            options = _OPTIONS | {"ControlMaster": "no"}
        else:
            options = _OPTIONS | {"ControlPath": str(_private_folder() / digest(asdict(address)))}
        with ExitStack() as files:
            for name, text in address.key_files.items():
                file = files.enter_context(tempfile.NamedTemporaryFile("w", dir=_private_folder()))
                print(text.strip(), file=file, flush=True)
                options[name] = file.name
            ours = [f"-o{name}={value}" for name, value in options.items()]
            yield ["ssh", *address.options, *ours, "--", address.target]


def ssh_channel(shell: Shell, python: str) -> Channel:
    """Returns the channel to an SSH host's Python."""

    def explain(status: int, errors: str) -> HostUnavailable:
        if status == UNREACHABLE or status < 0:
            return shell.explain_ssh(errors)
        if status in (126, 127):
            return lacks_python(shell.name, python, last_line(errors))
        return HostUnavailable(
            f"{shell.name}: {python} exited with {status}: {last_line(errors).rstrip('.')}. "
            "It must be Python 3.9 or later, and programs must be allowed to run from its home folder. "
            "Name another as `python` in the host's fleet entry, or set BENCHFLEET_HOME there."
        )

    return partial(shell.pipe, quoted_path(python), explain)


def lacks_python(name: str, python: str, errors: str) -> HostUnavailable:
    """Returns the error for a machine that doesn't have this Python."""
    return HostUnavailable(
        f"{name} has no {python}: {errors}. "
        "Install Python 3.9 or later there, or give its path as `python` in the host's fleet entry."
    )


def quoted_path(path: str) -> str:
    """Returns a path quoted for a shell, which is left to expand a leading `~/`."""
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def _private_folder() -> Path:
    """Returns this user's folder for keys and for control sockets, whose paths must be short."""
    folder = Path(f"/tmp/benchfleet-ssh-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    state = folder.lstat()
    if state.st_uid != os.getuid() or not stat.S_ISDIR(state.st_mode) or state.st_mode & 0o077:
        raise HostUnavailable(f"{folder} is not a folder of this user's alone; remove it.")
    return folder
