"""Adaptive quadrature and enumeration for many unnormalised densities at once.

Cells start on a logarithmic ladder over the whole support. One is split while its error
estimate matters, or while the log density shows a peak between its nodes, which is how a narrow
mode is found from far away. The bookkeeping is NumPy; only the integrand is compiled.
"""

import math
from typing import NamedTuple

import numpy as np

from lpi.numerics.quadrature.cells import (
    ORDER,
    Cells,
    Integrand,
    Moments,
    interval_cells,
    place_nodes,
    tail_cells,
)

# The estimate is that of the coarser nested rule, so the true error is usually far smaller.
TOLERANCE = 1e-8
ACCEPTED_ERROR = 1e-6
_PIECES = 4
_ROUNDS = 100
_FARTHEST = 1e100
_LADDER = 10.0 ** np.array([-8, -5, -3, -2, -1, 0, 1, 2, 3, 5, 8])


class Axis(NamedTuple):
    """One coordinate of each of several integrals."""

    bounds: np.ndarray  # (integral, 2); inclusive where discrete
    hints: np.ndarray  # (integral, any): places where a spike may stand
    discrete: bool = False
    floor: float = -np.inf  # an integral whose log mass is below this need not be accurate
    largest_share: float = 1.0  # of the mass in one cell, so that no step hides between nodes

    def select(self, owner: np.ndarray) -> "Axis":
        return self._replace(bounds=self.bounds[owner], hints=self.hints[owner])


def integrate(
    integrand: Integrand, axis: Axis, fineness: int = 1, tolerance: float = TOLERANCE
) -> Moments:
    """Each integral's log mass (inf if it diverges), its features' moments, and their errors."""
    finished = [totals for totals, _ in _adapt(integrand, axis, fineness, tolerance)]
    owners, *parts = (np.concatenate(part) for part in zip(*finished, strict=True))
    return Moments(*(part[np.argsort(owners)] for part in parts))


def rule(
    integrand: Integrand, axis: Axis, fineness: int, pieces: int, poles: bool = False
) -> tuple[np.ndarray, ...]:
    """The owners, nodes and weights on which `integrate` settles, each cell cut into `pieces`.

    Tails are left out, so the caller checks the mass that the rule finds. With `poles`, one node
    stands for all the mass next to a bound.
    """
    kept, ends = [], []
    for _, cells in _adapt(integrand, axis, fineness, TOLERANCE):
        top = np.full(len(axis.bounds), -np.inf)
        np.maximum.at(top, cells.owner, cells.log_mass)
        has_mass = cells.log_mass > top[cells.owner] - 32
        kept.append(_select(cells, ~cells.is_tail & has_mass))
        is_pole = cells.is_tail & np.isfinite(cells.right) & np.isfinite(cells.log_mass)
        ends.append(_select(cells, is_pole & poles))
    cells, end = _join(*kept), _join(*ends)
    with np.errstate(all="ignore"):
        owner, left, right = _divide(cells.owner, cells.left, cells.right, pieces, axis)
    x, weights, _ = place_nodes(owner, left, right, axis.bounds, axis.discrete)
    found = [part[weights > 0] for part in np.broadcast_arrays(owner[:, None], x, weights)]
    if not len(end.owner):
        return tuple(found)
    widths = np.exp(end.log_mass - integrand(end.owner, end.left).log_mass)
    return tuple(map(np.append, found, (end.owner, end.left, widths)))


def _adapt(
    integrand: Integrand, axis: Axis, fineness: int, tolerance: float
) -> list[tuple[tuple[np.ndarray, ...], Cells]]:
    """For each round, the integrals that it finished: (owners, *moments), and their cells."""
    most_cells = 40_000 if axis.discrete else 600 + 100 * fineness + 4 / axis.largest_share
    finished = []
    with np.errstate(all="ignore"):
        cells = _first_cells(integrand, axis, fineness)
        for remaining in reversed(range(_ROUNDS)):
            owners, starts, sizes = np.unique(cells.owner, return_index=True, return_counts=True)
            totals, urgent = _assess(cells, starts, sizes, tolerance, axis)
            urgent &= _can_refine(cells, axis.discrete) & np.repeat(sizes < most_cells, sizes)
            busy = np.logical_or.reduceat(urgent, starts) & (remaining > 0)
            alive = np.repeat(busy, sizes)
            done = tuple(part[~busy] for part in (owners, *totals))  # type: ignore[index]
            finished.append((done, _select(cells, ~alive)))
            if not busy.any():
                break
            refined = _refine(integrand, axis, _select(cells, urgent))
            cells = _join(_select(cells, alive & ~urgent), *refined)
    return finished


