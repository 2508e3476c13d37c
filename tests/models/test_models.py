"""Each applied model: the hyperparameters found, and their scores against finite differences."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import NUTS, BarkerMH, DiscreteHMCGibbs
from numpyro.infer.util import log_density

import lpi
from lpi.models.model import Model
from lpi.models.program import Program
from lpi.runtime import patches
from lpi.runtime.compiling import compiled
from tests.common import IGNORE_DOUBTS, fit
from tests.models.models import MODELS

pytestmark = pytest.mark.filterwarnings(IGNORE_DOUBTS)


QUICK = (
    "linear_regression",
    "ordinal_regression",
    "scoped_and_reparameterised",
    "state_space_by_scan",
)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]
)
def test_scores_match_the_models_own_density(name):
    function, constants = MODELS[name]
    # Any draws will do, and Barker's kernel compiles fastest.
    barker = partial(BarkerMH, step_size=0.01, adapt_step_size=False, adapt_mass_matrix=False)
    kind = NUTS if "gibbs" in name or "wishart" in name else barker
    kernel = kind(lambda: function(constants))
    mcmc = fit(
        None, draws=200, warmup=200, kernel=DiscreteHMCGibbs(kernel) if "gibbs" in name else kernel
    )
    problem = lpi.from_numpyro(mcmc)
    assert sorted(problem.hyper) == sorted(constants), problem.skipped
    for key, value in constants.items():
        assert_allclose(problem.hyper[key], value, rtol=1e-6)

    latents = Program(Model(lambda: function(constants))).latents
    for site in latents:
        assert any(
            key == site or key.startswith(f"{site}.") for key in (*problem.hyper, *problem.skipped)
        )
    draws = {
        site: np.asarray(value[::50], latents[site].dtype.kind + "8")
        for site, value in mcmc.get_samples().items()
        if site in latents
    }
    draws |= {
        site: np.zeros((4, *latents[site].shape), int) for site in latents if site not in draws
    }

    @compiled
    def joint(step):
        moved = handlers.seed(
            lambda: function(problem.layout.shift(problem.layout.values, step)), 0
        )
        with patches.inside(reparam=lambda handler, message: None):
            return jax.vmap(lambda draw: log_density(moved, (), {}, draw)[0])(
                jax.tree.map(jax.numpy.asarray, draws)
            )

    expected = (
        np.stack([joint(h) - joint(-h) for h in 1e-5 * np.eye(problem.layout.size)], axis=1) / 2e-5
    )
    assert_allclose(problem.posterior.scores[0, ::50], expected, rtol=2e-4, atol=2e-5)
    assert len(str(lpi.influence(problem, max_refits=0)).splitlines()) <= 40
