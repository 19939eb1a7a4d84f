"""Runs a job while bpftrace counts its I/O. Run as a script, as root: `SUMMARY.json COMMAND…`.

bpftrace's own `-c` splits the command at spaces, runs it as root and loses its exit code.
"""

import json
import os
import pwd
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

_READS = ("read", "pread64", "readv", "recvfrom", "recvmsg")
_WRITES = ("write", "pwrite64", "writev", "sendto", "sendmsg")
_ATTACHED = "benchfleet-attached"


def _exits_of(calls: tuple[str, ...]) -> str:
    return ", ".join(f"tracepoint:syscalls:sys_exit_{call}" for call in calls)


# Only descendants of $1, this script, are counted. The kernel bounds each map.
_PROGRAM = f"""
tracepoint:sched:sched_process_fork /tid == $1 || @job[(int64)tid]/ {{ @job[(int64)args->child_pid] = 1; }}
tracepoint:sched:sched_process_exit /@job[(int64)tid]/ {{ delete(@job[(int64)tid]); }}
tracepoint:syscalls:sys_enter_openat /@job[(int64)tid]/ {{ @opens[str(args->filename)] = count(); }}
{_exits_of(_READS)} /@job[(int64)tid] && args->ret >= 0/
    {{ @calls[probe] = count(); @bytes_read[comm] = sum(args->ret); }}
{_exits_of(_WRITES)} /@job[(int64)tid] && args->ret >= 0/
    {{ @calls[probe] = count(); @bytes_written[comm] = sum(args->ret); }}
interval:ms:100 /!@attached/ {{ @attached = 1; printf("{_ATTACHED}\\n"); }}
"""


def main(output: str, *command: str) -> int:
    """Runs the command under bpftrace, writes the counts to `output`, and returns the job's exit code."""
    try:
        tracer = subprocess.Popen(
            ["bpftrace", "-f", "json", "-B", "line", "-e", _PROGRAM, str(os.getpid())],
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return _fail(f"bpftrace can't start: {error.strerror}; install it on this host")
    assert tracer.stdout is not None
    with tracer:
        if not any(_ATTACHED in line for line in tracer.stdout):
            return _fail("bpftrace attached no probes, so the job was not started")
        try:
            exit_code = _run_job(command)
            traced_throughout = tracer.poll() is None
        finally:
            tracer.send_signal(signal.SIGINT)  # It prints its maps as it exits.
        messages = [json.loads(line) for line in tracer.stdout if line.startswith("{")]
    maps = {
        name.removeprefix("@"): counts
        for message in messages
        if message["type"] == "map"
        for name, counts in message["data"].items()
        if name not in ("@job", "@attached")
    }
    Path(output).write_text(json.dumps(maps, indent=1), encoding="utf-8")
    if exit_code == 0 and not traced_throughout:
        return _fail("bpftrace ended before the job did, so this was not a traced run")
    return exit_code


def _run_job(command: tuple[str, ...]) -> int:
    try:
        job = subprocess.Popen(command, **_caller_of_sudo())
    except OSError as error:
        return _fail(f"{command[0]} can't start: {error.strerror}")
    signal.signal(signal.SIGTERM, lambda *_: job.terminate())
    exit_code = job.wait()
    return exit_code if exit_code >= 0 else 128 - exit_code


def _caller_of_sudo() -> dict[str, Any]:
    """Returns the options that start the job as the user who called sudo. Only the tracer needs root."""
    if os.geteuid() != 0 or "SUDO_UID" not in os.environ:
        return {}
    user = pwd.getpwuid(int(os.environ["SUDO_UID"]))
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}


def _fail(reason: str) -> int:
    print(reason, file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
