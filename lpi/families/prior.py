"""A joint prior as independent blocks, whose information and KL divergences add up."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from lpi.arrays import Points, Values
from lpi.families.fisher import Fisher, add_up
from lpi.families.hyperparameters import Layout
from lpi.notes import Omission, Omitted
from lpi.runtime.batching import row_count


class Block(Protocol):
    """A `Family`, or a conditional family averaged over its parents."""

    layout: Layout
    base: Values

    @property
    def fisher(self) -> Fisher: ...
    def fisher_at(self, points: Points) -> np.ndarray: ...
    def kl(self, points: Points) -> np.ndarray: ...
    def valid(self, points: Points) -> np.ndarray: ...


class Prior:
    """`layout` holds the blocks' coordinates with which the prior really changes."""

    def __init__(self, blocks: Sequence[Block], layout: Layout) -> None:
        self.blocks = list(blocks)
        self.places = [layout.positions(list(block.layout.members)) for block in blocks]
        moving = [(at, b.fisher) for at, b in zip(self.places, blocks, strict=True) if len(at)]
        whole = add_up(moving, layout.labels)
        self.kept = np.diagonal(whole.matrix) > 0
        self.layout = layout.keep(self.kept)
        self.fisher = whole.keep(self.kept)
        self.inert = {
            label: Omission(
                Omitted.NOT_ASSESSED, "the prior does not change with it, to first order"
            )
            for label, kept in zip(layout.labels, self.kept, strict=True)
            if not kept
        }

    def fisher_at(self, points: Points) -> np.ndarray:
        size = len(self.kept)
        matrices = np.zeros((row_count(points), size, size))
        for block, at in zip(self.blocks, self.places, strict=True):
            if len(at):
                own = _own(block, points)
                matrices[:, at[:, None], at] += block.fisher_at(own) if own else block.fisher.matrix
        return matrices if self.kept.all() else matrices[:, self.kept][:, :, self.kept]

    def kl(self, points: Points) -> np.ndarray:
        """KL(each point ‖ the base); NaN where a point is invalid."""
        total = np.zeros(row_count(points))
        for block in self.blocks:
            total += block.kl(own) if (own := _own(block, points)) else 0
        return total

    def valid(self, points: Points) -> np.ndarray:
        holds = np.ones(row_count(points), bool)
        for block in self.blocks:
            holds &= block.valid(own) if (own := _own(block, points)) else True
        return holds


def _own(block: Block, points: Points) -> Points:
    return {name: value for name, value in points.items() if name in block.base}
