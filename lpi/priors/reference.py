"""The prior that attains a channel's capacity. It is discrete, even for a continuous parameter."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from lpi.arrays import Array, PRNGKey
from lpi.errors import InputError
from lpi.information.channels import Likelihood, channel_of
from lpi.information.limits import capacity
from lpi.priors.numerical import Space, Support
from lpi.priors.supports import OnAtoms

_POINTS = {1: 601, 2: 41}
_LEAST_WEIGHT = 1e-6


class Reference(Distribution):
    """The result of `reference`: a distribution on a few points.

    Attributes:
        atoms: the points, along the first axis.
        weights: the probability of each.
        capacity: the mutual information that they attain, in nats.
    """

    pytree_aux_fields = ("_support", "capacity")
    has_no_constants = True

    def __init__(self, atoms: np.ndarray, weights: np.ndarray, capacity: float) -> None:
        self._support, self.capacity = OnAtoms(atoms, weights), capacity
        super().__init__((), atoms.shape[1:], validate_args=False)

    @property
    def atoms(self) -> np.ndarray:
        return np.reshape(self._support.rows, (-1, *self.event_shape))

    @property
    def weights(self) -> np.ndarray:
        return np.array(self._support.weights)

    @property
    def mean(self) -> np.ndarray:
        return self.weights @ self.atoms

    @property
    def variance(self) -> np.ndarray:
        return self.weights @ (self.atoms - self.mean) ** 2

    def log_prob(self, value: ArrayLike) -> jax.Array:
        index, is_atom = self._support.nearest(value)
        return jnp.where(is_atom, jnp.log(self.weights)[index], -jnp.inf)

    def sample(self, key: PRNGKey, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return jax.random.choice(key, self._support.atoms, sample_shape, p=self.weights)


def reference(likelihood: Likelihood, support: Support | Array | Sequence[float]) -> Reference:
    """The prior under which the data say most about the parameter.

    Args:
        likelihood: a function from the parameter to the distribution of a sufficient statistic.
        support: a bounded interval or a pair of them, whose continuum is put on a grid of 601 or
            41 × 41 points; or an array of candidate points.

    Returns:
        A `Reference` distribution, which is discrete: see its `atoms`, `weights` and `capacity`.

    Raises:
        InputError: if `support` is unbounded, is not one or two intervals, or spans over 5,000
            integer points; or if the likelihood is valid nowhere, is not normalised, has a support
            that moves with the parameter, or has outcomes that fit on no grid.

    Warns:
        ReliabilityWarning: if the search for the weights does not converge.

    Example:
        >>> import numpyro.distributions as dist
        >>> from numpyro.distributions import constraints
        >>> import lpi
        >>> prior = lpi.priors.reference(lambda p: dist.Binomial(2, p), constraints.unit_interval)
        >>> prior.atoms.round(2).tolist(), prior.weights.round(2).tolist()
        ([0.0, 0.5, 1.0], [0.44, 0.12, 0.44])
    """
    is_listed = isinstance(support, np.ndarray | jax.Array) or (
        isinstance(support, list | tuple) and np.asarray(support).dtype.kind in "fiu"
    )
    points = np.asarray(support) if is_listed else _grid(Space.of(support))
    with jax.core.eval_context():
        channel = channel_of(likelihood, points)
    found = capacity(channel.table, tolerance=1e-10)
    kept = found.weights > _LEAST_WEIGHT
    weights = found.weights[kept]
    return Reference(channel.inputs[kept], weights / weights.sum(), found.value)


def _grid(space: Space) -> np.ndarray:
    count = _POINTS[len(space.bounds)]
    if not np.isfinite(space.bounds).all():
        raise InputError("On an unbounded support the capacity is rarely finite. Give it bounds.")
    if space.discrete:
        if np.prod(np.diff(space.bounds) + 1) > 5000:
            raise InputError("A finite support may have at most 5,000 points.")
        axes = [np.arange(int(lower), int(upper) + 1) for lower, upper in space.bounds]
    else:
        # Atoms crowd towards the ends.
        steps = (1 + np.sin(np.linspace(-np.pi / 2, np.pi / 2, count))) / 2
        axes = [lower + (upper - lower) * steps for lower, upper in space.bounds]
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, *space.shape)
