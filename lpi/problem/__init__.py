"""The one object that every analysis takes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, TypeAlias

from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from lpi.arrays import Array, Values
from lpi.errors import listing
from lpi.families.family import Family
from lpi.families.hyperparameters import plain
from lpi.problem.of_families import parts_of_families
from lpi.problem.parts import Parts
from lpi.sampling.sample import Sample

Stated: TypeAlias = Distribution | Mapping[str, Distribution]


class Problem(Parts):
    """A prior family, and what follows from it. It cannot be altered once it is made.

    Each function takes the hyperparameters by keyword and returns a NumPyro distribution or an
    `lpi.Density`, or a dict of independent ones by name. With names, the parameter is a dict, and
    its keys are the quantities. Give `posterior`, `log_likelihood` or `draws`. For a fit, use
    `lpi.from_numpyro` or `lpi.from_draws`, which return the same kind of object.

    Args:
        prior: the prior family.
        posterior: the posterior family.
        predictive: optional; the predictive family.
        hyper: the base value of each hyperparameter, a number or an array.
        data: optional; passed by keyword to all but `prior`. It can be swept, never perturbed.
        log_likelihood: a function of the parameter. Its result may hold one term per observation.
        method: the route to each family's Fisher information, as for `lpi.fisher`.
        draws: optional; another sampler's draws of the posterior, in any form that `lpi.from_draws`
            reads. An unnamed parameter is "theta". With `log_likelihood` too, lpi checks the draws
            and can carry them to changes that reweighting cannot reach.

    Attributes:
        hyper: what is perturbed, from name to value.
        skipped: what is left out, from name to reason.

    Raises:
        InputError: if a function's arguments do not match `hyper` and `data`, or if a family is
            improper, is not valid at the base, or has a support that moves with `hyper`; or if the
            draws cannot be read or do not come from this posterior.

    >>> import lpi, numpyro.distributions as dist
    >>> lpi.Problem(
    ...     prior=lambda rate, shape: dist.Gamma(shape, rate),
    ...     posterior=lambda rate, shape, total: dist.Gamma(shape + 5, rate + total),
    ...     hyper={"rate": 10, "shape": 30},
    ...     data={"total": 25.0},
    ... )
    <lpi.Problem perturbing rate, shape>
    """

    # The readers of draws lie in a higher layer, so the package supplies this when it is imported.
    _sample_of: ClassVar[Callable[[object, Family, bool], Sample]]

    def __init__(
        self,
        prior: Callable[..., Stated],
        posterior: Callable[..., Stated] | None = None,
        predictive: Callable[..., Stated] | None = None,
        hyper: Mapping[str, ArrayLike] | None = None,
        data: Mapping[str, Any] | None = None,
        log_likelihood: Callable[..., Array] | None = None,
        method: str = "auto",
        *,
        draws: object = None,
    ) -> None:
        reader = None if draws is None else partial(Problem._sample_of, draws)
        parts = parts_of_families(
            prior, posterior, predictive, hyper, data, log_likelihood, method, reader
        )
        super().__init__(**vars(parts))

    @classmethod
    def of(cls, parts: Parts) -> "Problem":
        """From another builder's parts."""
        problem = cls.__new__(cls)
        Parts.__init__(problem, **vars(parts))
        return problem

    @property
    def hyper(self) -> Values:
        return plain(self.layout.values)

    @property
    def skipped(self) -> dict[str, str]:
        return {name: str(omission) for name, omission in self.omissions.items()}

    def __repr__(self) -> str:
        return f"<lpi.Problem perturbing {listing(self.layout.labels, 8)}>"
