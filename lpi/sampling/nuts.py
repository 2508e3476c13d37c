"""Run NumPyro's NUTS as one compiled program, with a chain on each core."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs, init_to_uniform

from lpi.arrays import Array, PRNGKey, PyTree, Values
from lpi.draws import Draws
from lpi.runtime import patches
from lpi.runtime.batching import take, threads_for
from lpi.runtime.compiling import jit, shapes_of
from lpi.runtime.precision import precision
from lpi.runtime.threads import in_threads

STEPS_PER_TICK = 50


class Plan(NamedTuple):
    chains: int
    warmup: int
    length: int
    settings: Mapping[str, Any]  # arguments of `NUTS`
    x64: bool = True
    validate: bool = False  # whether NumPyro's checks stay as the user has them


class Job(NamedTuple):
    """A model with no arguments and values to start at, or else a potential and a start."""

    start: PyTree
    model: Callable[[], Any] | None = None
    potential: Callable[[Array], Array] | None = None
    finish: Callable[[PyTree], Values] = dict  # from the sampler's draws to named ones


class Nuts:
    """`job(point, start)` says what one chain samples. New values of those compile nothing."""

    def __init__(
        self,
        job: Callable[[Values, PyTree], Job],
        plan: Plan,
        tick: Callable[[], Any] | None = None,
    ) -> None:
        self.job, self.plan, self.tick = job, plan, tick
        self._programs: dict[object, tuple[jax.stages.Compiled, int]] = {}

    def __call__(self, point: Values, key: PRNGKey, starts: PyTree) -> Draws:
        """`starts` has a leading axis of chains."""
        program, threads = self._compiled(point, key, 0, take(starts, 0))

        def chain(index: int) -> PyTree:
            with jax.enable_x64(self.plan.x64):
                return jax.device_get(program(point, key, index, take(starts, index)))

        chains = in_threads(chain, range(self.plan.chains), threads)
        values, divergences = jax.tree.map(lambda *each: np.stack(each), *chains)
        return Draws(dict(values), divergences=int(divergences.sum()))

    def _compiled(self, *example: PyTree) -> tuple[jax.stages.Compiled, int]:
        with precision(self.plan.x64, self.plan.validate), patches.one_at_a_time:
            kinds = *shapes_of(example), *(jax.typeof(x).dtype for x in jax.tree.leaves(example))
            if kinds not in self._programs:
                traced = jit(self._chain).trace(*example)
                self._programs[kinds] = traced.lower().compile(), threads_for(traced.jaxpr.jaxpr)
        return self._programs[kinds]

    def _chain(self, point: Values, key: PRNGKey, index: Array, start: PyTree) -> PyTree:
        job, plan = self.job(point, start), self.plan
        if job.model is None:
            kernel = _TickingNUTS(potential_fn=job.potential, **plan.settings)
        else:
            strategy = partial(_start_near, values=job.start)
            kernel = _TickingNUTS(job.model, init_strategy=strategy, **plan.settings)
        kernel.tick = self.tick
        sampler, diverging = kernel, "diverging"
        if any(value.dtype.kind != "f" for value in jax.tree.leaves(job.start)):
            sampler, diverging = DiscreteHMCGibbs(kernel), "hmc_state.diverging"
        mcmc = MCMC(sampler, num_warmup=plan.warmup, num_samples=plan.length, progress_bar=False)
        mcmc.run(
            jax.random.split(key, plan.chains)[index],
            init_params=job.start if job.model is None else None,
            extra_fields=(diverging,),
        )
        return job.finish(mcmc.get_samples()), jnp.sum(mcmc.get_extra_fields()[diverging])


def _start_near(site: patches.Message, values: Values) -> Array | None:
    """At the given values, but for those that a changed prior leaves outside its support."""
    if site["type"] != "sample" or site["name"] not in values:
        return init_to_uniform(site)
    value, support = values[site["name"]], site["fn"].support
    if support.is_discrete:
        lowest = getattr(getattr(support, "base_constraint", support), "lower_bound", 0)
        if isinstance(lowest, jax.core.Tracer) or np.any(lowest != 0):
            raise NotImplementedError(
                f"NumPyro's Gibbs steps count from 0, and {site['name']} may not. Sample it from 0 "
                "and add the offset"
            )
        return value
    is_inside = jnp.expand_dims(support(value), tuple(range(-support.event_dim, 0)))
    return jnp.where(is_inside, value, init_to_uniform(site))


class _TickingNUTS(NUTS):
    """NumPyro's own progress bar cannot run inside a compiled program."""

    tick: Callable[[], Any] | None

    def sample(self, state: PyTree, *arguments: Any) -> PyTree:
        if (tick := self.tick) is not None:
            is_due = (state.i + 1) % STEPS_PER_TICK == 0
            jax.lax.cond(is_due, lambda: jax.debug.callback(tick), lambda: None)
        return super().sample(state, *arguments)
