"""Whether a draw lies in a support, allowing for float32 and for files with six digits."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint

from lpi.arrays import Array
from lpi.distributions.structure import bounds, element_constraint, peel

_ROUNDING = 1e-5
_SUM_ROUNDING = 1e-3


def snap(value: Array, lower: Array | float, upper: Array | float) -> Array:
    """`value`, put back on a bound that rounding took it past."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    for bound, side in ((lower, -1), (upper, 1)):
        if isinstance(bound, jax.Array) or np.any(np.isfinite(bound) & (bound != 0)):
            excess = side * (value - bound)
            value = jnp.where((excess > 0) & (excess < _ROUNDING * jnp.abs(bound)), bound, value)
    return value


def contains(distribution: Distribution, value: Array) -> jax.Array:
    core, _, mask = peel(distribution)
    lower, upper = bounds(core)
    value = snap(value, lower, upper)
    inside = (value >= lower) & (value <= upper)
    support = element_constraint(core.support)
    if support.is_discrete:
        inside &= value == jnp.round(value)
    inside = inside.all(axis=tuple(range(-core.event_dim, 0)))
    shaped = _has_shape(support, value)
    if shaped is not None:
        inside &= shaped.all(axis=tuple(range(support.event_dim - core.event_dim, 0)))
    return jnp.all(inside | jnp.logical_not(mask))


def _has_shape(support: Constraint, value: Array) -> jax.Array | None:
    """The conditions that tie a value's entries together; None where there are none."""
    if support is constraints.simplex:
        return jnp.abs(value.sum(-1) - 1) < _SUM_ROUNDING
    if support is constraints.ordered_vector or support is constraints.positive_ordered_vector:
        return jnp.all(jnp.diff(value) >= 0, axis=-1)
    if isinstance(support, constraints.zero_sum):
        axes = tuple(range(-support.event_dim, 0))
        slack = _SUM_ROUNDING * jnp.abs(value).sum(axes)
        largest_sums = [jnp.abs(value.sum(axis, keepdims=True)).max(axes) for axis in axes]
        return jnp.stack([total <= slack for total in largest_sums]).all(0)
    if support is constraints.sphere:
        return jnp.abs(jnp.linalg.norm(value, axis=-1) - 1) < _SUM_ROUNDING
    if support is constraints.corr_cholesky or support is constraints.corr_matrix:
        if support is constraints.corr_cholesky:
            diagonal = jnp.sum(jnp.tril(value) ** 2, -1)
        else:
            diagonal = jnp.diagonal(value, 0, -2, -1)
        return jnp.all(jnp.abs(diagonal - 1) < _SUM_ROUNDING, axis=-1)
    return None
