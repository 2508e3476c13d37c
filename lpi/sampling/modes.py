"""Look for modes that a fit's draws do not reach, and sample each mode within its own region.

A mode with no mass to speak of under the fitted prior can hold most of it under another. Neither
weights nor local moves would show it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lpi.arrays import Points, Values
from lpi.runtime.batching import take
from lpi.sampling.bridge import Side, log_mass_ratio
from lpi.sampling.climb import climb
from lpi.sampling.hmc import Region, carry
from lpi.sampling.metric import Metric, diagonal_scale, fit_metric
from lpi.sampling.target import State, Target

_MOST_MODES = 3
# Each start lies this many times as far from the centre as some draw; 0 stands for Stan's starts.
_SCATTER = (0, 12, -12, 0, 36, -36, 4, -4)
# The log of a share that would change no variance by 1%, a thousand sds away.
_NEGLIGIBLE = -18
# The same, thirty sds away.
_SLIGHT = -12


class Peak(NamedTuple):
    z: np.ndarray
    scale: np.ndarray  # of each coordinate, given the rest
    log_mass: float  # by Laplace's approximation with those scales
    around: State


def separate_modes(
    target: Target, homes: Sequence[np.ndarray], points: Sequence[Values], rng: np.random.Generator
) -> list[np.ndarray]:
    """Peaks apart from the fit's own that have some mass at one of the points.

    `homes` holds some of the fit's draws in each point's coordinates. The first point is the base.
    """
    base = target.at(homes[0], points[0])
    base = take(base, base.is_finite)
    if len(base.z) < 8:
        return []
    metric = fit_metric(base.z, base.gradient)
    per_point = max(4, (2 if target.is_costly else 3) * target.rows // len(points))
    starts = np.concatenate(
        [_starts(target, home, per_point, index, rng) for index, home in enumerate(homes)]
    )
    ends, is_peak = climb(target, starts, _rows_of(target, points, per_point), metric)

    found: list[tuple[float, np.ndarray]] = []
    for index, (home, point) in enumerate(zip(homes, points, strict=True)):
        rows = index * per_point + np.arange(per_point)
        own = ends.z[rows[0]] if is_peak[rows[0]] else np.median(home, axis=0)
        known, own_mass = [own], None
        for row in rows[1:][is_peak[rows[1:]]]:
            if len(known) > _MOST_MODES or not all(_is_apart(ends.z[row], z, home) for z in known):
                continue
            if not _has_valley(target, own, ends.z[row], point):
                continue
            level = ends.log_density[rows[0]]
            if index == 0 and abs(ends.log_density[row] - level) < 0.02 + 1e-6 * abs(level):
                return []  # a mirror image, as when labels switch: the user has chosen a side
            known.append(ends.z[row])
            own_mass = own_mass or _peak(target, own, point, metric.scale, rng).log_mass
            share = _peak(target, ends.z[row], point, metric.scale, rng).log_mass - own_mass
            if share > _NEGLIGIBLE:
                found.append((share, ends.z[row]))

    modes: list[np.ndarray] = []
    for _, z in sorted(found, key=lambda pair: -pair[0]):
        if all(_is_apart(z, other, homes[0]) for other in modes):
            modes.append(z)
    return modes[:_MOST_MODES]


def _rows_of(target: Target, points: Sequence[Values], each: int) -> Points:
    parts = [target.repeated(point, each) for point in points]
    return {name: np.concatenate([part[name] for part in parts]) for name in target.base}


def _starts(
    target: Target, home: np.ndarray, count: int, turn: int, rng: np.random.Generator
) -> np.ndarray:
    """The centre of the draws, then scattered rows. Each point takes up the next few factors."""
    centre = np.median(home, axis=0)
    factors = np.resize(np.roll(_SCATTER, -turn * (count - 1)), count - 1)[:, None]
    starts = centre + factors * (home[rng.integers(len(home), size=count - 1)] - centre)
    starts = np.where(factors == 0, rng.uniform(-2, 2, starts.shape), starts)
    if target.has_open_loop:
        starts = np.clip(starts, home.min(axis=0) - 1, home.max(axis=0) + 1)
    return np.vstack([centre, starts])


def _is_apart(z: np.ndarray, other: np.ndarray, home: np.ndarray) -> bool:
    """Whether draws as wide as the fit's would fail to get halfway from one to the other."""
    spread = np.maximum(home.std(axis=0), 1e-300)
    line = (z - other) / spread
    along = (home - home.mean(axis=0)) / spread @ line
    return bool(np.abs(along).max() < line @ line / 2)


