"""The public analyses. Each takes a fitted `MCMC` or a `Problem` as its source."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from lpi.analysis import cases
from lpi.analysis import path as paths
from lpi.analysis import sweep as sweeps
from lpi.analysis.evaluate import Evaluator, Refits
from lpi.analysis.findings import assess, local_influence
from lpi.analysis.tipping import TippingPoint
from lpi.analysis.tipping_search import Search
from lpi.analysis.user_changes import Asked, user_changes
from lpi.arrays import Seed, Values
from lpi.errors import InputError, unknown_name, warn_of
from lpi.families.family import Family, as_key
from lpi.families.fisher import Fisher
from lpi.families.hyperparameters import as_finite
from lpi.families.user_family import builder, check_hyper, layout_of
from lpi.models.arviz_export import as_datatree
from lpi.models.selection import Names
from lpi.posterior.quantities import Wanted
from lpi.problem import Problem
from lpi.problem.change import SWITCH
from lpi.report.report import Report
from lpi.sources import Source, as_problem

if TYPE_CHECKING:
    import xarray

Arguments = Sequence[Any] | None
Keywords = Mapping[str, Any] | None


def fisher(
    family: Callable[..., Distribution],
    hyper: Mapping[str, ArrayLike],
    method: str = "auto",
    num_samples: int | None = None,
    rng_key: Seed = None,
) -> Fisher:
    """The Fisher information of a family.

    Args:
        family: takes the hyperparameters by keyword, and returns a NumPyro distribution or an
            `lpi.Density`.
        hyper: the value of each, a number or an array.
        method: "kl", "quadrature" or "monte_carlo"; "auto" takes the first of these that works.
        num_samples: Monte Carlo draws: by default 100,000 from a sampler, or 20,000 from NUTS.
        rng_key: a JAX key or a seed.

    Returns:
        A record with the `matrix`, its `labels`, its `mcse` and the `method` that served.

    Raises:
        InputError: if the family is improper or not valid at `hyper`, if its support moves with
            `hyper`, or if the method that was named cannot serve.

    >>> import lpi, numpyro.distributions as dist
    >>> lpi.fisher(lambda loc, scale: dist.Normal(loc, scale), {"loc": 0, "scale": 2}).matrix
    array([[0.25, 0.  ],
           [0.  , 0.5 ]])
    """
    check_hyper(hyper)
    if num_samples is not None and num_samples < 100:
        raise InputError(f"num_samples is {num_samples}. Use at least 100.")
    build = builder(family, "family", hyper, required=hyper)
    made = Family(build, layout_of(build, hyper), "family", None, method, num_samples, rng_key)
    if made.fisher.method == "monte_carlo":
        warn_of(made.sample.doubts)
    return made.fisher


def influence(
    source: Source,
    quantities: Wanted = None,
    predictive: str | None = None,
    predictive_args: Arguments = None,
    predictive_kwargs: Keywords = None,
    max_refits: Refits = "auto",
    rng_key: Seed = None,
    *,
    changes: Asked | None = None,
) -> Report:
    """Which prior constants matter, in which direction, by how much, and with what error.

    Args:
        source: a fitted `numpyro.infer.MCMC`, or a `Problem`.
        quantities: names mapped to functions of one draw's dict of sites, or a list of sites and
            entries such as "b[0]". By default, every site.
        predictive: an observed site to predict, at the fitted inputs or at new ones.
        predictive_args: new values for the model's first positional arguments.
        predictive_kwargs: new values for its arguments by name.
        max_refits: "auto" samples further where reweighting falls short, within a fixed budget. A
            number caps the extra runs, and 0 only reweights.
        rng_key: a JAX key or a seed. The same inputs and key give the same result.
        changes: in place of lpi's own, by title. Each maps a constant's name to a value, or a
            latent site to a distribution or to a function from the earlier sites' dict to one. A
            constant is an argument of any site (`y.df`), the `handlers.scale` around a site
            (`old.weight`), an argument of the model, or an entry of a dict argument.

    Returns:
        A report. Print it, or read `changes` for the finite changes, `posterior` for λ**, and
        `summary()` for each hyperparameter.

    Raises:
        InputError: if the source cannot be analysed, or a quantity, a site or a change is unknown
            or unusable.

    Warns:
        ReliabilityWarning: if the draws give reason to doubt the estimates.

    >>> import lpi, numpy as np, numpyro.distributions as dist
    >>> draws = {"effect": np.random.default_rng(0).normal(0.47, 0.24, (4, 1000))}
    >>> problem = lpi.from_draws(draws, {"effect": dist.Normal(0, 1)})
    >>> report = lpi.influence(problem, {"works": lambda draw: draw["effect"] > 0})
    >>> print(report.changes.loc[("effect.loc 0 → -1", "works"), "mean"].round(2))
    0.96
    """
    problem = as_problem(source)
    target = predictive, predictive_args, predictive_kwargs
    asked = None if changes is None else user_changes(problem, changes)
    names = [*problem.base_of_prior, *(name for change in asked or () for name in change.values)]
    evaluator = _evaluator(problem, names, quantities, max_refits, rng_key, *target)

    def evaluator_of(altered: Problem, runs: int) -> Evaluator:
        left = max_refits if isinstance(max_refits, str) else max(max_refits - runs, 0)
        return _evaluator(altered, [SWITCH], quantities, left, rng_key)

    findings = assess(evaluator, asked, evaluator_of)
    warn_of(findings.doubts)
    return Report(findings)


def path(
    source: Source,
    direction: Mapping[str, ArrayLike] | ArrayLike | None = None,
    steps: ArrayLike | None = None,
    predictive: str | None = None,
    predictive_args: Arguments = None,
    predictive_kwargs: Keywords = None,
    max_refits: Refits = "auto",
    rng_key: Seed = None,
) -> "xarray.Dataset":
    """KL divergences from the base at `hyper + step * direction`, on both sides of it.

    Args:
        source: a fitted `numpyro.infer.MCMC`, or a `Problem`.
        direction: a dict like `hyper`, a vector in the order of the labels, or one of "posterior"
            (the default), "predictive" and "whitened", for that worst direction.
        steps: by default, enough to reach a prior KL of about 1. Invalid ones end the path.
        predictive: an observed site to predict, as in `influence`.
        predictive_args: new values for the model's first positional arguments.
        predictive_kwargs: new values for its arguments by name.
        max_refits: "auto", or the most runs for steps that reweighting cannot reach.
        rng_key: a JAX key or a seed.

    Returns:
        A Dataset over `step`, with `prior_kl`, `posterior_kl`, any `predictive_kl`, and `reliable`.

    Raises:
        InputError: if the prior does not change along the direction, or no step is valid.

    >>> import lpi, numpyro.distributions as dist
    >>> problem = lpi.Problem(
    ...     lambda m: dist.Normal(m, 1), lambda m: dist.Normal(m / 4, 0.5), hyper={"m": 0}
    ... )
    >>> lpi.path(problem, {"m": 1}, steps=[1, 2]).posterior_kl.values
    array([0.125, 0.5  ])
    """
    problem = as_problem(source)
    target = predictive, predictive_args, predictive_kwargs
    evaluator = _evaluator(problem, problem.layout.members, None, max_refits, rng_key, *target)
    if direction is None or isinstance(direction, str):
        direction = _named_direction(evaluator, direction or "posterior")
    found = paths.path(evaluator, paths.as_vector(direction, problem.layout), steps)
    warn_of(evaluator.posterior.doubts)
    return found


def sweep(
    source: Source,
    grid: sweeps.Axes | None = None,
    points: sweeps.Axes | None = None,
    keep: Names = None,
    quantities: Wanted = None,
    max_refits: Refits = "auto",
    predictive: str | None = None,
    predictive_args: Arguments = None,
    predictive_kwargs: Keywords = None,
    rng_key: Seed = None,
) -> "xarray.Dataset":
    """The analysis at many values of the hyperparameters, bounds or data.

    Args:
        source: a fitted `numpyro.infer.MCMC`, or a `Problem`.
        grid: values by name, whose Cartesian product is taken.
        points: in place of `grid`, a DataFrame or arrays by name that share a leading axis.
        keep: the variables wanted. The rest are not computed.
        quantities: those whose posteriors are followed, as in `influence`.
        max_refits: "auto", or the most runs for points that reweighting cannot reach.
        predictive: an observed site to predict, as in `influence`.
        predictive_args: new values for the model's first positional arguments.
        predictive_kwargs: new values for its arguments by name.
        rng_key: a JAX key or a seed.

    Returns:
        A Dataset with `posterior_ratio`, `posterior_mean`, `prior_kl` and more at each point. Where
        `reliable` is False, the estimates are NaN.

    Raises:
        InputError: if a name is unknown, if the shapes do not fit, or if the result would take over
            80% of the machine's memory.

    >>> import lpi, numpyro.distributions as dist
    >>> problem = lpi.Problem(
    ...     prior=lambda rate: dist.Gamma(30, rate),
    ...     posterior=lambda rate: dist.Gamma(35, rate + 25),
    ...     hyper={"rate": 10},
    ... )
    >>> lpi.sweep(problem, {"rate": [10, 45]}, keep="posterior_mean").posterior_mean.values.ravel()
    array([1. , 0.5])
    """
    problem = as_problem(source)
    design = sweeps.Design(problem, grid, points)
    target = predictive, predictive_args, predictive_kwargs
    evaluator = _evaluator(problem, design.names, quantities, max_refits, rng_key, *target)
    found = sweeps.sweep(evaluator, design, keep)
    warn_of(evaluator.posterior.doubts)
    return found


def tipping_point(
    source: Source,
    quantity: Callable[[Values], ArrayLike] | str,
    threshold: float,
    max_refits: Refits = "auto",
    rng_key: Seed = None,
) -> TippingPoint:
    """The nearest prior, in KL, at which the posterior mean of a quantity reaches a threshold.

    Args:
        source: a fitted `numpyro.infer.MCMC`, or a `Problem`.
        quantity: a function of one draw, or a label: "b[0]". An indicator gives a probability.
        threshold: the value to reach, from either side.
        max_refits: "auto", or the most runs for priors that reweighting cannot reach.
        rng_key: a JAX key or a seed.

    Returns:
        A record with the `status`, the prior found as `hyper`, its Monte Carlo `interval`, and its
        `prior_kl`. Printed, it says all this in words.

    Raises:
        InputError: if the quantity is not one number with a finite mean, or is at the threshold.

    >>> import lpi, numpyro.distributions as dist
    >>> problem = lpi.Problem(
    ...     lambda m: dist.Normal(m, 1), lambda m: dist.Normal(1 + m / 4, 0.5), hyper={"m": 0}
    ... )
    >>> found = lpi.tipping_point(problem, "theta", 0.5)
    >>> print(found.status, found.hyper["m"].round(3))
    found -2.0
    """
    problem = as_problem(source)
    if as_finite("threshold", threshold).ndim:
        raise InputError("threshold must be one number.")
    followed: Any = quantity if isinstance(quantity, str) else {"quantity": quantity}
    evaluator = _evaluator(problem, problem.layout.members, followed, max_refits, rng_key)
    found = Search(evaluator, float(threshold)).run()
    warn_of(evaluator.posterior.doubts)
    return found


def case_influence(source: Source) -> cases.CaseInfluence:
    """Which observations move the posterior most when their weights are perturbed.

    Args:
        source: a fitted `numpyro.infer.MCMC`, or a `Problem`. Draws from another sampler need their
            model and data, a `log_likelihood` group, or a variable `log_lik`.

    Returns:
        A record with a `pointwise` value for each observation. Dropping one moves the posterior by
        a KL of about half of that.

    Raises:
        InputError: if there is no log-likelihood for each observation, or one is not finite.

    >>> import lpi, numpy as np, numpyro.distributions as dist
    >>> y = np.array([0.1, -0.2, 4.0])
    >>> problem = lpi.Problem(
    ...     lambda s: dist.Normal(0, s),
    ...     log_likelihood=lambda x: -((y - x) ** 2) / 2,
    ...     hyper={"s": 1},
    ... )
    >>> lpi.case_influence(problem).pointwise.round(2)
    array([0.22, 0.38, 2.32])
    """
    problem = as_problem(source)
    observations = problem.observations()
    posterior = _evaluator(problem, problem.layout.members, None, 0, None).posterior
    found = cases.case_influence(observations, posterior)
    warn_of(posterior.doubts)
    return found


def to_arviz(source: Source) -> "xarray.DataTree":
    """A fit as ArviZ keeps it, with what power-scaling needs.

    Args:
        source: a fitted `numpyro.infer.MCMC`, or a `Problem` made from a fit or from draws.

    Returns:
        A DataTree with the `posterior`, the `log_prior` of the sites that have hyperparameters
        and, given a model with its data, the `log_likelihood`.

    Raises:
        InputError: for a `Problem` of families, which has no draws.

    >>> import lpi, numpy as np, numpyro.distributions as dist
    >>> draws = {"effect": np.random.default_rng(0).normal(0.47, 0.24, (4, 1000))}
    >>> list(lpi.to_arviz(lpi.from_draws(draws, {"effect": dist.Normal(0, 1)})))
    ['posterior', 'log_prior']
    """
    return as_datatree(as_problem(source))


def _evaluator(
    problem: Problem,
    names: Collection[str],
    quantities: Wanted,
    max_refits: Refits,
    rng_key: Seed,
    site: str | None = None,
    args: Arguments = None,
    kwargs: Keywords = None,
) -> Evaluator:
    if site is None and (args is not None or kwargs is not None):
        raise InputError("predictive_args and predictive_kwargs need predictive=, a site's name.")
    predictand = None if site is None else problem.predictand(site, args, kwargs)
    return Evaluator(problem, names, quantities, max_refits, as_key(rng_key), predictand)


def _named_direction(evaluator: Evaluator, name: str) -> np.ndarray:
    if name not in ("posterior", "predictive", "whitened"):
        raise unknown_name(name, ("posterior", "predictive", "whitened"), "direction")
    posterior, predictive = local_influence(evaluator)
    record = predictive if name == "predictive" else posterior
    if record is None:
        raise InputError(f"This problem has no {name} direction to follow.")
    return record.whitened_direction if name == "whitened" else record.vector
