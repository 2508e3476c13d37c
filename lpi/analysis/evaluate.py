"""Evaluate a problem under changes. Report rows, sweeps, paths and searches come through here."""

from collections.abc import Collection, Mapping
from typing import Literal

import jax.numpy as jnp
import numpy as np

from lpi.arrays import Array, Points, PRNGKey, Values
from lpi.errors import InputError
from lpi.families.family import Family
from lpi.numerics.eigen.batched import MOST_UNROLLED, top_pair, top_pairs
from lpi.numerics.summaries import MOMENTS, QUANTILES
from lpi.posterior.exact import ExactPosterior
from lpi.posterior.interface import LOCAL, PREDICTIVE, Posterior, Results
from lpi.posterior.quantities import Quantities, Wanted
from lpi.posterior.sampled import SampledPosterior
from lpi.problem import Problem
from lpi.problem.parts import Predictand
from lpi.runtime.batching import Mapped, row_count, take

Refits = int | Literal["auto"]
_CACHED_ENTRIES = 2**16  # of the matrices that the looped solver passes over again and again
_NEED_INFORMATION = {*LOCAL, "ratio_mcse", "predictive_ratio"}


class Evaluator:
    """Points are dicts of arrays over the constants in `names`, with one row per point."""

    def __init__(
        self,
        problem: Problem,
        names: Collection[str],
        quantities: Wanted,
        max_refits: Refits,
        key: PRNGKey,
        predictand: Predictand | None = None,
    ) -> None:
        most = _most_runs(max_refits)
        self.problem, self.key, self.predictand = problem, key, predictand
        self.base = {name: np.asarray(problem.base[name]) for name in names}
        self.posterior: Posterior
        self.families = [problem.predictive] if problem.predictive else []
        known = problem.posterior
        if isinstance(known, Family):
            self.sample = None
            self.families.insert(0, known)
            self.posterior = ExactPosterior(known, Quantities(quantities, {}))
            if quantities is None:
                self.posterior = problem.shared("posterior", lambda: self.posterior)
        else:
            self.sample = known
            followed = Quantities(quantities, known.draws.coordinates)
            self.posterior = SampledPosterior(
                problem, known, names, followed, most, key, predictand
            )

    @property
    def available(self) -> list[str]:
        names = [*LOCAL, "prior_kl", "posterior_kl", *MOMENTS, "reliable"]
        names += PREDICTIVE if self.problem.predictive or self.predictand else ()
        names += [*self.posterior.offers, *QUANTILES]
        return [n for n in names if self.problem.layout.size or n not in _NEED_INFORMATION]

    @property
    def points_at_once(self) -> int:
        """Enough to keep the cores busy, and few enough that progress shows."""
        if self.sample:
            return 4096
        methods = {self.problem.prior.fisher.method, *(f.fisher.method for f in self.families)}
        if "monte_carlo" in methods:
            return 256
        return 2**17 if "quadrature" in methods else 2**20

    def survey(self, points: Points) -> None:
        """Prepares for points like these. A mode that the fit missed would show here."""
        if self.sample and self.sample.target and (valid := self.valid(points)).any():
            self.posterior.survey(take(points, valid))

    def evaluate(
        self,
        points: Points,
        wanted: Collection[str],
        one_by_one: bool = False,
        valid: np.ndarray | None = None,
    ) -> Results:
        """`valid`, `reliable` and what is wanted. Estimates are NaN where they cannot be made."""
        found = self._closed_local(points) if set(LOCAL) & set(wanted) else {}
        if valid is None:
            valid = found.pop("valid") if found else self.valid(points)
        rest = [name for name in wanted if name not in found and name != "reliable"]
        reliable = valid
        if rest or self.sample:
            # The base stands in for an invalid point, so that no solver meets one.
            safe = points if valid.all() else _replace_rows(points, ~valid, self.base)
            found |= self._estimates(safe, rest, one_by_one)
            reliable = valid & found["reliable"]
        essential = {"posterior_ratio", "prior_kl", *PREDICTIVE}
        if not self.sample:  # from draws, all else can be known where this is not
            essential.add("posterior_kl")
        for name in essential & set(wanted):
            reliable = reliable & ~np.isnan(found[name])
        if not valid.all():
            for name in found.keys() - {"route"}:
                found[name][~valid] = False if found[name].dtype == bool else np.nan
        return found | {"valid": valid, "reliable": reliable}

    def valid(self, points: Points) -> np.ndarray:
        if not self.sample:
            every = [
                f for f in (*self.problem.prior.blocks, *self.families) if isinstance(f, Family)
            ]
            together = Mapped(
                lambda point: jnp.stack([f.is_valid(point) for f in every]).all(),
                most_if_iterative=8,
            )
            return self.problem.shared("valid", lambda: together)(points)
        holds = self.problem.prior.valid(points)
        for family in self.families:
            holds &= family.valid(points)
        return holds

    def shifted(self, steps: np.ndarray) -> Points:
        """The base moved by each row of `steps`."""
        rows = [self.problem.layout.shift(self.problem.base, step) for step in steps]
        return {name: np.stack([np.asarray(row[name]) for row in rows]) for name in self.base}

    def _estimates(self, points: Points, wanted: Collection[str], one_by_one: bool) -> Results:
        problem = self.problem
        prior = np.zeros((row_count(points), 0, 0))
        if _NEED_INFORMATION & set(wanted):
            prior = problem.prior.fisher_at(points)
        found = self.posterior.evaluate(points, wanted, prior, one_by_one)
        if "prior_kl" in wanted:
            found["prior_kl"] = problem.prior.kl(points)
        if problem.predictive and "predictive_ratio" in wanted:
            found["predictive_ratio"] = top_pairs(problem.predictive.fisher_at(points), prior)[0]
        if problem.predictive and "predictive_kl" in wanted:
            found["predictive_kl"] = problem.predictive.kl(points)
        return found

    def _closed_local(self, points: Points) -> Results:
        """Where both families have closed forms, one kernel goes from a point to its answer."""
        prior, family = self.problem.prior, self.problem.prior.blocks[0]
        if self.sample or self.problem.predictive or not isinstance(family, Family):
            return {}
        posterior = self.families[0]
        is_closed = posterior.has_closed_form and family.has_closed_form
        if not is_closed or len(prior.blocks) > 1 or not prior.kept.all():
            return {}

        def matrices(point: Values) -> tuple[Array, ...]:
            valid = family.is_valid(point) & posterior.is_valid(point)
            unroll = prior.layout.size == 2
            return *(f.closed_fisher(point, unroll=unroll) for f in (posterior, family)), valid

        def solve(chunk: tuple[Array, ...]) -> Values:
            ratio, direction = top_pair(*(jnp.moveaxis(matrix, 0, -1) for matrix in chunk[:2]))
            return {"posterior_ratio": ratio, "posterior_direction": direction.T, "valid": chunk[2]}

        size = prior.layout.size
        rows = 2**15 if size <= MOST_UNROLLED else max(16, _CACHED_ENTRIES // size**2)
        return self.problem.shared("closed_local", lambda: Mapped(matrices, rows, solve))(points)


def _most_runs(max_refits: Refits) -> int | None:
    if isinstance(max_refits, str) and max_refits == "auto":
        return None
    if not isinstance(max_refits, int | np.integer) or max_refits < 0:
        raise InputError(
            f'max_refits must be "auto" or a whole number, 0 or more, not {max_refits!r}.'
        )
    return int(max_refits)


def _replace_rows(points: Points, rows: np.ndarray, base: Mapping[str, Array]) -> Points:
    return {
        n: np.where(rows.reshape(-1, *[1] * (v.ndim - 1)), base[n], v) for n, v in points.items()
    }
