"""Posterior summaries from a family: by its own moments, by quadrature, or by its sampler."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lpi.arrays import Values
from lpi.distributions.charts import chart
from lpi.families.family import Family
from lpi.families.integration import Integrator, joint, varying
from lpi.families.parameterised import Parameterised
from lpi.numerics import weighted
from lpi.numerics.eigen.batched import top_pairs
from lpi.numerics.quadrature.adaptive import ACCEPTED_ERROR
from lpi.numerics.quadrature.cells import Moments
from lpi.posterior.interface import ERRORS, MOMENTS, Results, Slope, slope_of_draws
from lpi.posterior.quantities import Quantities
from lpi.runtime.batching import Mapped, row_count, take
from lpi.runtime.compiling import compiled, equations
from lpi.runtime.precision import float64, inspect_traced

_STEPS = {"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "sign", "max", "min"}
_BARE_COMPARISON = {"lt", "le", "gt", "ge", "jit", "convert_element_type", "concatenate"}
_BARE_COMPARISON |= {"broadcast_in_dim", "reshape", "slice", "squeeze"}
_LARGEST_SHARE = {1: 1 / 512, 2: 1 / 16}  # nodes are then at most a tenth of this apart


class FamilyPosterior:
    def __init__(self, family: Family, quantities: Quantities) -> None:
        self.family, self.quantities = family, quantities
        self._own_moments = Mapped(self._mean_and_sd)
        self._draw = compiled(self._draw_values)

    @cached_property
    def labels(self) -> list[str]:
        return [label for label, kept in zip(self._all_labels, self._usable, strict=True) if kept]

    def evaluate(self, points: Values, wanted: Collection[str]) -> Results:
        found: Results = {"reliable": np.ones(row_count(points), bool)}
        if "posterior_kl" in wanted:
            found["posterior_kl"] = self.family.kl(points)
        if set(MOMENTS) & set(wanted):
            names = (*MOMENTS, *ERRORS)
            found |= {
                n: x[:, self._usable] for n, x in zip(names, self._moments(points), strict=True)
            }
            has_moments = np.isfinite(self._base.sd[self._usable]) | bool(self.quantities.functions)
            found["reliable"] = np.isfinite(found["posterior_sd"][:, has_moments]).all(axis=1)
        return found

    def local(self, points: Values, prior: np.ndarray) -> Results:
        ratio, direction = top_pairs(self.family.fisher_at(points), prior)
        return {"posterior_ratio": ratio, "posterior_direction": direction}

    def slope(self, point: Values) -> Slope:
        found, kept = self._slope(point) if point else self._base, self._usable
        terms = found.terms and (found.terms[0], found.terms[1][:, kept], found.terms[2])
        return Slope(found.mean[kept], found.sd[kept], found.gradient[kept], terms)

    def intervals(self, points: Values, columns: np.ndarray) -> np.ndarray:
        found = np.full((4, row_count(points), len(columns)), np.nan)
        for index in range(found.shape[1]):
            theta, weights, exact = self.weighted(take(points, index))
            if np.isfinite(weights).all():
                values = self.quantities.table({"theta": theta})[1][:, self._usable][:, columns]
                found[:, index] = weighted.intervals(weights[None], values, exact)[:, 0]
        return found

    def values(self, point: Values, column: int) -> tuple[np.ndarray, np.ndarray]:
        theta, weights, _ = self.weighted(point)
        return self.quantities.table({"theta": theta})[1][:, self._usable][:, column], weights

    def base_values(self, columns: np.ndarray) -> np.ndarray:
        return self.quantities.table({"theta": self.weighted({})[0]})[1][:, self._usable][
            :, columns
        ]

    def weighted(self, point: Values) -> tuple[np.ndarray, np.ndarray, bool]:
        """Values and weights that stand for one member, and whether they are exact."""
        nodes = self._integrator.nodes(point) if self._integrator else None
        values, weights = nodes or self._draws(point)
        return values, weights, nodes is not None

    @cached_property
    def _draws(self) -> Any:
        return compiled(self.family.simulator.weighted)

    @cached_property
    def _all_labels(self) -> list[str]:
        theta = self.family.example()

        def shapes(theta: Any) -> Any:
            self.quantities.vector({"theta": theta})
            return {n: jnp.shape(x) for n, x in self.quantities.each({"theta": theta}).items()}

        labels = self.quantities.labels(inspect_traced(shapes, theta))
        self.quantities.check_indices({"theta": theta})
        return labels

    @cached_property
    def _usable(self) -> np.ndarray:
        labels, base = self._all_labels, self._base
        is_defined = np.ones(len(labels), bool)
        if self.quantities.functions and np.isnan(base.sd).any():
            values = self.quantities.table({"theta": self.weighted({})[0]})[1]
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
        return None if is_drawn or whole.inspect(chart) is None else Integrator(whole)

    @cached_property
    def _kernel(self) -> Mapped:
        integrator = self._integrator
        assert integrator is not None

        def features(point: Values, theta: Any) -> tuple[Any, Any]:
            log_density, score = self.family.score(integrator.density, point, theta)
            return log_density, jnp.concatenate([score, self.quantities.vector({"theta": theta})])

        return integrator.kernel(features)

    @cached_property
    def _may_hide_a_window(self) -> bool:
        """Between two nodes. A bare comparison cannot: its one step shows on both sides."""
        with float64():
            traced = jax.make_jaxpr(self.quantities.vector)({"theta": self.family.example()})
        used = {equation.primitive.name for equation, _ in equations(traced.jaxpr)}
        return bool(used & _STEPS and used - _BARE_COMPARISON)

    def _mean_and_sd(self, point: Values) -> tuple[Any, ...]:
        member = self.family.at(point)
        mean, variance = (
            jnp.broadcast_to(x, member.shape()).ravel() for x in (member.mean, member.variance)
        )
        return tuple(jnp.where(jnp.isfinite(x), x, jnp.nan) for x in (mean, jnp.sqrt(variance)))

    def _draw_values(self, point: Values) -> tuple[Any, Any, Any]:
        theta, weights = self.family.simulator.weighted(point)
        values = jax.vmap(lambda x: self.quantities.vector({"theta": x}))(theta)
        return weights, values, self.family.simulator.scores(point, theta)

    def _simulate(self, point: Values) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        _ = self.family.simulator  # made before tracing, since it draws
        return self._draw(point)

    def _integrals(self, points: Values) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Means, sds and gradients; NaN for a quantity whose integrals do not converge."""
        assert self._integrator is not None
        share = _LARGEST_SHARE[self._integrator.dimension] if self._may_hide_a_window else 1.0
        found: Moments = self._integrator.moments(self._kernel, points, largest_share=share)
        assert found.error is not None
        size, covariance = self.family.layout.size, varying(found)
        sound = (found.error[:, 1 + size :] < ACCEPTED_ERROR) & (
            found.error[:, :1] < ACCEPTED_ERROR
        )
        hide = np.where(sound & np.isfinite(found.log_mass)[:, None], 1.0, np.nan)
        sd = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2)[:, size:])
        return found.mean[:, size:] * hide, sd * hide, covariance[:, size:, :size] * hide[..., None]

    def _slope(self, point: Values) -> Slope:
        if self._has_own_moments:
            return Slope(*self._own_slope(point, np.zeros(self.family.layout.size)))
        if self._integrator:
            return Slope(*take(self._integrals(take(point, None)), 0))
        return slope_of_draws(*self._simulate(point))

    @cached_property
    def _own_slope(self) -> Any:
        def slope(point: Values, origin: Any) -> Any:
            gradient = jax.jacfwd(lambda step: self._mean_and_sd(self.family.shift(point, step))[0])
            mean, sd = self._mean_and_sd(point)
            return mean, sd, gradient(origin) + 0 * mean[:, None]

        return compiled(slope)

    def _moments(self, points: Values) -> tuple[np.ndarray, ...]:
        """Means, sds and their errors."""
        if self._has_own_moments or self._integrator:
            mean, sd, *_ = (
                self._own_moments(points) if self._has_own_moments else self._integrals(points)
            )
            return mean, sd, 0 * mean, 0 * sd
        rows = []
        for index in range(row_count(points)):
            weights, values, _ = self._simulate(take(points, index))
            weights, table = weights[None], weighted.standardise(np.array(values))
            mean, sd, dominated = weighted.moments(weights, table)
            hide = np.where(weighted.has_mean(weights, table, dominated), 1.0, np.nan)
            rows.append(
                [x * hide for x in (mean, sd, *weighted.moment_errors(weights, table, mean, sd))]
            )
        return tuple(np.concatenate(each) for each in zip(*rows, strict=True))
