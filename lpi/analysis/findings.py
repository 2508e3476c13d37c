"""Everything that a report says, worked out once and held as plain data."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lpi.analysis import diagnostics
from lpi.analysis.changes import Changes, evaluate_changes, valid_changes
from lpi.analysis.default_changes import default_changes
from lpi.analysis.evaluate import Evaluator
from lpi.analysis.quantity_ratios import QuantityRatios, quantity_ratios
from lpi.arrays import Values
from lpi.errors import InputError, listing
from lpi.notes import Doubt, Doubted, Omission
from lpi.posterior.local import Influence, metric_of, of_distribution
from lpi.posterior.predictive import Prediction
from lpi.problem import Problem
from lpi.problem.change import BASE, Change
from lpi.sampling.sample import Sample


@dataclass(frozen=True)
class Sampling:
    """How the posterior's draws came about."""

    chains: int
    length: int
    counts_from_one: bool  # whether their own indices did
    can_sample: bool  # whether there was a model to sample further
    runs: dict[str, int]  # by route


@dataclass(frozen=True)
class Findings:
    labels: list[str]
    hyper: Values
    sites: dict[str, list[str]]  # those that each label feeds
    families: dict[str, str]
    omissions: dict[str, Omission]
    doubts: list[Doubt]
    prior_fisher: np.ndarray
    prior_method: str
    posterior: Influence | None
    predictive: Influence | None
    by_label: dict[str, np.ndarray]
    ratios: QuantityRatios
    changes: Changes
    pressures: dict[str, diagnostics.Pressure]
    sampling: Sampling | None


def local_influence(evaluator: Evaluator) -> tuple[Influence | None, Influence | None]:
    """Of the posterior and of the predictive, at the base."""
    problem = evaluator.problem
    if not problem.layout.size:
        return None, None
    metric = metric_of(problem)
    posterior = of_distribution(problem.posterior, metric, "posterior")
    if problem.predictive is not None:
        return posterior, of_distribution(problem.predictive, metric, "predictive")
    if evaluator.predictand is None or evaluator.sample is None:
        return posterior, None
    sample = evaluator.sample
    prediction = Prediction(evaluator.predictand, sample.flat, problem.layout, evaluator.key)
    return posterior, prediction.influence(sample.scores, metric, posterior.ratio)


def assess(
    evaluator: Evaluator,
    asked: Sequence[Change] | None,
    evaluator_of: Callable[[Problem, int], Evaluator],
) -> Findings:
    """`asked` stands in place of lpi's own changes.

    `evaluator_of` makes an evaluator like this one for another problem, given the runs made so far.
    """
    problem, sample = evaluator.problem, evaluator.sample
    posterior, predictive = local_influence(evaluator)
    evaluators = [evaluator]

    def runs() -> Counter[str]:
        return sum((Counter(each.posterior.runs) for each in evaluators), Counter())

    def admitting(change: Change) -> Evaluator:
        evaluators.append(evaluator_of(problem.admitting(change), runs().total()))
        return evaluators[-1]

    changes = evaluate_changes(evaluator, _valid(evaluator, asked, posterior), admitting)
    slopes = evaluator.posterior.slopes_near({})
    assert slopes is not None
    ratios = quantity_ratios(slopes({}), posterior, np.isfinite(changes.estimates["mean"][0]))

    doubts = list(dict.fromkeys(doubt for each in evaluators for doubt in each.posterior.doubts))
    if posterior is not None and posterior.method == "monte_carlo":
        scored: Sample = sample or evaluator.families[0].sample
        doubts += diagnostics.doubts_of_score(scored.scores @ posterior.vector)
    by_label = _by_label(evaluator, posterior, predictive)
    if posterior is not None and sample is not None and problem.roles:
        is_mixed = not any(doubt.kind is Doubted.UNMIXED for doubt in doubts)
        diagnoses = diagnostics.diagnose(problem, posterior, sample.scores)
        by_label["diagnosis"] = np.array(diagnoses if is_mixed else [""] * len(diagnoses), object)

    sampling, pressures = None, {}
    if sample is not None:
        draws = sample.draws
        sampling = Sampling(
            *draws.shape, draws.counts_from_one, sample.refit is not None, dict(runs())
        )
        for name, bound in problem.bounds.items():
            pressures[name] = diagnostics.pressure_on(bound, draws.values[bound.site])
    members = [(n, member) for n, member in problem.layout.members.items() if n in problem.roles]
    return Findings(
        labels=list(problem.layout.labels),
        hyper=problem.hyper,
        sites={label: list(problem.roles[n].sites) for n, m in members for label in m.labels},
        families=dict(problem.families),
        omissions=dict(problem.omissions),
        doubts=doubts,
        prior_fisher=problem.prior.fisher.matrix.copy(),
        prior_method=problem.prior.fisher.method,
        posterior=posterior,
        predictive=predictive,
        by_label=by_label,
        ratios=ratios,
        changes=changes,
        pressures=pressures,
        sampling=sampling,
    )


def _valid(
    evaluator: Evaluator, asked: Sequence[Change] | None, influence: Influence | None
) -> list[Change]:
    """One of lpi's own that is not valid is left out. One of the user's is an error."""
    changes = default_changes(evaluator.problem, influence) if asked is None else asked
    valid = valid_changes(evaluator, [BASE, *changes])[1:]
    if asked is not None and not valid.all():
        change = asked[int(np.argmin(valid))]
        raise InputError(
            f"The change {change.title!r} is not valid: it takes {listing(list(change.values))} "
            "out of range."
        )
    return list(itertools.compress(changes, valid))


def _by_label(
    evaluator: Evaluator, posterior: Influence | None, predictive: Influence | None
) -> dict[str, np.ndarray]:
    layout, fisher = evaluator.problem.layout, evaluator.problem.prior.fisher
    information = np.diagonal(fisher.matrix)
    prior_error = np.diagonal(fisher.mcse) / information
    columns = {"value": layout.flatten(layout.values)}
    for prefix, influence in (("", posterior), ("predictive_", predictive)):
        if influence is not None:
            ratio = np.maximum(np.diagonal(influence.fisher), 0) / information
            error = np.hypot(influence.own_mcse / information, ratio * prior_error)
            own = {
                "ratio": ratio,
                "mcse": error,
                "share": influence.shares,
                "direction": influence.vector,
            }
            columns |= {prefix + name: value for name, value in own.items()}
    return columns
