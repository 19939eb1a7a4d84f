"""Comparing trials by one field, like with like."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from benchfleet.errors import BadInput
from benchfleet.schema.corrections import corrections_moving, describe_corrections
from benchfleet.schema.metrics import (
    SPEED_AND_ENERGY,
    Metric,
    judged_metrics,
    metric_named,
    own_names,
)
from benchfleet.stats.compare import effects, matching, outcomes, throughput_units
from benchfleet.stats.compare.between_nights import BetweenNights
from benchfleet.stats.compare.effects import Effect, Sample, SideRows
from benchfleet.stats.compare.matching import Pair
from benchfleet.stats.compare.outcomes import Comparison, Outcome
from benchfleet.stats.groups import Floats, Ints
from benchfleet.stats.nights import FEWEST_TRIALS
from benchfleet.stats.trials import (
    CASE,
    ENVIRONMENT,
    HARDWARE,
    MACHINE,
    as_declared,
    digests_by_part,
    in_unstable_group,
    json_object,
    plain_value,
    prepare_trials,
    stated_values,
    succeeded,
    why_not_judged,
)

_OF_LEARNING = ("loss", "accuracy")
"""The metrics that depend on how long a job has trained."""
DEFAULT_METRICS = (*SPEED_AND_ENERGY, "cost_usd")


def compare(
    results: pd.DataFrame,
    by: str,
    metrics: Sequence[str] = DEFAULT_METRICS,
    baseline: str | None = None,
    ignore: Sequence[str] = (),
    unstable_pct: float = 20.0,
    all_needed: bool = False,
    every_night: Callable[[str], pd.DataFrame] | None = None,
) -> list[Comparison]:
    """Returns a row for each case, value of the field `by` and measured metric, against the baseline.

    Fields in `ignore` need not match. A side whose trials failed or missed their target also has a row for
    that. If the metrics are `all_needed`, so does one that neither side measured, and a stopped side's
    totals. The p-values are adjusted for the number of rows.

    `every_night` returns all of a job's trials, to tell how far its nights differ. By default `results` do.
    """
    asked = judged_metrics(metrics, own_names(results.columns))
    trials = with_failures_described(prepare_trials(results, unstable_pct))
    if trials.empty:
        return []
    fields = matching.fields_of(trials)
    by = matching.field_named(by, fields)
    if by in (*ENVIRONMENT, *HARDWARE):
        # No wrapper is a value to compare, but a driver that wasn't recorded could be any.
        recorded = fields[by] != matching.UNSET
        if not recorded.any():
            raise BadInput(f"none of these trials recorded its {by}")
        trials, fields = trials[recorded].reset_index(drop=True), fields[recorded].reset_index(drop=True)
    baseline = _checked_baseline(baseline, fields[by])
    prints = matching.fingerprints(trials, fields, by, ignore)
    context = fields.drop(columns=list({by, "gpu_uuids", *matching.ONLY_COMPARED_BY}))
    # A split between the sides is what is being compared, not instability.
    side_nights = trials.groupby(["night", fields[by]], sort=False).ngroup()
    columns = _columns_of(trials.assign(unstable=in_unstable_group(trials, side_nights, unstable_pct)))

    ignored = {matching.field_named(name, fields) for name in ignore}
    may_differ = by in HARDWARE or not ignored.isdisjoint(MACHINE)
    nights = (
        None
        if "campaign_id" in ignored
        else BetweenNights(columns, asked, every_night or (lambda job: results[results["job"] == job]))
    )

    rows_and_effects = []
    for pair in matching.pairs(prints, fields[by], baseline):
        shared = _shared_fields(columns, pair) | {"by": by}
        sides = context.iloc[pair.rows], context.iloc[pair.baseline_rows]
        shared["also_differs"] = (
            ()
            if pair.mismatches or pair.baseline is None
            else matching.differences(*sides) + _edits(columns, pair)
        )
        shared["like"] = tuple(prints.iloc[pair.rows[0]].items())
        measured = [metric for metric in asked if all_needed or _applies(columns, pair, metric)]
        rows_and_effects += [
            _row(columns, pair, metric, shared, may_differ, nights) for metric in measured or asked[:1]
        ]
        rows_and_effects += [
            (row, None) for row in outcomes.failure_rows(columns, pair, rows_and_effects[-1][0])
        ]
    return sorted(outcomes.with_failure_outcomes(_with_outcomes(rows_and_effects)), key=_refusals_last)


def compare_pairs(
    trials: pd.DataFrame,
    by: Sequence[str],
    pairs: Sequence[Pair],
    metrics: Sequence[str],
    every_night: Callable[[str], pd.DataFrame],
) -> list[Comparison]:
    """Returns a row for each pair and then each metric, of prepared trials that the caller has matched.

    The sides differ in the fields `by`. The tests and `every_night` are those of `compare`.
    """
    columns, asked = _columns_of(trials), list(map(metric_named, metrics))
    nights, nodes_may_differ = BetweenNights(columns, asked, every_night), not set(by).isdisjoint(HARDWARE)
    rows_and_effects = []
    for pair in pairs:
        shared = _shared_fields(columns, pair) | {"by": ", ".join(by), "also_differs": ()}
        rows_and_effects += [_row(columns, pair, one, shared, nodes_may_differ, nights) for one in asked]
    return _with_outcomes(rows_and_effects)


def _columns_of(trials: pd.DataFrame) -> dict[str, Any]:
    """Returns the trials' columns as arrays, with the groups and flags that the tests need."""
    trials = trials.assign(
        host_number=pd.factorize(trials["host"])[0],
        node_number=trials.groupby(list(MACHINE), dropna=False).ngroup().where(trials["nodes"].notna(), -1),
        campaign_night=trials.groupby(["campaign_id", "night_of_campaign"]).ngroup(),
        # The flag is set even where the probe saw no step.
        has_probe=trials["stopped_when_measured"].notna(),
        is_stopped=trials["stopped_when_measured"].isin([True]).astype(bool),
    )
    return {str(name): column.to_numpy() for name, column in trials.items()}


