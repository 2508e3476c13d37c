"""A distribution times a weight, as a `Density` that remembers where the mass stood."""

from collections.abc import Callable

from numpyro.distributions import Distribution

from lpi.arrays import Array
from lpi.distributions.density import Density
from lpi.distributions.repair import log_prob
from lpi.distributions.structure import is_numpyro, parts, standard_type


def weighted_by(
    distribution: Distribution, log_weight: Callable[[Array], Array | float]
) -> Density:
    """Its one event is a whole batch of the distribution's."""
    found = Density(
        lambda x: log_prob(distribution, x) + log_weight(x),
        distribution.support,
        distribution.shape(),
    )
    found.locations = locations(distribution)
    return found


def locations(distribution: Distribution) -> list[Array | float]:
    """Places where a narrow component may stand."""
    own = [vars(p).get("loc", 0.0) for p in parts(distribution) if is_numpyro(standard_type(p))]
    return [*own, *getattr(distribution, "locations", ())]
