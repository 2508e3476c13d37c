"""Draws as ArviZ keeps them: a DataTree, InferenceData or a netCDF file."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from lpi.arrays import DrawArrays
from lpi.draws import LOG_PRIOR_NAMES, TOTAL, Draws
from lpi.errors import InputError
from lpi.files.columns import match_case
from lpi.files.csv_files import reading


def from_netcdf(path: Path, wanted: Collection[str]) -> Draws:
    saved = _in_netcdf(path, lambda tree: from_tree(tree, wanted))
    return replace(saved, log_likelihood=lambda: _in_netcdf(path, _log_likelihood))


def _group(tree: Any, name: str) -> Any:
    found = tree.children.get(name) if hasattr(tree, "children") else getattr(tree, name, None)
    return {} if found is None else found.data_vars


def _by_chain(name: Any, variable: Any) -> Any:
    if "draw" not in variable.dims:
        raise InputError(f"The variable {name} has no dimension named draw.")
    variable = variable if "chain" in variable.dims else variable.expand_dims("chain")
    return variable.transpose("chain", "draw", ...)


def _log_likelihood(tree: Any) -> DrawArrays:
    return {str(n): _by_chain(n, v).values for n, v in _group(tree, "log_likelihood").items()}


def from_tree(tree: Any, wanted: Collection[str]) -> Draws:
    posterior = _group(tree, "posterior") or getattr(tree, "data_vars", {})
    if not posterior:
        raise InputError("The ArviZ data has no posterior group.")
    renamed = match_case(list(map(str, posterior)), wanted)
    arrays = {renamed[str(n)]: _by_chain(n, v) for n, v in posterior.items()}
    log_prior = {str(n): _by_chain(n, v).values for n, v in _group(tree, "log_prior").items()}
    log_prior = {
        TOTAL if n in LOG_PRIOR_NAMES else n: v.reshape(*v.shape[:2], -1).sum(-1)
        for n, v in log_prior.items()
    }
    if totals := [name for name in arrays if name in LOG_PRIOR_NAMES and name not in wanted]:
        log_prior[TOTAL] = arrays.pop(totals[0]).values
    statistics = _group(tree, "sample_stats")
    return Draws(
        {
            name: variable.values
            for name, variable in arrays.items()
            if name in wanted or not name.endswith("__")
        },
        divergences=int(statistics["diverging"].sum()) if "diverging" in statistics else 0,
        coordinates={
            n: [list(map(str, v[dim].values)) for dim in v.dims[2:]] for n, v in arrays.items()
        },
        log_prior=log_prior,
        log_likelihood=lambda: _log_likelihood(tree),
    )


def _in_netcdf(path: Path, read: Callable[[Any], Any]) -> Any:
    import xarray

    with reading(path), path.open("rb"):
        try:
            with xarray.open_datatree(path, engine="h5netcdf") as tree:
                return read(tree)
        except OSError:
            raise InputError(f"{path} is not a netCDF-4 file, or is damaged.") from None
