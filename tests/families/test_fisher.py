import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import integrate, special, stats

import lpi
from tests.common import assert_within, dirichlet_fisher, gamma_fisher


def by_scipy(log_density, values, points):
    """The score covariance from finite differences of a SciPy log-density."""
    values = np.array(values, float)

    def terms(x):
        steps = 1e-5 * np.eye(len(values))
        score = (
            np.array([log_density(x, *(values + h)) - log_density(x, *(values - h)) for h in steps])
            / 2e-5
        )
        return np.outer(score, score) * np.exp(log_density(x, *values))

    pieces = zip(points[:-1], points[1:], strict=True)
    return sum(integrate.quad_vec(terms, a, b, epsabs=1e-9)[0] for a, b in pieces)


EULER = np.euler_gamma
CLOSED = {
    "beta at a = b": (lambda a, b: dist.Beta(a, b), [1, 1], dirichlet_fisher([1, 1])),
    "vague beta": (lambda a, b: dist.Beta(a, b), [0.01, 0.01], dirichlet_fisher([0.01, 0.01])),
    "vague gamma": (lambda a, b: dist.Gamma(b, a), [1e-3, 1e-3], gamma_fisher(1e-3, 1e-3)),
    "sharp gamma": (lambda a, b: dist.Gamma(b, a), [2, 1e5], gamma_fisher(2, 1e5)),
    "vague inverse gamma": (
        lambda a, b: dist.InverseGamma(b, a),
        [1e-3, 1e-3],
        gamma_fisher(1e-3, 1e-3),
    ),
    "laplace": (lambda a, b: dist.Laplace(a, b), [0, 2], np.eye(2) / 4),
    "cauchy": (lambda a, b: dist.Cauchy(a, b), [3, 2], np.eye(2) / 8),
    "log normal": (lambda a, b: dist.LogNormal(a, b), [1, 2], np.diag([0.25, 0.5])),
    "gumbel": (
        lambda a, b: dist.Gumbel(a, b),
        [1, 1],
        [[1, EULER - 1], [EULER - 1, (1 - EULER) ** 2 + np.pi**2 / 6]],
    ),
    "logit at 0": (lambda a: dist.BernoulliLogits(a), [0], [[0.25]]),
    "large count": (lambda a: dist.Poisson(a), [1e6], [[1e-6]]),
}


@pytest.mark.parametrize("case", CLOSED)
def test_closed_form_and_quadrature(case):
    family, values, expected = CLOSED[case]
    hyper, scale = dict(zip("ab", values, strict=False)), np.sqrt(np.diagonal(expected))
    for method, name, tolerance in (("auto", "kl", 1e-10), ("quadrature", "quadrature", 1e-6)):
        found = lpi.fisher(family, hyper, method)
        assert found.method == name and found.mcse.any() == (name == "quadrature")
        assert_allclose((found.matrix - expected) / np.outer(scale, scale), 0, atol=tolerance)


def test_vague_dirichlet():
    found = lpi.fisher(lambda a: dist.Dirichlet(a), {"a": np.full(4, 1e-3)})
    assert_allclose(found.matrix, dirichlet_fisher([1e-3] * 4), rtol=1e-12)


def half_t(x, df, loc, scale):
    return stats.t.logpdf(x, df, loc, scale) - stats.t.logsf(0, df, loc, scale)


def normal_and_lognormal(x, weight, loc):
    return np.log(
        weight * stats.norm.pdf(x) + (1 - weight) * stats.lognorm.pdf(x, 1, 0, np.exp(loc))
    )


