"""Evaluate a problem at other hyperparameters. Sweeps, paths, changes and searches share this."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from lpi.analysis.reweighted_predictions import Predictions
from lpi.arrays import Values
from lpi.errors import InputError
from lpi.families.family import Family
from lpi.numerics.eigen.batched import MOST_COMPILED, top_pair, top_pairs
from lpi.posterior.exact import FamilyPosterior
from lpi.posterior.interface import ERRORS, MOMENTS, Posterior, Results
from lpi.posterior.pool import Pool
from lpi.posterior.quantities import Quantities
from lpi.posterior.sampled import Reweighted
from lpi.problem import Predictand, Problem
from lpi.runtime.batching import Mapped, row_count, take

LOCAL = ("posterior_ratio", "posterior_direction")
PREDICTIVE = ("predictive_ratio", "predictive_kl")
WEIGHTS = ("pareto_k", "ess", "refitted")
SAMPLED = (*WEIGHTS, *ERRORS, "ratio_mcse")

_POINTS_TO_CHOOSE_FROM = 12


class Evaluator:
    """Points are dicts of arrays over the constants in `names`, with one row per point."""

    def __init__(
        self,
        problem: Problem,
        names: Collection[str],
        quantities: Any = None,
        max_refits: int = 0,
        key: Any = None,
        predictand: Predictand | None = None,
    ) -> None:
        if not isinstance(max_refits, int | np.integer) or max_refits < 0:
            raise InputError(f"max_refits must be a whole number, 0 or more, not {max_refits!r}.")
        self.problem, self.max_refits, self.key = problem, max_refits, key
        self.base = {name: np.asarray(problem.base[name]) for name in names}
        self.predictand = predictand
        self.pool: Pool | None = None
        self.posterior: Posterior
        followed = Quantities(quantities, problem.coordinates)
        if (sample := problem.sample) is not None:
            self.pool = Pool(problem, sample, self.base, key)
            self.posterior = Reweighted(problem, self.pool, followed)
            if max_refits:
                self.pool.require_refits()
        else:
            family = problem.posterior
            assert isinstance(family, Family)
            shared = problem.kernel(
                "posterior", lambda: FamilyPosterior(family, Quantities(None, {}))
            )
            self.posterior = shared if quantities is None else FamilyPosterior(family, followed)
        self._predictions: Predictions | None = None

    @property
    def available(self) -> list[str]:
        has_predictive = self.problem.predictive or self.predictand
        names = [*LOCAL, "prior_kl", "posterior_kl", *MOMENTS, "reliable"]
        names += [*(PREDICTIVE if has_predictive else ()), *(SAMPLED if self.pool else ())]
        lacking = () if self.problem.layout.size else (*LOCAL, "ratio_mcse", "predictive_ratio")
        return [name for name in names if name not in lacking]

    @property
    def points_at_once(self) -> int:
        """Enough to keep the cores busy, and few enough that progress shows."""
        if self.pool:
            return 4096
        methods = {self.problem.prior.fisher.method, self.problem.posterior.fisher.method}  # type: ignore[union-attr]
        return 2**20 if methods == {"kl"} else 256

    @property
    def doubts(self) -> list[str]:
        return self.pool.doubts if self.pool else []

    def evaluate(self, points: Values, wanted: Collection[str]) -> Results:
        """`valid`, `reliable` and what is wanted. Estimates are NaN where they cannot be made."""
        fast = self._closed_local(points) if set(LOCAL) & set(wanted) else None
        valid = fast.pop("valid") if fast else self.valid(points)
        found = fast or {}
        rest = [name for name in wanted if name not in found and name != "reliable"]
        reliable = valid
        if rest or self.pool:
            # The base stands in for an invalid point, so that no solver meets one.
            safe = points if valid.all() else _replace_rows(points, ~valid, self.base)
            found |= self._estimates(safe, rest)
            reliable = valid & found["reliable"]
        # Around a refit far from the base, all is known but the posterior's KL from it.
        needed = {"posterior_ratio", "prior_kl", *PREDICTIVE, "" if self.pool else "posterior_kl"}
        for name in needed & set(found):
            reliable = reliable & ~np.isnan(found[name])
        if not valid.all():
            for value in found.values():
                value[~valid] = False if value.dtype == bool else np.nan
        return found | {"valid": valid, "reliable": reliable}

    def valid(self, points: Values) -> np.ndarray:
        holds = self.problem.prior.valid(points)
        for family in (self.problem.posterior, self.problem.predictive):
            holds &= family.valid(points) if isinstance(family, Family) else True
        return holds

    def rescue(self, points: Values, wanted: Collection[str]) -> bool:
        """Spends refits on the points that fail, and says whether it added any.

        A new fit changes every point's weights, so callers then look at all of them again.
        """
        if self.pool is None or self.pool.attempts >= self.max_refits:
            return False
        before, self.pool.is_growing = len(self.pool.fits), True
        judged = MOMENTS if {*MOMENTS, *ERRORS} & set(wanted) else ()
        waiting = np.flatnonzero(self.valid(points) & ~self.pool.was_tried(points))
        some, sizes = waiting, np.zeros(row_count(points))
        while len(some) and self.pool.attempts < self.max_refits:
            found = self.posterior.evaluate(take(points, some), judged)
            sizes[some], failing = np.nan_to_num(found["ess"]), some[~found["reliable"]]
            done = some[found["reliable"]]
            if len(failing):
                # Far out, but not at the very edge, a fit has the most failing points around it.
                chosen = failing[np.argsort(sizes[failing])[len(failing) // 10]]
                self.pool.refit(take(points, chosen))
                done = np.append(done, chosen)
            # After the first look, a spread of the failing points is enough to choose from.
            waiting = np.setdiff1d(waiting, done)
            stride = 1 + len(waiting) // _POINTS_TO_CHOOSE_FROM
            some = waiting[np.argsort(sizes[waiting])][::stride]
        self.pool.is_growing = False
        return len(self.pool.fits) > before

    def _estimates(self, points: Values, wanted: Collection[str]) -> Results:
        problem, count = self.problem, row_count(points)
        found = self.posterior.evaluate(points, wanted)
        if "prior_kl" in wanted:
            found["prior_kl"] = problem.prior.kl(points)
        is_local = {*LOCAL, "ratio_mcse"} & set(wanted)
        needs_prior = is_local or "predictive_ratio" in wanted
        prior = problem.prior.fisher_at(points) if needs_prior else np.zeros((count, 0, 0))
        if is_local:
            found |= self.posterior.local(points, prior)
        if problem.predictive is not None:
            if "predictive_ratio" in wanted:
                found["predictive_ratio"] = top_pairs(problem.predictive.fisher_at(points), prior)[
                    0
                ]
            if "predictive_kl" in wanted:
                found["predictive_kl"] = problem.predictive.kl(points)
        elif set(PREDICTIVE) & set(wanted):
            assert self.predictand and isinstance(self.posterior, Reweighted)
            self._predictions = self._predictions or Predictions(self.predictand, self.posterior)
            found |= self._predictions.evaluate(points, prior, found["reliable"])
        return found

    def _closed_local(self, points: Values) -> Results | None:
        """Where both families have closed forms, one kernel goes from a point to its answer."""
        prior, posterior = self.problem.prior, self.problem.posterior
        family = prior.blocks[0]
        if not (isinstance(posterior, Family) and isinstance(family, Family)):
            return None
        if not (posterior.has_closed_form and family.has_closed_form and prior.kept.all()):
            return None
        if prior.layout.size > MOST_COMPILED or self.problem.predictive is not None:
            return None

        def matrices(point: Values) -> Any:
            valid = family.is_valid(point) & posterior.is_valid(point)
            unroll = prior.layout.size == 2
            return *(f.closed_fisher(point, unroll=unroll) for f in (posterior, family)), valid

        def solve(chunk: Any) -> Results:
            ratio, direction = top_pair(*(jnp.moveaxis(matrix, 0, -1) for matrix in chunk[:2]))
            return {"posterior_ratio": ratio, "posterior_direction": direction.T, "valid": chunk[2]}

        return self.problem.kernel("closed_local", lambda: Mapped(matrices, 2**15, solve))(points)


def _replace_rows(points: Values, rows: np.ndarray, base: Values) -> Values:
    return {
        n: np.where(rows.reshape(-1, *[1] * (v.ndim - 1)), base[n], v) for n, v in points.items()
    }


def shifted_points(problem: Problem, steps: np.ndarray, names: Collection[str]) -> Values:
    """The base moved by each row of `steps`, as points over `names`."""
    rows = [problem.layout.shift(problem.base, step) for step in steps]
    return {name: np.stack([np.asarray(row[name]) for row in rows]) for name in names}
