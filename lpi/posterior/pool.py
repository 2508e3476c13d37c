"""The draws of a fit and of its refits, pooled by multiple importance sampling."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from lpi.analysis.diagnostics import unmixed
from lpi.arrays import Values
from lpi.errors import InputError, listing
from lpi.families.sample import Draws, Sample, merge_chains
from lpi.numerics.importance import pooled_log_density
from lpi.numerics.mcse import BATCHES
from lpi.problem import Problem
from lpi.runtime.batching import Mapped, each, row_count
from lpi.runtime.compiling import compiled
from lpi.runtime.precision import float64

_POINTS_PER_CHUNK = 8
_MOST_DIVERGENT = 0.02
_fold_in = compiled(jax.random.fold_in)


class _Mixture(NamedTuple):
    """Each has an entry per pooled draw."""

    log_density: np.ndarray
    base_log_density: np.ndarray
    groups: np.ndarray


class Pool:
    """Every point names the same constants as `base` does, so that one compilation serves."""

    def __init__(self, problem: Problem, sample: Sample, base: Values, key: Any) -> None:
        self.sample, self.base, self.key = sample, base, key
        self.anchors: list[Values] = [base]
        self.fits: list[Draws] = [sample.flat]
        self._problem = problem
        self.draws = sample.flat
        self._tried: list[Values] = []
        self.is_growing = False  # while it is, its size is not worth compiling for
        self.doubts: list[str] = []
        self._order: np.ndarray | None = None
        self._log_density = problem.kernel(
            "log_density", lambda: Mapped(self.log_density_of_all, _POINTS_PER_CHUNK)
        )
        reach = sample.reach
        self._reach = reach and problem.kernel("reach", lambda: Mapped(reach, 256))
        self._mixture: _Mixture | None = None

    @cached_property
    def _on_device(self) -> list[Draws]:
        return [self._problem.kernel("draws", lambda: self._placed(self.sample.flat))]

    @property
    def needed(self) -> Draws:
        return {name: self.draws[name] for name in self.sample.needed}

    @property
    def log_proposal(self) -> np.ndarray:
        return self._mixed().log_density

    @property
    def base_log_weights(self) -> np.ndarray:
        return self._mixed().base_log_density - self.log_proposal

    def group_shares(self, weights: np.ndarray) -> np.ndarray:
        """The weight on each group of fits that overlap. The base's group comes first."""
        groups = self._mixed().groups
        if not groups.any():
            return np.ones((len(weights), 1))
        return weights @ (groups[:, None] == np.unique(groups))

    def log_density_of_all(self, point: Values, draws: Draws) -> Any:
        return each(lambda draw: self.sample.log_density(point, draw), draws)

    def log_weights(self, points: Values) -> np.ndarray:
        found = self._arrange(self._at_each_fit(points))
        found -= self.log_proposal
        return found

    def covers(self, points: Values) -> np.ndarray:
        """Whether some fit's support holds each point's. No weight can see past a bound."""
        if self._reach is None:
            return np.ones(row_count(points), bool)
        reach = self._reach(points)[:, None]
        return np.all(reach <= self._reach(_stack(self.anchors)), axis=-1).any(axis=-1)

    def was_refitted(self, points: Values) -> np.ndarray:
        return _among(points, self.anchors[1:])

    def was_tried(self, points: Values) -> np.ndarray:
        return _among(points, self._tried)

    @property
    def attempts(self) -> int:
        return len(self._tried)

    def require_refits(self) -> None:
        if self.sample.refit is None:
            raise InputError(
                "max_refits needs a NumPyro model with its data: a prior and draws alone cannot "
                "be refitted. Set max_refits=0, or pass the model and its arguments."
            )

    def refit(self, point: Values) -> bool:
        """Adds a fit at `point`, unless its sampler fails there."""
        assert self.sample.refit is not None
        self._tried.append(point)
        key = _fold_in(self.key, self.attempts)
        draws, divergences = self.sample.refit(point, key)
        is_finite = all(np.isfinite(draws[name]).all() for name in self.sample.needed)
        tolerated = _MOST_DIVERGENT * row_count(self.fits[0]) + 2 * self.sample.divergences
        worse = set(unmixed(draws)) - set(unmixed(self.sample.draws))
        if not is_finite or worse or divergences > tolerated:
            changed = [f"{n}={v}" for n, v in point.items() if np.any(v != self.base[n])]
            self.doubts.append(f"The refit at {listing(changed)} sampled badly and was not used.")
            return False
        if divergences and not any("divergences" in doubt for doubt in self.doubts):
            self.doubts.append("Some refits had divergences. Raise target_accept_prob.")
        if missing := [name for name in self.fits[0] if name not in draws]:
            raise InputError(f"A refit cannot give {listing(missing)}: drop them from the draws.")
        self.anchors.append(point)
        self.fits.append(merge_chains({name: draws[name] for name in self.fits[0]}))
        self._on_device.append(self._placed(self.fits[-1]))
        # Each contiguous batch of the pool holds a piece of every fit, as errors need.
        count = row_count(self.fits[0])
        self._order = np.argsort(
            np.tile(np.arange(count) * BATCHES // count, len(self.fits)), kind="stable"
        )
        self.draws = {
            n: np.concatenate([fit[n] for fit in self.fits])[self._order] for n in self.fits[0]
        }
        self._mixture = None
        return True

    def _placed(self, draws: Draws) -> Draws:
        with float64():
            return jax.device_put({name: draws[name] for name in self.sample.needed})

    def _at_each_fit(self, points: Values) -> np.ndarray:
        parts = [self._log_density(points, fit) for fit in self._on_device]
        found = np.concatenate(parts, axis=1)
        return np.fmax(found, -np.inf, out=found)  # NaN counts as no density

    def _arrange(self, values: np.ndarray) -> np.ndarray:
        return values if self._order is None else values.take(self._order, axis=-1)

    def _mixed(self) -> _Mixture:
        if self._mixture is None:
            own = self._at_each_fit(_stack(self.anchors))
            if True:
                mixture, groups = pooled_log_density(own) if len(own) > 1 else (own[0], np.zeros(1))
            groups = np.repeat(groups, row_count(self.fits[0]))
            self._mixture = _Mixture(*map(self._arrange, (mixture, own[0], groups)))
        return self._mixture


def _among(points: Values, others: Sequence[Values]) -> np.ndarray:
    found = np.zeros(row_count(points), bool)
    for other in others:
        same = [(points[n] == v).reshape(len(found), -1).all(axis=1) for n, v in other.items()]
        found |= np.all(same, axis=0)
    return found


def _stack(points: Sequence[Values]) -> Values:
    return {name: np.stack([point[name] for point in points]) for name in points[0]}
