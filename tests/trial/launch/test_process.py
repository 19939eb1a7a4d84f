import os
import queue
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchfleet.clock import Clock
from benchfleet.errors import BenchfleetError
from benchfleet.trial.launch import process as leftovers
from benchfleet.trial.launch.base import Launch, follow_job
from benchfleet.trial.launch.process import ProcessRunner

PATIENCE_S = 120
FORKSERVER_JOB = """
import multiprocessing, time

def work():
    while time.process_time() < 0.7:
        pass

if __name__ == "__main__":
    worker = multiprocessing.get_context("forkserver").Process(target=work)
    worker.start()
    worker.join()
"""


@pytest.fixture
def start(tmp_path):
    runners = []

    def started(*command, env=None, as_root=False):
        chunks = queue.Queue()
        env = {"PATH": os.environ["PATH"], **(env or {})}
        runners.append(ProcessRunner(Launch(str(tmp_path), command, env, tmp_path, as_root)))
        runners[-1].start(lambda stream, chunk: chunks.put((stream, chunk)))
        return runners[-1], lambda: chunks.get(timeout=PATIENCE_S)

    yield started
    for runner in runners:
        runner.close()


def test_a_program_that_buffers_pipes_is_heard_while_it_runs(start):
    runner, heard = start("perl", "-e", 'print "first\\n"; sleep 600')
    assert (heard(), runner.wait(0)) == (("stdout", b"first\n"), None)


def test_the_exit_and_the_last_output_arrive(start):
    runner, heard = start("sh", "-c", "cat; printf last >&2; exit 3")
    assert (runner.wait(PATIENCE_S).code, heard()) == (3, ("stderr", b"last"))


def test_a_job_that_ignores_sigterm_is_killed(start, monkeypatch):
    monkeypatch.setattr(leftovers, "STOP_GRACE_S", 0.1)
    runner, heard = start("sh", "-c", "trap '' TERM; echo ready; while :; do sleep 1; done")
    heard()
    runner.stop()
    assert runner.wait(PATIENCE_S).code == -signal.SIGKILL


@pytest.mark.parametrize("escape", ["", "setsid", "env -i", "setsid env -i"])
def test_a_daemon_is_the_jobs_own_and_ends_with_it(start, escape):
    runner, heard = start("sh", "-c", f"{escape} /bin/sh -c 'echo $$; while :; do /bin/sleep 1; done' &")
    daemon = psutil.Process(int(heard()[1]))
    runner.wait(PATIENCE_S)
    assert (runner.owns(daemon.pid), runner.owns(os.getpid())) == (True, False)
    runner.close()
    assert not leftovers.is_alive(daemon)


def test_a_command_that_cannot_start_is_named(start):
    with pytest.raises(BenchfleetError, match="absent: No such file"):
        start("./absent")


def test_the_callers_own_children_are_not_the_jobs(start):
    earlier = subprocess.Popen(["sleep", "600"], start_new_session=True)
    runner, _ = start("sleep", "600")
    later = subprocess.Popen(["sleep", "600"])
    owned = [runner.owns(child.pid) for child in (earlier, later)]
    runner.close()
    for child in (earlier, later):
        child.send_signal(signal.SIGUSR1)
    assert (owned, earlier.wait(), later.wait()) == ([False, False], -signal.SIGUSR1, -signal.SIGUSR1)


def test_a_job_sees_its_own_daemon_go(start):
    runner, _ = start("sh", "-c", "pid=$(sleep 0.1 >&- & echo $!); while kill -0 $pid; do sleep 0.05; done")
    assert follow_job(runner, 30, Clock(), lambda: None).interruption is None


def test_the_cpu_time_of_a_forkservers_children_is_the_jobs(start, tmp_path):
    (tmp_path / "job.py").write_text(FORKSERVER_JOB)
    runner, _ = start(sys.executable, "job.py")
    assert runner.wait(PATIENCE_S).code == 0
    runner.close()
    assert 0.7 <= runner.wait(0).cpu_s < 1.4


def test_a_root_job_gets_its_environment_through_a_sudo_that_keeps_none(start, tmp_path):
    (sudo := tmp_path / "sudo").write_text('#!/bin/sh\necho "$@" > log; shift; exec env -i SUDO_UID=7 "$@"\n')
    sudo.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TOKEN": "hunter 2", "LD_LIBRARY_PATH": "/cuda"}
    _, heard = start("sh", "-c", 'echo "$TOKEN|$LD_LIBRARY_PATH|$SUDO_UID|$(cat)"', env=env, as_root=True)
    assert heard() == ("stdout", b"hunter 2|/cuda|7|\n")
    assert "hunter" not in (tmp_path / "log").read_text()


def test_a_stopped_script_does_not_go_on_to_its_next_command(start, tmp_path, monkeypatch):
    nested = 'if [ $1 = 0 ]; then echo ready; sleep 600; else sh "$0" $(($1 - 1)); fi; : > went_on'
    (tmp_path / "nested.sh").write_text(nested)
    runner, heard = start("sh", "nested.sh", "6")
    heard()
    terminate = psutil.Process.terminate
    # As on a busy host, where the job gets to run between one signal and the next.
    monkeypatch.setattr(psutil.Process, "terminate", lambda process: (terminate(process), time.sleep(0.05)))
    runner.stop()
    assert runner.wait(PATIENCE_S).code == -signal.SIGTERM
    assert not (tmp_path / "went_on").exists()
