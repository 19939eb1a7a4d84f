"""Where to cut a sequence of nightly levels into lasting steps, on one machine or on a pool of nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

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

# MERGED cuts:
# Where to cut a sequence of nightly levels into lasting steps.
#
# Cuts are proposed generously, then the weakest is dropped until all that remain stand out from the noise.
# Proposing first matters: a step that is not yet cut looks like noise, and hides the others.

# A short history understates how much its noise wanders. So assume this correlation between nights at
# least, and give the assumption the weight of this many nights.
ASSUMED_CORRELATION = 0.5
ASSUMED_NIGHTS = 60
PROPOSAL_SIGMAS = 4.0
EXCURSION_NIGHTS = np.array([3, 4, 5, 7, 10, 14, 20, 30, 45])[:, None]
# What a placement is worth when it is up to two nights out.
NEAR_MISS_WORTH = np.array([0.9, 0.95, 1, 0.95, 0.9])
FALSE_ALERT_CHANCE = 0.01
# Analysing every night gives chance another try each time, so alerting takes more than listing does.
NIGHTLY_FALSE_ALERT_CHANCE = 0.0002


class Proposal(NamedTuple):
    cuts: list[int]
    noise: float


def proposals(levels: Floats, histories: Groups) -> list[Proposal]:
    """For each history, in levels without spikes."""
    noises = night_noises(levels, histories)
    found = [Proposal([], noise) for noise in noises.tolist()]
    cuts = _proposed(levels, histories, noises)
    owners = histories.lasts.searchsorted(cuts)
    for owner, cut in zip(owners.tolist(), (cuts - histories.firsts[owners]).tolist(), strict=True):
        found[owner].cuts.append(cut)
    return found


def with_proposed(levels: Floats, cuts: Sequence[int]) -> list[int]:
    parts = Groups.sized(np.diff([0, *cuts, len(levels)]))
    noises = night_noises(levels, Groups.sized([len(levels)])).repeat(len(parts.counts))
    return sorted([*cuts, *_proposed(levels, parts, noises).tolist()])


def find_cuts(
    levels: Floats, trial_variances: Floats, proposal: Proposal, least_step: float, false_alert_chance: float
) -> tuple[list[int], list[int]]:
    """The first night of each new level, and those of them that stand out enough to alert on.

    `trial_variances` is how unsure each night's level is from the noise between its trials.
    """
    cuts = proposal.cuts
    while cuts:
        cuts = _place(levels, cuts, proposal.noise)
        evidence = evidence_for(levels, trial_variances, cuts)
        strengths = evidence.strengths(least_step, false_alert_chance)
        if strengths.min() >= 1:
            return cuts, evidence.sure(cuts)
        del cuts[int(strengths.argmin())]
    return [], []


def _proposed(levels: Floats, stretches: Groups, noises: Floats) -> Ints:
    """Cuts each stretch at its best step, or around its best excursion, and goes on in each part."""
    starts, counts, found = stretches.firsts, stretches.counts, [np.zeros(0, np.int64)]
    while len(long := np.flatnonzero(counts >= 2 * LASTING_NIGHTS)):
        starts, counts, noises = starts[long], counts[long], noises[long]
        gains, cuts = np.zeros(len(long)), np.zeros((len(long), 2), np.int64)
        for own, positions in by_length(starts, counts):
            gains[own], cuts[own] = _best_cuts(levels[positions], noises[own])
        chosen = np.flatnonzero(gains >= (PROPOSAL_SIGMAS * noises) ** 2)
        edges = starts[chosen, None] + np.column_stack((0 * chosen, cuts[chosen], counts[chosen]))
        found.append(edges[:, 1:3].ravel())
        starts, counts, noises = edges[:, :3].ravel(), np.diff(edges).ravel(), noises[chosen].repeat(3)
    return np.unique(np.concatenate(found))


def _best_cuts(levels: Floats, noises: Floats) -> tuple[Floats, Ints]:
    """For each row: the gain, and two cuts. Those of a step are both the same."""
    count, sums = levels.shape[1], _centred_sums(levels)
    of_steps = _step_gains(sums)
    gains, cuts = of_steps.max(1), (LASTING_NIGHTS + of_steps.argmax(1))[:, None].repeat(2, 1)
    if count >= 3 * LASTING_NIGHTS:
        widths = EXCURSION_NIGHTS[EXCURSION_NIGHTS[:, 0] <= count - 2 * LASTING_NIGHTS]
        firsts = np.arange(LASTING_NIGHTS, count - 2 * LASTING_NIGHTS + 1)
        ends = np.minimum(firsts + widths, count - LASTING_NIGHTS)
        of_excursions = sums.take(ends, axis=1) - sums[:, None, firsts[0] : firsts[-1] + 1]
        of_excursions *= of_excursions
        of_excursions *= count / ((ends - firsts) * (count - ends + firsts))
        rows, columns = np.divmod(of_excursions.reshape(len(levels), -1).argmax(1), len(firsts))
        # Two cuts must explain clearly more than one.
        best = of_excursions[np.arange(len(levels)), rows, columns] - 4 * noises**2
        cuts = np.where(
            (best > gains)[:, None], np.column_stack((firsts[columns], ends[rows, columns])), cuts
        )
        gains = np.maximum(best, gains)
    return gains, cuts


def _centred_sums(levels: Floats) -> Floats:
    """Along the last axis, from 0."""
    sums = np.zeros((*levels.shape[:-1], levels.shape[-1] + 1))
    (levels - levels.sum(-1, keepdims=True) / levels.shape[-1]).cumsum(-1, out=sums[..., 1:])
    return sums


def _step_gains(sums: Floats) -> Floats:
    """The squared error that a cut would remove, for each cut that leaves both sides lasting."""
    count = sums.shape[-1] - 1
    before = np.arange(LASTING_NIGHTS, count - LASTING_NIGHTS + 1)
    gains: Floats = sums[..., LASTING_NIGHTS:-LASTING_NIGHTS] ** 2 * count / (before * (count - before))
    return gains


def _place(levels: Floats, cuts: list[int], noise: float) -> list[int]:
    """Move each cut to the night most likely to be near the step, given the cuts on either side."""
    edges = [0, *cuts, len(levels)]
    for index in range(1, len(edges) - 1):
        start, end = edges[index - 1], edges[index + 1]
        edges[index] = start + likeliest_cut(_step_gains(_centred_sums(levels[start:end])), noise)
    return edges[1:-1]


def likeliest_cut(gains: Floats, noise: float) -> int:
    """`gains` are of the cuts that leave both sides lasting."""
    odds = np.exp((gains - gains.max()) / (2 * noise**2))
    return LASTING_NIGHTS + int(np.convolve(odds, NEAR_MISS_WORTH)[2:-2].argmax())


class Evidence(NamedTuple):
    """For each step of one history."""

    sizes: Floats
    variances: Floats
    freedoms: Floats | int
    nights: int

    def strengths(self, least_step: float, false_alert_chance: float) -> Floats:
        """Each step's size over the size that it needs."""
        # Any night could have been the step, so the chance is shared between them.
        sigmas = -stdtrit(self.freedoms, false_alert_chance / (2 * self.nights))
        strengths: Floats = self.sizes / np.maximum(sigmas * np.sqrt(self.variances), least_step)
        return strengths

    def sure(self, cuts: list[int]) -> list[int]:
        return list(compress(cuts, (self.strengths(0, NIGHTLY_FALSE_ALERT_CHANCE) >= 1).tolist()))


