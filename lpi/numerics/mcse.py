"""Monte Carlo errors of means over draws shaped (chain, draw, ...)."""

import numpy as np
from numpyro.diagnostics import effective_sample_size

BATCHES = 32


def effective_size(series: np.ndarray) -> np.ndarray:
    """The effective sample size, capped as Stan caps it for antithetic chains."""
    count = series.shape[0] * series.shape[1]
    with np.errstate(all="ignore"):
        size = effective_sample_size(series)
        cap = count * max(np.log10(count), 1.0)
        size = np.where(size > 0, np.minimum(size, cap), np.where(np.isnan(size), count, cap))
        # That sum ends at the first lag without correlation. An ensemble's draws, laid end to
        # end, are correlated only at longer lags, which batches do see.
        flat = centre(series.reshape(count, *series.shape[2:]).astype(float))
        by_batches = np.sum(flat**2, axis=0) * count / sum_variance(batch_sums(flat))
    is_beyond_chance = by_batches < size / 3
    return np.where(is_beyond_chance, by_batches, size)


def mean_error(series: np.ndarray) -> np.ndarray:
    """The standard error of the mean over all draws, allowing for autocorrelation."""
    return np.sqrt(series.var(axis=(0, 1), ddof=1) / effective_size(series))


def batch_slices(count: int, batches: int = BATCHES) -> list[slice]:
    """Contiguous stretches of draws, long enough to be nearly independent of each other."""
    edges = np.linspace(0, count, min(batches, count) + 1).astype(int)
    return [slice(start, stop) for start, stop in zip(edges[:-1], edges[1:], strict=True)]


def batch_sums(terms: np.ndarray, axis: int = 0) -> np.ndarray:
    """Sums over each batch of the draws along `axis`. The batches come first."""
    starts = [batch.start for batch in batch_slices(terms.shape[axis])]
    return np.moveaxis(np.add.reduceat(terms, starts, axis=axis), axis, 0)


def sum_variance(deviations: np.ndarray) -> np.ndarray:
    """The variance of a sum, from each batch's deviation from its expected share.

    Correlation across the edges of batches makes plain batch means too small. It shows as
    covariance between neighbours, which is added where it is positive, as in Geyer (1992). The
    divisor is that of Student's variance, since the batches are few.
    """
    count = len(deviations)
    neighbours = np.sum(deviations[1:] * deviations[:-1], axis=0)
    return (np.sum(deviations**2, axis=0) + 2 * np.maximum(neighbours, 0)) * count / (count - 3)


def batch_error(replicates: np.ndarray) -> np.ndarray:
    """The standard error of the mean of estimates made on separate batches."""
    return replicates.std(axis=0, ddof=1) / np.sqrt(len(replicates))


def centre(values: np.ndarray) -> np.ndarray:
    """`values` less their mean over the first axis, and exactly 0 where they do not vary."""
    centred = values - values[0]
    centred -= centred.mean(axis=0)
    return centred
