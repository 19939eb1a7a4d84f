"""A trial's page: its figures, findings, charts, the host's record and its raw files."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from benchfleet.errors import BenchfleetError
from benchfleet.results.raw_files import RawFiles
from benchfleet.results.views.nights import read_campaigns
from benchfleet.results.views.trials import find_trial, trial_details
from benchfleet.schema.measurement import Result
from benchfleet.schema.metrics import METRICS, own_metric
from benchfleet.schema.raw_format import MEASUREMENT_FILE
from benchfleet.store.warehouse.query import own_metrics_of
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Block, Cell, Columns, Link, Log, Notice, Page, Table, Tiles
from benchfleet.web.pages.decisions import excluding
from benchfleet.web.pages.trial_charts import step_charts, timeline_chart
from benchfleet.web.pages.why import step_part_tables
from benchfleet.web.source import Query, Source

_SHOWN_ELSEWHERE = (*METRICS, "trial_id", "started_at", "verdict", "raw_uri", "airflow_path")
_STEP_TABLES = {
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
_TILES = ("duration_s", "throughput", "gpu_energy_j", "gpu_power_mean_w", "cost_usd")
_LOG_FILE, _LOG_BYTES = "output.log", 8000


def trial_page(source: Source, query: Query) -> Page:
    """Returns the page of the query's trial `id`, with the charts and the output of its `node`."""
    trial = find_trial(source, query.one("id"))
    details = trial_details(source, trial)
    reasons = {metric: why for (_, metric), why in source.reasons([trial.reasons_id]).items()}
    raw = RawFiles.of(source.results.store, trial)
    nodes = details["node_results"]
    shown = next((node for node in nodes if node.node == query.one("node")), nodes[0] if nodes else None)
    of_node, whose = raw.of_node(shown.rank if shown else 0), f" on {shown.node}" if shown else ""
    figures = {
        fmt.metric_label(name, trial.throughput_unit): fmt.number(getattr(trial, name), reasons.get(name))
        for name in _TILES
    }
    verdict = Cell(trial.verdict, tone=fmt.VERDICT_TONES[trial.verdict], detail=trial.status)
    forms = list(excluding(source, "trial", trial.trial_id, not trial.set_aside))
    blocks = [
        *fmt.sample_notice([trial.source]),
        *_set_aside(source, trial),
        *(forms if trial.set_aside else []),
        Tiles({"Verdict": verdict, **figures}),
        _findings_table(details["findings"]),
        *([] if trial.set_aside else forms),
        _own_metrics_table(own_metrics_of(source.results.warehouse, trial.trial_id), reasons),
        _nodes_table(nodes, reasons),
        *_as_far_as_readable(timeline_chart(source, of_node, trial, details["phases"], reasons, whose)),
        *_as_far_as_readable(step_part_tables(source, raw, trial)),
        *_as_far_as_readable(step_charts(of_node, whose)),
        *_step_tables(trial, reasons),
        _phases_table(details["phases"], reasons),
        _gpus_table(details["gpus"], reasons),
        _record_table(trial),
        _preparation_table(details["preparation"]),
        _metrics_table(trial, reasons),
    ]
    if source.visitor.may("output", trial.suite or ""):
        blocks += [
            *_as_far_as_readable(_raw_files_table(raw, trial)),
            *_as_far_as_readable(output_log(of_node, whose)),
        ]
    links = {"The case's history": Link.to("history", case=trial.case_id)}
    if trial.duration_s or trial.step_time_p50_s:
        links["Why it differs from another"] = Link.to("why", b=trial.trial_id)
    if read_campaigns(source, [trial.campaign_id]):
        links["Its campaign"] = Link.to("campaign", id=trial.campaign_id)
    if trial.airflow_path:
        links["Airflow's log"] = Link(f"../{quote(trial.airflow_path, safe='/%')}")
    started = trial.started_at and f"{fmt.when(trial.started_at).text} UTC"
    subtitle = " · ".join(filter(None, [f"Trial {trial.trial_id}", trial.host, trial.gpu_name, started]))
    return Page(fmt.name_of_case(trial), blocks, subtitle, links, has_filters=False)


def _set_aside(source: Source, trial: Result) -> Iterator[Block]:
    if trial.set_aside:
        yield Notice(f"It joins no history or statistic: {trial.set_aside}.", "warning")
        yield from fmt.exclusion_notices(source, source.everything.narrowed(trial_id=[trial.trial_id]))


def _as_far_as_readable(blocks: Iterator[Block]) -> Iterator[Block]:
    """Yields the blocks until a raw file fails, since what the warehouse has is still worth showing."""
    try:
        yield from blocks
    except (BenchfleetError, OSError, ValueError, KeyError) as error:
        yield Notice(f"A raw file can't be read: {error}", "warning")


def _raw_files_table(raw: RawFiles, trial: Result) -> Iterator[Block]:
    names = raw.names()
    sizes = raw.measurement().files if MEASUREMENT_FILE in names else {}
    if deleted := [name for name in sizes if "/" not in name and name not in names]:
        yield Notice(f"No longer in the store: {', '.join(deleted)}.")
    columns: Columns = {
        "File": lambda name: Cell(name, link=Link.to("raw", id=trial.trial_id, name=name)),
        "Size (bytes)": lambda name: fmt.count(sizes[name]) if name in sizes else None,
    }
    yield Table("files", "Raw files", sorted({*names, *sizes} - set(deleted)), columns)


