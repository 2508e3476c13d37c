"""λ* and the predictive's KL at other hyperparameters, from reweighted draws."""

import numpy as np

from lpi.analysis.predictive import Prediction
from lpi.arrays import Values
from lpi.numerics.eigen import dense
from lpi.posterior.interface import Results
from lpi.posterior.sampled import Reweighted
from lpi.problem import Predictand
from lpi.runtime.batching import take

_POINTS_AT_ONCE = 16


class Predictions:
    def __init__(self, predictand: Predictand, posterior: Reweighted) -> None:
        self.predictand, self.posterior = predictand, posterior
        self._by_fits: dict[int, Prediction] = {}

    @property
    def _prediction(self) -> Prediction:
        pool, layout = self.posterior.pool, self.posterior.problem.layout
        if (fits := len(pool.fits)) not in self._by_fits:
            self._by_fits = {fits: Prediction(self.predictand, pool.draws, layout, pool.key)}
        return self._by_fits[fits]

    def evaluate(self, points: Values, prior: np.ndarray, reliable: np.ndarray) -> Results:
        """`prior` holds the prior's information at each point; it is empty if λ* is not wanted."""
        ratio, kl = np.full((2, len(reliable)), np.nan)
        chosen = np.flatnonzero(reliable & np.isfinite(prior).all(axis=(1, 2)))
        weights, scores = self._weighting(self.posterior.pool.base, prior[0, :0, :0])
        base = weights, np.zeros((len(scores), prior.shape[1] or 1))
        for start in range(0, len(chosen), _POINTS_AT_ONCE):
            padded = np.resize(chosen[start : start + _POINTS_AT_ONCE], _POINTS_AT_ONCE)
            each = [base, *(self._weighting(take(points, i), prior[i]) for i in padded)]
            found = self._prediction.at_points(*map(np.stack, zip(*each, strict=True)))
            ratio[padded], kl[padded] = (values[1:] for values in found)
        return {"predictive_kl": kl} | ({"predictive_ratio": ratio} if prior.size else {})

    def _weighting(self, point: Values, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The draws' weights and their whitened scores."""
        weights = self.posterior.weights(take(point, None))[0]
        if prior.size:
            weights, scores = self._prediction.extend(point, weights, self.posterior.scores(point))
            return weights, scores @ dense.whitening(prior).basis
        unused = np.zeros((len(weights), self.posterior.problem.layout.size))
        weights = self._prediction.extend(point, weights, unused)[0]
        return weights, np.zeros((len(weights), 1))
