"""Sample a model by NUTS."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs, init_to_value
from tqdm import tqdm

from lpi.arrays import Values
from lpi.errors import InputError
from lpi.families.family import as_key
from lpi.models.fit import Fit, Model
from lpi.sampling.nuts import Chains

_STEPS_PER_TICK = 50


def nuts_chain(
    model: Callable[[], Any],
    fit: Fit,
    count: int,
    key: Any,
    start: Values,
    tick: Callable[[], Any] | None = None,
) -> tuple[Values, Any]:
    """Draws and divergences, with the fit's settings. Discrete latents in `start` are sampled."""
    kernel = _TickingNUTS(model, init_strategy=init_to_value(values=start), **fit.settings)
    kernel.tick = tick
    has_discrete = any(value.dtype.kind != "f" for value in start.values())
    sampler = DiscreteHMCGibbs(kernel) if has_discrete else kernel
    mcmc = MCMC(sampler, num_warmup=fit.warmup, num_samples=count, progress_bar=False)
    mcmc.run(key)
    return mcmc.get_samples(), jax.numpy.sum(mcmc.get_extra_fields().get("diverging", 0))


class _TickingNUTS(NUTS):
    """NumPyro's own progress bar cannot run inside a compiled program."""

    tick: Callable[[], Any] | None

    def sample(self, state: Any, *arguments: Any) -> Any:
        if (tick := self.tick) is not None:
            is_due = (state.i + 1) % _STEPS_PER_TICK == 0
            jax.lax.cond(is_due, lambda: jax.debug.callback(tick), lambda: None)
        return super().sample(state, *arguments)


def fit_by_nuts(
    model: Model, shape: tuple[int, int], warmup: int, settings: dict[str, Any], seed: int
) -> Fit:
    def function() -> Any:
        return model.function(*model.args, **model.kwargs)

    plan = Fit(model, {}, warmup=warmup, settings=settings)
    with tqdm(total=shape[0] * (warmup + shape[1]), unit="step", leave=False, disable=None) as bar:
        tick = None if bar.disable else lambda: bar.update(_STEPS_PER_TICK)

        def chain(_: Values, key: Any, start: Values) -> Any:
            return nuts_chain(function, plan, shape[1], key, start, tick)

        draws, divergences = Chains(chain, shape[0], model.x64, validate=True)({}, as_key(seed), {})
    if all(np.all(value == value[:, :1]) or np.isnan(value).all() for value in draws.values()):
        raise InputError(
            "NUTS found no values at which the model's density is finite. Check that the data lie "
            "in the support of their distribution, and that its arguments are valid."
        )
    return Fit(model, dict(draws), int(divergences.sum()), max(warmup, 200), settings)
