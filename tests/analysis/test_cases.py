import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import factor, sample
from scipy import special, stats

import lpi
from tests.common import (
    assert_within,
    generator,
)

rng = generator(0)


def normal_cases(y):
    """The exact covariance of the pointwise log-likelihoods, and the posterior's mean and sd."""
    variance = 1 / (1 + len(y))
    residuals = y - y.sum() * variance
    return variance * np.outer(residuals, residuals) + variance**2 / 2, (
        y.sum() * variance,
        variance**0.5,
    )


def test_case_influence_of_a_conjugate_model():
    y = np.append(rng.normal(size=60), 7.0)
    covariance, posterior = normal_cases(y)
    values, vectors = np.linalg.eigh(covariance)
    problem = lpi.Problem(
        lambda s: dist.Normal(0, s), log_likelihood=lambda x: -((y - x) ** 2) / 2, hyper={"s": 1}
    )
    found = lpi.case_influence(problem)
    assert_allclose(
        [*found.pointwise, found.curvature], [*np.diagonal(covariance), values[-1]], rtol=1e-6
    )
    assert_allclose(np.abs(found.direction), np.abs(vectors[:, -1]), atol=1e-6)

    def model():
        mu = sample("mu", dist.Normal())
        sample("first", dist.Normal(mu, 1).expand([30]).to_event(1), obs=y[:30])
        sample("second", dist.Normal(mu, 1), obs=y[30:])

    found = lpi.case_influence(lpi.from_draws({"mu": rng.normal(*posterior, 4000)}, model))
    assert_within(found.pointwise, np.diagonal(covariance), found.pointwise_mcse)
    assert_within(found.curvature, values[-1], found.mcse)
    assert (
        found.labels[found.direction.argmax()]
        == "second[30]"
        == str(found).splitlines()[2].split()[0]
    )


def test_case_influence_without_holding_the_log_likelihoods():
    y = np.append(rng.normal(size=20_000), 9.0)

    def model():
        sample("y", dist.Normal(sample("mu", dist.Normal()), 1), obs=y)

    variance = 1 / (1 + len(y))
    found = lpi.case_influence(
        lpi.from_draws({"mu": rng.normal(y.sum() * variance, variance**0.5, 2000)}, model)
    )
    assert_within(found.curvature, variance * np.sum((y - y.mean()) ** 2), found.mcse)
    assert found.pointwise.argmax() == found.direction.argmax() == 20_000


@pytest.mark.parametrize("as_factor", [False, True])
def test_case_influence_of_large_counts_is_not_float32_noise(as_factor):
    rng = generator(1)
    y = rng.binomial(10**6, 0.3, 50)
    draws = rng.normal(special.logit(y.mean() / 1e6), (5e7 * 0.21) ** -0.5, 1000).astype("f4")

    def model():
        counts = dist.Binomial(10**6, logits=sample("m", dist.Normal()))
        factor("y", counts.log_prob(y)) if as_factor else sample("y", counts, obs=y)

    problem = lpi.from_draws({"m": draws}, model)
    exact = stats.binom.logpmf(y, 10**6, special.expit(draws.astype(float))[:, None])
    assert_allclose(lpi.case_influence(problem).pointwise, exact.var(axis=0, ddof=1), rtol=1e-5)
    assert_allclose(lpi.to_arviz(problem).log_likelihood["y"][0], exact, atol=1e-6)
