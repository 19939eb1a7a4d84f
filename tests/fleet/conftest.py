import pytest

from tests.fleet.harness import Fleet
from tests.servers.postgres import Postgres


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, postgres, redis_url, s3, server_folder):
    # The warehouse has a server of its own, so that it can go down while Airflow stays up.
    with Postgres(server_folder()) as warehouse:
        made = Fleet(tmp_path_factory.mktemp("fleet"), postgres, redis_url, s3, warehouse)
        with made.celery:
            made.connect()
            yield made
