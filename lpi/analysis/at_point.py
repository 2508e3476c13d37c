"""The local analysis at any point, as a pure JAX function."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lpi.arrays import Array, Values
from lpi.errors import InputError, unknown_name
from lpi.families.family import Family
from lpi.families.traced import TracedFisher
from lpi.numerics.eigen.smooth import smooth_top_pair
from lpi.problem import Problem
from lpi.runtime.embedding import embedded


class Local(NamedTuple):
    """What `lpi.local` returns. Where `reliable` is False, the rest and their derivatives are NaN.

    Attributes:
        ratio: λ**, the worst ratio of the posterior's KL divergence to the prior's.
        direction: the change that reaches it, in the order of the labels, with δᵀ I_prior δ = 1.
        predictive_ratio: λ*; NaN for a problem with no predictive.
        prior_fisher: the prior's Fisher information.
        posterior_fisher: the posterior's.
        reliable: whether the point is valid and every integral has converged.
    """

    ratio: jax.Array
    direction: jax.Array
    predictive_ratio: jax.Array
    prior_fisher: jax.Array
    posterior_fisher: jax.Array
    reliable: jax.Array


def local(problem: Problem, point: Mapping[str, ArrayLike] | None = None) -> Local:
    """The local analysis at one point. It works under `jax.jit`, `jax.vmap` and `jax.grad`.

    It computes in float64. Its quadrature has fixed nodes, so at a kink or a narrow spike it says
    that it is not `reliable`, where `lpi.sweep` would adapt.

    Args:
        problem: a `Problem` of families or log-densities.
        point: values for hyperparameters and data. The rest stay at their base values.

    Returns:
        A NamedTuple of JAX arrays in the caller's precision: `ratio`, `direction`,
        `predictive_ratio`, `prior_fisher`, `posterior_fisher` and `reliable`.

    Raises:
        InputError: if a name is unknown or a value has the wrong shape, or if the posterior is
            known only by its draws.

    >>> import jax, lpi, numpyro.distributions as dist
    >>> problem = lpi.Problem(
    ...     prior=lambda m: dist.Normal(m, 1),
    ...     log_likelihood=lambda theta, n: -n * (theta - 2) ** 2 / 2,
    ...     hyper={"m": 0.0},
    ...     data={"n": 3.0},
    ... )
    >>> ratio, slope = jax.value_and_grad(lambda n: lpi.local(problem, {"n": n}).ratio)(4.0)
    >>> print(f"{ratio:.3f} {slope:.3f}")
    0.200 -0.040
    """
    point = {} if point is None else point
    if not isinstance(problem, Problem) or not isinstance(problem.posterior, Family):
        raise InputError(
            "lpi.local needs a Problem whose posterior is a family, or a log-density of one or two "
            "dimensions. For a fit or for draws, use lpi.sweep."
        )
    if not isinstance(point, Mapping):
        raise InputError("point must be a dict from name to value, such as {'scale': 2.5}.")
    for name, value in point.items():
        if name not in problem.base:
            raise unknown_name(name, problem.base, "hyperparameter or datum")
        if (shape := jnp.asarray(value).shape) != np.shape(problem.base[name]):
            raise InputError(
                f"{name} has shape {shape}, and needs {np.shape(problem.base[name])}. For many "
                "points, use jax.vmap or lpi.sweep."
            )
    names = tuple(sorted(point))
    with jax.core.eval_context():  # what is worked out at the base is no part of the caller's trace
        function = problem.shared(("local", names), lambda: _function_of(problem, names))
    return function([jnp.asarray(point[name], float) for name in names])


def _function_of(problem: Problem, names: tuple[str, ...]) -> Callable[[list[Array]], Local]:
    families = [*problem.prior.blocks, problem.posterior, problem.predictive]
    routes = problem.shared(
        "traced", lambda: [TracedFisher(f) for f in families if isinstance(f, Family)]
    )
    kept = np.flatnonzero(problem.prior.kept)
    bases = [np.asarray(problem.base[name]) for name in names]
    starts = np.cumsum([0, *(math.prod(base.shape) for base in bases)])
    is_index = [
        base.dtype.kind != "f" and (base.ndim > 0 or not problem.takes_floats(name))
        for name, base in zip(names, bases, strict=True)
    ]

    def unpack(vector: Array) -> tuple[Values, Array]:
        """The point, and whether what must be whole is."""
        point, is_whole = {}, jnp.array(True)
        for i, name in enumerate(names):
            value = vector[starts[i] : starts[i + 1]].reshape(bases[i].shape)
            point[name] = value.astype(bases[i].dtype) if is_index[i] else value
            is_whole &= jnp.all(point[name] == value)
        return point, is_whole

    def answer(vector: Array) -> Local:
        point, is_whole = unpack(vector)
        matrices, sound = zip(*(route(point) for route in routes), strict=True)
        prior = jnp.zeros((len(problem.prior.kept),) * 2)
        for at, matrix in zip(problem.prior.places, matrices, strict=False):
            prior = prior.at[np.ix_(at, at)].add(matrix)
        prior, others = prior[np.ix_(kept, kept)], matrices[len(problem.prior.places) :]
        ratio, direction = smooth_top_pair(others[0], prior)
        ahead = smooth_top_pair(others[1], prior)[0] if others[1:] else jnp.full((), np.nan)
        reliable = jnp.stack([*sound, is_whole, jnp.isfinite(ratio)]).all()
        hide = jnp.where(reliable, 1.0, np.nan)
        ratio, direction, ahead = ratio * hide, direction * hide, ahead * hide
        return Local(ratio, direction, ahead, prior * hide, others[0] * hide, 1.0 * reliable)

    wide = embedded(answer)

    def call(values: list[Array]) -> Local:
        found = wide(jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, values)]))
        return found._replace(reliable=found.reliable > 0)

    return jax.jit(call)
