"""Monte Carlo errors of means over draws shaped (chain, draw, ...)."""

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from lpi.runtime.threads import by_blocks

BATCHES = 20


def effective_size(series: np.ndarray) -> np.ndarray:
    """The effective sample size, capped as Stan caps it for antithetic chains."""
    count = series.shape[0] * series.shape[1]
    with np.errstate(all="ignore"):
        size = effective_sample_size(series)
    cap = count * max(np.log10(count), 1.0)
    return np.where(size > 0, np.minimum(size, cap), np.where(np.isnan(size), count, cap))


def mean_error(series: np.ndarray) -> np.ndarray:
    """The standard error of the mean over all draws, allowing for autocorrelation."""
    return np.sqrt(series.var(axis=(0, 1), ddof=1) / effective_size(series))


def r_hat(series: np.ndarray) -> np.ndarray:
    """Split R-hat of each entry, flattened; 1 for a series that never moves."""
    series = series.reshape(*series.shape[:2], -1)
    with np.errstate(all="ignore"):
        found = by_blocks(lambda block: split_gelman_rubin(series[..., block]), series.shape)
    return np.nan_to_num(found, nan=1.0, posinf=np.inf)


def batch_slices(count: int, batches: int = BATCHES) -> list[slice]:
    """Contiguous stretches of draws, long enough to be nearly independent of each other."""
    edges = np.linspace(0, count, min(batches, count) + 1).astype(int)
    return [slice(start, stop) for start, stop in zip(edges[:-1], edges[1:], strict=True)]


def batch_error(replicates: np.ndarray) -> np.ndarray:
    """The standard error of the mean of estimates made on separate batches."""
    return replicates.std(axis=0, ddof=1) / np.sqrt(len(replicates))


def centre(values: np.ndarray) -> np.ndarray:
    """`values` less their mean over the first axis, and exactly 0 where they do not vary."""
    centred = values - values[0]
    centred -= centred.mean(axis=0)
    return centred
