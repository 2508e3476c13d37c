"""The unedited model under a change, by a handler that rewrites its sites as they pass."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from lpi.arrays import Array, Values
from lpi.distributions.recipe import Recipe, describe
from lpi.distributions.structure import element_constraint, parts, peel
from lpi.errors import InputError, listing, unknown_name
from lpi.models.discovery import Discovery
from lpi.models.idle_entries import OBSERVED, UNOBSERVED
from lpi.models.model import Model
from lpi.models.program import Program
from lpi.problem.change import BASE, Change, NewPrior
from lpi.runtime import patches

WEIGHT = "weight"  # of the `handlers.scale` around a site


def model_under(found: Discovery, point: Values, change: Change = BASE) -> Model:
    """At a point of the problem's own constants, and with whatever else the change alters."""
    program = found.program
    arguments: dict[str, Any] = {
        name: value for name, value in point.items() if name in program.arguments
    }
    by_site: dict[str, Values] = {}
    given = program.model.arguments() if change.constants else {}
    for name, value in change.constants.items():
        owner, _, entry = name.rpartition(".")
        if name in given:
            arguments[name] = _of_the_same_kind(given[name], value)
        elif isinstance(given.get(owner), Mapping) and entry in given[owner]:
            new = _of_the_same_kind(given[owner][entry], value)
            arguments[owner] = {**arguments.get(owner, given[owner]), entry: new}
        elif sites := [site for site in program.sites if name.startswith(f"{site}.")]:
            site = max(sites, key=len)
            constant = name.removeprefix(f"{site}.")
            for holder in _holders(program, site, constant):
                by_site.setdefault(holder, {})[constant] = value
        else:
            numbers = [key for key, value in given.items() if np.isscalar(value)]
            raise unknown_name(name, [*found.perturbed, *found.omissions, *numbers], "constant")
    if unknown := [name for name in change.priors if name not in program.latents]:
        raise unknown_name(unknown[0], program.latents, "latent site")
    model = program.model.with_arguments(arguments)

    def function() -> Any:
        override = _Override(found, point, by_site, change.priors)
        with override, patches.inside(reparam=override.before_reparam()):
            return model()

    return Model(function, x64=model.x64)


def _of_the_same_kind(old: object, new: Array) -> object:
    """A whole number stays one, since it may be an index or a size."""
    is_numeric = isinstance(old, int | np.generic | np.ndarray | jax.Array)
    kind = np.asarray(old).dtype if is_numeric else new.dtype
    if kind.kind not in "biu" or np.any(new != new.astype(kind)):
        return new
    return new.astype(kind).item() if isinstance(old, int) and not new.ndim else new.astype(kind)


def _holders(program: Program, site: str, constant: str) -> list[str]:
    """The sample sites that a change to this one means. `obs_mask` splits a site in two."""
    if program.sites[site].kind != "deterministic":
        return [site]
    halves = [site + OBSERVED, site + UNOBSERVED]
    if not all(half in program.sites for half in halves):
        sources = listing(program.needs([(site, "value")]))
        raise InputError(
            f"{site} is deterministic, so it has no {constant} to change. Change the sites that "
            f"it is computed from ({sources}), or make the constant an argument of the model."
        )
    return halves[:1] if constant == WEIGHT else halves


