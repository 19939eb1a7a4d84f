"""A real Slurm and a real Kubernetes, each with the nodes n1 and n2, a fake GPU on each, and little else."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from benchfleet.settings import SHIPPED
from tests.fakes.host_tree import host_tree
from tests.fakes.sudo import fake_sudo
from tests.scheduler.project import wait_for
from tests.servers.images import BUSYBOX, PYTHON, write_images
from tests.servers.needs import VENV, need_cgroup_v1, need_root, program, skip_as_broken, static_busybox
from tests.servers.process import free_port
from tests.servers.sshd import CHECKOUT, GOVERNORS, USER_ID, oldest_python_prefix


def _run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Cluster:
    """`shared` is a folder that the tests and every job can write to, and `root` stands for a node's /sys."""

    script = None

    def __init__(self, folder):
        program("ip")
        self.folder, self.shared, self.root, self.env = folder, folder / "shared", folder / "root", {}
        folder.chmod(0o755)
        for name in ("shared", "fakes", "tools"):
            (folder / name).mkdir()
        self.prefix = oldest_python_prefix()
        self.python = folder / "python/bin/python3"
        shutil.copytree(self.prefix, folder / "python", symlinks=True)  # Where any user can read it.
        shutil.copy(CHECKOUT / "tests/fakes/pynvml_of_one_card.py", folder / "fakes/pynvml.py")
        helper = shutil.copy(CHECKOUT / "plugins/benchfleet/trial/host/helper.py", folder / "tools")
        fake_sudo(folder / "tools", host_tree(self.root, GOVERNORS), python=self.python, source=helper)
        _run("chown", "-R", USER_ID, self.shared, self.root, folder / "tools")
        self.node_env = {
            "BENCHFLEET_HOST_ROOT": str(self.root),
            "PYTHONPATH": str(folder / "fakes"),
            "FAKE_GPU_USER": str(self.shared / "gpu-user-on-HOSTNAME"),
        }

    def control(self, *arguments):
        _run(
            "bash", Path(__file__).with_name(self.script), self.folder, *arguments, env=os.environ | self.env
        )

    def __enter__(self):
        try:
            self.control("start")
        except AssertionError as error:
            self.control("stop")
            skip_as_broken(type(self).__name__, str(error))
        return self

    def __exit__(self, *_):
        self.control("stop")


