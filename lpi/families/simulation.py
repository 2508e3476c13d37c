"""A family away from its base, by Monte Carlo. Common random numbers keep surfaces smooth."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lpi.arrays import Values
from lpi.distributions.repair import repaired
from lpi.distributions.structure import is_built_in
from lpi.families.parameterised import Parameterised, reference_of
from lpi.families.sample import Sample
from lpi.numerics.importance import is_reliable, smooth, weights_kl
from lpi.runtime.batching import Mapped, each


class Simulator:
    """Draws again with the same key or, lacking a sampler, reweights the base's draws."""

    def __init__(self, family: Parameterised, sample: Sample, key: Any) -> None:
        self.family, self.key = family, key
        self.base_draws = sample.flat["theta"]
        self.has_sampler = sample.refit is None
        self._fisher, self._kl = Mapped(self._covariance, 4), Mapped(self._divergence, 4)

    def weighted(self, point: Values) -> tuple[Any, Any]:
        """Draws that stand for the member at `point`, and weights: NaN if they cannot."""
        count = len(self.base_draws)
        if self.has_sampler:
            draws = repaired(self.family.at(point)).sample(self.key, (1, count))[0]
            return draws, jnp.full(count, 1 / count)
        weights = smooth(self._log_ratio(point, self.base_draws))
        return self.base_draws, jnp.where(is_reliable(weights), weights.values, jnp.nan)

    def fisher(self, points: Values) -> tuple[np.ndarray, None]:
        return self._fisher(points), None

    def kl(self, points: Values) -> np.ndarray:
        return self._kl(points)

    def scores(self, point: Values, draws: Any) -> Any:
        return each(lambda x: self.family.score(self.family.log_prob, point, x)[1], draws)

    def _log_ratio(self, point: Values, draws: Any) -> Any:
        log_prob = self.family.log_prob
        return each(lambda x: log_prob(point, x) - log_prob(reference_of(point), x), draws)

    def _covariance(self, point: Values) -> Any:
        draws, weights = self.weighted(point)
        scores = self.scores(point, draws)
        scores -= weights @ scores
        return (scores.T * weights) @ scores / (1 - weights @ weights)

    def _divergence(self, point: Values) -> Any:
        draws, weights = self.weighted(point)
        gap = self._log_ratio(point, draws)
        if not self.has_sampler:
            return jnp.where(jnp.isnan(weights[0]), jnp.nan, weights_kl(gap, jnp.zeros_like(gap)))
        # The second term is the ratio of normalising constants. Where it is known to be 0, its
        # estimate still cancels most of the noise of the first, as long as its weights are even.
        back = smooth(-gap)
        both = jnp.mean(gap) + jax.nn.logsumexp(-gap) - jnp.log(len(gap))
        if is_built_in(self.family.at(point)):
            return jnp.where(back.effective_size > len(gap) / 2, both, jnp.mean(gap))
        return jnp.where(is_reliable(back), both, jnp.nan)
