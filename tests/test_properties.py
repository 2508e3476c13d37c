"""Conjugate models against closed forms written here, and the method's invariances.

Each family compiles once. Its report is checked in full at the base, and each example is then a
point of a sweep, which gives the largest eigenvalue and its direction.
"""

from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import special

import lpi
from tests.common import dirichlet_fisher, eigenvalues, exponential_example, gamma_fisher


def positive(low=-1.0, high=2.0):
    return st.floats(low, high).map(lambda power: 10**power)


counts = st.integers(0, 60)
locations = st.floats(-5, 5)
many = settings(max_examples=max(100, settings().max_examples))


def check_report(problem, posterior, prior, rtol=1e-8):
    report, expected = lpi.influence(problem), eigenvalues(posterior, prior)
    assert_allclose(report.posterior.eigenvalues, expected, rtol=rtol, atol=rtol * expected[0])
    if report.predictive is not None:
        assert report.predictive.ratio <= report.posterior.ratio * (1 + 1e-6)
    return report


def checker(problem, closed_form, base, rtol=1e-8):
    """Checks the report at `base`, and returns a function that checks other points.

    `closed_form` gives the posterior's and the prior's Fisher information at a point.
    """
    report = check_report(problem, *closed_form(**base), rtol)
    keep = ["posterior_ratio", "posterior_direction"]
    if report.predictive is not None:
        keep.append("predictive_ratio")

    def check(*points):
        columns = {name: [point[name] for point in points] for name in base}
        found = lpi.sweep(problem, points=columns, keep=keep)
        ratios, directions = found.posterior_ratio.values, found.posterior_direction.values
        for point, ratio, direction in zip(points, ratios, directions, strict=True):
            posterior, prior = closed_form(**point)
            attained = (direction @ posterior @ direction) / (direction @ prior @ direction)
            largest = eigenvalues(posterior, prior)[0]
            assert_allclose([ratio, attained], largest, rtol=rtol, err_msg=str(point))
        if report.predictive is not None:
            assert np.all(found.predictive_ratio.values <= ratios * (1 + 1e-6))

    return check


def gamma_update(rho, t, n=5, s=25.0):
    return gamma_fisher(rho + s, t + n), gamma_fisher(rho, t)


EXPONENTIAL = {"rho": 10.0, "t": 30.0, "n": 5, "s": 25.0}


@pytest.fixture(scope="module")
def exponential():
    return exponential_example(**EXPONENTIAL)


@pytest.fixture(scope="module")
def gamma_exponential(exponential):
    return checker(exponential, gamma_update, EXPONENTIAL)


@many
@given(positive(), positive(), counts, positive())
def test_gamma_exponential(gamma_exponential, rho, t, n, s):
    gamma_exponential({"rho": rho, "t": t, "n": n, "s": s})


@pytest.fixture(scope="module")
def gamma_poisson():
    hyper, data = {"rate": 0.7, "shape": 2.5}, {"n": 12, "total": 31}
    problem = lpi.Problem(
        lambda rate, shape: dist.Gamma(shape, rate),
        log_likelihood=lambda theta, n, total: total * jnp.log(theta) - n * theta,
        predictive=lambda rate, shape, n, total: dist.GammaPoisson(shape + total, rate + n),
        hyper=hyper,
        data=data,
    )

    def closed_form(rate, shape, n, total):
        return gamma_fisher(rate + n, shape + total), gamma_fisher(rate, shape)

    return checker(problem, closed_form, hyper | data, 1e-6)


@many
@given(positive(), positive(), st.integers(1, 60), counts)
def test_gamma_poisson(gamma_poisson, rate, shape, n, total):
    gamma_poisson({"rate": rate, "shape": shape, "n": n, "total": total})


