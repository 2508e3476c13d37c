"""A user's prior as independent blocks, so that each takes its own best route."""

from collections.abc import Callable

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro.distributions import Distribution

from lpi.arrays import Array, Values
from lpi.distributions.packing import naming_of
from lpi.distributions.product import Product
from lpi.distributions.repair import log_prob
from lpi.families.family import Family
from lpi.families.hyperparameters import Layout
from lpi.runtime.precision import float64


def blocks_of(whole: Family) -> list[Family]:
    """One for each entry of a dict that reads a hyperparameter. Closed forms stay together."""
    if whole.has_closed_form or not whole.inspect(lambda member: isinstance(member, Product)):
        return [whole]
    blocks = [_block(whole, name) for name in whole.inspect(naming_of).names]
    return [block for block in blocks if block.layout.size]


def _block(whole: Family, name: str) -> Family:
    def build(values: Values) -> Distribution:
        return whole.at(values).member(name)

    names = _names_read(build, whole.layout.values, whole.naming.named(whole.example())[name])
    layout = Layout([member for n, member in whole.layout.members.items() if n in names])
    return Family(build, layout, f"prior of {name}", method=whole.requested)


def _names_read(build: Callable[[Values], Distribution], base: Values, value: Array) -> set[str]:
    with float64():
        traced = jax.make_jaxpr(lambda values, x: log_prob(build(values), x))(base, np.array(value))
    is_used = dce_jaxpr(traced.jaxpr, [True])[1]
    return {name for name, used in zip(sorted(base), is_used, strict=False) if used}
