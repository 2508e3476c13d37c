"""What a sampler's draws say of their own quality, and the order that keeps their errors honest."""

from dataclasses import replace

import numpy as np

from lpi.arrays import DrawArrays
from lpi.draws import Draws, split_chains
from lpi.errors import listing
from lpi.notes import Doubt, Doubted
from lpi.numerics.convergence import least_mixed, r_hat, tail_size
from lpi.numerics.importance import FEWEST_IN_A_TAIL
from lpi.runtime.batching import take

_WORST_R_HAT = 1.05
_MOST_RANKED = 16  # entries of each site
_FEWEST_WALKERS = 4


def unmixed(values: DrawArrays) -> dict[str, float]:
    """The sites whose chains disagree, with their R-hat."""
    found = {}
    for name, value in values.items():
        if value.size and (worst := r_hat(least_mixed(value, _MOST_RANKED)).max()) > _WORST_R_HAT:
            found[name] = float(worst)
    return found


def doubts_of(draws: Draws) -> list[Doubt]:
    found = []
    if poor := unmixed(draws.values):
        text = (
            f"The chains have not mixed: R-hat reaches {max(poor.values()):.2f} for "
            f"{listing(list(poor))}. Run them longer, or reparameterise."
        )
        found.append(Doubt(Doubted.UNMIXED, text))
    if draws.divergences:
        text = (
            f"The sampler had {draws.divergences:,} divergences, so its draws may miss part of "
            "the posterior. Raise target_accept_prob, or reparameterise."
        )
        found.append(Doubt(Doubted.DIVERGENCES, text))
    elif draws.divergences is None:
        text = (
            "It is unknown whether the sampler had divergences. To count them, run it with "
            "extra_fields=['hmc_state.diverging']."
        )
        found.append(Doubt(Doubted.DIVERGENCES, text))
    # An interval's end needs five effective draws beyond it. Each site's typical entry is judged.
    sizes = {
        name: np.median(tail_size(value.reshape(*draws.shape, -1)[..., :3]))
        for name, value in draws.values.items()
        if value.size and value.dtype.kind == "f"
    }
    if few := [name for name, size in sizes.items() if size * 0.025 < FEWEST_IN_A_TAIL]:
        text = (
            f"The effective sample size (ESS) in the tails of {listing(few)} is only "
            f"{min(sizes.values()):.0f}, too few for the ends of intervals. Take more draws."
        )
        found.append(Doubt(Doubted.FEW_DRAWS, text))
    return found


def in_dependent_order(draws: Draws, names: list[str]) -> Draws:
    """Draws that depend on each other, put side by side, which is where errors look for that.

    `names` are the continuous latents.
    """
    if not names:
        return draws
    series = np.concatenate([draws.values[n].reshape(*draws.shape, -1)[..., :4] for n in names], -1)
    series = series[..., :16].astype(float)
    order: np.ndarray | None
    if _is_shuffled_ensemble(series):
        order = np.arange(draws.count).reshape(draws.shape).T.ravel()
    elif (order := _copies_together(series.reshape(draws.count, -1))) is None:
        return draws

    def arranged(values: DrawArrays) -> DrawArrays:
        return split_chains(take(Draws(values).flat, order), (1, draws.count))

    return replace(
        draws,
        values=arranged(draws.values),
        log_prior=arranged(draws.log_prior),
        log_likelihood=lambda: arranged(draws.log_likelihood()),
    )


def _is_shuffled_ensemble(series: np.ndarray) -> bool:
    """Whether the chains' mean remembers its past far better than any one chain does."""
    chains, length, _ = series.shape
    if chains < _FEWEST_WALKERS:
        return False

    def memory(x: np.ndarray) -> float:
        x = x - x.mean(axis=1, keepdims=True)
        each = np.sum(x[:, 1:] * x[:, :-1], axis=(0, 1)) / (np.sum(x * x, axis=(0, 1)) + 1e-300)
        return float(each.mean())

    together = memory(series.mean(axis=0, keepdims=True))
    return together - memory(series) > max(0.2, 5 / np.sqrt(length))


def _copies_together(rows: np.ndarray) -> np.ndarray | None:
    """An order in which a resampled particle's copies are neighbours; None if they already are."""
    keys = rows @ np.sqrt(np.arange(2, 2 + rows.shape[1]))
    distinct, first, where = np.unique(keys, return_index=True, return_inverse=True)
    runs = 1 + np.count_nonzero(np.diff(keys))
    gaps = np.diff(distinct)
    if len(distinct) > 0.9 * runs or len(distinct) < 10:
        return None
    is_rounded = gaps.min() > np.median(gaps) / 4  # values on a lattice coincide by chance
    return None if is_rounded else np.argsort(first[where], kind="stable")
