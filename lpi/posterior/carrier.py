"""Make draws at points that reweighting cannot reach, within a budget of runs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial

import jax
import numpy as np

from lpi.arrays import PRNGKey, Values
from lpi.draws import Draws, split_chains
from lpi.errors import InputError, listing
from lpi.notes import Doubt, Doubted
from lpi.numerics.summaries import Table
from lpi.posterior.anchors import Anchor, Reweighter
from lpi.posterior.interface import CARRIED, REFITTED
from lpi.problem.change import SWITCH
from lpi.runtime.batching import take
from lpi.runtime.threads import in_threads
from lpi.sampling import bridge
from lpi.sampling.diagnostics import unmixed
from lpi.sampling.hmc import carry
from lpi.sampling.metric import fit_bend
from lpi.sampling.modes import carry_to_modes, separate_modes
from lpi.sampling.sample import Sample
from lpi.sampling.target import State, Target

# The automatic budget, and what one run takes from it.
_BUDGET, _CHEAP_RUN, _COSTLY_RUN, _NUTS_RUN = 256, 1, 4, 8
_STARTS = 256
_MOST_DIVERGENT = 0.02
_SAMPLER_ERRORS = (AssertionError, ImportError, RuntimeError, TypeError, ValueError)
# Positions shaped (chain, mode, draw, coordinate), and log weights shaped (chain, mode).
Carried = tuple[np.ndarray, np.ndarray]


class Carrier:
    """`most` caps the runs; None leaves that to the automatic budget."""

    def __init__(
        self,
        reweighter: Reweighter,
        fitted: Anchor,
        table_of: Callable[[Draws], Table],
        most: int | None,
        key: PRNGKey,
    ) -> None:
        self.sample: Sample = reweighter.sample
        if most and self.sample.refit is None:
            raise InputError(
                "max_refits needs a NumPyro model with its data: a prior and draws alone cannot "
                "be refitted. Leave max_refits out, or pass the model and its arguments."
            )
        self.reweighter, self.fitted, self.table_of, self.most = reweighter, fitted, table_of, most
        is_typed = isinstance(key, jax.Array) and jax.dtypes.issubdtype(
            key.dtype, jax.dtypes.prng_key
        )
        self._seed = np.asarray(jax.random.key_data(key) if is_typed else key).tolist()
        self.modes: list[np.ndarray] = []  # peaks that the fit's draws do not reach
        self.doubts: list[Doubt] = []
        self.runs: Counter[str] = Counter()
        self._attempts = self._charged = self._spent = self._surveys = 0
        self._can_refit = True

    @cached_property
    def target(self) -> Target | None:
        return self.sample.target() if self.sample.target else None

    @property
    def runs_left(self) -> int:
        if self.sample.refit is None:
            return 0
        if self.most is not None:
            return self.most - self._charged
        return max(_BUDGET - self._spent, 0) // self._price

    @property
    def _price(self) -> int:
        if self.target is None:
            return _NUTS_RUN
        return _COSTLY_RUN if self.target.is_costly else _CHEAP_RUN

    @property
    def has_long_tails(self) -> bool:
        if self.target is None:
            return False
        z = self._starts(self.fitted.point)
        return bool(fit_bend(z, np.zeros(z.shape[1], bool)).is_bent.any())

    def look_for_modes(self, points: Sequence[Values]) -> None:
        if self.target is None or self.modes:
            return
        points = [self.fitted.point, *points]
        homes = [self._starts(point) for point in points]
        self._surveys += 1
        with np.errstate(all="ignore"):
            self.modes = separate_modes(self.target, homes, points, self._rng(0, self._surveys))

    def anchors_at(
        self, points: Sequence[Values], is_free: bool = False
    ) -> Iterator[Anchor | None]:
        """None where a run fails. The runs share the cores, and do not depend on their number."""
        numbered = list(enumerate(points, self._attempts + 1))
        self._attempts += len(points)
        self._charged += len(points) * (not is_free)
        self._spent += len(points) * self._price
        starts = [self._starts_if_carried(point) for point in points]

        def run(index: int) -> Carried | None:
            (number, point), start = numbered[index], starts[index]
            with np.errstate(all="ignore"):
                return None if start is None else self._carry(start, point, self._rng(1, number))

        threads = self.target.threads if self.target else 1
        carried = in_threads(run, range(len(points)), threads)
        for (number, point), found in zip(numbered, carried, strict=True):
            anchor = self._refit(point, number) if found is None else self._anchor(found, point)
            if anchor is not None:
                self.runs[anchor.route] += 1
            yield anchor

    def _rng(self, purpose: int, number: int) -> np.random.Generator:
        return np.random.default_rng([*self._seed, purpose, number])

    def _starts(self, point: Values) -> np.ndarray:
        """Some of the fit's draws, in the coordinates of this point."""
        assert self.target is not None
        if self.sample.edges is None:
            return self._fitted_starts
        z = self.target.unconstrain(self._some_draws, point)
        # A narrowed bound can leave a draw outside.
        return np.where(np.isfinite(z), z, np.random.default_rng(0).uniform(-2, 2, z.shape))

    @cached_property
    def _some_draws(self) -> dict[str, np.ndarray]:
        draws = self.fitted.draws
        return take(draws.flat, np.linspace(0, draws.count - 1, _STARTS).astype(int))

    @cached_property
    def _fitted_starts(self) -> np.ndarray:
        assert self.target is not None
        z = self.target.unconstrain(self._some_draws, {})
        return np.nan_to_num(z, nan=0.0, posinf=15.0, neginf=-15.0)

    def _starts_if_carried(self, point: Values) -> np.ndarray | None:
        if self.target is None:
            return None
        moves = self.reweighter.moves_of_edges(take(point, None), self.fitted)
        is_confined = (moves > 0).any() and not self.sample.target_follows_edges
        return None if is_confined else self._starts(point)

    def _carry(self, start: np.ndarray, point: Values, rng: np.random.Generator) -> Carried | None:
        assert self.target is not None
        home: State = self.target.at(start, point)
        home = take(home, home.is_finite)
        if len(home.z) < _STARTS // 16:
            return None
        if self.modes:
            return carry_to_modes(self.target, home, self.modes, point, rng)
        z = carry(self.target, home, point, rng)
        return None if z is None else (z[:, None], np.zeros((len(z), 1)))

    def _anchor(self, carried: Carried, point: Values) -> Anchor:
        assert self.target is not None
        z, log_weights = carried
        chains, modes, length, size = z.shape
        values = split_chains(self.target.constrain(z.reshape(-1, size), point), (chains, -1))
        draws = Draws(values, np.repeat(log_weights, length, axis=1) if modes > 1 else None)
        log_mass = cache(partial(self._warped_mass, z[:, 0], point, log_weights))
        return Anchor(draws, point, CARRIED, partial(self.table_of, draws), log_mass, modes)

    def _warped_mass(
        self, z: np.ndarray, point: Values, log_weights: np.ndarray
    ) -> tuple[float, float]:
        assert self.target is not None
        with np.errstate(all="ignore"):
            found = bridge.log_mass_ratio(self.target, self._fitted_side, bridge.Side(z, point))
        totals = np.logaddexp.reduce(log_weights, axis=1)  # over the modes, for each chain
        level = np.logaddexp.reduce(totals) - np.log(len(totals))
        spread = np.exp(totals - level).std(ddof=1) / np.sqrt(len(totals))
        return found.value + level, float(np.hypot(found.error, spread))

    @cached_property
    def _fitted_side(self) -> bridge.Side:
        assert self.target is not None
        draws = self.fitted.draws
        chains, length = draws.shape
        thinned = take(draws.values, np.s_[:, :: max(1, draws.count // 2048)])
        z = self.target.unconstrain(Draws(thinned).flat, {})
        return bridge.Side(z.reshape(chains, -1, z.shape[1]), {})

    def _refit(self, point: Values, number: int) -> Anchor | None:
        """NUTS finds no second mode, so it is not tried where one is known."""
        assert self.sample.refit is not None
        if self.target is not None and self.most is None:
            self._spent += _NUTS_RUN
        is_tried = not self.modes and (self.most is not None or self._spent <= _BUDGET)
        key = self._rng(2, number).integers(2**32, size=2, dtype=np.uint32)
        try:
            draws = self.sample.refit(point, key) if is_tried and self._can_refit else None
        except InputError:
            raise
        except _SAMPLER_ERRORS as error:  # the changes that have an answer should still be given
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            self.doubts.append(Doubt(Doubted.FAILED_RUN, f"NUTS cannot refit this model: {cause}."))
            self._can_refit = False
        if not self._can_refit:
            return None
        if draws is None or not self._is_sound(draws):
            base = self.fitted.point
            changed = [f"{n}={v}" for n, v in point.items() if np.any(v != base[n])]
            where = listing(changed or ["the base"]).replace(f"{SWITCH}=1.0", "a changed model")
            text = f"Sampling at {where} did not converge, so it was not used."
            self.doubts.append(Doubt(Doubted.FAILED_RUN, text))
            return None
        doubt = Doubt(Doubted.DIVERGENCES, "Some refits had divergences. Raise target_accept_prob.")
        if draws.divergences and doubt not in self.doubts:
            self.doubts.append(doubt)
        anchor = Anchor(draws, point, REFITTED, partial(self.table_of, draws))
        anchor.log_mass = cache(partial(self._bridged_mass, anchor))
        return anchor

    def _is_sound(self, draws: Draws) -> bool:
        fitted = self.fitted.draws
        is_finite = all(np.isfinite(draws.values[name]).all() for name in self.sample.needed)
        tolerated = _MOST_DIVERGENT + 2 * (fitted.divergences or 0) / fitted.count
        mixes_worse = set(unmixed(draws.values)) - set(unmixed(fitted.values))
        return is_finite and not mixes_worse and (draws.divergences or 0) <= tolerated * draws.count

    def _bridged_mass(self, anchor: Anchor) -> tuple[float, float]:
        if not self.sample.can_be_reweighted:
            return np.nan, np.nan
        at = self.reweighter.at
        with np.errstate(invalid="ignore"):
            ratios = [at(anchor.point, own) - at({}, own) for own in (self.fitted, anchor)]
        found = bridge.bennett(*ratios)
        return found.value, found.error
