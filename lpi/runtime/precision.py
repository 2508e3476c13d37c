"""Run JAX in float64 without touching the user's settings."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from lpi.arrays import Array, PyTree
from lpi.runtime import patches

_Answer = TypeVar("_Answer")
_Tree = TypeVar("_Tree")


@contextmanager
def precision(x64: bool, validate: bool = False) -> Iterator[None]:
    """NumPyro's validation gives an off-support value a zero score, so it is turned off.

    `validate` leaves it as the user has it, for running their model as their sampler did.
    """
    # lpi expects and handles NaN and infinity, as at a point that is not valid.
    with (
        jax.enable_x64(x64),
        jax.default_matmul_precision("highest"),  # a GPU would round float32 products to TF32
        jax.debug_nans(False),
        jax.debug_infs(False),
        patches.inside(construct=None if validate else patches.unchecked),
    ):
        yield


def float64() -> AbstractContextManager[None]:
    return precision(True)


def inspect_traced(function: Callable[..., _Answer], *arguments: PyTree) -> _Answer:
    """What `function` says of abstract arguments: types and shapes, with nothing compiled."""
    found = []
    with float64():
        jax.eval_shape(lambda *traced: found.append(function(*traced)), *arguments)
    return found[0]


def widen(value: ArrayLike) -> Array:
    """A floating array as float64; any other as it is."""
    if not isinstance(value, jax.core.Tracer):
        value = np.asarray(value)
    return value.astype(np.float64) if np.issubdtype(value.dtype, np.floating) else value


def namespace(*arrays: object) -> ModuleType:
    """NumPy for host arrays, so that small work compiles nothing, and `jax.numpy` otherwise."""
    return jax.numpy if any(isinstance(array, jax.Array) for array in arrays) else np


def settled(tree: _Tree) -> _Tree:
    """Computed once. XLA would otherwise fuse it into each of its uses, and repeat the work."""
    leaves = jax.tree.leaves(tree)
    return tree if namespace(*leaves) is np else jax.lax.optimization_barrier(tree)
