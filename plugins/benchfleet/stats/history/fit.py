"""The fit of a history: the nights on which its level steps, its noise, and the offsets of a pool's nodes.

Cuts are proposed generously by binary segmentation, and then the weakest is dropped until all that remain
stand out from the noise. Proposing first matters: a step that is not yet cut looks like noise, and hides the
others. A pool's fit is pruned in the same way as a host's, but needs matrices and costs far more.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple, TypeVar, cast

import numpy as np
from scipy.special import stdtrit

from benchfleet.stats.groups import Floats, Groups, Ints, by_length
from benchfleet.stats.history.levels import (
    LASTING_NIGHTS,
    LEAST_NOISE,
    SPIKE_SIGMAS,
    night_noises,
    robust_sigma,
    without_spikes,
)


class Bar(NamedTuple):
    """What a move must clear: how seldom noise alone may reach it, and its least size in levels."""

    chance: float
    least_move: float = 0.0


# The bars for a lasting step. Their chance is that of a false step anywhere in one history.
TO_LIST = Bar(0.01)
TO_CALL_SICK = Bar(0.001)  # A fleet gives chance many tries.
TO_ALERT = Bar(0.0002)  # So does analysing every night.
# The bars for the latest nights. Their chance is for one look, in one direction.
TO_PASS = Bar(0.05)  # A gate passes only if the nights are this surely within its threshold.
TO_RERUN = Bar(0.02)  # A false rerun only costs time.
TO_DOUBT = Bar(0.003)  # A move past this keeps a gate from passing, or a regression from being undone.
TO_REOPEN = Bar(0.003, math.log(1.05))  # An accepted regression has grown since.
TO_ALERT_AT_ONCE = Bar(5e-6, math.log(1.05))  # Real noise has longer tails than a short history shows.
# The only bar for a repeatable metric, whose every step alerts and fails a gate. No option changes its size.
TO_MOVE_IF_REPEATABLE = Bar(5e-6, 0.01)

_PROPOSAL_SIGMAS = 4.0
_EXCURSION_NIGHTS = np.array([3, 4, 5, 7, 10, 14, 20, 30, 45])[:, None]
# This is what a cut is worth when it is placed up to two nights out.
_NEAR_MISS_WORTH = np.array([0.9, 0.95, 1, 0.95, 0.9])
# A short history understates how much its noise wanders. So at least this correlation between nights is
# assumed, with the weight of this many nights.
_ASSUMED_CORRELATION, _ASSUMED_NIGHTS = 0.5, 60
# A few nights can't say how far nodes differ, nor how noisy a node is. These stand in, with the weight of a
# few observations. They also keep a move from one node to another from being taken for a step.
ASSUMED_SPREAD, ASSUMED_NOISE, ASSUMED_WEIGHT = 0.03, 0.005, 3
_VARIANCE_RATIOS = np.logspace(-2, 7, 46)
_POOL_PROPOSAL_ROUNDS = 2
_MOST_SPIKE_SHARE = 0.1


class Evidence(NamedTuple):
    """The size of each step of one history, and the variance and degrees of freedom of that size."""

    sizes: Floats
    variances: Floats
    freedoms: Floats | int
    nights: int

    def strengths(self, bar: Bar, least_step: float = 0.0) -> Floats:
        """Returns each step's size over the size that it needs, by a t-test."""
        # Any night could have been the step, so the chance is shared between them (Bonferroni's correction).
        sigmas = -stdtrit(self.freedoms, bar.chance / (2 * self.nights))
        strengths: Floats = self.sizes / np.maximum(sigmas * np.sqrt(self.variances), least_step)
        return strengths


@dataclass(frozen=True, eq=False)
class HostFit:
    """One machine's levels without spikes, as a constant between each two `cuts`, plus noise.

    A cut is the first night of a new level.
    """

    levels: Floats
    trial_variances: Floats
    noise: float
    cuts: list[int]

    def with_cuts(self, cuts: Sequence[int]) -> "HostFit":
        """Returns the fit with these cuts, each moved to its likeliest night between its neighbours."""
        edges = [0, *cuts, len(self.levels)]
        for index in range(1, len(edges) - 1):
            start, end = edges[index - 1], edges[index + 1]
            gains = _step_gains(_centred_sums(self.levels[start:end]))
            edges[index] = start + _likeliest_cut(gains, self.noise)
        return replace(self, cuts=edges[1:-1])

    @cached_property
    def evidence(self) -> Evidence:
        """The evidence for each cut."""
        return _evidence(self.levels, self.trial_variances, self.cuts)


