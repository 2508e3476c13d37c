"""The top eigenvalue of a covariance, estimated from draws without its upward bias."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from lpi.numerics.eigen import dense
from lpi.numerics.mcse import batch_slices, centre, effective_size

FOLDS = 10
_LARGEST_DENSE = 150


class TopEigenvalue(NamedTuple):
    value: float
    mcse: float
    interval: tuple[float, float]


def top_eigenvalue(vectors: np.ndarray, other_error: float = 0.0) -> TopEigenvalue:
    """For draws shaped (chain, draw, dimension). `other_error` is a relative error to add."""
    chains, draws, dimension = vectors.shape
    flat = centre(vectors.reshape(-1, dimension))
    count = len(flat)
    if not flat.any():
        return TopEigenvalue(0.0, 0.0, (0.0, 0.0))
    values, top = _leading(flat, slice(0), min(2, dimension))
    plain, second = values[-1] / (count - 1), values[0] / (count - 1) * (dimension > 1)
    held_out = np.concatenate(
        [flat[fold] @ _leading(flat, fold, 1)[1] for fold in batch_slices(count, FOLDS)]
    )
    value, apart = debiased(plain, second, held_out @ held_out / (count - 1))

    terms = ((flat @ top) ** 2).reshape(chains, draws)
    size = float(effective_size(terms))
    spread = np.hypot(terms.std(ddof=1) / np.sqrt(size) / plain, other_error)
    # Errors of a variance are multiplicative. 2.1 allows for the error in `spread` itself.
    # Near a tie the choice of direction adds noise, and the truth may lie anywhere up to `plain`.
    lower = value * np.exp(-(2.1 + (1 - apart)) * spread)
    upper = max(value * np.exp(2.1 * spread), plain * np.exp(1.5 * (1 - apart) * spread))
    interval = (float(lower), float(upper))
    return TopEigenvalue(float(value), float(value * spread), interval)


def debiased(plain: Any, second: Any, crossed: Any) -> tuple[Any, Any]:
    """From the top two plain eigenvalues and the cross-fitted one; and how far apart, from 0 to 1.

    The plain estimate picks the direction and measures it on the same draws, so it is too high.
    Picking it on nine contiguous folds and measuring on the tenth is too low. Where the top
    eigenvalue stands apart the two biases are equal and opposite; where it is tied with the next,
    any direction will do and the second is unbiased. The estimate moves between these cases.
    """
    crossed = np.minimum(crossed, plain)
    apart = np.clip((crossed - second) / np.maximum(plain - second, 1e-300), 0, 1)
    return crossed + apart * (plain - crossed) / 2, apart


def top_of_folds(
    folds: np.ndarray, masses: np.ndarray, priors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same estimate, its direction and its error, relative to each of several priors.

    `folds` holds each fold's part of a covariance, shaped (problem, fold, k, k), and `masses` its
    share of the weight. The results are NaN where a matrix is not finite.
    """
    sound = np.isfinite(folds).all(axis=(1, 2, 3)) & np.isfinite(priors).all(axis=(1, 2))
    folds, priors = np.nan_to_num(folds) * sound[:, None, None, None], np.nan_to_num(priors)
    basis = dense.whitening(priors).basis
    white = basis.mT[:, None] @ folds @ basis[:, None]
    whole = white.sum(axis=1)
    values, vectors = np.linalg.eigh(whole)
    held_out = np.linalg.eigh(whole[:, None] - white)[1][..., -1]
    crossed = np.einsum("pfi,pfij,pfj->p", held_out, white, held_out)
    top, second = vectors[..., -1], values[:, -2] if values.shape[1] > 1 else 0.0
    gaps = np.einsum("pi,pfij,pj->pf", top, white, top) - masses * values[:, -1:]
    error = np.sqrt(np.sum(gaps**2, axis=1) * FOLDS / (FOLDS - 1))
    direction = np.einsum("pij,pj->pi", basis, top)
    sign = dense.leading_sign((direction * np.sqrt(np.diagonal(priors, axis1=1, axis2=2))).T)
    hide = np.where(sound, 1.0, np.nan)
    value = debiased(values[:, -1], second, crossed)[0]
    return value * hide, direction * (sign * hide)[:, None], error * hide


def _leading(flat: np.ndarray, left_out: slice, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest eigenvalues, ascending, and top eigenvector of Σ xxᵀ over other rows."""
    dimension = flat.shape[1]
    if dimension <= _LARGEST_DENSE:
        rest = np.delete(flat, left_out, axis=0)
        values, vectors = np.linalg.eigh(rest.T @ rest)
        return values[-count:], vectors[:, -1]

    def multiply(vector: np.ndarray) -> np.ndarray:
        projections = flat @ vector
        projections[left_out] = 0
        return projections @ flat

    operator = scipy.sparse.linalg.LinearOperator(
        (dimension, dimension), matvec=multiply, dtype=float
    )
    start = np.random.default_rng(0).normal(size=dimension)
    values, vectors = scipy.sparse.linalg.eigsh(operator, k=count, which="LA", v0=start, tol=1e-4)
    return values, vectors[:, -1]
