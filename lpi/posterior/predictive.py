"""Predictive influence from draws: the covariance, over a new observation ỹ, of E[score | y, ỹ].

That inner mean comes from weighting the draws by the density of ỹ. Its own noise would add to the
covariance, so only products of estimates from different blocks of draws are used.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from lpi.arrays import Array, DrawArrays, PRNGKey, PyTree, Values
from lpi.distributions.repair import bounded_log_prob
from lpi.distributions.structure import is_built_in
from lpi.errors import InputError
from lpi.families.hyperparameters import Layout
from lpi.numerics.mcse import batch_slices
from lpi.posterior.local import Influence, Metric, of_matrix
from lpi.problem.parts import Predictand
from lpi.runtime import batching
from lpi.runtime.batching import Mapped, row_count, take
from lpi.runtime.compiling import compiled

BLOCKS = 10
MOST_HYPERPARAMETERS = 500
_T_QUANTILE = 2.262  # 97.5%, for BLOCKS - 1 degrees of freedom
_DENSITY_BUDGET = 1e8
_PARAMETER_BYTES = 2**29
_MOST_ENUMERATED = 64

# For the whole sample and for each block left out: which ordered pairs of blocks are multiplied.
_KEPT = np.vstack([np.ones(BLOCKS), 1 - np.eye(BLOCKS)])
_PAIRS = _KEPT[:, :, None] * _KEPT[:, None, :] * (1 - np.eye(BLOCKS))


class Estimate(NamedTuple):
    """For each weighting of the draws."""

    matrices: Array  # (weighting, 1 + block, k, k): from all blocks, then leaving out each
    noise: Array  # the variance of the trace that comes from the choice of ỹ
    kl: Array  # from the first weighting's predictive


class Prediction:
    def __init__(
        self, predictand: Predictand, draws: DrawArrays, layout: Layout, key: PRNGKey
    ) -> None:
        if layout.size > MOST_HYPERPARAMETERS:
            raise InputError(
                f"Predictive influence takes at most {MOST_HYPERPARAMETERS} hyperparameters, not "
                f"{layout.size:,}. Choose fewer with hyper=."
            )
        self.predictand, self.layout = predictand, layout
        self.count = row_count(draws) // BLOCKS * BLOCKS
        self.rows = len(predictand.kept)
        self._key, self._keys = compiled(
            lambda key: (jax.random.fold_in(key, 0), jax.random.split(key, self.rows + 1)[1:])
        )(key)
        self.draws = predictand.complete(take(draws, slice(self.count)), self._key)
        self.outcomes = int(np.clip(_DENSITY_BUDGET / (self.rows * self.count), 16, 256))
        self.candidates = int(np.clip(2e5 / self.rows, 16 * self.outcomes, 2**16))
        self._parameters = Mapped(lambda row, which: predictand.parameters(row[1], which), 256)
        self._observation = Mapped(self._one_observation, min(self.rows, 8))
        self._new_groups = Mapped(self._new_group_terms)

    def on(self, draws: DrawArrays) -> "Prediction":
        """For as many other draws, with nothing compiled again."""
        other = copy.copy(self)
        other.draws = self.predictand.complete(take(draws, slice(self.count)), self._key)
        return other

    def influence(self, scores: np.ndarray, metric: Metric, ceiling: float) -> Influence:
        """At the base. `ceiling` is λ**, which λ* cannot pass."""
        weights, scores = self.extend({}, np.ones(self.count), scores)
        pointwise, errors = np.full((2, int(np.prod(self.predictand.shape))), np.nan)
        total = Estimate(*np.zeros(3))
        for which, each in self._each(weights[None], (scores @ metric.basis)[None]):
            pointwise[which], errors[which] = _jackknife(each.matrices[:, 0], each.noise[:, 0])
            total = Estimate(*(a + b[:, 0].sum(axis=0) for a, b in zip(total, each, strict=True)))
        matrices = total.matrices / self.rows
        value, error = map(float, _jackknife(matrices, total.noise / self.rows**2))
        back = metric.matrix @ metric.basis
        found = of_matrix(back @ matrices[0] @ back.T, "monte_carlo", metric, "predictive")
        if not self.predictand.has_new_constants:
            value = min(value, ceiling)
        error = float(np.hypot(error, found.mcse))
        diagonals = np.einsum("ia,jab,ib->ji", back, matrices[1:], back, optimize=True)
        return replace(
            found,
            ratio=float(value),
            mcse=error,
            interval=(
                max(float(value - _T_QUANTILE * error), 0.0),
                float(value + _T_QUANTILE * error),
            ),
            own_mcse=np.sqrt(BLOCKS - 1) * diagonals.std(axis=0),
            pointwise=pointwise.reshape(self.predictand.shape),
            pointwise_mcse=errors.reshape(self.predictand.shape),
            target=self.predictand.description,
        )

    def at_points(
        self, weights: np.ndarray, white_scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """λ* and the KL from the first, for each weighting and its whitened scores."""
        matrices: Array = np.zeros(())
        kl: Array = np.zeros(())
        for _, each in self._each(weights, white_scores):
            matrices, kl = matrices + each.matrices.sum(axis=0), kl + each.kl.sum(axis=0)
        ratio = _jackknife(np.nan_to_num(matrices / self.rows), 0.0)[0]
        return np.where(np.isnan(kl), np.nan, ratio), np.maximum(kl / self.rows, 0)

    def extend(
        self, point: Values, weights: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Weights and scores that allow for the prior of new groups' latents."""
        weights, scores = weights[: self.count], scores.reshape(-1, scores.shape[-1])[: self.count]
        if self.predictand.has_new_constants:
            log_ratio, extra = self._new_groups(self.draws, point)
            weights, scores = weights * np.exp(log_ratio - log_ratio.max()), scores + extra
        return weights / weights.sum(), scores

    def _new_group_terms(self, draw: Values, point: Values) -> tuple[Array, Array]:
        def log_prior(step: Array) -> Array:
            return self.predictand.new_log_prior(
                self.layout.shift(self.layout.values | point, step), draw
            )

        value, score = jax.value_and_grad(log_prior)(jnp.zeros(self.layout.size))
        return value - self.predictand.new_log_prior({}, draw), score

    def _each(
        self, weights: np.ndarray, scores: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Estimate]]:
        """Chunks of observations' estimates. Parameters are held for many observations at once."""
        weights = weights.reshape(len(weights), BLOCKS, -1, 1)
        scores = np.where(weights > 0, scores.reshape(*weights.shape[:3], -1), 0)
        # Each block is centred on its own mean, or the blocks would not be independent.
        with np.errstate(invalid="ignore"):
            means = np.nan_to_num(
                (weights * scores).sum(2, keepdims=True) / weights.sum(2, keepdims=True)
            )
        features = np.concatenate([weights, weights * (scores - means)], axis=-1)
        kept, rows = self.predictand.kept, (np.zeros(self.count), self.draws)
        one = compiled(self.predictand.parameters)(take(self.draws, 0), kept[:1])[0]
        size = sum(value.nbytes for value in one) * self.count * self.rows
        passes = batch_slices(self.rows, 1 + size // _PARAMETER_BYTES)
        longest = max(where.stop - where.start for where in passes)
        for where in passes:
            own, shared = self._parameters(rows, np.resize(kept[where], longest))
            own = [np.moveaxis(value, 1, 0)[: where.stop - where.start] for value in own]
            for at, each in self._observation.chunks((self._keys[where], own), shared, features):
                yield kept[where][at], each
            del own

    def _one_observation(
        self, row: tuple[Array, list[Array]], shared: list[Array], features: Array
    ) -> Estimate:
        key, own = row
        parameters = (jnp.zeros(self.count), own, shared)

        def member(one: PyTree) -> Distribution:
            return self.predictand.distribution(*one[1:])

        outcomes, shares, noise_factor = self._outcomes(member, parameters, key)
        log_density = batching.each(lambda x: bounded_log_prob(member(x), outcomes), parameters).T
        log_density = jnp.where(jnp.isnan(log_density), -jnp.inf, log_density)
        top = jnp.maximum(log_density.max(axis=1, keepdims=True), -1e300)
        density = jnp.exp(log_density - top)
        typical = density.mean(axis=1)
        shares = jnp.where(noise_factor > 0, shares, typical * jnp.exp(top[:, 0]))
        sums = jnp.einsum("mbs,pbsf->pmbf", density.reshape(len(density), BLOCKS, -1), features)
        mass, moved = sums[..., 0], sums[..., 1:]
        # The predictive is estimated from the same draws, so it too loses each block in turn.
        chances = jnp.einsum("jb,pmb->pjm", _KEPT, mass) * shares / jnp.maximum(typical, 1e-300)
        chances /= chances.sum(axis=-1, keepdims=True)
        chance = chances[:, 0]

        pairs = jnp.maximum(jnp.einsum("jab,pma,pmb->pjm", _PAIRS, mass, mass), 1e-290)
        partners = jnp.einsum("jab,pmbk->pjmak", _PAIRS, moved) * (chances / pairs)[..., None, None]
        matrices = jnp.einsum("pmai,pjmak->pjik", moved, partners)
        terms = jnp.einsum("pmak,pmak->pm", moved, partners[:, 0])
        traces = terms / jnp.maximum(chance, 1e-300)
        noise = jnp.sum((chance[:, 1:] * jnp.diff(traces)) ** 2, -1) * noise_factor
        noise += (
            (jnp.sum(terms * traces, -1) - terms.sum(-1) ** 2)
            / self.candidates
            * (noise_factor > 0)
        )
        return Estimate(matrices, noise, _divergence(chance, mass, features[..., 0].sum(axis=-1)))

    def _outcomes(
        self, member: Callable[[PyTree], Distribution], parameters: PyTree, key: PRNGKey
    ) -> tuple[Array, Array | float, Array | float]:
        """Values of ỹ, the share of the predictive that each stands for, and how noisy that is."""
        example = member(take(parameters, 0))
        support = example.support
        ends = (0, 1) if support is constraints.boolean else (None, None)
        if isinstance(support, constraints.integer_interval):
            ends = support.lower_bound, support.upper_bound
        if all(isinstance(end, int) for end in ends) and ends[1] - ends[0] < _MOST_ENUMERATED:  # type: ignore[operator]
            return jnp.arange(ends[0], ends[1] + 1), 0.0, 0.0  # type: ignore[operator]
        first, second = jax.random.split(key)
        sources = take(parameters, np.arange(self.candidates) * self.count // self.candidates)
        if is_built_in(example) and all(x.ndim == 1 for x in jax.tree.leaves(sources)):
            # One key for the whole batch compiles a third sooner.
            drawn = member(sources).expand([self.candidates]).sample(first)
        else:
            keys = jax.random.split(first, self.candidates)
            drawn = jax.vmap(lambda one, key: member(one).sample(key))(sources, keys)
        if example.event_shape:
            evenly = np.arange(self.outcomes) * self.candidates // self.outcomes
            return drawn[evenly], jnp.full(self.outcomes, 1 / self.outcomes), 1 / 2
        # One from each stratum. They are finer in the tails, where ỹ moves the posterior most.
        levels = (1 - np.cos(np.linspace(0, np.pi, self.outcomes + 1))) / 2
        edges = np.unique(np.round(levels * self.candidates).astype(int))
        picks = jax.random.randint(second, (len(edges) - 1,), edges[:-1], edges[1:])
        values, noise = jnp.sort(drawn)[picks], 1 / 6
        if support.is_discrete:  # small counts are enumerated, since a rare one may matter most
            is_small = (drawn.min() >= 0) & (drawn.max() < len(picks) // 2)
            values = jnp.where(is_small, jnp.arange(len(picks)), values)
            noise = jnp.where(is_small, 0.0, noise)  # type: ignore[assignment]
        return values, np.diff(edges) / self.candidates, noise


def _divergence(chance: Array, mass: Array, block_weights: Array) -> Array:
    """KL of each predictive from the first, less the part that is the noise of their ratio."""
    base = jnp.maximum(chance[0], 1e-300)
    plain = jnp.sum(jax.scipy.special.xlogy(chance, chance / base), axis=-1)
    share = mass / jnp.maximum(mass.sum(axis=-1, keepdims=True), 1e-300) - block_weights[:, None]
    variance = jnp.sum((share - share[0]) ** 2, axis=-1) * BLOCKS / (BLOCKS - 1)
    return plain - jnp.sum(chance * variance, axis=-1) / 2


def _jackknife(matrices: Array, noise: Array | float) -> tuple[np.ndarray, np.ndarray]:
    """The top eigenvalue without its bias, and its error. Axis -3 is as in `Estimate`."""
    tops = np.linalg.eigvalsh(matrices)[..., -1]
    whole, rest = tops[..., 0], tops[..., 1:]
    trace = np.maximum(np.abs(np.trace(matrices[..., 0, :, :], axis1=-2, axis2=-1)), 1e-150)
    variance = (BLOCKS - 1) * rest.var(axis=-1) + np.abs(noise) * np.minimum(
        (whole / trace) ** 2, 1
    )
    return np.maximum(BLOCKS * whole - (BLOCKS - 1) * rest.mean(axis=-1), 0), np.sqrt(variance)
