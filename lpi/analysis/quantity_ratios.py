"""Each quantity's own worst-case ratio, and the gradient of its mean."""

from typing import NamedTuple

import numpy as np

from lpi.posterior.interface import Slope
from lpi.posterior.local import Influence


class QuantityRatios(NamedTuple):
    ratio: np.ndarray
    ratio_mcse: np.ndarray
    gradient: np.ndarray
    gradient_mcse: np.ndarray


def quantity_ratios(
    slope: Slope, influence: Influence | None, has_mean: np.ndarray
) -> QuantityRatios:
    """The ratio is cᵀ I⁻¹ c / Var, less what the noise in the gradient c adds to it."""
    basis = influence.metric.basis if influence else np.zeros((0, 0))
    variance = np.where(has_mean & (slope.sd > 0), slope.sd**2, np.nan)
    white = slope.gradient @ basis
    squared = np.sum(white**2, axis=1)
    noise, linear = np.zeros((2, len(white)))
    gradient_variance = np.zeros_like(slope.gradient)
    for batch in slope.deviations():
        gradient_variance += batch.gradient**2
        deviation = batch.gradient @ basis
        noise += np.sum(deviation**2, axis=1)
        linear += (2 * np.sum(deviation * white, axis=1) - squared * batch.variance / variance) ** 2
    ratio = np.clip((squared - noise) / variance, 0, influence.ratio if influence else np.nan)
    prior_error = influence.metric.fisher.error_along(influence.vector) if influence else 0.0
    error = np.hypot(np.sqrt(linear) / variance, ratio * prior_error)
    hide = np.where(has_mean, 1.0, np.nan)[:, None]
    return QuantityRatios(ratio, error, slope.gradient * hide, np.sqrt(gradient_variance) * hide)
