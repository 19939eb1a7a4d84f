"""The finished experiments, and one's results: an A/B, a confirmation or a bisection."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from benchfleet.campaign.storage import read_campaign
from benchfleet.errors import BenchfleetError, NotFound
from benchfleet.results.views.trials import campaign_trials, experiment_rows, read_experiments
from benchfleet.schema.measurement import Result
from benchfleet.suite.base import case_name
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.experiment import Experiment, GridCell, Side
from benchfleet.web import formatting as fmt
from benchfleet.web.content import Block, Cell, Columns, Link, Notice, Page, Table, Tone
from benchfleet.web.source import Query, Source

_KINDS = {"ab": "A/B", "confirm": "Confirmation", "bisect": "Bisection"}
_TONES: dict[str, Tone] = {"passed": "good", "better": "good", "undecided": "warning"}
_TONES |= dict.fromkeys(("worse", "crashes", "confirmed"), "bad")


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
        "Answer": lambda row: Cell(row.summary, is_prose=True),
    }
    table = Table("experiments", "Newest first", read_experiments(source), columns, most_shown=100)
    none = Notice("No experiment has finished. `benchfleet ab` and `benchfleet bisect` start one.")
    return Page("Experiments", [table if table.items else none], has_filters=False)


def answer_notice(experiment: Any) -> Notice:
    """Returns an experiment's answer in words, in the colour of its outcome."""
    return Notice(experiment.summary, _TONES.get(experiment.outcome, "plain"))


def _outcome(outcome: str) -> Cell:
    return Cell(outcome.replace("_", " "), tone=_TONES.get(outcome, "plain"))


def _results_page(source: Source, campaign_id: str) -> Page:
    if not (found := read_experiments(source, campaign_id)):
        raise NotFound(f"benchfleet has no finished experiment {campaign_id!r} that you may see")
    [experiment], campaign = found, None
    with suppress(BenchfleetError):  # Only the store has the plan, and the answer needs none.
        campaign = read_campaign(source.results.store, campaign_id)
    plan, trials = campaign and campaign.experiment, campaign_trials(source, campaign_id)
    trusted: dict[tuple[int, int], list[Result]] = {}
    for trial in trials:
        if plan and trial.verdict == "trusted" and trial.set_aside != "warmup":
            trusted.setdefault(_place(plan, trial)[1:], []).append(trial)
    rows = experiment_rows(source, experiment)
    if experiment.kind == "bisect":
        blocks: list[Block] = [_bisected_table(rows, plan.sides if plan else [], trusted)]
    else:
        blocks = [_pairs_table(rows, experiment), _why_table(trusted)]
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
        columns[heading] = lambda row: _side_cell(plan.sides[_place(plan, row).side])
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
    """Returns the link that explains the difference between each side's median trial, if both have one."""
    if not (before and after):
        return {}
    a, b = (
        sorted(side, key=lambda row: float(fmt.judged_duration(row).value or 0))[len(side) // 2].trial_id
        for side in (before, after)
    )
    return {"Why": Link.to("why", a=a, b=b)}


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


def _pairs_table(rows: Sequence[Any], experiment: Any) -> Table:
    columns: Columns = {
        "Case": lambda row: case_name(experiment.suite, row.job, row.parameters),
        "Metric": lambda row: fmt.metric_name(row.metric),
        "Outcome": lambda row: _outcome(row.outcome),
        "Ratio": lambda row: fmt.estimate(row.ratio, row.ratio_low, row.ratio_high),
        "Pairs": lambda row: fmt.count(row.trials),
        "Remarks": lambda row: row.reason,
    }
    title = fmt.with_short_hashes(f"{experiment.varied} {experiment.value} against {experiment.baseline}")
    return Table("pairs", title, rows, columns, "The median ratio among the pairs, with its 95% interval.")


def _why_table(trusted: Mapping[tuple[int, int], list[Result]]) -> Table:
    pairs = [
        (trusted[case, 0], trusted[case, 1])
        for case, side in sorted(trusted)
        if side and (case, 0) in trusted
    ]
    columns: Columns = {"Case": lambda pair: Cell(fmt.name_of_case(pair[1][0]), more=_why(*pair))}
    return Table("why", "What explains the difference", pairs, columns)
