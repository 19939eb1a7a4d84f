import json
from pathlib import Path

import pytest

from benchfleet.measure.progress import Progress
from benchfleet.model.job import ParserChoice
from benchfleet.parsers.registry import make_parser


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).resolve().parents[3] / "shared/data"
    if not folder.is_dir():
        pytest.skip("the studies' published files are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def expected(data):
    return json.loads((data / "expected.json").read_text())


@pytest.fixture
def follow():
    """What a job's output adds up to, each line coming a second after the one before unless it has a time."""

    def follow(name, text, **choice):
        parser, progress = make_parser(ParserChoice(name=name, **choice)), Progress()
        for number, line in enumerate(text.split("\n")):
            for event in parser.parse(line) if parser.marker in line else ():
                progress.add(event, event.time or number)
        return progress

    return follow
