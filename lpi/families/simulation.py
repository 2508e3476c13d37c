"""A family away from its base, by Monte Carlo. Common random numbers keep surfaces smooth."""

import jax.numpy as jnp
import numpy as np

from lpi.arrays import Array, Points, PRNGKey, Values
from lpi.distributions.repair import repaired
from lpi.distributions.structure import is_built_in
from lpi.families.parameterised import Parameterised, reference_of
from lpi.numerics.importance import divergence, weigh
from lpi.runtime.batching import Mapped, each, row_count, take
from lpi.sampling.sample import Sample


class Simulator:
    """Draws again with the same key or, lacking a sampler, reweights the base's draws."""

    def __init__(self, family: Parameterised, sample: Sample, key: PRNGKey) -> None:
        self.family, self.key = family, key
        self.base_draws = family.naming.packed(sample.flat)
        self.has_sampler = sample.refit is None
        self._fisher, self._log_ratios = Mapped(self._covariance, 4), Mapped(self._log_ratio, 4)

    def draws(self, point: Values) -> Array:
        if not self.has_sampler:
            return self.base_draws
        return repaired(self.family.at(point)).sample(self.key, (1, len(self.base_draws)))[0]

    def scores(self, point: Values, draws: Array) -> Array:
        return each(lambda x: self.family.score(self.family.log_prob, point, x)[1], draws)

    def fisher(self, points: Points) -> tuple[np.ndarray, None]:
        """NaN at a point that the base's draws do not reach."""
        if self.has_sampler:
            return self._fisher((points, None)), None
        parts = []
        for where, log_ratio in self._log_ratios.chunks(points):
            found = weigh(log_ratio)
            weights = np.where(found.within_reach[:, None], found.values, np.nan)
            parts.append(self._fisher((take(points, where), weights)))
        return np.concatenate(parts), None

    def kl(self, points: Points) -> np.ndarray:
        is_normalised = self.family.inspect(is_built_in)
        found = np.empty(row_count(points))
        for where, log_ratio in self._log_ratios.chunks(points):
            if not self.has_sampler:
                ahead = weigh(log_ratio)
                value = divergence(ahead.values, log_ratio, ahead.log_mean)
                found[where] = np.where(ahead.within_reach, value, np.nan)
                continue
            # The second term is the ratio of normalising constants. Where it is known to be 0,
            # its estimate still cancels most of the noise of the first, if its weights are even.
            back, plain = weigh(-log_ratio), log_ratio.mean(axis=1)
            if is_normalised:
                is_even = back.effective_size > log_ratio.shape[1] / 2
                found[where] = plain + np.where(is_even, back.log_mean, 0.0)
            else:
                found[where] = plain + np.where(back.within_reach, back.log_mean, np.nan)
        return found

    def _log_ratio(self, point: Values) -> Array:
        log_prob, reference = self.family.log_prob, reference_of(point)
        return each(lambda x: log_prob(point, x) - log_prob(reference, x), self.draws(point))

    def _covariance(self, row: tuple[Values, Array | None]) -> Array:
        point, weights = row
        scores = self.scores(point, self.draws(point))
        weights = jnp.full(len(scores), 1 / len(scores)) if weights is None else weights
        scores -= weights @ scores
        return (scores.T * weights) @ scores / (1 - weights @ weights)
