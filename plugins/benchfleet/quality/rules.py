"""The Great Expectations suites in `include/expectations/`, and the findings that they give."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from benchfleet.errors import BadInput, suggest
from benchfleet.schema.measurement import Finding, Measurement, Result, Verdict
from benchfleet.schema.metrics import OWN_PREFIX, own_names
from benchfleet.settings import SHIPPED
from benchfleet.suite.base import Config, Scalar
from benchfleet.suite.files import read_block, read_suite, suite_files
from benchfleet.trial.figures.findings import FINDING_KINDS

# MERGED rules:
# The Great Expectations suites in `include/expectations/`, as files.

COLUMNS = (*Result.model_fields, "metrics_measured")


class Consequence(Config):
    code: str = "expectation_failed"
    verdict: Verdict = "rejected"
    remedy: str = "Look at the trial's raw files, or change the expectation."


class Rule(Config):
    """An expectation as Great Expectations writes it. Its `meta` says what failing it means."""

    type: str
    kwargs: dict[str, Any] = {}
    meta: Consequence = Consequence()


class RuleSuite(Config):
    name: str
    applies_to: dict[str, list[Scalar | None]] = {}
    """Only trials with one of these values in each of these columns."""
    expectations: list[Rule]

    @property
    def columns(self) -> list[str]:
        """All that its rules name."""
        names: list[Any] = [*self.applies_to]
        for kwargs in (rule.kwargs for rule in self.expectations):
            names += [kwargs.get(key) for key in ("column", "column_A", "column_B")]
            names += kwargs["column_list"] if isinstance(kwargs.get("column_list"), list) else []
        return [str(name) for name in names if name is not None]


def read_rules(include: Path) -> dict[Path, RuleSuite]:
    """A project's file replaces the shipped one of the same name, so that adding one loses no check."""
    folders = (SHIPPED / "include/expectations", include / "expectations")
    files = {
        path.stem: path
        for folder in folders
        for path in sorted(folder.glob("[!.]*"))
        if path.suffix in (".yaml", ".yml", ".json")
    }
    suites = {path: read_block(path, RuleSuite) for path in files.values()}
    for path, suite in suites.items():
        for column in (name for name in suite.columns if name not in COLUMNS and not own_names([name])):
            if column not in (declared := _declared_metrics(include)):
                raise BadInput(
                    f"{path}: unknown column {column!r} (a job's own metric is {OWN_PREFIX}NAME); "
                    f"{suggest(column, [*COLUMNS, *declared])}"
                )
    return suites


def _declared_metrics(include: Path) -> set[str]:
    """These need no prefix."""
    names: set[str] = set()
    for path in suite_files(include):
        with suppress(BadInput):  # Planning reports a broken suite.
            names.update(read_suite(path).metrics)
    return names


# MERGED findings:
# Telling the findings of validation from those of the host. This doesn't import Great Expectations.

NOT_VALIDATED = "not_validated"
EXPECTED = "; expected "
"""In the evidence of every failed expectation, in stored findings too. Its code is the user's to choose."""


def is_from_expectation(finding: Finding) -> bool:
    return finding.code == NOT_VALIDATED or (
        EXPECTED in finding.evidence and finding.code not in FINDING_KINDS
    )


def could_give(rule: Rule, finding: Finding) -> bool:
    """Whether the finding came from this rule, or from an earlier form of it with other limits."""
    return rule.meta.code == finding.code and finding.evidence.startswith(str(rule.kwargs.get("column", "")))


def forget_verdict(trial: Measurement) -> None:
    """Leaves the trial as its host made it, before any validation."""
    trial.findings = [f for f in trial.findings if f.code != trial.status and not is_from_expectation(f)]
    trial.verdict = None
