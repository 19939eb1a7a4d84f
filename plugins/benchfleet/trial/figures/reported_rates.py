"""The throughputs, step times, tokens and FLOPs that a job printed itself."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate

from benchfleet.schema.event import Event, PhaseName
from benchfleet.schema.measurement import ThroughputMethod
from benchfleet.trial.figures.phases import MAX_PHASES, WORK_PHASES, Phases, Reporters
from benchfleet.trial.figures.steady_rates import SteadyRates

_MAX_DISTINCT_VALUES = 20_000
_FIRST_ROUNDING_DIGITS = 6
_MEDIANS = ("tokens_per_s", "step_time_s", "flops_per_step", "tokens_per_s_per_gpu", "flops_per_s_per_gpu")
_SHARED = ("tokens_per_s", "flops_per_step")
_PHASE_ORDER: tuple[PhaseName, ...] = ("train", "inference", "setup")
RATE_KEYS = (*_MEDIANS, "tokens", "compute_precision", "peak_flops_per_s")
# Lines that arrive closer together than this were buffered, and their times say nothing.
_SHORTEST_TIMED_S = 0.05


@dataclass(frozen=True)
class Throughput:
    """A throughput, with the method that gave it."""

    value: float
    method: ThroughputMethod
    unit: str | None = None
    outlier_ratio: float | None = None
    caveat: str | None = None
    """What it includes besides training."""


class RateSeries:
    """The median and the highest of a stream of rates, in bounded memory.

    Every value counts, because keeping one in N would lock onto steps that recur. When there are too many
    different values, they are rounded to fewer digits.
    """

    def __init__(self) -> None:
        self.count = 0
        self.units: list[str] = []
        """The first two that were named."""
        self.highest = -math.inf
        self._counts: Counter[float] = Counter()
        self._digits: int | None = None
        self._by_rank: dict[str, RateSeries] = defaultdict(RateSeries)

    def add(self, value: float, unit: str | None = None, rank: str | None = None) -> None:
        """Takes in one value. It has a `rank` if it is only that rank's share."""
        if rank:
            self._by_rank[rank].add(value)
        self.count, self.highest = self.count + 1, max(self.highest, value)
        if unit and unit not in self.units and len(self.units) < 2:
            self.units.append(unit)
        self._counts[self._rounded(value)] += 1
        while len(self._counts) > _MAX_DISTINCT_VALUES:
            self._digits = self._digits - 1 if self._digits else _FIRST_ROUNDING_DIGITS
            finer, self._counts = self._counts, Counter()
            for kept, count in finer.items():
                self._counts[self._rounded(kept)] += count

    @property
    def median(self) -> float:
        """The median of the values so far."""
        values = sorted(self._counts)
        ranks = list(accumulate(self._counts[value] for value in values))
        low, high = (
            next(value for value, rank in zip(values, ranks) if rank > middle)
            for middle in ((self.count - 1) // 2, self.count // 2)
        )
        return low / 2 + high / 2

    @property
    def total(self) -> float:
        """The sum of the ranks' medians, or else the median."""
        return sum(series.median for series in self._by_rank.values()) if self._by_rank else self.median

    def outlier_ratio(self, final: float = 0) -> float | None:
        """Returns the highest value, or `final` if it is higher, over the median. It needs three values.

        Low values are no outliers: a step that compiles or waits for data can be a hundred times slower.
        """
        if self.count < 3 or (median := self.median) <= 0:
            return None
        return min(max(self.highest, final) / median, 1e300)

    def _rounded(self, value: float) -> float:
        return float(f"{value:.{self._digits}g}") if self._digits else value


class _PhaseReports:
    """The reports from one kind of phase."""

    def __init__(self) -> None:
        self.values: dict[str, RateSeries] = defaultdict(RateSeries)
        self.spans_s: list[tuple[float, float]] = []
        self.timed_tokens = 0.0

    def median(self, key: str) -> float | None:
        return self.values[key].total if key in self.values else None


class ReportedRates:
    """The step times, tokens and FLOPs in a job's events, outside warm-up and evaluation."""

    def __init__(self, reporters: Reporters) -> None:
        self._reporters = reporters
        self._work: dict[PhaseName, _PhaseReports] = defaultdict(_PhaseReports)
        self._since_s: float | None = None
        """When the work that the next report tells of began."""
        self._timed_ranks: set[str | None] | None = None
        """The ranks whose next tokens will have taken a known time. None is all of them."""
        self._precision: str | None = None
        self._peak_flops_per_s: float | None = None
        self._flops_by_rank: dict[str | None, float] = {}
        self._why_null: dict[str, str] = {}

    @property
    def counts_tokens(self) -> bool:
        """Whether the job reported counts of tokens over a time that is known."""
        return any(work.timed_tokens for work in self._work.values())

    def add(self, event: Event, phase: PhaseName, starts_phase: bool, at_s: float | None) -> None:
        """Takes in an event, which came in this phase."""
        values = {key: value for key in (*_MEDIANS, "tokens") if (value := _positive(getattr(event, key)))}
        self._why_null |= event.why_null or {}
        if event.supersedes:
            self._work.clear()
        self._precision = event.compute_precision or self._precision
        self._peak_flops_per_s = _positive(event.peak_flops_per_s) or self._peak_flops_per_s
        rank = self._reporters.owner(event)
        if phase != "evaluation" and "flops_per_step" in values:  # A job can state it once, before it trains.
            self._flops_by_rank[rank] = values["flops_per_step"]
        if starts_phase:
            self._timed_ranks = None
            self._since_s = None if values.keys() - {"flops_per_step"} or phase == "setup" else at_s
        if event.resumes:
            self._since_s = None
        if phase in ("warmup", "evaluation") or not values.keys() - {"flops_per_step"}:
            return
        work = self._work[phase if phase in WORK_PHASES else "setup"]
        for key in values.keys() & _MEDIANS:
            work.values[key].add(values[key], rank=rank if key in _SHARED else None)
        since_s = self._since_s
        if event.final or at_s is None:
            return
        self._since_s = at_s = max(at_s, since_s or at_s)
        self._timed_ranks = set() if since_s is None else self._timed_ranks
        if self._timed_ranks is not None and rank not in self._timed_ranks:
            self._timed_ranks.add(rank)
        elif since_s is not None and len(work.spans_s) < MAX_PHASES:
            work.timed_tokens += values.get("tokens", 0)
            continues = work.spans_s and work.spans_s[-1][1] == since_s
            work.spans_s.append((work.spans_s.pop()[0] if continues else since_s, at_s))

    def steady_rates(self, gpu_count: int | None, phases: Phases) -> SteadyRates:
        """Returns the medians of training, or else of inference, or else of reports outside any phase."""
        work = next((self._work[phase] for phase in _PHASE_ORDER if phase in self._work), _PhaseReports())
        spans_s = [] if phases.why_unplaced else work.spans_s
        timed_s = sum(end_s - start_s for start_s, end_s in spans_s)
        step_s = work.median("step_time_s")
        tokens_per_s = (
            _product(work.median("tokens_per_s"), self._reporters.ranks_per_label("tokens_per_s"))
            or _product(work.median("tokens_per_s_per_gpu"), gpu_count)
            or _product(work.timed_tokens, 1 / timed_s if timed_s >= _SHORTEST_TIMED_S else None)
        )
        steps_per_s = 1 / step_s if step_s else None
        flops_per_step = work.median("flops_per_step") or _positive(sum(self._flops_by_rank.values()))
        if self._reporters.work_of == "rank" and len(self._flops_by_rank) < self._reporters.rank_count:
            flops_per_step = _product(
                flops_per_step, self._reporters.rank_count / (len(self._flops_by_rank) or 1)
            )
        flops_per_s = _product(flops_per_step, steps_per_s)
        flops_per_s = flops_per_s or _product(work.median("flops_per_s_per_gpu"), gpu_count)
        return SteadyRates(
            figures={
                "step_time_p50_s": step_s,
                "tokens_per_s": tokens_per_s,
                "flops_per_step": flops_per_step or _product(flops_per_s, step_s),
            },
            why_null=dict(self._why_null),
            steps_per_s=steps_per_s,
            flops_per_s=flops_per_s,
            precision=self._precision,
            peak_flops_per_s=self._peak_flops_per_s,
            spans_s=spans_s,
        )


def _positive(value: float | None) -> float | None:
    return value if value and 0 < value < math.inf else None


def _product(first: float | None, second: float | None) -> float | None:
    return _positive(first * second) if first and second else None
