"""The few cells of each wide answer that a terminal shows. `--format csv` and `json` have every column.

Each function takes one row, with the documented columns as its attributes.
"""

from typing import Any

from benchfleet.cli.terminal import Brief, quantity
from benchfleet.results.messages import machine_name, move_in_words, on_machine, step_in_words
from benchfleet.results.why import TIMED_KINDS
from benchfleet.schema.metrics import SHARES, metric_named
from benchfleet.suite.base import case_name

# This much of a GPU's UUID or of a commit's hash tells it from the others.
_SHORT_ID = 12


def campaign_medians(row: Any) -> Brief:
    """Returns a row of `run`: one case's medians on one host."""
    return Brief(
        {
            "host": row.host,
            "verdict": row.verdict,
            "trials": row.trials,
            "duration": quantity(row.duration_s, "s"),
            "step": quantity(row.step_time_p50_s and 1000 * row.step_time_p50_s, "ms"),
            "throughput": quantity(row.throughput, row.throughput_unit),
            "accuracy": quantity(row.accuracy),
            "GPU energy": quantity(row.gpu_energy_j, "J") or quantity(row.gpu_energy_per_step_j, "J/step"),
        },
        row.job + (f" ({row.case})" if row.case else ""),
    )


def comparison(row: Any) -> Brief:
    """Returns a row of `compare`: both sides' means, and the change with its interval."""
    return _two_sides(row, "95% interval")._replace(
        notes=[row.reason, row.also_differs and f"also differs in {row.also_differs}"]
    )


def ab(row: Any) -> Brief:
    """Returns a row of `ab`. It has no notes, since the command's summary gives each case's reason."""
    return _two_sides(row, "bounds, 95% each", pairs=row.trials, learning=row.learning)


def change(row: Any) -> Brief:
    """Returns a row of `changes`: where and when a metric stepped, how far, and whether that stands."""
    # Only a change for the worse has a state.
    state = "correction" if row.is_correction else row.state or ("better" if row.worse is False else None)
    return Brief(
        {
            "id": row.change_id,
            "metric": row.metric,
            "since": row.first_at[:10],
            "level": _levels(row, row.unit),
            "change": step_in_words(row),
            "scope": row.scope,
            "state": state,
        },
        case_name(row.suite, row.job, row.parameters, row.tuning) + on_machine(row.host, None),
        [
            "provisional, and withdrawn if it goes away" if row.provisional else None,
            row.environment_changes and f"also changed: {row.environment_changes}",
        ],
    )


def sick_host(row: Any) -> Brief:
    """Returns a row of `sick-hosts`: how far one metric of a host has moved, beside its peers' move."""
    return Brief(
        {
            "id": row.change_id,
            "symptom": row.symptom,
            "metric": row.metric,
            "since": row.first_at[:10],
            # These rows don't say what a throughput counts.
            "level": _levels(row, None),
            "change": move_in_words(row.metric, row.change_pct),
            "peers": None
            if row.peers_change_pct is None
            else move_in_words(row.metric, row.peers_change_pct),
        },
        case_name(row.suite, row.job, row.parameters, row.tuning) + on_machine(row.host, row.node),
    )


def vetted(row: Any) -> Brief:
    """Returns a row of `vet`: one GPU's or machine's figure, beside what is expected of it."""
    gpus = row.gpu.split(",") if row.gpu else [None]
    return Brief(
        {
            "host": row.host and machine_name(row.host, row.node),
            "GPU": f"{len(gpus)} GPUs" if len(gpus) > 1 else gpus[0] and gpus[0][:_SHORT_ID],
            "value": quantity(row.value, row.unit),
            "expected": quantity(row.expected),
            "by": row.against,
            "change": _ratio_as_change(row.ratio),
            "limit": _ratio_as_change(row.ratio_limit),
            "outcome": row.outcome,
        },
        f"{case_name(row.suite, row.job, row.parameters)}: {row.metric}",
        [row.reason],
    )


def cause(row: Any) -> Brief:
    """Returns a row of `why`: a cause with its share of the difference, or a lead, which has no share."""
    unit = "s" if row.kind in TIMED_KINDS else None
    before, after = (
        quantity(x, unit) if unit or isinstance(x, float) else x for x in (row.before, row.after)
    )
    share = None if row.share_pct is None else f"{row.share_pct:.1f}%"
    return Brief({"kind": row.kind, "name": row.name, "before": before, "after": after, "share": share})


def step_part(row: Any) -> Brief:
    """Returns a row of `why` for one trial: a part of its step, and the next thing to try."""
    cells = {"kind": row.kind, "name": row.name, "time": quantity(row.before, "s")}
    return Brief(cells | {"share": f"{row.share_pct:.1f}%", "try": row.after})


def bisected_side(row: Any) -> Brief:
    """Returns a row of `bisect`: the probability that a commit or a value brought the step."""
    # Rounding must not make it look certain.
    probability = None if row.probability is None else f"{min(row.probability, 0.999):.1%}"
    side = {"value": row.value} if hasattr(row, "value") else {"commit": row.commit[:_SHORT_ID]}
    return Brief({**side, "probability": probability, "trials": row.trials})


def tuned_setting(row: Any) -> Brief:
    """Returns a row of `tune`: a setting's gain, and what became of it. Only a failure needs a note."""
    gain = None if row.ratio is None else f"{row.ratio:.2f}"
    cells = {"changes": row.changes, "gain": gain, "learning": row.learning, "outcome": row.outcome}
    return Brief(cells, notes=[row.reason if row.outcome == "failed" else None])


def _two_sides(row: Any, interval_title: str, **more_cells: Any) -> Brief:
    change: str | None
    if row.metric in SHARES:
        change, bounds = move_in_words(row.metric, row.mean - row.baseline_mean), []
    elif row.ratio is not None:
        change, *bounds = map(_ratio_as_change, (row.ratio, row.ratio_low, row.ratio_high))
    else:
        differences = (row.difference, row.difference_low, row.difference_high)
        change, *bounds = (None if one is None else f"{one:+.4g}" for one in differences)
    place = case_name(row.suite, row.job, row.parameters) + on_machine(row.host, None)
    sides = f"{row.by} {row.value}" + (f" against {row.baseline}" if row.baseline else "")
    return Brief(
        {
            "metric": row.metric,
            "baseline": quantity(row.baseline_mean),
            "mean": quantity(row.mean),
            "unit": None if row.mean is None else row.unit or metric_named(row.metric).unit,
            "change": change,
            interval_title: " to ".join(filter(None, bounds)) if bounds and all(bounds) else None,
            **more_cells,
            "outcome": row.outcome,
        },
        f"{place.strip()}: {sides}" if place else sides,
    )


def _ratio_as_change(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio - 1:+.1%}"


def _levels(row: Any, unit: str | None) -> str:
    return f"{quantity(row.before)} to {quantity(row.after, unit or metric_named(row.metric).unit)}"
