"""Decide which draws answer each point: the fit's, those of an earlier run, or new ones.

A point is answered from one set of draws alone. Nothing is pooled, so it does not matter how far
apart the sets lie.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from lpi.arrays import Points, Values
from lpi.notes import Doubt, Doubted
from lpi.numerics.importance import Weights
from lpi.numerics.mcse import batch_slices
from lpi.posterior.anchors import Anchor, Reweighter
from lpi.posterior.carrier import Carrier
from lpi.runtime.batching import row_count, take

_WEIGHTS_AT_ONCE = 2**21
_MOST_SURVEYED = 24
_MOST_KEPT_NUMBERS = 2**23
_FEW = 8
# A change that the fit's own mode disfavours by 20 to 1 can hand the posterior to another mode.
_DISFAVOURED = -3.0
# The sd of the log weights at which two sets of draws just cover what lies between them.
_NEIGHBOURS = 1.6


class Answer(NamedTuple):
    anchor: Anchor
    rows: np.ndarray  # of the points
    log_ratios: np.ndarray
    weights: Weights


class Router:
    def __init__(self, reweighter: Reweighter, carrier: Carrier) -> None:
        self.reweighter, self.carrier, self.fitted = reweighter, carrier, carrier.fitted
        self.anchors: list[Anchor] = []
        self.has_missed_mode = False

    def survey(self, points: Points) -> None:
        carrier = self.carrier
        if carrier.sample.target is None or carrier.modes:
            return
        count = row_count(points)
        chosen = np.arange(count)
        if count > _MOST_SURVEYED or not carrier.runs_left:
            levels = np.concatenate([a.weights.log_mean for a in self.weighed(points, chosen)])
            if not carrier.runs_left and not np.any(levels < _DISFAVOURED):
                return
            spread = np.linspace(0, count - 1, _MOST_SURVEYED // 2).astype(int)
            chosen = np.union1d(np.argsort(levels)[: _MOST_SURVEYED // 2], spread)
        carrier.look_for_modes([take(points, index) for index in chosen])
        if carrier.modes and carrier.runs_left:
            self._judge_the_fit()

    def _judge_the_fit(self) -> None:
        """Whether the other modes matter even under the fitted prior."""
        (anchor,) = self.carrier.anchors_at([self.fitted.point], is_free=True)
        if anchor is None or anchor.modes == 1:
            return
        self.anchors.append(anchor)
        draws = anchor.draws
        is_home = np.tile(np.arange(draws.shape[1]) < draws.shape[1] / anchor.modes, draws.shape[0])
        values, weights = anchor.table.values, draws.weights
        home = values[is_home]
        added = weights[~is_home] @ (values[~is_home] - home.mean(axis=0)) ** 2
        # By more than the error of a variance from a few thousand draws.
        self.has_missed_mode = bool(np.any(added > 0.05 * home.var(axis=0) + 1e-4))
        if self.has_missed_mode:
            text = (
                f"The fit missed a mode that holds {100 * weights[~is_home].sum():.2g}% of the "
                "posterior. Finite changes, the base among them, allow for it; ratios at the base "
                "do not."
            )
            self.carrier.doubts.append(Doubt(Doubted.MISSED_MODE, text))

    def weighed(
        self, points: Points, rows: np.ndarray, anchor: Anchor | None = None
    ) -> Iterator[Answer]:
        """These rows' weights, a few at a time, whether or not they are within reach."""
        anchor = anchor or self.fitted
        for part in batch_slices(len(rows), -(-len(rows) * anchor.draws.count // _WEIGHTS_AT_ONCE)):
            own = take(points, rows[part])
            log_ratios = self.reweighter.log_ratios(own, anchor)
            weights = self.reweighter.weights(own, anchor, log_ratios)
            if anchor is self.fitted and self.carrier.modes:
                serves = is_at(own, anchor.point) & (not self.has_missed_mode)
                if self.carrier.most == 0:
                    serves = weights.log_mean >= _DISFAVOURED
                weights = weights._replace(within_reach=weights.within_reach & serves)
            if not self.carrier.sample.can_be_reweighted:
                weights = weights._replace(within_reach=is_at(own, anchor.point))
            yield Answer(anchor, rows[part], log_ratios, weights)

    def answers(self, points: Points, is_open: np.ndarray, one_by_one: bool) -> Iterator[Answer]:
        """Weights for the open points, from ever more draws. The caller closes each point."""
        distances = np.full(len(is_open), np.inf)

        def from_anchor(anchor: Anchor, rows: np.ndarray) -> Iterator[Answer]:
            for answer in self.weighed(points, rows, anchor) if len(rows) else ():
                some = np.nan_to_num(answer.log_ratios[:, ::32], neginf=-1e3)
                distances[answer.rows] = np.minimum(distances[answer.rows], some.std(axis=1))
                yield answer

        for anchor in [self.fitted, *self.anchors]:
            yield from from_anchor(anchor, np.flatnonzero(is_open))
        if not is_open.any():
            return
        is_tried = np.zeros(len(is_open), bool)
        with tqdm(desc="lpi: sampling other priors", unit="run", delay=3, leave=False) as bar:
            while (waiting := np.flatnonzero(is_open & ~is_tried)).size and self.carrier.runs_left:
                is_few = len(waiting) <= min(_FEW, self.carrier.runs_left)
                if one_by_one or is_few:  # should the budget end, the largest changes are done
                    chosen = waiting[np.argsort(-distances[waiting])][: self.carrier.runs_left]
                    bar.total = bar.n + len(chosen)
                else:
                    chosen = self._next_centre(waiting, distances[waiting])
                is_tried[chosen] = True
                made = self.carrier.anchors_at([take(points, row) for row in chosen])
                for row, new in zip(chosen, made, strict=True):
                    bar.update()
                    if new is not None:
                        alone = one_by_one or is_few
                        yield from from_anchor(new, row[None] if alone else np.flatnonzero(is_open))
                        self._keep(new)

    def anchor_near(self, point: Values, preferred: Anchor) -> Anchor | None:
        points, is_open = take(point, None), np.ones(1, bool)
        if next(self.weighed(points, np.zeros(1, int), preferred)).weights.within_reach[0]:
            return preferred
        found = None
        for answer in self.answers(points, is_open, True):
            if answer.weights.within_reach[0]:
                found, is_open[0] = answer.anchor, False
        return found

    def _next_centre(self, waiting: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Far enough from every anchor that its own reach is not wasted, and no farther."""
        is_apart = distances >= _NEIGHBOURS
        if self.carrier.runs_left < len(waiting) / _FEW or not is_apart.any():
            # With few runs to spare, where the most points wait.
            return waiting[[np.argsort(distances)[len(waiting) * 3 // 4]]]
        return waiting[is_apart][[np.argmin(distances[is_apart])]]

    def _keep(self, anchor: Anchor) -> None:
        """For later points. The oldest go when they would take too much memory."""
        self.anchors.append(anchor)
        numbers = sum(value.size for value in anchor.draws.values.values())
        while self.anchors and len(self.anchors) * numbers > _MOST_KEPT_NUMBERS:
            self.reweighter.forget(self.anchors.pop(0))


def is_at(points: Points, point: Values) -> np.ndarray:
    same = [(points[name] == point[name]).reshape(row_count(points), -1) for name in points]
    return np.all(np.hstack(same), axis=1)