@dataclass(frozen=True, eq=False)
class PoolNights:
    """A pool's nightly levels, and the ways in which the unknown offsets of its nodes can move them."""

    levels: Floats
    trial_variances: Floats
    directions: Floats
    """Those ways, as orthonormal columns with a row for each night."""
    sizes: Floats
    """The variance along each, as a multiple of the variance between nodes."""


class PoolFit:
    """A pool's levels as a constant between each two `cuts`, plus the offsets of its nodes, plus noise.

    This is a linear mixed model with the offsets as random effects: a node that is seen on both sides of a
    cut says the most about the step there, and one that is seen once still counts. `ratio` is the variance
    between nodes over that of the noise. Unless it is given, it is the likeliest.
    """

    def __init__(
        self, nights: PoolNights, cuts: Sequence[int], spikes: Sequence[int], ratio: float | None = None
    ) -> None:
        self.nights, self.cuts, self.spikes = nights, list(cuts), list(spikes)
        numbers, count = np.arange(len(nights.levels)), len(cuts) + 1
        self._segments = np.eye(count)[np.searchsorted(self.cuts, numbers, side="right")]
        # A spike has a column of its own, which takes its night out of the fit.
        design = np.hstack((self._segments, numbers[:, None] == np.array(spikes)))
        centred = nights.levels - nights.levels.mean()
        ratios = _VARIANCE_RATIOS if ratio is None else np.array([ratio])
        self._ratio, self._variance, information = _reml(
            nights, np.column_stack((design, centred)), count, ratios
        )
        self._of_offsets = nights.directions * np.sqrt(1 - 1 / (1 + self._ratio * nights.sizes))
        net_design = design - self._of_offsets @ (self._of_offsets.T @ design)
        covariance = np.linalg.inv(information)
        effects = covariance @ (net_design.T @ centred)
        self.fitted: Floats = nights.levels.mean() + self._segments @ effects[:count]
        self._spike_sizes, self._covariance = effects[count:], covariance[:count, :count]
        # Times its own transpose, this is the hat matrix: it gives what the offsets and the design explain.
        of_design = np.linalg.solve(np.linalg.cholesky(information), net_design.T).T
        self._explained = np.hstack((self._of_offsets, of_design))
        self._residuals: Floats = centred - self._explained @ (self._explained.T @ centred)
        self._residuals[self.spikes] = 0
        # This is the share of each night's noise that stays in its residual.
        self._freedoms: Floats = np.maximum(1 - (self._explained**2).sum(axis=1), 1e-9)

    @classmethod
    def of(cls, nights: PoolNights) -> "PoolFit":
        """Returns the fit with the cuts that clear `TO_LIST`.

        Offsets that were estimated first would swallow part of a step, and a step that was sought first would
        drown in them. So they are fitted anew whenever a cut moves.
        """
        levels = without_spikes(nights.levels, Groups.sized([len(nights.levels)]))
        # Starting without cuts, a node that was first used after a step would take it all for its offset.
        fit = cls(nights, _with_proposed(levels, []), np.flatnonzero(levels != nights.levels).tolist())
        # Each cut makes the offsets more exact, which can bring out further cuts and spikes.
        for _ in range(_POOL_PROPOSAL_ROUNDS):
            earlier = fit
            fit = fit.with_cuts(_with_proposed(fit.fitted + fit._residuals, fit.cuts))._with_more_spikes()
            if (fit.cuts, fit.spikes) == (earlier.cuts, earlier.spikes):
                break
        return pruned(fit, TO_LIST)

    def with_cuts(self, cuts: Sequence[int]) -> "PoolFit":
        """Returns the fit with these cuts, each moved to its likeliest night between its neighbours."""
        nights, cuts = self.nights, list(cuts)
        fit = self._recut(cuts)
        for index in range(len(cuts)):
            start, _, end = [0, *cuts, len(nights.levels)][index : index + 3]
            # The ratio is kept, because without its cut the step would count as noise.
            without = PoolFit(nights, cuts[:index] + cuts[index + 1 :], fit.spikes, fit._ratio)
            gains = without._gains()[start + LASTING_NIGHTS - 1 : end - LASTING_NIGHTS]
            cuts[index] = start + _likeliest_cut(gains, fit._variance**0.5)
        return fit._recut(cuts)._with_spikes_on_their_side()

    @cached_property
    def evidence(self) -> Evidence:
        """Each step's size and variance, with the uncertainty of the nodes' offsets added."""
        lengths, variances = self._segments.sum(axis=0), self.step_variances()
        from_noise, most_freedom = self._variance * (1 / lengths[1:] + 1 / lengths[:-1]), (lengths - 1).sum()
        # Offsets use up nights that would have told of the noise. That matters as far as the noise does.
        freedoms = (self._freedoms.sum() + ASSUMED_WEIGHT) * (variances / from_noise) ** 2
        # They also soak up some of the noise, which this gives back.
        scale = np.sqrt(self._variance * most_freedom / max(self._residuals @ self._residuals, 1e-12))
        plain = _evidence(self.fitted + scale * self._residuals, self.nights.trial_variances, self.cuts)
        return plain._replace(
            variances=plain.variances + (variances - from_noise), freedoms=np.minimum(freedoms, most_freedom)
        )

    def step_variances(self) -> Floats:
        """Returns the variance of the step at each cut, if the nights' noise is independent."""
        steps = np.diff(np.eye(len(self.cuts) + 1), axis=0)
        return self._variance * np.diag(steps @ self._covariance @ steps.T)

    def offset_errors(self) -> Floats:
        """Returns the standard error of each night's offset, as the other nights give it."""
        leverages = (self._of_offsets**2).sum(axis=1)
        errors: Floats = np.sqrt(self._variance * leverages / (1 - leverages))
        return errors

    def levels_without_offsets(self) -> tuple[Floats, Floats]:
        """Returns the levels of the pool's average node, first without spikes and then with them.

        A night's offset comes from the other nights alone, or a new node would explain away whatever it met.
        """
        surprises, segments = self._residuals / self._freedoms, self._segments
        levels = self.fitted + surprises - segments @ (segments.T @ surprises / segments.sum(axis=0))
        with_spikes = levels.copy()
        with_spikes[self.spikes] = self.fitted[self.spikes] + self._spike_sizes
        return levels, with_spikes

    def _recut(self, cuts: list[int]) -> "PoolFit":
        return self if cuts == self.cuts else PoolFit(self.nights, cuts, self.spikes)

    def _with_spikes_on_their_side(self) -> "PoolFit":
        """Moves each cut past any spikes beside it that are nearer to the level on its other side.

        A spike's night is out of the fit, so the squared error is the same on whichever side it lies.
        """
        levels = dict(zip(self.spikes, self.fitted[self.spikes] + self._spike_sizes, strict=True))
        edges = [0, *self.cuts, len(self.fitted)]
        for index, cut in enumerate(self.cuts, 1):
            before, after = self.fitted[cut - 1 : cut + 1]
            is_later = {night: abs(level - after) < abs(level - before) for night, level in levels.items()}
            while is_later.get(cut - 1, False) and cut - edges[index - 1] > LASTING_NIGHTS:
                cut -= 1
            while not is_later.get(cut, True) and edges[index + 1] - cut > LASTING_NIGHTS:
                cut += 1
            edges[index] = cut
        return self._recut(edges[1:-1])

    def _gains(self) -> Floats:
        """Returns the squared error that one more cut would remove, after each night."""
        explained = (np.cumsum(self._explained, axis=0) ** 2).sum(axis=1)
        information = np.arange(1, len(self.fitted) + 1) - explained
        gains: Floats = np.cumsum(self._residuals) ** 2 / np.maximum(information, 1e-6)
        return gains

    def _with_more_spikes(self) -> "PoolFit":
        """Adds the spikes that stand out only once their nodes are allowed for."""
        fit, least_noise = self, float(self.nights.trial_variances.mean()) ** 0.5
        while len(fit.spikes) < _MOST_SPIKE_SHARE * len(fit.fitted):
            distances = np.abs(fit._residuals) / np.sqrt(fit._freedoms)
            if distances.max() <= SPIKE_SIGMAS * max(robust_sigma(distances), least_noise):
                break
            fit = PoolFit(fit.nights, fit.cuts, [*fit.spikes, int(distances.argmax())])
        return fit


