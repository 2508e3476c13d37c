"""A prior known by its unnormalised density, which quadrature normalises and samples."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from lpi.distributions.structure import constraint_bounds, element_constraint
from lpi.errors import InputError
from lpi.numerics.quadrature.fixed_rule import Frame, Grid
from lpi.priors.solving import is_traced, solve
from lpi.priors.supports import Box

_NODES = {1: 2049, 2: 193}


class Space(NamedTuple):
    """A support of one or two dimensions. It is hashable, so that solvers compile once for it."""

    bounds: tuple[tuple[float, float], ...]
    shape: tuple[int, ...]
    discrete: bool

    @classmethod
    def of(cls, support: Any, shape: tuple[int, ...] = ()) -> "Space":
        """`support` may be a pair of constraints, one for each axis."""
        each = list(support) if isinstance(support, list | tuple) else [support]
        if not all(
            isinstance(c, constraints.Constraint) and not element_constraint(c).event_dim
            for c in each
        ):
            raise InputError(
                "support must be an interval, such as constraints.positive, interval(0, 1) or "
                f"integer_interval(1, 6), or a pair of intervals; not {support!r}."
            )
        ends = np.concatenate(
            [np.stack(np.broadcast_arrays(*constraint_bounds(c)), -1).reshape(-1, 2) for c in each]
        )
        if len(ends) > 1 or each[0].event_dim:
            shape = shape or (2,)
        if math.prod(shape) > 2 or len(ends) > 2 or len({c.is_discrete for c in each}) > 1:
            raise InputError("These priors have one or two dimensions, both real or both integer.")
        ends = np.broadcast_to(ends, (math.prod(shape), 2)).astype(float)
        return cls(tuple(map(tuple, ends.tolist())), shape, bool(each[0].is_discrete))

    @property
    def grid(self) -> Grid:
        return Grid(_NODES[len(self.bounds)], self.discrete)

    @property
    def constraint(self) -> Any:
        lower, upper = (np.reshape(end, self.shape)[()] for end in np.transpose(self.bounds))
        if self.discrete:
            found = constraints.integer_interval(lower, upper)
        elif len(set(map(tuple, np.isfinite(self.bounds)))) > 1:
            return Box(self.bounds)
        elif np.isfinite(upper).all():
            found = (
                constraints.interval(lower, upper)
                if np.isfinite(lower).all()
                else constraints.less_than(upper)
            )
        else:
            found = (
                constraints.greater_than(lower) if np.isfinite(lower).all() else constraints.real
            )
        return constraints.independent(found, 1) if self.shape else found

    def value(self, x: Any) -> Any:
        return x.reshape(self.shape).astype(int if self.discrete else float)


class Normalised(NamedTuple):
    log_normaliser: Any  # NaN where the density does not integrate, or the rule did not converge
    frame: Frame
    is_undefined: Any  # whether the kernel fails close to the frame's centre


def normalise(
    space: Space, log_kernel: Callable[[Any], Any], frame: Frame | None = None, moves: bool = True
) -> Normalised:
    """`moves` says whether the kernel has inputs, in which a derivative may be wanted."""

    def log_density(x: Any) -> Any:
        return log_kernel(space.value(x))

    def still(x: Any) -> Any:
        return jax.lax.stop_gradient(log_density(x))

    grid = space.grid
    frame = grid.locate(still, space.bounds) if frame is None else frame
    rule = grid.rule(frame)
    log_mass = grid.weigh(still, rule)
    total = jax.nn.logsumexp(log_mass)
    if moves:
        nodes, log_weights = rule.alive(log_mass)
        total = jax.nn.logsumexp(jax.vmap(log_density)(nodes) + log_weights)
    tolerance = 1e-5 if total.dtype == np.float64 and not space.discrete else 1e-3
    total = jnp.where(grid.error(still, frame, log_mass) < tolerance, total, jnp.nan)
    is_near = jnp.abs(rule.offsets).max(axis=1) < 3
    is_moderate = (jnp.abs(frame.centre + frame.scale * rule.offsets) < 8).all(axis=1)
    fails = jnp.isneginf(log_mass) & jnp.isfinite(rule.log_weights)
    return Normalised(total, frame, jnp.any(fails & is_near & is_moderate))


def _call(method: Any, settings: Any, _: Any, prior: Any, *inputs: Any) -> Any:
    """The unused argument shows `solve` the prior's functions, which may hold traced values."""
    return method(prior, *settings, *inputs)


