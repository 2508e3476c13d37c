"""Check and adapt the functions and values with which a user describes a family."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint

from lpi.arrays import Array, Values
from lpi.distributions.product import Product
from lpi.distributions.structure import arguments
from lpi.errors import InputError
from lpi.families.hyperparameters import Hyperparameter, Layout, ties_entries
from lpi.families.parameterised import Parameterised
from lpi.runtime.compiling import compiled


def by_keyword(
    function: Callable[..., Any], role: str, names: Collection[str], positional: int = 0
) -> Callable[..., Any]:
    """`function`, called with those of the named values that it takes."""
    if not callable(function) or isinstance(function, Distribution):
        raise InputError(
            f"The {role} must be a function, such as lambda scale: dist.Normal(0, scale)."
        )
    taken = _taken_names(function, role, names, positional)

    def call(values: Values, *leading: Array | Values) -> Any:
        try:
            return function(*leading, **{name: values[name] for name in taken})
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise InputError(
                f"JAX cannot differentiate the {role}. Write it with jax.numpy in place of NumPy, "
                "SciPy or math, and jnp.where in place of if."
            ) from error

    return call


def _taken_names(
    function: Callable[..., object], role: str, names: Collection[str], positional: int = 0
) -> list[str]:
    """Those of `names` that `function` takes, after its first `positional` arguments."""
    parameters = list(inspect.signature(function).parameters.values())[positional:]
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in names:
            raise InputError(
                f"The {role} takes {parameter.name!r}, but is offered only {list(names)}. "
                "Add it to hyper or data."
            )
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return [name for name in names if takes_all or name in {p.name for p in named}]


def builder(
    function: Callable[..., object],
    role: str,
    names: Collection[str],
    required: Collection[str] = (),
) -> Callable[[Values], Distribution]:
    call = by_keyword(function, role, names)
    taken = _taken_names(function, role, names)
    for name in required:
        if name not in taken:
            raise InputError(f"hyper has {name!r}, but the {role} takes no such argument.")

    def build(values: Values) -> Distribution:
        result = call(values)
        if isinstance(result, Mapping) and result:
            return Product(result)
        if not isinstance(result, Distribution):
            raise InputError(
                f"The {role} returned {type(result).__name__}. It must return a NumPyro "
                "distribution, or a log-density wrapped in lpi.Density, or a dict of them."
            )
        return result

    return build


def layout_of(build: Callable[[Values], Distribution], hyper: Mapping[str, object]) -> Layout:
    """A hyperparameter that is passed on as a simplex or a covariance keeps that form."""
    layout = Layout([Hyperparameter.of(name, value) for name, value in hyper.items()])
    family = Parameterised(build, layout)

    def tied(distribution: Distribution) -> list[tuple[Constraint, Array]]:
        return [(c, value) for _, _, c, value in arguments(distribution) if ties_entries(c)]

    kinds = [constraint for constraint, _ in family.inspect(tied)]
    if not kinds or not any(np.ndim(value) for value in layout.values.values()):
        return layout
    passed = compiled(lambda values: [value for _, value in tied(family.at(values))])(layout.values)
    members = []
    for name, value in layout.values.items():
        same = (
            constraint
            for constraint, other in zip(kinds, passed, strict=True)
            if value.ndim >= constraint.event_dim and np.array_equal(value.ravel(), other.ravel())
        )
        members.append(Hyperparameter.of(name, value, next(same, constraints.real)))
    return Layout(members)


def check_hyper(hyper: object) -> None:
    if not isinstance(hyper, Mapping) or not hyper:
        raise InputError("hyper must be a dict from name to value, such as {'scale': 2.5}.")
