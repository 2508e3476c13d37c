"""The conjugate prior of an exponential family, from its cumulant function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from lpi.distributions.density import Density
from lpi.errors import InputError
from lpi.numerics.newton import Local, implicit, minimise
from lpi.numerics.quadrature.fixed_rule import constrain
from lpi.priors.numerical import Normalised, NumericalPrior, Space, normalise
from lpi.priors.solving import as_floats, is_traced, solve

Cumulant = Callable[[Any], Any]


class Conjugate(NumericalPrior):
    """The density of the natural parameter θ is proportional to exp(n₀ (t₀·θ − M(θ))).

    The methods take one value, or an array of them.
    """

    arg_constraints = {"mean": constraints.real, "sample_size": constraints.positive}
    arg_constraints |= NumericalPrior.arg_constraints
    pytree_data_fields = ("_mean", "sample_size")
    pytree_aux_fields = ("cumulant",)

    def __init__(self, cumulant: Cumulant, mean: Any, sample_size: Any, support: Any) -> None:
        self.cumulant, self._mean, self.sample_size = (
            cumulant,
            as_floats(mean),
            as_floats(sample_size),
        )
        space = Space.of(support, self._mean.shape)
        if self._mean.shape != space.shape or self.sample_size.ndim:
            raise InputError(f"mean needs the shape {space.shape}, and sample_size is one number.")
        found = solve(_normalise, (cumulant, space), self._mean, self.sample_size)
        if not is_traced(found) and not (
            np.isfinite(found.log_normaliser) and self.sample_size > 0
        ):
            raise InputError(
                f"The conjugate prior with mean {mean} and sample_size {sample_size} does not "
                "integrate, or is too skewed for quadrature. The sample size must be positive, and "
                "the mean inside the range of the sufficient statistic."
            )
        super().__init__(space, found)

    def log_kernel(self, value: Any) -> Any:
        return _log_kernel(self.cumulant, self._mean, self.sample_size, value)

    def update(self, sample_mean: Any, sample_size: Any) -> "Conjugate":
        """The posterior, after `sample_size` observations whose statistic has this mean."""
        total = self.sample_size + sample_size
        mean = (self.sample_size * self._mean + sample_size * as_floats(sample_mean)) / total
        return Conjugate(self.cumulant, mean, total, self.support)

    def mean_parameter(self, natural: Any) -> Any:
        """μ = ∇M(θ)."""
        return self._each(jax.grad(self.cumulant), natural)

    def natural_parameter(self, mean: Any) -> Any:
        """θ(μ); NaN outside the range of means."""
        return self._each(self._natural, mean)

    def variance_function(self, mean: Any) -> Any:
        """V(μ) = ∇²M(θ(μ))."""
        return self._each(lambda one: jax.hessian(self.cumulant)(self._natural(one)), mean)

    def kl_loss(self, statistic: Any, mean: Any) -> Any:
        """L(t, μ): the KL divergence of one observation with mean t from one with mean μ."""
        own, other = self.natural_parameter(statistic), self.natural_parameter(mean)
        product = ((own - other) * jnp.asarray(statistic)).sum(
            axis=tuple(range(-self.event_dim, 0))
        )
        return product - self._each(self.cumulant, own) + self._each(self.cumulant, other)

    def on_mean(self, support: Any) -> Density:
        """The same prior as a density of μ, which has this support."""

        def log_density(mean: Any) -> Any:
            natural = self._natural(mean)
            variance = jnp.atleast_2d(jax.hessian(self.cumulant)(natural))
            return self.log_prob(natural) - jnp.log(jnp.linalg.det(variance))

        def sample(key: Any, shape: tuple[int, ...]) -> Any:
            return self.mean_parameter(self.sample(key, shape))

        return Density(log_density, support, self.event_shape, sample)

    def _each(self, function: Callable[[Any], Any], values: Any) -> Any:
        values = jnp.asarray(values, float)
        found = jax.vmap(function)(values.reshape(-1, *self.event_shape))
        return found.reshape(values.shape[: values.ndim - self.event_dim] + found.shape[1:])

    def _natural(self, mean: Any) -> Any:
        lower, upper = np.transpose(self._space.bounds)

        def local(theta: Any, target: Any) -> Local:
            def dual(flat: Any) -> Any:
                inside = jnp.all((flat > lower) & (flat < upper))
                value = self.cumulant(flat.reshape(self.event_shape)) - flat @ jnp.ravel(target)
                return jnp.where(inside, value, jnp.inf)

            return Local(*jax.value_and_grad(dual)(theta), jax.hessian(dual)(theta))

        start = jax.lax.stop_gradient(constrain(jnp.asarray(self._frame.centre), lower, upper)[0])
        still = jax.lax.stop_gradient(mean)
        theta, converged = minimise(lambda x: local(x, still), start, most=200)
        theta = implicit(theta, *local(theta, mean)[1:])
        return jnp.where(converged, theta, jnp.nan).reshape(self.event_shape)


def _log_kernel(cumulant: Cumulant, mean: Any, sample_size: Any, theta: Any) -> Any:
    return sample_size * (jnp.sum(mean * theta) - cumulant(theta))


def _normalise(cumulant: Cumulant, space: Space, mean: Any, sample_size: Any) -> Normalised:
    return normalise(space, lambda theta: _log_kernel(cumulant, mean, sample_size, theta))


def conjugate(cumulant: Cumulant, mean: Any, sample_size: Any, support: Any) -> Conjugate:
    """The conjugate prior on the natural parameter θ of p(x | θ) ∝ exp(x·θ − cumulant(θ)).

    Args:
        mean: the prior guess t₀ at the mean of x.
        sample_size: how many observations that guess is worth.
        support: that of θ.
    """
    return Conjugate(cumulant, mean, sample_size, support)
