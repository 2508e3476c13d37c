"""The public functions that make a Problem from a fit or from draws."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from numpyro.distributions import Distribution
from numpyro.infer import MCMC

from lpi.models.builder import problem_of
from lpi.models.fit import read_mcmc
from lpi.models.foreign_draws import read_draws
from lpi.models.selection import Names, Selection
from lpi.problem import Problem
from lpi.runtime.patches import insides

Source: TypeAlias = MCMC | Problem

# Several verbs on one fit share one Problem, and so its compiled work, until it is run again.
_problems: WeakKeyDictionary[MCMC, tuple[object, Problem]] = WeakKeyDictionary()


def from_numpyro(
    mcmc: MCMC, hyper: Names = None, exclude: Names = None, elementwise: bool | Names = False
) -> Problem:
    """The Problem of a fitted model, with a choice of hyperparameters.

    Args:
        mcmc: a `numpyro.infer.MCMC` that has been run on a model.
        hyper: what to perturb: `site.argument` names, sites, or the model's own arguments. By
            default, every constant of every prior that is not model structure.
        exclude: what to leave out, by the same names.
        elementwise: True, or a list of sites, to split constants that a site's elements share.

    Returns:
        A `Problem`, for any of lpi's functions. Its `skipped` says what was left out, and why.

    Raises:
        InputError: if a name is unknown, if there is nothing to perturb, or if the draws do not
            come from the model as it now stands.

    >>> import jax, lpi, numpyro, numpyro.distributions as dist
    >>> from numpyro.infer import MCMC, NUTS
    >>> def model():
    ...     mu = numpyro.sample("mu", dist.Normal(0, 1))
    ...     numpyro.sample("y", dist.Normal(mu, 1), obs=2.0)
    >>> mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=1000, progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> lpi.from_numpyro(mcmc, exclude="mu.loc")
    <lpi.Problem perturbing mu.scale>
    """
    fit, selection = read_mcmc(mcmc), Selection.of(hyper, exclude, elementwise)
    return problem_of(fit, selection.program(fit.model), selection)


def from_draws(
    draws: object,
    prior: Mapping[str, Distribution] | Callable[..., Any],
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    hyper: Names = None,
    exclude: Names = None,
    elementwise: bool | Names = False,
) -> Problem:
    """The Problem of draws from any sampler.

    Args:
        draws: a dict of arrays shaped (chain, draw, ...), a DataTree or InferenceData, a
            DataFrame, or the path or paths of netCDF or CSV files.
        prior: a dict from name to distribution, or a NumPyro model. Variables that it does not name
            are quantities only. A model with its data lets lpi check the draws, and answer changes
            that reweighting cannot reach.
        model_args: the model's positional arguments.
        model_kwargs: its keyword arguments.
        hyper: what to perturb, as in `from_numpyro`.
        exclude: what to leave out.
        elementwise: True, or a list of sites, to split constants that a site's elements share.

    Returns:
        A `Problem` that holds its own copy of the draws.

    Raises:
        InputError: if the draws cannot be read, do not fit the prior's shapes or support, or do not
            come from the model.

    >>> import lpi, numpy as np, numpyro.distributions as dist
    >>> draws = {"effect": np.random.default_rng(0).normal(0.47, 0.24, (4, 1000))}
    >>> lpi.from_draws(draws, {"effect": dist.Normal(0, 1)})
    <lpi.Problem perturbing effect.loc, effect.scale>
    """
    selection = Selection.of(hyper, exclude, elementwise)
    fit, program = read_draws(draws, prior, tuple(model_args), model_kwargs or {}, selection)
    return problem_of(fit, program, selection)


def as_problem(source: Source) -> Problem:
    if isinstance(source, Problem):
        return source
    known = _problems.get(source) if isinstance(source, MCMC) else None
    if known is None or known[0] is not insides(source).states:
        problem = from_numpyro(source)
        known = _problems[source] = insides(source).states, problem
    return known[1]
