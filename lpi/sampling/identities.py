"""Do these draws come from this density?

With g the gradient of its log, E[g] = 0 and E[f(z) g + ∇f(z)] = 0 for any bounded f (Stein). That
needs nothing from the sampler. An edge, a jump or an inexact gradient breaks it too, so a misfit
counts only if Metropolis moves, which keep any right draws right, then change it.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from lpi.arrays import Points
from lpi.draws import Draws
from lpi.numerics.mcse import BATCHES, batch_slices, batch_sums, effective_size, sum_variance
from lpi.runtime.batching import take
from lpi.runtime.precision import float64
from lpi.sampling.hmc import Chains
from lpi.sampling.target import State, Target

_FALSE_ALARMS = 1e-3  # at each of the two stages
_MOST_CROSSED = 64
_CLIP = 3
_MOVES = 4
# So far out in a tail, Student's t holds only for sums that are themselves nearly Normal.
_EFFECTIVE_IN_A_BATCH, _FEWEST_BATCHES = 50, 10


class Misfit(NamedTuple):
    site: str  # where it is greatest
    errors: float  # how many Monte Carlo errors from zero
    is_certain: bool


def misfit(target: Target, draws: Draws) -> Misfit | None:
    """None where the test cannot be made, as when draws were rounded onto a bound."""
    most = 1024 if target.is_costly else 4096
    rows = take(draws.flat, slice(None, None, -(-draws.count // most)))
    z = target.unconstrain(rows, {})
    points = target.repeated({}, len(z))
    points |= {name: rows[name].astype(points[name].dtype) for name in target.joint.discrete}
    is_inside = np.isfinite(z).all(axis=1)
    if is_inside.mean() < 0.99 or len(z) < 2 * BATCHES:
        return None
    with float64(), np.errstate(all="ignore"):
        state = target.evaluate(z[is_inside], points := take(points, is_inside))
        if np.isneginf(state.log_density).mean() > 0.5:
            return Misfit("", np.inf, True)
        if state.is_finite.mean() < 0.99:
            return None
        points, state = take((points, state), state.is_finite)
        return _test(target, state, points)


def _test(target: Target, state: State, points: Points) -> Misfit:
    identities = _Identities(state.z, np.array(target.joint.owners))

    def limit(comparisons: int) -> float:
        return float(-stdtrit(identities.count - 1, _FALSE_ALARMS / 2 / comparisons))

    before = identities.batches(state)
    errors = _in_errors(before, len(state.z))
    worst = int(np.argmax(errors))
    is_certain = errors[worst] > limit(len(errors))
    if is_certain:
        is_flagged = errors > limit(len(errors))
        change = identities.batches(_moved(target, state, points)) - before
        is_certain = _in_errors(change[:, is_flagged], len(state.z)).max() > limit(
            int(is_flagged.sum())
        )
    return Misfit(str(identities.sites[worst]), float(errors[worst]), bool(is_certain))


def _in_errors(batches: np.ndarray, count: int) -> np.ndarray:
    total = batches.sum(axis=0)
    shares = batch_sums(np.full(count, 1 / count), batches=len(batches))[:, None]
    return np.nan_to_num(np.abs(total) / np.sqrt(sum_variance(batches - shares * total)))


class _Identities:
    """For each coordinate, for each site's coordinates together, and for pairs of coordinates."""

    def __init__(self, z: np.ndarray, owners: np.ndarray) -> None:
        lower, self.centre, upper = np.quantile(z[:: max(1, len(z) // 256)], [0.16, 0.5, 0.84], 0)
        self.scale = np.where(upper > lower, (upper - lower) / 2, 1.0)
        self.starts = np.flatnonzero(np.append(True, owners[1:] != owners[:-1]))
        # Small sites first, so that a large one does not crowd them out.
        sizes = np.diff(self.starts, append=len(owners))
        self.crossed = np.argsort(np.repeat(sizes, sizes), kind="stable")[:_MOST_CROSSED]
        size = np.median(effective_size(z[None, :, self.crossed[:8]]))
        self.count = int(np.clip(size / _EFFECTIVE_IN_A_BATCH, _FEWEST_BATCHES, BATCHES))
        self.is_pair = ~np.eye(len(self.crossed), dtype=bool)
        of_pairs = np.broadcast_to(owners[self.crossed], self.is_pair.shape)[self.is_pair]
        whole = owners[self.starts]
        self.sites = np.concatenate([owners, owners, whole, whole, of_pairs])

    def batches(self, state: State) -> np.ndarray:
        """Sums over each batch of draws, shaped (batch, identity)."""
        found = []
        for batch in batch_slices(len(state.z), self.count):
            u, g = (state.z[batch] - self.centre) / self.scale, state.gradient[batch] * self.scale
            f = np.clip(u, -_CLIP, _CLIP)
            each = g.sum(axis=0), np.sum(f * g + (np.abs(u) < _CLIP), axis=0)
            by_site = [np.add.reduceat(sums, self.starts) for sums in each]
            pairs = f[:, self.crossed].T @ g[:, self.crossed]
            found.append(np.concatenate([*each, *by_site, pairs[self.is_pair]]))
        return np.array(found)


def _moved(target: Target, state: State, points: Points) -> State:
    """Every row after a few moves, with a step that was tuned beforehand."""
    count, rng = len(state.z), np.random.default_rng(0)
    some = np.linspace(0, count - 1, target.rows).astype(int)
    chains = Chains(target, state, take(state, some), take(points, some), rng)
    chains.run(12, adapt=True)
    parts = []
    for start in range(0, count, target.rows):
        rows = np.minimum(np.arange(start, start + target.rows), count - 1)
        chains.state, chains.points = take((state, points), rows)
        chains.run(1, _MOVES)
        parts.append(chains.state)
    return State(*(np.concatenate(part)[:count] for part in zip(*parts, strict=True)))