class Slurm(Cluster):
    """Root submits directly, with `path`. `entry` logs in as an ordinary user, with a shared home."""

    script = "slurm.sh"

    def __init__(self, folder, has_cgroups=False):
        need_root()
        for name in ("slurmd-wlm", "sshd", "ssh"):
            program(name)
        super().__init__(folder)
        if has_cgroups:
            need_cgroup_v1()
            self.env = {"CGROUPS": "1"}
        shutil.copytree(VENV / "slurm", folder / "pkg", symlinks=True)
        self.path, self.home = f"{folder}/bin{os.pathsep}{os.environ['PATH']}", folder / "home"
        (self.home / ".benchfleet").mkdir(parents=True)
        (self.home / ".benchfleet/node").symlink_to("login")
        _run("chown", "-R", USER_ID, self.home)
        (folder / "passwd").write_text(
            "root:*:0:0::/root:/bin/sh\nsshd:*:65533:65534::/run/sshd:/bin/false\n"
            f"bench:*:{USER_ID}:{USER_ID}::{self.home}:/bin/bash\n"
        )
        self._make_login()
        self.entry = {
            "slurm": {"partition": "gpu"},
            "ssh": {"target": "login", "options": ["-F", str(folder / "ssh_config")]},
            "python": str(self.python),
        }

    def host_home(self, node):
        return self.home / ".benchfleet/nodes" / node

    def run(self, command, *arguments):
        return _run(self.folder / "bin" / command, *arguments, cwd="/")

    def held(self):
        """benchfleet's allocations, waiting ones too."""
        rows = (line.split() for line in self.run("squeue", "-h", "-o", "%i %j").splitlines())
        return [number for number, name in rows if name.startswith("benchfleet")]

    def occupy(self, *nodes, urgently=False, whole=True, partition="gpu"):
        """Returns what frees them."""
        options = [f"--nodelist={','.join(nodes)}", f"--partition={'urgent' if urgently else partition}"]
        options += [
            "--exclusive" if whole else "--mem=100",
            "--parsable",
            "--output=/dev/null",
            "--wrap=sleep 900",
        ]
        number = self.run("sbatch", *options).strip()
        wait_for(lambda: self.run("squeue", "-hj", number, "-o", "%T").strip() == "RUNNING", "the other job")
        return lambda: self.run("scancel", number)

    def kill_node(self, node):
        """Returns what brings it back."""
        self.run("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
        return lambda: self.run("scontrol", "update", f"nodename={node}", "state=resume")

    def _make_login(self):
        """The client starts an sshd of its own inside the namespace, so that nothing listens outside it."""
        folder = self.folder
        for key in ("host_key", "id"):
            _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
        env = self.node_env | {"PATH": f"{folder}/tools:{folder}/login/bin:/usr/bin:/bin"}
        (folder / "sshd_config").write_text(
            f"AuthorizedKeysFile {folder}/id.pub\nStrictModes no\nUsePAM no\nHostKey {folder}/host_key\n"
            f"SetEnv {' '.join(f'{name}={value}' for name, value in env.items())}\n"
        )
        inside = f"mount --bind {folder}/passwd /etc/passwd; mount -t tmpfs none /run; mkdir /run/sshd"
        sshd = f"{program('sshd')} -if {folder}/sshd_config"
        (folder / "ssh_config").write_text(
            f"User bench\nIdentityFile {folder}/id\nUserKnownHostsFile {folder}/known_hosts\n"
            f"ProxyCommand nsenter --net=/run/netns/slurm-{folder.name} "
            f"unshare -m sh -ec '{inside}; exec {sshd}'\n"
        )


class Kubernetes(Cluster):
    """`entry` has only the rights of the shipped RBAC file, and its pods have only busybox."""

    script = "kubernetes.sh"

    def __init__(self, folder):
        need_root()
        need_cgroup_v1()
        for name in ("containerd", "openssl"):
            program(name)
        self._kubectl = program("kubectl")
        super().__init__(folder)
        path = f"{Path(self._kubectl).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = {"PATH": path, "PKG": str(VENV / "containerd"), "PORT": str(free_port())}
        write_images(folder / "images.tar", static_busybox(), self.prefix)
        self.entry = {"kubernetes": self.pool()}

    def pool(self, *folders, **keys):
        """Its pods also see these folders of the node."""
        seen = list(enumerate(map(str, (self.shared, self.root, self.folder / "fakes", *folders))))
        env = self.node_env | {"PATH": f"{self.folder}/tools:/bin"}
        return {
            "kubeconfig": str(self.folder / "user-kubeconfig"),
            "image": BUSYBOX,
            "init_image": PYTHON,
            "pod": {"volumes": [{"name": f"seen-{n}", "hostPath": {"path": path}} for n, path in seen]},
            "container": {
                "volumeMounts": [{"name": f"seen-{n}", "mountPath": path} for n, path in seen],
                "env": [{"name": name, "value": value} for name, value in env.items()],
            },
        } | keys

    def __enter__(self):
        super().__enter__()
        try:
            self._add_user()
        except BaseException:
            self.__exit__()
            raise
        return self

    def host_home(self, node):
        pods = self.folder / node / "lib/kubelet/pods"
        homes = pods.glob("*/volumes/kubernetes.io~empty-dir/benchfleet/home")
        return max(homes, key=lambda home: home.stat().st_mtime, default=pods / "none")

    def run(self, *arguments, given=None):
        config = [f"--kubeconfig={self.folder}/kubeconfig", f"--cache-dir={self.folder}/cache"]
        return _run(
            self._kubectl, *config, "--namespace=bench", *arguments, input=given and json.dumps(given)
        )

    def held(self):
        return self.run("get", "pods", "-l", "benchfleet/allocation", "-o", "name").split()

    def occupy(self, *nodes, urgently=False):
        for node in nodes:
            container = {"name": "other", "image": BUSYBOX, "resources": {"limits": {"nvidia.com/gpu": "2"}}}
            spec = {"containers": [container], "nodeSelector": {"kubernetes.io/hostname": node}}
            spec |= {"terminationGracePeriodSeconds": 0, "priorityClassName": "urgent" if urgently else ""}
            metadata = {"name": f"other-{node}", "labels": {"other": "yes"}}
            self.run(
                "create", "-f-", given={"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
            )
        self.run("wait", "pods", "-l", "other", "--for=condition=PodScheduled", "--timeout=300s")
        return lambda: self.run("delete", "pods", "-l", "other")

    def evict(self, pod):
        name = pod.removeprefix("pod/")
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.run("create", f"--raw=/api/v1/namespaces/bench/pods/{name}/eviction", "-f-", given=eviction)

    def kill_node(self, node):
        os.kill(int((self.folder / f"{node}.pid").read_text()), signal.SIGKILL)

        def revive():
            self.control("start-node", node[1:])
            self.run("wait", "node", node, "--for=condition=Ready", "--timeout=300s")

        return revive

    def _add_user(self):
        self.run("create", "namespace", "bench")
        self.run("create", "priorityclass", "urgent", "--value=1000")
        self.run("apply", "-f", SHIPPED / "include/kubernetes/rbac.yaml", "--validate=false")
        config = json.loads((self.folder / "kubeconfig").read_text())
        config["users"][0]["user"]["token"] = self.run(
            "create", "token", "benchfleet", "--duration=9h"
        ).strip()
        config["contexts"][0]["context"]["namespace"] = "bench"
        (self.folder / "user-kubeconfig").write_text(json.dumps(config))
        wait_for(lambda: "default" in self.run("get", "serviceaccounts"), "the namespace")
