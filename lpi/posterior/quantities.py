"""The scalar quantities whose posteriors are followed: every site, or the user's functions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lpi.arrays import Values
from lpi.errors import InputError, unknown_name
from lpi.families.hyperparameters import entry_labels
from lpi.families.sample import Draws
from lpi.runtime.batching import Mapped, row_count, take
from lpi.runtime.index_checks import index_out_of_range
from lpi.runtime.precision import widen

Functions = Mapping[str, Callable[[Values], Any]]

_NOT_TRACEABLE = (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError)


class Quantities:
    def __init__(self, functions: Any, coordinates: Mapping[str, list[list[str]]]) -> None:
        functions = [functions] if isinstance(functions, str) else functions
        if isinstance(functions, list | tuple) and all(isinstance(n, str) for n in functions):
            functions = {name: partial(self._named, name) for name in functions}
        is_valid = isinstance(functions, Mapping) and all(map(callable, functions.values()))
        if functions is not None and not (is_valid and functions):
            raise InputError(
                "quantities must map names to functions of one draw, such as "
                "{'effect': lambda draw: draw['b'] - draw['a']}, or list names such as 'b[0]'."
            )
        self.functions: Functions | None = functions
        self.coordinates = coordinates
        self._mapped = Mapped(lambda draw: list(self.each(jax.tree.map(widen, draw)).values()))

    def _named(self, label: str, draw: Values) -> Any:
        """A site, or one entry of it."""
        sites = [site for site in draw if label.startswith(f"{site}[")]
        if label in draw or not sites:
            return draw[label]
        labels = self.labels({sites[0]: jnp.shape(draw[sites[0]])})
        if label.replace(", ", ",") not in labels:
            raise unknown_name(label, labels, "quantity")
        return draw[sites[0]].ravel()[labels.index(label.replace(", ", ","))]

    def check_indices(self, draw: Values) -> None:
        if fault := self.functions and index_out_of_range(
            lambda d: list(self.each(d).values()), draw
        ):
            raise InputError(f"In a quantity, {fault}. Indices count from 0.")

    def each(self, draw: Values) -> Values:
        if self.functions is None:
            return draw
        found = {}
        for name, function in self.functions.items():
            try:
                found[name] = function(draw)
            except KeyError as error:
                raise unknown_name(error.args[0], draw, f"site in the quantity {name!r}:") from None
        return found

    def vector(self, draw: Values) -> Any:
        try:
            return jnp.concatenate(
                [jnp.ravel(jnp.asarray(x, float)) for x in self.each(draw).values()]
            )
        except _NOT_TRACEABLE as error:
            raise InputError("For a family, write quantities with jax.numpy, and no if.") from error

    def labels(self, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
        return [
            label
            for name, shape in shapes.items()
            for label in entry_labels(str(name), shape, self.coordinates.get(name))
        ]

    def table(self, draws: Draws) -> tuple[list[str], np.ndarray]:
        """The labels, and a new float64 array with a row per draw."""
        if self.functions is not None:
            try:
                self.check_indices(take(draws, 0))
                columns = self._mapped(draws)
            except _NOT_TRACEABLE:
                rows = [self.each(take(draws, i)).values() for i in range(row_count(draws))]
                columns = map(np.array, zip(*rows, strict=True))
            draws = dict(zip(self.functions, columns, strict=True))
        flat = [value.reshape(len(value), -1) for value in draws.values()]
        labels = self.labels({name: value.shape[1:] for name, value in draws.items()})
        return labels, np.concatenate(flat, axis=1, dtype=np.float64)

    def usable(self, labels: list[str], is_finite: np.ndarray, varies: np.ndarray) -> np.ndarray:
        """Sites drop their fixed entries, such as a correlation's diagonal. Functions may not."""
        if self.functions is not None:
            if not is_finite.all():
                raise InputError(
                    f"The quantity {labels[int(np.argmin(is_finite))]} is NaN or infinite on part "
                    "of the posterior. Define it everywhere."
                )
            owners = np.array([x if x in self.functions else x.rpartition("[")[0] for x in labels])
            for name in dict.fromkeys(owners):
                if not varies[owners == name].any():
                    raise InputError(
                        f"The quantity {name} is constant over the posterior (or over all its "
                        "draws), so there is no change to measure. Make it depend on the draw."
                    )
        return is_finite & varies
