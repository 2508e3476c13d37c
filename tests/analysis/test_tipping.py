import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import sample
from scipy import optimize, special, stats

import lpi
from tests.common import (
    assert_within,
    dirichlet_example,
    exponential_example,
    generator,
)

rng = generator(0)


def nearest_normal_prior():
    """For an estimate of 0.5 ± 0.25: the location that gives P(θ > 0) = 0.95 at each scale."""

    def loc(scale):
        return (special.ndtri(0.95) * np.sqrt(scale**-2 + 16) - 8) * scale**2

    best = optimize.minimize_scalar(
        lambda s: (s * s + loc(s) ** 2 - 1) / 2 - np.log(s),
        bounds=(0.3, 1),
        options={"xatol": 1e-10},
    )
    return [loc(best.x), best.x], best.fun


def trial_posterior(loc, scale):
    variance = 1 / (scale**-2 + 16)
    return dist.Normal(variance * (loc / scale**2 + 8), jnp.sqrt(variance))


def trial():
    sample("y", dist.Normal(sample("theta", dist.Normal(0, 1)), 0.25), obs=0.5)


def is_positive(draw):
    return draw["theta"] > 0


TRIAL = lpi.Problem(
    lambda loc, scale: dist.Normal(loc, scale), trial_posterior, hyper={"loc": 0, "scale": 1}
)


def test_tipping_point_of_a_family():
    found, (hyper, kl) = lpi.tipping_point(TRIAL, is_positive, 0.95), nearest_normal_prior()
    assert found.status == "found" and "local" in str(found)
    assert_allclose(
        [*found.hyper.values(), found.prior_kl, found.mean], [*hyper, kl, 0.95], atol=1e-5
    )
    assert_allclose([found.prior_kl, found.q], [0.221211, 0.79897], atol=1e-4)


def test_tipping_point_from_draws():
    problem = lpi.from_draws({"theta": rng.normal(8 / 17, 17**-0.5, 20_000)}, trial)

    def exact(found):
        return 1 - float(trial_posterior(*found.hyper.values()).cdf(0))

    found = lpi.tipping_point(problem, is_positive, 0.95)
    assert found.prior_kl == pytest.approx(nearest_normal_prior()[1], rel=0.15)
    assert_within(exact(found), 0.95, found.mcse)
    far = lpi.tipping_point(problem, is_positive, 0.001, max_refits=0)
    assert far.status == "unreliable" and far.hyper is None and "refit" in str(far)
    far = lpi.tipping_point(problem, is_positive, 0.001)
    assert far.status == "found"
    assert_within(exact(far), 0.001, far.mcse)


def test_tipping_points_out_of_reach_or_already_crossed():
    assert lpi.tipping_point(exponential_example(), "theta", -1).status == "none"
    assert "already been crossed" in str(lpi.tipping_point(TRIAL, is_positive, 0.99))
    with pytest.raises(lpi.InputError, match="one number"):
        lpi.tipping_point(dirichlet_example(), "theta", 0.5)


def normal_family(estimate, error, scale):
    def posterior(loc, scale):
        variance = 1 / (scale**-2 + error**-2)
        return dist.Normal(variance * (loc / scale**2 + estimate / error**2), variance**0.5)

    prior = lambda loc, scale: dist.Normal(loc, scale)  # noqa: E731
    return lpi.Problem(prior, posterior, hyper={"loc": 0, "scale": scale})


def least_kl(has_tipped, estimate, error):
    """By brute force, in units of the base prior's scale."""
    loc, scale = np.meshgrid(np.linspace(-3, 3, 1501), np.geomspace(0.01, 4, 1501))
    variance = 1 / (scale**-2 + error**-2)
    posterior = stats.norm(variance * (loc / scale**2 + estimate / error**2), variance**0.5)
    kl = (scale**2 + loc**2 - 1) / 2 - np.log(scale)
    return kl[has_tipped(posterior)].min()


def test_a_threshold_that_the_gradient_does_not_point_to():
    found = lpi.tipping_point(normal_family(0, 0.5, 1), lambda d: abs(d["theta"]) < 1, 0.9)
    exact = least_kl(lambda posterior: posterior.cdf(1) - posterior.cdf(-1) < 0.9, 0, 0.5)
    assert found.prior_kl == pytest.approx(exact, abs=0.005)


@pytest.mark.parametrize("unit", [1, 1e-9])
def test_a_vague_prior_in_any_units(unit):
    found = lpi.tipping_point(
        normal_family(0.5 * unit, 0.25 * unit, 100 * unit), "theta", 0.3 * unit
    )
    exact = least_kl(lambda posterior: posterior.mean() < 0.003, 0.005, 0.0025)
    assert found.prior_kl == pytest.approx(exact, abs=0.005) and found.prior_kl_mcse == 0


@pytest.mark.slow
def test_the_interval_of_a_tipping_point_covers():
    (loc, scale), kl = nearest_normal_prior()
    covered = []
    for _ in range(12):
        draws = {"theta": rng.normal(8 / 17, 17**-0.5, 8000)}
        found = lpi.tipping_point(
            lpi.from_draws(draws, {"theta": dist.Normal()}), is_positive, 0.95
        )
        assert_within(found.prior_kl, kl, found.prior_kl_mcse, 5)
        pairs = zip(found.interval.values(), (loc, scale), strict=True)
        covered += [lower < value < upper for (lower, upper), value in pairs]
        assert np.ptp(found.interval["theta.loc"]) < 0.5
    assert np.mean(covered) >= 0.7
