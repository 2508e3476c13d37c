import jax
import mpmath
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import lpi
from lpi.numerics.eigen.batched import top_pair, top_pairs
from lpi.numerics.eigen.dense import spectrum
from lpi.numerics.special import trigamma
from lpi.runtime.compiling import compiled
from tests.common import generator


def random_pairs(size, count):
    roots = generator(size).normal(size=(2, count, size, size + 3))
    return roots @ roots.mT


def test_the_kernel_jits_and_vmaps_in_any_units():
    fisher, prior = random_pairs(4, 20)
    units = np.array([1e-20, 1, 1e8, 1e100])
    values, directions = compiled(jax.vmap(spectrum))(
        *(m / np.outer(units, units) for m in (fisher, prior))
    )
    for f, p, found, direction in zip(fisher, prior, values, directions / units, strict=True):
        expected, vectors = linalg.eigh(f, p)
        assert_allclose(found, expected[::-1], rtol=1e-10)
        assert_allclose(np.abs(direction), np.abs(vectors[:, -1]), rtol=1e-8)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 7, 12, 33])
def test_batched_top_pair(size):
    fisher, prior = random_pairs(size, 200)
    fisher[0], fisher[1], fisher[2] = prior[0], 0, np.nan
    prior[3] = fisher[3] = np.eye(size)
    fisher[3, -1, -1] = 2
    value, direction = compiled(top_pair)(fisher.T, prior.T)
    for values, directions in [top_pairs(fisher, prior), (value, direction.T)]:
        assert_allclose(values[:3], [1, 0, np.nan], atol=1e-10)
        for i in range(3, 200):
            assert values[i] == pytest.approx(linalg.eigh(fisher[i], prior[i])[0][-1], rel=1e-11)
            assert_allclose(directions[i], spectrum(fisher[i], prior[i]).direction, atol=1e-9)


def test_redundant_hyperparameters():
    def gamma(a, b, t, n=0, s=0):
        return dist.Gamma(t + n, a * b + s)

    problem = lpi.Problem(
        gamma, gamma, hyper={"a": 2e-8, "b": 5e8, "t": 30}, data={"n": 5, "s": 25}
    )
    report = lpi.influence(problem)
    assert_allclose(report.posterior.eigenvalues, [23.43181843, 0.0029814615], rtol=1e-7)
    assert "redundant" in str(report)
    assert lpi.sweep(problem, {"t": [30]}).posterior_ratio.item() == pytest.approx(23.43181843)


def test_a_direction_without_information_is_left_out():
    def run(hyper):
        family = lambda scale, loc=0.0: dist.FoldedDistribution(dist.StudentT(3, loc, scale))  # noqa: E731
        return lpi.influence(lpi.Problem(family, log_likelihood=lambda x: -x * x, hyper=hyper))

    report = run({"loc": 0, "scale": 2.3})
    assert report.labels == ["scale"] and "does not change" in report.skipped["loc"]
    assert report.posterior.ratio == pytest.approx(run({"scale": 2.3}).posterior.ratio)


def test_a_posterior_that_moves_alone_is_refused():
    for prior in (lambda a, b: dist.Normal(a), lambda a, b: dist.Normal(a + b)):
        with pytest.raises(lpi.InputError, match="prior does not"):
            lpi.influence(
                lpi.Problem(prior, lambda a, b: dist.Normal(a - b), hyper={"a": 0, "b": 0})
            )


def test_trigamma():
    x = np.logspace(-8, 12, 101)
    assert_allclose(compiled(trigamma)(x), [float(mpmath.psi(1, v)) for v in x], rtol=2e-15)
