"""Draws from any sampler, with their prior as a NumPyro model or a dict of distributions."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.distributions import Distribution

from lpi.draws import Draws
from lpi.errors import InputError, listing, unknown_name
from lpi.files.draw_formats import load
from lpi.models.fit import Fit
from lpi.models.model import Model
from lpi.models.program import Program
from lpi.models.selection import Selection

_MOST_CHAINS = 64

Shapes = Mapping[str, tuple[int, ...]]


def read_draws(
    draws: object,
    prior: Mapping[str, Distribution] | Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    selection: Selection,
) -> tuple[Fit, Program]:
    if isinstance(prior, Mapping):
        saved = load(draws, prior)
        _check_priors(prior, saved.values)
        arrays = _with_chain_axis(saved, {n: d.shape() for n, d in prior.items()}, _broadcasts)
        model = Model(_independent_model(prior, {n: arrays[n].shape[2:] for n in prior}), x64=True)
        program = selection.program(model)
    elif callable(prior) and not isinstance(prior, Distribution):
        x64 = bool(jax.config.jax_enable_x64)
        model = Model(prior, tuple(args), dict(kwargs), x64).owning_arrays()
        model.arguments()  # says so if they do not fit
        program = selection.program(model)
        latents = program.as_sampled.latents | program.latents
        saved = load(draws, latents)
        shapes = {name: latent.shape for name, latent in latents.items() if name in saved.values}
        arrays = _with_chain_axis(saved, shapes, tuple.__eq__)
    else:
        raise InputError(
            "prior must be a NumPyro model, or a dict such as {'mu': dist.Normal(0, 5)}."
        )
    if not isinstance(draws, str | os.PathLike):  # the user may use these arrays again
        arrays = {name: np.array(value) for name, value in arrays.items()}
    # Nothing says how hard the model is to sample, so refits take small steps.
    settings = {"target_accept_prob": 0.95}
    found = replace(saved, values=arrays, has_chains=True)
    return Fit(model, found, settings, is_foreign=True), program


def _check_priors(prior: Mapping[str, Distribution], arrays: Mapping[str, np.ndarray]) -> None:
    for name, distribution in prior.items():
        if name not in arrays:
            raise unknown_name(name, arrays, "variable (the prior names it; the draws do not)")
        if not isinstance(distribution, Distribution):
            raise InputError(
                f"The prior of {name} must be a NumPyro distribution, such as dist.Normal(0, 1). "
                "Leave a flat prior out of the dict."
            )


def _independent_model(prior: Mapping[str, Distribution], shapes: Shapes) -> Callable[[], None]:
    def model() -> None:
        for name, distribution in prior.items():
            batch = shapes[name][: len(shapes[name]) - distribution.event_dim]
            numpyro.sample(name, distribution.expand(batch))

    return model


def _broadcasts(stated: tuple[int, ...], found: tuple[int, ...]) -> bool:
    pairs = zip(reversed(stated), reversed(found), strict=False)
    return len(stated) <= len(found) and all(size in (1, other) for size, other in pairs)


def _with_chain_axis(
    saved: Draws, shapes: Shapes, fits: Callable[[tuple[int, ...], tuple[int, ...]], bool]
) -> dict[str, np.ndarray]:
    arrays = saved.values
    if not arrays:
        raise InputError("The draws hold only a sampler's own columns.")

    def reads_with(leading: int) -> bool:
        fronts = {value.shape[:leading] for value in arrays.values()}
        agree = len(fronts) == 1 and len(fronts.pop()) == leading
        return agree and all(fits(s, arrays[name].shape[leading:]) for name, s in shapes.items())

    chained, unchained = reads_with(2), reads_with(1) and not saved.has_chains
    found = listing([f"{name} {value.shape}" for name, value in arrays.items()], 8)
    first = next(iter(arrays.values())).shape
    if chained and unchained and (first[0] > _MOST_CHAINS or first[0] >= first[1]):
        raise InputError(
            f"The shapes of the draws ({found}) could be (chain, draw, ...) or (draw, ...). Give "
            "the prior its shape with .expand([...]), or add a chain axis with draws[None]."
        )
    if chained or unchained:
        return arrays if chained else {name: value[None] for name, value in arrays.items()}
    stated = listing([f"{name} {shape}" for name, shape in shapes.items()], 8)
    raise InputError(
        f"The shapes of the draws ({found}) do not fit. Each must be (chain, draw, ...) with the "
        f"same chains and draws, followed by its prior's shape ({stated})."
    )
