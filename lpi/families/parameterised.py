"""A function from named values to a distribution, and its derivatives in the hyperparameters."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from lpi.arrays import Array, PyTree, Values
from lpi.distributions.packing import Naming, naming_of
from lpi.distributions.repair import log_prob
from lpi.families.hyperparameters import Layout
from lpi.runtime.batching import each
from lpi.runtime.precision import inspect_traced

# The key under which a point carries the latent values that a conditional prior depends on.
PARENTS = "<parents>"

_MOST_FORWARD = 32
_MOST_UNROLLED = 4

LogDensity = Callable[[Values, Array], Array]
_Entry = TypeVar("_Entry")
_Answer = TypeVar("_Answer")


def nested(key: str, values: Mapping[str, Array]) -> dict[str, PyTree]:
    """An entry of a point that holds other named values, and is batched along with the rest."""
    return {key: values}


def reference_of(points: Mapping[str, _Entry]) -> dict[str, _Entry]:
    """The base against which `points` are compared: same parents, nothing else changed."""
    return {name: value for name, value in points.items() if name == PARENTS}


class Parameterised:
    """A point names only what differs from the base, so `{}` is the base itself."""

    def __init__(
        self, build: Callable[[Values], Distribution], layout: Layout, fixed: Values | None = None
    ) -> None:
        self.build, self.layout = build, layout
        self.base = (fixed or {}) | layout.values

    def at(self, point: Values) -> Distribution:
        values = self.base | point
        return self.build(
            values | {name: jnp.asarray(values[name]) for name in self.layout.members}
        )

    def shift(self, point: Values, step: Array) -> Values:
        return self.layout.shift(self.layout.values | point, step)

    def inspect(self, question: Callable[[Distribution], _Answer]) -> _Answer:
        """A fact about the members' types or shapes."""
        origin = np.zeros(self.layout.size)
        return inspect_traced(lambda step: question(self.at(self.shift({}, step))), origin)

    @cached_property
    def naming(self) -> Naming:
        return self.inspect(naming_of)

    def example(self) -> np.ndarray:
        """Zeros of the shape and type of one value."""
        shape, is_discrete = self.inspect(lambda member: (member.shape(), member.is_discrete))
        return np.zeros(shape, int if is_discrete else float)

    def log_prob(self, point: Values, value: Array) -> jax.Array:
        return log_prob(self.at(point), value)

    def score(
        self, log_density: LogDensity, point: Values, value: Array, unroll: bool = False
    ) -> tuple[Array, Array]:
        """The log density and its gradient. Forward mode survives a NaN in an unused branch.

        `unroll` spares a large batch a short last axis, which XLA does not vectorise.
        """

        def moved(step: Array) -> tuple[Array, Array]:
            result = log_density(self.shift(point, step), value)
            return result, result

        if not self.layout.size:
            return log_density(point, value), jnp.zeros(0)
        if unroll and self.layout.size <= _MOST_UNROLLED:
            here, linear = jax.linearize(lambda step: moved(step)[0], jnp.zeros(self.layout.size))
            return here, jnp.stack([linear(step) for step in np.eye(self.layout.size)])
        derivative = jax.jacfwd if self.layout.size <= _MOST_FORWARD else jax.grad
        gradient, here = derivative(moved, has_aux=True)(jnp.zeros(self.layout.size))
        return here, gradient

    def roughness(
        self, log_density: LogDensity, value: Array, steps: np.ndarray
    ) -> tuple[Array, Array]:
        """The log density and, for a small step in each coordinate, two tests of its score.

        First whether the log density jumps, then how far its change is from the score's forecast.
        """
        centre, score = self.score(log_density, {}, value)
        moves = np.vstack([np.diag(steps), -np.diag(steps)])
        nearby = each(lambda step: log_density(self.shift({}, step), value), moves)
        ahead, behind = nearby.reshape(2, -1)
        smooth = jnp.abs(ahead + behind - 2 * centre) < 0.1
        misfit = jnp.where(smooth, (ahead - behind) / 2 - score * steps, 0.0)
        # The 1 gives rounding a scale where the forecast is exact.
        return centre, jnp.concatenate([~smooth, 1 + misfit])
