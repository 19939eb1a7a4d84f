"""The fleet: hosts, their hardware, state and health."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from benchfleet.clock import in_utc
from benchfleet.errors import BadInput
from benchfleet.results.messages import machine_name
from benchfleet.results.views.nights import excluded_starts, read_answers
from benchfleet.results.views.trials import cases_on_hosts, host_trials
from benchfleet.store.warehouse.rows import SickHostRow
from benchfleet.suite.files import read_fleet
from benchfleet.suite.fleet import Fleet, Host
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Block, Cell, Columns, Link, Notice, Page, Table
from benchfleet.web.source import Query, Source

_RECENT_TRIALS = 50


@dataclass(frozen=True)
class _HostRow:
    """A host, its entry in fleet.yaml, the fields of `HostTrials`, and its signs of sickness."""

    name: str
    entry: Host | None
    recent: Sequence[Any]
    not_run: Sequence[str | None]
    signs: Sequence[SickHostRow]
    excluded_at: datetime | None
    """When its latest excluded trial started."""

    def latest(self, column: str) -> Any:
        return next((value for row in self.recent if (value := getattr(row, column)) is not None), None)


def fleet_page(source: Source, query: Query) -> Page:
    """Returns the page of the hosts that ran the matching trials, and of those in fleet.yaml."""
    wanted = query.wanted
    blocks: list[Block] = []
    try:
        fleet = read_fleet(source.settings.include)
    except BadInput as error:
        fleet = Fleet()
        blocks.append(Notice(f"The hosts' states are not known: {error}", "bad"))
    cases = cases_on_hosts(source, wanted)
    listed = fleet.hosts if wanted.values.keys() <= {"host"} else {}
    excluded_at = dict(excluded_starts(source, wanted, "host"))
    names = {*excluded_at, *(row.host for row in cases if row.host)} | set(filter(wanted.has_host, listed))
    _, signs = read_answers(source, wanted, {row.history_id for row in cases} if wanted.values else None)
    rows, entries = [], fleet.all_hosts()
    for name, (recent, not_run) in host_trials(source, wanted, sorted(names), _RECENT_TRIALS).items():
        host_signs = [sign for sign in signs if sign.host == name]
        rows.append(_HostRow(name, entries.get(name), recent, not_run, host_signs, excluded_at.get(name)))
    signs = [sign for sign in signs if not (sign.host in entries and entries[sign.host].drained)]
    rows.sort(key=lambda row: (_health(row).tone != "bad", not row.not_run, _health(row).tone != "warning"))
    columns: Columns = {
        "Host": lambda row: Cell(
            row.name,
            link=Link.to("history", host=row.name) if row.recent else None,
            detail=row.entry and ", ".join(row.entry.labels),
        ),
        "Health": _health,
        "State": _state,
        "GPUs in use": _gpus,
        "CPU": lambda row: Cell(row.latest("cpu_name") or "not recorded", detail=_cpus_and_memory(row)),
        "Driver": lambda row: row.latest("driver_version"),
        "Kernel": lambda row: row.latest("kernel"),
        "Latest trial (UTC)": _latest_trial,
    }
    caption = (
        f"Hardware is as each host's newest {_RECENT_TRIALS} matching trials met it. A host is found slow "
        "only beside peers with the same GPU, after six nights."
    )
    blocks += [
        *fmt.sample_notice(row.source for row in cases),
        Table("hosts", "Hosts", rows, columns, caption, 500),
    ]
    if not rows and not source.is_empty():
        is_filtered = wanted.values or wanted.since or wanted.until
        no_host = "The trials name no host, and fleet.yaml lists none."
        blocks.append(Notice("No host matches these filters." if is_filtered else no_host))
    subtitle = f"{fmt.counted(len(rows), 'host')}; {len({sign.host for sign in signs}):,} found sick."
    return Page("Fleet", [*blocks, _signs_table(signs)], subtitle)


def _health(row: _HostRow) -> Cell:
    trusted = sum(trial.verdict == "trusted" for trial in row.recent)
    ended = sum(trial.status != "cancelled" for trial in row.recent)
    detail = f"{trusted} of its newest {fmt.counted(ended, 'trial')} trusted"
    if row.signs:
        signs = fmt.some(" ".join(filter(None, (sign.node, sign.symptom))) for sign in row.signs)
        if row.entry and row.entry.drained:
            return Cell(f"was {signs}", tone="plain", detail=detail)
        return Cell(f"sick: {signs}", tone="bad", detail=detail)
    if not ended:
        return Cell("unknown", tone="plain", detail="no dated trial of it counts")
    if 2 * trusted <= ended:
        return Cell("few trusted trials", tone="warning", detail=detail)
    return Cell("no sign of sickness", tone="plain", detail=detail)


def _state(row: _HostRow) -> Cell:
    if row.entry and row.entry.drained:
        return Cell("drained", tone="warning", detail=row.entry.drained)
    if row.not_run:
        return Cell(f"{fmt.counted(len(row.not_run), 'trial')} not run", tone="bad", detail=row.not_run[0])
    if row.entry is None:
        return Cell("not in fleet.yaml")
    if hours := row.entry.hours:
        state = "in use" if hours.open_until(datetime.now(UTC)) else "outside its hours"
        return Cell(state, detail=f"{hours.start:%H:%M} to {hours.end:%H:%M} {hours.timezone}")
    return Cell("in use")


def _latest_trial(row: _HostRow) -> Cell:
    started_at = row.latest("started_at")
    if row.excluded_at and not (started_at and in_utc(started_at) > row.excluded_at):
        return replace(fmt.when(row.excluded_at), detail="excluded")
    return fmt.when(started_at, Link.to("trial", id=row.latest("trial_id"))) if started_at else Cell("none")


def _gpus(row: _HostRow) -> str:
    cards = {uuid for trial in row.recent for uuid in (trial.gpu_uuids or "").split(",") if uuid}
    models = fmt.some(trial.gpu_name for trial in row.recent)
    return f"{len(cards)} × {models}" if cards and models else models or "none recorded"


def _cpus_and_memory(row: _HostRow) -> str:
    cpus, memory_bytes = row.latest("cpu_count"), row.latest("memory_bytes")
    return ", ".join(
        filter(None, [cpus and fmt.counted(cpus, "CPU"), memory_bytes and f"{memory_bytes / 2**30:,.0f} GiB"])
    )


def _signs_table(signs: Sequence[SickHostRow]) -> Table:
    columns: Columns = {
        "Host": lambda row: Cell(machine_name(row.host, row.node), detail=row.gpu_uuids),
        "Symptom": lambda row: Cell(
            row.symptom, tone="bad", more={"Why": Link.to("why", change=row.change_id)}
        ),
        "Case": fmt.case_cell,
        "Since (UTC)": lambda row: fmt.when(row.first_at),
        "Metric": lambda row: fmt.metric_label(row.metric),
        "Before": lambda row: fmt.number(row.before),
        "Now": lambda row: fmt.number(row.after),
        "Change (%)": lambda row: fmt.percent(row.change_pct, row.metric),
        "Its peers' (%)": lambda row: (
            None if row.peers_change_pct is None else fmt.percent(row.peers_change_pct, row.metric)
        ),
    }
    return Table("signs", "Signs of sickness", signs, columns, most_shown=25)
