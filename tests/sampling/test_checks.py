"""Draws that do not come from their model are refused, and sound ones are not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import factor, sample
from numpyro.infer import AIES, MCMC, NUTS, BarkerMH, DiscreteHMCGibbs
from scipy import stats

import lpi
from benchmarks.coverage import normal_chains
from tests.common import IGNORE_DOUBTS, assert_within, fit, generator, jax_key


def two_means(scale):
    sample("x", dist.Normal(sample("a", dist.Normal()), 1), obs=0.0)
    sample("y", dist.Normal(sample("b", dist.Normal(0, scale)), 1), obs=0.0)


def test_a_misstated_prior_is_named():
    draws = dict(zip("ab", generator().normal(0, 0.5**0.5, (2, 4, 1000)), strict=True))
    assert lpi.from_draws(draws, two_means, (1.0,)).hyper["b.scale"] == 1
    with pytest.raises(lpi.InputError, match="do not come from this model's posterior, at b"):
        lpi.from_draws(draws, two_means, (1.5,))


def test_mean_field_draws():
    def model():
        sample("y", dist.Normal(sample("b", dist.Normal().expand([2])).sum(), 0.3), obs=0.0)

    draws = generator().normal(0, (1 + 0.3**-2) ** -0.5, (4, 500, 2))
    with pytest.raises(lpi.InputError, match="at b .* variational"):
        lpi.from_draws({"b": draws}, model)


def test_a_global_that_changed_under_any_kernel():
    scale = 1.0
    mcmc = fit(None, kernel=BarkerMH(lambda: two_means(scale)), draws=8000)
    scale = 3.0
    with pytest.raises(lpi.InputError, match="at b"):
        lpi.influence(mcmc)


def test_unconstrained_draws():
    def model():
        sample("y", dist.Normal(0, sample("s", dist.LogNormal(3, 0.2))), obs=20.0)

    options = {"postprocess_fn": lambda z: z, "progress_bar": False}
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=2000, **options)
    mcmc.run(jax_key())
    with pytest.raises(lpi.InputError, match="at s"):
        lpi.influence(mcmc)


def test_an_edge_or_a_jump_in_the_likelihood_is_no_misfit():
    def model():
        factor("edge", jnp.where(sample("a", dist.Normal()) > 0, 0, -jnp.inf))
        factor("jump", jnp.where(sample("b", dist.Normal()) > 0, np.log(4), 0))

    a, b = np.abs(generator().normal(size=(2, 4000)))
    b *= np.where(generator(1).random(4000) < 0.8, 1, -1)
    found = lpi.sweep(lpi.from_draws({"a": a, "b": b}, model), {"a.scale": [4]}).sel(quantity="a")
    assert_within(found.posterior_mean.item(), stats.halfnorm.mean(0, 4), found.mean_mcse.item())


def test_poor_mixing_stays_a_warning():
    a, b = generator().normal(0, 0.5**0.5, (2, 4, 1000))
    problem = lpi.from_draws({"a": a + [[3], [3], [3], [4]], "b": b}, two_means, (1.0,))
    with pytest.warns(lpi.ReliabilityWarning, match="R-hat.*do not come from"):
        lpi.influence(problem, max_refits=0)


def test_rounding_in_a_float32_fit_is_no_change_of_the_model():
    def model():
        sample("y", dist.Poisson(sample("rate", dist.Gamma(3e5, 1e5))), obs=3)

    assert lpi.from_numpyro(fit(model)).hyper["rate.rate"] == 1e5


@pytest.mark.filterwarnings(IGNORE_DOUBTS)
def test_a_param_keeps_the_value_that_the_sampler_drew():
    x, y = generator().normal(size=(2, 12))

    def model():
        w = numpyro.param("w", lambda key: jax.random.normal(key, (12,)))
        mean = numpyro.deterministic("mean", w * x * sample("b", dist.Normal()))
        sample("y", dist.Normal(mean, 1), obs=y)

    mcmc = fit(model)
    exact = stats.norm.logpdf(y, mcmc.get_samples()["mean"]).var(axis=0, ddof=1)
    assert_allclose(lpi.case_influence(mcmc).pointwise, exact, rtol=1e-3, atol=1e-8)


def test_an_ensemble_that_was_only_warmed_up():
    options = {"num_chains": 6, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(AIES(two_means), num_warmup=20, num_samples=20, **options)
    mcmc.warmup(jax_key(), 1.0, collect_warmup=True)
    with pytest.raises(lpi.InputError, match="only been warmed up"):
        lpi.influence(mcmc)


@pytest.mark.slow
def test_divergences_under_gibbs_are_said_to_be_unknown():
    def model():
        on = sample("on", dist.Bernoulli(0.5))
        sample("y", dist.Normal(on + sample("b", dist.Normal()), 1), obs=1.0)

    with pytest.warns(lpi.ReliabilityWarning, match="unknown whether the sampler had divergences"):
        lpi.influence(fit(None, kernel=DiscreteHMCGibbs(NUTS(model))), max_refits=0)


def location_error(draws):
    problem = lpi.from_draws({"x": draws}, {"x": dist.Normal()}, hyper="x.loc")
    return lpi.influence(problem).quantities.loc["x", "mean_mcse"]


@pytest.mark.filterwarnings(IGNORE_DOUBTS)
def test_shuffling_or_resampling_draws_does_not_shrink_their_error():
    walkers = normal_chains(generator(), (20, 2000), 0.9)
    error = np.sqrt(1.9 / 0.1 / walkers.size)
    assert 0.6 < location_error(generator(1).permuted(walkers, axis=0)) / error < 1.8
    particles = generator().choice(generator(1).normal(size=200), (4, 1000))
    assert 0.6 < location_error(particles) * 200**0.5 < 1.8


def test_a_short_run_is_warned_of():
    with pytest.warns(lpi.ReliabilityWarning, match="ends of intervals"):
        location_error(generator().normal(size=100))
