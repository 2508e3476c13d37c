"""The numbers in a function's code that mark places on its argument's axis.

A spike or a window that is narrower than the gaps between nodes leaves no trace in the values.
But its place is usually written down, as in `x - 3.3` or `x > 3.37`.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from lpi.arrays import Array

_MOST = 16
_SAME_NUMBERS = {"broadcast_in_dim", "convert_element_type", "copy", "dynamic_slice", "gather"}
_SAME_NUMBERS |= {"reshape", "slice", "squeeze", "unstack"}
_SIGNS = {"add": -1, "sub": 1, "lt": 1, "le": 1, "gt": 1, "ge": 1, "eq": 1}

# A constant's value, True for the argument or a part of it, and None for anything else.
_Known = np.ndarray | bool | None


def landmarks(function: Callable[[Array], object], example: Array, largest: int = 1) -> np.ndarray:
    """What the argument is compared with or shifted by, in arrays of at most `largest` entries."""
    traced = jax.make_jaxpr(function)(example)
    constants = [_constant(value) for value in traced.consts]
    found: list[np.ndarray] = []
    _follow(traced.jaxpr, [*constants, True], found)
    places = np.concatenate([np.zeros(0), *(x.ravel() for x in found if x.size <= largest)])
    return np.array(list(dict.fromkeys(places[np.isfinite(places) & (places != 0)]))[:_MOST])


def _constant(value: object) -> _Known:
    is_number = str(getattr(value, "dtype", "float")).startswith(("float", "int"))
    return (
        np.asarray(value, float) if is_number and not isinstance(value, jax.core.Tracer) else None
    )


def _follow(jaxpr: Jaxpr, inputs: Sequence[_Known], found: list[np.ndarray]) -> list[_Known]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Var | Literal) -> _Known:
        return _constant(atom.val) if isinstance(atom, Literal) else known.get(atom)

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, [read(atom) for atom in equation.invars]
        has_argument = any(x is True for x in given)
        if name == "jit":
            (inner,) = jaxprs_in_params(equation.params)
            outputs = _follow(inner, [None] * len(inner.constvars) + given, found)
            known |= zip(equation.outvars, outputs, strict=True)
        elif name in _SAME_NUMBERS:
            known |= dict.fromkeys(equation.outvars, given[0])
        elif name == "select_n" and has_argument:
            known[equation.outvars[0]] = True
        elif name in _SIGNS and has_argument:
            found += [_SIGNS[name] * x for x in given if isinstance(x, np.ndarray)]
    return [read(atom) for atom in jaxpr.outvars]
