"""Every sweep kernel lowers for a GPU with no host callback, and agrees across devices."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import lpi
from lpi.runtime.batching import Mapped, take
from lpi.runtime.precision import float64

pytestmark = pytest.mark.slow


def dirichlet(size, **options):
    problem = lpi.Problem(
        lambda a: dist.Dirichlet(a),
        lambda a: dist.Dirichlet(a + np.arange(size)),
        hyper={"a": np.full(size, 2.0)},
        **options,
    )
    return problem, {"a": np.random.default_rng(0).uniform(1, 5, (3, size))}


def raw(shape, count):
    problem = lpi.Problem(
        lambda s: dist.Normal(0, s).expand(shape),
        log_likelihood=lambda x: -jnp.cosh(jnp.sum(x) - 1),
        hyper={"s": 1.0},
    )
    return problem, {"s": np.linspace(0.8, 1.5, count)}


def counts():
    problem = lpi.Problem(
        lambda r: dist.Poisson(r), log_likelihood=lambda n: -((n - 3.0) ** 2), hyper={"r": 2.0}
    )
    return problem, {"r": np.linspace(1, 5, 9)}


def sweeps():
    """One for each route, and for each form of the eigen-solver."""
    cases = [dirichlet(2), dirichlet(6), dirichlet(33), raw((), 300), raw((2,), 20), counts()]
    cases.append(dirichlet(2, method="monte_carlo"))
    keep = "posterior_ratio"
    return np.concatenate([lpi.sweep(p, points=at, keep=keep)[keep] for p, at in cases])


def test_kernels_lower_for_cuda_and_agree_on_four_devices(monkeypatch, tmp_path):
    kernels, chunks = {}, Mapped.chunks

    def recorded(self, rows, *shared):
        kernels[self] = take(rows, np.zeros(8, int)), *shared
        return chunks(self, rows, *shared)

    monkeypatch.setattr(Mapped, "chunks", recorded)
    here = sweeps()
    assert np.isfinite(here).all() and len(kernels) > 10
    for mapped, arguments in kernels.items():
        with float64():
            lowered = jax.export.export(jax.jit(mapped._chunk), platforms=["cuda"])(*arguments)
        assert "callback" not in lowered.mlir_module()

    settings = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    settings["PYTHONPATH"] = str(Path(lpi.__file__).parents[1])
    output = tmp_path / "ratios.npy"
    subprocess.run([sys.executable, __file__, output], env=os.environ | settings, check=True)
    assert_allclose(np.load(output), here, rtol=1e-10)


def test_local_lowers_for_cuda():
    problem, points = raw((), 3)
    slopes = jax.jit(jax.vmap(jax.grad(lambda s: lpi.local(problem, {"s": s}).ratio)))
    lowered = jax.export.export(slopes, platforms=["cuda"])(jnp.asarray(points["s"]))
    assert "callback" not in lowered.mlir_module()


if __name__ == "__main__":
    assert jax.device_count() == 4
    np.save(sys.argv[1], sweeps())
