"""The posterior at other points, from a family: by its own moments, quadrature or its sampler."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from lpi.arrays import Array, Points, Values
from lpi.distributions.charts import chart
from lpi.distributions.landmarks import landmarks
from lpi.distributions.marginals import Quantile, marginals
from lpi.draws import Draws
from lpi.families.family import Family
from lpi.families.integration import Integrator, Kernel, joint, varying
from lpi.families.parameterised import Parameterised
from lpi.families.sample import has_sampler
from lpi.notes import Doubt
from lpi.numerics import quantiles
from lpi.numerics.eigen.batched import top_pairs
from lpi.numerics.quadrature.adaptive import ACCEPTED_ERROR
from lpi.numerics.quadrature.cells import Moments
from lpi.numerics.summaries import ERRORS, MOMENTS, QUANTILE_ERRORS, QUANTILES, Table, summarise
from lpi.posterior.interface import (
    EXACT,
    LOCAL,
    SUMMARIES,
    Deviation,
    Results,
    Slope,
    slope_of_draws,
)
from lpi.posterior.quantities import Quantities
from lpi.runtime.batching import Mapped, row_count, take
from lpi.runtime.compiling import compiled
from lpi.runtime.jaxprs import equations
from lpi.runtime.precision import float64, inspect_traced

_STEPS = {"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "sign", "max", "min"}
_BARE_COMPARISON = {"lt", "le", "gt", "ge", "jit", "convert_element_type", "concatenate"}
_BARE_COMPARISON |= {"broadcast_in_dim", "reshape", "slice", "squeeze"}
_LARGEST_SHARE = {1: 1 / 512, 2: 1 / 16}  # nodes are then at most a tenth of this apart
_LEVELS = np.concatenate([quantiles.INTERVAL, quantiles.OUTLINE])
_OF_QUANTILES = (*QUANTILES, *QUANTILE_ERRORS, "outline")


class ExactPosterior:
    offers: Sequence[str] = ()

    def __init__(self, family: Family, quantities: Quantities) -> None:
        self.family, self.quantities = family, quantities
        self._named = family.naming.named
        self._own_moments = Mapped(self._mean_and_sd)
        self._marginals = Mapped(self._marginal_parameters, 64)
        self._draw = compiled(self._draw_values)

    @cached_property
    def labels(self) -> list[str]:
        return [label for label, kept in zip(self._all_labels, self._usable, strict=True) if kept]

    @cached_property
    def is_exact(self) -> bool:
        """Whether `at_base` gives the nodes of a quadrature rule, and not random draws."""
        return self._at_base[1]

    @cached_property
    def is_whole(self) -> np.ndarray:
        if self._own_quantile:
            return np.zeros(len(self.labels), bool)
        return quantiles.are_whole(self._base_values)

    @cached_property
    def is_indicator(self) -> np.ndarray:
        if self._own_quantile:
            return np.zeros(len(self.labels), bool)
        return np.all(np.abs(self._base_values * (1 - self._base_values)) < 1e-8, axis=0)

    @property
    def doubts(self) -> list[Doubt]:
        return []

    @property
    def runs(self) -> dict[str, int]:
        return {}

    def at_base(self) -> Draws:
        return self._at_base[0]

    def survey(self, points: Points) -> None:
        """Quadrature covers the whole support at every point."""

    def slopes_near(self, point: Values) -> Callable[[Values], Slope]:
        def slope(other: Values) -> Slope:
            found, kept = self._slope(other) if other else self._base, self._usable

            def deviations() -> Iterator[Deviation]:
                return (take(deviation, kept) for deviation in found.deviations())

            return Slope(found.mean[kept], found.sd[kept], found.gradient[kept], deviations)

        return slope

    def evaluate(
        self, points: Points, wanted: Collection[str], prior: np.ndarray, one_by_one: bool
    ) -> Results:
        count = row_count(points)
        found = {"reliable": np.ones(count, bool), "route": np.broadcast_to(EXACT, count)}
        if "posterior_kl" in wanted:
            found["posterior_kl"] = self.family.kl(points)
        if set(LOCAL) & set(wanted):
            found |= zip(LOCAL, top_pairs(self.family.fisher_at(points), prior), strict=True)
        if summaries := set(SUMMARIES) & set(wanted):
            moments = (x[:, self._usable] for x in self._moments(points))
            found |= zip((*MOMENTS, *ERRORS), moments, strict=True)
            is_lacking = np.isnan(found["posterior_sd"])
            had_none = np.isnan(self._base.sd[self._usable])
            # An integral that fails at some points only does not show an infinite moment.
            found["no_mean"] = is_lacking & (
                had_none | (self._has_own_moments or not self._integrator)
            )
            counts = ~had_none | bool(self.quantities.functions)
            found["reliable"] = ~is_lacking[:, counts].any(axis=1)
            if summaries - {*MOMENTS, *ERRORS}:
                found |= self._quantiles(points)
        return found

    def _quantiles(self, points: Points) -> Results:
        if self._own_quantile:
            parameters = (x[:, self._usable, None] for x in self._marginals(points))
            with np.errstate(divide="ignore", over="ignore"):
                return _exact_quantiles(self._own_quantile(_LEVELS, *parameters))
        rows = [self._quantiles_at(take(points, index)) for index in range(row_count(points))]
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def _quantiles_at(self, point: Values) -> Results:
        is_base = all(np.array_equal(value, self.family.base[n]) for n, value in point.items())
        draws, is_exact = self._at_base if is_base else self._weighted(point)
        values = self._values(draws)
        if not is_exact:
            found = summarise(draws.weights[None], Table(values), with_quantiles=True)
            return {name: found[name] for name in _OF_QUANTILES}
        each = [quantiles.of_nodes(column, draws.weights, _LEVELS) for column in values.T]
        table = np.reshape(each, (1, -1, len(_LEVELS)))
        ends = table[..., : len(QUANTILES)]
        ends[:, self.is_whole] = np.round(ends[:, self.is_whole])
        return _exact_quantiles(table)

    @cached_property
    def _own_quantile(self) -> Quantile | None:
        found = None if self.quantities.functions else self.family.inspect(marginals)
        return found.quantile if found else None

    def _marginal_parameters(self, point: Values) -> tuple[Array, ...]:
        found = marginals(self.family.at(point))
        assert found is not None
        return found.parameters

    def _values(self, draws: Draws) -> np.ndarray:
        return self.quantities.table(draws.flat)[1][:, self._usable]

    @cached_property
    def _base_values(self) -> np.ndarray:
        return self._values(self.at_base())

    @cached_property
    def _at_base(self) -> tuple[Draws, bool]:
        return self._weighted({name: self.family.base[name] for name in self.family.layout.members})

    def _weighted(self, point: Values) -> tuple[Draws, bool]:
        """Draws that stand for one member, and whether they are the nodes of a quadrature rule."""
        if nodes := self._integrator and self._integrator.nodes(point):
            return Draws(self._named(nodes[0][None]), np.log(nodes[1])[None]), True
        if self.family.inspect(has_sampler):
            return Draws(self._named(self._draws(point)[None])), False
        # Neither route serves: quadrature has lost some mass, and there is no sampler.
        theta = np.full((1, 100, *self.family.example().shape), np.nan)
        return Draws(self._named(theta)), False

    @cached_property
    def _draws(self) -> Callable[[Values], np.ndarray]:
        return compiled(self.family.simulator.draws)

    @cached_property
    def _all_labels(self) -> list[str]:
        theta = self.family.example()

        def shapes(theta: Array) -> dict[str, tuple[int, ...]]:
            self.quantities.vector(self._named(theta))
            return {n: jnp.shape(x) for n, x in self.quantities.each(self._named(theta)).items()}

        labels = self.quantities.labels(inspect_traced(shapes, theta))
        self.quantities.check_indices(self._named(theta))
        return labels

    @cached_property
    def _usable(self) -> np.ndarray:
        labels, base = self._all_labels, self._base
        is_defined = np.ones(len(labels), bool)
        if self.quantities.functions and np.isnan(base.sd).any():
            values = self.quantities.table(self.at_base().flat)[1]
            is_defined = np.isfinite(values).all(axis=0)
        return self.quantities.usable(labels, is_defined, base.sd != 0)

    @cached_property
    def _base(self) -> Slope:
        return self._slope({})

    @cached_property
    def _has_own_moments(self) -> bool:
        if self.quantities.functions is not None or not self.family.has_closed_form:
            return False
        try:
            self.family.inspect(lambda member: (member.mean, member.variance))
        except NotImplementedError:
            return False
        return True

    @cached_property
    def _integrator(self) -> Integrator | None:
        whole = Parameterised(
            lambda values: joint(self.family.build(values)), self.family.layout, self.family.base
        )
        is_drawn = self.family.fisher.method == "monte_carlo"
        if is_drawn or whole.inspect(chart) is None:
            return None
        with float64():
            places = landmarks(lambda x: self.quantities.vector(self._named(x)), whole.example())
        return Integrator(whole, places.tolist())

    @cached_property
    def _kernel(self) -> Kernel:
        integrator = self._integrator
        assert integrator is not None

        def features(point: Values, theta: Array) -> tuple[Array, Array]:
            log_density, score = integrator.score(point, theta)
            return log_density, jnp.concatenate([score, self.quantities.vector(self._named(theta))])

        return integrator.kernel(features, may_share=not self._operations & _STEPS)

    @cached_property
    def _operations(self) -> set[str]:
        """Those that the quantities use."""
        with float64():
            traced = jax.make_jaxpr(self.quantities.vector)(self._named(self.family.example()))
        return {equation.primitive.name for equation, _ in equations(traced.jaxpr)}

    @property
    def _may_hide_a_window(self) -> bool:
        """Between two nodes. A bare comparison cannot: its one step shows on both sides."""
        return bool(self._operations & _STEPS and self._operations - _BARE_COMPARISON)

    def _mean_and_sd(self, point: Values) -> tuple[Array, ...]:
        member = self.family.at(point)
        mean, variance = (
            jnp.broadcast_to(x, member.shape()).ravel() for x in (member.mean, member.variance)
        )
        return tuple(jnp.where(jnp.isfinite(x), x, jnp.nan) for x in (mean, jnp.sqrt(variance)))

    def _draw_values(self, point: Values) -> tuple[Array, Array]:
        theta = self.family.simulator.draws(point)
        values = jax.vmap(lambda x: self.quantities.vector(self._named(x)))(theta)
        return values, self.family.simulator.scores(point, theta)

    def _simulate(self, point: Values) -> tuple[np.ndarray, Table, np.ndarray]:
        """Equal weights, the quantities and the scores."""
        _ = self.family.simulator  # made before tracing, since it draws
        values, scores = self._draw(point)
        return np.full(len(values), 1 / len(values)), Table(np.array(values)), scores

    def _integrals(self, points: Points) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Means, sds and gradients; NaN for a quantity whose integrals do not converge."""
        assert self._integrator is not None
        share = _LARGEST_SHARE[self._integrator.dimension] if self._may_hide_a_window else 1.0
        found: Moments = self._integrator.moments(self._kernel, points, largest_share=share)
        assert found.error is not None
        size, covariance = self.family.layout.size, varying(found)
        sound = (found.error[:, 1 + size :] < ACCEPTED_ERROR) & (
            found.error[:, :1] < ACCEPTED_ERROR
        )
        if self._may_hide_a_window and points:
            # One that no node sees is not known to be empty.
            sound &= np.diagonal(covariance, axis1=1, axis2=2)[:, size:] > 0
        hide = np.where(sound & np.isfinite(found.log_mass)[:, None], 1.0, np.nan)
        sd = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2)[:, size:])
        return found.mean[:, size:] * hide, sd * hide, covariance[:, size:, :size] * hide[..., None]

    def _slope(self, point: Values) -> Slope:
        if self._has_own_moments:
            mean, sd, gradient = self._own_slope(point, np.zeros(self.family.layout.size))
            return Slope(mean, sd, gradient)
        if self._integrator:
            return Slope(*take(self._integrals(take(point, None)), 0))
        weights, table, scores = self._simulate(point)
        return slope_of_draws(weights, table.values, scores, table.centre, table.scale)

    @cached_property
    def _own_slope(self) -> Callable[[Values, np.ndarray], tuple[np.ndarray, ...]]:
        def slope(point: Values, origin: Array) -> tuple[Array, ...]:
            gradient = jax.jacfwd(lambda step: self._mean_and_sd(self.family.shift(point, step))[0])
            mean, sd = self._mean_and_sd(point)
            return mean, sd, gradient(origin) + 0 * mean[:, None]

        return compiled(slope)

    def _moments(self, points: Points) -> tuple[np.ndarray, ...]:
        """Means, sds and their errors."""
        if self._has_own_moments or self._integrator:
            mean, sd, *_ = (
                self._own_moments(points) if self._has_own_moments else self._integrals(points)
            )
            return mean, sd, 0 * mean, 0 * sd
        rows = []
        for index in range(row_count(points)):
            weights, table, _ = self._simulate(take(points, index))
            found = summarise(weights[None], table)
            rows.append([found[name] for name in (*MOMENTS, *ERRORS)])
        return tuple(np.concatenate(each) for each in zip(*rows, strict=True))


def _exact_quantiles(table: np.ndarray) -> Results:
    """From a table shaped (point, quantity, level)."""
    ends, outline = np.split(table, [len(QUANTILES)], axis=2)
    ends = np.moveaxis(ends, -1, 0)
    return dict(zip(_OF_QUANTILES, [*ends, *np.zeros_like(ends), outline], strict=True))