def rates_in(columns: Any, rows: Ints) -> list[dict[str, Any]]:
    """Returns what `in_one_unit` needs of these rows. `columns` is a frame, or its columns by name."""
    by_column = (map(plain_value, np.asarray(columns[name])[rows]) for name in throughput_units.RATE_COLUMNS)
    return [
        dict(zip(throughput_units.RATE_COLUMNS, values, strict=True))
        for values in zip(*by_column, strict=True)
    ]


def _checked_baseline(baseline: str | None, values: "pd.Series[str]") -> str | None:
    choices = {value or "none": value for value in values.unique()}
    if baseline is not None and baseline not in choices:
        raise BadInput(
            f"no trial has {values.name} {baseline!r}: use one of {', '.join(sorted(choices)[:40])}"
        )
    return None if baseline is None else choices[baseline]


def with_failures_described(trials: pd.DataFrame) -> pd.DataFrame:
    """Fills in what a failed trial never recorded, so that it stays beside the others of its night."""
    names = ["gpu_name", "gpu_uuids", "gpu_count", "batch_size", *ENVIRONMENT]
    ended_early = ~succeeded(trials)
    if not ended_early.any():
        return trials
    nights = trials[trials["night"].isin(trials["night"][ended_early])]
    return trials.fillna(nights.groupby("night")[names].transform("first").loc[trials.index[ended_early]])


def _shared_fields(columns: dict[str, Any], pair: Pair) -> dict[str, Any]:
    """Returns the fields of the case, each None unless all trials on both sides share it."""
    both = np.concatenate((pair.rows, pair.baseline_rows))
    shared = {}
    for name in (*CASE, "host", "gpu_name"):
        values = {plain_value(value) for value in pd.unique(columns[name][both])}
        shared[name] = values.pop() if len(values) == 1 else None
    first, *others = map(json_object, pd.unique(columns["parameters"][both]))
    parameters = {name: value for name, value in first.items() if all(o.get(name) == value for o in others)}
    return shared | {"parameters": json.dumps(parameters, sort_keys=True)}


