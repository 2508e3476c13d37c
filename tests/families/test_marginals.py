"""A standard posterior's quantiles, against SciPy's distributions."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import lpi
from lpi.distributions.marginals import marginals
from lpi.families.integration import Integrator
from lpi.runtime.precision import float64

LEVELS = np.array([0.025, 0.5, 0.975])
ROOT = np.array([[2.0, 0], [3, 4]])
CASES = [
    (lambda: dist.Normal(1, 2).expand([2]).to_event(1), stats.norm([1, 1], 2)),
    (lambda: dist.LogNormal(1, 2), stats.lognorm(2, scale=np.e)),
    (lambda: dist.HalfNormal(2), stats.halfnorm(0, 2)),
    (lambda: dist.HalfCauchy(2), stats.halfcauchy(0, 2)),
    (lambda: dist.Cauchy(1, 2), stats.cauchy(1, 2)),
    (lambda: dist.StudentT(3, 1, 2), stats.t(3, 1, 2)),
    (lambda: dist.Laplace(1, 2), stats.laplace(1, 2)),
    (lambda: dist.Gamma(3, 2), stats.gamma(3, scale=0.5)),
    (lambda: dist.Chi2(3), stats.chi2(3)),
    (lambda: dist.Exponential(2), stats.expon(0, 0.5)),
    (lambda: dist.InverseGamma(3, 2), stats.invgamma(3, scale=2)),
    (lambda: dist.Beta(3, 2), stats.beta(3, 2)),
    (lambda: dist.BetaProportion(0.6, 5), stats.beta(3, 2)),
    (lambda: dist.MultivariateNormal(1.0, ROOT @ ROOT.T), stats.norm(1, [2, 5])),
    (lambda: dist.MultivariateStudentT(3, np.ones(2), ROOT), stats.t(3, 1, [2, 5])),
]


@pytest.mark.parametrize(("make", "expected"), CASES)
def test_quantiles(make, expected):
    with float64():
        quantile, parameters = marginals(make())
    found = quantile(LEVELS[:, None], *map(np.asarray, parameters))
    assert_allclose(found, expected.ppf(LEVELS[:, None]), rtol=1e-9)


def test_a_dirichlet_report_integrates_nothing(monkeypatch):
    monkeypatch.delattr(Integrator, "nodes")
    counts = np.array([2, 4, 4])
    problem = lpi.Problem(
        lambda a: dist.Dirichlet(a), lambda a: dist.Dirichlet(a + counts), hyper={"a": [3, 2, 2]}
    )
    found = lpi.influence(problem).changes.loc["base", ["lower", "median", "upper"]]
    assert_allclose(found.T, stats.beta([5, 6, 6], [12, 11, 11]).ppf(LEVELS[:, None]), rtol=1e-9)
