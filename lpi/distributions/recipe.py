"""Take a distribution apart into constructor calls and numbers, to build it with other numbers.

Setting an attribute does nothing on many NumPyro classes, and pytree leaves are duplicated and
unordered, so the constructor is the only safe way in.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints, transforms
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from lpi.arrays import Array
from lpi.distributions.closures import opened
from lpi.distributions.density import Density
from lpi.distributions.structure import is_numpyro

# Rebuilds one argument of a constructor, which may be anything.
Builder = Callable[[Sequence[Array], Mapping[type, type]], Any]

_STORED_AS = {"base_distribution": "base_dist", "transform": "_inv"}
_SHORT_NAMES = {
    "base_dist": "base",
    "base_distribution": "base",
    "component_distribution": "component",
    "component_distributions": "component",
    "mixing_distribution": "mixing",
    "transforms": "transform",
}
_TRANSFORM_CONSTRAINTS = {
    "anchor_point": constraints.real,
    "exponent": constraints.real,
    "initial_value": constraints.real_vector,
    "loc": constraints.real,
    "scale": constraints.real,
    "scale_tril": constraints.lower_cholesky,
    "transition_matrix": constraints.real_matrix,
}
# These arguments lay a prior out, and say nothing of what is believed.
_LAYOUT = {"adj_matrix", "t", "log_density", "log_factor"}


class Unreadable(Exception):
    """A class does not keep an argument of its constructor."""


@dataclass(frozen=True)
class Slot:
    """One array argument of a constructor."""

    path: tuple[str, ...]
    owner: type
    constraint: Constraint | None  # None where the argument is not a real-valued parameter
    trailing: int  # axes that belong to one element: a vector's, or a mixture's components
    inner_shape: tuple[int, ...]  # batch axes that `to_event` hid inside one element

    @property
    def name(self) -> str:
        return self.path[-1]

    def own_shape(self, value: Array) -> tuple[int, ...]:
        """The shape of the part of `value` that belongs to one element."""
        return np.shape(value)[max(np.ndim(value) - self.trailing, 0) :]


@dataclass(frozen=True)
class Recipe:
    slots: list[Slot]
    unread: list[str]  # functions, and optional arguments that the class does not keep
    builder: Builder

    def build(
        self, values: Sequence[Array], swap: Mapping[type, type] | None = None
    ) -> Distribution:
        return self.builder(values, swap or {})


def describe(distribution: Distribution, closures: bool = False) -> tuple[Recipe, list[Array]]:
    """The recipe, and the values of its slots.

    With `closures`, the traced numbers that the function of a `Density` reads are slots too.
    """
    reader = _Reader(closures)
    builder = reader.construct(distribution, (), 0, ())
    return Recipe(reader.slots, reader.unread, builder), reader.values


class _Reader:
    def __init__(self, closures: bool) -> None:
        self.closures = closures
        self.slots: list[Slot] = []
        self.values: list[Array] = []
        self.unread: list[str] = []

    def construct(
        self,
        thing: Distribution | Transform,
        path: tuple[str, ...],
        trailing: int,
        inner: tuple[int, ...],
    ) -> Builder:
        if self.closures and type(thing) is Density:
            thing = opened(thing)
        kind, found = self._arguments(thing, path)
        if kind is dist.Independent:
            inner = inner + tuple(thing.event_shape[: thing.reinterpreted_batch_ndims])
        builders = {}
        for name, value in found.items():
            if inspect.isfunction(value) and not kind.__module__.startswith("lpi.priors"):
                self.unread.append(".".join((*path, name)))
            constraint = _constraint(kind, thing, name, value)
            is_component = kind is dist.MixtureSameFamily and name == "component_distribution"
            own_axes = trailing + _event_dim(constraint) + (1 if is_component else 0)
            place = (*path, _SHORT_NAMES.get(name, name))
            slot = Slot(place, kind, constraint, own_axes, inner)
            builders[name] = self._argument(value, slot)

        def build(values: Sequence[Array], swap: Mapping[type, type]) -> Distribution:
            return swap.get(kind, kind)(**{n: b(values, swap) for n, b in builders.items()})

        return build

    def _argument(self, value: Any, slot: Slot) -> Builder:
        if isinstance(value, dist.Distribution | transforms.Transform):
            return self.construct(value, slot.path, slot.trailing, slot.inner_shape)
        if isinstance(value, list | tuple) and any(
            isinstance(item, dist.Distribution | transforms.Transform) for item in value
        ):
            items = [
                self.construct(item, (*slot.path[:-1], f"{slot.name}{i}"), slot.trailing, ())
                for i, item in enumerate(value)
            ]
            return lambda values, swap: [item(values, swap) for item in items]
        is_counts = slot.name in getattr(slot.owner, "arg_constraints", ()) and np.ndim(value)
        if slot.constraint is not None or is_counts:
            return self._slot(value, slot)
        # A constraint or a mask may hold traced arrays, which must not be frozen in.
        leaves, tree = jax.tree.flatten(value)
        fills = [
            self._slot(leaf, slot) if isinstance(leaf, jax.Array) else lambda *_, kept=leaf: kept
            for leaf in leaves
        ]
        return lambda values, swap: jax.tree.unflatten(tree, [fill(values, swap) for fill in fills])

    def _slot(self, value: Array, slot: Slot) -> Builder:
        position = len(self.slots)
        self.slots.append(slot)
        self.values.append(value)
        return lambda values, _: values[position]

    def _arguments(
        self, thing: Distribution | Transform, path: tuple[str, ...]
    ) -> tuple[type, dict[str, Any]]:
        """By the thing's own class or, failing that, by a parent with the same density."""
        failures = []
        for kind in type(thing).__mro__:
            if getattr(kind, "log_prob", None) is not getattr(type(thing), "log_prob", None):
                break
            try:
                found, unread = _read_arguments(kind, thing)
            except Unreadable as failure:
                failures.append(failure)
                if isinstance(thing, transforms.Transform):
                    break
                continue
            self.unread += [".".join((*path, name)) for name in unread]
            return kind, found
        raise failures[0]


