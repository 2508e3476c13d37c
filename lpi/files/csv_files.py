"""Read a CSV file as people, R, Stan and spreadsheets write it, or say why it is ambiguous."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lpi.errors import InputError
from lpi.runtime.patches import ignoring

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_SAMPLE_LINES = 40
_SAMPLE_CHARACTERS = 500_000
_NUMBER = re.compile(r"[-+−]?(\d+([.,]\d*)*|[.,]\d+)([eE][-+]?\d+)?")
_COMMENT = re.compile(r"#(?![A-Z/]+[0!?A])")  # but not #N/A or #DIV/0!


class CsvFile(NamedTuple):
    table: "DataFrame"  # without an index column or empty rows
    comments: str  # those above the first rows
    decimal: str


@contextmanager
def reading(path: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV or JSON in UTF-8.") from None


def read_csv(path: Path) -> CsvFile:
    import pandas

    comments, lines = [], []
    for number, line in _lines(path):
        if _COMMENT.match(line):
            comments.append(line)
        elif line.strip(' \t\r\n,;|"'):
            lines.append((number, line.rstrip("\r\n")))
            if len(lines) >= min(_SAMPLE_LINES, 6 + _SAMPLE_CHARACTERS // len(line)):
                break
    if not lines:
        raise InputError(f"{path} holds no rows.")
    separator = _separator([line for _, line in lines])
    rows = [_cells(line, separator) for _, line in lines]
    first = _first_data_row(rows, path)
    names = _column_names(rows[first - 1], rows[first:], path)
    start = lines[first][0]
    decimal = _decimal_mark(rows[first:], separator, path) or _decimal_mark(
        _rows_with_marks(path, start, separator), separator, path
    )
    decimal = decimal or "."
    options: dict[str, Any] = {"sep": r"\s+"} if separator == " " else {"sep": separator}
    options |= {"decimal": "." if separator == "," else decimal, "header": None, "skiprows": start}
    if comments:  # pandas' own comment= would also cut a row at a cell such as "Ward #3"
        options["skiprows"] = [i for i, line in _lines(path) if i < start or _COMMENT.match(line)]
    options["skipinitialspace"] = any(f"{separator} " in line for _, line in lines[first:])
    # low_memory=False would silence this too, at the price of pandas' parallel reader.
    mixed_types = ignoring(pandas.errors.DtypeWarning)
    try:
        with reading(path), mixed_types:
            table = pandas.read_csv(path, encoding="utf-8-sig", **options)
    except pandas.errors.ParserError as error:
        raise InputError(f"{path} has rows of different lengths: {str(error).strip()}.") from None
    if table.shape[1] > len(names):
        if table.iloc[:, len(names) :].notna().any(axis=None):
            raise InputError(f"{path} has rows with more values than its header has names.")
        table = table.iloc[:, : len(names)]
    table.columns = names[: table.shape[1]]
    if table.iloc[:, -1].isna().any():
        table = table.dropna(how="all")
    if "" in names:
        _check_row_names(table.iloc[:, names.index("")], path)
        table = table.drop(columns="")
    return CsvFile(table, "".join(comments), decimal)


def as_numeric(column: "Series", decimal: str, where: Any) -> "Series":
    """Raises on the first entry that is neither a number nor empty."""
    import pandas

    if column.dtype.kind in "biuf":
        return column
    text = column.astype("string").str.strip().replace("", None).str.replace("−", "-")
    text = text.str.lower().replace({"true": "1", "false": "0"})
    numbers = pandas.to_numeric(text.str.replace(decimal, "."), errors="coerce")
    if (wrong := numbers.isna() & text.notna()).any():
        row = int(wrong.to_numpy().argmax())
        raise InputError(
            f"Column {column.name!r} of {where} holds {column.iloc[row]!r} in data row {row + 1}, "
            "which is not a plain number. Correct or remove it."
        )
    return numbers.astype(float if numbers.isna().any() or numbers.dtype.kind == "f" else int)


def is_number(cell: Any) -> bool:
    return bool(_NUMBER.fullmatch(str(cell).strip()))


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        yield from enumerate(file)


def _rows_with_marks(path: Path, start: int, separator: str) -> list[list[str]]:
    """For a table that begins with whole numbers."""
    marked = re.compile(
        r'\d\.\d|"[-+]?\d+,\d+(?:[eE][-+]?\d+)?"' if separator == "," else r"\d[.,]\d"
    )
    lines = (
        x for i, x in _lines(path) if i >= start and marked.search(x) and not _COMMENT.match(x)
    )
    return [_cells(line, separator) for line in itertools.islice(lines, _SAMPLE_LINES)]


def _separator(lines: list[str]) -> str:
    """Judged on the last lines, past any title. A comma may be a decimal mark: it comes late."""
    bare = [re.sub(r'"[^"]*"', "x", line).strip(" ") for line in lines[len(lines) // 2 :]]
    found = (mark for mark in "\t;|, " if sum(mark in line for line in bare) > len(bare) / 2)
    return next(found, ",")


def _cells(line: str, separator: str) -> list[str]:
    cells = [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]
    return list(itertools.dropwhile(lambda cell: not cell, cells[::-1]))[::-1]


def _first_data_row(rows: list[list[str]], path: Path) -> int:
    """The first with a number that is about as wide as the table. The header is just above it."""
    width = sorted(map(len, rows[len(rows) // 2 :]))[len(rows) // 4]
    for index, (above, row) in enumerate(itertools.pairwise(rows), 1):
        names = [name for name in above if name]
        is_header = 2 * len(names) >= width and not any(map(is_number, names))
        if is_header and any(map(is_number, row)):
            return index
    if not any(is_number(cell) for row in rows for cell in row):  # words alone, as yes and no
        for index, row in enumerate(rows[:-1], 1):
            if len(row) == width:
                return index
    raise InputError(
        f"{path} needs a header row that names its columns, with rows of numbers below."
    )


def _column_names(header: list[str], rows: list[list[str]], path: Path) -> list[str]:
    width = max(map(len, rows))
    # R's write.table gives its row names no header.
    if width == len(header) + 1 and [row[0] for row in rows] == [
        str(i + 1) for i in range(len(rows))
    ]:
        header = ["", *header]
    if width != len(header):
        raise InputError(
            f"The header of {path} names {len(header):,} columns but its rows hold {width:,} "
            "values. The file is damaged, has an empty last column, or uses commas both between "
            "columns and as decimal marks."
        )
    header = ["" if re.fullmatch(r"Unnamed: 0(\.\d+)?", name) else name for name in header]
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise InputError(
            f"{path} has two columns named {next(n for n in names if names.count(n) > 1)!r}."
        )
    return header


def _decimal_mark(rows: list[list[str]], separator: str, path: Path) -> str:
    """Empty if no number has one."""
    numbers = [cell for row in rows for cell in row[:500] if is_number(cell)]
    marked = {mark: [cell for cell in numbers if mark in cell] for mark in ".,"}
    if marked["."] and marked[","]:
        raise InputError(
            f"{path} mixes points and commas in numbers ({marked['.'][0]}, {marked[','][0]}). "
            "Save it with one decimal mark and no thousands separators."
        )
    mark = "," if marked[","] else "."
    could_group = [re.fullmatch(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+", cell) for cell in marked[mark]]
    if could_group and all(could_group) and (mark == ",") != (separator == ";"):
        raise InputError(
            f"In {path}, {marked[mark][0]} could hold a decimal mark or a thousands separator. "
            "Save it with commas between columns, decimal points and no thousands separators."
        )
    return mark if marked[mark] else ""


def _check_row_names(column: "Series", path: Path) -> None:
    if column.dtype.kind not in "iuf" and is_number(column.iloc[0]):
        as_numeric(column.rename("row names"), ".", path)  # a row of totals, say
