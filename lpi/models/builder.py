"""A Problem made from a model and its draws."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from lpi.arrays import Values
from lpi.distributions.structure import bounds
from lpi.distributions.support import contains
from lpi.errors import InputError, listing
from lpi.families.family import Family
from lpi.families.hyperparameters import Layout
from lpi.families.sample import Draws, Sample, merge_chains
from lpi.models.constants import NOT_ASSESSED
from lpi.models.discovery import Discovery
from lpi.models.fit import Fit
from lpi.models.likelihood import observations, observed_sites
from lpi.models.missing_latents import deterministic_values, draw_enumerated, undo_reparam
from lpi.models.new_observations import SitePredictand
from lpi.models.program import Program, survey
from lpi.models.refit import Refitter
from lpi.models.selection import Selection
from lpi.models.site_priors import family_of, joint_prior
from lpi.models.sites import Site
from lpi.models.stated_prior import check_log_prior, cut_at_zero
from lpi.models.unchanged import check_unchanged
from lpi.problem import Observations, Predictand, Problem
from lpi.runtime.batching import Mapped, take
from lpi.runtime.precision import widen

FEWEST_DRAWS = 20
_MOST_FORWARD = 6


class ModelProblem(Problem):
    posterior: Sample

    def __init__(self, fit: Fit, selection: Selection) -> None:
        self.fit = fit
        latents = survey(fit.model)
        draws = dict(fit.draws)
        if missing := [name for name in latents if name not in draws]:
            draws |= undo_reparam(fit.model, draws, missing)
        self.shape = _check_draws(draws, latents)
        check_unchanged(fit)
        self.program = Program(fit.model, latents, selection.model_arguments(fit.model, latents))
        self.absent = [name for name in latents if name not in draws]
        self.found = found = Discovery(self.program, self._flat(draws), selection, fit.coordinates)
        found.layout()  # refuses too many hyperparameters before any long work
        draws |= self._supply_absent(draws)
        flat = self._flat(draws)
        self.doubts: list[str] = []
        layout, scores = self._score(flat)
        self.prior = joint_prior(found, flat)
        self.skipped, self.bounds = found.skipped | self.prior.inert, found.bounds
        if not self.layout.size and not self.bounds:
            reasons = "; ".join(
                f"{name} ({reason})" for name, reason in list(self.skipped.items())[:8]
            )
            raise InputError(
                f"There is nothing to perturb. Left out: {reasons or 'no latent sites'}."
            )

        variable = {*self.layout.members, *self.bounds}
        self.varying = [site for site in found.sites.values() if variable & set(site.base)]
        self._describe_constants(variable)
        column = {label: index for index, label in enumerate(layout.labels)}
        scores = scores[:, [column[label] for label in self.layout.labels]]
        draws = self._with_deterministic(draws)
        has_data = observed_sites(self.program)
        self.posterior = Sample(
            draws,
            self._log_prior,
            scores.reshape(*self.shape, self.layout.size),
            fit.divergences,
            _inputs(self.varying),
            Refitter(fit, self.program, self.varying, self.bounds, draws) if has_data else None,
            self._reach if self.bounds else None,
            self.doubts,
        )

    def prior_family(self, quantity: str) -> tuple[str, Family] | None:
        site = self.found.sites.get(quantity.partition("[")[0])
        if site not in self.varying or site.parents or site.traced.event_dim > 1:
            return None
        assert site is not None
        count = max(2000, 200_000 // max(1, math.prod(site.traced.shape)))
        return site.name, family_of(self.found, [site], num_samples=count)

    def observations(self) -> Observations:
        return observations(self.program, self.posterior.draws, self.fit)

    def predictand(self, site: str, args: Any, kwargs: Any) -> Predictand:
        if args is not None or kwargs is not None:
            check_unchanged(self.fit)  # the model is about to be read again
        return SitePredictand(self.program, self.varying, self.posterior.draws, site, args, kwargs)

    def _describe_constants(self, variable: Collection[str]) -> None:
        self.base = {n: v for site in self.varying for n, v in site.base.items() if n in variable}
        self.sites = {n: [site.name for site in self.varying if n in site.base] for n in self.base}
        bindings = [(site, n, b) for site in self.varying for n, b in site.bindings.items()]
        self.constraints = {name: binding.argument.slot.constraint for _, name, binding in bindings}
        spreads = {name: site.spread_of(binding) for site, name, binding in bindings}
        self.spreads = {name: spread for name, spread in spreads.items() if spread is not None}
        self.coordinates, self.counts_from_one = self.fit.coordinates, self.fit.counts_from_one
        latent = (self.program.sites[name] for name in self.program.latents)
        self.families = {s.name: s.family.__name__ for s in latent if s.name not in self.absent}  # type: ignore[union-attr]

    def _with_deterministic(self, draws: Draws) -> Draws:
        """Less those that a reweighting would get wrong: they read a perturbed argument."""
        program = self.program
        order = [name for name in program.sites if name in draws]
        draws = {name: draws[name] for name in order} | draws
        draws |= deterministic_values(program, draws, set(program.sites) - set(draws))
        for name, site in program.sites.items():
            inputs = (
                set(program.needs([(name, "value")])) if site.kind == "deterministic" else set()
            )
            if inputs & {*self.base, *self.absent} and draws.pop(name, None) is not None:
                self.skipped[name] = NOT_ASSESSED + (
                    "as a quantity, since it is computed from "
                    f"{listing(sorted(inputs - set(draws)))}"
                )
        return draws

    def _reach(self, point: Values) -> Any:
        example = take(self.posterior.flat, 0)
        sites = dict.fromkeys(self.found.sites[bound.site] for bound in self.bounds.values())
        ends = [bounds(site.distribution(self.base | point, example)) for site in sites]
        return jnp.concatenate([jnp.ravel(x) for lower, upper in ends for x in (-lower, upper)])

    def _log_prior(self, point: Values, draw: Values) -> Any:
        touched = [site for site in self.varying if set(point) & set(site.base)]
        return sum((site.log_prob(point, draw) for site in touched), jnp.zeros(()))

    def _flat(self, draws: Draws) -> Draws:
        """One row per draw, with stand-ins for absent latents, which nothing then relies on."""
        count = self.shape[0] * self.shape[1]
        flat = merge_chains({name: draws[name] for name in self.program.latents if name in draws})
        for name in self.absent:
            shape = self.program.latents[name]
            flat[name] = np.broadcast_to(np.ones(shape.shape, shape.dtype), (count, *shape.shape))
        return flat

    def _supply_absent(self, draws: Draws) -> Draws:
        found, supplied = self.found, {}
        parents = {name for site in found.sites.values() for name in site.parents}
        for name in set(self.absent) & set(found.sites) - parents:
            if self.fit.is_foreign and found.sites[name].parents:
                found.treat_as_data(name)
        wanted = [
            s for s in found.sites.values() if {*found.perturbed, *found.bounds} & set(s.base)
        ]
        lacking = [name for name in _inputs(wanted) if name in self.absent]
        continuous = [n for n in lacking if self.program.latents[n].dtype.kind == "f"]
        if continuous:
            raise InputError(
                f"The draws lack {listing(continuous)}, which the prior needs; they hold "
                f"{listing(list(draws), 12)}. Add those draws, or leave the site out with exclude=."
            )
        if lacking:
            supplied = draw_enumerated(self.fit.model, draws, self.absent)
            self.absent = [name for name in self.absent if name not in supplied]
        for site in list(found.sites.values()):
            if unseen := [name for name in _inputs([site]) if name in self.absent]:
                reason = (
                    f"the sampler summed out {listing(unseen)}, and NumPyro cannot draw it here"
                )
                found.give_up(found.moved_by(site), reason)
        return supplied

    def _score(self, flat: Draws) -> tuple[Layout, np.ndarray]:
        """Every draw's score. Checks the supports on the way, and gives up unscorable sites."""
        found, layout = self.found, self.found.layout()
        moved = [site for site in found.sites.values() if found.moved_by(site)]
        bounded = [
            site
            for site in found.sites.values()
            if site.traced.support is not type(constraints.real) or site in moved
            if not set(_inputs([site])) & set(self.absent)
        ]

        def one(draw: Values, derivative: Any) -> Any:
            def log_prior(step: Any) -> tuple[Any, Values]:
                values = layout.shift(layout.values, step)
                each = {site.name: site.log_prob(values, draw) for site in moved}
                return sum(each.values(), jnp.zeros(())), each

            inside = {
                site.name: contains(site.distribution({}, draw), widen(draw[site.name]))
                for site in bounded
            }
            return *derivative(log_prior, has_aux=True)(jnp.zeros(layout.size)), inside

        rows = {name: flat[name] for name in _inputs(bounded)}
        if not rows:
            return layout, np.zeros((self.shape[0] * self.shape[1], 0))
        most = self.shape[0] * self.shape[1]
        modes = [jax.jacfwd, jax.grad][:: 1 if 0 < layout.size <= _MOST_FORWARD else -1]
        scores, densities, inside = Mapped(lambda draw: one(draw, modes[0]), most)(rows)
        for name, holds in inside.items():
            if not holds.all():
                raise InputError(
                    f"{np.sum(~holds):,} draws of {name} lie outside the support of its prior "
                    f"(first: {self._where(~holds)}). State the prior that the sampler used."
                )
        if not np.isfinite(scores).all() and layout.size <= 64:
            # Each mode lets a different kind of harmless NaN spread.
            again = Mapped(lambda draw: one(draw, modes[1])[0], most)(rows)
            scores = np.where(np.isfinite(scores), scores, again)
        for site in moved:
            own = layout.positions(found.moved_by(site))
            bad = ~np.isfinite(scores[:, own]).all(axis=1) | ~np.isfinite(densities[site.name])
            values = flat[site.name]
            if values.dtype.kind == "f" and _never_change(values) and not bad.any():
                found.give_up(found.moved_by(site), f"the draws of {site.name} never change")
            if bad.any():
                reason = (
                    f"the log prior of {site.name} or its derivative is not finite at "
                    f"{np.sum(bad):,} of its draws (first: {self._where(bad)}), as at a value of "
                    "exactly 0; keep more digits, or sample in float64"
                )
                self.doubts.append(f"{site.name} was left out: {reason}.")
                found.give_up(found.moved_by(site), reason)
        sound = {site.name: densities[site.name] for site in moved if found.moved_by(site)}
        self.doubts += check_log_prior(sound, self.fit.log_prior, self.fit.draws)
        for site in moved:
            if self.fit.is_foreign and site.traced.support is type(constraints.real):
                self.doubts += cut_at_zero(site.name, flat[site.name].reshape(*self.shape, -1))
        return layout, scores

    def _where(self, flags: np.ndarray) -> str:
        return "chain {}, draw {}".format(*divmod(int(np.argmax(flags)), self.shape[1]))


