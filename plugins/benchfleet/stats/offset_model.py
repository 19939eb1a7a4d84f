"""A night's level as the level between two cuts, plus the offsets of its nodes, plus noise.

This is least squares with the offsets as random effects: a node that is seen on both sides of a cut says the
most about the step there, and one that is seen once still counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchfleet.stats.runs import Floats
from benchfleet.stats.spikes import LEAST_NOISE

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
