"""A private Docker engine, and a private registry with a login."""

import io
import os
import subprocess
import tarfile
from pathlib import Path
from uuid import uuid4

import docker

from tests.servers.needs import need_root, program, skip_as_broken, static_busybox
from tests.servers.process import Server, free_port, listens

_NO_NETWORK = (
    "--iptables=false",
    "--ip6tables=false",
    "--bridge=none",
    "--ip-forward=false",
    "--ip-masq=false",
)


class DockerEngine(Server):
    def __init__(self, folder):
        need_root()
        dockerd, self._busybox = program("dockerd"), static_busybox()
        self.url = f"unix://{folder}/docker.sock"
        # Nothing listens here. As the engine's proxy, it refuses whatever isn't on loopback.
        nowhere = f"127.0.0.1:{free_port()}"
        self.image = f"{nowhere}/busybox:test"
        proxy = {"HTTP_PROXY": f"http://{nowhere}", "HTTPS_PROXY": f"http://{nowhere}"}
        (folder / "daemon.json").write_text(f'{{"deprecated-key-path": "{folder}/key.json"}}')
        places = {"data-root": "data", "exec-root": "run", "pidfile": "pid", "config-file": "daemon.json"}
        options = [f"--{option}={folder / name}" for option, name in places.items()]
        super().__init__(
            [dockerd, "-H", self.url, *options, *_NO_NETWORK],
            folder / "dockerd.log",
            self._answers,
            env={"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", **proxy},
        )

    def restart_as_a_machine(self):
        """With Docker's usual socket and networks, in namespaces that keep them from this machine's."""
        self.stop()
        script = 'mount -t tmpfs none /run; mount -t tmpfs none /var/lib; ip link set lo up; exec "$@"'
        engine = [word for word in self.command if word not in _NO_NETWORK]
        namespaces = ["unshare", "--mount", "--net", "sh", "-ec", script, "sh"]
        self.command = [*namespaces, *engine, "-H", "unix:///run/docker.sock"]
        self.start()

    def import_image(self, name, files=None):
        """Busybox with these texts as files. Returns the image's id."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(Path(self._busybox).resolve(), "bin/busybox")
            for applet in set(subprocess.check_output([self._busybox, "--list"], text=True).split()) - {
                "busybox"
            }:
                link = tarfile.TarInfo(f"bin/{applet}")
                link.type, link.linkname = tarfile.SYMTYPE, "busybox"
                tar.addfile(link)
            for path, text in (files or {}).items():
                entry = tarfile.TarInfo(path)
                entry.size = len(text.encode())
                tar.addfile(entry, io.BytesIO(text.encode()))
        repository, _, tag = name.rpartition(":")
        self.client.import_image_from_data(archive.getvalue(), repository, tag, changes=["ENV PATH=/bin"])
        return self.client.inspect_image(name)["Id"]

    def try_a_container(self):
        """An engine can answer where it may start nothing, as inside another container."""
        container = self.client.create_container(self.image, ["true"])
        try:
            self.client.start(container)
        except docker.errors.APIError as error:
            skip_as_broken("dockerd", str(error))
        self.client.remove_container(container, force=True)

    def _answers(self):
        try:
            self.client = docker.APIClient(self.url)
        except docker.errors.DockerException:
            return False
        return True


class Registry(Server):
    def __init__(self, folder, engine):
        port, self._engine = free_port(), engine
        self.address, self.username, self.password = f"127.0.0.1:{port}", "tester", uuid4().hex
        htpasswd = [program("htpasswd"), "-Bbc", folder / "logins", self.username, self.password]
        subprocess.run(htpasswd, check=True, capture_output=True)
        (folder / "config.yml").write_text(
            "version: 0.1\n"
            f"storage: {{filesystem: {{rootdirectory: {folder}/data}}}}\n"
            f"http: {{addr: '{self.address}'}}\n"
            f"auth: {{htpasswd: {{realm: tests, path: {folder}/logins}}}}\n"
        )
        command = [program("docker-registry"), "serve", folder / "config.yml"]
        super().__init__(command, folder / "registry.log", lambda: listens(port))

    @property
    def connection(self):
        """The value of an `AIRFLOW_CONN_…` variable."""
        return f"docker://{self.username}:{self.password}@{self.address}"

    def push(self, name, files=None):
        """Moves a tag, such as `model:latest`, to a new image in the registry alone. Returns its digest."""
        image, client = f"{self.address}/{name}", self._engine.client
        image_id = self._engine.import_image(image, files)
        login = {"username": self.username, "password": self.password}
        progress = list(client.push(image, auth_config=login, stream=True, decode=True))
        client.remove_image(image_id, force=True)
        return next(step["aux"]["Digest"] for step in progress if "aux" in step)