def output_log(raw: RawFiles, whose: str, folded: bool = True) -> Iterator[Block]:
    """Yields the end of a trial's output, if it has any. `whose` ends its title."""
    if _LOG_FILE in raw.names():
        yield Log(f"The end of {_LOG_FILE}{whose}", raw.tail(_LOG_FILE, _LOG_BYTES), folded)


def _findings_table(rows: Sequence[Any]) -> Table:
    columns: Columns = {
        "Verdict": lambda row: fmt.verdict_cell(row.verdict),
        "Code": lambda row: row.code,
        "Evidence": lambda row: Cell(row.evidence, is_prose=True),
        "Remedy": lambda row: Cell(row.remedy, is_prose=True),
    }
    return Table("findings", "Findings", sorted(rows, key=lambda row: row.verdict), columns)


def _phases_table(rows: Sequence[Any], reasons: Mapping[str, str]) -> Table:
    by_name: dict[str, list[Any]] = {}
    for row in rows:
        by_name.setdefault(row.phase, []).append(row)

    def total(repeats: Sequence[Any], column: str) -> Cell:
        values = [getattr(row, column) for row in repeats]
        why = reasons.get(column, "It could not be divided among the phases.")
        return fmt.number(None if None in values else sum(values), why)

    columns: Columns = {
        "Phase": lambda repeats: repeats[0].phase,
        "Times": lambda repeats: fmt.count(len(repeats)),
        "Duration (s)": lambda repeats: total(repeats, "duration_s"),
        "GPU energy (J)": lambda repeats: total(repeats, "gpu_energy_j"),
        "CPU energy (J)": lambda repeats: total(repeats, "cpu_energy_j"),
    }
    return Table("phases", "Phases", list(by_name.values()), columns)


def _nodes_table(rows: Sequence[Any], reasons: Mapping[str, str]) -> Table:
    def reading(row: Any, metric: str) -> Cell:
        return fmt.number(getattr(row, metric), reasons.get(metric, "The node did not report it."))

    columns: Columns = {
        "Node": lambda row: Cell(row.node, link=Link.to("trial", id=row.trial_id, node=row.node)),
        "Rank": lambda row: fmt.count(row.rank),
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
        return fmt.number(value, reasons.get(metric, "The GPU did not report it."))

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


def _record_table(trial: Result) -> Table:
    fields = [name for name in Result.model_fields if name not in _SHOWN_ELSEWHERE]
    host_start = fields.index("hostname")
    names = [name for name in fields[host_start:] + fields[:host_start] if getattr(trial, name) is not None]
    columns: Columns = {"Column": lambda name: name, "Value": lambda name: str(getattr(trial, name))}
    title = "The host's record, and the case"
    return Table("record", title, names, columns, most_shown=len(names), folded=True)


def _preparation_table(rows: Sequence[Any]) -> Table:
    columns: Columns = {
        "Step": lambda row: row.action,
        "Done": lambda row: "yes" if row.done else "no",
        "Detail": lambda row: Cell(row.detail, is_prose=True),
    }
    return Table("preparation", "How the host was prepared", rows, columns, folded=True)


def _own_metrics_table(rows: Sequence[Any], reasons: Mapping[str, str]) -> Table:
    columns: Columns = {
        "Metric": lambda row: row.name,
        "Value": lambda row: fmt.number(row.value, reasons.get(own_metric(row.name).name)),
        "Unit": lambda row: row.unit,
    }
    return Table("own-metrics", "The job's own metrics", rows, columns, most_shown=len(rows))


def _step_tables(trial: Result, reasons: Mapping[str, str]) -> list[Table]:
    """Returns no table if the steps were not timed, since every row would give the same reason."""

    def value(name: str) -> Cell:
        figure = getattr(trial, name)
        if figure is not None and METRICS[name].unit == "bytes" and abs(figure) >= 1024:
            unit, size_bytes = fmt.byte_unit(figure)
            return fmt.number(figure, detail=f"{fmt.digits(figure / size_bytes)} {unit}")
        return fmt.number(figure, reasons.get(name))

    columns: Columns = {"Figure": fmt.metric_label, "Value": value}
    has_steps = trial.steps or trial.step_time_p50_s
    return [
        Table(name, title, metrics, columns, half_width=True)
        for (name, title), metrics in (_STEP_TABLES.items() if has_steps else ())
    ]


def _metrics_table(trial: Result, reasons: Mapping[str, str]) -> Table:
    columns: Columns = {
        "Column": lambda name: name,
        "Value": lambda name: fmt.number(getattr(trial, name), reasons.get(name)),
        "Meaning": lambda name: Cell(Result.model_fields[name].description or "", is_prose=True),
    }
    return Table("metrics", "Every metric", list(METRICS), columns, most_shown=len(METRICS), folded=True)
