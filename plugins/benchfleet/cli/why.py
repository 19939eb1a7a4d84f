"""`benchfleet why`."""

from pathlib import Path
from typing import Annotated

import typer

from benchfleet.cli.rows import Format, FormatOption, print_rows, say


def why(
    before: Annotated[str, typer.Argument(metavar="A", help="A trial's id or folder, or a change's id.")],
    after: Annotated[str | None, typer.Argument(metavar="[B]", help="The trial to explain.")] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Rank what explains the difference between two trials, or a change."""
    from benchfleet.results.filters import Filter
    from benchfleet.results.results import Results
    from benchfleet.results.why.explain import COLUMNS, explain, sides_of_change
    from benchfleet.results.why.side import TrialEvidence

    def side(name: str) -> TrialEvidence:
        return (
            TrialEvidence.in_folder(Path(name))
            if Path(name).is_dir()
            else TrialEvidence.in_warehouse(Results(), name)
        )

    explanation = explain(
        *(sides_of_change(Results(), before, Filter()) if after is None else map(side, (before, after)))
    )
    say(explanation.summary)
    print_rows(COLUMNS, explanation.rows, format)
    for missing in explanation.missing:
        say(missing)
