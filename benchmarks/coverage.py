"""Over seeds: the bias and coverage of the top eigenvalue."""

import itertools

import numpy as np
from scipy.signal import lfilter

from benchmarks.common import choose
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


def ratios():
    print("hyperparameters  autocorrelation  truth  mean ratio  coverage  relative width")
    cases = [*itertools.product((2, 50), (0, 0.8), (1, 1.3, 3)), (200, 0, 1)]
    for size, correlation, top in cases:
        mean, covered, width = study(size, correlation, top, 400 if size < 200 else 200)
        print(f"{size:15} {correlation:16} {top:6} {mean:11.3f} {covered:9.1%} {width:15.2f}")


if __name__ == "__main__":
    choose({"ratios": ratios}, __doc__)