def _read_arguments(
    kind: type, thing: Distribution | Transform
) -> tuple[dict[str, Any], list[str]]:
    if kind.__init__ is object.__init__:  # type: ignore[misc]
        return {}, []
    found, unread = {}, []
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
    unused = _unused_alternatives(kind, thing, parameters)
    for parameter in parameters:
        name = parameter.name
        if name == "validate_args" or name in unused:
            continue
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            if len(parameters) == 1 or parameter.kind is parameter.VAR_POSITIONAL:
                raise Unreadable(f"the constructor of {kind.__name__} does not name its arguments")
            continue
        names = (_STORED_AS.get(name, name), f"_{name}")
        stored = [vars(thing)[n] for n in names if n in vars(thing)]
        if stored or hasattr(thing, name):
            found[name] = stored[0] if stored else getattr(thing, name)
        elif parameter.default is parameter.empty:
            raise Unreadable(f"{kind.__name__} does not keep its argument {name!r} as self.{name}")
        elif not is_numpyro(kind):
            unread.append(name)
    return found, unread


def _unused_alternatives(
    kind: type, thing: Distribution | Transform, parameters: list[inspect.Parameter]
) -> set[str]:
    """Of arguments such as covariance, precision and Cholesky factor, the one given came first."""
    known = getattr(kind, "arg_constraints", {}) if is_numpyro(kind) else {}
    alternatives = {p.name for p in parameters if p.default is None and p.name in known}
    alternatives.discard("initial_value")
    stored = [*vars(thing).items(), *vars(getattr(thing, "base_dist", thing)).items()]
    given = [name for name, value in stored if name in alternatives and value is not None]
    candidates = given or sorted(alternatives)
    return alternatives - set(candidates[:1])


def _constraint(
    kind: type, thing: Distribution | Transform, name: str, value: object
) -> Constraint | None:
    """The constraint of a real-valued parameter; None for any other argument."""
    is_number = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    if not is_number or name in _LAYOUT or np.issubdtype(jax.numpy.result_type(value), np.bool_):
        return None
    if isinstance(thing, transforms.Transform):
        constraint = _TRANSFORM_CONSTRAINTS.get(name)
        if kind is transforms.LowerCholeskyAffine and name == "loc":
            constraint = constraints.real_vector
    else:
        constraint = getattr(kind, "arg_constraints", {}).get(name)
    if constraint is None:
        is_float = np.issubdtype(jax.numpy.result_type(value), np.floating)
        return constraints.real if is_float and not is_numpyro(kind) else None
    if constraints.is_dependent(constraint):
        return None if issubclass(kind, dist.DiscreteUniform) else constraint
    return None if constraint.is_discrete else constraint


def _event_dim(constraint: Constraint | None) -> int:
    return 0 if constraint is None or constraints.is_dependent(constraint) else constraint.event_dim
