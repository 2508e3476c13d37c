"""A damped Newton minimiser for a few unknowns, which jits and vmaps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lpi.arrays import Array
from lpi.numerics.eigen.batched import solve


class Local(NamedTuple):
    value: Array
    gradient: Array
    curvature: Array  # positive semi-definite


class _State(NamedTuple):
    x: Array
    here: Local
    damping: jax.Array
    steps: int


def minimise(
    local: Callable[[Array], Local], start: Array, tolerance: float = 1e-22, most: int = 100
) -> tuple[Array, jax.Array]:
    """The minimum, and whether the Newton decrement fell below `tolerance` (or rounding)."""
    epsilon = jnp.finfo(start.dtype).eps
    tolerance = max(tolerance, 1e3 * float(epsilon) ** 2)

    def decrement(here: Local) -> Array:
        return here.gradient @ solve(here.curvature, here.gradient)

    def step(state: _State) -> _State:
        x, here, damping, steps = state
        diagonal = jnp.diagonal(here.curvature)
        ridge = damping * jnp.diag(diagonal + 1e-12 * diagonal.min() + 1e-30)
        trial = x - solve(here.curvature + ridge, here.gradient)
        there = local(trial)
        better = there.value <= here.value + 100 * epsilon * jnp.abs(here.value)
        better &= jnp.isfinite(there.curvature).all() & jnp.isfinite(there.value)
        x, here = jax.tree.map(
            lambda new, old: jnp.where(better, new, old), (trial, there), (x, here)
        )
        damping = jnp.where(better, damping / 30, jnp.maximum(10 * damping, 1e-3))
        return _State(x, here, damping, steps + 1)

    def unfinished(state: _State) -> Array:
        is_far = decrement(state.here) > tolerance
        can_go_on = (state.damping < 1e14) & (state.steps < most)
        return (state.steps == 0) | (is_far & can_go_on)

    # The first step goes nowhere and evaluates the start, so that `local` compiles once.
    zero = jnp.zeros((), start.dtype)
    unknown = Local(zero + jnp.inf, 0 * start, jnp.eye(len(start), dtype=start.dtype))
    x, here, *_ = jax.lax.while_loop(unfinished, step, _State(start, unknown, zero, 0))
    return x, jnp.isfinite(here.value) & (decrement(here) <= max(tolerance, 100 * float(epsilon)))


def squares(misfit: Array, slopes: Array) -> Local:
    """Half a sum of squares, with the Gauss-Newton curvature."""
    curvature = jnp.sum(slopes[:, :, None] * slopes[:, None], axis=0)
    return Local(jnp.sum(misfit**2) / 2, jnp.sum(slopes * misfit[:, None], axis=0), curvature)


def least_squares(residuals: Callable[[Array], Array]) -> Callable[[Array], Local]:
    def with_value(x: Array) -> tuple[Array, Array]:
        misfit = residuals(x)
        return misfit, misfit

    def local(x: Array) -> Local:
        slopes, misfit = jax.jacfwd(with_value, has_aux=True)(x)
        return squares(misfit, slopes)

    return local


def implicit(solution: Array, gradient: Array, curvature: Array) -> Array:
    """`solution`, with the derivative that keeps `gradient` at zero as its inputs move."""
    change = gradient - jax.lax.stop_gradient(gradient)
    return solution - solve(jax.lax.stop_gradient(curvature), change)
