"""Fit a model by NUTS, for the command line."""

from typing import Any

import numpy as np
from tqdm import tqdm

from lpi.errors import InputError
from lpi.families.family import as_key
from lpi.models.fit import Fit
from lpi.models.model import Model
from lpi.sampling.nuts import STEPS_PER_TICK, Job, Nuts, Plan


def fit_by_nuts(
    model: Model, shape: tuple[int, int], warmup: int, settings: dict[str, Any], seed: int
) -> Fit:
    plan = Plan(shape[0], warmup, shape[1], settings, model.x64, validate=True)
    with tqdm(total=shape[0] * (warmup + shape[1]), unit="step", leave=False, disable=None) as bar:
        tick = None if bar.disable else lambda: bar.update(STEPS_PER_TICK)
        draws = Nuts(lambda _, start: Job(start, model), plan, tick)({}, as_key(seed), {})
    if all(np.all(v == v[:, :1]) or np.isnan(v).all() for v in draws.values.values()):
        raise InputError(
            "NUTS found no values at which the model's density is finite. Check that the data lie "
            "in the support of their distribution, and that its arguments are valid."
        )
    return Fit(model, draws, settings)
