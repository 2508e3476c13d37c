"""Standard Normal draws, weighted to another Normal and put through a function."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.coverage import normal_chains
from lpi.numerics import convergence
from lpi.numerics.importance import pareto_k, weigh
from lpi.numerics.summaries import ERRORS, MOMENTS, QUANTILE_ERRORS, QUANTILES, Table, summarise
from tests.common import generator


def share_reached(log_weights_of, count=4000, correlation=0.0):
    return weigh(
        log_weights_of(normal_chains(generator(), (200, count), correlation))
    ).within_reach.mean()


@pytest.mark.parametrize(
    "log_weights_of",
    [
        lambda z: 0.75 * z**2 / 2,
        lambda z: 1.5 * z,
        lambda z: 200 * z,
        lambda z: np.where(z > 2.2, 0, -np.inf),
    ],
    ids=["infinite variance", "far", "one draw", "a few left"],
)
def test_out_of_reach_however_the_tail_falls(log_weights_of):
    assert share_reached(log_weights_of) <= 0.015


@pytest.mark.parametrize(
    "log_weights_of",
    [
        lambda z: 0.3 * z**2 / 2,
        lambda z: -3 * z**2,
        lambda z: 0.6 * z,
        lambda z: 1.2 * (z > 1.5),
        lambda z: np.where(z > 1, -np.inf, 0.1 * z),
        lambda z: np.abs(0.06 * z - 0.12) - np.abs(0.06 * z - 1.12),
        lambda z: np.log1p((7 + 3 * z) ** 2) - np.log1p((8 + 3 * z) ** 2),
    ],
    ids=["wider", "narrower", "shifted", "two values", "truncated", "a kink", "a bounded bump"],
)
def test_within_reach(log_weights_of):
    assert share_reached(log_weights_of) >= 0.98


def test_autocorrelation_shortens_the_reach():
    assert share_reached(lambda z: 0.6 * z, correlation=0.9) < 0.1


@pytest.mark.parametrize(
    ("count", "shift", "growth"), [(4000, 0, 0), (4000, 0.7, 0), (1000, 0.3, 0), (1000, 0, 0.7)]
)
def test_errors_hold_among_the_runs_that_get_a_number(count, shift, growth):
    exact = stats.lognorm(growth, scale=np.exp(growth * shift)) if growth else stats.norm(shift)
    truth, misses = [exact.mean(), exact.std(), *exact.ppf([0.025, 0.5, 0.975])], []
    for z in normal_chains(generator(), (250, count), 0.3):
        if (weights := weigh(shift * z[None])).within_reach[0]:
            values = np.exp(growth * z) if growth else z.copy()
            found = summarise(weights.values, Table(values[:, None]), with_quantiles=True)
            pairs = zip((*MOMENTS, *QUANTILES), (*ERRORS, *QUANTILE_ERRORS), truth, strict=True)
            misses.append([abs(found[n].item() - x) / found[e].item() for n, e, x in pairs])
    misses = np.ma.masked_invalid(misses)
    assert misses.count(axis=0).min() > 150 and np.all((misses < 1.96).mean(axis=0) > 0.89)
    assert (misses > 4).mean() < 0.01 and np.all(np.ma.median(misses, axis=0) > 0.3)


def test_no_mean_is_given_where_there_is_none():
    values = generator().pareto(0.75, (1000, 200))
    assert Table(values).has_mean.mean() <= 0.02
    slab = generator().normal(size=(1000, 200)) * np.where(
        generator(1).random((1000, 200)) < 0.2, 1, 0.01
    )
    assert Table(slab).has_mean.mean() > 0.9


def test_a_chain_that_lingers_in_a_tail_does_not_hide_it():
    held = np.repeat(generator().standard_cauchy((200, 100)), 20, axis=0)
    assert Table(held).has_mean.mean() < 0.2
    assert Table(np.repeat(generator().normal(size=(200, 100)), 20, axis=0)).has_mean.all()


def test_pareto_k_is_that_of_arviz():
    log_weights = 0.6 * generator().normal(size=(5, 4000)) ** 2 / 2
    assert_allclose(pareto_k(weigh(log_weights).values), array_stats.psislw(-log_weights)[1], 1e-6)


def test_r_hat_and_tail_size_are_those_of_arviz():
    z = normal_chains(generator(), (4, 1000, 3), 0.3)
    z[0, :, 0] /= 3
    z[..., 1] = z[..., 1] / z[..., 2] + [[2], [0], [0], [0]]
    assert_allclose(convergence.r_hat(z), array_stats.rhat(z, 0, 1), rtol=1e-9)
    assert convergence.r_hat(z)[0] > 1.08
    tails = array_stats.ess(z, 0, 1, method="tail", prob=(0.05, 0.95))
    assert_allclose(convergence.tail_size(z)[2], tails[2], rtol=0.1)
