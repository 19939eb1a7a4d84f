"""Where to cut a pool's nightly levels: as in `cuts`, but with the nodes' offsets fitted anew at each move.

Offsets that were estimated first would swallow part of a step, and a step sought first would drown in them.
"""

from collections.abc import Sequence

import numpy as np

from benchfleet.stats.cuts import (
    FALSE_ALERT_CHANCE,
    Evidence,
    evidence_for,
    likeliest_cut,
    with_proposed,
)
from benchfleet.stats.offset_model import ASSUMED_WEIGHT, OffsetModel, PoolNights
from benchfleet.stats.runs import Floats, Groups
from benchfleet.stats.spikes import LASTING_NIGHTS, SPIKE_SIGMAS, robust_sigma, without_spikes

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
