"""Blahut–Arimoto iteration, accelerated by interior-point Newton steps.

Capacity and rate-distortion both maximise a concave function of weights on a simplex. Its
gradient bounds the distance to the maximum, and that bound is what stops the iteration. The
multiplicative steps shrink it like 1/steps; a few Newton steps then finish it off.
"""

from typing import NamedTuple, Protocol

import numpy as np

_MULTIPLICATIVE_STEPS = 20
_NEWTON_STEPS = 150


class Local(NamedTuple):
    """For a batch of problems, at weights shaped (problem, weight)."""

    gradient: np.ndarray
    gap: np.ndarray  # an upper bound on the distance to the maximum
    factor: np.ndarray  # Blahut–Arimoto multiplies the weights by this
    root: np.ndarray  # (problem, weight, any): the Hessian is -root rootᵀ


class Objective(Protocol):
    def __call__(self, weights: np.ndarray, which: np.ndarray) -> Local: ...


def maximise(
    objective: Objective, count: int, size: int, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The best weights found for each of `count` problems, and their gaps."""
    which, weights = np.arange(count), np.full((count, size), 1 / size)
    for _ in range(_MULTIPLICATIVE_STEPS):
        weights = _normalised(weights * objective(weights, which).factor + 1e-3 / size)
    here = objective(weights, which)
    best, gaps = weights.copy(), here.gap.copy()
    slack = here.gradient.max(axis=1, keepdims=True) - here.gradient + here.gap[:, None] + tolerance
    for _ in range(_NEWTON_STEPS):
        is_open = gaps[which] > tolerance
        if not is_open.any():
            break
        which, weights, slack = which[is_open], weights[is_open], slack[is_open]
        here = Local(*(part[is_open] for part in here))
        weights, slack = _newton_step(weights, slack, here, tolerance)
        here = objective(weights, which)
        better = here.gap < gaps[which]
        best[which[better]], gaps[which[better]] = weights[better], here.gap[better]
    return best, gaps


def _newton_step(
    weights: np.ndarray, slack: np.ndarray, here: Local, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Towards gradient + slack = constant and weights * slack = barrier."""
    size = weights.shape[1]
    barrier = np.sum(weights * slack, axis=1, keepdims=True) / (8 * size)
    barrier = np.maximum(barrier, tolerance / (10 * size))
    pull = here.gradient + barrier / weights
    pull -= np.sum(weights * pull, axis=1, keepdims=True)
    unit = np.sqrt(weights / slack)[..., None]
    root, sides = here.root * unit, np.stack([pull, np.ones_like(pull)], axis=-1) * unit
    if size <= 8 * root.shape[2]:
        solved = np.linalg.solve(np.eye(size) + root @ root.mT, sides)
    else:
        # The same system through the thin factor, which is far smaller.
        basis, values, _ = np.linalg.svd(root, full_matrices=False)
        along = basis.mT @ sides
        rest = sides - basis @ along
        solved = rest - basis @ (basis.mT @ rest) + basis @ (along / (1 + values[..., None] ** 2))
    free, level = np.moveaxis(solved * unit, -1, 0)
    change = free - level * free.sum(axis=1, keepdims=True) / level.sum(axis=1, keepdims=True)
    slack_change = barrier / weights - slack - slack / weights * change
    # As much of the step as leaves every weight and slack a tenth of its value.
    loss = np.maximum(-change / weights, -slack_change / slack).max(axis=1, keepdims=True)
    length = 1 / np.maximum(loss / 0.9, 1)
    return _normalised(weights + length * change), slack + length * slack_change


def _normalised(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(axis=1, keepdims=True)
