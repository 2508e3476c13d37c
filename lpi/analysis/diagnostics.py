"""What the scores say of their own quality, of conflict with the prior, and of its bounds."""

from typing import NamedTuple

import numpy as np

from lpi.notes import Doubt, Doubted
from lpi.numerics.boundary import pressure
from lpi.numerics.mcse import effective_size
from lpi.numerics.pareto import tail_shape
from lpi.posterior.local import Influence
from lpi.problem import Problem
from lpi.problem.parts import Bound

_FEWEST_EFFECTIVE = 100
_INFLUENTIAL = 0.5
_SURPRISING = 2.0
_PRESSED = 0.05
CONFLICT, UNINFORMED, INFORMED = "conflict", "uninformed", "informed"


def doubts_of_score(score: np.ndarray) -> list[Doubt]:
    """For the score along the direction that was measured, shaped (chain, draw)."""
    found = []
    squares = (score - score.mean()) ** 2
    size = min(effective_size(score), effective_size(squares))
    if size < _FEWEST_EFFECTIVE:
        text = f"The effective sample size (ESS) of the score is only {size:.0f}. Take more draws."
        found.append(Doubt(Doubted.FEW_DRAWS, text))
    if (shape := tail_shape(squares.ravel())) > 0.7:
        text = (
            f"The scores are heavy-tailed (Pareto k = {shape:.2f}), so the ratio and its "
            "error may both be too small. Take more draws and see whether it grows."
        )
        found.append(Doubt(Doubted.HEAVY_SCORES, text))
    return found


def diagnose(problem: Problem, influence: Influence, scores: np.ndarray) -> list[str]:
    """For each label: whether the data override it, say little of it, or conflict with it.

    The posterior mean of a score is the slope of the log marginal likelihood. If the prior
    generated the data, its variance is at most the prior's information; beyond that is conflict.
    """
    layout, information = problem.layout, np.diagonal(influence.metric.matrix)
    surprise = np.abs(scores.mean(axis=(0, 1))) / np.sqrt(information)
    matters = np.diagonal(influence.fisher) >= _INFLUENTIAL * information
    matters |= (influence.shares >= 0.1) & (influence.ratio >= _INFLUENTIAL)
    conflict = surprise > _SURPRISING
    for name, where in layout.slices.items():
        # A location and a scale of one prior conflict with the data together.
        for other, there in layout.slices.items():
            if problem.roles[other].sites == problem.roles[name].sites:
                theirs = surprise[there] > _SURPRISING
                conflict[where] |= theirs if len(theirs) == len(conflict[where]) else theirs.any()
    return np.where(matters, np.where(conflict, CONFLICT, UNINFORMED), INFORMED).tolist()


class Pressure(NamedTuple):
    site: str
    place: float
    pressure: float  # how far the site's posterior mean moves for each unit that the bound moves
    mcse: float
    pressed: bool


def pressure_on(bound: Bound, draws: np.ndarray) -> Pressure:
    value, error, place = pressure(draws, bound.ends[bound.side > 0])
    return Pressure(bound.site, place, value, error, value > max(_PRESSED, 2 * error))
