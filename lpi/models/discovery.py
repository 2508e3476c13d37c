"""Account for every latent site: each constant is perturbed, or is left out for a stated reason."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from lpi.arrays import Values
from lpi.distributions import structure
from lpi.errors import InputError, listing
from lpi.families.hyperparameters import Hyperparameter, Layout, ties_entries
from lpi.models.constants import NOT_ASSESSED, STRUCTURE, Argument, Constants
from lpi.models.program import REBUILD_ERRORS, Program
from lpi.models.selection import NOT_CHOSEN, Selection
from lpi.models.sites import Binding, Site, bind
from lpi.problem import Bound
from lpi.runtime.batching import take
from lpi.runtime.compiling import compiled
from lpi.runtime.precision import inspect_traced

LIKELIHOOD = "treated as likelihood: "
BOUND = "bound: "

# A constant matrix with more free entries than this is a fixed kernel, not a set of beliefs.
_LARGEST_MATRIX = 500


class Discovery:
    """Attributes: `sites` that can be rebuilt, `perturbed` members, `bounds` and `skipped`."""

    def __init__(
        self, program: Program, flat_draws: Values, selection: Selection, coordinates: Values
    ) -> None:
        self.program, self.selection, self._coordinates = program, selection, coordinates
        self.sites: dict[str, Site] = {}
        self.perturbed: dict[str, Hyperparameter] = {}
        self.bounds: dict[str, Bound] = {}
        self.skipped: dict[str, str] = {}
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
                self.skipped[name] = LIKELIHOOD + "a factor"
            elif traced.kind == "observed" and program.needs([(name, "value")]):
                self.skipped[name] = LIKELIHOOD + "it observes a value computed from latents"

    def layout(self, names: Collection[str] | None = None) -> Layout:
        return Layout([m for n, m in self.perturbed.items() if names is None or n in names])

    def moved_by(self, site: Site) -> list[str]:
        return [name for name in self.perturbed if name in site.base]

    def give_up(self, names: Collection[str], reason: str) -> None:
        """Leaves hyperparameters out. One that the user asked for by name is an error instead."""
        for name in names:
            if name in (self.selection.hyper or ()):
                raise InputError(f"{name} cannot be assessed: {reason}. Take it out of hyper.")
            self.perturbed.pop(name, None)
            self.skipped[name] = NOT_ASSESSED + reason

    def treat_as_data(self, name: str) -> None:
        """For an outcome of a model that was called without its data."""
        site = self.sites.pop(name)
        if reached := [argument for argument in site.model_arguments if argument in self.perturbed]:
            raise InputError(f"{listing(reached)} reaches {name}, of which there are no draws.")
        for constant in site.bindings:
            for table in (self.perturbed, self.bounds, self.skipped):
                table.pop(constant, None)
        self.skipped[name] = LIKELIHOOD + "it has no draws, and no other site depends on it"

    def _take_model_argument(self, name: str) -> None:
        if name in self.selection.exclude:
            self.skipped[name] = NOT_CHOSEN + "it is in exclude"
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

    def _whole_site_reason(self, name: str, constants: Constants) -> str:
        traced, program = self.program.sites[name], self.program
        if program.constants.get((name, "mask"), np.True_).sum() == 0:
            return STRUCTURE + "it is masked out, so it has no prior of its own"
        if traced.family is dist.ImproperUniform:
            return NOT_ASSESSED + "a flat prior has no constants and no KL divergence"
        if getattr(traced.family, "has_no_constants", False):
            return NOT_ASSESSED + "it follows from the likelihood alone, and may be improper"
        if traced.family is dist.Delta:
            return STRUCTURE + "a point mass"
        if "Censored" in (kind := traced.family.__name__):  # type: ignore[union-attr]
            return NOT_ASSESSED + "a censored distribution is a likelihood, and not a density"
        if kind.startswith("Hurdle") and self.program.latents[name].dtype.kind == "f":
            return NOT_ASSESSED + "it mixes a point mass with a density"
        if name in constants.unreadable:
            return NOT_ASSESSED + constants.unreadable[name]
        if traced.subsampled:
            return NOT_ASSESSED + "it lies in a subsampled plate, so its draws cover a part of it"
        is_missing_data = name.removesuffix("_unobserved") + "_observed" in program.sites
        if is_missing_data and any(a.inputs for a in constants.arguments[name]):
            return LIKELIHOOD + "the missing values of an observed site"
        return ""

    def _take_site(self, name: str, arguments: list[Argument] | None, whole: str) -> None:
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
                whole = (
                    whole
                    or NOT_ASSESSED + f"lpi cannot rebuild and differentiate this {kind}: {cause}"
                )
            else:
                self.sites[name] = site
        if whole:
            used = self.program.needs([(name, "log_prob")])
            self.give_up([n for n in used if n in self.perturbed], f"it enters {name} ({whole})")
            self.skipped[name] = whole
            return
        assert arguments is not None
        moves_edge = self._find_bounds(site) if has_edges else {}
        for argument in arguments:
            if argument.slot.constraint is not None:
                self._take_argument(argument, site, moves_edge)
        for unread in site.recipe.unread:
            self.skipped[f"{name}.{unread}"] = NOT_ASSESSED + "lpi cannot see the numbers in it"
        if all(argument.slot.constraint is None for argument in arguments):
            self.skipped[name] = NOT_ASSESSED + "its prior shows no real-valued constants"
        elif all(argument.value is None for argument in arguments) and not site.model_arguments:
            self.skipped[name] = STRUCTURE + "its prior has no constants of its own"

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

        def look(values: Values, latents: Values) -> Any:
            def slopes(pick: Any) -> Values:
                return jax.grad(lambda v: structure.blend(pick(site.distribution(v, latents))))(
                    values
                )

            def end(side: int) -> Any:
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
        self.give_up(
            named, f"it moves a bound of {site.name}, and a bound has no Fisher information"
        )
        return found

    def _take_argument(
        self, argument: Argument, site: Site, edges: dict[str, Bound | None]
    ) -> None:
        name, binding = argument.name, site.bindings.get(argument.name)
        named = [n for n in argument.inputs if n in self.program.arguments]
        rejected = self.selection.rejects(argument)
        is_overridden = self.selection.names(argument) and argument.reason.startswith(STRUCTURE)
        if named:
            is_used = any(n in self.perturbed for n in named)
            self.skipped[name] = (STRUCTURE if is_used else NOT_CHOSEN) + f"set by {listing(named)}"
        elif binding is None or (argument.reason and not is_overridden):
            if name in (self.selection.hyper or ()):
                self.give_up([name], argument.reason.partition(": ")[2])
            self.skipped[name] = argument.reason
        elif rejected:
            self.skipped[name] = rejected
        elif name in edges:
            self.skipped[name] = BOUND + "it moves the support, so it has no Fisher information"
            if (bound := edges[name]) is not None:
                self.bounds[name] = bound
        elif _is_large_matrix(binding) and name not in (self.selection.hyper or ()):
            self.skipped[name] = NOT_ASSESSED + (
                f"a fixed matrix of {binding.member.size:,} free entries; name it in hyper, or "
                "name the model argument that it is built from"
            )
        else:
            self.perturbed[name] = binding.member


def _is_large_matrix(binding: Binding) -> bool:
    member = binding.member
    is_matrix = binding.argument.slot.trailing >= 2 and ties_entries(member.constraint)
    return is_matrix and member.size > _LARGEST_MATRIX
