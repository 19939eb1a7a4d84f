"""`benchfleet report`."""

from pathlib import Path
from typing import Annotated

import typer

from benchfleet.cli import filters
from benchfleet.cli.rows import say
from benchfleet.errors import BadInput
from benchfleet.settings import Settings


def report(
    out: Annotated[Path, typer.Option(metavar="FILE.html", dir_okay=False, help="The file to write.")],
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="Compare by this, instead of by what varies. Repeatable."),
    ] = None,
    suites: filters.Suites = None,
    jobs: filters.Jobs = None,
    hosts: filters.Hosts = None,
    campaigns: filters.Campaigns = None,
    where: filters.Where = None,
    since: filters.Since = None,
    until: filters.Until = None,
) -> None:
    """Write the results pages as one self-contained file."""
    from benchfleet.web.document import report_html
    from benchfleet.web.query import Query
    from benchfleet.web.reading.source import Source

    named = {"suite": suites, "job": jobs, "host": hosts, "campaign": campaigns, "where": where}
    pairs = [(name, value) for name, values in named.items() for value in values or ()]
    pairs += [(name, value) for name, value in (("since", since), ("until", until)) if value]
    content, left_out = report_html(Source.of(Settings.from_env()), Query(tuple(pairs)), by or ())
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(content, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"--out: {out} can't be written: {error.strerror}") from None
    say(f"Wrote {out} ({len(content.encode()) / 1e6:.1f} MB).")
    for part in left_out:
        say(f"Left out: {part}.")
