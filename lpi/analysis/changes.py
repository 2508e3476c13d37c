"""Each quantity under the named finite changes of the prior."""

import numpy as np

from lpi.analysis.evaluate import Evaluator
from lpi.analysis.local import Influence
from lpi.analysis.moves import Move, as_points, moves
from lpi.posterior.interface import ERRORS, MOMENTS, indicators
from lpi.runtime.batching import take

OK, NEEDS_REFIT, NO_MEAN, NOT_CONVERGED = "ok", "needs a refit", "no finite mean", "not converged"

_ESTIMATES = (*MOMENTS, *ERRORS)


class Changes:
    """Arrays are shaped (move, quantity). The first move is the base itself."""

    def __init__(self, evaluator: Evaluator, influence: Influence | None) -> None:
        self.evaluator, self.labels = evaluator, evaluator.posterior.labels
        every = [Move("base", "", {}), *moves(evaluator.problem, influence)]
        every = list({move.title: move for move in every}.values())
        points = as_points(evaluator.base, [move.values for move in every])
        prior_kl = evaluator.problem.prior.kl(points)
        valid = ~np.isnan(prior_kl)
        if not valid.all():  # a valid change may have a KL that cannot be found
            valid = evaluator.valid(points)
        self.moves = [move for move, kept in zip(every, valid, strict=True) if kept]
        self.points, self.prior_kl = take(points, valid), prior_kl[valid]
        while evaluator.rescue(self.points, MOMENTS):
            pass
        found = evaluator.posterior.evaluate(self.points, _ESTIMATES)
        self.weighable = found.get("weighable", np.ones(len(self.moves), bool))
        self.pareto_k = found.get("pareto_k")
        hide = np.where(self.weighable[:, None], 1.0, np.nan)
        self.mean, self.sd, self.mean_mcse, self.sd_mcse = (found[n] * hide for n in _ESTIMATES)
        failed = NEEDS_REFIT if evaluator.pool else NOT_CONVERGED
        lacking = np.where(np.isnan(self.sd[0]) & self.weighable[:, None], NO_MEAN, failed)
        self.status = np.where(np.isnan(self.sd), lacking, OK)
        self.is_indicator = indicators(evaluator.posterior, self.mean[0], self.sd[0])

    def largest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The moves with the largest effects, and the quantity that each moves most."""
        with np.errstate(invalid="ignore"):
            shifts = np.abs([self.mean - self.mean[0], (self.sd - self.sd[0]) * ~self.is_indicator])
            noise = np.abs([self.mean_mcse - self.mean_mcse[0], self.sd_mcse - self.sd_mcse[0]])
            # Less its error, so that noise does not pick the winner among many quantities.
            sure = np.nan_to_num((shifts - noise).max(axis=0) / self.sd[0], nan=-np.inf)
        order = np.argsort(-sure.max(axis=1, initial=-np.inf), kind="stable")
        rows = np.array([i for i in order if i and np.isfinite(sure[i]).any()][:count], int)
        columns = np.array([sure[i].argmax() for i in rows], int)
        order = np.argsort(-shifts[:, rows, columns].max(axis=0) / self.sd[0, columns])
        return rows[order], columns[order]

    def intervals(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Ends and their errors, shaped (4, row, column). A quantile needs no finite mean."""
        found = np.full((4, len(rows), len(columns)), np.nan)
        if (sound := self.weighable[rows]).any() and len(columns):
            points = take(self.points, rows[sound])
            found[:, sound] = self.evaluator.posterior.intervals(points, columns)
        return np.where(np.isin(self.status[np.ix_(rows, columns)], (OK, NO_MEAN)), found, np.nan)
