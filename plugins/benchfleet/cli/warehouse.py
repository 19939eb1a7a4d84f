"""The commands that query, fill and maintain the warehouse: `sql`, `import`, `sample`, `migrate` and
`rebuild`.
"""

import gc
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import typer

from benchfleet.cli.terminal import Format, FormatOption, print_rows, say
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.settings import Settings

_DECIMAL_MARKS: dict[str, Literal[".", ","]] = {"point": ".", "comma": ","}


def sql(
    query: Annotated[str, typer.Argument(help="One SELECT, or - to read it from standard input.")],
    format: FormatOption = Format.TABLE,
) -> None:
    """Query the warehouse. A query can only read."""
    from benchfleet.results.migrate import open_warehouse
    from benchfleet.store.warehouse.query import run_sql

    text = (
        typer.get_text_stream("stdin", encoding="utf-8-sig", errors="surrogateescape").read()
        if query == "-"
        else query
    )
    print_rows(*run_sql(open_warehouse(Settings.from_env()), text), format)


def import_results(
    format: Annotated[
        str, typer.Argument(help="measurement, csv, green-ai, lambda, mlperf, cat or report-json.")
    ],
    path: Annotated[Path, typer.Argument(help="A file, or a folder to search.")],
    host: Annotated[str | None, typer.Option(help="The host that ran these trials.")] = None,
    mode: Annotated[
        Literal["train", "inference"] | None, typer.Option(help="What the trials did, for green-ai and csv.")
    ] = None,
    timezone: Annotated[str, typer.Option(help="The zone of times that name none, in cat and csv.")] = "UTC",
    date_order: Annotated[
        Literal["dmy", "mdy"] | None, typer.Option(help="How to read a CSV's 01/02/2024.")
    ] = None,
    decimal: Annotated[
        Literal["point", "comma"] | None, typer.Option(help="The decimal mark, for a CSV's 1,234.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of a CSV that is not UTF-8, such as cp1252.")
    ] = None,
    suite: Annotated[str | None, typer.Option(help="The suite that measurements belong to.")] = None,
    job: Annotated[str | None, typer.Option(help="The job that measurements belong to.")] = None,
) -> None:
    """Bring earlier results into the warehouse. Importing them again changes nothing."""
    from benchfleet.importers.base import ImportOptions
    from benchfleet.importers.run import import_path
    from benchfleet.ingest.pipeline import Ingest

    options = ImportOptions(
        host=host,
        mode=mode,
        timezone=_checked_timezone(timezone),
        date_order=date_order,
        decimal_mark=_DECIMAL_MARKS[decimal] if decimal else None,
        encoding=_checked_encoding(encoding),
        suite=_checked_name("--suite", suite),
        job=job,
    )
    # Trials hold no cycles, and at its usual pace the collector would walk each of them many times.
    gc.set_threshold(200_000)
    imported = import_path(format, path, options, Ingest(Settings.from_env()))
    for notice in imported.messages.notices:
        say(notice)
    verdicts = ", ".join(f"{imported.verdicts[name]:,} {name}" for name in ("trusted", "suspect", "rejected"))
    typer.echo(
        f"Trials read: {imported.verdicts.total():,} ({verdicts}). New or changed: {imported.changed:,}."
    )
    if imported.messages.problems:
        raise BadInput("\n".join(("these were not imported:", *imported.messages.problems)))


def sample(
    remove: Annotated[bool, typer.Option("--remove", help="Take the sample out again.")] = False,
) -> None:
    """Load a few trials from a real GPU and a month of simulated nights, to have something to look at."""
    from benchfleet.campaign.sample import load_sample, remove_sample
    from benchfleet.ingest.pipeline import Ingest

    ingest = Ingest(Settings.from_env())
    if remove:
        say(f"Removed {remove_sample(ingest.store, ingest.warehouse)} sample trials.")
    else:
        trials, new = load_sample(ingest)
        say(f"The warehouse has the sample's {trials} trials; {new} are new. `benchfleet up` shows them.")


def migrate() -> None:
    """Create or upgrade the warehouse's schema. A shared warehouse is changed by nothing else."""
    from benchfleet.results import migrate as migrations
    from benchfleet.store.decisions import synchronise
    from benchfleet.store.raw import Store
    from benchfleet.store.warehouse.connection import Warehouse

    settings = Settings.from_env()
    warehouse, store = Warehouse.of(settings), Store.of(settings)
    say(f"The warehouse at {warehouse.name} has schema {migrations.migrate(warehouse, store)}.")
    synchronise(warehouse, store)  # Someone with another store may have migrated it first.


def rebuild(
    project: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Judge every trial by this project's expectations, not its own."),
    ] = None,
) -> None:
    """Derive, validate and load every trial in the store again. Nothing is deleted."""
    from benchfleet.campaign.rebuild import stored_campaigns
    from benchfleet.importers.stored import stored_imports
    from benchfleet.ingest.pipeline import Ingest

    settings = Settings.from_env()
    if project:
        if not (project / "include").is_dir():
            raise BadInput(f"--project: {project} has no include/; name the folder that holds it")
        settings = replace(settings, include=project.absolute() / "include")
    ingest = Ingest(settings, overrule=project is not None)
    store, warehouse = ingest.store, ingest.warehouse
    problems: list[str] = []
    tally = ingest.run(
        chain(stored_campaigns(store, warehouse, problems), stored_imports(store, warehouse, problems))
    )
    say(
        f"Read {tally.verdicts.total():,} trials from {store.uri('')}; {tally.changed:,} were new or changed."
    )
    for notice in tally.notices:
        say(notice)
    if problems:
        raise BenchfleetError("some raw files could not be read:\n  " + "\n  ".join(problems))


def _checked_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise BadInput(f"--encoding is {name!r}; use a name such as cp1252 or utf-16") from None
    return name


def _checked_name(flag: str, text: str | None) -> str | None:
    from pydantic import TypeAdapter, ValidationError

    from benchfleet.suite.base import Name

    try:
        return None if text is None else TypeAdapter[str](Name).validate_python(text)
    except ValidationError as error:
        raise BadInput(f"{flag}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None


def _checked_timezone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise BadInput(f"--timezone is {name!r}; use a name such as Europe/Paris") from None
