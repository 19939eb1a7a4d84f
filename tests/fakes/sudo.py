"""A sudo that runs the real helper against a temporary tree, and only records the programs it would start."""

import json
import sys
from pathlib import Path

from benchfleet.trial.host import helper
from benchfleet.trial.host.tuning import HELPER

_SCRIPT = """\
#!{python} -IS
import importlib.util, json, pathlib, subprocess, sys, types

def record(name, entry):
    with open({folder!r} + "/" + name + ".jsonl", "a") as file:
        print(json.dumps(list(entry)), file=file)

if sys.argv[1:] == ["-n", "--list", {installed!r}]:
    sys.exit(0)
if sys.argv[1:3] != ["-n", {installed!r}]:
    sys.exit("sudo: a password is required")
spec = importlib.util.spec_from_file_location("helper", {source!r})
helper = importlib.util.module_from_spec(spec)
spec.loader.exec_module(helper)
helper.ROOT = pathlib.Path({root!r})
helper.subprocess = types.SimpleNamespace(
    run=lambda command, **_: record("commands", command), CalledProcessError=subprocess.CalledProcessError
)
record("verbs", sys.argv[3:])
sys.exit(helper.main(sys.argv[3:]))
"""


def fake_sudo(folder: Path, host_root: Path, python=sys.executable, source=helper.__file__) -> Path:
    """Put `folder` first on PATH. As under the documented sudoers line, only the helper may run."""
    assert host_root.resolve() != Path("/")
    folder.mkdir(parents=True, exist_ok=True)
    sudo = folder / "sudo"
    places = {"folder": str(folder), "root": str(host_root), "source": str(source)}
    sudo.write_text(_SCRIPT.format(python=python, installed=HELPER, **places))
    sudo.chmod(0o755)
    return sudo


def verbs_run(sudo: Path) -> list[list[str]]:
    """Each call of the helper: its verb, and the arguments."""
    return _records(sudo.with_name("verbs.jsonl"))


def commands_run(sudo: Path) -> list[list[str]]:
    """The programs that the helper would have started."""
    return _records(sudo.with_name("commands.jsonl"))


def _records(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
