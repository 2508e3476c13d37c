"""What the bulk of a quantity's draws says of the tails that they have not seen.

A run that misses a long tail has too small an sd and too small an error. So each tail is continued
from three quantiles as a shifted lognormal (Tukey's g distribution). Its `growth` is 0 for a
Normal, σ for a LogNormal, about 1 for a Student-t of 2 degrees of freedom and 2 for a Cauchy.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from lpi.numerics.mcse import batch_slices

_GAP = 0.8
_SCORES = 0.6 + _GAP * np.arange(3)
# The lower tail, then the upper, each from the inside outward.
LEVELS = ndtr(np.concatenate([-_SCORES, _SCORES]))
# Below this, the draws beyond the last that is seen add under a fifth to an sd's error.
LIGHT = 0.25
# Above this, half of the fourth moment comes from the last 2.5% of the draws or beyond.
LONG = 0.5
# What `most_growth` gives for a Hill index of 1/2.
NO_VARIANCE = 3
_EXTREMES = 10
# Edges of the unseen stretch, in draws expected beyond them. One run in twenty has no draw
# beyond the first, and one in twenty has one beyond the last.
_UNSEEN = np.geomspace(3, 1 / 20, 6)


class Tails(NamedTuple):
    """Each field has a last axis of two sides."""

    end: np.ndarray  # the outermost quantile
    last_gap: np.ndarray  # from the one before it
    growth: np.ndarray

    @classmethod
    def of(cls, quantiles: np.ndarray, least: np.ndarray | float, most: np.ndarray) -> "Tails":
        """From the quantiles at `LEVELS`, along the last axis, and limits on the growth."""
        inner, middle, end = np.moveaxis(quantiles.reshape(*quantiles.shape[:-1], 2, 3), -1, 0)
        with np.errstate(all="ignore"):
            growth = np.nan_to_num(np.log((end - middle) / (middle - inner)) / _GAP)
        return cls(end, end - middle, np.clip(growth, np.maximum(least, -3), most))

    def unseen(self, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Values beyond the last of `size` draws, and their probabilities, along a new axis."""
        edges = _UNSEEN / size[..., None]
        scores = -ndtri(np.sqrt(edges[..., 1:] * edges[..., :-1]))
        growth = np.where(self.growth == 0, 1e-9, self.growth)[..., None]
        gaps = np.expm1(growth * (scores - _SCORES[-1])) / -np.expm1(-growth * _GAP)
        return self.end[..., None] + self.last_gap[..., None] * gaps, -np.diff(edges)

    def hides(self, power: int, size: np.ndarray) -> np.ndarray:
        """Whether most of this moment lies beyond the last of `size` draws."""
        return power * self.growth > -ndtri(1 / size)


def most_growth(rows: np.ndarray, median: np.ndarray) -> np.ndarray:
    """A limit on each side's growth, from Hill's index of the ten farthest excursions of each row.

    A slab beside a spike, or a second mode, makes the bulk look heavy-tailed though the draws then
    stop short. The index is about growth / 3, and under half its true value in one run of thirty.
    A chain lingers where it goes far out, so each batch of draws gives only its extreme.
    """
    starts = [batch.start for batch in batch_slices(rows.shape[1])]
    lowest, highest = (end.reduceat(rows, starts, axis=1) for end in (np.minimum, np.maximum))
    count = min(_EXTREMES, len(starts) // 3)
    ends = np.stack(
        [np.sort(lowest)[:, : count + 1], np.sort(highest)[:, : -count - 2 : -1]], axis=1
    )
    distances = np.abs(ends - median[:, None, None])
    with np.errstate(all="ignore"):
        hill = np.log(distances[..., :-1] / distances[..., -1:]).mean(axis=-1)
    return 6 * np.nan_to_num(hill, nan=0.0, posinf=0.0)
