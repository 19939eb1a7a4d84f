"""The one place where rows of `results` are prepared for any analysis."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from benchfleet.errors import BadInput
from benchfleet.schema.metrics import ALWAYS_ANALYSED, METRICS, OWN_PREFIX, Metric
from benchfleet.stats.groups import Groups, Ints, first_rows, group_numbers
from benchfleet.stats.nights import MEASURED_SOURCE, NIGHT, is_usable, night_numbers, node_set
from benchfleet.stats.stability import is_unstable

# MERGED declared:
# What trials say of a metric beside its values: its unit, its direction, and whether it is watched.
#
# Each is a column of the frame of trials, which is there only where some suite declared the metric.

Fact = Literal["unit", "better", "watched"]


def fact_column(metric: Metric, fact: Fact) -> str:
    if (metric.name, fact) == ("throughput", "unit"):
        return "throughput_unit"
    return f"{metric.column}:{fact}"  # No metric's name has a colon.


def is_fact(column: str) -> bool:
    return ":" in column


def stated_values(trials: Any, metric: Metric, fact: Fact, rows: Any) -> list[Any]:
    """The distinct values in these rows, with None for NULL. `trials` is a frame, or its columns by name."""
    if (column := fact_column(metric, fact)) not in trials:
        return []
    values = trials[column]
    values = values.iloc[rows] if isinstance(values, pd.Series) else values[rows]
    return list({None if pd.isna(value) else value for value in pd.unique(values)})


def as_declared(trials: Any, metric: Metric, rows: Any) -> Metric:
    """With the unit and the direction that these trials agree on."""
    units, ways = (
        stated_values(trials, metric, "unit", rows),
        list(filter(None, stated_values(trials, metric, "better", rows))),
    )
    return replace(
        metric,
        unit=(units[0] if len(units) == 1 else None) if units else metric.unit,
        better=metric.better or (ways[0] if len(ways) == 1 else None),
    )


def scaled(metric: Metric, values: Any) -> Metric:
    """For a history of these values. If any is 0 or less, or is negligible, it has no ratios."""
    if not metric.can_be_zero or metric.is_share or values.min() > metric.negligible:
        return metric
    sizes = np.abs(values[values != 0])
    return replace(metric, scale=max(float(np.median(sizes)) if len(sizes) else 1.0, metric.negligible))


# MERGED trials:
# Rows of `results` in one order and with one set of types, whichever database they came from.

REQUIRED = ("trial_id", "campaign_id", "case_id", "job", "started_at")
CASE = ("suite", "job", "model", "framework", "mode", "precision", "batch_size", "gpu_count", "wrapper")
ENVIRONMENT = (
    "driver_version",
    "cuda_version",
    "kernel",
    "python_version",
    "framework_version",
    "image_digest",
    "commits",
    "packages_sha256",
    "gpu_power_limit_w",
    "gpu_clocks_mhz",
)
HARDWARE = ("host", "gpu_name", "gpu_uuids", "nodes")
MACHINE = ("host", "nodes")
"""What tells one machine from another, on a pool or off it."""
_ASKED_FOR = ("parameters", "derived", "tuning", "timeout_variables", "history_id", "source", "repetition")
_ENDING = ("status", "verdict", "converged", "gpu_throttled_s", "throughput_unit", "corrections")
_OF_A_STEP = ("samples_per_step", "tokens_per_step", "padding_pct", "stopped_when_measured")
COLUMNS = tuple(
    dict.fromkeys(
        (
            *REQUIRED,
            *CASE,
            *ENVIRONMENT,
            *HARDWARE,
            *_ASKED_FOR,
            *_ENDING,
            *ALWAYS_ANALYSED,
            "cpu_name",
            *_OF_A_STEP,
        )
    )
)
ONLY_TO_COMPARE = (
    "model",
    "framework",
    "mode",
    "precision",
    "wrapper",
    "derived",
    "timeout_variables",
    "cpu_name",
    *_OF_A_STEP,
)
"""Changes and sick hosts don't need these."""
_FAILURES = ("failed", "timed_out", "out_of_memory")


