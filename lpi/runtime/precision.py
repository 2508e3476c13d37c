"""Run JAX in float64 without touching the user's settings."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
from jax._src import dtypes as jax_dtypes
from numpyro.distributions.distribution import validation_enabled

from lpi.runtime.patches import patched


@contextmanager
def precision(x64: bool, validate: bool = False) -> Iterator[None]:
    """NumPyro's validation gives an off-support value a zero score, so it is turned off.

    `validate` leaves it as the user has it, for running their model as their sampler did.
    """
    checks = nullcontext() if validate else validation_enabled(False)
    with jax.enable_x64(x64), checks, _fresh_conversions():
        yield


def float64() -> AbstractContextManager[None]:
    return precision(True)


def _fresh_conversions() -> AbstractContextManager[Any]:
    """JAX caches its copy of a NumPy array by identity, whatever the precision.

    A user's array would reach lpi in the fit's float32, and lpi's float64 copy would then break
    the user's next fit. A view is a new identity. JAX has no public switch for this.
    """
    convert = getattr(jax_dtypes, "canonicalize_value", None)
    if convert is None or hasattr(convert, "__wrapped__"):
        return nullcontext()

    def fresh(value: Any) -> Any:
        return convert(value.view() if type(value) is np.ndarray else value)

    fresh.__wrapped__ = convert  # type: ignore[attr-defined]
    return patched(jax_dtypes, "canonicalize_value", fresh)


def inspect_traced(function: Callable[..., Any], *arguments: Any) -> Any:
    """What `function` says of abstract arguments: types and shapes, with nothing compiled."""
    found = []
    with float64():
        jax.eval_shape(lambda *traced: found.append(function(*traced)), *arguments)
    return found[0]


def widen(value: Any) -> Any:
    """A floating array as float64; any other as it is."""
    if not isinstance(value, jax.core.Tracer):
        value = np.asarray(value)
    return value.astype(np.float64) if np.issubdtype(value.dtype, np.floating) else value


def namespace(*arrays: Any) -> Any:
    """NumPy for host arrays, so that small work compiles nothing, and `jax.numpy` otherwise."""
    return jax.numpy if any(isinstance(array, jax.Array) for array in arrays) else np


def settled(tree: Any) -> Any:
    """Computed once. XLA would otherwise fuse it into each of its uses, and repeat the work."""
    leaves = jax.tree.leaves(tree)
    return tree if namespace(*leaves) is np else jax.lax.optimization_barrier(tree)
