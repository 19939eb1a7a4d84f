"""An Airflow of benchfleet's own, on SQLite and loopback. This doesn't import Airflow."""

import ctypes
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from base64 import urlsafe_b64encode
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from filelock import FileLock, Timeout

from benchfleet.airflow import names
from benchfleet.airflow.client import AirflowApi, AirflowUnreachable
from benchfleet.atomic import write_atomically
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.settings import SHIPPED, Settings
from benchfleet.trial.launch.process import is_alive

_STOP_TIMEOUT_S, _IDLE_STOP_TIMEOUT_S = 12, 0.5
_prctl, _PR_SET_PDEATHSIG = ctypes.CDLL(None).prctl, 1
_MARK = "_BENCHFLEET_EMBEDDED"
_AIRFLOW_COMMAND = "benchfleet.airflow.embedded_service"
_START_TIMEOUT_S = 600
_RESTART_EVERY_S = 30
_LEFTOVERS_LIVE_S = 90
_LOG_LINES = 10
_ADDRESS_FILE = "address.json"
_FACTORY_FILE_NAME = "benchfleet_suites.py"
_FACTORY_CALL = re.compile(rb"^[^#\n]*\bmake_dags\([^)]*\b__file__", re.MULTILINE)
ROLES = ("viewer", "user", "op", "admin")
"""The roles of Airflow's simple auth manager, from the fewest rights to the most."""
_SERVICES = {
    "api-server": [],
    "dag-processor": [],
    # Their log servers would listen on every interface.
    "scheduler": ["--skip-serve-logs"],
    "triggerer": ["--skip-serve-logs"],
}
_SERVICE_ENV = {
    "api-server": {"AIRFLOW__LOGGING__LOGGING_CONFIG_CLASS": "benchfleet.airflow.embedded_logs.CONFIG"}
}
_CONFIG = {
    "CORE__EXECUTOR": "benchfleet.airflow.embedded_executor.EmbeddedExecutor",
    "CORE__PARALLELISM": "8",
    "CORE__LOAD_EXAMPLES": "False",
    "CORE__AUTH_MANAGER": "airflow.api_fastapi.auth.managers.simple.simple_auth_manager.SimpleAuthManager",
    "CORE__DAGBAG_IMPORT_TIMEOUT": "120",
    "API__HOST": "127.0.0.1",
    "API__WORKERS": "1",
    # A request that waited for a connection could be the one that another waits for.
    "DATABASE__SQL_ALCHEMY_MAX_OVERFLOW": "-1",
    "WORKERS__EXECUTION_API_TIMEOUT": "60",
    "DAG_PROCESSOR__PARSING_PROCESSES": "1",
    "DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "180",
    # Each of a trial's five steps waits for the scheduler's next look.
    "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.3",
}


