"""Quadrature for a batch of elements that differ: one integral for each distinct element.

An element is a row of its constructor's numbers, and the chain rule leads from the rows back
to the hyperparameters. The work grows with the batch, not with its square.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from lpi.arrays import Array, Points, Values
from lpi.distributions.recipe import describe
from lpi.distributions.structure import peel
from lpi.families.hyperparameters import Hyperparameter, Layout
from lpi.families.integration import Integrator
from lpi.families.parameterised import Parameterised, reference_of
from lpi.runtime.batching import Mapped, row_count


class Table(NamedTuple):
    rows: Array  # (element, column)
    counts: Array  # how many times each element stands in the distribution
    build: Callable[[Array], Distribution]  # one row -> its element


def tabulate(distribution: Distribution) -> Table:
    core, shape, mask = peel(distribution)
    recipe, values = describe(core)
    batch = jnp.broadcast_shapes(core.batch_shape, jnp.shape(mask))
    shapes = [slot.own_shape(value) for slot, value in zip(recipe.slots, values, strict=True)]
    columns = [
        jnp.broadcast_to(jnp.asarray(value, float), batch + own).reshape(math.prod(batch), -1)
        for value, own in zip(values, shapes, strict=True)
    ]
    kinds = [
        jnp.result_type(value) if slot.constraint is None else float
        for slot, value in zip(recipe.slots, values, strict=True)
    ]
    ends = np.cumsum([math.prod(own) for own in shapes])[:-1]

    def build(row: Array) -> Distribution:
        pieces = zip(jnp.split(row, ends), shapes, kinds, strict=True)
        return recipe.build([piece.reshape(own).astype(kind) for piece, own, kind in pieces])

    counts = jnp.broadcast_to(mask, batch).ravel() * (math.prod(shape) / math.prod(batch))
    return Table(jnp.concatenate(columns, axis=1), counts, build)


def one_element(distribution: Distribution) -> Distribution:
    table = tabulate(distribution)
    return table.build(table.rows[0])


class ElementwiseIntegrator:
    def __init__(self, family: Parameterised) -> None:
        self.family = family
        self._rows = Mapped(lambda row: tabulate(family.at(row[1]))[:2], 64)
        self._jacobian = Mapped(self.row_jacobian, 64)
        base: tuple[Array, Values] = (np.zeros(1), {})
        self._base_jacobian = self._jacobian(base)[0]
        self.moving = (self._base_jacobian != 0).any(axis=(0, 2))
        rows, _ = self._rows(base)
        layout = Layout([Hyperparameter("row", rows[0, 0], self.moving)])
        build = family.inspect(lambda distribution: tabulate(distribution).build)
        self.element = Integrator(Parameterised(lambda values: build(values["row"]), layout))
        self.discrete = self.element.discrete

    def fisher(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        batch = (np.zeros(row_count(points) if points else 1), points)
        rows, counts = self._rows(batch)
        distinct, inverse = _distinct(rows)
        each, improper = (part[inverse] for part in self.element.fisher({"row": distinct}))
        each = np.where(counts[..., None, None] > 0, counts[..., None, None] * each, 0)
        jacobian = self._jacobian(batch)
        # A column that stood still at the base has no scores here, so it must stay still.
        has_begun_to_move = (jacobian[:, :, ~self.moving] != 0).any(axis=(2, 3))
        each[has_begun_to_move] = np.nan
        jacobian = jacobian[:, :, self.moving]
        flat = jacobian.reshape(len(rows), -1, jacobian.shape[-1])
        return flat.mT @ (each @ jacobian).reshape(flat.shape), improper.any(axis=1)

    def kl(self, points: Points) -> np.ndarray:
        index = np.zeros(row_count(points))
        rows, counts = self._rows((index, points))
        references, _ = self._rows((index, reference_of(points)))
        distinct, inverse = _distinct(np.concatenate([rows, references], axis=-1))
        here, there = np.split(distinct, 2, axis=1)
        each = self.element.kl({"row": here}, {"row": there})[inverse]
        return np.sum(counts * np.where(counts > 0, each, 0), axis=1)

    def roughness(self, steps: np.ndarray) -> np.ndarray:
        """As for one integral, judged on the first element."""
        reach = np.abs(self._base_jacobian[:, self.moving])
        column_steps = (reach[0] * steps).max(axis=1)
        feeds_column = (reach > 0).any(axis=0)
        return self.element.roughness(column_steps) @ feeds_column

    def row_jacobian(self, row: tuple[Array, Values]) -> jax.Array:
        def rows(step: Array) -> Array:
            return tabulate(self.family.at(self.family.shift(row[1], step))).rows

        return jax.jacfwd(rows)(jnp.full(self.family.layout.size, row[0]))


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, inverse = np.unique(rows.reshape(-1, rows.shape[-1]), axis=0, return_inverse=True)
    return distinct, inverse.reshape(rows.shape[:-1])