@pytest.fixture(scope="module")
def beta_binomial():
    hyper, data = {"a": 0.6, "b": 4.0}, {"wins": 9, "losses": 14}
    problem = lpi.Problem(
        lambda a, b: dist.Beta(a, b),
        lambda a, b, wins, losses: dist.Beta(a + wins, b + losses),
        lambda a, b, wins, losses: dist.BetaBinomial(a + wins, b + losses, 7),
        hyper,
        data,
    )

    def closed_form(a, b, wins, losses):
        return dirichlet_fisher([a + wins, b + losses]), dirichlet_fisher([a, b])

    return checker(problem, closed_form, hyper | data)


beta_binomial_points = st.fixed_dictionaries(
    {"a": positive(), "b": positive(), "wins": counts, "losses": counts}
)


@settings(max_examples=many.max_examples // 10)  # a sweep of many points costs as much as of one
@given(st.lists(beta_binomial_points, min_size=20, max_size=20, unique_by=str))
def test_beta_binomial(beta_binomial, points):
    beta_binomial(*points)


@cache
def dirichlet_multinomial(size):
    hyper, data = {"alpha": np.geomspace(0.01, 30, size)}, {"seen": 7.0 * np.arange(size)[::-1]}
    problem = lpi.Problem(
        lambda alpha: dist.Dirichlet(alpha),
        lambda alpha, seen: dist.Dirichlet(alpha + seen),
        hyper=hyper,
        data=data,
    )

    def closed_form(alpha, seen):
        return dirichlet_fisher(alpha + seen), dirichlet_fisher(alpha)

    return checker(problem, closed_form, hyper | data)


@many
@given(st.lists(st.tuples(positive(-3), counts), min_size=2, max_size=6))
def test_dirichlet_multinomial(pairs):
    alpha, seen = np.array(pairs).T
    dirichlet_multinomial(len(pairs))({"alpha": alpha, "seen": seen})


@pytest.fixture(scope="module")
def normal():
    def posterior(loc, scale, estimate, error):
        variance = 1 / (scale**-2 + error**-2)
        return dist.Normal(variance * (loc / scale**2 + estimate / error**2), jnp.sqrt(variance))

    def closed_form(loc, scale, estimate, error):
        variance = 1 / (scale**-2 + error**-2)
        offset = variance * (estimate - loc) / error**2
        # The scores are x / scale² and x² / scale³, where x = θ - loc is Normal(offset, variance).
        moments = [
            [variance, 2 * offset * variance],
            [2 * offset * variance, 2 * variance**2 + 4 * offset**2 * variance],
        ]
        weights = np.array([scale**-2, scale**-3])
        return moments * np.outer(weights, weights), np.diag([1, 2]) / scale**2

    hyper, data = {"loc": -1.0, "scale": 2.5}, {"estimate": 3.0, "error": 0.8}
    problem = lpi.Problem(
        lambda loc, scale: dist.Normal(loc, scale), posterior, hyper=hyper, data=data
    )
    return checker(problem, closed_form, hyper | data)


@many
@given(locations, positive(), locations, positive())
def test_normal(normal, loc, scale, estimate, error):
    normal({"loc": loc, "scale": scale, "estimate": estimate, "error": error})


def normal_inverse_gamma_fisher(m, k, a, b):
    return np.array(
        [
            [k * a / b, 0, 0, 0],
            [0, 0.5 / k**2, 0, 0],
            [0, 0, special.polygamma(1, a), -1 / b],
            [0, 0, -1 / b, a / b**2],
        ]
    )


@pytest.fixture(scope="module")
def normal_inverse_gamma():
    spread = 1.3  # the data's mean square about their mean

    def prior(m, k, a, b):
        def log_density(x):
            return -(a + 1.5) * jnp.log(x[0]) - (b + k * (x[1] - m) ** 2 / 2) / x[0]

        return lpi.Density(log_density, constraints.greater_than(np.array([0, -np.inf])), (2,))

    def log_likelihood(x, n, mean):
        return -n / 2 * jnp.log(x[0]) - n * (spread + (x[1] - mean) ** 2) / (2 * x[0])

    def closed_form(m, k, a, b, n, mean):
        gap, total = mean - m, k + n
        updated = (
            (k * m + n * mean) / total,
            total,
            a + n / 2,
            b + (spread * n + k * n * gap**2 / total) / 2,
        )
        jacobian = np.eye(4)
        jacobian[0, :2] = k / total, -n * gap / total**2
        jacobian[3, :2] = -k * n * gap / total, (n * gap / total) ** 2 / 2
        posterior = jacobian.T @ normal_inverse_gamma_fisher(*updated) @ jacobian
        return posterior, normal_inverse_gamma_fisher(m, k, a, b)

    hyper, data = {"m": -1.0, "k": 0.5, "a": 3.0, "b": 2.0}, {"n": 12, "mean": 1.5}
    problem = lpi.Problem(prior, log_likelihood=log_likelihood, hyper=hyper, data=data)
    return checker(problem, closed_form, hyper | data, 1e-6)


normal_inverse_gamma_points = st.fixed_dictionaries(
    {
        "m": locations,
        "k": positive(-1, 1),
        "a": positive(0, 1),
        "b": positive(-1, 1),
        "n": st.integers(1, 30),
        "mean": locations,
    }
)


@pytest.mark.slow
@pytest.mark.slow
@given(normal_inverse_gamma_points)
def test_normal_inverse_gamma(normal_inverse_gamma, point):
    normal_inverse_gamma(point)


@pytest.mark.slow  # each example takes two double integrals
@many
@given(normal_inverse_gamma_points)
def test_normal_inverse_gamma_at_many_points(normal_inverse_gamma, point):
    normal_inverse_gamma(point)


def random_normal_model(size, seed):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(2, size, size))
    precision, of_data = (root @ root.T + 0.3 * np.eye(size) for root in roots)
    loc, estimate = rng.normal(size=(2, size))
    return {"loc": loc, "precision": precision}, {"estimate": estimate, "of_data": of_data}


