"""Read the changes that a user asks for."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from lpi.arrays import Values
from lpi.errors import InputError
from lpi.families.hyperparameters import as_finite, entry_labels
from lpi.problem import Problem
from lpi.problem.change import BASE, Change, NewPrior

Asked = Mapping[str, Mapping[str, ArrayLike | NewPrior]]


def user_changes(problem: Problem, asked: Asked) -> list[Change]:
    is_nested = isinstance(asked, Mapping) and all(isinstance(x, Mapping) for x in asked.values())
    if not (is_nested and asked and all(asked.values())):
        raise InputError(
            "changes must map each title to what it changes, such as "
            "{'sceptical': {'mu.scale': 0.35}, 'heavy tails': {'tau': dist.HalfCauchy(0.5)}}."
        )
    if BASE.title in asked:
        raise InputError(f"{BASE.title!r} is the title of the fitted prior. Choose another.")
    return [_read(problem, str(title), parts) for title, parts in asked.items()]


def _read(problem: Problem, title: str, parts: Mapping[str, ArrayLike | NewPrior]) -> Change:
    values: Values = {}
    constants: Values = {}
    priors = {name: given for name, given in parts.items() if callable(given)}
    for name, given in parts.items():
        if name in priors:
            continue
        number = as_finite(f"{name} in the change {title!r}", given)
        owner = name if name in problem.base else name.rpartition("[")[0]
        if owner not in problem.base:
            constants[name] = number
            continue
        if both := [site for site in priors if owner.startswith(f"{site}.")]:
            raise InputError(f"The change {title!r} sets both {both[0]} and {name}. Keep one.")
        whole = np.array(values.get(owner, problem.base[owner]), float)
        labels = entry_labels(owner, whole.shape)
        if name != owner and name not in labels:
            constants[name] = number  # which the model will not know either, and will say so
            continue
        try:
            whole[... if name == owner else np.unravel_index(labels.index(name), whole.shape)] = (
                number
            )
        except (TypeError, ValueError):
            raise InputError(
                f"{name} in the change {title!r} has shape {number.shape}, which does not fit "
                f"{whole.shape if name == owner else ()}."
            ) from None
        values[owner] = whole
    if len(parts) > 1 or priors:
        return Change(title, values, constants=constants, priors=priors)
    value = float(number) if not number.ndim else np.nan
    return Change(title, values, name, value, constants)
