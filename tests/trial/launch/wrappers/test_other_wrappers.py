import json
import subprocess
import sys

import pytest

from benchfleet.errors import BadInput
from benchfleet.suite.job import Wrapper
from benchfleet.trial.launch.launcher import Wrapped, wrap

STAND_IN = """
import json, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(json.dumps({"type": "printf", "data": "benchfleet-attached"}), flush=True)
signal.sigwait([signal.SIGINT])
print(json.dumps({"type": "map", "data": {"@job": {"12": 1}}}))
print(json.dumps({"type": "map", "data": {"@bytes_read": {"python": 512}}}))
"""


def run_under_bpftrace(folder, stand_in, job):
    """The path holds only the stand-in, so no probe is ever attached."""
    if stand_in:
        (folder / "bpftrace").write_text(f"#!{sys.executable}\n{stand_in}")
        (folder / "bpftrace").chmod(0o755)
    wrapped = wrap("bpftrace", None, [sys.executable, "-c", job], folder)
    return wrapped, subprocess.run(wrapped.command, env={"PATH": str(folder)}, capture_output=True, text=True)


def test_bpftrace_needs_root_and_passes_on_the_exit_code(tmp_path):
    wrapped, finished = run_under_bpftrace(tmp_path, STAND_IN, "print('a b'); raise SystemExit(7)")
    assert (wrapped.needs_root, finished.returncode, finished.stdout) == (True, 7, "a b\n")
    assert json.loads(wrapped.files[0].read_text()) == {"bytes_read": {"python": 512}}


@pytest.mark.parametrize(("stand_in", "cause"), [(None, "install it"), ("raise SystemExit(1)", "no probes")])
def test_a_job_never_runs_untraced(tmp_path, stand_in, cause):
    _, finished = run_under_bpftrace(tmp_path, stand_in, "print('ran')")
    assert (finished.returncode, finished.stdout) == (1, "")
    assert cause in finished.stderr


def test_none_and_a_users_own_command(tmp_path):
    assert wrap("none", None, ["train"], tmp_path) == Wrapped(["train"], False, [])
    own = Wrapper(command=["catbpf", "--stats"], root=True)
    assert wrap("catbpf", own, ["train"], tmp_path) == Wrapped(["catbpf", "--stats", "train"], True, [])
    with pytest.raises(BadInput, match="command"):
        wrap("catbpf", Wrapper(), ["train"], tmp_path)
