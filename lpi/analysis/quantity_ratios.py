"""Each quantity's own worst-case ratio, and the errors of its mean and gradient."""

from typing import NamedTuple

import numpy as np

from lpi.analysis.local import Influence
from lpi.numerics import weighted
from lpi.posterior.interface import Slope


class QuantityRatios(NamedTuple):
    mean: np.ndarray
    sd: np.ndarray
    ratio: np.ndarray
    mean_mcse: np.ndarray
    sd_mcse: np.ndarray
    ratio_mcse: np.ndarray
    gradient: np.ndarray
    gradient_mcse: np.ndarray


def quantity_ratios(slope: Slope, influence: Influence | None) -> QuantityRatios:
    """The ratio is cᵀ I⁻¹ c / Var, less what the noise in the gradient c adds to it."""
    basis = influence.metric.basis if influence else np.zeros((0, 0))
    white = slope.gradient @ basis
    noise, linear = np.zeros(len(white)), np.zeros(len(white))
    gradient_variance = 0 * slope.gradient
    squared = np.sum(white**2, axis=1)
    mean_mcse = sd_mcse = 0 * slope.mean
    for batch, deviation in slope.batch_deviations():
        assert slope.terms is not None
        weights, values = slope.terms[0][batch], slope.terms[1][batch]
        gradient_variance += deviation**2
        deviation = deviation @ basis
        noise += np.sum(deviation**2, axis=1)
        of_variance = weights @ values**2 / slope.sd**2 - weights.sum()
        linear += (2 * np.sum(deviation * white, axis=1) - squared * of_variance) ** 2
    if slope.terms is not None:
        centred = weighted.Standardised(slope.terms[1], 0.0, 1.0)
        errors = weighted.moment_errors(
            slope.terms[0][None], centred, 0 * slope.mean[None], slope.sd[None]
        )
        mean_mcse, sd_mcse = errors[0][0], errors[1][0]
    ratio = np.clip((squared - noise) / slope.sd**2, 0, influence.ratio if influence else np.nan)
    prior_error = influence.metric.fisher.error_along(influence.vector) if influence else 0.0
    error = np.hypot(np.sqrt(linear) / slope.sd**2, ratio * prior_error)
    gradient_mcse = np.sqrt(gradient_variance)
    return QuantityRatios(
        slope.mean, slope.sd, ratio, mean_mcse, sd_mcse, error, slope.gradient, gradient_mcse
    )
