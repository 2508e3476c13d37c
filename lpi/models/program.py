"""The user's model, traced once into a function from latents to each site's numbers."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers

from lpi.arrays import Values
from lpi.distributions.recipe import Recipe, Unreadable, describe
from lpi.distributions.structure import element_constraint, is_built_in, peel
from lpi.distributions.validation import bounds_enforced
from lpi.errors import InputError
from lpi.models.fit import Model
from lpi.runtime import patches
from lpi.runtime.precision import precision, widen

# (site, a slot's number or "value", "mask", "scale", "log_prob", "pointwise" or "mismatch")
Key = tuple[str, int | str]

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

    @property
    def elements(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - self.event_dim]


def reparam_replaced(process: Callable[[Any, Any], None]) -> AbstractContextManager[Any]:
    """A `reparam` handler hides a site's own prior from every handler outside it."""
    return patches.inside(reparam=process)


@contextmanager
def _tracing(model: Model, centred: bool) -> Iterator[None]:
    undo = reparam_replaced(lambda handler, message: None) if centred else nullcontext()
    with precision(model.x64), bounds_enforced(), undo:
        yield


def _run(model: Model, **substitution: Any) -> dict[str, Any]:
    function = handlers.substitute(handlers.seed(model.function, 0), **substitution)
    return handlers.trace(function).get_trace(*model.args, **model.kwargs)


