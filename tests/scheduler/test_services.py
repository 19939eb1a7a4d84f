import socket
import subprocess
import sys

import psutil
import pytest

from benchfleet.airflow import embedded
from benchfleet.airflow.embedded import Services
from benchfleet.cli.host import up
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.settings import Settings
from benchfleet.trial.launch.process import is_alive
from tests.scheduler.project import wait_for

CRASHING_SCHEDULER = """
import subprocess
print(subprocess.Popen(["/bin/sleep", "60"], env={}).pid)
"""
"""Its worker shows no environment, as Airflow's don't to a user who isn't root."""


def test_a_crashed_scheduler_is_named_and_its_workers_are_ended(tmp_path):
    (tmp_path / "airflow.py").write_text(CRASHING_SCHEDULER)
    services = Services(tmp_path)
    with subprocess.Popen(
        [sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE
    ) as bystander:
        services.start("scheduler", [], {"PYTHONPATH": str(tmp_path)}, "airflow")
        with pytest.raises(BenchfleetError, match="scheduler has stopped") as stopped:
            wait_for(services.check, "the crash", timeout_s=30)
        worker = psutil.Process(int((tmp_path / "scheduler.log").read_text()))
        assert is_alive(worker)
        assert str(stopped.value).endswith(f"scheduler.log ends:\n{worker.pid}")

        services.end()

        assert not is_alive(worker)
        assert bystander.poll() is None


def test_a_service_that_dies_is_started_again_and_its_workers_are_ended_later(tmp_path, monkeypatch):
    (tmp_path / "airflow.py").write_text(CRASHING_SCHEDULER)
    services, told, log = Services(tmp_path), [], tmp_path / "scheduler.log"
    services.start("scheduler", [], {"PYTHONPATH": str(tmp_path)}, "airflow")
    try:
        with pytest.raises(BenchfleetError):
            wait_for(services.check, "the crash", timeout_s=30)
        worker = psutil.Process(int(log.read_text()))
        for pause_s, expected in (
            (3600, []),
            (0, [f"Airflow's scheduler has stopped, and is started again; see {log}"]),
        ):
            monkeypatch.setattr(embedded, "_RESTART_EVERY_S", pause_s)
            services.restart_stopped(told.append)
            assert told == expected
        wait_for(lambda: len(log.read_text().split()) == 2, "the second start", timeout_s=30)
        assert is_alive(worker)

        monkeypatch.setattr(embedded, "_RESTART_EVERY_S", 3600)
        monkeypatch.setattr(embedded, "_LEFTOVERS_LIVE_S", 0)
        services.restart_stopped(told.append)
        wait_for(lambda: not is_alive(worker), "the first worker's end", timeout_s=30)
        assert is_alive(psutil.Process(int(log.read_text().split()[1])))
    finally:
        services.end()


def test_no_other_program_is_given_the_port_while_airflow_starts(tmp_path, monkeypatch):
    airflow = embedded.EmbeddedAirflow(tmp_path, Settings(tmp_path, tmp_path))
    given = set()

    def ask_for_ports_in_place_of_migrating(*_):
        for _ in range(100_000):  # Enough to draw each port that the kernel gives out several times.
            with socket.create_server(("127.0.0.1", 0)) as other:
                given.add(other.getsockname()[1])
        raise KeyboardInterrupt

    monkeypatch.setattr(airflow.services, "spawn", ask_for_ports_in_place_of_migrating)
    with pytest.raises(KeyboardInterrupt):
        airflow.start()
    port = int(airflow.url.rpartition(":")[2])
    assert port not in given
    airflow.stop()
    with socket.socket() as later:
        later.bind(("127.0.0.1", port))


def test_users_keep_their_passwords_from_one_start_to_the_next(tmp_path):
    def passwords(**users):
        return embedded.EmbeddedAirflow(tmp_path, Settings(tmp_path, tmp_path), users=users).passwords

    alone, with_two = passwords(), passwords(prometheus="viewer", jwt="op")
    assert with_two["admin"] == alone["admin"]
    assert passwords(prometheus="op") == {name: with_two[name] for name in ("admin", "prometheus")}
    assert len({*with_two.values(), embedded._secrets(tmp_path)["jwt"]}) == 4


@pytest.mark.parametrize(
    ("user", "error"),
    [("ann", "use one of"), ("ann:veiwer", "'viewer'"), ("a,b:op", "NAME:ROLE"), ("admin:viewer", "already")],
)
def test_up_refuses_a_user_that_airflow_would_misread(user, error):
    with pytest.raises(BadInput, match=error):
        up(0, [user])