def _has_valley(target: Target, z: np.ndarray, other: np.ndarray, point: Values) -> bool:
    """Far out in a heavy tail the slope is so slight that a climb ends there too."""
    levels = target.at(np.linspace(z, other, target.rows), point).log_density
    return not np.all(levels > min(levels[0], levels[-1]) - 0.1)


def _peak(
    target: Target, z: np.ndarray, point: Values, scale: np.ndarray, rng: np.random.Generator
) -> Peak:
    top = target.at(z[None], point)
    for _ in range(4):
        around = target.at(z + scale * rng.standard_normal((target.rows, len(z))), point)
        around = take(around, around.is_finite)
        scale = diagonal_scale(around.z, around.gradient) if len(around.z) > 8 else scale / 10
    return Peak(z, scale, float(top.log_density[0] + np.log(scale).sum()), around)


def carry_to_modes(
    target: Target,
    home: State,
    modes: Sequence[np.ndarray],
    point: Values,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Draws shaped (chain, mode, draw, coordinate), and log weights shaped (chain, mode).

    Each mode gets as many draws, however small it is. Each chain's weights come from its own draws,
    so the spread between chains includes the error in the modes' masses.
    """
    peaks = _peaks_at(target, home, modes, point, rng)
    sides = []
    for index, peak in enumerate(peaks):
        region = _region(peaks, index)
        start = take(peak.around, region(peak.around.z))
        if index == 0 and region(home.z).mean() > 0.5:
            start = take(home, region(home.z))
        z = carry(target, start, point, rng, region) if len(start.z) > 8 else None
        if z is None:
            return None
        sides.append(Side(z, point, region))
    log_weights = np.zeros((target.rows, len(sides)))
    for index, side in enumerate(sides[1:], 1):
        ratio = log_mass_ratio(target, sides[0], side)
        if np.isnan(ratio.value):
            return None
        per_chain = np.repeat(ratio.deviations, target.rows // len(ratio.deviations))
        factors = np.maximum(1 + per_chain * len(ratio.deviations), 1e-3)
        log_weights[:, index] = ratio.value + np.log(factors)
    return np.stack([side.z for side in sides], axis=1), log_weights


def _peaks_at(
    target: Target,
    home: State,
    modes: Sequence[np.ndarray],
    point: Values,
    rng: np.random.Generator,
) -> list[Peak]:
    """The fit's own first. One that has faded at this point can leave a shelf that still counts."""
    metric: Metric = fit_metric(home.z, home.gradient)
    starts = np.vstack([np.median(home.z, axis=0), *modes])
    ends, is_peak = climb(target, starts, target.repeated(point, len(starts)), metric)
    places, is_standing = starts.copy(), np.zeros(len(starts), bool)
    # Of those that climb to one peak, it belongs to the nearest.
    for index in np.argsort(np.linalg.norm(metric.whiten(ends.z - starts), axis=1)):
        if all(_is_apart(ends.z[index], z, home.z) for z in places[is_standing]):
            is_standing[index] = True
            places[index] = ends.z[index] if is_peak[index] else starts[index]
    peaks = [_peak(target, z, point, metric.scale, rng) for z in places]
    best = max(peaks, key=lambda peak: peak.log_mass)

    def counts(index: int) -> bool:
        if not _is_apart(peaks[index].z, best.z, best.around.z):
            return False
        line = np.linspace(peaks[index].z, best.z, target.rows)
        levels = target.at(line, point).log_density[_region(peaks, index)(line)]
        return np.nanmax(levels) + np.log(peaks[index].scale).sum() > best.log_mass + _SLIGHT

    return [peak for index, peak in enumerate(peaks) if is_standing[index] or counts(index)]


def _region(peaks: Sequence[Peak], index: int) -> Region:
    def is_nearest(z: np.ndarray) -> np.ndarray:
        distances = [np.sum(((z - peak.z) / peak.scale) ** 2, axis=1) for peak in peaks]
        return np.argmin(distances, axis=0) == index

    return is_nearest
