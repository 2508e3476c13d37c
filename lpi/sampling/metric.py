"""Coordinates in which a distribution is nearly a standard Normal, from draws and gradients.

The covariance is the geometric mean of the draws' covariance and the inverse of the gradients'.
For a Normal that is exact from any few points, however far they lie from its centre (Seyboldt,
Carlson and Carpenter's choice in nutpie). Arrays are shaped (row, coordinate).
"""

from typing import NamedTuple

import numpy as np

from lpi.arrays import Array

_MOST_DENSE = 128
_LOW_RANK = 32
# The last 1% lies this many interquartile ranges from the median: 1.7 for a Normal, 2.8 for a
# Laplace, and 3.6 for an exponential.
_LONG_TAILED = 4


class Metric(NamedTuple):
    """The covariance is scale (I + basis (stretch - 1) basisᵀ) scale."""

    scale: np.ndarray
    basis: np.ndarray
    stretch: np.ndarray

    def _stretched(self, rows: Array, power: float) -> Array:
        return rows + (rows @ self.basis * (self.stretch**power - 1)) @ self.basis.T

    def velocity(self, momentum: Array) -> Array:
        return self._stretched(momentum * self.scale, 1) * self.scale

    def momentum(self, noise: np.ndarray) -> np.ndarray:
        return np.asarray(self._stretched(noise, -0.5)) / self.scale

    def whiten(self, offsets: np.ndarray) -> np.ndarray:
        return np.asarray(self._stretched(offsets / self.scale, -0.5))

    def colour(self, noise: np.ndarray) -> np.ndarray:
        return np.asarray(self._stretched(noise, 0.5)) * self.scale

    @property
    def log_volume(self) -> float:
        return float(np.log(self.scale).sum() + np.log(self.stretch).sum() / 2)


def unit_metric(size: int) -> Metric:
    rank = size if size <= _MOST_DENSE else _LOW_RANK
    return Metric(np.ones(size), np.zeros((size, rank)), np.ones(rank))


def diagonal_scale(positions: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    spread = positions.std(axis=0)
    scale = np.sqrt(spread / gradients.std(axis=0))
    return np.where(np.isfinite(scale) & (scale > 0), scale, np.where(spread > 0, spread, 1e-3))


def fit_metric(positions: np.ndarray, gradients: np.ndarray) -> Metric:
    count, size = positions.shape
    scale = diagonal_scale(positions, gradients)
    x = (positions - positions.mean(axis=0)) / scale
    g = (gradients - gradients.mean(axis=0)) * scale
    space = np.eye(size) if size <= _MOST_DENSE else _extreme_directions(x, g)
    if size > _MOST_DENSE:
        x, g = x @ space, g @ space
    # The ridge leaves a direction in which the rows do not differ as it is.
    ridge = 1e-6 * np.eye(space.shape[1]) * np.mean(x**2)
    of_positions, of_gradients = x.T @ x / count + ridge, g.T @ g / count + ridge
    if not (np.isfinite(of_positions + of_gradients).all() and ridge.any()):
        return unit_metric(size)._replace(scale=scale)
    root, inverse_root = _power(of_gradients, 0.5), _power(of_gradients, -0.5)
    covariance = inverse_root @ _power(root @ of_positions @ root, 0.5) @ inverse_root
    stretch, vectors = np.linalg.eigh(covariance)
    return Metric(scale, space @ vectors, np.clip(stretch, 1e-8, 1e8))


def _extreme_directions(x: np.ndarray, g: np.ndarray) -> np.ndarray:
    """About the widest directions of the positions, and the stiffest of the gradients."""
    found = []
    for rows in (x, g):
        some = rows[:: max(1, len(rows) // 512)]
        directions = some[np.linspace(0, len(some) - 1, _LOW_RANK // 2).astype(int)].T
        for _ in range(3):
            directions = np.linalg.qr(some.T @ (some @ directions))[0]
        found.append(directions)
    return np.linalg.qr(np.hstack(found))[0]


def _power(matrix: np.ndarray, power: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-14 * values[-1]) ** power @ vectors.T


class Bend(NamedTuple):
    """Long tails drawn in: where `is_bent`, z = centre + width sinh(u / width)."""

    is_bent: np.ndarray
    centre: np.ndarray
    width: np.ndarray

    def inward(self, z: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, ...]:
        """u, the gradient of its log density, and each row's log Jacobian."""
        if not self.is_bent.any():
            return z, gradient, np.zeros(len(z))
        sinh = (z - self.centre) / self.width * self.is_bent
        cosh = np.hypot(1, sinh)
        u = np.where(self.is_bent, self.width * np.arcsinh(sinh), z)
        return u, gradient * cosh + sinh / cosh / self.width, np.log(cosh).sum(axis=1)


def no_bend(size: int) -> Bend:
    return Bend(np.zeros(size, bool), np.zeros(size), np.ones(size))


def fit_bend(positions: np.ndarray, was_bent: np.ndarray) -> Bend:
    ascending = np.sort(positions[:: max(1, len(positions) // 512)], axis=0)
    places = np.array([0.01, 0.25, 0.5, 0.75, 0.99]) * (len(ascending) - 1)
    lowest, lower, median, upper, highest = ascending[np.round(places).astype(int)]
    reach = np.maximum(highest - median, median - lowest)
    is_bent = (reach > _LONG_TAILED * (upper - lower)) & (upper > lower)
    is_bent |= was_bent & (upper > lower)  # a few draws can miss a tail, but not invent one
    return Bend(is_bent, median, np.where(is_bent, upper - lower, 1.0))
