"""A trapezoid rule with its own error estimate, for one point inside jit, vmap and jacfwd.

The unconstrained axes are covered by `centre + factor @ warp(t)` on even steps of t. The nodes are
summed in a loop, so under `vmap` over points that share a rule every operation runs along the
points, and a likelihood is evaluated once for them all.

The rule's error is the integrand's Fourier coefficient at the frequency of the nodes. Summing every
fifth node apart gives the coefficients at 2/5 of that frequency, which are larger: by 2.5 for a
jump, 6 for a kink, and by orders of magnitude where the density is smooth. They are complex, so
unlike the gap to a rule with half the nodes they do not vanish by a chance of phase.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lpi.arrays import Array

PERIOD = 5
FARTHEST_REACH = 5.5  # 1e14 scales
_OFFSET = 0.137  # of a step, so that no node stands on a centre of symmetry
_BEYOND_THE_EDGE = 1e3  # a bound on what lies past the outermost nodes, in units of their share
_SEARCH_NODES, _SEARCH_REACH, _MOST_MOVES = 33, 4.0, 40
_MOST_PEAKS = 16

# From unconstrained coordinates to the log density there, and each feature.
Integrand = Callable[[Array], tuple[Array, Sequence[Array]]]


class Frame(NamedTuple):
    centre: Array  # (axis,)
    factor: Array  # (axis, axis), lower triangular


class Lattice(NamedTuple):
    frame: Frame
    reach: Array | float  # of t, to either side
    rounds: Array | int  # each axis has `PERIOD` times this many nodes


class Sums(NamedTuple):
    log_mass: Array
    mean: Array
    covariance: Array
    # Both are relative, and the largest over the mass and each feature's two moments.
    step_error: Array
    edge_error: Array


def spacing(lattice: Lattice, place: Array) -> Array:
    """The vectors from a node near `place` to its neighbours, as columns."""
    centre, factor = lattice.frame
    offset = jax.scipy.linalg.solve_triangular(factor, place - centre, lower=True)
    t = jnp.arcsinh(4 * jnp.arcsinh(offset / 8))
    return factor * _warp(t)[1] * 2 * lattice.reach / (PERIOD * lattice.rounds)


def integrate(integrand: Integrand, lattice: Lattice) -> Sums:
    """NaN and overflow of the density count as no mass, and show as a jump where that matters."""
    (centre, factor), reach, rounds = lattice
    dimension, size = len(centre), PERIOD * rounds
    step = 2 * reach / size

    def node(index: Array) -> tuple[Array, Sequence[Array]]:
        offset, slope = _warp((index - (size - 1) / 2 + _OFFSET) * step)
        place = centre + jnp.sum(factor * offset, axis=1)
        place, log_weight = jax.lax.optimization_barrier((place, jnp.log(slope).sum()))
        log_density, features = integrand(place)
        return log_density + log_weight, features

    # Sums are taken about the middle node, against overflow and cancellation.
    level, origin = jax.lax.stop_gradient(node(jnp.full(dimension, size // 2)))
    origin = [jnp.where(jnp.isfinite(x), x, 0.0) for x in origin]
    pairs = list(itertools.combinations_with_replacement(range(len(origin)), 2))

    def add(index: Array, totals: list[Array]) -> list[Array]:
        log_mass, features = node(index)
        alive = (log_mass - level > -700) & (log_mass < np.inf)
        weight = jnp.where(alive, jnp.exp(log_mass - level), 0.0)
        moved = [jnp.where(alive, x - x0, 0.0) for x, x0 in zip(features, origin, strict=True)]
        weight, moved = jax.lax.optimization_barrier((weight, moved))
        terms = [weight, *(weight * x for x in moved)]
        terms += [weight * moved[i] * moved[j] for i, j in pairs]
        return [total + term for total, term in zip(totals, terms, strict=True)]

    def sum_class(which: Array) -> list[Array]:
        count, index = _nodes_of_class(which, rounds, dimension)
        zeros = [jnp.zeros(())] * (1 + len(origin) + len(pairs))
        return jax.lax.fori_loop(0, count, lambda i, totals: add(index(i), totals), zeros)

    by_class = jnp.stack(jax.lax.map(sum_class, np.arange(PERIOD**dimension + 1)))
    found = _finish(by_class, jnp.array(origin), pairs, dimension)
    log_cell = dimension * jnp.log(step) + jnp.log(jnp.diagonal(factor)).sum()
    # A log density so large that it swallows the weights would pass for a flat one.
    step_error = found.step_error + 1e-15 * jnp.abs(level)
    return found._replace(log_mass=found.log_mass + level + log_cell, step_error=step_error)


def hides_a_mode(log_density: Callable[[Array], Array], lattice: Lattice) -> Array:
    """Whether a peak that the nodes do not resolve, once climbed, is high enough to matter."""
    (centre, factor), dimension = lattice.frame, len(lattice.frame.centre)
    line, step = np.linspace(-1, 1, PERIOD * int(lattice.rounds), retstep=True)
    nodes = jnp.stack(jnp.meshgrid(*[line] * dimension, indexing="ij"), axis=-1)

    def level(node: Array) -> Array:
        found = log_density(centre + factor @ _warp(lattice.reach * node)[0])
        return jnp.where(jnp.isfinite(found), found, -jnp.inf)

    def shifted(table: Array, move: Sequence[int]) -> Array:
        return table[tuple(slice(1 + by, len(line) - 1 + by) for by in move)]

    levels = jax.lax.map(level, nodes.reshape(-1, dimension), batch_size=len(line))
    levels, still = levels.reshape(nodes.shape[:-1]), [0] * dimension
    moves = itertools.product([-1, 0, 1], repeat=dimension)
    middle, around = shifted(levels, still), jnp.stack([shifted(levels, m) for m in moves])
    drop = middle - around.min(axis=0)
    is_peak = (middle >= around.max(axis=0)) & (drop > 1) & (drop < np.inf)
    heights, peaks = jax.lax.top_k(jnp.where(is_peak, middle, -jnp.inf).ravel(), _MOST_PEAKS)
    stencil = step * np.array(list(itertools.product([-1, -0.5, 0, 0.5, 1], repeat=dimension)))

    def closer(node: Array, zoom: Array) -> tuple[Array, Array]:
        found = jax.vmap(level)(node + zoom * stencil)
        return node + zoom * jnp.asarray(stencil)[found.argmax()], found.max()

    starts = shifted(nodes, still).reshape(-1, dimension)[peaks]
    tops = jax.vmap(lambda node: jax.lax.scan(closer, node, 0.5 ** jnp.arange(30))[1][-1])(starts)
    return jnp.any(jnp.isfinite(heights) & (tops > levels.max() - 40))


def _warp(t: Array) -> tuple[Array, Array]:
    """Nearly even through the bulk and doubly exponential in the tails; and its slope."""
    inner = jnp.sinh(t) / 4
    return 8 * jnp.sinh(inner), 2 * jnp.cosh(inner) * jnp.cosh(t)


def _nodes_of_class(
    which: Array, rounds: Array | int, dimension: int
) -> tuple[Array, Callable[[Array], Array]]:
    """How many, and each one's index. Classes are the remainders; one more holds the edges."""
    is_edge, size = which == PERIOD**dimension, PERIOD * rounds

    def index(i: Array) -> Array:
        end = i % 2 * (size - 1)
        if dimension == 1:
            return jnp.where(is_edge, end, PERIOD * i + which)[None]
        inner = PERIOD * jnp.stack(jnp.divmod(i, rounds)) + jnp.stack(jnp.divmod(which, PERIOD))
        edge = jnp.where(i // 2 % 2 == np.arange(2), end, i // 4)
        return jnp.where(is_edge, edge, inner)

    return jnp.where(is_edge, 2 * dimension * size ** (dimension - 1), rounds**dimension), index


def _finish(by_class: Array, origin: Array, pairs: list[tuple[int, int]], dimension: int) -> Sums:
    """From sums shaped (term, class): of 1, of each feature, and of each of their products."""
    count = len(origin)
    position = np.zeros((count, count), int)
    for index, (i, j) in enumerate(pairs):
        position[i, j] = position[j, i] = 1 + count + index
    mass = by_class[0, :-1].sum()
    shares = by_class / mass
    whole = shares[:, :-1].sum(axis=1)
    mean = whole[1 : 1 + count]
    covariance = whole[position] - mean[:, None] * mean
    variance = (jnp.abs(jnp.diagonal(covariance)) + 1e-12 * (origin + mean) ** 2 + 1e-290)[:, None]
    first = shares[1 : 1 + count] - mean[:, None] * shares[0]
    second = shares[position.diagonal()] - mean[:, None] * (shares[1 : 1 + count] + first)
    relative = jnp.concatenate([shares[:1], first / jnp.sqrt(variance), second / variance])
    real, imaginary = (relative[:, :-1] @ part for part in _waves(dimension))
    cancelled = 1e-14 * jnp.sum(mean**2 / variance[:, 0])
    # A sum of squares keeps a NaN, which XLA's maximum may drop.
    step_error = jnp.sqrt(jnp.max(real**2 + imaginary**2)) + cancelled + 0 * jnp.sum(relative**2)
    edge_error = _BEYOND_THE_EDGE * jnp.abs(relative[:, -1]).max()
    return Sums(jnp.log(mass), origin + mean, covariance, step_error, edge_error)


def _waves(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Cosines and sines shaped (class, wave), of the fastest waves that the classes resolve."""
    classes = np.array(list(np.ndindex((PERIOD,) * dimension)))
    waves = [w for w in (classes - PERIOD // 2).tolist() if w > [0] * dimension]
    fastest = np.array([wave for wave in waves if max(map(abs, wave)) == PERIOD // 2])
    angles = 2 * np.pi * classes @ fastest.T / PERIOD
    return np.cos(angles), np.sin(angles)


def locate(log_density: Callable[[Array], Array], dimension: int) -> Frame:
    """A frame around the mass, sheared along a ridge; NaN where no node has any."""
    line = np.linspace(-_SEARCH_REACH, _SEARCH_REACH, _SEARCH_NODES)
    t = np.array(list(itertools.product(line, repeat=dimension)))
    offsets = np.sinh(np.sinh(t))
    log_weights = np.log(np.cosh(np.sinh(t)) * np.cosh(t)).sum(axis=1)

    def move(state: tuple[Frame, jax.Array, int]) -> tuple[Frame, jax.Array, int]:
        (centre, factor), _, count = state
        places = centre + jnp.sum(offsets[:, None] * factor, axis=-1)
        log_mass = jax.vmap(log_density)(places) + log_weights
        weights = jax.nn.softmax(jnp.where(jnp.isfinite(log_mass), log_mass, -jnp.inf))
        shift, stretch = _fitted(offsets, weights)
        change = jnp.abs(shift).max() + jnp.abs(stretch - np.eye(dimension)).max()
        return Frame(centre + factor @ shift, factor @ stretch), jnp.greater(change, 0.2), count + 1

    start = Frame(jnp.zeros(dimension), jnp.eye(dimension)), jnp.array(True), 0
    return jax.lax.while_loop(lambda state: state[1] & (state[2] < _MOST_MOVES), move, start)[0]


def _fitted(offsets: np.ndarray, weights: Array) -> Frame:
    """The frame of weighted nodes, in the units of the present one. It needs no moments."""

    def middle_and_width(values: Array) -> tuple[Array, Array]:
        t = jnp.arcsinh(jnp.arcsinh(values))
        mean = weights @ t
        spread = jnp.clip(jnp.sqrt(weights @ (t - mean) ** 2), 2 * _SEARCH_REACH / _SEARCH_NODES, 2)
        lower, middle, upper = jnp.sinh(jnp.sinh(mean + spread * np.array([-1, 0, 1])))
        return middle, (upper - lower) / 2

    middle, width = middle_and_width(offsets[:, 0])
    if offsets.shape[1] == 1:
        return Frame(middle[None], width[None, None])
    along = (offsets[:, 0] - middle) / width
    across = offsets[:, 1] - middle_and_width(offsets[:, 1])[0]
    near = weights / (1 + (along**2 + (across / (1 + width)) ** 2) / 25) ** 2
    shear = near @ (along * across) / (near @ along**2 + 0.05)
    other, breadth = middle_and_width(offsets[:, 1] - shear * along)
    return Frame(jnp.stack([middle, other]), jnp.array([[width, 0.0], [shear, breadth]]))
