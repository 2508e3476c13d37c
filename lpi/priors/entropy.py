"""Jaynes' maximum-entropy prior and Zellner's maximal-data-information prior.

Each is exp(base(θ) + η·features(θ)), with η found by Newton's method on the convex dual.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from lpi.arrays import Array, PyTree
from lpi.errors import InputError
from lpi.information.channels import Likelihood
from lpi.numerics.newton import Local, implicit, least_squares, minimise
from lpi.numerics.quadrature.fixed_rule import Frame, constrain, first_frame
from lpi.priors import outcomes
from lpi.priors.jeffreys import FromLikelihood
from lpi.priors.numerical import Normalised, NumericalPrior, Space, Support, normalise
from lpi.priors.solving import as_floats, is_traced, solve

Features = Callable[[Array], PyTree] | Sequence[Callable[[Array], ArrayLike]]

# With η = 0 an unbounded support has no finite mass, so it is opened in stages, measured in scales.
_WINDOWS = np.array([4.0, 6.0, 12.0, 50.0, 1e3, np.inf, np.inf])
_MOST_ROUNDS = 30


class _Search(NamedTuple):
    frame: Frame
    eta: Array
    level: jax.Array | int  # which of the windows is open
    rounds: int


class MaxEntropy(NumericalPrior):
    """The result of `max_entropy`, and of `max_data_information` under constraints.

    Attributes:
        features: the functions whose means are constrained.
        targets: those means, as a vector.
        multipliers: η, with an entry for each target.
        likelihood: None, or the likelihood whose negative entropy is the base.
    """

    arg_constraints = {"targets": constraints.real_vector} | NumericalPrior.arg_constraints
    pytree_data_fields = ("targets", "multipliers")
    pytree_aux_fields = ("features", "likelihood")

    def __init__(
        self,
        features: Features,
        targets: ArrayLike,
        support: Support,
        likelihood: Likelihood | None = None,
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

    def log_kernel(self, value: Array) -> Array:
        return _base(self.likelihood, value) + _vector(self.features, value) @ self.multipliers


class MaxDataInformation(FromLikelihood):
    """The result of `max_data_information` without constraints.

    Attributes:
        likelihood: as it was given.
        proper: whether the density integrates.
    """

    def __init__(self, likelihood: Likelihood, support: Support) -> None:
        super().__init__(likelihood, Space.of(support), _base)

    def log_kernel(self, value: Array) -> Array:
        return _base(self.likelihood, value)


def _base(likelihood: Likelihood | None, theta: Array) -> Array:
    return jnp.zeros(()) if likelihood is None else -outcomes.entropy(likelihood, theta)


def _vector(features: Features, theta: Array) -> jax.Array:
    found = features(theta) if callable(features) else [feature(theta) for feature in features]
    return jnp.concatenate([jnp.ravel(jnp.asarray(x, float)) for x in jax.tree.leaves(found)])


def _solve(
    features: Features, likelihood: Likelihood | None, space: Space, targets: Array
) -> tuple[jax.Array, Normalised]:
    grid, still = space.grid, jax.lax.stop_gradient(targets)
    count = len(_vector(features, space.value(jnp.ones(len(space.bounds)))))
    if count != len(targets):
        raise InputError(f"There are {count} features and {len(targets)} targets. Give one each.")
    is_enumerated = space.discrete and bool(np.all(np.diff(space.bounds) < grid.size))

    def dual_on(
        frame: Frame, window: Array | float, goal: Array
    ) -> Callable[[Array], tuple[Local, jax.Array]]:
        rule = grid.rule(frame)
        base = grid.weigh(lambda x: _base(likelihood, space.value(x)), rule)
        gaps = jax.vmap(lambda x: _vector(features, space.value(x)))(rule.x)
        in_window = is_enumerated | (jnp.abs(rule.offsets) <= window).all(axis=1)
        alive = jnp.isfinite(gaps).all(axis=1) & in_window
        base = jnp.where(alive, base, -jnp.inf)
        gaps = jnp.where(alive[:, None], gaps, 0.0) - goal

        def local(eta: Array) -> tuple[Local, jax.Array]:
            log_mass = base + gaps @ eta
            weights = jax.nn.softmax(log_mass)[:, None]
            counted = jnp.where(weights > 0, gaps, 0.0)
            mean = jnp.sum(weights * counted, axis=0)
            curvature = ((counted - mean) * weights).T @ (counted - mean)
            return Local(jax.nn.logsumexp(log_mass), mean, curvature), log_mass

        return local

    def widen(state: _Search) -> _Search:
        frame, eta, level, rounds = state
        local = dual_on(frame, jnp.asarray(_WINDOWS)[level], still)
        eta, converged = minimise(lambda x: jax.lax.stop_gradient(local(x)[0]), eta)
        (_, gap, curvature), log_mass = jax.lax.stop_gradient(local(eta))
        # Targets out of reach leave the mass on a node or two, where there is no curvature.
        converged &= jnp.all(jnp.abs(gap) < 1e-3 * jnp.sqrt(jnp.diagonal(curvature)))
        moved = grid.recentre(frame, grid.rule(frame), log_mass)
        moved = moved._replace(scale=jnp.where(converged, moved.scale, 3 * frame.scale))
        eta, next_level = jnp.where(converged, eta, 0.0), jnp.where(converged, level + 1, 0)
        return _Search(moved, eta, next_level, rounds + 1)

    def unfinished(state: _Search) -> jax.Array | bool:
        return (state.level < len(_WINDOWS)) & (state.rounds < _MOST_ROUNDS)

    first = jax.lax.stop_gradient(_first_guess(features, space, still))
    start = _Search(first, jnp.zeros(count), level=0, rounds=0)
    frame, eta, level, _ = jax.lax.while_loop(unfinished, widen, start)
    there, _ = dual_on(frame, np.inf, targets)(eta)
    eta = implicit(eta, there.gradient, there.curvature)
    eta = jnp.where(level == len(_WINDOWS), eta, jnp.nan)
    return eta, normalise(space, lambda t: _base(likelihood, t) + _vector(features, t) @ eta, frame)


def _first_guess(features: Features, space: Space, targets: Array) -> Frame:
    """A Normal in the unconstrained coordinates that roughly meets the targets."""
    frame, size = first_frame(space.bounds), len(space.bounds)
    if space.discrete:
        return frame._replace(scale=4 * frame.scale)
    nodes, weights = np.polynomial.hermite_e.hermegauss(8)
    z = np.stack(np.meshgrid(*[nodes] * size), axis=-1).reshape(-1, size)
    weights = np.prod(np.meshgrid(*[weights / weights.sum()] * size), axis=0).ravel()
    unit = jnp.where(targets == 0, 1.0, jnp.abs(targets))

    def residuals(guess: Array) -> jax.Array:
        x, _ = constrain(guess[:size] + jnp.exp(guess[size:]) * z, *frame.bounds.T)
        mean = weights @ jax.vmap(lambda one: _vector(features, space.value(one)))(x)
        misfit = jnp.arcsinh(mean / unit) - jnp.arcsinh(targets / unit)
        return jnp.append(misfit, 1e-7 * guess[size:])

    local = least_squares(residuals)
    guess, _ = minimise(lambda x: jax.lax.stop_gradient(local(x)), jnp.zeros(2 * size), most=200)
    return Frame(frame.bounds, guess[:size], jnp.exp(guess[size:]))


def max_entropy(features: Features, targets: ArrayLike, support: Support) -> MaxEntropy:
    """The prior of greatest entropy under which E[features(θ)] equals `targets`.

    Args:
        features: a function that returns a number or a vector, or a list of such functions.
        targets: the prior mean of each feature.
        support: the parameter's range: an interval such as `constraints.positive`, or a pair of
            intervals for two dimensions. They may be of integers.

    Returns:
        A `MaxEntropy` distribution, proportional to exp(η·features(θ)). Its `multipliers` are η.
        With traced targets that admit no prior, its log density is NaN.

    Raises:
        InputError: if `support` is not one or two intervals, if the counts of features and targets
            differ, or if no proper density is found that meets the targets.

    Example:
        >>> from numpyro.distributions import constraints
        >>> import lpi
        >>> prior = lpi.priors.max_entropy(lambda x: x, 2.0, constraints.positive)
        >>> prior.multipliers.round(3).tolist()  # an Exponential with mean 2
        [-0.5]
    """
    return MaxEntropy(features, targets, support)


def max_data_information(
    likelihood: Likelihood,
    support: Support,
    features: Features | None = None,
    targets: ArrayLike | None = None,
) -> Distribution:
    """Zellner's prior, proportional to exp(−entropy of the data given θ), under any constraints.

    Args:
        likelihood: a function from the parameter to the distribution of the data.
        support: the parameter's range: an interval such as `constraints.positive`, or a pair of
            intervals for two dimensions. They may be of integers.
        features: optional; functions whose prior means are constrained, as in `max_entropy`.
        targets: those means. Give them with `features`.

    Returns:
        A distribution. With constraints it is a `MaxEntropy`, and has `multipliers`. Without them
        it may be improper, which its `proper` says; it is then unnormalised and has no draws.

    Raises:
        InputError: if only one of `features` and `targets` is given, if `support` is not one or
            two intervals, if `likelihood` does not return a distribution, if the entropy cannot be
            computed on part of the support, or if no proper density meets the targets.

    Example:
        >>> import numpyro.distributions as dist
        >>> from numpyro.distributions import constraints
        >>> import lpi
        >>> prior = lpi.priors.max_data_information(dist.Bernoulli, constraints.unit_interval)
        >>> print(prior.proper, f"{prior.log_prob(0.5):.3f}")
        True -0.212
    """
    if (features is None) != (targets is None):
        raise InputError("Give features and targets together, or neither.")
    if features is None or targets is None:
        return MaxDataInformation(likelihood, support)
    return MaxEntropy(features, targets, support, likelihood)
