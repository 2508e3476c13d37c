"""The posterior at other points, from weighted draws."""

from collections.abc import Callable, Collection
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from lpi.arrays import Array, DrawArrays, Points, PRNGKey, Values
from lpi.draws import Draws
from lpi.notes import Doubt
from lpi.numerics import boundary, importance
from lpi.numerics.eigen.sampled import FOLDS, top_of_folds
from lpi.numerics.quantiles import OUTLINE
from lpi.numerics.summaries import ERRORS, MOMENTS, Table, summarise
from lpi.posterior.anchors import Anchor, Reweighter
from lpi.posterior.carrier import Carrier
from lpi.posterior.interface import (
    EVIDENCE,
    LOCAL,
    NO_ROUTE,
    PREDICTIVE,
    REWEIGHTED,
    SUMMARIES,
    WEIGHTS,
    Results,
    Slope,
    slope_of_draws,
)
from lpi.posterior.predictions_at_points import Predictions
from lpi.posterior.quantities import Quantities
from lpi.posterior.routes import Answer, Router, is_at
from lpi.problem import Problem
from lpi.problem.parts import Predictand
from lpi.runtime.batching import Mapped, each, row_count, take
from lpi.sampling.sample import Sample

# An error in a mean, in sds, above which a run of its own is worth its cost.
_COARSE = 0.08
# With this few numbers in a draw, one program for every verb costs less than one for each.
_FEW_NUMBERS = 16