def evidence_for(levels: Floats, trial_variances: Floats, cuts: list[int]) -> Evidence:
    edges = np.array([0, *cuts, len(levels)])
    starts, lengths = edges[:-1], edges[1:] - edges[:-1]
    means, of_trials = np.add.reduceat(levels, starts) / lengths, np.add.reduceat(trial_variances, starts)
    residuals = levels - means.repeat(lengths)
    freedom = len(levels) - len(starts)
    variance = max(float(residuals @ residuals) / freedom, LEAST_NOISE**2)
    # Noise between trials is new every night. Only the rest can wander.
    wandering = max(variance - float(of_trials.sum()) / len(levels), variance / 2)
    # Each fitted level soaks up some of the wander: give it back.
    covariance = float(residuals[1:] @ residuals[:-1]) / freedom + 2 * variance * len(starts) / len(levels)
    excess = max(covariance / wandering - ASSUMED_CORRELATION, 0)
    correlation = ASSUMED_CORRELATION + excess * len(levels) / (len(levels) + ASSUMED_NIGHTS)
    variances = wandering * _wander(min(correlation, 0.9), lengths) / lengths
    variances += of_trials / lengths**2
    return Evidence(np.abs(means[1:] - means[:-1]), variances[1:] + variances[:-1], freedom, len(levels))


def _wander(correlation: float, nights: Ints) -> Floats:
    """How many times the variance of a mean grows when each night is correlated with the last."""
    lasting = (1 + correlation) / (1 - correlation)
    return lasting - 2 * correlation * (1 - correlation**nights) / (nights * (1 - correlation) ** 2)


# MERGED offset_model:
# A night's level as the level between two cuts, plus the offsets of its nodes, plus noise.
#
# This is least squares with the offsets as random effects: a node that is seen on both sides of a cut says
# the most about the step there, and one that is seen once still counts.

