"""What one site of a model's trace is, and the numbers in it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from lpi.arrays import Array
from lpi.distributions.foreign import is_foreign, twin_of
from lpi.distributions.recipe import Recipe, Unreadable, describe
from lpi.distributions.structure import element_constraint, is_built_in, peel
from lpi.runtime.patches import Message

# A part is a slot's number, or one of: "value", "mask", "scale", "log_prob" (summed and scaled),
# "pointwise", "mismatch", and the names in `TracedSite.support_parts`.
Part = int | str
# What a constructor raises when it is handed its own attributes back and does not want them.
REBUILD_ERRORS = (Unreadable, TypeError, ValueError, AttributeError, AssertionError)


@dataclass(frozen=True)
class TracedSite:
    name: str
    kind: str  # "latent", "observed", "factor" or "deterministic"
    shape: tuple[int, ...]
    family: type | None = None
    event_dim: int = 0
    support: type | None = None
    is_scale: bool = False  # positive, or a Cholesky factor
    recipe: Recipe | None = None
    unreadable: str = ""
    subsampled: bool = False
    # A latent's support, from the values of those parts of it that are traced.
    support_parts: tuple[str, ...] = ()
    support_from: Callable[[list[Array]], Constraint] | None = None

    @property
    def elements(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - self.event_dim]


def read_site(site: Message) -> tuple[TracedSite, dict[Part, Array]]:
    name, value = site["name"], site["value"]
    parts: dict[Part, Array] = {"value": value}
    if site["type"] == "deterministic":
        return TracedSite(name, "deterministic", jnp.shape(value)), parts
    core, elements, mask = peel(site["fn"])
    kind = "observed" if site["is_observed"] else "latent"
    kind = "factor" if isinstance(core, dist.Unit) else kind
    log_prob = site["fn"].log_prob(value)
    parts["log_prob"] = jnp.sum(log_prob if site["scale"] is None else site["scale"] * log_prob)
    if kind != "latent":
        each = core.mask(mask).log_prob(value)
        parts["pointwise"] = jnp.broadcast_to(each, jnp.broadcast_shapes(each.shape, elements))
    if mask is not True:
        parts["mask"] = mask  # type: ignore[assignment]  # False stands for an array
    hidden = site["fn"].event_dim - core.event_dim
    if site["scale"] is not None and not (np.isscalar(site["scale"]) and site["scale"] == 1):
        # Like a mask, a scale applies to whole events, whose axes `to_event` may have hidden.
        scale = site["scale"]
        parts["scale"] = scale.reshape(scale.shape + (1,) * hidden) if jnp.ndim(scale) else scale
    shape = jnp.shape(value)
    shape = shape if kind == "latent" else jnp.broadcast_shapes(shape, site["fn"].shape())
    own = twin_of(core) if is_foreign(core) else core
    if own is None:
        return _unknown_foreign(TracedSite(name, kind, shape), site["fn"], core), parts
    support = element_constraint(own.support)
    traced = TracedSite(name, kind, shape, type(own), own.event_dim, type(support))
    traced = replace(traced, is_scale=_is_scale(support))
    if kind == "latent":
        whole = site["fn"] if own is core else own.expand(elements).to_event(hidden)
        ends, support_from = _take_apart(whole.support)
        if own is not core and not ends:  # the sampler moved in the other library's coordinates
            support_from = _always(site["fn"].support)
        traced = replace(traced, support_parts=tuple(ends), support_from=support_from)
        parts.update(ends.items())
    else:
        ends = _take_apart(own.support)[0]
        traced = replace(traced, support_parts=tuple(ends))
        parts.update(ends.items())
    try:
        recipe, values = describe(own, closures=kind == "latent")
        # NumPyro's own classes are known to rebuild, unless `scan` or `cond` has restacked them.
        if kind == "latent" and (not is_built_in(core) or site.get("_control_flow_done")):
            _refuse_hidden_inputs(recipe, values, value)
            original, again = core.log_prob(value), recipe.build(values).log_prob(value)
            gap = jnp.abs(original - again) / (1 + jnp.abs(original))
            parts["mismatch"] = jnp.max(jnp.where(jnp.isfinite(original), gap, 0), initial=0)
    except REBUILD_ERRORS as error:
        return replace(traced, unreadable=str(error).splitlines()[0]), parts
    return replace(traced, recipe=recipe), parts | dict(enumerate(values))


def _unknown_foreign(traced: TracedSite, whole: Distribution, core: Distribution) -> TracedSite:
    """Its density counts, and its constants stay as they are."""
    support = whole.support if traced.kind == "latent" else dist.constraints.real
    return replace(
        traced,
        family=type(core),
        event_dim=core.event_dim,
        support=type(support),
        support_from=_always(support),
        unreadable=f"lpi cannot read TensorFlow Probability's {type(core).__name__} as it is "
        "written here; use a NumPyro distribution or an lpi.Density",
    )


def _refuse_hidden_inputs(recipe: Recipe, values: list[Array], value: Array) -> None:
    """A traced number that is no slot would stand still when the model's argument changes."""
    if not recipe.unread:
        return
    is_traced = [isinstance(x, jax.core.Tracer) for x in values]

    def log_prob(moving: list[Array], at: Array) -> Array:
        supply = iter(moving)
        slots = [next(supply) if moves else x for x, moves in zip(values, is_traced, strict=True)]
        return recipe.build(slots).log_prob(at)

    hidden = jax.make_jaxpr(log_prob)(list(compress(values, is_traced)), value).consts
    if any(isinstance(x, jax.core.Tracer) for x in hidden):
        raise Unreadable("a function inside its prior reads a latent or an argument of the model")


def _take_apart(
    support: Constraint,
) -> tuple[dict[str, Array], Callable[[list[Array]], Constraint]]:
    leaves, tree = jax.tree.flatten(support)
    is_traced = [isinstance(leaf, jax.core.Tracer) for leaf in leaves]
    if not any(is_traced):
        return {}, _always(support)
    fixed = [None if traced else leaf for leaf, traced in zip(leaves, is_traced, strict=True)]

    def rebuild(values: list[Array]) -> Constraint:
        supply = iter(values)
        return jax.tree.unflatten(tree, [next(supply) if x is None else x for x in fixed])

    return {f"support{i}": leaves[i] for i in np.flatnonzero(is_traced)}, rebuild


def _always(support: Constraint) -> Callable[[list[Array]], Constraint]:
    return lambda _: support


def _is_scale(support: Constraint) -> bool:
    constraints = dist.constraints
    if support is constraints.corr_cholesky or isinstance(
        support, type(constraints.lower_cholesky)
    ):
        return True
    if support.is_discrete or support is constraints.unit_interval:
        return False
    lower = getattr(support, "lower_bound", -1.0)
    return not isinstance(lower, jax.core.Tracer) and bool(np.all(np.asarray(lower) >= 0))
