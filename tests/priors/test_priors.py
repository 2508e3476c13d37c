import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import sample
from numpyro.distributions import constraints
from scipy import optimize, special, stats

import lpi
from lpi import priors
from lpi.runtime.compiling import compiled
from tests.common import assert_within, fit, generator, jax_key

GAMMA = stats.gamma(30, scale=0.1)
MOMENTS = [3.0, special.digamma(30) - np.log(10)]
UNIT, POSITIVE, REAL = constraints.unit_interval, constraints.positive, constraints.real
INSIDE = np.array([0.01, 0.3, 0.5, 0.9])


def log_prob(prior, x):
    return compiled(prior.log_prob)(np.asarray(x))


def mean_and_log(x):
    return jnp.array([x, jnp.log(x)])


def two_moments(x):
    return jnp.array([x, x * x])


def bernoulli(p):
    return dist.Bernoulli(p)


def test_conjugate_for_a_poisson():
    prior, x = priors.conjugate(jnp.exp, 3.0, 10.0, REAL), np.array([0.5, 1.0, 1.5])
    assert_allclose(log_prob(prior, x), GAMMA.logpdf(np.exp(x)) + x, atol=1e-9)
    assert_allclose(log_prob(prior.on_mean(POSITIVE), 3 * x), GAMMA.logpdf(3 * x), atol=1e-9)
    assert_allclose(
        log_prob(prior.update(1.0, 25), x),
        stats.gamma.logpdf(np.exp(x), 55, scale=1 / 35) + x,
        atol=1e-9,
    )
    assert_allclose(prior.mean_parameter(x), np.exp(x), rtol=1e-6)
    assert_allclose(compiled(prior.variance_function)(np.array([0.1, 40])), [0.1, 40], rtol=1e-9)
    assert compiled(prior.kl_loss)(2.0, 5.0) == pytest.approx(2 * np.log(2 / 5) + 3)


def test_conjugate_in_two_dimensions():
    prior = priors.conjugate(
        lambda t: jax.nn.logsumexp(jnp.append(t, 0)), np.array([3, 2]) / 7, 7, REAL
    )
    p = special.softmax([0.3, -0.2, 0])
    assert log_prob(prior, [0.3, -0.2]) == pytest.approx(
        stats.dirichlet.logpdf(p, [3, 2, 2]) + np.log(p).sum()
    )


def test_jeffreys():
    arcsine = stats.beta(0.5, 0.5).logpdf(INSIDE)
    assert_allclose(log_prob(priors.jeffreys(bernoulli, UNIT), INSIDE), arcsine, atol=1e-6)

    def raw(p):
        return lpi.Density(lambda k: k * jnp.log(p) + (1 - k) * jnp.log1p(-p), constraints.boolean)

    assert_allclose(log_prob(priors.jeffreys(raw, UNIT), INSIDE), arcsine, atol=1e-6)


@pytest.mark.slow
def test_jeffreys_for_a_batch_with_no_closed_form():
    scale = priors.jeffreys(
        lambda s: dist.StudentT(3, jnp.arange(2.0), s), constraints.interval(0.1, 10)
    )
    assert_allclose(
        log_prob(scale, [0.2, 5]), stats.loguniform(0.1, 10).logpdf([0.2, 5]), atol=1e-7
    )


@pytest.mark.parametrize(
    ("likelihood", "support", "x", "gap"),
    [
        (lambda rate: dist.Poisson(rate), POSITIVE, [1.0, 4], np.log(2)),
        (lambda s: dist.Normal(0, s), POSITIVE, [1.0, 4], np.log(4)),
        pytest.param(lambda m: dist.Logistic(m), REAL, [1.0, 40], 0, marks=pytest.mark.slow),
        pytest.param(
            lambda m: dist.Geometric(1 / (1 + m)),
            POSITIVE,
            [1.0, 4],
            np.log(10) / 2,
            marks=pytest.mark.slow,
        ),
        (lambda t: dist.Normal(*t), [REAL, POSITIVE], [[0.0, 1], [5, 4]], np.log(16)),
    ],
)
def test_improper_jeffreys(likelihood, support, x, gap):
    prior = priors.jeffreys(likelihood, support)
    assert prior.proper is False and "improper" in repr(prior)
    assert -np.diff(log_prob(prior, x))[0] == pytest.approx(gap, abs=1e-6)
    with pytest.raises(lpi.InputError, match="improper"):
        prior.sample(jax_key(0))
    with pytest.raises(lpi.InputError, match="improper"):
        lpi.information.mutual_information(prior, likelihood)


