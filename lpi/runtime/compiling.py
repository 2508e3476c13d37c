"""Compile a function no harder than its work repays. Most run once, on little data."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from lpi.runtime.jaxprs import work_of
from lpi.runtime.precision import float64

# JAX 0.10 compiles small CPU programs twice as fast without these. Later ones drop the option.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}

# Optimising an operation takes about as long as it saves on this many numbers.
_WORTH_OPTIMISING = 100_000


def jit(function: Callable[..., Any], optimise: bool = True, **options: Any) -> Any:
    """`jax.jit` for a top-level call."""
    chosen = _OPTIONS | ({} if optimise else _UNOPTIMISED)
    chosen = chosen if jax.default_backend() == "cpu" else {}
    return jax.jit(function, compiler_options=chosen or None, **options)


class Tiered:
    """A function that is compiled quickly at first, and optimised once its work has added up."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._tier = cache(partial(jit, function, **options))  # late, since it starts the backend
        self._work = 0.0

    def for_work(self, work: float, will_grow: bool = False) -> Any:
        """`will_grow` optimises from the start, unless the quick program is already at hand."""
        if will_grow and not self._work:
            work = np.inf
        self._work += work
        return self._tier(self._work >= _WORTH_OPTIMISING)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, jitted in float64. It returns NumPy arrays, which stay float64 outside."""
    tiers, works = Tiered(function), {}

    def call(*arguments: Any) -> Any:
        key = shapes_of(arguments)
        with float64():
            if key not in works:
                works[key] = work_of(tiers.for_work(0).trace(*arguments).jaxpr.jaxpr)
            return jax.device_get(tiers.for_work(works[key])(*arguments))

    return call


def shapes_of(tree: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(np.shape, leaves)
