"""The page Compare: ratios by any field, and speed against energy and cost."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from benchfleet.results.views.nights import SHOWN_METRICS
from benchfleet.results.views.trials import Limits, fields_to_compare, trials_to_compare
from benchfleet.stats.compare.comparison import DEFAULT_METRICS, rates_in
from benchfleet.stats.compare.matching import field_named, fields_of, fingerprints
from benchfleet.stats.compare.outcomes import Comparison
from benchfleet.stats.compare.throughput_units import NoCommonUnit, in_one_unit, why_samples_differ
from benchfleet.stats.trials import as_text, count_left_out, prepare_trials
from benchfleet.web import formatting as fmt
from benchfleet.web.content import (
    GREY,
    TONE_COLOURS,
    Block,
    Cell,
    Chart,
    Choice,
    Columns,
    Link,
    Notice,
    Page,
    Table,
    Trace,
    axis,
    chart_numbers,
    colour,
    figure,
    full_height,
    label_text,
    shortened,
)
from benchfleet.web.source import Query, Source

_MOST_PAIRS = 30
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "x", "star", "pentagon")
_PAGE_LIMITS = Limits()
_MOST_POINTS = 1000


def comparison_page(source: Source, query: Query, limits: Limits = _PAGE_LIMITS) -> Page:
    """Returns the comparison by the query's field `by`, or else by the likeliest field that varies."""
    fields, ignore = fields_to_compare(source, query.wanted, limits), query.all("ignore")
    if not fields:
        return Page("Compare", [Notice("No trial matches these filters.")])
    by = query.one("by") or next((name for name, varies in fields.items() if varies), "job")
    baseline = query.one("baseline")
    chosen = trials_to_compare(source, query.wanted, by, baseline, ignore, limits)
    results = chosen.selection.trials
    trials = prepare_trials(results)
    field_values = fields_of(trials)
    by_field = field_named(by, field_values)
    sides = field_values[by_field].replace("", "none")
    is_brief = chosen.has_many_sides and bool(chosen.narrowed_to or chosen.cut_at)
    usual = SHOWN_METRICS if is_brief else DEFAULT_METRICS
    rows = chosen.selection.compare(by, query.all("metric"), baseline, ignore, usual=usual)

    extra = results.set_index("trial_id")[["reasons_id"]]
    trials = trials.assign(side=sides.astype("category")).join(extra, on="trial_id")
    blocks: list[Block] = [*fmt.sample_notice(results["source"].unique()), *fmt.cut_notice(chosen.cut_at)]
    if chosen.narrowed_to:
        words = f"Too many trials for one page: this is only {', '.join(chosen.narrowed_to)}."
        advice = "Filter to choose, or run `benchfleet compare`."
        blocks.append(Notice(f"{words} {advice}", "warning", is_cut=True))
    # A job with one value is paired with the nearest other job, which helps only if nothing else compares.
    if (related := [row for row in rows if not row.is_of_two_jobs]) and len(related) < len(rows):
        rows, alone = related, set(results["job"]) - {row.job for row in related}
        words = f"Left out, as no like trial has another {by}: {fmt.some(alone, 5)}."
        blocks += [Notice(words, is_cut=True)] if alone else []
    usable = trials[trials["usable"]]
    table = _outcomes_table(
        rows, _median_trials(usable, fingerprints(trials, field_values, by_field, ignore))
    )
    blocks += [*_ratios_chart(rows), *_speed_charts(source, usable), table]
    counts = count_left_out(results)
    subtitle = (
        f"{fmt.counted(len(results), 'trial')}, like with like. Left out: {counts.failed:,} failed, "
        f"{counts.rejected:,} rejected, {counts.suspect:,} suspect."
    )
    baselines = {"": "automatic"} | {side: side for side in sorted(set(sides))}
    choices = [
        Choice("by", "Compare by", by, {name: name for name in (*fields, by)}),
        Choice("baseline", "Baseline", baseline or "", baselines),
        fmt.metric_choice(query, "speed, energy" if is_brief else "all", chosen.selection.every_metric),
        *(Choice("ignore", "Ignore", name) for name in ignore),
    ]
    return Page(f"Compare by {by}", blocks, subtitle, choices=choices)


