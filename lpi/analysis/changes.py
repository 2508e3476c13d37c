"""Each quantity under each of a list of changes, as plain numbers."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lpi.analysis.evaluate import Evaluator
from lpi.arrays import Points
from lpi.distributions.written import Written, as_text
from lpi.numerics.quantiles import OUTLINE_SCORES
from lpi.posterior.interface import EVIDENCE, NO_ROUTE, REWEIGHTED, SUMMARIES, Results
from lpi.problem.change import BASE, SWITCH, Change, as_points
from lpi.runtime.batching import row_count, take

OK, NEEDS_REFIT, NO_MEAN, NOT_CONVERGED = "ok", "needs a refit", "no finite mean", "not converged"
ESTIMATES = ("mean", "sd", "lower", "median", "upper")
# Normal scores of two quantiles, near the quartiles, whose distance stands in for an sd.
_MIDDLE = 0.6


@dataclass(frozen=True)
class Changes:
    """Arrays lead with the axis of changes, and then that of quantities. The base comes first."""

    changes: list[Change]  # with no `priors`, which may not pickle
    new_priors: list[dict[str, str]]  # those, in words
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
    priors: list[dict[str, Written] | None]  # of the sites that each change touches, if known

    @cached_property
    def has_moments(self) -> np.ndarray:
        """Where both a change and the base have a mean. Elsewhere the median is followed."""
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


def valid_changes(evaluator: Evaluator, changes: Sequence[Change]) -> np.ndarray:
    """Whether each one's values of the problem's own constants are valid."""
    points = as_points(dict(evaluator.base), [change.values for change in changes])
    valid = ~np.isnan(evaluator.problem.prior.kl(points))
    # A valid change may have a KL that cannot be found.
    return valid if valid.all() and not evaluator.families else evaluator.valid(points)


def _results(evaluator: Evaluator, points: Points) -> Results:
    """At valid points, of which the first is the base."""
    count = row_count(points)
    evidence = [name for name in EVIDENCE if name in evaluator.posterior.offers]
    evaluator.posterior.survey(points)
    wanted = [*SUMMARIES, "first_order", *evidence]
    found = evaluator.evaluate(points, wanted, one_by_one=True, valid=np.ones(count, bool))
    unknown = dict.fromkeys(EVIDENCE, np.full(count, np.nan))
    return unknown | {"first_order": np.full(found["no_mean"].shape, np.nan)} | found


def evaluate_changes(
    evaluator: Evaluator, changes: Sequence[Change], admitting: Callable[[Change], Evaluator]
) -> Changes:
    """`admitting` gives the evaluator for a change that alters the model itself."""
    problem, posterior, every = evaluator.problem, evaluator.posterior, [BASE, *changes]
    alters = np.array([change.alters_model for change in every])
    points = as_points(dict(evaluator.base), [change.values for change in every])
    parts = [_results(evaluator, take(points, ~alters))]
    for change in itertools.compress(every, alters):
        both = _results(admitting(change), {SWITCH: np.array([0.0, 1.0])})
        parts.append(take(both, [1]))
    order = np.argsort(np.argsort(alters, kind="stable"))
    found = {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    is_answered = np.isfinite(found["posterior_sd"])
    failed = NEEDS_REFIT if evaluator.sample else NOT_CONVERGED
    status = np.where(is_answered, OK, np.where(found["no_mean"], NO_MEAN, failed))
    shown = np.where(status == failed, np.nan, 1.0)
    estimates = {name: found[f"posterior_{name}"] * shown for name in ESTIMATES}
    first_order = found["first_order"] * np.where(status == failed, 1.0, np.nan)
    return Changes(
        changes=[replace(change, priors={}) for change in every],
        new_priors=[{site: as_text(new) for site, new in c.priors.items()} for c in every],
        labels=list(posterior.labels),
        is_indicator=posterior.is_indicator.copy(),
        is_whole=posterior.is_whole.copy(),
        estimates=estimates,
        errors={name: found[f"{name}_mcse"] * shown for name in ESTIMATES},
        outline=(found["outline"] - estimates["median"][..., None]).astype(np.float32),
        status=status.astype(object),
        first_order=first_order,
        route=np.where(np.all(status == failed, axis=1), NO_ROUTE, found["route"]),
        prior_kl=np.where(alters, np.nan, problem.prior.kl(points)),
        log_evidence=found["log_evidence"],
        log_evidence_mcse=found["evidence_mcse"],
        priors=[
            None if c.alters_model else problem.written_priors(c.values or problem.base_of_prior)
            for c in every
        ],
    )
