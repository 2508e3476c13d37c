import gc
import itertools
import os
import signal
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, sample
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import lpi
from tests.common import (
    COUNTS,
    ROOT,
    assert_within,
    dirichlet_example,
    dirichlet_fisher,
    eigenvalues,
    exponential_example,
    fit,
    gamma_fisher,
    gamma_kl,
    generator,
)

GRID = {"rho": [5.0, 10], "t": [30.0]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "tolerance"), [("auto", 1e-10), ("quadrature", 1e-6), ("monte_carlo", 0.04)]
)
def test_families_over_hyperparameters_and_data(method, tolerance):
    def gamma(rho, t, s=0.0, n=0):
        return dist.Gamma(t + n, rho + s)

    problem = lpi.Problem(
        gamma, gamma, hyper={"rho": 10, "t": 30}, data={"s": 25.0, "n": 5}, method=method
    )
    found = lpi.sweep(problem, GRID | {"s": [25.0, 30]})
    assert found.posterior_ratio.dims == ("rho", "t", "s") and found.reliable.all()
    for rho, t, s in itertools.product(*GRID.values(), [25, 30]):
        point = found.sel(rho=rho, t=t, s=s, quantity="theta")
        expected = {
            "posterior_ratio": eigenvalues(gamma_fisher(rho + s, t + 5), gamma_fisher(rho, t))[0],
            "prior_kl": gamma_kl(rho, t, 10, 30),
            "posterior_kl": gamma_kl(rho + s, t + 5, 35, 35),
            "posterior_mean": (t + 5) / (rho + s),
            "posterior_sd": (t + 5) ** 0.5 / (rho + s),
        }
        assert_allclose(
            [point[name] for name in expected], list(expected.values()), rtol=tolerance, atol=1e-9
        )


def test_monte_carlo_surfaces_are_smooth():
    problem = lpi.Problem(
        lambda s: dist.Normal(0, s),
        lambda s: dist.Normal(s, s / 2),
        hyper={"s": 1},
        method="monte_carlo",
    )
    ratios = lpi.sweep(problem, {"s": np.linspace(1, 2, 9)}, keep="posterior_ratio").posterior_ratio
    assert ratios.std() < 1e-9 and ratios[0] == pytest.approx(3, rel=0.03)


@pytest.mark.parametrize("size", [3, 7])
def test_points_of_a_vector(size):
    counts, alpha = np.arange(size), generator(0).uniform(0.1, 9, (60, size))
    problem = lpi.Problem(
        lambda a: dist.Dirichlet(a),
        lambda a: dist.Dirichlet(a + counts),
        hyper={"a": np.ones(size)},
    )
    found = lpi.sweep(problem, points={"a": alpha}, keep=["posterior_ratio", "posterior_direction"])
    assert set(found) == {"posterior_ratio", "posterior_direction", "reliable"}
    for a, ratio, step in zip(
        alpha, found.posterior_ratio.values, found.posterior_direction.values, strict=True
    ):
        assert ratio == pytest.approx(
            eigenvalues(dirichlet_fisher(a + counts), dirichlet_fisher(a))[0], rel=1e-10
        )
        assert_allclose(
            [step @ dirichlet_fisher(m) @ step for m in (a, a + counts)], [1, ratio], rtol=1e-10
        )


def test_predictive_families_single_entries_and_invalid_points():
    found = lpi.sweep(dirichlet_example(), {"alpha[0]": [-1, np.nan, 3, 6]})
    assert found.reliable.values.tolist() == [False, False, True, True]
    assert all(found[name][:2].isnull().all() for name in found if name != "reliable")
    assert found.predictive_ratio[2] == pytest.approx(0.04001445)
    assert found.predictive_kl[3] == pytest.approx(
        stats.entropy(COUNTS + [6, 2, 2], COUNTS + [3, 2, 2])
    )
    found = lpi.sweep(exponential_example(), {"t": [30, -1]})
    assert_allclose(found.predictive_ratio, [0.66663971, np.nan], rtol=1e-6)
    assert_allclose(found.predictive_kl, [0, np.nan], atol=1e-12)


def test_one_compilation_whatever_the_size():
    problem = dirichlet_example()
    lpi.sweep(problem, {"alpha[0]": [1.0, 2.0]})
    with jax.no_tracing(True):
        assert lpi.sweep(problem, {"alpha[0]": np.linspace(1, 9, 20_001)}).reliable.all()


def conjugate_draws():
    draws = {"x": generator(0).gamma(35, 1 / 35, (4, 1000))}
    return lpi.from_draws(draws, {"x": dist.Gamma(30, 10)})


