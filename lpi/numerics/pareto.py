"""Generalized Pareto fits to tails, after Vehtari, Simpson, Gelman, Yao and Gabry (2024)."""

import math
from typing import Any

import numpy as np

from lpi.runtime.precision import namespace


def tail_length(count: int) -> int:
    return int(min(count / 5, 3 * math.sqrt(count)))


def fit_tail(excess: Any) -> tuple[Any, Any]:
    """Zhang and Stephens' shape k and scale, for ascending excesses along the last axis."""
    xp = namespace(excess)
    count = excess.shape[-1]
    candidates = 30 + int(math.sqrt(count))
    largest = xp.maximum(excess[..., -1:], 1e-300)
    relative = excess / largest
    # A tail of tied values would put the quartile at 0.
    quartile = xp.maximum(relative[..., int(count / 4 + 0.5) - 1, None], 1e-30)
    rates = 1 + (1 - np.sqrt(candidates / (np.arange(candidates) + 0.5))) / (3 * quartile)
    shapes = _mean_log1p(-rates, relative)
    profile = count * (xp.log(-rates / shapes) - shapes - 1)
    weights = xp.exp(profile - xp.max(profile, axis=-1, keepdims=True))
    rate = xp.sum(rates * weights, axis=-1) / xp.sum(weights, axis=-1)
    shape = xp.mean(xp.log1p(-rate[..., None] * relative), axis=-1)
    # The usual weak prior, worth ten draws at 0.5.
    return (count * shape + 5) / (count + 10), -shape / rate * largest[..., 0]


def _mean_log1p(rates: Any, values: Any) -> Any:
    """mean(log1p(rate * values)) for each rate, with one logarithm for every eight values."""
    xp, count = namespace(values), values.shape[-1]
    padded = xp.concatenate([values, xp.zeros((*values.shape[:-1], -count % 8))], axis=-1)
    product = 1.0
    for part in xp.split(padded, 8, axis=-1):
        product = product * (1 + rates[..., None] * part[..., None, :])
    return xp.sum(xp.log(product), axis=-1) / count


def tail_shape(values: np.ndarray) -> np.ndarray:
    """Pareto k of the upper tail along the last axis: moments below order 1/k exist."""
    length = tail_length(values.shape[-1])
    tail = np.sort(np.partition(values, -length - 1, axis=-1)[..., -length - 1 :], axis=-1)
    excess = tail[..., 1:] - tail[..., :1]
    with np.errstate(all="ignore"):
        shape, _ = fit_tail(excess)
    # Discrete values tie, and a tail of a few distinct values is no Pareto tail.
    distinct = np.sum(np.diff(tail, axis=-1) > 1e-9 * np.abs(tail[..., 1:]), axis=-1)
    return np.where(distinct >= max(5, length // 8), shape, -np.inf)
