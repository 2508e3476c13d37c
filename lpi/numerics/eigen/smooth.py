"""The top pair of one eigenproblem, with the derivatives that its equations imply."""

import jax
import jax.numpy as jnp

from lpi.numerics.eigen.batched import top_pair


@jax.custom_jvp
def smooth_top_pair(fisher: jax.Array, prior: jax.Array) -> tuple[jax.Array, jax.Array]:
    """λ and δ. Differentiating the solver instead would give NaN wherever lower eigenvalues tie."""
    value, direction = top_pair(fisher[..., None], prior[..., None])
    return jnp.asarray(value[0]), jnp.asarray(direction[:, 0])


@smooth_top_pair.defjvp
def _derivative(
    matrices: tuple[jax.Array, jax.Array], changes: tuple[jax.Array, jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    (fisher, prior), (fisher_change, prior_change) = matrices, changes
    value, direction = smooth_top_pair(fisher, prior)
    push = (fisher_change - value * prior_change) @ direction
    value_change, image = direction @ push, prior @ direction
    # The last term makes the system regular along δ, and leaves the rest of its solution as it is.
    system = value * prior - fisher + value * jnp.outer(image, image)
    unit = 1 / jnp.sqrt(jnp.where(jnp.diagonal(prior) > 0, jnp.diagonal(prior), 1.0))
    inverse = jnp.linalg.pinv(system * jnp.outer(unit, unit), rtol=1e-12)
    turn = unit * (inverse @ (unit * (push - value_change * image)))
    shrink = direction @ prior_change @ direction / 2
    return (value, direction), (value_change, turn - shrink * direction)
