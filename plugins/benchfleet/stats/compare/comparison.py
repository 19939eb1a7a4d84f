"""Comparing trials by one field, like with like."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from benchfleet.errors import BadInput
from benchfleet.schema.corrections import corrections_moving, describe_corrections
from benchfleet.schema.metrics import (
    PER_STEP_METRICS,
    SPEED_AND_ENERGY,
    WHOLE_RUN_METRICS,
    Metric,
    judged_metrics,
    own_names,
)
from benchfleet.stats.compare.effects import (
    Effect,
    Sample,
    SideRows,
    effect,
    holm,
    is_confounded,
    on_shared_nodes,
    paired_effect,
)
from benchfleet.stats.compare.matching import (
    ONLY_COMPARED_BY,
    UNSET,
    Pair,
    differences,
    field_named,
    fields_of,
    fingerprints,
    pairs,
)
from benchfleet.stats.compare.outcomes import (
    Comparison,
    Outcome,
    doubt_about,
    failure_rows,
    outcome_of,
    with_failure_outcomes,
)
from benchfleet.stats.compare.throughput_units import (
    RATE_COLUMNS,
    NoCommonUnit,
    in_one_unit,
    why_samples_differ,
)
from benchfleet.stats.groups import Floats, Ints
from benchfleet.stats.nights import FEWEST_TRIALS
from benchfleet.stats.trials import (
    CASE,
    ENVIRONMENT,
    HARDWARE,
    MACHINE,
    as_declared,
    in_unstable_group,
    json_object,
    plain_value,
    prepare_trials,
    stated_values,
    succeeded,
)

_OF_LEARNING = ("loss", "accuracy")
"""These depend on how long a job has trained."""


@dataclass(frozen=True)
class SideValues:
    values: Floats
    """For every trial, though only those of the two sides are in `unit`."""
    definition: Metric
    unit: str | None
    """As the trials state it, or as their values were converted."""
    remark: str | None = None
    refusal: str | None = None


def side_values(columns: dict[str, Any], pair: Pair, metric: Metric, measured: Ints) -> SideValues:
    """`measured` are the rows of both sides' usable trials that have a value."""
    units = stated_values(columns, metric, "unit", measured)
    found = SideValues(
        columns[metric.column], as_declared(columns, metric, measured), units[0] if len(units) == 1 else None
    )
    if len(units) <= 1:
        throughput_units = map(plain_value, columns["throughput_unit"][measured])
        refusal = why_cut_short(columns, pair, metric) or why_samples_differ(metric.name, throughput_units)
        return replace(found, refusal=refusal)
    if metric.name != "throughput":
        listed = " against ".join(sorted(map(str, units)))
        return replace(found, refusal=f"the unit of {metric.name}: {listed}")
    try:
        converted = in_one_unit(rates_in(columns, measured))
    except NoCommonUnit as error:
        return replace(found, refusal=str(error))
    values = found.values.copy()
    values[measured] = converted.values
    return SideValues(
        values, replace(found.definition, unit=converted.unit), converted.unit, converted.remark
    )


def of_latest_method(
    columns: dict[str, Any], metric: Metric, sides: Sequence[Ints]
) -> tuple[list[Ints], str | None]:
    """Returns each side's rows without those that an earlier benchfleet measured otherwise, and what differs.

    Jobs, and a job with and without the probe, have corrections of their own, so each is looked at by itself.
    """
    rows = np.sort(np.concatenate(sides))
    if len(pd.unique(columns["corrections"][rows])) < 2:
        return list(sides), None
    is_probed = columns["has_probe"]
    jobs = [(plain_value(columns["suite"][row]), columns["job"][row], is_probed[row]) for row in rows]
    methods = [
        corrections_moving(metric, plain_value(corrections)) for corrections in columns["corrections"][rows]
    ]
    latest = dict(zip(jobs, methods, strict=True))  # The rows are in time order.
    differences = [method ^ latest[job] for job, method in zip(jobs, methods, strict=True)]
    earlier, names = rows[np.array(list(map(bool, differences)))], frozenset().union(*differences)
    return [side[~np.isin(side, earlier)] for side in sides], describe_corrections(names) if names else None


