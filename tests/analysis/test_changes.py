"""Quantities and finite changes."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import sample
from numpyro.infer import NUTS
from scipy import special, stats
from sklearn.datasets import load_breast_cancer

import lpi
from benchmarks.common import refitter
from tests.common import (
    IGNORE_DOUBTS,
    assert_within,
    eight_schools_grid,
    exponential_example,
    fit,
    gamma_kl,
    generator,
)

rng = generator(0)


def test_eight_schools_quantities(eight_schools):
    report = lpi.influence(eight_schools)
    assert (
        list(report.quantities.index[:3]) == ["mu", "tau", "z[0]"]
        and "theta[7]" in report.gradient.index
    )
    found = report.quantities.loc[["mu", "tau"]]
    for name, exact in {
        "mean": [4.39682, 3.59771],
        "sd": [3.31770, 3.21996],
        "ratio": [1.104703, 0.500698],
    }.items():
        assert_within(found[name], exact, found[f"{name}_mcse"])
    exact = [[0.440287, 0.762343, -0.031225], [-0.043423, -0.035134, 0.320273]]
    assert_within(report.gradient.iloc[:2], exact, report.gradient_mcse.iloc[:2])


def test_eight_schools_changes(eight_schools):
    report = lpi.influence(eight_schools, quantities=["mu", "tau"])
    assert len(report.changed_priors) == 9
    for title, hyper in report.changed_priors.items():
        *values, weights = eight_schools_grid(*(report.hyper | hyper).values())
        rows = report.changes.loc[title]
        means = [np.sum(weights * v) for v in values]
        assert_within(rows["mean"], means, rows["mean_mcse"])
        sds = [np.sum(weights * (v - m) ** 2) ** 0.5 for v, m in zip(values, means, strict=True)]
        assert_within(rows["sd"], sds, rows["sd_mcse"])
    assert report.changes.loc[("mu.loc 0 → 5", "mu"), "prior_kl"] == pytest.approx(0.5)
    assert report.changes.loc[("worst direction (+)", "mu"), "q"] == pytest.approx(0.75, abs=1e-3)
    text = str(report)
    assert text.index("mu.scale 5 → 2.5") < text.index("λ**") < text.index("z.loc")


@pytest.mark.parametrize("quantities", [None, {"theta": lambda draw: draw["theta"]}])
def test_changes_of_a_family_are_exact(quantities):
    report = lpi.influence(exponential_example(), quantities)
    assert list(report.changed_priors)[1:5] == [
        "rho 10 → 5",
        "rho 10 → 20",
        "t 30 → 15",
        "t 30 → 60",
    ]
    for title, hyper in report.changed_priors.items():
        rho, t = (report.hyper | hyper).values()
        posterior = stats.gamma(t + 5, scale=1 / (rho + 25))
        expected = [
            posterior.mean(),
            posterior.std(),
            *posterior.interval(0.95),
            gamma_kl(rho, t, 10, 30),
        ]
        assert_allclose(
            report.changes.loc[title]
            .iloc[0][["mean", "sd", "lower", "upper", "prior_kl"]]
            .astype(float),
            expected,
            rtol=1e-5,
            atol=1e-12,
        )


def test_the_like_move_for_other_constants():
    draws = {
        "p": rng.binomial(1, 0.4, 2000),
        "v": rng.normal(size=(2000, 2)) / 2,
        "k": rng.integers(0, 3, 2000),
    }
    prior = {
        "p": dist.Bernoulli(0.2),
        "v": dist.MultivariateNormal(np.zeros(2), np.diag([1.0, 9])),
        "k": dist.Categorical(np.array([0.5, 0.25, 0.25])),
    }
    changed = lpi.influence(lpi.from_draws(draws, prior)).changed_priors
    assert {"p.probs 0.2 → 0.3333", "v.loc[1] 0 → 3", "v.covariance_matrix × 4"} <= set(changed)
    assert_allclose(changed["k.probs[0] 0.5 → 0.6667"]["k.probs"], [2 / 3, 1 / 6, 1 / 6])


def test_rows_that_need_a_refit_give_no_number():
    report = lpi.influence(
        lpi.from_draws({"x": rng.gamma(35, 1 / 35, 4000)}, {"x": dist.Gamma(30, 10)})
    )
    row = report.changes.loc["x.concentration 30 → 60", "x"]
    assert row["status"] == "needs a refit" and row[["mean", "sd", "lower", "upper"]].isna().all()
    assert "needs a refit" in str(report)


def test_a_posterior_without_a_mean_is_given_none():
    problem = lpi.Problem(lambda s: dist.Cauchy(0, s), log_likelihood=lambda x: 0.0, hyper={"s": 1})
    for source in (
        problem,
        lpi.from_draws({"theta": rng.standard_cauchy(4000)}, {"theta": dist.Cauchy()}),
    ):
        report = lpi.influence(source)
        assert report.quantities.isna().all(axis=None) and "No mean is given" in str(report)
        assert report.changes.loc[("base", "theta"), "upper"] == pytest.approx(12.7, rel=0.25)


@pytest.mark.slow
def test_quantities_in_many_dimensions_and_plain_python():
    alpha = np.arange(1.0, 6)
    problem = lpi.Problem(
        lambda a: dist.Dirichlet(a), lambda a: dist.Dirichlet(a + 1), hyper={"a": alpha}
    )
    report = lpi.influence(problem, {"log": lambda draw: jnp.log(draw["theta"][0])})
    exact = np.eye(5)[0] * special.polygamma(1, 2) - special.polygamma(1, 20)
    assert_within(report.gradient.loc["log"], exact, report.gradient_mcse.loc["log"])
    x = rng.normal(size=1000)
    report = lpi.influence(
        lpi.from_draws({"x": x}, {"x": dist.Normal()}), {"up": lambda d: 1 if d["x"] > 0 else 0}
    )
    assert report.quantities.loc["up", "mean"] == pytest.approx(np.mean(x > 0))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda d: 1.0, "constant"),
        (lambda d: jnp.log(d["theta"] - 1), "NaN or infinite"),
        (lambda d: d["thet"], "Did you mean 'theta'"),
    ],
)
def test_bad_quantities(function, message):
    draws = lpi.from_draws({"theta": rng.gamma(35, 1 / 35, 1000)}, {"theta": dist.Gamma(30, 10)})
    for source in (exponential_example(), draws):
        with pytest.raises(lpi.InputError, match=message):
            lpi.influence(source, {"q": function})


STATISTICS = {
    "mean": lambda x: x.mean(axis=0),
    "sd": lambda x: x.std(axis=0),
    "lower": lambda x: np.quantile(x, 0.025, axis=0),
    "upper": lambda x: np.quantile(x, 0.975, axis=0),
}


@pytest.mark.filterwarnings(IGNORE_DOUBTS)
def test_every_change_agrees_with_a_refit_on_collinear_data():
    cancer = load_breast_cancer()
    x, y = stats.zscore(cancer.data[::4, [0, 2, 3]]), cancer.target[::4]  # radius, perimeter, area

    def model(loc=0.0, scale=2.5, a_loc=0.0, a_scale=5.0):
        b = sample("b", dist.Normal(loc, scale).expand([3]))
        sample("y", dist.Bernoulli(logits=sample("a", dist.Normal(a_loc, a_scale)) + x @ b), obs=y)

    mcmc = fit(None, draws=2000, kernel=NUTS(model, dense_mass=True))
    refit = refitter(model, chains=1, draws=10_000, warmup=400, dense_mass=True)
    report = lpi.influence(mcmc)
    for title, changed in report.changed_priors.items():
        rows, values = report.changes.loc[title], map(float, (report.hyper | changed).values())
        draws = refit(1, **dict(zip(["loc", "scale", "a_loc", "a_scale"], values, strict=True)))
        draws = np.column_stack([draws["b"][0], draws["a"][0]])
        for name, statistic in STATISTICS.items():
            its_error = np.std([statistic(part) for part in np.split(draws, 20)], axis=0) / 19**0.5
            assert_within(rows[name], statistic(draws), np.hypot(rows[f"{name}_mcse"], its_error))
