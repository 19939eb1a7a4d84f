import sqlite3
from contextlib import closing

import pytest
from typer.testing import CliRunner

from benchfleet.cli.main import app
from benchfleet.cli.warehouse import import_results
from benchfleet.errors import BadInput


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path / "home"))
    for name in ("BENCHFLEET_WAREHOUSE", "BENCHFLEET_STORE", "BENCHFLEET_INCLUDE"):
        monkeypatch.delenv(name, raising=False)


def test_good_rows_load_and_the_bad_ones_are_bad_input(write, tmp_path, capsys):
    write("old/a.csv", "job,started_at,duration_s,troughput\na,2024-01-01,1,5\na,2024-01-02,slow,5\n")
    write("old/b.csv", "")
    with pytest.raises(BadInput, match=r"(?s)a\.csv, line 3: duration_s is 'slow'.*b\.csv, line 1"):
        import_results("csv", tmp_path / "old", host="gpu-1")
    printed = capsys.readouterr()
    assert "New or changed: 1." in printed.out
    assert "did you mean 'throughput'?" in printed.err
    with closing(sqlite3.connect(tmp_path / "home/warehouse.db")) as warehouse:
        assert warehouse.execute("SELECT host, source FROM results").fetchall() == [("gpu-1", "csv")]


@pytest.mark.parametrize(
    ("source", "name", "flags", "cause"),
    [
        ("greenai", ".", {}, "did you mean 'green-ai'"),
        ("csv", "missing.csv", {}, "no such file"),
        ("csv", ".", {"timezone": "Mars"}, "--timezone"),
        ("lambda", ".", {"mode": "train"}, "leave out --mode"),
        ("csv", ".", {"encoding": "base64"}, "--encoding is 'base64'"),
        ("csv", ".", {"job": "a"}, "leave out --job: it is for measurement"),
        ("measurement", ".", {"suite": "../up"}, "--suite"),
        ("measurement", ".", {}, "holds no measurement results"),
        ("mlperf", ".", {}, "holds no mlperf results"),
    ],
)
def test_a_wrong_request_names_its_cause(tmp_path, source, name, flags, cause):
    with pytest.raises(BadInput, match=cause):
        import_results(source, tmp_path / name, **flags)


@pytest.mark.parametrize("flag", ["--mode", "--date-order", "--decimal"])
def test_a_value_that_is_no_choice_is_refused(tmp_path, flag):
    refused = CliRunner().invoke(app, ["import", "csv", str(tmp_path), flag, "dot"])
    assert (refused.exit_code, "'dot'" in refused.output) == (2, True)
