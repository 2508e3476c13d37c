"""Fits, problems and closed forms that several test files share."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS
from scipy import linalg, special

import lpi
from notebooks.eight_schools import model as eight_schools_model

ROOT = Path(__file__).parents[1]
Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
COUNTS = np.array([2.0, 4, 4])
IGNORE_DOUBTS = "ignore::lpi.ReliabilityWarning"
# Another CPU gives other draws, so a statistical test must pass whatever this is.
SHIFT = 1000 * int(os.environ.get("LPI_SEED_SHIFT", 0))


def generator(seed=0):
    return np.random.default_rng(SHIFT + seed)


def jax_key(seed=0):
    return jax.random.key(SHIFT + seed)


def fit(model, *args, draws=1000, chains=1, warmup=400, kernel=None, seed=0, **kwargs):
    kernel = kernel or NUTS(model, target_accept_prob=0.95)
    options = {"num_chains": chains, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, **options)
    mcmc.run(jax_key(seed), *args, **kwargs)
    return mcmc


def fit_eight_schools():
    kernel = NUTS(eight_schools_model, target_accept_prob=0.99)
    return fit(None, SIGMA, y=Y, chains=4, draws=2000, kernel=kernel)


def eight_schools_marginal(mu, tau):
    """The pointwise log-likelihood with the schools' effects integrated out."""
    return dist.Normal(mu, jnp.sqrt(tau**2 + SIGMA**2)).log_prob(Y)


def eight_schools_grid(loc=0.0, scale=5.0, tau_scale=5.0, high=None):
    """mu, tau and posterior weights on a dense grid, by NumPy alone."""
    nodes, widths = np.polynomial.legendre.leggauss(400)
    mu, u = loc + 70 * nodes[:, None], (nodes + 1) / 2
    tau = high * u if high else tau_scale * np.tan(np.pi * u / 2)
    variance = tau[:, None] ** 2 + SIGMA**2
    log_weights = -0.5 * (((Y - mu[..., None]) ** 2 / variance + np.log(variance)).sum(-1))
    weights = np.exp(log_weights - 0.5 * ((mu - loc) / scale) ** 2) * np.outer(widths, widths)
    return *np.broadcast_arrays(mu, tau), weights / weights.sum()


def exponential_example(rho=10.0, t=30.0, n=5, s=25.0, **options):
    """McCulloch's Example 1 by default."""
    return lpi.Problem(
        prior=lambda rho, t: dist.Gamma(t, rho),
        posterior=lambda rho, t, n, s: dist.Gamma(t + n, rho + s),
        predictive=lambda rho, t, n, s: lpi.Density(
            lambda y: -(t + n + 1) * jnp.log(y + rho + s), constraints.positive
        ),
        hyper={"rho": rho, "t": t},
        data={"n": n, "s": s},
        **options,
    )


def dirichlet_example(**options):
    """McCulloch's Example 3."""
    return lpi.Problem(
        prior=lambda alpha: dist.Dirichlet(alpha),
        posterior=lambda alpha: dist.Dirichlet(alpha + COUNTS),
        predictive=lambda alpha: dist.Categorical((alpha + COUNTS) / (alpha + COUNTS).sum()),
        hyper={"alpha": [3, 2, 2]},
        **options,
    )


def gamma_fisher(rate, shape):
    return np.array([[shape / rate**2, -1 / rate], [-1 / rate, special.polygamma(1, shape)]])


def gamma_kl(rate, shape, other_rate, other_shape):
    logs = special.gammaln(other_shape) - special.gammaln(shape)
    logs = logs + other_shape * np.log(rate / other_rate)
    return logs + (shape - other_shape) * special.digamma(shape) + shape * (other_rate / rate - 1)


def dirichlet_fisher(alpha):
    alpha = np.asarray(alpha, float)
    return np.diag(special.polygamma(1, alpha)) - special.polygamma(1, alpha.sum())


def eigenvalues(fisher, prior):
    return linalg.eigh(fisher, prior, eigvals_only=True)[::-1]


def unit(vector):
    return np.asarray(vector) / np.linalg.norm(vector)


def assert_within(estimate, truth, error, sigmas=4):
    assert np.all(np.asarray(error) > 0)
    np.testing.assert_array_less(np.abs(np.asarray(estimate) - truth), sigmas * np.asarray(error))
