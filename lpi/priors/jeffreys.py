"""Jeffreys' prior for any likelihood."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from lpi.arrays import Array, PRNGKey
from lpi.errors import InputError
from lpi.information.channels import Likelihood
from lpi.numerics.quadrature.fixed_rule import constrain, first_frame
from lpi.priors import outcomes
from lpi.priors.numerical import Normalised, NumericalPrior, Space, Support, normalise
from lpi.priors.solving import is_traced, solve

LogKernel = Callable[[Likelihood, Array], Array]


class FromLikelihood(NumericalPrior):
    """A prior that may be improper. Its log density is then the kernel, which NUTS can use."""

    pytree_data_fields = ("proper",)
    pytree_aux_fields = ("likelihood",)
    has_no_constants = True

    def __init__(self, likelihood: Likelihood, space: Space, log_kernel: LogKernel) -> None:
        # On an interval the mass seldom needs a search, which would double the time to compile.
        is_interval = not space.shape and bool(np.isfinite(space.bounds).all())
        found = solve(_normalise, (log_kernel, likelihood, space, not is_interval))
        if is_interval and (is_traced(found) or np.isnan(found.log_normaliser)):
            found = solve(_normalise, (log_kernel, likelihood, space, True))
        self.likelihood = likelihood
        self.proper: jax.Array | bool
        log_normaliser: Array | float
        if is_traced(found):
            self.proper = ~jnp.isnan(found.log_normaliser)
            log_normaliser = jnp.where(self.proper, found.log_normaliser, 0.0)
        else:
            self.proper = not np.isnan(found.log_normaliser)
            if not self.proper and found.is_undefined:
                raise InputError(
                    "This prior's density is zero or cannot be computed on part of the support. "
                    "The likelihood must be valid there and depend on the parameter, and its "
                    "outcomes must have no distant modes. Narrow the support."
                )
            log_normaliser = found.log_normaliser if self.proper else 0.0
        super().__init__(space, found._replace(log_normaliser=log_normaliser))

    def __repr__(self) -> str:
        prefix = "improper " if self.proper is False else ""
        return f"<{prefix}{type(self).__name__} prior on {self.support}>"

    def sample(self, key: PRNGKey, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        if self.proper is False:
            # NumPyro's initialisation expects this error of an improper prior.
            raise ImproperError(f"{self!r} has no draws and no moments. Give it a bounded support.")
        return super().sample(key, sample_shape)

    def expectation(self, function: Callable[[Array], ArrayLike]) -> jax.Array:
        return jnp.where(self.proper, super().expectation(function), jnp.nan)


class ImproperError(InputError, NotImplementedError):
    """Draws were asked of a prior that does not integrate."""

    pass


class Jeffreys(FromLikelihood):
    """The result of `jeffreys`.

    Attributes:
        likelihood: as it was given.
        proper: whether the density integrates.
    """

    def __init__(self, likelihood: Likelihood, support: Support) -> None:
        space = Space.of(support)
        if space.discrete:
            raise InputError("Jeffreys' prior needs a real parameter. For integers use reference.")
        moves = solve(_support_moves, (likelihood, space))
        if not is_traced(moves) and moves:
            raise InputError(
                "The likelihood's support moves with the parameter, so it has no Fisher "
                "information and no Jeffreys prior. max_data_information needs none."
            )
        super().__init__(likelihood, space, _log_kernel)

    def log_kernel(self, value: Array) -> jax.Array:
        return _log_kernel(self.likelihood, value)


def _log_kernel(likelihood: Likelihood, theta: Array) -> jax.Array:
    matrix = outcomes.fisher(likelihood, theta)
    # The determinant as a product of pivots, which does not overflow.
    rest: jax.Array | float = 1.0
    if len(matrix) > 1:
        rest = matrix[1, 1] - matrix[0, 1] * (matrix[0, 1] / matrix[0, 0])
    moves = outcomes.support_moves(likelihood, jnp.asarray(theta, float))
    return jnp.where(moves, jnp.nan, (jnp.log(matrix[0, 0]) + jnp.log(rest)) / 2)


def _support_moves(likelihood: Likelihood, space: Space) -> jax.Array:
    inside = constrain(jnp.full(len(space.bounds), 0.3), *np.transpose(space.bounds))[0]
    return outcomes.support_moves(likelihood, space.value(inside))


def _normalise(
    log_kernel: LogKernel, likelihood: Likelihood, space: Space, search: bool
) -> Normalised:
    frame = None if search else first_frame(space.bounds)
    return normalise(space, partial(log_kernel, likelihood), frame, moves=False)


def jeffreys(likelihood: Likelihood, support: Support) -> Distribution:
    """The density proportional to the square root of the Fisher information's determinant.

    Args:
        likelihood: a function from the parameter to the distribution of the data.
        support: the parameter's range: an interval such as `constraints.positive`, or a pair of
            intervals for two dimensions.

    Returns:
        A distribution whose `proper` says whether it integrates. If not, it is left unnormalised:
        NUTS can use it, its moments are NaN, and `sample` raises `InputError`.

    Raises:
        InputError: if `support` is not one or two intervals of reals, if `likelihood` does not
            return a distribution or its support moves with the parameter, or if the information
            is zero or cannot be computed on part of the support.

    Example:
        >>> import numpyro.distributions as dist
        >>> from numpyro.distributions import constraints
        >>> import lpi
        >>> prior = lpi.priors.jeffreys(dist.Bernoulli, constraints.unit_interval)
        >>> print(prior.proper, f"{prior.variance:.3f}")  # Beta(1/2, 1/2)
        True 0.125
    """
    return Jeffreys(likelihood, support)
