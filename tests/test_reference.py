"""The manual's generated pages, and the commands and options that its guides name."""

import importlib
import re

import pytest
from typer.main import get_command

from benchfleet.cli.main import app
from benchfleet.schema.measurement import Result
from benchfleet.settings import SHIPPED

GUIDES = [SHIPPED / "README.md", SHIPPED / "CHANGELOG.md", *sorted((SHIPPED / "docs").glob("*.md"))]


@pytest.fixture
def generate(monkeypatch):
    monkeypatch.syspath_prepend(SHIPPED / "docs")
    return importlib.import_module("generate")


def test_the_reference_describes_every_view_table_and_column(generate):
    page = generate.generated_pages()["every-column.md"]
    results = page.partition("## `results`")[2].partition("## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \| \S", results, re.M)) == set(Result.model_fields)


def test_the_table_of_findings_gets_its_verdicts_and_remedies_from_the_code(generate):
    page = (SHIPPED / "docs/findings.md").read_text(encoding="utf-8")
    assert re.search(
        r"\| `busy_host` \| suspect \| Other work.* \| Stop other", generate.on_page_markdown(page)
    )
    with pytest.raises(ValueError, match="gpu_idle"):
        generate.on_page_markdown(re.sub(r"\| `gpu_idle` .*\n", "", page))


@pytest.mark.parametrize("path", GUIDES, ids=lambda path: path.name)
def test_a_guide_names_only_commands_and_options_that_exist(path):
    commands = get_command(app).commands
    text = path.read_text(encoding="utf-8")
    in_blocks = [
        line
        for block in re.findall(r"```(?:sh|console)\n(.*?)```", text, re.S)
        for line in block.splitlines()
    ]
    typed = [line.removeprefix("$ ") for line in in_blocks] + re.findall(r"`(benchfleet [^`]+)`", text)
    for name, arguments in re.findall(r"^benchfleet ([a-z][a-z-]*)(.*)", "\n".join(typed), re.M):
        options = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert set(re.findall(r" (--[a-z-]+)", arguments.partition(" -- ")[0])) <= {*options, "--help"}
