import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from numpyro import plate, sample
from scipy import special, stats

import lpi
from tests.common import (
    COUNTS,
    IGNORE_DOUBTS,
    assert_within,
    dirichlet_fisher,
    eigenvalues,
    exponential_example,
    generator,
)

rng = generator(0)


def check(found, truth):
    assert_within(found.ratio, truth, found.mcse)
    assert found.ratio == pytest.approx(truth, rel=0.1)


def exponential():
    sample("y", dist.Exponential(sample("theta", dist.Gamma(30, 10))), obs=np.full(5, 5.0))


def test_example_1():
    problem = lpi.from_draws({"theta": rng.gamma(35, 1 / 35, (4, 2000))}, exponential)
    check(lpi.influence(problem, predictive="y").predictive, 0.66663971)
    swept = lpi.sweep(problem, {"theta.rate": [10, 12]}, predictive="y")
    exact = lpi.sweep(exponential_example(), {"rho": [10, 12]})
    assert_allclose(swept.predictive_ratio, exact.predictive_ratio, rtol=0.1)
    assert_allclose(swept.predictive_kl, exact.predictive_kl, rtol=0.1, atol=1e-12)


@pytest.mark.parametrize("as_counts", [False, True])
def test_example_3(as_counts):
    def model():
        p = sample("p", dist.Dirichlet(jnp.array([3.0, 2, 2])))
        seen = np.repeat([0, 1, 2], [2, 4, 4])
        sample(
            "y",
            dist.Multinomial(1, p) if as_counts else dist.Categorical(p),
            obs=np.eye(3, dtype=int)[seen] if as_counts else seen,
        )

    problem = lpi.from_draws({"p": rng.dirichlet(COUNTS + [3, 2, 2], (4, 2000))}, model)
    check(lpi.influence(problem, predictive="y").predictive, 0.04001445)


def test_rare_counts_at_each_of_many_rows():
    exposure = np.full(2000, 1e-4)

    def model():
        sample("y", dist.Poisson(sample("r", dist.Gamma(3, 2)) * exposure), obs=np.zeros(2000, int))

    problem = lpi.from_draws({"r": rng.gamma(3, 1 / 2.2, 2000)}, model, hyper=["r.rate"])
    found = lpi.influence(problem, predictive="y").predictive
    # The variance of the negative binomial's score in the rate, over the prior's information.
    exact = 3 * 1e-4 / (2.2**2 * 2.2001) / (3 / 4)
    assert_within(found.pointwise, exact, found.pointwise_mcse)


def regression(x, y=None, scale=0.5):
    b = sample("b", dist.Normal(0, scale).expand([2]))
    with plate("rows", len(x)):
        sample("y", dist.Normal(x @ b, 1), obs=y)


def regression_problem(x, y, scale):
    """The problem, and the exact predictive information at each row of new inputs."""

    def posterior(loc, scale):
        covariance = np.linalg.inv(x.T @ x + np.eye(2) / scale**2)
        return covariance @ (x.T @ y + loc / scale**2), covariance

    def information(row):
        def moments(hyper):
            mean, covariance = posterior(*hyper)
            return np.array([row @ mean, np.sqrt(1 + row @ covariance @ row)])

        jacobian = (
            np.array([moments([0, scale] + h) - moments([0, scale] - h) for h in 1e-6 * np.eye(2)])
            / 2e-6
        )
        return jacobian @ np.diag([1, 2]) @ jacobian.T / moments([0, scale])[1] ** 2

    draws = {"b": generator(1).multivariate_normal(*posterior(0, scale), (4, 2000))}
    return (
        lpi.from_draws(draws, regression, (x,), {"y": y, "scale": scale}),
        information,
        np.diag([2, 4]) / scale**2,
    )


def test_linear_regression_at_fitted_and_new_inputs():
    x, new = rng.normal(size=(12, 2)), np.array([[3.0, 1], [0.5, -2], [10, 10]])
    problem, information, prior = regression_problem(x, x @ [1, 0.5] + rng.normal(size=12), 0.4)
    for rows, options in [
        (x, {}),
        (new, {"predictive_args": (new,)}),
        (new[:1], {"predictive_kwargs": {"x": new[:1]}}),
    ]:
        report = lpi.influence(problem, predictive="y", **options)
        found, each = report.predictive, [information(row) for row in rows]
        check(found, eigenvalues(np.mean(each, axis=0), prior)[0])
        assert_within(
            found.pointwise, [eigenvalues(one, prior)[0] for one in each], found.pointwise_mcse, 5
        )
        assert ("new input" if options else "12 fitted inputs") in " ".join(str(report).split())


@pytest.mark.slow
@pytest.mark.filterwarnings(IGNORE_DOUBTS)
@given(st.floats(-1, 1), st.floats(-1, 3))
def test_the_predictive_moves_less_than_the_posterior(scale, reach):
    x = generator(2).normal(size=(5, 2))
    problem, information, prior = regression_problem(x, x @ [1, 2], 10**scale)
    report = lpi.influence(problem, predictive="y", predictive_args=(10**reach * x[:1],))
    assert (
        report.predictive.eigenvalues[0]
        <= report.posterior.eigenvalues[0] + 3 * report.predictive.mcse
    )
    # From the gradients, since the ratios in the report are clipped to λ**.
    slopes = report.gradient.to_numpy()
    ratios = np.sum(slopes * np.linalg.solve(report.prior_fisher, slopes.T).T, axis=1)
    assert np.all(
        ratios / report.quantities["sd"] ** 2 <= report.posterior.eigenvalues[0] * (1 + 1e-9)
    )


