"""Draws as samplers save them: dicts, ArviZ trees, DataFrames, netCDF, CmdStan and plain CSV."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lpi.errors import InputError, listing
from lpi.families.sample import Draws
from lpi.sources.columns import match_case, variables
from lpi.sources.csv_files import as_numeric, is_number, read_csv, reading

TOTAL = ""  # the key of a log prior that covers every variable

_CHAIN = {"chain", ".chain", "chain__", "chain_id"}
_ORDER = {"draw", ".draw", "draw__", "iteration", ".iteration", "iter", "iter__", "sample"}
_LOG_PRIOR = {"lprior", "log_prior"}
_APPROXIMATE = {"lp_approx__", "log_g__", ".log_weight"}


@dataclass(frozen=True)
class Saved:
    draws: Draws
    has_chains: bool = True  # False where the shapes must tell
    divergences: int = 0
    coordinates: dict[str, list[list[str]]] = field(default_factory=dict)
    log_prior: Draws = field(default_factory=dict)  # each shaped (chain, draw)
    counts_from_one: bool = False
    log_likelihood: Callable[[], Draws] = dict  # it can be large, so it is read only if needed


def load(source: Any, wanted: Collection[str]) -> Saved:
    """`wanted` holds the prior's names, which are never taken for a sampler's own columns."""
    if isinstance(source, str | os.PathLike):
        return _from_file(Path(source), wanted)
    if isinstance(source, list | tuple) and source:
        return _join([load(part, wanted) for part in source], source)
    if hasattr(source, "columns"):
        return _from_table(source, wanted, "the DataFrame")
    if hasattr(source, "data_vars") or hasattr(source, "posterior"):
        return _from_tree(source, wanted)
    if isinstance(source, Mapping) and source:
        return _from_dict(source, wanted)
    raise InputError(
        "draws must be a dict of arrays shaped (chain, draw, ...), a DataTree, InferenceData, "
        "a DataFrame, or the path or paths of netCDF or CSV files."
    )


def _from_dict(source: Mapping[str, Any], wanted: Collection[str]) -> Saved:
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
        gathered = _gathered(
            np.stack([arrays.pop(name) for name in entries], axis=-1), entries, wanted
        )
        return replace(gathered, draws=arrays | gathered.draws, has_chains=False)
    return Saved(arrays, has_chains=False)


def _from_file(path: Path, wanted: Collection[str]) -> Saved:
    if path.suffix.lower() in (".nc", ".nc4", ".netcdf", ".h5"):
        saved = _in_netcdf(path, lambda tree: _from_tree(tree, wanted))
        return replace(saved, log_likelihood=lambda: _in_netcdf(path, _log_likelihood))
    table, comments, decimal = read_csv(path)
    settings = dict(re.findall(r"#\s*(\w+)\s*=\s*(\w+)", comments)[::-1])
    if settings.get("method", "sample") not in ("sample", "sampling"):
        raise _not_posterior_draws(path, f"Stan's method {settings['method']}")
    if "num_samples" in settings:
        thin, has_warmup = (
            int(settings.get("thin", 1)),
            settings.get("save_warmup") in ("1", "true"),
        )
        warmup = math.ceil(int(settings.get("num_warmup", 0)) / thin) * has_warmup
        expected = warmup + math.ceil(int(settings["num_samples"]) / thin)
        if len(table) != expected:
            raise InputError(
                f"{path} has {len(table):,} rows of draws but its header promises {expected:,}. "
                "It is cut short or damaged: run the sampler again."
            )
        table = table.iloc[warmup:]
    elif settings.get("save_warmup") in ("1", "true"):  # as RStan writes it
        table = table.iloc[
            math.ceil(int(settings.get("warmup", 0)) / int(settings.get("thin", 1))) :
        ]
    return _from_table(table, wanted, path, decimal)


def _in_netcdf(path: Path, read: Callable[[Any], Any]) -> Any:
    import xarray

    with reading(path), path.open("rb"):
        try:
            with xarray.open_datatree(path, engine="h5netcdf") as tree:
                return read(tree)
        except OSError:
            raise InputError(f"{path} is not a netCDF-4 file, or is damaged.") from None


def _not_posterior_draws(where: Any, origin: str) -> InputError:
    return InputError(
        f"{where} is not MCMC output: it comes from {origin}. An approximation's spread would "
        "give a wrong sensitivity, so fit the model by MCMC."
    )


def _from_table(table: Any, wanted: Collection[str], where: Any, decimal: str = ".") -> Saved:
    if any(str(name).lower() in _CHAIN for name in table.index.names):
        table = table.reset_index()
    names = [str(name).strip() for name in table.columns]
    own = {name.casefold() for name in wanted}
    roles = ["" if name.casefold() in own else name.casefold() for name in names]
    if found := _APPROXIMATE & set(roles):
        raise _not_posterior_draws(
            where, f"an approximate or weighted method ({listing(sorted(found))})"
        )

    def columns(kinds: Collection[str]) -> list[int]:
        return [i for i, role in enumerate(roles) if role in kinds]

    chain = columns(_CHAIN)[:1]
    dropped = {*columns(_CHAIN), *columns({"index", "unnamed: 0"})}
    dropped |= {
        i
        for i, dtype in enumerate(table.dtypes)
        if dtype.kind not in "biuf" and not any(map(is_number, table.iloc[:, i]))
    }  # remarks
    values = _as_matrix(table, names, dropped, decimal, where)
    labels = (
        table.iloc[:, chain[0]].astype(str).str.strip().to_numpy()
        if chain
        else np.zeros(len(table))
    )
    _, chains, lengths = np.unique(labels, return_inverse=True, return_counts=True)
    if len(set(lengths)) != 1:
        raise InputError(
            f"The chains in {where} have {sorted(set(lengths.tolist()))} draws. Cut them to "
            "one length."
        )
    if chain:
        order = np.lexsort([*values[:, columns(_ORDER)[:1]].T, chains])
        values = values[order] if np.any(np.diff(order) != 1) else values
    values = values.reshape(len(lengths), -1, len(names))
    dropped |= {
        *columns(_ORDER),
        *columns(_LOG_PRIOR),
        *(i for i, role in enumerate(roles) if role.endswith("__")),
    }
    total = columns(_LOG_PRIOR)
    kept = [i for i in range(len(names)) if i not in dropped]
    return replace(
        _gathered(values, [names[i] for i in kept], wanted, np.array(kept, int)),
        divergences=int(values[..., columns({"divergent__"})].sum()),
        log_prior={TOTAL: values[..., total[0]]} if total else {},
    )


def _as_matrix(
    table: Any, names: list[str], unread: Collection[int], decimal: str, where: Any
) -> np.ndarray:
    for i, dtype in enumerate(table.dtypes):
        if dtype.kind not in "biuf":
            table = table.copy(deep=False)
            table.isetitem(i, 0.0 if i in unread else as_numeric(table.iloc[:, i], decimal, where))
    values = table.to_numpy(np.float64)
    # A quantity may be undefined at some draws, but a last column that is not is a cut row.
    if np.isnan(last := values[:, -1]).any() and np.isnan(last).mean() < 0.01:
        raise InputError(
            f"Data row {np.isnan(last).argmax() + 1} of {where} has no {names[-1]} (NaN, or "
            "cut short)."
        )
    return values


def _gathered(
    values: np.ndarray, names: list[str], wanted: Collection[str], columns: np.ndarray | None = None
) -> Saved:
    found = variables(names, wanted)
    columns = np.arange(len(names)) if columns is None else columns
    return Saved(
        {name: _columns_of(values, columns[variable.columns]) for name, variable in found.items()},
        coordinates={name: variable.labels for name, variable in found.items() if variable.labels},
        counts_from_one=any(variable.counts_from_one for variable in found.values()),
    )


def _columns_of(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    flat = np.ravel(columns)
    if len(flat) > 1 and (np.diff(flat) == 1).all():  # a view, where a copy would take seconds
        return values[..., flat[0] : flat[-1] + 1].reshape(*values.shape[:-1], *columns.shape)
    return values.take(columns, axis=-1)


def _group(tree: Any, name: str) -> Any:
    found = tree.children.get(name) if hasattr(tree, "children") else getattr(tree, name, None)
    return {} if found is None else found.data_vars


def _by_chain(name: Any, variable: Any) -> Any:
    if "draw" not in variable.dims:
        raise InputError(f"The variable {name} has no dimension named draw.")
    variable = variable if "chain" in variable.dims else variable.expand_dims("chain")
    return variable.transpose("chain", "draw", ...)


def _log_likelihood(tree: Any) -> Draws:
    return {str(n): _by_chain(n, v).values for n, v in _group(tree, "log_likelihood").items()}


def _from_tree(tree: Any, wanted: Collection[str]) -> Saved:
    posterior = _group(tree, "posterior") or getattr(tree, "data_vars", {})
    if not posterior:
        raise InputError("The ArviZ data has no posterior group.")
    renamed = match_case(list(map(str, posterior)), wanted)
    arrays = {renamed[str(n)]: _by_chain(n, v) for n, v in posterior.items()}
    log_prior = {str(n): _by_chain(n, v).values for n, v in _group(tree, "log_prior").items()}
    log_prior = {
        TOTAL if n in _LOG_PRIOR else n: v.reshape(*v.shape[:2], -1).sum(-1)
        for n, v in log_prior.items()
    }
    if totals := [name for name in arrays if name in _LOG_PRIOR and name not in wanted]:
        log_prior[TOTAL] = arrays.pop(totals[0]).values
    statistics = _group(tree, "sample_stats")
    return Saved(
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


def _join(parts: Sequence[Saved], sources: Sequence[Any]) -> Saved:
    """One or more chains from each."""

    def chained(part: Saved) -> Draws:
        return part.draws if part.has_chains else {name: v[None] for name, v in part.draws.items()}

    def shapes(part: Saved) -> Any:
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

    def joined(each: Sequence[Draws]) -> Draws:
        shared = [name for name in each[0] if all(name in one for one in each)]
        return {name: np.concatenate([one[name] for one in each]) for name in shared}

    return replace(
        first,
        draws=joined(list(map(chained, parts))),
        has_chains=True,
        divergences=sum(part.divergences for part in parts),
        log_prior=joined([part.log_prior for part in parts]),
        log_likelihood=lambda: joined([part.log_likelihood() for part in parts]),
    )
