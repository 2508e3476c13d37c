"""Run a float32 program in float64.

The log-likelihood of a large count is a small difference of large terms. In float32, rounding
makes it vary more from draw to draw than the posterior does.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive, jaxprs_in_params

from lpi.runtime.precision import widen

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_ARITHMETIC = {
    value.name
    for module in (jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, Primitive)
} - {"bitcast_convert_type", "nextafter", "reduce_precision"}


def replay_in_float64(jaxpr: Any, constants: Sequence[Any], *inputs: Any) -> list[Any]:
    """As `eval_jaxpr`, for values and not derivatives. Loops and callbacks keep their precision."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any, wide: bool = True) -> Any:
        value = atom.val if isinstance(atom, Literal) else known[atom]
        if not jnp.issubdtype(atom.aval.dtype, jnp.floating):
            return value
        return widen(value) if wide else jnp.asarray(value, atom.aval.dtype)

    for equation in jaxpr.eqns:
        primitive, options = equation.primitive, equation.params
        if primitive.name in _CALLS:
            inner = options["call_jaxpr" if "call_jaxpr" in options else "jaxpr"]
            parts = getattr(inner, "jaxpr", inner), getattr(inner, "consts", ())
            outputs = replay_in_float64(*parts, *map(read, equation.invars))
        else:
            wide = _is_real_arithmetic(equation)
            options = {name: _widened(x) if wide else x for name, x in options.items()}
            outputs = primitive.bind(*(read(atom, wide) for atom in equation.invars), **options)
            outputs = outputs if primitive.multiple_results else [outputs]
        known |= zip(equation.outvars, outputs, strict=True)
    return list(map(read, jaxpr.outvars))


def _is_real_arithmetic(equation: Any) -> bool:
    if equation.primitive.name not in _ARITHMETIC or list(jaxprs_in_params(equation.params)):
        return False
    atoms = *equation.invars, *equation.outvars
    return not any(jnp.issubdtype(atom.aval.dtype, jnp.complexfloating) for atom in atoms)


def _widened(option: Any) -> Any:
    is_float = isinstance(option, np.dtype) and jnp.issubdtype(option, jnp.floating)
    return np.dtype(float) if is_float else option
