"""An Airflow of benchfleet's own, on SQLite and loopback. This doesn't import Airflow."""

import json
import os
import secrets
import socket
import time
from base64 import urlsafe_b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from benchfleet.airflow import names
from benchfleet.airflow.rest import AirflowApi, AirflowUnreachable
from benchfleet.airflow.services import Services
from benchfleet.atomic import write_atomically
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.settings import SHIPPED, Settings

_START_TIMEOUT_S = 600
_ADDRESS_FILE = "address.json"
_SERVICES = {
    "api-server": [],
    "dag-processor": [],
    # Their log servers would listen on every interface.
    "scheduler": ["--skip-serve-logs"],
    "triggerer": ["--skip-serve-logs"],
}
_OWN_ENV = {
    "api-server": {"AIRFLOW__LOGGING__LOGGING_CONFIG_CLASS": "benchfleet.airflow.embedded_logs.CONFIG"}
}
_CONFIG = {
    "CORE__EXECUTOR": "LocalExecutor",
    "CORE__PARALLELISM": "8",
    "CORE__LOAD_EXAMPLES": "False",
    "CORE__AUTH_MANAGER": "airflow.api_fastapi.auth.managers.simple.simple_auth_manager.SimpleAuthManager",
    "CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin",
    "CORE__DAGBAG_IMPORT_TIMEOUT": "120",
    "API__HOST": "127.0.0.1",
    "API__WORKERS": "1",
    "DAG_PROCESSOR__PARSING_PROCESSES": "1",
    "DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "180",
    # Each of a trial's five steps waits for the scheduler's next look.
    "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.3",
}


class EmbeddedAirflow:
    """All its state is in one folder."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        port: int = 0,
        dags: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.folder, self._settings, self._port = folder, settings, port
        self._dags, self._extra_env = dags or _project_dags(settings), env or {}
        self.services = Services(folder)
        self._lock = FileLock(folder / "running.lock")

    @staticmethod
    def running_in(folder: Path, include: Path | None = None) -> AirflowApi | None:
        """The one that runs from this folder now, if it serves this project."""
        try:
            address = json.loads((folder / _ADDRESS_FILE).read_text())
            with FileLock(folder / "running.lock", timeout=0):
                return None
        except FileNotFoundError:
            return None
        except Timeout:
            serves = include is None or address["include"] == str(include)
            return AirflowApi(address["url"], "admin", _secrets(folder)["admin"]) if serves else None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._port}"

    def stop(self) -> None:
        """Ends every process that it started. Safe after a start that failed."""
        if self._lock.is_locked:
            (self.folder / _ADDRESS_FILE).unlink(missing_ok=True)
            self.services.end()
            self._lock.release()

    def wait_for(self, is_ready: Callable[[], object], what: str) -> None:
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        while time.monotonic() < deadline_s:
            self.services.check()
            with suppress(AirflowUnreachable):
                if is_ready():
                    return
            time.sleep(0.5)
        raise BenchfleetError(f"gave up waiting for {what}; see the logs in {self.folder}")

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise BenchfleetError(f"an embedded Airflow already runs in {self.folder}") from None
        self.services.end()  # Those of a benchfleet that was killed.
        self._port = _free_port(self._port)
        env = self._environment(self.url)
        if self.services.spawn("migrate", ["db", "migrate"], env).wait():
            raise BenchfleetError(f"Airflow's database could not be made; see {self.folder}/migrate.log")
        for name, flags in _SERVICES.items():
            self.services.start(name, flags, env | _OWN_ENV.get(name, {}))
        self.api = AirflowApi(self.url, "admin", _secrets(self.folder)["admin"])
        self.wait_for(lambda: self.api.get("version"), "Airflow's API server")
        address = {"url": self.url, "include": str(self._settings.include)}
        write_atomically(self.folder / _ADDRESS_FILE, json.dumps(address).encode())

    def _environment(self, url: str) -> dict[str, str]:
        keys = _secrets(self.folder)
        (passwords := self.folder / "passwords.json").write_text(json.dumps({"admin": keys["admin"]}))
        config = _CONFIG | {
            "CORE__DAGS_FOLDER": str(self._dags),
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(passwords),
            "CORE__FERNET_KEY": keys["fernet"],
            "API__BASE_URL": url,
            "API__PORT": str(self._port),
            "API__SECRET_KEY": keys["api"],
            "API_AUTH__JWT_SECRET": keys["jwt"],
        }
        # Settings meant for the user's own Airflow, such as its database, must not reach this one.
        env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW_")}
        # Connections do, but for the warehouse's: the command line would not read where the tasks had loaded.
        env |= {name: value for name, value in os.environ.items() if name.startswith("AIRFLOW_CONN_")}
        env.pop(f"AIRFLOW_CONN_{names.WAREHOUSE_CONNECTION.upper()}", None)
        return {
            **env,
            **{f"AIRFLOW__{name}": value for name, value in config.items()},
            "AIRFLOW_HOME": str(self.folder),
            "BENCHFLEET_HOME": str(self._settings.home),
            "BENCHFLEET_INCLUDE": str(self._settings.include),
            "no_proxy": ",".join(filter(None, ["127.0.0.1", env.get("no_proxy") or env.get("NO_PROXY")])),
            **self._extra_env,
        }


def _project_dags(settings: Settings) -> Path:
    own = settings.include.parent / "dags"
    return own if own.is_dir() else SHIPPED / "dags"


def _secrets(folder: Path) -> dict[str, str]:
    path = folder / "secrets.json"
    if not path.exists():
        keys = {name: secrets.token_hex(32) for name in ("api", "jwt")}
        keys |= {"admin": secrets.token_hex(8), "fernet": urlsafe_b64encode(secrets.token_bytes(32)).decode()}
        path.write_text(json.dumps(keys))
    return dict(json.loads(path.read_text()))


def _free_port(wanted: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", wanted))
        except OSError as error:
            raise BadInput(f"port {wanted}: {error.strerror}; choose another with --port") from None
        return int(probe.getsockname()[1])
