"""Quantiles of many columns under many weightings at once."""

import numpy as np
from scipy.special import ndtr

from lpi.numerics.mcse import batch_sums, sum_variance

Z95 = 1.959964
INTERVAL = np.array([0.025, 0.5, 0.975])
# A distribution's outline is its quantiles at these normal scores.
OUTLINE_SCORES = np.linspace(-3, 3, 31)
OUTLINE = ndtr(OUTLINE_SCORES)


class Ranked:
    """Weights shaped (point, draw) over columns shaped (column, draw), with their sorting order.

    Results are shaped (point, column, level).
    """

    def __init__(self, weights: np.ndarray, columns: np.ndarray, order: np.ndarray) -> None:
        self.weights, self.columns, self.order = weights, columns, order
        self.count = weights.shape[1]
        # One running sum over all the rows, each of which adds 1, lets one search serve them all.
        self._running = weights.take(order, axis=1, mode="clip").ravel()
        np.cumsum(self._running, out=self._running)
        self._rows = np.arange(len(weights) * len(columns)).reshape(len(weights), -1, 1)
        self._before = np.append(0.0, self._running[self.count - 1 :: self.count])[self._rows]

    def ranks(self, levels: np.ndarray) -> np.ndarray:
        """How many draws lie below each quantile."""
        places = np.searchsorted(self._running, self._before + np.clip(levels, 1e-9, 1 - 1e-9))
        return np.clip(places - self._rows * self.count, 0, self.count - 1)

    def at(self, levels: np.ndarray) -> np.ndarray:
        """Each draw stands at the middle of its weight, with straight lines between."""
        ranks = self.ranks(levels)
        value, middle = self._draw(ranks)
        neighbours = np.clip(ranks + np.where(levels < middle, -1, 1), 0, self.count - 1)
        other, other_middle = self._draw(neighbours)
        gap = np.where(neighbours == ranks, np.inf, other_middle - middle + 1e-300)
        return value + (other - value) * np.clip((levels - middle) / gap, 0, 1)

    def brackets(self, quantiles: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Woodruff's (1952) 95% limits: those of the weight below, read back as quantiles."""
        shares = batch_sums(self.weights, axis=1)[..., None]
        variance = np.empty_like(quantiles)
        # Float32 is ample for an error, and halves the traffic to memory.
        weights, columns, ends = (
            x.astype(np.float32) for x in (self.weights, self.columns, quantiles)
        )
        for index, level in enumerate(levels):
            below = weights[:, None] * (columns <= ends[..., index, None])
            variance[..., index] = sum_variance(batch_sums(below, axis=2) - level * shares)
        # Batches with few draws in a tail can agree by chance. Counting those draws cannot.
        ranks, tail = self.ranks(levels), np.minimum(levels, 1 - levels)
        counts = np.where(levels < 0.5, ranks + 1, self.count - ranks)
        spread = Z95 * np.sqrt(np.maximum(variance, tail**2 * (1 - tail) / counts))
        return self.at(levels - spread), self.at(levels + spread)

    def _draw(self, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, columns = np.divmod(self._rows, len(self.columns))
        draws = self.order[columns, ranks]
        below = self._running[self._rows * self.count + ranks] - self._before
        return self.columns[columns, draws], below - self.weights[points, draws] / 2


def of_nodes(values: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """For the nodes of a quadrature rule, which may tie. Whole numbers are spread over ±1/2."""
    distinct, where = np.unique(values, return_inverse=True)
    masses = np.bincount(where, weights)
    below = np.cumsum(masses)
    if not are_whole(distinct):
        return np.interp(levels, below - masses / 2, distinct)
    edges = np.stack([below - masses, below], axis=1).ravel()
    return np.interp(levels, edges, (np.round(distinct)[:, None] + [-0.499, 0.499]).ravel())


def are_whole(values: np.ndarray) -> np.ndarray:
    """Along the first axis. Past 2**23, every float32 is a whole number."""
    return np.all((np.abs(values - np.round(values)) < 1e-12) & (abs(values) < 2**23), axis=0)