def test_reweighting_against_exact_posteriors():
    shapes, rates = np.linspace(27, 33, 30), np.linspace(8, 12, 20)
    # Enough points to run on the device; one row of them then runs on the host.
    found = lpi.sweep(conjugate_draws(), {"x.concentration": shapes, "x.rate": rates}).squeeze()
    shape, rate = shapes[:, None] + 5, rates + 25
    assert found.reliable.all() and not found.refitted.any()
    assert_allclose(found.posterior_mean, shape / rate, rtol=0.015)
    assert_allclose(found.posterior_sd, shape**0.5 / rate, rtol=0.06)
    assert_allclose(found.posterior_kl, gamma_kl(rate, shape, 35, 35), rtol=0.1, atol=1e-4)
    exact = [
        [eigenvalues(gamma_fisher(r + 25, s + 5), gamma_fisher(r, s))[0] for r in rates]
        for s in shapes
    ]
    assert_allclose(found.posterior_ratio, exact, rtol=0.13)
    assert_within(found.posterior_ratio, exact, found.ratio_mcse)
    assert_within(found.posterior_mean, shape / rate, found.mean_mcse)
    assert_within(found.posterior_sd, shape**0.5 / rate, found.sd_mcse)
    row = lpi.sweep(conjugate_draws(), {"x.concentration": shapes[:1], "x.rate": rates}).squeeze()
    for name in ("pareto_k", "ess", "posterior_mean", "posterior_ratio"):
        assert_allclose(row[name], found[name][0], rtol=1e-5)


def test_no_estimate_where_the_draws_cannot_answer():
    found = lpi.sweep(conjugate_draws(), {"x.concentration": [30, 90]})
    assert found.reliable.values.tolist() == [True, False] and found.pareto_k[1] > 0.7
    assert found.posterior_mean[1].isnull() and found.posterior_ratio[1].isnull()

    draws = generator(0).normal(size=(4, 1000))
    bounded = lpi.from_draws({"x": np.abs(draws)}, {"x": dist.Uniform(0, 9)})
    found = lpi.sweep(bounded, {"x.high": [1, 9, 100]})
    assert found.reliable.all()  # the posterior stays clear of that bound
    pressed = lpi.from_draws({"x": stats.norm.cdf(draws)}, {"x": dist.Uniform(0, 1)})
    assert lpi.sweep(pressed, {"x.high": [0.9, 1.1]}).reliable.values.tolist() == [True, False]
    assert found.posterior_mean[0].item() == pytest.approx(stats.truncnorm.mean(0, 1), abs=0.02)

    # At a scale of 1.5 the weights have k = 0.36 and the quantity 0.51; their product has 0.87.
    problem = lpi.from_draws({"x": draws * 0.8}, {"x": dist.Normal()})
    heavy = {"f": lambda draw: jnp.exp(0.4 * draw["x"] ** 2)}
    # At a scale of 3 the weights' own k is 0.57, so they have no variance.
    assert lpi.sweep(problem, {"x.scale": [1.5, 3]}).reliable.values.tolist() == [True, False]
    found = lpi.sweep(problem, {"x.scale": [0.5, 1.5]}, quantities=heavy)
    assert found.reliable.values.tolist() == [True, False]


def test_eight_schools(eight_schools):
    found = lpi.sweep(eight_schools, {"mu.scale": [2.5, 5, 10]}).sel(quantity="mu")
    assert_allclose(found.posterior_mean, [1.90762, 4.39682, 6.52093], atol=0.2)
    assert found.posterior_ratio[1] == pytest.approx(lpi.influence(eight_schools).posterior.ratio)


def normal_mean(prior_sd=1.0):
    sample("y", dist.Normal(sample("mu", dist.Normal(0, prior_sd)), 1), obs=1.0)


@pytest.mark.parametrize("form", ["plain", "reparam", "argument"])
def test_refits_rescue_a_region(form):
    model = (
        handlers.reparam(normal_mean, {"mu": LocScaleReparam(0)})
        if form == "reparam"
        else normal_mean
    )
    scale_name = "prior_sd" if form == "argument" else "mu.scale"
    problem = lpi.from_numpyro(fit(model, draws=3000), hyper=["mu.loc", scale_name])
    loc, scale = np.linspace(-10, 10, 21), np.array([0.7, 1, 3])
    options = {
        "grid": {"mu.loc": loc, scale_name: scale},
        "quantities": ["mu"],
        "keep": ["posterior_mean", "posterior_sd", "refitted"],
    }
    assert lpi.sweep(problem, max_refits=0, **options).reliable.mean() < 0.7
    assert lpi.sweep(problem, max_refits=3, **options).refitted.sum() == 3
    found = lpi.sweep(problem, **options).squeeze()
    assert found.reliable.all() and 0 < found.refitted.sum() < found.reliable.size / 2
    variance = 1 / (1 + scale**-2)
    assert_allclose(found.posterior_mean, variance * (1 + loc[:, None] / scale**2), atol=0.15)
    assert_allclose(found.posterior_sd / variance**0.5, 1, atol=0.15)


