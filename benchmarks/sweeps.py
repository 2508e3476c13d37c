"""lpi.sweep beside the best alternatives, in float64, with the building of the Dataset included."""

from functools import partial

import numpy as np
from scipy import special, stats

from benchmarks.common import choose, first_and_warm, fit, peak_gigabytes, refitter, timed

LOCAL = ["posterior_ratio", "posterior_direction"]
rng = np.random.default_rng(0)


def stacked(rows):
    return np.stack([np.stack(np.broadcast_arrays(*row), axis=-1) for row in rows], axis=-2)


def gamma_fisher(a, b):
    return stacked([[special.polygamma(1, a), -1 / b], [-1 / b, a / b**2]])


def dirichlet_fisher(a):
    matrices = np.empty((*a.shape, a.shape[1]))
    matrices[:] = -special.polygamma(1, a.sum(axis=1))[:, None, None]
    matrices[:, *np.diag_indices(a.shape[1])] += special.polygamma(1, a)
    return matrices


def normal_fishers(a, b):
    variance = 1 / (b**-2 + 4)
    offset = 4 * variance * (1.5 - a)
    cross = 2 * offset * variance / b**5
    posterior = stacked(
        [[variance / b**4, cross], [cross, (2 * variance + 4 * offset**2) * variance / b**6]]
    )
    return posterior, stacked([[b**-2, 0 * b], [0 * b, 2 / b**2]])


def by_numpy(posterior, prior):
    whiten = np.linalg.inv(np.linalg.cholesky(prior))
    values, vectors = np.linalg.eigh(whiten @ posterior @ whiten.mT)
    return values[:, -1], (whiten.mT @ vectors[..., -1:])[..., 0]


def family_case(name, count):
    """The prior and posterior as a user writes them, the points, and NumPy's matrices."""
    import numpyro.distributions as dist

    if isinstance(name, int):
        seen, points = np.arange(1.0, name + 1), {"a": rng.uniform(0.5, 10, (count, name))}
        return (
            lambda a: dist.Dirichlet(a),
            lambda a: dist.Dirichlet(a + seen),
            points,
            lambda a: (dirichlet_fisher(a + seen), dirichlet_fisher(a)),
        )
    prior, posterior, matrices = {
        "Gamma": (
            lambda a, b: dist.Gamma(a, b),
            lambda a, b: dist.Gamma(a + 5, b + 25),
            lambda a, b: (gamma_fisher(a + 5, b + 25), gamma_fisher(a, b)),
        ),
        "Beta": (
            lambda a, b: dist.Beta(a, b),
            lambda a, b: dist.Beta(a + 3, b + 8),
            lambda a, b: (
                dirichlet_fisher(np.stack([a + 3, b + 8], 1)),
                dirichlet_fisher(np.stack([a, b], 1)),
            ),
        ),
        "Normal": (
            lambda a, b: dist.Normal(a, b),
            lambda a, b: dist.Normal((a / b**2 + 6) / (b**-2 + 4), (b**-2 + 4) ** -0.5),
            normal_fishers,
        ),
    }[name]
    return (
        prior,
        posterior,
        dict(zip("ab", rng.uniform(0.5, 10, (2, count)), strict=True)),
        matrices,
    )


def families(name, count):
    import lpi

    prior, posterior, points, matrices = family_case(name, count)
    made, problem = timed(
        lambda: lpi.Problem(prior, posterior, hyper={n: v[0] for n, v in points.items()})
    )
    first, warm, found = first_and_warm(lambda: lpi.sweep(problem, points=points, keep=LOCAL))
    _, theirs, (ratio, direction) = first_and_warm(lambda: by_numpy(*matrices(**points)), 1)
    gap = np.abs(np.abs(found.posterior_direction.values) - np.abs(direction)).max(axis=1)
    gaps = (
        np.abs(found.posterior_ratio.values / ratio - 1).max(),
        (gap / np.abs(direction).max(axis=1)).max(),
    )
    print(
        f"{name if isinstance(name, str) else f'Dirichlet({name})':14} {count:9,} points: "
        f"first {made + first:.2f} s, warm {warm:.3f} s, "
        f"NumPy {theirs:.2f} s, {theirs / warm:.1f}x; ratios differ by {gaps[0]:.0e}, "
        f"directions by {gaps[1]:.0e}"
    )


def plain_jax():
    """The obvious JAX program, on the same device."""
    import jax
    import jax.numpy as jnp
    from numpyro.distributions import kl_divergence

    import lpi

    prior, posterior, points, _ = family_case("Gamma", 10**6)

    def one(point):
        f, p = (
            jax.hessian(lambda x, d=d: kl_divergence(d(*x), d(*point)))(point)
            for d in (posterior, prior)
        )
        whiten = jnp.linalg.inv(jnp.linalg.cholesky(p))
        values, vectors = jnp.linalg.eigh(whiten @ f @ whiten.T)
        return values[-1], whiten.T @ vectors[:, -1]

    with jax.enable_x64(True):
        run = jax.jit(lambda rows: jax.lax.map(one, rows, batch_size=2**15))
        _, theirs, _ = first_and_warm(
            lambda: jax.device_get(run(np.stack(list(points.values()), 1))), 1
        )
    problem = lpi.Problem(prior, posterior, hyper={"a": 1, "b": 1})
    _, warm, _ = first_and_warm(lambda: lpi.sweep(problem, points=points, keep=LOCAL))
    print(
        f"vmap(hessian(kl)) and eigh on {jax.devices()[0].device_kind}: {theirs:.2f} s "
        f"against {warm:.3f} s, {theirs / warm:.1f}x"
    )


