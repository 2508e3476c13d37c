"""Sweeps of raw log-densities beside NumPy with a hand-derived score, and beside NUTS."""

from functools import partial

import numpy as np
from scipy import special

from benchmarks.common import choose, first_and_warm, peak_gigabytes, timed
from benchmarks.sweeps import by_numpy

KEEP = ["posterior_ratio"]
rng = np.random.default_rng(0)
X = np.stack([np.ones(30), rng.normal(size=30)], axis=1)
Y = rng.binomial(1, special.expit(X @ [0.5, 1]))


def student(xp, x, m, s):
    """The log density in `xp`, and a function for NumPy's two scores, less constants."""
    z = (x - m) / s
    square = xp.sum(z * z, axis=-1) if np.shape(x)[-1:] == (2,) else z * z
    total = xp.sum(z, axis=-1) if np.shape(x)[-1:] == (2,) else z
    return -3 * xp.log1p(square / 4), lambda: (total * (pull := 6 / (4 + square)), square * pull)


def logistic(xp, x, m, s):
    z = (x - m) / s
    tail = xp.exp(-abs(z))
    pull = xp.sign(z) * (1 - tail) / (1 + tail) if xp is np else None
    return -abs(z) - 2 * xp.log1p(tail), lambda: (pull, z * pull)


def regression(xp, b):
    eta = b @ X.T
    return xp.sum(Y * eta - xp.logaddexp(0, eta), axis=-1)


CASES = {
    "student": (student, lambda xp, x: -((x - 1.5) ** 2) / 2, (), 500),
    "logistic": (logistic, lambda xp, x: 7 * x - 3 * xp.exp(x), (), 500),
    "plane": (student, regression, (2,), 100),
}


def on_a_grid(prior, likelihood, shape, points, size, reach):
    """Both informations on one sinh grid, in blocks that fit the cache."""
    t = np.linspace(-reach, reach, size)
    x, log_weights = 0.75 + np.sinh(t), np.log(np.cosh(t))
    if shape:
        x = np.stack(np.meshgrid(x, x), axis=-1).reshape(-1, 2)
        log_weights = np.add.outer(log_weights, log_weights).ravel()
    with np.errstate(over="ignore"):
        weights = np.exp([log_weights + likelihood(np, x), log_weights]).T
    ratios, block = [], max(1, 2**15 // len(x))
    for start in range(0, len(points["m"]), block):
        m, s = (points[name][start : start + block].reshape(-1, *[1] * x.ndim) for name in "ms")
        log_density, scores = prior(np, x, m, s)
        density, (a, b) = np.exp(log_density), scores()
        first, second = density * a, density * b
        sums = [term @ weights for term in (first, second, first * a, first * b, second * b)]
        a, b, aa, ab, bb = np.array(sums) / (density @ weights)
        ratios.append([[aa - a * a, ab - a * b], [ab - a * b, bb - b * b]])
    return by_numpy(*np.concatenate(ratios, axis=2).transpose(3, 2, 0, 1))[0]


def coarsest(run, points, right):
    """The fewest nodes, over several reaches, with which a 12 by 12 subgrid agrees to 1e-6."""
    side = round(len(right) ** 0.5)
    ticks = np.linspace(0, side - 1, 12).astype(int)
    some = np.add.outer(side * ticks, ticks).ravel()
    points = {name: values[some] for name, values in points.items()}
    for size in np.geomspace(30, 400, 28).astype(int):
        for reach in (4, 5, 6, 7, 8, 10):
            if np.abs(run(points, size, reach) / right[some] - 1).max() < 1e-6:
                return size, reach
    raise RuntimeError("No grid agrees with lpi.")


def problem_of(name):
    import jax.numpy as jnp

    import lpi

    prior, likelihood, shape, _ = CASES[name]
    return lpi.Problem(
        lambda m, s: lpi.Density(lambda x: prior(jnp, x, m, s)[0], shape=shape),
        log_likelihood=lambda x: likelihood(jnp, x),
        hyper={"m": 0.0, "s": 1.0},
    )


def grid_of(rows, columns):
    return {"m": np.linspace(-1, 1, rows), "s": np.linspace(0.5, 3, columns)}


def density(name):
    import lpi

    prior, likelihood, shape, side = CASES[name]
    made, problem = timed(partial(problem_of, name))
    grid = grid_of(side, side)
    first, warm, found = first_and_warm(lambda: lpi.sweep(problem, grid, keep=KEEP), 2)
    points = dict(
        zip(grid, np.reshape(np.meshgrid(*grid.values(), indexing="ij"), (2, -1)), strict=True)
    )
    run, ours = partial(on_a_grid, prior, likelihood, shape), found.posterior_ratio.values.ravel()
    size, reach = coarsest(run, points, ours)
    theirs, ratios = timed(lambda: run(points, size, reach))
    print(
        f"{name:9} {side**2:8,} points: first {made + first:.1f} s, warm {warm:.2f} s "
        f"({side**2 / warm:,.0f} a second), NumPy on {size} nodes an axis {theirs:.2f} s, "
        f"{theirs / warm:.2f}x; ratios differ by {np.abs(ratios / ours - 1).max():.0e}"
    )


def memory():
    import lpi

    problem = problem_of("student")
    before = peak_gigabytes()
    time, found = timed(lambda: lpi.sweep(problem, grid_of(5000, 500), keep=KEEP))
    extra = peak_gigabytes() - before - found.nbytes / 1e9
    print(f"2,500,000 points: {time:.1f} s, {extra:.2f} GB beyond the result")


def monte_carlo():
    """Five dimensions and 1,000 points. NUTS is timed at twenty of them."""
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    import lpi
    from benchmarks.common import refitter

    y = np.linspace(-1, 2, 5)

    def model(m=0.0, s=1.0):
        x = numpyro.sample("x", dist.StudentT(4, m, s).expand([5]))
        numpyro.sample("y", dist.Normal(x, 1), obs=y)

    made, problem = timed(
        lambda: lpi.Problem(
            lambda m, s: dist.StudentT(4, m, s).expand([5]),
            log_likelihood=lambda x: -jnp.sum((x - y) ** 2) / 2,
            hyper={"m": 0.0, "s": 1.0},
        )
    )
    grid = {"m": np.linspace(-0.5, 0.5, 40), "s": np.linspace(0.7, 1.5, 25)}
    first, warm, found = first_and_warm(lambda: lpi.sweep(problem, grid, keep=KEEP), 1)
    run = refitter(model)
    run(0, m=0.0, s=1.0)
    theirs, _ = timed(lambda: [np.asarray(run(i, m=0.01 * i, s=1.0)["x"]) for i in range(20)])
    print(
        f"1,000 points, {found.reliable.mean().item():.0%} reliable: first {made + first:.1f} s, "
        f"warm {warm:.2f} s, NUTS {50 * theirs:.0f} s, {50 * theirs / warm:.0f}x"
    )


if __name__ == "__main__":
    parts = {name: partial(density, name) for name in CASES}
    choose(parts | {"memory": memory, "monte_carlo": monte_carlo}, __doc__)