def _edits(columns: dict[str, Any], pair: Pair) -> tuple[str, ...]:
    """Returns in words the parts of the job that were edited, if both sides are of one history."""
    both = np.concatenate((pair.rows, pair.baseline_rows))
    digests, is_ours = columns["job_digests"][both], np.arange(len(both)) < len(pair.rows)
    is_recorded = pd.notna(digests)
    if len(set(columns["history_id"][both])) > 1 or len(set(digests[is_recorded])) < 2:
        return ()
    jobs, is_ours = pd.DataFrame(digests_by_part(digests[is_recorded])), is_ours[is_recorded]
    return matching.differences(jobs[is_ours], jobs[~is_ours]) if np.ptp(is_ours.astype(int)) else ()


def _applies(columns: dict[str, Any], pair: Pair, metric: Metric) -> bool:
    values = columns[metric.column][np.concatenate((pair.rows, pair.baseline_rows))]
    return not np.isnan(values).all() and not _why_cut_short(columns, pair, metric)


def _row(
    columns: dict[str, Any],
    pair: Pair,
    metric: Metric,
    shared: dict[str, Any],
    nodes_may_differ: bool,
    nights: BetweenNights | None,
) -> tuple[Comparison, Effect | None]:
    """Returns a pair's row for one metric, and its effect. Without an effect, the row says why."""
    both = np.concatenate((pair.rows, pair.baseline_rows))
    usable, unstable, values = columns["usable"], columns["unstable"], columns[metric.column]
    measured = [rows[usable[rows] & ~np.isnan(values[rows])] for rows in (pair.rows, pair.baseline_rows)]
    measured, changed_method = _of_latest_method(columns, metric, measured)
    ours, theirs = (rows[~unstable[rows]] for rows in measured)
    sides = effects.on_shared_nodes(columns["node_number"], ours, theirs)
    side_values = _side_values(columns, pair, metric, np.concatenate(measured))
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
    elif side_values.refusal:
        outcome, reason = "not comparable", side_values.refusal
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
    elif not nodes_may_differ and effects.is_confounded(columns["node_number"], sides, columns["nodes"]):
        outcome = "not comparable"
        reason = "the sides ran on different nodes, and on too few to allow for that: give --ignore nodes"
    row = Comparison(
        **shared,
        value=pair.value or "none",
        baseline=None if pair.baseline is None else pair.baseline or "none",
        metric=metric.name,
        definition=side_values.definition,
        unit=side_values.unit,
        outcome=outcome,
        reason=reason,
        trials=len(sides.ours),
        baseline_trials=len(sides.theirs),
        trials_left_out=int((~usable[both]).sum()),
        trials_unstable=sum(map(len, measured)) - len(ours) - len(theirs),
        doubt=outcomes.doubt_about(columns, pair, len(ours), len(theirs)),
    )
    if reason:
        return row, None
    remarks = [side_values.remark] if side_values.remark else []
    if changed_method:
        remarks.append(f"without the trials from before a change in {changed_method}")
    if sides.shared_nodes and np.ptp(columns["node_number"][both]):
        remarks.append(f"paired on the nodes that ran both sides: {sides.shared_nodes}")
    mean, baseline_mean, result = _effect(columns, side_values.values, sides)
    if nights and (widened := nights.allowed_for(result, baseline_mean, metric, sides)):
        row, result = replace(row, is_across_nights=True), widened
    return replace(row, mean=mean, baseline_mean=baseline_mean, reason="; ".join(remarks) or None), result


