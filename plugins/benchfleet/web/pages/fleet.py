"""The fleet: hosts, their hardware, state and health."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from benchfleet.errors import BadInput
from benchfleet.results.filters import Filter
from benchfleet.results.messages import machine_name
from benchfleet.stats.trials import as_text
from benchfleet.store.warehouse.schema import campaigns, trials
from benchfleet.suite.files import read_fleet
from benchfleet.suite.fleet import Fleet, Host
from benchfleet.web.content import Block, Cell, Link, Notice, Page, Table
from benchfleet.web.pages.tables import Columns
from benchfleet.web.reading.answers import read_sick_hosts
from benchfleet.web.reading.cases import cases_on_hosts
from benchfleet.web.source import Query, Source, narrowed, newest_first
from benchfleet.web.wording import (
    case_cell,
    counted,
    metric_label,
    number,
    percent,
    sample_notice,
    some,
    when,
)

_RECORD = ("trial_id", "started_at", "gpu_name", "gpu_uuids", "driver_version", "cpu_name", "cpu_count")
_RECENT_TRIALS = 50


@dataclass(frozen=True)
class _Row:
    name: str
    entry: Host | None
    recent: Sequence[Any]
    """Its newest trials."""
    not_run: Sequence[Any]
    """The trials that it hasn't run since."""
    signs: Sequence[Any]

    def latest(self, column: str) -> Any:
        return next((value for row in self.recent if (value := getattr(row, column)) is not None), None)


def fleet_page(source: Source, query: Query) -> Page:
    wanted = query.wanted
    blocks: list[Block] = []
    try:
        fleet = read_fleet(source.include)
    except BadInput as error:
        fleet = Fleet()
        blocks.append(Notice(f"The hosts' states are not known: {error}", "bad"))
    cases = cases_on_hosts(source, wanted)
    listed = fleet.hosts if wanted.values.keys() <= {"host"} else {}
    names = {row.host for row in cases if row.host} | set(filter(wanted.has_host, listed))
    signs = read_sick_hosts(source, wanted, {row.history_id for row in cases} if wanted.values else None)
    with source.warehouse.reading() as connection:
        rows = [
            _row(connection, source.everything, name, fleet.all_hosts().get(name), signs)
            for name in sorted(names)
        ]
    rows.sort(key=lambda row: (not row.signs, not row.not_run, _health(row).tone != "warning"))
    columns: Columns = {
        "Host": lambda row: Cell(
            row.name,
            link=Link.to("history", host=row.name) if row.recent else None,
            detail=row.entry and ", ".join(row.entry.labels),
        ),
        "Health": _health,
        "State": _state,
        "GPUs in use": _gpus,
        "CPU": lambda row: Cell(row.latest("cpu_name") or "not recorded", detail=_size(row)),
        "Driver": lambda row: row.latest("driver_version"),
        "Kernel": lambda row: row.latest("kernel"),
        "Latest trial (UTC)": lambda row: (
            when(row.latest("started_at"), Link.to("trial", id=row.latest("trial_id")))
            if row.recent
            else "none"
        ),
    }
    caption = (
        f"Hardware is as each host's newest {_RECENT_TRIALS} trials met it. A host is found slow only beside "
        "peers with the same GPU, after six nights."
    )
    blocks += [
        *sample_notice(row.source for row in cases),
        Table("hosts", "Hosts", rows, columns, caption, 500),
    ]
    if not rows:
        blocks.append(
            Notice(
                "No host matches these filters."
                if wanted.values or wanted.since or wanted.until
                else "The trials name no host, and fleet.yaml lists none."
            )
        )
    subtitle = f"{counted(len(rows), 'host')}; {len({sign.host for sign in signs}):,} found sick."
    return Page("Fleet", [*blocks, _signs_table(signs)], subtitle)


def _row(
    connection: sa.Connection, among: Filter, name: str, entry: Host | None, signs: Sequence[Any]
) -> _Row:
    own = narrowed(among, host=[name]).conditions(connection)
    record = sa.select(*(trials.c[column] for column in (*_RECORD, "memory_bytes", "kernel", "verdict")))
    recent = connection.execute(newest_first(record.where(*own)).limit(_RECENT_TRIALS)).all()
    undated = sa.select(trials.c.status_reason).join(
        campaigns, campaigns.c.campaign_id == trials.c.campaign_id
    )
    undated = undated.where(*own, trials.c.started_at.is_(None)).order_by(campaigns.c.started_at.desc())
    if recent:
        undated = undated.where(
            sa.func.coalesce(campaigns.c.finished_at, campaigns.c.started_at) > recent[0].started_at
        )
    not_run = connection.execute(undated).all()
    return _Row(name, entry, recent, not_run, [sign for sign in signs if sign.host == name])


def _health(row: _Row) -> Cell:
    trusted = sum(trial.verdict == "trusted" for trial in row.recent)
    detail = f"{trusted} of its newest {counted(len(row.recent), 'trial')} trusted"
    if row.signs:
        signs = some(" ".join(filter(None, (sign.node, sign.symptom))) for sign in row.signs)
        return Cell(f"sick: {signs}", tone="bad", detail=detail)
    if not row.recent:
        return Cell("unknown", tone="plain", detail="it has no dated trial")
    if 2 * trusted <= len(row.recent):
        return Cell("few trusted trials", tone="warning", detail=detail)
    return Cell("no sign of sickness", tone="plain", detail=detail)


def _state(row: _Row) -> Cell:
    if row.entry and row.entry.drained:
        return Cell("drained", tone="warning", detail=row.entry.drained)
    if row.not_run:
        return Cell(
            f"{counted(len(row.not_run), 'trial')} not run", tone="bad", detail=as_text(row.not_run[0][0])
        )
    if row.entry is None:
        return Cell("not in fleet.yaml")
    if hours := row.entry.hours:
        state = "in use" if hours.open_until(datetime.now(UTC)) else "outside its hours"
        return Cell(state, detail=f"{hours.start:%H:%M} to {hours.end:%H:%M} {hours.timezone}")
    return Cell("in use")


def _gpus(row: _Row) -> str:
    cards = {uuid for trial in row.recent for uuid in (trial.gpu_uuids or "").split(",") if uuid}
    models = some(trial.gpu_name for trial in row.recent)
    return f"{len(cards)} × {models}" if cards and models else models or "none recorded"


def _size(row: _Row) -> str:
    cpus, memory_bytes = row.latest("cpu_count"), row.latest("memory_bytes")
    return ", ".join(
        filter(None, [cpus and counted(cpus, "CPU"), memory_bytes and f"{memory_bytes / 2**30:,.0f} GiB"])
    )


def _signs_table(signs: Sequence[Any]) -> Table:
    columns: Columns = {
        "Host": lambda row: Cell(machine_name(row.host, row.node), detail=row.gpu_uuids),
        "Symptom": lambda row: Cell(row.symptom, tone="bad"),
        "Case": case_cell,
        "Since (UTC)": lambda row: when(row.first_at),
        "Metric": lambda row: metric_label(row.metric),
        "Before": lambda row: number(row.before),
        "Now": lambda row: number(row.after),
        "Change (%)": lambda row: percent(row.change_pct, row.metric),
        "Its peers' (%)": lambda row: (
            None if row.peers_change_pct is None else percent(row.peers_change_pct, row.metric)
        ),
    }
    return Table("signs", "Signs of sickness", signs, columns, most_shown=25)
