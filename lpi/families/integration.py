"""Scores, KL divergences and expectations of a low-dimensional family, by quadrature."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, ImproperUniform

from lpi.arrays import Array, Points, PyTree, Values
from lpi.distributions.charts import chart
from lpi.distributions.landmarks import landmarks
from lpi.distributions.repair import log_prob
from lpi.distributions.structure import is_built_in, peel
from lpi.distributions.validation import runs_users_code
from lpi.distributions.weighting import locations, weighted_by
from lpi.families.parameterised import Parameterised, nested, reference_of
from lpi.families.shared_nodes import FEWEST, SharedNodes
from lpi.numerics.quadrature.adaptive import (
    ACCEPTED_ERROR,
    TOLERANCE,
    Axis,
    integrate,
    integrate_plane,
    plane_rule,
    rule,
)
from lpi.numerics.quadrature.cells import Integrand, Moments
from lpi.numerics.quadrature.fixed_rule import constrain
from lpi.runtime.batching import Mapped, each, row_count, take

_INTEGRALS_AT_ONCE = 256
_LARGEST_HINT = 16
_RUN = 128
_FARTHEST = 1e100
_REFERENCE = "<reference>"
_MOST_SHARED_COORDINATES = 12  # a lattice keeps a sum for each pair of them

Features = Callable[[Values, Array], tuple[Array, Array]]


class Kernel(NamedTuple):
    by_runs: Mapped
    shared: SharedNodes | None


class Integrator:
    """For a family whose members have one element, repeated or not, of at most two dimensions.

    `points` is a dict of arrays with one row per integral; an empty one means the base.
    """

    def __init__(self, family: Parameterised, places: Sequence[float] = ()) -> None:
        """`places` are where a feature may have a narrow window."""
        self.family = family
        self.count, self.discrete, self.normalised, self.dimension = family.inspect(_facts)
        self._places = np.concatenate([places, family.inspect(self._landmarks)])
        self._geometry = Mapped(lambda row: self.lay_out(row[1]), 256)
        self._values = Mapped(lambda row: self._place(row)[0])
        self._scores = self.kernel(self.score)
        self._ratios = self.kernel(self._ratio)

    def kernel(self, features: Features, may_share: bool = True) -> Kernel:
        """Compiles `features(point, value) -> (log density, vector)` for `moments`.

        `may_share` lets many points be summed on the same nodes, which suits smooth features.
        """

        node = partial(self.at_node, features)
        # A run of nodes shares its point, so that the member is built once for them all.
        by_runs = Mapped(lambda row: each(partial(node, row[1]), row[0]), 4096 // _RUN)
        if self.discrete or not may_share or self.family.layout.size > _MOST_SHARED_COORDINATES:
            return Kernel(by_runs, None)
        shared = SharedNodes(
            partial(self.unconstrained, features),
            lambda points: self.moments(Kernel(by_runs, None), points),
            self.dimension,
            self.normalised,
        )
        return Kernel(by_runs, shared)

    def unconstrained(
        self, features: Features, point: Values, place: Array
    ) -> tuple[Array, list[Array]]:
        """The log density and each feature, at coordinates that range over the whole line."""
        lower, upper = self.lay_out(point)[0].T
        x, stretch = constrain(place, lower, upper)
        inside = jnp.all((x - lower > 1 / _FARTHEST) & (upper - x > 1 / _FARTHEST))
        inside &= jnp.all(jnp.abs(x) < _FARTHEST)
        log_density, vector = self.at_node(features, point, x)
        return log_density + jnp.where(inside, stretch.sum(), -jnp.inf), list(vector)

    def at_node(self, features: Features, point: Values, x: Array) -> tuple[Array, Array]:
        """The log density and the features, in the coordinates of the support's box."""
        value, log_jacobian = self._place((x, point))
        log_density, vector = features(point, value)
        return log_density + log_jacobian, vector

    def scores(self, points: Points) -> Moments:
        return self.moments(self._scores, points)

    def fisher(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """The matrices, NaN where quadrature fails, and whether each density is improper."""
        found = self.scores(points)
        matrices = np.where(converged(found)[:, None, None], self.count * varying(found), np.nan)
        return matrices, np.isposinf(found.log_mass)

    def kl(self, points: Points, references: Points | None = None) -> np.ndarray:
        references = reference_of(points) if references is None else references
        here = self.moments(self._ratios, points | nested(_REFERENCE, references))
        value = np.where(converged(here), here.mean[:, 0] - 1, np.nan)
        if not self.normalised:
            there = self.moments(self._ratios, references | nested(_REFERENCE, references))
            value += np.where(converged(there), there.log_mass, np.nan) - here.log_mass
        value = self.count * np.maximum(value, 0)
        # The two features differ by the mass that lies outside the reference's support.
        ratio, with_outside = here.mean.T
        has_mass_outside = with_outside - ratio > 1e-10 * (1 + abs(ratio))
        return np.where(has_mass_outside, np.inf, value)

    def roughness(self, steps: np.ndarray) -> np.ndarray:
        """Per coordinate: the mass that jumps, and the variance of the score's misfit."""
        kernel = self.kernel(
            lambda _, value: self.family.roughness(self.density, value, steps), False
        )
        found = self.moments(kernel, {}, tolerance=1e-5)
        jumping = found.mean[0, : len(steps)]
        misfit = np.diagonal(varying(found)[0])[len(steps) :]
        return np.array([jumping, misfit])

    def moments(
        self, kernel: Kernel, points: Points, tolerance: float = TOLERANCE, **settings: float
    ) -> Moments:
        """`settings` are fields of `Axis`."""
        count = row_count(points) if jax.tree.leaves(points) else 1
        if kernel.shared and count >= FEWEST[self.dimension]:
            return kernel.shared.moments(points)
        at_once = _INTEGRALS_AT_ONCE if self.dimension == 1 else 1
        block_count = math.ceil(count / at_once)
        blocks = [
            self._block(kernel.by_runs, take(points, index), len(index), tolerance, settings)
            for index in np.array_split(np.arange(count), block_count)
        ]
        found = Moments(*map(np.concatenate, zip(*blocks, strict=True)))
        if self.normalised:
            # A density known to sum to 1 shows whether any mass was missed.
            assert found.error is not None
            found.error[:, 0] += np.abs(found.log_mass)
        return found

    def nodes(
        self, point: Values, fineness: int = 32, pieces: int = 16, poles: bool = False
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Values and weights that stand for one member; None if they miss some of its mass."""
        points = take(point, None)
        integrand, axes = self._set_up(self._scores.by_runs, points, 1)
        if self.dimension == 2:
            x, weights = plane_rule(integrand, *axes)
        else:
            _, x, weights = rule(integrand, axes[0], fineness, pieces, poles)
        owner = np.zeros(len(x), int)
        log_mass = 0.0 if self.normalised else self.scores(points).log_mass
        weights = weights * np.exp(integrand(owner, x).log_mass - log_mass)
        kept = weights > 1e-16
        if not abs(weights[kept].sum() - 1) < ACCEPTED_ERROR:
            return None
        values = self._values((x.reshape(len(x), -1)[kept], take(points, owner[kept])))
        return values, weights[kept] / weights[kept].sum()

    def _block(
        self,
        kernel: Mapped,
        points: Values,
        count: int,
        tolerance: float,
        settings: dict[str, Any],
    ) -> Moments:
        integrand, axes = self._set_up(kernel, points, count)
        axes = [axis._replace(**settings) for axis in axes]
        if self.dimension == 2:
            return integrate_plane(integrand, axes[0], axes[1], tolerance)
        fineness = 32 if count == 1 else 1
        return integrate(integrand, axes[0], fineness, tolerance)

    def _set_up(self, kernel: Mapped, points: Values, count: int) -> tuple[Integrand, list[Axis]]:
        def integrand(owner: np.ndarray, x: np.ndarray) -> Moments:
            owners, run, place = _runs(owner)
            nodes = x.reshape(len(x), -1)
            # A short run is padded with its first node.
            table = np.repeat(nodes[place == 0, None], _RUN, 1)
            table[run, place] = nodes
            by_run = kernel((table, take(points, owners)))
            return Moments(*take(by_run, (run, place)))

        ends, hints = self._geometry((np.zeros(count), points))
        return integrand, [Axis(ends[:, i], hints, self.discrete) for i in range(self.dimension)]

    def _place(self, row: tuple[Array, Values]) -> tuple[Array, Array | float]:
        box = chart(self._element(row[1]))
        assert box is not None
        return box.place(row[0])

    def _element(self, point: Values) -> Distribution:
        return peel(self.family.at(point)).core

    def density(self, point: Values, value: Array) -> jax.Array:
        return log_prob(self._element(point), value)

    def lay_out(self, point: Values) -> tuple[jax.Array, jax.Array]:
        element = self._element(point)
        values = self.family.base | point
        numbers = [*(values[name] for name in self.family.layout.members), *locations(element)]
        hints = [jnp.ravel(x).astype(float) for x in numbers if jnp.size(x) <= _LARGEST_HINT]
        places = jnp.concatenate([jnp.zeros(1), *hints])[: 2 * _LARGEST_HINT]
        box = chart(element)
        assert box is not None
        return jnp.asarray(box.bounds, float), jnp.concatenate([places, self._places])

    def _landmarks(self, member: Distribution) -> np.ndarray:
        core = peel(member).core
        if not runs_users_code(core):
            return np.zeros(0)
        example = np.zeros(core.shape(), int if self.discrete else float)
        # In a plane each place cuts both axes, so the entries of arrays would cost too much.
        largest = _LARGEST_HINT if self.dimension == 1 else 1
        return landmarks(lambda value: log_prob(core, value), example, largest)

    def score(self, point: Values, value: Array) -> tuple[Array, Array]:
        return self.family.score(self.density, point, value, unroll=True)

    def _ratio(self, point: dict[str, PyTree], value: Array) -> tuple[jax.Array, jax.Array]:
        here, there = self.density(point, value), self.density(point[_REFERENCE], value)
        outside = jnp.isneginf(there) & (here > -200)
        # The 1 gives rounding a scale where the two members are the same.
        ratio = 1 + jnp.where(jnp.isneginf(there), 0.0, here - there)
        # Alone, `outside` would be refined without end along an edge that only underflow makes.
        return here, jnp.stack([ratio, ratio + outside])


def joint(distribution: Distribution) -> Distribution:
    """A batch of values as one value."""
    if not distribution.batch_shape:
        return distribution
    return weighted_by(distribution, lambda _: 0.0)


def _runs(owner: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts neighbours with one owner into runs: each run's owner, and each node's run and place."""
    index = np.arange(len(owner))
    has_new_owner = np.diff(owner, prepend=0) != 0
    first_of_owner = np.maximum.accumulate(np.where(has_new_owner, index, 0))
    place = (index - first_of_owner) % _RUN
    starts_run = place == 0
    return owner[starts_run], np.cumsum(starts_run) - 1, place


def _facts(distribution: Distribution) -> tuple[int, bool, bool, int]:
    core, shape, _ = peel(distribution)
    normalised = is_built_in(core) and type(core) is not ImproperUniform
    box = chart(core)
    assert box is not None
    return math.prod(shape), bool(core.support.is_discrete), normalised, len(box.bounds)


def converged(found: Moments) -> np.ndarray:
    assert found.error is not None
    return np.isfinite(found.log_mass) & (found.error < ACCEPTED_ERROR).all(axis=1)


def varying(found: Moments) -> np.ndarray:
    """The covariance, with exact zeros for a score that is constant but for rounding."""
    assert found.covariance is not None
    varies = np.diagonal(found.covariance, axis1=1, axis2=2) > 1e-27 * found.mean**2
    return found.covariance * varies[:, :, None] * varies[:, None, :]