def _ratios_chart(rows: Sequence[Comparison]) -> Iterator[Block]:
    if with_ratio := [(name, row) for name, row in zip(_pair_names(rows), rows, strict=True) if row.ratio]:
        caption = (
            "Ratios of means with their 95% intervals. Green is better, red is worse, and grey is not shown "
            f"to differ. Up to {_MOST_PAIRS} pairs: the table has the rest, and those without a ratio."
        )
        yield Chart("Against the baseline", _ratios_figure(with_ratio), caption, least_width_px=860)
    else:
        yield Notice("These trials give no ratio. The table has their differences, or says why.")


def _speed_charts(source: Source, trials: pd.DataFrame) -> Iterator[Block]:
    if trials.empty:
        return
    trials, per_sample = _in_one_unit(trials)
    # A trial that the probe stopped has no totals, so its side would be missing from a chart of those.
    speed = _most_measured(trials, "duration_s", "throughput", "step_time_p50_s")
    if trials["throughput"].notna().all() and trials["throughput_unit"].nunique(dropna=False) == 1:
        speed = "throughput"
    per_work = {"throughput": [per_sample], "step_time_p50_s": ["gpu_energy_per_step_j"]}.get(speed, [])
    energies = (name for name in (*per_work, "gpu_energy_j", "cpu_energy_j") if trials[name].count())
    energy, cost = next(energies, "gpu_energy_j"), _most_measured(trials, "cost_usd", "cost_per_step_usd")
    missing, reasons_id = [], trials["reasons_id"].iloc[-1]
    for price in (energy, cost):
        points = trials.dropna(subset=[speed, price])
        if points.empty:
            absent = speed if trials[price].count() else price
            why = source.reasons([reasons_id]).get((reasons_id, absent), "")
            missing.append(Notice(f"{fmt.metric_name(absent)} was not measured. {why}"))
            continue
        units = points["throughput_unit"].fillna("") if speed == "throughput" else [""] * len(points)
        for _, in_unit in points.groupby(pd.Series(units, index=points.index)):
            title = f"{fmt.metric_name(price)} against {fmt.metric_name(speed).lower()}"
            shown = in_unit.tail(_MOST_POINTS)
            caption = "One point for each trusted trial"
            caption += "." if len(shown) == len(in_unit) else f" among the newest {len(shown):,}."
            caption += " Each job does different work." if shown["job"].nunique() > 1 else ""
            yield Chart(title, _speed_figure(shown, speed, price), caption, half_width=True)
    yield from missing


def _most_measured(trials: pd.DataFrame, *metrics: str) -> str:
    return max(metrics, key=lambda metric: trials[metric].count())


