"""Quadrature rules for one cell of an axis: an interval, a run of integers, or a tail."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ORDER = 16
_TAIL_RATIOS = np.array([1, 16, 256, 1.0625])


class Moments(NamedTuple):
    """Per row: a log mass, and the mean and covariance of some features under that mass."""

    log_mass: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray | None = None  # None for single points
    error: np.ndarray | None = None  # relative: of the mass, then of each feature's moments


# The log density and features of integral `owner[i]` at `x[i]`.
Integrand = Callable[[np.ndarray, np.ndarray], Moments]


class Cells(NamedTuple):
    owner: np.ndarray
    left: np.ndarray
    right: np.ndarray  # for a tail, `left` is its inner edge and `right` the support's bound
    is_tail: np.ndarray
    log_mass: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    mass_error: np.ndarray  # this and the next two are relative to the cell's own mass
    mean_error: np.ndarray
    variance_error: np.ndarray
    highest: np.ndarray  # the largest log density seen
    promise: np.ndarray  # how high a peak between nodes could be; inf for a tail that rises
    inherited: np.ndarray  # the error of inner integrals, which splitting this cell cannot mend


def _clenshaw_curtis(order: int) -> tuple[np.ndarray, np.ndarray]:
    nodes = -np.cos(np.pi * np.arange(order + 1) / order)
    integrals = [2 / (1 - degree**2) if degree % 2 == 0 else 0 for degree in range(order + 1)]
    weights = np.linalg.solve(np.polynomial.chebyshev.chebvander(nodes, order).T, integrals)
    return (nodes + 1) / 2, weights / 2


_NODES, _WEIGHTS = _clenshaw_curtis(ORDER)
_DIFFERENCE = _WEIGHTS.copy()
_DIFFERENCE[::2] -= _clenshaw_curtis(ORDER // 2)[1]
# A weightless node beyond each end shows a peak that lies on the boundary between two cells.
_NODES = np.concatenate([[-_NODES[1]], _NODES, [1 + _NODES[1]]])
_WEIGHTS, _DIFFERENCE = np.pad(_WEIGHTS, 1), np.pad(_DIFFERENCE, 1)


def place_nodes(
    owner: np.ndarray, left: np.ndarray, right: np.ndarray, bounds: np.ndarray, discrete: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes, weights, and the weights of the error. A short run of integers is summed whole."""
    width = (right - left)[:, None]
    x = left[:, None] + width * _NODES
    weights, difference = width * _WEIGHTS, width * _DIFFERENCE
    lower, upper = bounds[owner, :1], bounds[owner, 1:]
    if discrete:
        short = width[:, 0] <= len(_NODES)
        every = left[:, None] + 0.5 + np.arange(len(_NODES))
        x = np.clip(np.where(short[:, None], every, np.round(x)), lower, upper)
        weights = np.where(short[:, None], every < right[:, None], weights)
        difference = np.where(short[:, None], 0.0, difference)
    else:
        # A weightless node that falls outside the support is moved to its cell's end.
        pulled_in = x[:, [1, *range(1, ORDER + 2), -2]]
        x = np.where((x > lower) & (x < upper), x, pulled_in)
    return x, weights, difference


def interval_cells(
    integrand: Integrand,
    owner: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    bounds: np.ndarray,
    discrete: bool,
) -> Cells:
    """Clenshaw-Curtis with a nested error. Discrete cells end at half-integers."""
    x, weights, difference = place_nodes(owner, left, right, bounds, discrete)
    log_density, features, inner, inner_error = _evaluate(integrand, owner, x)

    highest = np.max(np.where(weights > 0, log_density, -np.inf), axis=1)
    density = np.exp(np.minimum(log_density - _finite(highest)[:, None], 0))
    mass = np.sum(weights * density, axis=1)
    density /= np.where(mass > 0, mass, 1)[:, None]
    weights, difference = (weights * density)[:, None], (difference * density)[:, None]
    mean = (weights @ features)[:, 0]
    centred = features - mean[:, None]
    covariance = (centred.mT * weights) @ centred
    squares = centred**2
    if inner is not None:
        covariance += np.einsum("cn,cnij->cij", weights[:, 0], inner)
        squares += np.diagonal(inner, axis1=-2, axis2=-1)
    inherited = np.zeros((len(owner), 1 + mean.shape[1]))
    if inner_error is not None:
        inherited = (weights @ inner_error)[:, 0]

    middle, before, after = log_density[:, 1:-1], log_density[:, :-2], log_density[:, 2:]
    drop = middle - np.minimum(before, after)
    is_peak = (middle >= np.maximum(before, after)) & (drop > 1) & difference.any(axis=2)
    is_peak &= (x[:, 2:] != x[:, 1:-1]) & (x[:, :-2] != x[:, 1:-1])
    return Cells(
        owner,
        left,
        right,
        np.zeros(len(owner), bool),
        highest + np.log(mass),
        mean,
        covariance,
        np.abs(difference.sum(axis=(1, 2))),
        np.abs(difference @ centred)[:, 0],
        np.abs(difference @ squares)[:, 0],
        highest,
        np.max(np.where(is_peak, middle + 10 * drop, -np.inf), axis=1),
        inherited,
    )


