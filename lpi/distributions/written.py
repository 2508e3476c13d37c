"""A distribution as plain data: its class and its arguments. Writing one down compiles nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution

from lpi.arrays import Array
from lpi.distributions.recipe import Recipe, Unreadable, describe
from lpi.distributions.structure import is_numpyro, peel

_MOST_NUMBERS = 1000


@dataclass(frozen=True)
class Call:
    kind: type
    arguments: dict[str, Any]

    def made(self) -> Any:
        def make(argument: Any) -> Any:
            return argument.made() if isinstance(argument, Call) else argument

        return self.kind(**jax.tree.map(make, self.arguments))


@dataclass(frozen=True)
class Written:
    call: Call
    elements: tuple[int, ...]

    def distribution(self) -> Distribution:
        return self.call.made().expand(self.elements)


class _Calls(dict):
    """In place of a recipe's table of swaps: each constructor is noted, and none is run."""

    def __init__(self) -> None:
        super().__init__(noting=True)
        self.kinds: list[type] = []

    def get(self, kind: type, default: Any = None) -> Any:
        self.kinds.append(kind)
        return partial(lambda kind, **arguments: Call(kind, arguments), kind)


def written(recipe: Recipe, slots: Sequence[Array], elements: tuple[int, ...]) -> Written | None:
    """None for a large one, or for a class that is not NumPyro's and so may not pickle."""
    if recipe.unread or sum(map(np.size, slots)) > _MOST_NUMBERS:
        return None
    calls = _Calls()
    call = recipe.build([np.array(value) for value in slots], calls)
    return Written(call, elements) if all(map(is_numpyro, calls.kinds)) else None


def as_text(prior: object) -> str:
    """Its class and the arguments of its constructor, or that it is a function of other sites."""
    if not isinstance(prior, Distribution):
        return "a function of other sites"
    core = peel(prior).core
    try:
        recipe, values = describe(core)
    except Unreadable:
        return type(core).__name__
    pairs = zip(recipe.slots, values, strict=True)
    shown = [f"{slot.name}={show(value)}" for slot, value in pairs if slot.constraint is not None]
    return f"{type(core).__name__}({', '.join(shown)})"


def show(value: Array) -> str:
    style: Any = {"all": "{:.5g}".format}
    return np.array2string(np.asarray(value), threshold=8, separator=", ", formatter=style)