def _of_latest_method(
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
    changed = [method ^ latest[job] for job, method in zip(jobs, methods, strict=True)]
    earlier, names = rows[np.array(list(map(bool, changed)))], frozenset().union(*changed)
    return [side[~np.isin(side, earlier)] for side in sides], describe_corrections(names) if names else None


@dataclass(frozen=True)
class _SideValues:
    """One metric's values on two sides in one unit, or in `refusal` why they can't be compared."""

    values: Floats
    """Every trial's value. Only those of the two sides are sure to be in `unit`."""
    definition: Metric
    unit: str | None
    """The unit that the trials state, or the one that their values were converted to."""
    remark: str | None = None
    refusal: str | None = None


def _side_values(columns: dict[str, Any], pair: Pair, metric: Metric, measured: Ints) -> _SideValues:
    """Returns the metric's values in one unit. `measured` are both sides' usable trials that have one."""
    units = stated_values(columns, metric, "unit", measured)
    as_stored = _SideValues(
        columns[metric.column], as_declared(columns, metric, measured), units[0] if len(units) == 1 else None
    )
    if len(units) <= 1:
        rate_units = map(plain_value, columns["throughput_unit"][measured])
        refusal = _why_cut_short(columns, pair, metric) or throughput_units.why_samples_differ(
            metric.name, rate_units
        )
        return replace(as_stored, refusal=refusal)
    if metric.name != "throughput":
        listed = " against ".join(sorted(map(str, units)))
        return replace(as_stored, refusal=f"the unit of {metric.name}: {listed}")
    try:
        converted = throughput_units.in_one_unit(rates_in(columns, measured))
    except throughput_units.NoCommonUnit as error:
        return replace(as_stored, refusal=str(error))
    values = as_stored.values.copy()
    values[measured] = converted.values
    return _SideValues(
        values, replace(as_stored.definition, unit=converted.unit), converted.unit, converted.remark
    )


def _why_cut_short(columns: dict[str, Any], pair: Pair, metric: Metric) -> str | None:
    """Returns why this metric can't be compared, if that is because the probe stopped a side's trials."""
    are_all_stopped = {}
    for name, side in ((pair.value, pair.rows), (pair.baseline, pair.baseline_rows)):
        if len(rows := side[columns["usable"][side]]):
            is_stopped = columns["is_stopped"][rows]
            why = why_not_judged(metric.name, is_stopped.any())
            if why and np.isnan(columns[metric.column][rows]).all():
                return f"{name or 'none'} {why}"
            are_all_stopped[name or "none"] = is_stopped.all()
    stopped = [name for name, are_all in are_all_stopped.items() if are_all]
    if metric.name in _OF_LEARNING and 0 < len(stopped) < len(are_all_stopped):
        return f"only {stopped[0]} was stopped when measured; train both sides for the same number of steps"
    return None


def _refusals_last(row: Comparison) -> tuple[bool, str, str, str]:
    return row.outcome == "not comparable", row.suite or "", row.job or "", row.parameters


def _effect(columns: dict[str, Any], values: Any, sides: SideRows) -> tuple[float, float, Effect]:
    groupings = [columns[name] for name in ("campaign_night", "host_number", "node_number")]
    ours, theirs = (
        Sample(values[rows], [groups[rows] for groups in groupings]) for rows in (sides.ours, sides.theirs)
    )
    if sides.shared_nodes > 1:
        return effects.paired_effect(ours, theirs, (groupings[-1][sides.ours], groupings[-1][sides.theirs]))
    return float(ours.values.mean()), float(theirs.values.mean()), effects.effect(ours, theirs)


def _with_outcomes(rows_and_effects: list[tuple[Comparison, Effect | None]]) -> list[Comparison]:
    """Returns the rows with their effects and outcomes, which need the p-values of all the tests."""
    p_values = [result.p_value for _, result in rows_and_effects if result]
    adjusted = iter(effects.holm(p_values))
    rows = []
    for row, result in rows_and_effects:
        if result:
            p_adjusted = next(adjusted)
            outcome, reason = outcomes.outcome_of(row.definition, result, p_adjusted, len(p_values))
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
