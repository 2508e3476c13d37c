"""Spread work that releases the GIL over the host's cores."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

THREADS = min(os.cpu_count() or 1, 8)
_CACHED_NUMBERS = 2**17


def in_threads(
    function: Callable[[Any], Any], items: Sequence[Any], threads: int = THREADS
) -> Iterator[Any]:
    """As `map`. Few calls are in flight, so memory stays flat and Ctrl-C is prompt."""
    if min(threads, len(items)) <= 1:
        yield from map(function, items)
        return
    settings = np.geterr()

    def call(item: Any) -> Any:
        with np.errstate(**settings):
            return function(item)

    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Any] = deque()
        for item in items:
            waiting.append(pool.submit(call, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def by_blocks(function: Callable[[slice], Any], shape: tuple[int, ...], axis: int = -1) -> Any:
    """NumPy work on cache-sized blocks along one axis of an array, joined along that axis."""
    length = max(shape[axis], 1)
    width = max(16 if axis else 1, _CACHED_NUMBERS * length // max(1, math.prod(shape)))
    blocks = [slice(start, start + width) for start in range(0, length, width)]
    parts = list(in_threads(function, blocks))
    return jax.tree.map(lambda *each: np.concatenate(each, axis=axis), *parts)
