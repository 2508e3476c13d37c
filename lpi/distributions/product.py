"""A dict of independent distributions, as one distribution of their packed values."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution

from lpi.arrays import Array, PRNGKey
from lpi.distributions.packing import Packed, naming_of
from lpi.distributions.repair import log_prob, repaired
from lpi.errors import InputError


class Product(Distribution):
    is_smooth = True  # in itself. Its members answer for themselves
    pytree_data_fields = ("members", "_support")

    def __init__(self, named: Mapping[str, Distribution]) -> None:
        for name, member in named.items():
            if not isinstance(member, Distribution) or naming_of(member).names:
                raise InputError(
                    f"The entry {name!r} must be a NumPyro distribution, or an lpi.Density of one "
                    "array."
                )
        self.members = list(named.values())
        shapes = {name: member.shape() for name, member in named.items()}
        self._support = Packed({name: member.support for name, member in named.items()}, shapes)
        super().__init__((), (self._support.naming.size,))

    def member(self, name: str) -> Distribution:
        return self.members[self._support.naming.names.index(name)]

    def log_prob(self, value: Array) -> jax.Array:
        if value.ndim > 1:
            return jax.vmap(self.log_prob)(value)
        parts = self._support.naming.named(value).values()
        return sum(map(log_prob, self.members, parts), jnp.zeros(()))

    def sample(self, key: PRNGKey, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        pairs = zip(self.members, jax.random.split(key, len(self.members)), strict=True)
        return self._packed([repaired(member).sample(own, sample_shape) for member, own in pairs])

    @property
    def mean(self) -> jax.Array:
        return self._packed([jnp.broadcast_to(m.mean, m.shape()) for m in self.members])

    @property
    def variance(self) -> jax.Array:
        return self._packed([jnp.broadcast_to(m.variance, m.shape()) for m in self.members])

    def _packed(self, parts: list[jax.Array]) -> jax.Array:
        naming = self._support.naming
        return naming.packed(dict(zip(naming.names, parts, strict=True))).astype(float)
