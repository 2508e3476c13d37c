"""Split a function of a point and a node, so that a loop over nodes repeats only what it must."""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from lpi.arrays import Array, PyTree

_POINT, _NODE = 1, 2


def staged(
    function: Callable[[PyTree, Array], PyTree], point: PyTree, example: Array
) -> Callable[[Array], PyTree]:
    """`function` at this point. What does not depend on the node is computed now, and once.

    What depends on the node alone, such as a likelihood, is kept apart from the rest. Under `vmap`
    over points, XLA would otherwise fuse it into the work of each point.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(point, example)
    jaxpr = traced.jaxpr
    *of_point, node = jaxpr.invars
    depends = dict.fromkeys(of_point, _POINT) | {node: _NODE}
    early, alone, joint = stages = ([], [], [])  # type: ignore[var-annotated]
    for equation in jaxpr.eqns:
        inputs = {depends.get(var, 0) for var in _variables(equation.invars)}
        mark = max(inputs, default=0) | (_POINT if _POINT in inputs else 0)
        depends |= dict.fromkeys(equation.outvars, mark)
        stages[max(mark - 1, 0)].append(equation)

    def needed(earlier: list[JaxprEqn], later: list[JaxprEqn]) -> list[Var]:
        read = set(_variables([*jaxpr.outvars, *(x for e in later for x in e.invars)]))
        return [var for equation in earlier for var in equation.outvars if var in read]

    given = [*traced.consts, *jax.tree.leaves(point)]
    known = dict(zip([*jaxpr.constvars, *of_point], given, strict=True))
    kept, passed = needed(early, alone + joint), needed(alone, joint)
    known |= zip(kept, _run(jaxpr, early, known, kept), strict=True)

    def at(value: Array) -> PyTree:
        here = known | {node: value}
        shared = jax.lax.optimization_barrier(_run(jaxpr, alone, here, passed))
        here |= zip(passed, shared, strict=True)
        outputs = _run(jaxpr, joint, here, jaxpr.outvars)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return at


def _variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _run(
    whole: Jaxpr,
    equations: list[JaxprEqn],
    known: dict[Var, Array],
    wanted: Sequence[Var | Literal],
) -> list[Array]:
    part = Jaxpr(
        [], list(known), wanted, equations, whole.effects, whole.debug_info.with_unknown_names()
    )
    return jax.core.eval_jaxpr(part, [], *known.values())
