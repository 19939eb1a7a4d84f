"""Whose expectations judge a batch: those of the project that it came from, wherever the command is run."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from benchfleet.errors import BadInput
from benchfleet.ingest.batch import Batch
from benchfleet.quality.rules import NOT_VALIDATED, RuleSuite, read_rules
from benchfleet.schema.measurement import FORMAT_VERSION, Finding, Measurement, verdict_of
from benchfleet.settings import SHIPPED
from benchfleet.store.raw import Store

if TYPE_CHECKING:
    from benchfleet.ingest.earlier_findings import EarlierFindings
    from benchfleet.quality.validator import Validator

_NO_PROJECT = SHIPPED / "include"
_OVERRULE = "`benchfleet rebuild --project FOLDER` judges every trial by one project's expectations."


class Project(BaseModel):
    """A project's expectations, as `expectations.json` stores them for when its folder is gone."""

    format_version: int = FORMAT_VERSION
    include: Path
    is_shipped: bool = False
    """The command ran outside any project. The path can't tell: it changes with the installation."""
    rules: dict[Path, RuleSuite]

    def __hash__(self) -> int:
        return hash(self.include)


class Expectations:
    """Judges each batch by the expectations of the project that it came from."""

    def __init__(self, include: Path, store: Callable[[], Store], overrule: bool) -> None:
        self._include, self._store, self._overrule = include.resolve(), store, overrule
        self._project_at = cache(_read_project)
        self._judged_elsewhere: Counter[Path] = Counter()
        self._trials_with_kept_findings = 0

    def judge(self, batch: Batch, earlier: "EarlierFindings | None") -> None:
        """Sets the batch's verdicts. A broken expectation raises BadInput, or rejects new trials."""
        if not batch.trials:
            return
        try:
            self._judge(batch, None if batch.just_measured else earlier)
        except BadInput as error:
            if not batch.just_measured:
                raise
            remedy = "Correct the expectation, then run `benchfleet rebuild`."
            finding = Finding(code=NOT_VALIDATED, verdict="rejected", evidence=str(error), remedy=remedy)
            for trial in batch.trials:
                trial.findings.append(finding)
                trial.verdict = "rejected"

    def notices(self) -> Iterator[str]:
        """Yields what the user should know about trials that another project's expectations judged."""
        for include, count in self._judged_elsewhere.items():
            which = "" if _is_readable(include) else "the stored copy of "
            yield f"{count:,} trials were judged by {which}their own project's {include / 'expectations'}."
        if self._trials_with_kept_findings:
            count = self._trials_with_kept_findings
            yield f"{count:,} trials keep findings of expectations that are not in {self._include}."
        if self._judged_elsewhere or self._trials_with_kept_findings:
            yield _OVERRULE

    def _judge(self, batch: Batch, earlier: "EarlierFindings | None") -> None:
        key = batch.expectations_key
        follows_record = not (batch.just_measured or self._overrule)
        recorded = self._recorded_project(key) if key and follows_record else None
        # Trials that came in outside any project go to the first project that judges them.
        is_adopted = recorded and recorded.is_shipped and recorded.include != self._include
        owner = None if is_adopted else recorded
        if owner is None:
            project = self._project_at(self._include)
        else:
            project = self._project_at(owner.include) if _is_readable(owner.include) else owner
        _validator(project).validate(batch.trials)
        if project.include != self._include:
            self._judged_elsewhere[project.include] += len(batch.trials)
        kept = 0
        if earlier and owner is None:
            kept = sum(self._keep_findings(trial, earlier.of(trial), project) for trial in batch.trials)
            self._trials_with_kept_findings += kept
        # Record this project as the batch's owner only if it has every expectation that judged the batch.
        if key and not kept and project != recorded:
            self._store().write(key, project.model_dump_json(indent=1).encode())

    def _keep_findings(self, trial: Measurement, earlier: list[Finding], project: Project) -> bool:
        """Adds earlier findings whose rule this project doesn't have, and returns whether it added any."""
        current = {(finding.code, finding.verdict) for finding in trial.findings}
        kept = [f for f in earlier if (f.code, f.verdict) not in current and not self._has_rule(f, project)]
        if kept:
            trial.findings += kept
            trial.verdict = verdict_of(trial.findings)
        return bool(kept)

    def _has_rule(self, finding: Finding, project: Project) -> bool:
        if finding.code == NOT_VALIDATED:  # Its evidence names the file that was broken.
            return any(path.name in finding.evidence for path in project.rules)
        # Every project starts with copies of the shipped rules, so those don't show whose a trial is.
        shipped = [
            rule for suite in self._project_at(_NO_PROJECT).rules.values() for rule in suite.expectations
        ]
        rules = (rule for suite in project.rules.values() for rule in suite.expectations)
        return any(rule.could_give(finding) for rule in rules if rule not in shipped)

    def _recorded_project(self, key: str) -> Project | None:
        """Returns the project on record, or None. A damaged record counts as none, so the rest loads."""
        with suppress(FileNotFoundError, ValueError):
            return Project.model_validate_json(self._store().read(key))
        return None


def _read_project(include: Path) -> Project:
    return Project(include=include, is_shipped=include == _NO_PROJECT, rules=read_rules(include))


def _is_readable(include: Path) -> bool:
    """Returns whether the project's expectations can be listed. Otherwise it would seem to have none."""
    folder = include / "expectations"
    return os.access(folder if os.path.lexists(folder) else include, os.R_OK | os.X_OK)


@lru_cache(maxsize=8)
def _validator(project: Project) -> "Validator":
    from benchfleet.quality.validator import Validator

    return Validator(project.rules)
