"""The scalar quantities whose posteriors are followed: every site, or the user's functions."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence, ValuesView
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lpi.arrays import Array, DrawArrays, PyTree, Values
from lpi.errors import InputError, unknown_name
from lpi.families.hyperparameters import entry_labels
from lpi.runtime.batching import Mapped, row_count, take
from lpi.runtime.index_checks import index_out_of_range
from lpi.runtime.precision import widen

Functions = Mapping[str, Callable[[Values], ArrayLike]]
# Functions by name, or the labels of sites and their entries; None for every site.
Wanted = Functions | Sequence[str] | str | None

_NOT_TRACEABLE = (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError)


class Quantities:
    def __init__(self, functions: Wanted, coordinates: Mapping[str, list[list[str]]]) -> None:
        functions = [functions] if isinstance(functions, str) else functions
        if isinstance(functions, list | tuple) and all(isinstance(n, str) for n in functions):
            functions = {name: partial(self._named, name) for name in functions}
        is_valid = isinstance(functions, Mapping) and all(map(callable, functions.values()))
        if functions is not None and not (is_valid and functions):
            raise InputError(
                "quantities must map names to functions of one draw, such as "
                "{'effect': lambda draw: draw['b'] - draw['a']}, or list names such as 'b[0]'."
            )
        self.functions = functions if isinstance(functions, Mapping) else None
        self._reads: dict[str, set[str]] = {}  # the sites that each function has read
        self.coordinates = coordinates
        self._mapped = Mapped(lambda draw: list(self.each(jax.tree.map(widen, draw)).values()))

    def _named(self, label: str, draw: Values) -> Array:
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
        found: dict[str, PyTree] = {}
        for name, function in self.functions.items():
            try:
                found[name] = function(_Watched(draw, self._reads.setdefault(name, set())))
            except KeyError as error:
                raise unknown_name(error.args[0], draw, f"site in the quantity {name!r}:") from None
        return found

    def vector(self, draw: Values) -> Array:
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

    def table(self, draws: DrawArrays) -> tuple[list[str], np.ndarray]:
        """The labels, and a new float64 array with a row per draw."""
        columns = self._columns(draws)
        labels = self.labels({name: value.shape[1:] for name, value in columns.items()})
        return labels, _side_by_side(columns)

    def _columns(self, draws: DrawArrays) -> DrawArrays:
        if self.functions is not None:
            try:
                if not self._reads:
                    self.check_indices(take(draws, 0))
                columns = self._mapped(draws)
            except _NOT_TRACEABLE:
                rows = [self.each(take(draws, i)).values() for i in range(row_count(draws))]
                columns = map(np.array, zip(*rows, strict=True))
            draws = dict(zip(self.functions, columns, strict=True))
        return dict(draws)

    def like(self, draws: DrawArrays, fitted: DrawArrays) -> np.ndarray:
        """The table of later draws, with NaN for what needs a variable that only the fit saved."""
        count, lacking = row_count(draws), fitted.keys() - draws
        whole = {
            name: draws[name] if name in draws else np.broadcast_to(v[0], (count, *v.shape[1:]))
            for name, v in fitted.items()
        }
        if self.functions is not None:  # in the fit's types, for which they were compiled
            whole = {name: v.astype(fitted[name].dtype, copy=False) for name, v in whole.items()}
        columns = self._columns(whole)
        for name, value in columns.items():
            if lacking & self._reads.get(name, {name}):
                columns[name] = np.full(value.shape, np.nan)
        return _side_by_side(columns)

    def usable(
        self,
        labels: list[str],
        is_finite: np.ndarray,
        varies: np.ndarray,
        is_certain: np.ndarray | bool = False,
    ) -> np.ndarray:
        """Sites drop their fixed entries, such as a correlation's diagonal. Functions may not.

        One that reads the draw and `is_certain`, always 0 or always 1, is an agreed event.
        """
        if self.functions is not None:
            if not is_finite.all():
                raise InputError(
                    f"The quantity {labels[int(np.argmin(is_finite))]} is NaN or infinite on part "
                    "of the posterior. Define it everywhere."
                )
            owners = np.array([x if x in self.functions else x.rpartition("[")[0] for x in labels])
            varies = varies | (is_certain & np.array([bool(self._reads.get(n)) for n in owners]))
            for name in dict.fromkeys(owners):
                if not varies[owners == name].any():
                    raise InputError(
                        f"The quantity {name} is constant over the posterior (or over all its "
                        "draws), so there is no change to measure. Make it depend on the draw."
                    )
        return is_finite & varies


@jax.tree_util.register_pytree_node_class
class _Watched(dict):
    """A draw that notes which of its sites are read."""

    def __init__(self, draw: Values, reads: set[str]) -> None:
        super().__init__(draw)
        self.reads = reads

    def __getitem__(self, name: str) -> Array:
        self.reads.add(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        """Overridden, this also makes `f(**draw)` and `dict(draw)` read each site by name."""
        return super().__iter__()

    def get(self, name: str, default: object = None) -> object:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> ItemsView[str, Array]:  # type: ignore[override]
        return dict(self).items()

    def values(self) -> ValuesView[Array]:  # type: ignore[override]
        return dict(self).values()

    def tree_flatten(self) -> tuple[list[Values], None]:
        return [dict(self)], None

    @staticmethod
    def tree_unflatten(_: None, children: list[Values]) -> Values:
        return children[0]


def _side_by_side(columns: DrawArrays) -> np.ndarray:
    flat = [value.reshape(len(value), -1) for value in columns.values()]
    return np.concatenate(flat, axis=1, dtype=np.float64)