def integrate_plane(
    integrand: Integrand, outer: Axis, inner: Axis, tolerance: float = TOLERANCE
) -> Moments:
    """A double integral, as an integral of integrals. `integrand` takes rows (outer, inner)."""
    diverges = np.zeros(len(outer.bounds), bool)
    tops = np.full(len(outer.bounds), -np.inf)

    def slices(owner: np.ndarray, x: np.ndarray) -> Moments:
        if not np.isfinite(tops).all():  # a rough first look shows which slices are negligible
            rough = _slices(integrand, inner._replace(floor=np.inf), owner, x, tolerance).log_mass
            np.maximum.at(tops, owner, np.where(np.isfinite(rough), rough, -np.inf))
        found = _slices(integrand, inner._replace(floor=tops.min() - 300), owner, x, tolerance)
        # A slice that diverges must not pass for one with no mass.
        is_moderate = (np.abs(x) < 1e3) & (np.abs(x) > 1e-3)
        diverges[owner[np.isposinf(found.log_mass) & is_moderate]] = True
        return found

    result = integrate(slices, outer, tolerance=10 * tolerance)
    return result._replace(log_mass=np.where(diverges, np.inf, result.log_mass))


def plane_rule(integrand: Integrand, outer: Axis, inner: Axis) -> tuple[np.ndarray, np.ndarray]:
    """As `rule`, for one double integral: nodes shaped (node, 2), and weights."""
    owner, x, weights = rule(lambda o, x: _slices(integrand, inner, o, x, TOLERANCE), outer, 1, 2)
    row, y, inner_weights = rule(_along(integrand, owner, x), inner.select(owner), 1, 1)
    return np.stack([x[row], y], axis=1), weights[row] * inner_weights


def _along(integrand: Integrand, owner: np.ndarray, x: np.ndarray) -> Integrand:
    return lambda row, y: integrand(owner[row], np.stack([x[row], y], axis=1))


def _slices(
    integrand: Integrand, inner: Axis, owner: np.ndarray, x: np.ndarray, tolerance: float
) -> Moments:
    blocks = [
        integrate(_along(integrand, owner[rows], x[rows]), inner.select(owner[rows]), 1, tolerance)
        for rows in np.array_split(np.arange(len(x)), math.ceil(len(x) / 256))
    ]
    return Moments(*map(np.concatenate, zip(*blocks, strict=True)))


def _first_cells(integrand: Integrand, axis: Axis, fineness: int) -> Cells:
    lower, upper = axis.bounds[:, :1], axis.bounds[:, 1:]
    hints = np.where(np.abs(axis.hints) < 1e15, axis.hints, 0)
    known = np.concatenate([np.where(np.isinf(axis.bounds), 0, axis.bounds), hints], axis=1)
    reach = np.maximum(1e8, 100 * np.abs(known).max(axis=1))
    ends = []
    for bound, inward in ((lower, 1), (upper, -1)):
        if axis.discrete:
            gap = -0.5  # cells end at half-integers
        else:
            nearest = np.maximum(_nearest(bound), 1e-8 * np.minimum(upper - lower, 1))
            gap = np.minimum(nearest, (upper - lower) / 100)
        ends.append(np.where(np.isinf(bound), -inward * reach[:, None], bound + inward * gap))
    ladder = np.broadcast_to(_LADDER[3:], (len(lower), len(_LADDER[3:])))
    marks = [*ends, ladder, -ladder, 0 * ladder[:, :1], lower + _LADDER, upper - _LADDER]
    breaks = np.concatenate([*marks, hints], axis=1)
    breaks = np.sort(np.clip(breaks, *ends), axis=1)
    if axis.discrete:
        breaks = np.floor(breaks) + 0.5
    owner, column = np.nonzero(np.diff(breaks, axis=1) > 0)
    pieces = _divide(owner, breaks[owner, column], breaks[owner, column + 1], fineness, axis)
    has_tail = np.isinf(axis.bounds) | (not axis.discrete)
    owner, side = np.nonzero(has_tail)
    tails = (owner, breaks[:, [0, -1]][owner, side], axis.bounds[owner, side])
    return _join(*_evaluate(integrand, axis, pieces, tails))


