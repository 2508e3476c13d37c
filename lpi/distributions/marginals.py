"""The quantiles of each entry of a standard continuous distribution, from special functions."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution
from scipy import special

from lpi.arrays import Array
from lpi.distributions.structure import peel, standard_type

Quantile = Callable[..., np.ndarray]  # of the levels, and then the parameters
Reader = Callable[[Distribution], tuple[Array | float, ...]]


class Marginals(NamedTuple):
    quantile: Quantile
    parameters: tuple[Array, ...]  # each with a number for every entry of a value


def _normal(level: np.ndarray, loc: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return loc + scale * special.ndtri(level)


def _student(level: np.ndarray, df: np.ndarray, loc: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return loc + scale * special.stdtrit(df, level)


def _laplace(level: np.ndarray, loc: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return loc + scale * np.sign(0.5 - level) * np.log(2 * np.minimum(level, 1 - level))


def _gamma(level: np.ndarray, shape: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return special.gammaincinv(shape, level) / rate


def _inverse_gamma(level: np.ndarray, shape: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return rate / special.gammainccinv(shape, level)


def _beta(level: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return special.betaincinv(a, b, level)


def _against_the_rest(d: Distribution) -> tuple[Array, Array]:
    return d.concentration, jnp.sum(d.concentration, -1, keepdims=True) - d.concentration


def _row_lengths(d: Distribution) -> Array:
    return jnp.linalg.norm(jnp.tril(d.scale_tril), axis=-1)


def _multivariate_student(d: Distribution) -> tuple[Array, ...]:
    return jnp.expand_dims(d.df, -1), d.loc, _row_lengths(d)


_STANDARD: list[tuple[tuple[type, ...], Quantile, Reader]] = [
    ((dist.Normal,), _normal, lambda d: (d.loc, d.scale)),
    ((dist.LogNormal,), lambda *given: np.exp(_normal(*given)), lambda d: (d.loc, d.scale)),
    ((dist.HalfNormal,), lambda q, *rest: _normal((1 + q) / 2, *rest), lambda d: (0.0, d.scale)),
    ((dist.MultivariateNormal,), _normal, lambda d: (d.loc, _row_lengths(d))),
    ((dist.StudentT,), _student, lambda d: (d.df, d.loc, d.scale)),
    ((dist.Cauchy,), _student, lambda d: (1.0, d.loc, d.scale)),
    ((dist.HalfCauchy,), lambda q, scale: scale * np.tan(np.pi * q / 2), lambda d: (d.scale,)),
    ((dist.MultivariateStudentT,), _student, _multivariate_student),
    ((dist.Laplace,), _laplace, lambda d: (d.loc, d.scale)),
    ((dist.Gamma, dist.Chi2), _gamma, lambda d: (d.concentration, d.rate)),
    ((dist.Exponential,), _gamma, lambda d: (1.0, d.rate)),
    ((dist.InverseGamma,), _inverse_gamma, lambda d: (d.concentration, d.rate)),
    ((dist.Beta, dist.BetaProportion), _beta, lambda d: (d.concentration1, d.concentration0)),
    ((dist.Dirichlet,), _beta, _against_the_rest),
]
_FORMS = {kind: (quantile, read) for kinds, quantile, read in _STANDARD for kind in kinds}


def marginals(distribution: Distribution) -> Marginals | None:
    """None for any other distribution. Types match exactly: a subclass may have another density."""
    core, _, mask = peel(distribution)
    if mask is not True or standard_type(core) not in _FORMS:
        return None
    quantile, read = _FORMS[standard_type(core)]
    whole = (jnp.broadcast_to(jnp.asarray(x, float), distribution.shape()) for x in read(core))
    return Marginals(quantile, tuple(x.ravel() for x in whole))
