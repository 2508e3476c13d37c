"""Checks that a model still is what it was when it was fitted.

lpi runs the model again to read its priors. A global or a loop variable that has changed since
would show it other constants than the sampler saw.
"""

from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer.util import potential_energy

from lpi.errors import InputError
from lpi.models.fit import Fit
from lpi.models.program import survey
from lpi.runtime.compiling import jit
from lpi.runtime.precision import precision

_NUDGES = np.array([0, -2e-6, 1e-6, 3e-6])


def check_unchanged(fit: Fit) -> None:
    if fit.last_state is None:
        return
    model, (position, recorded) = fit.model, fit.last_state

    def energy(seed: Any, nudge: Any) -> Any:
        nudged = {
            name: (value * (1 + nudge)).astype(value.dtype) for name, value in position.items()
        }
        function = handlers.seed(model.function, jax.random.key(seed))
        return potential_energy(function, model.args, model.kwargs, nudged)

    if set(survey(model, centred=False)) != set(position):  # some were summed out
        return
    with precision(model.x64, validate=True):
        run = jit(energy, optimise=False)
        found = np.array([run(seed, x) for seed, x in enumerate(_NUDGES)])
    # The nudges show what rounding does to an ill-conditioned model, and chance to a random one.
    if abs(found[0] - recorded) > 0.01 + 1e-5 * abs(recorded) + 20 * np.ptp(found):
        raise InputError(
            f"The model has changed since it was fitted: its log density at the last draw was "
            f"{-recorded:.6g} and is now {-found[0]:.6g}. It reads a global, a loop variable or an "
            "array that has another value now. Restore that value, or pass it as an argument."
        )
