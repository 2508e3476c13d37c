"""A quantity's prior and posterior densities before and after a change, for drawing."""

from typing import NamedTuple

import numpy as np
import scipy

from lpi.analysis.changes import Changes
from lpi.posterior.exact import FamilyPosterior
from lpi.posterior.quantities import Quantities
from lpi.runtime.batching import take

_BINS = 160

Points = tuple[np.ndarray, np.ndarray]  # values and their weights


class Densities(NamedTuple):
    x: np.ndarray
    prior: list[np.ndarray]  # before and after; empty where the quantity has no prior of its own
    posterior: list[np.ndarray]
    is_discrete: bool


def densities(changes: Changes, move: int, column: int) -> Densities:
    evaluator, label = changes.evaluator, changes.labels[column]
    points = [take(changes.points, index) for index in (0, move)]
    posteriors = [evaluator.posterior.values(point, column) for point in points]
    priors: list[Points] = []
    family = evaluator.problem.prior_family(label)
    if family is not None:
        site, own = family[0], FamilyPosterior(family[1], Quantities(None, {}))
        entry = [name for name in changes.labels if name.partition("[")[0] == site].index(label)
        for point in points:
            values, weights, _ = own.weighted(
                {n: v for n, v in point.items() if n in family[1].base}
            )
            priors.append((values.reshape(len(values), -1)[:, entry], weights))
    ends = np.array([_quantiles(*each, [0.001, 0.999]) for each in posteriors])
    low, high = ends.min(), ends.max()
    if priors:  # as much of the prior as leaves the posterior visible
        wide = np.array([_quantiles(*each, [0.02, 0.98]) for each in priors])
        low, high = np.clip(
            [wide.min(), wide.max()], [3 * low - 2 * high, high], [low, 3 * high - 2 * low]
        )
    values = posteriors[0][0]
    is_discrete = np.allclose(values, np.round(values), 0, 1e-9) and high - low < _BINS
    edges = np.linspace(low, high, _BINS + 1)
    if is_discrete:
        edges = np.arange(np.round(low) - 0.5, np.round(high) + 1)
    prior, posterior = (
        [_density(*each, edges, is_discrete) for each in group] for group in (priors, posteriors)
    )
    return Densities((edges[1:] + edges[:-1]) / 2, prior, posterior, is_discrete)


def _quantiles(values: np.ndarray, weights: np.ndarray, levels: list[float]) -> np.ndarray:
    return np.quantile(values, levels, weights=weights, method="inverted_cdf")


def _density(
    values: np.ndarray, weights: np.ndarray, edges: np.ndarray, is_discrete: bool
) -> np.ndarray:
    step = edges[1] - edges[0]
    width = 0.15 * np.ptp(_quantiles(values, weights, [0.25, 0.75])) / step
    heights = np.histogram(values, edges, weights=weights)[0] / step
    if is_discrete:
        return heights
    return scipy.ndimage.gaussian_filter1d(heights, np.clip(width, 1, 8), mode="reflect")