# A few nights can't say how far nodes differ, nor how noisy a node is. These stand in, with the weight of a
# few observations. They also keep a move from one node to another from being taken for a step.
ASSUMED_SPREAD, ASSUMED_NOISE, ASSUMED_WEIGHT = 0.03, 0.005, 3
_RATIOS = np.logspace(-2, 7, 46)


@dataclass(frozen=True, eq=False)
class PoolNights:
    levels: Floats
    trial_variances: Floats
    directions: Floats
    """Orthonormal columns, with a row a night: the ways in which unknown offsets can move the levels."""
    sizes: Floats
    """The variance along each, as a multiple of the variance between nodes."""


class OffsetModel:
    """`ratio` is the variance between nodes over that of the noise. Unless given, it is the likeliest."""

    def __init__(
        self, nights: PoolNights, cuts: Sequence[int], spikes: Sequence[int], ratio: float | None = None
    ) -> None:
        self.nights, self.cuts, self.spikes = nights, list(cuts), list(spikes)
        numbers, count = np.arange(len(nights.levels)), len(cuts) + 1
        self.segments = np.eye(count)[np.searchsorted(self.cuts, numbers, side="right")]
        # A spike has a column of its own, which takes its night out of the fit.
        design = np.hstack((self.segments, numbers[:, None] == np.array(spikes)))
        centred = nights.levels - nights.levels.mean()
        self.ratio, self.variance, information = _likeliest(
            nights, np.column_stack((design, centred)), count, _RATIOS if ratio is None else np.array([ratio])
        )
        self._of_offsets = nights.directions * np.sqrt(1 - 1 / (1 + self.ratio * nights.sizes))
        net_design = design - self._of_offsets @ (self._of_offsets.T @ design)
        covariance = np.linalg.inv(information)
        effects = covariance @ (net_design.T @ centred)
        self.fitted: Floats = nights.levels.mean() + self.segments @ effects[:count]
        self.spike_sizes: Floats = effects[count:]
        self._covariance = covariance[:count, :count]
        # Times its own transpose, this takes the levels to what the offsets and the design explain.
        of_design = np.linalg.solve(np.linalg.cholesky(information), net_design.T).T
        self._explained = np.hstack((self._of_offsets, of_design))
        self.residuals: Floats = centred - self._explained @ (self._explained.T @ centred)
        self.freedoms: Floats = np.maximum(1 - (self._explained**2).sum(axis=1), 1e-9)
        """The share of each night's noise that stays in its residual."""
        self.residuals[self.spikes] = 0

    def gains(self) -> Floats:
        """The squared error that one more cut would remove, after each night."""
        information = np.arange(1, len(self.fitted) + 1) - (np.cumsum(self._explained, axis=0) ** 2).sum(
            axis=1
        )
        gains: Floats = np.cumsum(self.residuals) ** 2 / np.maximum(information, 1e-6)
        return gains

    def step_variances(self) -> Floats:
        steps = np.diff(np.eye(len(self.cuts) + 1), axis=0)
        return self.variance * np.diag(steps @ self._covariance @ steps.T)

    def offset_errors(self) -> Floats:
        """The standard error of each night's offset, as the other nights give it."""
        own_shares = (self._of_offsets**2).sum(axis=1)
        errors: Floats = np.sqrt(self.variance * own_shares / (1 - own_shares))
        return errors


def _likeliest(
    nights: PoolNights, columns: Floats, levels: int, ratios: Floats
) -> tuple[float, float, Floats]:
    """By restricted maximum likelihood: the ratio, the noise's variance, and the design's information.

    `columns` are those of the `levels`, those of the spikes, and the nights' centred levels.
    """
    along, shares = nights.directions.T @ columns, 1 - 1 / (1 + ratios[:, None] * nights.sizes)
    products = columns.T @ columns - (along.T * shares[:, None, :]) @ along
    information, sums = products[:, :-1, :-1], products[:, :-1, -1:]
    # Keeps the equations solvable where every night of a level is a spike.
    information += np.diag(1e-9 * (np.arange(columns.shape[1] - 1) >= levels))
    squares = products[:, -1, -1] - (sums * np.linalg.solve(information, sums)).sum(axis=(1, 2))
    squares += ASSUMED_WEIGHT * (ASSUMED_NOISE**2 + ASSUMED_SPREAD**2 / ratios)
    count = len(columns) - information.shape[1] + 2 * ASSUMED_WEIGHT
    variances = np.maximum(squares / count, max(float(nights.trial_variances.mean()), LEAST_NOISE**2))
    costs = count * np.log(variances) + squares / variances + ASSUMED_WEIGHT * np.log(ratios)
    costs += np.log1p(ratios[:, None] * nights.sizes).sum(axis=1) + np.linalg.slogdet(information)[1]
    best = costs.argmin()
    return float(ratios[best]), float(variances[best]), information[best]


