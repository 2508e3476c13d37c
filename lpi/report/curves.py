"""A quantity's prior and posterior densities before and after a change, for drawing."""

from typing import NamedTuple

import jax
import numpy as np
import scipy
from scipy.special import ndtr

from lpi.analysis.changes import Changes
from lpi.distributions.repair import repaired
from lpi.distributions.written import Written
from lpi.families.sample import has_sampler
from lpi.numerics.quantiles import OUTLINE_SCORES
from lpi.runtime.compiling import compiled
from lpi.runtime.precision import inspect_traced

_BINS = 160
_PRIOR_NUMBERS = 200_000


class Curves(NamedTuple):
    x: np.ndarray
    prior: list[np.ndarray]  # before and after; empty where the quantity has no prior of its own
    posterior: list[np.ndarray]
    is_discrete: bool


def curves(changes: Changes, row: int, column: int) -> Curves:
    medians = changes.estimates["median"][[0, row], column]
    posteriors = changes.outline[[0, row], column] + medians[:, None]
    priors = _prior_outlines(changes, row, changes.labels[column])
    low, high = posteriors.min(), posteriors.max()
    if len(priors):  # as much of the prior as leaves the posterior visible
        middle = priors[:, np.abs(OUTLINE_SCORES) < 2.1]
        low, high = np.clip(
            [middle.min(), middle.max()], [3 * low - 2 * high, high], [low, 3 * high - 2 * low]
        )
    is_discrete = bool(changes.is_whole[column] and high - low < _BINS)
    edges = np.linspace(low, high, _BINS + 1)
    if is_discrete:
        edges = np.arange(np.round(low) - 0.5, np.round(high) + 1)
    prior, posterior = (
        [_density(outline, edges, is_discrete) for outline in group]
        for group in (priors, posteriors)
    )
    return Curves((edges[1:] + edges[:-1]) / 2, prior, posterior, is_discrete)


def _prior_outlines(changes: Changes, row: int, label: str) -> np.ndarray:
    site = label.partition("[")[0]
    before, after = (changes.priors[0] or {}).get(site), changes.priors[row]
    entries = [other for other in changes.labels if other.partition("[")[0] == site]
    if (
        before is None
        or after is None
        or not inspect_traced(lambda: has_sampler(before.distribution()))
    ):
        return np.zeros((0, len(OUTLINE_SCORES)))
    values = _drawn([before, after.get(site, before)], len(entries))
    if values.shape[2] != len(entries):
        return np.zeros((0, len(OUTLINE_SCORES)))
    own = values[..., entries.index(label)]
    if own.dtype.kind != "f":
        own = own + np.random.default_rng(0).uniform(-0.5, 0.5, own.shape)
    return np.quantile(own, ndtr(OUTLINE_SCORES), axis=1).T


def _drawn(priors: list[Written], size: int) -> np.ndarray:
    """Shaped (prior, draw, entry)."""
    count = max(2000, _PRIOR_NUMBERS // size)

    def draw(key: jax.Array) -> list[jax.Array]:
        return [repaired(prior.distribution()).sample(key, (count,)) for prior in priors]

    return np.reshape(compiled(draw)(np.zeros(2, np.uint32)), (len(priors), count, -1))


def _density(outline: np.ndarray, edges: np.ndarray, is_discrete: bool) -> np.ndarray:
    below = ndtr(np.interp(edges, outline, OUTLINE_SCORES))
    step = edges[1] - edges[0]
    heights = np.diff(below) / step
    if is_discrete:
        return heights
    width = 0.2 * np.ptp(outline[np.abs(OUTLINE_SCORES) < 0.7]) / step
    return scipy.ndimage.gaussian_filter1d(heights, np.clip(width, 1, 8), mode="reflect")
