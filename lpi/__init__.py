"""Local prior influence: which prior constants matter, from one fit or from any log-density."""

from lpi import calibration, information, plot, priors
from lpi.analysis.at_point import local
from lpi.distributions.density import Density
from lpi.errors import InputError, ReliabilityWarning
from lpi.models.given_draws import sample_of as _sample_of
from lpi.problem import Problem
from lpi.sources import from_draws, from_numpyro
from lpi.verbs import (
    case_influence,
    fisher,
    influence,
    path,
    sweep,
    tipping_point,
    to_arviz,
)

Problem._sample_of = _sample_of

__all__ = [
    "Density",
    "InputError",
    "Problem",
    "ReliabilityWarning",
    "calibration",
    "case_influence",
    "fisher",
    "from_draws",
    "from_numpyro",
    "influence",
    "information",
    "local",
    "path",
    "plot",
    "priors",
    "sweep",
    "tipping_point",
    "to_arviz",
]