Fit = TypeVar("Fit", bound=HostFit | PoolFit)


def host_fits(levels: Floats, trial_variances: Floats, histories: Groups) -> list[HostFit]:
    """Returns each history's fit with all the cuts that are proposed for it. `levels` have no spikes."""
    noises = night_noises(levels, histories)
    fits = [
        HostFit(levels[nights], trial_variances[nights], noise, [])
        for nights, noise in zip(histories.slices, noises.tolist(), strict=True)
    ]
    cuts = _proposed(levels, histories, noises)
    numbers = histories.lasts.searchsorted(cuts)
    for number, cut in zip(numbers.tolist(), (cuts - histories.firsts[numbers]).tolist(), strict=True):
        fits[number].cuts.append(cut)
    return [fit.with_cuts(fit.cuts) if fit.cuts else fit for fit in fits]


def pruned(fit: Fit, bar: Bar, least_step: float = 0.0) -> Fit:
    """Returns the fit without its weakest cuts, so that every step clears the bar and `least_step`."""
    while fit.cuts and (strengths := fit.evidence.strengths(bar, least_step)).min() < 1:
        fit = cast(Fit, fit.with_cuts(np.delete(fit.cuts, strengths.argmin()).tolist()))
    return fit


def cuts_past(fit: HostFit | PoolFit, bar: Bar) -> list[int]:
    """Returns those of the fit's cuts that clear a higher bar too."""
    return list(compress(fit.cuts, fit.evidence.strengths(bar) >= 1)) if fit.cuts else []


