"""How each latent reaches the rest of a model, read off its jaxpr.

This finds hand-written non-centring. The `z` of `mu + tau * z`, or of `L @ z`, is multiplied by a
latent scale before anything else is done to it, on every path. The `z` of `2.5 * z` is not.
"""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params


class Use(enum.Enum):
    BARE = "only moved about"
    STRETCHED = "times a number"
    HOMOGENEOUS = "scaling it would scale the result"
    SCALED = "times a latent scale"
    RECENTRED = "stretched, then added to a latent location"
    OTHER = "anything else"


_OPEN = (Use.BARE, Use.STRETCHED, Use.HOMOGENEOUS)


class Scale(NamedTuple):
    # How many distinct numbers the factor holds. One with more than `z` has, such as
    # exp(-rate * time), is a covariate of `z` and not its scale.
    extent: int
    is_matrix: bool = False


class Flow(NamedTuple):
    uses: Mapping[str, Use] = {}
    scale: Scale | None = None  # set where the value has a latent scale as a factor
    is_zero: bool = False
    is_uniform: bool = False  # a constant with one distinct value


class Latent(NamedTuple):
    size: int
    scale: Scale | None


_MOVES = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "copy_p"),
    *("dynamic_slice", "dynamic_update_slice", "expand_dims", "gather", "pad", "reshape", "rev"),
    *("scatter", "select_n", "slice", "split", "squeeze", "stack", "tile", "transpose", "unstack"),
}
_PRODUCTS = {"conv_general_dilated", "div", "dot_general", "mul", "triangular_solve"}
_SUMS = {"add", "add_any", "scatter-add", "sub"}
_HOMOGENEOUS = {"cumsum", "fft", "imag", "integer_pow", "neg", "pow", "real", "reduce_sum"}
_HOMOGENEOUS_POSITIVE = {"abs", "rsqrt", "sqrt", "square"}


