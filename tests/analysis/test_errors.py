"""The error of the ratio, the one warning, and the diagnosis."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS
from scipy.signal import lfilter

import lpi
from benchmarks.coverage import study
from tests.common import SIGMA, Y, eight_schools_model, fit, generator

rng = generator(0)
NORMAL = rng.normal(size=(4, 1000))


def test_the_upward_bias_is_removed():
    draws = {"b": rng.normal(size=(4, 1000, 100))}
    report = lpi.influence(lpi.from_draws(draws, {"b": dist.Normal()}, elementwise=True))
    assert len(report.labels) == 200 and report.posterior.eigenvalues[0] > 1.45
    assert report.posterior.ratio == pytest.approx(1, abs=0.12)
    assert report.posterior.interval[0] < 1 < report.posterior.interval[1]
    assert len(str(report).splitlines()) <= 30 and "robust" not in str(report).lower()


@pytest.mark.parametrize(("size", "correlation", "top"), [(2, 0.8, 1), (2, 0, 3), (50, 0.8, 3)])
def test_coverage(size, correlation, top):
    mean, covered, width = study(size, correlation, top, seeds=100)
    assert mean == pytest.approx(top, rel=0.03) and covered >= 0.9
    assert top == 1 or width < 1.5


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        (NORMAL + np.arange(4)[:, None], "R-hat"),
        (lfilter([0.14], [1, -0.99], NORMAL, axis=1), "ESS"),
        (rng.standard_t(3, size=(4, 1000)), "heavy-tailed"),
    ],
)
def test_doubts_come_in_one_warning(draws, message):
    with pytest.warns(lpi.ReliabilityWarning, match=message) as caught:
        report = lpi.influence(lpi.from_draws({"x": draws}, {"x": dist.Normal()}))
    assert len(caught) == 1 and caught[0].filename == __file__ and message in str(report)


def test_divergences():
    kernel = NUTS(eight_schools_model, target_accept_prob=0.3)
    with pytest.warns(lpi.ReliabilityWarning, match="divergences"):
        lpi.influence(fit(None, SIGMA, y=Y, kernel=kernel))


def test_conflict_is_told_from_weak_data():
    other = rng.normal(size=(2, 4, 1000))
    draws = {"weak": NORMAL, "clash": 3 + 0.5 * other[0], "known": 0.1 * other[1]}
    report = lpi.influence(lpi.from_draws(draws, dict.fromkeys(draws, dist.Normal())))
    diagnosis = report.summary()["diagnosis"]
    assert diagnosis[["weak.loc", "clash.scale", "known.scale"]].tolist() == [
        "uninformed",
        "conflict",
        "informed",
    ]
    assert "conflicts with the data on clash" in str(report) and "too little about weak" in str(
        report
    )
    assert "can hide a second mode" in str(report)
