"""The public functions. Each takes a fitted `MCMC` or a `Problem` as its source."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from numpyro.infer import MCMC

from lpi.analysis import cases, diagnostics
from lpi.analysis import path as paths
from lpi.analysis import sweep as sweeps
from lpi.analysis.evaluate import Evaluator
from lpi.analysis.tipping import Search, TippingPoint
from lpi.errors import InputError, unknown_name, warn_of
from lpi.families.family import Family, as_key
from lpi.families.fisher import Fisher
from lpi.families.hyperparameters import as_finite
from lpi.families.user_family import builder, check_hyper, layout_of
from lpi.models.arviz_export import as_datatree
from lpi.models.builder import ModelProblem
from lpi.models.fit import draws_token, read_mcmc
from lpi.models.foreign_draws import read_draws
from lpi.models.selection import Names, Selection
from lpi.problem import Problem
from lpi.report.report import Report

if TYPE_CHECKING:
    import xarray

Source: TypeAlias = MCMC | Problem
Functions = Mapping[str, Callable[[dict[str, Any]], Any]] | Sequence[str] | None
Arguments = Sequence[Any] | None
Keywords = Mapping[str, Any] | None

# Several verbs on one fit share one Problem, and so its compiled work.
_problems: WeakKeyDictionary[MCMC, tuple[Any, Problem]] = WeakKeyDictionary()


def from_numpyro(
    mcmc: MCMC, hyper: Names = None, exclude: Names = None, elementwise: bool | Names = False
) -> Problem:
    """The Problem of a fitted model, with a choice of hyperparameters.

    Args:
        hyper: what to perturb: `site.argument` names, sites, or the model's own arguments. By
            default, every constant of every prior that is not model structure.
        exclude: what to leave out, by the same names.
        elementwise: True, or a list of sites, to split constants that a site's elements share.
    """
    return ModelProblem(read_mcmc(mcmc), Selection.of(hyper, exclude, elementwise))


def from_draws(
    draws: Any,
    prior: Any,
    model_args: Sequence[Any] = (),
    model_kwargs: Keywords = None,
    hyper: Names = None,
    exclude: Names = None,
    elementwise: bool | Names = False,
) -> Problem:
    """The Problem of draws from any sampler. The last three arguments are as in `from_numpyro`.

    Args:
        draws: a dict of arrays shaped (chain, draw, ...), a DataTree or InferenceData, a
            DataFrame, or the path or paths of netCDF or CSV files.
        prior: a NumPyro model, called with `model_args` and `model_kwargs`, or a dict from name to
            distribution. Variables that it does not name are quantities only.
    """
    fit = read_draws(draws, prior, tuple(model_args), model_kwargs or {})
    return ModelProblem(fit, Selection.of(hyper, exclude, elementwise))


def fisher(
    family: Callable[..., Any],
    hyper: Mapping[str, Any],
    method: str = "auto",
    num_samples: int | None = None,
    rng_key: Any = None,
) -> Fisher:
    """The Fisher information of `family(**hyper)`, a NumPyro distribution or an `lpi.Density`.

    Args:
        method: "kl", "quadrature" or "monte_carlo"; "auto" takes the first of these that works.
        num_samples: Monte Carlo draws: by default 100,000 from a sampler, or 20,000 from NUTS.
        rng_key: a JAX key or a seed.
    """
    check_hyper(hyper)
    if num_samples is not None and num_samples < 100:
        raise InputError(f"num_samples is {num_samples}. Use at least 100.")
    build = builder(family, "family", hyper, required=hyper)
    made = Family(build, layout_of(build, hyper), "family", None, method, num_samples, rng_key)
    if made.fisher.method == "monte_carlo":
        warn_of(diagnostics.doubts(made.sample))
    return made.fisher


def influence(
    source: Source,
    quantities: Functions = None,
    predictive: str | None = None,
    predictive_args: Arguments = None,
    predictive_kwargs: Keywords = None,
    max_refits: int = 0,
    rng_key: Any = None,
) -> Report:
    """The sensitivity report.

    Args:
        quantities: names mapped to functions of one draw's dict of sites, or a list of sites and
            entries such as "b[0]". By default, every site.
        predictive: an observed site to predict, at the fitted inputs or at those that
            `predictive_args` and `predictive_kwargs` replace.
        max_refits: how many refits may fill in the finite changes that the draws cannot support.
    """
    problem = _as_problem(source)
    target = predictive, predictive_args, predictive_kwargs
    report = Report(
        _evaluator(problem, problem.base_of_prior, quantities, max_refits, rng_key, *target)
    )
    # The tables wait until they are read, unless they could fail or take long.
    if quantities is not None or max_refits:
        _ = report.quantities
    if max_refits:
        _ = report.changed_priors
    warn_of(report.warnings)
    return report


def path(
    source: Source,
    direction: Any = None,
    steps: ArrayLike | None = None,
    predictive: str | None = None,
    predictive_args: Arguments = None,
    predictive_kwargs: Keywords = None,
    max_refits: int = 0,
    rng_key: Any = None,
) -> "xarray.Dataset":
    """KL divergences from the base at `hyper + step * direction`, on both sides of it.

    Args:
        direction: a dict like `hyper`, a vector in the order of the labels, or one of "posterior"
            (the default), "predictive" and "whitened", for that worst direction.
        steps: by default, enough to reach a prior KL of about 1. Invalid ones end the path.
    """
    problem = _as_problem(source)
    target = predictive, predictive_args, predictive_kwargs
    evaluator = _evaluator(problem, problem.layout.members, None, max_refits, rng_key, *target)
    if direction is None or isinstance(direction, str):
        direction = _named_direction(evaluator, direction or "posterior")
    found = paths.path(evaluator, paths.as_vector(direction, problem.layout), steps)
    warn_of(_doubts(evaluator))
    return found


def sweep(
    source: Source,
    grid: Keywords = None,
    points: Keywords = None,
    keep: Names = None,
    quantities: Functions = None,
    max_refits: int = 0,
    predictive: str | None = None,
    predictive_args: Arguments = None,
    predictive_kwargs: Keywords = None,
    rng_key: Any = None,
) -> "xarray.Dataset":
    """The analysis at many values of the hyperparameters, bounds or data.

    Args:
        grid: values by name, whose Cartesian product is taken.
        points: arrays by name that share a leading axis of points.
        keep: the variables wanted. The rest are not computed.
        quantities: those whose means and sds are followed, as in `influence`.
        max_refits: how many refits may rescue points that reweighting cannot reach.
    """
    problem = _as_problem(source)
    design = sweeps.Design(problem, grid, points)
    target = predictive, predictive_args, predictive_kwargs
    evaluator = _evaluator(problem, design.names, quantities, max_refits, rng_key, *target)
    found = sweeps.sweep(evaluator, design, keep)
    warn_of(_doubts(evaluator))
    return found


def tipping_point(
    source: Source,
    quantity: Callable[[dict[str, Any]], Any] | str,
    threshold: float,
    max_refits: int = 0,
    rng_key: Any = None,
) -> TippingPoint:
    """The nearest prior, in KL, at which the posterior mean of `quantity` reaches `threshold`.

    Args:
        quantity: a function of one draw, or a label: "b[0]". An indicator gives a probability.
    """
    problem = _as_problem(source)
    if as_finite("threshold", threshold).ndim:
        raise InputError("threshold must be one number.")
    followed = quantity if isinstance(quantity, str) else {"quantity": quantity}
    evaluator = _evaluator(problem, problem.layout.members, followed, max_refits, rng_key)
    found = Search(evaluator, float(threshold)).run()
    warn_of(_doubts(evaluator))
    return found


def case_influence(source: Source) -> cases.CaseInfluence:
    """Which observations move the posterior most when their weights are perturbed.

    Dropping one moves the posterior by a KL of about half its `pointwise` value. Draws from another
    sampler need their model and data, a `log_likelihood` group, or a variable `log_lik`.
    """
    problem = _as_problem(source)
    found = cases.case_influence(problem)
    warn_of([] if problem.sample is None else diagnostics.doubts(problem.sample))
    return found


def to_arviz(source: Source) -> "xarray.DataTree":
    """A fit with its `log_prior` (of the sites that have hyperparameters) and `log_likelihood`."""
    problem = _as_problem(source)
    if not isinstance(problem, ModelProblem):
        raise InputError("to_arviz needs a fit or draws; a Problem of families has none.")
    return as_datatree(problem)


def _as_problem(source: Any) -> Problem:
    if isinstance(source, Problem):
        return source
    known = _problems.get(source) if isinstance(source, MCMC) else None
    if known is None or known[0] is not draws_token(source):
        problem = from_numpyro(source)
        known = _problems[source] = draws_token(source), problem
    return known[1]


def _evaluator(
    problem: Problem,
    names: Any,
    quantities: Any,
    max_refits: int,
    rng_key: Any,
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
    report = Report(evaluator)
    record = report.predictive if name == "predictive" else report.posterior
    if record is None:
        raise InputError(f"This problem has no {name} direction to follow.")
    return record.whitened_direction if name == "whitened" else record.vector


def _doubts(evaluator: Evaluator) -> list[str]:
    pool = evaluator.pool
    if pool is None:
        return []
    return evaluator.problem.kernel("doubts", lambda: diagnostics.doubts(pool.sample)) + pool.doubts
