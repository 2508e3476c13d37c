"""Supports of one or two dimensions, laid out as boxes for quadrature."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from lpi.arrays import Array
from lpi.distributions.structure import bounds, element_constraint


class Chart(NamedTuple):
    bounds: Array  # (axis, 2)
    place: Callable[
        [Array], tuple[Array, Array | float]
    ]  # coordinates -> a value and the log Jacobian


def chart(distribution: Distribution) -> Chart | None:
    """For one element of `distribution`; None where its support is no such box."""
    shape, support = distribution.event_shape, element_constraint(distribution.support)
    lower, upper = bounds(distribution)
    if support is constraints.simplex and shape in ((2,), (3,)):
        return Chart(np.array([[0.0, 1.0]] * (shape[0] - 1)), _break_stick)
    if isinstance(support, constraints.multinomial) and shape in ((2,), (3,)):
        total = jnp.reshape(upper, ())

        def counts(x: Array) -> tuple[jax.Array, jax.Array]:
            rest = total - x.sum()
            return jnp.append(x, jnp.maximum(rest, 0)).astype(int), jnp.log(rest >= 0)

        return Chart(jnp.array([[0.0, total]] * (shape[0] - 1)), counts)
    ordered = (constraints.ordered_vector, constraints.positive_ordered_vector)
    if shape == (2,) and support in ordered:
        return Chart(np.array([[lower, np.inf], [0, np.inf]]), lambda x: (jnp.cumsum(x), 0.0))
    ties_entries = support.event_dim and not getattr(support, "is_box", False)
    if ties_entries or math.prod(shape) not in (1, 2):
        return None
    ends = [jnp.broadcast_to(jnp.squeeze(end), (math.prod(shape),)) for end in (lower, upper)]
    kind = int if support.is_discrete else float
    return Chart(jnp.stack(ends, axis=1), lambda x: (x.reshape(shape).astype(kind), 0.0))


def _break_stick(x: Array) -> tuple[jax.Array, jax.Array | float]:
    if len(x) == 1:
        return jnp.stack([x[0], 1 - x[0]]), 0.0
    rest = 1 - x[0]
    return jnp.stack([x[0], rest * x[1], rest * (1 - x[1])]), jnp.log(rest)
