"""Two supports that NumPyro lacks, each with the map that NUTS needs."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import constraints, transforms
from numpyro.distributions.constraints import Constraint

from lpi.arrays import Array, PyTree
from lpi.numerics.quadrature.fixed_rule import constrain


class _Static:
    """Its arrays are constants, not leaves."""

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, object]]]:
        return (), ((), dict(vars(self)))


class Box(_Static, constraints.Constraint):
    """A plane whose axes are bounded in different ways, such as a location and a scale."""

    event_dim = 1
    is_box = True

    def __init__(self, bounds: Sequence[tuple[float, float]]) -> None:
        self.lower_bound, self.upper_bound = map(tuple, np.transpose(bounds).tolist())

    def __call__(self, x: Array) -> Array:
        return ((x > np.array(self.lower_bound)) & (x < np.array(self.upper_bound))).all(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return _ToBox(self)(jnp.zeros(jnp.shape(prototype)))


class _ToBox(_Static, transforms.Transform):
    domain = constraints.real_vector

    def __init__(self, box: Box) -> None:
        self.box = box

    @property
    def codomain(self) -> Constraint:
        return self.box

    def __call__(self, u: Array) -> Array:
        return constrain(u, *self._ends())[0]

    def _inverse(self, x: Array) -> jax.Array:
        lower, upper = self._ends()
        above, below = (
            jnp.log(jnp.where(np.isfinite(end), abs(x - end), 1)) for end in (lower, upper)
        )
        return jnp.where(np.isfinite(lower) | np.isfinite(upper), above - below, x)

    def log_abs_det_jacobian(self, u: Array, x: Array, intermediates: PyTree = None) -> jax.Array:
        return constrain(u, *self._ends())[1].sum(-1)

    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.box.lower_bound), np.array(self.box.upper_bound)


class OnAtoms(_Static, constraints.Constraint):
    """A finite set of real points. NUTS moves in a logistic variable, whose quantile picks one."""

    def __init__(self, atoms: np.ndarray, weights: np.ndarray) -> None:
        self.rows = tuple(map(tuple, atoms.reshape(len(atoms), -1).tolist()))
        self.weights = tuple(weights.tolist())
        self.shape = atoms.shape[1:]

    @property
    def event_dim(self) -> int:
        return len(self.shape)

    @property
    def atoms(self) -> jax.Array:
        return jnp.array(self.rows).reshape(-1, *self.shape)

    def nearest(self, x: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """The nearest atom's index, and whether `x` is that atom but for rounding."""
        rows = np.array(self.rows)
        leading = jnp.shape(x)[: jnp.ndim(x) - self.event_dim]
        distances = jnp.abs(jnp.reshape(x, (*leading, 1, -1)) - rows).max(-1)
        return distances.argmin(-1), distances.min(-1) <= 1e-6 * np.abs(rows).max()

    def __call__(self, x: Array) -> Array:
        return self.nearest(x)[1]

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.broadcast_to(self.atoms[0], jnp.shape(prototype))


class _ToAtoms(_Static, transforms.Transform):
    domain = constraints.real

    def __init__(self, support: OnAtoms) -> None:
        self.support = support

    @property
    def codomain(self) -> Constraint:
        return self.support

    def __call__(self, u: Array) -> Array:
        edges = np.cumsum(self.support.weights)[:-1]
        return self.support.atoms[jnp.searchsorted(jnp.asarray(edges), jax.nn.sigmoid(u))]

    def _inverse(self, x: Array) -> jax.Array:
        weights = np.array(self.support.weights)
        middles = np.cumsum(weights) - weights / 2
        index, _ = self.support.nearest(x)
        return jax.scipy.special.logit(middles)[index]

    def log_abs_det_jacobian(self, u: Array, x: Array, intermediates: PyTree = None) -> jax.Array:
        own = jnp.log(jnp.array(self.support.weights))[self.support.nearest(x)[0]]
        return jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u) - own

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape, *self.support.shape)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[: len(shape) - self.support.event_dim]


transforms.biject_to.register(Box, _ToBox)
transforms.biject_to.register(OnAtoms, _ToAtoms)
