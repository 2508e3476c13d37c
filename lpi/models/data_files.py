"""A model's data, from a JSON object or a CSV table."""

import inspect
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lpi.errors import InputError, listing
from lpi.files.columns import match_case
from lpi.files.csv_files import as_numeric, is_number, read_csv, reading
from lpi.models.model import Model
from lpi.models.program import Program

_SMALL = 100


def read_data(
    path: Path, model: Callable[..., Any], tell: Callable[[str], Any] = lambda text: None
) -> dict[str, Any]:
    """The entries or columns that the model takes, as its keyword arguments."""
    parameters = inspect.signature(model).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if path.suffix.lower() == ".json":
        entries, convert = _read_json(path), lambda name, value: _json_value(name, value, path)
    else:
        table, _, decimal = read_csv(path)
        entries, convert = (
            dict(table.items()),
            lambda _, column: _column(column, decimal, path, tell),
        )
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
    data = {n: convert(n, value) for n, value in named.items() if takes_all or n in parameters}
    if coded := [name for name, value in data.items() if isinstance(value, _Codes)]:
        _takes(model, data)
        data |= {name: np.asarray(data[name]) for name in coded}
    for name, value in data.items():
        # JAX's int32 overflows silently, so large integers stay such only where they must.
        if (
            isinstance(value, np.ndarray)
            and value.dtype.kind == "i"
            and np.any(abs(value) > _SMALL)
        ):
            floats = value.astype(float)
            data[name] = floats if _takes(model, data | {name: floats}) else value
    return data


class _Codes(np.ndarray):
    """NumPy would say that no code equals a word, and the model would run on."""

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, str):
            raise InputError(
                f"The model compares a column with {other!r}, but words arrive as codes 0, 1, ... "
                "in alphabetical order. Compare it with the code."
            )
        return np.asarray(self) == other

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)


def _takes(function: Callable[..., Any], data: dict[str, Any]) -> bool:
    model = Model(function, (), data)
    try:
        Program(model)
    except InputError:
        raise
    except Exception:  # the user's code; a fault of its own shows when it is next run
        return False
    return True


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
    if array.dtype == object and all(isinstance(x, int | float) for x in array.flat):
        array = array.astype(float)  # integers past 64 bits
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} in {path} holds text or null. Give numbers alone, without quotes."
        )
    return _whole_as_integers(array)


def _column(column: Any, decimal: str, path: Path, tell: Callable[[str], Any]) -> np.ndarray:
    """Numbers, or for a column of words their codes 0, 1, ... in alphabetical order."""
    if column.isna().any():
        row = column.isna().to_numpy().argmax() + 1
        raise InputError(
            f"Column {column.name!r} of {path} is empty in data row {row}, or holds a word for a "
            "missing value, such as NA or None. Fill or drop that row."
        )
    words = column.astype(str).str.normalize("NFKC").str.split().str.join(" ").str.casefold()
    if words.isin(["true", "false"]).all():
        return (words == "true").to_numpy()
    is_text = words.str.contains(r"^[^\W\d]").all()
    if column.dtype.kind not in "biuf" and is_text and not any(map(is_number, words)):
        levels, codes = np.unique(words, return_inverse=True)
        if twins := [word for word in levels if word.endswith(".") and word[:-1] in levels]:
            raise InputError(
                f"Column {column.name!r} of {path} holds both {twins[0]!r} and {twins[0][:-1]!r}. "
                "Spell each group one way."
            )
        tell(f"Coded {column.name}: {listing([f'{x} = {i}' for i, x in enumerate(levels)], 8)}.")
        return codes.view(_Codes)
    return _whole_as_integers(as_numeric(column, decimal, path).to_numpy())


def _whole_as_integers(values: np.ndarray) -> np.ndarray:
    """So that they can index an array, however they were written."""
    if values.dtype == bool:
        return values
    is_whole = np.all((values == np.round(values * 1.0)) & (np.abs(values) < 2**31))
    return values.astype(int if is_whole else float)
