"""Where to cut a sequence of nightly levels into lasting steps.

Cuts are proposed generously, then the weakest is dropped until all that remain stand out from the noise.
Proposing first matters: a step that is not yet cut looks like noise, and hides the others.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from benchfleet.stats.runs import Floats, Groups, Ints, blocks
from benchfleet.stats.spikes import LASTING_NIGHTS, LEAST_NOISE, night_noises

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
        for own, positions in blocks(starts, counts):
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