def test_no_influence_gives_no_upward_bias():
    def model():
        sample("unused", dist.Normal().expand([20]))
        sample("y", dist.Normal(sample("mu", dist.Normal()), 0.01))

    draws = {"unused": rng.normal(size=(1, 1000, 20)), "mu": rng.normal(size=(1, 1000))}
    found = lpi.influence(lpi.from_draws(draws, model, hyper="unused"), predictive="y").predictive
    assert found.ratio < min(2 * found.mcse, 0.03)


def test_a_new_group_is_drawn_from_its_prior():
    def groups(count, y=None):
        mu = sample("mu", dist.Normal(0, 1))
        with plate("groups", count):
            sample("y", dist.Normal(sample("effect", dist.Normal(mu, 1)), 1), obs=y)

    y = np.array([1.0, 2.0])
    mu = rng.normal(0.75, 0.5**0.5, (4, 2000))
    draws = {"mu": mu, "effect": rng.normal((mu[..., None] + y) / 2, 0.5**0.5)}
    problem = lpi.from_draws(draws, groups, (2, y), hyper="mu.loc")
    # A new group's ỹ is Normal(mean of mu, 2.5), and that mean moves by 1/2 per unit of mu.loc.
    found = lpi.influence(problem, predictive="y", predictive_args=(1,)).predictive
    check(found, 0.5**2 / 2.5)
    assert "effect drawn from the prior" in found.target
    found = lpi.influence(problem, predictive="y", predictive_args=(3,)).predictive
    assert_within(found.pointwise, [0.25**2 / 1.625] * 2 + [0.1], found.pointwise_mcse)

    def exact(scale):
        variance = 1 / (1 + 2 / (1 + scale**2))
        return np.array([variance * 3 / (1 + scale**2), np.sqrt(variance + 1 + scale**2)])

    slope = (exact(1 + 1e-6) - exact(1 - 1e-6)) / 2e-6
    problem = lpi.from_draws(draws, groups, (2, y), hyper="effect.scale")
    check(
        lpi.influence(problem, predictive="y", predictive_args=(1,)).predictive,
        slope**2 @ [1, 2] / 2.5 / 4,
    )


def coded(group, y=None):
    effect = sample("effect", dist.Normal(0, 1).expand([int(group.max()) + 1]))
    sample("y", dist.Normal(effect[group], 1), obs=y)


def test_group_codes_keep_their_meaning():
    draws = {"effect": rng.normal(0, 0.5**0.5, (4, 2000, 3))}
    problem = lpi.from_draws(draws, coded, (np.arange(3), np.zeros(3)), hyper="effect.loc")
    # A fitted group's ỹ is Normal(loc / 2, 1.5), and the prior's information is 3.
    found = lpi.influence(problem, predictive="y", predictive_args=(np.array([1]),)).predictive
    check(found, 0.25 / 1.5 / 3)
    assert "prior" not in found.target

    def fixed(group, y=None):
        sample("y", dist.Normal(sample("effect", dist.Normal().expand([3]))[group], 1), obs=y)

    problem = lpi.from_draws(draws, fixed, (np.arange(3), np.zeros(3)))
    with pytest.raises(lpi.InputError, match="index 3 is out of bounds"):
        lpi.influence(problem, predictive="y", predictive_args=(np.array([3]),))


@pytest.mark.slow
@pytest.mark.parametrize("trials", [np.array([4, 9]), jnp.array([4, 9]), 9])
def test_binomial_counts(trials):
    def model():
        p = sample("p", dist.Beta(2, 3))
        sample("y", dist.Binomial(trials, p * jnp.ones(2)), obs=np.array([1, 3]))

    def information(n):
        k = np.arange(n + 1)
        scores = special.digamma([a + k, b + n - k])
        return np.cov(scores, aweights=stats.betabinom.pmf(k, n, a, b), ddof=0)

    each = np.broadcast_to(trials, 2).tolist()
    a, b = 6, 3 + sum(each) - 4
    problem = lpi.from_draws({"p": rng.beta(a, b, (4, 2000))}, model)
    truth = eigenvalues(np.mean(list(map(information, each)), axis=0), dirichlet_fisher([2, 3]))
    check(lpi.influence(problem, predictive="y").predictive, truth[0])


def test_bad_input(eight_schools):
    with pytest.raises(lpi.InputError, match="Unknown observed site 'mu'.*y"):
        lpi.influence(eight_schools, predictive="mu")
    with pytest.raises(lpi.InputError, match="do not fit"):
        lpi.influence(eight_schools, predictive="y", predictive_kwargs={"sd": 1})
    with pytest.raises(lpi.InputError, match="need predictive="):
        lpi.influence(eight_schools, predictive_args=(1,))