@dataclass(frozen=True)
class LeftOut:
    """How many trials no analysis uses. Each is counted once, under the first reason that applies."""

    failed: int
    rejected: int
    suspect: int


def count_left_out(results: pd.DataFrame) -> LeftOut:
    trials = results.reindex(columns=["status", "verdict"])
    verdicts = trials["verdict"][succeeded(trials)]
    rejected, suspect = (int(verdicts.isin([verdict]).sum()) for verdict in ("rejected", "suspect"))
    return LeftOut(len(trials) - len(verdicts), rejected, suspect)


def succeeded(trials: pd.DataFrame) -> "pd.Series[bool]":
    return _each_ending(trials, lambda status, _: is_usable(status, None))


def prepare_trials(results: pd.DataFrame, unstable_pct: float = 20.0) -> pd.DataFrame:
    """The trials in time order, with the columns of `with_nights` and one for each share of trials.

    Unless its metric can be zero, a value of 0 or less is no measurement, and becomes NaN like a NULL.
    Preparing twice changes nothing.
    """
    if "failed_pct" in results:
        return results
    if missing := [name for name in REQUIRED if name not in results and not results.empty]:
        raise BadInput(f"the results lack these columns: {', '.join(missing)}")
    asked_for = [
        name for name in results.columns if name in METRICS or name.startswith(OWN_PREFIX) or is_fact(name)
    ]
    names = dict.fromkeys([*COLUMNS, *asked_for, "campaign_started_at"])
    trials = pd.DataFrame({name: _cleaned(results, name) for name in names}, copy=False)
    if trials["history_id"].hasnans:
        trials["history_id"] = trials["history_id"].astype(object).fillna(trials["case_id"].astype(object))
    return _with_shares(with_nights(trials, unstable_pct))


def _cleaned(results: pd.DataFrame, name: str) -> Any:
    is_time = name.endswith("started_at")
    if name not in results and not is_time:
        return np.full(len(results), np.nan)
    column = results[name] if name in results else pd.Series(pd.NaT, results.index)
    if is_time:
        return pd.to_datetime(column, utc=True, format="ISO8601", cache=False).array.as_unit("us")
    if name not in METRICS:
        return column.array
    values = column.to_numpy(np.float64, na_value=np.nan)
    least = -np.inf if METRICS[name].can_be_zero else 0
    return np.where((values > least) & (values < np.inf), values, np.nan)


def with_nights(trials: pd.DataFrame, unstable_pct: float) -> pd.DataFrame:
    """In time order, with `usable`, each trial's `night`, its start `night_at`, and whether it is `unstable`.

    Nights are numbered in time order. Those in which nothing ran are dated by their campaign.
    """
    trials = _in_time_order(trials)
    trials["usable"] = _each_ending(trials, is_usable)
    starts, runs = trials["started_at"], group_numbers(trials, ["case_id", "host", "campaign_id"])
    numbers = np.zeros(len(trials), dtype=np.int64)
    is_long = (starts - _earliest(starts, runs) >= NIGHT) & (trials["source"] != MEASURED_SOURCE)
    in_long = np.isin(runs, runs[is_long])
    for _, own in trials.loc[in_long, ["started_at", "source"]].groupby(runs[in_long]):
        moments = [None if pd.isna(start) else start for start in own["started_at"]]
        numbers[own.index] = night_numbers(moments, as_text(own["source"].iloc[0]))
    trials["night_of_campaign"] = numbers
    nights = group_numbers(trials, [runs, numbers]) if numbers.any() else runs
    if (night_at := _earliest(starts, nights)).hasnans:
        night_at = night_at.fillna(_earliest(starts, group_numbers(trials, ["campaign_id"])))
        night_at = night_at.fillna(trials.get("campaign_started_at", night_at))
    trials["night_at"] = night_at
    in_order = trials["night_at"].take(first_rows(nights)).array.argsort(kind="stable")
    trials["night"] = np.argsort(in_order)[nights]
    trials["nodes"] = trials["nodes"].map({n: node_set(n) for n in trials["nodes"].dropna().unique()})
    trials["unstable"] = in_unstable_group(trials, trials["night"], unstable_pct)
    return trials


