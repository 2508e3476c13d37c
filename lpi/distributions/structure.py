"""Look inside a distribution: its wrappers, its parts, its bounds and its validity."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints, transforms
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from lpi.arrays import Array, Values
from lpi.runtime.precision import namespace

# One end of a support: a number, or one for each element.
End: TypeAlias = Array | float

# Each is its base distribution under a fixed bijection, which changes no KL divergence.
_SAME_AS_BASE = (
    dist.InverseGamma,
    dist.InverseWishart,
    dist.LKJ,
    dist.LogNormal,
    dist.Wishart,
    dist.ZeroSumNormal,
)


class Peeled(NamedTuple):
    """Independent elements of one distribution."""

    core: Distribution
    shape: tuple[int, ...]  # of the elements; the core's batch shape broadcasts to it
    mask: Array | bool  # broadcasts to `shape`; True if all elements count

    def total(self, per_element: Array) -> jax.Array:
        """The sum over elements of values that broadcast to their shape."""
        if self.mask is not True:
            per_element = jnp.where(self.mask, per_element, 0.0)
        return jnp.sum(per_element) * (math.prod(self.shape) / jnp.size(per_element))


def peel(distribution: Distribution, bijections: bool = False) -> Peeled:
    """Strip `expand`, `to_event` and `mask`, and optionally transforms that hold no numbers."""
    shape, mask = tuple(distribution.batch_shape), True
    while True:
        kind = type(distribution)
        if kind is dist.Independent:
            count = distribution.reinterpreted_batch_ndims
            shape += tuple(distribution.event_shape[:count])
            mask = mask if isinstance(mask, bool) else mask.reshape(mask.shape + (1,) * count)
        elif kind is dist.MaskedDistribution:
            mask = distribution._mask if mask is True else mask & distribution._mask
        elif kind is not dist.ExpandedDistribution:
            is_stripped = bijections and _is_fixed_bijection(distribution)
            if not is_stripped:
                return Peeled(distribution, shape, mask)
        distribution = distribution.base_dist


def _is_fixed_bijection(distribution: Distribution) -> bool:
    if type(distribution) is not dist.TransformedDistribution:
        return standard_type(distribution) in _SAME_AS_BASE
    return not jax.tree.leaves(distribution.transforms) and all(
        is_numpyro(type(step)) and not isinstance(step, transforms.AbsTransform)
        for step in distribution.transforms
    )


def standard_type(distribution: Distribution) -> type:
    """Its class or, for a subclass that only chooses its parent's arguments, that parent."""
    return vars(type(distribution)).get("chooses_for", type(distribution))


def is_numpyro(kind: type) -> bool:
    return kind.__module__.startswith("numpyro.distributions")


def is_built_in(whole: Distribution | Sequence[Distribution]) -> bool:
    """NumPyro's own classes are normalised, and declare their supports."""
    return all(is_numpyro(standard_type(part)) for part in parts(whole))


def parts(whole: object) -> Iterator[Distribution]:
    """A distribution, or each of a sequence of them, and every distribution nested inside."""
    if isinstance(whole, dist.Distribution):
        yield whole
        whole = list(vars(whole).values())
    if isinstance(whole, list | tuple):
        for item in whole:
            yield from parts(item)


def element_constraint(constraint: Constraint) -> Constraint:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def bounds(distribution: Distribution) -> tuple[End, End]:
    """The least and greatest value of each element. NumPyro's `support` is often wider."""
    core = peel(distribution).core
    if isinstance(core, dist.MixtureGeneral):
        lows, highs = zip(*map(bounds, core.component_distributions), strict=True)
        return (
            jnp.stack(jnp.broadcast_arrays(*lows)).min(axis=0),
            jnp.stack(jnp.broadcast_arrays(*highs)).max(axis=0),
        )
    if type(core) is dist.TransformedDistribution and all(
        step.domain.event_dim == step.codomain.event_dim == 0 for step in core.transforms
    ):
        first, second = (_carry(end, core.transforms) for end in bounds(core.base_dist))
        return jnp.minimum(first, second), jnp.maximum(first, second)
    return constraint_bounds(core.support)


def constraint_bounds(constraint: Constraint) -> tuple[End, End]:
    support = element_constraint(constraint)
    if getattr(support, "is_box", False):
        xp = namespace(support.lower_bound, support.upper_bound)
        return xp.asarray(support.lower_bound), xp.asarray(support.upper_bound)
    if support is constraints.boolean:
        return 0, 1
    if support is constraints.simplex:
        return 0.0, 1.0
    if support is constraints.positive_ordered_vector:
        return 0.0, np.inf
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def is_whole_line(lower: End, upper: End) -> bool:
    return isinstance(lower, float) and isinstance(upper, float) and -lower == upper == np.inf


