"""Sweeps of raw log-densities on shared nodes, against closed forms and dense sums."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import special

import lpi
from lpi.families.integration import Integrator

KEEP = ["posterior_ratio"]


@pytest.fixture
def adaptive_points(monkeypatch):
    """How many points each call of the adaptive rule takes."""
    counts, block = [], Integrator._block

    def counted(self, kernel, points, count, *rest):
        counts.append(count)
        return block(self, kernel, points, count, *rest)

    monkeypatch.setattr(Integrator, "_block", counted)
    return counts


def variance_under(log_weights, score):
    weights = special.softmax(log_weights, axis=-1)
    return np.sum(weights * score**2, -1) - np.sum(weights * score, -1) ** 2


@pytest.mark.slow
def test_a_pole_and_points_that_are_improper(adaptive_points):
    problem = lpi.Problem(
        lambda a: lpi.Density(lambda x: (a - 1) * jnp.log(x) - x, constraints.positive),
        log_likelihood=lambda x: 2 * jnp.log(x) - 3 * x,
        hyper={"a": 1.0},
    )
    a = np.append(np.geomspace(0.2, 20, 1000), [-0.5, -3])
    found = lpi.sweep(problem, {"a": a}, keep=[*KEEP, "posterior_mean"])
    expected = special.polygamma(1, a[:-2] + 2) / special.polygamma(1, a[:-2])
    assert_allclose(found.posterior_ratio[:-2], expected, rtol=1e-8)
    assert_allclose(found.posterior_mean[:-2, 0], (a[:-2] + 2) / 4, rtol=1e-8)
    assert not found.reliable[-2:].any() and sum(adaptive_points) < 400


def test_a_posterior_that_travels_with_swept_data(adaptive_points):
    problem = lpi.Problem(
        lambda s: dist.Normal(0, s),
        log_likelihood=lambda x, y: -2 * (x - y) ** 2,
        hyper={"s": 1.0},
        data={"y": 0.0},
    )
    y = np.linspace(-300, 300, 4000)
    found = lpi.sweep(problem, {"y": y}, keep=KEEP).posterior_ratio
    assert_allclose(found, (2 * 0.2**2 + 4 * 0.2 * (0.8 * y) ** 2) / 2, rtol=1e-7)
    assert sum(adaptive_points) < 500


def test_heavy_tails_and_two_modes(adaptive_points):
    problem = lpi.Problem(
        lambda m: lpi.Density(lambda x: -jnp.log1p((x - m) ** 2)),
        log_likelihood=lambda x: -jnp.log1p((x - 8) ** 2),
        hyper={"m": 0.0},
    )
    m, u = np.linspace(-10, 10, 1000)[:, None], np.linspace(-12, 12, 4001)
    x = np.sinh(u)
    log_weights = np.log(np.cosh(u)) - np.log1p((x - m) ** 2) - np.log1p((x - 8) ** 2)
    expected = variance_under(log_weights, 2 * (x - m) / (1 + (x - m) ** 2)) / 0.5
    assert_allclose(lpi.sweep(problem, {"m": m[:, 0]}, keep=KEEP).posterior_ratio, expected, 1e-8)
    assert sum(adaptive_points) < 400


def test_a_second_mode_that_the_shared_nodes_miss():
    problem = lpi.Problem(
        lambda m: dist.Normal(m, 1),
        log_likelihood=lambda x: -50 * (x**2 - 9) ** 2,
        hyper={"m": 4.0},
    )
    m = np.linspace(0, 5, 300)[:, None]
    x = np.concatenate([np.linspace(-3.3, -2.7, 500), np.linspace(2.7, 3.3, 500)])
    expected = variance_under(-((x - m) ** 2) / 2 - 50 * (x**2 - 9) ** 2, x)
    assert_allclose(lpi.sweep(problem, {"m": m[:, 0]}, keep=KEEP).posterior_ratio, expected, 1e-6)


def test_a_kink_that_moves():
    problem = lpi.Problem(
        lambda m: dist.Laplace(m, 1), log_likelihood=lambda x: -(x**2) / 2, hyper={"m": 0.0}
    )
    m = np.linspace(-2, 2, 300)
    above = special.expit(2 * m + special.log_ndtr(-m - 1) - special.log_ndtr(m - 1))
    found = lpi.sweep(problem, {"m": m}, keep=KEEP).posterior_ratio
    assert_allclose(found, 4 * above * (1 - above), rtol=1e-6)


def test_a_ridge_in_two_dimensions(adaptive_points):
    design = np.stack([np.ones(5), np.arange(10.0, 15)], axis=1)
    y = design @ [1, 0.5]
    problem = lpi.Problem(
        lambda m: dist.Normal(m, 5).expand([2]),
        log_likelihood=lambda b: -((design @ b - y) ** 2) / 2,
        hyper={"m": 0.0},
    )
    found = lpi.sweep(problem, {"m": np.linspace(-3, 3, 100)}, keep=KEEP).posterior_ratio
    assert_allclose(found, np.linalg.inv(design.T @ design + np.eye(2) / 25).sum() / 50, rtol=1e-8)
    assert sum(adaptive_points) < 10
