import json
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).resolve().parents[3] / "shared/data"
    if not folder.is_dir():
        pytest.skip("the studies' published files are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def expected(data):
    return json.loads((data / "expected.json").read_text())