AWKWARD = {
    "truncated at infinity": (
        lambda a, b: dist.TruncatedNormal(a, b, low=0, high=np.inf),
        [1, 2],
        lambda x, a, b: stats.truncnorm.logpdf(x, -a / b, np.inf, a, b),
        [0, 30],
    ),
    "half t": (
        lambda a, b, c: dist.TruncatedDistribution(dist.StudentT(a, b, c), low=0),
        [3, 0, 2],
        half_t,
        [0, 10, np.inf],
    ),
    "components with different supports": (
        lambda a, b: dist.MixtureGeneral(
            dist.Categorical(jnp.stack([a, 1 - a])),
            [dist.Normal(), dist.LogNormal(b)],
            support=constraints.real,
        ),
        [0.3, 0.2],
        normal_and_lognormal,
        [-10, 0, 10, 1e4],
    ),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_families_whose_numpyro_gradients_fail(case):
    family, values, log_density, points = AWKWARD[case]
    found = lpi.fisher(family, dict(zip("abc", values, strict=False)))
    assert found.method == "quadrature"
    assert_allclose(found.matrix, by_scipy(log_density, values, points), atol=1e-7)


def test_student_t_with_a_million_degrees_of_freedom():
    with mpmath.workdps(60):
        df = mpmath.mpf(10) ** 6
        exact = (mpmath.psi(1, df / 2) - mpmath.psi(1, (df + 1) / 2)) / 4 - (df + 5) / (
            2 * df * (df + 1) * (df + 3)
        )
    found = lpi.fisher(lambda df: dist.StudentT(df), {"df": 1e6})
    assert found.matrix[0, 0] == pytest.approx(float(exact), rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("family", "scipy_family"),
    [
        (lambda a, b: dist.BetaBinomial(a, b, 8), lambda a, b: stats.betabinom(8, a, b)),
        (lambda a, b: dist.GammaPoisson(a, b), lambda a, b: stats.nbinom(a, b / (1 + b))),
    ],
)
def test_counts_that_use_betaln(family, scipy_family):
    x = np.arange(min(scipy_family(1, 1).support()[1] + 1, 200))
    scores = (
        np.array(
            [
                scipy_family(*(2 + h)).logpmf(x) - scipy_family(*(2 - h)).logpmf(x)
                for h in 1e-5 * np.eye(2)
            ]
        )
        / 2e-5
    )
    expected = (scores * scipy_family(2, 2).pmf(x)) @ scores.T
    assert_allclose(lpi.fisher(family, {"a": 2, "b": 2}).matrix, expected, rtol=1e-6)


HIDDEN_MASS = {
    "heavy tails": (
        lambda a: lpi.Density(lambda x: -a * jnp.log1p(x * x)),
        0.55,
        special.polygamma(1, 0.05) - special.polygamma(1, 0.55),
    ),
    "far narrow peak": (
        lambda a: lpi.Density(lambda x: -(((x - a - 1e6) / 1e-3) ** 2) / 2),
        7.3,
        1e6,
    ),
    "peak past the first cells": (
        lambda a: lpi.Density(lambda x: -(((x - a - 3e8) / 10) ** 2) / 2),
        1,
        0.01,
    ),
    "two modes": (
        lambda a: lpi.Density(lambda x: jnp.logaddexp(a - (x - 1000) ** 2, -((x + 3137) ** 2))),
        0,
        0.25,
    ),
    "spike on a slab": (
        lambda a: lpi.Density(
            lambda x: jnp.logaddexp(-(x**2) / 2e8, -(((x - a) * 1e4) ** 2) / 2 + np.log(1e8))
        ),
        3.7,
        0.5e8,
    ),
    "poles at both ends": (
        lambda a: lpi.Density(lambda x: (a - 1) * jnp.log(x * (1 - x)), constraints.unit_interval),
        0.05,
        dirichlet_fisher([0.05, 0.05]).sum(),
    ),
    "power-law counts": (
        lambda a: lpi.Density(lambda n: -a * jnp.log(n), constraints.positive_integer),
        2.5,
        float(mpmath.diff(lambda s: mpmath.log(mpmath.zeta(s)), 2.5, 2)),
    ),
    "thin ridge": (
        lambda a: lpi.Density(
            lambda x: -((x[0] - 50) ** 2) / 2 - a * (x[1] - 3 * x[0]) ** 2, shape=2
        ),
        1e6,
        0.5e-12,
    ),
}


@pytest.mark.parametrize("case", HIDDEN_MASS)
def test_quadrature_finds_the_mass(case):
    family, value, expected = HIDDEN_MASS[case]
    found = lpi.fisher(family, {"a": value}, "quadrature")
    assert found.matrix[0, 0] == pytest.approx(expected, rel=1e-6, abs=0)


def test_a_batch_of_different_elements():
    scales = np.array([1.0, 2, 2, 5])
    found = lpi.fisher(lambda loc, scale: dist.Logistic(loc, scale), {"loc": 0, "scale": scales})
    expected = np.diag([np.sum(scales**-2) / 3, *((3 + np.pi**2) / 9 / scales**2)])
    assert_allclose(found.matrix, expected, atol=1e-9)


def test_a_subclass_does_not_get_its_parents_divergence():
    class Sharp(dist.Normal):
        def log_prob(self, value):
            return -jnp.abs(value - self.loc) / self.scale

    assert lpi.fisher(lambda s: Sharp(0, s), {"s": 2}).matrix[0, 0] == pytest.approx(0.25)


def test_constrained_arguments_move_in_free_coordinates():
    found = lpi.fisher(lambda p: dist.Categorical(p), {"p": [0.2, 0.3, 0.5]})
    assert found.labels == ["p[0]", "p[1]"]
    assert_allclose(found.matrix, np.diag([1 / 0.2, 1 / 0.3]) + 2)
    for name, expected in [("covariance_matrix", [0.5, 1, 0.5]), ("scale_tril", [2, 1, 2])]:
        found = lpi.fisher(
            lambda m, name=name: dist.MultivariateNormal(0, **{name: m}), {"m": np.eye(2)}
        )
        assert found.labels == ["m[0,0]", "m[1,0]", "m[1,1]"]
        assert_allclose(found.matrix, np.diag(expected), atol=1e-14)


@pytest.mark.parametrize(
    "sample", [lambda key, shape: jax.random.normal(key, (*shape, 3)) / 2, None]
)
def test_monte_carlo_in_three_dimensions(sample):
    found = lpi.fisher(
        lambda a: lpi.Density(lambda x: -a * x @ x / 2, shape=3, sample=sample), {"a": 4}
    )
    assert found.method == "monte_carlo"
    assert_within(found.matrix, 1.5 / 16, found.mcse)


def test_settings_are_left_alone():
    found = lpi.fisher(lambda a: dist.Exponential(a), {"a": 2})
    assert type(found.matrix) is np.ndarray and found.matrix.dtype == np.float64
    assert jnp.ones(1).dtype == np.float32
    with pytest.raises(ValueError, match="invalid scale"):
        dist.Normal(0, -1)


BAD = {
    "scale must be positive": (lambda a: dist.Normal(0, a), -1),
    "a is nan": (lambda a: dist.Normal(a), np.nan),
    "real number": (lambda a: dist.Normal(a), "one"),
    "improper": (lambda a: lpi.Density(lambda x: -a * jnp.log(x), constraints.positive), 1),
    "is improper": (lambda a: lpi.Density(lambda x: -a * x[0] ** 2, shape=2), 1),
    "moves with a": (lambda a: dist.Uniform(0, a), 2),
    "support of the family moves": (lambda a: dist.Pareto(a, 2.0), 2),
    "family moves with a": (lambda a: dist.TruncatedNormal(low=a), 0),
    "Hold that bound": (lambda a: lpi.Density(lambda x: jnp.where(x > a, -x, -jnp.inf)), 1),
    "no Fisher": (
        lambda a: dist.TransformedDistribution(
            dist.HalfNormal(), dist.transforms.AffineTransform(a, 1.0)
        ),
        1,
    ),
    "finite differences": (
        lambda a: lpi.Density(lambda x: -((x - jax.lax.stop_gradient(a)) ** 2)),
        1,
    ),
    "boundary": (lambda a: dist.Bernoulli(a), 0),
    "jax.numpy": (lambda a: dist.Normal(np.log(a)), 1),
    "lpi.Density": (lambda a: lambda x: -a * x * x, 1),
    "takes 'b'": (lambda a, b: dist.Normal(a, b), 1),
    "no such argument": (lambda: dist.Normal(), 1),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(lpi.InputError, match=message):
        lpi.fisher(BAD[message][0], {"a": BAD[message][1]})


def test_a_route_that_cannot_answer_says_so():
    with pytest.raises(lpi.InputError, match="underflow"):
        lpi.fisher(lambda a: dist.Gamma(a, 1), {"a": 1e-3}, "monte_carlo")
    with pytest.raises(lpi.InputError, match="no closed-form"):
        lpi.fisher(lambda a: dist.StudentT(a), {"a": 3}, "kl")
    with pytest.raises(lpi.InputError, match="one or two dimensions"):
        lpi.fisher(lambda a: dist.Dirichlet(a), {"a": np.ones(5)}, "quadrature")


def test_an_array_shared_with_a_float32_program():
    shared = np.array([0.1, 0.2])
    before = jax.jit(lambda x: jnp.sum(x * shared))
    before(1.0)
    found = lpi.fisher(lambda a: dist.Normal(a * shared), {"a": 1})
    assert found.matrix[0, 0] == pytest.approx(0.05, rel=1e-14)
    assert jax.jit(lambda x: jnp.sum(x - shared))(1.0) == pytest.approx(1.7)
