"""A posterior density in unconstrained coordinates, at any point of its constants.

One compiled program takes leapfrog steps for a batch of rows. With a step of zero it only gives
the density and its gradient, so sampling, optimising and checking all share it. The rest of each
method is NumPy, which costs no compilation.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lpi.arrays import Array, DrawArrays, Points, Values
from lpi.runtime.batching import Mapped, each, take, threads_for
from lpi.runtime.compiling import jit
from lpi.runtime.jaxprs import equations, numbers_handled
from lpi.runtime.precision import float64
from lpi.sampling.metric import Bend, Metric, no_bend, unit_metric

# Above this many numbers for one gradient, arithmetic costs more than the calls that start it.
_COSTLY = 30_000


class Joint(NamedTuple):
    """Functions of one row and one point. The point also holds any discrete latents."""

    log_density: Callable[[Array, Values], Array]
    constrain: Callable[[Array, Values], Values]  # to a draw, with all that follows from it
    unconstrain: Callable[[Values, Values], Array]
    reads: Sequence[str]  # the entries of a draw that `unconstrain` needs
    owners: Sequence[str]  # the site of each coordinate
    discrete: Sequence[str] = ()


class State(NamedTuple):
    z: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray

    @property
    def is_finite(self) -> np.ndarray:
        return np.isfinite(self.log_density + self.gradient.sum(axis=-1))


class Target:
    """Points name every constant in `base`. Compilation starts at once, beside the caller."""

    def __init__(self, joint: Joint, base: Values) -> None:
        base = {name: np.asarray(value) for name, value in base.items()}
        self.joint, self.base, self.size = joint, base, len(joint.owners)
        self._gradient = jax.jit(jax.value_and_grad(joint.log_density))
        self._constrain, self._unconstrain = Mapped(joint.constrain), Mapped(joint.unconstrain)
        with float64():
            self._straight: tuple[Metric, Bend] = jax.device_put(
                (unit_metric(self.size), no_bend(self.size))
            )
            jaxpr = self._gradient.trace(np.zeros(self.size), base).jaxpr.jaxpr
            self.is_costly = numbers_handled(jaxpr) > _COSTLY
            # An adaptive solver, say, which can take without end at wild values.
            self.has_open_loop = any(e.primitive.name == "while" for e, _ in equations(jaxpr))
            self.threads = threads_for(jaxpr)
            self.rows = 32 if self.is_costly else 64
            z, zeros = np.zeros((self.rows, self.size)), np.zeros(self.rows)
            example = z, z, zeros, zeros, 1, *self._straight, self.repeated({})
            lowered = jit(self._leap).lower(*example)
        worker = ThreadPoolExecutor(1)
        self._compiled: Future[jax.stages.Compiled] = worker.submit(lowered.compile)
        worker.shutdown(wait=False)

    def repeated(self, point: Values, count: int | None = None) -> Points:
        whole = self.base | point
        shape = (count or self.rows,)
        return {
            name: np.broadcast_to(np.asarray(whole[name], value.dtype), shape + value.shape)
            for name, value in self.base.items()
        }

    def constrain(self, z: np.ndarray, point: Values) -> DrawArrays:
        return self._constrain(z, take(self.repeated(point, 1), 0))

    def unconstrain(self, draws: DrawArrays, point: Values) -> np.ndarray:
        """Not finite where a draw lies outside the support at this point."""
        rows = {name: draws[name] for name in (*self.joint.reads, *self.joint.discrete)}
        return self._unconstrain(rows, take(self.repeated(point, 1), 0))

    def evaluate(self, z: np.ndarray, points: Points) -> State:
        """For any number of rows, each at its own point."""
        parts, zeros = [], np.zeros(self.rows)
        with float64():
            for start in range(0, len(z), self.rows):
                at = np.minimum(np.arange(start, start + self.rows), len(z) - 1)
                own = z[at]
                found = self.leap(own, own, zeros, zeros, 1, *self._straight, take(points, at))
                parts.append(found[0])
        _, log_density, gradient = (np.concatenate(x)[: len(z)] for x in zip(*parts, strict=True))
        return State(z, log_density, gradient)

    def at(self, z: np.ndarray, point: Values) -> State:
        return self.evaluate(z, self.repeated(point, len(z)))

    def leap(
        self,
        u: np.ndarray,
        momentum: np.ndarray,
        step: np.ndarray,
        floor: np.ndarray,
        count: int,
        metric: Metric,
        bend: Bend,
        points: Points,
    ) -> tuple[State, np.ndarray]:
        """`count` moves, each followed by a whole kick. A row stops once it falls to its `floor`.

        It must be called in float64.
        """
        found = self._compiled.result()(u, momentum, step, floor, count, metric, bend, points)
        z, log_density, gradient, momentum = map(np.asarray, found)
        return State(z, log_density, gradient), momentum

    def _leap(
        self,
        u: Array,
        momentum: Array,
        step: Array,
        floor: Array,
        count: Array,
        metric: Metric,
        bend: Bend,
        points: Points,
    ) -> tuple[Array, ...]:
        def move(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            u, step, _, _, _, momentum = state
            u = u + step[:, None] * metric.velocity(momentum)
            rise = jnp.exp(jnp.where(bend.is_bent, u / bend.width, 0.0))
            sinh, cosh = (rise - 1 / rise) / 2, (rise + 1 / rise) / 2
            z = jnp.where(bend.is_bent, bend.centre + bend.width * sinh, u)
            log_density, gradient = each(lambda row: self._gradient(*row), (z, points))
            momentum += step[:, None] * (gradient * cosh + sinh / cosh / bend.width)
            return u, jnp.where(log_density > floor, step, 0.0), z, log_density, gradient, momentum

        return jax.lax.fori_loop(0, count, move, (u, step, u, floor, u, momentum))[2:]
