"""A fit as an ArviZ DataTree, with the `log_prior` group that power-scaling needs."""

from typing import TYPE_CHECKING, Any

import numpy as np

from lpi.errors import InputError
from lpi.problem import Problem
from lpi.runtime.batching import Mapped
from lpi.sampling.sample import Sample

if TYPE_CHECKING:
    import xarray


def as_datatree(problem: Problem) -> "xarray.DataTree":
    import xarray

    sample = problem.posterior
    if problem.log_priors is None or not isinstance(sample, Sample):
        raise InputError("to_arviz needs a fit or draws; a Problem of families has none.")
    priors = Mapped(problem.log_priors)
    groups = {
        "posterior": sample.flat,
        "log_prior": priors({n: sample.flat[n] for n in sample.needed}),
    }
    if sites := problem.observed:
        _, log_likelihood, draws = problem.observations()
        terms = Mapped(log_likelihood, 512)(draws)
        pieces = np.split(
            terms, np.cumsum([np.prod(shape, dtype=int) for shape in sites.values()])[:-1], axis=1
        )
        groups["log_likelihood"] = {
            name: x.reshape(-1, *sites[name]) for name, x in zip(sites, pieces, strict=True)
        }

    def dataset(arrays: dict[str, np.ndarray]) -> "xarray.Dataset":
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
            labels: Any = sample.draws.coordinates.get(name) or map(np.arange, value.shape[1:])
            coordinates |= dict(zip(dims, labels, strict=False))
        return xarray.Dataset(variables, coordinates)

    return xarray.DataTree.from_dict({name: dataset(arrays) for name, arrays in groups.items()})
