"""Changes beyond reweighting, with a model and without."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import sample
from numpyro.infer import NUTS
from scipy import stats

import lpi
from benchmarks.changes import accuracy
from benchmarks.changes.__main__ import CASES
from tests.common import IGNORE_DOUBTS, SHIFT, assert_within, fit, generator

Y = generator().normal(0, 2**0.5, 40)
EFFECTS = {"b": generator(1).normal(Y / 2, 0.5**0.5, (4, 1000, 40))}


def effects():
    sample("y", dist.Normal(sample("b", dist.Normal().expand([40])), 1), obs=Y)


def test_every_change_of_a_shared_prior_is_answered_the_same_each_time():
    problem = lpi.from_draws(EFFECTS, effects)
    report = lpi.influence(problem)
    assert set(report.changes.status) == {"ok"}
    for title, moved in report.changed_priors.items():
        (loc, scale), rows = (report.hyper | moved).values(), report.changes.loc[title]
        variance = 1 / (1 + scale**-2)
        exact = stats.norm(variance * (Y + loc / scale**2), variance**0.5)
        ends = dict(zip(("lower", "upper"), exact.interval(0.95), strict=True))
        for name, truth in {"mean": exact.mean(), "sd": exact.std(), **ends}.items():
            assert_within(rows[name], truth, rows[f"{name}_mcse"], 6)
        evidence = np.sum(
            stats.norm.logpdf(Y, loc, np.hypot(1, scale)) - stats.norm.logpdf(Y, 0, 2**0.5)
        )
        assert_within(rows.log_evidence, evidence, rows.log_evidence_mcse + 1e-4, 5)
    assert report.changes.loc["b.scale 1 → 2", "route"].iloc[0] == "carried"
    assert "Hamiltonian" in report.methods()
    pd.testing.assert_frame_equal(lpi.influence(problem).changes, report.changes, check_exact=True)
    capped = lpi.influence(problem, max_refits=1).changes
    assert capped[capped.route == "carried"].index.unique("change").size == 1


def test_from_draws_alone_a_change_out_of_reach_is_ranked_by_its_first_order_size():
    report = lpi.influence(lpi.from_draws(EFFECTS, {"b": dist.Normal()}))
    rows = report.changes.loc["b.loc 0 → 1"]
    assert set(rows.status) == {"needs a refit"} and rows[["mean", "median"]].isna().all(axis=None)
    assert rows.first_order_shift.mean() == pytest.approx(0.5**0.5, rel=0.1)
    assert report.largest_changes(1).status.iloc[0] == "needs a refit"
    assert str(report).count("first-order size only") == 4


@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("unscaled", "conflict", "separated")
        else pytest.param(name, marks=pytest.mark.slow)
        for name in (
            *("unscaled", "conflict", "separated", "bounded", "skewed", "logistic_growth"),
            *("outlying_study", "rare_events", "saturating", "meta_analysis"),
        )
    ],
)
def test_the_study_in_brief(name):
    rows = accuracy.rows_of(CASES[name], [SHIFT], sizes=[4000], sources=["model"])
    found = accuracy.summary(rows.assign(model=name))
    assert not found["refused"] and found["answered"] == 1 and rows.error.max() < 0.15
    misses = rows[["mean", "sd", "lower", "upper"]].abs().stack().dropna()
    assert misses.max() < 6 and misses.median() < 1.5


def test_a_second_mode_that_only_a_wider_prior_reveals():
    def model():
        t = sample("t", dist.Normal())
        sample(
            "y",
            dist.MixtureSameFamily(
                dist.Categorical(np.ones(2) / 2), dist.Normal(t - np.array([0, 5]), 0.2)
            ),
            obs=0.0,
        )

    def exact(scale):
        weights = stats.norm.pdf([0, 5], 0, np.hypot(scale, 0.2))
        return weights[1] / weights.sum() * 5 / (1 + 0.04 / scale**2)

    problem = lpi.from_draws({"t": generator().normal(0, 26**-0.5, 4000)}, model)
    found = lpi.sweep(problem, {"t.scale": [0.5, 2, 3]}).squeeze()
    assert_within(found.posterior_mean, [exact(s) for s in (0.5, 2, 3)], found.mean_mcse)


@pytest.mark.filterwarnings(IGNORE_DOUBTS)
def test_a_mirror_image_is_no_second_mode():
    def model():
        sample("y", dist.Normal(sample("t", dist.Normal(0, 3)) ** 2, 0.5), obs=9.0)

    mcmc = fit(model, draws=2000)
    changes = lpi.influence(mcmc).changes
    assert_allclose(changes["mean"], mcmc.get_samples()["t"].mean(), atol=0.05)


def test_a_quantity_without_a_mean_is_followed_by_its_median():
    draws = {"b": 2.5 * generator().standard_cauchy(8000), "a": generator(1).normal(0, 0.3, 8000)}
    report = lpi.influence(
        lpi.from_draws(draws, {"b": dist.Cauchy(0, 2.5), "a": dist.Normal(0, 10)})
    )
    row = report.changes.loc["b.loc 0 → 2.5", "b"]
    assert row.status == "no finite mean" and np.isnan(row["mean"])
    assert_within(row["median"], 2.5, row.median_mcse)
    assert report.largest_changes(1).index[0][1] == "b" and "median" in str(report)


def test_a_mean_that_a_change_makes_infinite_is_not_printed():
    def model():
        k = sample("k", dist.Pareto(1.0, 1.9))
        sample("y", dist.Bernoulli(1 - 0.5 / k), obs=1)

    for draws in generator().pareto(1.9, (2, 6000)) + 1:
        draws = draws[generator(1).random(6000) < 1 - 0.5 / draws]
        for prior in (model, {"k": dist.Pareto(1.0, 1.9)}):
            row = lpi.influence(lpi.from_draws({"k": draws}, prior)).changes.loc[
                "k.alpha 1.9 → 0.95", "k"
            ]
            assert np.isnan(row["mean"]) and row.status != "ok"


def test_an_event_in_every_draw_has_a_bound():
    problem = lpi.from_draws({"t": generator().normal(1.5, 0.2, 4000)}, {"t": dist.Normal()})
    report = lpi.influence(problem, {"t": lambda d: d["t"], "works": lambda d: d["t"] > 0})
    row = report.changes.loc["base", "works"]
    assert row["mean"] == 1 and 1.96 * row.mean_mcse == pytest.approx(3 / 4000, rel=0.01)
    assert "works is true in every draw: its probability is > 0.999" in str(report)


def test_a_bound_that_the_posterior_stays_clear_of_raises_no_alarm():
    report = lpi.influence(
        lpi.from_draws({"s": generator().normal(1, 0.05, 4000)}, {"s": dist.Uniform(0, 10)})
    )
    assert set(report.changes.status) == {"ok"} and report.changes["shift"].abs().max() < 1e-9
    skewed = {"s": generator().lognormal(np.log(100), 1, (2, 2000))}
    assert not lpi.influence(
        lpi.from_draws(skewed, {"s": dist.Uniform(1, 1e5)})
    ).bounds.pressed.any()


def test_changes_too_small_for_four_digits_keep_their_own_titles():
    draws = {"t": generator().normal(2450000.6, 0.06, 4000)}
    titles = lpi.influence(lpi.from_draws(draws, {"t": dist.Normal(2450000.5, 0.1)})).changed_priors
    assert {"t.loc 2450000.5 → 2450000.4", "t.loc 2450000.5 → 2450000.6"} <= set(titles)


def test_a_variable_that_only_the_sampler_saved_gets_no_number_from_new_draws():
    def model():
        sample("y", dist.Normal(sample("m", dist.Normal()), 1), obs=20.0)

    m = generator().normal(10, 0.5**0.5, 4000)
    problem = lpi.from_draws({"m": m, "twice": 2 * m}, model)
    for quantities in (None, {"m": lambda d: d["m"], "twice": lambda d: d["twice"] > 20}):
        rows = lpi.influence(problem, quantities).changes.loc["m.scale 1 → 2"]
        assert rows.status.tolist() == ["ok", "needs a refit"]


@pytest.mark.filterwarnings(IGNORE_DOUBTS)
def test_a_model_that_has_only_forward_derivatives():
    def model():
        a = sample("a", dist.Normal())
        twice = jax.lax.while_loop(
            lambda c: c[1] < 2, lambda c: (c[0] + a, c[1] + 1), (jnp.zeros(()), 0)
        )
        sample("y", dist.Normal(twice[0], 2), obs=0.0)

    problem = lpi.from_numpyro(fit(None, kernel=NUTS(model, forward_mode_differentiation=True)))
    found = lpi.sweep(problem, {"a.loc": [10]}).squeeze()
    assert_within(found.posterior_mean, 5, found.mean_mcse)
    refitted = problem.posterior.refit({"a.loc": np.array(10.0)}, np.zeros(2, np.uint32))
    assert refitted.values["a"].mean() == pytest.approx(5, abs=0.15)
