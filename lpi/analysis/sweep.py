"""Evaluate a problem over a grid or a list of points, in blocks, into an xarray Dataset."""

import math
import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from lpi.analysis.evaluate import Evaluator
from lpi.arrays import Points
from lpi.errors import InputError, unknown_name
from lpi.families.hyperparameters import as_numbers, entry_labels
from lpi.numerics.summaries import QUANTILES
from lpi.posterior.interface import SUMMARIES, WEIGHTS
from lpi.problem import Problem
from lpi.runtime.batching import sweeping

if TYPE_CHECKING:
    import xarray

_SURVEYED = 64
_BLOCK_NUMBERS = 2**24
_KEPT_WHEN_UNRELIABLE = ("reliable", *WEIGHTS)
Axes = Mapping[str, ArrayLike]


class Design:
    """The points of a sweep, made one block at a time."""

    def __init__(self, problem: Problem, grid: Axes | None, points: Axes | None) -> None:
        given = points if grid is None else grid
        given = dict(given.items()) if given is not None and hasattr(given, "columns") else given
        if (grid is None) == (points is None) or not isinstance(given, Mapping) or not given:
            raise InputError(
                "Give either grid or points: a dict, not empty, from hyperparameter to values."
            )
        self.problem, self.is_grid = problem, grid is not None
        self._entries = {
            label: (name, index)
            for name, shape in ((name, np.shape(value)) for name, value in problem.base.items())
            if any(str(key).startswith(f"{name}[") for key in given)
            for label, index in zip(entry_labels(name, shape), np.ndindex(shape), strict=True)
        }
        self.axes = {name: self._read(name, values) for name, values in given.items()}
        self.names = list(dict.fromkeys(self._entries.get(n, (n,))[0] for n in self.axes))
        lengths = {name: len(values) for name, values in self.axes.items()}
        if not self.is_grid and len(set(lengths.values())) > 1:
            raise InputError(
                f"The arrays in points must share their first axis; they have {lengths}."
            )
        self.shape = tuple(lengths.values()) if self.is_grid else (next(iter(lengths.values())),)
        self.dims = tuple(self.axes) if self.is_grid else (_free_name("point", self.axes),)
        self.count = math.prod(self.shape)

    def at(self, index: np.ndarray | slice) -> Points:
        places: Any = [index] * len(self.axes)
        if self.is_grid:
            flat = np.arange(*index.indices(self.count)) if isinstance(index, slice) else index
            places = np.unravel_index(flat, self.shape)
        chosen = {
            name: v[place] for (name, v), place in zip(self.axes.items(), places, strict=True)
        }
        points = {name: value for name, value in chosen.items() if name not in self._entries}
        for label in set(chosen) - set(points):
            name, entry = self._entries[label]
            whole = (self.problem.base | points)[name]
            shape = (len(chosen[label]), *np.shape(self.problem.base[name]))
            points[name] = np.array(np.broadcast_to(whole, shape), float)
            points[name][(slice(None), *entry)] = chosen[label]
        return points

    def outline(self) -> Points:
        """Both ends of each axis, at either end of the others, and points spread between."""
        spread = np.linspace(0, self.count - 1, _SURVEYED).astype(int)
        lengths = np.array(self.shape) - 1
        ends = np.ravel_multi_index(tuple(np.diag(lengths)), self.shape)
        return self.at(np.unique(np.concatenate([spread, ends, self.count - 1 - ends])))

    def _read(self, name: str, values: ArrayLike) -> np.ndarray:
        problem = self.problem
        if name not in problem.base and name not in self._entries:
            if name in problem.skipped:
                raise InputError(
                    f"{name} is not perturbed ({problem.skipped[name]}). Name it in hyper."
                )
            raise unknown_name(name, problem.base, "hyperparameter")
        base = np.asarray(0.0 if name in self._entries else problem.base[name])
        array = as_numbers(f"The values of {name}", values)
        if not array.size:
            raise InputError(f"The sweep is empty: {name} has no values.")
        array = array[None] if self.is_grid and array.shape == base.shape else array
        if array.shape[1:] != base.shape or not array.ndim:
            raise InputError(
                f"The values of {name} have shape {array.shape}; they need one axis of points and "
                f"then its own shape, {base.shape}."
            )
        is_count = base.dtype.kind in "iu" and np.array_equal(array, np.round(array))
        # Unlike the base's Python integer, int64 overflows and has no negative powers.
        is_count = is_count and (base.ndim > 0 or not problem.takes_floats(name))
        return array.astype(np.int64) if is_count else array


