"""The ratio of two densities' masses, from draws of each, by bridge sampling."""

from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import expit

from lpi.arrays import Values
from lpi.numerics.mcse import BATCHES, batch_sums, sum_variance
from lpi.runtime.batching import take
from lpi.sampling.hmc import Region
from lpi.sampling.metric import Metric, fit_metric, unit_metric
from lpi.sampling.target import State, Target

_FEWEST_SHARED = 10
_MOST_ROWS = 1024


class LogRatio(NamedTuple):
    value: float  # NaN where the draws do not overlap
    deviations: np.ndarray  # each batch's share of its error

    @property
    def error(self) -> float:
        return float(np.sqrt(sum_variance(self.deviations)))


UNKNOWN = LogRatio(np.nan, np.full(BATCHES, np.nan))


def bennett(forward: np.ndarray, backward: np.ndarray) -> LogRatio:
    """log(second / first), from that log ratio of densities at each one's draws (Bennett, 1976)."""
    forward = np.nan_to_num(forward, nan=-1e300, neginf=-1e300, posinf=1e300)
    backward = np.nan_to_num(backward, nan=1e300, neginf=-1e300, posinf=1e300)
    seen = np.concatenate([forward, backward])
    if not (seen := seen[np.abs(seen) < 1e300]).size:
        return UNKNOWN

    def imbalance(value: float) -> float:
        return expit(forward - value).mean() - expit(value - backward).mean()

    low, high = seen.min() - 40, seen.max() + 40
    if imbalance(low) * imbalance(high) >= 0:
        return UNKNOWN
    value = scipy.optimize.brentq(imbalance, low, high, xtol=1e-6, maxiter=2000)
    shares = expit(forward - value), expit(value - backward)
    if min(share.sum() for share in shares) < _FEWEST_SHARED:
        return UNKNOWN
    first, second = (batch_sums(share - share.mean()) / share.sum() for share in shares)
    count = min(len(first), len(second))
    return LogRatio(float(value), first[:count] - second[:count])


class Side(NamedTuple):
    z: np.ndarray  # (chain, draw, coordinate)
    point: Values
    region: Region | None = None


def log_mass_ratio(target: Target, first: Side, second: Side) -> LogRatio:
    """Each side's draws are mapped onto the other's, so it holds however far apart they lie.

    This is Meng and Schilling's (2002) warp. The map is fitted to other draws than it is used on.
    """
    (here, own), (there, theirs) = _split(target, first), _split(target, second)
    volume = theirs[1].log_volume - own[1].log_volume
    forward = _mapped(target, here, own, theirs, second) - here.log_density + volume
    backward = there.log_density - _mapped(target, there, theirs, own, first) + volume
    return bennett(forward, backward)


Frame = tuple[np.ndarray, Metric]


def _split(target: Target, side: Side) -> tuple[State, Frame]:
    chains, length, size = side.z.shape
    stride = max(1, chains * length // _MOST_ROWS)
    early, late = (
        target.at(part[:, ::stride].reshape(-1, size), side.point)
        for part in np.split(side.z, [max(1, length // 4)], axis=1)
    )
    early = take(early, early.is_finite)
    metric = fit_metric(early.z, early.gradient)
    # A Newton step from the mean: for a Normal it is the exact centre.
    mean, pull = early.z.mean(axis=0), early.gradient.mean(axis=0)
    centre = mean + metric.velocity(pull)
    is_piled_up = pull @ metric.velocity(pull) > 0.25 + 10 * size / len(early.z)
    if is_piled_up:  # against an edge, where gradients say nothing of the spread
        centre, metric = mean, unit_metric(size)._replace(scale=early.z.std(axis=0))
    return take(late, late.is_finite), (centre, metric)


def _mapped(target: Target, state: State, source: Frame, goal: Frame, side: Side) -> np.ndarray:
    z = goal[0] + goal[1].colour(source[1].whiten(state.z - source[0]))
    log_density = target.at(z, side.point).log_density
    return log_density if side.region is None else np.where(side.region(z), log_density, -np.inf)
