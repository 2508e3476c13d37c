"""The one record of draws, whoever made them and however they are weighted."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lpi.arrays import DrawArrays

TOTAL = ""  # the key of a saved log prior that covers every variable
LOG_PRIOR_NAMES = {"lprior", "log_prior"}


@dataclass(frozen=True)
class Draws:
    values: DrawArrays  # each shaped (chain, draw, ...)
    log_weights: np.ndarray | None = None  # (chain, draw); None where they are equal
    divergences: int | None = 0  # None where the sampler can diverge but kept no count
    # The rest is what another program saved beside them.
    has_chains: bool = True  # False until a prior's shapes have settled the axes
    coordinates: dict[str, list[list[str]]] = field(default_factory=dict)  # labels along each axis
    counts_from_one: bool = False
    log_prior: DrawArrays = field(default_factory=dict)  # each shaped (chain, draw)
    log_likelihood: Callable[[], DrawArrays] = dict  # it can be large, so it is read only if needed

    @property
    def shape(self) -> tuple[int, int]:
        chains, length = next(iter(self.values.values())).shape[:2]
        return chains, length

    @property
    def count(self) -> int:
        return self.shape[0] * self.shape[1]

    @cached_property
    def flat(self) -> DrawArrays:
        return merge_chains(self.values)

    @property
    def weights(self) -> np.ndarray:
        """One for each row of `flat`. They sum to 1."""
        if self.log_weights is None:
            return np.full(self.count, 1 / self.count)
        weights = np.exp(self.log_weights - self.log_weights.max()).ravel()
        return weights / weights.sum()


def merge_chains(values: DrawArrays) -> DrawArrays:
    return {name: value.reshape(-1, *value.shape[2:]) for name, value in values.items()}


def split_chains(flat: DrawArrays, shape: tuple[int, ...]) -> DrawArrays:
    return {name: value.reshape(*shape, *value.shape[1:]) for name, value in flat.items()}
