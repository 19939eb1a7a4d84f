"""Telling the findings of validation from those of the host. This doesn't import Great Expectations."""

from benchfleet.quality.rules import Rule
from benchfleet.schema.finding import Finding
from benchfleet.schema.measurement import Measurement
from benchfleet.trial.figures.incidents import FINDING_KINDS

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