def _with_proposed(levels: Floats, cuts: Sequence[int]) -> list[int]:
    """Returns one history's cuts, and those that are proposed between them."""
    parts = Groups.sized(np.diff([0, *cuts, len(levels)]))
    noises = night_noises(levels, Groups.sized([len(levels)])).repeat(len(parts.counts))
    return sorted([*cuts, *_proposed(levels, parts, noises).tolist()])


def _proposed(levels: Floats, stretches: Groups, noises: Floats) -> Ints:
    """Cuts each stretch at its best step, or around its best excursion, and goes on in each part."""
    starts, counts, proposed = stretches.firsts, stretches.counts, [np.zeros(0, np.int64)]
    while len(long := np.flatnonzero(counts >= 2 * LASTING_NIGHTS)):
        starts, counts, noises = starts[long], counts[long], noises[long]
        gains, cuts = np.zeros(len(long)), np.zeros((len(long), 2), np.int64)
        for alike, positions in by_length(starts, counts):
            gains[alike], cuts[alike] = _best_cuts(levels[positions], noises[alike])
        chosen = np.flatnonzero(gains >= (_PROPOSAL_SIGMAS * noises) ** 2)
        edges = starts[chosen, None] + np.column_stack((0 * chosen, cuts[chosen], counts[chosen]))
        proposed.append(edges[:, 1:3].ravel())
        starts, counts, noises = edges[:, :3].ravel(), np.diff(edges).ravel(), noises[chosen].repeat(3)
    return np.unique(np.concatenate(proposed))


def _best_cuts(levels: Floats, noises: Floats) -> tuple[Floats, Ints]:
    """Returns for each row the squared error that two cuts remove, and the cuts. A step's are both alike."""
    count, sums = levels.shape[1], _centred_sums(levels)
    of_steps = _step_gains(sums)
    gains, cuts = of_steps.max(1), (LASTING_NIGHTS + of_steps.argmax(1))[:, None].repeat(2, 1)
    if count < 3 * LASTING_NIGHTS:
        return gains, cuts
    widths = _EXCURSION_NIGHTS[_EXCURSION_NIGHTS[:, 0] <= count - 2 * LASTING_NIGHTS]
    firsts = np.arange(LASTING_NIGHTS, count - 2 * LASTING_NIGHTS + 1)
    ends = np.minimum(firsts + widths, count - LASTING_NIGHTS)
    of_excursions = sums.take(ends, axis=1) - sums[:, None, firsts[0] : firsts[-1] + 1]
    of_excursions *= of_excursions
    of_excursions *= count / ((ends - firsts) * (count - ends + firsts))
    rows, columns = np.divmod(of_excursions.reshape(len(levels), -1).argmax(1), len(firsts))
    # Two cuts must explain clearly more than one.
    best = of_excursions[np.arange(len(levels)), rows, columns] - 4 * noises**2
    excursions = np.column_stack((firsts[columns], ends[rows, columns]))
    return np.maximum(best, gains), np.where((best > gains)[:, None], excursions, cuts)


def _centred_sums(levels: Floats) -> Floats:
    """Returns the cumulative sums of deviations from the mean (CUSUM) along the last axis, from 0."""
    sums = np.zeros((*levels.shape[:-1], levels.shape[-1] + 1))
    (levels - levels.sum(-1, keepdims=True) / levels.shape[-1]).cumsum(-1, out=sums[..., 1:])
    return sums


