"""A MkDocs hook: the manual's front page from the README, and reference pages from the code."""

import json
import re
import runpy
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files
from typer.main import get_command
from warehouse_reference import warehouse_reference

from benchfleet.cli.main import app
from benchfleet.quality.rules import read_rules
from benchfleet.schema.corrections import CORRECTIONS
from benchfleet.schema.metrics import METRICS, SHARES, unmeasured_share
from benchfleet.settings import SHIPPED
from benchfleet.suite.files import read_suite, suite_files
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.job import Probe, Sampling
from benchfleet.suite.suite import Suite
from benchfleet.trial.figures.findings import FINDING_KINDS
from benchfleet.trial.figures.peaks import CARDS, PRECISIONS
from benchfleet.web.prometheus import GAUGES

_INCLUDE = SHIPPED / "include"
_FINDINGS_TABLE = re.compile(r"\| Code \| What happened \|\n\|---\|---\|\n((?:\|.*\n)+)")


def on_files(files: Files, config: Any) -> Files:
    """Adds the generated pages to the manual."""
    for name, content in generated_pages().items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Adds each finding's verdict and remedy, as the code has them, to the table of findings."""
    return _FINDINGS_TABLE.sub(lambda table: _findings(table[1]) + "\n", markdown)


def generated_pages() -> dict[str, str]:
    """Returns the Markdown of each page that has no file in `docs/`, by its name."""
    pages = {
        "index.md": [_top_level_page("README.md")],
        "changelog.md": [_top_level_page("CHANGELOG.md")],
        "every-option.md": _options(),
        "every-key.md": _keys(),
        "every-metric.md": _metrics(),
        "every-column.md": warehouse_reference(),
        "every-suite.md": _shipped_suites(),
        "train.md": _train_script(),
        "queries.md": _example_queries(),
        "gauges.md": _gauges(),
        "peaks.md": _peaks(),
    }
    return {name: "\n\n".join(parts) for name, parts in pages.items()}


def _top_level_page(name: str) -> str:
    text = (SHIPPED / name).read_text(encoding="utf-8")
    return text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")


def _options() -> Iterator[str]:
    yield "# Every command and option"
    group: Any = get_command(app)
    for name, command in group.commands.items():
        yield from (f"## `{name}`", command.help)
        rows = [(_usage(one), _code(one.default), one.help or "") for one in command.params]
        if rows:
            yield _table(("Option", "Default", "Meaning"), rows)


