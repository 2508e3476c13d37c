"""Jeffreys' prior for any likelihood."""

from typing import Any

import jax.numpy as jnp
from numpyro.distributions import Distribution

from lpi.errors import InputError
from lpi.numerics.fixed_rule import constrain
from lpi.priors import outcomes
from lpi.priors.numerical import Normalised, NumericalPrior, Space, normalise
from lpi.priors.outcomes import Likelihood
from lpi.priors.solving import is_traced, solve


class FromLikelihood(NumericalPrior):
    """A prior that may be improper. Its log density is then the kernel, which NUTS can use."""

    pytree_data_fields = ("proper",)
    pytree_aux_fields = ("likelihood",)
    has_no_constants = True

    def __init__(self, likelihood: Likelihood, space: Space, found: Normalised) -> None:
        self.likelihood, self.proper = likelihood, found.log_normaliser == found.log_normaliser
        log_normaliser: Any
        if is_traced(found):
            log_normaliser = jnp.where(self.proper, found.log_normaliser, 0.0)
        else:
            if not self.proper and found.is_undefined:
                raise InputError(
                    "This prior's density is zero or cannot be computed on part of the support. "
                    "The likelihood must be valid there and depend on the parameter, and its "
                    "outcomes must have no distant modes. Narrow the support."
                )
            self.proper = bool(self.proper)
            log_normaliser = found.log_normaliser if self.proper else 0.0
        super().__init__(space, found._replace(log_normaliser=log_normaliser))

    def __repr__(self) -> str:
        return (
            f"<{'improper ' * (self.proper is False)}{type(self).__name__} prior on {self.support}>"
        )

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        if self.proper is False:
            # NumPyro's initialisation expects this error of an improper prior.
            raise ImproperError(f"{self!r} has no draws and no moments. Give it a bounded support.")
        return super().sample(key, sample_shape)

    def expectation(self, function: Any) -> Any:
        return jnp.where(self.proper, super().expectation(function), jnp.nan)


class ImproperError(InputError, NotImplementedError):
    pass


class Jeffreys(FromLikelihood):
    def __init__(self, likelihood: Likelihood, support: Any) -> None:
        space = Space.of(support)
        if space.discrete:
            raise InputError("Jeffreys' prior needs a real parameter. For integers use reference.")
        found, moves = solve(_normalise, (likelihood, space))
        if not is_traced(moves) and moves:
            raise InputError(
                "The likelihood's support moves with the parameter, so it has no Fisher "
                "information and no Jeffreys prior. max_data_information needs none."
            )
        super().__init__(likelihood, space, found)

    def log_kernel(self, value: Any) -> Any:
        return _log_kernel(self.likelihood, value)


def _log_kernel(likelihood: Likelihood, theta: Any) -> Any:
    matrix = outcomes.fisher(likelihood, theta)
    rest = matrix[1, 1] - matrix[0, 1] * (matrix[0, 1] / matrix[0, 0]) if len(matrix) > 1 else 1.0
    moves = outcomes.support_moves(likelihood, jnp.asarray(theta, float))
    return jnp.where(moves, jnp.nan, (jnp.log(matrix[0, 0]) + jnp.log(rest)) / 2)


def _normalise(likelihood: Likelihood, space: Space) -> tuple[Normalised, Any]:
    found = normalise(space, lambda theta: _log_kernel(likelihood, theta), moves=False)
    centre = constrain(found.frame.centre, *found.frame.bounds.T)[0]
    return found, outcomes.support_moves(likelihood, space.value(centre))


def jeffreys(likelihood: Likelihood, support: Any) -> Distribution:
    """The density proportional to the square root of the Fisher information's determinant.

    `.proper` says whether it integrates. If not, it is left unnormalised and cannot be sampled.
    """
    return Jeffreys(likelihood, support)
