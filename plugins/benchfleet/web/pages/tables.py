"""The tables that a suite declares, with which its report opens."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import pandas as pd

from benchfleet.campaign.last_good_parse import LastGoodParse
from benchfleet.campaign.storage import campaign_starts, is_planned, read_campaign
from benchfleet.errors import BadInput, located
from benchfleet.results.filters import Filter
from benchfleet.results.views.tables import MOST_CELLS, SCORES, newest_campaigns
from benchfleet.schema.raw_format import DamagedFile
from benchfleet.settings import SHIPPED
from benchfleet.stats.compare.matching import field_named, fields_of
from benchfleet.stats.compare.pivot import pivot
from benchfleet.stats.nights import MEASURED_SOURCE
from benchfleet.stats.trials import prepare_trials
from benchfleet.suite.files import read_fleet, read_suite, suite_files
from benchfleet.suite.placeholders import as_text
from benchfleet.suite.suite import ReportTable, Suite
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Block, Notice, Page, Table
from benchfleet.web.pages.table_figures import TableFigures
from benchfleet.web.source import Source


def tables_page(source: Source, wanted: Filter, name: str, baseline: Sequence[str] = ()) -> Page | None:
    """Returns the page of a suite's tables, or None if it has none. `baseline` replaces their own."""
    try:
        suite = _suite_with_tables(source, name)
    except BadInput as error:
        return Page(name, [Notice(f"The suite's tables can't be read. {error}", "bad")])
    if not (suite and suite.tables):
        return None
    wanted, blocks = wanted.narrowed(suite=[name]), list[Block]()
    for number, table in enumerate(suite.tables):
        table = table.model_copy(update={"baseline": list(baseline)}) if baseline else table
        with located(f"{name}: tables[{number}]"):
            blocks += _blocks(source, wanted, suite, table)
    blocks = [
        replace(block, name=f"{name}-table-{number}") if isinstance(block, Table) else block
        for number, block in enumerate(blocks, 1)
    ]
    subtitle = "Each figure is from the newest campaign that ran its case on its host."
    return Page(name, [*blocks, *fmt.exclusion_notices(source, wanted)], subtitle) if blocks else None


def _suite_with_tables(source: Source, name: str) -> Suite | None:
    """Returns the suite of this name. Without the key `tables`, it has those of its shipped namesake."""
    suite = _own_suite(source, name)
    if not suite or suite.tables is None:
        for shipped in (read_suite(path) for path in suite_files(SHIPPED / "include") if path.stem == name):
            return (suite or shipped).model_copy(update={"tables": shipped.tables})
    return suite


def _own_suite(source: Source, name: str) -> Suite | None:
    """Returns the project's suite of this name, or else the one that its newest campaign ran."""
    settings, store = source.settings, source.results.store
    paths, stored = sorted(suite_files(settings.include), key=lambda path: path.stem != name), None
    of_suite = (key for key, (suite, _) in campaign_starts(store).items() if suite == name)
    if newest := next((key for key in of_suite if is_planned(store, key)), None):
        with suppress(BadInput, DamagedFile):
            campaign = read_campaign(store, newest)
            stored, path = campaign.suite, settings.include / campaign.suite_file
            paths += [path] if path.is_file() else []
    parse = LastGoodParse.load(settings)
    for file in (file for path in paths for file in parse.read_suites([path]) if file.name == name):
        if file.error:
            raise BadInput(file.error)
        return file.suite
    return stored


def _blocks(source: Source, wanted: Filter, suite: Suite, table: ReportTable) -> Iterator[Block]:
    """Yields the declared table once for each program, the one that ran last first."""
    selection, is_cut = newest_campaigns(source, wanted, table.fields)
    if selection.trials.empty:
        return
    averaged = [name for name in table.metrics if name not in SCORES]
    results, names = selection.trials_with(averaged, ())
    metrics = [*(name for name in table.metrics if name in SCORES), *(names if averaged else ())]
    _check_fields(table, suite, fields_of(results))
    results = results.sort_values("started_at", ascending=False)
    programs = _programs(suite)
    titles = [
        programs.get(job, f"job {job}") if origin == MEASURED_SOURCE else f"imported from {origin}"
        for origin, job in zip(results["source"], results["job"], strict=True)
    ]
    if is_cut:
        words = f"A table has up to {MOST_CELLS:,} cells, of the hosts that ran last. Filter to see the rest."
        yield Notice(words, "warning", is_cut=True)
    for title, trials in results.groupby(pd.Series(titles, results.index), sort=False):
        trials, priced = _with_prices(source, trials) if "cost_usd" in metrics else (trials, [])
        prepared = prepare_trials(trials, source.results.warehouse.unstable_pct)
        laid_out = pivot(prepared.join(trials.set_index("trial_id")["reasons_id"], on="trial_id"), table)
        yield TableFigures(source, selection, laid_out, metrics).block(
            f"{table.title}: {title}" if title else table.title, table.show, [table.note, *priced]
        )


def _check_fields(table: ReportTable, suite: Suite, fields: pd.DataFrame) -> None:
    """Raises for a field that neither the trials nor the suite have."""
    axes = [name for job in suite.jobs for name in job.matrix]
    known = pd.DataFrame(columns=list({*fields.columns, *suite.all_variables(), *axes}))
    for name in (*table.fields, *table.ignore):
        field_named(name, known)


def _programs(suite: Suite) -> dict[str, str]:
    """Returns each job's program in words: the values of the variables that its `only` asks for."""
    return {
        name: ", ".join(
            f"{key} {' or '.join(map(as_text, value if isinstance(value, list) else [value]))}"
            for key, value in sorted((job.only or {}).items())
            if key not in job.matrix
        )
        for job in suite.jobs
        for name in (job.name, *job.was)
    }


def _with_prices(source: Source, trials: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Returns the trials with a cost at the fleet's price where they recorded none, and that in words."""
    prices: dict[str, float | None] = {}
    with suppress(BadInput):  # The fleet's page shows the error.
        prices = {
            name: one.price_usd_per_hour for name, one in read_fleet(source.settings.include).hosts.items()
        }
    # A pool's price is that of one node, and a trial may have had several.
    lacks_cost = trials["cost_usd"].isna() & ~trials["nodes"].str.contains(",", na=False)
    costs_usd = (trials["host"].map(prices).astype(float) * trials["duration_s"] / 3600)[lacks_cost].dropna()
    hosts = sorted(set(trials["host"][costs_usd.index]))
    listed = ", ".join(f"{host} {prices[host]:g}" for host in hosts)
    words = f"A trial that recorded no cost is priced as `fleet.yaml` is now, in USD an hour: {listed}."
    return trials.fillna({"cost_usd": costs_usd}), [words] if hosts else []
