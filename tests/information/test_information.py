import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import special, stats

import lpi
from lpi.information import capacity, inference_problem, mutual_information, rate_distortion
from tests.common import assert_within, generator


def binomial(n):
    return lambda p: dist.Binomial(n, p)


def binomial_channel(n, points):
    return stats.binom.pmf(np.arange(n + 1), n, np.linspace(0, 1, points)[:, None])


def entropy(p):
    return stats.bernoulli.entropy(p)


@pytest.mark.parametrize(
    ("a", "b", "expected"), [(0.5, 0.5, 1.0535756), (1, 1, 0.8539973), (2, 3, 0.5412417)]
)
def test_beta_binomial(a, b, expected):
    found = mutual_information(dist.Beta(float(a), float(b)), binomial(10))
    assert (found.method, found.mcse) == ("quadrature", 0)
    assert found.value == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("n", [5, 10**6])
def test_normal_mean(n):
    found = mutual_information(dist.Normal(3, 2**-0.5), lambda mean: dist.Normal(mean, n**-0.5))
    assert found.value == pytest.approx(np.log1p(n / 2) / 2, abs=1e-6)


@pytest.mark.slow
def test_monte_carlo_and_its_bounds():
    found = mutual_information(dist.Normal(jnp.zeros(3)), lambda mean: dist.Normal(mean, 1))
    assert found.method == "monte_carlo" and found.bounds[0] <= found.value <= found.bounds[1]
    assert_within(found.value, 1.5 * np.log(2), found.mcse)
    with pytest.warns(lpi.ReliabilityWarning, match="between"):
        found = mutual_information(
            dist.Normal(jnp.zeros(8)), lambda mean: dist.Normal(mean, 0.1), num_samples=200
        )
    assert np.isnan(found.value) and found.bounds[0] < 4 * np.log(101) < found.bounds[1]


@pytest.mark.slow
def test_jeffreys_approaches_capacity():
    jeffreys = lpi.priors.jeffreys(binomial(1), constraints.unit_interval)
    gaps = []
    for n in (10, 100, 1000):
        reference = lpi.priors.reference(binomial(n), constraints.unit_interval)
        gaps.append(reference.capacity - mutual_information(jeffreys, binomial(n)).value)
    assert gaps[0] > 2 * gaps[1] > 4 * gaps[2] > 0
    assert mutual_information(reference, binomial(n)).value == pytest.approx(
        reference.capacity, abs=1e-6
    )


@pytest.mark.parametrize(
    ("n", "points", "expected"), [(1, 11, 2), (2, 101, 17 / 8), (3, 2001, 19 / 8)]
)
def test_binomial_capacity(n, points, expected):
    found = capacity(binomial_channel(n, points))
    assert (
        found.converged
        and found.value - 1e-14 <= np.log(expected) <= found.value + found.gap + 1e-14
    )


def test_rectangular_channels():
    assert capacity([[0.7, 0.3, 0], [0, 0.3, 0.7]]).value == pytest.approx(0.7 * np.log(2))
    assert capacity([[0.9, 0, 0.1], [0.1, 0, 0.9]]).value == pytest.approx(np.log(2) - entropy(0.1))
    assert capacity([[1, 0], [0.5, 0.5]]).value == pytest.approx(np.log(1.25))
    assert capacity([[0.5, 0.5]]).value == 0


def test_an_unmet_tolerance_is_not_called_converged():
    with pytest.warns(lpi.ReliabilityWarning, match="did not converge"):
        assert not capacity(binomial_channel(50, 200), tolerance=1e-19).converged


def test_bernoulli_source():
    levels = np.array([0, 0.01, 0.1, 0.29, 0.3, 0.6])
    found = rate_distortion([0.3, 0.7], 1 - np.eye(2), level=levels)
    assert found.converged.all()
    assert_allclose(found.rate, entropy(0.3) - entropy(np.minimum(levels, 0.3)), atol=1e-8)
    curve = rate_distortion([0.3, 0.7], 1 - np.eye(2), slope=np.linspace(0, 9, 19))
    assert_allclose(curve.distortion, np.minimum(1 / (1 + np.exp(curve.slope)), 0.3), atol=1e-7)
    assert_allclose(curve.rate, entropy(0.3) - entropy(curve.distortion), atol=1e-7)


def test_normal_source():
    x = np.linspace(-12, 12, 201)
    source = stats.norm.pdf(x, 0, 2)
    found = rate_distortion(source / source.sum(), (x[:, None] - x) ** 2, level=1.0)
    assert found.converged and found.rate == pytest.approx(np.log(4) / 2, abs=1e-6)


