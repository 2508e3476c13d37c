"""The conjugate prior of an exponential family, from its cumulant function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from lpi.arrays import Array, PRNGKey
from lpi.distributions.density import Density
from lpi.errors import InputError
from lpi.numerics.newton import Local, implicit, minimise
from lpi.numerics.quadrature.fixed_rule import constrain
from lpi.priors.numerical import Normalised, NumericalPrior, Space, Support, normalise
from lpi.priors.solving import as_floats, is_traced, solve

Cumulant = Callable[[Array], Array]


class Conjugate(NumericalPrior):
    """The density of the natural parameter θ is proportional to exp(n₀ (t₀·θ − M(θ))).

    `conjugate` makes it, and documents the arguments. The methods take one value, or an array of
    them along leading axes.

    Attributes:
        cumulant: M.
        sample_size: n₀.
    """

    arg_constraints = {"mean": constraints.real, "sample_size": constraints.positive}
    arg_constraints |= NumericalPrior.arg_constraints
    pytree_data_fields = ("_mean", "sample_size")
    pytree_aux_fields = ("cumulant",)

    def __init__(
        self, cumulant: Cumulant, mean: ArrayLike, sample_size: ArrayLike, support: Support
    ) -> None:
        self.cumulant = cumulant
        self._mean, self.sample_size = as_floats(mean), as_floats(sample_size)
        space = Space.of(support, self._mean.shape)
        if self._mean.shape != space.shape or self.sample_size.ndim:
            raise InputError(f"mean needs the shape {space.shape}, and sample_size is one number.")
        found = solve(_normalise, (cumulant, space), self._mean, self.sample_size)
        is_sound = is_traced(found) or (np.isfinite(found.log_normaliser) and self.sample_size > 0)
        if not is_sound:
            raise InputError(
                f"The conjugate prior with mean {mean!s} and sample_size {sample_size!s} does not "
                "integrate, or is too skewed for quadrature. The sample size must be positive, and "
                "the mean inside the range of the sufficient statistic."
            )
        super().__init__(space, found)

    def log_kernel(self, value: Array) -> Array:
        return _log_kernel(self.cumulant, self._mean, self.sample_size, value)

    def update(self, sample_mean: ArrayLike, sample_size: float) -> "Conjugate":
        """The posterior after some observations.

        Args:
            sample_mean: the mean of their statistic x.
            sample_size: how many there are.

        Returns:
            Another `Conjugate`.

        Raises:
            InputError: if the posterior does not integrate.
        """
        total = self.sample_size + sample_size
        mean = (self.sample_size * self._mean + sample_size * as_floats(sample_mean)) / total
        return Conjugate(self.cumulant, mean, total, self.support)

    def mean_parameter(self, natural: ArrayLike) -> jax.Array:
        """The mean of x at a natural parameter.

        Args:
            natural: θ.

        Returns:
            μ = ∇M(θ).
        """
        return self._each(jax.grad(self.cumulant), natural)

    def natural_parameter(self, mean: ArrayLike) -> jax.Array:
        """The inverse of `mean_parameter`.

        Args:
            mean: μ.

        Returns:
            θ(μ); NaN outside the range of means.
        """
        return self._each(self._natural, mean)

    def variance_function(self, mean: ArrayLike) -> jax.Array:
        """The variance of x at a mean.

        Args:
            mean: μ.

        Returns:
            V(μ) = ∇²M(θ(μ)), which is a matrix in two dimensions.
        """
        return self._each(lambda one: jax.hessian(self.cumulant)(self._natural(one)), mean)

    def kl_loss(self, statistic: ArrayLike, mean: ArrayLike) -> jax.Array:
        """The loss of describing a statistic by a mean.

        Args:
            statistic: t.
            mean: μ.

        Returns:
            L(t, μ): the KL divergence of one observation with mean t from one with mean μ.
        """
        own, other = self.natural_parameter(statistic), self.natural_parameter(mean)
        event_axes = tuple(range(-self.event_dim, 0))
        product = ((own - other) * jnp.asarray(statistic)).sum(axis=event_axes)
        return product - self._each(self.cumulant, own) + self._each(self.cumulant, other)

    def on_mean(self, support: Constraint) -> Density:
        """The same prior as a density of μ.

        Args:
            support: the range of μ, as a NumPyro constraint.

        Returns:
            A normalised `lpi.Density` with a sampler.
        """

        def log_density(mean: Array) -> jax.Array:
            natural = self._natural(mean)
            variance = jnp.atleast_2d(jax.hessian(self.cumulant)(natural))
            return self.log_prob(natural) - jnp.log(jnp.linalg.det(variance))

        def sample(key: PRNGKey, shape: tuple[int, ...]) -> jax.Array:
            return self.mean_parameter(self.sample(key, shape))

        return Density(log_density, support, self.event_shape, sample)

    def _each(self, function: Callable[[Array], Array], values: ArrayLike) -> jax.Array:
        given = jnp.asarray(values, float)
        found = jnp.asarray(jax.vmap(function)(given.reshape(-1, *self.event_shape)))
        return found.reshape(given.shape[: given.ndim - self.event_dim] + found.shape[1:])

    def _natural(self, mean: Array) -> jax.Array:
        lower, upper = np.transpose(self._space.bounds)

        def local(theta: Array, target: Array) -> Local:
            def dual(flat: Array) -> jax.Array:
                inside = jnp.all((flat > lower) & (flat < upper))
                value = self.cumulant(flat.reshape(self.event_shape)) - flat @ jnp.ravel(target)
                return jnp.where(inside, value, jnp.inf)

            return Local(*jax.value_and_grad(dual)(theta), jax.hessian(dual)(theta))

        centre, _ = constrain(jnp.asarray(self._frame.centre), lower, upper)
        start = jax.lax.stop_gradient(centre)
        still = jax.lax.stop_gradient(mean)
        theta, converged = minimise(lambda x: local(x, still), start, most=200)
        there = local(theta, mean)
        theta = implicit(theta, there.gradient, there.curvature)
        return jnp.where(converged, theta, jnp.nan).reshape(self.event_shape)


def _log_kernel(cumulant: Cumulant, mean: Array, sample_size: Array, theta: Array) -> Array:
    return sample_size * (jnp.sum(mean * theta) - cumulant(theta))


def _normalise(cumulant: Cumulant, space: Space, mean: Array, sample_size: Array) -> Normalised:
    return normalise(space, lambda theta: _log_kernel(cumulant, mean, sample_size, theta))


def conjugate(
    cumulant: Cumulant, mean: ArrayLike, sample_size: ArrayLike, support: Support
) -> Conjugate:
    """The conjugate prior on the natural parameter θ of p(x | θ) ∝ exp(x·θ − cumulant(θ)).

    Args:
        cumulant: the log normaliser M(θ), written with `jax.numpy`.
        mean: the prior guess t₀ at the mean of x: a number, or a vector of two.
        sample_size: n₀, how many observations that guess is worth.
        support: the parameter's range: an interval such as `constraints.positive`, or a pair of
            intervals for two dimensions.

    Returns:
        A `Conjugate` distribution of θ. Its `update` gives the posterior, and its `on_mean` the
        same prior as a density of the mean. With traced arguments that admit no prior, its log
        density is NaN.

    Raises:
        InputError: if `support` is not one or two intervals, if `mean` does not match it or
            `sample_size` is not one positive number, or if the density does not integrate.

    Example:
        >>> import jax.numpy as jnp
        >>> from numpyro.distributions import constraints
        >>> import lpi
        >>> # For Poisson counts, θ is the log of the rate and M(θ) = exp(θ).
        >>> prior = lpi.priors.conjugate(jnp.exp, 3.0, 10.0, constraints.real)
        >>> posterior = prior.update(sample_mean=1.0, sample_size=10)
        >>> print(f"{posterior.expectation(jnp.exp):.2f}")
        2.00
    """
    return Conjugate(cumulant, mean, sample_size, support)
