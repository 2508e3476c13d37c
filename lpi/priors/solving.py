"""Run a prior's solver: at once in float64 when its inputs are known, or inside a trace."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lpi.runtime.compiling import compiled


def solve(solver: Callable[..., Any], settings: tuple[Any, ...], *inputs: Any) -> Any:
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
def _jitted(solver: Callable[..., Any], settings: tuple[Any, ...]) -> tuple[Any, Any]:
    traced = jax.jit(partial(solver, *settings))
    return traced, compiled(traced)


def _captures_tracers(thing: Any, seen: set[int]) -> bool:
    if id(thing) in seen:
        return False
    seen.add(id(thing))
    held = [cell.cell_contents for cell in getattr(thing, "__closure__", None) or ()]
    held += (
        [getattr(thing, name, None) for name in ("__defaults__", "func", "args", "keywords")]
        if callable(thing)
        else []
    )
    held = jax.tree.leaves(held if callable(thing) else thing)
    return any(is_traced(x) or (callable(x) and _captures_tracers(x, seen)) for x in held)


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def as_floats(value: Any) -> Any:
    return jnp.asarray(value, float) if is_traced(value) else np.asarray(value, np.float64)
