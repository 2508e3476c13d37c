"""Put a likelihood on a grid, as a table of probabilities."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from scipy.special import logsumexp, ndtr

from lpi.arrays import Array, Values
from lpi.distributions.charts import chart
from lpi.distributions.density import Density
from lpi.distributions.repair import log_prob
from lpi.distributions.structure import is_valid
from lpi.errors import InputError
from lpi.families.hyperparameters import Layout
from lpi.families.integration import Integrator, joint
from lpi.families.parameterised import Parameterised
from lpi.families.user_family import builder
from lpi.runtime.batching import Mapped, each

# From one value of the parameter to the distribution of the data.
Likelihood = Callable[[Array], Distribution]

_MOST_OUTPUTS = 20_000
_NEGLIGIBLE = 1e-13
_LEAST_OVERLAP = 0.6  # Bhattacharyya's coefficient of Normals two sds apart


class Channel(NamedTuple):
    inputs: np.ndarray
    outputs: np.ndarray
    table: np.ndarray
    log_density: np.ndarray


class InferenceProblem(NamedTuple):
    """The result of `inference_problem`. Its first two fields go to `rate_distortion`.

    Attributes:
        source: the prior predictive probability of each of `statistics`.
        distortion: the KL loss of one observation, for each statistic and each of `parameters`.
        statistics: the values of the statistic; quadrature nodes, if it is continuous.
        parameters: the grid of the parameter's values, ascending.
        prior_weights: the prior's mass on each of `parameters`, to compare with the optimum.

    Example:
        >>> import numpyro.distributions as dist
        >>> import lpi
        >>> posed = lpi.information.inference_problem(
        ...     dist.Beta(2.0, 2.0), lambda p: dist.Binomial(2, p), sample_size=2, points=41
        ... )
        >>> posed.statistics.tolist(), posed.source.round(2).tolist()
        ([0, 1, 2], [0.3, 0.4, 0.3])
    """

    source: np.ndarray
    distortion: np.ndarray
    statistics: np.ndarray
    parameters: np.ndarray
    prior_weights: np.ndarray


def model_of(likelihood: Likelihood) -> Likelihood:
    """The likelihood, checked to return a distribution."""
    build = builder(lambda theta: likelihood(theta), "likelihood", ["theta"])
    return lambda theta: build({"theta": theta})


def integrator_of(
    build: Callable[[Values], Distribution], fixed: Values | None = None
) -> Integrator | None:
    """For a distribution with no hyperparameters; None if it has over two dimensions."""
    family = Parameterised(lambda values: joint(build(values)), Layout([]), fixed)
    return None if family.inspect(chart) is None else Integrator(family)


def channel_of(likelihood: Likelihood, inputs: np.ndarray) -> Channel:
    """The outputs are the quadrature nodes of the inputs' equal mixture."""
    model = model_of(likelihood)
    valid = Mapped(lambda theta: is_valid(model(theta)), 1024)(inputs)
    inputs = inputs[valid]
    if not len(inputs):
        raise InputError("The likelihood is not valid anywhere on this support.")

    def log_densities(y: Array) -> jax.Array:
        values = each(lambda theta: log_prob(model(theta), y), jnp.asarray(inputs))
        return jnp.where(jnp.isnan(values), -jnp.inf, values)

    def mixture(_: Values) -> Density:
        example = model(inputs[len(inputs) // 2])
        return Density(
            lambda y: jax.nn.logsumexp(log_densities(y)), example.support, example.shape()
        )

    integrator = integrator_of(mixture)
    nodes = integrator.nodes({}, fineness=2, pieces=2) if integrator else None
    if nodes is None or len(nodes[0]) > _MOST_OUTPUTS:
        raise InputError(
            "The likelihood's outcomes cannot be put on a grid. Write it for one sufficient "
            "statistic, such as a sum or a mean, and narrow a range of thousands of its sds."
        )
    outputs, weights = nodes
    has_mass = weights > _NEGLIGIBLE
    outputs, weights = outputs[has_mass], weights[has_mass]
    log_density = Mapped(log_densities, 256)(outputs).T
    table = np.exp(log_density - logsumexp(log_density, axis=0)) * weights * len(inputs)
    if np.abs(table.sum(axis=1) - 1).max() > 1e-3:
        raise InputError(
            "The likelihood must be normalised, and its support must not move with the parameter."
        )
    return Channel(inputs, outputs, table / table.sum(axis=1, keepdims=True), log_density)


def inference_problem(
    prior: Distribution, likelihood: Likelihood, sample_size: float = 1, points: int = 401
) -> InferenceProblem:
    """The rate-distortion problem of describing a statistic by a parameter, under KL loss.

    At slope `sample_size` the posterior solves it, and the optimal weights are the prior's.

    Args:
        prior: a distribution of one parameter. It sets the source and the range of the grid.
        likelihood: a function from the parameter to the distribution of a sufficient statistic.
        sample_size: how many observations the statistic sums up. It divides the loss.
        points: the size of the grid for a continuous prior. A discrete one keeps its own values.

    Returns:
        An `InferenceProblem`: the source and the loss, and the grids that they are on.

    Raises:
        InputError: if the prior is improper or not of one parameter; if the likelihood is valid
            nowhere, is not normalised, has a support that moves with the parameter, or has
            outcomes that fit on no grid; or if `points` are so few that the data could tell
            neighbours apart.

    Example:
        >>> import numpyro.distributions as dist
        >>> import lpi
        >>> posed = lpi.information.inference_problem(
        ...     dist.Beta(2.0, 2.0), lambda p: dist.Binomial(2, p), sample_size=2, points=41
        ... )
        >>> found = lpi.information.rate_distortion(posed.source, posed.distortion, slope=2)
        >>> print(f"{found.weights @ posed.parameters:.2f}")  # the prior's mean
        0.50
    """
    if not sample_size > 0:
        raise InputError(f"sample_size is {sample_size}. It must be positive.")
    integrator = integrator_of(lambda _: prior)
    nodes = integrator.nodes({}, poles=True) if integrator and not prior.shape() else None
    if nodes is None:
        raise InputError("The prior must be a proper distribution of one parameter.")
    order = np.argsort(nodes[0])
    values, weights = nodes[0][order], nodes[1][order]
    if not prior.support.is_discrete:
        # Even steps in the normal score of the prior reach far into both tails.
        below = np.cumsum(weights) - weights / 2
        scores = np.linspace(-6.5, 6.5, points)
        values, weights = np.interp(ndtr(scores), below, values), np.exp(-(scores**2) / 2)
    channel = channel_of(likelihood, values)
    weights = weights[np.isin(values, channel.inputs)]
    weights /= weights.sum()
    overlaps = np.sqrt(channel.table[1:] * channel.table[:-1]).sum(axis=1)
    if not prior.support.is_discrete and weights[1:] @ overlaps < _LEAST_OVERLAP:
        raise InputError(
            f"{points} points are too few: the data could tell neighbours apart, so the rate would "
            "be that of the grid. Raise points."
        )
    loss = (_highest(model_of(likelihood), channel) - channel.log_density).T / sample_size
    return InferenceProblem(weights @ channel.table, loss, channel.outputs, channel.inputs, weights)


def _highest(model: Likelihood, channel: Channel) -> np.ndarray:
    """Each outcome's greatest log-likelihood over the grid's range, by golden section."""
    evaluate = Mapped(lambda row: log_prob(model(row[0]), row[1]), 1024)
    highest = channel.log_density.max(axis=0)
    if channel.inputs.dtype.kind != "f":  # nothing lies between integers
        return highest
    best, last = channel.log_density.argmax(axis=0), len(channel.inputs) - 1
    low = channel.inputs[np.maximum(best - 1, 0)]
    high = channel.inputs[np.minimum(best + 1, last)]
    for _ in range(30):
        left, right = low + 0.382 * (high - low), low + 0.618 * (high - low)
        at_left, at_right = (evaluate((theta, channel.outputs)) for theta in (left, right))
        rises = at_left < at_right
        low, high = np.where(rises, left, low), np.where(rises, high, right)
        highest = np.fmax(highest, np.fmax(at_left, at_right))
    return highest