def survey(model: Model, centred: bool = True) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape and type of each latent site, in the model's order. Nothing is sampled."""

    def placeholder(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        kind = int if site["fn"].support.is_discrete else float
        return jnp.ones(site["fn"].shape(site["kwargs"]["sample_shape"]), kind)

    found = {}

    def look() -> None:
        for name, site in _run(model, substitute_fn=placeholder).items():
            if site["type"] == "sample" and not site["is_observed"]:
                found[name] = jax.ShapeDtypeStruct(site["value"].shape, site["value"].dtype)

    with _tracing(model, centred):
        jax.eval_shape(look)
    return found


def model_arguments(model: Model) -> Values:
    """The model's arguments by name, defaults included."""
    bound = _bind(model)
    kinds = {name: parameter.kind for name, parameter in bound.signature.parameters.items()}
    found: Values = {}
    for name, value in bound.arguments.items():
        if kinds[name] is inspect.Parameter.VAR_KEYWORD:
            found |= value
        elif kinds[name] is not inspect.Parameter.VAR_POSITIONAL:
            found[name] = value
    return found


def with_arguments(model: Model, values: Mapping[str, Any]) -> Model:
    if not values:
        return model
    bound = _bind(model)
    bound.arguments.update({name: v for name, v in values.items() if name in bound.arguments})
    extra = {name: v for name, v in values.items() if name not in bound.arguments}
    return replace(model, args=bound.args, kwargs=bound.kwargs | extra)


def _bind(model: Model) -> inspect.BoundArguments:
    try:
        bound = inspect.signature(model.function).bind(*model.args, **model.kwargs)
    except TypeError as error:
        raise InputError(f"The model cannot be called with these arguments: {error}.") from None
    bound.apply_defaults()
    return bound


class Program:
    """Its inputs are the latents and the named model `arguments`; its outputs have `Key`s.

    It runs in the model's own precision and hands out float64.
    """

    def __init__(
        self,
        model: Model,
        latents: Mapping[str, jax.ShapeDtypeStruct],
        arguments: Values | None = None,
        centred: bool = True,
    ) -> None:
        self.model, self.latents, self.arguments = model, dict(latents), arguments or {}
        self.sites: dict[str, TracedSite] = {}
        self.constants: dict[Key, Any] = {}
        self.keys: list[Key] = []
        kind = np.float64 if model.x64 else np.float32
        self.inputs = [*self.latents.items()]
        self.inputs += [(n, jax.ShapeDtypeStruct(v.shape, kind)) for n, v in self.arguments.items()]
        self._pruned: dict[tuple[Key, ...], tuple[Any, list[bool]]] = {}
        with _tracing(model, centred):
            self.closed = jax.make_jaxpr(self._trace)(*(shape for _, shape in self.inputs))

    def has(self, key: Key) -> bool:
        return key in self.constants or key in self.keys

    def needs(self, keys: Sequence[Key]) -> list[str]:
        """The latents and arguments that these outputs depend on."""
        _, used = self._prune(tuple(key for key in keys if key not in self.constants))
        return [name for (name, _), is_used in zip(self.inputs, used, strict=True) if is_used]

    def evaluate(
        self,
        keys: Sequence[Key],
        latents: Values,
        values: Mapping[str, Any] = MappingProxyType({}),
        interpreter: Callable[..., list[Any]] = jax.core.eval_jaxpr,
    ) -> list[Any]:
        """The outputs at one draw. `values` may hold other values for the arguments."""
        traced = tuple(key for key in keys if key not in self.constants)
        jaxpr, used = self._prune(traced)
        wanted = [pair for pair, is_used in zip(self.inputs, used, strict=True) if is_used]

        def run(moved: Values) -> list[Any]:
            given = latents | self.arguments | moved
            inputs = [jnp.asarray(given[name]).astype(shape.dtype) for name, shape in wanted]
            return [widen(x) for x in interpreter(jaxpr, self.closed.consts, *inputs)]

        moved = {
            n: jnp.asarray(values[n]) for n, _ in wanted if n in self.arguments and n in values
        }
        outputs = _with_float64_derivative(run, moved) if moved else run({}) if traced else []
        order = sorted(set(traced), key=self.keys.index)
        found = self.constants | dict(zip(order, outputs, strict=True))
        return [found[key] for key in keys]

    def _prune(self, keys: tuple[Key, ...]) -> tuple[Any, list[bool]]:
        if keys not in self._pruned:
            self._pruned[keys] = dce_jaxpr(self.closed.jaxpr, [key in keys for key in self.keys])
        return self._pruned[keys]

    def _trace(self, *inputs: Any) -> list[Any]:
        latents = dict(zip(self.latents, inputs, strict=False))
        arguments = dict(zip(self.arguments, inputs[len(latents) :], strict=True))
        trace = _run(with_arguments(self.model, arguments), data=latents)
        subsampled = {n for n, s in trace.items() if s["type"] == "plate" and _is_subsampled(s)}
        outputs = []
        for name, site in trace.items():
            if site["type"] not in ("sample", "deterministic"):
                continue
            if site["type"] == "deterministic" and not hasattr(site["value"], "shape"):
                continue
            traced, parts = _read_site(site)
            in_subsample = any(frame.name in subsampled for frame in site["cond_indep_stack"])
            self.sites[name] = replace(traced, subsampled=in_subsample)
            for part, value in parts.items():
                if isinstance(value, jax.core.Tracer):
                    self.keys.append((name, part))
                    outputs.append(value)
                else:
                    self.constants[name, part] = widen(value)
        return outputs


def _is_subsampled(plate: dict[str, Any]) -> bool:
    size, subsample_size = plate["args"]
    return subsample_size is not None and subsample_size != size


def _with_float64_derivative(run: Callable[[Values], list[Any]], moved: Values) -> list[Any]:
    """Rounded once, as a Jacobian. Rounding each product instead would spoil the rank test."""
    still = jax.lax.stop_gradient(moved)
    outputs = run(still)
    floats = [i for i, x in enumerate(outputs) if jnp.issubdtype(x.dtype, jnp.floating)]
    jacobians = jax.jacfwd(lambda values: [run(values)[i] for i in floats])(still)
    for i, jacobian in zip(floats, jacobians, strict=True):
        for name, value in moved.items():
            outputs[i] += jnp.tensordot(jacobian[name], value - still[name], value.ndim)
    return outputs


def _read_site(site: dict[str, Any]) -> tuple[TracedSite, dict[int | str, Any]]:
    name, value = site["name"], site["value"]
    parts: dict[int | str, Any] = {"value": value}
    if site["type"] == "deterministic":
        return TracedSite(name, "deterministic", jnp.shape(value)), parts
    core, elements, mask = peel(site["fn"])
    kind = "observed" if site["is_observed"] else "latent"
    kind = "factor" if isinstance(core, dist.Unit) else kind
    parts["log_prob"] = site["fn"].log_prob(value)
    if kind != "latent":
        each = core.mask(mask).log_prob(value)
        parts["pointwise"] = jnp.broadcast_to(each, jnp.broadcast_shapes(each.shape, elements))
    if mask is not True:
        parts["mask"] = mask
    if site["scale"] is not None and not (np.isscalar(site["scale"]) and site["scale"] == 1):
        # Like a mask, a scale applies to whole events, whose axes `to_event` may have hidden.
        hidden = site["fn"].event_dim - core.event_dim
        scale = site["scale"]
        parts["scale"] = scale if np.isscalar(scale) else scale.reshape(scale.shape + (1,) * hidden)
    support = element_constraint(core.support)
    shape = jnp.shape(value)
    shape = shape if kind == "latent" else jnp.broadcast_shapes(shape, site["fn"].shape())
    traced = TracedSite(name, kind, shape, type(core), core.event_dim, type(support))
    traced = replace(traced, is_scale=_is_scale(support))
    try:
        recipe, values = describe(core)
        # NumPyro's own classes are known to rebuild, unless `scan` or `cond` has restacked them.
        if kind == "latent" and (not is_built_in(core) or site.get("_control_flow_done")):
            original, again = core.log_prob(value), recipe.build(values).log_prob(value)
            gap = jnp.abs(original - again) / (1 + jnp.abs(original))
            parts["mismatch"] = jnp.max(jnp.where(jnp.isfinite(original), gap, 0), initial=0)
    except REBUILD_ERRORS as error:
        return replace(traced, unreadable=str(error).splitlines()[0]), parts
    return replace(traced, recipe=recipe), parts | dict(enumerate(values))


def _is_scale(support: Any) -> bool:
    constraints = dist.constraints
    if support is constraints.corr_cholesky or isinstance(
        support, type(constraints.lower_cholesky)
    ):
        return True
    if support.is_discrete or support is constraints.unit_interval:
        return False
    lower = getattr(support, "lower_bound", -1.0)
    return not isinstance(lower, jax.core.Tracer) and bool(np.all(np.asarray(lower) >= 0))
