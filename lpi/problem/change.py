"""A change of the model: what every report row, sweep, path and search asks about."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lpi.arrays import Points, Values


@dataclass(frozen=True)
class Change:
    """A titled point of a problem's constants.

    The problem gives the rest at that point: the log density ratio of a draw, a target to sample
    from if there is a model, and a prior KL if one exists. Many changes are evaluated as `Points`.
    """

    title: str
    values: Values = field(default_factory=dict)  # only what differs from the base
    hyperparameter: str = ""  # where it moves one label, or one array as a whole
    value: float = np.nan  # where it moves one number


BASE = Change("base")


def as_points(base: Values, each: Sequence[Values]) -> Points:
    return {name: np.stack([(base | values)[name] for values in each]) for name in base}
