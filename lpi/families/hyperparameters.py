"""Named hyperparameters, and the flat vector of free coordinates in which they move."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from lpi.arrays import Array, Values
from lpi.distributions.structure import element_constraint
from lpi.errors import InputError
from lpi.runtime.precision import namespace

MOST_HYPERPARAMETERS = 5000


_SYMMETRIC = (
    constraints.positive_definite,
    constraints.positive_semidefinite,
    constraints.corr_matrix,
)
_UNIT_DIAGONAL = (constraints.corr_matrix, constraints.corr_cholesky)
_MATRICES = (*_SYMMETRIC, constraints.corr_cholesky, constraints.lower_cholesky)


def ties_entries(constraint: Constraint) -> bool:
    """Whether the constraint fixes some entries, given the others."""
    return any(element_constraint(constraint) is kind for kind in (constraints.simplex, *_MATRICES))


@dataclass(frozen=True)
class Hyperparameter:
    name: str
    value: np.ndarray
    free: np.ndarray  # True for each entry that is a coordinate
    constraint: Constraint | None = None
    entry_labels: Sequence[str] | None = None

    @classmethod
    def of(
        cls, name: str, value: object, constraint: Constraint = constraints.real
    ) -> "Hyperparameter":
        """A simplex's last entry and a matrix's upper triangle follow from the free entries."""
        value, constraint = as_finite(name, value), element_constraint(constraint)
        free = np.ones(value.shape, bool)
        if constraint is constraints.simplex:
            free[..., -1] = False
        elif ties_entries(constraint):
            has_unit_diagonal = any(constraint is kind for kind in _UNIT_DIAGONAL)
            free = np.tril(free, -1 if has_unit_diagonal else 0)
        return cls(name, value, free, constraint)

    @property
    def size(self) -> int:
        return int(self.free.sum())

    @property
    def labels(self) -> list[str]:
        labels = self.entry_labels or entry_labels(self.name, self.value.shape)
        return [labels[position] for position in np.flatnonzero(self.free).tolist()]

    def tangent(self, value: Array, step: Array) -> Array:
        """The change of every entry, to first order, when the free ones change by `step`."""
        xp = namespace(value, step)
        if self.free.all():
            return step.reshape(self.value.shape)
        position = np.where(self.free, np.cumsum(self.free).reshape(self.free.shape), 0)
        if any(self.constraint is kind for kind in _SYMMETRIC):
            position = np.maximum(position, position.mT)
        change = xp.concatenate([xp.zeros(1), step])[position]
        if self.constraint is constraints.simplex:
            is_last = np.arange(self.value.shape[-1]) == self.value.shape[-1] - 1
            change = change - is_last * change.sum(-1, keepdims=True)
        elif self.constraint is constraints.corr_cholesky:
            # The diagonal keeps each row's length at 1.
            index = np.arange(self.value.shape[-1])
            diagonal = -(value * change).sum(-1) / value[..., index, index]
            change = change + np.eye(len(index)) * diagonal[..., None]
        return change

    def shift(self, value: Array, step: Array) -> Array:
        moved = value + self.tangent(value, step)
        if self.constraint is constraints.corr_cholesky:
            moved = moved / namespace(moved).linalg.norm(moved, axis=-1, keepdims=True)
        return moved


class Layout:
    """An ordered set of hyperparameters. Every vector and matrix follows its `labels`."""

    def __init__(self, members: Sequence[Hyperparameter]) -> None:
        self.members = {member.name: member for member in members}
        ends = np.cumsum([0] + [member.size for member in members])
        self.size = int(ends[-1])
        if self.size > MOST_HYPERPARAMETERS:
            largest = max(members, key=lambda member: member.size)
            raise InputError(
                f"There are {self.size:,} scalar hyperparameters and the limit is "
                f"{MOST_HYPERPARAMETERS:,}; {largest.name} has {largest.size:,}. Choose fewer "
                "with hyper= or exclude=, or split fewer sites with elementwise=."
            )
        self.slices = {m.name: slice(*ends[i : i + 2].tolist()) for i, m in enumerate(members)}
        self.values: Values = {member.name: member.value for member in members}
        self.labels = [label for member in members for label in member.labels]

    def shift(self, values: Values, step: Array) -> Values:
        """`values` moved by a step in the free coordinates. Other names pass through."""
        moved = {n: m.shift(values[n], step[self.slices[n]]) for n, m in self.members.items()}
        return values | moved

    def tangent(self, step: np.ndarray) -> Values:
        return {n: m.tangent(m.value, step[self.slices[n]]) for n, m in self.members.items()}

    def flatten(self, values: Mapping[str, ArrayLike]) -> np.ndarray:
        """The free entries of arrays shaped like the hyperparameters; 0 where none is given."""
        vector = np.zeros(self.size)
        for name, value in values.items():
            member = self.members[name]
            vector[self.slices[name]] = np.broadcast_to(value, member.value.shape)[member.free]
        return vector

    def positions(self, names: Sequence[str]) -> np.ndarray:
        ranges = [np.arange(self.size)[self.slices[name]] for name in names]
        return np.concatenate([np.zeros(0, int), *ranges])

    def keep(self, kept: np.ndarray) -> "Layout":
        """The layout with only the coordinates where `kept` is True."""
        members = []
        for name, member in self.members.items():
            free = member.free.copy()
            free[member.free] = kept[self.slices[name]]
            if free.any():
                members.append(replace(member, free=free))
        return Layout(members)


def entry_labels(
    name: str, shape: tuple[int, ...], axes: Sequence[Sequence[str]] | None = None
) -> list[str]:
    """`name[i,j]` for each entry, by position or by the labels along each axis."""
    if axes is None or tuple(map(len, axes)) != tuple(shape):
        axes = [list(map(str, range(size))) for size in shape]
    if not shape:
        return [name]
    return [f"{name}[{','.join(entry)}]" for entry in itertools.product(*axes)]


def as_numbers(name: str, value: object) -> np.ndarray:
    try:
        return np.asarray(value).astype(np.float64, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a real number or an array of them: {value!r}.") from None


def as_finite(name: str, value: object) -> np.ndarray:
    array = as_numbers(name, value).copy()
    if not np.isfinite(array).all():
        raise InputError(f"{name} is {value}. Give it a finite value, with no NaN.")
    return array


def plain(values: Mapping[str, ArrayLike]) -> Values:
    """Copies for the user: NumPy scalars in place of arrays with no axes."""
    return {name: np.array(value, np.float64)[()] for name, value in values.items()}
