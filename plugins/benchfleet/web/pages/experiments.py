"""The finished experiments, and one's results: an A/B, a confirmation, a bisection or a tuning."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from benchfleet.campaign.experiments.ab import COMPARISON_ROWS
from benchfleet.campaign.storage import read_campaign, read_outcome
from benchfleet.errors import BenchfleetError, NotFound
from benchfleet.results.messages import worst_first
from benchfleet.results.views.trials import campaign_trials, experiment_rows, read_experiments
from benchfleet.schema.measurement import Result
from benchfleet.suite.base import case_name
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.experiment import Experiment, GridCell, Side
from benchfleet.web import formatting as fmt
from benchfleet.web.content import (
    Block,
    Cell,
    Chart,
    Columns,
    Link,
    Log,
    Notice,
    Page,
    Table,
    Tone,
    axis,
    colour,
    figure,
    label_text,
)
from benchfleet.web.source import Query, Source

_KINDS = {"ab": "A/B", "confirm": "Confirmation", "bisect": "Bisection", "tune": "Tuning"}
_TONES: dict[str, Tone] = {"passed": "good", "better": "good", "recommended": "good", "undecided": "warning"}
_TONES |= dict.fromkeys(("worse", "crashes", "confirmed", "differs", "rejected", "failed"), "bad")
_TONES["changed"] = "warning"
_MOST_CURVES = 6


def experiments_page(source: Source, query: Query) -> Page:
    """Returns the results of the query's experiment `id`, or the list of all if it names none."""
    if campaign_id := query.one("id"):
        return _results_page(source, campaign_id)
    columns: Columns = {
        "Outcome": lambda row: _outcome(row.outcome),
        "Experiment": lambda row: Cell(
            f"{_KINDS[row.kind]} of {row.varied} in {row.suite}",
            link=Link.to("experiments", id=row.campaign_id),
            detail=f"{fmt.when(row.started_at).text} UTC, on {row.host}",
        ),
        "Answer": lambda row: Cell(_words_and_lines(row)[0], is_prose=True),
    }
    table = Table("experiments", "Newest first", read_experiments(source), columns, most_shown=100)
    none = Notice("No experiment has finished. `benchfleet ab`, `bisect` and `tune` start one.")
    return Page("Experiments", [table if table.items else none], has_filters=False)


def answer_notice(experiment: Any) -> Notice:
    """Returns an experiment's answer in words, in the colour of its outcome."""
    return Notice(_words_and_lines(experiment)[0], _TONES.get(experiment.outcome, "plain"))


def _words_and_lines(experiment: Any) -> tuple[str, str]:
    """Returns an experiment's summary in two parts: its words, and any lines of code to paste."""
    words, _, lines = experiment.summary.partition("\n\n")
    return (words, lines) if experiment.outcome == "recommended" else (experiment.summary, "")


def _outcome(outcome: str) -> Cell:
    return Cell(outcome.replace("_", " "), tone=_TONES.get(outcome, "plain"))


def _results_page(source: Source, campaign_id: str) -> Page:
    if not (found := read_experiments(source, campaign_id)):
        raise NotFound(f"benchfleet has no finished experiment {campaign_id!r} that you may see")
    [experiment], campaign = found, None
    with suppress(BenchfleetError):  # Only the store has the plan, and the answer needs none.
        campaign = read_campaign(source.results.store, campaign_id)
    plan, trials = campaign.experiment if campaign else None, campaign_trials(source, campaign_id)
    trusted: dict[tuple[int, int], list[Result]] = {}
    for trial in trials:
        if plan and trial.verdict == "trusted" and trial.set_aside != "warmup":
            trusted.setdefault(_place(plan, trial)[1:], []).append(trial)
    rows = experiment_rows(source, experiment)
    if experiment.kind == "bisect":
        blocks: list[Block] = [_bisected_table(rows, plan.sides if plan else [], trusted)]
    elif experiment.kind == "tune":
        _, lines = _words_and_lines(experiment)
        blocks = [Log("Lines to paste", lines, folded=False)] if lines else []
        blocks.append(_settings_table(rows, plan, trusted))
    else:
        blocks = [_pairs_table(rows, experiment), *_curves(source, campaign_id), _why_table(trusted)]
    links = {"Its campaign": Link.to("campaign", id=campaign_id)}
    if experiment.follows:
        links["The night that asked for it"] = Link.to("", campaign=experiment.follows)
    return Page(
        f"{_KINDS[experiment.kind]} of {experiment.varied} in {experiment.suite}",
        [answer_notice(experiment), *blocks, campaign_trials_table(trials, campaign, "Trials")],
        f"From {fmt.when(experiment.started_at).text} UTC, on {experiment.host}.",
        links,
        has_filters=False,
    )


