"""Find the peaks of a density from many starts at once, by L-BFGS."""

from collections import deque

import numpy as np

from lpi.arrays import Points
from lpi.runtime.batching import take
from lpi.sampling.metric import Metric
from lpi.sampling.target import State, Target

_MEMORY = 6
_MOST_MOVES = 80
_NEAR_THE_PEAK = 0.01  # the rise in log density that is still expected

# A move, the fall in the gradient over it, and the inverse of their product: 0 where unusable.
Pair = tuple[np.ndarray, np.ndarray, np.ndarray]


def climb(
    target: Target, z: np.ndarray, points: Points, metric: Metric
) -> tuple[State, np.ndarray]:
    """Where each row ends, and whether that is a peak. `metric` is a first guess at the spread."""
    here = target.evaluate(z.copy(), points)
    is_active, is_peak = here.is_finite, np.zeros(len(z), bool)
    history: deque[Pair] = deque(maxlen=_MEMORY)
    length, unit = np.ones(len(z)), np.ones(len(z))
    # How far one move may go: an adaptive solver must not be sent to wild values.
    reach = np.maximum(1.0, 3 * metric.scale) * np.ones_like(z)
    for _ in range(_MOST_MOVES):
        direction = _direction(np.nan_to_num(here.gradient), history, unit, metric)
        rise = _dot(direction, here.gradient)
        is_near = (rise < _NEAR_THE_PEAK) & (
            _dot(here.gradient, here.gradient * metric.scale**2) < 1
        )
        # Rounding in a float32 model ends the climb as well.
        is_stalled = length < 1e-4
        is_peak |= is_active & (is_near | (is_stalled & (rise < 1)))
        is_active &= ~(is_near | is_stalled)
        if not (at := np.flatnonzero(is_active)).size:
            break

        limit = np.min(reach[at] / np.abs(direction[at]), axis=1)
        share = length[at] * np.minimum(limit, 1)
        there = target.evaluate(here.z[at] + share[:, None] * direction[at], take(points, at))
        gain = there.log_density - here.log_density[at]
        is_better = there.is_finite & (gain > 1e-4 * share * rise[at])
        length[at] = np.where(is_better, np.minimum(4 * length[at], 1), length[at] / 5)
        if not target.has_open_loop:
            reach[at[is_better & (limit < 1)]] *= 2

        at, there = at[is_better], take(there, is_better)
        moved, fall = np.zeros((2, *z.shape))
        moved[at], fall[at] = there.z - here.z[at], here.gradient[at] - there.gradient
        product = _dot(moved, fall)
        is_curved = product > 0
        history.append((moved, fall, np.where(is_curved, 1 / product, 0.0)))
        unit = np.where(is_curved, product / _dot(fall, np.asarray(metric.velocity(fall))), unit)
        unit[at[~is_curved[at]]] *= 4  # the slope has steepened, so a longer move is safe
        for old, new in zip(here, there, strict=True):
            old[at] = new
    return here, is_peak


def _direction(
    gradient: np.ndarray, history: deque[Pair], unit: np.ndarray, metric: Metric
) -> np.ndarray:
    shares = []
    for moved, fall, inverse in reversed(history):
        shares.append(inverse * _dot(moved, gradient))
        gradient = gradient - shares[-1][:, None] * fall
    direction = unit[:, None] * np.asarray(metric.velocity(gradient))
    for (moved, fall, inverse), share in zip(history, reversed(shares), strict=True):
        direction += (share - inverse * _dot(fall, direction))[:, None] * moved
    return direction


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("rc,rc->r", first, second)
