"""The one place where rows of `results` are prepared for any analysis, page or summary.

It decides which trials are usable, which night each belongs to, which nights are unstable, and which figures
a trial is judged on. The outcome is the same whichever database the rows came from, and in whatever order.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from benchfleet.errors import BadInput
from benchfleet.schema.metrics import (
    ALWAYS_ANALYSED,
    METRICS,
    OWN_PREFIX,
    PER_STEP_METRICS,
    SPEED_AND_ENERGY,
    WHOLE_RUN_METRICS,
    Metric,
    metric_named,
)
from benchfleet.stats.groups import Bools, Floats, Groups, Ints, first_rows, group_numbers
from benchfleet.stats.nights import MEASURED_SOURCE, NIGHT, is_unstable, is_usable, node_set

_REQUIRED = ("trial_id", "campaign_id", "case_id", "job", "started_at")
CASE = ("suite", "job", "model", "framework", "mode", "precision", "batch_size", "gpu_count", "wrapper")
ENVIRONMENT = (
    *("driver_version", "cuda_version", "kernel", "python_version", "framework_version", "image_digest"),
    *("commits", "packages_sha256", "gpu_power_limit_w", "gpu_clocks_mhz"),
)
HARDWARE = ("host", "gpu_name", "gpu_uuids", "nodes")
MACHINE = ("host", "nodes")
"""The columns that tell one machine from another, on a pool or off it."""
NIGHT_COLUMNS = (
    *(*_REQUIRED, *MACHINE, "source", "repetition", "status", "verdict"),
    *("stopped_when_measured", "duration_s", "step_time_p50_s", "throughput_unit"),
)
"""The columns that `with_nights` and `summarise_nights` read, besides the metrics to sum up."""
HISTORY_COLUMNS = (
    *dict.fromkeys((*NIGHT_COLUMNS, *ENVIRONMENT, *HARDWARE, *SPEED_AND_ENERGY)),
    *("suite", "history_id", "parameters", "tuning", "batch_size", "gpu_count", "corrections", "converged"),
    *("gpu_energy_per_step_j", "gpu_temp_max_c", "gpu_power_mean_w", "gpu_throttled_s"),
    *("job_digests", "cpu_count", "learning", "learning_steps"),
)
"""The columns that the search for changes and sick hosts reads, besides the metrics that suites declare."""
_ONLY_TO_COMPARE = (
    *("model", "framework", "mode", "precision", "wrapper", "derived", "timeout_variables", "cpu_name"),
    *("samples_per_step", "tokens_per_step", "padding_pct"),
)
COLUMNS = tuple(dict.fromkeys((*HISTORY_COLUMNS, *_ONLY_TO_COMPARE, *ALWAYS_ANALYSED)))
"""The columns that every frame from `prepare_trials` has: those that `compare` and `vet` read too."""
UNIT_COLUMNS = {"throughput": "throughput_unit", "learning": "learning_steps"}
"""The columns of `results` that say what a metric's value is of. Values are compared where it is the same."""
_FAILURES = ("failed", "timed_out", "out_of_memory")

Fact = Literal["unit", "better", "watched"]
"""What a suite can declare of a metric. A frame has a column for each, but only if some suite declared it."""


def prepare_trials(results: pd.DataFrame, unstable_pct: float = 20.0) -> pd.DataFrame:
    """Returns the trials as `with_nights` does, with all of `COLUMNS` and a column for each of `SHARES`.

    Of their other columns, only metrics and the facts about them are kept. Preparing twice changes nothing.
    """
    if "failed_pct" in results:
        return results
    if missing := [name for name in _REQUIRED if name not in results and not results.empty]:
        raise BadInput(f"the results lack these columns: {', '.join(missing)}")
    kept = [
        name
        for name in results.columns
        if name in (*COLUMNS, *METRICS, "campaign_started_at") or name.startswith(OWN_PREFIX) or ":" in name
    ]
    trials = with_nights(results[kept], unstable_pct, COLUMNS)
    if trials["history_id"].hasnans:
        trials["history_id"] = trials["history_id"].astype(object).fillna(trials["case_id"].astype(object))
    return _with_shares(trials)


