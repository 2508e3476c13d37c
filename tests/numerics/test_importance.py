import numpy as np
import pytest

from benchmarks.coverage import reweighting_study
from lpi.numerics.importance import is_reliable, smooth


def share_reliable(log_weights_of):
    z = np.random.default_rng(0).normal(size=(200, 2000))
    with np.errstate(all="ignore"):
        return is_reliable(smooth(log_weights_of(z))).mean()


def test_weights_of_infinite_variance_are_refused_however_the_tail_falls():
    # From N(0, 1) to N(0, v), the weights have k = 1 - 1 / v, and a variance only for k < 0.5.
    assert share_reliable(lambda z: 0.75 * z**2 / 2) <= 0.01


@pytest.mark.parametrize(
    "log_weights_of",
    [
        lambda z: 0.3 * z**2 / 2,
        lambda z: -3 * z**2,
        lambda z: z,
        lambda z: 2.0 * (z > 1.5),
        lambda z: np.where(z > 1, -np.inf, 0.1 * z),
    ],
    ids=["wider", "narrower", "shifted", "two values", "truncated"],
)
def test_weights_of_finite_variance_are_kept(log_weights_of):
    assert share_reliable(log_weights_of) >= 0.99


@pytest.mark.parametrize("shift", [1.5, 2, 2.5])
def test_errors_hold_where_the_weights_are_strained(shift):
    answered, wrong = reweighting_study(shift, 1, 4000, 200)
    assert wrong < 0.03 and (answered > 0.9 or shift > 1.5)


def test_nearly_even_weights_beyond_a_kink():
    # A Laplace prior's location moves from 0 to 1, and the posterior lies mostly below 0.
    assert share_reliable(lambda z: np.abs(0.06 * z - 0.12) - np.abs(0.06 * z - 1.12)) == 1
