"""Log-densities whose derivatives are right where NumPyro's are NaN, missing or silently zero."""

from collections.abc import Sequence
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.custom_derivatives import SymbolicZero
from jax.scipy import special
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint

from lpi.arrays import Array, PRNGKey
from lpi.distributions.counts import COUNT_REPAIRS
from lpi.distributions.recipe import describe
from lpi.distributions.structure import (
    bounds,
    is_numpyro,
    is_whole_line,
    parts,
    peel,
    within_bounds,
)
from lpi.distributions.validation import bounds_enforced, runs_users_code
from lpi.numerics.special import log_beta

_MOST_UNROLLED = 8


class Truncated(dist.Distribution):
    """A symmetric location-scale family between bounds that may be infinite."""

    arg_constraints = dict.fromkeys(("low", "high"), constraints.dependent(event_dim=0))
    pytree_data_fields = ("base_dist", "low", "high")

    def __init__(
        self, base_dist: Distribution, low: Array | float = -np.inf, high: Array | float = np.inf
    ) -> None:
        self.base_dist, self.low, self.high = base_dist, low, high
        shapes = base_dist.batch_shape, jnp.shape(low), jnp.shape(high)
        super().__init__(jnp.broadcast_shapes(*shapes))

    @property
    def support(self) -> Constraint:
        return constraints.interval(self.low, self.high)

    def log_prob(self, value: Array) -> jax.Array:
        return self.base_dist.log_prob(value) - self._log_mass(self.low, self.high)

    def sample(self, key: PRNGKey, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """By bisection, since a Student-t's quantile function needs TensorFlow Probability."""
        shape = self.shape(sample_shape)
        target = jnp.log(jax.random.uniform(key, shape)) + self._log_mass(self.low, self.high)
        loc, scale = self.base_dist.loc, self.base_dist.scale

        def halve(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            middle = (bracket[0] + bracket[1]) / 2
            above = self._log_mass(self.low, loc + scale * jnp.sinh(middle)) > target
            return jnp.where(above, bracket[0], middle), jnp.where(above, middle, bracket[1])

        ends = (jnp.arcsinh((end - loc) / scale) for end in (self.low, self.high))
        start = tuple(jnp.broadcast_to(jnp.clip(end, -200, 200), shape) for end in ends)
        return loc + scale * jnp.sinh(jax.lax.fori_loop(0, 56, halve, start)[1])

    def _log_mass(self, low: Array | float, high: Array | float) -> jax.Array:
        base = self.base_dist
        # Reflected into the lower tail, where the distribution function keeps its digits.
        flip = jnp.asarray(low - base.loc > base.loc - high)

        def log_below(end: Array, if_infinite: float) -> jax.Array:
            finite = jnp.isfinite(end)
            z = jnp.where(flip, -1, 1) * (jnp.where(finite, end, base.loc) - base.loc) / base.scale
            return jnp.where(finite, _log_cdf(base, z), if_infinite)

        start = log_below(jnp.where(flip, high, low), -np.inf)
        stop = log_below(jnp.where(flip, low, high), 0.0)
        return stop + jnp.log(-jnp.expm1(start - stop))


def _log_cdf(base: Distribution, z: jax.Array) -> jax.Array:
    if type(base) is dist.Normal:
        return special.log_ndtr(z)
    if type(base) is dist.StudentT:
        return jnp.log(_student_cdf(jnp.asarray(base.df, z.dtype), z))
    if type(base) is dist.Laplace:
        return jnp.where(z < 0, z - np.log(2), jnp.log1p(-jnp.exp(-jnp.where(z < 0, 0, z)) / 2))
    return jnp.log(type(base)(0.0, 1.0).cdf(z))


@jax.custom_jvp
def _student_cdf(df: jax.Array, z: jax.Array) -> jax.Array:
    central = z * z < 1
    a, b = jnp.where(central, 0.5, df / 2), jnp.where(central, df / 2, 0.5)
    area = special.betainc(a, b, jnp.where(central, z * z, df) / (df + z * z))
    tail = jnp.where(central, 1 - area, area) / 2
    return jnp.where(z < 0, tail, 1 - tail)


def _student_cdf_jvp(
    primals: tuple[jax.Array, jax.Array],
    tangents: tuple[jax.Array | SymbolicZero, jax.Array | SymbolicZero],
) -> tuple[jax.Array, jax.Array]:
    (df, z), (df_dot, z_dot) = primals, tangents
    value = _student_cdf(df, z)
    change = jnp.zeros_like(value)
    if not isinstance(z_dot, SymbolicZero):
        change += z_dot * jnp.exp(dist.StudentT(df).log_prob(z))
    if not isinstance(df_dot, SymbolicZero):
        # JAX has no derivative of betainc in its parameters: a five-point difference.
        steps = 1 + 1e-3 * np.array([-2, -1, 1, 2])
        nearby = _student_cdf(df[..., None] * steps, z[..., None])
        change += df_dot * (nearby @ np.array([1, -8, 8, -1])) / (12e-3 * df)
    return value, change


_student_cdf.defjvp(_student_cdf_jvp, symbolic_zeros=True)


class Mixture(dist.MixtureGeneral):
    """A component contributes nothing, and no NaN derivative, outside its own support."""

    def __init__(
        self,
        mixing_distribution: Distribution,
        component_distributions: Sequence[Distribution],
        support: Constraint | None = None,
    ) -> None:
        support = component_distributions[0].support if support is None else support
        super().__init__(mixing_distribution, component_distributions, support=support)

    def component_log_probs(self, value: Array) -> jax.Array:
        each = [bounded_log_prob(part, value) for part in self.component_distributions]
        weights = jax.nn.log_softmax(self.mixing_distribution.logits)
        return weights + jnp.stack(jnp.broadcast_arrays(*each), axis=-1)


class Beta(dist.Beta):
    """NumPyro's gives a value of exactly 0 or 1 a score of zero."""

    def log_prob(self, value: Array) -> jax.Array:
        a, b = self.concentration1, self.concentration0
        return (
            special.xlogy(a - 1, value)
            + special.xlog1py(b - 1, -value)
            - log_beta(1.0 * a, 1.0 * b)
        )


class BetaProportion(dist.BetaProportion):
    log_prob = Beta.log_prob


class Tempered(dist.Distribution):
    """A density raised to a power, as `handlers.scale` makes it. Not normalised."""

    pytree_data_fields = ("base_dist", "power")

    def __init__(self, base_dist: Distribution, power: Array | float) -> None:
        self.base_dist, self.power = base_dist, power
        batch_shape = jnp.broadcast_shapes(base_dist.batch_shape, jnp.shape(power))
        super().__init__(batch_shape, base_dist.event_shape)

    @property
    def support(self) -> Constraint:
        return self.base_dist.support

    def log_prob(self, value: Array) -> jax.Array:
        return self.power * self.base_dist.log_prob(value)


REPAIRS: dict[type, type] = {
    dist.Beta: Beta,
    dist.BetaProportion: BetaProportion,
    dist.LeftTruncatedDistribution: Truncated,
    dist.MixtureGeneral: Mixture,
    dist.RightTruncatedDistribution: Truncated,
    dist.TwoSidedTruncatedDistribution: Truncated,
    **COUNT_REPAIRS,
}


def repaired(distribution: Distribution) -> Distribution:
    """The same distribution, built from the classes above where it needs them."""
    core = peel(distribution).core
    is_wrapper = type(core) in (dist.TransformedDistribution, dist.MixtureSameFamily, Tempered)
    kinds = {type(part) for part in parts(core)}
    wraps_counts = is_numpyro(type(core)) and kinds & set(COUNT_REPAIRS)
    if type(core) in REPAIRS or wraps_counts or (is_wrapper and kinds & set(REPAIRS)):
        recipe, values = describe(distribution)
        return recipe.build(values, REPAIRS)
    return distribution


def log_prob(distribution: Distribution, value: Array) -> jax.Array:
    """The total log density of `value`: -inf outside the bounds, with sound derivatives."""
    core, _, mask = peel(repaired(distribution))
    if mask is not True:
        keep = jnp.reshape(mask, jnp.shape(mask) + (1,) * core.event_dim)
        value = jnp.where(keep, value, _interior(core, value))
    each = bounded_log_prob(core, value)
    each = jnp.ravel(each if mask is True else jnp.where(mask, each, 0.0))
    # XLA adds a few terms six times as fast as it reduces so short an axis.
    if 1 < len(each) <= _MOST_UNROLLED:
        return sum(each[1:], each[0])
    return jnp.sum(each)


def bounded_log_prob(distribution: Distribution, value: Array) -> jax.Array:
    """The log density of each event."""
    with bounds_enforced(COUNT_REPAIRS) if runs_users_code(distribution) else nullcontext():
        if is_whole_line(*bounds(distribution)):
            return distribution.log_prob(value)
        inside = within_bounds(distribution, jnp.asarray(value))
        keep = inside.reshape(inside.shape + (1,) * distribution.event_dim)
        safe = jnp.where(keep, value, _interior(distribution, value))
        return jnp.where(inside, distribution.log_prob(safe), -jnp.inf)


def _interior(distribution: Distribution, like: Array) -> jax.Array:
    """Some value inside the support, to evaluate in place of one that does not count."""
    if distribution.event_dim or distribution.support.is_discrete:
        return jnp.asarray(distribution.support.feasible_like(like), jnp.result_type(like))
    lower, upper = jax.lax.stop_gradient(bounds(distribution))
    margin = jnp.minimum((upper - lower) / 2, 1.0)
    return jnp.clip(0.0, lower + margin, upper - margin)