def _place(plan: Experiment, trial: Result) -> GridCell:
    """Returns a trial's round, case and side. Its id ends in its position, counted from 1."""
    return plan.place(int(trial.trial_id.rpartition("-")[2]) - 1)


def _side_cell(side: Side) -> Cell:
    """Returns a variable's value, or a commit with its subject."""
    return Cell(fmt.with_short_hashes(side.name), side.name, detail=side.title)


def campaign_trials_table(rows: Sequence[Result], campaign: Campaign | None, title: str) -> Table:
    """Returns the table of a campaign's trials, each with its side if that is an experiment."""

    def verdict(row: Any) -> Cell:
        tone = "plain" if row.status == "cancelled" else fmt.VERDICT_TONES[row.verdict]
        return Cell(row.verdict, tone=tone, detail=None if row.set_aside in _KINDS else row.set_aside)

    columns: Columns = {"Trial": fmt.trial_cell}
    if plan := campaign and campaign.experiment:
        heading = plan.side_noun.capitalize() if plan.kind == "bisect" else "Side"
        columns[heading] = lambda row: _side_cell(plan.side(_place(plan, row).side))
    columns |= {
        "Verdict": verdict,
        "Status": lambda row: Cell(row.status or "not recorded", detail=row.status_reason),
        "Case": fmt.name_of_case,
        "Host": lambda row: row.host,
        "Start (UTC)": lambda row: fmt.when(row.started_at) if row.started_at else "never",
        "Duration (s)": fmt.judged_duration,
    }
    return Table("trials", title, rows, columns, most_shown=30)


def _why(before: Sequence[Result], after: Sequence[Result]) -> dict[str, Link]:
    """Returns the link that explains the difference between each side's typical trial, if both have one."""
    return {"Why": Link.to("why", a=_typical(before), b=_typical(after))} if before and after else {}


