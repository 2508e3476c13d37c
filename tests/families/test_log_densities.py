"""Log-densities whose numbers hide in a closure, another library, or between two nodes."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import lpi
from tests.common import generator

rng = generator(0)
DRAWS = {"b": rng.normal(1, 0.3, (4, 1000, 3)), "s": rng.gamma(20, 0.05, (4, 1000))}


def problem_with(prior, scale=dist.HalfNormal, **options):
    def model(width=2.0):
        s = numpyro.sample("s", scale(width))
        with numpyro.plate("effects", 3):
            numpyro.sample("b", prior(width, s))

    return lpi.from_draws(DRAWS, model, **options)


def expected_ratio():
    """Each of four Normals has the score x² / width³, and the information 2 / width²."""
    score = (np.sum(DRAWS["b"] ** 2, axis=-1) + DRAWS["s"] ** 2) / 2**3
    return score.var(ddof=1) / (4 * 2 / 2**2)


def test_a_density_in_a_model_follows_a_named_argument():
    raw, known = (
        lpi.influence(problem_with(prior, hyper="width"))
        for prior in (
            lambda width, _: lpi.Density(lambda x: -((x / width) ** 2) / 2),
            lambda width, _: dist.Normal(0, width),
        )
    )
    assert raw.posterior.eigenvalues[0] == pytest.approx(expected_ratio(), rel=1e-5)
    assert_allclose(raw.changes["mean"], known.changes["mean"], rtol=1e-5)


class Hidden(dist.Distribution):
    support = dist.constraints.real
    pytree_aux_fields = ("function",)

    def __init__(self, function):
        self.function = function
        super().__init__()

    def log_prob(self, value):
        return self.function(value)


@pytest.mark.parametrize(
    "prior",
    [
        lambda width, s: lpi.Density(lambda x: width * s - (x - width) ** 2),
        lambda width, _: Hidden(lambda x: -((x / width) ** 2)),
    ],
)
def test_an_argument_that_cannot_be_followed_is_refused(prior):
    with pytest.raises(lpi.InputError, match="width cannot be assessed.*reads a latent"):
        problem_with(prior, hyper="width")


def test_tensorflow_probability_priors():
    tfd = pytest.importorskip("tensorflow_probability.substrates.jax").distributions
    problem = problem_with(lambda width, _: tfd.Normal(0.0, width), tfd.HalfNormal, hyper="width")
    assert lpi.influence(problem).posterior.eigenvalues[0] == pytest.approx(expected_ratio(), 1e-5)
    problem = problem_with(lambda width, _: tfd.Moyal(0.0, width))
    assert list(problem.hyper) == ["s.scale"] and "Moyal" in problem.skipped["b"]


def test_a_narrow_interval_in_a_tail():
    problem = lpi.Problem(
        lambda m: dist.Normal(m), lambda m: dist.Normal(m / 2, 0.7), hyper={"m": 1}
    )
    windows = {
        "between": lambda d: (d["theta"] > 3.37) & (d["theta"] < 3.39),
        "around": lambda d: abs(d["theta"] - 3.68) < 0.01,
    }
    found = lpi.influence(problem, windows).changes.loc["base", "mean"]
    expected = -np.diff(stats.norm.sf([[3.37, 3.39], [3.67, 3.69]], 0.5, 0.7))[:, 0]
    assert_allclose(found, expected, rtol=1e-6)


def test_a_spike_in_a_raw_density():
    def family(scale):
        def log_density(x):
            slab = jnp.exp(-((x / scale) ** 2) / 2) / scale
            return jnp.log(slab + jnp.exp(-(((x - 3.3) / 1e-4) ** 2) / 2) / 1e-4)

        return lpi.Density(log_density)

    # The slab holds half of the mass and 2 / scale², less what lies under the spike.
    found = lpi.fisher(family, {"scale": 10.0})
    assert found.matrix.item() == pytest.approx(0.01, rel=1e-4)
    assert 0 < found.mcse.item() < 1e-7
