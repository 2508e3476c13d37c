import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from lpi.runtime.compiling import compiled
from lpi.runtime.float64_replay import replay_in_float64

X = np.array([0.3, 1.1, 2.5, 4.0], np.float32)


def widened(function):
    closed = jax.make_jaxpr(function)(X)
    return compiled(lambda x: replay_in_float64(closed.jaxpr, closed.consts, x)[0])(X)


def test_cancellation_keeps_its_digits():
    found = widened(lambda x: jax.nn.relu(x + jnp.full(4, 2**24)) - 2.0**24)
    assert_allclose(found, X, rtol=1e-7)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * (2 + 1j * x[:3])),
        lambda x: jax.lax.scan(lambda total, y: (total + y, total * y), 1.0, 2 * x)[1] + x,
        lambda x: jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, x) * x,
        lambda x: jnp.zeros(2).at[np.array([0, 1, 1, 0])].add(x / 3)[1] + x[jnp.argmax(x)],
        lambda x: jnp.linalg.solve(jnp.linalg.cholesky(jnp.eye(4) + jnp.outer(x, x)), x),
        lambda x: jax.random.normal(jax.random.key(0), (4,)) * jax.checkpoint(jnp.exp)(x),
        lambda x: jax.pure_callback(np.square, jax.ShapeDtypeStruct((4,), "f4"), x + 1) + x,
    ],
)
def test_any_program_keeps_its_meaning(function):
    assert_allclose(widened(function), jax.jit(function)(X), rtol=1e-5)
