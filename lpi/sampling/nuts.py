"""Run the chains of a sampler as one compiled program, with a chain on each core."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from lpi.runtime.batching import take, threads_for
from lpi.runtime.compiling import jit, shapes_of
from lpi.runtime.precision import precision
from lpi.runtime.threads import in_threads


class Chains:
    """`chain(point, key, start)` runs one. New values of its arguments compile nothing."""

    def __init__(
        self, chain: Callable[..., Any], count: int, x64: bool = True, validate: bool = False
    ) -> None:
        self.chain, self.count, self.x64, self.validate = chain, count, x64, validate
        self._runs: dict[Any, tuple[Any, int]] = {}

    def __call__(self, point: Any, key: Any, starts: Any) -> Any:
        """`starts` and the results have a leading axis of chains."""
        run, threads = self._compiled(point, key, 0, take(starts, 0))

        def one(index: int) -> Any:
            with jax.enable_x64(self.x64):
                return jax.device_get(run(point, key, index, take(starts, index)))

        return jax.tree.map(
            lambda *each: np.stack(each), *in_threads(one, range(self.count), threads)
        )

    def _compiled(self, *example: Any) -> tuple[Any, int]:
        """Ahead of the threads, in which tracing is not safe."""

        def numbered(point: Any, key: Any, index: Any, start: Any) -> Any:
            return self.chain(point, jax.random.split(key, self.count)[index], start)

        with precision(self.x64, self.validate):
            kinds = *shapes_of(example), *(jax.typeof(x).dtype for x in jax.tree.leaves(example))
            if kinds not in self._runs:
                traced = jit(numbered).trace(*example)
                self._runs[kinds] = traced.lower().compile(), threads_for(traced.jaxpr.jaxpr)
        return self._runs[kinds]
