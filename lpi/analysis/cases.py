"""Case influence: the same analysis, with the observations' weights perturbed (Cook, 1986)."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from lpi.errors import InputError
from lpi.numerics.eigen.dense import leading_sign
from lpi.numerics.eigen.sampled import top_eigenvalue
from lpi.numerics.mcse import BATCHES, batch_error
from lpi.posterior.interface import Posterior
from lpi.problem.parts import Observations
from lpi.runtime.batching import Mapped

_MOST_HELD = 2**25
_SUBSPACE = 32
_MOST_PASSES = 30


@dataclass(frozen=True)
class CaseInfluence:
    """How far the posterior moves when the observations' weights move away from 1.

    Attributes:
        labels: the observations, in the order of every array.
        pointwise: each one's posterior variance of its log-likelihood, and `pointwise_mcse`.
        curvature: the largest curvature of the posterior's KL in the weights, and its `mcse`.
        direction: the unit change of weights that attains it.

    `lpi.case_influence` has an example.
    """

    labels: list[str] = field(repr=False)
    pointwise: np.ndarray
    pointwise_mcse: np.ndarray = field(repr=False)
    curvature: float
    mcse: float
    direction: np.ndarray

    def __str__(self) -> str:
        lines = [
            f"Case influence over {len(self.labels):,} observations: the largest curvature is "
            f"{self.curvature:.3g}" + (f" ± {self.mcse:.2g}." if self.mcse else "."),
            "Most influential (variance of the log-likelihood; share of the worst direction):",
        ]
        for i in np.argsort(-self.pointwise)[:5]:
            lines.append(
                f"  {self.labels[i]}  {self.pointwise[i]:.3g}  {self.direction[i] ** 2:.0%}"
            )
        return "\n".join(lines)


def case_influence(observations: Observations, posterior: Posterior) -> CaseInfluence:
    """Never forms an n by n matrix, nor, when n is large, one of draws by observations."""
    labels, log_likelihood, draws = observations
    fitted, exact = posterior.at_base(), posterior.is_exact
    draws, shape = draws or fitted.flat, fitted.shape
    weights = fitted.weights if exact else np.full(fitted.count, 1 / (fitted.count - 1))
    count, size = len(weights), len(labels)
    kernel = Mapped(log_likelihood, 512)
    held = list(kernel.chunks(draws)) if count * size <= _MOST_HELD else None
    mean = sum(weights[at] @ part for at, part in held or kernel.chunks(draws)) / weights.sum()
    if not np.isfinite(mean).all():
        raise InputError(
            f"The log-likelihood of {labels[np.argmin(np.isfinite(mean))]} is not finite."
        )

    def centred() -> Iterator[tuple[slice, np.ndarray]]:
        return ((at, part - mean) for at, part in held or kernel.chunks(draws))

    batches = np.zeros((BATCHES, size))
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, min(size, _SUBSPACE))))[0]
    for passes in range(_MOST_PASSES):
        image, projected = np.zeros_like(basis), np.zeros((count, basis.shape[1]))
        for at, part in centred():
            projected[at] = part @ basis
            image += part.T @ (projected[at] * weights[at, None])
            if not passes:
                member = np.arange(at.start, at.stop) * BATCHES // count
                for batch in np.unique(member):
                    own = member == batch
                    batches[batch] += np.einsum(
                        "s,sn,sn->n", weights[at][own], part[own], part[own]
                    )
        values, vectors = np.linalg.eigh(basis.T @ image)
        direction = basis @ vectors[:, -1]
        residual = np.linalg.norm(image @ vectors[:, -1] - values[-1] * direction)
        if residual <= (1e-7 if exact else 1e-2) * values[-1]:
            break
        basis = np.linalg.qr(image)[0]
    else:
        if exact:
            raise InputError(
                f"The largest curvature did not settle in {_MOST_PASSES} passes, as many "
                "directions nearly tie for it. Pass fewer observations."
            )
    curvature, error, errors = float(values[-1]), 0.0, np.zeros(size)
    if not exact:
        whole = np.concatenate([part for _, part in held]) if held else projected
        curvature, error, _ = top_eigenvalue(whole.reshape(*shape, -1))
        errors = batch_error(batches * BATCHES)
    sign = leading_sign(direction[[np.argmax(np.abs(direction))]])
    return CaseInfluence(
        labels, batches.sum(axis=0), errors, curvature, error, np.asarray(sign * direction)
    )
