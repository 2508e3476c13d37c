"""A model with its draws, and how they were sampled."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import HMC, MCMC

from lpi.arrays import DrawArrays, PyTree
from lpi.draws import Draws
from lpi.errors import InputError
from lpi.models.model import Model
from lpi.runtime.patches import insides


@dataclass(frozen=True)
class Fit:
    model: Model
    draws: Draws
    settings: dict[str, Any] = field(default_factory=dict)  # NUTS's, for refits
    last_state: tuple[DrawArrays, float] | None = None  # a position and its energy
    is_foreign: bool = False  # whether the prior was stated apart from the sampler


def read_mcmc(mcmc: MCMC) -> Fit:
    if not isinstance(mcmc, MCMC):
        raise InputError(
            f"Expected a fitted numpyro.infer.MCMC or an lpi.Problem, not {type(mcmc).__name__}. "
            "For draws, call lpi.from_draws(draws, prior) first."
        )
    states, args, kwargs, settings, params = insides(mcmc)
    if states is None:
        raise InputError("This MCMC has no draws yet. Call mcmc.run(...) first.")
    state = mcmc.last_state
    if state is mcmc.post_warmup_state and _steps_taken(state) <= mcmc.num_warmup:
        raise InputError("This MCMC has only been warmed up. Call mcmc.run(...) first.")
    function = getattr(mcmc.sampler, "model", None)
    if function is None:
        raise InputError(
            "This MCMC was run on a potential_fn, which does not show its priors. Use "
            "lpi.from_draws(draws, prior) with a dict of priors."
        )
    if params and not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(params)):
        function = handlers.substitute(function, data=params)

    values = jax.device_get(dict(mcmc.get_samples(group_by_chain=True)))
    values = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    floats = [value.dtype for value in values.values() if value.dtype.kind == "f"]
    x64 = np.dtype("float64") in floats if floats else bool(jax.config.jax_enable_x64)
    model = Model(function, tuple(args), dict(kwargs), x64).owning_arrays()
    last = _position_and_energy(state) if isinstance(mcmc.sampler, HMC) else None
    return Fit(model, Draws(values, divergences=_divergences(mcmc)), settings, last)


def _steps_taken(state: PyTree) -> int:
    """Gibbs and ensemble kernels count them in an inner state."""
    for holder in (state, getattr(state, "hmc_state", None), getattr(state, "inner_state", None)):
        if (steps := getattr(holder, "i", None)) is not None:
            return int(np.max(steps))
    return 0


def _divergences(mcmc: MCMC) -> int | None:
    extra = jax.device_get(mcmc.get_extra_fields(group_by_chain=True))
    counts = [int(np.sum(value)) for name, value in extra.items() if name.endswith("diverging")]
    can_diverge = isinstance(getattr(mcmc.sampler, "inner_kernel", mcmc.sampler), HMC)
    return None if can_diverge and not counts else sum(counts)


def _position_and_energy(state: PyTree) -> tuple[DrawArrays, float]:
    position, energy = jax.device_get((state.z, state.potential_energy))
    first_chain = (0,) * np.ndim(energy)
    return {name: value[first_chain] for name, value in position.items()}, energy[first_chain]
