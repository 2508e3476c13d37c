"""A prior that depends on other latents: its information, averaged over their prior."""

from collections.abc import Callable
from functools import cached_property

import jax
import numpy as np

from lpi.arrays import Array, Points, PRNGKey, Values
from lpi.distributions.repair import log_prob, repaired
from lpi.families.family import Family
from lpi.families.fisher import Fisher
from lpi.families.parameterised import PARENTS, nested
from lpi.numerics.mcse import BATCHES
from lpi.numerics.pareto import tail_shape
from lpi.runtime.batching import Mapped, row_count, take
from lpi.runtime.compiling import compiled

_MOST_DRAWS = 40_000
_MOST_ENTRIES = 2**26


def ignores_parents(family: Family, examples: Points) -> bool:
    """Whether the information is the same at each of these parents, as for Normal(mu, 2)."""
    if not family.has_closed_form and family.integrator is None:
        return False
    matrices = family.fisher_at(nested(PARENTS, examples))
    scale = np.sqrt(np.diagonal(matrices[0]))
    return bool(np.all(np.abs(matrices - matrices[0]) <= 1e-6 * np.outer(scale, scale)))


class Averaged:
    """`draw_parents(point, key)` samples the parents from their prior at that point."""

    def __init__(
        self, family: Family, draw_parents: Callable[[Values, PRNGKey], Values], upstream: Values
    ) -> None:
        self.family, self.layout = family, family.layout
        self.base = upstream | family.base
        self._draw_parents = draw_parents
        count = np.clip(_MOST_ENTRIES // max(self.layout.size, 1) ** 2, 10 * BATCHES, _MOST_DRAWS)
        self._count = int(count) // BATCHES * BATCHES
        self._information = Mapped(self._one_information, self._count)
        self._divergence = Mapped(self._one_divergence, self._count)

    @cached_property
    def _keys(self) -> np.ndarray:
        # The same keys at every point keep a sweep's surface smooth.
        return compiled(lambda key: jax.random.split(key, (self._count, 2)))(self.family.rng_key)

    @cached_property
    def _summary(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean over each batch of parents, and every draw's diagonal."""
        size, length = self.layout.size, self._count // BATCHES
        batches, diagonals = np.zeros((BATCHES, size, size)), np.zeros((size, self._count))
        for where, each in self._information.chunks(self._keys, {}):
            np.add.at(batches, np.arange(where.start, where.stop) // length, each / length)
            diagonals[:, where] = np.diagonal(each, axis1=1, axis2=2).T
        return batches, diagonals

    def unbounded(self) -> np.ndarray:
        """The coordinates whose average is infinite, or too heavy-tailed to estimate."""
        diagonals = self._summary[1]
        finite = np.isfinite(diagonals).all(axis=1)
        has_light_tail = tail_shape(np.where(finite[:, None], diagonals, 0)) < 0.7
        return ~(finite & has_light_tail)

    @cached_property
    def fisher(self) -> Fisher:
        batches = self._summary[0]
        replicates = [(np.arange(self.layout.size), batches)]
        return Fisher(batches.mean(axis=0), "monte_carlo", self.layout.labels, replicates)

    def fisher_at(self, points: Points) -> np.ndarray:
        return self._averages(self._information, points)

    def kl(self, points: Points) -> np.ndarray:
        return np.where(self.valid(points), self._averages(self._divergence, points), np.nan)

    def valid(self, points: Points) -> np.ndarray:
        return self.family.valid(points)

    def _averages(self, each: Mapped, points: Points) -> np.ndarray:
        averages = []
        for index in range(row_count(points)):
            values = each(self._keys, take(points, index))
            sizes = np.abs(values.reshape(len(values), -1)).T
            sound = np.isfinite(sizes).all() and np.all(tail_shape(sizes) < 0.7)
            averages.append(values.mean(axis=0) if sound else np.full(values.shape[1:], np.nan))
        return np.array(averages)

    def _with_parents(self, point: Values, key: PRNGKey) -> Values:
        return point | nested(PARENTS, self._draw_parents(point, key))

    def _one_information(self, keys: PRNGKey, point: Values) -> Array:
        point = self._with_parents(point, keys[0])
        if self.family.has_closed_form:
            return self.family.closed_fisher(point)
        value = repaired(self.family.at(point)).sample(keys[1])
        _, score = self.family.score(self.family.log_prob, point, value)
        return score[:, None] * score

    def _one_divergence(self, keys: PRNGKey, point: Values) -> jax.Array:
        point = self._with_parents(point, keys[0])
        if self.family.has_closed_form:
            return self.family.closed_kl(point)
        here, there = self.family.at(point), self.family.at({PARENTS: point[PARENTS]})
        value = repaired(here).sample(keys[1])
        gap = log_prob(there, value) - log_prob(here, value)
        return jax.numpy.expm1(gap) - gap  # the same mean as -gap, and never negative
