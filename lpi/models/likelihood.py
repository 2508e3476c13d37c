"""A model's observed sites, and their pointwise log-likelihood."""

import math

import jax.numpy as jnp

from lpi.arrays import Array, Values
from lpi.draws import Draws, merge_chains
from lpi.errors import InputError, listing
from lpi.families.hyperparameters import entry_labels
from lpi.models.program import Key, Program
from lpi.models.traced_sites import TracedSite
from lpi.problem.parts import Observations
from lpi.runtime.float64_replay import replay_in_float64
from lpi.runtime.precision import widen


def observed_sites(program: Program) -> list[TracedSite]:
    """Those whose density depends on a latent."""
    sites = [site for site in program.sites.values() if site.kind in ("observed", "factor")]
    return [site for site in sites if program.needs([(site.name, "log_prob")])]


def observations(program: Program, draws: Draws) -> Observations:
    sites = observed_sites(program)
    if not sites:
        return _saved_observations(draws)
    needed = [
        n for n in program.needs([(s.name, "log_prob") for s in sites]) if n in program.latents
    ]
    if absent := [name for name in needed if name not in draws.values]:
        raise InputError(
            f"The likelihood needs draws of {listing(absent)}. Supply them or, if they were "
            "enumerated, write the likelihood as a Mixture."
        )
    for site in sites:
        refuse_subsample(site)

    def terms(site: TracedSite, draw: Values) -> Array:
        keys: list[Key] = [(site.name, part) for part in ("pointwise", "scale")]
        keys = [key for key in keys if program.has(key)]
        return jnp.ravel(math.prod(program.evaluate(keys, draw, interpreter=replay_in_float64)))

    labels = [label for site in sites for label in entry_labels(site.name, site.elements)]
    read = {name: draws.flat[name] for name in needed}
    return Observations(labels, lambda d: jnp.concatenate([terms(s, d) for s in sites]), read)


def _saved_observations(draws: Draws) -> Observations:
    saved = draws.log_likelihood() or {n: v for n, v in draws.values.items() if n == "log_lik"}
    if not saved:
        raise InputError(
            "Case influence needs a model with an observed site and its data, or draws saved with "
            "a log_likelihood group or a variable log_lik."
        )
    if {value.shape[:2] for value in saved.values()} != {draws.shape}:
        raise InputError("The saved log-likelihood and the posterior differ in their draws.")
    labels = [label for name, v in saved.items() for label in entry_labels(name, v.shape[2:])]
    return Observations(
        labels, lambda d: jnp.concatenate([widen(d[n]).ravel() for n in saved]), merge_chains(saved)
    )


def refuse_subsample(site: TracedSite) -> None:
    if site.subsampled:
        raise InputError(
            f"{site.name} lies in a subsampled plate. Pass the draws and the model without "
            "subsampling to lpi.from_draws."
        )
