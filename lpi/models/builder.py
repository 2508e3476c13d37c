"""Assemble a Problem from a model and its draws."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from lpi.arrays import Array, DrawArrays, Values
from lpi.distributions.structure import bounds
from lpi.distributions.written import Written
from lpi.draws import Draws, merge_chains
from lpi.errors import InputError, listing
from lpi.models.alterations import altered_sample
from lpi.models.discovery import Discovery, discover
from lpi.models.draw_checks import check_posterior, check_shapes
from lpi.models.fit import Fit
from lpi.models.idle_entries import held_still
from lpi.models.joint import target_of
from lpi.models.likelihood import observations, observed_sites
from lpi.models.missing_latents import deterministic_values, draw_enumerated, undo_reparam
from lpi.models.new_observations import SitePredictand
from lpi.models.overrides import model_under
from lpi.models.program import Program
from lpi.models.refit import Refitter
from lpi.models.scoring import score
from lpi.models.selection import Selection
from lpi.models.site_priors import joint_prior
from lpi.models.sites import Site, inputs_of, log_prior
from lpi.models.stated_prior import check_log_prior, cut_at_zero
from lpi.notes import Omission, Omitted
from lpi.problem import Problem
from lpi.problem.parts import Parts, Role
from lpi.runtime.batching import take
from lpi.sampling.diagnostics import doubts_of, in_dependent_order
from lpi.sampling.sample import Edges, Sample


def problem_of(fit: Fit, program: Program, selection: Selection) -> Problem:
    values = fit.draws.values | undo_reparam(program, fit.draws.values)
    check_shapes(values, program.latents)
    values = held_still(program, values)
    continuous = [n for n, x in program.latents.items() if n in values and x.dtype.kind == "f"]
    draws = in_dependent_order(replace(fit.draws, values=values), continuous)

    found = discover(program, _with_stand_ins(program, draws), selection, draws.coordinates)
    found.layout()  # refuses too many hyperparameters before any long work
    found, draws = _supply_absent(fit, found, draws)
    draws, omissions = _with_deterministic(found, draws)
    absent = [name for name in program.latents if name not in draws.values]
    observed = observed_sites(program)
    # The target compiles on another core while the prior is worked out.
    target = target_of(found, _base(found), draws) if observed else None

    flat = _with_stand_ins(program, draws)
    scores = score(found, flat, draws.shape, absent)
    doubts = [
        *scores.doubts,
        *check_log_prior(scores.log_priors, draws.log_prior, fit.draws.values),
    ]
    for name in scores.log_priors:
        is_unbounded = program.sites[name].support is type(constraints.real)
        if fit.is_foreign and is_unbounded and target is None:  # a target is checked in full
            doubts += cut_at_zero(name, draws.values[name])
    prior, found = joint_prior(scores.found, flat)
    omissions = {**found.omissions, **prior.inert, **omissions}
    if not prior.layout.size and not found.bounds:
        reasons = "; ".join(f"{name} ({why})" for name, why in list(omissions.items())[:8])
        raise InputError(f"There is nothing to perturb. Left out: {reasons or 'no latent sites'}.")
    doubts += doubts_of(draws)
    if target is not None:
        doubts += check_posterior(fit, target, draws, doubts)

    base = {n: v for n, v in _base(found).items() if n in prior.layout.members or n in found.bounds}
    varying = [site for site in found.varying if not base.keys().isdisjoint(site.base)]
    column = {label: index for index, label in enumerate(scores.labels)}
    kept_scores = scores.values[:, [column[label] for label in prior.layout.labels]]
    is_subsampled = any(site.subsampled for site in program.sites.values())
    refit = Refitter(fit, program, draws, partial(model_under, found))
    sample = Sample(
        draws=draws,
        scores=kept_scores.reshape(*draws.shape, prior.layout.size),
        log_density=partial(log_prior, varying),
        needed=inputs_of(varying),
        edges=_edges(found, base, flat) if found.bounds else None,
        target=(lambda: target) if target and not target.joint.discrete else None,
        refit=refit if observed and not is_subsampled else None,
        target_follows_edges=not program.has_reparam,
        is_normalised=all(site.is_normalised for site in varying),
        doubts=doubts,
        auxiliary=program.as_sampled.latents.keys() - program.latents.keys(),
    )

    def predictand(
        site: str, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
    ) -> SitePredictand:
        return SitePredictand(program, varying, draws.values, site, args, kwargs)

    latent_sites = (program.sites[name] for name in program.latents if name not in absent)
    parts = Parts(
        prior=prior,
        posterior=sample,
        base=base,
        omissions=omissions,
        observations=partial(observations, program, draws),
        predictand=predictand,
        written_priors=partial(_written_priors, varying),
        bounds=found.bounds,
        roles=_roles(varying, base),
        families={site.name: site.family.__name__ for site in latent_sites if site.family},
        log_priors=lambda draw: {site.name: site.log_prob({}, draw) for site in varying},
        altered=partial(altered_sample, fit, found, sample),
        observed={site.name: site.elements for site in observed},
    )
    return Problem.of(parts)


def _base(found: Discovery) -> Values:
    names = {*found.perturbed, *found.bounds}
    return {n: value for site in found.varying for n, value in site.base.items() if n in names}


def _roles(varying: Sequence[Site], base: Values) -> dict[str, Role]:
    sites: dict[str, list[str]] = {name: [] for name in base}
    for site in varying:
        for name in base.keys() & site.base:
            sites[name].append(site.name)
    roles = {name: Role(fed) for name, fed in sites.items()}
    for site in varying:
        for name in base.keys() & site.bindings:
            binding = site.bindings[name]
            roles[name] = Role(
                sites[name], binding.argument.slot.constraint, site.spread_of(binding)
            )
    return roles


def _written_priors(varying: Sequence[Site], point: Values) -> dict[str, Written]:
    touched = [site for site in varying if not point.keys().isdisjoint(site.base)]
    return {site.name: found for site in touched if (found := site.written(point))}


def _edges(found: Discovery, base: Values, flat: DrawArrays) -> Edges:
    sites = [found.sites[name] for name in dict.fromkeys(b.site for b in found.bounds.values())]
    example = take(flat, 0)

    def at(point: Values) -> Array:
        ends = []
        for site in sites:
            lower, upper = bounds(site.distribution(base | point, example))
            ends += [jnp.broadcast_to(end, site.traced.shape).ravel() for end in (-lower, upper)]
        return jnp.concatenate(ends)

    def values(draws: DrawArrays) -> np.ndarray:
        each = [draws[site.name].reshape(len(draws[site.name]), -1) for site in sites]
        return np.hstack([sign * value for value in each for sign in (-1.0, 1.0)])

    return Edges(at, values)


def _with_stand_ins(program: Program, draws: Draws) -> DrawArrays:
    """The latents, one row per draw. Nothing relies on those that stand in for absent ones."""
    flat = merge_chains({n: draws.values[n] for n in program.latents if n in draws.values})
    for name in program.latents.keys() - flat:
        shape = program.latents[name]
        flat[name] = np.broadcast_to(np.ones(shape.shape, shape.dtype), (draws.count, *shape.shape))
    return flat


def _supply_absent(fit: Fit, found: Discovery, draws: Draws) -> tuple[Discovery, Draws]:
    program = found.program
    absent = [name for name in program.latents if name not in draws.values]
    parents = {name for site in found.sites.values() for name in site.parents}
    for name in absent:
        is_outcome = name in found.sites and name not in parents and found.sites[name].parents
        if fit.is_foreign and is_outcome:
            found = found.with_as_data(name)
    lacking = [name for name in inputs_of(found.varying) if name in absent]
    if continuous := [name for name in lacking if program.latents[name].dtype.kind == "f"]:
        raise InputError(
            f"The draws lack {listing(continuous)}, which the prior needs; they hold "
            f"{listing(list(draws.values), 12)}. Add those draws, or leave the site out with "
            "exclude=."
        )
    if lacking:
        supplied = draw_enumerated(fit.model, program.as_sampled.latents, draws.values, absent)
        draws = replace(draws, values=draws.values | supplied)
    for site in found.sites.values():
        if unseen := [name for name in inputs_of([site]) if name not in draws.values]:
            reason = f"the sampler summed out {listing(unseen)}, and NumPyro cannot draw it here"
            found = found.without(found.moved_by(site), reason)
    return found, draws


def _with_deterministic(found: Discovery, draws: Draws) -> tuple[Draws, dict[str, Omission]]:
    """Less those that a reweighting would get wrong: they read a perturbed argument."""
    program, omissions = found.program, {}
    values = {name: draws.values[name] for name in program.sites if name in draws.values}
    values |= draws.values
    values |= deterministic_values(program, values, set(program.sites) - set(values))
    unknown = {*found.perturbed, *(name for name in program.latents if name not in values)}
    for name, site in program.sites.items():
        inputs = set(program.needs([(name, "value")])) if site.kind == "deterministic" else set()
        if inputs & unknown and values.pop(name, None) is not None:
            reason = f"as a quantity, since it is computed from {listing(sorted(inputs & unknown))}"
            omissions[name] = Omission(Omitted.NOT_ASSESSED, reason)
    real = {name: value for name, value in values.items() if value.dtype.kind != "c"}
    return replace(draws, values=real), omissions
