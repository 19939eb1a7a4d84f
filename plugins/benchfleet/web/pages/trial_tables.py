"""The tables of a trial's page."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchfleet.schema.metrics import METRICS, own_metric
from benchfleet.schema.result import Result
from benchfleet.web.content import Cell, Link, Table
from benchfleet.web.pages.tables import Columns
from benchfleet.web.wording import byte_unit, count, digits, metric_label, number, verdict_cell

_SHOWN_ELSEWHERE = (*METRICS, "trial_id", "started_at", "verdict", "raw_uri", "airflow_path")
_FIELDS = list(Result.model_fields)
_HOST_FIRST = [*_FIELDS[_FIELDS.index("hostname") :], *_FIELDS[: _FIELDS.index("hostname")]]
_OF_STEPS = {
    ("steps", "Steps"): (
        "steps",
        "step_time_p50_s",
        "step_time_p99_s",
        "data_wait_pct",
        "paused_pct",
        "compile_s",
        "recompilations",
        "tokens_per_s",
        "padding_pct",
        "mfu_pct",
        "loss",
    ),
    ("memory-and-cost", "Memory, energy and cost"): (
        "memory_peak_bytes",
        "memory_growth_bytes_per_step",
        "gpu_allocated_peak_bytes",
        "gpu_allocated_growth_bytes_per_step",
        "gpu_energy_per_step_j",
        "gpu_energy_per_token_j",
        "cost_per_step_usd",
        "cost_per_million_tokens_usd",
    ),
}
"""The metrics of each table, by its name and title."""


def _findings_table(rows: Sequence[Any]) -> Table:
    columns: Columns = {
        "Verdict": lambda row: verdict_cell(row.verdict),
        "Code": lambda row: row.code,
        "Evidence": lambda row: Cell(row.evidence, is_prose=True),
        "Remedy": lambda row: Cell(row.remedy, is_prose=True),
    }
    return Table("findings", "Findings", sorted(rows, key=lambda row: row.verdict), columns)


def _phases_table(rows: Sequence[Any], reasons: Mapping[str, str]) -> Table:
    by_name: dict[str, list[Any]] = {}
    for row in rows:
        by_name.setdefault(row.phase, []).append(row)

    def total(own: Sequence[Any], column: str) -> Cell:
        values = [getattr(row, column) for row in own]
        why = reasons.get(column, "It could not be divided among the phases.")
        return number(None if None in values else sum(values), why)

    columns: Columns = {
        "Phase": lambda own: own[0].phase,
        "Times": lambda own: count(len(own)),
        "Duration (s)": lambda own: total(own, "duration_s"),
        "GPU energy (J)": lambda own: total(own, "gpu_energy_j"),
        "CPU energy (J)": lambda own: total(own, "cpu_energy_j"),
    }
    return Table("phases", "Phases", list(by_name.values()), columns)


def _nodes_table(rows: Sequence[Any], reasons: Mapping[str, str]) -> Table:
    def reading(row: Any, metric: str) -> Cell:
        return number(getattr(row, metric), reasons.get(metric, "The node did not report it."))

    columns: Columns = {
        "Node": lambda row: Cell(row.node, link=Link.to("trial", id=row.trial_id, node=row.node)),
        "Rank": lambda row: count(row.rank),
        "Status": lambda row: Cell(row.status or "unknown", detail=row.status_reason),
        "GPUs": lambda row: f"{row.gpu_count} × {row.gpu_name}" if row.gpu_name else None,
        "Driver": lambda row: row.driver_version,
        "GPU energy (J)": lambda row: reading(row, "gpu_energy_j"),
        "Hottest (°C)": lambda row: reading(row, "gpu_temp_max_c"),
        "Mean utilisation (%)": lambda row: reading(row, "gpu_util_mean_pct"),
        "Throttled (s)": lambda row: reading(row, "gpu_throttled_s"),
    }
    caption = "Choose a node to see its timeline and its output." if len(rows) > 1 else None
    return Table("nodes", "Nodes", rows, columns, caption, most_shown=len(rows))


def _gpus_table(rows: Sequence[Any], reasons: Mapping[str, str]) -> Table:
    def reading(value: float | None, metric: str = "") -> Cell:
        return number(value, reasons.get(metric, "The GPU did not report it."))

    columns: Columns = {
        "GPU": lambda row: Cell(
            " ".join(str(part) for part in (row.gpu_index, row.name) if part is not None),
            detail=row.uuid + (", shared: the readings are of the whole card" if row.shared else ""),
        ),
        "Energy (J)": lambda row: reading(row.energy_j, "gpu_energy_j"),
        "Idle power (W)": lambda row: reading(row.idle_power_w, "gpu_idle_power_w"),
        "At the start (°C)": lambda row: reading(row.start_temp_c),
        "Hottest (°C)": lambda row: reading(row.temp_max_c, "gpu_temp_max_c"),
        "Mean utilisation (%)": lambda row: reading(row.util_mean_pct, "gpu_util_mean_pct"),
        "Mean clock (MHz)": lambda row: reading(row.clock_mean_mhz),
    }
    by_node: Columns = {"Node": lambda row: row.node} if any(row.node for row in rows) else {}
    return Table("gpus", "GPUs", rows, {**by_node, **columns})


def _record_table(trial: Any) -> Table:
    names = [
        name for name in _HOST_FIRST if name not in _SHOWN_ELSEWHERE and getattr(trial, name) is not None
    ]
    columns: Columns = {"Column": lambda name: name, "Value": lambda name: str(getattr(trial, name))}
    return Table(
        "record", "The host's record, and the case", names, columns, most_shown=len(names), folded=True
    )


def _preparation_table(rows: Sequence[Any]) -> Table:
    columns: Columns = {
        "Step": lambda row: row.action,
        "Done": lambda row: "yes" if row.done else "no",
        "Detail": lambda row: Cell(row.detail, is_prose=True),
    }
    return Table("preparation", "How the host was prepared", rows, columns, folded=True)


def _own_metrics_tables(rows: Sequence[Any], reasons: Mapping[str, str]) -> list[Table]:
    columns: Columns = {
        "Metric": lambda row: row.name,
        "Value": lambda row: number(row.value, reasons.get(own_metric(row.name).name)),
        "Unit": lambda row: row.unit,
    }
    return (
        [Table("own-metrics", "The job's own metrics", rows, columns, most_shown=len(rows))] if rows else []
    )


def _step_tables(trial: Any, reasons: Mapping[str, str]) -> list[Table]:
    """Only for a trial whose steps were timed: any other would have a column of the same reason."""

    def value(name: str) -> Cell:
        figure = getattr(trial, name)
        if figure is not None and METRICS[name].unit == "bytes" and abs(figure) >= 1024:
            unit, size_bytes = byte_unit(figure)
            return number(figure, detail=f"{digits(figure / size_bytes)} {unit}")
        return number(figure, reasons.get(name))

    columns: Columns = {"Figure": metric_label, "Value": value}
    has_steps = trial.steps or trial.step_time_p50_s
    return [
        Table(name, title, metrics, columns, half_width=True)
        for (name, title), metrics in (_OF_STEPS.items() if has_steps else ())
    ]


def _metrics_table(trial: Any, reasons: Mapping[str, str]) -> Table:
    columns: Columns = {
        "Column": lambda name: name,
        "Value": lambda name: number(getattr(trial, name), reasons.get(name)),
        "Meaning": lambda name: Cell(Result.model_fields[name].description or "", is_prose=True),
    }
    return Table("metrics", "Every metric", list(METRICS), columns, most_shown=len(METRICS), folded=True)
