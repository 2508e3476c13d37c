"""Draws from one member of a family, with what is needed to score and reweight them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, biject_to

from lpi.arrays import Array, DrawArrays, PRNGKey, Values
from lpi.distributions.packing import Naming
from lpi.distributions.repair import log_prob, repaired
from lpi.distributions.structure import bounds
from lpi.distributions.support import contains
from lpi.draws import Draws
from lpi.errors import InputError
from lpi.families.parameterised import Parameterised
from lpi.numerics.convergence import r_hat
from lpi.runtime.batching import Mapped, row_count
from lpi.runtime.compiling import compiled
from lpi.runtime.precision import widen
from lpi.sampling.diagnostics import doubts_of
from lpi.sampling.nuts import Job, Nuts, Plan
from lpi.sampling.sample import Edges, Sample
from lpi.sampling.target import Joint, Target

SAMPLER_DRAWS = 100_000
NUTS_DRAWS = 20_000
_CHAINS = 4
_MOST_DENSE = 30


def has_sampler(distribution: Distribution) -> bool:
    try:
        repaired(distribution).sample(jax.random.key(0))
    except (NotImplementedError, ImportError):
        return False
    return True


def draw(family: Parameterised, role: str, count: int | None, key: PRNGKey) -> Sample:
    """By the family's own sampler, or else by NUTS."""
    refit = target = None
    if family.inspect(has_sampler):
        size = (1, count or SAMPLER_DRAWS)
        theta, ends = compiled(
            lambda key: (repaired(family.at({})).sample(key, size), bounds(family.at({})))
        )(key)
        _check_resolution(theta, ends, role)
        draws = Draws(family.naming.named(theta))
    else:
        joint = _joint(family, role)
        refit = _nuts(joint, role, count or NUTS_DRAWS)
        draws = refit({}, key)
        theta = family.naming.packed(draws.values)
        worst = float(np.max(r_hat(theta)))
        if not worst < 1.1 or not np.abs(theta).max() < 1e30:
            raise InputError(
                f"NUTS did not converge on the {role} (R-hat {worst:.2f}): it may be improper, or "
                "have distant modes. Make it proper, or give the Density its own sample=."
            )
        target = cache(lambda: Target(joint, family.base))
    doubts = doubts_of(draws) if refit else []
    return replace(_scored(family, role, draws), target=target, refit=refit, doubts=doubts)


def of_given_draws(family: Parameterised, draws: Draws, can_carry: bool) -> Sample:
    """Another sampler's draws of the posterior. With `can_carry`, `family` is its whole density."""
    theta = family.naming.packed(draws.flat)
    is_inside = Mapped(lambda x: contains(family.at({}), widen(x)))(theta)
    is_inside &= np.isfinite(Mapped(lambda x: family.log_prob({}, widen(x)))(theta))
    if not is_inside.all():
        chain, index = divmod(int(np.argmin(is_inside)), draws.shape[1])
        raise InputError(
            f"At {np.sum(~is_inside):,} draws the log density is not finite (first: chain {chain}, "
            f"draw {index}). Give the draws on the prior's own scale, not the sampler's "
            "unconstrained one, and state the prior that the sampler used."
        )
    sample = replace(_scored(family, "prior", draws), doubts=doubts_of(draws))
    if not can_carry:
        return sample
    joint = _joint(family, "posterior")
    target = cache(lambda: Target(joint, family.base))
    return replace(sample, target=target, refit=_nuts(joint, "posterior", NUTS_DRAWS))


def _scored(family: Parameterised, role: str, draws: Draws) -> Sample:
    def value_of(one: Values) -> Array:
        return widen(family.naming.packed(one))

    def log_density(point: Values, one: Values) -> Array:
        return family.log_prob(point, value_of(one))

    rows = {name: draws.flat[name] for name in family.naming.sites}
    _, scores = Mapped(lambda one: family.score(family.log_prob, {}, value_of(one)))(rows)
    if not np.isfinite(scores).all():
        label = family.layout.labels[int(np.argmin(np.isfinite(scores).all(axis=0)))]
        raise InputError(
            f"The derivative of the {role}'s log density in {label} is not finite at some of its "
            "draws. Check its support and sampler, or use a method other than Monte Carlo."
        )
    scores = scores.reshape(*draws.shape, -1)
    return Sample(draws, scores, log_density, family.naming.sites, _edges(family))


