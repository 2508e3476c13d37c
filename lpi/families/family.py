"""A family of distributions: its Fisher information and KL divergences, by the best route."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from lpi.arrays import Array, Points, PRNGKey, Seed, Values
from lpi.distributions import structure
from lpi.distributions.charts import chart
from lpi.distributions.recipe import Unreadable
from lpi.errors import InputError, listing, unknown_name
from lpi.families import closed_form
from lpi.families.elementwise import ElementwiseIntegrator, one_element
from lpi.families.fisher import Fisher, from_scores
from lpi.families.hyperparameters import Layout
from lpi.families.integration import Integrator
from lpi.families.parameterised import Parameterised, reference_of
from lpi.families.sample import Sample, draw
from lpi.families.simulation import Simulator
from lpi.numerics.quadrature.adaptive import ACCEPTED_ERROR
from lpi.runtime.batching import Mapped, take
from lpi.runtime.compiling import compiled

METHODS = ("auto", "kl", "quadrature", "monte_carlo")

_STEP = 3e-3


class Family(Parameterised):
    """`role` names the family in messages: "prior", "posterior", "prior of 'tau'"."""

    def __init__(
        self,
        build: Callable[[Values], Distribution],
        layout: Layout,
        role: str,
        fixed: Values | None = None,
        method: str = "auto",
        num_samples: int | None = None,
        rng_key: Seed = None,
    ) -> None:
        super().__init__(build, layout, fixed)
        if method not in METHODS:
            raise unknown_name(method, METHODS, "method")
        self.role, self.requested = role, method
        self.num_samples, self.rng_key = num_samples, as_key(rng_key)
        self.has_closed_form = self.inspect(closed_form.terms) is not None
        self.has_closed_form &= method in ("auto", "kl")
        if method == "kl" and not self.has_closed_form:
            raise InputError(f"The {role} has no closed-form KL divergence. Use method='auto'.")
        self._kl = Mapped(self.closed_kl, 64)
        self._fisher = Mapped(self.closed_fisher)
        self._valid = Mapped(
            self.is_valid, 64 if self.has_closed_form else 1024, most_if_iterative=8
        )

    @cached_property
    def fisher(self) -> Fisher:
        """At the base, where a failure is the user's to hear of."""
        matrix = self.check()
        if matrix is not None:
            if not np.isfinite(matrix).all():
                raise InputError(
                    f"The {self.role}'s Fisher information is not finite at these values of "
                    f"{listing(list(self.layout.members))}. Rescale them, or move them inward."
                )
            return Fisher(matrix, "kl", self.layout.labels)
        found = self._by_quadrature() if self.integrator is not None else None
        if found is None and self.requested == "quadrature":
            raise InputError(
                f"Quadrature needs a support of one or two dimensions, and a density on which it "
                f"converges; the {self.role} fails one of these. Use method='auto'."
            )
        if found is None:
            found = from_scores(self.sample.scores, self.layout.labels)
        if not self.inspect(_is_known_smooth):
            self._refuse_roughness(found)
        return found

    @cached_property
    def sample(self) -> Sample:
        return draw(self, self.role, self.num_samples, self.rng_key)

    @cached_property
    def integrator(self) -> Integrator | ElementwiseIntegrator | None:
        kind = None if self.requested == "monte_carlo" else self.inspect(_integrator_for)
        return None if kind is None else kind(self)

    def check(self) -> np.ndarray | None:
        """Raises unless the base is valid and regular. Gives any closed-form information."""

        def examine(origin: jax.Array) -> tuple[Values, Array, Array, jax.Array | None]:
            member = self.at(self.shift({}, origin))

            def moving(pick: Callable[[Distribution], list[Array]]) -> Array:
                if not pick(member):
                    return np.zeros(len(origin), bool)

                def blended(step: jax.Array) -> jax.Array:
                    return structure.blend(pick(self.at(self.shift({}, step))))

                return jax.grad(blended)(origin) != 0

            return (
                structure.conditions(member),
                moving(structure.edges),
                moving(_boundary_entries),
                self.closed_fisher({}, origin) if self.has_closed_form else None,
            )

        conditions, edges, boundary, matrix = compiled(examine)(np.zeros(self.layout.size))
        for condition, holds in conditions.items():
            if not holds:
                given = listing([f"{n}={v}" for n, v in self.layout.values.items()], 8)
                raise InputError(f"The {self.role} is not valid at {given}: {condition}.")
        self._refuse_moving_support(edges)
        if boundary.any():
            raise InputError(
                f"{self._named(boundary)} puts the {self.role} on the boundary of its family, "
                "such as a weight of 0, where no Fisher information exists. Move it inside."
            )
        return matrix

    def closed_fisher(
        self, point: Values, origin: jax.Array | None = None, unroll: bool = False
    ) -> jax.Array:
        origin = jnp.zeros(self.layout.size) if origin is None else origin
        return closed_form.fisher(lambda step: self.at(self.shift(point, step)), origin, unroll)

    def is_valid(self, point: Values) -> jax.Array:
        return structure.is_valid(self.at(point))

    def valid(self, points: Points) -> np.ndarray:
        return self._valid(points)

    def fisher_at(self, points: Points) -> np.ndarray:
        """At each point; NaN where it cannot be found."""
        if self.has_closed_form:
            return self._fisher(points)
        return self._route.fisher(points)[0]

    def kl(self, points: Points) -> np.ndarray:
        """KL(each point ‖ the base); NaN where the point is invalid or it cannot be found."""
        if self.has_closed_form:
            return self._kl(points)
        valid = self.valid(points)
        result = np.full(len(valid), np.nan)
        if valid.any():
            result[valid] = self._route.kl(take(points, valid))
        return result

    @cached_property
    def simulator(self) -> Simulator:
        return Simulator(self, self.sample, self.rng_key)

    @property
    def _route(self) -> Integrator | ElementwiseIntegrator | Simulator:
        """The one that served at the base."""
        integrates = not self.layout.size or self.fisher.method == "quadrature"
        return self.integrator if integrates and self.integrator else self.simulator

    def closed_kl(self, point: Values) -> jax.Array:
        value = closed_form.divergence(self.at(point), self.at(reference_of(point)))
        return jnp.where(self.is_valid(point), jnp.maximum(value, 0), jnp.nan)

    def _by_quadrature(self) -> Fisher | None:
        assert self.integrator is not None
        matrices, improper = self.integrator.fisher({})
        if improper[0]:
            raise InputError(
                f"The {self.role} is improper: its density does not integrate, so it has no KL "
                "divergence. Give it a proper density, or narrow its support."
            )
        if not np.isfinite(matrices).all():
            return None
        # Quadrature is accepted on this bound. Its true error is usually far smaller.
        sizes = np.sqrt(np.diagonal(matrices[0]))
        error = ACCEPTED_ERROR * np.outer(sizes, sizes)
        return Fisher(matrices[0], "quadrature", self.layout.labels, quadrature_error=error)

    def _refuse_roughness(self, found: Fisher) -> None:
        """Autodiff cannot see an edge that `jnp.where` hides, so small steps check it."""
        size = np.abs(self.layout.flatten(self.layout.values))
        information = np.maximum(np.diagonal(found.matrix), 1e-300)
        steps = _STEP * np.minimum(np.where(size > 0, size, 1.0), 1 / np.sqrt(information))
        if found.method == "quadrature":
            assert self.integrator is not None
            jumping, misfit = self.integrator.roughness(steps)
        else:
            evaluate = Mapped(lambda x: self.roughness(self.log_prob, x, steps)[1])
            some = self.naming.packed(self.sample.flat)[:20_000]
            jumps, misfits = np.split(evaluate(some), 2, axis=1)
            jumping, misfit = jumps.mean(axis=0), misfits.var(axis=0)
        self._refuse_moving_support(jumping > 1e-7)
        allowed = 1e-2 * np.maximum(information * steps**2, 1e-2 * _STEP**2)
        wrong = misfit > allowed
        if wrong.any():
            raise InputError(
                f"JAX's derivative of the {self.role}'s log density in {self._named(wrong)} "
                "disagrees with finite differences. Look for stop_gradient, rounding, or a kink "
                "at this value."
            )

    def _refuse_moving_support(self, moves: np.ndarray) -> None:
        if moves.any():
            raise InputError(
                f"The support of the {self.role} moves with {self._named(moves)}, so no Fisher "
                "information exists for it. Hold that bound fixed: take it out of hyper."
            )

    def _named(self, chosen: np.ndarray) -> str:
        return listing([self.layout.labels[i] for i in np.flatnonzero(chosen)])


def as_key(rng_key: Seed) -> PRNGKey:
    """A JAX key from a key, a seed or None, made without compiling anything."""
    if rng_key is None or isinstance(rng_key, int | np.integer):
        return np.array([0, rng_key or 0], np.uint32)
    return rng_key


def _boundary_entries(whole: Distribution | Sequence[Distribution]) -> list[Array]:
    return [
        jnp.where(structure.on_boundary(constraint, value), value, 0.0)
        for _, _, constraint, value in structure.arguments(whole)
        if constraint is not constraints.positive and constraint is not constraints.real
    ]


def _is_known_smooth(distribution: Distribution) -> bool:
    return all(
        structure.is_numpyro(structure.standard_type(part)) or getattr(part, "is_smooth", False)
        for part in structure.parts(distribution)
    )


def _integrator_for(distribution: Distribution) -> type | None:
    core, _, mask = structure.peel(distribution)
    if math.prod(core.batch_shape) == 1 and mask is True:
        return None if chart(core) is None else Integrator
    try:
        element = one_element(distribution)
    except (Unreadable, ValueError):
        return None
    return None if element.batch_shape or chart(element) is None else ElementwiseIntegrator
