"""A site's distribution as a float64 function of named constants and one draw of the latents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from lpi.arrays import Array, Values
from lpi.distributions.repair import Tempered, log_prob
from lpi.distributions.structure import bounds, element_constraint, is_numpyro
from lpi.distributions.support import snap
from lpi.distributions.written import Written, written
from lpi.families.hyperparameters import Hyperparameter, entry_labels, ties_entries
from lpi.models.constants import Argument
from lpi.models.program import Key, Program
from lpi.runtime.compiling import compiled
from lpi.runtime.precision import namespace, widen


@dataclass(frozen=True)
class Binding:
    """A hyperparameter, and its place in an argument."""

    argument: Argument
    member: Hyperparameter
    aligned_shape: tuple[int, ...]  # its shape with the shared axes put back, at length 1

    def fill(self, current: Array, value: Array) -> Array:
        xp = namespace(current, value)
        constant = self.argument.constant
        if constant is not None and self.argument.is_partial:
            position = np.maximum(np.cumsum(constant).reshape(constant.shape) - 1, 0)
            return current + constant * (value - self.member.value)[position]
        shape = jnp.broadcast_shapes(self.aligned_shape, jnp.shape(current))
        return xp.broadcast_to(xp.reshape(value, self.aligned_shape), shape)


def bind(
    argument: Argument, elements: tuple[int, ...] | None, axes: list[list[str]] | None = None
) -> Binding:
    """Shares a constant along the batch axes where it repeats, or splits it over `elements`.

    `axes` are the labels of the site's own entries.
    """
    value, slot = argument.value, argument.slot
    assert value is not None and argument.constant is not None
    if argument.is_partial:
        labels = np.array(entry_labels(argument.name, value.shape))[argument.constant.ravel()]
        kept = value[argument.constant].astype(float)
        member = Hyperparameter(
            argument.name, kept, np.ones(len(kept), bool), None, labels.tolist()
        )
        return Binding(argument, member, ())
    batch_axes = max(value.ndim - slot.trailing, 0)
    if elements is not None:
        shape = elements + slot.inner_shape + value.shape[batch_axes:]
        value = np.broadcast_to(value, np.broadcast_shapes(shape, value.shape))
    else:
        for axis in range(batch_axes):
            first = value.take([0], axis)
            value = first if np.all(value == first) else value
    event_dim = (
        element_constraint(slot.constraint).event_dim if ties_entries(slot.constraint) else 0
    )
    squeezed = value.squeeze(tuple(i for i in range(value.ndim - event_dim) if value.shape[i] == 1))
    member = Hyperparameter.of(argument.name, squeezed, slot.constraint)
    if axes and not slot.trailing:
        member = replace(member, entry_labels=entry_labels(member.name, squeezed.shape, axes))
    return Binding(argument, member, value.shape)


class Site:
    def __init__(
        self,
        program: Program,
        name: str,
        arguments: Sequence[Argument] = (),
        bindings: Sequence[Binding] = (),
    ) -> None:
        self.program, self.name, self.traced = program, name, program.sites[name]
        assert self.traced.recipe is not None
        self.recipe = self.traced.recipe
        self.bindings = {binding.member.name: binding for binding in bindings}
        self._known = {
            a.index: a.value for a in arguments if a.value is not None and not a.is_partial
        }
        parts: list[int | str] = [i for i in range(len(self.recipe.slots)) if i not in self._known]
        keys: list[Key] = [(name, part) for part in [*parts, "mask", "scale"]]
        self._keys = [key for key in keys if program.has(key)]
        inputs = program.needs(self._keys)
        self.parents = [name for name in inputs if name in program.latents]
        self.model_arguments = [name for name in inputs if name in program.arguments]
        self.is_tempered = program.has((name, "scale"))

    @property
    def base(self) -> Values:
        """Every named constant that this site's prior reads."""
        own = {name: binding.member.value for name, binding in self.bindings.items()}
        return own | {name: self.program.arguments[name] for name in self.model_arguments}

    @property
    def is_normalised(self) -> bool:
        owners = {slot.owner for slot in self.recipe.slots} | {self.traced.family}
        # NumPyro's Jacobian of the map from a simplex to cutpoints leaves out the anchor.
        has_anchor = any(slot.name == "anchor_point" for slot in self.recipe.slots)
        return all(kind and is_numpyro(kind) for kind in owners) and not (
            self.is_tempered or has_anchor
        )

    def spread_of(self, location: Binding) -> np.ndarray | None:
        """For a location, the constant scale or marginal sd that stands beside it."""
        slot, shape = location.argument.slot, location.member.value.shape
        beside = {
            other.name: self._known[index]
            for index, other in enumerate(self.recipe.slots)
            if index in self._known and other.path[:-1] == slot.path[:-1]
        }
        if slot.name != "loc" or location.argument.is_partial:
            return None
        if "scale_tril" in beside:
            scale = np.linalg.norm(np.tril(beside["scale_tril"]), axis=-1)
        elif "covariance_matrix" in beside:
            scale = np.sqrt(np.diagonal(beside["covariance_matrix"], axis1=-2, axis2=-1))
        elif "scale" in beside:
            scale = np.abs(beside["scale"])
        else:
            return None
        # A location shared by elements of different scales moves by the smallest.
        full = np.broadcast_shapes(scale.shape, location.aligned_shape)
        aligned = (1,) * (len(full) - len(location.aligned_shape)) + location.aligned_shape
        shared = tuple(axis for axis, size in enumerate(aligned) if size == 1)
        return np.broadcast_to(scale, full).min(axis=shared).reshape(shape).astype(float)

    def written(self, values: Values) -> Written | None:
        """For a prior with no latent arguments."""
        if self.parents or self.is_tempered or self.program.has((self.name, "mask")):
            return None
        if self._keys:
            slots = self._compiled_slots(
                {name: values.get(name, v) for name, v in self.base.items()}
            )
        else:
            slots = list(self._filled({}, values).values())
        return written(self.recipe, slots, self.traced.elements)

    @cached_property
    def _compiled_slots(self) -> Callable[[Values], list[Array]]:
        return compiled(lambda values: self.slots(values, {}))

    def _filled(self, outputs: dict[int | str, Array], values: Values) -> dict[int | str, Array]:
        found = dict([*self._known.items(), *outputs.items()])
        for name, binding in self.bindings.items():
            if name in values:
                index = binding.argument.index
                found[index] = binding.fill(found[index], values[name])
        return found

    def slots(self, values: Values, latents: Values) -> list[Array]:
        return self._evaluate(values, latents)[0]

    def parts(
        self, values: Values, latents: Values
    ) -> tuple[Distribution, Array | bool, Array | None]:
        """The core distribution, its mask and its scale."""
        slots, found = self._evaluate(values, latents)
        return self.recipe.build(slots), found.get("mask", True), found.get("scale")

    def _evaluate(
        self, values: Values, latents: Values
    ) -> tuple[list[Array], dict[int | str, Array]]:
        outputs = self.program.evaluate(self._keys, latents, values)
        parts = {part: x for (_, part), x in zip(self._keys, outputs, strict=True)}
        found = self._filled(parts, values)
        slots = [
            found[index] if slot.constraint is None else jnp.asarray(found[index], float)
            for index, slot in enumerate(self.recipe.slots)
        ]
        return slots, found

    def distribution(self, values: Values, latents: Values) -> Distribution:
        core, mask, scale = self.parts(values, latents)
        core = core if scale is None else Tempered(core, scale)
        return core.expand(jnp.broadcast_shapes(self.traced.elements, core.batch_shape)).mask(mask)

    def log_prob(self, values: Values, latents: Values) -> Array:
        distribution = self.distribution(values, latents)
        return log_prob(distribution, snap(widen(latents[self.name]), *bounds(distribution)))


def inputs_of(sites: Sequence[Site]) -> list[str]:
    """The latents that these sites' densities read."""
    return list(dict.fromkeys(name for site in sites for name in (site.name, *site.parents)))


def log_prior(sites: Sequence[Site], point: Values, draw: Values) -> Array:
    """Of those sites that read a constant which the point names."""
    touched = [site for site in sites if not point.keys().isdisjoint(site.base)]
    return sum((site.log_prob(point, draw) for site in touched), jnp.zeros(()))