def test_jeffreys_in_a_small_part_of_its_interval():
    prior = priors.jeffreys(
        lambda t: dist.Normal(jnp.arctan(t - 300)), constraints.interval(0, 1e4)
    )
    mass = np.arctan(9700) + np.arctan(300)
    assert log_prob(prior, 300.0) == pytest.approx(-np.log(mass), abs=1e-5)


def test_jeffreys_for_overdispersed_counts():
    prior = priors.jeffreys(lambda m: dist.Geometric(1 / (1 + m)), constraints.interval(0, 1e5))
    means = np.geomspace(0.01, 9e4, 300)
    exact = -np.log(means * (1 + means)) / 2 - np.log(2 * np.arcsinh(1e5**0.5))
    assert_allclose(log_prob(prior, means), exact, atol=2e-4)


DIE = optimize.brentq(
    lambda eta: special.softmax(eta * np.arange(1, 7)) @ np.arange(1, 7) - 4.5, 0, 1
)
ENTROPY = {
    "gamma": (mean_and_log, MOMENTS, POSITIVE, [2.0, 3, 5], GAMMA.logpdf),
    "vague gamma": (
        mean_and_log,
        [500, special.digamma(0.5) + np.log(1e3)],
        POSITIVE,
        [1.0, 3e3],
        stats.gamma(0.5, scale=1e3).logpdf,
    ),
    "normal": (two_moments, [1000, 1000**2 + 4], REAL, [999.0, 1005], stats.norm(1000, 2).logpdf),
    "narrow": (two_moments, [0, 1e-10], REAL, [0, 2e-5], stats.norm(0, 1e-5).logpdf),
    "exponential": ([lambda x: x], [1e6], POSITIVE, [1.0, 3e6], stats.expon(0, 1e6).logpdf),
    "laplace": (jnp.abs, 2.0, REAL, [-1.0, 3], stats.laplace(0, 2).logpdf),
    "cauchy": (lambda x: jnp.log1p(x * x), np.log(4), REAL, [0.0, 30], stats.cauchy.logpdf),
    "beta": (
        [jnp.log, lambda x: jnp.log1p(-x)],
        special.digamma([2, 30]) - special.digamma(32),
        UNIT,
        INSIDE,
        stats.beta(2, 30).logpdf,
    ),
    "die": (
        lambda k: k,
        4.5,
        constraints.integer_interval(1, 6),
        np.arange(1, 7),
        lambda k: special.log_softmax(DIE * k),
    ),
    "geometric": (
        lambda k: k,
        9.0,
        constraints.nonnegative_integer,
        [0, 20],
        stats.geom(0.1, -1).logpmf,
    ),
    "plane": (
        lambda x: jnp.array([x[0], x[1], x[0] ** 2, x[1] ** 2, x[0] * x[1]]),
        [1, 2, 2, 8, 3],
        [REAL, REAL],
        [[0.0, 0], [2, 3]],
        stats.multivariate_normal([1, 2], [[1, 1], [1, 4]]).logpdf,
    ),
}


@pytest.mark.parametrize("case", ENTROPY)
def test_maximum_entropy(case):
    *arguments, x, expected = ENTROPY[case]
    tolerance = 1e-4 if case == "laplace" else 1e-6  # it has a kink
    assert_allclose(
        log_prob(priors.max_entropy(*arguments), x), expected(np.asarray(x)), atol=tolerance
    )


@pytest.mark.parametrize(
    "likelihood", [bernoulli, pytest.param(lambda p: dist.Binomial(1, p), marks=pytest.mark.slow)]
)
def test_maximal_data_information(likelihood):
    expected = (
        np.log(1.618576) + special.xlogy(INSIDE, INSIDE) + special.xlogy(1 - INSIDE, 1 - INSIDE)
    )
    assert_allclose(
        log_prob(priors.max_data_information(likelihood, UNIT), INSIDE), expected, atol=1e-6
    )


def test_maximal_data_information_under_constraints():
    # For a Normal's sd the base is 1 / sd, which with these constraints still gives a Gamma.
    prior = priors.max_data_information(
        lambda s: dist.Normal(0, s), POSITIVE, mean_and_log, MOMENTS
    )
    assert_allclose(prior.multipliers, [-10, 30], rtol=1e-7)


