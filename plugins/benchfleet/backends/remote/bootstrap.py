"""What a remote machine runs first. It comes on standard input, and starts or installs the host side.

Its arguments are the host side's version, `serve` or `_install`, and under a scheduler the holder's name. It
must parse in any Python 3, so that one that is too old can be named.
"""

import json
import os
import sys

GREETING = "benchfleet answers:"
"""Whatever comes before this line was printed by the login shell."""
UNREACHABLE = 255
"""The exit status that says that another try may work. It is ssh's own."""
NODES_VARIABLE = "_BENCHFLEET_SLURM_NODES"
"""Tells the holder the trial's nodes, which can be fewer than its allocation's."""
_KEPT_UNUSED_S = 30 * 86400
_HOLDER_STARTS_WITHIN_S = 5


def _answer(fields):  # type: (object) -> None
    print(json.dumps(fields))
    sys.exit()


def _install(folder):  # type: (str) -> None
    import compileall
    import shutil
    import tarfile
    import tempfile
    import time

    versions = os.path.dirname(folder)
    os.makedirs(versions, exist_ok=True)
    for name in os.listdir(versions):
        if time.time() - os.stat(os.path.join(versions, name)).st_mtime > _KEPT_UNUSED_S:
            shutil.rmtree(os.path.join(versions, name), ignore_errors=True)
    partial = tempfile.mkdtemp(dir=versions)
    try:
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|gz", errorlevel=2) as archive:
            archive.extraction_filter = lambda member, _: member
            archive.extractall(partial)
        compileall.compile_dir(partial, ddir=folder, quiet=2)
        if not os.path.isdir(folder):  # A machine that shares this home may have been quicker.
            os.rename(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _hand_over(holder, folder):  # type: (str, str) -> None
    """Has the allocation's own process run the host side on our standard streams, and waits for its end."""
    import socket
    import struct
    import time

    connection = socket.socket(socket.AF_UNIX)
    deadline_s = time.monotonic() + _HOLDER_STARTS_WITHIN_S
    while connection.connect_ex("\0" + holder):
        if time.monotonic() > deadline_s:
            print("the allocation's own process doesn't answer", file=sys.stderr)
            sys.exit(UNREACHABLE)
        time.sleep(0.05)
    # Anyone on the node could have taken the name, and the request holds secrets.
    _, user_id, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user_id != os.getuid():
        _answer({"error": "Another user's process has the name of the allocation's own."})
    socket.send_fds(connection, [os.fsencode(folder + "\0" + os.environ.get(NODES_VARIABLE, ""))], [0, 1, 2])
    sys.exit(0 if connection.recv(1) == b"\0" else UNREACHABLE)


def main(version, verb, holder=""):  # type: (str, str, str) -> None
    """Installs the host side or becomes it, or answers that this version is missing."""
    print("\n" + GREETING, flush=True)
    python = "%d.%d" % sys.version_info[:2]
    if sys.version_info < (3, 9):
        _answer({"error": "Its Python is " + python + ". Install 3.9 or later, and name it as `python`."})
    home = os.path.expanduser(os.environ.get("BENCHFLEET_HOME") or "~/.benchfleet")
    machine = os.uname().machine
    folder = os.path.abspath(os.path.join(home, "host-side", "-".join([version, python, machine])))
    if verb == "install":
        try:
            _install(folder)
        except OSError as error:
            fix = ". Free some space in " + home + " there, or set BENCHFLEET_HOME there to another folder."
            _answer({"error": "benchfleet could not be copied to it: " + str(error) + fix})
        _answer({})
    if not os.path.isdir(folder):
        _answer({"lacks_host_side_for": {"python": python, "machine": machine}})
    os.utime(folder)
    if holder:
        _hand_over(holder, folder)
    os.execv(sys.executable, [sys.executable, folder, "serve"])


if __name__ == "__main__":
    main(*sys.argv[1:])
