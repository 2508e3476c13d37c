"""Follow a fit's draws through a change of the model itself: another family, or any constant."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from lpi.arrays import Array, DrawArrays, PRNGKey, PyTree, Values
from lpi.distributions.structure import constraint_bounds, is_numpyro
from lpi.draws import Draws
from lpi.errors import InputError, listing
from lpi.models.discovery import Discovery
from lpi.models.fit import Fit
from lpi.models.joint import compiled_target, joint_of
from lpi.models.overrides import WEIGHT, model_under
from lpi.models.program import Key, Program
from lpi.models.refit import Refitter
from lpi.problem.change import SWITCH, Change
from lpi.runtime.batching import take
from lpi.runtime.float64_replay import replay_in_float64
from lpi.sampling.sample import Edges, Sample
from lpi.sampling.target import Joint, Target


def altered_sample(fit: Fit, found: Discovery, sample: Sample, change: Change) -> Sample:
    """The same draws, with a density that is the changed model's where `SWITCH` is 1."""
    old, draws = found.program, sample.draws
    old.require_unchanged()
    model = model_under(found, change.values, change)
    new = Program(model)
    if new.latents != old.latents or new.sites.keys() != old.sites.keys():
        raise InputError(
            f"The change {change.title!r} alters which sites the model has, or a shape."
        )

    def differs(key: Key) -> bool:
        return old.fingerprint([key]) != new.fingerprint([key])

    derived = [name for name, site in old.sites.items() if site.kind == "deterministic"]
    sites = [name for name in old.sites if name not in derived and differs((name, "log_prob"))]
    keys: list[Key] = [(name, "log_prob") for name in sites]
    moves_quantities = any(differs((name, "value")) for name in derived if name in draws.values)
    needed = [name for name in old.latents if name in {*old.needs(keys), *new.needs(keys)}]
    if sample.refit is None and (lacking := [n for n in needed if n not in draws.values]):
        raise InputError(f"The change {change.title!r} needs draws of {listing(lacking)}.")
    moves_supports = any(_has_another_moving_support(old, new, name) for name in sites)
    can_be_reweighted = not (moves_quantities or moves_supports) and set(needed) <= set(
        draws.values
    )

    def total(program: Program, draw: Values) -> Array:
        return sum(program.evaluate(keys, draw, interpreter=replay_in_float64), jnp.zeros(()))

    def log_density(point: Values, draw: Values) -> Array:
        if not can_be_reweighted:
            return jnp.zeros(())
        return jnp.where(point[SWITCH] > 0, total(new, draw), total(old, draw))

    def log_ratio(point: Values, draw: Values) -> Array:
        return point[SWITCH] * (new.log_density(sites, draw) - old.log_density(sites, draw))

    @cache
    def target() -> Target | None:
        before = joint_of(old, draws, log_ratio)
        after = before if old.has_reparam else joint_of(new, draws, log_ratio)
        joint = before and after and (before if old.has_reparam else _switched(before, after))
        return joint and compiled_target(joint, {SWITCH: np.zeros(())}, draws)

    changed = [n for n in sites if n in old.latents and n in draws.values]
    refit_old = Refitter(fit, old, draws, lambda _: old.model)
    refit_new = Refitter(fit, old, draws, lambda _: model)

    def refit(point: Values, key: PRNGKey) -> Draws:
        return (refit_new if point[SWITCH] else refit_old)({}, key)

    has_target = sample.target and not (old.has_reparam and moves_quantities)
    return replace(
        sample,
        log_density=log_density,
        needed=needed if needed and can_be_reweighted else sample.needed,
        edges=_edges(old, new, changed, take(draws.flat, 0))
        if changed and can_be_reweighted
        else None,
        target=target if has_target else None,
        refit=refit if sample.refit else None,
        can_be_reweighted=can_be_reweighted,
        has_another_family=bool(change.priors),
        is_normalised=all(_is_normalised(p, name) for p in (old, new) for name in sites)
        and not any(name.endswith(f".{WEIGHT}") for name in change.constants),
    )


def _has_another_moving_support(old: Program, new: Program, name: str) -> bool:
    """Weights cannot see where an end that follows a latent has made new room."""
    own = [[(name, part) for part in p.sites[name].support_parts] for p in (old, new)]
    is_moving = bool(old.needs(own[0]) or new.needs(own[1]))
    is_alike = old.sites[name].support is new.sites[name].support and own[0] == own[1]
    return is_moving and not (is_alike and old.fingerprint(own[0]) == new.fingerprint(own[1]))


def _is_normalised(program: Program, name: str) -> bool:
    family = program.sites[name].family
    is_proper = family not in (None, dist.ImproperUniform, dist.Unit) and is_numpyro(family)
    return is_proper and not program.has((name, "scale"))


def _switched(before: Joint, after: Joint) -> Joint | None:
    """Each model has its own coordinates, since their supports may differ."""
    if list(before.owners) != list(after.owners):
        return None

    def either(
        first: Callable[..., PyTree], second: Callable[..., PyTree]
    ) -> Callable[..., PyTree]:
        def chosen(x: PyTree, point: Values) -> PyTree:
            is_altered = point[SWITCH] > 0
            # The model that is not chosen gets no derivative, in which a NaN could spread.
            own = [
                jax.tree.map(lambda v, on=on: jnp.where(on, v, jax.lax.stop_gradient(v)), x)
                for on in (~is_altered, is_altered)
            ]
            both = first(own[0], point), second(own[1], point)
            return jax.tree.map(lambda old, new: jnp.where(is_altered, new, old), *both)

        return chosen

    return before._replace(
        log_density=either(before.log_density, after.log_density),
        constrain=either(before.constrain, after.constrain),
        unconstrain=either(before.unconstrain, after.unconstrain),
    )


def _edges(old: Program, new: Program, names: list[str], example: Values) -> Edges:
    def ends(program: Program) -> Array:
        found = []
        for name in names:
            lower, upper = constraint_bounds(program.support(name, example))
            shape = program.latents[name].shape
            found += [jnp.broadcast_to(end * 1.0, shape).ravel() for end in (-lower, upper)]
        return jnp.concatenate(found)

    def values(draws: DrawArrays) -> np.ndarray:
        each = [draws[name].reshape(-1, math.prod(old.latents[name].shape)) for name in names]
        return np.hstack([sign * value for value in each for sign in (-1.0, 1.0)])

    return Edges(lambda point: jnp.where(point[SWITCH] > 0, ends(new), ends(old)), values)