@pytest.mark.parametrize(
    ("family", "truth", "fixed"),
    [
        (dist.Gamma, GAMMA, {}),
        (dist.Gamma, stats.gamma(0.1, scale=1e6), {}),
        (dist.Beta, stats.beta(0.6, 200), {}),
        (dist.Normal, stats.norm(1e6, 1e-2), {}),
        (dist.LogNormal, stats.lognorm(2, scale=1e-5), {}),
        (dist.InverseGamma, stats.invgamma(3, scale=50), {}),
        (dist.Weibull, stats.weibull_min(8, scale=300), {}),
        (dist.Gamma, stats.gamma(400, scale=1e-4), {}),
        (dist.Gumbel, stats.gumbel_r(900, 0.02), {}),
        (dist.Pareto, stats.pareto(0.8, scale=0.01), {}),
        (dist.StudentT, stats.t(4, 3, 2), {"df": 4}),
    ],
)
def test_from_quantiles(family, truth, fixed):
    with jax.enable_x64(True):
        prior = priors.from_quantiles(
            family, {level: truth.ppf(level) for level in (0.05, 0.9)}, **fixed
        )
    assert isinstance(prior, family)
    assert_allclose(log_prob(prior, truth.ppf(INSIDE)), truth.logpdf(truth.ppf(INSIDE)), atol=1e-6)


@pytest.mark.parametrize("levels", [(0.05, 0.95), (1e-6, 0.999)])
def test_elicitation_at_any_shape_and_scale(levels):
    shapes, scales = np.exp(generator(0).uniform([-2, -9], [7, 9], (200, 2))).T
    answers = stats.gamma.ppf(levels, shapes[:, None], scale=scales[:, None])

    def shape(pair):
        return priors.from_quantiles(dist.Gamma, dict(zip(levels, pair, strict=True))).concentration

    assert_allclose(compiled(jax.vmap(shape))(answers), shapes, rtol=1e-6)


def test_a_narrow_prior_in_float32():
    prior = priors.conjugate(jnp.exp, 3.0, 1e7, REAL)
    assert prior.variance == pytest.approx(special.polygamma(1, 3e7), rel=1e-4)
    prior = priors.max_entropy(two_moments, [1000, 1e6 + 1], REAL)
    assert prior.log_prob(1001.0) == pytest.approx(stats.norm.logpdf(1), abs=1e-5)


@pytest.mark.parametrize("quantiles", [{0.5: 1.0}, {0.1: -1.0, 0.9: 1.0}, {}])
def test_elicitation_with_every_argument_fixed(quantiles):
    with pytest.raises(lpi.InputError, match="Every argument of Normal is fixed"):
        priors.from_quantiles(dist.Normal, quantiles, loc=0.0, scale=1.0)


def test_a_misfit_is_reported():
    answers = {0.1: -1.0, 0.5: 0.0, 0.9: 3.0}
    with pytest.raises(lpi.InputError, match="misfit of 0.1"):
        priors.from_quantiles(dist.Normal, answers)
    best = priors.from_quantiles(dist.Normal, answers, tolerance=0.2)
    assert_allclose(
        best.misfit, stats.norm.cdf([-1, 0, 3], best.loc, best.scale) - [0.1, 0.5, 0.9], atol=1e-12
    )

    def loc(last):
        slope, intercept = np.polyfit([-1, 0, last], stats.norm.ppf([0.1, 0.5, 0.9]), 1)
        return -intercept / slope

    derivative = compiled(
        jax.grad(lambda last: priors.from_quantiles(dist.Normal, answers | {0.9: last}, 0.2).loc)
    )(3.0)
    assert derivative == pytest.approx((loc(3 + 1e-5) - loc(3 - 1e-5)) / 2e-5, rel=1e-4)