class NumericalPrior(Distribution):
    """Subclasses give `log_kernel`, and pass on what `normalise` found for it."""

    is_smooth = True
    arg_constraints = {"log_normaliser": constraints.real}
    pytree_data_fields: tuple[str, ...] = ("log_normaliser", "_frame")
    pytree_aux_fields: tuple[str, ...] = ("_space",)

    def __init__(self, space: Space, found: Normalised) -> None:
        self._space, self.log_normaliser, self._frame = space, found.log_normaliser, found.frame
        super().__init__((), space.shape, validate_args=False)

    def log_kernel(self, value: Any) -> Any:
        raise NotImplementedError

    @property
    def support(self) -> Any:
        return self._space.constraint

    @property
    def has_enumerate_support(self) -> bool:
        return (
            self._space.discrete
            and not self.event_shape
            and bool(np.isfinite(self._space.bounds).all())
        )

    def enumerate_support(self, expand: bool = True) -> jax.Array:
        lower, upper = self._space.bounds[0]
        return jnp.arange(int(lower), int(upper) + 1)

    def log_prob(self, value: Any) -> jax.Array:
        return self._run(
            NumericalPrior._log_prob, (), value if is_traced(value) else np.asarray(value)
        )

    def _log_prob(self, value: Any) -> jax.Array:
        value = jnp.asarray(value, int if self._space.discrete else float)
        flat = value.reshape(-1, *self.event_shape)
        lower, upper = np.transpose(self._space.bounds)
        inside = ((flat >= lower) & (flat <= upper)).reshape(len(flat), -1).all(axis=1)
        each = jnp.where(inside, jax.vmap(self.log_kernel)(flat) - self.log_normaliser, -jnp.inf)
        return each.reshape(value.shape[: value.ndim - self.event_dim])

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """A cell of the rule by its mass, then a place within it."""
        rule, weights = self._run(NumericalPrior._weighted, ())
        space, (first, second) = self._space, jax.random.split(key)
        node = jax.random.choice(first, len(weights), sample_shape, p=weights)
        cells = jnp.stack(jnp.unravel_index(node, (space.grid.size,) * len(space.bounds)), axis=-1)
        left, right = (rule.edges[np.arange(len(space.bounds)), cells + i] for i in (0, 1))
        x = left + (right - left) * jax.random.uniform(second, cells.shape)
        return (jnp.floor(x).astype(int) if space.discrete else x).reshape(
            sample_shape + space.shape
        )

    def expectation(self, function: Callable[[Any], Any]) -> jax.Array:
        return self._run(NumericalPrior._expectation, (function,))

    def _expectation(self, function: Callable[[Any], Any]) -> jax.Array:
        rule, weights = self._weighted()
        safe = jnp.where(weights[:, None] > 0, rule.x, rule.x[jnp.argmax(weights)])
        values = jax.vmap(lambda x: jnp.asarray(function(self._space.value(x)), float))(safe)
        mean, far = (
            jnp.tensordot(w, values, 1)
            for w in (weights, weights * (jnp.abs(rule.offsets).max(1) > 1e9))
        )
        return jnp.where(
            jnp.abs(far) > 1e-4 * jnp.tensordot(weights, jnp.abs(values), 1), jnp.nan, mean
        )

    @property
    def mean(self) -> jax.Array:
        return self.expectation(lambda value: value)

    @property
    def variance(self) -> jax.Array:
        mean = self.mean
        return self.expectation(lambda value: (value - mean) ** 2)

    def _run(self, method: Any, settings: tuple[Any, ...], *inputs: Any) -> Any:
        """In float64 if nothing is traced: a narrow prior's kernel cancels too much for float32."""
        functions = tuple(getattr(self, name) for name in self.pytree_aux_fields)
        found = solve(_call, (method, settings, functions), self, *inputs)
        with np.errstate(over="ignore"):  # the outermost nodes, which have no mass
            return jax.tree.map(jnp.asarray, found)

    def _weighted(self) -> tuple[Any, Any]:
        grid = self._space.grid
        rule = grid.rule(jax.tree.map(jnp.asarray, self._frame))
        log_mass = grid.weigh(lambda x: self.log_kernel(self._space.value(x)), rule)
        return rule, jax.nn.softmax(log_mass) + 0 * self.log_normaliser
