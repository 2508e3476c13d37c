"""Importance weights: Pareto smoothing, and the pooling of several samples."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from lpi.numerics.pareto import fit_tail, shape_limit, tail_length
from lpi.runtime.precision import namespace, settled
from lpi.runtime.threads import by_blocks

_FEWEST_EFFECTIVE = 50
_FEWEST_SHARED = 10
_THINNING = 4
_FINITE_VARIANCE = 0.5
_BOUNDED = 0.25
_EVEN = 3  # the largest weight over the mean
_MOST_STRAIN = 0.06


class Weights(NamedTuple):
    values: Any  # smoothed; they sum to 1 along the last axis
    pareto_k: Any  # -inf where the weights have no tail
    effective_size: Any
    skew_k: Any  # a second estimate of k, from all the log weights

    @property
    def strain(self) -> Any:
        """How much an estimate rests on a tail that the draws have barely seen."""
        return self.pareto_k.clip(0) / self.effective_size**0.5

    @property
    def widening(self) -> tuple[Any, Any]:
        """Factors for the errors of a mean, and of a spread. Batches cannot show an unseen tail.

        They are set so that the errors hold in `benchmarks.coverage`.
        """
        return 1 + 20 * self.strain, 1 + 60 * self.strain


def smooth(log_weights: Any) -> Weights:
    """Along the last axis, on NumPy or JAX arrays."""
    if namespace(log_weights) is np and log_weights.ndim == 2:
        return by_blocks(lambda rows: _smooth(log_weights[rows]), log_weights.shape, axis=0)
    return _smooth(log_weights)


def _smooth(log_weights: Any) -> Weights:
    xp, length = namespace(log_weights), tail_length(log_weights.shape[-1])
    log_weights = settled(log_weights)
    shifted = log_weights - xp.max(log_weights, axis=-1, keepdims=True)
    where = _largest(shifted, length + 1)
    weights = xp.exp(shifted)
    tail = xp.take_along_axis(weights, where, axis=-1)
    cutoff, excess = tail[..., :1], xp.maximum(tail[..., 1:] - tail[..., :1], 0.0)
    shape, scale = fit_tail(excess)
    # A few distinct values, as a discrete latent or a moved bound gives, are no Pareto tail.
    has_tail = xp.sum(xp.diff(tail, axis=-1) > 1e-12 * tail[..., 1:], axis=-1) > length // 8
    # Unless they are so few because nearly all weights underflow.
    shape = xp.where(has_tail, shape, xp.where(cutoff[..., 0] > 0, -np.inf, np.inf))
    # Nor is there one where a few weights, as beyond a kink, stand just above even ones.
    is_even = xp.mean(weights, axis=-1) > 1 / _EVEN
    shape = xp.where(is_even & (shape >= shape_limit(weights.shape[-1])), -np.inf, shape)
    levels = np.log1p(-(np.arange(length) + 0.5) / length)
    fitted = cutoff + scale[..., None] * xp.expm1(-shape[..., None] * levels) / shape[..., None]
    fitted = xp.where(xp.isfinite(shape)[..., None], xp.minimum(fitted, 1.0), tail[..., 1:])
    if xp is np:
        np.put_along_axis(weights, where[..., 1:], fitted, axis=-1)
    else:
        weights = jnp.put_along_axis(weights, where[..., 1:], fitted, axis=-1, inplace=False)
    weights *= 1 / xp.sum(weights, axis=-1, keepdims=True)
    return Weights(weights, shape, 1 / xp.sum(weights**2, axis=-1), _skew_shape(shifted))


def _skew_shape(log_weights: Any) -> Any:
    """Third cumulant over twice the second: k itself for Pareto weights or a widened Normal."""
    xp = namespace(log_weights)
    values = xp.maximum(log_weights, -1e9).astype(np.float32)  # ample for a diagnostic
    alive = (values > -1e9).astype(np.float32)
    values *= alive
    mean = xp.sum(values, axis=-1, keepdims=True) / xp.sum(alive, axis=-1, keepdims=True)
    centred = values - mean * alive
    squares = centred * centred
    return xp.sum(squares * centred, axis=-1) / (2 * xp.sum(squares, axis=-1) + 1e-30)


def is_reliable(weights: Weights) -> Any:
    count = weights.values.shape[-1]
    enough = weights.effective_size >= min(_FEWEST_EFFECTIVE, count / 4)
    enough &= weights.strain < _MOST_STRAIN
    # Draws that miss a wider prior's tail give a low pareto_k, a low sd and a low error at once.
    # Their skew still shows it, but says nothing where the weights are plainly bounded.
    has_variance = (weights.skew_k < _FINITE_VARIANCE) | (weights.pareto_k < _BOUNDED)
    return (weights.pareto_k < shape_limit(count)) & enough & has_variance


def weights_kl(log_weights: Any, reference: Any) -> Any:
    """KL between two weightings of the same draws, along the last axis."""
    xp = namespace(log_weights, reference)

    def normalised(values: Any) -> Any:
        values = values - xp.max(values, axis=-1, keepdims=True)
        return values - xp.log(xp.sum(xp.exp(values), axis=-1, keepdims=True))

    own = normalised(log_weights)
    gap = xp.where(xp.isneginf(own), 0.0, own - normalised(reference))
    return xp.maximum(xp.sum(xp.exp(own) * gap, axis=-1), 0.0)


def _largest(values: Any, count: int) -> Any:
    """Where the `count` largest values are, in ascending order."""
    if namespace(values) is np:
        where = np.argpartition(values, -count, axis=-1)[..., -count:]
        return np.take_along_axis(where, np.take_along_axis(values, where, -1).argsort(-1), -1)
    # XLA has a fast top_k for float32 alone. The values themselves stay float64.
    # Unless its result is settled, XLA sorts the whole row instead.
    return settled(jax.lax.top_k(values.astype(np.float32), count))[1][..., ::-1]


def pooled_log_density(log_densities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The equal mixture of several unnormalised densities, at an equal number of draws of each.

    `log_densities` is shaped (density, draw). The normalising constants are those that make the
    mixture consistent with the pooled draws (Geyer's reverse logistic regression). They are known
    only within a group of densities whose draws overlap, so each one's group is returned too.
    """
    count = len(log_densities)
    # A density's own draws are its typical ones, so their level is a fair start.
    start = np.median(np.diagonal(log_densities.reshape(count, count, -1)), axis=0)
    relative = log_densities - start[:, None]
    top = relative.max(axis=0)
    densities = np.exp(relative - top)
    some = densities[:, ::_THINNING].copy()  # enough to steer by

    def totals(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        factors = np.exp(-np.clip(offsets, -300, 300))
        return factors, factors @ densities

    def loss(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        factors, total = totals(offsets)
        shares = factors * (densities @ (1 / total)) / len(total)
        return np.log(total).mean() - np.log(factors).mean(), 1 / count - shares

    def overlaps(offsets: np.ndarray) -> np.ndarray:
        factors = np.exp(-np.clip(offsets, -300, 300))
        share = some / (factors @ some)
        return share @ share.T * _THINNING * np.outer(factors, factors)

    def curvature(offsets: np.ndarray) -> np.ndarray:
        shared = overlaps(offsets) / len(top)
        return np.diag(shared.sum(axis=1) + 1e-12) - shared

    options = {"gtol": 1e-6, "initial_trust_radius": 10.0, "max_trust_radius": 1e6}
    found = scipy.optimize.minimize(
        loss, np.zeros(count), jac=True, hess=curvature, method="trust-ncg", options=options
    )
    links = overlaps(found.x) > _FEWEST_SHARED
    groups = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    return top + np.log(totals(found.x)[1]), groups
