"""Giving measurements their verdicts. Importing this takes seconds and hundreds of megabytes."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import great_expectations as gx
import pandas as pd
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

from benchfleet.errors import BadInput, located
from benchfleet.quality.peers import find_cold_firsts, set_outlier_ratios
from benchfleet.quality.rules import Rule, RuleSuite, read_rules
from benchfleet.schema.measurement import Finding, Measurement, Result, verdict_of
from benchfleet.schema.metrics import METRICS, OWN_PREFIX
from benchfleet.trial.figures.findings import FORMULA_FAILED

_REMEDIES = {
    "failed": "Read the job's output in output.log.",
    "timed_out": "Raise timeout_s, or find out from output.log where the job hangs.",
    "out_of_memory": "Lower the batch size, or let `largest_that_fits` choose it.",
    "cancelled": "Resume the campaign once the cause is gone.",
}


class Validator:
    """Judges measurements by a set of Great Expectations suites.

    It raises BadInput for an expectation that Great Expectations can't build or run.
    """

    def __init__(self, rules: Path | Mapping[Path, RuleSuite]) -> None:
        """`rules` are a project's `include/`, or what was read from it."""
        os.environ["GX_ANALYTICS_ENABLED"] = "false"
        logging.getLogger("great_expectations").setLevel(logging.ERROR)
        context = gx.get_context(mode="ephemeral")
        context.variables.progress_bars = ProgressBarsConfig(globally=False)
        asset = context.data_sources.add_pandas("benchfleet").add_dataframe_asset("measurements")
        self._batches = asset.add_batch_definition_whole_dataframe("all")
        self._rules = read_rules(rules) if isinstance(rules, Path) else rules
        self._suites = {}
        for path, suite in self._rules.items():
            with located(path):
                expectations = [_build(rule, number) for number, rule in enumerate(suite.expectations)]
            self._suites[path] = gx.ExpectationSuite(suite.name, expectations)

    def validate(self, measurements: Sequence[Measurement]) -> None:
        """Adds findings and sets each verdict. Outliers show only if a case's trials come together."""
        if not measurements:
            # Great Expectations passes every value check on an empty frame.
            raise BadInput("there is no measurement to validate")
        set_outlier_ratios(measurements)
        find_cold_firsts(measurements)
        frame = _frame(measurements, {name for suite in self._rules.values() for name in suite.columns})
        failures = [failure for path in self._rules for failure in self._failures(path, frame)]
        for row, finding in failures:
            # Figures that our own error left NULL are not judged: the findings would outlast its correction.
            if all(earlier.code != FORMULA_FAILED for earlier in measurements[row].findings):
                measurements[row].findings.append(finding)
        for trial in measurements:
            if trial.status not in ("succeeded", None):
                evidence = trial.status_reason or f"The trial's status is {trial.status}."
                remedy = _REMEDIES[trial.status]
                finding = Finding(code=trial.status, verdict="rejected", evidence=evidence, remedy=remedy)
                trial.findings.insert(0, finding)
            trial.findings = list(dict.fromkeys(trial.findings))
            trial.verdict = verdict_of(trial.findings)

    def _failures(self, path: Path, frame: pd.DataFrame) -> Iterator[tuple[int, Finding]]:
        rules = self._rules[path]
        for column, allowed in rules.applies_to.items():
            frame = frame[frame[column].isin(allowed) | (frame[column].isna() & (None in allowed))]
        if frame.empty or not rules.expectations:
            return
        batch = self._batches.get_batch({"dataframe": frame})
        for result in batch.validate(self._suites[path], result_format="COMPLETE").results:
            assert result.expectation_config is not None
            number = result.expectation_config.meta["number"]
            rule = rules.expectations[number]
            if message := _exception_message(result.exception_info):
                raise BadInput(f"{path}: expectations[{number}]: {message}")
            if not result.success:
                # An expectation of the whole column, such as its mean, names no rows: all of them fail.
                for row in result.result.get("unexpected_index_list") or frame.index:
                    yield row, rule.finding(_evidence(rule, frame, row, result.result))


def _build(rule: Rule, number: int) -> Any:
    try:
        return ExpectationConfiguration(rule.type, rule.kwargs, meta={"number": number}).to_domain_obj()
    except Exception as error:  # Great Expectations raises its own errors, pydantic's and plain ones.
        raise BadInput(f"expectations[{number}]: {rule.type}: {error}") from None


def _frame(measurements: Sequence[Measurement], columns: Iterable[str]) -> pd.DataFrame:
    frame = pd.DataFrame([vars(trial) for trial in measurements], columns=list(Result.model_fields))
    frame = frame.astype(dict.fromkeys(METRICS, "float64")).copy()  # The copy defragments it.
    frame = frame.assign(metrics_measured=frame[list(METRICS)].notna().sum(axis=1))
    own_metrics = {
        column: [trial.metrics.get(column.removeprefix(OWN_PREFIX)) for trial in measurements]
        for column in columns
        if column not in frame
    }
    return frame.join(pd.DataFrame(own_metrics, dtype="float64"))


def _exception_message(info: Any) -> str | None:
    # One entry for the expectation, or one for each metric that it needed.
    entries = [info] if not info or "raised_exception" in info else info.values()
    messages = (entry["exception_message"] for entry in entries if entry and entry["raised_exception"])
    return next(messages, None)


def _evidence(rule: Rule, frame: pd.DataFrame, row: int, observed: dict[str, Any]) -> str:
    columns = rule.compared_columns
    if "observed_value" in observed or not columns:
        seen = f"{' and '.join(columns) or 'The batch'} gave {observed.get('observed_value')}"
    else:
        seen = " and ".join(f"{column} is {_show(frame.at[row, column])}" for column in columns)
    limits = ", ".join(f"{key} {value}" for key, value in rule.kwargs.items() if not key.startswith("column"))
    return f"{seen}; expected {limits or rule.type.removeprefix('expect_').replace('_', ' ')}."


def _show(value: Any) -> str:
    return "NULL" if pd.isna(value) else f"{value:.4g}" if isinstance(value, float) else str(value)