def _assess(
    cells: Cells, starts: np.ndarray, sizes: np.ndarray, tolerance: float, axis: Axis
) -> tuple[Moments, np.ndarray]:
    """Each owner's totals, and which cells matter enough to refine."""

    def spread(per_owner: np.ndarray) -> np.ndarray:
        return np.repeat(per_owner, sizes, axis=0)

    top = np.maximum.reduceat(cells.log_mass, starts)
    share = np.nan_to_num(np.exp(cells.log_mass - spread(top)))
    mass = np.add.reduceat(share, starts)
    share = (share / spread(mass))[:, None]
    # Features may overflow where the density is far too small to matter.
    matters = share > 1e-40

    def average(values: np.ndarray) -> np.ndarray:
        shape = (-1, *[1] * (values.ndim - 1))
        harmless = ~np.isfinite(values) & ~matters.reshape(shape)
        return np.add.reduceat(np.where(harmless, 0, share.reshape(shape) * values), starts)

    mean = average(cells.mean)
    offset = cells.mean - spread(mean)
    covariance = average(cells.covariance + offset[:, :, None] * offset[:, None, :])
    variance = spread(np.diagonal(covariance, axis1=1, axis2=2) + 1e-12 * mean**2 + 1e-290)
    mass_error = cells.mass_error[:, None]
    feature_error = (cells.variance_error + mass_error * offset**2) / variance
    feature_error += cells.mean_error * (1 / np.sqrt(variance) + 2 * np.abs(offset) / variance)
    relative = np.concatenate([mass_error, feature_error], axis=1)

    # No rule beats the rounding error of the log density itself.
    above_rounding = np.fmax.reduce(relative, axis=1) > 1e-15 * np.abs(cells.log_mass)
    urgent = (np.fmax.reduce(share * relative, axis=1) > tolerance / 30) & above_rounding
    urgent |= (share[:, 0] > axis.largest_share) & ~cells.is_tail
    urgent &= spread(top) > axis.floor
    highest = spread(np.maximum.reduceat(cells.highest, starts))
    may_hide_peak = cells.promise - cells.highest > 1e-13 * -highest
    urgent |= may_hide_peak & (cells.promise > highest - 40)
    diverges = np.logical_or.reduceat(cells.is_tail & np.isposinf(cells.promise), starts)
    log_mass = np.where(diverges, np.inf, top + np.log(mass))
    return Moments(log_mass, mean, covariance, average(relative + cells.inherited)), urgent


def _can_refine(cells: Cells, discrete: bool) -> np.ndarray:
    width = np.abs(cells.right - cells.left)
    finest = ORDER + 3 if discrete else np.maximum(1e-14 * np.abs(cells.left), 1e-120)
    tail_can = np.where(
        np.isinf(cells.right),
        np.abs(cells.left) < (1e11 if discrete else _FARTHEST),
        width > 2 * _nearest(cells.right),
    )
    return np.where(cells.is_tail, tail_can, width > finest)


def _refine(integrand: Integrand, axis: Axis, cells: Cells) -> list[Cells]:
    """Intervals cut into pieces, and tails pushed outward."""
    inner, tails = _select(cells, ~cells.is_tail), _select(cells, cells.is_tail)
    gap = tails.left - tails.right
    nearer = tails.right + np.sign(gap) * np.maximum(np.abs(gap) * 1e-4, _nearest(tails.right))
    edge = np.where(np.isinf(tails.right), tails.left * 1e4, nearer)
    edge = np.floor(edge) + 0.5 if axis.discrete else edge
    owner = np.concatenate([inner.owner, tails.owner])
    left = np.concatenate([inner.left, np.minimum(edge, tails.left)])
    right = np.concatenate([inner.right, np.maximum(edge, tails.left)])
    pieces = _divide(owner, left, right, _PIECES, axis)
    return _evaluate(integrand, axis, pieces, (tails.owner, edge, tails.right))


def _nearest(bound: np.ndarray) -> np.ndarray:
    """How close to a bound nodes can stand before rounding moves them noticeably."""
    return np.maximum(2.0**-33 * np.abs(bound), 1 / _FARTHEST)


def _divide(
    owner: np.ndarray, left: np.ndarray, right: np.ndarray, pieces: int, axis: Axis
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Equal pieces; of the logarithm, where a cell spans orders of magnitude."""
    steps = np.linspace(0, 1, pieces + 1)
    ratio = (right / left)[:, None]
    wide = np.isfinite(ratio) & ((ratio > 4) | ((ratio > 0) & (ratio < 1 / 4)))
    cuts = left[:, None] + (right - left)[:, None] * steps
    cuts = np.where(wide, left[:, None] * ratio**steps, cuts)
    cuts = np.floor(cuts) + 0.5 if axis.discrete else cuts
    cuts[:, 0], cuts[:, -1] = left, right
    row, column = np.nonzero(np.diff(cuts, axis=1) > 0)
    return owner[row], cuts[row, column], cuts[row, column + 1]


def _evaluate(
    integrand: Integrand,
    axis: Axis,
    intervals: tuple[np.ndarray, np.ndarray, np.ndarray],
    tails: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> list[Cells]:
    cells = [interval_cells(integrand, *intervals, axis.bounds, axis.discrete)]
    if len(tails[0]):
        cells.append(tail_cells(integrand, *tails, axis.discrete))
    return cells


def _select(cells: Cells, index: np.ndarray) -> Cells:
    return Cells(*(field[index] for field in cells))


def _join(*parts: Cells) -> Cells:
    cells = Cells(*map(np.concatenate, zip(*parts, strict=True)))
    return _select(cells, np.argsort(cells.owner, kind="stable"))