class SampledPosterior:
    is_exact = False

    def __init__(
        self,
        problem: Problem,
        sample: Sample,
        names: Collection[str],
        quantities: Quantities,
        most_runs: int | None,
        key: PRNGKey,
        predictand: Predictand | None,
    ) -> None:
        self.problem, self.sample, self.quantities = problem, sample, quantities
        if sum(sample.flat[name][0].size for name in sample.needed) <= _FEW_NUMBERS:
            names = {*names, *problem.base_of_prior}
        self.base: Values = {name: np.asarray(problem.base[name]) for name in names}
        self.reweighter = Reweighter(problem, sample, self.base)
        self.fitted = Anchor(sample.draws, self.base, REWEIGHTED, lambda: self._fitted_table[2])
        self.carrier = Carrier(self.reweighter, self.fitted, self._table_of, most_runs, key)
        self.router = Router(self.reweighter, self.carrier)
        self._predictions = predictand and Predictions(
            predictand, problem.layout, self._scores, key
        )
        self._last_anchor = self.fitted
        self.offers = [*WEIGHTS, *ERRORS, "ratio_mcse", *(EVIDENCE if sample.is_normalised else ())]

    @property
    def labels(self) -> list[str]:
        return self._fitted_table[0]

    @property
    def is_indicator(self) -> np.ndarray:
        return self.fitted.table.is_indicator

    @property
    def is_whole(self) -> np.ndarray:
        return self.fitted.table.is_whole

    @property
    def doubts(self) -> list[Doubt]:
        return [*self.sample.doubts, *self.carrier.doubts]

    @property
    def runs(self) -> dict[str, int]:
        return dict(self.carrier.runs)

    def at_base(self) -> Draws:
        return self.sample.draws

    def survey(self, points: Points) -> None:
        self.router.survey(self._completed(points))

    def evaluate(
        self, points: Points, wanted: Collection[str], prior: np.ndarray, one_by_one: bool
    ) -> Results:
        points = self._completed(points)
        found, is_open = self._blank(row_count(points), wanted), np.ones(row_count(points), bool)
        for answer in self.router.answers(points, is_open, one_by_one):
            reached = answer.weights.within_reach
            if (
                "first_order" in wanted
                and answer.anchor is self.fitted
                and self.sample.can_be_reweighted
            ):
                found["first_order"][answer.rows] = self._first_order(
                    answer, take(points, answer.rows)
                )
            shown = np.ones_like(reached) if answer.anchor is self.fitted else reached
            found["ess"][answer.rows[shown]] = answer.weights.effective_size[shown]
            if "pareto_k" in wanted and shown.any():
                shapes = importance.pareto_k(_rows_of(answer, shown).weights.values)
                found["pareto_k"][answer.rows[shown]] = shapes
            if reached.any():
                near = _rows_of(answer, reached)
                part = self._results(near, take(points, near.rows), wanted, prior[near.rows])
                for name in part.keys() & found:
                    found[name][near.rows] = part[name]
                is_open[near.rows] = part["is_lost"].any(axis=1) if "is_lost" in part else False
                if one_by_one and "is_lost" in part and answer.anchor is self.fitted:
                    is_open[near.rows] |= self._is_coarse(
                        part, is_at(take(points, near.rows), self.base)
                    )
        return found

    def slopes_near(self, point: Values) -> Callable[[Values], Slope] | None:
        if not point:
            return lambda _: self._slope(self.fitted, self.sample.draws.weights, self.sample.scores)
        anchor = self.router.anchor_near(self.base | point, self._last_anchor)
        if anchor is None:
            return None
        self._last_anchor = anchor  # a search settles only if it stays with the same draws

        def slope(other: Values) -> Slope:
            whole = self.base | other
            (answer,) = self.router.weighed(take(whole, None), np.zeros(1, int), anchor)
            return self._slope(anchor, answer.weights.values[0], self._scores(whole, anchor.draws))

        return slope

    def _completed(self, points: Points) -> Points:
        count = row_count(points)
        return {n: np.broadcast_to(v, (count, *v.shape)) for n, v in self.base.items()} | points

    @cached_property
    def _fitted_table(self) -> tuple[list[str], np.ndarray, Table]:
        """The labels, which of all the columns they are, and those columns."""
        labels, values = self.quantities.table(self.sample.followed)
        lowest, highest = values.min(axis=0), values.max(axis=0)
        is_finite = np.isfinite(lowest) & np.isfinite(highest)
        # Float32 leaves a constant such as a correlation's diagonal with rounding noise.
        is_one = (np.abs(lowest - 1) < 1e-6) & (np.abs(highest - 1) < 1e-6)
        is_certain = (lowest == highest) & np.isin(lowest, (0, 1))
        varies = (highest > lowest) & ~is_one
        kept = self.quantities.usable(labels, is_finite, varies, is_certain)
        labels = [label for label, wanted in zip(labels, kept, strict=True) if wanted]
        return labels, kept, Table(values if kept.all() else values[:, kept])

    def _table_of(self, draws: Draws) -> Table:
        values, kept = self.quantities.like(draws.flat, self.sample.followed), self._fitted_table[1]
        # Draws that were made mode by mode do not show the shape of the tails.
        return Table(values if kept.all() else values[:, kept], draws.log_weights is None)

    def _blank(self, count: int, wanted: Collection[str]) -> Results:
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys((*wanted, "ess"), ())
        for name in {*SUMMARIES, "first_order"} & set(wanted):
            shapes[name] = (len(self.labels), *[len(OUTLINE)] * (name == "outline"))
        if "posterior_direction" in wanted:
            shapes["posterior_direction"] = (self.problem.layout.size,)
        found = {name: np.full((count, *shape), np.nan) for name, shape in shapes.items()}
        if set(SUMMARIES) & set(wanted):
            found["no_mean"] = np.zeros((count, len(self.labels)), bool)
        flags = {name: np.zeros(count, bool) for name in ("reliable", "refitted")}
        return found | flags | {"route": np.full(count, NO_ROUTE, object)}

    def _results(
        self, answer: Answer, points: Points, wanted: Collection[str], prior: np.ndarray
    ) -> Results:
        anchor, weights, count = answer.anchor, answer.weights, len(answer.rows)
        found = {"reliable": np.ones(count, bool), "route": np.full(count, anchor.route, object)}
        found["refitted"] = is_at(points, anchor.point) & (anchor is not self.fitted)
        if summaries := set(SUMMARIES) & set(wanted):
            found |= summarise(weights.values, anchor.table, bool(summaries - {*MOMENTS, *ERRORS}))
            is_lacking = np.isnan(found["posterior_mean"]) & np.isfinite(anchor.table.values[0])
            # Weights cannot tell a mean that a change makes infinite from one that they miss.
            is_lost = is_lacking & anchor.table.has_mean if is_lacking.any() else is_lacking
            found["no_mean"], found["is_lost"] = is_lacking & ~is_lost, is_lost
            if self.quantities.functions:
                found["reliable"] = ~is_lost.any(axis=1)
        if {*EVIDENCE, "posterior_kl"} & set(wanted):
            level, error = anchor.log_mass()
            found["log_evidence"] = level + weights.log_mean
            found["evidence_mcse"] = np.hypot(error, weights.log_mean_error)
        if "posterior_kl" in wanted:
            from_base = answer.log_ratios
            if anchor is not self.fitted:
                with np.errstate(invalid="ignore"):
                    from_base = from_base - self.reweighter.log_ratios(
                        take(self.base, None), anchor
                    )
            found["posterior_kl"] = importance.divergence(
                weights.values, from_base, found["log_evidence"]
            )
        if {*LOCAL, "ratio_mcse"} & set(wanted):
            found |= self._local(points, weights.values, anchor.draws, prior)
        if self._predictions and set(PREDICTIVE) & set(wanted):
            whitening = prior if "predictive_ratio" in wanted else None
            found |= self._predictions.evaluate(answer, points, self.fitted, whitening)
        return found

    def _is_coarse(self, found: Results, is_base: np.ndarray) -> np.ndarray:
        """Whether a run of its own would do better than the fit's draws."""
        if self.sample.target is None:
            return np.zeros(len(is_base), bool)
        is_rough = (found["mean_mcse"] > _COARSE * found["posterior_sd"]) & ~self.is_indicator
        # A fit that falls short of its own posterior does so for the others too. HMC falls short
        # of tails that are heavy in its own coordinates (Livingstone et al., 2019).
        falls_short = is_rough[is_base].any() or (
            found["no_mean"][is_base].any() and self.carrier.has_long_tails
        )
        return is_rough.any(axis=1) | falls_short | (self.sample.has_another_family & ~is_base)

    def _first_order(self, answer: Answer, points: Points) -> np.ndarray:
        """The shift of each mean, in sds, if it followed its derivative all the way."""
        tilts = answer.log_ratios.copy()
        for row in tilts:
            is_finite = np.isfinite(row)
            row[~is_finite] = np.median(row[is_finite]) if is_finite.any() else 0.0
        moves = self.reweighter.moves_of_edges(points, self.fitted)
        if self.sample.edges is not None and (moved := np.isfinite(moves) & (moves != 0)).any():
            which = moved.any(axis=0)
            values = self.sample.edges.values(self.sample.flat)[:, which]
            scores = boundary.bound_scores(values, self.reweighter.edges_of(self.fitted)[which])
            tilts += np.where(moved, moves, 0)[:, which] @ np.nan_to_num(scores).T
        # Clipped, so that a quantity without a variance has a size too.
        tilts -= tilts.mean(axis=1, keepdims=True)
        values, shifts = self.fitted.table.values, []
        for start in range(0, values.shape[1], 512):
            block = np.clip(values[:, start : start + 512], -5, 5)
            with np.errstate(invalid="ignore"):
                shifts.append(tilts @ block / len(block) / block.std(axis=0))
        return np.hstack(shifts)

    def _slope(self, anchor: Anchor, weights: np.ndarray, scores: np.ndarray) -> Slope:
        table = anchor.table
        scores = scores.reshape(len(weights), -1)
        return slope_of_draws(weights, table.values, scores, table.centre, table.scale)

    def _needed(self, draws: Draws) -> DrawArrays:
        fitted = self.sample.flat
        return {n: draws.flat[n].astype(fitted[n].dtype, copy=False) for n in self.sample.needed}

    def _scores(self, point: Values, draws: Draws) -> np.ndarray:
        score = _scorer(self.problem, self.sample)
        kernel = self.problem.shared("scores", lambda: Mapped(lambda draw, at: score(at, draw)))
        return kernel(self._needed(draws), point)

    def _local(
        self, points: Points, weights: np.ndarray, draws: Draws, prior: np.ndarray
    ) -> Results:
        score = _scorer(self.problem, self.sample)

        def fold_covariances(row: tuple[Values, Array], draws: DrawArrays) -> tuple[Array, Array]:
            point, weights = row
            scores = each(lambda draw: score(point, draw), draws)
            scores = jnp.where(weights[:, None] > 0, scores, 0.0)
            roots = jnp.sqrt(weights / (1 - weights @ weights))[:, None]
            padding = (0, -len(weights) % FOLDS)
            scaled = jnp.pad((scores - weights @ scores) * roots, (padding, (0, 0)))
            scaled = scaled.reshape(FOLDS, -1, scores.shape[1])
            return scaled.mT @ scaled, jnp.pad(weights, padding).reshape(FOLDS, -1).sum(axis=1)

        kernel = self.problem.shared("folds", lambda: Mapped(fold_covariances, 8))
        chunks = kernel.chunks((points, weights), self._needed(draws))
        parts = [top_of_folds(folds, masses, prior[at]) for at, (folds, masses) in chunks]
        joined = map(np.concatenate, zip(*parts, strict=True))
        return dict(zip((*LOCAL, "ratio_mcse"), joined, strict=True))


def _scorer(problem: Problem, sample: Sample) -> Callable[[Values, Values], Array]:
    layout = problem.layout

    def score(point: Values, draw: Values) -> Array:
        def log_density(step: Array) -> Array:
            return sample.log_density(layout.shift(layout.values | point, step), draw)

        return jax.grad(log_density)(jnp.zeros(layout.size))

    return score


def _rows_of(answer: Answer, chosen: np.ndarray) -> Answer:
    if chosen.all():
        return answer
    return Answer(answer.anchor, *take((answer.rows, answer.log_ratios, answer.weights), chosen))
