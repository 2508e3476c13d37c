"""Whole analyses of fits, against exact answers; and the faults that draws can have."""

import json
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import plate, sample
from numpyro.distributions import constraints
from numpyro.infer import AIES, HMCECS, MCMC, NUTS, SA, BarkerMH, DiscreteHMCGibbs, Predictive
from scipy import stats

import lpi
from tests.common import (
    IGNORE_DOUBTS,
    SIGMA,
    Y,
    assert_within,
    eigenvalues,
    eight_schools_grid,
    eight_schools_marginal,
    eight_schools_model,
    fit,
    generator,
    jax_key,
)
from tests.models import models

rng = generator(0)
NORMAL = rng.normal(size=(4, 1000))


def test_eight_schools(eight_schools):
    report = lpi.influence(eight_schools)
    assert report.labels == ["mu.loc", "mu.scale", "tau.scale"]
    assert_within(report.posterior.ratio, 1.231931, report.posterior.mcse)
    assert report.posterior.mcse < 0.06
    assert_allclose(
        list(report.posterior.direction.values()), [2.820619, 2.909185, -0.484553], atol=0.25
    )
    assert jnp.ones(1).dtype == np.float32


def stan_draws(folder):
    with zipfile.ZipFile(folder / "draws.json.zip") as archive:
        chains = json.loads(archive.read(archive.namelist()[0]))
    return {name: np.array([chain[name] for chain in chains]) for name in chains[0]}


@pytest.mark.parametrize(
    ("name", "prior", "expected"),
    [
        ("eight_schools", {"mu": dist.Normal(0, 5), "tau": dist.HalfCauchy(5)}, 1.2609),
        (
            "kilpisjarvi",
            {"alpha": dist.Normal(9.31290322580645, 100), "beta": dist.Normal(0, 1 / 30)},
            0.26003,
        ),
        ("kidiq", {"sigma": dist.HalfCauchy(2.5)}, 1.2091e-5),
    ],
)
def test_posteriordb(reference_data, name, prior, expected):
    found = lpi.influence(
        lpi.from_draws(stan_draws(reference_data / "posteriordb" / name), prior)
    ).posterior
    assert found.eigenvalues[0] == pytest.approx(expected, rel=5e-5)
    assert_within(found.ratio, expected, found.mcse, sigmas=1)


def on_a_grid(log_prior, constants, log_likelihood, first, second):
    """The top eigenvalue by brute force, from SciPy densities of two parameters."""
    x, y = np.meshgrid(first, second, indexing="ij")
    area, constants = np.outer(np.gradient(first), np.gradient(second)), np.array(constants, float)
    steps = 1e-5 * np.eye(len(constants))
    scores = [
        (log_prior(x, y, *(constants + h)) - log_prior(x, y, *(constants - h))).ravel() / 2e-5
        for h in steps
    ]
    prior = log_prior(x, y, *constants)
    matrices = [
        np.cov(scores, aweights=(np.exp(v - v.max()) * area).ravel(), ddof=0)
        for v in (prior + log_likelihood(x, y), prior)
    ]
    return eigenvalues(*matrices)[0]