def rates_in(columns: Any, rows: Ints) -> list[dict[str, Any]]:
    """Returns what `in_one_unit` needs of these rows. `columns` is a frame, or its columns by name."""
    by_column = (map(plain_value, np.asarray(columns[name])[rows]) for name in RATE_COLUMNS)
    return [dict(zip(RATE_COLUMNS, values, strict=True)) for values in zip(*by_column, strict=True)]


def why_cut_short(columns: dict[str, Any], pair: Pair, metric: Metric) -> str | None:
    """Returns why this metric can't be compared, if that is because the probe stopped a side's trials."""
    if metric.name not in WHOLE_RUN_METRICS and metric.name not in _OF_LEARNING:
        return None
    sides = [
        (name or "none", columns["stopped_when_measured"][rows[columns["usable"][rows]]])
        for name, rows in ((pair.value, pair.rows), (pair.baseline, pair.baseline_rows))
    ]
    stopped = [name for name, flags in sides if len(flags) and flags.all()]
    if stopped and metric.name in WHOLE_RUN_METRICS:
        instead = PER_STEP_METRICS.get(metric.name, "a figure per step")
        return f"{stopped[0]} was stopped when measured, so it has no totals; compare {instead}"
    if stopped and not all(flags.all() for _, flags in sides):
        return f"only {stopped[0]} was stopped when measured; train both sides for the same number of steps"
    return None


DEFAULT_METRICS = (*SPEED_AND_ENERGY, "cost_usd")


def compare(
    results: pd.DataFrame,
    by: str,
    metrics: Sequence[str] = DEFAULT_METRICS,
    baseline: str | None = None,
    ignore: Sequence[str] = (),
    unstable_pct: float = 20.0,
    all_needed: bool = False,
) -> list[Comparison]:
    """One row per case, value of `by` and measured metric. Fields in `ignore` need not match.

    A side whose trials failed or missed their target also has a row for that.
    If the metrics are `all_needed`, so does one that neither side measured, and a stopped side's totals.
    """
    asked = judged_metrics(metrics, own_names(results.columns))
    trials = _with_failures_described(prepare_trials(results, unstable_pct))
    if trials.empty:
        return []
    fields = fields_of(trials)
    by = field_named(by, fields)
    if by in (*ENVIRONMENT, *HARDWARE):
        # No wrapper is a value to compare, but a driver that wasn't recorded could be any.
        recorded = fields[by] != UNSET
        if not recorded.any():
            raise BadInput(f"none of these trials recorded its {by}")
        trials, fields = trials[recorded].reset_index(drop=True), fields[recorded].reset_index(drop=True)
    baseline = _known_baseline(baseline, fields[by])
    prints = fingerprints(trials, fields, by, ignore)
    context = fields.drop(columns=list({by, "gpu_uuids", *ONLY_COMPARED_BY}))
    # A split between the sides is what is being compared, not instability.
    side_nights = trials.groupby(["night", fields[by]], sort=False).ngroup()
    trials = trials.assign(
        unstable=in_unstable_group(trials, side_nights, unstable_pct),
        host_number=pd.factorize(trials["host"])[0],
        node_number=trials.groupby(list(MACHINE), dropna=False).ngroup().where(trials["nodes"].notna(), -1),
        campaign_night=trials.groupby(["campaign_id", "night_of_campaign"]).ngroup(),
        # It is set even where the probe saw no step.
        has_probe=trials["stopped_when_measured"].notna(),
        stopped_when_measured=trials["stopped_when_measured"].isin([True]).astype(bool),
    )
    columns = {str(name): column.to_numpy() for name, column in trials.items()}

    may_differ = by in HARDWARE or not {field_named(name, fields) for name in ignore}.isdisjoint(MACHINE)

    found = []
    for pair in pairs(prints, fields[by], baseline):
        shared = _shared_fields(columns, pair) | {"by": by}
        sides = context.iloc[pair.rows], context.iloc[pair.baseline_rows]
        shared["also_differs"] = () if pair.mismatches or pair.baseline is None else differences(*sides)
        shared["like"] = tuple(prints.iloc[pair.rows[0]].items())
        measured = [one for one in asked if all_needed or _applies(columns, pair, one)]
        found += [_row(columns, pair, metric, shared, may_differ) for metric in measured or asked[:1]]
        found += [(row, None) for row in failure_rows(columns, pair, found[-1][0])]
    return sorted(with_failure_outcomes(_with_outcomes(found)), key=_refusals_last)


