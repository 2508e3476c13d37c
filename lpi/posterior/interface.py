"""What analyses ask of a posterior, whether it is a family or a set of draws."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from lpi.arrays import Points, Values
from lpi.draws import Draws
from lpi.notes import Doubt
from lpi.numerics.mcse import batch_slices
from lpi.numerics.summaries import ERRORS, MOMENTS, QUANTILE_ERRORS, QUANTILES

# Each array has a row per point. Besides the names below, there are always "reliable", "route"
# and, with any summary, "no_mean": the quantities whose tails are too heavy for one.
Results = dict[str, np.ndarray]
SUMMARIES = (*MOMENTS, *ERRORS, *QUANTILES, *QUANTILE_ERRORS, "outline")
LOCAL = ("posterior_ratio", "posterior_direction")
PREDICTIVE = ("predictive_ratio", "predictive_kl")
EVIDENCE = ("log_evidence", "evidence_mcse")
WEIGHTS = ("pareto_k", "ess", "refitted")
NO_ROUTE, EXACT, REWEIGHTED, CARRIED, REFITTED = "", "exact", "reweighted", "carried", "refitted"
_SLOPE_BATCHES = 20


class Deviation(NamedTuple):
    """One batch of draws' share of the errors. The squares over all batches sum to a variance."""

    mean: np.ndarray
    variance: np.ndarray
    gradient: np.ndarray


class Slope(NamedTuple):
    """The quantities at one point, and the derivatives of their means."""

    mean: np.ndarray
    sd: np.ndarray
    gradient: np.ndarray  # (quantity, label)
    deviations: Callable[[], Iterator[Deviation]] = lambda: iter(())  # none where it is exact


def slope_of_draws(
    weights: np.ndarray,
    values: np.ndarray,
    scores: np.ndarray,
    centre: np.ndarray | float = 0.0,
    scale: np.ndarray | float = 1.0,
) -> Slope:
    """Of the quantities `centre + scale * values`."""
    scale = np.broadcast_to(scale, values.shape[1:])
    scores = np.where(weights[:, None] > 0, scores, 0)
    weighted = (scores - weights @ scores) * weights[:, None]
    mean, correction = weights @ values, 1 / (1 - weights @ weights)
    variance = np.maximum(np.einsum("s,sq,sq->q", weights, values, values) - mean**2, 0)
    gradient = values.T @ weighted

    def deviations() -> Iterator[Deviation]:
        factor = scale * np.sqrt(_SLOPE_BATCHES / (_SLOPE_BATCHES - 1))
        for batch in batch_slices(len(weights), _SLOPE_BATCHES):
            centred, share = values[batch] - mean, weights[batch].sum()
            yield Deviation(
                factor * (weights[batch] @ centred),
                factor * scale * (weights[batch] @ centred**2 - share * variance),
                factor[:, None] * (centred.T @ weighted[batch] - share * gradient),
            )

    sd = scale * np.sqrt(variance * correction)
    return Slope(centre + scale * mean, sd, scale[:, None] * gradient * correction, deviations)


class Posterior(Protocol):
    @property
    def is_exact(self) -> bool:
        """Whether `at_base` gives the nodes of a quadrature rule, and not random draws."""

    @property
    def offers(self) -> Sequence[str]:
        """The results that it can give, beyond those of every posterior."""

    @property
    def labels(self) -> list[str]:
        """Of the quantities."""

    @property
    def is_indicator(self) -> np.ndarray:
        """Which quantities are only ever 0 or 1, so that their means are probabilities."""

    @property
    def is_whole(self) -> np.ndarray:
        """Which are only ever whole numbers."""

    @property
    def doubts(self) -> list[Doubt]: ...

    @property
    def runs(self) -> dict[str, int]:
        """How many times each route has sampled anew."""

    def survey(self, points: Points) -> None:
        """Looks for modes that would matter at points like these, before any is evaluated."""

    def evaluate(
        self, points: Points, wanted: Collection[str], prior: np.ndarray, one_by_one: bool
    ) -> Results:
        """At valid points. `prior` holds the prior's information at each, where a ratio needs it.

        With `one_by_one`, each point merits a run of its own; otherwise neighbours share one.
        """

    def slopes_near(self, point: Values) -> Callable[[Values], Slope] | None:
        """A smooth function that holds around this point; None if the point cannot be reached."""

    def at_base(self) -> Draws:
        """Draws, or quadrature nodes, that stand for the fitted posterior."""
