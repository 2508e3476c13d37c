"""R-hat and tail ESS of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).

Series are shaped (chain, draw, ...), and results have one entry for each of the rest, flattened.
"""

import numpy as np
from scipy.special import ndtri

from lpi.numerics.mcse import effective_size
from lpi.runtime.threads import by_blocks


def r_hat(series: np.ndarray) -> np.ndarray:
    """Split, rank-normalised and folded; 1 for a series that never moves."""
    halves = _halves(series)
    folded = np.abs(halves - np.median(halves, axis=(0, 1)))
    return np.maximum(_classic(_normal_scores(halves)), _classic(_normal_scores(folded)))


def tail_size(series: np.ndarray) -> np.ndarray:
    """The smaller effective sample size of the 5% and the 95% quantile."""
    halves = _halves(series)
    ends = np.quantile(halves, [0.05, 0.95], axis=(0, 1))
    return np.minimum(*(effective_size(1.0 * (halves <= end)) for end in ends))


def least_mixed(series: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` entries, those whose chains differ most. Ranking thousands would be slow."""
    series = series.reshape(*series.shape[:2], -1)
    if series.shape[2] <= most:
        return series

    def disagreement(block: slice) -> np.ndarray:
        # The shares of a chain beyond each quartile show its centre and its spread, as ranks do.
        part = series[..., block]
        some = part[:, :: max(1, part.shape[0] * part.shape[1] // 64)]
        length = part.shape[1] // 2
        shares = [
            np.mean(half < quartile, axis=1)
            for quartile in np.quantile(some, [0.25, 0.75], axis=(0, 1))
            for half in (part[:, :length], part[:, length:])
        ]
        return np.reshape(shares, (2, -1, part.shape[2])).var(axis=1).sum(axis=0)

    return series[..., np.argsort(-by_blocks(disagreement, series.shape))[:most]]


def _halves(series: np.ndarray) -> np.ndarray:
    series, length = series.reshape(*series.shape[:2], -1), series.shape[1] // 2
    return np.concatenate([series[:, :length], series[:, -length:]], dtype=float)


def _normal_scores(series: np.ndarray) -> np.ndarray:
    columns = series.reshape(-1, series.shape[2]).T
    count = columns.shape[1]
    ranks = np.empty_like(columns)
    for index, column in enumerate(columns):
        _, where, ties = np.unique(column, return_inverse=True, return_counts=True)
        ranks[index] = (np.cumsum(ties) - (ties - 1) / 2)[where]
    return ndtri((ranks.T - 3 / 8) / (count + 1 / 4)).reshape(series.shape)


def _classic(series: np.ndarray) -> np.ndarray:
    length = series.shape[1]
    within = series.var(axis=1, ddof=1).mean(axis=0)
    between = series.mean(axis=1).var(axis=0, ddof=1)
    with np.errstate(all="ignore"):
        found = np.sqrt((length - 1) / length + between / within)
    return np.where(np.ptp(series, axis=(0, 1)) > 0, found, 1.0)
