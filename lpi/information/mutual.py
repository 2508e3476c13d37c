"""Mutual information between a parameter and a sample."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from scipy.special import xlogy

from lpi.arrays import Array, PRNGKey, Seed, Values
from lpi.distributions.charts import Chart, chart
from lpi.distributions.repair import log_prob, repaired
from lpi.distributions.weighting import weighted_by
from lpi.errors import InputError, warn_of
from lpi.families.family import as_key
from lpi.families.integration import Integrator, joint
from lpi.families.sample import has_sampler
from lpi.information.channels import Likelihood, channel_of, integrator_of, model_of
from lpi.numerics.quadrature.adaptive import ACCEPTED_ERROR, Axis, integrate
from lpi.numerics.quadrature.cells import Moments
from lpi.runtime.batching import Mapped, each
from lpi.runtime.compiling import compiled
from lpi.runtime.precision import inspect_traced

_INNER_DRAWS = (2**10, 2**13, 2**16)
_MOST_OUTCOMES_FOR_A_PLANE = 32


@dataclass(frozen=True)
class MutualInformation:
    """The result of `mutual_information`, in nats.

    Attributes:
        value: the mutual information. With Monte Carlo it is the middle of `bounds`, or NaN where
            they stay far apart.
        mcse: 0 for quadrature. With Monte Carlo, the standard error plus half the distance between
            `bounds`, or NaN where `value` is.
        method: "quadrature" (which includes enumeration) or "monte_carlo".
        bounds: estimates whose means lie below and above the truth. Both are `value` for
            quadrature.

    Example:
        >>> import numpyro.distributions as dist
        >>> import lpi
        >>> found = lpi.information.mutual_information(dist.Beta(1.0, 1.0), dist.Bernoulli)
        >>> round(found.value, 4), found.mcse, found.method
        (0.1931, 0.0, 'quadrature')
    """

    value: float
    mcse: float
    method: str
    bounds: tuple[float, float]


def mutual_information(
    prior: Distribution, likelihood: Likelihood, num_samples: int = 10_000, rng_key: Seed = None
) -> MutualInformation:
    """How much the data say about the parameter, on average under the prior.

    It is exact for one outcome and a prior of one dimension, or of two with few outcomes. Other
    cases use nested Monte Carlo.

    Args:
        prior: a NumPyro distribution or an `lpi.Density`, which must be proper.
        likelihood: a function from the parameter to the normalised distribution of the data.
        num_samples: how many data sets Monte Carlo simulates.
        rng_key: a JAX key or a seed, for Monte Carlo. The default is the seed 0.

    Returns:
        A `MutualInformation`: the value in nats, its error and bounds, and the method.

    Raises:
        InputError: if `prior` is not a distribution or is improper, if `likelihood` does not
            return a distribution or JAX cannot trace it, or if Monte Carlo is needed and either
            has no sampler.

    Warns:
        ReliabilityWarning: if the Monte Carlo bounds stay far apart. The value is then NaN.

    Example:
        >>> import numpyro.distributions as dist
        >>> import lpi
        >>> prior = dist.Normal(0.0, 1.0)
        >>> found = lpi.information.mutual_information(prior, lambda mean: dist.Normal(mean, 1.0))
        >>> print(f"{found.value:.4f}")  # log(2) / 2
        0.3466
    """
    if not isinstance(prior, Distribution):
        raise InputError("prior must be a NumPyro distribution or an lpi.Density.")
    if num_samples < 100:
        raise InputError(f"num_samples is {num_samples}. Use at least 100.")
    model = model_of(likelihood)
    has_atoms = hasattr(prior, "atoms")
    integrator = None if has_atoms else integrator_of(lambda _: prior)
    log_mass = integrator.scores({}).log_mass[0] if integrator else 0.0
    if np.isposinf(log_mass) or getattr(prior, "proper", True) is False:
        raise InputError(
            "The prior is improper, so it has no mutual information. Bound its support."
        )
    if has_atoms:
        theta = prior.atoms[0]
    else:
        theta = np.ones(prior.shape(), int if prior.is_discrete else float)
    is_scalar = inspect_traced(lambda x: _is_one_outcome(model(x)), theta)
    value = np.nan
    if is_scalar and has_atoms:
        table = channel_of(likelihood, prior.atoms).table
        output = prior.weights @ table
        value = prior.weights @ xlogy(table, table).sum(axis=1) - xlogy(output, output).sum()
    elif is_scalar and integrator:
        value = _by_quadrature(prior, model, theta, log_mass)
    if np.isfinite(value):
        value = max(float(value), 0.0)
        return MutualInformation(value, 0.0, "quadrature", (value, value))
    found = _by_monte_carlo(prior, model, num_samples, as_key(rng_key))
    if np.isnan(found.value):
        lower, upper = found.bounds
        known = f"The mutual information is only known to lie between {lower:.3g} and {upper:.3g}."
        warn_of([known, "Write the likelihood for a sufficient statistic."])
    return found


def _is_one_outcome(member: Distribution) -> bool:
    box = chart(joint(member))
    return box is not None and len(box.bounds) == 1


def _by_quadrature(prior: Distribution, model: Likelihood, theta: Array, log_mass: float) -> float:
    """The mean over outcomes of the posterior's KL from the prior; NaN if not converged."""

    def outcomes_at(value: Array) -> Chart:
        box = chart(joint(model(value)))
        assert box is not None
        return box

    def log_likelihood(point: Values, value: Array) -> jax.Array:
        outcome, _ = outcomes_at(theta).place(point["x"])
        return log_prob(model(value), outcome)

    def posterior(values: Values) -> Distribution:
        return weighted_by(prior, lambda v: log_likelihood(values, v))

    inner: Integrator | None = integrator_of(posterior, {"x": np.ones(1)})
    assert inner is not None
    ends = compiled(lambda x: jnp.asarray(outcomes_at(x).bounds, float))(theta)
    discrete = inspect_traced(lambda x: bool(model(x).support.is_discrete), theta)
    if inner.dimension == 2 and not (discrete and np.ptp(ends) < _MOST_OUTCOMES_FOR_A_PLANE):
        return np.nan
    kernel = inner.kernel(
        lambda point, v: (inner.density(point, v), log_likelihood(point, v)[None])
    )

    def integrand(_: np.ndarray, x: np.ndarray) -> Moments:
        distinct, inverse = np.unique(x, return_inverse=True)
        found = inner.moments(kernel, {"x": distinct[:, None]}, floor=log_mass - 300)
        assert found.error is not None
        log_density = found.log_mass - log_mass
        with np.errstate(invalid="ignore"):
            # The 1 gives rounding a scale where the data say nothing.
            return Moments(
                log_density[inverse],
                (1 + found.mean - log_density[:, None])[inverse],
                None,
                found.error[inverse],
            )

    found = integrate(integrand, Axis(ends, np.zeros((1, 0)), discrete))
    assert found.error is not None
    is_sound = np.all(found.error < ACCEPTED_ERROR) and abs(found.log_mass[0]) < ACCEPTED_ERROR
    return float(found.mean[0, 0] - 1) if is_sound else np.nan


