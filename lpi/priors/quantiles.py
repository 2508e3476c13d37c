"""The member of a family that meets elicited quantiles."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution, biject_to, constraints
from scipy.special import ndtri

from lpi.arrays import Array, Values
from lpi.distributions.structure import bounds, within_bounds
from lpi.errors import InputError, unknown_name
from lpi.numerics.newton import implicit, minimise, squares
from lpi.numerics.quadrature.fixed_rule import constrain
from lpi.priors.solving import as_floats, is_traced, solve

Fixed = tuple[tuple[str, float], ...]

_PROBES = np.array([-1.5, -0.7, 0.0, 0.7, 1.5])
_POWERS = np.array(list(itertools.product((-1.0, 0.0, 1.0), (-2.0, -1.0, 0.0, 1.0))))
_SATURATED = 1e-12
_FAR = -ndtri(_SATURATED)


def from_quantiles(
    family: type[Distribution],
    quantiles: Mapping[float, ArrayLike],
    tolerance: float = 1e-5,
    **fixed: float,
) -> Distribution:
    """The member of a family that has these quantiles.

    Args:
        family: a continuous NumPyro distribution class with a `cdf`, such as `dist.Gamma`.
        quantiles: from probability to value, such as {0.05: 1.0, 0.95: 10.0}. Give at least as
            many as the family has free arguments.
        tolerance: the largest error in any probability that is accepted. Raise it to take the
            best fit to more quantiles than the family can meet.
        **fixed: arguments to hold still, such as df=4.

    Returns:
        An instance of a subclass of `family`, whose hyperparameters are its `quantiles`. Its
        `misfit` holds the error in each probability. With traced quantiles that no member meets,
        its arguments are NaN.

    Raises:
        InputError: if `family` is not such a class, has no free argument, or has one that is not
            a real number; if the quantiles are too few, do not increase, or are not at
            probabilities between 0 and 1; or if no member meets them within `tolerance`.

    Example:
        >>> import numpyro.distributions as dist
        >>> import lpi
        >>> prior = lpi.priors.from_quantiles(dist.Normal, {0.025: 2.0, 0.975: 10.0})
        >>> print(f"{prior.loc:.2f} {prior.scale:.2f}")
        6.00 2.04
    """
    if not (inspect.isclass(family) and issubclass(family, Distribution)):
        raise InputError("family must be a NumPyro distribution class, such as dist.Gamma.")
    if not isinstance(quantiles, Mapping) or not all(0 < level < 1 for level in quantiles):
        raise InputError("quantiles must map probabilities between 0 and 1 to values.")
    levels = tuple(sorted(quantiles))
    values = as_floats([quantiles[level] for level in levels])
    if values.ndim != 1:
        raise InputError("Each quantile must be one number. For many at once, use jax.vmap.")
    kind: type = family
    return _elicited(kind, levels, tuple(sorted(fixed.items())), tolerance)(values)


@cache
def _elicited(
    family: type[Distribution], levels: tuple[float, ...], fixed: Fixed, tolerance: float
) -> type:
    """A subclass whose one argument is the answers, so that they are its hyperparameters."""
    free = _free_arguments(family, fixed)
    if not free:
        raise InputError(
            f"Every argument of {family.__name__} is fixed, so none is left to fit to the "
            f"quantiles. Leave one free, or call {family.__name__} itself."
        )
    if len(levels) < len(free):
        raise InputError(
            f"{family.__name__} has {len(free)} free arguments ({', '.join(free)}), so it needs as "
            "many quantiles. Give more, or fix an argument by keyword."
        )

    class Elicited(family):
        chooses_for = family
        arg_constraints = family.arg_constraints | {"quantiles": constraints.real_vector}
        pytree_data_fields = ("quantiles", "misfit")

        def __init__(self, quantiles: ArrayLike) -> None:
            self.quantiles = quantiles = as_floats(quantiles)
            if not is_traced(quantiles) and not np.all(np.diff(quantiles) > 0):
                raise InputError(f"The quantiles at {levels} must increase; they are {quantiles}.")
            arguments, self.misfit = solve(_solve, (family, levels, fixed), quantiles)
            met = (abs(self.misfit) <= tolerance).all()
            if is_traced(met):
                arguments = {name: jnp.where(met, x, jnp.nan) for name, x in arguments.items()}
            elif not met:
                raise InputError(_misfit_message(family, levels, quantiles, self.misfit))
            super().__init__(**arguments, **dict(fixed))

    Elicited.__name__ = Elicited.__qualname__ = f"Elicited{family.__name__}"
    return Elicited


def _misfit_message(
    family: type, levels: tuple[float, ...], quantiles: Array, misfit: np.ndarray
) -> str:
    start = f"No {family.__name__} was found with the quantiles {quantiles} at {levels}"
    if not np.isfinite(misfit).all():
        return f"{start}. Check that they lie inside its support."
    return (
        f"{start}. The best puts the probabilities {np.round(levels + misfit, 4)} below them, a "
        f"misfit of {np.abs(misfit).max():.2g}. Choose another family, or accept it with "
        "tolerance=."
    )


def _free_arguments(family: type[Distribution], fixed: Fixed) -> list[str]:
    named = inspect.signature(family.__init__).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in named.values())
    for name, _ in fixed:
        if name not in named and not takes_any:
            raise unknown_name(name, family.arg_constraints, f"argument of {family.__name__}")
    return [name for name in named if name in family.arg_constraints and name not in dict(fixed)]


def _solve(
    family: type[Distribution], levels: tuple[float, ...], fixed: Fixed, quantiles: Array
) -> tuple[Values, jax.Array]:
    free, still = _free_arguments(family, fixed), jax.lax.stop_gradient(quantiles)
    goal, kinds = ndtri(levels), [family.arg_constraints[name] for name in free]
    if any(constraints.is_dependent(kind) or kind.event_dim or kind.is_discrete for kind in kinds):
        raise InputError(
            f"{family.__name__} has arguments that are not free real numbers. Fix them by keyword."
        )
    example = family(**dict.fromkeys(free, 1e-30), **dict(fixed), validate_args=False)
    if example.is_discrete or family.cdf is Distribution.cdf:
        raise InputError(
            f"from_quantiles needs a continuous family with a cdf; {family.__name__} is not one."
        )
    lower, upper = bounds(example)
    u = biject_to(example.support).inv(still)
    spread = (u[-1] - u[0]) / (goal[-1] - goal[0]) if len(levels) > 1 else jnp.ones(())
    middle = u.mean() - spread * goal.mean()

    still_scale = spread * jnp.exp(constrain(u, lower, upper)[1])

    def arguments(x: Array) -> Values:
        # A real argument is a location, and is measured from the answers in their own units.
        return {
            name: middle + spread * one if kind is constraints.real else biject_to(kind)(one)
            for name, kind, one in zip(free, kinds, x, strict=True)
        }

    def member(x: Array) -> Distribution:
        return family(**arguments(x), **dict(fixed), validate_args=False)

    def density_gaps(x: Array) -> jax.Array:
        """Against a Normal in the unconstrained scale. Unlike a cdf, this never saturates."""
        probes, log_jacobian = constrain(middle + spread * _PROBES, lower, upper)
        wanted = jax.scipy.stats.norm.logpdf(_PROBES) - jnp.log(spread) - log_jacobian
        return jnp.arcsinh(member(x).log_prob(probes) - wanted)

    def residuals(x: Array, answers: Array = still) -> jax.Array:
        """On the probit scale. The density carries the derivative in the answers."""
        log_density = member(x).log_prob(still)
        below = member(x).cdf(still) + jnp.exp(log_density) * (answers - still)
        # Where the cdf has saturated, the density still shows the way back.
        is_clear = (below > _SATURATED) & (below < 1 - _SATURATED)
        far = _FAR + jnp.arcsinh(jnp.abs(log_density + jnp.log(still_scale) + _FAR**2 / 2)) / _FAR
        probit = jax.scipy.special.ndtri(jnp.where(is_clear, below, 0.5))
        return jnp.where(is_clear, probit, jnp.sign(below - 0.5) * far) - goal

    def badness(x: Array) -> jax.Array:
        is_inside = within_bounds(member(x), still).all()
        distance = jnp.nan_to_num(jnp.sum(density_gaps(x) ** 2), nan=np.inf)
        return jnp.where(is_inside, distance, np.inf)

    # Shapes, scales and rates are near powers of the answers' centre and spread.
    guesses = jnp.append(_POWERS @ jnp.stack([middle, jnp.log(spread)]), u[0] - spread / 4)
    axes = (jnp.zeros(1) if kind is constraints.real else guesses for kind in kinds)
    starts = jnp.stack(jnp.meshgrid(*axes), axis=-1).reshape(-1, len(free))
    start = starts[jnp.argmin(jax.vmap(badness)(starts))]
    x, converged = minimise(lambda y: squares(*_with_slopes(residuals, y)), start, tolerance=1e-20)
    gaps, slopes = _with_slopes(lambda y: residuals(y, quantiles), x)
    _, gradient, curvature = squares(gaps, slopes)
    if len(levels) > len(free):
        _, curvature = _with_slopes(lambda y: squares(*_with_slopes(residuals, y)).gradient, x)
    misfit = jax.scipy.special.ndtr(jax.lax.stop_gradient(gaps) + goal) - np.array(levels)
    # A best fit that meets no quantile must at least be a minimum.
    is_sound = jnp.all(jnp.diff(still) > 0) & (converged | (len(levels) == len(free)))
    # Far enough into a tail, any probability is within the tolerance.
    is_sound &= ~jnp.any((jnp.abs(gaps) > 0.01) & (jnp.abs(misfit) < 1e-5))
    return arguments(implicit(x, gradient, curvature)), jnp.where(is_sound, misfit, jnp.nan)


def _with_slopes(function: Callable[[Array], Array], x: Array) -> tuple[jax.Array, jax.Array]:
    """By central differences: most distribution functions have no derivative in JAX."""
    step, size = jnp.finfo(x.dtype).eps ** (1 / 3), len(x)
    values = jax.vmap(function)(x + step * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)]))
    ahead, behind = values[1 : size + 1], values[size + 1 :]
    return values[0], (ahead - behind).T / (2 * step)
