"""Each quantity under each of a list of changes, as plain numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lpi.analysis.evaluate import Evaluator
from lpi.distributions.written import Written
from lpi.numerics.quantiles import OUTLINE_SCORES
from lpi.posterior.interface import EVIDENCE, NO_ROUTE, REWEIGHTED, SUMMARIES
from lpi.problem.change import BASE, Change, as_points
from lpi.runtime.batching import take

OK, NEEDS_REFIT, NO_MEAN, NOT_CONVERGED = "ok", "needs a refit", "no finite mean", "not converged"
ESTIMATES = ("mean", "sd", "lower", "median", "upper")
# Normal scores of two quantiles, near the quartiles, whose distance stands in for an sd.
_MIDDLE = 0.6


@dataclass(frozen=True)
class Changes:
    """Arrays lead with the axis of changes, and then that of quantities. The base comes first."""

    changes: list[Change]
    labels: list[str]
    is_indicator: np.ndarray
    is_whole: np.ndarray
    estimates: dict[str, np.ndarray]
    errors: dict[str, np.ndarray]
    outline: np.ndarray  # quantiles at `OUTLINE_SCORES`, less the median
    status: np.ndarray
    first_order: np.ndarray  # a shift in sds, where a change is out of reach
    route: np.ndarray
    prior_kl: np.ndarray
    log_evidence: np.ndarray
    log_evidence_mcse: np.ndarray
    priors: list[dict[str, Written]]  # of the sites that each change touches

    @cached_property
    def has_moments(self) -> np.ndarray:
        """Where both a change and the base have a mean and an sd. Elsewhere the median is followed."""
        return np.isfinite(self.estimates["sd"] + self.estimates["sd"][0])

    @cached_property
    def spread(self) -> np.ndarray:
        """The sd of a Normal whose middle is as wide."""
        lower, upper = (np.argmin(np.abs(OUTLINE_SCORES - side * _MIDDLE)) for side in (-1, 1))
        return (self.outline[..., upper] - self.outline[..., lower]).astype(float) / (2 * _MIDDLE)

    @cached_property
    def unit(self) -> np.ndarray:
        """What a shift is measured in: the base's sd or, for a median, its spread."""
        # An event that every draw agrees on has only the sd that its error allows.
        sd = np.where(
            self.estimates["sd"][0] == 0, self.errors["mean"][0] ** 0.5, self.estimates["sd"][0]
        )
        return np.where(self.has_moments, sd, self.spread[0])

    @cached_property
    def shift(self) -> np.ndarray:
        centre = self._followed(self.estimates["mean"], self.estimates["median"], np.subtract)
        with np.errstate(all="ignore"):
            return centre / self.unit

    def _followed(
        self, of_moments: np.ndarray, of_middle: np.ndarray, against: np.ufunc
    ) -> np.ndarray:
        pairs = (against(values, values[0]) for values in (of_moments, of_middle))
        return np.where(self.has_moments, *pairs)

    def largest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The changes with the largest effects, and the quantity that each moves most.

        One that is out of reach takes its place by its first-order shift.
        """
        widening = self._followed(self.estimates["sd"], self.spread, np.subtract)
        with np.errstate(all="ignore"):
            sizes = np.abs([self.shift, widening * ~self.is_indicator / self.unit])
            errors = [(self.errors[name], self.errors["median"]) for name in ("mean", "sd")]
            # Reweighted draws share most of their error with the base's. New draws share none.
            shared, apart = (
                np.abs([self._followed(*pair, against) for pair in errors]) / self.unit
                for against in (np.subtract, np.hypot)
            )
            noise = np.where((self.route == REWEIGHTED)[:, None], shared, apart)
        # Less its error, so that noise does not pick the winner among many quantities.
        sure = np.fmax(np.fmax.reduce(sizes - noise), np.abs(self.first_order))
        size = np.fmax(np.fmax.reduce(sizes), np.abs(self.first_order))
        sure = np.where(np.isnan(sure), -np.inf, sure)
        order = np.argsort(-sure.max(axis=1, initial=-np.inf), kind="stable")
        rows = np.array([i for i in order if i and np.any(sure[i] > -np.inf)][:count], int)
        columns = np.array([sure[i].argmax() for i in rows], int)
        order = np.argsort(-size[rows, columns], kind="stable")
        return rows[order], columns[order]


def evaluate_changes(evaluator: Evaluator, changes: Sequence[Change]) -> Changes:
    """Those that are not valid are left out."""
    problem, posterior, every = evaluator.problem, evaluator.posterior, [BASE, *changes]
    points = as_points(evaluator.base, [change.values for change in every])
    prior_kl = problem.prior.kl(points)
    valid = ~np.isnan(prior_kl)
    if not valid.all() or evaluator.families:  # a valid change may have a KL that cannot be found
        valid = evaluator.valid(points)
    every, points = [c for c, kept in zip(every, valid, strict=True) if kept], take(points, valid)
    evidence = [name for name in EVIDENCE if name in posterior.offers]
    posterior.survey(points)
    found = evaluator.evaluate(points, [*SUMMARIES, "first_order", *evidence], True, valid[valid])

    is_answered = np.isfinite(found["posterior_sd"])
    failed = NEEDS_REFIT if evaluator.sample else NOT_CONVERGED
    status = np.where(is_answered, OK, np.where(found["no_mean"], NO_MEAN, failed))
    shown = np.where(status == failed, np.nan, 1.0)
    estimates = {name: found[f"posterior_{name}"] * shown for name in ESTIMATES}
    first_order = found.get("first_order", np.nan) * np.where(status == failed, 1.0, np.nan)
    missing = np.full(len(every), np.nan)
    return Changes(
        changes=every,
        labels=list(posterior.labels),
        is_indicator=posterior.is_indicator.copy(),
        is_whole=posterior.is_whole.copy(),
        estimates=estimates,
        errors={name: found[f"{name}_mcse"] * shown for name in ESTIMATES},
        outline=(found["outline"] - estimates["median"][..., None]).astype(np.float32),
        status=status.astype(object),
        first_order=first_order,
        route=np.where(np.all(status == failed, axis=1), NO_ROUTE, found["route"]),
        prior_kl=prior_kl[valid],
        log_evidence=found["log_evidence"] if evidence else missing,
        log_evidence_mcse=found["evidence_mcse"] if evidence else missing,
        priors=[problem.written_priors(change.values or problem.base_of_prior) for change in every],
    )
