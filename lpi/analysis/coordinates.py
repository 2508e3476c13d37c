"""How each hyperparameter naturally moves, and steps of a chosen prior KL."""

import enum
from collections.abc import Callable

import numpy as np
from numpyro.distributions import constraints
from scipy.special import expit, logit

from lpi.arrays import Points
from lpi.distributions.structure import element_constraint
from lpi.families.hyperparameters import ties_entries
from lpi.problem import Problem
from lpi.problem.change import as_points
from lpi.problem.parts import Role


class Kind(enum.Enum):
    SHIFT = enum.auto()
    SCALE = enum.auto()
    ODDS = enum.auto()


def kinds_of(problem: Problem) -> dict[str, Kind]:
    """From each one's constraint or, failing that, from how the family behaves."""
    return problem.shared("kinds", lambda: {n: _kind(problem, n) for n in problem.layout.members})


def _kind(problem: Problem, name: str) -> Kind:
    member, role = problem.layout.members[name], problem.roles.get(name, Role())
    constraint = element_constraint(role.constraint or member.constraint)
    is_free = constraint is None or constraint is constraints.real
    is_positive = bool(np.all(member.value > 0))
    lower, upper = (getattr(constraint, end, None) for end in ("lower_bound", "upper_bound"))
    if constraint is constraints.simplex or (lower, upper) == (0, 1):
        return Kind.ODDS
    if constraint is constraints.corr_matrix or constraint is constraints.corr_cholesky:
        return Kind.SHIFT
    if ties_entries(constraint) or (not is_free and upper is None and is_positive):
        return Kind.SCALE
    if is_free and role.spread is None and is_positive:
        return _probe(problem, name)
    return Kind.SHIFT


def _probe(problem: Problem, name: str) -> Kind:
    """A location is a constant on which its own information does not depend."""
    value, where = problem.base[name], problem.layout.slices[name]
    points = as_points(problem.base_of_prior, [{name: value * 0.9}, {name: value + 1}])
    if not problem.prior.valid(points)[1] and np.all(value < 1):
        return Kind.ODDS
    there = np.diagonal(problem.prior.fisher_at(points)[0])[where]
    here = np.diagonal(problem.prior.fisher.matrix)[where]
    return Kind.SHIFT if np.allclose(there, here, rtol=2e-2, atol=0) else Kind.SCALE


class FreeCoordinates:
    """Logs of scales and of odds, and the rest as they are; the base is at 0.

    In these, a search is the same whatever the units, and cannot step out of range.
    """

    def __init__(self, problem: Problem) -> None:
        layout = problem.layout
        self.start = layout.flatten(layout.values)
        self.is_scale, self.is_odds = np.zeros((2, layout.size), bool)
        for name, kind in kinds_of(problem).items():
            if not ties_entries(layout.members[name].constraint) or layout.members[name].size == 1:
                self.is_scale[layout.slices[name]] = kind is Kind.SCALE
                self.is_odds[layout.slices[name]] = kind is Kind.ODDS

    def labelled(self, free: np.ndarray) -> np.ndarray:
        """The value of each label."""
        with np.errstate(all="ignore"):
            odds = expit(logit(self.start) + free)
            scales = self.start * np.exp(free)
        return np.select([self.is_scale, self.is_odds], [scales, odds], self.start + free)

    def rates(self, free: np.ndarray) -> np.ndarray:
        """The derivative of each label in its own coordinate."""
        values = self.labelled(free)
        return np.select([self.is_scale, self.is_odds], [values, values * (1 - values)], 1.0)


def lengths_to_kl(
    problem: Problem,
    points_at: Callable[[np.ndarray], Points],
    count: int,
    target: float,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """How far along each of `count` rays the prior's KL reaches `target`, and the KL there.

    The rays have unit length in the prior's information. One that ends sooner is followed as far
    as it stays valid, and its KL is NaN if no step has one.
    """
    lengths = np.full(count, np.sqrt(2 * target))
    short, long, short_kl = np.zeros(count), np.full(count, np.inf), np.full(count, np.nan)
    for attempt in range(14):
        points = points_at(lengths)
        kl = problem.prior.kl(points)
        is_near = np.abs(kl - target) < tolerance * target
        is_short = (kl < target) | is_near
        short, short_kl = np.where(is_short, lengths, short), np.where(is_short, kl, short_kl)
        long = np.where(is_short, long, lengths)
        has_no_kl = attempt >= 2 and np.isnan(kl).all() and problem.prior.valid(points).all()
        if is_near.all() or has_no_kl:
            break
        with np.errstate(all="ignore"):
            guess = lengths * np.clip(target / kl, 0.1, 10) ** 0.45
        # The guess is for a KL that grows as the square. Every third step halves, whatever it does.
        is_usable = (guess > short) & (guess < long) & (attempt % 3 < 2 or np.isinf(long))
        between = np.where(np.isinf(long), 2 * lengths, (short + long) / 2)
        lengths = np.where(is_near, lengths, np.where(is_usable, guess, between))
    return short, short_kl
