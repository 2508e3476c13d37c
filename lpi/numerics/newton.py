"""A damped Newton minimiser for a few unknowns, which jits and vmaps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lpi.numerics.eigen.batched import solve


class Local(NamedTuple):
    value: Any
    gradient: Any
    curvature: Any  # positive semi-definite


def minimise(
    local: Callable[[Any], Local], start: Any, tolerance: float = 1e-22, most: int = 100
) -> tuple[Any, Any]:
    """The minimum, and whether the Newton decrement fell below `tolerance` (or rounding)."""
    epsilon = jnp.finfo(start.dtype).eps
    tolerance = max(tolerance, 1e3 * float(epsilon) ** 2)

    def decrement(here: Local) -> Any:
        return here.gradient @ solve(here.curvature, here.gradient)

    def step(state: Any) -> Any:
        x, here, damping, count = state
        diagonal = jnp.diagonal(here.curvature)
        ridge = damping * jnp.diag(diagonal + 1e-12 * diagonal.min() + 1e-30)
        trial = x - solve(here.curvature + ridge, here.gradient)
        there = local(trial)
        better = there.value <= here.value + 100 * epsilon * jnp.abs(here.value)
        better &= jnp.isfinite(there.curvature).all() & jnp.isfinite(there.value)
        x, here = jax.tree.map(
            lambda new, old: jnp.where(better, new, old), (trial, there), (x, here)
        )
        return x, here, jnp.where(better, damping / 30, jnp.maximum(10 * damping, 1e-3)), count + 1

    def unfinished(state: Any) -> Any:
        return (state[3] == 0) | (decrement(state[1]) > tolerance) & (state[2] < 1e14) & (
            state[3] < most
        )

    # The first step goes nowhere and evaluates the start, so that `local` compiles once.
    zero = jnp.zeros((), start.dtype)
    unknown = Local(zero + jnp.inf, 0 * start, jnp.eye(len(start), dtype=start.dtype))
    x, here, *_ = jax.lax.while_loop(unfinished, step, (start, unknown, zero, 0))
    return x, jnp.isfinite(here.value) & (decrement(here) <= max(tolerance, 100 * float(epsilon)))


def squares(misfit: Any, slopes: Any) -> Local:
    """Half a sum of squares, with the Gauss-Newton curvature."""
    curvature = jnp.sum(slopes[:, :, None] * slopes[:, None], axis=0)
    return Local(jnp.sum(misfit**2) / 2, jnp.sum(slopes * misfit[:, None], axis=0), curvature)


def least_squares(residuals: Callable[[Any], Any]) -> Callable[[Any], Local]:
    return lambda x: squares(*jax.jacfwd(lambda y: (residuals(y),) * 2, has_aux=True)(x)[::-1])


def implicit(solution: Any, gradient: Any, curvature: Any) -> Any:
    """`solution`, with the derivative that keeps `gradient` at zero as its inputs move."""
    change = gradient - jax.lax.stop_gradient(gradient)
    return solution - solve(jax.lax.stop_gradient(curvature), change)