class Services:
    """The processes of an embedded Airflow, each with a log in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._started: dict[str, psutil.Popen] = {}
        self._restarts: dict[str, tuple[float, Callable[[], None]]] = {}
        self._replaced: dict[psutil.Popen, float] = {}
        self.restart_count = 0

    def start(
        self, name: str, flags: list[str], env: Mapping[str, str], module: str = _AIRFLOW_COMMAND
    ) -> None:
        """Starts `airflow NAME`, and watches it from then on."""
        self._started[name] = self.spawn(name, [name, *flags], env, module)
        self._restarts[name] = time.monotonic(), partial(self.start, name, flags, env, module)

    def check(self) -> None:
        """Raises if a service has stopped."""
        for name in self._stopped():
            raise BenchfleetError(f"Airflow's {name} has stopped; {self.end_of_log(name)}")

    def end_of_log(self, name: str) -> str:
        """Returns where a command's log is and its last lines, since a CI job's files are gone afterwards."""
        path = self.folder / f"{name}.log"
        with path.open(errors="replace") as log:
            return f"{path} ends:\n{''.join(deque(log, _LOG_LINES))}".rstrip()

    def restart_stopped(self, tell: Callable[[str], None]) -> None:
        """Starts each stopped service again, at most twice a minute, and tells of it."""
        for name in self._stopped():
            started_s, start_again = self._restarts[name]
            if time.monotonic() - started_s >= _RESTART_EVERY_S:
                tell(f"Airflow's {name} has stopped, and is started again; see {self.folder / name}.log")
                self._replaced[self._started[name]] = time.monotonic()
                self.restart_count += 1
                start_again()
        # A scheduler's workers go on without it, and so can still pass a Cancel on while the next one starts.
        for service, replaced_s in list(self._replaced.items()):
            if time.monotonic() - replaced_s >= _LEFTOVERS_LIVE_S:
                for process in psutil.process_iter():
                    with suppress(psutil.Error, OSError):
                        if os.getsid(process.pid) == service.pid:
                            process.kill()
                service.poll()
                del self._replaced[service]

    def _stopped(self) -> list[str]:
        # Not polled: until a service is reaped, no stranger's session can take its id.
        return [name for name, process in self._started.items() if not is_alive(process)]

    def spawn(
        self, name: str, arguments: list[str], env: Mapping[str, str], module: str = _AIRFLOW_COMMAND
    ) -> psutil.Popen:
        """Starts an Airflow command that logs to `NAME.log`, and returns its process."""
        with (self.folder / f"{name}.log").open("ab") as log:
            # A session of its own, so that Ctrl-C reaches only benchfleet, which stops things in order.
            return psutil.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                # Without SPT_NOENV, Airflow's process titles overwrite the environment that holds the mark.
                env={**env, "SPT_NOENV": "1", _MARK: str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=_end_with_parent,
            )

    def end(self, timeout_s: float = _STOP_TIMEOUT_S) -> None:
        """Ends all their processes with SIGTERM, and after this long with SIGKILL."""
        processes = self.processes()
        for number, patience_s in ((signal.SIGTERM, timeout_s), (signal.SIGKILL, 5)):
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(number)
            deadline_s = time.monotonic() + patience_s
            while (processes := set(filter(is_alive, processes))) and time.monotonic() < deadline_s:
                time.sleep(0.05)
            processes |= self.processes()
        for service in (*self._started.values(), *self._replaced):
            service.poll()

    def processes(self) -> set[psutil.Process]:
        """Returns their live processes, also those of an earlier start in this folder.

        A trial's supervisor is not among them: it has a session of its own, and no mark.
        """
        # Airflow's workers hide their environment from all but root, so they are known by their session.
        services = (*self._started.values(), *self._replaced)
        session_ids = {service.pid for service in services if service.returncode is None}
        processes = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) in session_ids or process.environ().get(_MARK) == str(self.folder):
                    processes |= {process, *process.children(recursive=True)}
        return {process for process in processes if is_alive(process)}


def _end_with_parent() -> None:
    """Has the kernel end this process with its parent, even after `kill -9` of benchfleet."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


