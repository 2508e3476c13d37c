"""The models that were at hand while the method was worked out."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import sample
from numpyro.distributions import (
    Bernoulli,
    Beta,
    BetaBinomial,
    Cauchy,
    Exponential,
    HalfCauchy,
    HalfNormal,
    LogNormal,
    MultivariateNormal,
    Normal,
    Pareto,
    Poisson,
    StudentT,
    Uniform,
)

from benchmarks.changes.case import Case, line, positive

rng = np.random.default_rng(1)
SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
EFFECTS = rng.normal(0, np.sqrt(2), 100)
FAR = 9.85 + 0.77 * rng.normal(size=25)
COLLINEAR = rng.normal(size=(60, 1)) + 0.15 * rng.normal(size=(60, 3))
OUTCOME = rng.random(60) < 1 / (1 + np.exp(-COLLINEAR @ [1.0, 1, 0]))
SPARSE = rng.normal(size=(40, 10))
SPARSE_Y = SPARSE[:, :2] @ [2.0, -0.8] + rng.normal(size=40)
PLACES = np.linspace(0, 4, 12)
WAVE = np.sin(1.5 * PLACES) + 0.25 * rng.normal(size=12)
GROUP = np.arange(60) % 10
COUNTS = rng.poisson(np.exp(0.5 + 0.6 * rng.normal(size=10))[GROUP])
HITS = np.array([7, 16, 11, 9, 18, 12, 8, 14, 13, 10, 17, 11, 12, 13, 10, 15])
PREY = 0.5 * np.exp(0.2 * rng.normal(size=6)) * np.array([1.6, 2.4, 3.3, 4.1, 4.8, 5.3])


def eight_schools(prior):
    mu, tau = prior("mu", Normal, loc=0, scale=5), prior("tau", HalfCauchy, scale=5)
    sample("y", Normal(mu + tau * sample("z", Normal().expand([8])), SCHOOLS[1]), obs=SCHOOLS[0])


def hundred_effects(prior):
    sample("y", Normal(prior("b", Normal, (100,), loc=0, scale=1), 1), obs=EFFECTS)


def unscaled(prior):
    sample("y", Normal(prior("b", Normal, loc=0, scale=1), 1), obs=np.full(4, 300.0))


def conflict(prior):
    mu, sigma = prior("mu", Normal, loc=0, scale=1), prior("sigma", HalfNormal, scale=2.5)
    sample("y", Normal(mu, sigma), obs=FAR)


def skewed(prior):
    sample("y", Normal(jnp.log(prior("t", LogNormal, loc=0, scale=0.7)), 1), obs=1.0)


def separated(prior):
    sample("y", Bernoulli(logits=prior("b", Cauchy, loc=0, scale=2.5)), obs=np.ones(10))


def bounded(prior):
    mu, tau = prior("mu", Normal, loc=0, scale=5), prior("tau", Uniform, low=0, high=10)
    sample("y", Normal(mu, jnp.hypot(tau, SCHOOLS[1])), obs=SCHOOLS[0])


def concentration(prior):
    p = prior("p", Beta, concentration1=2, concentration0=2)
    k = prior("k", Pareto, scale=1, alpha=4)
    sample("y", BetaBinomial(p * k, (1 - p) * k, 40), obs=(HITS * 7) % 37)


def collinear(prior):
    a, b = prior("a", Normal, loc=0, scale=5), prior("b", Normal, (3,), loc=0, scale=2.5)
    sample("y", Bernoulli(logits=a + COLLINEAR @ b), obs=OUTCOME)


def horseshoe(prior):
    tau, sigma = prior("tau", HalfCauchy, scale=0.1), prior("sigma", Exponential, rate=1)
    local = sample("local", HalfCauchy(1).expand([10]))
    slab = local * tau / jnp.sqrt(1 + (local * tau / 2) ** 2)
    sample("y", Normal(SPARSE @ (slab * sample("z", Normal().expand([10]))), sigma), obs=SPARSE_Y)


def gaussian_process(prior):
    length = prior("length", LogNormal, loc=0, scale=0.5)
    height, noise = prior("height", HalfNormal, scale=1), prior("noise", HalfNormal, scale=0.5)
    kernel = height**2 * jnp.exp(-0.5 * ((PLACES[:, None] - PLACES) / length) ** 2)
    sample("y", MultivariateNormal(0, kernel + (noise**2 + 1e-3) * np.eye(12)), obs=WAVE)


def logistic_growth(prior):
    rate, limit = (
        prior("rate", LogNormal, loc=-1, scale=0.5),
        prior("limit", LogNormal, loc=1, scale=0.4),
    )

    def slope(x):
        return rate * x * (1 - x / limit)

    def step(x, _):  # the midpoint rule
        x += 0.25 * slope(x + 0.125 * slope(x))
        return x, x

    path = jax.lax.scan(step, 0.5 * jnp.ones_like(rate), length=24)[1]
    sample("y", LogNormal(jnp.log(path[3::4]), 0.2), obs=PREY)


def centred_counts(prior):
    mu, tau = (
        prior("mu", StudentT, df=4, loc=0, scale=1),
        prior("tau", LogNormal, loc=-0.5, scale=0.5),
    )
    sample("y", Poisson(jnp.exp(sample("effect", Normal(mu, tau).expand([10]))[GROUP])), obs=COUNTS)


HARD = {"target_accept_prob": 0.99}
CASES = {
    "eight_schools": Case(eight_schools, ["mu", "tau", "z[0]"], settings=HARD),
    "hundred_effects": Case(hundred_effects, ["b[0]", "b[1]", "b[2]"]),
    "unscaled": Case(unscaled, ["b"], {"b": np.linspace(100, 320, 40_000)}),
    "conflict": Case(
        conflict, ["mu", "sigma"], {"mu": np.linspace(-4, 12, 800), "sigma": positive(0.3, 20)}
    ),
    "skewed": Case(skewed, ["t"], {"t": positive(1e-4, 1e5, 20_000)}),
    "separated": Case(separated, ["b"], {"b": line(5, 1, 1e9, 40_000)}),
    "bounded": Case(
        bounded, ["mu", "tau"], {"mu": line(4, 5, 10), "tau": np.arange(0.01, 20, 0.02)}
    ),
    "concentration": Case(
        concentration,
        ["p", "k"],
        {"p": np.linspace(0.05, 0.95, 120), "k": positive(0.5, 64, 561) * 2 ** (1 / 160)},
    ),
    "collinear": Case(collinear, ["a", "b[0]", "b[2]"]),
    "horseshoe": Case(horseshoe, ["tau", "sigma", "z[0]"], settings=HARD),
    "gaussian_process": Case(gaussian_process, ["length", "height", "noise"]),
    "logistic_growth": Case(
        logistic_growth,
        ["rate", "limit"],
        {"rate": positive(0.1, 3, 400), "limit": positive(0.7, 60, 400)},
    ),
    "centred_counts": Case(centred_counts, ["mu", "tau", "effect[0]"]),
}
