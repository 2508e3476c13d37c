"""The nearest prior, in KL, at which a posterior mean reaches a threshold. The search is local."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy.special import ndtri

from lpi.analysis.evaluate import Evaluator, shifted_points
from lpi.analysis.local import metric_of
from lpi.arrays import Values
from lpi.calibration import kl_to_probability
from lpi.errors import InputError
from lpi.families.hyperparameters import plain, show
from lpi.numerics.eigen import dense
from lpi.posterior.interface import MOMENTS, indicators
from lpi.runtime.batching import take

FARTHEST_KL = 8.0
_STRIDE = 0.25
_MOST_STRIDES = 120
_DIFFERENCE = 1e-4


@dataclass(frozen=True)
class TippingPoint:
    """The result of a local search: a nearer prior may lie in another direction.

    Attributes:
        status: "found"; "none" within reach of the search; or "unreliable", where the draws
            cannot follow it. The next three are None or NaN unless it is "found".
        hyper: the prior found.
        prior_kl: its KL divergence from the base, and `q` the calibration of that.
        mean: the posterior mean there, as checked by reweighting or a refit, and its `mcse`.
        base_mean: the posterior mean at the base.
        trail: the prior's KL and the posterior mean along the way, as far as is reliable.
    """

    status: str
    threshold: float
    base_mean: float
    base_hyper: Values
    trail: np.ndarray = field(repr=False)
    hyper: Values | None = None
    prior_kl: float = np.nan
    mean: float = np.nan
    mcse: float = np.nan

    @property
    def q(self) -> float:
        return float(kl_to_probability(self.prior_kl))

    @property
    def message(self) -> str:
        side, way = ("above", "lowers") if self.base_mean > self.threshold else ("below", "raises")
        lines = [
            f"The posterior mean is {self.base_mean:.4g}, {side} the threshold "
            f"{self.threshold:.4g}, so the search was for a prior that {way} it."
        ]
        if side == "below":
            lines.append("If your conclusion needs it above, the line has already been crossed.")
        reach = f"prior KL {self.trail[-1, 0]:.3g}, where the mean is {self.trail[-1, 1]:.4g}"
        if self.hyper is not None:
            moved = [
                f"  {n}: {show(v)} → {show(self.hyper[n])}" for n, v in self.base_hyper.items()
            ]
            error = f" (Monte Carlo error of the mean: {self.mcse:.2g})" if self.mcse else ""
            lines += [f"It reaches the threshold{error} under this prior:", *moved]
            lines.append(
                f"That change has KL {self.prior_kl:.4g}, like a coin's from 0.5 to {self.q:.3f}."
            )
        elif self.status == "none":
            lines.append(f"No prior was found that reaches it. The search went as far as {reach}.")
        else:
            lines.append(
                f"The estimates are reliable only as far as {reach}. From draws, going on "
                "needs a refit: raise max_refits."
            )
        return "\n".join(
            [*lines, "The search is local: a nearer prior may lie in another direction."]
        )

    def __str__(self) -> str:
        return self.message


class _State(NamedTuple):
    mean: float
    gap: float  # positive until the threshold is reached
    slope: np.ndarray  # of the gap, in the hyperparameters' units


class Search:
    def __init__(self, evaluator: Evaluator, threshold: float) -> None:
        self.evaluator, self.problem, self.threshold = evaluator, evaluator.problem, threshold
        self.basis = metric_of(self.problem).basis
        if len(evaluator.posterior.labels) != 1:
            raise InputError("The quantity must be one number for each draw.")
        base = evaluator.posterior.slope({})
        self.base_mean, self.base_sd = float(base.mean[0]), float(base.sd[0])
        if not np.isfinite(self.base_sd):
            raise InputError("The quantity has no finite posterior mean and sd. Use an indicator.")
        if abs(self.base_mean - threshold) <= 1e-12 * self.base_sd:
            raise InputError(f"The posterior mean is already at the threshold, {threshold:g}.")
        self.is_probability = indicators(evaluator.posterior, base.mean, base.sd)[0]
        if self.is_probability and not 0 < threshold < 1:
            raise InputError("The quantity is an indicator, so the threshold must lie in (0, 1).")
        self._states: dict[bytes, _State] = {}
        self.trail = [(0.0, self.base_mean)]

    def run(self) -> TippingPoint:
        status, step = self._march()
        while status == "found":
            step = self._polish(step)
            found = self.evaluator.evaluate(
                self._points(step[None]), (*MOMENTS, "mean_mcse", "prior_kl")
            )
            mean, error = found["posterior_mean"].item(), found["mean_mcse"].item()
            if (
                found["reliable"][0]
                and abs(mean - self.threshold) < 1e-6 * self.base_sd + error / 4
            ):
                kl, hyper = found["prior_kl"].item(), plain(take(self._points(step[None]), 0))
                self.trail = [
                    *(stop for stop in self.trail if stop[0] < kl and self._gap(stop[1]) > 0),
                    (kl, mean),
                ]
                return self._result(status, hyper=hyper, prior_kl=kl, mean=mean, mcse=error)
            status = "found" if self._refit(step) else "unreliable"
        return self._result(status)

    def _result(self, status: str, **found: Any) -> TippingPoint:
        trail = np.array(self.trail)
        return TippingPoint(
            status, self.threshold, self.base_mean, self.problem.hyper, trail, **found
        )

    def _march(self) -> tuple[str, np.ndarray]:
        """Short strides down the natural gradient, until the threshold is passed."""
        step, stride = np.zeros(self.problem.layout.size), _STRIDE
        prior = self.problem.prior
        wanted = ("prior_kl", *(MOMENTS if self.evaluator.pool else ()))
        for _ in range(_MOST_STRIDES):
            here = self._state(step)
            information = prior.fisher_at(self._points(step[None]))[0]
            if not np.isfinite(information).all():
                return "unreliable", step
            basis = dense.whitening(information).basis
            slope = here.slope @ basis
            steepness = np.linalg.norm(slope)
            if not steepness > 1e-9 or stride < 1e-3:
                return "none", step
            ahead = step - basis @ slope / steepness * min(
                stride, 1.05 * here.gap / steepness + 1e-3
            )
            found = self.evaluator.evaluate(self._points(ahead[None]), wanted)
            if not found["valid"][0]:
                stride /= 2
            elif not found["reliable"][0] or np.isnan(self._state(ahead).mean):
                if not self._refit(ahead):
                    if stride < _STRIDE / 4:
                        return "unreliable", step
                    stride /= 2
            elif self._state(ahead).gap <= 0:
                return "found", ahead
            elif self._state(ahead).gap >= here.gap:
                stride /= 2
            else:
                step, stride = ahead, min(1.25 * stride, 1.0)
                self.trail.append((found["prior_kl"].item(), self._state(step).mean))
                if self.trail[-1][0] > FARTHEST_KL:
                    break
        return "none", step

    def _polish(self, start: np.ndarray) -> np.ndarray:
        """Slides along the threshold to the least KL, in whitened coordinates."""
        basis, size = self.basis, self.basis.shape[1]

        def divergence(u: np.ndarray) -> tuple[float, np.ndarray]:
            around = u + _DIFFERENCE * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])
            kl = self.problem.prior.kl(self._points(start + around @ basis.T))
            if not np.isfinite(kl).all():
                return 1e3, np.zeros(size)
            return kl[0], (kl[1 : size + 1] - kl[size + 1 :]) / (2 * _DIFFERENCE)

        def state(u: np.ndarray) -> _State:
            step = start + basis @ u
            is_valid = self.evaluator.valid(self._points(step[None]))[0]
            return self._state(step) if is_valid else _State(np.nan, 1e3, np.zeros(len(step)))

        reached = {
            "type": "eq",
            "fun": lambda u: state(u).gap,
            "jac": lambda u: state(u).slope @ basis,
        }
        # Smoothing makes reweighted means slightly rough, so they are not polished as far.
        options = {"ftol": 1e-5 if self.evaluator.pool else 1e-11, "maxiter": 60}
        found = scipy.optimize.minimize(
            divergence,
            np.zeros(size),
            jac=True,
            method="SLSQP",
            constraints=reached,
            options=options,
        )
        return start + basis @ found.x

    def _refit(self, step: np.ndarray) -> bool:
        pool, points = self.evaluator.pool, self._points(step[None])
        if pool is None or pool.attempts >= self.evaluator.max_refits:
            return False
        self._states.clear()
        return bool(self.evaluator.valid(points)[0]) and pool.refit(take(points, 0))

    def _points(self, steps: np.ndarray) -> Values:
        return shifted_points(self.problem, steps, self.evaluator.base)

    def _gap(self, mean: float) -> float:
        """On the probit scale for a probability, where it is nearly linear."""
        side = np.sign(self.base_mean - self.threshold)
        if self.is_probability:
            return side * (ndtri(np.clip(mean, 1e-15, 1 - 1e-15)) - ndtri(self.threshold))
        return side * (mean - self.threshold) / self.base_sd

    def _state(self, step: np.ndarray) -> _State:
        if step.tobytes() not in self._states:
            with np.errstate(all="ignore"):
                found = self.evaluator.posterior.slope(take(self._points(step[None]), 0))
            mean = float(found.mean[0])
            rate = 1 / self.base_sd
            if self.is_probability:
                rate = np.sqrt(2 * np.pi) * np.exp(ndtri(np.clip(mean, 1e-15, 1 - 1e-15)) ** 2 / 2)
            slope = np.sign(self.base_mean - self.threshold) * rate * found.gradient[0]
            gap = np.nan_to_num(self._gap(mean), nan=1e3)
            self._states[step.tobytes()] = _State(mean, gap, np.nan_to_num(slope))
        return self._states[step.tobytes()]