class Dataflow:
    def __init__(self, latents: Mapping[str, Latent]) -> None:
        self.latents = latents

    def outputs(self, jaxpr: Jaxpr, names: Sequence[str]) -> list[Flow]:
        """The flow into each output of a jaxpr whose inputs have these names."""
        inputs = [
            Flow({name: Use.BARE}, self.latents[name].scale) if name in self.latents else Flow()
            for name in names
        ]
        return self._jaxpr(jaxpr, inputs, 1)

    def _jaxpr(self, jaxpr: Jaxpr, inputs: Sequence[Flow], trips: int) -> list[Flow]:
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Var | Literal) -> Flow:
            if isinstance(atom, Literal):
                return Flow(is_zero=not np.any(atom.val), is_uniform=_size(atom) == 1)
            return known.get(atom, Flow(is_uniform=_size(atom) == 1))

        for equation in jaxpr.eqns:
            flows = self._equation(equation, list(map(read, equation.invars)), trips)
            known.update(zip(equation.outvars, flows, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: JaxprEqn, inputs: list[Flow], trips: int) -> list[Flow]:
        name, count = equation.primitive.name, len(equation.outvars)
        inner = list(jaxprs_in_params(equation.params))
        if equation.params.get("name") == "softplus":
            name, inner = "exp", []
        if name == "cond":
            branches = [self._jaxpr(branch, inputs[1:], trips) for branch in inner]
            choice = _selector(inputs[:1])
            return [_merge([*flows, choice]) for flows in zip(*branches, strict=True)]
        is_call = len(inner) == 1 and len(inner[0].invars) == len(inputs)
        if is_call and len(inner[0].outvars) == count:
            if name == "scan":
                return self._scan(equation, inner[0], inputs, trips)
            return self._jaxpr(inner[0], inputs, trips)
        return [self._primitive(name, equation, inputs, trips)] * count

    def _primitive(self, name: str, equation: JaxprEqn, inputs: list[Flow], trips: int) -> Flow:
        is_data = [np.issubdtype(_dtype(atom), np.inexact) for atom in equation.invars]
        data = [flow for flow, kept in zip(inputs, is_data, strict=True) if kept]
        indices = _selector([flow for flow, kept in zip(inputs, is_data, strict=True) if not kept])
        if name in _MOVES and data:
            return _merge([*data, indices])
        if name in _PRODUCTS and len(data) == 2:
            return self._product(data[0], data[1], elementwise=name in ("mul", "div"))
        if name in _SUMS and len(data) == 2:
            return _merge([self._sum(*data), indices])
        if not any(flow.uses for flow in inputs):
            return Flow(is_uniform=bool(inputs) and all(flow.is_uniform for flow in inputs))
        own = Scale(_size(equation.outvars[0]) * trips)
        if name in _HOMOGENEOUS | _HOMOGENEOUS_POSITIVE and not any(f.uses for f in inputs[1:]):
            uses = {
                n: Use.HOMOGENEOUS if use in _OPEN else use for n, use in inputs[0].uses.items()
            }
            is_positive = name in _HOMOGENEOUS_POSITIVE
            return Flow(uses, inputs[0].scale or (own if is_positive else None))
        is_exponential = name in ("exp", "exp2") or (name == "pow" and not inputs[0].uses)
        if name == "cholesky":
            return _spoil(inputs)._replace(scale=Scale(1, is_matrix=True))
        return _spoil(inputs)._replace(scale=own if is_exponential else None)

    def _product(self, first: Flow, second: Flow, elementwise: bool) -> Flow:
        def after(name: str, use: Use, factor: Flow) -> Use:
            if use not in _OPEN:
                return use
            if self._scales(factor.scale, self.latents[name]) and name not in factor.uses:
                return Use.SCALED
            stretches = elementwise and factor.is_uniform and use is not Use.HOMOGENEOUS
            return Use.STRETCHED if stretches else Use.HOMOGENEOUS

        sides = [
            {name: after(name, use, other) for name, use in own.uses.items()}
            for own, other in ((first, second), (second, first))
        ]
        scales = [flow.scale for flow in (first, second) if flow.scale]
        scale = None
        if scales:
            scale = Scale(min(s.extent for s in scales), all(s.is_matrix for s in scales))
        is_uniform = elementwise and first.is_uniform and second.is_uniform
        return Flow(_join(sides), scale, first.is_zero or second.is_zero, is_uniform)

    @staticmethod
    def _scales(factor: Scale | None, latent: Latent) -> bool:
        if factor is None:
            return False
        if latent.scale is None:
            return factor.extent <= latent.size
        # Of two scales, such as a horseshoe's, the more numerous one is the standardised one.
        return not factor.is_matrix and factor.extent < latent.size

    def _sum(self, first: Flow, second: Flow) -> Flow:
        def after(name: str, use: Use, other: Flow) -> Use:
            if use not in _OPEN or other.is_zero:
                return use
            if name in other.uses:
                return Use.HOMOGENEOUS
            is_location = any(
                its is Use.BARE and self.latents[location].size < self.latents[name].size
                for location, its in other.uses.items()
            )
            return Use.RECENTRED if use is Use.STRETCHED and is_location else Use.OTHER

        sides = [
            {name: after(name, use, other) for name, use in own.uses.items()}
            for own, other in ((first, second), (second, first))
        ]
        varying = [flow for flow in (first, second) if not flow.is_uniform]
        is_zero = first.is_zero and second.is_zero
        return Flow(_join(sides), _common_scale(varying), is_zero, not varying)

    def _scan(self, equation: JaxprEqn, body: Jaxpr, inputs: list[Flow], trips: int) -> list[Flow]:
        # Told apart by rank, since JAX versions name the counts differently.
        carried = _unstacked(equation.outvars, body.outvars)
        start = _unstacked(equation.invars, body.invars) - carried
        inputs = list(inputs)
        for _ in range(2 * carried + 4):
            outputs = self._jaxpr(body, inputs, trips * equation.params["length"])
            before = inputs[start : start + carried]
            after = [_merge(pair) for pair in zip(before, outputs, strict=False)]
            if after == before:
                break
            inputs[start : start + carried] = after
        return outputs


def _unstacked(outer: Sequence[Var | Literal], inner: Sequence[Var | Literal]) -> int:
    return sum(len(_shape(a)) == len(_shape(b)) for a, b in zip(outer, inner, strict=True))


def _merge(flows: Sequence[Flow]) -> Flow:
    """A value made of entries of each of these."""
    solid = [flow for flow in flows if not flow.is_zero]
    uses = _join(flow.uses for flow in flows)
    is_uniform = not uses and len(solid) <= 1 and all(flow.is_uniform for flow in flows)
    return Flow(uses, _common_scale(solid), not solid, is_uniform)


def _common_scale(flows: Sequence[Flow]) -> Scale | None:
    scales = [flow.scale for flow in flows if flow.scale]
    return max(scales) if scales and len(scales) == len(flows) else None


def _join(each: Iterable[Mapping[str, Use]]) -> dict[str, Use]:
    joined: dict[str, Use] = {}
    for uses in each:
        for name, use in uses.items():
            if joined.setdefault(name, use) is not use:
                both_open = use in _OPEN and joined[name] in _OPEN
                joined[name] = Use.HOMOGENEOUS if both_open else Use.OTHER
    return joined


def _spoil(flows: Sequence[Flow]) -> Flow:
    """After an operation of no known kind. What was already scaled stays so."""
    uses = _join(flow.uses for flow in flows)
    return Flow({name: Use.OTHER if use in _OPEN else use for name, use in uses.items()})


def _size(atom: Var | Literal) -> int:
    return math.prod(_shape(atom))


def _shape(atom: Var | Literal) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _dtype(atom: Var | Literal) -> np.dtype:
    dtype = getattr(atom.aval, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) else np.dtype(np.int32)


def _selector(flows: Sequence[Flow]) -> Flow:
    """Indices and predicates, which choose entries and add none."""
    return _spoil(flows)._replace(is_zero=True, is_uniform=True)