def with_nights(
    results: pd.DataFrame, unstable_pct: float, needed: Sequence[str] = NIGHT_COLUMNS
) -> pd.DataFrame:
    """Returns the trials in time order, with only the figures that may be judged, and with their nights.

    A figure becomes NaN if it is a total of a trial that was stopped when measured, or if it is 0 or less
    and its metric can't be. Columns that are `needed` and missing are NaN too. These are added:

    - `usable`: the trial's figures may join means.
    - `night`: its night's number, in time order. `night_of_campaign` counts within its case and campaign.
    - `night_at`: when that night started. One in which nothing ran is dated by its campaign.
    - `unstable`: its night is unstable. On a pool, its node's part of the night is.
    """
    is_stopped = _is_stopped(results)
    columns = {name: _cleaned(results, name, is_stopped) for name in (*needed, *results.columns)}
    # A copy joins the columns into a few blocks. pandas warns of adding to a frame that has over 100.
    trials = _in_time_order(pd.DataFrame(columns, copy=len(columns) > 80))
    trials["usable"] = _test_endings(trials, is_usable)
    starts, campaigns = trials["started_at"], group_numbers(trials, ["case_id", "host", "campaign_id"])
    trials["night_of_campaign"] = within_campaign = _nights_within(trials, campaigns)
    nights = group_numbers(trials, [campaigns, within_campaign]) if within_campaign.any() else campaigns
    if (night_at := _earliest(starts, nights)).hasnans:
        night_at = night_at.fillna(_earliest(starts, group_numbers(trials, ["campaign_id"])))
        night_at = night_at.fillna(trials.get("campaign_started_at", night_at))
    trials["night_at"] = night_at
    trials["night"] = np.argsort(night_at.array.take(first_rows(nights)).argsort(kind="stable"))[nights]
    if len(node_lists := trials["nodes"].dropna().unique()):
        trials["nodes"] = trials["nodes"].map({nodes: node_set(nodes) for nodes in node_lists})
    trials["unstable"] = in_unstable_group(trials, trials["night"], unstable_pct)
    return trials


def _cleaned(results: pd.DataFrame, name: str, is_stopped: Bools) -> Any:
    """Returns one column's values: times in UTC, and a metric's figures as floats that may be judged."""
    if name.endswith("started_at"):
        times = results[name] if name in results else pd.Series(pd.NaT, results.index)
        return pd.to_datetime(times, utc=True, format="ISO8601", cache=False).array.as_unit("us")
    if name not in results:
        return np.full(len(results), np.nan)
    if name not in METRICS:
        return results[name].array
    values = results[name].to_numpy(np.float64, na_value=np.nan)
    is_judged = np.isfinite(values) & ((values > 0) | METRICS[name].can_be_zero)
    return np.where(is_judged & ~is_stopped if name in WHOLE_RUN_METRICS else is_judged, values, np.nan)


def _in_time_order(trials: pd.DataFrame) -> pd.DataFrame:
    """Sorts by start, and then by repetition and id. Sorting text is slow, so that is done only for ties."""
    order = trials["started_at"].array.argsort(kind="stable")
    starts = Groups.of(trials["started_at"].array.asi8[order])
    if len(tied := np.flatnonzero(starts.spread(starts.counts > 1))):
        keys = ["started_at", "repetition", "trial_id"]
        order[tied] = trials[keys].take(order[tied]).sort_values(keys).index
    is_in_order = (order[1:] > order[:-1]).all()
    return trials if is_in_order else trials.take(order).reset_index(drop=True)


def _nights_within(trials: pd.DataFrame, campaigns: Ints) -> Ints:
    """Returns each trial's night within its campaign, from 0.

    Only an imported campaign can have several. There a night is a trial and those that start within `NIGHT`
    of it or on its UTC date. Trials without a start join the last night.
    """
    starts, numbers = trials["started_at"], np.zeros(len(trials), np.int64)
    is_late = (starts - _earliest(starts, campaigns) >= NIGHT) & (trials["source"] != MEASURED_SOURCE)
    is_long = np.isin(campaigns, campaigns[is_late])
    latest_nights: dict[int, tuple[int, pd.Timestamp]] = {}
    for row, start in zip(np.flatnonzero(is_long), starts[is_long], strict=True):
        number, first = latest_nights.get(campaigns[row], (0, start))
        if start - first >= NIGHT and start.date() != first.date():
            number, first = number + 1, start
        numbers[row], latest_nights[campaigns[row]] = number, (number, first)
    return numbers


def _earliest(starts: "pd.Series[Any]", groups: Ints) -> "pd.Series[Any]":
    """Returns for each trial the start of the first in its group. Trials with no start are sorted last."""
    return starts.take(first_rows(groups)[groups]).set_axis(starts.index)


