"""A change of the model: what every report row, sweep, path and search asks about."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpyro.distributions import Distribution

from lpi.arrays import Points, Values

# A distribution, or a function to one from the sites before it.
NewPrior: TypeAlias = Distribution | Callable[[Values], Distribution]
# In a problem that admits a change to the model itself, this constant is 1 under it, else 0.
SWITCH = "<altered>"


@dataclass(frozen=True)
class Change:
    """A titled point of a problem's constants, and what else of the model it alters.

    `Problem.admitting` makes every change a point. At that point the problem gives the log density
    ratio of a draw, a target to sample from if there is a model, and a prior KL if one exists.
    """

    title: str
    values: Values = field(default_factory=dict)  # only what differs from the base
    hyperparameter: str = ""  # where it moves one label, or one array as a whole
    value: float = np.nan  # where it moves one number
    # Beyond the problem's own constants: the model's other ones, and other families for its sites.
    constants: Values = field(default_factory=dict)
    priors: Mapping[str, NewPrior] = field(default_factory=dict)

    @property
    def alters_model(self) -> bool:
        return bool(self.constants or self.priors)


BASE = Change("base")


def as_points(base: Values, each: Sequence[Values]) -> Points:
    return {name: np.stack([(base | values)[name] for values in each]) for name in base}