@pytest.mark.parametrize("slope", [10, 4])
def test_normal_optimum_is_conjugate_at_slope_n(slope):
    problem = inference_problem(
        dist.Normal(1, 2**-0.5), lambda mean: dist.Normal(mean, 10**-0.5), 10, points=41
    )
    found = rate_distortion(problem.source, problem.distortion, slope=slope)
    z = (problem.parameters - 1) / np.sqrt(1 / 2 + 1 / 10 - 1 / slope)
    assert found.converged
    assert_allclose([found.weights @ z**k for k in range(1, 5)], [0, 1, 0, 3], atol=1e-3)
    # Below that slope the weights solve a deconvolution, which fixes only their smooth functions.
    if slope == 10:
        assert_allclose(found.weights, special.softmax(-(z**2) / 2), atol=1e-3)


def test_poisson_optimum_is_conjugate_at_slope_n():
    problem = inference_problem(
        dist.Gamma(6.0, 2.0), lambda mean: dist.Poisson(10 * mean), 10, points=41
    )
    assert_allclose(
        problem.source[:60], stats.nbinom.pmf(problem.statistics[:60], 6, 2 / 12), atol=1e-6
    )
    found = rate_distortion(problem.source, problem.distortion, slope=10)
    assert_allclose(found.weights, problem.prior_weights, atol=1e-3)
    assert_allclose(
        [found.weights @ problem.parameters**k for k in (1, 2, 3)], [3, 10.5, 42], rtol=1e-3
    )


def test_binomial_conjugate_is_a_fixed_point_that_attains_the_rate():
    problem = inference_problem(dist.Beta(2.0, 3.0), binomial(10), 10)
    kernel = np.exp(-10 * problem.distortion)
    assert_allclose((problem.source / (kernel @ problem.prior_weights)) @ kernel, 1, atol=1e-9)
    t, p = problem.statistics[3] / 10, problem.parameters[200]
    assert problem.distortion[3, 200] == pytest.approx(stats.entropy([t, 1 - t], [p, 1 - p]))
    # The curve is straight at this slope, so the prior's own distortion picks the point.
    posterior = kernel * problem.prior_weights / (kernel @ problem.prior_weights)[:, None]
    level = problem.source @ np.sum(posterior * problem.distortion, axis=1)
    found = rate_distortion(problem.source, problem.distortion, level=level)
    assert_allclose([found.rate, found.slope], [0.5412417, 10], rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: capacity([[1, 1], [1, 0]]), "Row 0 of channel sums to 2"),
        (lambda: capacity([[-1, 2]]), "negative"),
        (lambda: capacity([0.5, 0.5]), "shape"),
        (lambda: rate_distortion([0.5, 0.5], 2 - np.eye(2), level=0.5), "out of reach"),
        (lambda: rate_distortion([0.5, 0.5], np.eye(3), slope=1), "a row for each"),
        (lambda: rate_distortion([0.5, 0.5], np.eye(2)), "either"),
        (lambda: rate_distortion([0.5, 0.5], np.eye(2), slope=-1), "0 or more"),
        (
            lambda: mutual_information(
                dist.Normal(), lambda m: lpi.Density(lambda y: -((y - m) ** 2))
            ),
            "normalised",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(lpi.InputError, match=message):
        call()


def test_random_tables_converge():
    rng = generator(0)
    for rows, columns in rng.integers(1, 40, (30, 2)):
        channel = rng.dirichlet(np.full(columns, 10 ** rng.uniform(-2, 1)), rows)
        found = capacity(channel)
        divergences = special.rel_entr(channel, found.weights @ channel).sum(axis=1)
        assert found.converged and divergences.max() - found.value < 2e-9
        source = rng.dirichlet(np.full(rows, 0.05))
        assert rate_distortion(
            source, rng.exponential(size=channel.shape), slope=[0.1, 3, 100]
        ).converged.all()


@pytest.mark.parametrize("slope", [0, 1e-12, 1e-6, 1])
def test_below_the_critical_slope_one_reproduction_is_best(slope):
    found = rate_distortion([0.8, 0.2], 1 - np.eye(2), slope=slope)
    assert (found.rate, found.distortion) == pytest.approx((0, 0.2), abs=1e-12)


def test_inference_problem_with_poles_or_too_few_points():
    posed = inference_problem(dist.Beta(0.5, 0.5), binomial(10), 10)
    assert_allclose(posed.source, stats.betabinom.pmf(posed.statistics, 10, 0.5, 0.5), rtol=1e-3)
    with pytest.raises(lpi.InputError, match="Raise points"):
        inference_problem(dist.Normal(0, 30), lambda t: dist.Normal(t, 1), points=101)


def test_sizes_that_mean_nothing_are_refused():
    prior, likelihood = dist.Normal(), lambda mean: dist.Normal(mean, 1.0)
    with pytest.raises(lpi.InputError, match="num_samples is 0"):
        lpi.information.mutual_information(prior, likelihood, num_samples=0)
    with pytest.raises(lpi.InputError, match="sample_size is -2"):
        lpi.information.inference_problem(prior, likelihood, sample_size=-2)
