"""Run a prior's solver: at once in float64 when its inputs are known, or inside a trace."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from lpi.arrays import Array, PyTree
from lpi.runtime.compiling import compiled


def solve(solver: Callable[..., PyTree], settings: tuple[object, ...], *inputs: PyTree) -> PyTree:
    """`solver(*settings, *inputs)`; as NumPy arrays unless a traced value takes part.

    A model that builds its prior from constants then pays for it once, not at every step.
    """
    if _captures_tracers(settings, set()):
        return solver(*settings, *inputs)
    traced, at_once = _jitted(solver, settings)
    if is_traced(inputs):
        return traced(*inputs)
    with jax.core.eval_context():
        return at_once(*inputs)


@lru_cache(maxsize=64)
def _jitted(
    solver: Callable[..., PyTree], settings: tuple[object, ...]
) -> tuple[Callable[..., PyTree], Callable[..., PyTree]]:
    traced = jax.jit(partial(solver, *settings))
    return traced, compiled(traced)


def _captures_tracers(thing: object, seen: set[int]) -> bool:
    if id(thing) in seen:
        return False
    seen.add(id(thing))
    if callable(thing):
        held = [cell.cell_contents for cell in getattr(thing, "__closure__", None) or ()]
        held += [
            getattr(thing, name, None) for name in ("__defaults__", "func", "args", "keywords")
        ]
        leaves = jax.tree.leaves(held)
    else:
        leaves = jax.tree.leaves(thing)
    return any(is_traced(x) or (callable(x) and _captures_tracers(x, seen)) for x in leaves)


def is_traced(value: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def as_floats(value: ArrayLike | Sequence[ArrayLike]) -> Array:
    return jnp.asarray(value, float) if is_traced(value) else np.asarray(value, np.float64)