def _typical(side: Sequence[Result]) -> str:
    """Returns the id of a side's median trial or, if the probe stopped them, of the one that it profiled."""
    if side[0].stopped_when_measured:
        return min(side, key=lambda row: row.repetition or 0).trial_id
    return sorted(side, key=lambda row: float(fmt.judged_duration(row).value or 0))[len(side) // 2].trial_id


def _bisected_table(
    rows: Sequence[Any], sides: Sequence[Side], trusted: Mapping[tuple[int, int], list[Result]]
) -> Table:
    indexes = {side.name: index for index, side in enumerate(sides)}
    noun = "commit" if all(row.value is None for row in rows) else "value"

    def side(row: Any) -> Cell:
        if (index := indexes.get(name := getattr(row, noun))) is None:
            return _side_cell(Side(name=name))
        why = _why(trusted.get((0, index - 1), []), trusted.get((0, index), []))
        return replace(_side_cell(sides[index]), more=why)

    columns: Columns = {
        noun.capitalize(): side,
        "Brought the step (%)": lambda row: fmt.number(
            None if row.probability is None else min(round(100 * row.probability, 1), 99.9),
            "The ends could not be measured.",
        ),
        "Trials": lambda row: fmt.count(row.trials),
    }
    caption = f"Why holds a {noun} against the one before it, where both ran."
    return Table(
        f"{noun}s", f"{noun.capitalize()}s, the likeliest first", rows, columns, caption, most_shown=20
    )


def _settings_table(
    rows: Sequence[Any], plan: Experiment | None, trusted: Mapping[tuple[int, int], list[Result]]
) -> Table:
    trials = {plan.side(side).name: of_side for (_, side), of_side in trusted.items() if plan}
    columns: Columns = {
        "Changes": lambda row: Cell(
            row.changes, more=_why(trusted.get((0, 0), []), trials.get(row.changes, []))
        ),
        "Outcome": lambda row: _outcome(row.outcome),
        "Gain": lambda row: fmt.estimate(row.ratio, row.ratio_low, row.ratio_high),
        "Learning": lambda row: row.learning or "not checked",
        "Remarks": lambda row: row.reason,
    }
    caption = (
        "Above 1 is better than the job as it is. Only a gain that fresh pairs confirmed has an interval."
    )
    return Table("settings", "Settings that were tried", rows, columns, caption)


def _pairs_table(rows: Sequence[Any], experiment: Any) -> Table:
    columns: Columns = {
        "Case": lambda row: case_name(experiment.suite, row.job, row.parameters),
        "Metric": lambda row: fmt.metric_name(row.metric),
        "Outcome": lambda row: _outcome(row.outcome),
        "Ratio": lambda row: fmt.estimate(row.ratio, row.ratio_low, row.ratio_high),
        "Pairs": lambda row: fmt.count(row.trials),
        "Learning": lambda row: replace(_outcome(row.learning or "unjudged"), detail=row.learning_reason),
        "Work": lambda row: Cell(
            "differs" if row.work_difference else "no difference seen", detail=row.work_difference
        ),
        "Remarks": lambda row: row.reason,
    }
    title = fmt.with_short_hashes(f"{experiment.varied} {experiment.value} against {experiment.baseline}")
    return Table("pairs", title, rows, columns, "The median ratio among the pairs, with its 95% interval.")


def _curves(source: Source, campaign_id: str) -> Iterator[Chart]:
    """Yields a chart of both sides' early losses for each of the first cases. Only the store has them."""
    rows = []
    with suppress(BenchfleetError, FileNotFoundError):
        answer = read_outcome(source.results.store, campaign_id).answer
        rows = [row for row in COMPARISON_ROWS.validate_python(answer.rows if answer else []) if row.curves]
    for row in worst_first(rows)[:_MOST_CURVES]:
        traces = [
            {
                "name": label_text(fmt.with_short_hashes(f"{row.by} {name}")),
                "x": curve.steps or list(range(1, len(curve.losses) + 1)),
                "y": curve.losses,
                "mode": "lines+markers",
                # Where the sides agree, the first must still show through the second.
                "line": {"color": colour(side), "dash": "dot" if side else "solid"},
            }
            for side, (name, curve) in enumerate(zip((row.baseline, row.value), row.curves, strict=True))
        ]
        axes = {"xaxis": axis("Step" if row.curves[0].steps else "Report"), "yaxis": axis("Loss")}
        title = f"Early losses of {case_name(None, row.job, row.parameters)}"
        yield Chart(
            title, figure(traces, 300, showlegend=True, **axes), f"Learning: {row.learning_in_words}."
        )


def _why_table(trusted: Mapping[tuple[int, int], list[Result]]) -> Table:
    pairs = [
        (trusted[case, 0], trusted[case, 1])
        for case, side in sorted(trusted)
        if side and (case, 0) in trusted
    ]
    columns: Columns = {"Case": lambda pair: Cell(fmt.name_of_case(pair[1][0]), more=_why(*pair))}
    return Table("why", "What explains the difference", pairs, columns)
