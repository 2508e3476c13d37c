"""Gather columns such as `beta[1,2]` or `beta.1.2` into arrays."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from lpi.errors import InputError

_BRACKETS = re.compile(r"(.+?)((?:\[[^\[\]]+\])+)")
_DOTS = re.compile(r"(.+?)((?:\.\d+)+)\.?")


class Variable(NamedTuple):
    columns: np.ndarray  # each entry's column, in the variable's shape
    labels: list[list[str]] | None = None  # where the indices are not plain counts
    counts_from_one: bool = False


def variables(columns: Sequence[str], wanted: Collection[str]) -> dict[str, Variable]:
    """A `wanted` name is matched whole, in any letter case, before it is taken apart."""
    whole = match_case(columns, wanted)
    names = [whole[column] for column in columns]
    parsed = [(name, ()) if name in wanted else _parse(name) for name in names]
    renamed = match_case({stem for stem, _ in parsed}, wanted)
    groups: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
    for column, (stem, index) in enumerate(parsed):
        if groups[renamed[stem]].setdefault(index, column) != column:
            raise InputError(f"Two columns stand for {names[column]}. Remove one.")
    found = {}
    for name, entries in groups.items():
        if (variable := _gather(entries)) is not None:
            found[name] = variable
        elif name in wanted:
            raise InputError(
                f"The columns of {name} do not fill an array: some entries are missing or its "
                "indices differ in number. Save them all, or give each column its own prior."
            )
        else:
            found |= {names[column]: Variable(np.array(column)) for column in entries.values()}
    return found


def match_case(present: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """Each name, or the one wanted name that is absent and differs from it only in letter case."""
    absent = set(wanted) - set(present)
    counts = [Counter(name.casefold() for name in names) for names in (set(present), absent)]
    unique = {n.casefold(): n for n in absent if all(c[n.casefold()] == 1 for c in counts)}
    return {name: name if name in wanted else unique.get(name.casefold(), name) for name in present}


def _parse(name: str) -> tuple[str, tuple[str, ...]]:
    if match := _BRACKETS.fullmatch(name):
        return match[1].strip(), tuple(part.strip() for part in re.split(r",|\]\[", match[2][1:-1]))
    if match := _DOTS.fullmatch(name):
        return match[1], tuple(match[2][1:].split("."))
    return name, ()


def _gather(entries: dict[tuple[str, ...], int]) -> Variable | None:
    if len(set(map(len, entries))) > 1:
        return None
    axes = [list(dict.fromkeys(axis)) for axis in zip(*entries, strict=True)]
    if math.prod(map(len, axes)) != len(entries):
        return None
    is_count = [all(label.isdecimal() for label in axis) for axis in axes]
    axes = [
        sorted(axis, key=int) if counted else axis
        for axis, counted in zip(axes, is_count, strict=True)
    ]
    starts = set()
    for axis, counted in zip(axes, is_count, strict=True):
        start = int(axis[0]) if counted else None
        is_run = start in (0, 1) and int(axis[-1]) == start + len(axis) - 1
        if counted and not is_run and int(axis[0]) <= len(entries) + 1:
            return None  # a count with gaps, unlike years or identifiers
        starts.add(start if is_run else None)
    places = [{label: i for i, label in enumerate(axis)} for axis in axes]
    columns = np.zeros(tuple(map(len, axes)), int)
    for index, column in entries.items():
        columns[tuple(place[label] for place, label in zip(places, index, strict=True))] = column
    return Variable(columns, axes if None in starts else None, None not in starts and 1 in starts)
