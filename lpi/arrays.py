"""The types of the arrays that lpi passes around."""

from typing import Any, TypeAlias

import jax
import numpy as np

# On the host, on a device, or traced.
Array: TypeAlias = np.ndarray | jax.Array
PRNGKey: TypeAlias = np.ndarray | jax.Array
# What the user may give as `rng_key`.
Seed: TypeAlias = PRNGKey | int | None
# One point of the constants, or one draw of the latents.
Values: TypeAlias = dict[str, Array]
# Many points: each array has a leading axis with a row for each.
Points: TypeAlias = dict[str, Array]
# Many draws: each array leads with the axis of draws, or with those of chains and draws.
DrawArrays: TypeAlias = dict[str, np.ndarray]
# Arrays in any nest of tuples, lists and dicts, which Python's types cannot spell.
PyTree: TypeAlias = Any
