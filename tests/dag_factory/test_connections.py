"""Docker Connections, through the installed provider's hook."""

import json
from unittest.mock import Mock

import pytest
from airflow.providers.docker.hooks import docker as provider

from benchfleet.airflow.connections import registry_login
from benchfleet.errors import BenchfleetError
from benchfleet.trial.launch.docker import docker_client


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    """Stands in for the client that the hook makes, so that no test reaches an engine."""
    monkeypatch.setattr(provider, "APIClient", client_class := Mock())
    return client_class


def add_connection(monkeypatch, **fields):
    connection = {"conn_type": "docker", "host": "registry.test", "login": "ada", "password": "hunter2"}
    monkeypatch.setenv("AIRFLOW_CONN_PRIVATE", json.dumps(connection | fields))


def test_a_login_comes_from_the_hook_and_needs_no_engine(monkeypatch, engine):
    add_connection(monkeypatch)
    asked = Mock(wraps=provider.DockerHook.get_connection)
    monkeypatch.setattr(provider.DockerHook, "get_connection", asked)
    assert registry_login("private").user_and_password == ("ada", "hunter2")
    asked.assert_called_once_with("private")
    engine.assert_not_called()


@pytest.mark.parametrize(("port", "registry"), [(None, "registry.test"), (5000, "registry.test:5000")])
def test_a_host_gets_the_login_that_the_hook_would_use(monkeypatch, tmp_path, port, registry):
    add_connection(monkeypatch, port=port)
    client = provider.DockerHook("private", base_url=f"unix://{tmp_path}/absent").api_client
    login = registry_login("private")
    assert login.registry == registry
    assert login.model_dump().items() <= client.login.call_args.kwargs.items()


def test_a_missing_connection_is_named_by_whoever_needs_its_login(tmp_path):
    with pytest.raises(BenchfleetError, match="no Connection 'absent'"):
        docker_client(f"unix://{tmp_path}/absent", "absent", registry_login)
