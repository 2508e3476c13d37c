"""Counts in groups, with priors that have no closed-form KL."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist


def priors(scale=1.0):
    return {"a": dist.StudentT(3, 0, 2.5), "b": dist.Laplace(0, scale), "tau": dist.Exponential(2)}


def model(x, group, y=None, scale=1.0):
    given = priors(scale)
    a, tau = (numpyro.sample(name, given[name]) for name in ("a", "tau"))
    b = numpyro.sample("b", given["b"].expand([x.shape[1]]))
    z = numpyro.sample("z", dist.Normal().expand([int(group.max()) + 1]))
    numpyro.sample("y", dist.Poisson(jnp.exp(a + x @ b + tau * z[group])), obs=y)


def data(size):
    """200 rows, 4 predictors and 20 groups, each times `size`."""
    rng = np.random.default_rng(size)
    x, group = rng.normal(size=(200 * size, 4 * size)) / size**0.5, np.arange(200 * size) // 10
    rate = np.exp(x @ rng.normal(0, 0.3, 4 * size) + rng.normal(0, 0.4, 20 * size)[group])
    return {"x": x, "group": group, "y": rng.poisson(rate)}
