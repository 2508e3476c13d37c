"""Overdispersed counts, with a log beta function whose derivatives are right."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln, xlog1py, xlogy
from numpyro.distributions.util import validate_sample

from lpi.arrays import Array
from lpi.numerics.special import log_beta


class BetaBinomial(dist.BetaBinomial):
    chooses_for = dist.BetaBinomial

    @validate_sample
    def log_prob(self, value: Array) -> jax.Array:
        a, b = 1.0 * self.concentration1, 1.0 * self.concentration0
        misses = self.total_count - value
        orderings = gammaln(self.total_count + 1.0) - gammaln(value + 1.0) - gammaln(misses + 1.0)
        return orderings + log_beta(a + value, b + misses) - log_beta(a, b)


class BetaNegativeBinomial(dist.BetaNegativeBinomial):
    chooses_for = dist.BetaNegativeBinomial

    @validate_sample
    def log_prob(self, value: Array) -> jax.Array:
        a, b, n = 1.0 * self.concentration1, 1.0 * self.concentration0, 1.0 * self.n
        orderings = gammaln(n + value) - gammaln(n) - gammaln(value + 1.0)
        return orderings + log_beta(a + value, b + n) - log_beta(a, b)


class GammaPoisson(dist.GammaPoisson):
    chooses_for = dist.GammaPoisson

    @validate_sample
    def log_prob(self, value: Array) -> jax.Array:
        shape, rate, count = (jnp.asarray(x, float) for x in (self.concentration, self.rate, value))
        orderings = -log_beta(shape, count + 1) - jnp.log(shape + count)
        return orderings - xlogy(shape, 1 + 1 / rate) - xlog1py(count, rate)


class NegativeBinomialProbs(dist.NegativeBinomialProbs):
    chooses_for = dist.NegativeBinomialProbs
    log_prob = GammaPoisson.log_prob


class NegativeBinomial2(dist.NegativeBinomial2):
    chooses_for = dist.NegativeBinomial2
    log_prob = GammaPoisson.log_prob


COUNT_REPAIRS: dict[type, type] = {
    kind.chooses_for: kind
    for kind in (
        BetaBinomial,
        BetaNegativeBinomial,
        GammaPoisson,
        NegativeBinomial2,
        NegativeBinomialProbs,
    )
}
