"""The user's own changes: other families, and constants anywhere in the model."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import lpi
from tests.common import IGNORE_DOUBTS, assert_within, exponential_example, fit, generator

EFFECTS, ERRORS = np.array([-0.71, -0.2, -1.3, 0.15, -0.55]), np.array([0.35, 0.25, 0.5, 0.4, 0.3])


def meta_analysis():
    mu, tau = sample("mu", dist.Normal(0, 1)), sample("tau", dist.HalfNormal(0.5))
    sample("y", dist.Normal(mu, jnp.hypot(tau, ERRORS)), obs=EFFECTS)


def on_a_grid(of_mu, of_tau):
    """Means of mu and tau, P(mu < 0) and the log evidence."""
    mu, tau = np.arange(-3.995, 4, 0.01)[:, None], np.arange(0.0025, 12, 0.005)
    likelihood = stats.norm.pdf(EFFECTS, mu[..., None], np.hypot(tau[:, None], ERRORS)).prod(-1)
    mass = likelihood * of_mu.pdf(mu) * of_tau.pdf(tau)
    return [np.sum(mass * x) / mass.sum() for x in (mu, tau, mu < 0)], np.log(mass.sum())


@pytest.mark.filterwarnings(IGNORE_DOUBTS)
def test_other_families_against_quadrature():
    changes = {
        "half-Cauchy": ({"tau": dist.HalfCauchy(0.5)}, stats.norm(), stats.halfcauchy(0, 0.5)),
        "sceptical": ({"mu.scale": 0.2}, stats.norm(0, 0.2), stats.halfnorm(0, 0.5)),
        "uniform": ({"tau": dist.Uniform(0, 3), "mu.loc": 1}, stats.norm(1), stats.uniform(0, 3)),
    }
    quantities = {"mu": lambda d: d["mu"], "tau": lambda d: d["tau"], "P": lambda d: d["mu"] < 0}
    asked = {title: parts[0] for title, parts in changes.items()}
    report = lpi.influence(fit(meta_analysis, draws=4000), quantities, changes=asked)
    assert list(report.changed_priors) == ["base", *changes]
    assert report.changed_priors["half-Cauchy"] == {"tau": "HalfCauchy(scale=0.5)"}
    base = on_a_grid(stats.norm(), stats.halfnorm(0, 0.5))[1]
    for title, (_, *priors) in changes.items():
        rows, (means, evidence) = report.changes.loc[title], on_a_grid(*priors)
        assert_within(rows["mean"], means, rows.mean_mcse, 4.5)
        assert_within(rows.log_evidence, evidence - base, rows.log_evidence_mcse, 4.5)
    assert "<img" in pickle.loads(pickle.dumps(report)).to_html() and "half-C" in report.to_json()


def power_prior(settings, a0=0.25):
    p = sample("p", dist.Beta(1.0, 1.0))
    with handlers.scale(scale=a0 + 0 * jnp.ones(())):
        sample("old", dist.Binomial(200, p), obs=40)
    sample("new", dist.Binomial(30, p), obs=12)
    numpyro.deterministic("cases", settings["size"] * p)


def test_constants_of_the_likelihood():
    problem = lpi.from_draws({"p": generator().beta(23, 59, 4000)}, power_prior, ({"size": 10.0},))
    weights = {"none": {"a0": 0}, "near": {"old.weight": 0.3}, "more": {"settings.size": 20}}
    changes = lpi.influence(problem, changes=weights).changes
    for title, a0, size in (("none", 0, 10), ("near", 0.3, 10), ("more", 0.25, 20)):
        mean = stats.beta.mean(13 + 40 * a0, 19 + 160 * a0)
        assert_within(
            changes.loc[title, "mean"], [mean, size * mean], changes.loc[title, "mean_mcse"]
        )
    assert changes.loc["near", "route"].iloc[0] == "reweighted"
    assert changes.loc[["none", "near"], "log_evidence"].isna().all()


def test_a_wider_support_and_a_prior_of_other_sites():
    def model():
        a, b = sample("a", dist.Normal()), sample("b", dist.HalfNormal(1))
        sample("y", dist.Normal(a, 1), obs=2.0)
        return b

    draws = {"a": generator().normal(1, 0.5**0.5, 4000), "b": abs(generator(1).normal(size=4000))}
    asked = {"free": {"b": lambda draw: dist.Normal(draw["a"], 1)}, "noisy": {"y.scale": 2}}
    changes = lpi.influence(lpi.from_draws(draws, model), changes=asked).changes
    free, noisy = changes.loc["free", "b"], changes.loc["noisy", "a"]
    assert_within([free["mean"], free.sd], [1, 1.5**0.5], [free.mean_mcse, free.sd_mcse])
    assert_within(noisy["mean"], 0.4, noisy.mean_mcse)
    alone = lpi.from_draws(draws, {"b": dist.HalfNormal(1)})
    found = lpi.influence(
        alone, changes={"free": {"b": dist.Normal()}, "t": {"b": dist.HalfNormal(0.8)}}
    )
    assert found.changes.xs("b", level=1).status.tolist() == ["ok", "needs a refit", "ok"]


@pytest.mark.slow
def test_another_family_under_reparam():
    @handlers.reparam(config={"mu": LocScaleReparam(0)})
    def model():
        sample("y", dist.Normal(sample("mu", dist.Normal(0, 2)), 1), obs=0.0)

    changes = lpi.influence(
        fit(model, draws=2000), ["mu"], changes={"far": {"mu": dist.Laplace(9, 1)}}
    ).changes
    assert_within(changes.loc[("far", "mu"), "mean"], 1, changes.loc[("far", "mu"), "mean_mcse"])


def test_changes_of_a_family_and_its_data():
    changes = lpi.influence(exponential_example(), changes={"more data": {"s": 60, "t": 2}}).changes
    assert changes.loc[("more data", "theta"), "mean"] == pytest.approx(7 / 70)
    with pytest.raises(lpi.InputError, match="Did you mean 'rho'"):
        lpi.influence(exponential_example(), changes={"x": {"rh": 1}})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b.scal": 2}, "Did you mean 'b.scale'"),
        ({"c": dist.Normal()}, "Unknown latent site"),
        ({"b": dist.Normal(np.zeros(2))}, "does not fit the site's"),
        ({"b": dist.Poisson(1.0)}, "discrete"),
        ({"b.scale": -1}, "not valid"),
        ({"b.scale": [1, 2]}, "shape"),
        ({"b": dist.Normal(), "b.loc": 1}, "both"),
        ({"b": lambda draw: draw["a"]}, "site before b"),
        ({}, "must map each title"),
    ],
)
def test_bad_changes(change, message):
    problem = lpi.from_draws({"b": generator().normal(size=(1, 500, 3))}, {"b": dist.Normal()})
    with pytest.raises(lpi.InputError, match=message):
        lpi.influence(problem, changes={"mine": change})