def _by_monte_carlo(
    prior: Distribution, model: Likelihood, count: int, key: PRNGKey
) -> MutualInformation:
    """The marginal density is a mean over prior draws. Leaving out the draw that made the outcome
    gives an upper bound, and counting it a lower one."""

    def can_sample(_: Array) -> bool:
        return has_sampler(prior) and has_sampler(model(repaired(prior).sample(jax.random.key(0))))

    if not inspect_traced(can_sample, 0):
        raise InputError(
            "Quadrature needs a normalised likelihood of one outcome, and Monte Carlo needs "
            "samplers for the prior and the likelihood. Give each Density its sample=."
        )

    def terms(key: PRNGKey, others: Array) -> jax.Array:
        first, second = jax.random.split(key)
        member = model(repaired(prior).sample(first))
        y = repaired(member).sample(second)
        ratios = each(lambda theta: log_prob(model(theta), y), others) - log_prob(member, y)
        total, size = jax.nn.logsumexp(ratios), len(others)
        lower = np.log(size + 1) - jnp.logaddexp(total, 0)
        upper = np.log(size) - total
        return jnp.stack([lower, upper])

    @compiled
    def draws(key: PRNGKey) -> tuple[PRNGKey, Array]:
        first, second = jax.random.split(key)
        return jax.random.split(first, count), repaired(prior).sample(second, (_INNER_DRAWS[-1],))

    keys, others = draws(key)
    for size in _INNER_DRAWS:
        each_bound = Mapped(terms, 64)(keys, others[:size])
        lower, upper = map(float, each_bound.mean(axis=0))
        error = float(each_bound[:, 0].std() / np.sqrt(count))
        if upper - lower < error:
            break
    is_tight = upper - lower < 0.02 + 0.05 * lower
    if is_tight:
        value, error = (lower + upper) / 2, error + (upper - lower) / 2
    else:
        value = error = np.nan
    return MutualInformation(value, error, "monte_carlo", (lower, upper))
