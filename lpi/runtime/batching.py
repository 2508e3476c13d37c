"""Map a function over many rows in chunks of one size, so that it compiles once.

Inside `sweeping()` each chunk is split over every device, on every host, and kernels are
optimised from the start, so that a larger sweep never compiles again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lpi.arrays import PyTree
from lpi.runtime.compiling import Tiered, shapes_of
from lpi.runtime.jaxprs import equations, largest_output, work_of
from lpi.runtime.precision import float64
from lpi.runtime.threads import THREADS, in_threads

CHUNK_BYTES = 2**27
_ACCELERATOR_FACTOR = 16
_MANY = 4096
_LAPACK = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"}
_LAPACK_CAN_DEADLOCK = jax.__version_info__ < (0, 12)
_SERIAL_LAPACK_WORK = 60_000

_sweeping = ContextVar("sweeping", default=False)


@contextmanager
def sweeping() -> Iterator[None]:
    """Under `jax.distributed`, every process must then make the same calls."""
    token = _sweeping.set(True)
    try:
        yield
    finally:
        _sweeping.reset(token)


class _Plan(NamedTuple):
    size: int
    kernel: Tiered
    threads: int
    work: float  # for each row


class Mapped:
    """`function(row, *shared)` over the leading axis of a pytree of rows, in float64.

    A chunk holds at most `most` rows, and fewer where the function's intermediate arrays would
    pass the memory budget. `finish`, if given, is applied to each chunk's stacked results.
    `will_grow` says that a small first call is likely to be followed by larger ones.
    `most_if_iterative` stands for `most` if the function runs a solver, as padding then costs dear.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        most: int = 4096,
        finish: Callable[[Any], Any] = lambda results: results,
        will_grow: bool = False,
        most_if_iterative: int | None = None,
    ) -> None:
        self._row, self._most, self._finish = jax.jit(function), most, finish
        self._will_grow, self._most_if_iterative = will_grow, most_if_iterative or most
        self._plans: dict[Any, _Plan] = {}

    def __call__(self, rows: Any, *shared: Any) -> Any:
        count = row_count(rows)
        result = None
        for where, part in self.chunks(rows, *shared):
            if result is None:
                result = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), part)
            for whole, piece in zip(jax.tree.leaves(result), jax.tree.leaves(part), strict=True):
                whole[where] = piece
        return result

    def chunks(self, rows: Any, *shared: Any) -> Iterator[tuple[slice, Any]]:
        """Each chunk's place and results, for callers that reduce as they go."""
        count, spread = row_count(rows), _sweeping.get() and jax.device_count() > 1
        size, tiers, threads, work = self._plan(rows, shared, spread)
        will_grow = self._will_grow or _sweeping.get()
        kernel = tiers.for_work(work * size * -(-count // size), will_grow)
        with float64():
            shared = _place(shared, PartitionSpec(), spread)

        def run(start: int) -> tuple[slice, Any]:
            where = slice(start, min(start + size, count))
            chunk = _padded(rows, where, size)
            with float64():
                chunk = _place(chunk, PartitionSpec("rows"), spread) if spread else chunk
                part = jax.tree.map(np.asarray, kernel(chunk, *shared))
            return where, take(part, slice(where.stop - start))

        with float64():
            first = run(0)
        yield first
        yield from in_threads(run, range(size, count, size), threads)

    def _plan(self, rows: Any, shared: Any, spread: bool) -> _Plan:
        first = take(rows, 0)
        # An accelerator repays larger chunks, unless the usual one already holds every row.
        may_grow = jax.default_backend() != "cpu" and row_count(rows) > self._most
        key = (spread, may_grow, *shapes_of((first, shared)))
        if key not in self._plans:
            with float64():
                jaxpr = self._row.trace(first, *shared).jaxpr.jaxpr
            is_iterative = any(e.primitive.name == "while" for e, _ in equations(jaxpr))
            size = self._most_if_iterative if is_iterative else self._most
            if _footprint(jaxpr) * size > CHUNK_BYTES:
                size = max(1, min(size, CHUNK_BYTES // self._footprint_per_row(first, shared)))
            size *= _ACCELERATOR_FACTOR if may_grow and size >= 64 else 1
            options = {"out_shardings": _sharding(PartitionSpec())} if spread else {}
            devices = jax.device_count() if spread else 1
            threads = 1 if spread else threads_for(jaxpr)  # collectives must keep one order
            kernel = Tiered(self._chunk, **options)
            self._plans[key] = _Plan(size * devices, kernel, threads, work_of(jaxpr))
        return self._plans[key]

    def _footprint_per_row(self, row: Any, shared: Any) -> int:
        """In a large batch, the arrays that all rows share count for little."""
        with float64():
            abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct((_MANY, *x.shape), x.dtype), row)
            batched = jax.make_jaxpr(jax.vmap(lambda row: self._row(row, *shared)))(abstract)
        return max(1, _footprint(batched.jaxpr) // _MANY)

    def _chunk(self, rows: Any, *shared: Any) -> Any:
        return self._finish(each(lambda row: self._row(row, *shared), rows))


def _sharding(spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), spec)


def _place(tree: Any, spec: PartitionSpec, spread: bool) -> Any:
    if not spread:
        return jax.device_put(tree)

    def place(leaf: Any) -> jax.Array:
        leaf = np.asarray(leaf)
        return jax.make_array_from_callback(leaf.shape, _sharding(spec), lambda index: leaf[index])

    return jax.tree.map(place, tree)


def row_count(rows: Any) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def take(rows: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], rows)


def _padded(rows: Any, where: slice, size: int) -> Any:
    """The rows at `where`, with the last repeated up to `size`."""
    if where.stop - where.start == size:
        return take(rows, where)
    return take(rows, np.minimum(np.arange(where.start, where.start + size), where.stop - 1))


def each(function: Callable[[Any], Any], rows: Any) -> Any:
    """`jax.vmap(function)(rows)`, for code that may factorise matrices.

    JAX 0.10 on a CPU deadlocks when two large batches of LAPACK work run at once, so there the
    batches are kept small.
    """
    if _LAPACK_CAN_DEADLOCK and jax.default_backend() == "cpu":
        function = jax.jit(function)
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)
        work = _lapack_work(function.trace(one).jaxpr.jaxpr)
        if len(work) > 1 and max(work) * row_count(rows) > _SERIAL_LAPACK_WORK:
            return jax.lax.map(function, rows, batch_size=_SERIAL_LAPACK_WORK // max(work) or None)
    return jax.vmap(function)(rows)


def threads_for(jaxpr: Any) -> int:
    """XLA keeps small arrays on one core, where LAPACK has its own threads."""
    return 1 if _lapack_work(jaxpr) else THREADS


def _lapack_work(jaxpr: Any) -> list[int]:
    calls = (e for e, _ in equations(jaxpr) if e.primitive.name in _LAPACK)
    arguments: list[PyTree] = [[atom.aval for atom in call.invars] for call in calls]
    return [given[0].shape[-1] * max(array.size for array in given) for given in arguments]


def _footprint(jaxpr: Any) -> int:
    """Bytes that one row may need: a few copies of its largest intermediate array."""
    return 32 * max([1, *(largest_output(equation) for equation, _ in equations(jaxpr))])
