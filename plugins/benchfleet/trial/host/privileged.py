"""Calling the helper through sudo."""

import getpass
import os
import shlex
import subprocess

from benchfleet.errors import BenchfleetError
from benchfleet.trial.host import helper

HELPER = "/usr/local/sbin/benchfleet-helper"


class Refused(BenchfleetError):
    """sudo or the helper did not do it."""


def as_root(verb: str, *arguments: str) -> None:
    _sudo(HELPER, verb, *arguments)


def helper_is_permitted() -> bool:
    try:
        _sudo("--list", HELPER)
    except Refused:
        return False
    return True


def install_commands() -> str:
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


def _sudo(*arguments: str) -> None:
    try:
        done = subprocess.run(
            ["sudo", "-n", *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
    except FileNotFoundError:
        raise Refused("sudo is not installed") from None
    if done.returncode:
        raise Refused((done.stderr or done.stdout).strip() or f"the helper exited with {done.returncode}")
