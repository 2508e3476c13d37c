"""KL divergences along a line through the base, as far as the hyperparameters stay valid."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lpi.analysis.evaluate import Evaluator
from lpi.errors import InputError, unknown_name
from lpi.families.hyperparameters import Layout, as_finite
from lpi.posterior.interface import WEIGHTS
from lpi.runtime.batching import take

if TYPE_CHECKING:
    import xarray

# In units where the prior's KL is step² / 2 near the base, and closer together there.
_STEPS = 1.5 * np.linspace(-1, 1, 61) * np.abs(np.linspace(-1, 1, 61))
_DIVERGENCES = ("prior_kl", "posterior_kl", "predictive_kl")


def as_vector(direction: Mapping[str, ArrayLike] | ArrayLike, layout: Layout) -> np.ndarray:
    if isinstance(direction, Mapping):
        for name, value in direction.items():
            if name not in layout.members:
                raise unknown_name(name, layout.members, "hyperparameter")
            if as_finite(f"direction[{name!r}]", value).shape not in (
                (),
                layout.values[name].shape,
            ):
                raise InputError(
                    f"direction[{name!r}] needs the shape {layout.values[name].shape}."
                )
        return layout.flatten(direction)
    vector = as_finite("direction", direction)
    if vector.shape != (layout.size,):
        raise InputError(f"direction must be a dict like hyper, or a vector of {layout.size}.")
    return vector


def path(evaluator: Evaluator, vector: np.ndarray, steps: ArrayLike | None) -> "xarray.Dataset":
    import xarray

    problem = evaluator.problem
    length = np.sqrt(max(vector @ problem.prior.fisher.matrix @ vector, 0))
    if not length > 0:
        raise InputError("The prior does not change along this direction. Choose another.")
    steps = _STEPS / length if steps is None else np.unique(as_finite("steps", steps))
    points = evaluator.shifted(steps[:, None] * vector)
    wanted = [name for name in (*_DIVERGENCES, *WEIGHTS) if name in evaluator.available]
    invalid = ~evaluator.valid(points) | np.isnan(problem.prior.kl(points))
    inside = steps > np.max(steps[invalid & (steps < 0)], initial=-np.inf)
    inside &= steps < np.min(steps[invalid & (steps > 0)], initial=np.inf)
    if not inside.any():
        raise InputError(
            "The hyperparameters are not valid at any of these steps. Take smaller ones."
        )
    points = take(points, inside)
    evaluator.survey(points)
    found = evaluator.evaluate(points, wanted)
    found["reliable"] &= ~np.isnan(found["posterior_kl"])
    for name in set(_DIVERGENCES[1:]) & set(wanted):
        found[name][~found["reliable"]] = np.nan
    moved = np.array([problem.layout.flatten(take(points, i)) for i in range(inside.sum())])
    variables = {name: ("step", found[name]) for name in (*wanted, "reliable")}
    return xarray.Dataset(
        variables,
        {
            "step": steps[inside],
            "label": problem.layout.labels,
            "direction": ("label", vector),
            "hyper": (("step", "label"), moved),
        },
    )
