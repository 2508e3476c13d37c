"""A likelihood's Fisher information and entropy at one parameter value, inside a trace."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution

from lpi.arrays import Array
from lpi.distributions.charts import chart
from lpi.distributions.repair import log_prob
from lpi.distributions.structure import blend, edges, is_built_in, peel
from lpi.errors import InputError
from lpi.families import closed_form
from lpi.families.elementwise import Table, tabulate
from lpi.information.channels import Likelihood
from lpi.numerics.quadrature.fixed_rule import Grid

_NODES = {1: 257, 2: 65}
_COUNT_NODES = {1: 513, 2: 65}  # far integers are grouped, which converges more slowly


def fisher(likelihood: Likelihood, theta: Array) -> jax.Array:
    flat = jnp.ravel(jnp.asarray(theta, float))

    def member(vector: Array) -> Distribution:
        return checked(likelihood(vector.reshape(jnp.shape(theta))))

    if closed_form.terms(member(flat)) is not None:
        return closed_form.fisher(member, flat)
    rows, counts, build = _elements(member, flat)
    jacobians = jax.jacfwd(lambda vector: _elements(member, vector).rows)(flat)

    def one(row: Array, jacobian: Array) -> jax.Array:
        weights, log_density = _outcomes(build, row)
        scores = jax.jacfwd(lambda step: log_density(row + jacobian @ step))(0 * flat)
        scores -= weights @ scores
        return (scores.T * weights) @ scores

    return jnp.tensordot(counts, jax.vmap(one)(rows, jacobians), 1)


def support_moves(likelihood: Likelihood, theta: Array) -> jax.Array:
    """If so, the score does not have mean zero, and there is no Fisher information."""
    return jnp.any(jax.grad(lambda t: blend(edges(checked(likelihood(t)))))(theta) != 0)


def entropy(likelihood: Likelihood, theta: Array) -> Array:
    whole = checked(likelihood(theta))
    if is_built_in(whole):
        try:
            return jnp.sum(whole.entropy())
        except NotImplementedError:
            pass
    rows, counts, build = _elements(
        lambda vector: likelihood(vector.reshape(jnp.shape(theta))), jnp.ravel(theta)
    )

    def one(row: Array) -> jax.Array:
        weights, log_density = _outcomes(build, row)
        return jax.nn.logsumexp(log_density(row, weighted=True)) - weights @ log_density(row)

    return counts @ jax.vmap(one)(rows)


def checked(distribution: object) -> Distribution:
    if not isinstance(distribution, Distribution):
        raise InputError(
            "The likelihood must map the parameter to a distribution, such as "
            "lambda p: dist.Binomial(10, p)."
        )
    return distribution


def _elements(member: Callable[[Array], Distribution], vector: Array) -> Table:
    """Each distinct element's numbers. A single element's are the parameter itself."""
    core, shape, mask = peel(member(vector))
    if math.prod(core.batch_shape) > 1 or mask is not True:
        return tabulate(member(vector))
    return Table(
        vector[None], jnp.array([1.0 * math.prod(shape)]), lambda row: peel(member(row)).core
    )


def _outcomes(
    build: Callable[[Array], Distribution], row: Array
) -> tuple[jax.Array, Callable[..., jax.Array]]:
    """Weights over nodes that stand for one element, and the log density at those nodes."""
    still = build(jax.lax.stop_gradient(row))
    box = chart(still)
    if box is None:
        raise InputError("Each observation must have at most two dimensions, or a closed-form KL.")
    discrete = bool(still.support.is_discrete)
    sizes = _COUNT_NODES if discrete else _NODES
    grid = Grid(sizes[len(box.bounds)], discrete)

    def at(element: Distribution, x: Array) -> jax.Array:
        value, log_jacobian = box.place(x)
        return log_prob(element, value) + log_jacobian

    frame = grid.locate(lambda x: at(still, x), box.bounds)
    rule = grid.rule(frame)
    log_mass = grid.weigh(lambda x: at(still, x), rule)
    safe, log_weights = rule.alive(log_mass)

    def log_density(moved: Array, weighted: bool = False) -> jax.Array:
        values = jax.vmap(lambda x: at(build(moved), x))(safe)
        return values + log_weights if weighted else values

    converged = grid.error(lambda x: at(still, x), frame, log_mass) < 1e-3
    return jnp.where(
        converged, jax.nn.softmax(log_density(row, weighted=True)), jnp.nan
    ), log_density