def in_unstable_group(trials: pd.DataFrame, groups: "pd.Series[int]", threshold_pct: float) -> Bools:
    """Returns for each trial whether its group's usable times drift or split by over `threshold_pct`.

    Nodes differ, so each node's part of a group is judged by itself. The times are durations, or step times
    if any of the trials is judged per step.
    """
    parts, usable = group_numbers(trials, [groups, "nodes"]), trials["usable"].to_numpy()
    is_per_step = np.isin(parts, parts[usable & _is_judged_per_step(trials)])
    times_s = np.where(is_per_step, trials["step_time_p50_s"], trials["duration_s"])
    times_s[~usable] = np.nan
    longest_s, shortest_s = np.full((2, parts.max(initial=0) + 1), np.nan)
    np.fmax.at(longest_s, parts, times_s)
    np.fmin.at(shortest_s, parts, times_s)
    # Most groups are too narrow to be unstable, and need no closer look.
    is_wide = (longest_s > shortest_s * (1 + threshold_pct / 100))[parts]
    wide_parts: dict[int, list[float]] = {}
    for part, time_s in zip(parts[is_wide].tolist(), times_s[is_wide].tolist(), strict=True):
        wide_parts.setdefault(part, []).append(time_s)
    return np.isin(parts, [part for part, values in wide_parts.items() if is_unstable(values, threshold_pct)])


def _with_shares(trials: pd.DataFrame) -> pd.DataFrame:
    """Adds each share as 100 or 0, or as NaN for a trial that had no chance to go wrong in that way."""
    finished, usable = succeeded(trials).to_numpy(), trials["usable"].to_numpy()
    # A job that diverges or computes wrong results has failed, whatever its exit code.
    failed = trials["status"].isin(_FAILURES).to_numpy() | (
        finished & trials["verdict"].isin(["rejected"]).to_numpy()
    )
    untrusted, throttled = finished & ~usable & ~failed, trials["gpu_throttled_s"].to_numpy() > 0
    converged = trials["converged"].astype("float64").to_numpy()
    shares = {
        "failed_pct": (failed, finished | failed),
        "missed_target_pct": (converged == 0, finished & ~np.isnan(converged)),
        "throttled_pct": (untrusted & throttled, finished),
        "untrusted_pct": (untrusted & ~throttled, finished),
        "unstable_nights_pct": (trials["unstable"].to_numpy(), usable & _is_first_on_node(trials)),
    }
    return trials.assign(
        **{name: np.where(could, 100.0 * did, np.nan) for name, (did, could) in shares.items()}
    )


def unmeasured_pct(trials: pd.DataFrame, values: Floats, methods: Ints | None) -> Floats:
    """Returns 100 for each usable trial that lacks a metric that an earlier one had, or 0 if it has it.

    The earlier one must be of its history, host, source and method, and stopped by the probe if this one was:
    what an upgrade or a stop has ended is not missing. All other trials are NaN.
    """
    usable, is_stopped = trials["usable"].to_numpy(), _is_stopped(trials)
    has_value = usable & ~np.isnan(values)
    shares = np.where(has_value, 0, np.nan)
    if not has_value.any() or not (lacks_value := usable & ~has_value).any():
        return shares
    places = group_numbers(trials, ["history_id", "host", "source", *([] if methods is None else [methods])])
    rows = np.arange(len(trials))
    for is_judged, is_example in ((~is_stopped, has_value), (is_stopped, has_value & is_stopped)):
        firsts = np.full(places.max() + 1, len(rows))
        np.minimum.at(firsts, places[is_example], rows[is_example])
        shares[is_judged & lacks_value & (rows > firsts[places])] = 100
    # Some of a pool's nodes may lack a sensor, and a night on one of them is a single piece of evidence.
    return np.where(trials["nodes"].isna() | _is_first_on_node(trials), shares, np.nan)


def _is_first_on_node(trials: pd.DataFrame) -> Bools:
    """Returns for each trial whether it is the first usable one, or unusable one, of its node and night."""
    is_first = np.zeros(len(trials), bool)
    is_first[first_rows(group_numbers(trials, ["night", "nodes", "usable"]))] = True
    return is_first


def succeeded(trials: pd.DataFrame) -> "pd.Series[bool]":
    """Returns for each trial whether it ran to its end, whatever its verdict."""
    return _test_endings(trials, lambda status, _: is_usable(status, None))


def _test_endings(trials: pd.DataFrame, test: Callable[[str | None, str | None], bool]) -> "pd.Series[bool]":
    """Returns `test` of each trial's status and verdict, calling it once for each distinct pair."""
    (status_codes, statuses), (verdict_codes, verdicts) = (
        pd.factorize(trials[name], use_na_sentinel=False) for name in ("status", "verdict")
    )
    answers = [test(as_text(status), as_text(verdict)) for status in statuses for verdict in verdicts]
    return pd.Series(np.array(answers, bool)[status_codes * len(verdicts) + verdict_codes], trials.index)