def tail_cells(
    integrand: Integrand, owner: np.ndarray, edge: np.ndarray, bound: np.ndarray, discrete: bool
) -> Cells:
    """All that lies between `edge` and `bound`, as a power law with features linear in log x.

    That is exact in the limit for poles and heavy tails, whose mass floats cannot reach. Two
    points fit the law, a third tests it, and a fourth looks for a peak just past the edge.
    """
    far = np.isinf(bound)[:, None]
    origin = np.where(far, 0.0, bound[:, None])
    ratios = _TAIL_RATIOS ** np.where(far, 1, -1)
    x = origin + (edge[:, None] - origin) * ratios
    x = np.round(x) if discrete else x
    log_density, features, inner, _ = _evaluate(integrand, owner, x)
    log_distance = np.log(np.abs(x - origin))
    level = log_density + log_distance
    rises = level[:, 3] > level[:, 0]
    level, features, log_distance = level[:, :3], features[:, :3], log_distance[:, :3]
    gaps = np.abs(np.diff(log_distance, axis=1))
    decay = -np.diff(level, axis=1) / gaps
    slope = np.diff(features, axis=1) / gaps[..., None]

    empty = np.isneginf(level[:, 0])
    falls = (decay[:, 0] > 1e-9) & ~rises
    length = np.where(falls, 1 / np.minimum(decay[:, 0], 1e3), 1e9)
    lawful = falls & np.isfinite(decay).all(axis=1)
    misfit = np.where(lawful, np.minimum(np.abs(decay[:, 1] - decay[:, 0]) * length, 1), 1)
    spread = np.where(lawful[:, None], slope[:, 0] * length[:, None], 0)
    bend = np.where(lawful[:, None], np.abs(slope[:, 1] - slope[:, 0]) * length[:, None], 0)
    covariance = spread[:, :, None] * spread[:, None, :]
    variance_error = bend * (bend + 2 * np.abs(spread)) + misfit[:, None] * spread**2
    if inner is not None:
        covariance += inner[:, 0]
        variance_error += np.abs(np.diagonal(inner[:, 1] - inner[:, 0], axis1=-2, axis2=-1))
    return Cells(
        owner,
        edge,
        bound,
        np.ones(len(owner), bool),
        level[:, 0] + np.log(length),
        features[:, 0] + spread,
        covariance,
        misfit,
        bend,
        variance_error,
        np.full(len(owner), -np.inf),
        np.where(falls | empty, -np.inf, np.inf),
        np.zeros((len(owner), 1 + spread.shape[1])),
    )


def _evaluate(integrand: Integrand, owner: np.ndarray, x: np.ndarray) -> Moments:
    """The integrand at a table of nodes. Overflow and NaN count as no density."""
    values = integrand(np.repeat(owner, x.shape[1]), x.ravel())
    alive = np.isfinite(values.log_mass)

    def tabled(array: np.ndarray, otherwise: float = 0.0) -> np.ndarray:
        array = np.where(alive.reshape(-1, *[1] * (array.ndim - 1)), array, otherwise)
        return array.reshape(*x.shape, *array.shape[1:])

    return Moments(
        tabled(values.log_mass, -np.inf),
        tabled(values.mean),
        None if values.covariance is None else tabled(values.covariance),
        None if values.error is None else tabled(values.error),
    )


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0.0)