# MERGED pool_cuts:
# Where to cut a pool's nightly levels: as in `cuts`, but with the nodes' offsets fitted anew at each move.
#
# Offsets that were estimated first would swallow part of a step, and a step sought first would drown in them.

_PROPOSAL_ROUNDS = 2
_MOST_SPIKE_SHARE = 0.1


def fitted(nights: PoolNights) -> OffsetModel:
    levels = without_spikes(nights.levels, Groups.sized([len(nights.levels)]))
    # Starting without cuts, a node that was first used after a step would take it all for its offset.
    model = OffsetModel(nights, with_proposed(levels, []), np.flatnonzero(levels != nights.levels).tolist())
    # Each cut makes the offsets more exact, which can bring out further cuts and spikes.
    for _ in range(_PROPOSAL_ROUNDS):
        earlier = model
        model = _with_spikes(_placed(model, with_proposed(model.fitted + model.residuals, model.cuts)))
        if (model.cuts, model.spikes) == (earlier.cuts, earlier.spikes):
            break
    return pruned(model, 0, FALSE_ALERT_CHANCE)


def pruned(model: OffsetModel, least_step: float, false_alert_chance: float) -> OffsetModel:
    while model.cuts and (strengths := _evidence(model).strengths(least_step, false_alert_chance)).min() < 1:
        model = _placed(model, np.delete(model.cuts, strengths.argmin()).tolist())
    return model


def sure_cuts(model: OffsetModel) -> list[int]:
    return _evidence(model).sure(model.cuts) if model.cuts else []


def levels_without_offsets(model: OffsetModel) -> tuple[Floats, Floats]:
    """Without spikes, and with them. The means of the first, between cuts, are the fitted ones.

    A night's offset comes from the other nights alone, or a new node would explain away whatever it met.
    """
    surprises, segments = model.residuals / model.freedoms, model.segments
    levels = model.fitted + surprises - segments @ (segments.T @ surprises / segments.sum(axis=0))
    with_spikes = levels.copy()
    with_spikes[model.spikes] = model.fitted[model.spikes] + model.spike_sizes
    return levels, with_spikes


def _placed(model: OffsetModel, proposed: Sequence[int]) -> OffsetModel:
    """Moves each cut to the night most likely to be near the step, given the other cuts."""
    nights, cuts = model.nights, list(proposed)
    model = model if cuts == model.cuts else OffsetModel(nights, cuts, model.spikes)
    for index in range(len(cuts)):
        start, _, end = [0, *cuts, len(nights.levels)][index : index + 3]
        # The ratio is kept, because without its cut the step would count as noise.
        without = OffsetModel(nights, cuts[:index] + cuts[index + 1 :], model.spikes, model.ratio)
        gains = without.gains()[start + LASTING_NIGHTS - 1 : end - LASTING_NIGHTS]
        cuts[index] = start + likeliest_cut(gains, model.variance**0.5)
    return model if cuts == model.cuts else OffsetModel(nights, cuts, model.spikes)


def _with_spikes(model: OffsetModel) -> OffsetModel:
    """Adds those that stand out only once their nodes are allowed for."""
    least_noise = float(model.nights.trial_variances.mean()) ** 0.5
    while len(model.spikes) < _MOST_SPIKE_SHARE * len(model.fitted):
        distances = np.abs(model.residuals) / np.sqrt(model.freedoms)
        if distances.max() <= SPIKE_SIGMAS * max(robust_sigma(distances), least_noise):
            break
        model = OffsetModel(model.nights, model.cuts, [*model.spikes, int(distances.argmax())])
    return model


def _evidence(model: OffsetModel) -> Evidence:
    lengths, variances = model.segments.sum(axis=0), model.step_variances()
    from_noise, most_freedom = model.variance * (1 / lengths[1:] + 1 / lengths[:-1]), (lengths - 1).sum()
    # Offsets use up nights that would have told of the noise. That matters as far as the noise does.
    freedoms = (model.freedoms.sum() + ASSUMED_WEIGHT) * (variances / from_noise) ** 2
    # They also soak up some of the noise: give it back.
    scale = np.sqrt(model.variance * most_freedom / max(model.residuals @ model.residuals, 1e-12))
    plain = evidence_for(model.fitted + scale * model.residuals, model.nights.trial_variances, model.cuts)
    return plain._replace(
        variances=plain.variances + (variances - from_noise), freedoms=np.minimum(freedoms, most_freedom)
    )
