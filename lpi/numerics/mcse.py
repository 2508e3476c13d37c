"""Monte Carlo errors of means over draws shaped (chain, draw, ...)."""

import numpy as np
from numpyro.diagnostics import effective_sample_size

BATCHES = 32
_STRETCHES = 256


def effective_size(series: np.ndarray) -> np.ndarray:
    """The effective sample size, capped as Stan caps it for antithetic chains."""
    count = series.shape[0] * series.shape[1]
    size = _by_autocorrelation(series)
    # That sum ends at the first lag without correlation. An ensemble's draws, laid end to end,
    # are correlated only at longer lags, which the means of short stretches do show.
    length = count // _STRETCHES
    if len(series) > 1 or length < 2:
        return size
    means = (
        series[:, : length * _STRETCHES].reshape(1, _STRETCHES, length, *series.shape[2:]).mean(2)
    )
    with np.errstate(all="ignore"):
        by_means = _by_autocorrelation(means) * series.var(axis=(0, 1)) / means.var(axis=(0, 1))
    is_beyond_chance = by_means < size / 2
    return np.where(is_beyond_chance, by_means, size)


def _by_autocorrelation(series: np.ndarray) -> np.ndarray:
    count = series.shape[0] * series.shape[1]
    with np.errstate(all="ignore"):
        size = effective_sample_size(series)
    cap = count * max(np.log10(count), 1.0)
    return np.where(size > 0, np.minimum(size, cap), np.where(np.isnan(size), count, cap))


def mean_error(series: np.ndarray) -> np.ndarray:
    """The standard error of the mean over all draws, allowing for autocorrelation."""
    return np.sqrt(series.var(axis=(0, 1), ddof=1) / effective_size(series))


def batch_slices(count: int, batches: int = BATCHES) -> list[slice]:
    """Contiguous stretches of draws, long enough to be nearly independent of each other."""
    edges = np.linspace(0, count, min(batches, count) + 1).astype(int)
    return [slice(start, stop) for start, stop in zip(edges[:-1], edges[1:], strict=True)]


def batch_sums(terms: np.ndarray, axis: int = 0, batches: int = BATCHES) -> np.ndarray:
    """Sums over each batch of the draws along `axis`. The batches come first."""
    starts = [batch.start for batch in batch_slices(terms.shape[axis], batches)]
    return np.moveaxis(np.add.reduceat(terms, starts, axis=axis), axis, 0)


def sum_variance(deviations: np.ndarray) -> np.ndarray:
    """The variance of a sum, from each batch's deviation from its expected share.

    Correlation across the edges of batches makes plain batch means too small. It shows as
    covariance between neighbours, which is added where it is positive, as in Geyer (1992). The
    divisor is that of Student's variance, since the batches are few.
    """
    count = len(deviations)
    squares = np.sum(deviations**2, axis=0)
    total, is_correlated = squares, True
    for lag in range(1, count // 4 + 1):
        covariance = np.sum(deviations[lag:] * deviations[:-lag], axis=0) * is_correlated
        total = total + 2 * np.maximum(covariance, 0)
        # The next lag counts only if this one is two of its own errors above zero.
        is_correlated = covariance > 2 / np.sqrt(count) * squares
        if not np.any(is_correlated):
            break
    return total * count / (count - 3)


def batch_error(replicates: np.ndarray) -> np.ndarray:
    """The standard error of the mean of estimates made on separate batches."""
    return replicates.std(axis=0, ddof=1) / np.sqrt(len(replicates))


def centre(values: np.ndarray) -> np.ndarray:
    """`values` less their mean over the first axis, and exactly 0 where they do not vary."""
    centred = values - values[0]
    centred -= centred.mean(axis=0)
    return centred
