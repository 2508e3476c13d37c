"""The one object that every analysis takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from lpi.arrays import Values
from lpi.distributions.density import Density
from lpi.distributions.weighting import weighted_by
from lpi.errors import InputError, listing
from lpi.families.family import Family
from lpi.families.hyperparameters import Layout, entry_labels, plain
from lpi.families.prior import Prior
from lpi.families.sample import Draws, Sample
from lpi.families.user_family import builder, by_keyword, check_hyper, layout_of
from lpi.runtime.precision import inspect_traced


@dataclass(frozen=True)
class Bound:
    """A constant that sets one end of a site's support."""

    site: str
    side: int  # -1 for the lower end, 1 for the upper
    ends: tuple[np.ndarray, ...]  # where both ends lie, for each element of the site


class Observations(NamedTuple):
    labels: list[str]
    log_likelihood: Callable[[Values], Any]  # of one draw: a term for each observation
    draws: Draws  # those that it reads, one per row; empty for a family


class Predictand(Protocol):
    """New observations of one site, each a distribution given one draw."""

    site: str
    shape: tuple[int, ...]
    kept: np.ndarray  # the flat positions that are not masked out
    description: str
    has_new_constants: bool

    def complete(self, draws: Draws, key: Any) -> Draws:
        """The draws that are needed, with the latents of new groups drawn from their prior."""

    def new_log_prior(self, point: Values, draw: Values) -> Any: ...

    def parameters(self, draw: Values, which: Any) -> tuple[list[Any], list[Any]]:
        """Those with a leading axis over the observations `which`, and those that all share."""

    def distribution(self, own: list[Any], shared: list[Any]) -> Any: ...


