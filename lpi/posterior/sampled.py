"""Posterior summaries under other hyperparameters, by Pareto-smoothed importance weights."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lpi.arrays import Values
from lpi.families.sample import Draws
from lpi.numerics import weighted
from lpi.numerics.eigen.sampled import FOLDS, top_of_folds
from lpi.numerics.importance import Weights, is_reliable, smooth, weights_kl
from lpi.numerics.mcse import batch_slices
from lpi.posterior.interface import ERRORS, MOMENTS, Results, Slope, slope_of_draws
from lpi.posterior.pool import Pool
from lpi.posterior.quantities import Quantities
from lpi.problem import Problem
from lpi.runtime.batching import Mapped, each, row_count, take

# Below this many weights, NumPy is done before XLA has compiled.
_FEWEST_FOR_DEVICE = 2_000_000
_WEIGHTS_PER_CHUNK = 2**19
_LIGHT_TAIL = 0.35
_NEARLY_ALL = 0.99

Chunk = tuple[np.ndarray, Weights, tuple[np.ndarray, np.ndarray, np.ndarray]]


class Reweighted:
    def __init__(self, problem: Problem, pool: Pool, quantities: Quantities) -> None:
        self.problem, self.pool, self.quantities = problem, pool, quantities
        self._tables: dict[int, weighted.Standardised] = {}

    @property
    def labels(self) -> list[str]:
        return self._first[0]

    @cached_property
    def _first(self) -> tuple[list[str], np.ndarray, weighted.Standardised]:
        labels, values = self.quantities.table(self.pool.fits[0])
        lowest, highest = values.min(axis=0), values.max(axis=0)
        is_finite = np.isfinite(lowest) & np.isfinite(highest)
        # Float32 leaves a constant such as a correlation's diagonal with rounding noise.
        is_one = (np.abs(lowest - 1) < 1e-6) & (np.abs(highest - 1) < 1e-6)
        kept = self.quantities.usable(labels, is_finite, (highest > lowest) & ~is_one)
        labels = [label for label, wanted in zip(labels, kept, strict=True) if wanted]
        return labels, kept, weighted.standardise(values if kept.all() else values[:, kept])

    @property
    def table(self) -> weighted.Standardised:
        _, kept, first = self._first
        fits = len(self.pool.fits)
        if fits > 1 and fits not in self._tables:
            values = self.quantities.table(self.pool.draws)[1][:, kept]
            self._tables = {fits: weighted.standardise(values, first)}
        return self._tables[fits] if fits > 1 else first

    @cached_property
    def _base_shapes(self) -> np.ndarray:
        """Pareto k of each quantity's own tail, where that tail is heavy."""
        table = self._first[2]
        even = np.full((1, len(table.values)), 1 / len(table.values))
        return weighted.product_shapes(even, table, weighted.moments(even, table)[2])[0]

    def evaluate(self, points: Values, wanted: Collection[str]) -> Results:
        follows = bool({*MOMENTS, *ERRORS} & set(wanted))
        parts = [self._results(*chunk, wanted) for chunk in self._chunks(points, follows)]
        found = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        covered = self.pool.covers(points)
        found["reliable"] &= covered
        found["weighable"] &= covered
        return found | {"refitted": self.pool.was_refitted(points)}

    def weights(self, points: Values) -> np.ndarray:
        return self._smoothed(points).values

    def values(self, point: Values, column: int) -> tuple[np.ndarray, np.ndarray]:
        return self.base_values(np.array([column]))[:, 0], self.weights(take(point, None))[0]

    def base_values(self, columns: np.ndarray) -> np.ndarray:
        values, centre, scale = (part[..., columns] for part in self.table)
        return centre + scale * values

    def scores(self, point: Values) -> np.ndarray:
        """Every pooled draw's score at one point."""
        kernel = self.problem.kernel("scores", lambda: Mapped(lambda d, p: self._score(p, d)))
        return kernel(self.pool.needed, point)

    def local(self, points: Values, prior: np.ndarray) -> Results:
        kernel = self.problem.kernel("folds", lambda: Mapped(self._fold_covariances, 8))
        parts = []
        for where in batch_slices(len(prior), -(-len(prior) // 256)):
            own = take(points, where)
            weights = self._smoothed(own)
            for at, (folds, masses) in kernel.chunks((own, weights.values), self.pool.needed):
                ratio, direction, error = top_of_folds(folds, masses, prior[where][at])
                parts.append((ratio, direction, error * weights.widening[1][at]))
        names = ("posterior_ratio", "posterior_direction", "ratio_mcse")
        return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))

    def slope(self, point: Values) -> Slope:
        table = self.table
        if point or len(self.pool.fits) > 1:
            point = self.pool.base | point
            weights, scores = self.weights(take(point, None))[0], self.scores(point)
        else:
            weights = np.full(len(table.values), 1 / len(table.values))
            scores = self.pool.sample.scores.reshape(len(weights), -1)
        found = slope_of_draws(weights, table.values, np.where(weights[:, None] > 0, scores, 0))
        assert found.terms is not None
        found.terms[1][:] *= table.scale
        hide = np.where(self._base_shapes < 0.7, 1.0, np.nan)
        scale = table.scale * hide
        mean, gradient = table.centre + scale * found.mean, scale[:, None] * found.gradient
        return Slope(mean, scale * found.sd, gradient, found.terms)

    def intervals(self, points: Values, columns: np.ndarray) -> np.ndarray:
        table, weights = self.table, self._smoothed(points)
        found = []
        for block in weighted.column_blocks(len(columns)):
            at = columns[block]
            values = table.centre[at] + table.scale[at] * table.values[:, at]
            found.append(weighted.intervals(weights.values, values))
        ends = np.concatenate(found, axis=-1)
        ends[2:] *= weights.widening[1][:, None]
        return ends

    def _smoothed(self, points: Values) -> Weights:
        parts = [chunk[1] for chunk in self._chunks(points, False)]
        return Weights(*map(np.concatenate, zip(*parts, strict=True)))

    def _chunks(self, points: Values, follows: bool) -> Iterator[Chunk]:
        """Raw log weights, smoothed weights and moments, for a few points at a time."""
        pool, count = self.pool, row_count(points)
        size = row_count(pool.draws)
        table = self.table if follows else weighted.Standardised(np.zeros((size, 0)), 0.0, 1.0)
        per_chunk = max(1, _WEIGHTS_PER_CHUNK // size)
        if count * size >= _FEWEST_FOR_DEVICE and not pool.is_growing:
            kernel = self.problem.kernel(("weigh", size), lambda: Mapped(self._weigh, per_chunk))
            for _, chunk in kernel.chunks(points, pool.needed, pool.log_proposal, table):
                yield chunk
            return
        for where in batch_slices(count, -(-count // max(per_chunk, 64))):
            with np.errstate(all="ignore"):
                chunk = _summarise(pool.log_weights(take(points, where)), table)
            yield chunk

    def _weigh(self, point: Values, draws: Draws, proposal: Any, table: Any) -> Chunk:
        log_weights = self.pool.log_density_of_all(point, draws) - proposal
        return _summarise(jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights), table)

    def _results(
        self, log_weights: np.ndarray, weights: Weights, moments: Any, wanted: Collection[str]
    ) -> Results:
        # Nothing says how much mass lies around one fit and how much around another far from it.
        shares = self.pool.group_shares(weights.values)
        sound = is_reliable(weights) & (shares.max(axis=1) > _NEARLY_ALL)
        found = {"pareto_k": weights.pareto_k, "ess": weights.effective_size, "weighable": sound}
        found["reliable"] = sound.copy()
        with np.errstate(all="ignore"):
            if "posterior_kl" in wanted:
                kl = weights_kl(log_weights, self.pool.base_log_weights)
                found["posterior_kl"] = np.where(shares[:, 0] > _NEARLY_ALL, kl, np.nan)
            mean, sd, dominated = moments
            if {*MOMENTS, *ERRORS} & set(wanted):
                has_mean = weighted.has_mean(weights.values, self.table, dominated & sound[:, None])
                has_mean &= self._base_shapes < 0.7
                # A site whose own tail is heavy does not spoil a point for all the others.
                counts = (self._base_shapes < _LIGHT_TAIL) | (self.quantities.functions is not None)
                found["reliable"] &= has_mean[:, counts].all(axis=1)
                mean, sd = np.where(has_mean, mean, np.nan), np.where(has_mean, sd, np.nan)
                found |= {"posterior_mean": mean, "posterior_sd": sd}
                if set(ERRORS) & set(wanted):
                    errors = weighted.moment_errors(weights.values, self.table, mean, sd)
                    for name, error, factor in zip(ERRORS, errors, weights.widening, strict=True):
                        found[name] = error * factor[:, None]
        return found

    def _score(self, point: Values, draw: Values) -> Any:
        layout = self.problem.layout

        def log_density(step: Any) -> Any:
            return self.pool.sample.log_density(layout.shift(layout.values | point, step), draw)

        return jax.grad(log_density)(jnp.zeros(layout.size))

    def _fold_covariances(self, row: tuple[Values, Any], draws: Draws) -> Any:
        point, weights = row
        scores = each(lambda draw: self._score(point, draw), draws)
        scores = jnp.where(weights[:, None] > 0, scores, 0.0)
        scaled = (scores - weights @ scores) * jnp.sqrt(weights / (1 - weights @ weights))[:, None]
        padding = (0, -len(weights) % FOLDS)
        scaled = jnp.pad(scaled, (padding, (0, 0))).reshape(FOLDS, -1, scores.shape[1])
        return scaled.mT @ scaled, jnp.pad(weights, padding).reshape(FOLDS, -1).sum(axis=1)


def _summarise(log_weights: Any, table: weighted.Standardised) -> Chunk:
    weights = smooth(log_weights)
    return log_weights, weights, weighted.moments(weights.values, table)
