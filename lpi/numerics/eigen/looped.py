"""The reductions of `batched.top_pair` as loops, so that compiling does not grow with the cube.

Matrices are shaped (k, k, batch). Each step updates a whole matrix, under a mask.
"""

import jax
import jax.numpy as jnp
import numpy as np

from lpi.arrays import Array, PyTree
from lpi.numerics.eigen.dense import RANK_TOLERANCE

_TINY = 1e-300
_STAGE = 6  # steps between which the finished rows and columns are cut away


def whitened(fisher: Array, prior: Array) -> tuple[Array, Array, Array]:
    """With prior = L D Lᵀ: D^-½ L⁻¹ fisher L⁻ᵀ D^-½, the columns of L - I, and D^-½."""
    size = len(prior)
    index, floor = np.arange(size)[:, None], RANK_TOLERANCE * jnp.diagonal(prior).T

    def eliminate(pair: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], PyTree]:
        fisher, prior = pair
        pivot = jnp.where(prior[j, j] <= floor[j], np.inf, prior[j, j])
        column = jnp.where(index > j, prior[j] / pivot, 0.0)
        vectors = column, prior[j], fisher[j] - fisher[j, j] * column / 2
        column, row, half = jax.lax.optimization_barrier(vectors)
        pair = fisher - _both_ways(column, half), prior - column[:, None] * row
        return pair, (column, 1 / jnp.sqrt(pivot))

    (fisher, _), (columns, scale) = jax.lax.scan(eliminate, (fisher, prior), np.arange(size))
    return fisher * scale[:, None] * scale, columns, scale


def unwhitened(vector: Array, columns: Array, scale: Array) -> Array:
    def substitute(x: jax.Array, j: Array) -> tuple[jax.Array, None]:
        return x.at[j].add(-_dot(columns[j], x)), None

    return jax.lax.scan(
        substitute, jnp.multiply(vector, scale), np.arange(len(vector)), reverse=True
    )[0]


def tridiagonalised(matrix: Array) -> tuple[Array, Array, Array]:
    """The diagonal, the entries beside it, and Householder's vectors."""
    size, stages = len(matrix), []
    for start in range(0, size, _STAGE):
        steps: Array = np.arange(min(_STAGE, size - start))
        matrix, (diagonal, off, vectors) = jax.lax.scan(_reflect, matrix, steps)
        stages.append((diagonal, off, jnp.pad(vectors, ((0, 0), (start, 0), (0, 0)))))
        matrix = matrix[_STAGE:, _STAGE:]
    diagonal, off, vectors = (jnp.concatenate(part) for part in zip(*stages, strict=True))
    return diagonal, off[:-1], vectors


def reflected(vector: Array, reflections: Array) -> Array:
    """From the tridiagonal matrix's coordinates, back to those of the whole."""
    return jax.lax.scan(lambda x, v: (x - _dot(v, x) * v, None), vector, reflections, reverse=True)[
        0
    ]


def _reflect(matrix: Array, j: Array) -> tuple[Array, PyTree]:
    index = np.arange(len(matrix))[:, None]
    column = jnp.where(index > j, matrix[j], 0.0)
    norm, first = jnp.sqrt(_dot(column, column)), column[jnp.minimum(j + 1, len(matrix) - 1)]
    image = jnp.where(first < 0, norm, -norm)
    scale = jax.lax.optimization_barrier(1 / jnp.sqrt(norm * (norm + abs(first)) + _TINY))
    v = jax.lax.optimization_barrier((column - (index == j + 1) * image) * scale)
    p = jax.lax.optimization_barrier(_dot(matrix, v))
    w, entry = jax.lax.optimization_barrier((p - _dot(p, v) / 2 * v, matrix[j, j]))
    return matrix - _both_ways(v, w), (entry, image, v)


def _both_ways(first: Array, second: Array) -> Array:
    return first[:, None] * second + second[:, None] * first


def _dot(first: Array, second: Array) -> Array:
    """Along the leading axis. XLA adds its slices far faster than it reduces them."""
    terms = [a * b for a, b in zip(first, second, strict=True)]
    return jax.lax.optimization_barrier(sum(terms[1:], terms[0]))
