"""Named parameters laid end to end in one vector, which is how every route sees them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, biject_to, constraints, transforms
from numpyro.distributions.constraints import Constraint

from lpi.arrays import Array, PyTree, Values
from lpi.distributions.structure import constraint_bounds, element_constraint
from lpi.runtime.precision import namespace

Shape = tuple[int, ...]


class Naming(NamedTuple):
    """Between a family's value and a draw's dict. Both may have leading axes.

    With no names, the value is not packed, and a draw holds it as "theta".
    """

    names: tuple[str, ...] = ()
    shapes: tuple[Shape, ...] = ()
    whole: tuple[str, ...] = ()  # the names of integers

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def sites(self) -> tuple[str, ...]:
        return self.names or ("theta",)

    def named(self, value: PyTree) -> PyTree:
        if not self.names:
            return {"theta": value}
        draw, start = {}, 0
        for name, shape in zip(self.names, self.shapes, strict=True):
            part = value[..., start : (start := start + math.prod(shape))]
            part = part.reshape((*value.shape[:-1], *shape))
            draw[name] = part.astype(int) if name in self.whole else part
        return draw

    def packed(self, draw: Mapping[str, PyTree]) -> PyTree:
        if not self.names:
            return draw["theta"]
        parts = [draw[name] for name in self.names]
        xp = namespace(*parts)
        leading = np.shape(parts[0])[: np.ndim(parts[0]) - len(self.shapes[0])]
        return xp.concatenate([xp.reshape(part, (*leading, -1)) for part in parts], axis=-1)

    def argument(self, value: Array) -> Array | Values:
        """What the user's functions of the parameter take."""
        return self.named(value) if self.names else value


def naming_of(distribution: Distribution) -> Naming:
    return getattr(distribution.support, "naming", Naming())


class Packed(Constraint):
    """The support of the vector. A scalar constraint applies to each entry of its parameter."""

    event_dim = 1

    def __init__(self, supports: Mapping[str, Constraint], shapes: Mapping[str, Shape]) -> None:
        self.supports = tuple(supports.values())
        whole = tuple(name for name, support in supports.items() if support.is_discrete)
        self.naming = Naming(tuple(supports), tuple(shapes[name] for name in supports), whole)

    @property
    def is_box(self) -> bool:
        ties_entries = any(element_constraint(support).event_dim for support in self.supports)
        return not ties_entries and not self.naming.whole

    @property
    def lower_bound(self) -> Array:
        return self._end(0)

    @property
    def upper_bound(self) -> Array:
        return self._end(1)

    def __call__(self, value: Array) -> Array:
        pairs = zip(self.supports, self.naming.named(value).values(), strict=True)
        each = [jnp.reshape(holds(part), (*value.shape[:-1], -1)) for holds, part in pairs]
        return jnp.concatenate(each, axis=-1).all(axis=-1)

    def feasible_like(self, prototype: Array) -> Array:
        pairs = zip(self.supports, self.naming.named(prototype).items(), strict=True)
        return self.naming.packed({name: s.feasible_like(part) for s, (name, part) in pairs})

    def tree_flatten(self) -> PyTree:
        return (self.supports,), (("supports",), {"naming": self.naming})

    def _end(self, side: int) -> Array:
        ends = [constraint_bounds(support)[side] for support in self.supports]
        xp = namespace(*ends)
        pairs = zip(ends, self.naming.shapes, strict=True)
        return xp.concatenate([xp.broadcast_to(1.0 * end, shape).ravel() for end, shape in pairs])


class _ToPacked(transforms.Transform):
    """Each parameter's own map from the real line."""

    domain = constraints.real_vector

    def __init__(self, support: Packed) -> None:
        self.support, naming = support, support.naming
        self.maps = dict(zip(naming.names, map(biject_to, support.supports), strict=True))
        pairs = zip(self.maps.values(), naming.shapes, strict=True)
        self.free = Naming(naming.names, tuple(each.inverse_shape(shape) for each, shape in pairs))

    @property
    def codomain(self) -> Constraint:
        return self.support

    def __call__(self, u: Array) -> Array:
        return self.support.naming.packed(
            {name: self.maps[name](part) for name, part in self.free.named(u).items()}
        )

    def _inverse(self, x: Array) -> Array:
        parts = self.support.naming.named(x).items()
        return self.free.packed({name: self.maps[name].inv(part) for name, part in parts})

    def log_abs_det_jacobian(self, u: Array, x: Array, intermediates: PyTree = None) -> jax.Array:
        free, bound = self.free.named(u), self.support.naming.named(x)
        each = (step.log_abs_det_jacobian(free[n], bound[n]) for n, step in self.maps.items())
        return jnp.concatenate([jnp.reshape(e, (*u.shape[:-1], -1)) for e in each], -1).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.support.naming.size)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.free.size)

    def tree_flatten(self) -> PyTree:
        return (self.support, self.maps), (("support", "maps"), {"free": self.free})


biject_to.register(Packed, _ToPacked)
