"""Load draws from one source of any format, or from several that hold a chain each."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lpi.arrays import DrawArrays
from lpi.draws import Draws
from lpi.errors import InputError
from lpi.files.draw_tables import from_csv, from_table, gathered
from lpi.files.draw_trees import from_netcdf, from_tree


def load(source: Any, wanted: Collection[str]) -> Draws:
    """`wanted` holds the prior's names, which are never taken for a sampler's own columns."""
    if isinstance(source, str | os.PathLike):
        is_netcdf = Path(source).suffix.lower() in (".nc", ".nc4", ".netcdf", ".h5")
        return (from_netcdf if is_netcdf else from_csv)(Path(source), wanted)
    if isinstance(source, list | tuple) and source:
        return _join([load(part, wanted) for part in source], source)
    if hasattr(source, "columns"):
        return from_table(source, wanted, "the DataFrame")
    if hasattr(source, "data_vars") or hasattr(source, "posterior"):
        return from_tree(source, wanted)
    if isinstance(source, Mapping) and source:
        return _from_dict(source, wanted)
    raise InputError(
        "draws must be a dict of arrays shaped (chain, draw, ...), a DataTree, InferenceData, "
        "a DataFrame, or the path or paths of netCDF or CSV files."
    )


def _from_dict(source: Mapping[str, Any], wanted: Collection[str]) -> Draws:
    arrays = {}
    for name, value in source.items():
        try:
            array = np.asarray(value)
        except ValueError:
            raise InputError(f"The chains of {name} differ in length. Cut them to one.") from None
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise InputError(f"The draws of {name} must be an array of numbers (chain, draw, ...).")
        if name in wanted or not str(name).endswith("__"):
            arrays[str(name)] = array
    entries = [name for name in arrays if name.endswith("]") and name not in wanted]
    if entries and len({arrays[name].shape for name in entries}) == 1:
        found = gathered(np.stack([arrays.pop(name) for name in entries], axis=-1), entries, wanted)
        return replace(found, values=arrays | found.values, has_chains=False)
    return Draws(arrays, has_chains=False)


def _join(parts: Sequence[Draws], sources: Sequence[Any]) -> Draws:
    """One or more chains from each."""

    def chained(part: Draws) -> DrawArrays:
        return (
            part.values if part.has_chains else {name: v[None] for name, v in part.values.items()}
        )

    def shapes(part: Draws) -> Any:
        return {name: value.shape[1:] for name, value in chained(part).items()}

    first = parts[0]
    titles = [
        str(s) if isinstance(s, str | os.PathLike) else f"item {i}" for i, s in enumerate(sources)
    ]
    if len(set(titles)) < len(titles):
        raise InputError("A file of draws is listed twice, which would understate the errors.")
    for part, title in zip(parts, titles, strict=True):
        if shapes(part) != shapes(first) or part.coordinates != first.coordinates:
            raise InputError(
                f"{title} and {titles[0]} differ in their variables or their number of draws."
            )

    def joined(each: Sequence[DrawArrays]) -> DrawArrays:
        shared = [name for name in each[0] if all(name in one for one in each)]
        return {name: np.concatenate([one[name] for one in each]) for name in shared}

    return replace(
        first,
        values=joined(list(map(chained, parts))),
        has_chains=True,
        divergences=sum(part.divergences or 0 for part in parts),
        log_prior=joined([part.log_prior for part in parts]),
        log_likelihood=lambda: joined([part.log_likelihood() for part in parts]),
    )
