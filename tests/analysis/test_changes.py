"""Quantities, finite changes, tipping points and case influence."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import factor, sample
from numpyro.infer import NUTS
from scipy import optimize, special, stats
from sklearn.datasets import load_breast_cancer

import lpi
from benchmarks.common import refitter
from tests.common import (
    IGNORE_DOUBTS,
    assert_within,
    dirichlet_example,
    eight_schools_grid,
    exponential_example,
    fit,
    gamma_kl,
)

rng = np.random.default_rng(0)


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
    far = lpi.tipping_point(problem, is_positive, 0.001)
    assert far.status == "unreliable" and far.hyper is None and "refit" in str(far)
    far = lpi.tipping_point(problem, is_positive, 0.001, max_refits=4)
    assert far.status == "found"
    assert_within(exact(far), 0.001, far.mcse)


def test_tipping_points_out_of_reach_or_already_crossed():
    assert lpi.tipping_point(exponential_example(), "theta", -1).status == "none"
    assert "already been crossed" in str(lpi.tipping_point(TRIAL, is_positive, 0.99))
    with pytest.raises(lpi.InputError, match="one number"):
        lpi.tipping_point(dirichlet_example(), "theta", 0.5)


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
    rng = np.random.default_rng(1)
    y = rng.binomial(10**6, 0.3, 50)
    draws = rng.normal(special.logit(y.mean() / 1e6), (5e7 * 0.21) ** -0.5, 1000).astype("f4")

    def model():
        counts = dist.Binomial(10**6, logits=sample("m", dist.Normal()))
        factor("y", counts.log_prob(y)) if as_factor else sample("y", counts, obs=y)

    problem = lpi.from_draws({"m": draws}, model)
    exact = stats.binom.logpmf(y, 10**6, special.expit(draws.astype(float))[:, None])
    assert_allclose(lpi.case_influence(problem).pointwise, exact.var(axis=0, ddof=1), rtol=1e-5)
    assert_allclose(lpi.to_arviz(problem).log_likelihood["y"][0], exact, atol=1e-6)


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
    report = lpi.influence(mcmc, max_refits=4)
    for title, changed in report.changed_priors.items():
        rows, values = report.changes.loc[title], map(float, (report.hyper | changed).values())
        draws = refit(1, **dict(zip(["loc", "scale", "a_loc", "a_scale"], values, strict=True)))
        draws = np.column_stack([draws["b"][0], draws["a"][0]])
        for name, statistic in STATISTICS.items():
            its_error = np.std([statistic(part) for part in np.split(draws, 20)], axis=0) / 19**0.5
            assert_within(rows[name], statistic(draws), np.hypot(rows[f"{name}_mcse"], its_error))
