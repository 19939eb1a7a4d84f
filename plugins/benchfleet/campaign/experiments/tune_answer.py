"""What a tuning experiment found: a row for each setting that it tried, and the answer in a few lines."""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, geometric_mean, median
from typing import Any

from benchfleet.campaign.experiments.readings import fault_in_words
from benchfleet.campaign.experiments.tune import SPEEDS, Tuning, epoch_stretch, whole_step_s
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.outcome import Conclusion, Reading, TuneOutcome, TuneRow
from benchfleet.schema.speedups import SPEEDUPS
from benchfleet.stats.sequential.tuning import (
    BASELINE,
    COMPILE,
    LEAST_GAIN,
    LEAST_PART,
    SAME_LEARNING,
    Change,
    Setting,
)
from benchfleet.suite.campaign import Campaign
from benchfleet.trial.probe.inside.speedups import BEFORE_THE_LOOP

_LEAST = f"{math.expm1(LEAST_GAIN):.0%}"
_JOULES_PER_KWH = 3.6e6
_NOT_REPAID = "Compiling takes longer than it saves in the whole run"


class TuningAnswer:
    """The answer of a `tune` campaign. `trials` go with `readings`."""

    def __init__(
        self, campaign: Campaign, readings: Sequence[Reading], trials: Sequence[Measurement]
    ) -> None:
        ended = list(readings)
        while ended and ended[-1].fault == "was stopped":  # They would seem to have failed their check.
            ended.pop()
        self._tuning = Tuning(campaign, ended)
        self._search = self._tuning.search
        self._trials = {reading.position: trial for reading, trial in zip(readings, trials, strict=True)}

    def conclude(self, why_ended: str) -> tuple[Conclusion, str, list[dict[str, Any]]]:
        """Returns the conclusion, the summary, and the rows: the recommended one, then the best first.

        An empty line in the summary starts the lines to paste.
        """
        search = self._search
        rows = {one: self._row(one) for one in (*search.runs, *search.verdicts) if one != BASELINE}
        ordered = sorted(rows.values(), key=lambda row: (row.outcome != "recommended", -(row.ratio or 0)))
        conclusion, title = self._headline(rows, why_ended)
        lines, winner = [title], search.recommended
        if winner:
            lines += [*self._parts(winner), *self._before_and_after(winner)]
        lines += dict.fromkeys(self._set_apart(rows))
        if search.ran_out_of_time and not self._tuning.needed:
            lines.append("The time budget cut the search short, so a larger one may find more.")
            lines += self._untried(winner or BASELINE)
            if winner and (best := search.ranked()[0]) != winner:
                lines.append(f"Not confirmed: {rows[best].changes}. {rows[best].reason}.")
        if winner:
            lines += ["", *self._lines_to_paste(winner)]
        return conclusion, "\n".join(lines), [row.model_dump() for row in ordered]

    def _headline(self, rows: dict[Setting, TuneRow], why_ended: str) -> tuple[Conclusion, str]:
        tuning, search = self._tuning, self._search
        if winner := search.recommended:
            row = rows[winner]
            return (
                "recommended",
                f"Recommended: {row.changes}. {row.reason}, and its learning is {row.learning}.",
            )
        if tuning.needed:
            best = search.ranked()[0] if search.gain(BASELINE) is not None else BASELINE
            so_far = f" The best so far is {rows[best].changes}, at {rows[best].ratio:.2f}×." if best else ""
            return "undecided", f"Nothing is confirmed yet, as {why_ended}.{so_far}"
        if search.gain(BASELINE) is None:
            return "undecided", f"Can't tune it: as it is, the job {self._why_no_gain(BASELINE)}."
        if unsure := [
            row for one, row in rows.items() if one in search.pairs and row.outcome == "unconfirmed"
        ]:
            return "undecided", f"Can't tell whether {unsure[0].changes} gains. {unsure[0].reason}."
        if not rows and search.ran_out_of_time:
            return "undecided", "Nothing was tried, as one run of the job takes most of the time budget."
        if not rows:
            return "no_gain", "Nothing to try: no speed-up would change this job. Give values to `--vary`."
        proviso = " and to learn the same" * bool(search.left_out - {COMPILE})
        return (
            "no_gain",
            f"Nothing is recommended: no setting is shown to gain {_LEAST}{proviso}, of {len(rows)} tried.",
        )

    def _untried(self, setting: Setting) -> Iterator[str]:
        """Yields a line with the speed-ups that a setting's diagnosis suggests and that no trial had."""
        tried = {change.name for other in self._search.runs for change in other}
        runs = self._search.runs[setting]
        suggested = {name for run in runs for name in run.suggested}
        if runs[-1].mostly_waits:  # No budget would have it compiled.
            suggested.discard(COMPILE.name)
        if names := [name for name in SPEEDUPS if name in suggested - tried]:
            yield f"Not tried in that time, though its diagnosis suggests it: {', '.join(names)}."

    def _row(self, setting: Setting) -> TuneRow:
        search, comparison = self._search, self._tuning.comparisons.get(setting)
        gains = search.confirmed_gains(setting)
        gain = fmean(gains) if gains else search.gain(setting)
        low, high = search.interval(setting) or (None, None)
        ratio, ratio_low, ratio_high = (None if one is None else math.exp(one) for one in (gain, low, high))
        evidence = f"{ratio_low:.2f} to {ratio_high:.2f} " if ratio_low and ratio_high else ""
        evidence += f"in {len(gains)} fresh pairs" if gains else "before any confirmation"
        both = (*self._tuning.timed(BASELINE), *self._tuning.timed(setting))
        if self._tuning.metric.name in SPEEDS and any(reading.epoch_start_s for reading in both):
            evidence += ", with the starts of epochs"
        outcome, reason = self._outcome(setting, gain, f"{self._times(ratio or 1)} ({evidence})")
        return TuneRow(
            changes=",".join(map(str, self._in_order(setting))),
            ratio=ratio,
            ratio_low=ratio_low,
            ratio_high=ratio_high,
            learning=comparison.verdict if comparison else None,
            outcome=outcome,
            reason=reason,
        )

    def _outcome(self, setting: Setting, gain: float | None, gains: str) -> tuple[TuneOutcome, str]:
        tuning, search = self._tuning, self._search
        if setting == search.recommended:
            return "recommended", gains
        if setting in tuning.other_work:
            return "other work", f"It changes the work a step: {tuning.other_work[setting]}"
        if (comparison := tuning.comparisons.get(setting)) and comparison.verdict not in SAME_LEARNING:
            verb = "differs" if comparison.verdict == "differs" else "can't be judged"
            return "rejected", f"Its learning {verb}: {comparison.reason}".rstrip(".")
        if setting not in search.runs:
            return "passed over", "Only its learning was checked"
        if gain is None or search.has_failed(setting):
            return "failed", f"It {self._why_no_gain(setting)}"
        if gain < LEAST_GAIN:
            return "no gain", gains
        if left_out := self._in_order(setting & search.left_out):
            if any(left_out[0] in one and self._is_rejected(one) for one in search.verdicts):
                return "rejected", f"It has {left_out[0]}, which is not shown to learn the same"
            return "passed over", _NOT_REPAID if self._compiling_gains() else "Compiling adds nothing"
        if (winner := search.recommended) is None or setting in search.pairs:
            return "unconfirmed", gains
        if search.ranked().index(setting) < search.ranked().index(winner):
            return "unconfirmed", f"{gains}, for which the time budget was too short"
        if gain >= (search.gain(winner) or 0) - LEAST_PART:
            return "passed over", "The recommended setting gains about as much"
        return "passed over", "The recommended setting gains more"

    def _is_rejected(self, setting: Setting) -> bool:
        return self._search.verdicts[setting] not in SAME_LEARNING

    def _compiling_gains(self) -> bool:
        """Returns whether compiling makes a step better, leaving aside the time that compiling takes."""
        part = self._search.part(COMPILE, self._search.ranked()[0])
        return bool(part and part[0] > LEAST_PART)

    def _has_diverged(self, setting: Setting) -> bool:
        return any(reading.fault == "diverges" for reading in self._tuning.timed(setting))

    def _why_no_gain(self, setting: Setting) -> str:
        if failed := [reading for reading in self._tuning.timed(setting) if reading.job_failed]:
            return fault_in_words(failed)
        why = self._tuning.why_unusable.get(setting)
        last = self._trials[self._tuning.timed(setting)[-1].position]
        why_null = last.unmeasured.get(self._tuning.metric.name) if last.verdict == "trusted" else None
        return f"gives no usable trial ({': '.join(filter(None, (why, why_null))).rstrip('.')})"

    def _times(self, ratio: float) -> str:
        metric = self._tuning.metric.name
        return f"It is {ratio:.2f}× as " + ("fast" if metric in SPEEDS else f"good in {metric}")

    def _in_order(self, setting: Setting) -> list[Change]:
        names = [*SPEEDUPS, *(name for name, _ in self._tuning.plan.values)]
        return sorted(setting, key=lambda change: names.index(change.name))

    def _parts(self, winner: Setting) -> Iterator[str]:
        """Yields what each change adds, where there are several: the ratio of runs with and without it."""
        search = self._search
        found = {change: search.part(change, winner) for change in self._in_order(winner)}
        # A part that was measured beside other changes says little, since they may do the same job.
        alone = {change: part[0] for change, part in found.items() if part and self._is_like(part[1], winner)}
        rest, parts = winner.difference(alone), {}
        groups = (
            one for one in search.runs if rest and rest <= one < winner and search.gain(one) is not None
        )
        if group := min(groups, key=len, default=BASELINE):
            rest, parts = BASELINE, {" with ".join(map(str, self._in_order(group))): search.gain(group) or 0}
        parts |= {str(change): part for change, part in alone.items() if change not in group}
        if parts and len(winner) > 1:
            each = (f"{name} {math.exp(part):.2f}×" for name, part in parts.items())
            yield f"What each adds: {', '.join(each)}."
        if rest and len(winner) > 1:
            yield f"Not measured apart: {', '.join(map(str, self._in_order(rest)))}."

    def _is_like(self, setting: Setting, winner: Setting) -> bool:
        return setting <= winner and setting not in self._tuning.other_work

    def _before_and_after(self, winner: Setting) -> Iterator[str]:
        """Yields a step's time and energy in the confirmation, and those of the user's whole run."""
        plan = self._tuning.plan
        baselines, winners = zip(*self._tuning.paired[winner], strict=True)
        before, after = self._step_figures(BASELINE, baselines), self._step_figures(winner, winners)
        if not (before and after):
            return

        def moves(*figures: tuple[str, str]) -> str:
            known = [(key, style) for key, style in figures if key in before and key in after]
            return ", ".join(
                " → ".join(style.format(_digits(side[key])) for side in (before, after))
                for key, style in known
            )

        step = moves(("ms", "{} ms"), ("j", "{} J"))
        yield f"A step: {step}{' on the GPUs' if 'j' in before and 'j' in after else ''}."
        if cost := moves(("usd_per_million_tokens", "${}")):
            yield f"A million tokens: {cost}."
        length = (
            f"{plan.total_tokens:,.0f} tokens" if plan.total_tokens else f"{plan.total_steps or 0:,.0f} steps"
        )
        if whole := moves(("hours", "{} h"), ("kwh", "{} kWh"), ("usd", "${}")):
            compile_s = self._cold_compile_s(winner)
            yield f"{length}: {whole}" + f", with {compile_s:.0f} s of compiling" * (compile_s >= 1) + "."
        elif plan.total_tokens:
            yield "The job's tokens are not known, so give --total-steps for the whole run."

    def _step_figures(self, setting: Setting, readings: Sequence[Reading]) -> dict[str, float]:
        """Returns the known figures of a setting's usual step in these trials, and of the whole run."""
        trials = [self._trials[reading.position] for reading in readings]
        if not (steps_s := list(filter(None, map(whole_step_s, readings)))):
            return {}

        def usual(name: str) -> float | None:
            values = [value for trial in trials if (value := getattr(trial, name)) is not None]
            return median(values) if values else None

        step_s, step_j = geometric_mean(steps_s), usual("gpu_energy_per_step_j")
        if step_usd := usual("cost_per_step_usd"):
            step_usd *= median(map(epoch_stretch, readings))
        if price := self._tuning.plan.price_usd_per_hour:  # It may have been given since the trials ran.
            step_usd = price * (trials[0].node_count or 1) * step_s / 3600
        tokens = usual("tokens_per_step")
        figures = {"ms": 1000 * step_s, "j": step_j}
        figures["usd_per_million_tokens"] = step_usd and tokens and 1e6 * step_usd / tokens
        if steps := self._tuning.whole_run_steps(readings[0]):
            compile_s = self._cold_compile_s(setting)
            whole_s, idle_w = compile_s + steps * step_s, usual("gpu_idle_power_w") or 0
            figures["hours"] = whole_s / 3600
            idle_s = compile_s + steps * median(reading.epoch_start_s for reading in readings)
            figures["kwh"] = step_j and (steps * step_j + idle_s * idle_w) / _JOULES_PER_KWH
            figures["usd"] = step_usd and step_usd * whole_s / step_s
        return {name: value for name, value in figures.items() if value}

    def _cold_compile_s(self, setting: Setting) -> float:
        """Returns the longest compiling of any setting that compiles as this one does.

        Later trials find their graph, or most of it, in the compiler's cache.
        """
        alike = (runs for other, runs in self._search.runs.items() if COMPILE not in other ^ setting)
        return max(run.compile_s for runs in alike for run in runs)

    def _set_apart(self, rows: dict[Setting, TuneRow]) -> Iterator[str]:
        """Yields a line for each change that is left out: as unsafe, for its learning, or for its work."""
        search = self._search
        for reading in self._tuning.timed(BASELINE):
            unsafe = (one for one in self._trials[reading.position].speedups if one.state == "unsafe")
            yield from (f"Not tried: {speedup.name}. {speedup.reason}" for speedup in unsafe)
        for change in self._in_order(frozenset(search.left_out)):
            checked = (one for one in search.verdicts if change in one and self._is_rejected(one))
            blamed = min(checked, key=len, default=None)
            if blamed:
                yield f"Not recommended: {rows[blamed].changes}. {rows[blamed].reason}."
            elif self._compiling_gains():
                yield f"Not recommended: {change}. {_NOT_REPAID}."
        if diverged := [one for one in search.runs if one != BASELINE and self._has_diverged(one)]:
            fewest = rows[min(diverged, key=len)]
            yield f"Not recommended: {fewest.changes}. {fewest.reason}."
        offers = {}
        for setting, difference in self._tuning.other_work.items():
            for change in setting - (search.recommended or BASELINE):
                part = search.part(change, setting)
                if change.value is not None and part and part[1] - {change} not in self._tuning.other_work:
                    offers[change] = part[0], difference
        for name in dict.fromkeys(change.name for change in sorted(offers)):
            best = max((change for change in offers if change.name == name), key=offers.__getitem__)
            if (gain := offers[best][0]) >= LEAST_GAIN:
                yield (
                    f"Offered apart: {best} adds {math.exp(gain):.2f}×, unconfirmed. "
                    f"It changes the work a step, and so what is learned: {offers[best][1]}."
                )

    def _lines_to_paste(self, winner: Setting) -> Iterator[str]:
        usable = next(reading for reading in self._tuning.timed(winner) if not reading.why_unusable)
        speedups = self._trials[usable.position].speedups
        applied = (one for one in speedups if one.state == "applied" and Change(one.name) in winner)
        yield from _under_one_heading(line for speedup in applied for line in speedup.lines)
        if values := [str(change) for change in self._in_order(winner) if change.value is not None]:
            yield f"# Run it with {', '.join(values)}."


def _under_one_heading(lines: Iterable[str]) -> list[str]:
    """Returns the lines to paste, with all that go before the training loop together at the end."""
    elsewhere, before_the_loop = list[str](), list[str]()
    place = elsewhere
    for line in lines:
        if line.startswith("#"):
            place = before_the_loop if line == BEFORE_THE_LOOP else elsewhere
        if line != BEFORE_THE_LOOP:
            place.append(line)
    return [*elsewhere, BEFORE_THE_LOOP, *before_the_loop] if before_the_loop else elsewhere


def _digits(value: float) -> str:
    """Returns a number to three digits, or all that it has before the point, with no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"
