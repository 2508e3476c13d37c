"""Any arrays, saved under any names in any dialect, come back whole or are refused."""

import csv
import io

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lpi
from lpi.files.draw_formats import load
from tests.common import generator

CHAINS, DRAWS = 2, 30
NAMES = st.from_regex(r"[a-zA-Zβ_][a-z0-9_ #%']{0,3}(\.[a-z0-9])?x", fullmatch=True)
STYLES = {
    "brackets": lambda entry: f"[{','.join(entry)}]",
    "spaced": lambda entry: f"[{', '.join(entry)}]",
    "nested": lambda entry: f"[{']['.join(entry)}]",
    "dots": lambda entry: f".{'.'.join(entry)}",
    "R": lambda entry: f".{'.'.join(entry)}.",
}
DIALECTS = [(",", "."), (",", ","), (";", ","), (";", "."), ("\t", "."), ("\t", ","), ("|", ".")]
HABITS = ["index", "title", "comments", "blank", "empty", "quoted", "CRLF", "BOM", "late spaces"]
HABITS += ["shuffled", "whole numbers first", "trailing"]


def as_text(arrays, style, start, dialect, habits):
    rng = generator(0)
    columns = {
        name + (STYLES[style]([str(i + start) for i in entry]) if entry else ""): [
            f"{x:.12g}".replace(".", dialect[1]) for x in array[(..., *entry)].ravel()
        ]
        for name, array in arrays.items()
        for entry in np.ndindex(array.shape[2:])
    }
    columns[".chain"] = np.repeat(np.arange(CHAINS) + 1, DRAWS).astype(str)
    columns[".iteration"] = np.tile(np.arange(DRAWS), CHAINS).astype(str)
    names = list(columns)
    order = np.arange(CHAINS * DRAWS)
    if "shuffled" in habits:
        names, order = rng.permutation(names).tolist(), rng.permutation(order)
    rows = [names, *([columns[name][i] for name in names] for i in order)]
    if "index" in habits:
        rows = [[str(i or ""), *row] for i, row in enumerate(rows)]
    if "trailing" in habits:
        rows = [[*row, ""] for row in rows]
    if "late spaces" in habits:
        rows[-1] = [f" {cell}" if cell else "" for cell in rows[-1]]
    buffer = io.StringIO()
    quoting = csv.QUOTE_ALL if "quoted" in habits else csv.QUOTE_MINIMAL
    csv.writer(buffer, delimiter=dialect[0], quoting=quoting).writerows(rows)
    lines = buffer.getvalue().splitlines()
    extras = {"comments": "# Elapsed: 1, 2", "blank": "", "empty": dialect[0] * (len(rows[0]) - 1)}
    for habit in sorted(habits & set(extras)):
        for place in rng.integers(0, len(lines), 2):
            lines.insert(place, extras[habit])
    lines = ["# Stan's comments begin the file", *lines] if "comments" in habits else lines
    lines = ["Draws of run 3", *lines] if "title" in habits else lines
    return "\ufeff" * ("BOM" in habits) + ("\r\n" if "CRLF" in habits else "\n").join(lines)


@settings(max_examples=20 * settings.default.max_examples)
@given(
    st.dictionaries(NAMES, st.lists(st.integers(1, 11), max_size=2), min_size=1, max_size=3),
    st.sampled_from(list(STYLES)),
    st.integers(0, 1),
    st.sampled_from(DIALECTS),
    st.sets(st.sampled_from(HABITS)),
    st.integers(-6, 6),
    st.none() | st.tuples(st.floats(0.5, 0.99), st.sampled_from(["x", "#", "SEPARATOR", '"'])),
)
def test_any_arrays_survive_any_csv(
    tmp_path_factory, shapes, style, start, dialect, habits, power, damage
):
    rng = generator(0)
    arrays = {n: 10.0**power * rng.normal(size=(CHAINS, DRAWS, *s)) for n, s in shapes.items()}
    if "whole numbers first" in habits:
        for array in arrays.values():
            array[0], array[1, :15] = array[0].round(), array[1, :15].round()
    text = as_text(arrays, style, start, dialect, habits)
    if damage:
        at = int(damage[0] * len(text))
        text = text[:at] + damage[1].replace("SEPARATOR", dialect[0]) + text[at:]
    path = tmp_path_factory.getbasetemp() / "random.csv"
    path.write_bytes(text.encode())
    try:
        found = load(path, arrays).values
    except lpi.InputError:
        assert damage
    else:
        assert found.keys() == arrays.keys()
        for name, array in arrays.items():
            assert_allclose(found[name], array, rtol=1e-9)
