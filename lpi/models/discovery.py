"""Account for every latent site: each constant is perturbed, or is left out for a stated reason."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from lpi.arrays import Array, DrawArrays, Values
from lpi.distributions import structure
from lpi.errors import InputError, listing
from lpi.families.hyperparameters import Hyperparameter, Layout, ties_entries
from lpi.models.constants import Argument, Constants
from lpi.models.program import Program
from lpi.models.selection import EXCLUDED, Selection
from lpi.models.sites import Binding, Site, bind
from lpi.models.traced_sites import REBUILD_ERRORS
from lpi.notes import Omission, Omitted
from lpi.problem.parts import Bound
from lpi.runtime.batching import take
from lpi.runtime.compiling import compiled
from lpi.runtime.precision import inspect_traced

# A constant matrix with more free entries than this is a fixed kernel, not a set of beliefs.
_LARGEST_MATRIX = 500


@dataclass(frozen=True)
class Discovery:
    sites: Mapping[str, Site]  # those that can be rebuilt
    perturbed: Mapping[str, Hyperparameter]
    bounds: Mapping[str, Bound]
    omissions: Mapping[str, Omission]
    program: Program
    selection: Selection

    @property
    def varying(self) -> list[Site]:
        """The sites that read a hyperparameter or a bound."""
        names = {*self.perturbed, *self.bounds}
        return [site for site in self.sites.values() if names & set(site.base)]

    def layout(self, names: Collection[str] | None = None) -> Layout:
        return Layout([m for n, m in self.perturbed.items() if names is None or n in names])

    def moved_by(self, site: Site) -> list[str]:
        return [name for name in site.base if name in self.perturbed]

    def without(self, names: Collection[str], reason: str) -> "Discovery":
        omissions = _given_up(names, reason, self.selection)
        perturbed = {n: member for n, member in self.perturbed.items() if n not in omissions}
        return replace(self, perturbed=perturbed, omissions={**self.omissions, **omissions})

    def with_as_data(self, name: str) -> "Discovery":
        """For an outcome of a model that was called without its data."""
        site = self.sites[name]
        if reached := [argument for argument in site.model_arguments if argument in self.perturbed]:
            raise InputError(f"{listing(reached)} reaches {name}, of which there are no draws.")

        def others(table: Mapping[str, Any]) -> dict[str, Any]:
            return {n: value for n, value in table.items() if n not in site.bindings}

        reason = Omission(Omitted.LIKELIHOOD, "it has no draws, and no other site depends on it")
        return replace(
            self,
            sites={n: other for n, other in self.sites.items() if n != name},
            perturbed=others(self.perturbed),
            bounds=others(self.bounds),
            omissions=others(self.omissions) | {name: reason},
        )


def discover(
    program: Program,
    flat_draws: DrawArrays,
    selection: Selection,
    coordinates: Mapping[str, list[list[str]]],
) -> Discovery:
    read = _Reader(program, flat_draws, selection, coordinates)
    return Discovery(read.sites, read.perturbed, read.bounds, read.skipped, program, selection)


def _given_up(names: Collection[str], reason: str, selection: Selection) -> dict[str, Omission]:
    """One that the user asked for by name is an error instead."""
    for name in names:
        if name in (selection.hyper or ()):
            raise InputError(f"{name} cannot be assessed: {reason}. Take it out of hyper.")
    return dict.fromkeys(names, Omission(Omitted.NOT_ASSESSED, reason))


class _Reader:
    def __init__(
        self,
        program: Program,
        flat_draws: DrawArrays,
        selection: Selection,
        coordinates: Mapping[str, list[list[str]]],
    ) -> None:
        self.program, self.selection, self._coordinates = program, selection, coordinates
        self.sites: dict[str, Site] = {}
        self.perturbed: dict[str, Hyperparameter] = {}
        self.bounds: dict[str, Bound] = {}
        self.skipped: dict[str, Omission] = {}
        self._example = take(flat_draws, 0)
        constants = Constants(program, flat_draws)
        selection.check(program, (a for each in constants.arguments.values() for a in each))
        for name in program.arguments:
            self._take_model_argument(name)
        for name, traced in program.sites.items():
            if traced.kind == "latent":
                whole = self._whole_site_reason(name, constants)
                self._take_site(name, constants.arguments.get(name), whole)
            elif traced.kind == "factor":
                self.skipped[name] = Omission(Omitted.LIKELIHOOD, "a factor")
            elif traced.kind == "observed" and program.needs([(name, "value")]):
                self.skipped[name] = Omission(
                    Omitted.LIKELIHOOD, "it observes a value computed from latents"
                )

    def _give_up(self, names: Collection[str], reason: str) -> None:
        self.skipped |= _given_up(names, reason, self.selection)
        for name in names:
            self.perturbed.pop(name, None)

    def _take_model_argument(self, name: str) -> None:
        if name in self.selection.exclude:
            self.skipped[name] = EXCLUDED
            return
        reached = [
            traced
            for traced in self.program.sites.values()
            if traced.kind != "deterministic"
            and name in self.program.needs([(traced.name, "log_prob")])
        ]
        if not reached:
            raise InputError(
                f"The model's argument {name!r} reaches no prior. Take it out of hyper."
            )
        direct = [traced.name for traced in reached if traced.kind != "latent"]
        if direct:
            raise InputError(
                f"The model's argument {name!r} reaches the likelihood of {listing(direct)} "
                f"directly, so one fit cannot assess it. Put it in the prior: in place of "
                f"`beta = {name} * sample('z', Normal(0, 1))` write "
                f"`beta = sample('beta', Normal(0, {name}))`, with LocScaleReparam if the sampler "
                "needs it."
            )
        self.perturbed[name] = Hyperparameter.of(name, self.program.arguments[name])

    def _whole_site_reason(self, name: str, constants: Constants) -> Omission | None:
        traced, program = self.program.sites[name], self.program
        if program.constants.get((name, "mask"), np.True_).sum() == 0:
            return Omission(Omitted.STRUCTURE, "it is masked out, so it has no prior of its own")
        if traced.family is dist.ImproperUniform:
            return Omission(
                Omitted.NOT_ASSESSED, "a flat prior has no constants and no KL divergence"
            )
        if getattr(traced.family, "has_no_constants", False):
            return Omission(
                Omitted.NOT_ASSESSED, "it follows from the likelihood alone, and may be improper"
            )
        if traced.family is dist.Delta:
            return Omission(Omitted.STRUCTURE, "a point mass")
        if "Censored" in (kind := traced.family.__name__):  # type: ignore[union-attr]
            return Omission(
                Omitted.NOT_ASSESSED, "a censored distribution is a likelihood, and not a density"
            )
        if kind.startswith("Hurdle") and self.program.latents[name].dtype.kind == "f":
            return Omission(Omitted.NOT_ASSESSED, "it mixes a point mass with a density")
        if name in constants.unreadable:
            return Omission(Omitted.NOT_ASSESSED, constants.unreadable[name])
        if traced.subsampled:
            return Omission(
                Omitted.NOT_ASSESSED,
                "it lies in a subsampled plate, so its draws cover a part of it",
            )
        is_missing_data = name.removesuffix("_unobserved") + "_observed" in program.sites
        if is_missing_data and any(a.inputs for a in constants.arguments[name]):
            return Omission(Omitted.LIKELIHOOD, "the missing values of an observed site")
        return None

    def _take_site(
        self, name: str, arguments: list[Argument] | None, whole: Omission | None
    ) -> None:
        if arguments is not None:
            bindings = [] if whole else list(self._bindings(arguments))
            site = Site(self.program, name, arguments, bindings)
            try:
                has_edges = self._rehearse(site)
            except (
                *REBUILD_ERRORS,
                NotImplementedError,
                jax.errors.UnexpectedTracerError,
            ) as error:
                kind = site.traced.family.__name__  # type: ignore[union-attr]
                cause = str(error).strip().splitlines()[0][:120]
                whole = whole or Omission(
                    Omitted.NOT_ASSESSED,
                    f"lpi cannot rebuild and differentiate this {kind}: {cause}",
                )
            else:
                self.sites[name] = site
        if whole:
            used = self.program.needs([(name, "log_prob")])
            self._give_up([n for n in used if n in self.perturbed], f"it enters {name} ({whole})")
            self.skipped[name] = whole
            return
        assert arguments is not None
        moves_edge = self._find_bounds(site) if has_edges else {}
        for argument in arguments:
            if argument.slot.constraint is not None:
                self._take_argument(argument, site, moves_edge)
        for unread in site.recipe.unread:
            self.skipped[f"{name}.{unread}"] = Omission(
                Omitted.NOT_ASSESSED, "lpi cannot see the numbers in it"
            )
        if all(argument.slot.constraint is None for argument in arguments):
            self.skipped[name] = Omission(
                Omitted.NOT_ASSESSED, "its prior shows no real-valued constants"
            )
        elif all(argument.value is None for argument in arguments) and not site.model_arguments:
            self.skipped[name] = Omission(
                Omitted.STRUCTURE, "its prior has no constants of its own"
            )

    def _bindings(self, arguments: list[Argument]) -> Iterator[Binding]:
        for argument in arguments:
            if argument.slot.constraint is None or argument.value is None:
                continue
            if np.isfinite(argument.value[argument.constant]).all():
                elements = self.program.sites[argument.site].elements
                split = elements if self.selection.splits(argument) else None
                yield bind(argument, split, self._coordinates.get(argument.site))

    def _rehearse(self, site: Site) -> bool:
        """Builds the site with traced constants. Says whether any of its bounds is traced."""

        def look(values: Values, latents: Values) -> bool:
            jax.grad(site.log_prob)(values, latents)
            return bool(structure.edges(site.distribution(values, latents)))

        needed = {name: self._example[name] for name in (site.name, *site.parents)}
        return inspect_traced(look, site.base, needed)

    def _find_bounds(self, site: Site) -> dict[str, Bound | None]:
        """The constants that move an edge. None stands for an edge inside the support."""

        def look(
            values: Values, latents: Values
        ) -> tuple[Values, Values, Values, tuple[Array | float, ...]]:
            def slopes(pick: Callable[[dist.Distribution], list[Array]]) -> Values:
                return jax.grad(lambda v: structure.blend(pick(site.distribution(v, latents))))(
                    values
                )

            def end(side: int) -> Callable[[dist.Distribution], list[Array]]:
                return lambda d: [jnp.nan_to_num(structure.bounds(d)[side], posinf=0, neginf=0)]

            ends = structure.bounds(site.distribution(values, latents))
            return slopes(structure.edges), slopes(end(0)), slopes(end(1)), ends

        parents = {name: self._example[name] for name in site.parents}
        edge, lower, upper, ends = compiled(look)(site.base, parents)
        found: dict[str, Bound | None] = {}
        for name in site.base:
            if np.any(edge[name]):
                is_upper = bool(np.any(upper[name]))
                bound = Bound(
                    site.name, 1 if is_upper else -1, tuple(np.asarray(end, float) for end in ends)
                )
                found[name] = bound if is_upper or np.any(lower[name]) else None
        named = [name for name in found if name in (self.selection.hyper or ())]
        self._give_up(
            named, f"it moves a bound of {site.name}, and a bound has no Fisher information"
        )
        return found

    def _take_argument(
        self, argument: Argument, site: Site, edges: dict[str, Bound | None]
    ) -> None:
        name, binding = argument.name, site.bindings.get(argument.name)
        named = [n for n in argument.inputs if n in self.program.arguments]
        rejected = self.selection.rejects(argument)
        omission = argument.omission
        if omission and omission.kind is Omitted.STRUCTURE and self.selection.names(argument):
            omission = None if binding else omission
        if named:
            is_used = any(n in self.perturbed for n in named)
            self.skipped[name] = Omission(
                Omitted.STRUCTURE if is_used else Omitted.NOT_CHOSEN, f"set by {listing(named)}"
            )
        elif omission or binding is None:
            assert omission is not None
            if name in (self.selection.hyper or ()):
                self._give_up([name], omission.reason)
            self.skipped[name] = omission
        elif rejected:
            self.skipped[name] = rejected
        elif name in edges:
            self.skipped[name] = Omission(
                Omitted.BOUND, "it moves the support, so it has no Fisher information"
            )
            if (bound := edges[name]) is not None:
                self.bounds[name] = bound
        elif _is_large_matrix(binding) and name not in (self.selection.hyper or ()):
            self.skipped[name] = Omission(
                Omitted.NOT_ASSESSED,
                f"a fixed matrix of {binding.member.size:,} free entries; name it in hyper, or "
                "name the model argument that it is built from",
            )
        else:
            self.perturbed[name] = binding.member


def _is_large_matrix(binding: Binding) -> bool:
    member = binding.member
    is_matrix = binding.argument.slot.trailing >= 2 and ties_entries(member.constraint)
    return is_matrix and member.size > _LARGEST_MATRIX
