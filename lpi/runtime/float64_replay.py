"""Run a float32 program in float64.

The log-likelihood of a large count is a small difference of large terms. In float32, rounding
makes it vary more from draw to draw than the posterior does.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params

from lpi.arrays import Array
from lpi.runtime.precision import widen

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_ARITHMETIC = {
    value.name
    for module in (jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, Primitive)
} - {"bitcast_convert_type", "nextafter", "reduce_precision"}


def replay_in_float64(jaxpr: Jaxpr, constants: Sequence[Array], *inputs: Array) -> list[Array]:
    """As `eval_jaxpr`, for values and not derivatives. Loops and callbacks keep their precision."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Var | Literal, wide: bool = True) -> Array:
        value = atom.val if isinstance(atom, Literal) else known[atom]
        if not jnp.issubdtype(_dtype(atom), jnp.floating):
            return value
        return widen(value) if wide else jnp.asarray(value, _dtype(atom))

    for equation in jaxpr.eqns:
        primitive, options = equation.primitive, equation.params
        if primitive.name in _CALLS:
            inner = options["call_jaxpr" if "call_jaxpr" in options else "jaxpr"]
            body, its_constants = getattr(inner, "jaxpr", inner), getattr(inner, "consts", ())
            outputs = replay_in_float64(body, its_constants, *map(read, equation.invars))
        else:
            wide = _is_real_arithmetic(equation)
            options = {name: _widened(x) if wide else x for name, x in options.items()}
            outputs = primitive.bind(*(read(atom, wide) for atom in equation.invars), **options)
            outputs = outputs if primitive.multiple_results else [outputs]
        known |= zip(equation.outvars, outputs, strict=True)
    return list(map(read, jaxpr.outvars))


def _is_real_arithmetic(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in _ARITHMETIC or list(jaxprs_in_params(equation.params)):
        return False
    atoms = *equation.invars, *equation.outvars
    return not any(jnp.issubdtype(_dtype(atom), jnp.complexfloating) for atom in atoms)


def _dtype(atom: Var | Literal) -> np.dtype:
    return atom.aval.dtype  # type: ignore[attr-defined]  # JAX declares only the base class


def _widened(option: object) -> object:
    is_float = isinstance(option, np.dtype) and jnp.issubdtype(option, jnp.floating)
    return np.dtype(float) if is_float else option
