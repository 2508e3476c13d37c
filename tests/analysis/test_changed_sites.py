"""Changes to sites that are split, reparametrised, constrained, discrete or bounded by a latent."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.infer import NUTS, DiscreteHMCGibbs
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import lpi
from tests.common import IGNORE_DOUBTS, assert_within, fit, generator

pytestmark = pytest.mark.filterwarnings(IGNORE_DOUBTS)


def assert_row(report, title, label, mean, sd=None):
    row = report.changes.loc[title, label]
    assert_within(row["mean"], mean, row["mean_mcse"])
    if sd is not None:
        assert_within(row["sd"], sd, row["sd_mcse"])


def one_mean():
    mu = sample("mu", dist.Normal())
    numpyro.deterministic("twice", 2 * mu)
    sample("y", dist.Normal(mu, 1), obs=0.5)


def exact_fit():
    return lpi.from_draws({"mu": generator().normal(0.25, 0.5**0.5, (2, 2000))}, one_mean)


def test_a_deterministic_site_has_no_constant():
    with pytest.raises(lpi.InputError, match=r"twice is deterministic.*\(mu\)"):
        lpi.influence(exact_fit(), changes={"wide": {"twice.scale": 3}})


def test_a_narrower_support_holds_without_numpyros_validation():
    half = dist.HalfNormal(1.0, validate_args=False)
    report = lpi.influence(exact_fit(), changes={"positive": {"mu": half}})
    truth = stats.truncnorm(-0.25 / 0.5**0.5, np.inf, 0.25, 0.5**0.5)
    assert_row(report, "positive", "mu", truth.mean(), truth.std())


def test_data_with_gaps():
    y, is_seen = np.array([0.1, 0.5, 0.0, 0.9, 5.0]), np.array([1, 1, 0, 1, 1], bool)

    def model():
        mu = sample("mu", dist.Normal(0, 0.3))
        with plate("rows", 5):
            sample("y", dist.Normal(mu, 1.0), obs=y, obs_mask=is_seen)

    def truth(prior_sd, noise):
        variance = 1 / (prior_sd**-2 + 4 / noise**2)
        return variance * y.sum() / noise**2, variance**0.5

    problem = lpi.from_numpyro(fit(model, draws=1500))
    report = lpi.influence(problem)
    assert set(report.quantities.index) == {"mu", "y_unobserved[2]", "y[2]"}
    assert not any("do not come" in warning for warning in report.warnings)
    assert_row(report, "mu.scale 0.3 → 0.6", "mu", *truth(0.6, 1))
    changes = {"noisy": {"y.scale": 5}, "discounted": {"y.weight": 0.25}}
    report = lpi.influence(problem, ["mu"], changes=changes)
    assert_row(report, "noisy", "mu", *truth(0.3, 5))
    assert_row(report, "discounted", "mu", *truth(0.3, 2))


def test_the_latents_of_a_reparam_handler_are_not_followed():
    @handlers.reparam(config={"theta": LocScaleReparam(0)})
    def model():
        theta = sample("theta", dist.Normal(sample("mu", dist.Normal()), 0.5))
        sample("y", dist.Normal(theta, 0.5), obs=-2.0)

    report = lpi.influence(fit(model, draws=1500))
    assert set(report.quantities.index) == {"mu", "theta"}
    assert_row(report, "theta.scale 0.5 → 1", "theta", -2 * 2 / 2.25)


def test_a_likelihood_whose_bounds_follow_a_latent():
    def model(width=0.5):
        mu = sample("mu", dist.Normal(0.5, 5))
        sample("y", dist.Uniform(mu - width, mu + width), obs=jnp.array([0.1, 0.5, 0.9]))

    problem = lpi.from_draws({"mu": generator().uniform(0.4, 0.6, (2, 1000))}, model)
    row = lpi.influence(problem, changes={"wide": {"width": 1}}).changes.loc["wide", "mu"]
    assert row["route"] != "reweighted"
    if row["status"] != "needs a refit":  # samplers may diverge at such a wall
        assert_within(row["sd"], stats.truncnorm(-0.12, 0.12, scale=5).std(), row["sd_mcse"])


def test_a_new_bound_that_follows_a_latent():
    def model():
        sample("a", dist.Normal(0.3, 0.5))
        sample("y", dist.Normal(sample("x", dist.HalfNormal(1.0)), 1.0), obs=0.0)

    rng = generator()
    draws = {"a": rng.normal(0.3, 0.5, (2, 1000)), "x": abs(rng.normal(0, 0.5**0.5, (2, 1000)))}
    draws["a"][0, 0] = 0.3
    changes = {"above a": {"x": lambda draw: dist.TruncatedNormal(low=draw["a"])}}
    report = lpi.influence(lpi.from_draws(draws, model), changes=changes)
    a = np.linspace(-3, 4, 2001)
    mass = stats.norm.pdf(a, 0.3, 0.5) * stats.norm.sf(a * 2**0.5) / stats.norm.sf(a)
    means = 0.5**0.5 * stats.norm.pdf(a * 2**0.5) / stats.norm.sf(a * 2**0.5)
    assert_row(report, "above a", "x", mass @ means / mass.sum())


def test_an_ordering_is_not_dropped():
    def model():
        sample("scale", dist.HalfNormal())
        sample("cuts", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))

    values = generator().normal(size=(1, 50, 3))
    problem = lpi.from_draws(
        {"scale": abs(values[..., 0]), "cuts": np.sort(values[..., 1:])}, model
    )
    with pytest.raises(lpi.InputError, match="cuts are constrained together"):
        lpi.influence(problem, changes={"proper": {"cuts": dist.Normal()}})


@pytest.mark.slow
def test_another_entry_of_a_parent_and_a_whole_number():
    def model(skipped=1):
        scales = sample("scales", dist.LogNormal(jnp.array([-2.0, 2.0]), 0.01).to_event(1))
        b = sample("b", dist.Normal(0.0, scales[0]))
        sample("y", dist.Normal(b, 1.0), obs=jnp.full(4, 3.0)[skipped:])

    changes = {"other": {"b": lambda draw: dist.Normal(0.0, draw["scales"][1])}}
    report = lpi.influence(fit(model), ["b"], changes=changes | {"fewer": {"skipped": 3}})
    assert_row(report, "other", "b", 9 / (3 + np.exp(-4)))
    assert_row(report, "fewer", "b", 3 / (1 + np.exp(4)))


@pytest.mark.slow
def test_a_refit_keeps_a_mixtures_labels():
    y = generator().normal(np.repeat([-3, 3], 15))

    def model():
        mu = sample("mu", dist.Normal(0, 5).expand([2]).to_event(1))
        with plate("rows", 30):
            z = sample("z", dist.Categorical(jnp.ones(2) / 2), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(mu[z], 1.0), obs=y)

    changes = {"tight": {"mu": dist.StudentT(30, 0, 0.5)}}
    rows = lpi.influence(fit(model), ["mu"], changes=changes).changes
    assert set(rows.loc["tight", "route"]) == {"refitted"}
    shrinkage = rows.loc["tight", "mean"] / rows.loc["base", "mean"]
    assert shrinkage.between(0.75, 1).all()


@pytest.mark.slow
def test_gibbs_steps_are_not_trusted_on_a_support_that_starts_above_zero():
    def model():
        k = sample("k", dist.DiscreteUniform(0, 5))
        sample("y", dist.Normal(k + sample("mu", dist.Normal()), 2.0), obs=6.0)

    mcmc = fit(model, kernel=DiscreteHMCGibbs(NUTS(model)))
    changes = {
        "wider": {"k": dist.DiscreteUniform(0, 9)},
        "later": {"k": dist.DiscreteUniform(3, 9)},
    }
    report = lpi.influence(mcmc, ["k"], changes=changes)
    mass = stats.norm.pdf(np.arange(10), 6, 5**0.5)
    assert_row(report, "wider", "k", mass @ np.arange(10) / mass.sum())
    assert report.changes.loc[("later", "k"), "status"] == "needs a refit"
    assert any("count from 0" in warning for warning in report.warnings)
