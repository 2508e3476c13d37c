"""Special functions whose derivatives in JAX are slow (polygamma) or wrong (betaln)."""

import jax
import jax.numpy as jnp
from jax.scipy import special

from lpi.arrays import Array

_SHIFT = 10
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


def trigamma(x: Array) -> jax.Array:
    """For x > 0: ten steps of the recurrence, then the asymptotic series."""
    # The terms 1/(x+i)² and 1/(x+9-i)² pair up, which halves the divisions.
    total: Array | float = 0.0
    for low in range(_SHIFT // 2):
        gap = _SHIFT - 1 - 2 * low
        inverse = 1 / ((x + low) * (x + low + gap))
        total += inverse * (2 + gap**2 * inverse)
    inverse = 1 / (x + _SHIFT)
    series: Array | float = 0.0
    for coefficient in reversed(_BERNOULLI):
        series = coefficient + series * inverse**2
    return jnp.asarray(total + inverse * (1 + inverse * (0.5 + inverse * series)))


@jax.custom_jvp
def digamma(x: Array) -> jax.Array:
    return special.digamma(x)


@jax.custom_jvp
def log_gamma(x: Array) -> jax.Array:
    return special.gammaln(x)


digamma.defjvps(lambda tangent, _, x: tangent * trigamma(x))
log_gamma.defjvps(lambda tangent, _, x: tangent * digamma(x))


@jax.custom_jvp
def log_beta(a: Array, b: Array) -> jax.Array:
    """JAX's own jumps by 1e-6 where an argument passes 8, and has a wrong Hessian at a = b."""
    direct = special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)
    return jnp.where(a + b < 1e5, direct, special.betaln(a, b))


log_beta.defjvps(
    lambda tangent, _, a, b: tangent * (digamma(a) - digamma(a + b)),
    lambda tangent, _, a, b: tangent * (digamma(b) - digamma(a + b)),
)
