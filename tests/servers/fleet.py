"""A real Celery Airflow on loopback. docker-compose.yaml is held to the commands and settings here."""

import json
import os
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import httpx
from cryptography.fernet import Fernet

from tests.servers.process import Server, free_port, listens

SETTINGS = {
    "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
    "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin",
    # Redis delivers a task again after this long, even if its trial still runs.
    "AIRFLOW__CELERY_BROKER_TRANSPORT_OPTIONS__VISIBILITY_TIMEOUT": "604800",
    "AIRFLOW__CELERY__SYNC_PARALLELISM": "1",
    "AIRFLOW__CELERY__WORKER_CONCURRENCY": "3",
    "AIRFLOW__CELERY__EXTRA_CELERY_CONFIG": '{"imports": ["benchfleet.airflow.warm_host", "s3fs"]}',
}
CONTROL_SETTINGS = {
    "AIRFLOW__CELERY__EXTRA_CELERY_CONFIG": '{"imports": ["benchfleet.airflow.warm_control", "s3fs"]}'
}
MIGRATIONS = (["airflow", "db", "migrate"], ["benchfleet", "migrate"])
NO_LOG_SERVER = "--skip-serve-logs"
"""Log servers listen on every interface, and services on one machine share a folder of logs."""
COMMANDS = {
    "api-server": ["airflow", "api-server"],
    "scheduler": ["airflow", "scheduler", NO_LOG_SERVER],
    "dag-processor": ["airflow", "dag-processor"],
    "triggerer": ["airflow", "triggerer", NO_LOG_SERVER],
    "control": ["airflow", "celery", "worker", "--celery-hostname", "control@%h", NO_LOG_SERVER],
}
PLACES_AND_KEYS = (
    "AIRFLOW__API__SECRET_KEY",
    "AIRFLOW__CELERY__BROKER_URL",
    "AIRFLOW__CELERY__RESULT_BACKEND",
    "AIRFLOW__CORE__DAGS_FOLDER",
    "AIRFLOW__CORE__EXECUTION_API_SERVER_URL",
    "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE",
)
"""Settings whose values are each fleet's own."""
CONTROL_ONLY = (
    "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN",
    "AIRFLOW__CORE__FERNET_KEY",
    "AIRFLOW__API_AUTH__JWT_SECRET",
    "BENCHFLEET_WAREHOUSE",
)
"""What a host's worker does without."""
_FOR_TWO_CORES = {
    "AIRFLOW__DAG_PROCESSOR__PARSING_PROCESSES": "1",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "600",
    "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "180",
    "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "120",
    "AIRFLOW__CELERY__OPERATION_TIMEOUT": "30",
}
_BIN = Path(sys.executable).parent


def worker_command(host):
    queue = f"benchfleet.{host}"
    # Mingling and gossip would wake a measuring host for the other workers' sake.
    quiet = ["--without-mingle", "--without-gossip"]
    return ["airflow", "celery", "worker", "--queues", queue, "--celery-hostname", f"{host}@%h", *quiet]


class CeleryFleet:
    """A context manager. Its services are those of COMMANDS and one worker per host, by the host's name."""

    def __init__(self, folder, postgres, redis_url, dags, hosts=(), env=None, host_env=None):
        """`env` is for every service, and `host_env` maps a host's name to its worker's own."""
        self.folder, self.port, self._password = folder, free_port(), uuid4().hex
        self.url = f"http://127.0.0.1:{self.port}"
        self.logs = folder / "logs"
        self.logs.mkdir(parents=True)
        (folder / "passwords.json").write_text(json.dumps({"admin": self._password}))
        self.env = self._environment(postgres, redis_url, dags) | (env or {})
        self.api = httpx.Client(base_url=f"{self.url}/api/v2", timeout=60, trust_env=False)
        self.services = {name: self._service(name, command, self.env) for name, command in COMMANDS.items()}
        self.services["control"].popen_options["env"] |= CONTROL_SETTINGS
        self.services["api-server"].ready = lambda: listens(self.port) and self._log_in()
        for host in hosts:
            own = {"BENCHFLEET_HOST": host, "BENCHFLEET_HOME": str(self.home(host))}
            shared = {name: value for name, value in self.env.items() if name not in CONTROL_ONLY}
            command = [*worker_command(host), NO_LOG_SERVER]
            self.services[host] = self._service(host, command, shared | own | (host_env or {}).get(host, {}))

    def __enter__(self):
        try:
            for command in MIGRATIONS:
                done = self.run(*command)
                assert done.returncode == 0, done.stdout + done.stderr
            self.start(*self.services)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for service in self.services.values():
            service.stop(grace_s=0)
        self.api.close()

    def home(self, host):
        return self.folder / "hosts" / host

    def start(self, *names):
        for name in names:
            self.services[name].start(wait=False)
        for name in names:
            self.services[name].wait_until_ready()

    def stop(self, name):
        """SIGTERM, and after a grace SIGKILL for all that is left."""
        self.services[name].stop()

    def kill(self, name):
        """`kill -9` of the service and its tasks. A trial's supervisor is none of them, and lives on."""
        self.services[name].kill()

    def run(self, *command):
        """A command, such as `airflow` or `benchfleet`, in the control worker's environment."""
        return subprocess.run(command, env=self.env, cwd=self.folder, capture_output=True, text=True)

    def _service(self, name, command, env):
        log = self.logs / f"{name}.log"
        # Each worker needs its own, for its pid file.
        service = Server(command, log, env=env | {"AIRFLOW_HOME": str(self.folder / name)}, cwd=self.folder)
        if "worker" in command:
            service.ready = lambda: " ready." in service.output_since_start()
        return service

    def _environment(self, postgres, redis_url, dags):
        own = ("AIRFLOW", "BENCHFLEET", "DOCKER", "AWS")
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith(own)},
            **SETTINGS,
            **_FOR_TWO_CORES,
            "PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "DOCKER_HOST": f"unix://{self.folder}/no-engine",  # Never the machine's own.
            "AWS_EC2_METADATA_DISABLED": "true",
            "AIRFLOW_HOME": str(self.folder / "airflow"),
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(self.port),
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__API__SECRET_KEY": uuid4().hex * 2,
            "AIRFLOW__API_AUTH__JWT_SECRET": uuid4().hex * 2,
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
            "AIRFLOW__CORE__FERNET_KEY": Fernet.generate_key().decode(),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(self.folder / "passwords.json"),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": postgres.new_database(),
            "AIRFLOW__LOGGING__BASE_LOG_FOLDER": str(self.logs),
            "AIRFLOW__CELERY__BROKER_URL": redis_url,
            "AIRFLOW__CELERY__RESULT_BACKEND": redis_url,
            # So that no fleet takes up the tasks that an earlier one left in Redis.
            "AIRFLOW__CELERY_BROKER_TRANSPORT_OPTIONS__GLOBAL_KEYPREFIX": f"fleet-{self.port}-",
            "BENCHFLEET_HOME": str(self.home("local")),
            "BENCHFLEET_STORE": str(self.folder / "raw"),
            "BENCHFLEET_WAREHOUSE": postgres.new_database(),
        }

    def _log_in(self):
        login = {"username": "admin", "password": self._password}
        response = self.api.post(f"{self.url}/auth/token", json=login).raise_for_status()
        self.api.headers["Authorization"] = f"Bearer {response.json()['access_token']}"
        return True
