"""What analyses ask of a posterior, whether it is a family or a set of draws."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from lpi.arrays import Values
from lpi.numerics.mcse import BATCHES, batch_slices

Results = dict[str, np.ndarray]

MOMENTS = ("posterior_mean", "posterior_sd")
ERRORS = ("mean_mcse", "sd_mcse")


class Slope(NamedTuple):
    """The quantities at one point, and the derivatives of their means."""

    mean: np.ndarray
    sd: np.ndarray
    gradient: np.ndarray  # (quantity, label)
    # The draws behind them, if any: weights, and centred values and scores.
    terms: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def batch_deviations(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Each batch's share of the error in `gradient`. Their squares sum to its variance."""
        if self.terms is not None:
            weights, values, scores = self.terms
            for batch in batch_slices(len(weights)):
                own = values[batch].T @ (scores[batch] * weights[batch, None])
                deviation = own - weights[batch].sum() * self.gradient
                yield batch, deviation * np.sqrt(BATCHES / (BATCHES - 1))


def slope_of_draws(weights: np.ndarray, values: np.ndarray, scores: np.ndarray) -> Slope:
    mean = weights @ values
    values, scores = values - mean, scores - weights @ scores
    correction = 1 / (1 - weights @ weights)
    sd = np.sqrt(np.einsum("s,sq,sq->q", weights, values, values) * correction)
    gradient = values.T @ (scores * weights[:, None]) * correction
    return Slope(mean, sd, gradient, (weights, values, scores))


class Posterior(Protocol):
    @property
    def labels(self) -> list[str]:
        """Of the quantities."""

    def evaluate(self, points: Values, wanted: Collection[str]) -> Results:
        """`reliable`, and those wanted of: posterior_mean, posterior_sd, posterior_kl,
        mean_mcse and sd_mcse. Points are valid."""

    def local(self, points: Values, prior: np.ndarray) -> Results:
        """posterior_ratio and posterior_direction, given the prior's information at each point."""

    def values(self, point: Values, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Values of one quantity, and weights under which they follow its posterior."""

    def base_values(self, columns: np.ndarray) -> np.ndarray:
        """Values that these quantities take, shaped (value, quantity)."""

    def slope(self, point: Values) -> Slope: ...

    def intervals(self, points: Values, columns: np.ndarray) -> np.ndarray:
        """As `lpi.numerics.weighted.intervals`, for these quantities."""


def indicators(posterior: Posterior, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Which quantities are only ever 0 or 1, so that their means are probabilities."""
    found = np.abs(sd**2 - mean * (1 - mean)) < 0.06 * mean * (1 - mean)
    if found.any():
        values = posterior.base_values(np.flatnonzero(found))
        found[found] = np.all(np.abs(values * (1 - values)) < 1e-8, axis=0)
    return found
