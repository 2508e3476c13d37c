"""Calls on a fit. Each case returns lpi's way to do a job and, if there is one, another way."""

import json
import pickle
import subprocess
import sys
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.common import ROOT, fit, refitter
from benchmarks.everything import counts

CASES = {}


class Refits(NamedTuple):
    repeats: int


def prepare(size, folder):
    data = counts.data(size)
    mcmc = fit(counts.model, **data)
    (folder / f"{size}.pickle").write_bytes(pickle.dumps(mcmc))
    (folder / f"{size}.json").write_text(json.dumps({n: v.tolist() for n, v in data.items()}))
    as_tree(mcmc).to_netcdf(folder / f"{size}.nc", engine="h5netcdf")


def case(function):
    def sides(size, folder):
        mcmc = pickle.loads((folder / f"{size}.pickle").read_bytes())
        return function(mcmc, size=size, folder=folder)

    CASES[function.__name__] = sides


def api():
    import lpi

    return lpi


def as_tree(mcmc):
    import arviz_base

    tree, draws = arviz_base.from_numpyro(mcmc, log_likelihood=True), mcmc.get_samples(True)
    log_prior = {n: jax.device_get(d.log_prob(draws[n])) for n, d in counts.priors().items()}
    tree["log_prior"] = arviz_base.dict_to_dataset(log_prior)
    return tree


def power_scaling(tree):
    import arviz_stats

    return str(arviz_stats.psense_summary(tree))


def refits_for(size, count):
    run = refitter(partial(counts.model, **counts.data(size)))

    def refits():
        run(0, scale=0.5)
        return Refits(count)

    return refits


def by_psislw(mcmc, scales):
    def ArviZ():
        from arviz_stats.base import array_stats
        from scipy import stats

        draws = jax.device_get(mcmc.get_samples())
        values = np.column_stack(list(draws.values()))
        densities = np.array([stats.laplace.logpdf(draws["b"], 0, s).sum(-1) for s in [1, *scales]])
        weights = np.exp(array_stats.psislw(densities[0] - densities[1:])[0])
        return weights @ values, weights @ values**2

    return ArviZ


@case
def influence(mcmc, **_):
    def ArviZ():
        return power_scaling(as_tree(mcmc))

    return lambda: str(api().influence(mcmc)), ArviZ


@case
def from_draws(_, size, folder):
    def ArviZ():
        import xarray

        return power_scaling(xarray.open_datatree(folder / f"{size}.nc", engine="h5netcdf").load())

    def ours():
        return str(api().influence(api().from_draws(folder / f"{size}.nc", counts.priors())))

    return ours, ArviZ


@case
def changes(mcmc, size, **_):
    """Halving and doubling six constants, and the worst direction both ways, is 14 priors."""
    return lambda: api().influence(mcmc).changes, refits_for(size, 14)


@case
def predictive(mcmc, size, **_):
    """One refit for each of six constants gives the predictive's differences."""
    return lambda: api().influence(mcmc, predictive="y"), refits_for(size, 6)


@case
def sweep(mcmc, **_):
    scales = np.linspace(0.7, 1.5, 500)
    keep = ["posterior_mean", "posterior_sd"]
    return lambda: api().sweep(mcmc, {"b.scale": scales}, keep=keep), by_psislw(mcmc, scales)


@case
def path(mcmc, **_):
    return lambda: api().path(mcmc), by_psislw(mcmc, np.linspace(0.7, 1.5, 61))


@case
def tipping_point(mcmc, size, **_):
    """Bisection along a single direction takes about eight refits."""
    tau = np.asarray(mcmc.get_samples()["tau"])
    threshold = tau.mean() - 0.05 * tau.std()
    return lambda: api().tipping_point(mcmc, "tau", threshold), refits_for(size, 8)


@case
def case_influence(mcmc, **_):
    def ArviZ():
        import arviz_base
        import arviz_stats

        return arviz_stats.loo(arviz_base.from_numpyro(mcmc, log_likelihood=True), pointwise=True)

    return lambda: api().case_influence(mcmc), ArviZ


@case
def to_arviz(mcmc, **_):
    def ArviZ():
        return as_tree(mcmc)

    return lambda: api().to_arviz(mcmc), ArviZ


@case
def to_html(mcmc, **_):
    """With its four plots."""
    return (lambda: api().influence(mcmc).to_html(),)


@case
def to_json(mcmc, **_):
    """And the other two texts."""

    def ours():
        report = api().influence(mcmc)
        return report.to_json(), report.to_markdown(), report.to_latex()

    return (ours,)


SCRIPT = """
import json, sys, numpy as np
from benchmarks.common import fit
from benchmarks.everything import counts, fits
data = {name: np.array(value) for name, value in json.load(open(sys.argv[1])).items()}
print(fits.power_scaling(fits.as_tree(fit(counts.model, **data))))
"""


@case
def command(_, size, folder):
    """Both sides fit the model, with the same settings."""
    run = partial(subprocess.run, cwd=ROOT, check=True, capture_output=True)
    options = [counts.__file__, "--data", folder / f"{size}.json", "--target-accept", "0.9"]

    def NumPyro_and_ArviZ():
        run([sys.executable, "-c", SCRIPT, folder / f"{size}.json"])

    return lambda: run([sys.executable, "-m", "lpi", *options]), NumPyro_and_ArviZ
