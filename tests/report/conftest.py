import pytest

from benchfleet.settings import Settings
from tests.report.site import Site
from tests.warehouse.trials import migrated, settings  # noqa: F401


@pytest.fixture
def site(tmp_path):
    return Site(Settings(home=tmp_path, include=tmp_path))


@pytest.fixture
def each_site(settings):  # noqa: F811
    """On each database."""
    migrated(settings)
    return Site(settings)
