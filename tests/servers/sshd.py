"""Real SSH hosts on this machine. Each has its own name and processes, and a user who is not root.

A host can't see the checkout or the tests' folders, so all that it has of them came through SSH.
"""

import shlex
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from benchfleet.trial.launch.process import is_alive
from tests.fakes.host_tree import host_tree
from tests.fakes.sudo import fake_sudo
from tests.servers.needs import need_root, program
from tests.servers.process import Server, free_port, listens

CHECKOUT = Path(__file__).parents[2]
GOVERNORS = ["powersave", "schedutil"]
USER_ID = 61234


class Link:
    """The network between the tests and a host."""

    def __init__(self, port):
        self._listener, self._to_port, self._sockets = socket.create_server(("127.0.0.1", 0)), port, []
        self.port, self.is_up = self._listener.getsockname()[1], True
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_up = False
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                try:
                    if not self.is_up:
                        raise ConnectionError
                    far = socket.create_connection(("127.0.0.1", self._to_port))
                except OSError:
                    near.close()
                    continue
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    @staticmethod
    def _pump(source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


class SshHost(Server):
    """`python` is the prefix of a Python, from which the host gets an environment with nothing installed."""

    name_of_program = "sshd"

    def __init__(self, folder, name, python, hidden=()):
        need_root()
        program("ssh")
        self.folder, self.name, self.port = folder, name, free_port()
        self.home, self.shared, self.root = folder / "home", folder / "shared", folder / "root"
        self._make(python)
        mounts = [f"mount --bind {folder}/passwd /etc/passwd", f"mount --bind {python} {folder}/python"]
        mounts += [f"mount -t tmpfs none {path}" for path in (CHECKOUT, *hidden)]
        mounts += _opening(python, folder / "python")
        sshd = f"{folder}/sshd -De -f {folder}/sshd_config -h {folder}/host_key -p {self.port}"
        # The shell stays as the first process, to reap orphans as a machine's init does.
        script = "; ".join(
            [f"hostname {name}", "mount -t tmpfs none /run; mkdir /run/sshd", *mounts, f"{sshd} & wait"]
        )
        namespaces = ["unshare", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
        ready = lambda: listens(self.port)  # noqa: E731
        super().__init__([*namespaces, "sh", "-ec", script], folder / "log", ready, signal.SIGKILL, cwd="/")
        self.link = Link(self.port)
        self.trust_key()

    @property
    def options(self):
        return ["-F", str(self.folder / "ssh_config")]

    @property
    def entry(self):
        return {"ssh": {"target": self.name, "options": self.options}}

    def trust_key(self, key_file="host_key.pub"):
        """Makes the tests' client expect this key."""
        (self.folder / "known_hosts").write_text(f"* {(self.folder / key_file).read_text()}")
        self.link.cut()  # A connection that is still open has already been checked.
        self.link.is_up = True

    def run(self, *command):
        done = subprocess.run(
            ["ssh", *self.options, self.name, shlex.join(command)], capture_output=True, text=True
        )
        return done.stdout

    def processes(self, matching):
        return [p for p in self._descendants() if is_alive(p) and matching in " ".join(_command_line(p))]

    def reboot(self):
        self.kill()
        self.start()

    def __exit__(self, *_):
        self.link.close()
        super().__exit__()

    def _make(self, python):
        folder = self.folder
        folder.chmod(0o755)
        for name in ("home", "shared", "python", "bin"):
            (folder / name).mkdir()
        subprocess.run([python / "bin/python3", "-m", "venv", "--without-pip", folder / "venv"], check=True)
        config = folder / "venv/pyvenv.cfg"
        config.write_text(f"home = {folder}/python/bin\ninclude-system-site-packages = false\n")
        for link in (folder / "venv/bin").glob("python*"):
            link.unlink()
            link.symlink_to(folder / "python/bin/python3")
        shutil.copy(program("sshd"), folder)
        (folder / "fakes").mkdir()
        shutil.copy(CHECKOUT / "tests/fakes/pynvml_of_one_card.py", folder / "fakes/pynvml.py")
        host_tree(self.root, GOVERNORS)
        helper = shutil.copy(CHECKOUT / "plugins/benchfleet/trial/host/helper.py", folder / "bin")
        self.sudo = fake_sudo(folder / "bin", self.root, python=folder / "venv/bin/python3", source=helper)
        subprocess.run(
            ["chown", "-R", str(USER_ID), self.home, self.shared, self.root, folder / "bin"], check=True
        )
        for key in ("host_key", "id"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "passwd").write_text(
            f"root:*:0:0::/root:/bin/sh\nsshd:*:65533:65534::/run/sshd:/bin/false\n"
            f"bench:*:{USER_ID}:{USER_ID}::{self.home}:/bin/bash\n"
        )
        (self.home / ".bashrc").write_text("echo Welcome; printf 'no newline'\n")  # As real homes have.
        env = {
            "PATH": f"{folder}/bin:{folder}/venv/bin:/usr/bin:/bin",
            "BENCHFLEET_HOST_ROOT": self.root,
            "PYTHONPATH": folder / "fakes",
            "FAKE_GPU_USER": self.shared / "gpu-user",
        }
        settings = {
            "ListenAddress": "127.0.0.1",
            "AuthorizedKeysFile": folder / "id.pub",
            "AuthenticationMethods": "publickey",
            "StrictModes": "no",
            "UsePAM": "no",
            "PidFile": "none",
            "SetEnv": " ".join(f"{name}={value}" for name, value in env.items()),
        }
        (folder / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))

    def start(self, wait=True):
        settings = {
            "HostName": "127.0.0.1",
            "Port": self.link.port,
            "User": "bench",
            "IdentityFile": self.folder / "id",
            "IdentitiesOnly": "yes",
            "UserKnownHostsFile": self.folder / "known_hosts",
            "StrictHostKeyChecking": "no",  # As many users have it. benchfleet must check all the same.
        }
        (self.folder / "ssh_config").write_text(
            "".join(f"{name} {value}\n" for name, value in settings.items())
        )
        super().start(wait)


def _opening(prefix, mounted_at):
    """Commands that let any user reach a Python in a private home, as pyenv's, and nothing else in that home.

    Such a Python loads its library from the path where it was built, wherever it is started from.
    """
    closed = [folder for folder in prefix.parents if not folder.stat().st_mode & stat.S_IXOTH]
    if not closed or prefix.is_relative_to(CHECKOUT):
        return []
    return [f"mount -t tmpfs none {closed[-1]}", f"mkdir -p {prefix}", f"mount --bind {mounted_at} {prefix}"]


def _command_line(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def oldest_python_prefix():
    return Path(program("python3.9")).resolve().parents[1]


def python_prefixes():
    """Python 3.9, and the one that runs the tests."""
    return oldest_python_prefix(), Path(sys.base_prefix)
