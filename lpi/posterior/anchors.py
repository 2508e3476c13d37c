"""Sets of draws, each made at one point, and their weights at other points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from lpi.arrays import Array, DrawArrays, Points, Values
from lpi.draws import Draws
from lpi.numerics import boundary
from lpi.numerics.importance import Weights, weigh
from lpi.numerics.summaries import Table
from lpi.problem import Problem
from lpi.runtime.batching import Mapped, each, row_count, take
from lpi.runtime.precision import float64
from lpi.sampling.sample import Sample

_POINTS_PER_CHUNK = 32
# Draws go to the device in blocks of one size, so that every set shares one program.
_BLOCK, _SMALL_BLOCK = 4096, 1024
_MOST_BLOCK_NUMBERS = 2**20


@dataclass(eq=False)
class Anchor:
    draws: Draws
    point: Values
    route: str
    make_table: Callable[[], Table]
    # The log of its density's mass over the base's, and the error of that; NaN if unknown.
    log_mass: Callable[[], tuple[float, float]] = lambda: (0.0, 0.0)
    modes: int = 1  # each chain holds this many equal stretches, one from each mode

    @cached_property
    def table(self) -> Table:
        return self.make_table()


class Reweighter:
    """All points name the same constants as `base`."""

    def __init__(self, problem: Problem, sample: Sample, base: Values) -> None:
        self.sample, self.base = sample, base

        def of_block(point: Values, block: DrawArrays) -> Array:
            return each(lambda draw: sample.log_density(point, draw), block)

        self._of_block = problem.shared(
            "log_density", lambda: Mapped(of_block, _POINTS_PER_CHUNK, will_grow=True)
        )
        edges = sample.edges
        self._edges = edges and problem.shared("edges", lambda: Mapped(edges.at, 64))
        numbers = sum(sample.flat[name][0].size for name in sample.needed)
        self._block = _BLOCK if numbers * _BLOCK <= _MOST_BLOCK_NUMBERS else _SMALL_BLOCK
        self._blocks: dict[Anchor, list[DrawArrays]] = {}
        self._own: dict[Anchor, np.ndarray] = {}

    def forget(self, anchor: Anchor) -> None:
        self._blocks.pop(anchor, None)
        self._own.pop(anchor, None)

    def log_densities(self, points: Points, anchor: Anchor) -> np.ndarray:
        """Shaped (point, draw). NaN counts as no density."""
        if anchor not in self._blocks:
            self._blocks[anchor] = self._placed(anchor.draws)
        parts = [self._of_block(points, block) for block in self._blocks[anchor]]
        found = (parts[0] if len(parts) == 1 else np.hstack(parts))[:, : anchor.draws.count]
        return np.fmax(found, -np.inf, out=found)

    def at(self, point: Values, anchor: Anchor) -> np.ndarray:
        return self.log_densities(take(self.base | point, None), anchor)[0]

    def log_ratios(self, points: Points, anchor: Anchor) -> np.ndarray:
        """Of each point's density to that at the anchor's own point."""
        if anchor not in self._own:
            self._own[anchor] = self.at(anchor.point, anchor)
        found = self.log_densities(points, anchor)
        with np.errstate(invalid="ignore"):
            found -= self._own[anchor]
        return found if np.isfinite(self._own[anchor]).all() else np.fmax(found, -np.inf)

    def weights(self, points: Points, anchor: Anchor, log_ratios: np.ndarray) -> Weights:
        draws = anchor.draws
        if draws.log_weights is None:
            found = weigh(log_ratios)
        else:
            # A mode's mass may change by any factor, as long as each mode's own draws keep up.
            by_mode = log_ratios.reshape(len(log_ratios), draws.shape[0], anchor.modes, -1)
            apart = weigh(by_mode.swapaxes(1, 2).reshape(len(log_ratios) * anchor.modes, -1))
            within_reach = apart.within_reach.reshape(-1, anchor.modes).all(axis=1)
            with np.errstate(divide="ignore"):
                found = weigh(log_ratios + np.log(draws.weights * draws.count))
            found = found._replace(within_reach=within_reach)
        return found._replace(within_reach=found.within_reach & self._is_covered(points, anchor))

    def moves_of_edges(self, points: Points, anchor: Anchor) -> np.ndarray:
        """How far outward each end of a support lies, at each point, from the anchor's."""
        if self._edges is None:
            return np.zeros((row_count(points), 0))
        there, here = self._edges(points), self.edges_of(anchor)
        with np.errstate(invalid="ignore"):
            return np.where(there == here, 0.0, there - here)

    def edges_of(self, anchor: Anchor) -> np.ndarray:
        assert self._edges is not None
        return self._edges(take(anchor.point, None))[0]

    def _is_covered(self, points: Points, anchor: Anchor) -> np.ndarray:
        """No weight can see past a bound, unless the draws show that nothing lies there."""
        moves = self.moves_of_edges(points, anchor)
        if not (moves > 0).any():
            return np.ones(len(moves), bool)
        assert self.sample.edges is not None
        room = boundary.room(self.sample.edges.values(anchor.draws.flat), self.edges_of(anchor))
        return np.all(moves <= room, axis=1)

    def _placed(self, draws: Draws) -> list[DrawArrays]:
        kinds = {name: self.sample.flat[name].dtype for name in self.sample.needed}
        blocks = []
        for start in range(0, draws.count, self._block):
            rows = np.minimum(np.arange(start, start + self._block), draws.count - 1)
            block = {n: draws.flat[n][rows].astype(kind, copy=False) for n, kind in kinds.items()}
            with float64():
                blocks.append(jax.device_put(block))
        return blocks
