"""Checks that a set of draws fits its model: in shape, and as draws of its posterior."""

from collections.abc import Sequence

import numpy as np
from numpyro.infer.util import potential_energy

from lpi.arrays import Array, DrawArrays
from lpi.draws import Draws
from lpi.errors import InputError, listing
from lpi.models.fit import Fit
from lpi.models.program import Shapes
from lpi.notes import Doubt, Doubted
from lpi.runtime.compiling import jit
from lpi.runtime.precision import precision
from lpi.sampling.identities import misfit
from lpi.sampling.target import Target

FEWEST_DRAWS = 20
_NUDGES = 1 + np.array([0, -2e-6, 1e-6, 3e-6])
_POOR_MIXING = {Doubted.UNMIXED, Doubted.DIVERGENCES, Doubted.FEW_DRAWS}


def check_shapes(draws: DrawArrays, latents: Shapes) -> None:
    present = [name for name in latents if name in draws]
    if not present:
        raise InputError(
            f"There is nothing to perturb: the draws hold none of the prior's latent sites "
            f"({listing(list(latents), 12)}). They hold {listing(list(draws), 12)}."
        )
    chains, count = draws[present[0]].shape[:2]
    for name in present:
        value, expected = draws[name], (chains, count, *latents[name].shape)
        if value.shape != expected:
            raise InputError(
                f"The draws of {name} have shape {value.shape}; its prior calls for {expected}, "
                "which is (chain, draw, ...)."
            )
        if not np.isfinite(value.sum(dtype=float)) and not np.isfinite(value).all():
            chain, index, *_ = np.argwhere(~np.isfinite(value))[0]
            raise InputError(
                f"The draws of {name} hold NaN or infinity (first: chain {chain}, draw {index}). "
                "Fix the fit, or drop that chain."
            )
    if chains * count < FEWEST_DRAWS or count < 4:
        raise InputError(
            f"{chains} chains of {count} draws are too few. Use at least {FEWEST_DRAWS} draws, "
            "and thousands for a usable error."
        )


def check_posterior(fit: Fit, target: Target, draws: Draws, doubts: Sequence[Doubt]) -> list[Doubt]:
    """Raises if the draws come from another density, unless poor mixing would explain it."""
    found = misfit(target, draws)
    has_changed = _has_changed(fit, target)
    if not has_changed and not (found and found.is_certain):
        return []
    place = f"{'at' if found.is_certain else 'most likely at'} {found.site}" if found else ""
    text = "The draws do not come from this model's posterior"
    if found and np.isinf(found.errors):
        text += ": its density is zero at most of them"
    elif found:
        text += f", {place} (a test of their gradients is off by {found.errors:.1f} errors)"
    if has_changed:
        raise InputError(
            f"{text}. The model has changed since it was fitted: it reads a global, a loop "
            "variable or an array that has another value now. Restore that value, or pass it as "
            "an argument."
        )
    if any(doubt.kind in _POOR_MIXING for doubt in doubts) and found and np.isfinite(found.errors):
        text += ". Poor mixing may be the cause, or else a prior or data other than the sampler's."
        return [Doubt(Doubted.NOT_THE_POSTERIOR, text)]
    raise InputError(
        f"{text}. Its priors or data differ from the sampler's (a global may have changed since "
        "the fit), or the draws are approximate, as variational ones are, or transformed. State "
        "the model that was fitted, and give its MCMC draws."
    )


def _has_changed(fit: Fit, target: Target) -> bool:
    """HMC keeps the density at its last draw, which shows a change too small for the draws to."""
    if fit.last_state is None or set(fit.last_state[0]) != set(target.joint.reads):
        return False
    position, energy = fit.last_state
    z = np.concatenate([np.ravel(position[name]) for name in target.joint.reads], dtype=float)
    if target.joint.discrete or len(z) != target.size:
        return False
    tolerance = 0.01 + 1e-5 * abs(energy)
    if abs(target.at(z[None], {}).log_density[0] + energy) <= tolerance:
        return False

    # Float32 can be further off than that, so the sampler's own sum decides.
    def energy_at(nudge: Array) -> Array:
        nudged = {name: (x * nudge).astype(x.dtype) for name, x in position.items()}
        return potential_energy(fit.model, (), {}, nudged)

    with precision(fit.model.x64, validate=True):
        run = jit(energy_at, optimise=False)
        found = np.array([run(nudge) for nudge in _NUDGES])
    # The nudges show what rounding does to an ill-conditioned model.
    return bool(abs(found[0] - energy) > tolerance + 20 * np.ptp(found))
