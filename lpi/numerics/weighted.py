"""Summaries of weighted draws. Weights are shaped (point, draw), values (draw, quantity)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lpi.numerics.mcse import BATCHES, batch_slices
from lpi.numerics.pareto import shape_limit, tail_shape
from lpi.runtime.precision import namespace
from lpi.runtime.threads import by_blocks

LEVELS = (0.025, 0.975)
_BLOCK = 512


class Standardised(NamedTuple):
    """Values less a median, over a robust scale: sums of squares then lose no digits."""

    values: Any
    centre: Any
    scale: Any


def standardise(values: np.ndarray, like: Standardised | None = None) -> Standardised:
    """Overwrites `values`, which may be large."""
    if like is None:
        some = values[:: max(1, len(values) // 128)]
        centre = np.median(some, axis=0)
        scale = np.median(np.abs(some - centre), axis=0)
        flat = scale == 0
        scale[flat] = np.ptp(values[:, flat], axis=0)
        like = Standardised(None, centre, np.where(scale > 0, scale, 1.0))
    values -= like.centre
    values /= like.scale
    return like._replace(values=values)


def column_blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, max(count, 1), _BLOCK))


def moments(weights: Any, table: Standardised) -> tuple[Any, Any, Any]:
    """Means, sds, and whether a few draws dominate weight times quantity. NumPy or JAX."""
    xp, squared = namespace(weights), weights**2
    spread = xp.sum(squared, axis=-1, keepdims=True)
    count = len(table.values)

    def sums(block: slice) -> tuple[Any, ...]:
        values = table.values[:, block]
        sizes, squares = abs(values), values**2
        return weights @ values, weights @ sizes, weights @ squares, squared @ (2 * sizes + squares)

    found = by_blocks(sums, table.values.shape) if xp is np else sums(slice(None))
    mean, size_sum, second, size_squared = found
    variance = xp.maximum(second - mean**2, 0) / (1 - spread)
    # The effective size of weight times (1 + |value|).
    effective = (1 + size_sum) ** 2 / (spread + size_squared)
    dominated = effective < xp.minimum(count / 10, 1 / (3 * spread))
    return table.centre + table.scale * mean, table.scale * xp.sqrt(variance), dominated


def product_shapes(weights: np.ndarray, table: Standardised, dominated: np.ndarray) -> np.ndarray:
    """Pareto k of weight times quantity where `dominated`; -inf elsewhere."""
    shapes = np.full(dominated.shape, -np.inf)
    points, columns = np.nonzero(dominated)
    for where in column_blocks(len(points)) if len(points) else ():
        products = weights[points[where]] * (1 + np.abs(table.values[:, columns[where]].T))
        shapes[points[where], columns[where]] = tail_shape(products)
    return shapes


def has_mean(weights: np.ndarray, table: Standardised, dominated: np.ndarray) -> np.ndarray:
    limit = max(shape_limit(weights.shape[-1]), 0.7)
    return product_shapes(weights, table, dominated) < limit


def moment_errors(
    weights: np.ndarray, table: Standardised, mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Standard errors of means and sds, from contiguous batches of draws."""
    mean, variance = (mean - table.centre) / table.scale, (sd / table.scale) ** 2
    batches = batch_slices(weights.shape[1])

    def errors(block: slice) -> list[np.ndarray]:
        values, centre = table.values[:, block], mean[:, block]
        sums = np.stack([weights[:, batch] @ _powers(values[batch]) for batch in batches])
        mass, first, second = np.split(sums, [1, 1 + values.shape[1]], axis=-1)
        first -= mass * centre
        second -= 2 * centre * first + mass * (centre**2 + variance[:, block])
        return [np.sqrt(np.sum(x**2, axis=0) * BATCHES / (BATCHES - 1)) for x in (first, second)]

    first, second = by_blocks(errors, table.values.shape)
    return table.scale * first, table.scale * second / (2 * np.sqrt(np.maximum(variance, 1e-300)))


def _powers(values: np.ndarray) -> np.ndarray:
    """Side by side, so that the weights are read once."""
    return np.concatenate([np.ones((len(values), 1)), values, values**2], axis=1)


def intervals(weights: np.ndarray, values: np.ndarray, exact: bool = False) -> np.ndarray:
    """Shaped (lower, upper, their two errors; point; quantity).

    `exact` weights are those of a quadrature rule: nodes may tie, and there is no sampling error.
    """
    columns = np.ascontiguousarray(values.T)
    found = [_interval(weights, column, exact) for column in columns]
    return np.stack(found, axis=-1) if found else np.zeros((4, len(weights), 0))


def _interval(weights: np.ndarray, values: np.ndarray, exact: bool) -> np.ndarray:
    order = np.argsort(values)
    last = np.append(np.flatnonzero(np.diff(values[order])), len(values) - 1)
    distinct, below = values[order][last], np.cumsum(weights[:, order], axis=1)[:, last]
    is_discrete = np.all(np.abs(distinct - np.round(distinct)) < 1e-12) and np.ptp(distinct) > 0.5
    middles = below - np.diff(below, prepend=0) / 2

    def quantiles(levels: np.ndarray) -> np.ndarray:
        if is_discrete:
            return distinct[
                [np.searchsorted(b[:-1], at) for b, at in zip(below, levels, strict=True)]
            ]
        return np.array([np.interp(at, m, distinct) for m, at in zip(middles, levels, strict=True)])

    levels = np.broadcast_to(LEVELS, (len(weights), 2))
    ends = quantiles(levels)
    errors = np.zeros_like(ends)
    if not exact:
        starts = [batch.start for batch in batch_slices(len(values))]
        excess = weights[:, None] * ((values <= ends[..., None]) - levels[..., None])
        spread = np.linalg.norm(np.add.reduceat(excess, starts, axis=-1), axis=-1)
        errors = (quantiles(levels + spread) - quantiles(levels - spread)) / 2
    return np.concatenate([ends, errors], axis=1).T
