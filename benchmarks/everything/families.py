"""Calls on families, priors and channels. The alternatives are written for the one case."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from benchmarks.everything.fits import api

CASES = {}


def case(function):
    CASES[function.__name__] = lambda size, folder: function(size)


def integral(function, low, high):
    from scipy.integrate import quad_vec

    return quad_vec(function, low, high, epsrel=1e-8)[0]


def score_covariance(log_density, hyper, low, high):
    steps = 1e-5 * np.eye(len(hyper))

    def moments(x):
        score = [(log_density(x, *hyper + h) - log_density(x, *hyper - h)) / 2e-5 for h in steps]
        return np.exp(log_density(x, *hyper)) * np.outer([1, *score], [1, *score])

    found = integral(moments, low, high)
    found /= found[0, 0]
    return found[1:, 1:] - np.outer(found[0, 1:], found[0, 1:])


def kumaraswamy(x, a, b):
    return np.log(a * b) + (a - 1) * np.log(x) + (b - 1) * np.log1p(-(x**a))


def geometric_table(size):
    p = np.linspace(0.05, 0.95, 30 * size)[:, None]
    table = p * (1 - p) ** np.arange(10 * size)
    return table / table.sum(axis=1, keepdims=True)


def by_dit(table):
    def dit():
        from dit.algorithms.channelcapacity import channel_capacity

        return channel_capacity(table, rtol=0, atol=1e-10)

    return dit


@case
def fisher(size):
    a, b = np.linspace(2, 3, 2 * size), np.linspace(3, 5, 2 * size)

    def SciPy():
        return [score_covariance(kumaraswamy, pair, 0, 1) for pair in np.column_stack([a, b])]

    return lambda: api().fisher(lambda a, b: dist.Kumaraswamy(a, b), {"a": a, "b": b}), SciPy


@case
def problem(size):
    y = np.random.default_rng(0).binomial(1, 0.3, 20 * size)

    def ours():
        problem = api().Problem(
            lambda a, b: dist.Kumaraswamy(a, b),
            log_likelihood=lambda p: dist.Bernoulli(p).log_prob(y),
            hyper={"a": 2, "b": 3},
        )
        return api().influence(problem).posterior

    def SciPy():
        from scipy import linalg, stats

        def posterior(p, a, b):
            return kumaraswamy(p, a, b) + stats.bernoulli.logpmf(y, p).sum() + 0.6 * len(y)

        hyper = np.array([2.0, 3.0])
        return linalg.eigh(*(score_covariance(f, hyper, 0, 1) for f in (posterior, kumaraswamy)))

    return ours, SciPy


@case
def family_sweep(size):
    shape, rate = np.random.default_rng(0).uniform(1, 9, (2, 500_000 * size))
    made = []

    def ours():
        if not made:
            families = (lambda a, b, n=n: dist.InverseGamma(a + n, b + n) for n in (0, 6))
            made.append(api().Problem(*families, hyper={"a": 2, "b": 2}))
        keep = ["posterior_ratio", "posterior_direction"]
        return api().sweep(made[0], points={"a": shape, "b": rate}, keep=keep)

    def NumPy():
        import xarray
        from scipy.special import polygamma

        def information(a, b):
            return np.array([[polygamma(1, a), -1 / b], [-1 / b, a / b**2]]).T

        whiten = np.linalg.inv(np.linalg.cholesky(information(shape, rate)))
        values, vectors = np.linalg.eigh(whiten @ information(shape + 6, rate + 6) @ whiten.mT)
        return xarray.DataArray(values[:, -1]), whiten.mT @ vectors[..., -1:]

    return ours, NumPy


@case
def from_quantiles(size):
    uppers = np.linspace(5, 20, size)

    def ours():
        return [api().priors.from_quantiles(dist.Weibull, {0.05: 1, 0.95: u}) for u in uppers]

    def PreliZ():
        import preliz

        return [preliz.maxent(preliz.Weibull(), 1, u, 0.9, plot=False) for u in uppers]

    return ours, PreliZ


@case
def max_entropy(size):
    features, targets = [jnp.log, jnp.sqrt], np.linspace([0.5, 1.4], [0.6, 1.5], size)

    def SciPy():
        from scipy.optimize import root

        def gaps(eta, target):
            def moments(x):
                values = np.array([np.log(x), np.sqrt(x)])
                return np.exp(eta @ values) * np.append(values, 1)

            found = integral(moments, 0, np.inf)
            return found[:2] / found[2] - target

        return [root(gaps, [2, -4], (target,)) for target in targets]

    def ours():
        return [api().priors.max_entropy(features, t, constraints.positive) for t in targets]

    return ours, SciPy


@case
def conjugate(size):
    means = np.linspace(0.2, 0.8, size)

    def SciPy():
        def kernel(mean, t):
            return np.exp(4 * (mean * t - np.logaddexp(0, t)))

        return [integral(partial(kernel, mean), -np.inf, np.inf) for mean in means]

    def ours():
        return [api().priors.conjugate(jax.nn.softplus, m, 4, constraints.real) for m in means]

    return ours, SciPy


def from_likelihood(name, kernel, size):
    """For the rate of a Poisson count."""

    def likelihood(rate):
        return dist.Poisson(rate)

    def SciPy():
        from scipy import stats

        y = np.arange(40 * size)
        return integral(lambda r: kernel(y, r, stats.poisson.pmf(y, r) + 1e-300), 0.1, 10 * size)

    support = constraints.interval(0.1, 10.0 * size)
    return lambda: getattr(api().priors, name)(likelihood, support), SciPy


@case
def jeffreys(size):
    return from_likelihood("jeffreys", lambda y, rate, p: np.sqrt(p @ (y / rate - 1) ** 2), size)


@case
def max_data_information(size):
    return from_likelihood("max_data_information", lambda y, _, p: np.exp(p @ np.log(p)), size)


@case
def reference(size):
    def dit():
        from scipy import stats

        rates = np.linspace(0.1, 3 * size, 601)[:, None]
        return by_dit(stats.poisson.pmf(np.arange(20 + 5 * size), rates))()

    support = constraints.interval(0.1, 3.0 * size)
    return lambda: api().priors.reference(dist.Poisson, support), dit


@case
def mutual_information(size):
    def SciPy():
        from scipy import special, stats

        def terms(p):
            chances = stats.binom.pmf(np.arange(20 * size + 1), 20 * size, p)
            return np.exp(kumaraswamy(p, 2, 3)) * np.append(chances, special.entr(chances).sum())

        found = integral(terms, 0, 1)
        return special.entr(found[:-1]).sum() - found[-1]

    def ours():
        likelihood = partial(dist.Binomial, 20 * size)
        return api().information.mutual_information(dist.Kumaraswamy(2.0, 3.0), likelihood)

    return ours, SciPy


@case
def capacity(size):
    table = geometric_table(size)
    return lambda: api().information.capacity(table), by_dit(table)


@case
def rate_distortion(size):
    values, slopes = np.arange(10 * size), np.linspace(0.5, 3, 5)
    source, loss = geometric_table(size)[size], abs(values[:, None] - values)

    def dit():
        from dit.rate_distortion.blahut_arimoto import blahut_arimoto

        return [blahut_arimoto(source, s / np.log(2), lambda *_: loss, restarts=1) for s in slopes]

    return lambda: api().information.rate_distortion(source, loss, slope=slopes), dit


@case
def calibration(size):
    k = np.linspace(0, 3, 100_000 * size)

    def ours():
        module = api().calibration
        return module.probability_to_kl(module.kl_to_probability(k)), module.kl_to_normal_shift(k)

    return (ours,)
