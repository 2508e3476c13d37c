"""A prior known by its unnormalised density, which quadrature normalises and samples."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint

from lpi.arrays import Array, PRNGKey, PyTree
from lpi.distributions.structure import constraint_bounds, element_constraint
from lpi.errors import InputError
from lpi.numerics.quadrature.fixed_rule import Frame, Grid, Rule
from lpi.priors.solving import is_traced, solve
from lpi.priors.supports import Box

# An interval, or a pair of them for a plane.
Support: TypeAlias = Constraint | Sequence[Constraint]

_NODES = {1: 2049, 2: 193}


class Space(NamedTuple):
    """A support of one or two dimensions. It is hashable, so that solvers compile once for it."""

    bounds: tuple[tuple[float, float], ...]
    shape: tuple[int, ...]
    discrete: bool

    @classmethod
    def of(cls, support: Support, shape: tuple[int, ...] = ()) -> "Space":
        """`support` may be a pair of constraints, one for each axis."""
        each: list[Constraint] = list(support) if isinstance(support, list | tuple) else [support]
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
    def constraint(self) -> Constraint:
        lower, upper = (np.reshape(end, self.shape)[()] for end in np.transpose(self.bounds))
        has_lower, has_upper = np.isfinite(lower).all(), np.isfinite(upper).all()
        axes_differ = len(set(map(tuple, np.isfinite(self.bounds)))) > 1
        if self.discrete:
            found = constraints.integer_interval(lower, upper)
        elif axes_differ:
            return Box(self.bounds)
        elif has_lower and has_upper:
            found = constraints.interval(lower, upper)
        elif has_upper:
            found = constraints.less_than(upper)
        elif has_lower:
            found = constraints.greater_than(lower)
        else:
            found = constraints.real
        return constraints.independent(found, 1) if self.shape else found

    def value(self, x: Array) -> Array:
        return x.reshape(self.shape).astype(int if self.discrete else float)


class Normalised(NamedTuple):
    log_normaliser: (
        Array | float
    )  # NaN where the density does not integrate, or the rule did not converge
    frame: Frame
    is_undefined: Array  # whether the kernel fails close to the frame's centre


def normalise(
    space: Space,
    log_kernel: Callable[[Array], Array],
    frame: Frame | None = None,
    moves: bool = True,
) -> Normalised:
    """`moves` says whether the kernel has inputs, in which a derivative may be wanted."""

    def log_density(x: Array) -> Array:
        return log_kernel(space.value(x))

    def still(x: Array) -> Array:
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


def _call(
    method: Callable[..., PyTree],
    settings: tuple[object, ...],
    _: object,
    prior: "NumericalPrior",
    *inputs: PyTree,
) -> PyTree:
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

    def log_kernel(self, value: Array) -> Array:
        raise NotImplementedError

    @property
    def support(self) -> Constraint:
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

    def log_prob(self, value: ArrayLike) -> jax.Array:
        value = value if is_traced(value) else np.asarray(value)
        return self._run(NumericalPrior._log_prob, (), value)

    def _log_prob(self, value: ArrayLike) -> jax.Array:
        value = jnp.asarray(value, int if self._space.discrete else float)
        flat = value.reshape(-1, *self.event_shape)
        lower, upper = np.transpose(self._space.bounds)
        inside = ((flat >= lower) & (flat <= upper)).reshape(len(flat), -1).all(axis=1)
        each = jnp.where(inside, jax.vmap(self.log_kernel)(flat) - self.log_normaliser, -jnp.inf)
        return each.reshape(value.shape[: value.ndim - self.event_dim])

    def sample(self, key: PRNGKey, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """A cell of the rule by its mass, then a place within it."""
        rule, weights = self._run(NumericalPrior._weighted, ())
        space, (first, second) = self._space, jax.random.split(key)
        node = jax.random.choice(first, len(weights), sample_shape, p=weights)
        cells = jnp.stack(jnp.unravel_index(node, (space.grid.size,) * len(space.bounds)), axis=-1)
        axes = np.arange(len(space.bounds))
        left, right = rule.edges[axes, cells], rule.edges[axes, cells + 1]
        x = left + (right - left) * jax.random.uniform(second, cells.shape)
        if space.discrete:
            x = jnp.floor(x).astype(int)
        return x.reshape(sample_shape + space.shape)

    def expectation(self, function: Callable[[Array], ArrayLike]) -> jax.Array:
        """The prior mean of a function, by quadrature.

        Args:
            function: of one value of the parameter, written with `jax.numpy`.

        Returns:
            The mean, shaped like the function's result; NaN where the tails are too heavy for one.
        """
        return self._run(NumericalPrior._expectation, (function,))

    def _expectation(self, function: Callable[[Array], ArrayLike]) -> jax.Array:
        rule, weights = self._weighted()
        safe = jnp.where(weights[:, None] > 0, rule.x, rule.x[jnp.argmax(weights)])
        values = jax.vmap(lambda x: jnp.asarray(function(self._space.value(x)), float))(safe)
        is_far = jnp.abs(rule.offsets).max(1) > 1e9
        from_far = jnp.tensordot(weights * is_far, values, 1)
        diverges = jnp.abs(from_far) > 1e-4 * jnp.tensordot(weights, jnp.abs(values), 1)
        return jnp.where(diverges, jnp.nan, jnp.tensordot(weights, values, 1))

    @property
    def mean(self) -> jax.Array:
        return self.expectation(lambda value: value)

    @property
    def variance(self) -> jax.Array:
        mean = self.mean
        return self.expectation(lambda value: (value - mean) ** 2)

    def _run(
        self, method: Callable[..., PyTree], settings: tuple[object, ...], *inputs: PyTree
    ) -> PyTree:
        """In float64 if nothing is traced: a narrow prior's kernel cancels too much for float32."""
        functions = tuple(getattr(self, name) for name in self.pytree_aux_fields)
        found = solve(_call, (method, settings, functions), self, *inputs)
        with np.errstate(over="ignore"):  # the outermost nodes, which have no mass
            return jax.tree.map(jnp.asarray, found)

    def _weighted(self) -> tuple[Rule, jax.Array]:
        grid = self._space.grid
        rule = grid.rule(jax.tree.map(jnp.asarray, self._frame))
        log_mass = grid.weigh(lambda x: self.log_kernel(self._space.value(x)), rule)
        # Adding zero times the normaliser passes on its NaN.
        return rule, jax.nn.softmax(log_mass) + 0 * self.log_normaliser
