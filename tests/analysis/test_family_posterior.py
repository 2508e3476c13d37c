"""Features of a family that a coarse rule, or an integer type, would lose."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import lpi


@pytest.mark.parametrize("width", [0.05, 0.001])
def test_the_probability_of_a_narrow_interval(width):
    problem = lpi.Problem(lambda m: dist.Normal(m), lambda m: dist.Normal(m / 2), hyper={"m": 0})
    means, ends = np.linspace(0, 4, 41), np.array([1.3, 1.3 + width])
    inside = {"p": lambda draw: (draw["theta"] > ends[0]) & (draw["theta"] < ends[1])}
    found = lpi.sweep(problem, {"m": means}, keep="posterior_mean", quantities=inside)
    assert_allclose(found.posterior_mean, np.diff(stats.norm.cdf(ends, means[:, None] / 2)), 1e-5)


def test_a_spike_in_the_prior_reaches_the_posterior():
    locations, scales = np.array([1.37, 0]), np.array([1e-4, 5])

    def prior(w):
        mixing = dist.Categorical(jnp.array([w, 1 - w]))
        return dist.MixtureSameFamily(mixing, dist.Normal(locations, scales))

    problem = lpi.Problem(prior, log_likelihood=lambda t: -((t - 2) ** 2) / 2, hyper={"w": 0.5})
    evidence = stats.norm.pdf(2, locations, np.hypot(scales, 1))
    exact = np.average((locations + 2 * scales**2) / (1 + scales**2), weights=evidence)
    assert lpi.influence(problem).quantities["mean"].item() == pytest.approx(exact, rel=1e-6)


def test_swept_whole_numbers_act_as_pythons_do():
    def log_likelihood(t, k, which):
        return -((jnp.array([2.0, 4])[which] - t) ** 2) / 2 * 10**k

    problem = lpi.Problem(
        lambda m: dist.Normal(m),
        log_likelihood=log_likelihood,
        hyper={"m": 0},
        data={"k": 1, "which": 0},
    )
    found = lpi.sweep(problem, {"k": [-2, 1], "which": [0, 1]}, keep="posterior_mean")
    assert_allclose(found.posterior_mean[..., 0], np.outer([1 / 101, 10 / 11], [2, 4]), 1e-6)


def test_kl_after_very_many_observations():
    problem = lpi.Problem(
        lambda a: dist.Beta(a, 2), lambda a: dist.Beta(a + 1e8, 2 + 1e8), hyper={"a": 2}
    )
    assert lpi.sweep(problem, {"a": [3]}).posterior_kl.item() == pytest.approx(2.5e-9, rel=1e-5)
