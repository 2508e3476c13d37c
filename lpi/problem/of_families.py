"""The parts of a problem that the user gives as functions from hyperparameters to distributions."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from lpi.arrays import Array, Values
from lpi.distributions.density import Density
from lpi.distributions.packing import naming_of
from lpi.distributions.product import Product
from lpi.distributions.recipe import Recipe, Unreadable, describe
from lpi.distributions.structure import is_numpyro, parts, peel
from lpi.distributions.weighting import weighted_by
from lpi.distributions.written import Written, written
from lpi.errors import InputError, listing
from lpi.families.family import Family
from lpi.families.hyperparameters import entry_labels
from lpi.families.prior import Prior
from lpi.families.user_family import builder, by_keyword, check_hyper, layout_of
from lpi.problem.parts import Observations, Parts
from lpi.problem.prior_blocks import blocks_of
from lpi.runtime.compiling import compiled
from lpi.runtime.precision import inspect_traced, widen
from lpi.sampling.sample import Sample

Builder = Callable[[Values], Distribution]
LogLikelihood = Callable[[Values, Array | Values], Array]
# From a family, and whether it is the posterior and not only the prior, to the user's draws.
DrawsReader = Callable[[Family, bool], Sample]


def parts_of_families(
    prior: Callable[..., Distribution],
    posterior: Callable[..., Distribution] | None,
    predictive: Callable[..., Distribution] | None,
    hyper: Mapping[str, ArrayLike] | None,
    data: Mapping[str, Any] | None,
    log_likelihood: Callable[..., Array] | None,
    method: str,
    read_draws: DrawsReader | None,
) -> Parts:
    check_hyper(hyper)
    assert hyper is not None
    if posterior is None and log_likelihood is None and read_draws is None:
        raise InputError("A Problem needs posterior= (a family) or log_likelihood=, or draws=.")
    if posterior is not None and read_draws is not None:
        raise InputError("Give posterior= or draws=, not both: each states the posterior.")
    if data and log_likelihood is None and read_draws is not None:
        raise InputError("The draws cannot follow data without log_likelihood=. Give it too.")
    data = _read_data(data or {}, hyper)
    build_prior = builder(prior, "prior", hyper, required=hyper)
    layout = layout_of(build_prior, hyper)
    prior_family = Family(build_prior, layout, "prior", method=method)
    joint_prior = Prior(blocks_of(prior_family), layout)
    if not joint_prior.layout.size:
        raise InputError(
            f"There is nothing to perturb: the prior does not change with {listing(list(hyper))}."
        )
    base = layout.values | data

    def family(build: Builder, role: str) -> Family:
        if joint_prior.inert and not (read_draws and role == "posterior"):
            _refuse_hidden_effects(Family(build, layout, role, data), joint_prior.kept)
        return Family(build, joint_prior.layout, role, base, "auto" if method == "kl" else method)

    terms = log_likelihood and by_keyword(log_likelihood, "log_likelihood", data, 1)
    if posterior is not None:
        after = family(builder(posterior, "posterior", list(base)), "posterior")
    else:
        after = family(_by_bayes(build_prior, terms) if terms else build_prior, "posterior")
    ahead = predictive and family(builder(predictive, "predictive", list(base)), "predictive")
    known = read_draws(after, bool(terms)) if read_draws else _exact_or_sampled(after)
    return Parts(
        prior=joint_prior,
        posterior=known,
        predictive=ahead,
        base=base,
        omissions=joint_prior.inert,
        observations=partial(_observations, terms, after),
        predictand=_no_sites,
        written_priors=_writer(prior_family),
        takes_floats=partial(_takes_floats, [after, ahead] if ahead else [after]),
    )


def _exact_or_sampled(posterior: Family) -> Family | Sample:
    """A family with no closed form, quadrature or sampler of its own is known only through NUTS."""
    if posterior.has_closed_form or posterior.fisher.method != "monte_carlo":
        return posterior
    return posterior.sample if posterior.sample.refit else posterior


def _read_data(data: Mapping[str, Any], hyper: Mapping[str, ArrayLike]) -> dict[str, Any]:
    read = {}
    for name, value in data.items():
        if name in hyper:
            raise InputError(f"{name!r} is in both hyper and data. Keep it in one.")
        read[name] = value if isinstance(value, int | float) else np.array(value)
        if np.asarray(value).dtype.kind == "f" and np.isnan(value).any():
            raise InputError(f"data[{name!r}] holds NaN. Drop or fill the missing values.")
    return read


def _by_bayes(build_prior: Builder, log_likelihood: LogLikelihood) -> Builder:
    def build(values: Values) -> Density:
        prior = build_prior(values)
        argument = naming_of(prior).argument
        posterior = weighted_by(prior, lambda x: jnp.sum(log_likelihood(values, argument(x))))
        posterior.is_smooth = True  # in the hyperparameters, which only the prior holds
        return posterior

    return build


def _refuse_hidden_effects(family: Family, kept: np.ndarray) -> None:
    moves = (np.diagonal(family.fisher.matrix) > 0) & ~kept
    if moves.any():
        labels = [family.layout.labels[i] for i in np.flatnonzero(moves)]
        raise InputError(
            f"The {family.role} changes with {listing(labels)} but the prior does not, so the "
            "ratio has no meaning. Move it from hyper to data."
        )


def _observations(log_likelihood: LogLikelihood | None, posterior: Family) -> Observations:
    if log_likelihood is None:
        raise InputError("Case influence needs log_likelihood=, with a term per observation.")

    def terms(draw: Values) -> Array:
        return log_likelihood(posterior.base, naming.argument(widen(naming.packed(draw))))

    naming = posterior.naming
    shape = inspect_traced(lambda draw: jnp.shape(terms(draw)), naming.named(posterior.example()))
    if not shape:
        raise InputError("log_likelihood returns one number. Return a term per observation.")
    return Observations(entry_labels("y", shape), lambda draw: jnp.ravel(terms(draw)), {})


def _no_sites(site: str, *new_inputs: object) -> NoReturn:
    raise InputError(
        f"predictive={site!r} names a site of a NumPyro model. For families, pass the "
        "predictive family to lpi.Problem."
    )


def _takes_floats(families: list[Family], name: str) -> bool:
    try:
        for family in families:
            inspect_traced(family.log_prob, {name: np.ones(())}, family.example())
    except (TypeError, IndexError, ValueError):
        return False
    return True


def _writer(prior: Family) -> Callable[[Values], dict[str, Written]]:
    def members(whole: Distribution) -> dict[str, Distribution]:
        if isinstance(whole, Product):
            return dict(zip(prior.naming.names, whole.members, strict=True))
        return {"theta": whole}

    def form(member: Distribution) -> tuple[Recipe, tuple[int, ...]] | None:
        core, elements, _ = peel(member)
        try:
            is_plain = all(is_numpyro(type(part)) for part in parts(core))
            return (describe(core)[0], elements) if is_plain else None
        except Unreadable:
            return None

    @cache
    def forms() -> dict[str, tuple[Recipe, tuple[int, ...]]]:
        return prior.inspect(lambda d: {n: f for n, m in members(d).items() if (f := form(m))})

    @compiled
    def slots(point: Values) -> dict[str, list[Array]]:
        each = members(prior.at(point))
        return {name: describe(peel(each[name]).core)[1] for name in forms()}

    def write(point: Values) -> dict[str, Written]:
        if not forms():
            return {}
        values = slots({name: (prior.base | point)[name] for name in prior.base})
        each = {n: written(recipe, values[n], shape) for n, (recipe, shape) in forms().items()}
        return {name: text for name, text in each.items() if text}

    return write
