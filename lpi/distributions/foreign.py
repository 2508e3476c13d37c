"""TensorFlow Probability's distributions, which NumPyro wraps, as NumPyro's own."""

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import Distribution

# Each class's twin, and the attributes that its constructor takes, in order.
_TWINS: dict[str, tuple[type, tuple[str, ...]]] = {
    "Beta": (dist.Beta, ("concentration1", "concentration0")),
    "Cauchy": (dist.Cauchy, ("loc", "scale")),
    "Chi2": (dist.Chi2, ("df",)),
    "Dirichlet": (dist.Dirichlet, ("concentration",)),
    "Exponential": (dist.Exponential, ("rate",)),
    "Gamma": (dist.Gamma, ("concentration", "rate")),
    "Gumbel": (dist.Gumbel, ("loc", "scale")),
    "HalfNormal": (dist.HalfNormal, ("scale",)),
    "InverseGamma": (dist.InverseGamma, ("concentration", "scale")),
    "Laplace": (dist.Laplace, ("loc", "scale")),
    "Logistic": (dist.Logistic, ("loc", "scale")),
    "LogNormal": (dist.LogNormal, ("loc", "scale")),
    "Normal": (dist.Normal, ("loc", "scale")),
    "StudentT": (dist.StudentT, ("df", "loc", "scale")),
    "Uniform": (dist.Uniform, ("low", "high")),
    "Weibull": (dist.Weibull, ("scale", "concentration")),
}


def is_foreign(distribution: Distribution) -> bool:
    return "tfp_dist" in vars(distribution)


def twin_of(distribution: Distribution) -> Distribution | None:
    """NumPyro's distribution with the same density as a wrapped one; None if lpi knows of none."""
    wrapped = distribution.tfp_dist
    if type(wrapped).__name__ not in _TWINS:
        return None
    kind, names = _TWINS[type(wrapped).__name__]
    values = [getattr(wrapped, name) for name in names]
    if any(value is None for value in values):  # as for a Gamma that was given log_rate
        return None
    return kind(*map(jnp.asarray, values))
