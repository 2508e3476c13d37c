"""The models that were written after the method was fixed."""

import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint
from numpyro import factor, sample
from numpyro.distributions import (
    Beta,
    Binomial,
    Dirichlet,
    Exponential,
    Gamma,
    HalfNormal,
    InverseGamma,
    Laplace,
    LogNormal,
    Multinomial,
    NegativeBinomial2,
    Normal,
    Poisson,
    StudentT,
    Uniform,
)

from benchmarks.changes.case import Case, line, positive

rng = np.random.default_rng(2)
TRIALS = np.array([-0.71, -0.2, -1.3, 0.15, -0.55]), np.array([0.35, 0.25, 0.5, 0.4, 0.3])
YEARS = np.arange(1990.0, 2010)
TREND = 0.04 * (YEARS - 2000) + 0.3 * rng.normal(size=20)
DOSE = np.repeat([0.0, 1, 3, 10], 3)
RESPONSE = 1.5 * DOSE / (4 + DOSE) + 0.3 * rng.normal(size=12)
TIMES = rng.weibull(1.4, 12) * 3
HOURS = np.array([0.0, 0.5, 1, 2, 4, 8])
LEVELS = np.array([0.32, 0.55, 0.57, 0.42, 0.13]) * np.exp(0.2 * rng.normal(size=5))
CLINICS = rng.binomial(15, rng.beta(3, 7, 120))
STEPS = np.cumsum(0.3 * rng.normal(size=20)) + 0.5 * rng.normal(size=20)
DESIGN = rng.normal(size=(15, 8))
LASSO_Y = DESIGN[:, 0] * 2 + rng.normal(size=15)


def meta_analysis(prior):
    mu, tau = prior("mu", Normal, loc=0, scale=1), prior("tau", HalfNormal, scale=0.5)
    sample("y", Normal(mu + tau * sample("z", Normal().expand([5])), TRIALS[1]), obs=TRIALS[0])


def raw_years(prior):
    a, b = prior("a", Normal, loc=0, scale=20), prior("b", Normal, loc=0, scale=1)
    sample("y", Normal(a + b * YEARS, prior("sigma", Exponential, rate=1)), obs=TREND)


def outlying_study(prior):
    sample("y", StudentT(4, prior("effect", StudentT, df=4, loc=0, scale=0.5), 0.6), obs=4.0)


def rare_events(prior):
    sample("y", Poisson(3 * prior("rate", Gamma, concentration=0.8, rate=1)), obs=0)


def variance(prior):
    v = prior("v", InverseGamma, concentration=3, rate=2)
    sample("y", Normal(0, jnp.sqrt(v)), obs=TREND[:8] * 4)


def saturating(prior):
    top, half = prior("top", Normal, loc=0, scale=2), prior("half", Uniform, low=0, high=12)
    sample("y", Normal(top * DOSE / (half + DOSE), 0.3), obs=RESPONSE)


def censored_survival(prior):
    shape = prior("shape", Gamma, concentration=4, rate=3)
    scale = prior("life", LogNormal, loc=0, scale=1)
    ratio = np.minimum(TIMES, 3) / scale
    factor(
        "y", (TIMES < 3) * (jnp.log(shape / scale) + (shape - 1) * jnp.log(ratio)) - ratio**shape
    )


def absorption(prior):
    intake = prior("intake", LogNormal, loc=0, scale=0.4)
    clearance = prior("clearance", LogNormal, loc=-1.5, scale=0.4)

    def flow(x, _, intake, clearance):
        return jnp.stack([-intake * x[0], intake * x[0] - clearance * x[1]])

    path = odeint(
        flow, jnp.array([1.0, 0.0]), HOURS, intake, clearance, rtol=1e-4, atol=1e-5, mxstep=100
    )
    sample("y", Normal(path[1:, 1], 0.12), obs=LEVELS)


def many_clinics(prior):
    rate = prior("rate", Beta, (120,), concentration1=3, concentration0=7)
    sample("y", Binomial(15, rate), obs=CLINICS)


def random_walk(prior):
    drift, noise = (
        prior("drift", HalfNormal, scale=0.3),
        prior("noise", Gamma, concentration=3, rate=5),
    )
    level = prior("start", Normal, loc=0, scale=1)
    sample(
        "y",
        Normal(level + drift * jnp.cumsum(sample("z", Normal().expand([20]))), noise),
        obs=STEPS,
    )


def lasso(prior):
    sample("y", Normal(DESIGN @ prior("b", Laplace, (8,), loc=0, scale=0.3), 1), obs=LASSO_Y)


def shares(prior):
    p = prior("p", Dirichlet, concentration=np.array([4.0, 2, 1, 1]))
    sample("y", Multinomial(9, p), obs=np.array([1, 2, 6, 0]))


def overdispersed(prior):
    mean = jnp.exp(prior("level", Normal, loc=0, scale=1))
    sample("y", NegativeBinomial2(mean, prior("phi", Exponential, rate=0.5)), obs=CLINICS[:8] * 9)


CASES = {
    "meta_analysis": Case(
        meta_analysis, ["mu", "tau", "z[0]"], settings={"target_accept_prob": 0.99}
    ),
    "raw_years": Case(
        raw_years, ["a", "b", "sigma"], settings={"target_accept_prob": 0.9, "dense_mass": True}
    ),
    "outlying_study": Case(outlying_study, ["effect"], {"effect": line(2, 1, 3000, 20_000)}),
    "rare_events": Case(rare_events, ["rate"], {"rate": positive(1e-25, 30, 40_000)}),
    "variance": Case(variance, ["v"], {"v": positive(0.02, 3e4, 20_000)}),
    "saturating": Case(
        saturating,
        ["top", "half"],
        {"top": np.linspace(-1, 9, 500), "half": np.arange(0.01, 24, 0.02)},
    ),
    "censored_survival": Case(
        censored_survival,
        ["shape", "life"],
        {"shape": positive(0.05, 9, 400), "life": positive(0.2, 3000, 700)},
    ),
    "absorption": Case(
        absorption,
        ["intake", "clearance"],
        {"intake": positive(0.1, 30, 220), "clearance": positive(0.02, 2, 220)},
    ),
    "many_clinics": Case(many_clinics, ["rate[0]", "rate[1]", "rate[2]"]),
    "random_walk": Case(
        random_walk, ["drift", "noise", "start"], settings={"target_accept_prob": 0.95}
    ),
    "lasso": Case(lasso, ["b[0]", "b[1]", "b[2]"]),
    "shares": Case(shares, ["p[0]", "p[2]", "p[3]"]),
    "overdispersed": Case(
        overdispersed,
        ["level", "phi"],
        {"level": np.linspace(-3, 7, 500), "phi": positive(2e-3, 60, 500)},
    ),
}