@dataclass(frozen=True)
class LeftOut:
    """How many trials no analysis uses. Each is counted once, under the first reason that applies."""

    failed: int
    rejected: int
    suspect: int


def count_left_out(results: pd.DataFrame) -> LeftOut:
    """Returns how many of these trials are not usable, by reason."""
    trials = results.reindex(columns=["status", "verdict"])
    verdicts = trials["verdict"][succeeded(trials)]
    rejected, suspect = (int(verdicts.isin([verdict]).sum()) for verdict in ("rejected", "suspect"))
    return LeftOut(len(trials) - len(verdicts), rejected, suspect)


def with_default_metrics(trials: pd.DataFrame, usual: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """Returns the trials, and the metrics to judge them on when the user names none.

    Every history is judged on the `usual` metrics. One with trials that the probe stopped is also judged on
    their `stand_ins`, and a job on the metrics that it declares. Such a metric is made NaN in all other
    trials, so no history's answer depends on which others were read with it.
    """
    judged_rows = {
        column.removesuffix(":watched"): trials[column].to_numpy(bool)
        for column in trials.columns
        if column.endswith(":watched")
    }
    if per_step_names := [name for name in stand_ins(trials, usual) if name not in usual]:
        history_ids = trials["history_id"]
        is_per_step = history_ids.isin(history_ids[_is_judged_per_step(trials)].unique()).to_numpy()
        for name in per_step_names:
            judged_rows[name] = is_per_step | judged_rows.get(name, False)
    added = {
        column: values
        for column, is_judged in judged_rows.items()
        if metric_named(column).name not in usual and (values := trials[column].where(is_judged)).count()
    }
    return trials.assign(**added) if added else trials, [*usual, *(metric_named(name).name for name in added)]


def stand_ins(trials: pd.DataFrame, names: Sequence[str]) -> list[str]:
    """Returns the metrics per step that take the place of these totals in any of the trials."""
    is_per_step = _is_judged_per_step(trials)
    per_step_names = (new for total, new in PER_STEP_METRICS.items() if total in names and new in trials)
    return [name for name in per_step_names if trials[name][is_per_step].count()]


def _is_judged_per_step(trials: pd.DataFrame) -> Bools:
    """Returns for each trial, prepared or not, whether it has a step time and no duration to be judged on."""
    if "step_time_p50_s" not in trials:
        return np.zeros(len(trials), bool)
    has_no_duration = _is_stopped(trials) | trials["duration_s"].isna().to_numpy()
    return has_no_duration & trials["step_time_p50_s"].notna().to_numpy()


def _is_stopped(trials: pd.DataFrame) -> Bools:
    if "stopped_when_measured" not in trials:
        return np.zeros(len(trials), bool)
    return trials["stopped_when_measured"].to_numpy(bool, na_value=False)


def why_not_judged(name: str, stopped_when_measured: Any) -> str | None:
    """Returns why `with_nights` blanked this metric in a trial with this flag, or None if it did not."""
    if name not in WHOLE_RUN_METRICS or not plain_value(stopped_when_measured):
        return None
    instead = PER_STEP_METRICS.get(name, "a figure per step")
    return f"was stopped when measured, so it has no totals; compare {instead}"


def summarise_nights(trials: pd.DataFrame, metrics: Iterable[Metric]) -> pd.DataFrame:
    """Returns a row for each night of trials from `with_nights`, oldest first, indexed by `night`.

    `trials`, `usable`, `trusted`, `suspect` and `rejected` count its trials. It is `unstable` if it has
    usable trials and all of them are. `row` is the position of its first usable trial, or else of its first.
    Each metric adds these, where COLUMN is its column in `trials`:

    - `COLUMN`, `COLUMN median`, `COLUMN trials`: the mean, median and count of the usable, stable trials.
    - `COLUMN margin`: half the width of that mean's 95% interval, by Student's t.
    - `COLUMN min`, `COLUMN max`, `COLUMN stdev`: of the usable trials, unstable ones included.
    - Where trials state a unit, its column, and `COLUMN mixed`. A night of mixed units has no figures.
    """
    order = np.argsort(trials["night"].to_numpy(), kind="stable")
    numbers, usable, unstable, verdicts = (
        trials[name].to_numpy()[order] for name in ("night", "usable", "unstable", "verdict")
    )
    nights, stable = Groups.of(numbers), usable & ~unstable
    columns: dict[str, Any] = {
        "row": order[nights.first_where(usable)],
        "trials": nights.counts,
        "usable": nights.sums(usable),
        **{name: nights.sums(verdicts == name) for name in ("trusted", "suspect", "rejected")},
        "unstable": (nights.sums(usable) > 0) & (nights.sums(stable) == 0),
    }
    for metric in metrics:
        name = metric.column
        values = np.where(usable, trials[name].to_numpy(np.float64)[order], np.nan)
        if (unit := fact_column(metric, "unit")) in trials:
            codes, has_value = group_numbers(trials, [unit])[order], ~np.isnan(values)
            first = nights.first_where(has_value)
            is_mixed = nights.sums(has_value & (codes != nights.spread(codes[first]))) > 0
            columns |= {unit: trials[unit].array.take(order[first]), f"{name} mixed": is_mixed}
            values[nights.spread(is_mixed)] = np.nan
        of_usable = _statistics(values, nights)
        of_stable = _statistics(np.where(stable, values, np.nan), nights) if unstable.any() else of_usable
        columns[name] = of_stable["mean"]
        columns |= {f"{name} {figure}": of_stable[figure] for figure in ("median", "trials", "margin")}
        columns |= {f"{name} {figure}": of_usable[figure] for figure in ("min", "max", "stdev")}
    return pd.DataFrame(columns, pd.Index(numbers[nights.firsts], name="night"))


def _statistics(values: Floats, nights: Groups) -> dict[str, Any]:
    """Returns the statistics of each night's values that are not NaN."""
    has_value = ~np.isnan(values)
    counts, ordered = nights.sums(has_value), nights.sorted(np.where(has_value, values, np.inf))
    ordered[np.isinf(ordered)] = np.nan
    sizes, size_numbers = np.unique(counts, return_inverse=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        means = nights.sums(np.nan_to_num(values)) / counts
        squares = nights.sums(np.nan_to_num(values - nights.spread(means)) ** 2)
        stdevs = np.sqrt(squares / np.maximum(counts - 1, 0))
        margins = stdtrit(sizes - 1, 0.975)[size_numbers] * stdevs / np.sqrt(counts)
    return {
        "trials": counts,
        "mean": means,
        "median": nights.medians(ordered, np.maximum(counts, 1)),
        "min": ordered[nights.firsts],
        "max": np.fmax.reduceat(ordered, nights.firsts),
        "stdev": stdevs,
        "margin": margins,
    }


def fact_column(metric: Metric, fact: Fact) -> str:
    """Returns the name of the column in which trials state this fact about a metric."""
    if fact == "unit" and metric.name in UNIT_COLUMNS:
        return UNIT_COLUMNS[metric.name]
    return f"{metric.column}:{fact}"  # No metric's name has a colon.


def stated_values(trials: Any, metric: Metric, fact: Fact, rows: Any) -> list[Any]:
    """Returns a fact's distinct values in these rows, with None for NULL.

    `trials` is a frame, or its columns by name.
    """
    if (column := fact_column(metric, fact)) not in trials:
        return []
    values = trials[column]
    values = values.iloc[rows] if isinstance(values, pd.Series) else values[rows]
    return list({None if pd.isna(value) else value for value in pd.unique(values)})


def as_declared(trials: Any, metric: Metric, rows: Any) -> Metric:
    """Returns the metric with the unit and the direction that the trials in these rows agree on."""
    units = stated_values(trials, metric, "unit", rows)
    directions = list(filter(None, stated_values(trials, metric, "better", rows)))
    return replace(
        metric,
        unit=(units[0] if len(units) == 1 else None) if units else metric.unit,
        better=metric.better or (directions[0] if len(directions) == 1 else None),
    )


def plain_value(value: Any) -> Any:
    """Returns a frame's cell as a Python value: None for any NULL, and an int for a whole number.

    pandas makes floats of integers that stand beside NULLs.
    """
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        return json.dumps(value, sort_keys=True)
    if pd.isna(value):
        return None
    if isinstance(value, np.generic):
        value = value.item()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_text(value: Any) -> str | None:
    """Returns a frame's cell as text, or None for any NULL."""
    value = plain_value(value)
    return None if value is None else str(value)


def digests_by_part(values: Iterable[Any]) -> list[dict[str, str]]:
    """Returns these trials' `job_digests`, in which a part that only others have is `none`.

    A trial that recorded no digests has none.
    """
    jobs = list(map(json_object, values))
    absent = {part: "none" for job in jobs for part in job}
    return [job and absent | job for job in jobs]


def json_object(value: Any) -> dict[str, Any]:
    """Returns the JSON object in a frame's cell, which is empty for NULL."""
    return dict(json.loads(value)) if isinstance(value, str) else {}