def test_points_however_far_apart():
    loc = np.array([0.5, 6, 100, 800])
    found = lpi.sweep(fit(normal_mean, draws=3000), {"mu.loc": loc}).squeeze()
    assert_within(found.posterior_mean, (loc + 1) / 2, found.mean_mcse)
    assert_allclose(found.posterior_kl, loc**2 / 4, rtol=0.25)
    # The marginal of y is Normal(loc, √2). Float32 rounds the likelihood so far out.
    error = found.evidence_mcse + 1e-7 * loc**2
    assert_within(found.log_evidence, (1 - (1 - loc) ** 2) / 4, error)


def test_many_runs_compile_once():
    problem = lpi.from_numpyro(fit(normal_mean))
    lpi.sweep(problem, {"mu.loc": [0.0, 50.0]}, keep="posterior_mean")
    loc, arrays = 10.0 * np.arange(60), len(jax.live_arrays())
    with jax.no_tracing(True):
        found = lpi.sweep(problem, {"mu.loc": loc}, keep="posterior_mean")
    assert_allclose(found.posterior_mean.squeeze(), (loc + 1) / 2, atol=0.2)
    gc.collect()
    assert len(jax.live_arrays()) <= arrays


def test_a_log_likelihood_in_three_dimensions():
    problem = lpi.Problem(
        lambda m: dist.Normal(m * jnp.ones(3)), log_likelihood=lambda x: -x @ x / 2, hyper={"m": 0}
    )
    found = lpi.sweep(problem, {"m": [0.5, 8]}, max_refits=1)
    assert found.refitted.values.tolist() == [False, True]
    assert_allclose(found.posterior_mean, [[0.25] * 3, [4] * 3], atol=0.03)
    assert_allclose(found.posterior_ratio, 0.5, atol=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"rh": [1]}}, "Did you mean 'rho'"),
        ({"grid": {}}, "not empty"),
        ({"grid": {"rho": []}}, "empty"),
        ({"grid": GRID, "points": GRID}, "either"),
        ({"points": GRID}, "share their first axis"),
        ({"grid": {"rho": [[1, 2]]}}, "shape"),
        ({"grid": GRID, "keep": ["ess"]}, "Unknown variable"),
        ({"grid": GRID, "max_refits": -1}, "whole number"),
        (
            {"grid": dict.fromkeys(["rho", "t", "s"], np.ones(10_000))},
            "1,000,000,000,000 points.*GB",
        ),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(lpi.InputError, match=message):
        lpi.sweep(exponential_example(), **options)


def test_draws_alone_cannot_be_refitted():
    with pytest.raises(lpi.InputError, match="needs a NumPyro model"):
        lpi.sweep(conjugate_draws(), {"x.rate": [1]}, max_refits=1)


def start(*arguments, **environment):
    command = [sys.executable, "-m", "tests.analysis.sweep_process", *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.slow
def test_several_devices_and_hosts_give_one_devices_results(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    runs = {
        "one": start(tmp_path / "one"),
        "forced": start(tmp_path / "forced", JAX_NUM_CPU_DEVICES="3"),
    }
    runs |= {f"host{rank}": start(tmp_path / f"host{rank}", port, rank) for rank in range(2)}
    for (name, process), devices in zip(runs.items(), [1, 3, 2, 2], strict=True):
        _, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        with np.load(tmp_path / f"{name}.npz") as found, np.load(tmp_path / "one.npz") as expected:
            assert found["devices"] == devices
            for variable in set(expected) - {"devices"}:
                assert_allclose(found[variable], expected[variable], rtol=1e-9, atol=1e-12)


@pytest.mark.slow
def test_a_long_sweep_shows_progress_and_stops_on_ctrl_c():
    with start("endless") as process:
        shown = ""
        while "point" not in shown and process.poll() is None:
            shown += process.stderr.read(1)
        process.send_signal(signal.SIGINT)
        assert "%|" in shown and "KeyboardInterrupt" in process.communicate(timeout=60)[1]
