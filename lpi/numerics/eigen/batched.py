"""The top pair of `fisher δ = λ prior δ` for many small matrices, with the batch on the last axis.

One LAPACK call per tiny matrix costs far more than its arithmetic. Here a matrix is a list of
rows of its lower triangle, and each entry is an array over the batch. The steps are Cholesky
whitening, Householder reduction, Laguerre's iteration for the largest root, and inverse
iteration. They run in NumPy or in JAX, where larger matrices take the same steps in loops, and the
largest go to the device's own solver.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from lpi.arrays import Array
from lpi.numerics.eigen import looped
from lpi.numerics.eigen.dense import RANK_TOLERANCE, leading_sign, spectrum
from lpi.runtime.batching import each
from lpi.runtime.precision import namespace, settled

Vector = list[Array]
Matrix = list[Vector]

MOST_UNROLLED = 5
_MOST_ELEMENTWISE = 32
_HOST_BATCH = 4096
_TINY = 1e-300


def top_pairs(fisher: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """On the host, for arrays shaped (batch, k, k). NaN where a matrix is not finite."""
    count, size, _ = prior.shape
    values, directions = np.full(count, np.nan), np.full((count, size), np.nan)
    if size > _MOST_ELEMENTWISE or count < size**2:
        for i in np.flatnonzero(np.isfinite(fisher + prior).all(axis=(1, 2))):
            found = spectrum(fisher[i], prior[i])
            values[i], directions[i] = found.eigenvalues[0], found.direction
        return values, directions
    for start in range(0, count, _HOST_BATCH):
        where = slice(start, start + _HOST_BATCH)
        pair = (
            np.ascontiguousarray(np.moveaxis(matrix[where], 0, -1)) for matrix in (fisher, prior)
        )
        with np.errstate(all="ignore"):
            values[where], directions.T[:, where] = top_pair(*pair)
    return values, directions


def top_pair(fisher: Array, prior: Array) -> tuple[Array, Array]:
    """For arrays shaped (k, k, batch): λ, and δ with δᵀ prior δ = 1 shaped (k, batch)."""
    xp, size = namespace(fisher, prior), len(prior)
    fisher, prior = settled((fisher, prior))
    if xp is not np and size > _MOST_ELEMENTWISE:
        found = each(lambda pair: spectrum(*pair), (fisher.T, prior.T))
        return found.eigenvalues[:, 0], found.direction.T
    if xp is not np and size > MOST_UNROLLED:
        return _by_loops(fisher, prior)
    lower, inverse = _cholesky(prior)
    half = [_forward(lower, inverse, list(fisher[j])) for j in range(size)]
    white = [_forward(lower, inverse, [half[j][i] for j in range(i + 1)]) for i in range(size)]
    trace = sum(row[-1] for row in white) + _TINY
    shrink = 1 / trace
    diagonal, off, reflections = _tridiagonalise([[x * shrink for x in row] for row in white])
    value = _largest_root(diagonal, off)
    if size == 2:
        vector = _of_two(diagonal, off, value)
    else:
        vector = _inverse_iteration(diagonal, off, value)
    scale = 1 / xp.sqrt(_dot(vector, vector))
    vector, reflections = settled(([x * scale for x in vector], reflections))
    for v in reversed(reflections):
        along = _dot(v, vector[-len(v) :])
        vector[-len(v) :] = [x - along * y for x, y in zip(vector[-len(v) :], v, strict=True)]
    vector = settled(_backward(lower, inverse, vector))
    sign = settled(leading_sign([vector[i] * xp.sqrt(prior[i, i]) for i in range(size)]))
    return value * trace, xp.stack([sign * x for x in vector])


def _by_loops(fisher: Array, prior: Array) -> tuple[Array, Array]:
    xp = namespace(fisher, prior)
    white, columns, scale = looped.whitened(fisher, prior)
    trace = xp.trace(white) + _TINY
    diagonal, off, reflections = settled(looped.tridiagonalised(white / trace))
    value = _largest_root(list(diagonal), list(off))
    vector = xp.stack(_inverse_iteration(list(diagonal), list(off), value))
    vector = looped.reflected(vector / xp.linalg.norm(vector, axis=0), reflections)
    vector = looped.unwhitened(vector, columns, scale)
    sign = settled(leading_sign(settled(vector * xp.sqrt(xp.diagonal(prior).T))))
    return value * trace, sign * vector


def _dot(first: Sequence[Array | float], second: Sequence[Array | float]) -> Array | float:
    """Over the length of the shorter."""
    products = (a * b for a, b in zip(first, second, strict=False))
    return functools.reduce(lambda total, x: total + x, products, next(products, 0.0))


def _cholesky(prior: Array) -> tuple[Matrix, Vector]:
    """The strict lower triangle and the inverse diagonal, which is 0 for a lost pivot."""
    xp = namespace(prior)
    lower: Matrix = []
    inverse: Vector = []
    for i in range(len(prior)):
        row = _forward(lower, inverse, [prior[i, j] for j in range(i)])
        pivot = prior[i, i] - _dot(row, row)
        lower.append(row)
        is_lost = pivot <= RANK_TOLERANCE * prior[i, i]
        inverse.append(1 / xp.sqrt(xp.where(is_lost, np.inf, pivot)))
    return lower, inverse


def _forward(lower: Matrix, inverse: Vector, vector: Vector) -> Vector:
    solved: Vector = []
    for i, entry in enumerate(vector):
        solved.append((entry - _dot(lower[i], solved)) * inverse[i])
    return solved


def _backward(lower: Matrix, inverse: Vector, vector: Vector) -> Vector:
    solved: Vector = []
    for i in reversed(range(len(vector))):
        column = [row[i] for row in lower[i + 1 :]]
        solved.insert(0, (vector[i] - _dot(column, solved)) * inverse[i])
    return solved


def solve(matrix: Array, vector: Array) -> Array:
    """For a small positive semi-definite matrix. It vmaps without a LAPACK call per row."""
    lower, inverse = _cholesky(matrix)
    half_solved = _forward(lower, inverse, list(vector))
    return namespace(matrix).stack(_backward(lower, inverse, half_solved))


def _tridiagonalise(matrix: Matrix) -> tuple[Vector, Vector, list[Vector]]:
    xp = namespace(matrix[0][0])
    diagonal, off, reflections = [], [], []
    while len(matrix) > 2:
        column, rest = [row[0] for row in matrix[1:]], [row[1:] for row in matrix[1:]]
        norm = xp.sqrt(_dot(column, column))
        image = xp.where(column[0] < 0, norm, -norm)
        scale = 1 / xp.sqrt(norm * (norm + abs(column[0])) + _TINY)
        v = [(column[0] - image) * scale] + [x * scale for x in column[1:]]
        p = [_dot(row + [below[i] for below in rest[i + 1 :]], v) for i, row in enumerate(rest)]
        along = _dot(p, v) / 2
        w = [a - along * b for a, b in zip(p, v, strict=True)]
        diagonal.append(matrix[0][0])
        off.append(image)
        reflections.append(v)
        matrix = [
            [x - v[i] * w[j] - w[i] * v[j] for j, x in enumerate(row)] for i, row in enumerate(rest)
        ]
    diagonal += [row[-1] for row in matrix]
    off += [row[0] for row in matrix[1:]]
    return diagonal, off, reflections


def _largest_root(diagonal: Vector, off: Vector) -> Array:
    """From above, where Laguerre's iteration cannot overshoot. The trace is 1."""
    xp, size, squares = namespace(diagonal[0]), len(diagonal), [x * x for x in off]
    if size == 2:
        return sum(diagonal) / 2 + xp.sqrt(((diagonal[0] - diagonal[1]) / 2) ** 2 + squares[0])

    def improve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # The pivots of x - T multiply to the characteristic polynomial. `slope` and `curve`
        # are a pivot's two derivatives, divided by the pivot.
        x = state[0]
        above: Array | bool = True
        inverse: Array | float = 0.0
        slope: Array | float = 0.0
        curve: Array | float = 0.0
        first: Array | float = 0.0
        second: Array | float = 0.0
        for a, b in zip(diagonal, [0.0, *squares], strict=True):
            carried = b * inverse
            inverse = 1 / (x - a - carried)
            above &= (inverse > 0) & (inverse < 1e100)
            curve = carried * (curve - 2 * slope**2) * inverse
            slope = (1 + carried * slope) * inverse
            first, second = first + slope, second + slope**2 - curve
        step = size / (first + xp.sqrt(abs((size - 1) * (size * second - first**2))))
        step = xp.where(above, step, 0.0)
        return x - step, xp.any(step > 1e-14)

    frobenius_norm = xp.sqrt(_dot(diagonal, diagonal) + 2 * sum(squares))
    state = frobenius_norm * (1 + 1e-15), xp.array(True)
    if xp is not np:
        return jax.lax.while_loop(lambda state: state[1], improve, state)[0]
    while state[1]:
        state = improve(state)
    return state[0]


def _inverse_iteration(diagonal: Vector, off: Vector, value: Array) -> Vector:
    """Just above the top eigenvalue the shifted matrix is definite, and needs no pivoting."""
    size, shift = len(diagonal), value + 1e-13
    inverses, ratios = [1 / (shift - diagonal[0])], []
    for a, b in zip(diagonal[1:], off, strict=True):
        ratios.append(b * inverses[-1])
        inverses.append(1 / (shift - a - b * ratios[-1]))
    x: Vector = np.sqrt(np.arange(2, size + 2)).tolist()
    for _ in range(2):
        for i in range(1, size):
            x[i] = x[i] + ratios[i - 1] * x[i - 1]
        x[-1] = x[-1] * inverses[-1]
        for i in reversed(range(size - 1)):
            x[i] = x[i] * inverses[i] + ratios[i] * x[i + 1]
    return x


def _of_two(diagonal: Vector, off: Vector, value: Array) -> Vector:
    """From the row that does not cancel. In a tie, where both rows are zero, any vector will do."""
    xp, is_first = namespace(value), diagonal[0] >= diagonal[1]
    gap = value - xp.minimum(*diagonal)
    return [xp.where(side, gap, off[0]) + 1e-100 for side in (is_first, ~is_first)]
