"""A model's whole posterior density, in unconstrained coordinates and at any of its constants."""

from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import Transform

from lpi.arrays import Array, Values
from lpi.draws import Draws
from lpi.models.discovery import Discovery
from lpi.models.idle_entries import idle_entries
from lpi.models.program import Key, Program
from lpi.models.sites import Site, log_prior
from lpi.runtime.precision import inspect_traced, widen
from lpi.sampling.target import Joint, Target


def target_of(found: Discovery, base: Values, draws: Draws) -> Target | None:
    """At any value of the hyperparameters and bounds."""
    program, varying = found.program, found.varying

    def log_ratio(point: Values, draw: Values) -> Array:
        return log_prior(varying, point, draw) - log_prior(varying, base, draw)

    bounded = {bound.site for bound in found.bounds.values()}
    joint = joint_of(program, draws, log_ratio, varying, bounded)
    return joint and compiled_target(joint, base, draws)


def compiled_target(joint: Joint, base: Values, draws: Draws) -> Target | None:
    try:
        return Target(joint, base | {name: draws.flat[name][0] for name in joint.discrete})
    except NotImplementedError:  # some operation has no derivative
        return None


def joint_of(
    program: Program,
    draws: Draws,
    log_ratio: Callable[[Values, Values], Array],
    rebuilt: Sequence[Site] = (),
    bounded: Collection[str] = (),
) -> Joint | None:
    """None where the draws lack a latent, or where some latent has no such coordinates.

    The `rebuilt` sites read a point, and the support of the `bounded` ones moves with it.
    """
    has_sampled = set(program.as_sampled.latents) <= set(draws.values)
    sampled = program.as_sampled if has_sampled else program
    latents, sites = sampled.latents, sampled.sites
    if not set(latents) <= set(draws.values) or any(site.subsampled for site in sites.values()):
        return None
    for index, name in enumerate(latents):
        later = list(latents)[index:]
        if set(sampled.needs([(name, part) for part in sites[name].support_parts])) & set(later):
            return None  # inside `scan`, a support can depend on the site's own earlier entries
    try:
        density = _Density(program, sampled, draws, log_ratio, rebuilt, bounded)
    except NotImplementedError:  # no bijection to some support
        return None
    return density.joint if density.joint.owners else None


class _Density:
    """Under a `reparam` handler the coordinates are the sampler's, at the base's constants.

    They are a fixed map to the model's own latents, so `log_ratio` still makes the change.
    """

    def __init__(
        self,
        centred: Program,
        program: Program,
        draws: Draws,
        log_ratio: Callable[[Values, Values], Array],
        rebuilt: Sequence[Site],
        bounded: Collection[str],
    ) -> None:
        self.centred, self.program, self.log_ratio = centred, program, log_ratio
        self.rebuilt = {site.name: site for site in rebuilt}
        self.bounded = bounded if program is centred else ()
        self.continuous = [name for name, x in program.latents.items() if x.dtype.kind == "f"]
        self.discrete = [name for name in program.latents if name not in self.continuous]
        derived = [name for name, site in program.sites.items() if site.kind == "deterministic"]
        self.derived = [name for name in derived if name in draws.values]
        self.shapes: dict[str, tuple[int, ...]] = inspect_traced(
            self._free_shapes, {name: draws.flat[name][0] for name in program.latents}
        )
        # Which of each site's unconstrained entries are coordinates. The others stay at 0.
        self.moving = {name: np.ones(shape, bool) for name, shape in self.shapes.items()}
        for name, is_idle in idle_entries(program).items():
            if name in self.moving and is_idle.shape == self.shapes[name]:
                self.moving[name] = ~is_idle

    @property
    def joint(self) -> Joint:
        owners = [name for name, moves in self.moving.items() for _ in range(moves.sum())]
        functions = self._log_density, self._constrain, self._unconstrain
        return Joint(*functions, self.continuous, owners, self.discrete)

    def _transform(self, name: str, point: Values, latents: Values) -> Transform:
        if name in self.bounded:
            return biject_to(self.rebuilt[name].distribution(point, latents).support)
        return biject_to(self.program.support(name, latents))

    def _free_shapes(self, draw: Values) -> dict[str, tuple[int, ...]]:
        return {
            name: self._transform(name, {}, draw).inverse_shape(draw[name].shape)
            for name in self.continuous
        }

    def _latents(self, z: Array, point: Values) -> tuple[Values, Array]:
        latents, log_jacobian = {name: point[name] for name in self.discrete}, jnp.zeros(())
        ends = np.cumsum([moves.sum() for moves in self.moving.values()])
        for (name, moves), piece in zip(self.moving.items(), jnp.split(z, ends[:-1]), strict=True):
            transform = self._transform(name, point, latents)
            if moves.all():
                free = piece.reshape(moves.shape)
            else:
                free = jnp.zeros(moves.shape).at[moves].set(piece)
            latents[name] = transform(free)
            terms = transform.log_abs_det_jacobian(free, latents[name])
            counts = moves.any(axis=tuple(range(jnp.ndim(terms), moves.ndim)))
            log_jacobian += jnp.sum(terms if moves.all() else jnp.where(counts, terms, 0.0))
        return latents, log_jacobian

    def _values(self, names: Collection[str], latents: Values) -> Values:
        keys: list[Key] = [(name, "value") for name in names]
        return dict(zip(names, self.program.evaluate(keys, latents), strict=True))

    def _log_density(self, z: Array, point: Values) -> Array:
        latents, total = self._latents(z, point)
        sites = [name for name, site in self.program.sites.items() if site.kind != "deterministic"]
        if self.program is self.centred:
            kept = [name for name in sites if name not in self.rebuilt]
            total += self.program.log_density(kept, latents, point)
            return total + sum(site.log_prob(point, latents) for site in self.rebuilt.values())
        own = self._values([name for name in self.centred.latents if name not in latents], latents)
        return (
            total + self.program.log_density(sites, latents) + self.log_ratio(point, latents | own)
        )

    def _constrain(self, z: Array, point: Values) -> Values:
        latents = self._latents(z, point)[0]
        return latents | self._values(self.derived, latents)

    def _unconstrain(self, draw: Values, point: Values) -> Array:
        draw = {name: widen(value) for name, value in draw.items()}
        free = [self._transform(name, point, draw).inv(draw[name]) for name in self.continuous]
        pairs = zip(free, self.moving.values(), strict=True)
        return jnp.concatenate([jnp.ravel(x) if moves.all() else x[moves] for x, moves in pairs])
