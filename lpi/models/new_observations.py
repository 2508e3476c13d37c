"""New observations of one of a model's sites, at the fitted inputs or at new ones."""

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from lpi.arrays import Array, DrawArrays, PRNGKey, Values
from lpi.distributions.repair import log_prob, repaired
from lpi.errors import InputError, listing, unknown_name
from lpi.models.likelihood import refuse_subsample
from lpi.models.model import Model
from lpi.models.program import Program
from lpi.models.sites import Binding, Site
from lpi.models.traced_sites import REBUILD_ERRORS
from lpi.runtime.batching import Mapped, row_count, take
from lpi.runtime.compiling import compiled
from lpi.runtime.index_checks import index_out_of_range
from lpi.runtime.precision import inspect_traced, widen


class SitePredictand:
    """A latent keeps its fitted entries if it has grown, or if group codes set its size."""

    def __init__(
        self,
        fitted: Program,
        varying: Sequence[Site],
        draws: DrawArrays,
        site: str,
        args: Sequence[Any] | None,
        kwargs: Mapping[str, Any] | None,
    ) -> None:
        is_new = args is not None or kwargs is not None
        program = _at_new_inputs(fitted, args or (), kwargs or {}) if is_new else fitted
        self._coded_sizes = _coded_sizes(fitted.model, program.model)
        choices = [n for n, s in program.sites.items() if s.kind == "observed" or n not in draws]
        choices = [n for n in choices if program.sites[n].kind in ("observed", "latent")]
        if not choices:
            raise InputError(f"To predict {site}, pass the whole model and its data as the prior.")
        if site not in choices:
            raise unknown_name(site, choices, "observed site")
        refuse_subsample(program.sites[site])
        self.site, self.program = site, program
        self._target = self._rebuilt(site, ())
        self.shape = program.sites[site].elements
        self._fitted_shapes = {name: value.shape[2:] for name, value in draws.items()}
        self._new, self._reused = self._sort_latents({s.name: s for s in varying})
        self.has_new_constants = any(new.base for new in self._new)

        example = take(take(draws, 0), 0)
        example = (
            compiled(self._complete)((np.zeros(2, np.uint32), example)) if self._new else example
        )
        example = {name: example[name] for name in self._target.parents}
        if is_new and (fault := index_out_of_range(partial(self._target.slots, {}), example)):
            raise InputError(
                f"With the new inputs, {fault}. For a new group, the model must take the number "
                "of groups from its arguments."
            )
        self._per_element = inspect_traced(self._find_per_element, example)
        self.kept = np.arange(math.prod(self.shape))
        if program.has((site, "mask")):
            mask = compiled(lambda draw: self._target.parts({}, draw)[1])(example)
            self.kept = np.flatnonzero(np.broadcast_to(mask, self.shape))
        if not len(self.kept):
            raise InputError(f"Every observation of {site} is masked out.")
        place = (
            f"one of {len(self.kept):,} {'new' if is_new else 'fitted'} inputs, picked at random"
        )
        place = place if len(self.kept) > 1 else f"the {'new' if is_new else 'fitted'} input"
        fresh = [self._new_part(new) for new in self._new if not self._is_fitted(new).all()]
        self.description = f"one new observation of {site} at {place}" + (
            f", with {listing(fresh)} drawn from the prior" if fresh else ""
        )

    def complete(self, draws: DrawArrays, key: PRNGKey) -> DrawArrays:
        needed = {name: draws[name] for name in self._reused}
        if not self._new:
            return needed
        keys = compiled(lambda key: jax.random.split(key, row_count(draws)))(key)
        return Mapped(self._complete)((keys, needed))

    def new_log_prior(self, point: Values, draw: Values) -> Array:
        each = [
            log_prob(site.distribution(point, draw).mask(~self._is_fitted(site)), draw[site.name])
            for site in self._new
        ]
        return sum(each, jnp.zeros(()))

    def parameters(self, draw: Values, which: Array) -> tuple[list[Array], list[Array]]:
        own: list[Array] = []
        shared: list[Array] = []
        kind = float if self.program.model.x64 else jnp.float32  # half the memory, nothing lost
        for slot, value, per_element in zip(
            self._target.recipe.slots, self._target.slots({}, draw), self._per_element, strict=True
        ):
            shape = slot.own_shape(value)
            if per_element:
                value = jnp.broadcast_to(value, self.shape + shape).reshape(-1, *shape)[which]
                own.append(value if slot.constraint is None else value.astype(kind))
            else:
                shared.append(jnp.reshape(value, shape))
        return own, shared

    def distribution(self, own: list[Array], shared: list[Array]) -> Distribution:
        sources = iter(shared), iter(own)
        values = [widen(next(sources[p])) for p in self._per_element]
        # NumPyro's binomial sampler fails on int32 counts in float64.
        values = [x.astype(int) if x.dtype.kind in "iu" else x for x in values]
        return repaired(self._target.recipe.build(values))

    def _find_per_element(self, draw: Values) -> list[bool]:
        slots, values = self._target.recipe.slots, self._target.slots({}, draw)
        shapes = [slot.own_shape(value) for slot, value in zip(slots, values, strict=True)]
        if self._target.recipe.build([jnp.ones(shape) for shape in shapes]).batch_shape:
            raise InputError(
                f"lpi cannot take single observations out of {self.site}, whose distribution is "
                "expanded on the inside. Expand it with a plate."
            )
        return [jnp.size(v) > math.prod(shape) for v, shape in zip(values, shapes, strict=True)]

    def _rebuilt(self, name: str, bindings: Sequence[Binding]) -> Site:
        traced = self.program.sites[name]
        if traced.recipe is None:
            raise InputError(f"lpi cannot predict from {name}: {traced.unreadable}.")
        return Site(self.program, name, (), bindings)

    def _sort_latents(self, varying: Mapping[str, Site]) -> tuple[list[Site], list[str]]:
        """The latents to draw, in the model's order, and the fitted ones that are read."""
        wanted, reused = set(self._target.parents), []
        new: list[Site] = []
        for name in reversed(self.program.latents):
            if name not in wanted:
                continue
            if self._fitted_shapes.get(name) == self.program.sites[name].shape:
                reused.append(name)
                continue
            fitted = varying[name].bindings.values() if name in varying else ()
            site = self._rebuilt(name, list(fitted))
            is_shared = all(b.member.value.size == 1 or b.argument.slot.trailing for b in fitted)
            event = site.traced.shape[len(site.traced.elements) :]
            old = self._fitted_shapes.get(name, event)
            if name in site.parents or not is_shared or old[len(old) - len(event) :] != event:
                raise InputError(
                    f"The new inputs change the shape of {name}, whose new entries lpi cannot "
                    "draw: they must be independent, with constants that all entries share."
                )
            new.insert(0, site)
            wanted |= set(site.parents)
            reused += [name] if self._is_fitted(site).any() else []
        return new, reused

    def _is_fitted(self, site: Site) -> np.ndarray:
        """Which elements of a latent the fit already knows."""
        old, new = self._fitted_shapes.get(site.name), site.traced.shape
        known = np.zeros(site.traced.elements, bool)
        if old is not None and len(old) == len(new):
            kept = all(a <= b or (a, b) in self._coded_sizes for a, b in zip(old, new, strict=True))
            known[tuple(map(slice, old[: known.ndim]))] = kept
        return known

    def _new_part(self, site: Site) -> str:
        known = self._is_fitted(site)
        return f"{np.sum(~known):,} new entries of {site.name}" if known.any() else site.name

    def _complete(self, row: tuple[PRNGKey, Values]) -> Values:
        draw = dict(row[1])
        for site, key in zip(self._new, jax.random.split(row[0], len(self._new)), strict=True):
            value = repaired(site.distribution({}, draw)).sample(key)
            if self._is_fitted(site).any():
                shared = tuple(map(slice, map(min, value.shape, draw[site.name].shape)))
                value = value.at[shared].set(draw[site.name][shared])
            draw[site.name] = value
        return draw