LOW, HIGH = GAMMA.ppf([0.05, 0.95])
EXAMPLE_1 = {
    "entropy": (
        lambda a, b: priors.max_entropy(mean_and_log, [a, b], POSITIVE),
        MOMENTS,
        "x.targets",
    ),
    "quantiles": (
        lambda a, b: priors.from_quantiles(dist.Gamma, {0.05: a, 0.95: b}),
        [LOW, HIGH],
        "x.quantiles",
    ),
    "conjugate": (
        lambda a, b: priors.conjugate(lambda t: -jnp.log(t), a, b, POSITIVE),
        [-10 / 29, 29],
        "x.mean",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", EXAMPLE_1)
def test_influence_of_the_stated_answers(case):
    prior, answers, name = EXAMPLE_1[case]
    if case != "conjugate":
        hyper = dict(zip("ab", answers, strict=True))
        problem = lpi.Problem(prior, log_likelihood=lambda x: 5 * jnp.log(x) - 25 * x, hyper=hyper)
        assert lpi.influence(problem).posterior.ratio == pytest.approx(23.43181843, rel=1e-6)

    def model():
        sample("y", dist.Exponential(sample("x", prior(*answers))), obs=np.full(5, 5.0))

    fitted = lpi.from_numpyro(fit(model, draws=4000))
    report = lpi.influence(fitted, max_refits=0)
    assert name in report.hyper and len(report.labels) == 2 and not report.skipped
    assert_within(report.posterior.ratio, 23.43181843, report.posterior.mcse)
    if case == "quantiles":
        swept = lpi.sweep(fitted, {f"{name}[0]": [LOW, 2 * HIGH]}, keep="posterior_ratio")
        assert_allclose(swept.posterior_ratio, [report.posterior.ratio, np.nan], rtol=1e-3)


def test_sampling():
    draws = jax.jit(
        lambda key: priors.max_entropy(mean_and_log, MOMENTS, POSITIVE).sample(key, (5000,))
    )(jax_key(0))
    assert stats.kstest(draws, GAMMA.cdf).pvalue > 0.01
    die = priors.max_entropy(*ENTROPY["die"][:3])
    assert die.sample(jax_key(0), (20_000,)).mean() == pytest.approx(4.5, abs=0.05)
    assert_allclose([die.mean, priors.jeffreys(bernoulli, UNIT).variance], [4.5, 1 / 8], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lpi.ReliabilityWarning")
def test_under_nuts():
    y = np.array([0.3, 1.9, -0.4, 1.1, 0.8, 2.2, -1.0, 0.5])
    plane = priors.jeffreys(lambda t: dist.Normal(*t), [REAL, POSITIVE])
    atoms = priors.reference(lambda p: dist.Binomial(2, p), UNIT)

    def normal():
        sample("y", dist.Normal(*sample("t", plane)), obs=y)

    mcmc, exact = fit(normal, draws=4000), np.array([15, 4, 15]) * np.array([0.2, 0.5, 0.8]) ** 2
    assert np.mean(mcmc.get_samples()["t"][:, 1] ** -2) == pytest.approx(1 / y.var(), rel=0.06)
    with pytest.raises(lpi.InputError, match="likelihood alone"):
        lpi.from_numpyro(mcmc)
    mcmc = fit(
        lambda: sample("k", dist.Binomial(2, 0.2 + 0.6 * sample("p", atoms)), obs=2), draws=4000
    )
    assert mcmc.get_samples()["p"].mean() == pytest.approx(
        exact @ [0, 0.5, 1] / exact.sum(), abs=0.04
    )


def test_reference():
    for n, weights, value in [(1, [1, 1], 2), (2, [15, 4, 15], 17 / 8), (3, [15, 8, 15], 19 / 8)]:
        prior = priors.reference(lambda p, n=n: dist.Binomial(n, p), UNIT)
        assert_allclose(prior.atoms, np.linspace(0, 1, len(weights)), atol=1e-3)
        assert_allclose(prior.weights, np.array(weights) / sum(weights), atol=1e-5)
        assert prior.capacity == pytest.approx(np.log(value), abs=1e-6)
    # A Normal mean within one sd of 0 is best learned from its two ends (Smith, 1971).
    assert_allclose(
        priors.reference(lambda m: dist.Normal(m), constraints.interval(-1, 1)).atoms, [-1, 1]
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: priors.max_entropy(two_moments, [2, 1], REAL), "infeasible"),
        (lambda: priors.max_entropy(lambda x: x, 1.0, REAL), "integrate"),
        (lambda: priors.max_entropy(lambda x: x, 2.0, UNIT), "infeasible"),
        (lambda: priors.max_entropy(two_moments, [1], REAL), "2 features and 1 targets"),
        (lambda: priors.max_entropy(two_moments, [0, 1], constraints.simplex), "interval"),
        (lambda: priors.conjugate(jnp.exp, -1.0, 2, REAL), "does not integrate"),
        (lambda: priors.from_quantiles(dist.Gamma, {0.1: 5, 0.9: 1}), "must increase"),
        (lambda: priors.from_quantiles(dist.Gamma, {0.1: -5, 0.9: 1}), "support"),
        (lambda: priors.from_quantiles(dist.Gamma, {10: 1, 90: 5}), "between 0 and 1"),
        (lambda: priors.from_quantiles(dist.StudentT, {0.1: 1, 0.9: 5}), "3 free arguments"),
        (lambda: priors.reference(lambda m: dist.Normal(m), REAL), "bounds"),
        (lambda: priors.jeffreys(lambda p: p, UNIT), "to a distribution"),
        (lambda: priors.jeffreys(lambda t: dist.Uniform(0, t), UNIT), "support moves"),
        (lambda: priors.jeffreys(lambda t: dist.Normal(0 * t), UNIT), "depend on the parameter"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(lpi.InputError, match=message):
        make()


def test_a_misspelt_fixed_argument_is_named():
    with pytest.raises(lpi.InputError, match="'dof'.*Did you mean 'df'"):
        lpi.priors.from_quantiles(dist.StudentT, {0.1: 0.0, 0.9: 1.0}, dof=3.0)
