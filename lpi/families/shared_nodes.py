"""Many integrals of one family on nodes that they share. Those that fail go the adaptive route.

A pilot of the points chooses the coarsest lattice that serves it. Every point is then summed on
that lattice, and keeps its answer if its own error estimate passes. The others get a lattice of
their own. No estimate can show a mode that all the nodes miss, so the most extreme points of each
lattice are also integrated adaptively, and one disagreement discards that lattice's answers.
"""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from lpi.arrays import Array, Points, Values
from lpi.numerics.quadrature import lattice
from lpi.numerics.quadrature.adaptive import ACCEPTED_ERROR
from lpi.numerics.quadrature.cells import Moments
from lpi.numerics.quadrature.lattice import Frame, Lattice, Sums
from lpi.runtime.batching import Mapped, row_count, take
from lpi.runtime.precision import namespace
from lpi.runtime.staging import staged

# From a point and unconstrained coordinates to the log density there, and each feature.
Integrand = Callable[[Values, Array], tuple[Array, Sequence[Array]]]
Adaptive = Callable[[Points], Moments]

# By dimension. Fewer points than `FEWEST` do not repay the compiling and the checks.
FEWEST = {1: 256, 2: 16}
_FEWEST_LEFT = {1: 96, 2: 16}
_CHUNK = {1: 1024, 2: 256}
MOST_ROUNDS = {1: 200, 2: 64}
_REACHES = (2.1, 2.5, 3.0, 3.7, 4.5, lattice.FARTHEST_REACH)
_FIRST_STEP, _REFINEMENT = 0.16, 1.25
_PILOT, _SPREAD_CHECKS, _MOST_REMEMBERED = 64, 8, 1024


def frame_at(integrand: Integrand, point: Values, dimension: int) -> Frame:
    return lattice.locate(lambda place: integrand(point, place)[0], dimension)


def sums_at(integrand: Integrand, point: Values, rule: Lattice) -> Sums:
    return lattice.integrate(staged(integrand, point, rule.frame.centre), rule)


def error_of(found: Sums, is_normalised: bool) -> Array:
    """A density known to sum to 1 shows whether any mass was missed."""
    missed = namespace(found.log_mass).abs(found.log_mass) * is_normalised
    return found.step_error + found.edge_error + missed


