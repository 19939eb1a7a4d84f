"""The figures in a suite's table: each cell's mean or score, and its comparison with the baseline."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import pandas as pd

from benchfleet.results.selection import Selection
from benchfleet.results.views.tables import SCORES, read_scores, runs_of
from benchfleet.schema.metrics import metric_named
from benchfleet.stats.compare.comparison import compare_pairs
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.stats.compare.pivot import Pivot
from benchfleet.stats.trials import as_text, fact_column
from benchfleet.suite.suite import Statistic
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Cell, Columns, Link, Notice, Table
from benchfleet.web.source import Source

_MOST_ROWS = 300
_HEADINGS: dict[Statistic, str] = {
    "ratio": "ratio",
    "change_pct": "change (%)",
    "p_value": "p",
    "p_adjusted": "adjusted p",
    "a12": "A12",
    "outcome": "outcome",
}
_EXPLANATIONS: dict[Statistic, str] = {
    "p_value": "p is of the Mann-Whitney U test.",
    "p_adjusted": "The adjusted p allows for every test in this table, by the Holm-Bonferroni method.",
    "a12": "A12 is the chance that a trial's figure is greater than one of the baseline's.",
}


class _Row(NamedTuple):
    cells: Mapping[str, int]
    metric: str
    """Empty where the metrics are the columns."""


_Column = tuple[str, Callable[[_Row], Cell | str | None]]


class TableFigures:
    """The figures and comparisons of one program's cells, and the table that shows them."""

    def __init__(self, source: Source, selection: Selection, laid_out: Pivot, metrics: Sequence[str]) -> None:
        self._source, self._selection, self._pivot, self._metrics = source, selection, laid_out, metrics
        self._averaged = [name for name in metrics if name not in SCORES]
        trials = laid_out.trials
        self._trial_rows: Any = trials.groupby("cell").indices
        self._levels = fmt.FrameRows(fmt.night_levels(trials.assign(night=trials["cell"]), self._averaged))[:]
        self._reasons = source.reasons(trials["reasons_id"].dropna())

    def block(self, title: str, show: Sequence[Statistic], notes: Sequence[str]) -> Table | Notice:
        """Returns the table, or a notice if it shows only comparisons and there is none.

        A metric that no cell has is left to the caption, unless it is the first.
        """
        if "mean" not in show and not self._pivot.pairs():
            return Notice(f"{title}. There is nothing to compare. {self._baseline_in_words()}")
        laid_out, (first, *others) = self._pivot, self._metrics
        measured = {name for (_, name), figure in self._figures.items() if not figure.why}
        metrics = [first, *(name for name in others if name in measured)]
        columns: list[_Column] = [(name, partial(self._field, name)) for name in laid_out.row_fields]
        means = [one for one in show if one == "mean"]
        if laid_out.headings == [""]:
            rows = [_Row(row, "") for row in laid_out.rows]
            for name in metrics:
                columns += self._columns(self._label(name), "", name, show)
        else:
            rows = [_Row(row, name) for row in laid_out.rows for name in metrics]
            if len(metrics) > 1:
                columns.append(("Metric", lambda row: self._label(row.metric)))
            else:
                notes = [f"{self._label(first)}.", *notes]
            for shown in (means, [one for one in show if one not in means]):
                columns += (one for name in laid_out.headings for one in self._columns(name, name, "", shown))
        headings: Columns = {}
        for heading, cell_of in columns:
            while heading in headings:  # A value can have a field's name.
                heading += " "
            headings[heading] = cell_of
        caption = " ".join(filter(None, [*notes, *self._caption(metrics, show)]))
        return Table("", title, rows, headings, caption, _MOST_ROWS)

    def _columns(self, label: str, heading: str, metric: str, show: Sequence[Statistic]) -> Iterator[_Column]:
        """Yields the columns of one heading or metric. Where no cell is compared, that is only the mean."""
        baselines, cells = self._pivot.baseline_cells, (row.get(heading) for row in self._pivot.rows)
        is_compared = any(baselines.get(cell, cell) != cell for cell in cells if cell is not None)
        for one in show:
            if one == "mean":
                yield label, partial(self._shown_figure, heading, metric)
            elif is_compared:
                yield f"{label}: {_HEADINGS[one]}", partial(self._statistic, one, heading, metric)

    def _caption(self, metrics: Sequence[str], show: Sequence[Statistic]) -> Iterator[str]:
        laid_out = self._pivot
        if laid_out.shared:
            yield f"All have {_in_words(laid_out.shared)}."
        if set(metrics) - SCORES.keys():
            count = self._common_count
            yield "Each figure is of one trusted trial." if count == 1 else fmt.MEANS
            yield f"Each mean is of {count:,} trials." if count and count > 1 else ""
        if set(show) - {"mean"}:
            yield self._baseline_in_words()
            yield from (_EXPLANATIONS[one] for one in show if one in _EXPLANATIONS and self._comparisons)
        fullest = max(range(len(self._levels)), key=lambda cell: self._levels[cell].usable)
        labels_by_reason: dict[str | None, list[str]] = {}
        for name in (name for name in self._metrics if name not in metrics):
            labels_by_reason.setdefault(self._figures[fullest, name].why, []).append(self._label(name))
        yield from (f"Left out: {', '.join(labels)}. {why}" for why, labels in labels_by_reason.items())

    def _baseline_in_words(self) -> str:
        lacking = "" if self._pivot.baseline_cells else ", which none of these has"
        return f"The baseline is {_in_words(self._pivot.baseline)}{lacking}." if self._pivot.baseline else ""

    def _label(self, metric: str) -> str:
        if metric in SCORES:
            return f"{SCORES[metric].label} ({SCORES[metric].unit})"
        return fmt.metric_label(metric, self._units[metric])

    def _unit(self, cell: int, metric: str) -> str | None:
        return as_text(getattr(self._levels[cell], fact_column(metric_named(metric), "unit"), None))

    @cached_property
    def _units(self) -> dict[str, str | None]:
        """The unit that all figures of a metric state, if they state the same."""
        units: dict[str, set[str | None]] = {name: set() for name in self._metrics}
        for (cell, metric), figure in self._figures.items():
            units[metric] |= set() if figure.why else {self._unit(cell, metric)}
        return {name: stated.pop() if len(stated) == 1 else None for name, stated in units.items()}

    @cached_property
    def _figures(self) -> dict[tuple[int, str], Cell]:
        return {
            (cell, name): self._score(cell, name) if name in SCORES else self._mean(cell, name)
            for cell in range(len(self._levels))
            for name in self._metrics
        }

    def _mean(self, cell: int, metric: str) -> Cell:
        level = self._levels[cell]
        if level.usable:
            return fmt.mean_cell(metric, self._reasons, level)
        trials = self._pivot.trials.iloc[self._trial_rows[cell]]
        endings = trials["status"].where(trials["status"] != "succeeded").fillna(trials["verdict"])
        return Cell(fmt.some(endings).replace("_", " "), why="None of the trials is trusted.")

    @cached_property
    def _scores(self) -> list[Any]:
        """Each cell's row of `mlperf_scores`, or None if it has none that is of its trials alone."""
        trials = self._pivot.trials
        scores, runs = read_scores(self._source, trials["campaign_id"]), pd.Series(runs_of(trials))
        cells_of_run = trials["cell"].groupby(runs).nunique().to_dict()
        of_cells = (set(runs[self._trial_rows[cell]]) for cell in range(len(self._levels)))
        return [scores.get(run) if not more and cells_of_run[run] == 1 else None for run, *more in of_cells]

    def _score(self, cell: int, metric: str) -> Cell:
        if not (score := self._scores[cell]):
            return Cell("no score", why="A score needs runs to a target, all in one campaign and cell.")
        if (value := getattr(score, metric)) is None:
            return Cell("no score", why=score.void_reason or "Not all of the scored runs measured it.")
        # MLPerf publishes minutes with three decimals.
        text = f"{value:,.3f}" if metric == "score_minutes" and value >= 1 else fmt.digits(value)
        untimed = score.runs - score.converged_runs
        detail = f"of {score.runs} runs" + (f", {untimed} counted as the slowest" if untimed else "")
        return Cell(text, float(value), detail=detail)

    def _field(self, name: str, row: _Row) -> str:
        return self._pivot.cells[next(iter(row.cells.values()))][name]

    def _shown_figure(self, heading: str, metric: str, row: _Row) -> Cell | None:
        if (cell := row.cells.get(heading)) is None:
            return None
        metric, level, values = metric or row.metric, self._levels[cell], self._pivot.cells[cell]
        figure = self._figures[cell, metric]
        details = [figure.detail] if metric in SCORES else []
        if metric not in SCORES and not figure.why:
            used, margin = (
                getattr(level, f"{metric_named(metric).column} {n}") for n in ("trials", "margin")
            )
            is_usual = used == level.trials == self._common_count
            details = [
                fmt.plus_minus(margin),
                None if self._units[metric] else self._unit(cell, metric),
                None if is_usual else f"n={used}" + (f" of {level.trials}" if used < level.trials else ""),
            ]
        details.append(_in_words({name: values[name] for name in self._pivot.cell_fields if values[name]}))
        link = Link.to("history", case=level.case_id)
        return replace(figure, detail=", ".join(filter(None, details)) or None, link=link)

    @cached_property
    def _common_count(self) -> int | None:
        """How many usable trials each cell has, if all that have any have as many."""
        counts = {int(level.usable) for level in self._levels} - {0}
        return counts.pop() if len(counts) == 1 else None

    @cached_property
    def _comparisons(self) -> dict[tuple[int, str], Comparison]:
        laid_out, pairs = self._pivot, self._pivot.pairs()
        every_night = partial(self._selection.every_night, self._averaged)
        rows = compare_pairs(
            laid_out.trials, [*laid_out.baseline], [*pairs.values()], self._averaged, every_night
        )
        return dict(zip(((cell, name) for cell in pairs for name in self._averaged), rows, strict=True))

    def _statistic(self, statistic: Statistic, heading: str, metric: str, row: _Row) -> Cell | None:
        cell, metric = row.cells.get(heading), metric or row.metric
        if cell is None:
            return None
        is_size, other = statistic in ("ratio", "change_pct"), self._pivot.baseline_cells.get(cell)
        if (figure := self._figures[cell, metric]).why:
            return figure if is_size else None
        if other == cell:
            return Cell("baseline") if is_size else None
        if other is None or self._figures[other, metric].why:
            why = "The baseline has no such case." if other is None else "The baseline has no figure."
            return Cell("none", why=why) if is_size else None
        test = self._comparisons.get((cell, metric))
        if is_size:
            return self._size(cell, other, metric, test, statistic == "change_pct")
        if test and statistic == "outcome":
            return Cell(test.outcome, tone=fmt.OUTCOME_TONES.get(test.outcome, "plain"), detail=test.reason)
        return fmt.estimate(getattr(test, statistic, None))

    def _size(self, cell: int, other: int, metric: str, test: Comparison | None, in_pct: bool) -> Cell:
        """Returns the ratio to the baseline. That of two scores, or of too few trials, has no interval."""
        ours, theirs = (float(self._figures[one, metric].value or 0) for one in (cell, other))
        if test and test.ratio:
            ratios = [test.ratio, test.ratio_low, test.ratio_high]
        elif test and test.outcome in ("not comparable", "unstable"):
            return Cell("none", why=f"{test.outcome.capitalize()}: {test.reason}.")
        elif min(ours, theirs) <= 0 or self._unit(cell, metric) != self._unit(other, metric):
            return Cell("none", why="A ratio needs figures above 0, in one unit.")
        else:
            ratios = [ours / theirs]
        if not in_pct:
            return fmt.estimate(*ratios)
        change, *bounds = (100 * (ratio - 1) for ratio in ratios if ratio)
        detail = " to ".join(f"{bound:+,.1f}" for bound in bounds)
        return replace(fmt.estimate(change, *bounds), text=f"{change:+,.1f}", detail=detail or None)


def _in_words(values: Mapping[str, str]) -> str:
    return fmt.with_short_hashes(", ".join(f"{name} {value}" for name, value in values.items()))
