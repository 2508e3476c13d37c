"""Closed-form KL divergences, and Fisher information as their Hessian.

Each distribution is reduced to the parameters of a standard family from which it differs by a
fixed bijection or a sufficient statistic. Neither changes a KL divergence. Types match exactly,
since a subclass may have another density.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import xlogy
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, transforms

from lpi.arrays import Array
from lpi.distributions import repair
from lpi.distributions.product import Product
from lpi.distributions.structure import Peeled, peel, standard_type
from lpi.numerics.special import digamma, log_gamma
from lpi.runtime.batching import each

Parameters = tuple[jax.Array, ...]
Divergence = Callable[[Parameters, Parameters], jax.Array]
Reader = Callable[[Distribution], tuple[ArrayLike, ...]]


def _normal(p: Parameters, q: Parameters) -> jax.Array:
    ratio = p[1] / q[1]
    return (ratio**2 + ((p[0] - q[0]) / q[1]) ** 2 - 1) / 2 - jnp.log(ratio)


def _cauchy(p: Parameters, q: Parameters) -> jax.Array:
    return jnp.log1p(((p[0] - q[0]) ** 2 + (p[1] - q[1]) ** 2) / (4 * p[1] * q[1]))


def _laplace(p: Parameters, q: Parameters) -> jax.Array:
    # Not abs(), whose slope at 0 is a matter of convention.
    gap = jnp.where(p[0] >= q[0], p[0] - q[0], q[0] - p[0])
    return (p[1] * jnp.exp(-gap / p[1]) + gap) / q[1] - jnp.log(p[1] / q[1]) - 1


def _gumbel(p: Parameters, q: Parameters) -> jax.Array:
    ratio, gap = p[1] / q[1], (p[0] - q[0]) / q[1]
    return (
        gap + np.euler_gamma * (ratio - 1) + jnp.expm1(log_gamma(ratio + 1) - gap) - jnp.log(ratio)
    )


def _uniform(p: Parameters, q: Parameters) -> jax.Array:
    inside = (p[0] >= q[0]) & (p[1] <= q[1])
    return jnp.where(inside, jnp.log((q[1] - q[0]) / (p[1] - p[0])), jnp.inf)


def _shape_term(p: Array, q: Array) -> jax.Array:
    """The Bregman divergence of log Γ."""
    direct = log_gamma(q) - log_gamma(p) - (q - p) * digamma(p)
    # For large shapes that cancels, and Stirling's series gives the value.
    p, q, value = jax.lax.stop_gradient((p, q, direct))
    r = (q - p) / p
    series = (q - 0.5) * jnp.log1p(r) - (p - 0.5) * r + r**2 / (12 * q)
    return direct + jnp.where(jnp.minimum(p, q) > 1e4, series - value, 0.0)


def _gamma(p: Parameters, q: Parameters) -> jax.Array:
    ratio = q[1] / p[1]
    return _shape_term(p[0], q[0]) - q[0] * jnp.log(ratio) + p[0] * (ratio - 1)


def _beta(p: Parameters, q: Parameters) -> jax.Array:
    of_totals = _shape_term(p[0] + p[1], q[0] + q[1])
    return _shape_term(p[0], q[0]) + _shape_term(p[1], q[1]) - of_totals


def _dirichlet(p: Parameters, q: Parameters) -> jax.Array:
    return _shape_term(p[0], q[0]).sum(-1) - _shape_term(p[0].sum(-1), q[0].sum(-1))


def _lkj(p: Parameters, q: Parameters) -> jax.Array:
    return _beta(p, q).sum(-1)


def _counts(p: Parameters, q: Parameters) -> jax.Array:
    """Probabilities along the last axis, and a number of trials."""
    (first, trials), (second, other_trials) = p, q
    safe = jnp.where(first > 0, second, 1.0)
    summands = xlogy(first, first) - first * jnp.log(safe)
    return jnp.where(trials == other_trials, trials * summands.sum(-1), jnp.nan)


def _poisson(p: Parameters, q: Parameters) -> jax.Array:
    return q[0] - p[0] - p[0] * jnp.log(q[0] / p[0])


def _relative_factor(p: Array, q: Array) -> tuple[jax.Array, jax.Array]:
    """trace(Q⁻¹P) and log det(Q⁻¹P), from Cholesky factors."""
    q, p = jnp.broadcast_arrays(q, jnp.tril(p))
    factor = solve_triangular(q, p, lower=True)
    diagonal = jnp.diagonal(factor, axis1=-2, axis2=-1)
    return jnp.sum(factor**2, axis=(-2, -1)), 2 * jnp.log(diagonal).sum(-1)


def _multivariate_normal(p: Parameters, q: Parameters) -> jax.Array:
    trace, log_det = _relative_factor(p[1], q[1])
    solve = jnp.vectorize(
        lambda a, b: solve_triangular(a, b, lower=True), signature="(n,n),(n)->(n)"
    )
    size = p[1].shape[-1]
    gap = p[0] - q[0] + np.zeros(size)  # a location may be one number
    distance = jnp.sum(solve(q[1], gap) ** 2, -1)
    return (trace - log_det - size + distance) / 2


def _wishart(p: Parameters, q: Parameters, inverse: bool = False) -> jax.Array:
    if inverse:
        trace, log_det = _relative_factor(q[1], p[1])
    else:
        trace, log_det = _relative_factor(p[1], q[1])
    size = p[1].shape[-1]
    halves = [(side[0][..., None] - np.arange(size)) / 2 for side in (p, q)]
    return _shape_term(*halves).sum(-1) + (p[0] * (trace - size) - q[0] * log_det) / 2


def _inverse_wishart(p: Parameters, q: Parameters) -> jax.Array:
    return _wishart(p, q, inverse=True)


def _two_outcomes(d: Distribution) -> jax.Array:
    if "logits" in vars(d):
        return jax.nn.sigmoid(jnp.stack([d.logits, -d.logits], axis=-1))
    return jnp.stack([d.probs, 1 - d.probs], axis=-1)


def _normalised(probs: Array) -> Array:
    return probs / jnp.sum(probs, axis=-1, keepdims=True)


_STANDARD_FORMS: list[tuple[tuple[type, ...], Divergence, Reader]] = [
    ((dist.Normal,), _normal, lambda d: (d.loc, d.scale)),
    ((dist.HalfNormal,), _normal, lambda d: (0.0, d.scale)),
    ((dist.Cauchy,), _cauchy, lambda d: (d.loc, d.scale)),
    ((dist.HalfCauchy,), _cauchy, lambda d: (0.0, d.scale)),
    ((dist.Laplace,), _laplace, lambda d: (d.loc, d.scale)),
    ((dist.Gumbel,), _gumbel, lambda d: (d.loc, d.scale)),
    ((dist.Weibull,), _gumbel, lambda d: (-jnp.log(d.scale), 1 / d.concentration)),
    ((dist.Uniform,), _uniform, lambda d: (d.low, d.high)),
    ((dist.Gamma, dist.Chi2), _gamma, lambda d: (d.concentration, d.rate)),
    ((dist.Exponential,), _gamma, lambda d: (1.0, d.rate)),
    (
        (dist.Beta, dist.BetaProportion, repair.Beta, repair.BetaProportion),
        _beta,
        lambda d: (d.concentration1, d.concentration0),
    ),
    ((dist.Dirichlet,), _dirichlet, lambda d: (d.concentration,)),
    ((dist.LKJCholesky,), _lkj, lambda d: (d._beta.concentration1, d._beta.concentration0)),
    ((dist.MultivariateNormal,), _multivariate_normal, lambda d: (d.loc, d.scale_tril)),
    (
        (dist.GaussianRandomWalk,),
        lambda p, q: p[2] * _normal(p, q),
        lambda d: (0.0, d.scale, d.num_steps),
    ),
    ((dist.WishartCholesky,), _wishart, lambda d: (d.concentration, d.scale_tril)),
    ((dist.InverseWishartCholesky,), _inverse_wishart, lambda d: (d.concentration, d.scale_tril)),
    ((dist.Poisson,), _poisson, lambda d: (d.rate,)),
    (
        (dist.BernoulliProbs, dist.BernoulliLogits, dist.BinomialProbs, dist.BinomialLogits),
        _counts,
        lambda d: (_two_outcomes(d), getattr(d, "total_count", 1)),
    ),
    (
        (
            dist.CategoricalProbs,
            dist.CategoricalLogits,
            dist.OrderedLogistic,
            dist.MultinomialProbs,
            dist.MultinomialLogits,
        ),
        _counts,
        lambda d: (_normalised(d.probs), getattr(d, "total_count", 1)),
    ),
]
_FORMS = {kind: (kl, read) for kinds, kl, read in _STANDARD_FORMS for kind in kinds}
_LOCATION_SCALE = (dist.Normal, dist.Cauchy, dist.Laplace)


class Term(NamedTuple):
    divergence: Divergence
    parameters: Parameters
    elements: Peeled


def terms(whole: Distribution | tuple[Distribution, ...]) -> list[Term] | None:
    """The standard form of a distribution, or of a tuple of independent ones; None if none."""
    whole = tuple(whole.members) if isinstance(whole, Product) else whole
    parts = whole if isinstance(whole, tuple) else (whole,)
    found = [term for term in map(_term, parts) if term is not None]
    return found if len(found) == len(parts) else None


def _term(distribution: Distribution) -> Term | None:
    elements = peel(distribution, bijections=True)
    core = elements.core
    if type(core) is dist.TransformedDistribution:
        core = _fold_affine(core)
        return None if core is None else _term(core.expand(elements.shape).mask(elements.mask))
    if standard_type(core) not in _FORMS:
        return None
    divergence, read = _FORMS[standard_type(core)]
    return Term(divergence, tuple(jnp.asarray(value, float) for value in read(core)), elements)


def _fold_affine(distribution: Distribution) -> Distribution | None:
    """An affine map of a symmetric location-scale family is that family again."""
    step, *rest = distribution.transforms
    base = peel(distribution.base_dist)
    if type(step) is not transforms.AffineTransform or type(base.core) not in _LOCATION_SCALE:
        return None
    if base.mask is not True:
        return None
    loc, scale = step.loc + step.scale * base.core.loc, jnp.abs(step.scale) * base.core.scale
    folded = type(base.core)(loc, scale).expand(base.shape)
    folded = folded.to_event(distribution.base_dist.event_dim)
    return dist.TransformedDistribution(folded, rest) if rest else folded


def divergence(first: Distribution, second: Distribution) -> jax.Array:
    """KL(first ‖ second), for two members of one family."""
    others = [term.parameters for term in terms(second) or ()]
    return _total(terms(first) or [], others)


def fisher(
    moved: Callable[[jax.Array], Distribution], origin: jax.Array, unroll: bool = False
) -> jax.Array:
    """The Hessian of KL(moved(origin) ‖ moved(step)) at the origin.

    KL's other order has the same Hessian at four times the special functions. The gradient
    vanishes there, so only the first derivative of the parameters is needed. `unroll` compiles
    more slowly, and spares a large batch a short last axis, which XLA does not vectorise.
    """
    here = terms(moved(origin)) or []
    centre, linear = jax.linearize(
        lambda step: [t.parameters for t in terms(moved(step)) or ()], origin
    )
    here = [term._replace(parameters=p) for term, p in zip(here, centre, strict=True)]
    _, curvature = jax.linearize(jax.grad(lambda others: _total(here, others)), centre)
    pull_back = jax.linear_transpose(linear, origin)

    def row(step: Array) -> jax.Array:
        return pull_back(curvature(linear(step)))[0]

    steps = jnp.eye(len(origin))
    matrix = jnp.stack(list(map(row, steps))) if unroll else each(row, steps)
    return (matrix + matrix.T) / 2


def _total(here: list[Term], others: list[Parameters]) -> jax.Array:
    pairs = zip(here, others, strict=True)
    return sum((t.elements.total(t.divergence(t.parameters, q)) for t, q in pairs), jnp.zeros(()))
