"""Named parameters and another sampler's draws, against conjugate answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints

import lpi
from tests.common import assert_within, generator

# A Normal mean with three observations of 1, and a Gamma(3, r) rate with two waits that sum to 4.
HYPER = {"m": 0.0, "r": 1.0}
PRIOR_FISHER, POSTERIOR_FISHER = np.diag([1, 3.0]), np.diag([1 / 4, 5 / 25])
rng = generator(0)
DRAWS = {"rate": rng.gamma(5, 1 / 5, (4, 2000)), "mu": rng.normal(0.75, 0.5, (4, 2000))}


def independent(m, r):
    return {"rate": dist.Gamma(3, r), "mu": dist.Normal(m, 1)}


def partly_raw(m, r):
    return {"rate": dist.Gamma(3, r), "mu": lpi.Density(lambda x: -((x - m) ** 2) / 2)}


def joint(m, r):
    return lpi.Density(
        lambda p: 2 * jnp.log(p["rate"]) - r * p["rate"] - (p["mu"] - m) ** 2 / 2,
        support={"rate": constraints.positive, "mu": constraints.real},
    )


def conjugate(m, r):
    return {"rate": dist.Gamma(5, r + 4), "mu": dist.Normal((m + 3) / 4, 0.5)}


def log_likelihood(p):
    return jnp.stack([-1.5 * (p["mu"] - 1) ** 2, 2 * jnp.log(p["rate"]) - 4 * p["rate"]])


@pytest.mark.parametrize(
    ("prior", "posterior"),
    [
        (independent, conjugate),
        (partly_raw, None),
        pytest.param(joint, None, marks=pytest.mark.slow),
    ],
)
def test_exact_routes(prior, posterior):
    problem = lpi.Problem(prior, posterior, hyper=HYPER, log_likelihood=log_likelihood)
    found = lpi.sweep(problem, {"m": [1.0], "r": [2.0]}, keep=["posterior_ratio", "posterior_mean"])
    assert list(found.quantity) == ["rate", "mu"]
    assert_allclose(found.posterior_mean.squeeze(), [5 / 6, 1], rtol=1e-7)
    assert found.posterior_ratio.item() == pytest.approx(0.25)
    here = lpi.local(problem)
    assert_allclose(here.prior_fisher, PRIOR_FISHER, atol=1e-6)
    assert_allclose(here.posterior_fisher, POSTERIOR_FISHER, atol=1e-6)


@pytest.mark.slow
def test_every_verb_by_quadrature():
    problem = lpi.Problem(independent, hyper=HYPER, log_likelihood=log_likelihood)
    report = lpi.influence(problem)
    assert_allclose(report.changes.loc["base"].loc[["rate", "mu"], "mean"], [1, 0.75], rtol=1e-6)
    assert "rate" in str(report) and lpi.path(problem, steps=[0.1]).reliable.all()
    assert lpi.tipping_point(problem, "mu", 0.5).hyper["m"] == pytest.approx(-1, abs=1e-4)
    assert lpi.case_influence(problem).pointwise[0] == pytest.approx(2.25 * (2 / 16 + 1 / 16), 1e-5)


def test_draws_alone():
    problem = lpi.Problem(independent, hyper=HYPER, draws=DRAWS)
    report = lpi.influence(problem)
    assert_within(report.posterior.ratio, 0.25, report.posterior.mcse)
    found = lpi.sweep(problem, {"m": [0.5]}, quantities="mu")
    assert_within(found.posterior_mean.item(), 3.5 / 4, found.mean_mcse.item())


def test_draws_with_a_likelihood_are_checked_and_carried():
    problem = lpi.Problem(independent, hyper=HYPER, log_likelihood=log_likelihood, draws=DRAWS)
    found = lpi.sweep(problem, {"m": [9.0]}, quantities="mu", keep=["posterior_mean", "mean_mcse"])
    assert_within(found.posterior_mean.item(), 3, found.mean_mcse.item())
    assert lpi.case_influence(problem).pointwise[0] == pytest.approx(2.25 * 3 / 16, rel=0.25)
    with pytest.raises(lpi.InputError, match="do not come from"):
        shifted = DRAWS | {"mu": DRAWS["mu"] + 0.5}
        lpi.Problem(independent, hyper=HYPER, log_likelihood=log_likelihood, draws=shifted)


@pytest.mark.slow
def test_arrays_and_a_simplex_by_nuts():
    counts = np.array([2, 4, 4])
    problem = lpi.Problem(
        lambda m: {"w": dist.Dirichlet(np.array([3.0, 2, 2])), "b": dist.Normal(m).expand([2])},
        log_likelihood=lambda p: counts @ jnp.log(p["w"]) - 1.5 * jnp.sum(p["b"] ** 2),
        hyper={"m": 0.0},
    )
    report = lpi.influence(problem, max_refits=0)
    assert_within(report.posterior.ratio, 0.25, report.posterior.mcse)
    first = report.changes.loc[("base", "w[0]")]
    assert_within(first["mean"], 5 / 17, first["mean_mcse"])


def test_a_joint_density_with_a_sampler():
    def family(m):
        return lpi.Density(
            lambda p: -jnp.sum((p["b"] - m) ** 2) / 2 - p["s"],
            support={"b": constraints.real, "s": constraints.positive},
            shape={"b": 3},
            sample=lambda key: {
                "b": m + jax.random.normal(key, (3,)),
                "s": jax.random.exponential(jax.random.fold_in(key, 7)),
            },
        )

    found = lpi.fisher(family, {"m": 1.0}, num_samples=10_000)
    assert_within(found.matrix, 3, found.mcse)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("not finite", {"draws": DRAWS | {"rate": np.log(DRAWS["rate"])}}),
        ("Unknown variable.*'rate'", {"draws": {"mu": DRAWS["mu"]}}),
        ("have shape", {"draws": DRAWS | {"mu": np.ones((4, 2000, 2))}}),
        ("not both", {"draws": DRAWS, "posterior": conjugate}),
        ("entry 'mu'", {"draws": DRAWS, "prior": lambda m, r: {"mu": m}}),
    ],
)
def test_bad_input(message, options):
    with pytest.raises(lpi.InputError, match=message):
        lpi.Problem(**{"prior": independent, "hyper": HYPER} | options)
