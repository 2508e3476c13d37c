"""A raw log-density as a NumPyro distribution."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from lpi.arrays import Array, PRNGKey, PyTree, Values
from lpi.distributions.packing import Naming, Packed, Shape, naming_of
from lpi.errors import InputError, unknown_name


class Density(Distribution):
    """Any log-density, to stand wherever a NumPyro distribution does. It need not be normalised.

    The result is a NumPyro distribution with event shape `shape` and no batch shape. Its
    `log_prob` is `log_density` as given: it neither normalises nor looks at the support.

    With a dict for `support` it is a joint density of named parameters, for `lpi.Problem` and
    `lpi.fisher`. The functions then take and give dicts, and an event is their entries end to end.

    Args:
        log_density: maps one value of shape `shape` to a number, with `jax.numpy`.
        support: a NumPyro constraint, or a dict of them. A scalar one applies to every element.
        shape: the shape of one value; or a dict of shapes, for the names that are not scalars.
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
        >>> support = {"mu": constraints.real, "tau": constraints.positive}
        >>> joint = lpi.Density(lambda p: -p["tau"] * (1 + p["mu"] ** 2), support)
        >>> print(f"{joint.log_prob({'mu': 1.0, 'tau': 2.0}):.1f}")
        -4.0
    """

    pytree_data_fields = ("_support",)
    pytree_aux_fields = ("log_density", "_sample", "_shape")

    def __init__(
        self,
        log_density: Callable[..., ArrayLike],
        support: constraints.Constraint | Mapping[str, constraints.Constraint] = constraints.real,
        shape: int | Shape | Mapping[str, int | Shape] = (),
        sample: Callable[..., PyTree] | None = None,
    ) -> None:
        if not callable(log_density):
            raise InputError("log_density must be a function of one value, such as lambda x: -x*x.")
        if isinstance(support, Mapping):
            support = _packed(support, shape or {})
            shape = support.naming.size
            log_density, sample = _of_vectors(support.naming, log_density, sample)
        shape = _checked_shape(support, shape)
        self.log_density, self._sample, self._shape = log_density, sample, shape
        extra = len(shape) - support.event_dim
        self._support = constraints.independent(support, extra) if extra else support
        super().__init__((), shape)

    def log_prob(self, value: Array | float | Values) -> jax.Array:
        """`log_density` at each value.

        Args:
            value: one value, or an array of them along leading axes.

        Returns:
            An array with those leading axes.

        Raises:
            InputError: if `log_density` returns more than one number for a value.
        """
        return self._log_prob(naming_of(self).packed(value) if isinstance(value, dict) else value)

    def _log_prob(self, value: Array | float) -> jax.Array:
        leading = jnp.shape(value)[: jnp.ndim(value) - self.event_dim]
        if leading:
            flat = jnp.reshape(value, (-1, *self.event_shape))
            return jax.vmap(self._log_prob)(flat).reshape(leading)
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


def _checked_shape(support: constraints.Constraint, shape: object) -> Shape:
    if not isinstance(support, constraints.Constraint):
        raise InputError(
            "support must be a NumPyro constraint, such as constraints.positive or "
            f"constraints.interval(0, 1), not {support!r}."
        )
    if isinstance(shape, Mapping):
        raise InputError(
            "shape is a dict, so support must be one too, with an entry for each name."
        )
    found = tuple(np.atleast_1d(np.asarray(shape, int)).tolist())
    if support.event_dim > len(found):
        raise InputError(f"The support {support} holds arrays: give the Density its shape=.")
    return found


def _packed(supports: Mapping[str, constraints.Constraint], shapes: object) -> Packed:
    if not supports or not isinstance(shapes, Mapping):
        raise InputError(
            "Named parameters need a support for each, and shape as a dict such as {'mu': (3,)}."
        )
    for name in shapes.keys() - supports.keys():
        raise unknown_name(name, supports, "parameter in shape:")
    return Packed(supports, {n: _checked_shape(s, shapes.get(n, ())) for n, s in supports.items()})


def _of_vectors(
    naming: Naming, log_density: Callable[..., ArrayLike], sample: Callable[..., PyTree] | None
) -> tuple[Callable[..., ArrayLike], Callable[..., PyTree] | None]:
    """The user's functions of dicts, as functions of the packed vector."""

    def density(vector: Array) -> ArrayLike:
        return log_density(naming.named(vector))

    if sample is None:
        return density, None
    return density, functools.wraps(sample)(lambda *given: naming.packed(sample(*given)))
