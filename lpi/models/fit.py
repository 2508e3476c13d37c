"""A model, its inputs and its draws. The only place that reads an MCMC object's insides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpyro.infer import HMC, MCMC, NUTS

from lpi.errors import InputError


@dataclass(frozen=True)
class Model:
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    x64: bool = False  # a float32 model can break in float64, so it runs as it was written


@dataclass(frozen=True)
class Fit:
    model: Model
    draws: dict[str, np.ndarray]  # each shaped (chain, draw, ...)
    divergences: int = 0
    warmup: int = 1000
    settings: dict[str, Any] = field(default_factory=dict)  # NUTS's, for refits
    coordinates: dict[str, list[list[str]]] = field(default_factory=dict)
    log_prior: dict[str, np.ndarray] = field(default_factory=dict)  # as saved with the draws
    counts_from_one: bool = False
    log_likelihood: Callable[[], dict[str, np.ndarray]] = dict  # as saved; read only if needed
    last_state: tuple[dict[str, np.ndarray], float] | None = None  # a position and its energy
    is_foreign: bool = False  # whether the prior was stated apart from the sampler


def read_mcmc(mcmc: Any) -> Fit:
    if not isinstance(mcmc, MCMC):
        raise InputError(
            f"Expected a fitted numpyro.infer.MCMC or an lpi.Problem, not {type(mcmc).__name__}. "
            "For draws, call lpi.from_draws(draws, prior) first."
        )
    if mcmc._states is None:
        raise InputError("This MCMC has no draws yet. Call mcmc.run(...) first.")
    state = mcmc.last_state
    if state is mcmc.post_warmup_state and np.all(getattr(state, "i", -1) == mcmc.num_warmup):
        raise InputError("This MCMC has only been warmed up. Call mcmc.run(...) first.")
    function = getattr(mcmc.sampler, "model", None)
    if function is None:
        raise InputError(
            "This MCMC was run on a potential_fn, which does not show its priors. Use "
            "lpi.from_draws(draws, prior) with a dict of priors."
        )
    draws = jax.device_get(dict(mcmc.get_samples(group_by_chain=True)))
    draws = {name: value for name, value in draws.items() if isinstance(value, np.ndarray)}
    extra = jax.device_get(mcmc.get_extra_fields(group_by_chain=True))
    divergences = sum(int(np.sum(v)) for name, v in extra.items() if name.endswith("diverging"))
    floats = [value.dtype for value in draws.values() if value.dtype.kind == "f"]
    x64 = np.dtype("float64") in floats if floats else bool(jax.config.jax_enable_x64)
    model = Model(function, tuple(mcmc._args), dict(mcmc._kwargs), x64)
    kernel = getattr(mcmc.sampler, "inner_kernel", mcmc.sampler)
    names = ("target_accept_prob", "dense_mass", "max_tree_depth") if type(kernel) is NUTS else ()
    settings = {name: getattr(kernel, f"_{name}") for name in names}
    last = _position_and_energy(state) if isinstance(mcmc.sampler, HMC) else None
    return Fit(model, draws, divergences, max(mcmc.num_warmup, 200), settings, last_state=last)


def _position_and_energy(state: Any) -> tuple[dict[str, np.ndarray], float]:
    position, energy = jax.device_get((state.z, state.potential_energy))
    first_chain = (0,) * np.ndim(energy)
    return {name: value[first_chain] for name, value in position.items()}, energy[first_chain]


def draws_token(mcmc: MCMC) -> Any:
    """An object that is replaced whenever the MCMC is run again."""
    return mcmc._states
