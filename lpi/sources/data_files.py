"""A model's data, from a JSON object or a CSV table."""

import inspect
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lpi.errors import InputError, listing
from lpi.sources.columns import match_case
from lpi.sources.csv_files import as_numeric, is_number, read_csv, reading


def read_data(path: Path, model: Callable[..., Any]) -> dict[str, Any]:
    """The entries or columns that the model takes, as its keyword arguments."""
    parameters = inspect.signature(model).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if path.suffix.lower() == ".json":
        entries, convert = _read_json(path), lambda name, value: _json_value(name, value, path)
    else:
        table, _, decimal = read_csv(path)
        entries, convert = dict(table.items()), lambda name, column: _column(column, decimal, path)
    renamed = match_case(entries, parameters)
    named = {renamed[name]: value for name, value in entries.items()}
    required = [
        n
        for n, p in parameters.items()
        if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    if missing := [name for name in required if name not in named]:
        raise InputError(
            f"The model needs {listing(missing)}, but {path} holds {listing(list(entries), 12)}."
        )
    return {
        name: convert(name, value)
        for name, value in named.items()
        if takes_all or name in parameters
    }


def _read_json(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [n for n, count in Counter(name for name, _ in pairs).items() if count > 1]:
            raise InputError(f"{path} gives {repeated[0]!r} twice. Keep one.")
        return dict(pairs)

    try:
        with reading(path):
            content = json.loads(
                path.read_text(encoding="utf-8-sig"), object_pairs_hook=without_repeats
            )
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f'{path} must hold one object, such as {{"y": [1, 2, 3]}}.')
    return content


def _json_value(name: str, value: Any, path: Path) -> Any:
    if not isinstance(value, list):
        return value
    try:
        array = np.array(value)
    except ValueError:
        raise InputError(f"The rows of {name} in {path} differ in length.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} in {path} holds text or null. Give numbers alone, without quotes."
        )
    return array


def _column(column: Any, decimal: str, path: Path) -> np.ndarray:
    """Numbers, or for a column of words their codes 0, 1, ... in alphabetical order."""
    if column.isna().any():
        row = column.isna().to_numpy().argmax() + 1
        raise InputError(
            f"Column {column.name!r} of {path} is empty in data row {row}. Fill or drop that row."
        )
    words = column.astype(str).str.normalize("NFKC").str.split().str.join(" ").str.casefold()
    is_text = words.str.contains(r"^[^\W\d]").all() and not words.isin(["true", "false"]).all()
    if column.dtype.kind not in "biuf" and is_text and not any(map(is_number, words)):
        levels, codes = np.unique(words, return_inverse=True)
        if twins := [word for word in levels if word.endswith(".") and word[:-1] in levels]:
            raise InputError(
                f"Column {column.name!r} of {path} holds both {twins[0]!r} and {twins[0][:-1]!r}. "
                "Spell each group one way."
            )
        return codes
    values = as_numeric(column, decimal, path).to_numpy()
    # An empty row turns whole numbers into floats, which could not index an array.
    return (
        values.astype(int)
        if np.all(values == np.round(values * 1.0)) and np.abs(values).max() < 2**31
        else values
    )
