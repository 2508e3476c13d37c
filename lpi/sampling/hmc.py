"""Carry draws to another distribution, by many short chains of Hamiltonian Monte Carlo.

The chains start at the old draws and share one step size and metric, which so many rows settle in a
few moves. Then those are frozen, and the chains are independent: their spread gives honest errors.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from lpi.arrays import Points, Values
from lpi.runtime.batching import take
from lpi.runtime.precision import float64
from lpi.sampling.metric import Bend, Metric, fit_bend, fit_metric, no_bend
from lpi.sampling.target import State, Target

Region = Callable[[np.ndarray], np.ndarray]  # which rows lie inside

_ACCEPTANCE = 0.9
_DIVERGENT = 1000  # an error in energy, as in Stan
_MOST_STEPS = 256
# A chain with this many effective draws behind it keeps about exp(-5) of its start.
_FORGOTTEN = 2.5
# Effective draws: Vehtari et al.'s least for an interval, and the least for an error of 0.07 sd.
_ENOUGH, _FEWEST = 400, 200


class Budget(NamedTuple):
    kept: int  # draws from each chain
    steps: int  # leapfrog steps


def budget_of(target: Target) -> Budget:
    return Budget(32, 12_000) if target.is_costly else Budget(64, 60_000)


class Chains:
    """`sample` holds rows to fit the first metric to. Each row of `start` becomes a chain."""

    def __init__(
        self,
        target: Target,
        sample: State,
        start: State,
        points: Points,
        rng: np.random.Generator,
        region: Region | None = None,
    ) -> None:
        self.target, self.state, self.rng, self.region = target, start, rng, region
        self.points = points
        self.step, self.patience, self.steps_taken = target.size**-0.25, 1.0, 0
        self.bend = no_bend(target.size)
        self.refit(sample)

    def refit(self, sample: State) -> None:
        self.bend = fit_bend(sample.z, self.bend.is_bent)
        u, gradient, _ = self.bend.inward(sample.z, sample.gradient)
        self.metric = fit_metric(u, gradient)
        # A quarter turn in the widest direction leaves a Normal's draws independent.
        widest = self.metric.whiten(u - u.mean(axis=0)).std(axis=0)
        least = 1 if self.region is None else 0.2  # a region can be narrower than the density
        self.duration = np.pi / 2 * np.clip(np.quantile(widest, 0.99), least, 4)
        self._placed: tuple[Metric, Bend] = jax.device_put((self.metric, self.bend))

    def move(self) -> float:
        """One move of every chain. Says by how much the step should grow, on the log scale."""
        rng, old, rows = self.rng, self.state, len(self.state.z)
        duration = self.duration * self.patience * rng.uniform(0.6, 1.4)
        count = int(np.clip(np.ceil(duration / self.step), 1, _MOST_STEPS))
        step = min(self.step, duration / count) * rng.uniform(0.7, 1.2, rows)
        step[rng.random(rows) < 0.05] /= 5  # so that no chain stays caught in a narrow place
        self.steps_taken += count

        noise = rng.standard_normal(old.z.shape)
        u, force, log_jacobian = self.bend.inward(old.z, old.gradient)
        before = old.log_density + log_jacobian - np.einsum("rc,rc->r", noise, noise) / 2
        momentum = self.metric.momentum(noise) + step[:, None] / 2 * force
        floor = before - log_jacobian - _DIVERGENT
        new, momentum = self.target.leap(
            u, momentum, step, floor, count, *self._placed, self.points
        )
        _, force, log_jacobian = self.bend.inward(new.z, new.gradient)
        momentum = momentum - step[:, None] / 2 * force
        kinetic = np.einsum("rc,rc->r", momentum, self.metric.velocity(momentum)) / 2
        gain = new.log_density + log_jacobian - kinetic - before
        gain = np.where(np.isfinite(gain) & (new.log_density > floor), gain, -np.inf)

        accepted = np.log(rng.random(rows)) < gain
        if self.region is not None:
            accepted &= self.region(new.z)
        self.state = State(
            np.where(accepted[:, None], new.z, old.z),
            np.where(accepted, new.log_density, old.log_density),
            np.where(accepted[:, None], new.gradient, old.gradient),
        )
        # Crossing the edge of the support is no fault of the step.
        at_edge = np.isneginf(new.log_density) & (kinetic < _DIVERGENT + self.target.size)
        judged = gain if at_edge.all() else gain[~at_edge]
        acceptance, divergent = np.exp(np.minimum(judged, 0)).mean(), np.mean(judged < -_DIVERGENT)
        return max(2 * (acceptance - _ACCEPTANCE) - 10 * divergent, -1.0)

    def run(self, length: int, thinning: int = 1, adapt: bool = False) -> State:
        """Arrays shaped (chain, draw, ...)."""
        kept = []
        for index in range(length * thinning):
            change = self.move()
            if adapt:
                self.step = float(np.clip(self.step * np.exp(change / (1 + index / 8)), 1e-8, 2))
            if (index + 1) % thinning == 0:
                kept.append(self.state)
        return State(*(np.stack(part, axis=1) for part in zip(*kept, strict=True)))


def carry(
    target: Target,
    sample: State,
    point: Values,
    rng: np.random.Generator,
    region: Region | None = None,
) -> np.ndarray | None:
    """Draws at `point`, shaped (chain, draw, coordinate); None if the budget is not enough."""
    budget = budget_of(target)
    start = take(sample, np.linspace(0, len(sample.z) - 1, target.rows).astype(int))
    with float64(), np.errstate(all="ignore"):
        chains = Chains(target, sample, start, jax.device_put(target.repeated(point)), rng, region)
        if not _warm_up(chains, budget):
            return None
        kept, thinning = chains.run(budget.kept), 1
        while (size := _effective_per_chain(_features(chains, kept)) * target.rows) < _ENOUGH:
            if chains.steps_taken > budget.steps / 2:
                return kept.z if size >= _FEWEST else None
            thinning *= 2
            later = chains.run(budget.kept // 2, thinning)
            pairs = zip(kept, later, strict=True)
            kept = State(*(np.concatenate([old[:, 1::2], new], axis=1) for old, new in pairs))
    return kept.z


def _warm_up(chains: Chains, budget: Budget) -> bool:
    """Longer and longer windows, until in one the chains forget their start and do not drift."""
    window, moves = chains.run(4, adapt=True), 12
    while chains.steps_taken < budget.steps / 2:
        _restart_stuck(chains, window)
        length = window.z.shape[1]
        chains.refit(State(*(x[:, length // 3 :].reshape(-1, *x.shape[2:]) for x in window)))
        thinning = max(1, moves // 24)
        window = chains.run(moves // thinning, thinning, adapt=True)
        features = _features(chains, window)
        has_forgotten = _effective_per_chain(features) >= _FORGOTTEN
        if has_forgotten and not _drifts(features):
            return True
        if not has_forgotten:
            chains.patience, moves = min(1.5 * chains.patience, 6), 2 * moves
    return False


def _restart_stuck(chains: Chains, window: State) -> None:
    is_stuck = np.all(window.z[:, 0] == window.z[:, -1], axis=1)
    if is_stuck.any() and not is_stuck.all():
        source = np.arange(len(is_stuck))
        source[is_stuck] = chains.rng.choice(source[~is_stuck], is_stuck.sum())
        chains.state = take(chains.state, source)


def _features(chains: Chains, window: State) -> np.ndarray:
    """The log density, and each coordinate's place and distance from its centre; standardised."""
    flat = (x.reshape(-1, x.shape[-1]) for x in (window.z, window.gradient))
    u = chains.bend.inward(*flat)[0].reshape(window.z.shape)
    u = (u - u.mean(axis=(0, 1))).astype(np.float32)
    level = (window.log_density - window.log_density.mean())[..., None].astype(np.float32)
    features = np.concatenate([level, u, np.abs(u)], axis=-1)
    features -= features.mean(axis=(0, 1))
    features /= np.maximum(features.std(axis=(0, 1)), 1e-30)
    return features


def _effective_per_chain(features: np.ndarray) -> float:
    """Of the slowest feature: its variance over that of the chains' means."""
    chains, _, count = features.shape
    # The largest of many such estimates is too large by about this factor, by chance alone.
    chance = 1 + np.sqrt(2 * np.log(count) / chains)
    return float(chance / features.mean(axis=1).var(axis=0, ddof=1).max())


def _drifts(features: np.ndarray) -> bool:
    half = features.shape[1] // 2
    moved = features[:, half:].mean(axis=1) - features[:, :half].mean(axis=1)
    errors = moved.std(axis=0, ddof=1) / np.sqrt(len(moved))
    return bool(np.any(np.abs(moved.mean(axis=0)) > np.maximum(5 * errors, 0.2)))
