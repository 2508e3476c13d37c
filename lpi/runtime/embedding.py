"""A float64 function inside the user's own JAX program, whatever that program's precision.

JAX batches, transposes and lowers a program after its trace has left lpi's float64 context, and
its rules then mix the two precisions. So the caller sees one primitive, whose rules each enter
that context again, and a derivative that is a plain Jacobian.
"""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from lpi.arrays import Array, PyTree
from lpi.runtime.precision import float64

Function = Callable[[Array], PyTree]


def embedded(function: Function) -> Function:
    """`function` of a vector, computed in float64 and returned in the vector's own type."""

    @jax.jit
    def wide(vector: Array) -> PyTree:
        return jax.tree.map(lambda x: x.astype(vector.dtype), function(vector.astype(float)))

    @jax.custom_jvp
    def call(vector: Array) -> PyTree:
        structure = jax.tree.structure(_shapes(vector, wide))
        return jax.tree.unflatten(structure, _sealed.bind(vector, function=wide))

    @cache
    def with_jacobian() -> Function:
        return embedded(jax.jacfwd(lambda vector: (function(vector),) * 2, has_aux=True))

    @call.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[PyTree, PyTree]:
        jacobian, value = with_jacobian()(primals[0])
        return value, jax.tree.map(lambda x: jnp.sum(x * tangents[0], axis=-1), jacobian)

    return call


def _shapes(vector: Array, function: Function) -> PyTree:
    with float64():
        return jax.eval_shape(function, jax.ShapeDtypeStruct(vector.shape, vector.dtype))


def _abstract(vector: Array, function: Function) -> list[jax.core.ShapedArray]:
    shapes = jax.tree.leaves(_shapes(vector, function))
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in shapes]


def _run(vector: Array, function: Function) -> list[Array]:
    with float64():
        return jax.tree.leaves(function(vector))


def _lower(context: mlir.LoweringRuleContext, vector: PyTree, function: Function) -> PyTree:
    with float64():
        return mlir.lower_fun(partial(_run, function=function))(context, vector)


def _batch(
    vectors: tuple[Array], axes: tuple[int], function: Function
) -> tuple[list[Array], list[int]]:
    found = _sealed.bind(vectors[0], function=jax.jit(jax.vmap(function, axes[0])))
    return found, [0] * len(found)


_sealed = Primitive("lpi_float64")
_sealed.multiple_results = True
_sealed.def_impl(_run)
_sealed.def_abstract_eval(_abstract)
mlir.register_lowering(_sealed, _lower)
batching.primitive_batchers[_sealed] = _batch
