"""One trial: its figures, findings, timeline, steps, the host's record and its raw files."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa

from benchfleet.errors import BenchfleetError, NotFound
from benchfleet.results.raw_files import RawFiles
from benchfleet.results.timelines import read_lines
from benchfleet.schema.raw_format import MEASUREMENT_FILE
from benchfleet.store.warehouse.metric_rows import own_metrics_of
from benchfleet.store.warehouse.schema import DETAILS, campaigns, exclusions, trials
from benchfleet.web.charts.timeline import timeline_figure
from benchfleet.web.content import Block, Cell, Chart, Link, Log, Notice, Page, Table, Tiles
from benchfleet.web.pages import trial_tables
from benchfleet.web.pages.tables import Columns
from benchfleet.web.pages.trial_steps import step_charts
from benchfleet.web.query import Query
from benchfleet.web.reading.source import Source
from benchfleet.web.wording import (
    VERDICT_TONES,
    count,
    metric_label,
    name_of_case,
    number,
    sample_notice,
    when,
)

_TILES = ("duration_s", "throughput", "gpu_energy_j", "gpu_power_mean_w", "cost_usd")
# Each panel's label, and the metric whose reason explains its absence.
_PANELS = {
    "power_w": ("Power (W)", "gpu_energy_integrated_j"),
    "temp_c": ("Temperature (°C)", "gpu_temp_max_c"),
    "util_pct": ("Utilisation (%)", "gpu_util_mean_pct"),
    "throughput": ("Throughput", "throughput"),
}
_LOG_FILE, _LOG_BYTES = "output.log", 8000


def find_trial(source: Source, trial_id: str | None) -> Any:
    if not (found := source.rows(trials.select().where(trials.c.trial_id == (trial_id or "")))):
        raise NotFound(f"the warehouse has no trial {trial_id!r}; choose one from Last night or History")
    return found[0]


def trial_page(source: Source, query: Query) -> Page:
    trial = find_trial(source, query.one("id"))
    with source.warehouse.reading() as connection:
        details = {
            name: connection.execute(
                table.select().where(table.c.trial_id == trial.trial_id).order_by(table.c.position)
            ).all()
            for name, table in DETAILS.items()
        }
    reasons = {metric: why for (_, metric), why in source.reasons([trial.reasons_id]).items()}
    raw = RawFiles.of(source.results.store, trial)
    nodes = details["node_results"]
    shown = next((node for node in nodes if node.node == query.one("node")), nodes[0] if nodes else None)
    of_node, whose = raw.of_node(shown.rank if shown else 0), f" on {shown.node}" if shown else ""
    figures = {
        metric_label(name, trial.throughput_unit): number(getattr(trial, name), reasons.get(name))
        for name in _TILES
    }
    verdict = Cell(trial.verdict, tone=VERDICT_TONES[trial.verdict], detail=trial.status)
    blocks = [
        *sample_notice([trial.source]),
        *_set_aside(source, trial),
        Tiles({"Verdict": verdict, **figures}),
        trial_tables._findings_table(details["findings"]),
        *trial_tables._own_metrics_tables(own_metrics_of(source.warehouse, trial.trial_id), reasons),
        *([trial_tables._nodes_table(nodes, reasons)] if nodes else []),
        *_as_far_as_readable(_timeline(source, of_node, trial, details["phases"], reasons, whose)),
        *_as_far_as_readable(step_charts(of_node, whose)),
        *trial_tables._step_tables(trial, reasons),
        trial_tables._phases_table(details["phases"], reasons),
        trial_tables._gpus_table(details["gpus"], reasons),
        trial_tables._record_table(trial),
        trial_tables._preparation_table(details["preparation"]),
        trial_tables._metrics_table(trial, reasons),
    ]
    if source.visitor.may("output", trial.suite or ""):
        blocks += [*_as_far_as_readable(_files(raw, trial)), *_as_far_as_readable(output_of(of_node, whose))]
    links = {"The case's history": Link.to("history", case=trial.case_id)}
    if source.rows(campaigns.select().where(campaigns.c.campaign_id == trial.campaign_id)):
        links["Its campaign"] = Link.to("campaign", id=trial.campaign_id)
    if trial.airflow_path:
        links["Airflow's log"] = Link(f"../{quote(trial.airflow_path, safe='/%')}")
    started = trial.started_at and f"{when(trial.started_at).text} UTC"
    subtitle = " · ".join(filter(None, [f"Trial {trial.trial_id}", trial.host, trial.gpu_name, started]))
    return Page(name_of_case(trial), blocks, subtitle, links, has_filters=False)


def _set_aside(source: Source, trial: Any) -> Iterator[Block]:
    if trial.set_aside:
        own = sa.func.coalesce(exclusions.c.trial_id, trial.trial_id) == trial.trial_id
        rows = source.rows(exclusions.select().where(exclusions.c.campaign_id == trial.campaign_id, own))
        notes = " ".join(row.note for row in rows)
        yield Notice(f"It joins no history or statistic: {trial.set_aside}. {notes}", "warning")


def _as_far_as_readable(blocks: Iterator[Block]) -> Iterator[Block]:
    """What the warehouse has is worth showing even when the store fails."""
    try:
        yield from blocks
    except (BenchfleetError, OSError, ValueError, KeyError) as error:
        yield Notice(f"A raw file can't be read: {error}", "warning")


def _files(raw: RawFiles, trial: Any) -> Iterator[Block]:
    names = raw.names()
    sizes = raw.measurement().files if MEASUREMENT_FILE in names else {}
    if deleted := [name for name in sizes if "/" not in name and name not in names]:
        yield Notice(f"No longer in the store: {', '.join(deleted)}.")
    columns: Columns = {
        "File": lambda name: Cell(name, link=Link.to("raw", id=trial.trial_id, name=name)),
        "Size (bytes)": lambda name: count(sizes[name]) if name in sizes else None,
    }
    yield Table("files", "Raw files", sorted({*names, *sizes} - set(deleted)), columns)


def output_of(raw: RawFiles, whose: str, folded: bool = True) -> Iterator[Block]:
    if _LOG_FILE in raw.names():
        yield Log(f"The end of {_LOG_FILE}{whose}", raw.tail(_LOG_FILE, _LOG_BYTES), folded)


def _timeline(
    source: Source, raw: RawFiles, trial: Any, phases: Sequence[Any], reasons: Mapping[str, str], whose: str
) -> Iterator[Block]:
    damaged: list[str] = []
    lines = read_lines(source.warehouse, raw, damaged=damaged)
    for name in damaged:
        yield Notice(f"A raw file can't be read, so the timeline lacks its lines: {name}", "warning")
    if not lines:
        missing = "readings" if raw.names() else "raw files"
        yield Notice(f"There is no timeline{whose}: the store has no {missing} of it.")
        return
    labels = {name: label for name, (label, _) in _PANELS.items() if any(of == name for of, _ in lines)}
    remarks = [
        f"{label}: not measured over time. {reasons.get(metric, '')}"
        for name, (label, metric) in _PANELS.items()
        if name not in labels and not damaged
    ]
    if "throughput" in labels:
        labels["throughput"] = metric_label("throughput", trial.throughput_unit)
    if any(line.is_thinned for line in lines.values()):
        remarks.append("Thinned to the highest and lowest reading of each stretch; the raw files have all.")
    yield Chart(f"Timeline{whose}", timeline_figure(lines, labels, phases), " ".join(remarks))
