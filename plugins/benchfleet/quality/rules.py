"""The Great Expectations suites in `include/expectations/`, and the findings that they give."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from benchfleet.errors import BadInput, suggest
from benchfleet.schema.measurement import Finding, Measurement, Result, Verdict
from benchfleet.schema.metrics import OWN_PREFIX, own_names
from benchfleet.schema.raw_format import upgraded_finding
from benchfleet.settings import SHIPPED
from benchfleet.suite.base import Config, Scalar
from benchfleet.suite.files import read_block, read_suite, suite_files

_COLUMNS = (*Result.model_fields, "metrics_measured")
NOT_VALIDATED = "not_validated"


class Consequence(Config):
    """The code, verdict and remedy of the finding that a failed expectation gives."""

    code: str = "expectation_failed"
    verdict: Verdict = "rejected"
    remedy: str = "Look at the trial's raw files, or change the expectation."


class Rule(Config):
    """One expectation, as Great Expectations writes it, with the consequence of failing it in `meta`."""

    type: str
    kwargs: dict[str, Any] = {}
    meta: Consequence = Consequence()

    @property
    def compared_columns(self) -> list[str]:
        """The one or two columns that it checks. There are none for a rule about the whole batch."""
        return [str(self.kwargs[key]) for key in ("column", "column_A", "column_B") if key in self.kwargs]

    def finding(self, evidence: str) -> Finding:
        """Returns the finding for a trial that fails this rule."""
        column = next(iter(self.compared_columns), "*")
        return Finding(evidence=evidence, expectation_column=column, **self.meta.model_dump())

    def could_give(self, finding: Finding) -> bool:
        """Returns whether the finding came from this rule, or from an earlier form with other limits."""
        mine = self.finding("")
        return (mine.code, mine.expectation_column) == (finding.code, finding.expectation_column)


class RuleSuite(Config):
    """One file of expectations, and the trials that they apply to."""

    name: str
    applies_to: dict[str, list[Scalar | None]] = {}
    """Only trials with one of these values in each of these columns."""
    expectations: list[Rule]

    @property
    def columns(self) -> list[str]:
        """The columns that its rules and `applies_to` name."""
        names: list[Any] = [*self.applies_to]
        for rule in self.expectations:
            listed = rule.kwargs.get("column_list")
            names += [*rule.compared_columns, *(listed if isinstance(listed, list) else [])]
        return list(map(str, names))


def read_rules(include: Path) -> dict[Path, RuleSuite]:
    """Returns the shipped suites and the project's, by file.

    A project's file replaces only the shipped one of the same name, so adding a file loses no check.
    """
    folders = (SHIPPED / "include/expectations", include / "expectations")
    files = {
        path.stem: path
        for folder in folders
        for path in sorted(folder.glob("[!.]*"))
        if path.suffix in (".yaml", ".yml", ".json")
    }
    suites = {path: read_block(path, RuleSuite) for path in files.values()}
    for path, suite in suites.items():
        for column in (name for name in suite.columns if name not in _COLUMNS and not own_names([name])):
            if column not in (declared := _declared_metrics(include)):
                raise BadInput(
                    f"{path}: unknown column {column!r} (a job's own metric is {OWN_PREFIX}NAME); "
                    f"{suggest(column, [*_COLUMNS, *declared])}"
                )
    return suites


def is_from_expectation(finding: Finding) -> bool:
    """Returns whether an expectation gave the finding, by failing or by being broken."""
    return finding.expectation_column is not None or finding.code == NOT_VALIDATED


def forget_verdict(trial: Measurement) -> None:
    """Takes the verdict and validation's findings out of a trial that was read from a validated file."""
    findings = map(upgraded_finding, trial.findings)
    trial.findings = [f for f in findings if f.code != trial.status and not is_from_expectation(f)]
    trial.verdict = None


def _declared_metrics(include: Path) -> set[str]:
    """Returns the metrics that the project's suites declare, which a rule can name without the prefix."""
    names: set[str] = set()
    for path in suite_files(include):
        with suppress(BadInput):  # Planning reports a broken suite.
            names.update(read_suite(path).metrics)
    return names
