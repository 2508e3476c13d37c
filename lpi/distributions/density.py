"""A raw log-density as a NumPyro distribution."""

import inspect
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from lpi.arrays import Array, PRNGKey
from lpi.errors import InputError


class Density(Distribution):
    """Any log-density, to stand wherever a NumPyro distribution does. It need not be normalised.

    The result is a NumPyro distribution with event shape `shape` and no batch shape. Its
    `log_prob` is `log_density` as given: it neither normalises nor looks at the support.

    Args:
        log_density: maps one value of shape `shape` to a number, with `jax.numpy`.
        support: a NumPyro constraint. A scalar one applies to every element.
        shape: the shape of one value.
        sample: optional; `sample(key)` for one draw, or `sample(key, sample_shape)` for many.

    Raises:
        InputError: if `log_density` is not a function, `support` is not a constraint, or `support`
            has more axes than `shape`.

    Example:
        >>> from numpyro.distributions import constraints
        >>> import lpi
        >>> def exponential(rate):
        ...     return lpi.Density(lambda x: -rate * x, constraints.positive)
        >>> print(f"{exponential(2.0).log_prob(1.5):.1f}")
        -3.0
        >>> print(lpi.fisher(exponential, {"rate": 2.0}).matrix.round(4))
        [[0.25]]
    """

    pytree_data_fields = ("_support",)
    pytree_aux_fields = ("log_density", "_sample", "_shape")

    def __init__(
        self,
        log_density: Callable[..., ArrayLike],
        support: constraints.Constraint = constraints.real,
        shape: int | tuple[int, ...] = (),
        sample: Callable[..., Array] | None = None,
    ) -> None:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        if not callable(log_density):
            raise InputError("log_density must be a function of one value, such as lambda x: -x*x.")
        if not isinstance(support, constraints.Constraint):
            raise InputError(
                "support must be a NumPyro constraint, such as constraints.positive or "
                f"constraints.interval(0, 1), not {support!r}."
            )
        if support.event_dim > len(shape):
            raise InputError(f"The support {support} holds arrays: give the Density its shape=.")
        self.log_density, self._sample, self._shape = log_density, sample, shape
        extra = len(shape) - support.event_dim
        self._support = constraints.independent(support, extra) if extra else support
        super().__init__((), shape)

    def log_prob(self, value: Array | float) -> jax.Array:
        """`log_density` at each value.

        Args:
            value: one value, or an array of them along leading axes.

        Returns:
            An array with those leading axes.

        Raises:
            InputError: if `log_density` returns more than one number for a value.
        """
        leading = jnp.shape(value)[: jnp.ndim(value) - self.event_dim]
        if leading:
            flat = jnp.reshape(value, (-1, *self.event_shape))
            return jax.vmap(self.log_prob)(flat).reshape(leading)
        result = jnp.asarray(self.log_density(value), float)
        if result.size != 1:
            raise InputError(
                f"log_density returned shape {result.shape} for one value of shape "
                f"{self.event_shape}. Sum it to one number."
            )
        return result.reshape(())

    def sample(self, key: PRNGKey, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws from the sampler that was given.

        Args:
            key: a JAX key.
            sample_shape: the leading axes of the result.

        Returns:
            An array shaped `sample_shape + shape`.

        Raises:
            NotImplementedError: if no sampler was given.
            InputError: if the sampler returns the wrong number of entries.
        """
        if self._sample is None:
            raise NotImplementedError("This Density was given no sampler.")
        count = math.prod(sample_shape)
        if len(inspect.signature(self._sample).parameters) == 1:
            draws = jax.vmap(self._sample)(jax.random.split(key, count))
        else:
            draws = self._sample(key, (count,))
        if jnp.size(draws) != count * math.prod(self.event_shape):
            raise InputError(
                f"The Density's sampler gave shape {jnp.shape(draws)} for {count} draws of shape "
                f"{self.event_shape}. Write it as sample(key) or sample(key, sample_shape)."
            )
        return jnp.reshape(draws, sample_shape + self.event_shape)
