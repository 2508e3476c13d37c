"""What the draws say of their own quality, of conflict with the prior, and of its bounds."""

from typing import NamedTuple

import numpy as np

from lpi.analysis.local import Influence
from lpi.errors import listing
from lpi.families.sample import Draws, Sample
from lpi.numerics.boundary import pressure
from lpi.numerics.mcse import effective_size, r_hat
from lpi.numerics.pareto import tail_shape
from lpi.problem import Bound, Problem

_WORST_R_HAT = 1.05
_FEWEST_EFFECTIVE = 100
_INFLUENTIAL = 0.5
_SURPRISING = 2.0
_PRESSED = 0.05

CONFLICT, UNINFORMED, INFORMED = "conflict", "uninformed", "informed"
UNMIXED = "The chains have not mixed"


def unmixed(draws: Draws) -> dict[str, float]:
    """The sites whose chains disagree, with their R-hat."""
    worst = {name: float(np.max(r_hat(value), initial=1)) for name, value in draws.items()}
    return {name: value for name, value in worst.items() if value > _WORST_R_HAT}


def doubts(sample: Sample, direction: np.ndarray | None = None) -> list[str]:
    """Reasons to distrust estimates from these draws; `direction` is the one that was measured."""
    found = list(sample.doubts)
    if poor := unmixed(sample.draws):
        found.append(
            f"{UNMIXED}: R-hat reaches {max(poor.values()):.2f} for "
            f"{listing(list(poor))}. Run them longer, or reparameterise."
        )
    if sample.divergences:
        found.append(
            f"The sampler had {sample.divergences:,} divergences, so its draws may miss part of "
            "the posterior. Raise target_accept_prob, or reparameterise."
        )
    if direction is not None:
        score = sample.scores @ direction
        squares = (score - score.mean()) ** 2
        size = min(effective_size(score), effective_size(squares))
        if size < _FEWEST_EFFECTIVE:
            found.append(
                f"The effective sample size (ESS) of the score is only {size:.0f}. Take more draws."
            )
        if (shape := tail_shape(squares.ravel())) > 0.7:
            found.append(
                f"The scores are heavy-tailed (Pareto k = {shape:.2f}), so the ratio and its "
                "error may both be too small. Take more draws and see whether it grows."
            )
    return found


def diagnose(problem: Problem, influence: Influence) -> list[str]:
    """For each label: whether the data override it, say little of it, or conflict with it.

    The posterior mean of a score is the slope of the log marginal likelihood. If the prior
    generated the data, its variance is at most the prior's information; beyond that is conflict.
    """
    layout, information = problem.layout, np.diagonal(influence.metric.matrix)
    assert isinstance(problem.posterior, Sample)
    surprise = np.abs(problem.posterior.scores.mean(axis=(0, 1))) / np.sqrt(information)
    matters = np.diagonal(influence.fisher) >= _INFLUENTIAL * information
    matters |= (influence.shares >= 0.1) & (influence.ratio >= _INFLUENTIAL)
    conflict = surprise > _SURPRISING
    for name, where in layout.slices.items():
        # A location and a scale of one prior conflict with the data together.
        for other, there in layout.slices.items():
            if problem.sites[other] == problem.sites[name]:
                theirs = surprise[there] > _SURPRISING
                conflict[where] |= theirs if len(theirs) == len(conflict[where]) else theirs.any()
    return np.where(matters, np.where(conflict, CONFLICT, UNINFORMED), INFORMED).tolist()


class Pressure(NamedTuple):
    place: float
    pressure: float  # how far the site's posterior mean moves for each unit that the bound moves
    mcse: float
    pressed: bool


def pressure_on(bound: Bound, draws: np.ndarray) -> Pressure:
    value, error, place = pressure(draws, bound.ends[bound.side > 0])
    return Pressure(place, value, error, value > _PRESSED)
