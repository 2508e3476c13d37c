"""The named finite changes of a prior that a referee would ask about."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpyro.distributions import constraints

from lpi.analysis.local import Influence
from lpi.arrays import Values
from lpi.calibration import probability_to_kl
from lpi.distributions.structure import element_constraint
from lpi.families.hyperparameters import Hyperparameter, ties_entries
from lpi.problem import Bound, Problem

WORST_STEP = 0.75
_MOST_LABELS = 12


class Move(NamedTuple):
    title: str
    hyperparameter: str
    values: Values  # only what differs from the base
    value: float = np.nan  # the new value, where one number changes


def moves(problem: Problem, influence: Influence | None) -> list[Move]:
    found: list[Move] = []
    if influence is not None:
        own = np.diagonal(influence.fisher) / np.diagonal(influence.metric.matrix)
        chosen = np.zeros(len(own), bool)
        chosen[np.argsort(-own)[:_MOST_LABELS]] = True
        kinds = _kinds(problem)
        for name, member in problem.layout.members.items():
            found += _member_moves(
                problem, member, kinds[name], chosen[problem.layout.slices[name]]
            )
        found += _worst_moves(problem, influence)
    for name, bound in problem.bounds.items():
        found += _bound_moves(name, problem.base[name], bound)
    return found


def as_points(base: Values, each: list[Values]) -> Values:
    return {name: np.stack([(base | values)[name] for values in each]) for name in base}


def _kinds(problem: Problem) -> dict[str, str]:
    """ "scale", "odds" or "shift", from the constraint or else from how the family behaves."""
    kinds = {}
    for name, member in problem.layout.members.items():
        constraint = element_constraint(problem.constraints.get(name, member.constraint))
        is_free = constraint is None or constraint is constraints.real
        lower, upper = (getattr(constraint, end, None) for end in ("lower_bound", "upper_bound"))
        if constraint is constraints.simplex or (lower, upper) == (0, 1):
            kinds[name] = "odds"
        elif constraint is constraints.corr_matrix or constraint is constraints.corr_cholesky:
            kinds[name] = "shift"
        elif ties_entries(constraint) or (
            not is_free and upper is None and np.all(member.value > 0)
        ):
            kinds[name] = "scale"
        elif is_free and name not in problem.spreads and np.all(member.value > 0):
            kinds[name] = _probe(problem, name)
        else:
            kinds[name] = "shift"
    return kinds


def _probe(problem: Problem, name: str) -> str:
    """A location is a constant on which its own information does not depend."""
    value, where = problem.base[name], problem.layout.slices[name]
    points = as_points(problem.layout.values, [{name: value * 0.9}, {name: value + 1}])
    valid = problem.prior.valid(points)
    if not valid[1] and np.all(value < 1):
        return "odds"
    there = np.diagonal(problem.prior.fisher_at(points)[0])[where]
    here = np.diagonal(problem.prior.fisher.matrix)[where]
    return "shift" if np.allclose(there, here, rtol=2e-2, atol=0) else "scale"


def _member_moves(
    problem: Problem, member: Hyperparameter, kind: str, chosen: np.ndarray
) -> Iterator[Move]:
    name, value = member.name, member.value
    information = np.diagonal(problem.prior.fisher.matrix)[problem.layout.slices[name]]
    spread = problem.spreads[name][member.free] if name in problem.spreads else information**-0.5
    is_matrix = ties_entries(member.constraint) and member.constraint is not constraints.simplex
    entries = (
        [] if is_matrix and kind == "scale" else list(np.flatnonzero(chosen | (member.size == 1)))
    )
    moves_whole = member.size > 1 and (kind == "scale" or not ties_entries(member.constraint))
    for entry in [*([None] if moves_whole or not entries and kind == "scale" else []), *entries]:
        picked = np.ones(member.size) if entry is None else 1.0 * (np.arange(member.size) == entry)
        mask = np.zeros(value.shape, bool)
        mask[member.free] = picked
        label = name if entry is None else member.labels[entry]
        for sign in (-1, 1):
            # Doubling a covariance's scale multiplies it by four.
            factor = (4.0 if member.constraint is constraints.positive_definite else 2.0) ** sign
            if kind == "shift":
                moved, how = (
                    member.shift(value, sign * spread * picked),
                    f"{'−+'[sign > 0]} 1 prior sd",
                )
            elif kind == "odds":
                scaled = np.where(mask, factor * value, value)
                is_simplex = member.constraint is constraints.simplex
                moved = scaled / (
                    scaled.sum(-1, keepdims=True) if is_simplex else scaled + 1 - value
                )
                how = f"odds × {factor:g}"
            else:
                moved, how = np.where(mask | is_matrix, factor * value, value), f"× {factor:g}"
            new = np.nan if entry is None else np.asarray(moved)[mask].item()
            how = how if entry is None else f"{value[mask].item():.4g} → {new:.4g}"
            yield Move(f"{label} {how}", label, {name: moved}, new)


def _worst_moves(problem: Problem, influence: Influence) -> Iterator[Move]:
    """Both ways along the worst direction, until the prior's KL is that of `WORST_STEP`."""
    layout, target = problem.layout, probability_to_kl(WORST_STEP)
    steps = np.array([-1.0, 1.0]) * np.sqrt(2 * target)

    def moved(step: float) -> Values:
        return layout.shift(layout.values, step * influence.vector)

    for attempt in range(12):
        points = as_points(problem.base_of_prior, list(map(moved, steps)))
        kl = problem.prior.kl(points)
        if np.all(np.abs(kl - target) < 1e-3 * target):
            break
        if attempt >= 2 and np.isnan(kl).all() and problem.prior.valid(points).all():
            break  # no shorter step will have a KL either
        steps *= np.where(
            np.isfinite(kl), np.clip(target / np.maximum(kl, 1e-300), 0.3, 3) ** 0.4, 0.6
        )
    for step in steps[np.isfinite(kl)]:  # a step of unknown size would mislead
        yield Move(f"worst direction ({'−+'[int(step > 0)]})", "", moved(step))


def _bound_moves(name: str, value: np.ndarray, bound: Bound) -> Iterator[Move]:
    """The range doubled and halved. A bound at 0, or a range of (0, 1), is taken as natural."""
    place, other = bound.ends[bound.side > 0], bound.ends[bound.side < 0]
    if not np.any(place) or (np.all(place == 1) and not np.any(other)):
        return
    is_direct = np.all(np.isin(place, value))
    anchored = is_direct and np.ndim(other) <= value.ndim and np.isfinite(other).all()
    origin = other if anchored and not (bound.side < 0 and np.all(place > 0)) else 0.0
    for factor in (0.5, 2.0):
        moved = np.reshape(origin + factor * (value - origin), value.shape)
        how = f"range × {factor:g}" if value.ndim else f"{value:.4g} → {moved:.4g}"
        yield Move(f"{name} {how}", name, {name: moved}, np.nan if value.ndim else float(moved))