def _in_time_order(trials: pd.DataFrame) -> pd.DataFrame:
    """Sorting by text is slow, so only the trials that started together are."""
    trials = trials.reset_index(drop=True)
    order = trials["started_at"].array.argsort(kind="stable")
    starts = Groups.of(trials["started_at"].array.asi8[order])
    if len(tied := np.flatnonzero(starts.spread(starts.counts > 1))):
        keys = [name for name in ("started_at", "repetition", "trial_id") if name in trials]
        order[tied] = trials[keys].take(order[tied]).sort_values(keys).index
    is_in_order = (order[1:] > order[:-1]).all()
    return trials if is_in_order else trials.take(order).reset_index(drop=True)


def _earliest(starts: "pd.Series[Any]", groups: Ints) -> "pd.Series[Any]":
    """For each trial, the start of the first in its group. Those with no start come last."""
    return starts.take(first_rows(groups)[groups]).set_axis(starts.index)


def in_unstable_group(
    trials: pd.DataFrame, groups: "pd.Series[int]", threshold_pct: float
) -> "pd.Series[bool]":
    """Nodes differ, so each node's part of a group is judged by itself."""
    numbers = group_numbers(trials, [groups, "nodes"])
    durations_s = trials["duration_s"].where(trials["usable"]).to_numpy(np.float64)
    longest_s, shortest_s = np.full((2, numbers.max(initial=0) + 1), np.nan)
    np.fmax.at(longest_s, numbers, durations_s)
    np.fmin.at(shortest_s, numbers, durations_s)
    # Most groups are too narrow to be unstable, and need no closer look.
    wide = (longest_s > shortest_s * (1 + threshold_pct / 100))[numbers]
    candidates: dict[int, list[float]] = {}
    for group, duration_s in zip(numbers[wide].tolist(), durations_s[wide].tolist(), strict=True):
        candidates.setdefault(group, []).append(duration_s)
    unstable = [group for group, values in candidates.items() if is_unstable(values, threshold_pct)]
    return pd.Series(np.isin(numbers, unstable), index=trials.index)


def _with_shares(trials: pd.DataFrame) -> pd.DataFrame:
    """Each is 100 or 0, or NaN for a trial that had no chance to go wrong in that way."""
    finished, usable = succeeded(trials).to_numpy(), trials["usable"].to_numpy()
    failed = trials["status"].isin(_FAILURES).to_numpy()
    untrusted, throttled = finished & ~usable, trials["gpu_throttled_s"].to_numpy() > 0
    converged = trials["converged"].astype("float64").to_numpy()
    # An unstable night is counted on one usable trial of each node.
    is_first = np.zeros(len(trials), bool)
    is_first[first_rows(group_numbers(trials, ["night", "nodes", "usable"]))] = True
    shares = {
        "failed_pct": (failed, finished | failed),
        "missed_target_pct": (converged == 0, finished & ~np.isnan(converged)),
        "throttled_pct": (untrusted & throttled, finished),
        "untrusted_pct": (untrusted & ~throttled, finished),
        "unstable_nights_pct": (trials["unstable"].to_numpy(), usable & is_first),
    }
    return trials.assign(
        **{name: np.where(could, 100.0 * did, np.nan) for name, (did, could) in shares.items()}
    )


def _each_ending(trials: pd.DataFrame, test: Callable[[str | None, str | None], bool]) -> "pd.Series[bool]":
    """Tests each distinct status and verdict once."""
    (rows, statuses), (columns, verdicts) = (
        pd.factorize(trials[name], use_na_sentinel=False) for name in ("status", "verdict")
    )
    answers = np.array(
        [test(as_text(status), as_text(verdict)) for status in statuses for verdict in verdicts], bool
    )
    return pd.Series(answers[rows * len(verdicts) + columns], index=trials.index)


def plain_value(value: Any) -> Any:
    """None for any NULL, and an int for a whole number that pandas made a float beside NULLs."""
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
    value = plain_value(value)
    return None if value is None else str(value)


def json_object(value: Any) -> dict[str, Any]:
    return dict(json.loads(value)) if isinstance(value, str) else {}