def sweep(evaluator: Evaluator, design: Design, keep: Collection[str] | None) -> "xarray.Dataset":
    import xarray

    wanted = _wanted(evaluator, keep)
    labels = evaluator.problem.layout.labels
    extra = {"posterior_direction": (_free_name("label", design.axes), labels)}
    for name in set(SUMMARIES) & set(wanted):
        extra[name] = _free_name("quantity", design.axes), evaluator.posterior.labels
    widths = {name: (len(extra[name][1]),) if name in extra else () for name in wanted}
    kinds = {name: bool if name in ("reliable", "refitted") else np.float64 for name in wanted}
    _check_size(design, sum(np.dtype(kinds[n]).itemsize * math.prod(widths[n]) for n in wanted))
    results = {name: np.empty((design.count, *widths[name]), kinds[name]) for name in wanted}

    numbers = (
        len(labels) ** 2
        + sum(map(math.prod, widths.values()))
        + sum(v[0].size for v in design.axes.values())
    )

    evaluator.survey(design.outline())
    bar = tqdm(total=design.count, unit="point", delay=3, leave=False, desc="lpi.sweep")
    with sweeping(), bar:
        _fill(results, evaluator, design, max(1, _BLOCK_NUMBERS // numbers), bar)
    variables = {
        name: (
            design.dims + ((extra[name][0],) if name in extra else ()),
            value.reshape(design.shape + widths[name]),
        )
        for name, value in results.items()
    }
    coordinates: dict[str, Any] = {
        extra[name][0]: extra[name][1] for name in wanted if name in extra
    }
    for name, values in design.axes.items():
        own = tuple(f"{name}_dim_{axis}" for axis in range(values.ndim - 1))
        title = f"{name}_value" if (own and design.is_grid) or name in variables else name
        coordinates[title] = ((name if design.is_grid else design.dims[0], *own), values)
    base = {f"base_{n}": float(v) for n, v in evaluator.base.items() if not v.ndim}
    return xarray.Dataset(variables, coordinates, base)


def _fill(
    results: dict[str, np.ndarray],
    evaluator: Evaluator,
    design: Design,
    largest: int,
    progress: tqdm,
) -> None:
    size = min(largest, evaluator.points_at_once)
    for start in range(0, design.count, size):
        where = slice(start, min(start + size, design.count))
        found = evaluator.evaluate(design.at(where), list(results))
        failed = np.flatnonzero(~found["reliable"])
        for name in results:
            if name not in _KEPT_WHEN_UNRELIABLE:
                found[name][failed] = np.nan
            if size >= design.count:
                results[name] = found[name]
            else:
                results[name][where] = found[name]
        progress.update(where.stop - start)


def _wanted(evaluator: Evaluator, keep: Collection[str] | None) -> list[str]:
    if keep is None:
        # A family's quantiles take an integral at each point, so they wait to be asked for.
        return [name for name in evaluator.available if evaluator.sample or name not in QUANTILES]
    keep = [keep] if isinstance(keep, str) else list(keep)
    for name in keep:
        if name not in evaluator.available:
            raise unknown_name(name, evaluator.available, "variable for this problem:")
    return list(dict.fromkeys([*keep, "reliable"]))


def _check_size(design: Design, bytes_per_point: int) -> None:
    size = design.count * bytes_per_point
    memory = (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if hasattr(os, "sysconf")
        else 2**36
    )
    if size > 0.8 * memory:
        raise InputError(
            f"The result for {design.count:,} points would take {size / 1e9:,.0f} GB, and this "
            f"machine has {memory / 1e9:.0f} GB. Use a coarser grid, or keep= fewer variables."
        )


def _free_name(name: str, taken: Collection[str]) -> str:
    return _free_name(name + "_", taken) if name in taken else name