@pytest.mark.parametrize("size", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4))])
def test_multivariate_normal(size):
    def posterior(loc, precision, estimate, of_data):
        mean = jnp.linalg.solve(precision + of_data, precision @ loc + of_data @ estimate)
        return dist.MultivariateNormal(mean, precision_matrix=precision + of_data)

    def score_covariance(precision, offset, covariance):
        # Each score is a·x - x'Bx / 2, where x = θ - loc is Normal(offset, covariance).
        forms = [(row, np.zeros((size, size))) for row in precision]
        for i, j in zip(*np.tril_indices(size), strict=True):
            change = np.zeros((size, size))
            change[i, j] = change[j, i] = 1
            forms.append((np.zeros(size), change))
        return np.array(
            [
                [
                    (a - b @ offset) @ covariance @ (c - d @ offset)
                    + np.trace(b @ covariance @ d @ covariance) / 2
                    for c, d in forms
                ]
                for a, b in forms
            ]
        )

    def closed_form(loc, precision, estimate, of_data):
        covariance = np.linalg.inv(precision + of_data)
        offset = covariance @ of_data @ (estimate - loc)
        return (
            score_covariance(precision, offset, covariance),
            score_covariance(precision, np.zeros(size), np.linalg.inv(precision)),
        )

    hyper, data = random_normal_model(size, 0)
    problem = lpi.Problem(
        lambda loc, precision: dist.MultivariateNormal(loc, precision_matrix=precision),
        posterior,
        hyper=hyper,
        data=data,
    )
    check = checker(problem, closed_form, hyper | data)
    # A seed has nothing to shrink, so all the examples share one sweep.
    models = (random_normal_model(size, seed) for seed in range(1, 1 + many.max_examples))
    check(*(hyper | data for hyper, data in models))


@pytest.fixture(scope="module")
def gamma_in_other_units():
    def gamma(mean, log_shape, power, n=0, s=0):
        # Rounded, the power has no derivative: it can be swept, and is not perturbed.
        unit = 10.0 ** jnp.round(power)
        return dist.Gamma(jnp.exp(log_shape) + n, jnp.exp(log_shape) / (mean / unit) + s)

    hyper = {"mean": 3e40, "log_shape": np.log(30), "power": 40}
    problem = lpi.Problem(gamma, gamma, hyper=hyper, data={"n": 5, "s": 25.0})
    check_report(problem, *gamma_update(10.0, 30.0))
    return problem


