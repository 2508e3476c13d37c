"""Run NUTS as one compiled program, with a chain on each core."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs, init_to_value
from tqdm import tqdm

from lpi.errors import InputError
from lpi.families.family import as_key
from lpi.families.hyperparameters import Values
from lpi.families.sample import Draws, Refit
from lpi.numerics.batching import take, threads_for
from lpi.numerics.compiling import jit, shapes_of
from lpi.numerics.precision import precision
from lpi.numerics.threads import in_threads
from lpi.sources.fit import Fit, Model

_STEPS_PER_TICK = 50


@dataclass
class Chains:
    """`model_at(point)` is a model without arguments. New values of `point` compile nothing."""

    model_at: Callable[[Values], Callable[[], Any]]
    x64: bool
    shape: tuple[int, int]  # chains and draws
    warmup: int
    settings: Mapping[str, Any]
    has_discrete: bool = False  # whether discrete latents are sampled, and not summed out
    before_tracing: Callable[[], None] = lambda: None
    tick: Callable[[], Any] | None = None
    _runs: dict[Any, tuple[Any, int]] = field(default_factory=dict)

    def __call__(self, point: Values, key: Any, starts: Draws) -> Refit:
        run, threads = self._compiled(point, key, 0, take(starts, 0))

        def chain(index: int) -> Any:
            with jax.enable_x64(self.x64):
                return jax.device_get(run(point, key, index, take(starts, index)))

        chains = in_threads(chain, range(self.shape[0]), threads)
        draws, divergences = jax.tree.map(lambda *each: np.stack(each), *chains)
        return Refit(dict(draws), int(divergences.sum()))

    def _compiled(self, *example: Any) -> tuple[Any, int]:
        """Ahead of the threads, in which tracing is not safe."""
        with precision(self.x64, validate=True):
            key = *shapes_of(example), *(jax.typeof(x).dtype for x in jax.tree.leaves(example))
            if key not in self._runs:
                self.before_tracing()
                traced = jit(self._chain).trace(*example)
                self._runs[key] = traced.lower().compile(), threads_for(traced.jaxpr.jaxpr)
        return self._runs[key]

    def _chain(self, point: Values, key: Any, index: Any, start: Values) -> Any:
        strategy = init_to_value(values=start)
        kernel = _TickingNUTS(self.model_at(point), init_strategy=strategy, **self.settings)
        kernel.tick = self.tick
        sampler = DiscreteHMCGibbs(kernel) if self.has_discrete else kernel
        mcmc = MCMC(sampler, num_warmup=self.warmup, num_samples=self.shape[1], progress_bar=False)
        mcmc.run(jax.random.split(key, self.shape[0])[index])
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

    with tqdm(total=shape[0] * (warmup + shape[1]), unit="step", leave=False, disable=None) as bar:
        tick = None if bar.disable else lambda: bar.update(_STEPS_PER_TICK)
        chains = Chains(lambda _: function, model.x64, shape, warmup, settings, tick=tick)
        draws, divergences = chains({}, as_key(seed), {})
    if all(np.all(value == value[:, :1]) or np.isnan(value).all() for value in draws.values()):
        raise InputError(
            "NUTS found no values at which the model's density is finite. Check that the data lie "
            "in the support of their distribution, and that its arguments are valid."
        )
    return Fit(model, draws, divergences, max(warmup, 200), settings)