def _never_change(values: np.ndarray) -> bool:
    return np.array_equal(values[-1], values[0]) and bool((values == values[0]).all())


def _inputs(sites: Collection[Site]) -> list[str]:
    return list(dict.fromkeys(name for site in sites for name in (site.name, *site.parents)))


def _check_draws(draws: Draws, latents: dict[str, jax.ShapeDtypeStruct]) -> tuple[int, int]:
    present = [name for name in latents if name in draws]
    if not present:
        raise InputError(
            f"There is nothing to perturb: the draws hold none of the prior's latent sites "
            f"({listing(list(latents), 12)}). They hold {listing(list(draws), 12)}."
        )
    chains, count = draws[present[0]].shape[:2]
    for name in present:
        value, expected = draws[name], (chains, count, *latents[name].shape)
        if value.shape != expected:
            raise InputError(
                f"The draws of {name} have shape {value.shape}; its prior calls for {expected}, "
                "which is (chain, draw, ...)."
            )
        if not np.isfinite(value.sum(dtype=float)) and not np.isfinite(value).all():
            chain, index, *_ = np.argwhere(~np.isfinite(value))[0]
            raise InputError(
                f"The draws of {name} hold NaN or infinity (first: chain {chain}, draw {index}). "
                "Fix the fit, or drop that chain."
            )
    if chains * count < FEWEST_DRAWS or count < 4:
        raise InputError(
            f"{chains} chains of {count} draws are too few. Use at least {FEWEST_DRAWS} draws, "
            "and thousands for a usable error."
        )
    return chains, count
