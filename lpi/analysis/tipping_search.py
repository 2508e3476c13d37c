"""Search for the nearest prior, in KL, at which a posterior mean reaches a threshold.

One start follows the steepest descent from the base. Others are the ends of rays in many
directions, which find a threshold that lies round a corner. Each start that passes the threshold
then slides along it to the least KL.

A place is a vector in coordinates that are free of units and in which, at the base, the prior's
information is the identity.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import ndtri

from lpi.analysis.coordinates import FreeCoordinates, lengths_to_kl
from lpi.analysis.evaluate import Evaluator
from lpi.analysis.tipping import TippingPoint
from lpi.arrays import Points, Values
from lpi.errors import InputError
from lpi.families.hyperparameters import plain
from lpi.numerics.eigen import dense
from lpi.numerics.quantiles import Z95
from lpi.numerics.summaries import MOMENTS
from lpi.posterior.interface import Slope
from lpi.posterior.local import metric_of
from lpi.runtime.batching import take

FARTHEST_KL = 8.0
_SHELLS = (0.125, 0.5, 2.0, FARTHEST_KL)
_STRIDE = 0.25
_MOST_STRIDES = 60
_MOST_AXES = 4
_MOST_SLIDES = 8
_DIFFERENCE = 1e-4
Slopes = Callable[[Values], Slope]


class _Stop(NamedTuple):
    place: np.ndarray
    kl: float
    mean: float


class _Tip(NamedTuple):
    stop: _Stop
    mcse: float
    slopes: Slopes


class Search:
    def __init__(self, evaluator: Evaluator, threshold: float) -> None:
        self.evaluator, self.problem, self.threshold = evaluator, evaluator.problem, threshold
        self.posterior, metric = evaluator.posterior, metric_of(self.problem)
        if len(self.posterior.labels) != 1:
            raise InputError("The quantity must be one number for each draw.")
        self.free = FreeCoordinates(self.problem)
        self.basis = metric.basis / self.free.rates(np.zeros(metric.layout.size))[:, None]
        self.origin = np.zeros(self.basis.shape[1])
        base = evaluator.evaluate(self._points(self.origin[None]), MOMENTS)
        self.base_mean, self.base_sd = (base[name].item() for name in MOMENTS)
        self.is_probability = bool(self.posterior.is_indicator[0])
        if not np.isfinite(self.base_sd):
            raise InputError("The quantity has no finite posterior mean and sd. Use an indicator.")
        if self.is_probability and not 0 < threshold < 1:
            raise InputError("The quantity is an indicator, so the threshold must lie in (0, 1).")
        if abs(self.base_mean - threshold) <= 1e-12 * self.base_sd:
            raise InputError(f"The posterior mean is already at the threshold, {threshold:g}.")
        self.side = np.sign(self.base_mean - threshold)
        self.stops = [_Stop(self.origin, 0.0, self.base_mean)]
        self.is_thorough = True  # while every place that was tried could be reached

    def run(self) -> TippingPoint:
        rays = self._rays()
        shells = [self._shell(rays, kl) for kl in _SHELLS]
        self.evaluator.survey(self._points(np.concatenate(shells[1:3])))
        tips = [self._slide(self._descend(self.origin))]
        if tips[0] is not None:  # does any ray pass the threshold sooner?
            starts = self._passing(self._shell(rays, 0.9 * tips[0].stop.kl))
        else:
            starts = next(filter(None, map(self._passing, shells)), [])
            if not starts:
                nearest = min(self.stops, key=lambda stop: self._gap(stop.mean))
                starts = [self._descend(nearest.place)] if nearest.kl else []
        tips += map(self._slide, starts)
        if found := [tip for tip in tips if tip is not None and tip.stop.kl <= 1.25 * FARTHEST_KL]:
            return self._found(min(found, key=lambda tip: tip.stop.kl))
        has_passed = any(
            self._gap(stop.mean) <= 0 and stop.kl <= FARTHEST_KL for stop in self.stops
        )
        status = "none" if self.is_thorough and not has_passed else "unreliable"
        return TippingPoint(
            status, self.threshold, self.base_mean, self.problem.hyper, self._trail()
        )

    def _rays(self) -> np.ndarray:
        """Along and between the few axes that matter most, both ways."""
        size = len(self.origin)
        slopes = self.posterior.slopes_near({})
        assert slopes is not None
        steepest = self._descent(self.origin, slopes({}))
        # A label moves alone along these.
        axes = np.linalg.pinv(self.basis).T
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        axes = axes[np.argsort(-np.abs(axes @ steepest), kind="stable")[:_MOST_AXES]]
        slants = (0.25, 1, 4) if size == 2 else (1,)
        pairs = itertools.product(itertools.combinations(axes, 2), slants, (-1, 1))
        rays = np.array([*axes, *(a + sign * slant * b for (a, b), slant, sign in pairs)])
        lengths = np.linalg.norm(rays, axis=1, keepdims=True)
        rays = (rays / np.maximum(lengths, 1e-300))[lengths[:, 0] > 1e-6]
        return np.vstack([rays, -rays])

    def _shell(self, rays: np.ndarray, kl: float) -> np.ndarray:
        def points_at(lengths: np.ndarray) -> Points:
            return self._points(rays * lengths[:, None])

        return rays * lengths_to_kl(self.problem, points_at, len(rays), kl, 0.1)[0][:, None]

    def _passing(self, places: np.ndarray) -> list[np.ndarray | None]:
        """The two that pass the threshold by most."""
        found = self.evaluator.evaluate(self._points(places), (*MOMENTS, "prior_kl"))
        means = np.where(found["reliable"], found["posterior_mean"][:, 0], np.nan)
        self.is_thorough &= bool(np.isfinite(means[found["valid"]]).all())
        stops = [_Stop(*row) for row in zip(places, found["prior_kl"], means, strict=True)]
        stops = sorted((s for s in stops if np.isfinite(s.mean)), key=lambda s: self._gap(s.mean))
        self.stops += stops
        return [stop.place for stop in stops[:2] if self._gap(stop.mean) <= 0]

    def _descend(self, place: np.ndarray) -> np.ndarray | None:
        """Short strides down the natural gradient, to a place past the threshold."""
        here, stride = self._slope_at(place), _STRIDE
        for _ in range(_MOST_STRIDES):
            white = self._whitening(place)
            if here is None or white is None:
                return None
            gap, descent = self._gap(here.mean[0]), self._descent(place, here) @ white
            steepness = np.linalg.norm(descent)
            if not steepness > 1e-9 or stride < _STRIDE / 16:
                return None
            ahead = place + white @ descent / steepness * min(stride, 1.05 * gap / steepness + 1e-3)
            kl = self.problem.prior.kl(self._points(ahead[None])).item()
            there = self._slope_at(ahead) if kl <= 1.25 * FARTHEST_KL else None
            if there is None or not self._gap(there.mean[0]) < gap:
                stride /= 2
                continue
            place, here, stride = ahead, there, min(1.5 * stride, 1.0)
            self.stops.append(_Stop(place, kl, here.mean[0]))
            if self._gap(here.mean[0]) <= 0:
                return place
            if kl > FARTHEST_KL:
                break
        return None

    def _slide(self, place: np.ndarray | None) -> _Tip | None:
        """Along the threshold to the least KL. Then again from there, until it settles."""
        best, place = None, None if place is None else self._approach(place)
        for _ in range(_MOST_SLIDES):
            if place is None or (slopes := self._slopes_near(place)) is None:
                break
            start, place = place, self._least_kl(place, slopes)
            reached = self._slopes_near(place)
            if reached is None:
                break
            slope = reached(self._point(place))
            error = float(np.linalg.norm([batch.mean[0] for batch in slope.deviations()]))
            if abs(slope.mean[0] - self.threshold) < 1e-6 * self.base_sd + error / 4:
                kl = self.problem.prior.kl(self._points(place[None])).item()
                has_settled = best is not None and kl > best.stop.kl * (1 - 1e-5)
                if not has_settled:
                    best = _Tip(_Stop(place, kl, float(slope.mean[0])), error, reached)
                if has_settled or np.array_equal(place, start):
                    break
        return best

    def _approach(self, beyond: np.ndarray) -> np.ndarray:
        """Back towards the threshold by halving. Far past it, a probability has no slope."""
        short = [stop.place for stop in self.stops if self._gap(stop.mean) > 0]
        before, place = min(short, key=lambda other: np.linalg.norm(other - beyond)), beyond
        for _ in range(_MOST_SLIDES):
            slope = self._slope_at(place)
            if slope is None or abs(gap := self._gap(slope.mean[0])) < 0.3:
                break
            before, beyond = (place, beyond) if gap > 0 else (before, place)
            place = (before + beyond) / 2
        return place

    def _least_kl(self, start: np.ndarray, slopes: Slopes) -> np.ndarray:
        white = self._whitening(start)
        if white is None:
            return start
        known: dict[bytes, tuple[float, np.ndarray]] = {}

        def gap(step: np.ndarray) -> tuple[float, np.ndarray]:
            if step.tobytes() not in known:
                place = start + white @ step
                known[step.tobytes()] = 1e3, np.zeros(len(step))
                if self.evaluator.valid(self._points(place[None]))[0]:
                    with np.errstate(all="ignore"):
                        slope = slopes(self._point(place))
                    if np.isfinite(slope.mean[0]):
                        rise = -self._descent(place, slope) @ white
                        known[step.tobytes()] = self._gap(slope.mean[0]), rise
            return known[step.tobytes()]

        def divergence(step: np.ndarray) -> tuple[float, np.ndarray]:
            kl, gradient = self._kl_and_gradient(start + white @ step)
            return (kl, gradient @ white) if np.isfinite(kl + gradient.sum()) else (1e3, 0 * step)

        # Weights hold only near their draws, so with them one slide goes a short way.
        reach = 1.5 if self.evaluator.sample else 10.0
        found = scipy.optimize.minimize(
            divergence,
            np.zeros(white.shape[1]),
            jac=True,
            method="SLSQP",
            bounds=[(-reach, reach)] * white.shape[1],
            constraints={"type": "eq", "fun": lambda x: gap(x)[0], "jac": lambda x: gap(x)[1]},
            options={"ftol": 1e-6 if self.evaluator.sample else 1e-11, "maxiter": 60},
        )
        return start + white @ found.x

    def _found(self, tip: _Tip) -> TippingPoint:
        place, kl, mean = tip.stop
        deviations, kl_error = self._errors(tip)
        reach = Z95 * np.linalg.norm(deviations @ self.basis.T, axis=0)
        free = self.basis @ place
        ends = self.evaluator.shifted(
            self.free.labelled(free + np.outer([-1, 1], reach)) - self.free.start
        )
        interval = {
            name: (both.min(axis=0)[()], both.max(axis=0)[()]) for name, both in ends.items()
        }
        self.stops = [s for s in self.stops if s.kl < kl and self._gap(s.mean) > 0] + [tip.stop]
        return TippingPoint(
            status="found",
            threshold=self.threshold,
            base_mean=self.base_mean,
            base_hyper=self.problem.hyper,
            trail=self._trail(),
            hyper=plain(self._point(place)),
            interval=interval,
            prior_kl=kl,
            prior_kl_mcse=kl_error,
            mean=mean,
            mcse=tip.mcse,
        )

    def _errors(self, tip: _Tip) -> tuple[np.ndarray, float]:
        """How far each batch of draws moves the tipping point, and the error of its KL.

        There, ∇KL = price × ∇mean and mean = threshold. Both are linearised in the batch's error.
        """
        place, size = tip.stop.place, len(tip.stop.place)
        slope = tip.slopes(self._point(place))
        batches = list(slope.deviations())
        if not tip.mcse or not batches:
            return np.zeros((1, size)), 0.0
        gradient, pull = self._in_places(place, slope.gradient[0]), self._kl_and_gradient(place)[1]
        price = pull @ gradient / (gradient @ gradient)

        def residual(other: np.ndarray) -> np.ndarray:
            rise = self._in_places(other, tip.slopes(self._point(other)).gradient[0])
            return self._kl_and_gradient(other)[1] - price * rise

        curvature = np.eye(size)
        if size <= 2 * _MOST_AXES:
            nearby = np.array([residual(place + 0.01 * unit) for unit in np.eye(size)])
            curvature = (nearby - residual(place)) / 0.01
        system = np.block([[curvature, -gradient[:, None]], [gradient, 0]])
        levels = np.array([batch.mean[0] for batch in batches])
        levels *= tip.mcse / max(np.linalg.norm(levels), 1e-300)
        tilts = np.array([price * self._in_places(place, batch.gradient[0]) for batch in batches])
        moves = np.linalg.lstsq(system, np.column_stack([tilts, -levels]).T)[0][:size].T
        return moves, float(abs(price) * tip.mcse)

    def _trail(self) -> np.ndarray:
        """By rising KL, each stop that comes nearer to the threshold than all before it."""
        trail, nearest = [], np.inf
        for stop in sorted(self.stops, key=lambda stop: stop.kl):
            if self._gap(stop.mean) < nearest:
                trail.append((stop.kl, stop.mean))
                nearest = self._gap(stop.mean)
        return np.array(trail)

    def _points(self, places: np.ndarray) -> Points:
        return self.evaluator.shifted(self.free.labelled(places @ self.basis.T) - self.free.start)

    def _point(self, place: np.ndarray) -> Values:
        return take(self._points(place[None]), 0)

    def _slopes_near(self, place: np.ndarray) -> Slopes | None:
        if not self.evaluator.valid(self._points(place[None]))[0]:
            return None
        slopes = self.posterior.slopes_near(self._point(place))
        self.is_thorough &= slopes is not None
        return slopes

    def _slope_at(self, place: np.ndarray) -> Slope | None:
        slopes = self._slopes_near(place)
        with np.errstate(all="ignore"):
            return slopes(self._point(place)) if slopes else None

    def _kl_and_gradient(self, place: np.ndarray) -> tuple[float, np.ndarray]:
        size = len(place)
        around = place + _DIFFERENCE * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])
        kl = self.problem.prior.kl(self._points(around))
        return kl[0], (kl[1 : size + 1] - kl[size + 1 :]) / (2 * _DIFFERENCE)

    def _whitening(self, place: np.ndarray) -> np.ndarray | None:
        """Steps of unit length in the prior's information at this place."""
        information = self.problem.prior.fisher_at(self._points(place[None]))[0]
        if not np.isfinite(information).all():
            return None
        return np.asarray(
            dense.whitening(self._in_places(place, self._in_places(place, information).T)).basis
        )

    def _in_places(self, place: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Derivatives in the labels, along the last axis, as derivatives in the place."""
        return gradient * self.free.rates(self.basis @ place) @ self.basis

    def _gap(self, mean: float) -> float:
        """Positive until the threshold is reached. A probability's is nearly linear as a probit."""
        if self.is_probability:
            return self.side * (_probit(mean) - _probit(self.threshold))
        return self.side * (mean - self.threshold) / self.base_sd

    def _descent(self, place: np.ndarray, slope: Slope) -> np.ndarray:
        """Minus the gradient of the gap."""
        if self.is_probability:
            rate = np.sqrt(2 * np.pi) * np.exp(_probit(slope.mean[0]) ** 2 / 2)
        else:
            rate = 1 / self.base_sd
        return np.nan_to_num(-self.side * rate * self._in_places(place, slope.gradient[0]))


def _probit(probability: float) -> float:
    return float(ndtri(np.clip(probability, 1e-15, 1 - 1e-15)))
