"""Means, sds and quantiles of weighted draws, with their Monte Carlo errors.

Weights are shaped (point, draw), and results (point, quantity).
"""

from functools import cached_property

import numpy as np

from lpi.numerics import tails
from lpi.numerics.mcse import batch_slices, batch_sums, sum_variance
from lpi.numerics.pareto import tail_shape
from lpi.numerics.quantiles import INTERVAL, OUTLINE, Z95, Ranked, are_whole
from lpi.runtime.batching import take
from lpi.runtime.threads import by_blocks, in_threads

Summary = dict[str, np.ndarray]
MOMENTS = ("posterior_mean", "posterior_sd")
ERRORS = ("mean_mcse", "sd_mcse")
QUANTILES = ("posterior_lower", "posterior_median", "posterior_upper")
QUANTILE_ERRORS = ("lower_mcse", "median_mcse", "upper_mcse")
_NUMBERS_AT_ONCE = 2**19
_FEW_EVENTS = 10


class Table:
    """Values shaped (draw, quantity), less a median and over a spread, so that no digits are lost.

    It takes `values` over, since they may be large.
    """

    def __init__(self, values: np.ndarray, has_tails: bool = True) -> None:
        some = values[:: max(1, len(values) // 128)]
        self.is_whole = are_whole(some)
        self.is_whole[self.is_whole] = are_whole(values[:, self.is_whole])
        self.is_indicator = self.is_whole.copy()
        self.is_indicator[self.is_whole] = np.isin(values[:, self.is_whole], (0, 1)).all(axis=0)
        self.has_tails = has_tails & ~self.is_indicator
        ascending = np.sort(some, axis=0)
        self.centre = ascending[len(some) // 2]
        spread = ascending[3 * len(some) // 4] - ascending[len(some) // 4]
        self.scale = np.where((spread > 0) & ~self.is_whole, spread, 1.0)
        values -= self.centre
        values /= self.scale
        self.values = values

    def rows(self, columns: np.ndarray) -> np.ndarray:
        """These columns as rows. Whole numbers are spread over ±1/2, so that no two tie."""
        rows = self.values.T[columns]
        if (is_whole := self.is_whole[columns]).any():
            golden = (np.arange(rows.shape[1]) * 0.6180339887) % 1
            rows[is_whole] += 0.998 * (golden - 0.5)
        return rows

    @cached_property
    def growth(self) -> tuple[np.ndarray, np.ndarray]:
        """For each column and side: that of these draws' tails, and the most that they allow."""

        def of_block(block: slice) -> tuple[np.ndarray, np.ndarray]:
            rows = self.values[:, block].T.astype(np.float32, order="C")
            ascending = np.sort(rows, axis=1)
            most = tails.most_growth(rows, ascending[:, rows.shape[1] // 2])
            bulk = ascending[:, (tails.LEVELS * ascending.shape[1]).astype(int)]
            return tails.Tails.of(bulk, -np.inf, most).growth.T, most.T

        with np.errstate(all="ignore"):
            own, most = by_blocks(of_block, self.values.shape)
        return own.T, most.T

    @cached_property
    def has_mean(self) -> np.ndarray:
        """With equal weights."""
        equal = np.full((1, len(self.values)), 1 / len(self.values))
        return np.isfinite(summarise(equal, self)["posterior_mean"][0])


def summarise(weights: np.ndarray, table: Table, with_quantiles: bool = False) -> Summary:
    """The moments are NaN where the tails are too heavy for them. Quantiles need no moments."""
    with np.errstate(all="ignore"):
        found = _moments(weights, table)
        _allow_for_rare_events(found, weights, table)
        is_long = table.has_tails & np.any(table.growth[0] > tails.LIGHT, axis=1)
        if with_quantiles:
            shape = found["posterior_mean"].shape
            found |= {name: np.empty(shape) for name in (*QUANTILES, *QUANTILE_ERRORS)}
            found["outline"] = np.empty((*shape, len(OUTLINE)))
        columns = np.flatnonzero(is_long | with_quantiles)
        cells = max(1, _NUMBERS_AT_ONCE // weights.shape[1])
        width = max(1, cells // len(weights))

        def rank(start: int) -> None:
            own = columns[start : start + width]
            rows = table.rows(own)
            order = np.argsort(rows, axis=1)
            for points in batch_slices(len(weights), -(-len(weights) // cells)):
                ranked = Ranked(weights[points], rows, order)
                part = {name: found[name][points, own] for name in (*MOMENTS, *ERRORS)}
                _allow_for_tails(part, ranked, table, own)
                if with_quantiles:
                    part |= _quantiles(ranked, table.is_whole[own])
                for name, value in part.items():
                    found[name][points, own] = value

        list(in_threads(rank, range(0, len(columns), width)))
    return _in_own_units(found, table)


def _moments(weights: np.ndarray, table: Table) -> Summary:
    batches = batch_slices(weights.shape[1])
    shares = batch_sums(weights, axis=1)[..., None]
    correction = 1 / (1 - np.einsum("ps,ps->p", weights, weights))[:, None]

    def of_block(block: slice) -> tuple[np.ndarray, ...]:
        values = table.values[:, block]
        powers = np.concatenate([values, values**2], axis=1)
        first, second = np.split(np.stack([weights[:, b] @ powers[b] for b in batches]), 2, axis=2)
        mean = first.sum(axis=0)
        variance = np.maximum(second.sum(axis=0) - mean**2, 0)
        first -= shares * mean
        second -= 2 * mean * first + shares * (mean**2 + variance)
        sd = np.sqrt(variance * correction)
        sd_error = np.sqrt(sum_variance(second)) / np.maximum(2 * sd, 1e-150)
        return mean, sd, np.sqrt(sum_variance(first)), sd_error

    return dict(zip((*MOMENTS, *ERRORS), by_blocks(of_block, table.values.shape), strict=True))


def _allow_for_rare_events(found: Summary, weights: np.ndarray, table: Table) -> None:
    """An event that no draw shows may still have the weight of three of them, 95 times in 100."""
    for column in np.flatnonzero(table.is_indicator):
        is_rare = table.values[:, column] != 0  # the median is the common value
        if (count := is_rare.sum()) < _FEW_EVENTS:
            each = weights[:, is_rare].mean(axis=1) if count else weights.max(axis=1)
            error = np.hypot(found["mean_mcse"][:, column], 3 * each / Z95)
            sd = found["posterior_sd"][:, column]
            found["mean_mcse"][:, column] = error
            found["sd_mcse"][:, column] = (np.sqrt(sd**2 + Z95 * error) - sd) / Z95


def _allow_for_tails(found: Summary, ranked: Ranked, table: Table, columns: np.ndarray) -> None:
    """Adds the variance that comes from draws too rare to be in every run."""
    mean, sd = (found[name][..., None, None] for name in MOMENTS)
    (own_growth, most_growth), has_tails = take(table.growth, columns), table.has_tails[columns]
    fitted = tails.Tails.of(ranked.at(tails.LEVELS), own_growth, most_growth)

    def shares(level: int) -> np.ndarray:
        """Of the draws that equal weights would put beyond this quantile, on each side."""
        ranks = ranked.ranks(tails.LEVELS[[level, level + 3]])
        beyond = np.stack([ranks[..., 0] + 1, ranked.count - ranks[..., 1]], axis=-1)
        return beyond / (tails.LEVELS[level] * ranked.count)

    effective = (found["posterior_sd"] / found["mean_mcse"])[..., None] ** 2
    size = np.maximum(np.fmin(shares(2) * ranked.count, effective), 20)
    values, chances = fitted.unseen(size)
    chances = chances / size[..., None] * has_tails[:, None, None]
    squares = (values - mean) ** 2
    found["mean_mcse"] = np.sqrt(found["mean_mcse"] ** 2 + np.sum(chances * squares, axis=(2, 3)))
    of_sd = np.sum(chances * (squares - sd**2) ** 2 / (4 * sd**2 + 1e-300), axis=(2, 3))
    found["sd_mcse"] = np.sqrt(found["sd_mcse"] ** 2 + of_sd)

    # Without a variance, a mean has no error. Above 1/2, Pareto k says that there is none.
    # Nor has an sd one where it rests on a long tail, and the weights lean on that tail.
    is_long = fitted.hides(4, size)
    is_strained = (is_long | (own_growth > tails.LONG)) & (shares(1) < 2 / 3)
    is_endless = fitted.hides(2, size) & (most_growth > tails.NO_VARIANCE)
    is_heavy = np.any(is_endless | is_strained, axis=-1) & has_tails
    points, suspects = np.nonzero(is_long.any(axis=-1) & has_tails & ~is_heavy)
    if len(points):
        is_heavy[points, suspects] = tail_shape(np.abs(ranked.columns[suspects])) > 0.5
    for value in found.values():
        value[is_heavy] = np.nan


def _quantiles(ranked: Ranked, is_whole: np.ndarray) -> Summary:
    ends = ranked.at(INTERVAL)
    low, high = ranked.brackets(ends, INTERVAL)
    ends, low, high = (np.where(is_whole[:, None], np.round(x), x) for x in (ends, low, high))
    # The wider side, so that 1.96 errors each way hold both limits.
    errors = np.maximum(high - ends, ends - low) / Z95
    found = np.moveaxis(np.concatenate([ends, errors], axis=-1), -1, 0)
    named = dict(zip((*QUANTILES, *QUANTILE_ERRORS), found, strict=True))
    return named | {"outline": ranked.at(OUTLINE)}


def _in_own_units(found: Summary, table: Table) -> Summary:
    for name, value in found.items():
        by_quantity = value.swapaxes(1, -1)
        by_quantity *= table.scale
        if name in ("posterior_mean", "outline", *QUANTILES):
            by_quantity += table.centre
    return found
