"""Each switch does its job on lpi's thread, and nothing on any other.

The first three fail if a library stops reading the name that lpi replaces.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax._src import dtypes
from numpyro import handlers, primitives, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions.distribution import COERCIONS
from numpyro.infer.reparam import LocScaleReparam
from pandas.testing import assert_frame_equal

import lpi
from lpi.distributions.validation import bounds_enforced
from lpi.runtime import patches
from lpi.runtime.precision import float64
from tests.common import generator


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def rejects_a_negative_scale():
    try:
        dist.Normal(0, -1)
    except ValueError:
        return True
    return False


def sites_of(model):
    return list(handlers.trace(handlers.seed(model, 0)).get_trace())


@handlers.reparam(config={"x": LocScaleReparam(0)})
def reparameterised():
    sample("x", dist.Normal(1, 2))


def test_distributions_are_made_by_the_threads_rule():
    rounded = np.array([0.333, 0.333, 0.333])
    with bounds_enforced():
        assert not rejects_a_negative_scale() and on_another_thread(rejects_a_negative_scale)
        assert dist.Uniform(0, 1).log_prob(2.0) == -np.inf
        assert np.isfinite(dist.Dirichlet(np.ones(3)).log_prob(rounded))
    with float64():
        assert dist.Uniform(0, 1).log_prob(2.0) == 0


def test_the_thread_has_its_own_handlers():
    def model():
        sample("a", dist.Normal())
        scan(lambda carry, _: (carry, sample("b", dist.Normal())), 0.0, None, length=2)
        cond(True, *[lambda _: sample("c", dist.Normal())] * 2, None)

    with patches.inside(reparam=lambda handler, message: None), handlers.trace() as mine:
        assert on_another_thread(lambda: sites_of(reparameterised)) == ["x_decentered", "x"]
        assert not mine
        assert sites_of(reparameterised) == ["x"] and sites_of(model) == ["a", "b", "c"]


def test_an_array_is_converted_anew_for_each_precision():
    data = np.full(3, 0.1)
    users = jax.make_jaxpr(lambda x: x * data)(np.float32(1))
    with float64():
        assert jax.jit(lambda x: x * data)(np.float64(1))[0].item() == 0.1
    assert jax.jit(lambda x: x * data)(np.float32(1)).dtype == users.out_avals[0].dtype == "f4"


def test_the_insides_of_a_fit(eight_schools):
    found = patches.insides(eight_schools)
    assert len(found.args) == 1 and list(found.kwargs) == ["y"] and found.states is not None
    assert found.settings["target_accept_prob"] == 0.99


def test_eight_threads_get_the_serial_results_beside_plain_numpyro():
    def job(index):
        def model():
            sample("y", dist.Normal(sample("m", dist.Normal(0, 1 + index)), 1), obs=4.0)

        variance = 1 / (1 + (1 + index) ** -2)
        draws = {"m": generator(index).normal(4 * variance, variance**0.5, (4, 500))}
        return lpi.influence(lpi.from_draws(draws, model)).changes

    def watch():
        while not finished.wait(0.02):
            with pytest.warns(UserWarning, match="Out-of-support"):
                is_plain = dist.Dirichlet(np.ones(2)).log_prob(np.array([0.5, 0.6])) == -np.inf
            seen.append(is_plain and rejects_a_negative_scale() and jnp.ones(1).dtype == "f4")
            seen.append(sites_of(reparameterised) == ["x_decentered", "x"])

    before = primitives._PYRO_STACK, handlers._PYRO_STACK, dtypes.canonicalize_value
    finished, seen = threading.Event(), []
    with ThreadPoolExecutor(9) as pool:
        watcher = pool.submit(watch)
        try:
            together = list(pool.map(job, [0, 1, 2, 3] * 2))
        finally:
            finished.set()
        watcher.result()
    assert len(seen) > 4 and all(seen)
    after = primitives._PYRO_STACK, handlers._PYRO_STACK, dtypes.canonicalize_value
    assert all(old is new for old, new in zip(before, after, strict=True)) and not COERCIONS
    for found, serial in zip(together, list(map(job, range(4))) * 2, strict=True):
        assert_frame_equal(found, serial, check_exact=True)
