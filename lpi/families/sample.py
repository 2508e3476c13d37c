"""Draws from one member of a family, with what is needed to score and reweight them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to
from numpyro.infer import MCMC, NUTS

from lpi.arrays import Values
from lpi.distributions.repair import log_prob, repaired
from lpi.distributions.structure import bounds
from lpi.errors import InputError
from lpi.families.parameterised import Parameterised
from lpi.numerics.mcse import r_hat
from lpi.runtime.batching import Mapped
from lpi.runtime.compiling import compiled
from lpi.sampling.nuts import Chains

SAMPLER_DRAWS = 100_000
NUTS_DRAWS = 20_000
_CHAINS = 4
_MOST_DENSE = 30


Draws = dict[str, np.ndarray]


class Refit(NamedTuple):
    draws: Draws
    divergences: int


@dataclass
class Sample:
    draws: Draws  # each shaped (chain, draw, ...)
    log_density: Callable[[Values, Values], Any]  # of a point and one draw, up to a constant
    scores: np.ndarray  # (chain, draw, coordinate)
    divergences: int = 0
    needed: Sequence[str] = ("theta",)  # the draws that `log_density` reads
    refit: Callable[[Values, Any], Refit] | None = None  # new draws at a point, given a key
    reach: Callable[[Values], Any] | None = None  # numbers that grow when the support widens
    doubts: list[str] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, int]:
        return self.scores.shape[0], self.scores.shape[1]

    @cached_property
    def flat(self) -> Draws:
        return merge_chains(self.draws)


def merge_chains(draws: Draws) -> Draws:
    return {name: value.reshape(-1, *value.shape[2:]) for name, value in draws.items()}


def has_sampler(distribution: Any) -> bool:
    try:
        repaired(distribution).sample(jax.random.key(0))
    except (NotImplementedError, ImportError):
        return False
    return True


def draw(family: Parameterised, role: str, count: int | None, key: Any) -> Sample:
    """By the family's own sampler, or else by NUTS."""

    def log_density(point: Values, one: Values) -> Any:
        return family.log_prob(point, one["theta"])

    refit = None
    if family.inspect(has_sampler):
        size = (1, count or SAMPLER_DRAWS)
        theta, ends = compiled(
            lambda key: (repaired(family.at({})).sample(key, size), bounds(family.at({})))
        )(key)
        _check_resolution(theta, ends, role)
        draws, divergences = {"theta": theta}, 0
    else:
        refit = _nuts(family, role, count or NUTS_DRAWS)
        draws, divergences = refit({}, key)
        worst = float(np.max(r_hat(draws["theta"])))
        if not worst < 1.1 or not np.abs(draws["theta"]).max() < 1e30:
            raise InputError(
                f"NUTS did not converge on the {role} (R-hat {worst:.2f}): it may be improper, or "
                "have distant modes. Make it proper, or give the Density its own sample=."
            )
    _, scores = Mapped(lambda one: family.score(log_density, {}, one))(merge_chains(draws))
    if not np.isfinite(scores).all():
        label = family.layout.labels[int(np.argmin(np.isfinite(scores).all(axis=0)))]
        raise InputError(
            f"The derivative of the {role}'s log density in {label} is not finite at some of its "
            "draws. Check its support and sampler, or use a method other than Monte Carlo."
        )

    def reach(point: Values) -> Any:
        lower, upper = bounds(family.at(point))
        return jnp.concatenate([-jnp.ravel(lower), jnp.ravel(upper)])

    scores = scores.reshape(*draws["theta"].shape[:2], -1)
    return Sample(draws, log_density, scores, divergences, refit=refit, reach=reach)


def _check_resolution(theta: np.ndarray, ends: tuple[Any, Any], role: str) -> None:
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


def _nuts(family: Parameterised, role: str, count: int) -> Callable[[Values, Any], Refit]:
    if family.inspect(lambda member: member.support.is_discrete):
        raise InputError(f"The {role} is discrete, so NUTS cannot draw it. Give it sample=.")
    shape = family.inspect(lambda member: biject_to(member.support).inverse_shape(member.shape()))
    candidates = np.random.default_rng(0).uniform(-2, 2, (100, *shape))

    def chain(point: Values, key: Any, index: Any) -> Any:
        member = family.at(point)
        transform = biject_to(member.support)

        def potential(free: Any) -> Any:
            value = transform(free)
            return -log_prob(member, value) - jnp.sum(transform.log_abs_det_jacobian(free, value))

        usable = jnp.argsort(~jnp.isfinite(jax.vmap(potential)(candidates)))
        dense = candidates[0].size <= _MOST_DENSE
        kernel = NUTS(potential_fn=potential, dense_mass=dense, target_accept_prob=0.9)
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=-(-count // _CHAINS), progress_bar=False)
        mcmc.run(key, init_params=jnp.asarray(candidates)[usable[index]])
        return transform(mcmc.get_samples()), mcmc.get_extra_fields()["diverging"].sum()

    chains = Chains(chain, _CHAINS)

    def refit(point: Values, key: Any) -> Refit:
        theta, divergences = chains(point, key, np.arange(_CHAINS))
        if np.any(np.ptp(theta, axis=1) == 0):
            raise InputError(f"NUTS could not move on the {role}. Check its support and density.")
        return Refit({"theta": theta}, int(divergences.sum()))

    return refit
