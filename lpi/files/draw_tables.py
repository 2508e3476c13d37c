"""Draws with a row each: DataFrames, CmdStan CSV and plain CSV."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lpi.draws import LOG_PRIOR_NAMES, TOTAL, Draws
from lpi.errors import InputError, listing
from lpi.files.columns import variables
from lpi.files.csv_files import as_numeric, is_number, read_csv

_CHAIN = {"chain", ".chain", "chain__", "chain_id"}
_ORDER = {"draw", ".draw", "draw__", "iteration", ".iteration", "iter", "iter__", "sample"}
_APPROXIMATE = {"lp_approx__", "log_g__", ".log_weight"}


def from_csv(path: Path, wanted: Collection[str]) -> Draws:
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
    return from_table(table, wanted, path, decimal)


def _not_posterior_draws(where: Any, origin: str) -> InputError:
    return InputError(
        f"{where} is not MCMC output: it comes from {origin}. An approximation's spread would "
        "give a wrong sensitivity, so fit the model by MCMC."
    )


def from_table(table: Any, wanted: Collection[str], where: Any, decimal: str = ".") -> Draws:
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
        if dtype.kind not in "biuf" and _is_remark(names[i], table.iloc[:, i], own)
    }
    values = _as_matrix(table, names, dropped, decimal, where)
    if chain and (blank := table.iloc[:, chain[0]].isna().to_numpy()).any():
        raise InputError(f"Data row {blank.argmax() + 1} of {where} has no {names[chain[0]]}.")
    labels = (
        table.iloc[:, chain[0]].astype(str).str.strip().to_numpy()
        if chain
        else np.zeros(len(table))
    )
    _, chains, lengths = np.unique(labels, return_inverse=True, return_counts=True)
    if len(set(lengths)) != 1:
        raise InputError(
            f"The chains in {where} have {sorted(set(lengths.tolist()))} draws. "
            "Cut them to one length."
        )
    if chain:
        order = np.lexsort([*values[:, columns(_ORDER)[:1]].T, chains])
        values = values[order] if np.any(np.diff(order) != 1) else values
    values = values.reshape(len(lengths), -1, len(names))
    dropped |= {
        *columns(_ORDER),
        *columns(LOG_PRIOR_NAMES),
        *(i for i, role in enumerate(roles) if role.endswith("__")),
    }
    total = columns(LOG_PRIOR_NAMES)
    kept = [i for i in range(len(names)) if i not in dropped]
    return replace(
        gathered(values, [names[i] for i in kept], wanted, np.array(kept, int)),
        divergences=int(values[..., columns({"divergent__"})].sum()),
        log_prior={TOTAL: values[..., total[0]]} if total else {},
    )


def _is_remark(name: str, column: Any, wanted: Collection[str]) -> bool:
    stems = {name.casefold(), re.sub(r"([\[.]\d.*|\[.*)$", "", name.casefold())}
    return not (stems & set(wanted) or name.endswith("]") or any(map(is_number, column)))


def _as_matrix(
    table: Any, names: list[str], unread: Collection[int], decimal: str, where: Any
) -> np.ndarray:
    for i, dtype in enumerate(table.dtypes):
        if dtype.kind not in "biuf":
            table = table.copy(deep=False)
            table.isetitem(i, 0.0 if i in unread else as_numeric(table.iloc[:, i], decimal, where))
    values = table.to_numpy(np.float64)
    # A quantity may be undefined at some draws, but a last column that is not is a cut row.
    if 0 < np.isnan(last := values[:, -1]).sum() <= max(1, 0.01 * len(last)):
        raise InputError(
            f"Data row {np.isnan(last).argmax() + 1} of {where} has no {names[-1]} (NaN, or "
            "cut short)."
        )
    return values


def gathered(
    values: np.ndarray, names: list[str], wanted: Collection[str], columns: np.ndarray | None = None
) -> Draws:
    found = variables(names, wanted)
    columns = np.arange(len(names)) if columns is None else columns
    return Draws(
        {name: _columns_of(values, columns[variable.columns]) for name, variable in found.items()},
        coordinates={name: variable.labels for name, variable in found.items() if variable.labels},
        counts_from_one=any(variable.counts_from_one for variable in found.values()),
    )


def _columns_of(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    flat = np.ravel(columns)
    if len(flat) > 1 and (np.diff(flat) == 1).all():  # a view, where a copy would take seconds
        return values[..., flat[0] : flat[-1] + 1].reshape(*values.shape[:-1], *columns.shape)
    return values.take(columns, axis=-1)
