"""`benchfleet import`."""

import gc
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import typer

from benchfleet.cli.rows import say
from benchfleet.errors import BadInput

_DECIMAL_MARKS: dict[str, Literal[".", ","]] = {"point": ".", "comma": ","}


def import_results(
    format: Annotated[
        str, typer.Argument(help="measurement, csv, green-ai, lambda, mlperf, cat or report-json.")
    ],
    path: Annotated[Path, typer.Argument(help="A file, or a folder to search.")],
    host: Annotated[str | None, typer.Option(help="The host that ran these trials.")] = None,
    mode: Annotated[Literal["train", "inference"] | None, typer.Option(help="For green-ai and csv.")] = None,
    timezone: Annotated[str, typer.Option(help="Of times that name none, in cat and csv.")] = "UTC",
    date_order: Annotated[Literal["dmy", "mdy"] | None, typer.Option(help="For a CSV's 01/02/2024.")] = None,
    decimal: Annotated[Literal["point", "comma"] | None, typer.Option(help="For a CSV's 1,234.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of a CSV that is not UTF-8, such as cp1252.")] = None,
    suite: Annotated[str | None, typer.Option(help="The suite that measurements belong to.")] = None,
    job: Annotated[str | None, typer.Option(help="The job that measurements belong to.")] = None,
) -> None:
    """Bring earlier results into the warehouse. Importing them again changes nothing."""
    from benchfleet.importers.base import ImportOptions
    from benchfleet.importers.run import import_path
    from benchfleet.ingest.pipeline import Ingest
    from benchfleet.settings import Settings

    options = ImportOptions(
        host=host,
        mode=mode,
        timezone=_zone(timezone),
        date_order=date_order,
        decimal_mark=_DECIMAL_MARKS[decimal] if decimal else None,
        encoding=_encoding(encoding),
        suite=_name("--suite", suite),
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


def _encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise BadInput(f"--encoding is {name!r}; use a name such as cp1252 or utf-16") from None
    return name


def _name(flag: str, text: str | None) -> str | None:
    from pydantic import TypeAdapter, ValidationError

    from benchfleet.suite.base import Name

    try:
        return None if text is None else TypeAdapter[str](Name).validate_python(text)
    except ValidationError as error:
        raise BadInput(f"{flag}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise BadInput(f"--timezone is {name!r}; use a name such as Europe/Paris") from None
