"""The local analysis at the base: eigenvalues, the worst direction, and their errors."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from lpi.arrays import Values
from lpi.calibration import kl_to_probability, probability_to_kl
from lpi.errors import InputError
from lpi.families.family import Family
from lpi.families.fisher import Fisher, covariance
from lpi.families.hyperparameters import Layout, plain
from lpi.numerics.eigen import dense
from lpi.numerics.eigen.sampled import top_eigenvalue
from lpi.numerics.mcse import centre, mean_error
from lpi.problem import Problem
from lpi.sampling.sample import Sample


@dataclass(frozen=True)
class Metric:
    """The prior's information, which measures how large a change of the prior is."""

    layout: Layout
    fisher: Fisher
    white: dense.Whitening

    @property
    def matrix(self) -> np.ndarray:
        return self.fisher.matrix

    @cached_property
    def basis(self) -> np.ndarray:
        return np.asarray(self.white.basis)[:, self.white.kept]


def metric_of(problem: Problem) -> Metric:
    if not problem.layout.size:
        raise InputError(
            "There is nothing to perturb locally: the prior's constants are all bounds."
        )
    fisher = problem.prior.fisher
    return problem.shared(
        "metric", lambda: Metric(problem.layout, fisher, dense.whitening(fisher.matrix))
    )


@dataclass(frozen=True)
class Influence:
    """How far a small change of the prior can move the posterior, or the predictive.

    Attributes:
        ratio: the worst ratio of KL divergences, λ** or λ*, corrected for Monte Carlo bias.
        mcse: its Monte Carlo standard error; 0 when it is exact.
        interval: a 95% interval for it.
        eigenvalues: descending, and not corrected.
        direction: the worst change, in the hyperparameters' units, with δᵀ I_prior δ = 1.
        whitened_direction: the unit vector that the paper prints.
        fisher: the Fisher information. `method` says how it was obtained.
        pointwise: for a predictive from draws, λ* of each observation. See also `pointwise_mcse`.
        target: for a predictive, what is predicted.

    >>> import lpi, numpyro.distributions as dist
    >>> problem = lpi.Problem(
    ...     lambda m: dist.Normal(m, 1), lambda m: dist.Normal(m / 4, 0.5), hyper={"m": 0}
    ... )
    >>> found = lpi.influence(problem).posterior
    >>> print(f"{found.ratio:.2f} {found.calibrate(0.6):.3f}")
    0.25 0.550
    """

    ratio: float
    mcse: float
    interval: tuple[float, float]
    eigenvalues: np.ndarray
    fisher: np.ndarray = field(repr=False)
    method: str
    vector: np.ndarray = field(repr=False)  # `direction` in the order of the labels
    own_mcse: np.ndarray = field(repr=False)  # of the diagonal of `fisher`
    metric: Metric = field(repr=False)
    pointwise: np.ndarray | None = field(default=None, repr=False)
    pointwise_mcse: np.ndarray | None = field(default=None, repr=False)
    target: str = ""

    @property
    def direction(self) -> Values:
        return plain(self.metric.layout.tangent(self.vector))

    @cached_property
    def whitened_direction(self) -> np.ndarray:
        return dense.whitened_direction(self.vector, self.metric.matrix, self.metric.white)

    @property
    def shares(self) -> np.ndarray:
        """Each label's share of the worst direction. They sum to 1 and have no units."""
        return dense.own_shares(self.vector, self.metric.matrix, self.metric.white)

    def calibrate(self, q: ArrayLike) -> np.ndarray | np.float64:
        """The paper's c(q): a prior change like a coin's from 0.5 to q acts like 0.5 to c(q).

        Args:
            q: a probability, or an array of them.

        Returns:
            c(q), in the shape of `q`.

        Raises:
            InputError: if `q` is not between 0 and 1.
        """
        return kl_to_probability(self.ratio * probability_to_kl(q))


def of_matrix(matrix: np.ndarray, method: str, metric: Metric, role: str) -> Influence:
    """As if `matrix` were exact. Only the prior's information may bring an error."""
    values, vector = dense.spectrum(matrix, metric.matrix, metric.white)
    null = metric.white.null
    if np.trace(null.T @ matrix @ null) > 1e-6 * (1 + values[0]):
        raise InputError(
            f"The {role} changes in a direction in which the prior does not, so the ratio is "
            "infinite. Check that both use the hyperparameters in the same way."
        )
    ratio = float(values[0])
    error = ratio * metric.fisher.error_along(vector)
    interval = (max(ratio - 1.96 * error, 0.0), ratio + 1.96 * error)
    values = values[: metric.basis.shape[1]]
    return Influence(
        ratio, error, interval, values, matrix.copy(), method, vector, 0 * vector, metric
    )


def of_scores(scores: np.ndarray, metric: Metric, role: str) -> Influence:
    """From scores shaped (chain, draw, label)."""
    plain_estimate = of_matrix(covariance(scores), "monte_carlo", metric, role)
    prior_error = metric.fisher.error_along(plain_estimate.vector)
    top = top_eigenvalue(scores @ metric.basis, prior_error)
    squares = centre(scores.reshape(-1, scores.shape[-1])).reshape(scores.shape) ** 2
    return replace(
        plain_estimate,
        ratio=top.value,
        mcse=top.mcse,
        interval=top.interval,
        own_mcse=mean_error(squares),
    )


def of_distribution(source: Family | Sample, metric: Metric, role: str) -> Influence:
    if isinstance(source, Sample):
        return of_scores(source.scores, metric, role)
    if source.fisher.method == "monte_carlo":
        return of_scores(source.sample.scores, metric, role)
    return of_matrix(source.fisher.matrix, source.fisher.method, metric, role)
