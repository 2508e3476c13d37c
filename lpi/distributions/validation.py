"""Keep the densities inside users' code at zero beyond their bounds.

`Uniform(0, θ).log_prob(y)` is finite for y > θ unless NumPyro's validation is on. That validation
also rejects a simplex that was saved with six digits, so only its test of the bounds is kept.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
from numpyro.distributions import Distribution

from lpi.arrays import Array
from lpi.distributions.density import Density
from lpi.distributions.structure import constraint_bounds, is_whole_line, parts
from lpi.runtime import patches


def bounds_enforced(
    swaps: Mapping[type, type] = MappingProxyType({}),
) -> AbstractContextManager[None]:
    """For the distributions that this thread makes. `swaps` names classes to make instead."""

    def construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Distribution:
        made = patches.unchecked(swaps.get(kind, kind), args, kwargs)
        if kwargs.get("validate_args") is not False:
            patches.check_values(made, partial(_is_within_bounds, made))
        return made

    return patches.inside(construct=construct)


def runs_users_code(distribution: Distribution) -> bool:
    return any(
        isinstance(part, Density) or not type(part).__module__.startswith(("numpyro.", "lpi."))
        for part in parts(distribution)
    )


def _is_within_bounds(distribution: Distribution, value: Array) -> Array | bool:
    lower, upper = constraint_bounds(distribution.support)
    if is_whole_line(lower, upper):
        return True
    inside = jnp.greater_equal(value, lower) & jnp.less_equal(value, upper)
    return inside.all(axis=tuple(range(-distribution.support.event_dim, 0)))