class Problem:
    """A prior family, and what follows from it.

    Each function takes the hyperparameters by keyword and returns a NumPyro distribution or an
    `lpi.Density`. Give `posterior` or `log_likelihood`.

    Args:
        prior: the prior family.
        posterior: the posterior family.
        predictive: optional; the predictive family.
        hyper: the base value of each hyperparameter, a number or an array.
        data: optional; passed by keyword to all but `prior`. It can be swept, never perturbed.
        log_likelihood: a function of the parameter. Its result may hold one term per observation.
        method: the route to each family's Fisher information, as for `lpi.fisher`.

    Attributes:
        hyper: what is perturbed, from name to value.
        skipped: what is left out, from name to reason.
    """

    prior: Prior
    posterior: Family | Sample
    predictive: Family | None = None
    skipped: dict[str, str]
    bounds: dict[str, Bound]
    base: Values  # everything that a sweep may vary
    # Where a model shows them: the sites that each constant feeds, its range, and for a
    # location the spread of its prior.
    sites: Mapping[str, list[str]] = MappingProxyType({})
    families: Mapping[str, str] = MappingProxyType({})  # the class of each latent site
    constraints: Mapping[str, Any] = MappingProxyType({})
    spreads: Mapping[str, np.ndarray] = MappingProxyType({})
    coordinates: Mapping[str, list[list[str]]] = MappingProxyType({})  # labels along each axis
    counts_from_one = False  # whether the draws' own indices did

    def __init__(
        self,
        prior: Callable[..., Any],
        posterior: Callable[..., Any] | None = None,
        predictive: Callable[..., Any] | None = None,
        hyper: Mapping[str, Any] | None = None,
        data: Mapping[str, Any] | None = None,
        log_likelihood: Callable[..., Any] | None = None,
        method: str = "auto",
    ) -> None:
        check_hyper(hyper)
        assert hyper is not None
        if posterior is None and log_likelihood is None:
            raise InputError("A Problem needs posterior= (a family) or log_likelihood=.")
        self.data = _read_data(data or {}, hyper)
        names = [*hyper, *self.data]
        build_prior = builder(prior, "prior", hyper, required=hyper)
        layout = layout_of(build_prior, hyper)
        self.prior = Prior([Family(build_prior, layout, "prior", method=method)], layout)
        self.skipped, self.bounds = dict(self.prior.inert), {}
        self.base = layout.values | self.data
        if not self.layout.size:
            raise InputError(
                "There is nothing to perturb: the prior does not change with "
                f"{listing(list(hyper))}."
            )
        self.log_likelihood = None
        if log_likelihood is not None:
            self.log_likelihood = by_keyword(log_likelihood, "log_likelihood", self.data, 1)

        def family(build: Callable[[Values], Any], role: str) -> Family:
            if self.prior.inert:
                _refuse_hidden_effects(Family(build, layout, role, self.data), self.prior.kept)
            route = "auto" if method == "kl" else method
            return Family(build, self.layout, role, self.base, route)

        if posterior is not None:
            self.posterior = family(builder(posterior, "posterior", names), "posterior")
        else:
            self.posterior = family(_by_bayes(build_prior, self.log_likelihood), "posterior")
        if predictive is not None:
            self.predictive = family(builder(predictive, "predictive", names), "predictive")

    @property
    def layout(self) -> Layout:
        return self.prior.layout

    @property
    def hyper(self) -> Values:
        return plain(self.layout.values)

    @property
    def base_of_prior(self) -> Values:
        """The hyperparameters and the bounds."""
        return {name: self.base[name] for name in (*self.layout.members, *self.bounds)}

    def kernel(self, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` returned on the first call with this key: compiled work, kept for reuse."""
        kernels = vars(self).setdefault("_kernels", {})
        if key not in kernels:
            kernels[key] = make()
        return kernels[key]

    @property
    def sample(self) -> Sample | None:
        """The draws, where they are all that is known of the posterior."""
        if isinstance(self.posterior, Sample):
            return self.posterior
        is_drawn = self.posterior.fisher.method == "monte_carlo"
        return self.posterior.sample if is_drawn and self.posterior.sample.refit else None

    def takes_floats(self, name: str) -> bool:
        """Whether a float can stand in for this whole number. For an index it cannot."""
        try:
            for family in (self.posterior, self.predictive):
                if isinstance(family, Family):
                    inspect_traced(family.log_prob, {name: np.ones(())}, family.example())
        except (TypeError, IndexError, ValueError):
            return False
        return isinstance(self.posterior, Family)

    def prior_family(self, quantity: str) -> tuple[str, Family] | None:
        """The site that a quantity is an entry of, and its prior, if that stands on its own."""
        family = self.prior.blocks[0]
        assert isinstance(family, Family)
        return ("theta", family) if quantity.partition("[")[0] == "theta" else None

    def observations(self) -> Observations:
        if self.log_likelihood is None:
            raise InputError("Case influence needs log_likelihood=, with a term per observation.")

        def terms(draw: Values) -> Any:
            return self.log_likelihood(self.base, draw["theta"])  # type: ignore[misc]

        assert isinstance(self.posterior, Family)
        theta = self.posterior.example()
        shape = inspect_traced(lambda draw: jnp.shape(terms(draw)), {"theta": theta})
        if not shape:
            raise InputError("log_likelihood returns one number. Return a term per observation.")
        return Observations(entry_labels("y", shape), lambda d: jnp.ravel(terms(d)), {})

    def predictand(self, site: str, args: Any, kwargs: Any) -> Predictand:
        raise InputError(
            f"predictive={site!r} names a site of a NumPyro model. For families, pass the "
            "predictive family to lpi.Problem."
        )

    def __repr__(self) -> str:
        return f"<lpi.Problem perturbing {listing(self.layout.labels, 8)}>"


def _read_data(data: Mapping[str, Any], hyper: Mapping[str, Any]) -> Values:
    read = {}
    for name, value in data.items():
        if name in hyper:
            raise InputError(f"{name!r} is in both hyper and data. Keep it in one.")
        read[name] = value if isinstance(value, int | float) else np.asarray(value)
        if np.asarray(value).dtype.kind == "f" and np.isnan(value).any():
            raise InputError(f"data[{name!r}] holds NaN. Drop or fill the missing values.")
    return read


def _by_bayes(build_prior: Callable[[Values], Any], log_likelihood: Any) -> Callable[[Values], Any]:
    def build(values: Values) -> Density:
        posterior = weighted_by(build_prior(values), lambda x: jnp.sum(log_likelihood(values, x)))
        posterior.is_smooth = True  # in the hyperparameters, which only the prior holds
        return posterior

    return build


def _refuse_hidden_effects(family: Family, kept: np.ndarray) -> None:
    moves = (np.diagonal(family.fisher.matrix) > 0) & ~kept
    if moves.any():
        labels = [family.layout.labels[i] for i in np.flatnonzero(moves)]
        raise InputError(
            f"The {family.role} changes with {listing(labels)} but the prior does not, so the "
            "ratio has no meaning. Move it from hyper to data."
        )