@many
@given(positive(), positive(), st.integers(-20, 100))
def test_reparameterising_the_hyperparameters_changes_nothing(gamma_in_other_units, rho, t, power):
    points = {"mean": [t / rho * 10.0**power], "log_shape": [np.log(t)], "power": [power]}
    found = lpi.sweep(gamma_in_other_units, points=points, keep="posterior_ratio")
    assert_allclose(found.posterior_ratio, eigenvalues(*gamma_update(rho, t))[0], rtol=1e-8)


@pytest.fixture(scope="module")
def log_gamma():
    hyper = {"rho": 0.4, "t": 2.5}
    problem = lpi.Problem(
        lambda rho, t: lpi.Density(lambda x: t * x - rho * jnp.exp(x)),
        log_likelihood=lambda x: 5 * x - 25 * jnp.exp(x),
        hyper=hyper,
    )
    return checker(problem, gamma_update, hyper, 1e-6)


@many
@given(positive(), positive())
def test_reparameterising_the_parameter_changes_nothing(log_gamma, rho, t):
    log_gamma({"rho": rho, "t": t})


@pytest.fixture(scope="module")
def without_data():
    hyper = {"df": 4.0, "loc": -1.0, "scale": 2.5}
    problem = lpi.Problem(
        lambda df, loc, scale: dist.StudentT(df, loc, scale),
        log_likelihood=lambda theta: 0.0,
        hyper=hyper,
    )
    return checker(problem, lambda **_: (np.eye(3), np.eye(3)), hyper, 1e-6)


@many
@given(positive(0, 1.5), locations, positive())
def test_without_data_every_eigenvalue_is_one(without_data, df, loc, scale):
    without_data({"df": df, "loc": loc, "scale": scale})


@many
@given(st.floats(0, np.pi))
def test_the_ratio_of_divergences_tends_to_that_of_the_informations(exponential, angle):
    posterior, prior = gamma_update(**EXPONENTIAL)
    whitened = [np.cos(angle), np.sin(angle)]
    direction = np.linalg.solve(np.linalg.cholesky(prior).T, whitened)
    rho, t = (np.array([[-1e-3], [1e-3]]) * direction + [EXPONENTIAL["rho"], EXPONENTIAL["t"]]).T
    found = lpi.sweep(exponential, points={"rho": rho, "t": t}, keep=["prior_kl", "posterior_kl"])
    ratio = np.mean(found.posterior_kl.values / found.prior_kl.values)
    assert ratio == pytest.approx(direction @ posterior @ direction, rel=1e-3)


@given(positive(), positive(), counts, positive())
def test_the_eigenvalue_bounds_a_quantity_and_is_the_limit_of_the_divergences(rho, t, n, s):
    # Gradients and paths exist only at the base, so each example compiles anew.
    problem = exponential_example(rho, t, n, s)
    report = check_report(problem, *gamma_update(rho, t, n, s))
    gradient, sd = report.gradient.loc["theta"].to_numpy(), report.quantities.loc["theta", "sd"]
    assert_allclose(gradient, [-(t + n) / (rho + s) ** 2, 1 / (rho + s)])

    # The reported ratio is clipped to the posterior's, so the bound is tested on its parts.
    unclipped = gradient @ np.linalg.solve(report.prior_fisher, gradient) / sd**2
    assert unclipped <= report.posterior.ratio
    assert_allclose(report.quantities.loc["theta", "ratio"], unclipped, rtol=1e-8)

    path = lpi.path(problem, steps=[-1e-3, 1e-3])
    ratio = (path.posterior_kl / path.prior_kl).mean()
    assert ratio == pytest.approx(report.posterior.ratio, rel=1e-3)