LINE, HALF = np.sinh(np.linspace(-4, 4, 500)), np.exp(np.linspace(-9, 5, 500))
EXACT = {
    "normal_inverse_gamma": lambda: on_a_grid(
        lambda v, mu, a, b, loc: (
            stats.invgamma.logpdf(v, a, scale=b) + stats.norm.logpdf(mu, loc, v**0.5)
        ),
        [4, 3, 1],
        lambda v, mu: sum(stats.norm.logpdf(y, mu, v**0.5) for y in models.Y),
        HALF,
        LINE,
    ),
    "weibull_survival_with_censoring": lambda: on_a_grid(
        lambda k, b, m, s, loc, scale: (
            stats.lognorm.logpdf(k, s, 0, np.exp(m)) + stats.norm.logpdf(b, loc, scale)
        ),
        [0, 0.5, 0, 1],
        lambda k, b: sum(
            (stats.weibull_min.logpdf if seen else stats.weibull_min.logsf)(
                t + 0.1, k, scale=np.exp(b * x)
            )
            for t, x, seen in zip(models.TIME, models.X[:, 0], models.BINARY, strict=True)
        ),
        np.exp(np.linspace(-3, 3, 300)),
        np.linspace(-6, 6, 300),
    ),
    "meta_analysis_with_a_robust_mixture": lambda: on_a_grid(
        lambda mu, tau, w, a, b, s, t, scale: (
            np.log(w * stats.norm.pdf(mu, a, s) + (1 - w) * stats.norm.pdf(mu, b, t))
            + stats.halfnorm.logpdf(tau, 0, scale)
        ),
        [0.8, 0.3, 0, 0.2, 2, 0.5],
        lambda mu, tau: sum(stats.norm.logpdf(y, mu, np.hypot(tau, 0.5)) for y in models.Y[:6]),
        LINE,
        HALF[HALF < 10],
    ),
    "scoped_and_reparameterised": lambda: on_a_grid(
        lambda a, b, *c: stats.norm.logpdf(a, *c[:2]) + stats.norm.logpdf(b, *c[2:]),
        [5, 10, -1, 2],
        lambda a, b: -len(models.Y) * (a + b - models.Y.mean()) ** 2 / 4,
        np.linspace(-55, 65, 900),
        np.linspace(-13, 11, 300),
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings(IGNORE_DOUBTS)
@pytest.mark.parametrize("name", EXACT)
def test_against_quadrature(name):
    function, constants = models.MODELS[name]
    kernel = NUTS(lambda: function(constants), dense_mass=name.startswith("scoped"))
    found = lpi.influence(fit(None, draws=6000, kernel=kernel)).posterior
    assert_within(found.ratio, EXACT[name](), found.mcse)
    assert found.mcse < 0.15 * found.ratio


def switching(enumerate_):
    on = sample("on", dist.Bernoulli(0.3), infer={"enumerate": "parallel"} if enumerate_ else {})
    sample("y", dist.Normal(on + sample("b", dist.Normal(0, 1)), 1), obs=2.0)


@pytest.mark.slow
@pytest.mark.filterwarnings(IGNORE_DOUBTS)
@pytest.mark.parametrize("enumerate_", [True, False])
def test_discrete_latents_enumerated_or_sampled(enumerate_):
    kernel = NUTS(switching) if enumerate_ else DiscreteHMCGibbs(NUTS(switching))
    mcmc = fit(None, enumerate_, draws=5000, kernel=kernel)

    def log_prior(on, b, p, loc, scale):
        return stats.bernoulli.logpmf(on, p) + stats.norm.logpdf(b, loc, scale)

    exact = on_a_grid(
        log_prior, [0.3, 0, 1], lambda on, b: -((2 - on - b) ** 2) / 2, np.arange(2), LINE
    )
    found = lpi.influence(mcmc).posterior
    assert_within(found.ratio, exact, found.mcse)
    swept = lpi.sweep(mcmc, {"b.loc": [6.0]}, max_refits=1).sel(quantity="on")
    odds = 0.3 / 0.7 * np.exp((16 - 25) / 4)
    assert swept.refitted.item() and swept.posterior_mean.item() == pytest.approx(
        odds / (1 + odds), abs=0.02
    )


def one_mean(subsample=None):
    mu = sample("mu", dist.Normal(0, 0.2))
    with plate("rows", 24, subsample_size=subsample) as rows:
        # A copy: once JAX has fitted an array in float64, a float32 fit of the same one fails.
        sample("y", dist.Normal(mu, 1), obs=jnp.asarray(models.Y.copy())[rows])


@pytest.mark.slow
@pytest.mark.filterwarnings(IGNORE_DOUBTS)
@pytest.mark.parametrize("name", ["SA", "BarkerMH", "AIES", "HMCECS"])
def test_other_kernels(name):
    proxy = HMCECS.taylor_proxy({"mu": jnp.array(0.0)})
    kernel = (
        HMCECS(NUTS(one_mean), proxy=proxy)
        if name == "HMCECS"
        else {"SA": SA, "BarkerMH": BarkerMH, "AIES": AIES}[name](one_mean)
    )
    mcmc = fit(
        None,
        12 if name == "HMCECS" else None,
        kernel=kernel,
        draws=2000,
        chains=10 if name == "AIES" else 1,
    )
    found = lpi.influence(lpi.from_numpyro(mcmc, hyper="mu.loc")).posterior
    assert_within(found.ratio, 25 / 49, found.mcse)


def test_a_float64_fit_read_outside_its_context():
    with jax.enable_x64(True):
        mcmc = fit(one_mean)
    found = lpi.influence(lpi.from_numpyro(mcmc, hyper="mu.loc")).posterior
    assert_within(found.ratio, 25 / 49, found.mcse)


@pytest.mark.filterwarnings(IGNORE_DOUBTS)
def test_pressure_on_a_bound():
    def model(high):
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.Uniform(0, high))
        sample("y", dist.Normal(mu, jnp.sqrt(tau**2 + SIGMA**2)), obs=Y)

    mcmc = fit(model, 10.0, draws=8000)
    report = lpi.influence(mcmc)
    high = report.bounds.loc["tau.high"]
    assert report.labels == ["mu.loc", "mu.scale"] and "bound" in report.skipped["tau.high"]
    assert high["pressed"] and "presses on the bound tau.high = 10" in str(report)
    assert_within(high["pressure"], 0.2949, high["mcse"])
    withheld = lpi.influence(mcmc, max_refits=0).changes.loc["tau.high 10 → 20", "tau"]
    assert withheld["status"] == "needs a refit" and withheld["first_order_shift"] > 0.5
    rows = report.changes.xs("tau", level="quantity")
    _, tau, weights = eight_schools_grid(high=5)
    rows = rows.loc[["base", "tau.high 10 → 20", "tau.high 10 → 5"]]
    assert_within(rows["mean"], [4.2650, 5.9350, np.sum(tau * weights)], rows["mean_mcse"])

    clear = lpi.influence(lpi.from_draws({"x": NORMAL}, {"x": dist.Uniform(-10, 10)}))
    assert not clear.bounds["pressed"].any() and "stays clear" in str(clear)


def test_rounded_draws_stay_in_their_support():
    def model():
        sample("L", dist.LKJCholesky(4, 2.0))
        sample("g", dist.ZeroSumNormal(2.0, (5,)))
        sample("p", dist.Dirichlet(jnp.full(5, 2.0)))

    draws = jax.jit(Predictive(model, num_samples=4000))(jax_key(0))
    problem = lpi.from_draws(
        {name: np.round(np.float64(value), 6) for name, value in draws.items()}, model
    )
    assert_allclose(lpi.influence(problem).posterior.eigenvalues, 1, atol=0.15)


@pytest.mark.parametrize(
    "name", ["alpha", "chain", "draw", "point", "quantity", "label", "a.b", "β"]
)
def test_names_do_not_matter(name):
    problem = lpi.from_draws({name: 0.5 * NORMAL}, {name: dist.Normal()})
    assert lpi.influence(problem).summary().loc[f"{name}.loc", "ratio"] == pytest.approx(
        np.var(0.5 * NORMAL, ddof=1)
    )
    assert lpi.sweep(
        problem, points={f"{name}.loc": [0]}, keep="posterior_mean"
    ).posterior_mean.item() == pytest.approx(0.5 * NORMAL.mean())


def spoiled(value, base=NORMAL):
    draws = base.copy()
    draws[2, 7] = value
    return draws


BAD = {
    "x hold NaN.*chain 2, draw 7": ({"x": spoiled(np.nan)}, {"x": dist.Normal()}),
    "draws of x lie outside.*chain 2, draw 7": (
        {"x": spoiled(-1, np.abs(NORMAL))},
        {"x": dist.HalfNormal()},
    ),
    "not finite at 1 of its draws": (
        {"x": spoiled(0, stats.norm.cdf(NORMAL))},
        {"x": dist.Beta(1, 2)},
    ),
    "outside the support": ({"x": np.full((1, 100, 3), 0.3)}, {"x": dist.Dirichlet(np.ones(3))}),
    "nothing to perturb": ({"x": NORMAL}, {"x": dist.ImproperUniform(constraints.real, (), ())}),
    "Did you mean 'sigma'": ({"sigma": NORMAL}, {"sigm": dist.Normal()}),
    "lack b": ({"a": NORMAL}, lambda: sample("a", dist.Normal()) + sample("b", dist.Normal())),
    "do not fit": ({"x": NORMAL}, {"x": dist.Normal(np.zeros(3))}),
    "same chains": ({"x": NORMAL, "y": NORMAL[:3]}, {"x": dist.Normal()}),
    "could be": ({"x": NORMAL.T}, {"x": dist.Normal()}),
    "never change": ({"x": 0 * NORMAL}, {"x": dist.Normal()}),
    "too few": ({"x": NORMAL[0, :5]}, {"x": dist.Normal()}),
    "missing a required argument: 'y'": ({"x": NORMAL}, lambda y: sample("x", dist.Normal())),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_draws(message):
    with pytest.raises(lpi.InputError, match=message):
        lpi.from_draws(*BAD[message])


def test_bad_sources():
    for source, message in [
        (MCMC(NUTS(one_mean), num_warmup=1, num_samples=1), "mcmc.run"),
        ({"x": NORMAL}, "from_draws"),
    ]:
        with pytest.raises(lpi.InputError, match=message):
            lpi.influence(source)


def test_draws_without_a_chain_axis_and_sampler_columns():
    problem = lpi.from_draws({"x": NORMAL.T, "lp__": NORMAL[0]}, {"x": dist.Normal().expand([4])})
    assert problem.posterior.shape == (1, 1000) and list(problem.posterior.draws.values) == ["x"]


@pytest.mark.slow
def test_eight_schools_by_quadrature():
    def prior(loc, scale, tau_scale):
        def log_density(x):
            return dist.Normal(loc, scale).log_prob(x[0]) + dist.HalfCauchy(tau_scale).log_prob(
                x[1]
            )

        return lpi.Density(log_density, constraints.greater_than(np.array([-np.inf, 0])), (2,))

    hyper = {"loc": 0, "scale": 5, "tau_scale": 5}
    problem = lpi.Problem(prior, log_likelihood=lambda x: eight_schools_marginal(*x), hyper=hyper)
    report = lpi.influence(problem)
    assert_allclose(report.posterior.eigenvalues, [1.231931, 0.549325, 0.070759], atol=1e-6)
    assert_allclose(report.posterior.vector, [2.820619, 2.909185, -0.484553], atol=1e-6)
    assert_allclose(
        report.gradient,
        [[0.440287, 0.762343, -0.031225], [-0.043423, -0.035134, 0.320273]],
        atol=1e-6,
    )
    expected = [[4.39682, 3.31770, 1.104703], [3.59771, 3.21996, 0.500698]]
    assert_allclose(report.quantities[["mean", "sd", "ratio"]], expected, atol=1e-5)
    means = report.largest_changes(20)["mean"]
    assert_allclose(
        [means[f"scale 5 → {s}", "theta[0]"] for s in (2.5, 10)], [1.90762, 6.52093], atol=1e-5
    )


def test_a_model_called_without_its_data():
    draws = {"mu": NORMAL, "tau": np.abs(NORMAL)}
    problem = lpi.from_draws(draws, eight_schools_model, (SIGMA,))
    assert list(problem.hyper) == ["mu.loc", "mu.scale", "tau.scale"]
    assert "likelihood" in problem.skipped["y"]


@pytest.mark.filterwarnings(IGNORE_DOUBTS)
def test_a_model_that_changed_after_its_fit():
    scale = 1.0

    def model():
        sample("y", dist.Normal(sample("mu", dist.Normal(0, scale)), 1), obs=1.0)

    mcmc = fit(model, draws=200, warmup=100)
    problem = lpi.from_numpyro(mcmc)
    scale = 1.5
    with pytest.raises(lpi.InputError, match="has changed since it was fitted"):
        lpi.from_numpyro(mcmc)
    found = lpi.sweep(problem, {"mu.loc": [20]}).squeeze()  # from the model as it was first read
    assert_within(found.posterior_mean, 10.5, found.mean_mcse)
    with pytest.raises(lpi.InputError, match="has changed since it was fitted"):
        lpi.influence(problem, predictive="y", predictive_kwargs={})
    mcmc.warmup(jax_key(0), collect_warmup=True)
    with pytest.raises(lpi.InputError, match="only been warmed up"):
        lpi.influence(mcmc)
