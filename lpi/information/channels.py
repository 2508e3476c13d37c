"""Put a likelihood on a grid, as a table of probabilities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp, ndtr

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

_MOST_OUTPUTS = 20_000
_NEGLIGIBLE = 1e-13
_LEAST_OVERLAP = 0.6  # Bhattacharyya's coefficient of Normals two sds apart


class Channel(NamedTuple):
    inputs: np.ndarray
    outputs: np.ndarray
    table: np.ndarray
    log_density: np.ndarray


class InferenceProblem(NamedTuple):
    """The first two fields are the arguments of `rate_distortion`.

    Attributes:
        source: the prior predictive probability of each of `statistics`.
        distortion: the KL loss of one observation, for each statistic and each of `parameters`.
        prior_weights: the prior's mass on each of `parameters`, to compare with the optimum.
    """

    source: np.ndarray
    distortion: np.ndarray
    statistics: np.ndarray
    parameters: np.ndarray
    prior_weights: np.ndarray


def model_of(likelihood: Any) -> Callable[[Any], Any]:
    """The likelihood, checked to return a distribution."""
    build = builder(lambda theta: likelihood(theta), "likelihood", ["theta"])
    return lambda theta: build({"theta": theta})


def integrator_of(build: Callable[[Any], Any], fixed: Any = None) -> Integrator | None:
    """For a distribution with no hyperparameters; None if it has over two dimensions."""
    family = Parameterised(lambda values: joint(build(values)), Layout([]), fixed)
    return None if family.inspect(chart) is None else Integrator(family)


def channel_of(likelihood: Any, inputs: np.ndarray) -> Channel:
    """The outputs are the quadrature nodes of the inputs' equal mixture."""
    model = model_of(likelihood)
    inputs = inputs[Mapped(lambda theta: is_valid(model(theta)), 1024)(inputs)]
    if not len(inputs):
        raise InputError("The likelihood is not valid anywhere on this support.")

    def log_densities(y: Any) -> Any:
        values = each(lambda theta: log_prob(model(theta), y), jnp.asarray(inputs))
        return jnp.where(jnp.isnan(values), -jnp.inf, values)

    def mixture(_: Any) -> Any:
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
    outputs, weights = (part[nodes[1] > _NEGLIGIBLE] for part in nodes)
    log_density = Mapped(log_densities, 256)(outputs).T
    table = np.exp(log_density - logsumexp(log_density, axis=0)) * weights * len(inputs)
    if np.abs(table.sum(axis=1) - 1).max() > 1e-3:
        raise InputError(
            "The likelihood must be normalised, and its support must not move with the parameter."
        )
    return Channel(inputs, outputs, table / table.sum(axis=1, keepdims=True), log_density)


def inference_problem(
    prior: Any, likelihood: Any, sample_size: float = 1, points: int = 401
) -> InferenceProblem:
    """The rate-distortion problem of describing a statistic by a parameter, under KL loss.

    At slope `sample_size` the posterior solves it, and the optimal weights are the prior's.

    Args:
        prior: of one parameter. It sets the source and the range of the grid of `points` values.
        likelihood: the distribution of a sufficient statistic of `sample_size` observations.
    """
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


def _highest(model: Callable[[Any], Any], channel: Channel) -> np.ndarray:
    """Each outcome's greatest log-likelihood over the grid's range, by golden section."""
    evaluate = Mapped(lambda row: log_prob(model(row[0]), row[1]), 1024)
    best = channel.log_density.argmax(axis=0)
    low, high = (channel.inputs[np.clip(best + i, 0, len(channel.inputs) - 1)] for i in (-1, 1))
    highest = channel.log_density.max(axis=0)
    for _ in range(30 if channel.inputs.dtype.kind == "f" else 0):
        left, right = low + 0.382 * (high - low), low + 0.618 * (high - low)
        at_left, at_right = (evaluate((theta, channel.outputs)) for theta in (left, right))
        low, high = (
            np.where(at_left < at_right, left, low),
            np.where(at_left < at_right, high, right),
        )
        highest = np.fmax(highest, np.fmax(at_left, at_right))
    return highest
