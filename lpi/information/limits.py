"""The capacity of a channel and the rate-distortion function of a source."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike
from scipy.special import xlogy

from lpi.errors import InputError, warn_of
from lpi.families.hyperparameters import as_finite, as_numbers
from lpi.numerics.blahut_arimoto import Local, maximise
from lpi.numerics.mcse import batch_slices

MOST_ENTRIES = 25_000_000
_ENTRIES_AT_ONCE = 2**22
_TINY = 1e-300


@dataclass(frozen=True)
class Capacity:
    """The result of `capacity`. The capacity lies between `value` and `value + gap`.

    Attributes:
        value: the mutual information that `weights` attain, in nats.
        gap: a bound on how far the capacity lies above `value`.
        weights: the probability of each input.
        converged: whether `gap` is within the tolerance.

    Example:
        >>> import lpi
        >>> found = lpi.information.capacity([[1.0, 0.0], [0.5, 0.5]])
        >>> found.weights.round(3).tolist(), found.converged
        ([0.6, 0.4], True)
    """

    value: float
    gap: float
    weights: np.ndarray = field(repr=False)
    converged: bool


@dataclass(frozen=True)
class RateDistortion:
    """The result of `rate_distortion`. The least rate lies between `rate - gap` and `rate`.

    One slope or level gives NumPy scalars. An array of them leads each field with its shape.

    Attributes:
        rate: the mutual information between the source and its reproduction, in nats.
        distortion: the expected loss at that rate.
        slope: λ, which is minus the slope of the curve there.
        weights: the probability of each reproduction, along the last axis.
        gap: a bound on how far the least rate at `distortion` lies below `rate`.
        converged: whether `gap` is within the tolerance.

    Example:
        >>> import lpi
        >>> loss = [[0, 1], [1, 0]]
        >>> curve = lpi.information.rate_distortion([0.5, 0.5], loss, slope=[1.0, 2.0])
        >>> curve.distortion.round(3).tolist(), curve.rate.round(3).tolist()
        ([0.269, 0.119], [0.111, 0.328])
    """

    rate: np.ndarray
    distortion: np.ndarray
    slope: np.ndarray
    weights: np.ndarray = field(repr=False)
    gap: np.ndarray
    converged: np.ndarray


class _Solutions(NamedTuple):
    """Points of a rate-distortion curve, along the first axis."""

    rate: np.ndarray
    loss: np.ndarray
    slope: np.ndarray
    weights: np.ndarray
    gap: np.ndarray


def capacity(channel: ArrayLike, tolerance: float = 1e-9) -> Capacity:
    """The greatest mutual information between a channel's input and its output.

    Args:
        channel: a table with a row of output probabilities for each input.
        tolerance: the gap to the true capacity, in nats, at which the solver stops.

    Returns:
        A `Capacity`: the value in nats, the weights of the inputs that attain it, and the gap.

    Raises:
        InputError: if `channel` is not a table of 1 to 25 million numbers, holds a negative entry
            or NaN, or has a row that does not sum to 1.

    Warns:
        ReliabilityWarning: if the gap stays above `tolerance`.

    Example:
        >>> import lpi
        >>> found = lpi.information.capacity([[0.9, 0.1], [0.1, 0.9]])
        >>> print(f"{found.value:.4f}")
        0.3681
    """
    table = _probabilities("channel", channel, 2)
    table = table[:, table.any(axis=0)]
    negative_entropy = xlogy(table, table).sum(axis=1)

    def objective(weights: np.ndarray, which: np.ndarray | None = None) -> Local:
        output = np.maximum(weights @ table, _TINY)
        divergence = negative_entropy - np.log(output) @ table.T
        top = divergence.max(axis=1, keepdims=True)
        gap = top[:, 0] - np.sum(weights * divergence, axis=1)
        return Local(divergence, gap, np.exp(divergence - top), table / np.sqrt(output)[:, None])

    weights, (gap,) = maximise(objective, 1, len(table), tolerance)
    warn_of(_unconverged(gap, tolerance))
    value = max(float(np.sum(weights * objective(weights).gradient)), 0.0)
    return Capacity(value, max(float(gap), 0.0), weights[0], bool(gap <= tolerance))


def rate_distortion(
    source: ArrayLike,
    distortion: ArrayLike,
    slope: ArrayLike | None = None,
    level: ArrayLike | None = None,
    tolerance: float = 1e-8,
) -> RateDistortion:
    """The least mutual information at a bound on expected loss.

    Args:
        source: the probability of each value.
        distortion: the loss, with a row for each value and a column for each reproduction. An
            infinite entry forbids that reproduction.
        slope: λ ≥ 0 in exp(−λ loss), which is minus the slope of the curve; or an array of them.
        level: the bound on the expected loss, or an array of them. Give this or `slope`.
        tolerance: the gap to the least rate, in nats, at which the solver stops.

    Returns:
        A `RateDistortion`, with a point of the curve for each slope or level.

    Raises:
        InputError: if `source` is not a vector of probabilities; if `distortion` has the wrong
            shape, over 25 million entries, NaN, or a row with no finite least entry; unless just
            one of `slope` and `level` is given, and is finite; if a slope is negative; or if a
            level is below the least possible loss.

    Warns:
        ReliabilityWarning: if the gap stays above `tolerance`.

    Example:
        >>> import lpi
        >>> found = lpi.information.rate_distortion([0.5, 0.5], [[0, 1], [1, 0]], level=0.1)
        >>> print(f"{found.rate:.4f} nats at slope {found.slope:.2f}")
        0.3681 nats at slope 2.20
    """
    chances, loss = _probabilities("source", source, 1), as_numbers("distortion", distortion)
    if loss.ndim != 2 or len(loss) != len(chances) or loss.size > MOST_ENTRIES:
        raise InputError(
            f"distortion has shape {loss.shape}. It needs a row for each of the source's "
            f"{len(chances):,} values, and at most {MOST_ENTRIES:,} entries."
        )
    loss, chances = loss[chances > 0], chances[chances > 0]
    if not np.isfinite(loss.min(axis=1)).all():
        raise InputError("Each row of distortion needs a finite least entry, and no NaN.")
    if (slope is None) == (level is None):
        raise InputError("Give either slope or level.")
    given = as_finite("slope or level", level if slope is None else slope)
    if slope is None:
        parts = [_at_level(chances, loss, one, tolerance) for one in given.ravel()]
    elif np.any(given < 0):
        raise InputError("slope must be 0 or more: it is the λ in exp(−λ loss).")
    else:
        entries = given.size * max(loss.shape) ** 2
        groups = batch_slices(given.size, 1 + entries // _ENTRIES_AT_ONCE)
        parts = [_at_slopes(chances, loss, given.ravel()[group], tolerance) for group in groups]
    found = [np.concatenate(part) for part in zip(*parts, strict=True)]
    rate, mean_loss, slopes, weights, gap = (
        x.reshape(given.shape + x.shape[1:])[()] for x in found
    )
    warn_of(_unconverged(np.max(gap), tolerance))
    return RateDistortion(rate, mean_loss, slopes, weights, gap, gap <= tolerance)


def _at_slopes(
    chances: np.ndarray, loss: np.ndarray, slopes: np.ndarray, tolerance: float
) -> _Solutions:
    least = loss.min(axis=1, keepdims=True)
    excess = np.where(np.isfinite(loss), loss - least, 0.0)
    kernels = np.isfinite(loss) * np.exp(-slopes[:, None, None] * excess)

    def objective(weights: np.ndarray, which: np.ndarray) -> Local:
        kernel = kernels[which]
        kernel /= np.maximum(kernel @ weights[..., None], _TINY)
        gradient = chances @ kernel
        return Local(gradient, np.log(gradient.max(axis=1)), gradient, kernel.mT * np.sqrt(chances))

    weights, gap = maximise(objective, len(slopes), loss.shape[1], tolerance)
    # At small slopes any weights are within the tolerance, and one reproduction is the optimum.
    single = chances @ loss
    if np.isfinite(single).any():
        corner = np.zeros_like(weights)
        corner[:, np.argmin(single)] = 1.0
        is_optimal = objective(corner, np.arange(len(slopes))).gap < 1e-14
        weights[is_optimal], gap[is_optimal] = corner[is_optimal], 0.0
    totals = np.maximum(kernels @ weights[..., None], _TINY)
    mean_excess = np.sum(kernels * weights[:, None] / totals * excess, axis=2) @ chances
    rate = np.maximum(-slopes * mean_excess - np.log(totals[..., 0]) @ chances, 0)
    mean_loss = mean_excess + chances @ least[:, 0]
    return _Solutions(rate, mean_loss, slopes, weights, np.maximum(gap, 0))


def _at_level(chances: np.ndarray, loss: np.ndarray, level: float, tolerance: float) -> _Solutions:
    lowest = chances @ loss.min(axis=1)
    if level < lowest - 1e-12 * abs(lowest):
        raise InputError(
            f"The level {level:g} is out of reach: the least expected loss is {lowest:g}."
        )
    tried: dict[float, _Solutions] = {}

    def excess(log_slope: float) -> float:
        tried[log_slope] = _at_slopes(chances, loss, np.exp([log_slope]), tolerance / 4)
        return float(tried[log_slope].loss[0] - level)

    if excess(-np.inf) <= 0:
        return tried[-np.inf]
    start = -np.log(tried[-np.inf].loss[0] - lowest)
    high = next((x for x in start + np.arange(0.0, 40, 2) if excess(x) <= 0), None)
    if high is None:
        return tried[max(tried)]
    low = next((x for x in high - np.arange(2.0, 40, 2) if excess(x) > 0), None)
    if low is not None:
        scipy.optimize.brentq(excess, low, high, xtol=1e-7)
    # Sharing time between the two nearest solutions meets the level, even on a straight piece.
    above = tried[max(x for x, found in tried.items() if found.loss[0] > level)]
    below = tried[min(x for x, found in tried.items() if found.loss[0] <= level)]
    share = (level - below.loss[0]) / (above.loss[0] - below.loss[0])
    rate, _, slope, weights, _ = (
        share * a + (1 - share) * b for a, b in zip(above, below, strict=True)
    )
    # Each solution's tangent lies below the curve.
    bound = max(one.rate - one.gap - one.slope * (level - one.loss) for one in tried.values())
    return _Solutions(rate, np.array([level]), slope, weights, np.maximum(rate - bound, 0))


def _probabilities(name: str, values: ArrayLike, ndim: int) -> np.ndarray:
    array = as_numbers(name, values)
    if array.ndim != ndim or not 0 < array.size <= MOST_ENTRIES:
        raise InputError(
            f"{name} has shape {array.shape}. It needs {ndim} axes, and 1 to {MOST_ENTRIES:,} "
            "entries."
        )
    if not np.all(array >= 0):
        raise InputError(f"{name} holds a negative entry or NaN, and so is not probabilities.")
    sums = np.atleast_1d(array.sum(axis=-1))
    wrong = np.abs(sums - 1) > 1e-5
    if wrong.any():
        where = f"Row {np.argmax(wrong)} of {name}" if ndim == 2 else name
        raise InputError(f"{where} sums to {sums[np.argmax(wrong)]:.6g}. It must sum to 1.")
    return array / array.sum(axis=-1, keepdims=True)


def _unconverged(gap: float, tolerance: float) -> list[str]:
    return [] if gap <= tolerance else [f"The solver did not converge: its gap is {gap:.2g} nats."]
