"""The user's model, traced once into a function from latents to each site's numbers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.distributions.constraints import Constraint
from numpyro.primitives import Messenger

from lpi.arrays import Array, Values
from lpi.distributions.validation import bounds_enforced
from lpi.errors import InputError
from lpi.models.model import Model
from lpi.models.traced_sites import Part, TracedSite, read_site
from lpi.runtime import patches
from lpi.runtime.float64_replay import replay_in_float64
from lpi.runtime.jaxprs import equations
from lpi.runtime.precision import precision, widen

Key = tuple[str, Part]  # a site, and a part of it
Shapes = dict[str, jax.ShapeDtypeStruct]
_NONE: Mapping[str, Array] = MappingProxyType({})


class Program:
    """Its inputs are the latents and the named model `arguments`; its outputs have `Key`s.

    It runs in the model's own precision and hands out float64. `centred` shows each site's own
    prior, in place of what a `reparam` handler makes of it.
    """

    def __init__(self, model: Model, arguments: Values | None = None, centred: bool = True) -> None:
        self.model, self.arguments, self.centred = model, arguments or {}, centred
        self.has_reparam = False
        self._pruned: dict[tuple[Key, ...], tuple[Jaxpr, list[bool]]] = {}
        self.latents: Shapes = {}
        # The whole shape of a latent inside `scan` shows only after a first run.
        if not self._trace():
            self._trace()

    @cached_property
    def as_sampled(self) -> "Program":
        """With the latents that a sampler sees."""
        return Program(self.model, self.arguments, centred=False) if self.has_reparam else self

    def has(self, key: Key) -> bool:
        return key in self.constants or key in self._positions

    def needs(self, keys: Sequence[Key]) -> list[str]:
        """The latents and arguments that these outputs depend on."""
        _, used = self._prune(keys)
        return [name for (name, _), is_used in zip(self.inputs, used, strict=True) if is_used]

    def evaluate(
        self,
        keys: Sequence[Key],
        latents: Values,
        values: Mapping[str, Array] = _NONE,
        interpreter: Callable[..., list[Array]] = jax.core.eval_jaxpr,
    ) -> list[Array]:
        """The outputs at one draw. `values` may hold other values for the arguments."""
        traced = sorted(set(keys) - set(self.constants), key=self._positions.__getitem__)
        if not traced:
            return [self.constants[key] for key in keys]
        jaxpr, wanted = self._prune(traced)[0], self._wanted(traced)

        def run(moved: Values) -> list[Array]:
            given = latents | self.arguments | moved
            inputs = [jnp.asarray(given[name]).astype(shape.dtype) for name, shape in wanted]
            return [widen(x) for x in interpreter(jaxpr, self.consts, *inputs)]

        moved: Values = {
            n: jnp.asarray(values[n]) for n, _ in wanted if n in self.arguments and n in values
        }
        outputs = _with_float64_derivative(run, moved) if moved else run({})
        found = dict(zip(traced, outputs, strict=True))
        return [found[key] if key in found else self.constants[key] for key in keys]

    def support(self, name: str, latents: Values) -> Constraint:
        site = self.sites[name]
        assert site.support_from is not None
        return site.support_from(self.evaluate([(name, p) for p in site.support_parts], latents))

    def log_density(
        self, sites: Collection[str], latents: Values, values: Mapping[str, Array] = _NONE
    ) -> Array:
        """The sum over these sites, with a derivative in the latents.

        That is taken in the model's own precision, as its sampler took it. In another, a rule for
        a derivative can meet types that it was not written for.
        """
        keys: list[Key] = [(name, "log_prob") for name in sites]
        fixed = sum(self.constants.get(key, 0.0) for key in keys)
        jaxpr, wanted = self._prune(keys)[0], dict(self._wanted(keys))
        moving = [n for n, x in wanted.items() if n in self.latents and x.dtype.kind == "f"]

        def total(free: Values, inputs: Values) -> tuple[Array, Array]:
            given = inputs | free
            terms = jax.core.eval_jaxpr(jaxpr, self.consts, *(given[name] for name in wanted))
            value = sum(terms, jnp.zeros(()))
            return value, value

        example = {name: wanted[name] for name in moving}, wanted
        with precision(self.model.x64):
            try:
                traced = jax.jit(jax.grad(total, has_aux=True)).trace(*example)
            except ValueError:  # a `while_loop` has no reverse mode
                traced = jax.jit(jax.jacfwd(total, has_aux=True)).trace(*example)
        given = latents | self.arguments | {n: values[n] for n in self.arguments if n in values}
        still = jax.lax.stop_gradient({name: jnp.asarray(given[name]) for name in wanted})
        inputs = {name: still[name].astype(shape.dtype) for name, shape in wanted.items()}
        flat = jax.tree.leaves(({name: inputs[name] for name in moving}, inputs))
        # JAX 0.12 cannot lower the float32 `sinpi` of a Python number where float64 is on.
        has_sinpi = any(e.primitive.name == "sinpi" for e, _ in equations(traced.jaxpr.jaxpr))
        interpreter = replay_in_float64 if has_sinpi else jax.core.eval_jaxpr
        *slopes, value = interpreter(traced.jaxpr.jaxpr, traced.jaxpr.consts, *flat)
        pairs = zip(sorted(moving), slopes, strict=True)
        change = sum(jnp.sum(widen(slope) * (given[name] - still[name])) for name, slope in pairs)
        return fixed + widen(value) + change

    def require_unchanged(self) -> None:
        """Before the model is run again: it must still give this program."""
        now = Program(self.model, self.arguments, self.centred)
        if now.keys != self.keys or now.fingerprint(now.parts) != self.fingerprint(self.parts):
            keys = [key for key in self.parts if key[1] == "log_prob" and now.has(key)]
            sites = [key[0] for key in keys if now.fingerprint([key]) != self.fingerprint([key])]
            raise InputError(
                f"The model has changed since it was fitted{f', at {sites[0]}' if sites else ''}. "
                "It reads a global, a loop variable or an array that has another value now. "
                "Restore that value, or pass it as an argument."
            )

    @property
    def parts(self) -> list[Key]:
        return [*self.constants, *self.keys]

    def fingerprint(self, keys: Sequence[Key]) -> list[object]:
        """Equal for two programs if they compute these outputs alike, from the same numbers."""
        jaxpr = self._prune(keys)[0]
        held = dict(zip(self.jaxpr.constvars, self.consts, strict=True))
        held |= {
            variable: self.arguments[name]
            for variable, name in zip(jaxpr.invars, self.needs(keys), strict=True)
            if name in self.arguments
        }
        found: list[object] = [_bits(self.constants[key]) for key in keys if key in self.constants]
        for equation, _ in equations(jaxpr):
            numbers = (x.val if isinstance(x, Literal) else held.get(x) for x in equation.invars)
            settings = [value for value in equation.params.values() if _is_plain(value)]
            found += [equation.primitive.name, *map(_bits, numbers), settings]
        made = [*jaxpr.invars, *(x for equation in jaxpr.eqns for x in equation.outvars)]
        place = {id(variable): index for index, variable in enumerate(made)}
        found += [place.get(id(x)) for equation in jaxpr.eqns for x in equation.invars]
        found += [place.get(id(x)) for x in jaxpr.outvars]
        return [*found, [name for name in self.needs(keys) if name in self.latents]]

    def _wanted(self, keys: Sequence[Key]) -> list[tuple[str, jax.ShapeDtypeStruct]]:
        used = self._prune(keys)[1]
        return [pair for pair, is_used in zip(self.inputs, used, strict=True) if is_used]

    def _prune(self, keys: Sequence[Key]) -> tuple[Jaxpr, list[bool]]:
        traced = tuple(key for key in keys if key not in self.constants)
        if traced not in self._pruned:
            wanted = set(traced)
            self._pruned[traced] = dce_jaxpr(self.jaxpr, [key in wanted for key in self.keys])
        return self._pruned[traced]

    def _trace(self) -> bool:
        """Each latent starts as a marked value, and the marks then become the inputs.

        So no run is needed to learn their shapes. Says whether every latent kept its mark.
        """
        known, marks = dict(self.latents), {}
        is_whole = True

        def run(token: Array, arguments: Values) -> list[Array]:
            nonlocal is_whole

            def mark(shape: tuple[int, ...], dtype: np.dtype | type) -> Array:
                return jax.lax.optimization_barrier(jnp.broadcast_to(token, shape).astype(dtype))

            def value_of(site: patches.Message) -> Array | None:
                name, is_free = site["name"], site["type"] == "sample" and site["value"] is None
                if is_free and name not in known:
                    shape = site["fn"].shape(site["kwargs"]["sample_shape"])
                    marks[name] = mark(shape, int if site["fn"].support.is_discrete else float)
                return marks[name] if is_free else None

            marks.update({name: mark(shape.shape, shape.dtype) for name, shape in known.items()})
            function = handlers.seed(self.model.with_arguments(arguments), 0)
            trace = handlers.trace(
                handlers.substitute(function, substitute_fn=value_of)
            ).get_trace()
            latent = {
                n: s for n, s in trace.items() if s["type"] == "sample" and not s["is_observed"]
            }
            self.latents = {
                name: jax.ShapeDtypeStruct(jnp.shape(site["value"]), jnp.result_type(site["value"]))
                for name, site in latent.items()
            }
            is_whole = bool(known) or all(s["value"] is marks.get(n) for n, s in latent.items())
            if not is_whole:
                return []
            for name in set(latent) - set(marks):  # a handler has fixed its value
                marks[name] = mark(self.latents[name].shape, self.latents[name].dtype)
            return [*(marks[name] for name in latent), *self._read(trace)]

        kind = np.float64 if self.model.x64 else np.float32
        shapes = {
            n: jax.ShapeDtypeStruct(self.arguments[n].shape, kind) for n in sorted(self.arguments)
        }
        with precision(self.model.x64), bounds_enforced(), patches.inside(reparam=self._on_reparam):
            closed = jax.make_jaxpr(run)(jax.ShapeDtypeStruct((), kind), shapes)
        if is_whole:
            self.inputs = [*self.latents.items(), *shapes.items()]
            self.jaxpr = _with_marks_as_inputs(closed.jaxpr, len(self.latents))
            self.consts = [x if isinstance(x, jax.Array) else np.array(x) for x in closed.consts]
        return is_whole

    def _on_reparam(self, handler: Messenger, message: patches.Message) -> None:
        self.has_reparam = True
        if not self.centred:
            handler.process_message(message)

    def _read(self, trace: Mapping[str, patches.Message]) -> list[Array]:
        """The traced numbers, in the order of `keys`. The others go into `constants`."""
        self.sites: dict[str, TracedSite] = {}
        self.constants: dict[Key, Array] = {}
        outputs: dict[Key, Array] = {}
        subsampled = {n for n, s in trace.items() if s["type"] == "plate" and _is_subsampled(s)}
        for name, site in trace.items():
            is_array = site["type"] == "deterministic" and hasattr(site["value"], "shape")
            if site["type"] != "sample" and not is_array:
                continue
            traced, parts = read_site(site)
            in_subsample = any(frame.name in subsampled for frame in site["cond_indep_stack"])
            self.sites[name] = replace(traced, subsampled=in_subsample)
            for part, value in parts.items():
                if isinstance(value, jax.core.Tracer):
                    outputs[name, part] = value
                else:
                    self.constants[name, part] = np.array(widen(value))
        self.keys = list(outputs)
        self._positions = {key: index for index, key in enumerate(outputs)}
        return list(outputs.values())


def _with_marks_as_inputs(jaxpr: Jaxpr, count: int) -> Jaxpr:
    """The marks are its first outputs, and its first input is the token that made them."""
    marks = list(jaxpr.outvars[:count])
    made = set(marks)
    cut = jaxpr.replace(
        invars=[jaxpr.invars[0], *marks, *jaxpr.invars[1:]],
        eqns=[equation for equation in jaxpr.eqns if made.isdisjoint(equation.outvars)],
        outvars=jaxpr.outvars[count:],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    kept = [False] + [True] * (len(cut.invars) - 1)
    return dce_jaxpr(cut, [True] * len(cut.outvars), instantiate=kept)[0]


def _bits(value: Array | None) -> bytes:
    is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return b"" if is_key or value is None else np.asarray(value).tobytes()


def _is_plain(setting: object) -> bool:
    """Such as an axis or a slice's ends. A function or a nested program is new at each trace."""
    if isinstance(setting, tuple):
        return all(map(_is_plain, setting))
    return isinstance(setting, int)


def _is_subsampled(plate: patches.Message) -> bool:
    size, subsample_size = plate["args"]
    return subsample_size is not None and subsample_size != size


def _with_float64_derivative(run: Callable[[Values], list[Array]], moved: Values) -> list[Array]:
    """Rounded once, as a Jacobian. Rounding each product instead would spoil the rank test."""
    still = jax.lax.stop_gradient(moved)
    outputs = run(still)
    floats = [i for i, x in enumerate(outputs) if jnp.issubdtype(x.dtype, jnp.floating)]
    jacobians = jax.jacfwd(lambda values: [run(values)[i] for i in floats])(still)
    for i, jacobian in zip(floats, jacobians, strict=True):
        for name, value in moved.items():
            outputs[i] += jnp.tensordot(jacobian[name], value - still[name], value.ndim)
    return outputs