def _edges(family: Parameterised) -> Edges:
    def at(point: Values) -> Array:
        member = family.at(point)
        lower, upper = (jnp.broadcast_to(end, member.shape()).ravel() for end in bounds(member))
        return jnp.concatenate([-lower, upper])

    def values(flat: DrawArrays) -> np.ndarray:
        theta = family.naming.packed(flat).reshape(row_count(flat), -1)
        return np.hstack([-theta, theta])

    return Edges(at, values)


def _check_resolution(theta: np.ndarray, ends: tuple[Array, Array], role: str) -> None:
    if not np.issubdtype(theta.dtype, np.floating) or np.all(theta == np.round(theta)):
        return
    lost = ~np.isfinite(theta)
    for end in ends:
        with np.errstate(invalid="ignore"):
            lost |= np.isfinite(end) & (np.abs(theta - end) <= 1e-300 + 3e-16 * np.abs(end))
    if lost.mean() > 1e-4:
        raise InputError(
            f"{lost.mean():.1%} of the {role}'s draws underflow or round to the edge of its "
            "support, so Monte Carlo cannot measure it. Use method='auto', or write the family "
            "on a log scale."
        )


def _joint(family: Parameterised, role: str) -> Joint:
    if family.inspect(lambda member: member.support.is_discrete) or family.naming.whole:
        raise InputError(
            f"The {role} is discrete, so NUTS cannot draw it. Give it sample=, or give draws=."
        )
    shape = family.inspect(lambda member: biject_to(member.support).inverse_shape(member.shape()))

    def log_density(z: Array, point: Values) -> Array:
        member, free = family.at(point), z.reshape(shape)
        transform = biject_to(member.support)
        value = transform(free)
        return log_prob(member, value) + jnp.sum(transform.log_abs_det_jacobian(free, value))

    def constrain(z: Array, point: Values) -> Values:
        return family.naming.named(biject_to(family.at(point).support)(z.reshape(shape)))

    def unconstrain(one: Values, point: Values) -> Array:
        return jnp.ravel(biject_to(family.at(point).support).inv(widen(family.naming.packed(one))))

    free = family.inspect(lambda member: getattr(biject_to(member.support), "free", Naming()))
    parts = free.named(np.zeros(shape))
    owners = [name for name, part in parts.items() for _ in range(part.size)]
    return Joint(log_density, constrain, unconstrain, list(parts), owners)


def _nuts(joint: Joint, role: str, count: int) -> Callable[[Values, PRNGKey], Draws]:
    candidates = np.random.default_rng(0).uniform(-2, 2, (100, len(joint.owners)))

    def job(point: Values, index: Array) -> Job:
        def potential(z: Array) -> Array:
            return -joint.log_density(z, point)

        usable = jnp.argsort(~jnp.isfinite(jax.vmap(potential)(candidates)))
        finish = jax.vmap(lambda z: joint.constrain(z, point))
        return Job(jnp.asarray(candidates)[usable[index]], potential=potential, finish=finish)

    settings = {"dense_mass": len(joint.owners) <= _MOST_DENSE, "target_accept_prob": 0.9}
    nuts = Nuts(job, Plan(_CHAINS, 1000, -(-count // _CHAINS), settings))

    def refit(point: Values, key: PRNGKey) -> Draws:
        draws = nuts(point, key, np.arange(_CHAINS))
        if all(np.any(np.ptp(values, axis=1) == 0) for values in draws.values.values()):
            raise InputError(f"NUTS could not move on the {role}. Check its support and density.")
        return draws

    return refit