def _coded_sizes(fitted: Model, new: Model) -> set[tuple[int, int]]:
    """The numbers of groups, before and after, that arrays of codes imply by their largest.

    If that alone has cut a latent short, the codes still mean the fitted groups.
    """
    before, after = fitted.arguments(), new.arguments()
    pairs = [
        (np.asarray(before[name]), np.asarray(value))
        for name, value in after.items()
        if all(isinstance(x, int) or hasattr(x, "dtype") for x in (before.get(name), value))
    ]
    pairs = [(a, b) for a, b in pairs if a.dtype.kind in "iu" and b.dtype.kind in "iu" and b.size]
    stated = {(int(a), int(b)) for a, b in pairs if a.ndim == b.ndim == 0}
    return {(int(a.max()) + 1, int(b.max()) + 1) for a, b in pairs if a.ndim and a.size} - stated


def _at_new_inputs(fitted: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
    """Arguments that are not given again keep their values, except the observed data."""
    try:
        inspect.signature(fitted.model.function).bind_partial(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"predictive_args and predictive_kwargs do not fit: {error}.") from None
    fitted.require_unchanged()
    given = fitted.model.arguments()
    changes = dict(zip(given, args, strict=False)) | dict(kwargs)
    observed = [
        fitted.constants[name, "value"]
        for name, site in fitted.sites.items()
        if site.kind == "observed" and (name, "value") in fitted.constants
    ]
    for name, value in given.items():
        is_array = hasattr(value, "shape") or isinstance(value, list)
        if name not in changes and is_array and any(np.array_equal(value, y) for y in observed):
            changes[name] = None
    model = fitted.model.with_arguments(changes)
    try:
        return Program(model, fitted.arguments)
    except (*REBUILD_ERRORS, LookupError) as error:
        raise InputError(
            f"The model fails on the new inputs ({error!r}). Give every per-observation argument "
            "its new value, and the observed data None."
        ) from error
