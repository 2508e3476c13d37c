"""A `Density` whose function reads traced numbers, with those numbers made its arguments."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from numpyro.distributions.constraints import Constraint

from lpi.arrays import Array
from lpi.distributions.density import Density
from lpi.runtime.float64_replay import replay_in_float64


class Enclosed(Density):
    """The density `formula(numbers, value)`, which can be built again with other numbers."""

    def __init__(
        self,
        formula: Callable[[Sequence[Array], Array], Array],
        numbers: Sequence[Array],
        support: Constraint,
        shape: tuple[int, ...],
    ) -> None:
        self.formula, self.numbers = formula, numbers
        super().__init__(partial(formula, numbers), support, shape)


def opened(density: Density) -> Density:
    """While a model is traced. The sampler is dropped, since it may read the same numbers."""
    kind = int if density.support.is_discrete else float
    traced = jax.make_jaxpr(density.log_prob)(jnp.zeros(density.event_shape, kind))
    numbers = [x for x in traced.consts if isinstance(x, jax.core.Tracer)]
    if not numbers:
        return density
    jaxpr = traced.jaxpr
    fixed = [None if isinstance(x, jax.core.Tracer) else x for x in traced.consts]

    def formula(given: Sequence[Array], value: Array) -> Array:
        supply = iter(given)
        constants = [next(supply) if x is None else x for x in fixed]
        if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            return jax.core.eval_jaxpr(jaxpr, constants, value)[0]
        return replay_in_float64(jaxpr, constants, value)[0]

    return Enclosed(formula, numbers, density.support, density.event_shape)
