"""The score of every draw, with checks that each lies in its prior's support."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from lpi.arrays import Array, DrawArrays, PyTree, Values
from lpi.distributions.support import contains
from lpi.errors import InputError
from lpi.models.discovery import Discovery
from lpi.models.sites import inputs_of
from lpi.notes import Doubt, Doubted
from lpi.runtime.batching import Mapped
from lpi.runtime.precision import widen

_MOST_FORWARD = 6
_MOST_RETRIED = 64


class Scores(NamedTuple):
    values: np.ndarray  # (draw, label)
    labels: list[str]
    log_priors: DrawArrays  # of each site that could be scored
    found: Discovery  # less the sites that could not
    doubts: list[Doubt]


def score(
    found: Discovery, flat: DrawArrays, shape: tuple[int, int], absent: Collection[str]
) -> Scores:
    layout, count = found.layout(), shape[0] * shape[1]
    moved = [site for site in found.sites.values() if found.moved_by(site)]
    bounded = [
        site
        for site in found.sites.values()
        if site.traced.support is not type(constraints.real) or site in moved
        if not set(inputs_of([site])) & set(absent)
    ]

    def one(draw: Values, derivative: Callable[..., Callable[..., PyTree]]) -> PyTree:
        def log_prior(step: Array) -> tuple[Array, Values]:
            values = layout.shift(layout.values, step)
            each = {site.name: site.log_prob(values, draw) for site in moved}
            return sum(each.values(), jnp.zeros(())), each

        inside = {s.name: contains(s.distribution({}, draw), widen(draw[s.name])) for s in bounded}
        return *derivative(log_prior, has_aux=True)(jnp.zeros(layout.size)), inside

    def where(flags: np.ndarray) -> str:
        return "chain {}, draw {}".format(*divmod(int(np.argmax(flags)), shape[1]))

    rows = {name: flat[name] for name in inputs_of(bounded)}
    if not rows:
        return Scores(np.zeros((count, 0)), [], {}, found, [])
    is_forward = 0 < layout.size <= _MOST_FORWARD
    first, second = (jax.jacfwd, jax.grad) if is_forward else (jax.grad, jax.jacfwd)
    scores, densities, inside = Mapped(lambda draw: one(draw, first), count)(rows)
    for name, holds in inside.items():
        if not holds.all():
            raise InputError(
                f"{np.sum(~holds):,} draws of {name} lie outside the support of its prior "
                f"(first: {where(~holds)}). State the prior that the sampler used."
            )
    if not np.isfinite(scores).all() and layout.size <= _MOST_RETRIED:
        # Each mode lets a different kind of harmless NaN spread.
        again = Mapped(lambda draw: one(draw, second)[0], count)(rows)
        scores = np.where(np.isfinite(scores), scores, again)

    doubts = []
    for site in moved:
        own = layout.positions(found.moved_by(site))
        bad = ~np.isfinite(scores[:, own]).all(axis=1) | ~np.isfinite(densities[site.name])
        if bad.any():
            reason = (
                f"the log prior of {site.name} or its derivative is not finite at "
                f"{np.sum(bad):,} of its draws (first: {where(bad)}), as at a value of "
                "exactly 0; keep more digits, or sample in float64"
            )
            doubts.append(Doubt(Doubted.UNSCORED_SITE, f"{site.name} was left out: {reason}."))
            found = found.without(found.moved_by(site), reason)
        elif flat[site.name].dtype.kind == "f" and _never_change(flat[site.name]):
            found = found.without(found.moved_by(site), f"the draws of {site.name} never change")
    sound = {site.name: densities[site.name] for site in moved if found.moved_by(site)}
    return Scores(scores, layout.labels, sound, found, doubts)


def _never_change(values: np.ndarray) -> bool:
    return np.array_equal(values[-1], values[0]) and bool((values == values[0]).all())
