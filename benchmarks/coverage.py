"""Over seeds: the bias and coverage of the top eigenvalue, and the errors of reweighted moments."""

import itertools

import numpy as np
from scipy.signal import lfilter

from benchmarks.common import choose
from lpi.numerics import importance, weighted
from lpi.numerics.eigen.sampled import top_eigenvalue


def normal_chains(rng, shape, correlation):
    noise = rng.normal(size=(shape[0], shape[1] + 50, *shape[2:]))
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=1)[:, 50:]


def normal_scores(rng, size, correlation, top, draws=1000):
    """Whitened scores of Normal priors: a location's is Normal and a scale's is a square."""
    z = normal_chains(rng, (4, draws, size // 2), correlation)
    scores = np.concatenate([z, (z**2 - 1) / np.sqrt(2)], axis=-1)
    scores[..., -1] *= np.sqrt(top)
    return scores


def study(size, correlation, top, seeds):
    """The mean estimate, the coverage, and the width over what the seeds' spread calls for."""
    rngs = map(np.random.default_rng, range(seeds))
    found = [top_eigenvalue(normal_scores(rng, size, correlation, top)) for rng in rngs]
    values, (lower, upper) = [f.value for f in found], np.transpose([f.interval for f in found])
    covered = np.mean((lower <= top) & (top <= upper))
    return np.mean(values), covered, np.mean(upper - lower) / (2 * 1.96 * np.std(values))


def reweighting_study(mean, sd, draws, seeds):
    """From a standard Normal to another: the shares of runs with a number, and with a wrong one."""
    answered = wrong = 0
    for x in normal_chains(np.random.default_rng(0), (seeds, draws), 0.5):
        weights = importance.smooth((x**2 - ((x - mean) / sd) ** 2)[None] / 2)
        table = weighted.standardise(x[:, None].copy())
        *found, dominated = weighted.moments(weights.values, table)
        if importance.is_reliable(weights) and weighted.has_mean(weights.values, table, dominated):
            errors = np.ravel(weighted.moment_errors(weights.values, table, *found))
            gaps = np.abs(np.ravel(found) - [mean, sd]) / errors / np.ravel(weights.widening)
            answered, wrong = answered + 1, wrong + (gaps.max() > 4)
    return answered / seeds, wrong / seeds


def ratios():
    print("hyperparameters  autocorrelation  truth  mean ratio  coverage  relative width")
    cases = [*itertools.product((2, 50), (0, 0.8), (1, 1.3, 3)), (200, 0, 1)]
    for size, correlation, top in cases:
        mean, covered, width = study(size, correlation, top, 400 if size < 200 else 200)
        print(f"{size:15} {correlation:16} {top:6} {mean:11.3f} {covered:9.1%} {width:15.2f}")


def changes():
    print("new mean  new sd  draws  answered  off by over 4 errors")
    targets = [(1, 1), (1.5, 1), (2, 1), (2.5, 1), (0, 0.2), (0, 1.3), (0, 1.6), (0, 2)]
    for (mean, sd), draws in itertools.product(targets, (1000, 4000)):
        answered, wrong = reweighting_study(mean, sd, draws, 1000)
        print(f"{mean:8} {sd:7} {draws:6} {answered:9.0%} {wrong:21.1%}")


if __name__ == "__main__":
    choose({"ratios": ratios, "changes": changes}, __doc__)
