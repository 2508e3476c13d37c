"""A family's Fisher information at one point, as a pure function for jit, vmap and jacfwd."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from lpi.arrays import Array, Values
from lpi.errors import InputError
from lpi.families.elementwise import ElementwiseIntegrator, tabulate
from lpi.families.family import Family
from lpi.families.integration import Integrator
from lpi.families.shared_nodes import MOST_ROUNDS, Integrand, error_of, frame_at, sums_at
from lpi.numerics.quadrature import lattice
from lpi.numerics.quadrature.adaptive import ACCEPTED_ERROR
from lpi.numerics.quadrature.fixed_rule import Grid
from lpi.runtime.compiling import compiled

_WINDOW = {1: 4096, 2: 256}  # integers along each axis
_SPIKE = 0.05  # of log density, above both neighbours. A peak that the nodes resolve is far lower

# The matrix, and whether it can be relied on.
Information = tuple[Array, Array]


class TracedFisher:
    """Made outside any trace. It takes the route that served at the base."""

    def __init__(self, family: Family) -> None:
        self.family, self._method, self._is_trusted = family, family.fisher.method, True
        if self._method == "monte_carlo" and not family.simulator.has_sampler:
            raise InputError(
                f"The {family.role} is known only by its draws, which lpi.local cannot follow. "
                "Use lpi.sweep, or give the Density its own sample=."
            )
        if self._method == "quadrature":
            # Where the adaptive rule finds mass that fixed nodes miss, they are not to be trusted.
            matrix, is_claimed = compiled(self)(family.layout.values)
            sizes = np.sqrt(np.diagonal(family.fisher.matrix))
            allowed = 10 * ACCEPTED_ERROR * np.outer(sizes, sizes) + 1e-20
            agrees = np.all(np.abs(matrix - family.fisher.matrix) <= allowed)
            self._is_trusted = bool(agrees or not is_claimed)

    def __call__(self, point: Values) -> Information:
        family, integrator = self.family, self.family.integrator
        is_sound: Array = jnp.array(True)
        matrix: Array
        if self._method == "kl":
            matrix = family.closed_fisher(point)
        elif self._method == "monte_carlo":
            matrix = _simulated(family, point)
        elif isinstance(integrator, ElementwiseIntegrator):
            matrix, is_sound = _by_element(integrator, point)
        else:
            assert integrator is not None
            matrix, is_sound = _integrated(integrator, point)
        is_sound &= family.is_valid(point) & jnp.isfinite(matrix).all()
        return matrix, is_sound & self._is_trusted


def _simulated(family: Family, point: Values) -> Array:
    """The draws stand still, and their equal weights carry the derivative."""
    draws = family.simulator.draws(jax.lax.stop_gradient(point))
    log_density, scores = jax.vmap(partial(family.score, family.log_prob, point))(draws)
    weights = jax.nn.softmax(log_density - jax.lax.stop_gradient(log_density))
    scores -= weights @ scores
    return (scores.T * weights) @ scores * len(draws) / (len(draws) - 1)


def _by_element(integrator: ElementwiseIntegrator, point: Values) -> Information:
    rows, counts, _ = tabulate(integrator.family.at(point))
    each, is_sound = jax.vmap(lambda row: _integrated(integrator.element, {"row": row}))(rows)
    jacobian = integrator.row_jacobian((np.zeros(()), point))
    moving = jacobian[:, integrator.moving]
    each = jnp.where(counts[:, None, None] > 0, counts[:, None, None] * each, 0)
    stays_still = jnp.all(jacobian[:, ~integrator.moving] == 0)
    matrix = jnp.einsum("eci,ecd,edj->ij", moving, each, moving)
    return matrix, jnp.all(is_sound | (counts == 0)) & stays_still


def _integrated(integrator: Integrator, point: Values) -> Information:
    matrix, error = (_enumerated if integrator.discrete else _on_a_lattice)(integrator, point)
    return integrator.count * matrix, error < ACCEPTED_ERROR


def _on_a_lattice(integrator: Integrator, point: Values) -> tuple[Array, Array]:
    """The covariance of the score and its error, on the finest lattice that a sweep would use."""
    still, dimension = jax.lax.stop_gradient(point), integrator.dimension
    integrand = partial(integrator.unconstrained, integrator.score)
    frame = frame_at(integrand, still, dimension)
    rule = lattice.Lattice(frame, lattice.FARTHEST_REACH, MOST_ROUNDS[dimension])
    found = sums_at(integrand, point, rule)
    hides = _hides_a_spike(integrand, still, rule, *integrator.lay_out(still), found.log_mass)
    hides |= lattice.hides_a_mode(lambda place: integrand(still, place)[0], rule)
    return found.covariance, jnp.where(hides, np.inf, error_of(found, integrator.normalised))


def _hides_a_spike(
    integrand: Integrand,
    point: Values,
    rule: lattice.Lattice,
    bounds: Array,
    hints: Array,
    log_mass: Array,
) -> Array:
    """At one of the places where the adaptive rule would look for one."""
    lower, upper = bounds[:, :1], bounds[:, 1:]
    gaps = (
        jnp.where(jnp.isfinite(end), jnp.log(side * (hints - end)), 0.0)
        for end, side in ((lower, 1), (upper, -1))
    )
    lines = jnp.where(jnp.isinf(lower) & jnp.isinf(upper), hints, jnp.subtract(*gaps))
    lines = jnp.hstack([lines, rule.frame.centre[:, None]])
    chosen = np.array(list(itertools.product(range(lines.shape[1]), repeat=len(lines))))

    def stands_out(place: Array) -> Array:
        steps = lattice.spacing(rule, place)
        around = place + jnp.vstack([jnp.zeros_like(place), steps.T, -steps.T])
        levels = jax.vmap(lambda at: integrand(point, at)[0])(around)
        matters = levels[0] + jnp.log(jnp.diagonal(steps)).sum() > log_mass - 25
        return matters & jnp.any(levels[0] - levels[1:].reshape(2, -1).max(axis=0) > _SPIKE)

    return jnp.any(jax.vmap(stands_out)(lines[np.arange(len(lines)), chosen]))


def _enumerated(integrator: Integrator, point: Values) -> tuple[Array, Array]:
    """Over a window of integers around the mass. The error bounds what lies outside it."""
    still, size = jax.lax.stop_gradient(point), _WINDOW[integrator.dimension]
    bounds = integrator.lay_out(still)[0]
    lower, upper = bounds.T
    node = partial(integrator.at_node, integrator.score)
    centre = Grid(513, True).locate(lambda x: node(still, x)[0], bounds).centre
    start = jnp.maximum(jnp.minimum(jnp.round(centre) - size // 2, upper - size + 1), lower)
    index = np.array(list(np.ndindex((size,) * integrator.dimension)))
    x = start + index

    def mass_at(values: Values, places: Array) -> tuple[Array, Array]:
        return jax.vmap(partial(node, values))(places)

    log_mass = mass_at(still, jnp.minimum(x, upper))[0]
    log_mass = jnp.where(jnp.all(x <= upper, axis=1) & jnp.isfinite(log_mass), log_mass, -np.inf)
    # Nodes without mass are moved to one that has some, where derivatives are finite.
    alive = log_mass > log_mass.max() - 200
    log_mass, scores = mass_at(point, jnp.where(alive[:, None], x, x[jnp.argmax(log_mass)]))
    log_mass = jnp.where(alive, log_mass, -np.inf)
    weights = jax.nn.softmax(log_mass)
    scores -= weights @ scores
    covariance = (scores.T * weights) @ scores
    is_edge = (((index == 0) & (x > lower)) | ((index == size - 1) & (x < upper))).any(axis=1)
    shares = weights * (1 + jnp.sum(scores**2 / (jnp.diagonal(covariance) + 1e-290), axis=1))
    missed = integrator.normalised * jnp.abs(jax.nn.logsumexp(log_mass))
    return covariance, 10 * size * jnp.sum(shares * is_edge) + missed
