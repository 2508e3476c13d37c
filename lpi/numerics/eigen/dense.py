"""The generalized eigenproblem `fisher δ = λ prior δ`.

Every function runs on NumPy arrays or, jitted and vmapped, on JAX arrays.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from lpi.arrays import Array
from lpi.runtime.precision import namespace

# Results are of the same kind as the arguments.
_Array = TypeVar("_Array", np.ndarray, jax.Array)

# An eigenvalue of the equilibrated prior information below this is rounding error.
RANK_TOLERANCE = 1e-12


class Whitening(NamedTuple, Generic[_Array]):
    """Coordinates in which the prior's information is the identity."""

    basis: _Array  # columns δ with δᵀ prior δ = 1; zero where the prior does not change
    null: _Array  # the other columns: changes that leave the prior as it is
    kept: _Array


class Spectrum(NamedTuple, Generic[_Array]):
    eigenvalues: _Array  # descending, and zero for directions that leave the prior as it is
    direction: _Array


def whitening(prior: _Array) -> Whitening[_Array]:
    """Equilibrates first, so that the rank does not depend on the hyperparameters' units."""
    xp = namespace(prior)
    diagonal = xp.linalg.diagonal(prior)
    unit = 1 / xp.sqrt(xp.where(diagonal > 0, diagonal, 1.0))[..., None]
    values, vectors = xp.linalg.eigh(prior * unit * unit.mT)
    kept = values > RANK_TOLERANCE * xp.maximum(values[..., -1:], 1.0)
    lengths, vectors = kept / xp.sqrt(xp.where(kept, values, 1.0)), vectors * unit
    return Whitening(vectors * lengths[..., None, :], vectors * ~kept[..., None, :], kept)


def spectrum(
    fisher: _Array, prior: _Array, white: Whitening[_Array] | None = None
) -> Spectrum[_Array]:
    """All eigenvalues, and the worst direction in the hyperparameters' own units."""
    xp = namespace(fisher, prior)
    basis, _, kept = whitening(prior) if white is None else white
    reduced = basis.T @ fisher @ basis
    # Null directions are pushed below the rest, so that one is never taken for the worst.
    penalty = ~kept * (xp.trace(reduced) + 1e-300)
    values, vectors = xp.linalg.eigh(reduced - xp.diag(penalty))
    direction = basis @ vectors[:, -1]
    sign = leading_sign(direction * xp.sqrt(xp.diagonal(prior)))
    return Spectrum(xp.maximum(values[::-1], 0.0), sign * direction)


def whitened_direction(direction: _Array, prior: _Array, white: Whitening[_Array]) -> _Array:
    """The unit vector `prior^(1/2) direction`, which the paper prints."""
    xp = namespace(direction, prior)
    # The polar factor of a square root is orthogonal however badly the prior is scaled.
    root = white.basis.T @ prior
    left, _, right = xp.linalg.svd(root)
    vector = right.T @ (left.T @ (root @ direction))
    return leading_sign(vector) * vector / xp.linalg.norm(vector)


def own_shares(direction: _Array, prior: _Array, white: Whitening[_Array]) -> _Array:
    """Each coordinate's share of a direction: squares that sum to 1, whatever the units."""
    xp = namespace(direction, prior)
    axes = white.basis * xp.sqrt(xp.diagonal(prior))[:, None]
    axes = axes / xp.where(white.kept, xp.linalg.norm(axes, axis=0), 1.0)
    return (axes @ (white.basis.T @ (prior @ direction))) ** 2


def leading_sign(entries: Array | Sequence[Array]) -> Array:
    """The sign of the largest entry, or of the first of those that tie. Entries may be arrays."""
    xp = namespace(entries[0])
    if isinstance(entries, jax.Array):  # a loop over many entries would compile slowly
        first = xp.argmax((1 + 1e-6) * abs(entries) >= abs(entries).max(axis=0), axis=0)
        entries = xp.take_along_axis(entries, first[None], axis=0)
    lead = entries[0]
    for entry in entries[1:]:
        lead = xp.where(abs(entry) > (1 + 1e-6) * abs(lead), entry, lead)
    return xp.where(lead < 0, -1.0, 1.0)