def _usage(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"`{parameter.metavar or parameter.name.upper()}`"
    return f"`{' '.join(filter(None, [*parameter.opts, parameter.metavar]))}`"


def _keys() -> Iterator[str]:
    yield "# Every key"
    yield "The blocks of a suite's file and of `fleet.yaml`. [Suites and the fleet](suites.md) explains them."
    blocks: dict[str, Any] = {}
    # A job's `probe` and `sampling` take placeholders, so the suite's schema doesn't name their blocks.
    for model in (Suite, Probe, Sampling, Fleet):
        schema = model.model_json_schema()
        blocks |= {schema["title"]: schema, **schema.get("$defs", {})}
    for name, block in ((name, block) for name, block in blocks.items() if "properties" in block):
        rows = [
            (
                f"`{key}`",
                " or ".join(dict.fromkeys(_types(field, blocks))),
                "required" if key in block.get("required", ()) else _code(field.get("default")),
                field.get("description", ""),
            )
            for key, field in block["properties"].items()
        ]
        yield f"## {name}\n\n{block.get('description', '')}"
        yield _table(("Key", "Type", "Default", "Meaning"), rows)


def _types(field: dict[str, Any], blocks: dict[str, Any]) -> Iterator[str]:
    if name := field.get("$ref", "").rpartition("/")[2]:
        yield f"[{name}](#{name.lower()})" if "properties" in blocks[name] else "any"
    elif {"boolean", "string"} <= {choice.get("type") for choice in field.get("anyOf", ())}:
        yield "text"  # YAML may read a word as a number.
    elif choices := field.get("anyOf") or field.get("oneOf"):
        yield from (kind for choice in choices for kind in _types(choice, blocks) if kind != "null")
    elif field.get("enum") == list(METRICS):
        yield "[a metric](every-metric.md)"
    elif "enum" in field:
        yield from (f"`{choice}`" for choice in field["enum"])
    elif isinstance(inner := field.get("items") or field.get("additionalProperties"), dict) and inner:
        yield f"{'list' if 'items' in field else 'mapping'} of {' or '.join(_types(inner, blocks))}"
    else:
        yield str(field.get("type", "any"))


def _metrics() -> Iterator[str]:
    yield "# Every metric"
    yield "`--metric` and stopping rules take these [columns of `results`](every-column.md#results)."
    rows = [
        (f"`{name}`", metric.label, metric.unit or "", metric.better or "", _code(metric.negligible or None))
        for name, metric in METRICS.items()
    ]
    yield _table(("Metric", "Meaning", "Unit", "Better", "Negligible difference"), rows)
    yield from ("## Shares", "These are always watched. Their changes are in percentage points.")
    shares = [*SHARES.values(), unmeasured_share("METRIC")]
    yield _table(("Share", "Meaning"), [(f"`{share.name}`", share.label) for share in shares])
    yield from ("## Corrections", "See [Methods](methods.md#when-benchfleets-method-changes).")
    corrections = [
        (
            f"`{correction.name}`",
            correction.summary,
            ", ".join(f"`{trait}`" for trait in correction.traits) or "all",
            "no" if correction.is_of_raw_files else "yes",
        )
        for correction in CORRECTIONS
    ]
    yield _table(("Correction", "What changed", "Jobs", "`rebuild` applies it to old trials"), corrections)


def _findings(written_rows: str) -> str:
    meanings = dict(re.findall(r"\| `(\w+)` \| (.*) \|", written_rows))
    kinds = dict(FINDING_KINDS)
    for rules in read_rules(_INCLUDE).values():
        kinds |= {rule.meta.code: (rule.meta.verdict, rule.meta.remedy) for rule in rules.expectations}
    if unmatched := meanings.keys() ^ kinds.keys():
        raise ValueError(f"findings.md and the code disagree on whether these exist: {sorted(unmatched)}")
    rows = [(f"`{code}`", kinds[code][0], meaning, kinds[code][1]) for code, meaning in meanings.items()]
    return _table(("Code", "Verdict", "What happened", "Remedy"), rows)


def _shipped_suites() -> Iterator[str]:
    yield "# Shipped suites"
    yield "To edit one, copy it from the checkout's `include/suites/` to your project's."
    for suite in map(read_suite, suite_files(_INCLUDE)):
        yield from (f"## `{suite.name}`", suite.description)
        rows = [
            (f"`{name}`", _code(variable.default), _code(variable.choices or []), variable.description or "")
            for name, variable in suite.all_variables().items()
        ]
        if rows:
            yield _table(("Variable", "Default", "Choices", "Meaning"), rows)


def _train_script() -> Iterator[str]:
    yield "# The built-in `train.py`"
    catalogue = runpy.run_path(str(_INCLUDE / "workloads/trainer/catalogue.py"))
    rows = [
        [
            *map(_code, (name, model.batch_size, model.optimizer, model.learning_rate)),
            catalogue["THROUGHPUT_UNITS"][model.family],
        ]
        for name, model in catalogue["MODELS"].items()
    ]
    yield _table(("Model", "Default batch", "Optimiser", "Learning rate", "Unit"), rows)
    usage = subprocess.check_output([sys.executable, _INCLUDE / "workloads/train.py", "--help"], text=True)
    yield f"```\n{usage}```"


def _example_queries() -> Iterator[str]:
    yield "# Example queries"
    yield "The files in `include/sql/`. [SQL and Python](warehouse.md) shows how to run them."
    rows = [(f"`{path.stem}`", _leading_comment(path)) for path in sorted(_INCLUDE.glob("sql/*.sql"))]
    yield _table(("Query", "Answers"), rows)


def _leading_comment(sql_file: Path) -> str:
    lines = takewhile(lambda line: line.startswith("--"), sql_file.read_text(encoding="utf-8").splitlines())
    return " ".join(line.removeprefix("--").strip() for line in lines)


def _gauges() -> Iterator[str]:
    yield "# Prometheus gauges"
    yield "[Run it every night](year.md#prometheus) shows how to scrape them."
    yield _table(("Gauge", "Meaning"), [(f"`benchfleet_{name}`", text) for name, text in GAUGES.items()])


def _peaks() -> Iterator[str]:
    yield "# Cards' peaks"
    yield "Dense TFLOP/s, which [MFU](probe.md) is a share of. A card's whole name must match its pattern."
    rows = [
        (f"`{card.name_pattern}`", *(str(getattr(card, one) or "") for one in PRECISIONS), f"<{card.source}>")
        for card in CARDS
    ]
    yield _table(("Card", *PRECISIONS, "Source"), rows)


def _code(value: Any) -> str:
    """Returns a value, or each value of a list, as inline code. A block has a table of its own."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_code, value))
    if value is None or value == "" or isinstance(value, dict):
        return ""
    return f"`{value if isinstance(value, str | Path) else json.dumps(value)}`"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(f"| {' | '.join(' '.join(cell.split()) for cell in line)} |" for line in lines)
