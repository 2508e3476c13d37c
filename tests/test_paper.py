"""McCulloch's examples, and other reference values, by every route."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints

import lpi
from tests.common import (
    COUNTS,
    assert_within,
    dirichlet_example,
    eigenvalues,
    exponential_example,
    gamma_fisher,
    unit,
)


def test_example_1():
    report = lpi.influence(exponential_example())
    posterior, predictive = report.posterior, report.predictive
    assert report.labels == ["rho", "t"]
    assert (posterior.method, posterior.mcse, predictive.method) == ("kl", 0, "quadrature")
    assert_allclose(report.prior_fisher, [[0.3, -0.1], [-0.1, 0.03389]], atol=1e-5)
    assert_allclose(posterior.fisher, [[0.02857, -0.02857], [-0.02857, 0.02898]], atol=5e-6)
    assert_allclose(posterior.eigenvalues, [23.43181843, 0.0029814615], rtol=1e-8, atol=5e-11)
    assert_allclose(
        posterior.eigenvalues, eigenvalues(gamma_fisher(35, 35), gamma_fisher(10, 30)), 1e-10
    )
    assert_allclose(unit(list(posterior.direction.values())), [0.313902, 0.949455], atol=1e-6)
    assert_allclose(posterior.whitened_direction, [0.243976, 0.969781], atol=1e-6)
    assert_allclose(posterior.calibrate([0.55, 0.65]), [0.72903, 0.97177], atol=1e-5)
    assert_allclose(predictive.eigenvalues, [0.66663971, 4.329636e-6], rtol=1e-6)
    assert_allclose(unit(list(predictive.direction.values())), [0.313927, 0.949447], atol=1e-6)
    step = np.array(list(posterior.direction.values()))
    assert step @ report.prior_fisher @ step == pytest.approx(1)


def test_example_2():
    report = lpi.influence(exponential_example(rho=20, t=5, n=20, s=80))
    assert_allclose(report.prior_fisher, [[0.0125, -0.05], [-0.05, 0.22132]], atol=5e-6)
    assert_allclose(report.posterior.fisher, [[0.0025, -0.01], [-0.01, 0.04081]], atol=5e-6)
    assert_allclose(report.posterior.eigenvalues, [0.2, 0.03801833], atol=1e-8)
    assert_allclose(unit(list(report.posterior.direction.values())), [1, 0], atol=1e-9)
    assert_allclose(report.posterior.whitened_direction, [-0.499460, 0.866337], atol=1e-6)
    assert report.posterior.calibrate(0.65) == pytest.approx(0.56835, abs=1e-5)


def test_example_3():
    report = lpi.influence(dirichlet_example())
    posterior, predictive = report.posterior, report.predictive
    assert report.labels == ["alpha[0]", "alpha[1]", "alpha[2]"]
    for matrix, first, other, off in [
        (report.prior_fisher, 0.24139, 0.49137, -0.15355),
        (posterior.fisher, 0.16074, 0.12074, -0.06059),
        (predictive.fisher, 0.00830, 0.00634, -0.00346),
    ]:
        assert_allclose(matrix, np.where(np.eye(3), np.diag([first, other, other]), off), atol=2e-5)
    assert_allclose(posterior.eigenvalues, [0.83826174, 0.28114960, 0.08067059], atol=1e-8)
    assert_allclose(predictive.eigenvalues, [0.04001445, 0.01520143, 0], atol=1e-8)
    assert_allclose(unit(posterior.direction["alpha"]), [0.918028, 0.280378, 0.280378], atol=1e-6)
    assert_allclose(unit(predictive.direction["alpha"]), [0.941819, 0.237672, 0.237672], atol=1e-6)
    assert_allclose(posterior.whitened_direction, [0.999644, 0.018854, 0.018854], atol=1e-6)
    assert_allclose(predictive.whitened_direction, [0.996240, -0.061265, -0.061265], atol=1e-6)
    assert_allclose(
        [posterior.calibrate(0.65), predictive.calibrate(0.65)], [0.63785, 0.53069], atol=1e-5
    )


def raw_gamma(rho, t):
    return lpi.Density(lambda x: (t - 1) * jnp.log(x) - rho * x, constraints.positive)


RAW = {
    "example 1": (
        raw_gamma,
        lambda x: 5 * jnp.log(x) - 25 * x,
        {"rho": 10, "t": 30},
        [23.43181843, 0.0029814615],
    ),
    "example 2": (
        raw_gamma,
        lambda x: 20 * jnp.log(x) - 80 * x,
        {"rho": 20, "t": 5},
        [0.2, 0.03801833],
    ),
    "example 3": (
        lambda a: lpi.Density(lambda p: (a - 1) @ jnp.log(p), constraints.simplex, (3,)),
        lambda p: COUNTS @ jnp.log(p),
        {"a": [3, 2, 2]},
        [0.83826174, 0.28114960, 0.08067059],
    ),
    "beta": (
        lambda a, b: lpi.Density(
            lambda p: (a - 1) * jnp.log(p) + (b - 1) * jnp.log1p(-p), constraints.unit_interval
        ),
        lambda p: 3 * jnp.log(p) + 2 * jnp.log1p(-p),
        {"a": 2, "b": 3},
        [0.806329, 0.122829],
    ),
    "cauchy": (
        lambda loc, scale: lpi.Density(lambda x: -jnp.log1p(((x - loc) / scale) ** 2)),
        lambda x: -((4 - x) ** 2) / 2,
        {"loc": 0, "scale": 1},
        [0.107308, 0.013657],
    ),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=pytest.mark.slow) if c == "example 3" else c for c in RAW]
)
def test_quadrature_from_raw_densities(case):
    prior, log_likelihood, hyper, expected = RAW[case]
    found = lpi.influence(lpi.Problem(prior, log_likelihood=log_likelihood, hyper=hyper)).posterior
    assert found.method == "quadrature"
    assert_allclose(found.eigenvalues, expected, rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["example 1", "cauchy"])
@pytest.mark.filterwarnings("ignore::lpi.ReliabilityWarning")
def test_monte_carlo_by_nuts(case):
    prior, log_likelihood, hyper, expected = RAW[case]
    problem = lpi.Problem(prior, log_likelihood=log_likelihood, hyper=hyper, method="monte_carlo")
    found = lpi.influence(problem).posterior
    assert found.method == "monte_carlo"
    assert_within(found.ratio, expected[0], found.mcse)


@pytest.mark.slow
def test_monte_carlo_by_samplers():
    report = lpi.influence(dirichlet_example(method="monte_carlo"))
    assert_within(report.posterior.ratio, 0.83826174, report.posterior.mcse)
    assert_within(report.predictive.ratio, 0.04001445, report.predictive.mcse)
    assert report.posterior.mcse < 0.02


def test_beta_closed_form():
    problem = lpi.Problem(
        lambda a, b: dist.Beta(a, b), lambda a, b: dist.Beta(a + 3, b + 2), hyper={"a": 2, "b": 3}
    )
    assert_allclose(lpi.influence(problem).posterior.eigenvalues, [0.806329, 0.122829], atol=1e-6)
