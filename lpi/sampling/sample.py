"""A distribution that is known by its draws, with what is needed to follow it through a change."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lpi.arrays import Array, DrawArrays, PRNGKey, Values
from lpi.draws import Draws
from lpi.notes import Doubt
from lpi.sampling.target import Target


class Edges(NamedTuple):
    """The ends of a support that a change can move. A lower end is negated, with its values."""

    at: Callable[[Values], Array]  # of one point
    values: Callable[[DrawArrays], np.ndarray]  # (draw, edge): what each of them bounds


@dataclass(frozen=True)
class Sample:
    draws: Draws
    scores: np.ndarray  # (chain, draw, coordinate)
    # The terms of the log density that a point changes, at one draw.
    log_density: Callable[[Values, Values], Array]
    needed: Sequence[str]  # the entries of a draw that it reads
    edges: Edges | None = None
    # Two ways to sample at another point. Each is None where the likelihood is unknown.
    target: Callable[[], Target | None] | None = None  # it compiles when first asked for
    refit: Callable[[Values, PRNGKey], Draws] | None = None
    target_follows_edges: bool = True
    # False where a change alters what the saved draws mean, or needs latents that they lack.
    can_be_reweighted: bool = True
    has_another_family: bool = False  # its tail may begin to differ only beyond the draws
    is_normalised: bool = False  # whether the mean of a density ratio is a ratio of evidences
    doubts: Sequence[Doubt] = ()
    # A `reparam` handler's own latents. They mean something else under each prior.
    auxiliary: Collection[str] = ()

    @property
    def shape(self) -> tuple[int, int]:
        return self.draws.shape

    @property
    def flat(self) -> DrawArrays:
        return self.draws.flat

    @property
    def followed(self) -> DrawArrays:
        """What a quantity may read."""
        return {name: value for name, value in self.flat.items() if name not in self.auxiliary}
