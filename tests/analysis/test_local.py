"""lpi.local under JAX's transformations, against closed forms and their finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import linalg, special

import lpi

HYPER, DATA = {"rate": 10.0, "shape": 30.0}, {"n": 5, "total": 25.0}


def by_hand(rate=10.0, shape=30.0, n=5, total=25.0):
    """McCulloch's first example: λ**, and then the direction."""
    posterior, prior = (
        [[a / b**2, -1 / b], [-1 / b, special.polygamma(1, a)]]
        for a, b in ((shape + n, rate + total), (shape, rate))
    )
    values, vectors = linalg.eigh(posterior, prior)
    return np.append(values[-1], np.abs(vectors[:, -1]))


def slope_by_hand(name, at):
    return (by_hand(**{name: at + 1e-4}) - by_hand(**{name: at - 1e-4})) / 2e-4


def answer(problem, **point):
    found = lpi.local(problem, point)
    return jnp.append(found.ratio, found.direction)


@pytest.fixture(scope="module")
def closed():
    return lpi.Problem(
        lambda rate, shape: dist.Gamma(shape, rate),
        lambda rate, shape, n, total: dist.Gamma(shape + n, rate + total),
        hyper=HYPER,
        data=DATA,
    )


@pytest.fixture(scope="module")
def raw():
    return lpi.Problem(
        lambda rate, shape: lpi.Density(
            lambda x: (shape - 1) * jnp.log(x) - rate * x, constraints.positive
        ),
        log_likelihood=lambda x, n, total: n * jnp.log(x) - total * x,
        hyper=HYPER,
        data=DATA,
    )


@pytest.mark.parametrize("route", ["closed", "raw"])
def test_vmap_of_jit_of_grad_in_float32(route, request):
    problem, rates = request.getfixturevalue(route), np.array([3.0, 10, 40])
    one = jax.jit(jax.value_and_grad(lambda rate: lpi.local(problem, {"rate": rate}).ratio))
    ratios, slopes = jax.vmap(one)(np.append(rates, -1))
    assert ratios.dtype == slopes.dtype == np.float32 and not jax.config.jax_enable_x64
    assert_allclose(ratios[:3], [by_hand(rate)[0] for rate in rates], rtol=1e-6)
    assert_allclose(slopes[:3], [slope_by_hand("rate", rate)[0] for rate in rates], rtol=1e-5)
    assert np.isnan([ratios[3], slopes[3]]).all()


def test_derivatives_in_the_data_in_float64(closed):
    with jax.enable_x64(True):
        found = answer(closed, n=7)
        slope = jax.jacrev(lambda n: answer(closed, n=n))(7.0)
    assert_allclose(found, by_hand(n=7), rtol=1e-10)
    assert_allclose(slope, slope_by_hand("n", 7), rtol=1e-5)


@pytest.mark.slow
def test_a_second_derivative(closed):
    found = jax.grad(jax.grad(lambda n: lpi.local(closed, {"n": n}).ratio))(7.0)
    expected = (by_hand(n=7.1) - 2 * by_hand(n=7) + by_hand(n=6.9))[0] / 0.01
    assert found == pytest.approx(expected, rel=1e-3)


def test_a_predictive_over_counts():
    problem = lpi.Problem(
        lambda rate: dist.Gamma(3, rate),
        lambda rate: dist.Gamma(8, rate + 2),
        lambda rate: dist.GammaPoisson(8, rate + 2),
        hyper={"rate": 1.0},
    )
    found = lpi.local(problem, {"rate": 2.0})
    assert found.reliable and found.prior_fisher.item() == pytest.approx(3 / 4)
    assert found.predictive_ratio == pytest.approx(8 / (4**2 * 5) / (3 / 4), rel=1e-6)


@pytest.mark.slow
def test_two_dimensions_with_elements_that_differ():
    problem = lpi.Problem(
        lambda s: dist.Normal(0, s * np.array([1.0, 2])),
        log_likelihood=lambda x: -(x**2) / 2,
        hyper={"s": 1.0},
        method="quadrature",
    )
    ratio, slope = jax.value_and_grad(lambda s: lpi.local(problem, {"s": s}).ratio)(0.5)
    assert ratio == pytest.approx((1.25**-2 + 2**-2) / 2, rel=1e-6)
    assert slope == pytest.approx(-(1.25**-3 + 4 * 2**-3), rel=1e-6)


@pytest.mark.slow
def test_a_gradient_by_monte_carlo():
    problem = lpi.Problem(
        lambda rate: dist.Gamma(3, rate),
        lambda rate: dist.Gamma(8, rate + 2),
        hyper={"rate": 1.0},
        method="monte_carlo",
    )
    found = jax.value_and_grad(lambda r: lpi.local(problem, {"rate": r}).ratio)(2.0)
    assert_allclose(found, [2 / 3, 1 / 3], rtol=0.2)


def test_a_spike_that_the_nodes_miss_is_not_reliable():
    def prior(w, width):
        def log_density(x):
            spike = jnp.log(w / width) - ((x - 3.3) / width) ** 2 / 2
            return jnp.logaddexp(-(x**2) / 18, spike)

        return lpi.Density(log_density)

    problem = lpi.Problem(prior, log_likelihood=lambda x: -x * x, hyper={"w": 1.0, "width": 1.0})
    assert lpi.local(problem, {"width": 1.0}).reliable
    found = lpi.local(problem, {"width": 1e-5})
    assert not found.reliable and np.isnan(found.ratio)


@pytest.mark.parametrize("shape", [(), pytest.param((2,), marks=pytest.mark.slow)])
def test_a_distant_mode_is_counted_or_not_reliable(shape):
    def log_likelihood(x):
        return jnp.logaddexp(*(-jnp.sum((x - y) ** 2) * 5000 for y in (-3, 3)))

    problem = lpi.Problem(
        lambda m: dist.Normal(m).expand(shape), log_likelihood=log_likelihood, hyper={"m": 6.0}
    )
    found = jax.vmap(lambda m: lpi.local(problem, {"m": m}))(np.linspace(-0.05, 0.05, 5))
    # With both modes the ratio is at least 8; with one, it would be 1e-4.
    assert np.all(~found.reliable | (found.ratio > 8))


def test_bad_input(closed):
    with pytest.raises(lpi.InputError, match="Did you mean 'rate'"):
        lpi.local(closed, {"rat": 1.0})
    with pytest.raises(lpi.InputError, match="jax.vmap"):
        lpi.local(closed, {"rate": np.ones(3)})
    with pytest.raises(lpi.InputError, match="use lpi.sweep"):
        lpi.local({"not": "a problem"})
