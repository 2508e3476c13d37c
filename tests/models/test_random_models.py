"""Random hierarchical models, written in any way and in any units, agree with SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lpi
from tests.common import IGNORE_DOUBTS, assert_within
from tests.models import random_models as random

DRAWS = 4000


def analyse(nodes, unit):
    """The draws come from the prior, so every answer is known from the prior alone."""
    values = random.constants(nodes, unit)
    draws = random.simulate(nodes, values, DRAWS)
    problem = lpi.from_draws(random.as_saved(nodes, draws), random.model_of(nodes, values))
    return problem, lpi.influence(problem), values, draws


def check_scores(nodes, problem, report, values, draws):
    for name in values:
        site = next(node for node in nodes if name.rpartition(".")[0] == node.name)
        if name not in report.hyper:  # only an infinite average over a latent scale excuses it
            assert "scale" in site.parents and "infinite" in report.skipped[name]
    assert_allclose([values[name] for name in report.labels], list(report.hyper.values()), 1e-6)
    for name, scores in zip(report.labels, problem.posterior.scores[0].T, strict=True):
        ahead, behind = (
            random.log_prior(nodes, values | {name: values[name] * (1 + step)}, draws)
            for step in (1e-7, -1e-7)
        )
        is_close = np.isclose(scores * values[name], (ahead - behind) / 2e-7, 1e-3, 1e-3)
        assert is_close.mean() > 0.99  # float32 rounds a parent that is far out in its tail


def check_changes(nodes, report, values):
    """Against new draws from each changed prior."""
    for title, moved in report.changed_priors.items():
        draws = random.simulate(nodes, values | moved, 5 * DRAWS, seed=1)
        gaps = random.log_prior(nodes, values | moved, draws) - random.log_prior(
            nodes, values, draws
        )
        rows = report.changes.loc[title]
        if np.isfinite(kl := rows.prior_kl.iloc[0]):
            assert_within(kl, gaps.mean(), 0.01 * kl + 1e-9 + gaps.std() / len(gaps) ** 0.5, 5)
        for node in nodes:
            row, new = rows.loc[node.name + "[0]" * bool(node.size)], draws[node.name][:, 0]
            if row.status == "ok":
                error = np.hypot(row.mean_mcse, new.std() / len(new) ** 0.5)
                assert_within(row["mean"], new.mean(), error, 6)


@pytest.mark.slow
@pytest.mark.filterwarnings(IGNORE_DOUBTS)
@settings(max_examples=max(3, settings.default.max_examples // 2))
@given(random.graphs(), st.integers(-6, 6))
def test_random_models(nodes, power):
    problem, report, values, draws = analyse(nodes, 10.0**power)
    check_scores(nodes, problem, report, values, draws)
    summary = report.summary()
    assert_within(summary.ratio, 1, summary.mcse + 1e-3, 6)
    check_changes(nodes, report, values)

    plain = [
        node._replace(
            name=f"site {node.name}",
            parents={argument: f"site {name}" for argument, name in node.parents.items()},
            repeat="expand",
            form="centred",
        )
        for node in nodes
    ]
    other = analyse(plain, 1.0)[1]
    slack = 1e-3 if problem.prior.fisher.method != "monte_carlo" else 0.1
    assert_allclose(report.posterior.eigenvalues, other.posterior.eigenvalues, slack)
