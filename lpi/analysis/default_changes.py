"""The named finite changes of a prior that a referee would ask about."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpyro.distributions import constraints

from lpi.analysis.coordinates import Kind, kinds_of, lengths_to_kl
from lpi.arrays import Points, Values
from lpi.calibration import probability_to_kl
from lpi.families.hyperparameters import Hyperparameter, ties_entries
from lpi.posterior.local import Influence
from lpi.problem import Problem
from lpi.problem.change import Change, as_points
from lpi.problem.parts import Bound, Role

WORST_STEP = 0.75
_MOST_LABELS = 12


def default_changes(problem: Problem, influence: Influence | None) -> list[Change]:
    found: list[Change] = []
    if influence is not None:
        own = np.diagonal(influence.fisher) / np.diagonal(influence.metric.matrix)
        is_chosen = np.zeros(len(own), bool)
        is_chosen[np.argsort(-own)[:_MOST_LABELS]] = True
        for name, kind in kinds_of(problem).items():
            member, where = problem.layout.members[name], problem.layout.slices[name]
            found += _of_member(problem, member, kind, is_chosen[where])
        found += _of_worst_direction(problem, influence)
    for name, bound in problem.bounds.items():
        found += _of_bound(name, np.asarray(problem.base[name]), bound)
    return _with_distinct_titles(found)


def _with_distinct_titles(changes: list[Change]) -> list[Change]:
    """Sites can be named so that two titles agree."""
    seen: Counter[str] = Counter()
    for index, change in enumerate(changes):
        seen[change.title] += 1
        if seen[change.title] > 1:
            changes[index] = replace(change, title=f"{change.title} ({seen[change.title]})")
    return changes


def _from_to(old: float, new: float) -> str:
    """With four digits, or as many more as show the step to two."""
    with np.errstate(divide="ignore"):
        needed = np.ceil(np.log10(max(abs(old), abs(new)) / abs(new - old))) + 1
    digits = int(np.clip(needed, 4, 17))
    return f"{old:.{digits}g} → {new:.{digits}g}"


def _of_member(
    problem: Problem, member: Hyperparameter, kind: Kind, is_chosen: np.ndarray
) -> Iterator[Change]:
    """The whole array, where that has a meaning, and then each chosen entry alone."""
    is_simplex = member.constraint is constraints.simplex
    is_tied = ties_entries(member.constraint)
    is_scale_matrix = is_tied and not is_simplex and kind is Kind.SCALE
    entries = [] if is_scale_matrix else np.flatnonzero(is_chosen | (member.size == 1)).tolist()
    moves_whole = is_scale_matrix or (member.size > 1 and (kind is Kind.SCALE or not is_tied))
    for entry in [None, *entries] if moves_whole else entries:
        picked = np.ones(member.size, bool) if entry is None else np.arange(member.size) == entry
        mask = np.zeros(member.value.shape, bool)
        mask[member.free] = picked
        for sign in (-1, 1):
            moved, how = _moved(problem, member, kind, mask | is_scale_matrix, sign)
            if entry is None:
                yield Change(f"{member.name} {how}", {member.name: moved}, member.name)
            else:
                label, new = member.labels[entry], moved[mask].item()
                how = _from_to(member.value[mask].item(), new)
                yield Change(f"{label} {how}", {member.name: moved}, label, new)


def _moved(
    problem: Problem, member: Hyperparameter, kind: Kind, mask: np.ndarray, sign: int
) -> tuple[np.ndarray, str]:
    value = member.value
    if kind is Kind.SHIFT:
        spread = problem.roles.get(member.name, Role()).spread
        where = problem.layout.slices[member.name]
        information = np.diagonal(problem.prior.fisher.matrix)[where]
        step = information**-0.5 if spread is None else spread[member.free]
        how = "+ 1 prior sd" if sign > 0 else "− 1 prior sd"
        return np.asarray(member.shift(value, sign * step * mask[member.free])), how
    # Doubling a covariance's scale multiplies it by four.
    factor = (4.0 if member.constraint is constraints.positive_definite else 2.0) ** sign
    scaled = np.where(mask, factor * value, value)
    if kind is Kind.SCALE:
        return scaled, f"× {factor:g}"
    is_simplex = member.constraint is constraints.simplex
    total = scaled.sum(-1, keepdims=True) if is_simplex else scaled + 1 - value
    return np.asarray(scaled / total), f"odds × {factor:g}"


def _of_worst_direction(problem: Problem, influence: Influence) -> Iterator[Change]:
    """Both ways along it, until the prior's KL is that of `WORST_STEP`."""
    layout, signs = problem.layout, np.array([-1.0, 1.0])

    def moved(step: float) -> Values:
        return layout.shift(layout.values, step * influence.vector)

    def points_at(lengths: np.ndarray) -> Points:
        return as_points(problem.base_of_prior, [moved(step) for step in signs * lengths])

    lengths, kl = lengths_to_kl(problem, points_at, 2, float(probability_to_kl(WORST_STEP)), 1e-3)
    for step in (signs * lengths)[np.isfinite(kl)]:  # a step of unknown size would mislead
        yield Change(f"worst direction ({'+' if step > 0 else '−'})", moved(step))


def _of_bound(name: str, value: np.ndarray, bound: Bound) -> Iterator[Change]:
    """The range doubled and halved. A bound at 0, or a range of (0, 1), is taken as natural."""
    place, other = bound.ends[bound.side > 0], bound.ends[bound.side < 0]
    if not np.any(place) or (np.all(place == 1) and not np.any(other)):
        return
    is_direct = np.all(np.isin(place, value))
    anchored = is_direct and np.ndim(other) <= value.ndim and np.isfinite(other).all()
    origin = other if anchored and not (bound.side < 0 and np.all(place > 0)) else 0.0
    for factor in (0.5, 2.0):
        moved = np.reshape(origin + factor * (value - origin), value.shape)
        how = f"range × {factor:g}" if value.ndim else _from_to(float(value), float(moved))
        yield Change(f"{name} {how}", {name: moved}, name, np.nan if value.ndim else float(moved))
