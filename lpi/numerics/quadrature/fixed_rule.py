"""Quadrature with a fixed number of nodes, for use inside jit, vmap and NUTS.

Each axis is made unconstrained, then covered by `centre + scale * sinh(sinh(t))` on even steps
of t. Moving the centre and the scale finds the mass. It suits smooth densities with one mode;
`lpi.numerics.quadrature.adaptive` is the adaptive rule for the rest.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lpi.arrays import Array

_REACH = 4.0
_MOST_MOVES = 20

LogDensity = Callable[[Array], Array]  # of one row of coordinates


class Frame(NamedTuple):
    bounds: Array  # (axis, 2)
    centre: Array
    scale: Array


class Rule(NamedTuple):
    x: Array  # (node, axis)
    log_weights: Array  # -inf for a node that does not count
    edges: Array  # (axis, size + 1): of the cells around the nodes
    offsets: Array  # (node, axis): the distance from the centre, in scales

    def alive(self, log_mass: Array) -> tuple[jax.Array, jax.Array]:
        """Nodes without mass are moved to one that has some, where derivatives are finite."""
        alive = log_mass > log_mass.max() - 80
        nodes = jnp.where(alive[:, None], self.x, self.x[jnp.argmax(log_mass)])
        return nodes, jnp.where(alive, self.log_weights, -jnp.inf)


class Grid(NamedTuple):
    """The parts of a rule that never depend on a traced value."""

    size: int  # nodes per axis; odd
    discrete: bool

    def steps(self, dimension: int) -> np.ndarray:
        t = np.linspace(-_REACH, _REACH, self.size)
        mesh = np.meshgrid(*[t] * dimension, indexing="ij")
        return np.stack(mesh, axis=-1).reshape(-1, dimension)

    def rule(self, frame: Frame) -> Rule:
        frame = jax.lax.stop_gradient(frame)
        dimension = len(frame.centre)
        axes = [
            self._axis(frame.bounds[i], frame.centre[i], frame.scale[i]) for i in range(dimension)
        ]
        nodes, log_weights, edges = zip(*axes, strict=True)
        x = _product(nodes)
        offsets: Array
        if self.discrete:
            offsets = (x - frame.centre) / frame.scale
        else:
            offsets = _warp(self.steps(dimension))
        return Rule(x, _product(log_weights).sum(axis=1), jnp.stack(edges), offsets)

    def weigh(self, log_density: LogDensity, rule: Rule) -> jax.Array:
        """The log mass at each node. NaN and overflow count as none."""
        values = jax.vmap(log_density)(rule.x) + rule.log_weights
        return jnp.where(jnp.isfinite(values), values, -jnp.inf)

    def recentre(self, frame: Frame, rule: Rule, log_mass: Array) -> Frame:
        weights, t = jax.nn.softmax(log_mass), jnp.arcsinh(jnp.arcsinh(rule.offsets))
        mean = weights @ t
        spread = jnp.clip(jnp.sqrt(weights @ (t - mean) ** 2), 2 * _REACH / self.size, 1.5)
        scale = frame.scale * (_warp(mean + spread) - _warp(mean - spread)) / 2
        moved = Frame(
            frame.bounds,
            frame.centre + frame.scale * _warp(mean),
            jnp.maximum(scale, self.discrete),
        )
        return jax.tree.map(
            lambda new, old: jnp.where(jnp.isfinite(mean).all(), new, old), moved, frame
        )

    def locate(
        self, log_density: LogDensity, bounds: Array | Sequence[tuple[float, float]]
    ) -> Frame:
        """A frame around the mass. It carries no derivative; `log_density` must not either."""
        rough = self._replace(size=max(33, self.size // 16 + 1))

        def move(state: tuple[Frame, jax.Array, int]) -> tuple[Frame, jax.Array, int]:
            frame, _, count = state
            rule = rough.rule(frame)
            moved = rough.recentre(frame, rule, rough.weigh(log_density, rule))
            shift = jnp.abs(moved.centre - frame.centre) / frame.scale
            stretch = jnp.abs(jnp.log(moved.scale / frame.scale))
            return moved, jnp.any(shift + stretch > 0.3), count + 1

        def unfinished(state: tuple[Frame, jax.Array, int]) -> jax.Array:
            _, has_moved, count = state
            return has_moved & (count < _MOST_MOVES)

        frame, _, _ = jax.lax.while_loop(
            unfinished, move, (first_frame(bounds), jnp.array(True), 0)
        )
        return frame

    def error(self, log_density: LogDensity, frame: Frame, log_mass: Array) -> jax.Array:
        """Relative, in the mass: the change from half the nodes, and the share where they end."""
        total, dimension = jax.nn.logsumexp(log_mass), len(frame.centre)
        shares = jnp.exp(log_mass - total).reshape((self.size,) * dimension)
        if self.discrete:
            half = self._replace(size=self.size // 2 + 1)
            error = jnp.abs(jax.nn.logsumexp(half.weigh(log_density, half.rule(frame))) - total)
        else:
            every_other = (slice(None, None, 2),) * dimension
            error = jnp.abs(2**dimension * shares[every_other].sum() - 1)
        for axis, bounds in enumerate(frame.bounds):
            margin = shares.sum(axis=tuple(i for i in range(shares.ndim) if i != axis))
            ends = jnp.stack([line[jnp.argmax(line > 0)] for line in (margin, margin[::-1])])
            error += jnp.sum(jnp.where(self.discrete & jnp.isfinite(bounds), 0, ends))
            if self.discrete:  # few enough values were all summed
                error = jnp.where(jnp.all(jnp.diff(frame.bounds) < self.size), 0 * total, error)
        return error

    def _axis(
        self, bounds: Array, centre: Array, scale: Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        t, step = np.linspace(-_REACH, _REACH, self.size, retstep=True)
        lower, upper = bounds
        if self.discrete:
            edges = self._integer_edges(lower, upper, centre, scale)
            x = jnp.clip(jnp.floor((edges[:-1] + edges[1:] - 1) / 2), lower, upper)
            return x, jnp.log(jnp.diff(edges)), edges
        between = centre + scale * _warp(np.append(t, t[-1] + step) - step / 2)
        x, log_jacobian = constrain(centre + scale * _warp(t), lower, upper)
        log_weights = log_jacobian + jnp.log(scale * step * np.cosh(np.sinh(t)) * np.cosh(t))
        limit = jnp.finfo(x.dtype).max ** 0.25
        inside = (x - lower > 1 / limit) & (upper - x > 1 / limit) & (jnp.abs(x) < limit)
        safe = jnp.where(inside, x, constrain(centre, lower, upper)[0])
        return safe, jnp.where(inside, log_weights, -jnp.inf), constrain(between, lower, upper)[0]

    def _integer_edges(
        self, lower: Array | float, upper: Array | float, centre: Array, scale: Array
    ) -> jax.Array:
        """Single integers, then groups of odd sizes, which have an integer in their middle.

        They spread from the centre, or from the lower bound if the mass reaches it.
        """
        index, is_low = np.arange(self.size + 1), centre - lower < 3 * scale
        steps = jnp.where(is_low, index, index - self.size / 2)
        u = index / self.size
        from_low = jnp.expm1(u * jnp.log(100 * scale) + 20 * u**30)  # the last few are for a tail
        reach = jnp.where(is_low, from_low, scale * _warp(_REACH * np.abs(2 * u - 1)))
        extra = 2 * jnp.sign(steps) * jnp.floor(jnp.maximum(reach - jnp.abs(steps), 0) / 2)
        edges = jnp.ceil(jnp.where(is_low, lower, centre) + steps) + extra
        all_fit = upper - lower < self.size
        return jnp.clip(jnp.where(all_fit, lower + index, edges), lower, upper + 1)


def first_frame(bounds: Array | Sequence[tuple[float, float]]) -> Frame:
    bounds = jax.lax.stop_gradient(jnp.asarray(bounds, float))
    return Frame(bounds, jnp.zeros(len(bounds)), jnp.ones(len(bounds)))


def constrain(u: Array, lower: Array | float, upper: Array | float) -> tuple[jax.Array, jax.Array]:
    """A value between the bounds, either of which may be infinite, and the log Jacobian."""
    has_lower, has_upper = jnp.isfinite(lower), jnp.isfinite(upper)
    lower, upper = jnp.where(has_lower, lower, 0.0), jnp.where(has_upper, upper, 1.0)
    cases = [has_lower & has_upper, has_lower, has_upper]
    middle = lower + (upper - lower) * jax.nn.sigmoid(u)
    x = jnp.select(cases, [middle, lower + jnp.exp(u), upper - jnp.exp(-u)], u)
    within = jnp.log(jnp.abs(upper - lower)) + jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)
    return x, jnp.select(cases, [within, u, -u], 0 * u)


def _product(axes: Sequence[Array]) -> jax.Array:
    """A row for each way to take one entry from every axis."""
    return jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def _warp(t: Array) -> Array:
    xp = np if isinstance(t, np.ndarray) else jnp
    return xp.sinh(xp.sinh(t))
