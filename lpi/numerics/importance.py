"""Importance weights, and whether the draws reach the distribution that they are weighted to.

Draws that miss the new distribution's tail give tame weights, a wrong estimate and a small error
all at once, so no test of the largest weights can be trusted. Reach is judged from the bulk of the
log weights, which a missed tail does not change. Arrays are shaped (target, draw).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from lpi.numerics.mcse import batch_sums, sum_variance
from lpi.numerics.pareto import tail_shape
from lpi.runtime.threads import by_blocks

# A 95% interval ends where 2.5% of the weight lies beyond it. The Normal approximation behind its
# error needs five effective draws there, by the usual rule for a binomial count.
_TAIL = 0.025
FEWEST_IN_A_TAIL = 5
# Weights under four times their mean can at most double an error, wherever they fall.
_EVEN = 4
# Normal scores at which the bulk is read: the highest has 3% of the draws above it.
_BULK = np.array([0.3, 1.1, 1.9])
_BEYOND = np.arange(0.125, 5, 0.25)


class Weights(NamedTuple):
    values: np.ndarray  # each row sums to 1
    log_mean: np.ndarray  # of the weights before they were normalised
    log_mean_error: np.ndarray
    effective_size: np.ndarray  # allowing for autocorrelation
    within_reach: np.ndarray


def weigh(log_weights: np.ndarray) -> Weights:
    with np.errstate(all="ignore"):
        return by_blocks(lambda rows: _weigh(log_weights[rows]), log_weights.shape, axis=0)


def _weigh(log_weights: np.ndarray) -> Weights:
    count = log_weights.shape[1]
    top = log_weights.max(axis=1)
    shifted = log_weights - top[:, None]
    ascending = np.sort(shifted.astype(np.float32), axis=1)
    weights = np.exp(shifted, out=shifted)
    sums = batch_sums(weights, axis=1)
    total = sums.sum(axis=0)
    weights /= total[:, None]

    # As loo's r_eff: how much less the chain says of the weights than independent draws would.
    variance = sum_variance(sums / total - batch_sums(np.full(count, 1 / count))[:, None])
    squares = np.einsum("ts,ts->t", weights, weights)
    is_constant = squares * count < 1 + 1e-12
    efficiency = np.where(is_constant, 1.0, np.minimum((squares - 1 / count) / variance, 1))

    largest = 1 / total
    # A bump in even weights is no tail to continue. It is enough that no tail rests on a few.
    most = np.clip(_TAIL / FEWEST_IN_A_TAIL * efficiency * count, 2, _EVEN)
    is_even = largest * count < most
    holds_tail = _tail_share(ascending, efficiency, total) <= _TAIL
    # One draw with twice a whole tail's weight refutes what the bulk foretold.
    within_reach = is_even | (holds_tail & (largest < 2 * _TAIL))
    log_mean = top + np.log(total / count)
    return Weights(weights, log_mean, np.sqrt(variance), efficiency / squares, within_reach)


def _tail_share(ascending: np.ndarray, efficiency: np.ndarray, total: np.ndarray) -> np.ndarray:
    """The share of the weight that is expected to lie beyond the fifth last effective draw.

    The log weight is continued as a parabola in its normal score. That is exact for a shifted
    Normal, and has the tail of a widened one and of Pareto weights.
    """
    count = ascending.shape[1]
    alive = count - np.count_nonzero(np.isneginf(ascending), axis=1)
    places = count - 1 - (alive[:, None] * ndtr(-_BULK)).astype(int)
    low, middle, high = np.take_along_axis(ascending, places, axis=1).astype(float).T[..., None]
    gap = _BULK[1] - _BULK[0]
    slope, curve = (high - low) / (2 * gap), (high - 2 * middle + low) / (2 * gap**2)

    # A short chain has few draws even in its own tail. A change may then halve their number.
    level = np.minimum(FEWEST_IN_A_TAIL / (alive * efficiency), _TAIL * alive / (2 * count))
    level = np.where(alive * efficiency > FEWEST_IN_A_TAIL / _TAIL, level, _TAIL / 2)
    scores = -ndtri(level)[:, None] + _BEYOND
    offsets = scores - _BULK[1]
    offsets = np.where(curve < 0, np.minimum(offsets, -slope / (2 * curve)), offsets)
    log_weights = np.maximum(middle + slope * offsets + curve * offsets**2, high)
    width = _BEYOND[1] - _BEYOND[0]
    beyond = alive * width * np.exp(log_weights - scores**2 / 2).sum(axis=1) / np.sqrt(2 * np.pi)

    # The weight that the draws put there is left out of the comparison.
    most = max(1, int(_TAIL / 2 * count))
    is_beyond = np.arange(most, 0, -1) <= (level * alive)[:, None]
    seen = np.sum(np.exp(ascending[:, -most:].astype(float)) * is_beyond, axis=1)
    is_enough = alive * _TAIL * 2 > np.minimum(2 * FEWEST_IN_A_TAIL, _TAIL * count)
    return np.where(is_enough, beyond / (beyond + np.maximum(total - seen, 0)), 1.0)


def pareto_k(weights: np.ndarray) -> np.ndarray:
    """The shape of the weights' tail, for users to read; -inf where they have none."""

    def shapes(rows: slice) -> np.ndarray:
        part = weights[rows]
        found = tail_shape(part)
        largest = part.max(axis=1)
        # A few weights just above even ones are no tail. One that dwarfs all the others is.
        found[(largest * part.shape[1] < _EVEN) & (found > 0.7)] = -np.inf
        found[np.isneginf(found) & (largest > 0.5)] = np.inf
        return found

    with np.errstate(all="ignore"):
        return by_blocks(shapes, weights.shape, axis=0)


def divergence(weights: np.ndarray, log_ratio: np.ndarray, log_mean: np.ndarray) -> np.ndarray:
    """KL(target ‖ base), from their log ratio and the log of its mean under the base."""
    expected = np.einsum("ts,ts->t", weights, np.where(weights > 0, log_ratio, 0.0))
    return np.maximum(expected - log_mean, 0.0)