def _carry(end: End, steps: list[Transform]) -> jax.Array:
    """A bound sent through transforms, with no NaN derivative where it is infinite."""
    end = jnp.asarray(end, float)
    for step in steps:
        limit = jax.lax.stop_gradient(step(end))
        if isinstance(step, transforms.SigmoidTransform):  # NumPyro's stops short of 0 and 1
            limit = jax.nn.sigmoid(end)
        finite = jnp.isfinite(end) & jnp.isfinite(limit)
        end = jnp.where(finite, step(jnp.where(finite, end, 1.0)), limit)
    return end


def within_bounds(distribution: Distribution, value: Array) -> Array:
    """Whether each event of `value` lies between the bounds."""
    lower, upper = bounds(distribution)
    inside = (value >= lower) & (value <= upper)
    return inside.all(axis=tuple(range(-distribution.event_dim, 0)))


def edges(whole: Distribution | Sequence[Distribution]) -> list[Array]:
    """Every finite place where the density of a part begins or ends; 0 for infinite ones."""
    ends = [end for part in parts(whole) for end in bounds(part) if isinstance(end, jax.Array)]
    return [jnp.where(jnp.isfinite(end), end, 0.0) for end in ends]


def arguments(
    whole: Distribution | Sequence[Distribution],
) -> Iterator[tuple[Distribution, str, Constraint, Array]]:
    """(part, name, constraint, value) for each stored argument that has a constraint."""
    for part in parts(whole):
        for name, constraint in part.arg_constraints.items():
            if vars(part).get(name) is not None:
                yield part, name, constraint, vars(part)[name]


def conditions(whole: Distribution | Sequence[Distribution]) -> Values:
    """What the arguments must satisfy, in words, and whether they do. NumPyro skips it in jit."""
    found: Values = {}

    def require(text: str, holds: Array | bool) -> None:
        found[text] = found.get(text, True) & namespace(holds).all(holds)

    for part, name, constraint, value in arguments(whole):
        title = f"{type(part).__name__}'s {name}"
        if not constraints.is_dependent(constraint):
            kind = element_constraint(constraint)
            is_bound = name in ("low", "high")
            finite = is_bound or ((value > -np.inf) & (value < np.inf))
            require(f"{title} must be {describe_constraint(kind)}", finite)
            if not is_bound or kind is not constraints.real:
                require(f"{title} must be {describe_constraint(kind)}", constraint(value))
        elif name == "concentration" and part.event_shape:
            require(f"{title} must exceed its dimension less 1", value > part.event_shape[-1] - 1)
    for part in parts(whole):
        lower, upper = bounds(part)
        ordered = lower <= upper if part.support.is_discrete else lower < upper
        require(f"{type(part).__name__}'s lower bound must be below its upper bound", ordered)
    return found


def is_valid(whole: Distribution | Sequence[Distribution]) -> jax.Array:
    return functools.reduce(jnp.logical_and, conditions(whole).values(), jnp.array(True))


def describe_constraint(constraint: Constraint) -> str:
    lower = getattr(constraint, "lower_bound", None)
    upper = getattr(constraint, "upper_bound", None)
    if constraint is constraints.real:
        return "finite"
    if upper is not None and lower is not None:
        return f"between {lower:g} and {upper:g}"
    if lower in (None, 0):
        return type(constraint).__name__.strip("_").lower()
    return f"above {lower}"


def on_boundary(constraint: Constraint, value: Array) -> Array:
    """The entries that can move one way only, such as a probability of 0."""
    constraint = element_constraint(constraint)
    if constraint is constraints.simplex:
        return value == 0
    if constraints.is_dependent(constraint) or constraint is constraints.circular:
        return np.zeros(np.shape(value), bool)
    lower = getattr(constraint, "lower_bound", np.nan)
    upper = getattr(constraint, "upper_bound", np.nan)
    return (value == lower) | (value == upper)


def blend(arrays: list[Array]) -> jax.Array:
    """A sum with weights so irregular that moving entries do not cancel."""
    total = jnp.zeros(())
    for index, array in enumerate(arrays):
        weights = np.random.default_rng(index).uniform(1, 2, jnp.shape(array))
        total += jnp.sum(weights * array)
    return total