class EmbeddedAirflow:
    """An Airflow that benchfleet starts and stops, with all its state in one folder.

    `users` has the role of each user besides `admin`.
    """

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        port: int = 0,
        dags: Path | None = None,
        env: Mapping[str, str] | None = None,
        users: Mapping[str, str] | None = None,
    ) -> None:
        self.roles = {"admin": "admin", **(users or {})}
        self.folder, self._settings, self._port = folder, settings, port
        self._dags, self._extra_env = dags or _project_dags(settings), env or {}
        self.services = Services(folder)
        self._lock = FileLock(folder / "running.lock")
        self._held = ExitStack()

    @staticmethod
    def running_in(folder: Path, include: Path | None = None) -> AirflowApi | None:
        """Returns a client of the Airflow that runs from this folder now, if it serves this project."""
        try:
            address = json.loads((folder / _ADDRESS_FILE).read_text())
            with FileLock(folder / "running.lock", timeout=0):
                return None
        except FileNotFoundError:
            return None
        except Timeout:
            serves = include is None or address["include"] == str(include)
            return AirflowApi(address["url"], "admin", _secrets(folder)["admin"]) if serves else None

    @staticmethod
    def url_if_stopped(folder: Path) -> str | None:
        """Returns the last address of this folder's Airflow, if that has stopped and no other is there."""
        with suppress(FileNotFoundError, BadInput):
            url = str(json.loads((folder / _ADDRESS_FILE).read_text())["url"])
            if not EmbeddedAirflow.running_in(folder):
                reserve_port(urlsplit(url).port or 0).close()
                return url
        return None

    @property
    def url(self) -> str:
        """The address of its UI and API."""
        return f"http://127.0.0.1:{self._port}"

    @property
    def passwords(self) -> dict[str, str]:
        """Each user's password, which stays the same from one start to the next."""
        keys = {name: name if name == "admin" else f"user:{name}" for name in self.roles}
        saved = _secrets(self.folder, keys.values())
        return {name: saved[key] for name, key in keys.items()}

    def start(self) -> None:
        """Makes or migrates its database, starts its services, and waits until the API answers."""
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise BenchfleetError(f"an embedded Airflow already runs in {self.folder}") from None
        (self.folder / _ADDRESS_FILE).unlink(missing_ok=True)
        self.services.end()  # Those of a benchfleet that was killed.
        for log in self.folder.glob("*.log"):
            log.unlink()
        self._port = self._held.enter_context(reserve_port(self._port)).getsockname()[1]
        env = self._environment(self.url)
        if self.services.spawn("migrate", ["db", "migrate"], env).wait():
            raise BenchfleetError(
                f"Airflow's database could not be made; {self.services.end_of_log('migrate')}"
            )
        for name, flags in _SERVICES.items():
            self.services.start(name, flags, env | _SERVICE_ENV.get(name, {}))
        self.api = AirflowApi(self.url, "admin", _secrets(self.folder)["admin"])
        self.wait_for(lambda: self.api.get("version"), "Airflow's API server")
        address = {"url": self.url, "include": str(self._settings.include)}
        write_atomically(self.folder / _ADDRESS_FILE, json.dumps(address).encode())

    def stop(self, is_idle: bool = False) -> None:
        """Ends every process that it started. Safe after a start that failed.

        An idle one has nothing to save, and its triggerer can take ten seconds to stop by itself.
        """
        if self._lock.is_locked:
            self.services.end(_IDLE_STOP_TIMEOUT_S if is_idle else _STOP_TIMEOUT_S)
            self._held.close()
            self._lock.release()

    def wait_for(self, is_ready: Callable[[], object], what: str) -> None:
        """Waits until `is_ready()` is true. Raises if a service stops, or after ten minutes."""
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        while time.monotonic() < deadline_s:
            self.services.check()
            with suppress(AirflowUnreachable):
                if is_ready():
                    return
            time.sleep(0.5)
        raise BenchfleetError(f"gave up waiting for {what}; see the logs in {self.folder}")

    def _environment(self, url: str) -> dict[str, str]:
        keys = _secrets(self.folder)
        (passwords := self.folder / "passwords.json").write_text(json.dumps(self.passwords))
        config = _CONFIG | {
            "CORE__DAGS_FOLDER": str(self._dags),
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(passwords),
            "CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(map(":".join, self.roles.items())),
            "CORE__FERNET_KEY": keys["fernet"],
            # On a busy machine, a writer can keep the lock for longer than Python's default of 5 s.
            "DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self.folder / 'airflow.db'}?timeout=120",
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
    beside_include = settings.include.parent / "dags"
    return beside_include if beside_include.is_dir() else SHIPPED / "dags"


def _secrets(folder: Path, passwords: Iterable[str] = ("admin",)) -> dict[str, str]:
    """Returns the folder's keys and these passwords, after making and saving those that it lacks."""
    path = folder / "secrets.json"
    saved = json.loads(path.read_text()) if path.exists() else {}
    made = {name: secrets.token_hex(32) for name in ("api", "jwt")}
    made |= {name: secrets.token_hex(8) for name in passwords}
    made["fernet"] = urlsafe_b64encode(secrets.token_bytes(32)).decode()
    if made.keys() - saved.keys():
        write_atomically(path, json.dumps(made | saved).encode())
    return made | dict(saved)


def reserve_port(port: int = 0) -> socket.socket:
    """Returns a socket that holds this port of loopback, or any free one for 0, for a server to listen on.

    A server needs many seconds to start, in which the kernel would give a port that nobody holds to another
    program. The server can bind it too, because both set SO_REUSEADDR and this socket doesn't listen.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        holder.bind(("127.0.0.1", port))
    except OSError as error:
        holder.close()
        raise BadInput(f"port {port}: {error.strerror}; choose another with --port") from None
    return holder


def airflow_for_one_campaign(suite_file: Path, folder: Path, settings: Settings) -> EmbeddedAirflow:
    """Returns the Airflow for `benchfleet run`, not yet started.

    It reads one DAG file, once, since parsing the rest of a project's would disturb the first trials.
    """
    dags = settings.include.parent
    dags = dags if dags.name == "dags" else dags / "dags"
    env = {
        names.ONLY_SUITE_VARIABLE: str(suite_file),
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "86400",
        # The file may have other DAGs, whose schedules and assets must start nothing here.
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "False",
        # It may also import its neighbours, as it can when Airflow reads the whole folder.
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(dags)])),
    }
    return EmbeddedAirflow(folder, settings, dags=factory_file(dags), env=env)


def factory_file(dags: Path) -> Path:
    """Returns the project's file that calls `make_dags`, which has its notifiers, or else the shipped one."""
    # The name that `init` gives it comes first, before any copy.
    for path in sorted(dags.rglob("[!.]*.py"), key=lambda path: (path != dags / _FACTORY_FILE_NAME, path)):
        with suppress(OSError):
            if _FACTORY_CALL.search(path.read_bytes()):
                return path
    return SHIPPED / "dags" / _FACTORY_FILE_NAME


def has_dags(api: AirflowApi, dag_ids: Iterable[str]) -> bool:
    """Returns whether Airflow has parsed these DAGs. Raises if their file can't be imported."""
    for error in api.get("importErrors")["import_errors"]:
        raise BadInput(f"the project's DAG file can't be imported:\n{error['stack_trace']}")
    return all(api.get(f"dags/{dag_id}") for dag_id in dag_ids)
