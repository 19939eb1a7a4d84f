import json
import os
import tempfile

import pytest
from hypothesis import settings

from tests.skips import shared_data

pytest_plugins = [
    "tests.servers.fixtures",
    "tests.servers.webhook",
    "tests.scheduler.fixtures",
    "tests.groups",
    "tests.skips",
]
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

# Tests that use one of these, directly or through another fixture, are marked `heavy`.
HEAVY_FIXTURES = {
    "server_folder",  # Every server's fixture uses it.
    "embedded",
    "backend_site",  # This and the next start real supervisors.
    "worker_site",
    "browser",
    "pytorch",  # This and the next train a built-in workload.
    "script",
}

# Importing Airflow writes to its home, and a developer's own settings must not reach the tests.
for name in [name for name in os.environ if name.startswith(("BENCHFLEET_", "AIRFLOW"))]:
    del os.environ[name]
_scratch = tempfile.TemporaryDirectory(prefix="benchfleet-tests-")
os.environ |= {
    "AIRFLOW_HOME": f"{_scratch.name}/airflow",
    "BENCHFLEET_HOME": f"{_scratch.name}/home",
    "AWS_EC2_METADATA_DISABLED": "true",
    "OMP_NUM_THREADS": "1",  # Tests run side by side, and a pool's threads spin while they wait for a core.
}


@pytest.fixture(scope="session", autouse=True)
def _no_real_sudo(tmp_path_factory):
    """Swap, mounts and GPU settings ignore the host's root, so no test may reach the real sudo."""
    sudo = tmp_path_factory.mktemp("bin") / "sudo"
    sudo.write_text("#!/bin/sh\necho 'sudo: a password is required' >&2\nexit 1\n")
    sudo.chmod(0o755)
    os.environ["PATH"] = f"{sudo.parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session")
def data():
    return shared_data()


@pytest.fixture(scope="session")
def expected(data):
    return json.loads((data / "expected.json").read_text())


def _is_heavy(item):
    # A test on both databases asks for PostgreSQL only as it runs, so its fixtures don't show it.
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    is_on_postgresql = any(isinstance(value, str) and value == "postgresql" for value in parameters)
    return is_on_postgresql or not HEAVY_FIXTURES.isdisjoint(item.fixturenames)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _is_heavy(item):
            item.add_marker(pytest.mark.heavy)
