"""λ* and the predictive's KL at other hyperparameters, from weighted draws."""

from collections.abc import Callable

import numpy as np

from lpi.arrays import Points, PRNGKey, Values
from lpi.draws import Draws
from lpi.families.hyperparameters import Layout
from lpi.numerics.eigen import dense
from lpi.posterior.anchors import Anchor
from lpi.posterior.interface import Results
from lpi.posterior.predictive import Prediction
from lpi.posterior.routes import Answer
from lpi.problem.parts import Predictand
from lpi.runtime.batching import row_count, take

_POINTS_AT_ONCE = 16


class Predictions:
    """`scores(point, draws)` gives the score of each draw."""

    def __init__(
        self,
        predictand: Predictand,
        layout: Layout,
        scores: Callable[[Values, Draws], np.ndarray],
        key: PRNGKey,
    ) -> None:
        self.predictand, self.layout, self.scores, self.key = predictand, layout, scores, key
        self._by_size: dict[int, Prediction] = {}

    def evaluate(
        self, answer: Answer, points: Points, fitted: Anchor, prior: np.ndarray | None
    ) -> Results:
        """`prior` holds the prior's information at each point, if λ* is wanted."""
        draws, base_weights, weights = _side_by_side(fitted, answer)
        if draws.count not in self._by_size:
            self._by_size[draws.count] = Prediction(
                self.predictand, draws.flat, self.layout, self.key
            )
        prediction = self._by_size[draws.count].on(draws.flat)

        def weighting(point: Values, weights: np.ndarray, information: np.ndarray | None) -> tuple:
            if information is None:
                unused = np.zeros((draws.count, self.layout.size))
                weights = prediction.extend(point, weights, unused)[0]
                return weights, np.zeros((len(weights), 1 if prior is None else self.layout.size))
            weights, scores = prediction.extend(point, weights, self.scores(point, draws))
            return weights, scores @ dense.whitening(information).basis

        ratio, kl = np.full((2, row_count(points)), np.nan)
        usable = np.arange(len(kl))
        if prior is not None:
            usable = usable[np.isfinite(prior).all(axis=(1, 2))]
        base = weighting(fitted.point, base_weights, None)
        for start in range(0, len(usable), _POINTS_AT_ONCE):
            rows = usable[start : start + _POINTS_AT_ONCE]
            each = [
                weighting(take(points, i), weights[i], None if prior is None else prior[i])
                for i in rows
            ]
            padded = [base, *each, *[base] * (_POINTS_AT_ONCE - len(rows))]
            found = prediction.at_points(*map(np.stack, zip(*padded, strict=True)))
            ratio[rows], kl[rows] = (values[1 : 1 + len(rows)] for values in found)
        return {"predictive_kl": kl, "predictive_ratio": ratio}


def _side_by_side(fitted: Anchor, answer: Answer) -> tuple[Draws, np.ndarray, np.ndarray]:
    """Draws on which both the base and the points have weights, evenly mixed along their length."""
    old, new = fitted.draws, answer.anchor.draws
    if answer.anchor is fitted:
        return old, old.weights, answer.weights.values
    places = np.concatenate([np.arange(own.count) / own.count for own in (old, new)])
    order = np.argsort(places, kind="stable")
    values = {
        name: np.concatenate([value, new.flat[name].astype(value.dtype)])[order][None]
        for name, value in old.flat.items()
        if name in new.flat
    }
    base_weights = np.pad(old.weights, (0, new.count))[order]
    weights = np.pad(answer.weights.values, ((0, 0), (old.count, 0)))[:, order]
    return Draws(values), base_weights, weights
