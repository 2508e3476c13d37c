"""Uniform densities, which NumPyro makes zero beyond their bounds only under its validation."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import factor, sample
from numpyro.infer import NUTS
from scipy import stats

import lpi
from tests.common import assert_within, eigenvalues, fit, generator

Y = np.array([0.4, 2.0, 1.1], np.float32)
THETA = 2 + (np.arange(40_000) + 0.5) / 2000
SCORES = np.stack([np.log(THETA), -THETA])
PRIOR_FISHER = [[0.6449340668482264, -1], [-1, 2]]


def weights(shape=2, rate=1):
    density = stats.gamma.pdf(THETA, shape, scale=1 / rate) / THETA ** len(Y)
    return density / density.sum()


def model():
    sample("y", dist.Uniform(0, sample("theta", dist.Gamma(2, 1))), obs=jnp.asarray(Y))


@pytest.fixture(scope="module")
def problem():
    draws = generator(0).choice(THETA, (2, 2000), p=weights())
    return lpi.from_draws({"theta": draws}, model)


def test_a_log_likelihood():
    problem = lpi.Problem(
        lambda a, b: dist.Gamma(a, b),
        log_likelihood=lambda theta: dist.Uniform(0, theta).log_prob(Y),
        hyper={"a": 2, "b": 1},
    )
    exact = np.cov(SCORES, aweights=weights(), bias=True)
    assert_allclose(lpi.influence(problem).posterior.fisher, exact, rtol=1e-5)


def test_predictions(problem):
    # The predictive's density at y is the sum of weight / θ over θ > y.
    terms = weights() / THETA * np.vstack([0 * THETA + 1, SCORES])
    density, *moved = np.cumsum(terms[:, ::-1], axis=1)[:, ::-1]
    shares = density * np.append(2, np.diff(THETA))
    exact = np.cov(moved / density, aweights=shares, bias=True)
    found = lpi.influence(problem, predictive="y", max_refits=0).predictive
    assert_within(found.ratio, eigenvalues(exact, PRIOR_FISHER)[0], found.mcse)


@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_a_refit():
    def stepped():
        theta = sample("theta", dist.Normal(9, 1))
        factor("step", jnp.logaddexp(dist.Uniform(0, 1).log_prob(theta), np.log(0.2)))

    mcmc = fit(None, draws=4000, kernel=NUTS(stepped, target_accept_prob=0.6))
    found = lpi.sweep(mcmc, {"theta.loc": [0]}, max_refits=1).squeeze()
    exact = -np.diff(stats.norm.pdf([0, 1])) / (0.2 + np.diff(stats.norm.cdf([0, 1])))
    assert_within(found.posterior_mean.item(), exact.item(), found.mean_mcse.item())


@pytest.mark.filterwarnings("ignore:Out-of-support", "ignore:The effective sample size")
def test_a_mixture_written_by_hand():
    y = np.array([0.2, 0.7, 3.0])

    def contaminated():
        mu = sample("mu", dist.Normal())
        factor("y", jnp.logaddexp(dist.Uniform(0, 1).log_prob(y), dist.Normal(mu).log_prob(y)))

    mcmc = fit(contaminated, draws=300, warmup=100)
    exact = np.log(stats.uniform.pdf(y) + stats.norm.pdf(y, mcmc.get_samples()["mu"][:, None]))
    assert_allclose(lpi.case_influence(mcmc).pointwise, exact.var(axis=0, ddof=1), rtol=1e-4)
