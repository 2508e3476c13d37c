"""A fit as an ArviZ DataTree, with the `log_prior` group that power-scaling needs."""

from typing import TYPE_CHECKING, Any

import numpy as np

from lpi.models.builder import ModelProblem
from lpi.models.likelihood import observed_sites
from lpi.runtime.batching import Mapped

if TYPE_CHECKING:
    import xarray


def as_datatree(problem: ModelProblem) -> "xarray.DataTree":
    import xarray

    sample = problem.posterior
    priors = Mapped(lambda draw: {site.name: site.log_prob({}, draw) for site in problem.varying})
    groups = {
        "posterior": sample.flat,
        "log_prior": priors({n: sample.flat[n] for n in sample.needed}),
    }
    if sites := observed_sites(problem.program):
        _, log_likelihood, draws = problem.observations()
        terms = Mapped(log_likelihood, 512)(draws)
        pieces = np.split(
            terms, np.cumsum([np.prod(site.elements, dtype=int) for site in sites])[:-1], axis=1
        )
        groups["log_likelihood"] = {
            s.name: x.reshape(-1, *s.elements) for s, x in zip(sites, pieces, strict=True)
        }

    def dataset(arrays: dict[str, np.ndarray]) -> Any:
        variables, coordinates = (
            {},
            dict(zip(("chain", "draw"), map(np.arange, sample.shape), strict=True)),
        )
        for name, value in arrays.items():
            # A tree reads "/" as a path, and keeps these two names for its dimensions.
            title = name.replace("/", ".") + "_" * (name in ("chain", "draw"))
            dims = [f"{title}_dim_{axis}" for axis in range(value.ndim - 1)]
            variables[title] = (
                ("chain", "draw", *dims),
                value.reshape(*sample.shape, *value.shape[1:]),
            )
            labels: Any = problem.coordinates.get(name) or map(np.arange, value.shape[1:])
            coordinates |= dict(zip(dims, labels, strict=False))
        return xarray.Dataset(variables, coordinates)

    return xarray.DataTree.from_dict({name: dataset(arrays) for name, arrays in groups.items()})
