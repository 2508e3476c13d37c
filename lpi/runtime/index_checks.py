"""Find an index that is out of range. JAX would silently read the last entry in its place."""

from collections.abc import Callable

import jax

from lpi.arrays import PyTree
from lpi.runtime.compiling import compiled
from lpi.runtime.jaxprs import equations
from lpi.runtime.precision import float64


def index_out_of_range(function: Callable[..., PyTree], *arguments: PyTree) -> str:
    """What is wrong with the first such index at these arguments; empty if there is none."""
    with float64():
        jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    if not any(eq.primitive.name in ("gather", "dynamic_slice") for eq, _ in equations(jaxpr)):
        return ""
    from jax.experimental import checkify

    checked = checkify.checkify(function, checkify.index_checks)
    error = compiled(lambda *given: checked(*given)[0])(*arguments)
    message = error.get() or ""
    return message.rpartition(": ")[2].strip(" .")
