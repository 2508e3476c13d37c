"""Keep the densities inside users' code at zero beyond their bounds.

`Uniform(0, θ).log_prob(y)` is finite for y > θ unless NumPyro's validation is on. That validation
also rejects a simplex that was saved with six digits, so only its test of the bounds is kept.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
from numpyro.distributions import Distribution
from numpyro.distributions.distribution import validation_enabled

from lpi.distributions.density import Density
from lpi.distributions.structure import constraint_bounds, is_whole_line, parts
from lpi.runtime.patches import patched


@contextmanager
def bounds_enforced(enforced: bool = True) -> Iterator[None]:
    with (
        validation_enabled(enforced),
        patched(Distribution, "validate_args", lambda self, strict=True: None),
        patched(Distribution, "_validate_sample", _is_within_bounds),
    ):
        yield


def runs_users_code(distribution: Any) -> bool:
    return any(
        isinstance(part, Density) or not type(part).__module__.startswith(("numpyro.", "lpi."))
        for part in parts(distribution)
    )


def _is_within_bounds(distribution: Any, value: Any) -> Any:
    lower, upper = constraint_bounds(distribution.support)
    if is_whole_line(lower, upper):
        return True
    inside = jnp.greater_equal(value, lower) & jnp.less_equal(value, upper)
    return inside.all(axis=tuple(range(-distribution.support.event_dim, 0)))
