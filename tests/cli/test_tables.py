"""What a terminal shows of wide answers."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from benchfleet import Results
from benchfleet.cli.main import app
from benchfleet.cli.terminal import Brief, Format, print_rows, quantity
from benchfleet.store.warehouse.load import load
from tests.store.warehouse.trials import history, trial

LONG_CASE = {f"a_long_parameter_{number}": "and_its_long_value" for number in range(8)}
LONG_HOST = "gpu-node-0017.rack-12.a-data-centre.example.test"


@pytest.fixture
def warehouse(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path))
    monkeypatch.setenv("BENCHFLEET_INCLUDE", str(tmp_path))
    return Results().warehouse


def printed(command):
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_compare_shows_both_means_with_their_unit_and_keeps_the_rest_for_json(warehouse):
    for name, duration_s in (("jax", 1200), ("pytorch", 1000)):
        load(
            warehouse, [trial(0, n, parameters={"framework": name}, duration_s=duration_s) for n in range(6)]
        )
    header, _, heading, row = words(printed("compare --by framework"))
    assert header == "metric baseline mean unit change 95% interval outcome"
    assert heading == "nightly/resnet on a: framework jax against pytorch"
    assert row == "duration_s 1,000 1,200 s +20.0% +20.0% to +20.0% worse"
    [whole] = json.loads(printed("compare --by framework --format json"))
    assert len(whole) == 35 and (whole["a12"], whole["difference"]) == (1, None)
    assert printed("compare --by framework --format csv").splitlines()[0] == ",".join(whole)
    assert "NULL" not in printed("compare --by framework --format markdown")


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("compare --by host --baseline a", "duration_s"),
        ("changes", "100 to 130 s +30.0% host open"),
        ("sick-hosts", "100 to 130 s +30.0%"),
        ("vet", "130 s 100 peers +30.0%"),
    ],
)
def test_long_names_are_wrapped_to_100_columns_and_figures_stay_whole(warehouse, command, shown):
    for host in ("a", "b", "c", LONG_HOST):
        levels = [100] * 10 + [130 if host == LONG_HOST else 100] * 6
        nights = enumerate(levels)
        load(warehouse, [trial(n, 1, host, parameters=LONG_CASE, duration_s=level) for n, level in nights])
    table = printed(command)
    assert max(map(len, table.splitlines())) <= 100
    assert any(shown in line for line in words(table))


def test_changes_shows_that_a_slowdown_was_undone(warehouse):
    load(warehouse, history([100] * 8 + [120] * 8 + [100] * 8))
    assert [line.split()[-1] for line in words(printed("changes"))[3:]] == ["undone", "better"]


def test_a_note_is_said_once_and_names_its_rows_unless_it_is_about_all(capsys):
    rows = [("a", 1.5, None, "hot"), ("b", None, None, "hot"), ("c\x1b", 2000.4, None, None)]
    print_rows(
        ("name", "value", "empty", "note"),
        rows,
        Format.TABLE,
        lambda row: Brief(
            {"name": row.name, "value": quantity(row.value, "s"), "empty": row.empty},
            "case",
            [row.note, "all"],
        ),
    )
    assert capsys.readouterr().out.splitlines() == [
        "  name     value",
        "  -----  -------",
        "case",
        "  a        1.5 s",
        "  b            -",
        "  c\\x1b  2,000 s",
        "  * a, b: hot",
        "  * all",
    ]


def test_the_commands_are_declared_without_importing_a_heavy_library():
    code = "import sys, benchfleet.cli.main; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "pandas", "scipy", "sqlalchemy", "airflow"} & set(imported.split())