def _in_one_unit(trials: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Returns the trials with their throughputs in one unit if they can be, and the energy per that unit."""
    per_sample, units = "gpu_energy_per_sample_j", list(map(as_text, trials["throughput_unit"].unique()))
    if len(units) > 1 and not trials["throughput"].hasnans:
        with suppress(NoCommonUnit):
            rates = in_one_unit(rates_in(trials, np.arange(len(trials))))
            trials = trials.assign(throughput=rates.values, throughput_unit=rates.unit)
            return trials, "gpu_energy_per_token_j" if why_samples_differ(per_sample, units) else per_sample
    return trials, per_sample


def _median_trials(trials: pd.DataFrame, prints: pd.DataFrame) -> dict[tuple[Any, str], str]:
    """Returns the id of the trial of median speed, for each fingerprint and side."""
    is_stopped = trials["stopped_when_measured"].isin([True])
    times_s = trials["step_time_p50_s"].where(is_stopped, trials["duration_s"]).dropna().sort_values()
    ids: dict[tuple[Any, str], list[str]] = {}
    ordered = trials.loc[times_s.index]
    for like, side, trial_id in zip(
        prints.loc[times_s.index].to_dict("records"), ordered["side"], ordered["trial_id"], strict=True
    ):
        ids.setdefault((tuple(like.items()), side), []).append(trial_id)
    return {key: of_side[len(of_side) // 2] for key, of_side in ids.items()}


def _outcomes_table(rows: Sequence[Comparison], median_trials: Mapping[tuple[Any, str], str]) -> Table:
    def outcome(row: Comparison) -> Cell:
        a, b = (median_trials.get((row.like, side or "")) for side in (row.baseline, row.value))
        more = {"Why": Link.to("why", a=a, b=b)} if a and b and row.outcome in ("worse", "better") else {}
        return Cell(row.outcome, tone=fmt.OUTCOME_TONES.get(row.outcome, "plain"), more=more)

    cases = {id(row): case for row, (_, case) in zip(rows, _pair_names(rows), strict=True)}
    columns: Columns = {
        "Case": lambda row: cases[id(row)],
        "Outcome": outcome,
        "Value": lambda row: Cell(row.value, detail=f"n={row.trials}"),
        "Baseline": lambda row: Cell(row.baseline or "", detail=f"n={row.baseline_trials}"),
        "Metric": lambda row: fmt.metric_label(row.metric, row.unit),
        "Mean": lambda row: fmt.estimate(row.mean),
        "Baseline's mean": lambda row: fmt.estimate(row.baseline_mean),
        "Ratio": lambda row: fmt.estimate(row.ratio, row.ratio_low, row.ratio_high),
        **({"Difference": _difference} if any(row.difference is not None for row in rows) else {}),
        "Adjusted p": lambda row: fmt.estimate(row.p_adjusted),
        "A12": lambda row: fmt.estimate(row.a12),
        "Remarks": _remarks,
    }
    caption = (
        "The adjusted p allows for every row of this table, so it depends on the filters. Only like trials "
        "are compared, so a case has a group for each environment that it met, and its name says which."
    )
    return Table("comparison", "Outcomes", rows, columns, caption, most_shown=100)


def _difference(row: Comparison) -> Cell:
    return fmt.estimate(row.difference, row.difference_low, row.difference_high)


def _remarks(row: Comparison) -> Cell:
    remarks = [f"Also differs: {'; '.join(row.also_differs)}"] if row.also_differs else []
    if row.trials_unstable:
        remarks.append(f"Left out as unstable: {fmt.counted(row.trials_unstable, 'trial')}")
    return Cell(row.reason or "", detail=fmt.with_short_hashes(" · ".join(remarks)) or None)


def _pair_names(rows: Sequence[Comparison]) -> list[tuple[str, str]]:
    """Returns each row's sides and case in words, with the fields that tell like-named rows apart."""
    names = [
        (
            f"{row.value} against {row.baseline}",
            fmt.name_of_case(row) + (f" on {row.host}" if row.host else ""),
        )
        for row in rows
    ]
    values: dict[tuple[tuple[str, str], str], set[str]] = {}
    for name, row in zip(names, rows, strict=True):
        for field, value in row.like:
            values.setdefault((name, field), set()).add(value)

    def told_apart(name: tuple[str, str], row: Comparison) -> str:
        differing = [
            f"{field} {value or 'unknown'}" for field, value in row.like if len(values[name, field]) > 1
        ]
        return fmt.with_short_hashes(", ".join([name[1], *differing]))

    return [(name[0], told_apart(name, row)) for name, row in zip(names, rows, strict=True)]


def _ratios_figure(named: Sequence[tuple[tuple[str, str], Comparison]]) -> dict[str, Any]:
    """Returns a line for each pair of sides, and a panel for each metric. Every row must have a ratio."""
    pairs = list(dict.fromkeys(name for name, _ in named))[:_MOST_PAIRS]
    metrics = list(dict.fromkeys(row.metric for _, row in named))
    traces: list[Trace] = []
    axes, shapes = {}, []
    for number, metric in enumerate(metrics, 1):
        domain = [(number - 1) / len(metrics) + 0.015, number / len(metrics) - 0.015]
        axes[f"xaxis{number}"] = axis(fmt.metric_name(metric), "(× baseline)", domain=domain, nticks=4)
        shapes.append(full_height("line", 1, 1, xref=f"x{number}", line={"color": GREY, "width": 1}))
        traces += [
            _ratio_trace(row, pairs.index(name)) | {"xaxis": f"x{number}"}
            for name, row in named
            if row.metric == metric and name in pairs
        ]
    labels = [label_text(shortened(sides, 70), shortened(case, 70)) for sides, case in pairs]
    ticks = {"tickvals": list(range(len(pairs))), "ticktext": labels, "range": [len(pairs) - 0.5, -0.5]}
    return figure(traces, 105 + 40 * len(pairs), yaxis=ticks, shapes=shapes, showlegend=False, **axes)


def _ratio_trace(row: Comparison, line: int) -> dict[str, Any]:
    assert row.ratio and row.ratio_low and row.ratio_high
    shade = TONE_COLOURS[fmt.OUTCOME_TONES.get(row.outcome, "plain")]
    point = {"x": [row.ratio], "y": [line], "mode": "markers", "marker": {"color": shade, "size": 9}}
    bar = {"array": [row.ratio_high - row.ratio], "arrayminus": [row.ratio - row.ratio_low], "color": shade}
    hover = f"× {row.ratio:.3f} ({row.ratio_low:.3f} to {row.ratio_high:.3f}): {row.outcome}"
    return point | {"error_x": bar, "hoverinfo": "text", "text": [hover]}


def _speed_figure(trials: pd.DataFrame, speed: str, price: str) -> dict[str, Any]:
    """Returns a point for each trial, with its side's colour and its job's shape. Nothing is averaged."""
    jobs, sides = sorted(set(trials["job"])), sorted(trials["side"].cat.categories)
    cases = trials.drop_duplicates("case_id").itertuples()
    hovers = {row.case_id: label_text(*textwrap.wrap(fmt.name_of_case(row), 60)) for row in cases}
    symbols = {job: _SYMBOLS[number % len(_SYMBOLS)] for number, job in enumerate(jobs)}
    speeds, prices, case_ids, trial_ids, job_names = (
        trials[name].to_numpy() for name in (speed, price, "case_id", "trial_id", "job")
    )
    traces = [
        {
            "name": label_text(shortened(str(side), 40)),
            "mode": "markers",
            "x": chart_numbers(speeds[rows]),
            "y": chart_numbers(prices[rows]),
            "text": [hovers[case_id] for case_id in case_ids[rows]],
            "customdata": [Link.to("trial", id=trial_id).url for trial_id in trial_ids[rows]],
            "marker": {
                "color": colour(sides.index(side)),
                "size": 10 if len(trials) < 300 else 5,
                "opacity": 0.75,
                "symbol": [symbols[job] for job in job_names[rows]],
            },
        }
        for side, rows in trials.groupby("side", observed=True).indices.items()
    ]
    names = [
        {"name": label_text(shortened(job, 40)), "mode": "markers", "x": [None], "y": [None]}
        | {"marker": {"color": GREY, "symbol": symbol, "size": 9}}
        for job, symbol in symbols.items()
    ]
    return figure(
        [*traces, *(names if 1 < len(jobs) <= len(_SYMBOLS) else [])],
        380,
        xaxis=_metric_axis(trials, speed),
        yaxis=_metric_axis(trials, price),
        showlegend=len(sides) <= 12,
    )


def _metric_axis(trials: pd.DataFrame, metric: str) -> dict[str, Any]:
    label = fmt.metric_label(metric, trials["throughput_unit"].iloc[0])
    if trials[metric].max() > 30 * trials[metric].min() > 0:
        return axis(f"{label}, log scale", type="log", dtick=1)
    return axis(label, rangemode="tozero")
