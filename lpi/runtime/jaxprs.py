"""Questions about a traced program: its equations, and how much work they are."""

import math
from collections.abc import Iterator

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

_TRIPS_OF_A_WHILE_LOOP = 20


def equations(jaxpr: Jaxpr, trips: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Every equation at any depth, and about how many times it runs."""
    for equation in jaxpr.eqns:
        yield equation, trips
        loops = {"while": _TRIPS_OF_A_WHILE_LOOP, "scan": equation.params.get("length", 1)}
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner, trips * loops.get(equation.primitive.name, 1))


def largest_output(equation: JaxprEqn) -> int:
    return max((math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars), default=1)


def work_of(jaxpr: Jaxpr) -> float:
    """The numbers that an average operation computes in one call."""
    sizes = [trips * largest_output(equation) for equation, trips in equations(jaxpr)]
    return sum(sizes) / max(len(sizes), 1)


def numbers_handled(jaxpr: Jaxpr) -> int:
    """In one call, by all the operations. A product of matrices counts its larger factor."""
    total = 0
    for equation, trips in equations(jaxpr):
        sizes = (math.prod(getattr(v.aval, "shape", ())) for v in equation.invars)
        total += trips * max([largest_output(equation), *sizes])
    return total
