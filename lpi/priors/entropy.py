"""Jaynes' maximum-entropy prior and Zellner's maximal-data-information prior.

Each is exp(base(θ) + η·features(θ)), with η found by Newton's method on the convex dual.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from lpi.errors import InputError
from lpi.numerics.newton import Local, implicit, least_squares, minimise
from lpi.numerics.quadrature.fixed_rule import Frame, constrain, first_frame
from lpi.priors import outcomes
from lpi.priors.jeffreys import FromLikelihood
from lpi.priors.numerical import Normalised, NumericalPrior, Space, normalise
from lpi.priors.outcomes import Likelihood
from lpi.priors.solving import as_floats, is_traced, solve

Features = Callable[[Any], Any] | Sequence[Callable[[Any], Any]]

# With η = 0 an unbounded support has no finite mass, so it is opened in stages, measured in scales.
_WINDOWS = np.array([4.0, 6.0, 12.0, 50.0, 1e3, np.inf, np.inf])
_MOST_ROUNDS = 30


class MaxEntropy(NumericalPrior):
    """`.multipliers` holds η. With a likelihood, the base is its negative entropy."""

    arg_constraints = {"targets": constraints.real_vector} | NumericalPrior.arg_constraints
    pytree_data_fields = ("targets", "multipliers")
    pytree_aux_fields = ("features", "likelihood")

    def __init__(
        self, features: Features, targets: Any, support: Any, likelihood: Likelihood | None = None
    ) -> None:
        self.features = features if callable(features) else tuple(features)
        self.targets, self.likelihood = as_floats(targets).reshape(-1), likelihood
        space = Space.of(support)
        self.multipliers, found = solve(_solve, (self.features, likelihood, space), self.targets)
        if not is_traced(found) and not np.isfinite(found.log_normaliser):
            raise InputError(
                f"No prior of greatest entropy was found with the targets {self.targets}. They "
                "may be infeasible (as E[θ²] < E[θ]² is) or on the edge of what is feasible, too "
                "few to make the density integrate on this support, or features with jumps."
            )
        super().__init__(space, found)

    def log_kernel(self, value: Any) -> Any:
        return _base(self.likelihood, value) + _vector(self.features, value) @ self.multipliers


class MaxDataInformation(FromLikelihood):
    def __init__(self, likelihood: Likelihood, support: Any) -> None:
        super().__init__(likelihood, Space.of(support), _base)

    def log_kernel(self, value: Any) -> Any:
        return _base(self.likelihood, value)


def _base(likelihood: Likelihood | None, theta: Any) -> Any:
    return jnp.zeros(()) if likelihood is None else -outcomes.entropy(likelihood, theta)


def _vector(features: Features, theta: Any) -> Any:
    found = features(theta) if callable(features) else [feature(theta) for feature in features]
    return jnp.concatenate([jnp.ravel(jnp.asarray(x, float)) for x in jax.tree.leaves(found)])


def _solve(
    features: Features, likelihood: Likelihood | None, space: Space, targets: Any
) -> tuple[Any, Normalised]:
    grid, still = space.grid, jax.lax.stop_gradient(targets)
    count = len(_vector(features, space.value(jnp.ones(len(space.bounds)))))
    if count != len(targets):
        raise InputError(f"There are {count} features and {len(targets)} targets. Give one each.")
    is_enumerated = space.discrete and bool(np.all(np.diff(space.bounds) < grid.size))

    def dual_on(frame: Frame, window: Any, goal: Any) -> Callable[[Any], tuple[Local, Any]]:
        rule = grid.rule(frame)
        base = grid.weigh(lambda x: _base(likelihood, space.value(x)), rule)
        gaps = jax.vmap(lambda x: _vector(features, space.value(x)))(rule.x)
        alive = jnp.isfinite(gaps).all(axis=1) & (
            is_enumerated | (jnp.abs(rule.offsets) <= window).all(axis=1)
        )
        base, gaps = jnp.where(alive, base, -jnp.inf), jnp.where(alive[:, None], gaps, 0.0) - goal

        def local(eta: Any) -> tuple[Local, Any]:
            log_mass = base + gaps @ eta
            weights = jax.nn.softmax(log_mass)[:, None]
            counted = jnp.where(weights > 0, gaps, 0.0)
            mean = jnp.sum(weights * counted, axis=0)
            curvature = ((counted - mean) * weights).T @ (counted - mean)
            return Local(jax.nn.logsumexp(log_mass), mean, curvature), log_mass

        return local

    def widen(state: Any) -> Any:
        frame, eta, level, rounds = state
        local = dual_on(frame, jnp.asarray(_WINDOWS)[level], still)
        eta, converged = minimise(lambda x: jax.lax.stop_gradient(local(x)[0]), eta)
        (_, gap, curvature), log_mass = jax.lax.stop_gradient(local(eta))
        # Targets out of reach leave the mass on a node or two, where there is no curvature.
        converged &= jnp.all(jnp.abs(gap) < 1e-3 * jnp.sqrt(jnp.diagonal(curvature)))
        moved = grid.recentre(frame, grid.rule(frame), log_mass)
        moved = moved._replace(scale=jnp.where(converged, moved.scale, 3 * frame.scale))
        return moved, jnp.where(converged, eta, 0.0), jnp.where(converged, level + 1, 0), rounds + 1

    def unfinished(state: Any) -> Any:
        return (state[2] < len(_WINDOWS)) & (state[3] < _MOST_ROUNDS)

    start = (jax.lax.stop_gradient(_first_guess(features, space, still)), jnp.zeros(count), 0, 0)
    frame, eta, level, _ = jax.lax.while_loop(unfinished, widen, start)
    eta = implicit(eta, *dual_on(frame, np.inf, targets)(eta)[0][1:])
    eta = jnp.where(level == len(_WINDOWS), eta, jnp.nan)
    return eta, normalise(space, lambda t: _base(likelihood, t) + _vector(features, t) @ eta, frame)


def _first_guess(features: Features, space: Space, targets: Any) -> Frame:
    """A Normal in the unconstrained coordinates that roughly meets the targets."""
    frame, size = first_frame(space.bounds), len(space.bounds)
    if space.discrete:
        return frame._replace(scale=4 * frame.scale)
    nodes, weights = np.polynomial.hermite_e.hermegauss(8)
    z = np.stack(np.meshgrid(*[nodes] * size), axis=-1).reshape(-1, size)
    weights = np.prod(np.meshgrid(*[weights / weights.sum()] * size), axis=0).ravel()
    unit = jnp.where(targets == 0, 1.0, jnp.abs(targets))

    def residuals(guess: Any) -> Any:
        x = constrain(guess[:size] + jnp.exp(guess[size:]) * z, *frame.bounds.T)[0]
        mean = weights @ jax.vmap(lambda one: _vector(features, space.value(one)))(x)
        return jnp.append(
            jnp.arcsinh(mean / unit) - jnp.arcsinh(targets / unit), 1e-7 * guess[size:]
        )

    guess, _ = minimise(
        lambda x: jax.lax.stop_gradient(least_squares(residuals)(x)), jnp.zeros(2 * size), most=200
    )
    return Frame(frame.bounds, guess[:size], jnp.exp(guess[size:]))


def max_entropy(features: Features, targets: Any, support: Any) -> MaxEntropy:
    """The prior of greatest entropy under which E[features(θ)] equals `targets`.

    Args:
        features: a function that returns a vector, or a list of functions.
    """
    return MaxEntropy(features, targets, support)


def max_data_information(
    likelihood: Likelihood, support: Any, features: Features | None = None, targets: Any = None
) -> Distribution:
    """Zellner's prior, proportional to exp(−entropy of the data given θ), under any constraints.

    Without constraints it may be improper, which `.proper` says.
    """
    if (features is None) != (targets is None):
        raise InputError("Give features and targets together, or neither.")
    if features is None:
        return MaxDataInformation(likelihood, support)
    return MaxEntropy(features, targets, support, likelihood)
