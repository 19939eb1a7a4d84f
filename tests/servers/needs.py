"""What tests need of this machine: programs and rights. Each is tried out, and its lack skips the test.

A name on PATH proves nothing: it may be a version manager's shim, or a client whose server is missing.
"""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from tests.skips import skip_without

VENV = Path(__file__).parents[2] / ".venv"
INSTALL_SERVERS = "run .ci/install-servers"
_TRIAL_TIMEOUT_S = 120

# The fixtures copy or mount these programs' whole folders, so no other install of them will do.
_FOLDERS_IN_VENV = {
    "apptainer": "apptainer/bin",
    "containerd": "containerd/usr/bin",
    "docker-compose": "servers/bin",
    "kubectl": "kubernetes/bin",
    "mpirun": "openmpi/bin",
    "prometheus": "prometheus/usr/bin",
    "python3.9": "python3.9/bin",
    "slurmd-wlm": "slurm/usr/sbin",
    "sshd": "sshd/usr/sbin",
    "weed": "servers/bin",
}
# Arguments with which a program succeeds at once, where `--version` is not one of its own.
_HARMLESS_ARGUMENTS = {
    "busybox": ["--list"],
    "docker-compose": ["version"],
    "htpasswd": ["-nbB", "name", "password"],
    "ip": ["-V"],
    "kubectl": ["version", "--client"],
    "openssl": ["version"],
    "ssh": ["-V"],
    "sshd": ["-V"],
    "weed": ["version"],
}
_REMEDIES = {"chromium": "run .ci/install-browser", "micromamba": "install it from conda-forge"}
_CGROUP_CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids", "systemd")


def program(name, *folders):
    """The path of a program that runs. `folders` are searched before PATH."""
    if name in _FOLDERS_IN_VENV:
        folders = (VENV / _FOLDERS_IN_VENV[name],)
    else:
        folders = (*folders, *os.get_exec_path(), "/usr/sbin")
    faults = []
    for path in filter(None, (shutil.which(name, path=folder) for folder in folders)):
        fault = fault_of(*_loader_of(name), path, *_HARMLESS_ARGUMENTS.get(name, ["--version"]))
        if not fault:
            return path
        faults.append(fault)
    return skip_without(name, _REMEDIES.get(name, INSTALL_SERVERS), "\n".join(faults))


def static_busybox():
    """The path of a busybox that runs in an image with no C library."""
    path = program("busybox", VENV / "containerd/bin")
    if not fault_of("ldd", path):
        skip_without("busybox-static", INSTALL_SERVERS, f"{path} needs shared libraries.")
    return path


def need_root():
    """Root in a container often lacks the rights that test hosts are made with, so they are tried."""
    if os.geteuid() != 0:
        skip_without("root", "run as root")
    script = "mount -t tmpfs none /run; hostname test; mknod /run/device c 240 0; chown 61234 /run/device"
    namespaces = ["--mount", "--uts", "--net", "--pid", "--fork", "--mount-proc"]
    if fault := fault_of("unshare", *namespaces, "sh", "-ec", script):
        skip_without("root's namespaces", "run on a machine, or in a privileged container", fault)


def need_user_namespaces(*as_user):
    """`as_user` is a command's prefix, if another user than the tests' own is to have them."""
    if fault := fault_of(*as_user, "unshare", "--map-root-user", "--net", "--pid", "--fork", "true"):
        skip_without("user namespaces", "allow them in the kernel's or the container's settings", fault)


def need_cgroup_v1():
    if not all(os.access(f"/sys/fs/cgroup/{name}/tasks", os.W_OK) for name in _CGROUP_CONTROLLERS):
        skip_without("cgroup v1", "boot with systemd.unified_cgroup_hierarchy=0")


def skip_as_broken(name, evidence):
    """For what is installed and still fails here. Where that is a fixture's own fault, CI fails on it."""
    skip_without(f"a working {name}", "`pytest -rs` shows how it failed", evidence)


@cache
def fault_of(*command):
    """How the command fails, or None if it succeeds."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_TRIAL_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return f"{command[0]} exited with {done.returncode}: {done.stderr[-1000:]}" if done.returncode else None


def _loader_of(name):
    """Slurm is unpacked and not installed, so its libraries are on no search path."""
    if name != "slurmd-wlm":
        return []
    folders = VENV.glob("slurm/usr/lib/*-linux-gnu")
    return ["env", f"LD_LIBRARY_PATH={':'.join(f'{folder}:{folder}/slurm-wlm' for folder in folders)}"]