def _step_gains(sums: Floats) -> Floats:
    """Returns the squared error that a cut would remove, for each cut that leaves both sides lasting."""
    count = sums.shape[-1] - 1
    before = np.arange(LASTING_NIGHTS, count - LASTING_NIGHTS + 1)
    gains: Floats = sums[..., LASTING_NIGHTS:-LASTING_NIGHTS] ** 2 * count / (before * (count - before))
    return gains


def _likeliest_cut(step_gains: Floats, noise: float) -> int:
    """Returns the night that is most likely to be within two of the step."""
    odds = np.exp((step_gains - step_gains.max()) / (2 * noise**2))
    return LASTING_NIGHTS + int(np.convolve(odds, _NEAR_MISS_WORTH)[2:-2].argmax())


class NightNoise(NamedTuple):
    """The noise of a history's levels that is not from its trials, which wanders as an AR(1) process does."""

    variance: float
    correlation: float
    freedom: int

    @classmethod
    def of(cls, levels: Floats, trial_variances: Floats, cuts: list[int]) -> "NightNoise":
        """Returns the noise of these levels around their means between the cuts."""
        lengths = np.diff([0, *cuts, len(levels)])
        residuals = levels - (np.add.reduceat(levels, [0, *cuts]) / lengths).repeat(lengths)
        freedom = len(levels) - len(lengths)
        variance = max(float(residuals @ residuals) / freedom, LEAST_NOISE**2)
        # Noise between trials is new every night. Only the rest can wander.
        wandering = max(variance - float(trial_variances.sum()) / len(levels), variance / 2)
        # Each fitted level soaks up some of the wander, which the second term gives back.
        covariance = float(residuals[1:] @ residuals[:-1]) / freedom + 2 * variance * len(lengths) / len(
            levels
        )
        excess = max(covariance / wandering - _ASSUMED_CORRELATION, 0)
        correlation = min(_ASSUMED_CORRELATION + excess * len(levels) / (len(levels) + _ASSUMED_NIGHTS), 0.9)
        return cls(wandering, correlation, freedom)

    def of_means(self, nights: Floats | Ints) -> Floats:
        """Returns the variance of a mean of so many nights in a row."""
        # The variance of a long mean grows this many times when each night is correlated with the last.
        inflation = (1 + (correlation := self.correlation)) / (1 - correlation)
        inflations = inflation - 2 * correlation * (1 - correlation**nights) / (
            nights * (1 - correlation) ** 2
        )
        return self.variance * inflations / nights


def _evidence(levels: Floats, trial_variances: Floats, cuts: list[int]) -> Evidence:
    """Returns the evidence for each cut, allowing for noise that wanders."""
    edges, noise = np.array([0, *cuts, len(levels)]), NightNoise.of(levels, trial_variances, cuts)
    starts, lengths = edges[:-1], edges[1:] - edges[:-1]
    means, of_trials = np.add.reduceat(levels, starts) / lengths, np.add.reduceat(trial_variances, starts)
    variances = noise.of_means(lengths) + of_trials / lengths**2
    return Evidence(
        np.abs(means[1:] - means[:-1]), variances[1:] + variances[:-1], noise.freedom, len(levels)
    )


def _reml(nights: PoolNights, columns: Floats, segments: int, ratios: Floats) -> tuple[float, float, Floats]:
    """Returns the ratio, the noise's variance and the design's information by restricted maximum likelihood.

    `columns` are those of the `segments`, those of the spikes, and the nights' centred levels.
    """
    along, shares = nights.directions.T @ columns, 1 - 1 / (1 + ratios[:, None] * nights.sizes)
    products = columns.T @ columns - (along.T * shares[:, None, :]) @ along
    information, sums = products[:, :-1, :-1], products[:, :-1, -1:]
    # This keeps the equations solvable where every night of a segment is a spike.
    information += np.diag(1e-9 * (np.arange(columns.shape[1] - 1) >= segments))
    squares = products[:, -1, -1] - (sums * np.linalg.solve(information, sums)).sum(axis=(1, 2))
    squares += ASSUMED_WEIGHT * (ASSUMED_NOISE**2 + ASSUMED_SPREAD**2 / ratios)
    count = len(columns) - information.shape[1] + 2 * ASSUMED_WEIGHT
    variances = np.maximum(squares / count, max(float(nights.trial_variances.mean()), LEAST_NOISE**2))
    costs = count * np.log(variances) + squares / variances + ASSUMED_WEIGHT * np.log(ratios)
    costs += np.log1p(ratios[:, None] * nights.sizes).sum(axis=1) + np.linalg.slogdet(information)[1]
    best = costs.argmin()
    return float(ratios[best]), float(variances[best]), information[best]