def scale():
    import lpi

    prior, posterior, *_ = family_case("Gamma", 1)
    problem = lpi.Problem(prior, posterior, hyper={"a": 1, "b": 1})
    before = peak_gigabytes()
    for rows in (10, 1000, 10_000):
        grid = {"a": np.linspace(1, 9, rows), "b": np.linspace(1, 9, 1000)}
        time, found = timed(partial(lpi.sweep, problem, grid, keep=LOCAL))
        extra = peak_gigabytes() - before - found.nbytes / 1e9
        print(f"{rows * 1000:10,} points: {time:.2f} s, {extra:.2f} GB beyond the result")


def reweighting():
    import numpyro.distributions as dist
    from arviz_stats.base import array_stats

    import lpi

    draws = {"mu": rng.normal(4.4, 3.3, (4, 1000)), "tau": rng.gamma(1.3, 2.8, (4, 1000))}
    problem = lpi.from_draws(draws, {"mu": dist.Normal(0, 5), "tau": dist.HalfCauchy(5)})
    loc, scale, tau_scale = rng.uniform([-2, 3, 2], [4, 8, 10], (2000, 3)).T
    points = {"mu.loc": loc, "mu.scale": scale, "tau.scale": tau_scale}

    def by_arviz():
        mu, tau = values = np.array([value.ravel() for value in draws.values()])
        ratios = stats.norm.logpdf(mu, loc[:, None], scale[:, None]) - stats.norm.logpdf(mu, 0, 5)
        ratios += stats.halfcauchy.logpdf(tau, 0, tau_scale[:, None]) - stats.halfcauchy.logpdf(
            tau, 0, 5
        )
        log_weights, k = array_stats.psislw(-ratios)  # it negates its input
        weights = np.exp(log_weights)
        mean = weights @ values.T
        return mean, np.sqrt(weights @ values.T**2 - mean**2), k

    keep = ["posterior_mean", "posterior_sd", "pareto_k"]
    first, warm, found = first_and_warm(lambda: lpi.sweep(problem, points=points, keep=keep))
    _, theirs, (mean, _, k) = first_and_warm(by_arviz, 1)
    print(
        f"2,000 points x 4,000 draws: first {first:.2f} s, warm {warm:.3f} s, ArviZ "
        f"{theirs:.2f} s, {theirs / warm:.1f}x; "
        f"k differs by {np.abs(found.pareto_k - k).max().item():.0e}, means by "
        f"{np.nanmax(np.abs(found.posterior_mean - mean)):.0e}"
    )


def refits():
    import numpyro
    import numpyro.distributions as dist
    from numpyro.diagnostics import effective_sample_size

    import lpi

    x = rng.normal(size=(100, 3))
    y = rng.binomial(1, special.expit(x @ [1, -0.5, 0.2]))

    def model(loc=0.0, scale=1.0):
        b = numpyro.sample("b", dist.Normal(loc, scale).expand([3]))
        numpyro.sample("y", dist.Bernoulli(logits=x @ b), obs=y)

    mcmc = fit(model)
    grid = {"b.loc": np.linspace(-2, 2, 21), "b.scale": np.geomspace(0.2, 5, 21)}
    keep = ["posterior_mean", "posterior_sd", "mean_mcse", "refitted"]
    sweep = partial(lpi.sweep, mcmc, grid, keep=keep)
    first, warm, found = first_and_warm(sweep, 2)
    alone = sweep(max_refits=0).reliable.mean().item()
    run = refitter(model)
    run(0, loc=0.0, scale=1.0)
    points = [(loc, scale) for loc in grid["b.loc"].tolist() for scale in grid["b.scale"].tolist()]
    theirs, fits = timed(
        lambda: [run(i, loc=loc, scale=scale)["b"] for i, (loc, scale) in enumerate(points)]
    )
    mean = np.array([b.mean(axis=(0, 1)) for b in fits])
    variance = np.array([b.var(axis=(0, 1)) * (1 / effective_sample_size(b)) for b in fits])
    variance += found.mean_mcse.values.reshape(-1, 3) ** 2
    z = (found.posterior_mean.values.reshape(-1, 3) - mean) / np.sqrt(variance)
    print(
        f"21 x 21 grid ({alone:.0%} reliable alone, {found.reliable.mean().item():.0%} after "
        f"{found.refitted.sum().item()} runs): "
        f"first {first:.1f} s, warm {warm:.2f} s, 441 refits {theirs:.0f} s, {theirs / warm:.0f}x; "
        f"means differ by {np.nanstd(z):.2f} standard errors (rms), "
        f"{np.nanmax(np.abs(z)):.1f} at most"
    )


if __name__ == "__main__":
    sizes = {
        "Gamma": 10**6,
        "Beta": 10**6,
        "Normal": 10**6,
        3: 10**6,
        5: 10**6,
        10: 200_000,
        30: 20_000,
    }
    parts = {str(name).lower(): partial(families, name, count) for name, count in sizes.items()}
    choose(
        parts | {"jax": plain_jax, "scale": scale, "reweighting": reweighting, "refits": refits},
        __doc__,
    )
