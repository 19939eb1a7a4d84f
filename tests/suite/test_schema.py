import json

import pytest
from jsonschema import Draft202012Validator

from benchfleet.settings import SHIPPED
from benchfleet.suite.files import read_yaml, suite_files
from benchfleet.suite.json_schema import suite_schema

SCHEMA = SHIPPED / "include/suite.schema.json"


def problems(document):
    validator = Draft202012Validator(json.loads(SCHEMA.read_text()))
    return [error.json_path for error in validator.iter_errors(json.loads(json.dumps(document)))]


def test_the_shipped_schema_is_current():
    fix = "python -m benchfleet.suite.json_schema > include/suite.schema.json"
    assert json.loads(SCHEMA.read_text()) == json.loads(suite_schema()), fix


@pytest.mark.parametrize("path", suite_files(SHIPPED / "include"), ids=lambda path: path.stem)
def test_it_accepts_each_shipped_suite(path):
    assert problems(read_yaml(path)) == []


def test_it_finds_unknown_keys_and_wrong_types():
    suite = {"name": "a", "repetitions": -1, "jobs": [{"name": "b", "command": "ls -l", "timeout": 1}]}
    assert sorted(problems(suite)) == ["$.jobs[0]", "$.jobs[0].command", "$.repetitions"]
