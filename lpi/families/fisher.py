"""Fisher information, and its Monte Carlo error."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lpi.numerics.mcse import batch_error, batch_slices, centre

_BY_EXACTNESS = ("kl", "quadrature", "monte_carlo")
_MOST_REPLICATE_ENTRIES = 2**24


@dataclass(frozen=True)
class Fisher:
    """Fisher information, as `lpi.fisher` returns it.

    Attributes:
        matrix: the information. Rows and columns follow `labels`.
        method: "kl", "quadrature" (which includes enumeration) or "monte_carlo".
        labels: the name of each scalar hyperparameter, such as "scale" or "alpha[0]".
        replicates: for each Monte Carlo part, its positions in `labels` and its estimates from
            separate batches of draws. Empty where the matrix is exact.
        quadrature_error: by quadrature, the bound on each entry's error that was met; otherwise 0.
        mcse: the error of each entry, by Monte Carlo or quadrature; 0 for a closed form.

    Example:
        >>> import numpyro.distributions as dist
        >>> import lpi
        >>> hyper = {"loc": 0.0, "scale": 2.0}
        >>> found = lpi.fisher(lambda loc, scale: dist.Normal(loc, scale), hyper)
        >>> found.labels, found.method
        (['loc', 'scale'], 'kl')
        >>> found.matrix.diagonal().round(4).tolist()
        [0.25, 0.5]
    """

    matrix: np.ndarray
    method: str
    labels: list[str] = field(default_factory=list)
    replicates: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list, repr=False)
    quadrature_error: np.ndarray | float = field(default=0.0, repr=False)

    @cached_property
    def mcse(self) -> np.ndarray:
        variance = np.zeros_like(self.matrix)
        for where, estimates in self.replicates:
            variance[np.ix_(where, where)] += batch_error(estimates) ** 2
        return np.sqrt(variance) + self.quadrature_error

    def error_along(self, direction: np.ndarray) -> float:
        """The Monte Carlo standard error of `direction @ matrix @ direction`.

        Args:
            direction: a vector in the order of `labels`.

        Returns:
            The error; 0 where the matrix is exact.
        """
        errors = [batch_error(each @ direction[at] @ direction[at]) for at, each in self.replicates]
        return float(np.linalg.norm(errors))

    def keep(self, kept: np.ndarray) -> "Fisher":
        """The information in some of the coordinates.

        Args:
            kept: a boolean array with an entry for each of `labels`.

        Returns:
            The rows and columns where `kept` is True, with their labels and errors.
        """
        if kept.all():
            return self
        position = np.cumsum(kept) - 1
        replicates = []
        for where, estimates in self.replicates:
            own = kept[where]
            replicates.append((position[where[own]], estimates[:, own][:, :, own]))
        labels = [label for label, wanted in zip(self.labels, kept, strict=True) if wanted]
        matrix, error = np.broadcast_arrays(self.matrix, self.quadrature_error)
        block = np.ix_(kept, kept)
        return Fisher(matrix[block], self.method, labels, replicates, error[block])


def covariance(scores: np.ndarray) -> np.ndarray:
    centred = centre(scores.reshape(-1, scores.shape[-1]))
    return centred.T @ centred / (len(centred) - 1)


def from_scores(scores: np.ndarray, labels: list[str]) -> Fisher:
    """The centred covariance, which no normalising constant can disturb."""
    centred = centre(scores.reshape(-1, scores.shape[-1]))
    count, size = centred.shape
    batches = int(np.clip(_MOST_REPLICATE_ENTRIES // size**2, 4, min(100, np.sqrt(count))))
    estimates = [centred[b].T @ centred[b] / len(centred[b]) for b in batch_slices(count, batches)]
    return Fisher(
        covariance(scores), "monte_carlo", labels, [(np.arange(size), np.array(estimates))]
    )


def add_up(blocks: Sequence[tuple[np.ndarray, Fisher]], labels: list[str]) -> Fisher:
    """The information of independent parts, each at its own coordinates."""
    matrix, error = np.zeros((2, len(labels), len(labels)))
    replicates = []
    for where, block in blocks:
        matrix[np.ix_(where, where)] += block.matrix
        error[np.ix_(where, where)] += block.quadrature_error
        replicates += [(where[inner], estimates) for inner, estimates in block.replicates]
    method = max((block.method for _, block in blocks), key=_BY_EXACTNESS.index, default="kl")
    return Fisher(matrix, method, labels, replicates, error)
