"""What a problem is made of, whatever built it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from lpi.arrays import Array, DrawArrays, PRNGKey, Values
from lpi.distributions.written import Written
from lpi.errors import unknown_name
from lpi.families.family import Family
from lpi.families.hyperparameters import Layout
from lpi.families.prior import Prior
from lpi.notes import Omission
from lpi.problem.change import SWITCH, Change
from lpi.sampling.sample import Sample

Kept = TypeVar("Kept")


@dataclass(frozen=True)
class Bound:
    """A constant that sets one end of a site's support."""

    site: str
    side: int  # -1 for the lower end, 1 for the upper
    ends: tuple[np.ndarray, ...]  # where both ends lie, for each element of the site


@dataclass(frozen=True)
class Role:
    """What a model shows of a constant."""

    sites: Sequence[str] = ()  # those that it feeds
    constraint: Constraint | None = None
    spread: np.ndarray | None = None  # for a location, the scale that stands beside it


class Observations(NamedTuple):
    labels: list[str]
    log_likelihood: Callable[[Values], Array]  # of one draw: a term for each observation
    draws: DrawArrays  # those that it reads, one per row; empty for a family


class Predictand(Protocol):
    """New observations of one site, each a distribution given one draw."""

    site: str
    shape: tuple[int, ...]
    kept: np.ndarray  # the flat positions that are not masked out
    description: str
    has_new_constants: bool

    def complete(self, draws: DrawArrays, key: PRNGKey) -> DrawArrays:
        """The draws that are needed, with the latents of new groups drawn from their prior."""

    def new_log_prior(self, point: Values, draw: Values) -> Array: ...

    def parameters(self, draw: Values, which: Array) -> tuple[list[Array], list[Array]]:
        """Those with a leading axis over the observations `which`, and those that all share."""

    def distribution(self, own: list[Array], shared: list[Array]) -> Distribution: ...


@dataclass(frozen=True, eq=False, repr=False)
class Parts:
    prior: Prior
    posterior: Family | Sample  # exact, or known by its draws
    base: Values  # everything that a change may alter
    omissions: Mapping[str, Omission]
    # Each of these two raises an InputError that says what is lacking, if something is.
    observations: Callable[[], Observations]
    predictand: Callable[[str, Sequence[Any] | None, Mapping[str, Any] | None], Predictand]
    # At a point: the prior of each site that it changes and that stands on its own.
    written_priors: Callable[[Values], dict[str, Written]]
    predictive: Family | None = None
    bounds: Mapping[str, Bound] = field(default_factory=dict)
    roles: Mapping[str, Role] = field(default_factory=dict)
    families: Mapping[str, str] = field(default_factory=dict)  # the class of each latent site
    # Whether a float can stand in for a datum that is a whole number. For an index it cannot.
    takes_floats: Callable[[str], bool] = lambda name: False
    # By site, at one draw: the log prior of the sites that vary.
    log_priors: Callable[[Values], Values] | None = None
    observed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # each site's shape
    # The draws, followed through a change that alters the model.
    altered: Callable[[Change], Sample] | None = None
    _kept: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        return self.prior.layout

    @property
    def base_of_prior(self) -> Values:
        """The hyperparameters and the bounds."""
        return {name: self.base[name] for name in (*self.layout.members, *self.bounds)}

    def admitting(self, change: Change) -> Self:
        """The problem in which a change to the model itself is the point {SWITCH: 1}."""
        if self.altered is None:
            raise unknown_name(
                next(iter([*change.constants, *change.priors])), self.base, "constant"
            )
        other = object.__new__(type(self))
        new: dict[str, Any] = {
            "posterior": self.altered(change),
            "base": self.base | {SWITCH: np.zeros(())},
            "_kept": {},
        }
        Parts.__init__(other, **vars(self) | new)
        return other

    def shared(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        """What `make` gave on the first call with this key: compiled work that verbs share."""
        if key not in self._kept:
            self._kept.setdefault(key, make())
        return self._kept[key]