class SharedNodes:
    def __init__(
        self, integrand: Integrand, adaptive: Adaptive, dimension: int, is_normalised: bool
    ) -> None:
        self._adaptive, self._dimension, self._is_normalised = adaptive, dimension, is_normalised
        self._frames = Mapped(lambda point: frame_at(integrand, point, dimension), _PILOT)
        self._sums = Mapped(lambda point, rule: sums_at(integrand, point, rule), _CHUNK[dimension])
        self._checked: dict[tuple[object, ...], Moments] = {}

    def moments(self, points: Points) -> Moments:
        waiting = np.arange(row_count(points))
        parts: list[tuple[np.ndarray, Moments]] = []
        while len(waiting) >= _FEWEST_LEFT[self._dimension]:
            own = take(points, waiting) if parts else points
            rule = self._choose(take(own, _spread(len(waiting), _PILOT)))
            if rule is None:
                break
            found = self._sums(own, rule)
            with np.errstate(invalid="ignore"):
                error = np.asarray(error_of(found, self._is_normalised))
            passed = np.flatnonzero(error < ACCEPTED_ERROR)
            errors = np.repeat(error[:, None], 1 + found.mean.shape[1], axis=1)
            answers = Moments(found.log_mass, found.mean, found.covariance, errors)
            if len(passed) < len(waiting):
                own, answers = take(own, passed), take(answers, passed)
            if not len(passed) or not self._is_confirmed(own, answers):
                break
            parts.append((waiting[passed], answers))
            waiting = np.delete(waiting, passed)
        if len(waiting):
            parts.append((waiting, self._adaptive(take(points, waiting))))
        if len(parts) == 1:
            return parts[0][1]
        order = np.argsort(np.concatenate([where for where, _ in parts]), kind="stable")
        return take(_joined([answers for _, answers in parts]), order)

    def _choose(self, pilot: Points) -> Lattice | None:
        """The first lattice that serves the whole pilot or, failing that, the best."""
        frames = self._frames(pilot)
        has_mass = np.isfinite(frames.centre.sum(axis=1) + frames.factor.sum(axis=(1, 2)))
        if not has_mass.any():
            return None
        pilot, frame = take(pilot, has_mass), _common(take(frames, has_mass))
        reaches, step = list(_REACHES), _FIRST_STEP
        best, most = None, 0
        most_rounds = MOST_ROUNDS[self._dimension]
        while (rounds := math.ceil(2 * reaches[0] / (lattice.PERIOD * step))) <= most_rounds:
            rule = Lattice(frame, np.float64(reaches[0]), np.array(rounds))
            found = self._sums(pilot, rule)
            with np.errstate(invalid="ignore"):
                # With a margin, since the pilot stands for points that it does not hold.
                served = int(np.sum(error_of(found, self._is_normalised) < ACCEPTED_ERROR / 3))
            if served == has_mass.sum():
                return rule
            if served > 1.1 * most:
                best, most = rule, served
            if len(reaches) > 1 and np.any(found.edge_error > ACCEPTED_ERROR / 10):
                reaches.pop(0)
            else:
                step /= _REFINEMENT
        return best

    def _is_confirmed(self, points: Points, answers: Moments) -> bool:
        chosen = _extremes(points, thorough=self._dimension == 1)
        found, right = take(answers, chosen), self._remembered(take(points, chosen))
        assert right.covariance is not None and right.error is not None
        with np.errstate(all="ignore"):
            variance = np.diagonal(right.covariance, axis1=1, axis2=2)
            sd = np.sqrt(variance + 1e-12 * right.mean**2 + 1e-290)
            gaps = (
                right.error,
                (found.log_mass - right.log_mass) / (1 + 1e-8 * np.abs(right.log_mass)),
                (found.mean - right.mean) / sd,
                (found.covariance - right.covariance) / sd[:, None] / sd[..., None],
            )
        return all(np.all(np.abs(gap) < ACCEPTED_ERROR) for gap in gaps)

    def _remembered(self, points: Points) -> Moments:
        """Adaptive answers. A finer grid over the same range has the same corners."""
        leaves, names = jax.tree.flatten(points)
        keys = [(names, *(x[i].tobytes() for x in leaves)) for i in range(row_count(points))]
        known = dict(self._checked)
        if new := [i for i, key in enumerate(keys) if key not in known]:
            found = self._adaptive(take(points, np.array(new)))
            known |= {keys[i]: take(found, [row]) for row, i in enumerate(new)}
        self._checked = dict(list(known.items())[-_MOST_REMEMBERED:])
        return _joined([known[key] for key in keys])


def _joined(parts: Sequence[Moments]) -> Moments:
    return Moments(*map(np.concatenate, zip(*parts, strict=True)))


def _spread(count: int, wanted: int) -> np.ndarray:
    """Both ends and steps of the golden ratio, which keep in time with no axis of a grid."""
    inner = (np.arange(wanted - 1) * (np.sqrt(5) - 1) / 2 % 1 * count).astype(int)
    return np.unique(np.append(inner, count - 1))


def _common(frames: Frame) -> Frame:
    """The most typical of the frames, widened where their centres are far apart."""
    scales = np.diagonal(frames.factor, axis1=1, axis2=2)
    traits = np.hstack([frames.centre / np.median(scales, axis=0), np.log(scales)])
    centre, factor = take(frames, np.abs(traits[:, None] - traits).sum(axis=(1, 2)).argmin())
    offsets = np.linalg.solve(factor, (frames.centre - centre).T)
    return Frame(centre, factor * np.minimum(np.hypot(1, np.median(abs(offsets), axis=1) / 2), 8))


def _extremes(points: Points, thorough: bool) -> np.ndarray:
    """Corners of the points. With `thorough`, the ends of each axis and a spread of others too."""
    count = row_count(points)
    table = np.vstack([x.reshape(count, -1).T for x in jax.tree.leaves(points)], dtype=float)
    table = np.nan_to_num(table, copy=False, posinf=0, neginf=0)
    table /= np.maximum(np.ptp(table, axis=1, keepdims=True), 1e-9 * abs(table[:, :1]) + 1e-300)
    lines = [table.sum(axis=0), (-1) ** np.arange(len(table)) @ table]
    lines += list(table[:_SPREAD_CHECKS]) if thorough else []
    ends = [pick(line) for line in lines for pick in (np.argmin, np.argmax)]
    return np.unique([*ends, *(_spread(count, _SPREAD_CHECKS) if thorough else ())])
