"""Checks that the prior which a user states is the one that their sampler used."""

from collections.abc import Collection, Mapping

import numpy as np

from lpi.arrays import DrawArrays
from lpi.draws import TOTAL
from lpi.errors import InputError
from lpi.notes import Doubt, Doubted
from lpi.numerics.boundary import pressure

_TOLERANCE = 0.02


def check_log_prior(
    stated: Mapping[str, np.ndarray], saved: DrawArrays, variables: Collection[str]
) -> list[Doubt]:
    """Up to a constant. A saved total may cover priors that the user left out, so it only warns."""
    for name in set(stated) & set(saved):
        if not _agree(stated[name], saved[name]):
            raise InputError(
                f"The prior stated for {name} does not match the log prior saved with the draws. "
                "State the family and constants that the sampler used."
            )
    if TOTAL not in saved or not stated or _agree(sum(stated.values()), saved[TOTAL]):  # type: ignore[arg-type]
        return []
    message = "The stated priors do not add up to the log prior saved with the draws"
    if set(variables) <= set(stated):
        raise InputError(f"{message}. State the families and constants that the sampler used.")
    text = f"{message}. Unless you left some priors out on purpose, check their constants."
    return [Doubt(Doubted.STATED_PRIOR, text)]


def _agree(stated: np.ndarray, saved: np.ndarray) -> bool:
    saved = saved.ravel()
    rounding = 1e-5 * (1 + np.abs(saved).max())
    return bool(np.std(stated - saved) <= _TOLERANCE * np.std(saved) + rounding)


def cut_at_zero(name: str, draws: np.ndarray) -> list[Doubt]:
    """For a prior on the whole line. In Stan, a bound at 0 makes `normal(0, 2)` a half-normal."""
    for some in (draws[:, :20], draws):  # a first look settles most
        if np.any((some.min(axis=(0, 1)) < 0) & (some.max(axis=(0, 1)) > 0)):
            return []
    value, error, _ = pressure(draws, 0.0)
    if value < max(0.05, 3 * error):
        return []
    text = (
        f"The prior of {name} covers the whole line, but its draws pile up against zero. If it was "
        "declared with a bound there, state a half or truncated prior, such as HalfNormal."
    )
    return [Doubt(Doubted.STATED_PRIOR, text)]