def _applies(columns: dict[str, Any], pair: Pair, metric: Metric) -> bool:
    values = columns[metric.column][np.concatenate((pair.rows, pair.baseline_rows))]
    return not np.isnan(values).all() and not why_cut_short(columns, pair, metric)


def _refusals_last(row: Comparison) -> tuple[bool, str, str, str]:
    return row.outcome == "not comparable", row.suite or "", row.job or "", row.parameters


def _known_baseline(baseline: str | None, values: "pd.Series[str]") -> str | None:
    known = {value or "none": value for value in values.unique()}
    if baseline is not None and baseline not in known:
        raise BadInput(f"no trial has {values.name} {baseline!r}: use one of {', '.join(sorted(known)[:40])}")
    return None if baseline is None else known[baseline]


def _with_failures_described(trials: pd.DataFrame) -> pd.DataFrame:
    """A trial can fail before its host is recorded. It stays beside the other trials of its night."""
    names = ["gpu_name", "gpu_uuids", "gpu_count", "batch_size", *ENVIRONMENT]
    ended_early = ~succeeded(trials)
    if not ended_early.any():
        return trials
    nights = trials[trials["night"].isin(trials["night"][ended_early])]
    return trials.fillna(nights.groupby("night")[names].transform("first").loc[trials.index[ended_early]])


def _shared_fields(columns: dict[str, Any], pair: Pair) -> dict[str, Any]:
    both = np.concatenate((pair.rows, pair.baseline_rows))
    shared = {}
    for name in (*CASE, "host", "gpu_name"):
        values = {plain_value(value) for value in pd.unique(columns[name][both])}
        shared[name] = values.pop() if len(values) == 1 else None
    first, *others = map(json_object, pd.unique(columns["parameters"][both]))
    parameters = {name: value for name, value in first.items() if all(o.get(name) == value for o in others)}
    return shared | {"parameters": json.dumps(parameters, sort_keys=True)}


