"""The joint prior of a model, assembled from its sites."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from numpyro.distributions import Distribution

from lpi.arrays import DrawArrays, PRNGKey, Values
from lpi.distributions.repair import repaired
from lpi.errors import InputError, listing
from lpi.families.family import Family
from lpi.families.hierarchy import Averaged, ignores_parents
from lpi.families.parameterised import PARENTS, nested
from lpi.families.prior import Block, Prior
from lpi.families.sample import has_sampler
from lpi.models.constants import spread_rows
from lpi.models.discovery import Discovery
from lpi.models.sites import Site
from lpi.runtime.batching import take
from lpi.runtime.precision import inspect_traced


class _NoInformation(NamedTuple):
    names: Collection[str]
    reason: str


def joint_prior(found: Discovery, flat_draws: DrawArrays) -> tuple[Prior, Discovery]:
    """And the discovery, less the hyperparameters for which no information exists."""
    blocks: list[Block] = []
    sites = found.varying
    simple = [s for s in sites if not s.parents and _family_of(found, [s]).has_closed_form]
    try:
        # Together, these compile once.
        blocks += [_checked(_family_of(found, simple))] if simple else []
    except InputError:
        simple = []
    for site in sites:
        while site not in simple and _is_wanted(found, site):
            try:
                block = _block(found, site, flat_draws)
            except InputError as error:
                cause = str(error).partition(". ")[0].rstrip(".")
                found = found.without(found.moved_by(site), cause)
                break
            if not isinstance(block, _NoInformation):
                blocks.append(block)
                break
            found = found.without(*block)
    return Prior(blocks, found.layout()), found


def _is_wanted(found: Discovery, site: Site) -> bool:
    return bool(found.moved_by(site)) or any(name in found.bounds for name in site.bindings)


def _family_of(found: Discovery, sites: Sequence[Site], parents: Values | None = None) -> Family:
    def build(values: Values) -> Distribution | tuple[Distribution, ...]:
        each = tuple(
            site.distribution(values, cast(Values, values.get(PARENTS, {}))) for site in sites
        )
        return each if len(each) > 1 else each[0]

    base = {name: value for site in sites for name, value in site.base.items()}
    role = f"prior of {listing([site.name for site in sites])}"
    return Family(
        build, found.layout(base), role, base | (nested(PARENTS, parents) if parents else {})
    )


def _checked(block: Block) -> Block:
    if block.layout.size:
        _ = block.fisher
    return block


def _block(found: Discovery, site: Site, flat_draws: DrawArrays) -> Block | _NoInformation:
    examples: Values = {name: spread_rows(flat_draws[name]) for name in site.parents}
    family = _family_of(found, [site], take(examples, 0))
    if not site.parents or not family.layout.size:
        return _checked(family)
    if site.is_tempered:
        raise InputError("handlers.scale on a prior with latent arguments changes their prior too")
    is_continuous = all(value.dtype.kind == "f" for value in examples.values())
    if is_continuous and ignores_parents(family, examples):
        return _checked(family)

    ancestors = _ancestors(found, site.parents, site.name)

    def draw_parents(point: Values, key: PRNGKey) -> Values:
        latents: Values = {}
        for ancestor, own in zip(ancestors, jax.random.split(key, len(ancestors)), strict=True):
            latents[ancestor.name] = repaired(ancestor.distribution(point, latents)).sample(own)
        return {name: latents[name] for name in site.parents}

    example = take(flat_draws, 0)
    for other in ancestors + ([] if family.has_closed_form else [site]):
        parents = {name: example[name] for name in other.parents}
        if not inspect_traced(lambda p, s=other: has_sampler(s.distribution({}, p)), parents):
            raise _needs_prior_draws(other.name)
    upstream = {name: value for other in ancestors for name, value in other.base.items()}
    averaged = Averaged(family, draw_parents, upstream)
    unbounded = averaged.unbounded()
    if not unbounded.any():
        return averaged
    names = [name for name, where in family.layout.slices.items() if np.any(unbounded[where])]
    return _NoInformation(
        names,
        f"averaged over the prior of {listing(site.parents)}, its Fisher information is infinite "
        "or too heavy-tailed to estimate",
    )


def _ancestors(found: Discovery, names: Collection[str], child: str) -> list[Site]:
    """In the model's order, in which each can be drawn given those before it."""
    seen, waiting = set(), list(names)
    while waiting:
        name = waiting.pop()
        site = found.sites.get(name)
        is_proper = site is not None and not found.program.has((name, "mask"))
        if site is None or not is_proper or name == child or name in site.parents:
            raise _needs_prior_draws(name)
        if name not in seen:
            seen.add(name)
            waiting += site.parents
    return [site for name, site in found.sites.items() if name in seen]


def _needs_prior_draws(name: str) -> InputError:
    return InputError(
        f"its information must be averaged over the prior of {name}, which cannot be sampled "
        "on its own"
    )