class _Override(Messenger):
    def __init__(
        self,
        found: Discovery,
        point: Values,
        constants: Mapping[str, Values],
        priors: Mapping[str, NewPrior],
    ) -> None:
        super().__init__()
        self.found, self.point, self.constants, self.priors = found, point, constants, priors
        self.bound = {s.name: s for s in found.varying if not point.keys().isdisjoint(s.bindings)}
        self.names = {*self.bound, *constants, *priors}
        self.draw: Values = {}

    def process_message(self, message: patches.Message) -> None:
        name = message.get("name")
        if message["type"] != "sample" or name not in self.names or message.get("overridden"):
            return
        message["overridden"] = True
        if name in self.priors:
            message["fn"] = self._new_prior(message)
            return
        constants = dict(self.constants.get(name, {}))
        if WEIGHT in constants:
            message["scale"] = constants.pop(WEIGHT)
        if constants or name in self.bound:
            message["fn"] = self._with_constants(message, constants)

    def postprocess_message(self, message: patches.Message) -> None:
        if message["type"] in ("sample", "deterministic"):
            self.draw[message["name"]] = message["value"]

    def before_reparam(self) -> patches.OnReparam:
        """A `reparam` handler must see the new prior. If its site is in doubt, it stands down."""
        outer = patches.on_reparam()

        def process(handler: Messenger, message: patches.Message) -> None:
            # An outer `scope` has yet to add its prefix.
            name, latents = str(message.get("name")), self.found.program.latents
            meant = [full for full in latents if re.fullmatch(rf"(.*\W)?{re.escape(name)}", full)]
            if message["type"] == "sample" and not self.names.isdisjoint(meant):
                # Nor may it suit another family.
                if (
                    meant != [name]
                    or "_scan_current_index" in message["infer"]
                    or name in self.priors
                ):
                    return
                self.process_message(message)
            outer(handler, message)

        return process

    def _with_constants(self, message: patches.Message, constants: Values) -> Distribution:
        site = message["name"]
        recipe, values = describe(message["fn"])
        bindings = self.bound[site].bindings if site in self.bound else {}
        for name in bindings.keys() & self.point:
            if name in self.found.bounds and message.get("_control_flow_done"):
                raise NotImplementedError(f"{name} is a bound inside scan or cond")
            index = bindings[name].argument.index
            values[index] = bindings[name].fill(values[index], self.point[name])
        for name, value in constants.items():
            index = _slot_named(recipe, site, name)
            values[index] = _in_place_of(values[index], value, f"{site}.{name}")
        return _validated(recipe.build(values), site) if constants else recipe.build(values)

    def _new_prior(self, message: patches.Message) -> Distribution:
        name, old = message["name"], message["fn"]
        new = self.priors[name]
        try:
            new = new if isinstance(new, Distribution) else new(dict(self.draw))
        except KeyError as error:
            raise unknown_name(error.args[0], self.draw, f"site before {name}:") from None
        if not isinstance(new, Distribution):
            raise InputError(f"The new prior of {name} must be a NumPyro distribution.")
        shape = old.shape()
        batch = shape[: max(len(shape) - new.event_dim, 0)]
        pairs = zip(new.batch_shape[::-1], batch[::-1], strict=False)
        fits = len(new.batch_shape) <= len(batch) and all(a in (1, b) for a, b in pairs)
        if not fits or new.event_shape != shape[len(batch) :] or new.event_dim > old.event_dim:
            raise InputError(
                f"The new prior of {name} has shape {new.shape()} with {new.event_dim} event axes, "
                f"which does not fit the site's {shape} with {old.event_dim}. Give one of that "
                "shape, or one for a single entry."
            )
        if new.is_discrete != old.is_discrete:
            raise InputError(f"The new prior of {name} must be discrete just if the old one is.")
        support = element_constraint(old.support)
        if support.event_dim and type(support) is not type(element_constraint(new.support)):
            raise InputError(
                f"The entries of {name} are constrained together ({support}), "
                "and its new prior would drop that. Give a prior with the same constraint."
            )
        # Made before lpi was called, it may not be zero beyond its bounds.
        recipe, values = describe(_validated(new, name))
        new = recipe.build(values).expand(batch).to_event(old.event_dim - new.event_dim)
        mask = peel(old).mask
        return (
            new
            if mask is True
            else new.mask(jnp.reshape(mask, jnp.shape(mask)[: len(old.batch_shape)]))
        )


def _slot_named(recipe: Recipe, site: str, name: str) -> int:
    paths = {i: ".".join(s.path) for i, s in enumerate(recipe.slots) if s.constraint is not None}
    found = [index for index, path in paths.items() if f".{path}".endswith(f".{name}")]
    if len(found) != 1:
        choices = [paths[index] for index in found] or [recipe.slots[i].name for i in paths]
        raise unknown_name(
            f"{site}.{name}", [f"{site}.{c}" for c in (*choices, WEIGHT)], "constant"
        )
    return found[0]


def _in_place_of(old: Array, new: Array, name: str) -> Array:
    try:
        return np.broadcast_to(new, jnp.shape(old) or jnp.shape(new))
    except ValueError:
        raise InputError(f"{name} has shape {jnp.shape(old)}, not {jnp.shape(new)}.") from None


def _validated(distribution: Distribution, site: str) -> Distribution:
    try:
        with jax.ensure_compile_time_eval():
            for part in parts(distribution):
                part.validate_args(strict=False)
    except ValueError as error:
        raise InputError(f"The change to {site} is not valid: {error}") from None
    return distribution