def _row(
    columns: dict[str, Any], pair: Pair, metric: Metric, shared: dict[str, Any], nodes_may_differ: bool
) -> tuple[Comparison, Effect | None]:
    both = np.concatenate((pair.rows, pair.baseline_rows))
    usable, unstable, values = columns["usable"], columns["unstable"], columns[metric.column]
    measured = [rows[usable[rows] & ~np.isnan(values[rows])] for rows in (pair.rows, pair.baseline_rows)]
    measured, changed_method = of_latest_method(columns, metric, measured)
    ours, theirs = (rows[~unstable[rows]] for rows in measured)
    sides = on_shared_nodes(columns["node_number"], ours, theirs)
    found = side_values(columns, pair, metric, np.concatenate(measured))
    unmeasured = [
        name or "none"
        for name, rows in ((pair.value, pair.rows), (pair.baseline, pair.baseline_rows))
        if usable[rows].any() and np.isnan(values[rows]).all()
    ]

    outcome: Outcome = "not enough data"
    reason = None
    if pair.baseline is None:
        reason = f"no trial has another {shared['by']}"
    elif pair.mismatches:
        outcome, reason = "not comparable", "; ".join(pair.mismatches)
    elif found.refusal:
        outcome, reason = "not comparable", found.refusal
    elif np.isnan(values[both]).all() and usable[both].any():
        reason = f"neither side measured {metric.name}"
    elif unmeasured:
        reason = f"{unmeasured[0]} did not measure {metric.name}"
    elif changed_method and not all(map(len, measured)):
        outcome, reason = "not comparable", f"the sides differ in {changed_method}; run the earlier one again"
    elif any(
        len(kept) < min(len(rows), FEWEST_TRIALS) for kept, rows in zip((ours, theirs), measured, strict=True)
    ):
        campaigns = sorted(set(columns["campaign_id"][both[unstable[both]]]))
        outcome, reason = "unstable", f"durations drift or split into groups in {', '.join(campaigns[:3])}"
    elif min(len(ours), len(theirs)) < FEWEST_TRIALS:
        reason = f"each side needs at least {FEWEST_TRIALS} usable trials"
    elif not nodes_may_differ and is_confounded(columns["node_number"], sides, columns["nodes"]):
        outcome = "not comparable"
        reason = "the sides ran on different nodes, and on too few to allow for that: give --ignore nodes"
    row = Comparison(
        **shared,
        value=pair.value or "none",
        baseline=None if pair.baseline is None else pair.baseline or "none",
        metric=metric.name,
        definition=found.definition,
        unit=found.unit,
        outcome=outcome,
        reason=reason,
        trials=len(sides.ours),
        baseline_trials=len(sides.theirs),
        trials_left_out=int((~usable[both]).sum()),
        trials_unstable=sum(map(len, measured)) - len(ours) - len(theirs),
        doubt=doubt_about(columns, pair, len(ours), len(theirs)),
    )
    if reason:
        return row, None
    remarks = [found.remark] if found.remark else []
    if changed_method:
        remarks.append(f"without the trials from before a change in {changed_method}")
    if sides.shared_nodes and np.ptp(columns["node_number"][both]):
        remarks.append(f"paired on the nodes that ran both sides: {sides.shared_nodes}")
    mean, baseline_mean, result = _effect(columns, found.values, sides)
    return replace(row, mean=mean, baseline_mean=baseline_mean, reason="; ".join(remarks) or None), result


def _effect(columns: dict[str, Any], values: Any, sides: SideRows) -> tuple[float, float, Effect]:
    groupings = [columns[name] for name in ("campaign_night", "host_number", "node_number")]
    ours, theirs = (
        Sample(values[rows], [own[rows] for own in groupings]) for rows in (sides.ours, sides.theirs)
    )
    if sides.shared_nodes > 1:
        return paired_effect(ours, theirs, (groupings[-1][sides.ours], groupings[-1][sides.theirs]))
    return float(ours.values.mean()), float(theirs.values.mean()), effect(ours, theirs)


def _with_outcomes(found: list[tuple[Comparison, Effect | None]]) -> list[Comparison]:
    """An outcome needs the adjusted p, which needs every test's."""
    p_values = [result.p_value for _, result in found if result]
    adjusted = iter(holm(p_values))
    rows = []
    for row, result in found:
        if result:
            p_adjusted = next(adjusted)
            outcome, reason = outcome_of(row.definition, result, p_adjusted, len(p_values))
            reason = "; ".join(filter(None, (row.reason, reason))) or None
            row = replace(
                row, ratio=result.ratio, ratio_low=result.low, ratio_high=result.high, a12=result.a12
            )
            row = replace(row, p_value=result.p_value, p_adjusted=p_adjusted, outcome=outcome, reason=reason)
            if row.definition.can_be_zero:
                low, high = (result.difference + sign * result.difference_margin for sign in (-1, 1))
                row = replace(row, difference=result.difference, difference_low=low, difference_high=high)
        rows.append(row)
    return rows
