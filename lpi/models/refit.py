"""Run the unedited model again under other hyperparameters, compiled once."""

from collections.abc import Callable
from functools import cached_property

from lpi.arrays import PRNGKey, Values
from lpi.draws import Draws
from lpi.models.fit import Fit
from lpi.models.idle_entries import held_still
from lpi.models.missing_latents import deterministic_values, draw_enumerated
from lpi.models.model import Model
from lpi.models.program import Program
from lpi.sampling.nuts import Job, Nuts, Plan

# Each chain starts inside the old posterior, so a short warm-up serves.
_CHAINS, _WARMUP, _LENGTH = 4, 400, 1024


class Refitter:
    """NUTS with the fit's settings, and Gibbs steps for discrete latents that the fit sampled.

    `model_at` gives the model at a point. The chains start at the fit's draws, so that a mixture
    keeps its labels.
    """

    def __init__(
        self,
        fit: Fit,
        program: Program,
        draws: Draws,
        model_at: Callable[[Values], Model],
    ) -> None:
        self.fit, self.program, self.draws = fit, program, draws
        self.model_at = model_at

    @cached_property
    def _nuts(self) -> Nuts:
        self.program.require_unchanged()
        plan = Plan(_CHAINS, _WARMUP, _LENGTH, self.fit.settings, self.fit.model.x64, validate=True)
        return Nuts(lambda point, start: Job(start, self.model_at(point)), plan)

    def __call__(self, point: Values, key: PRNGKey) -> Draws:
        program, latents = self.program, self.program.as_sampled.latents
        stride = self.draws.count // _CHAINS
        starts = {
            name: self.draws.flat[name][stride - 1 :: stride][:_CHAINS].astype(latent.dtype)
            for name, latent in latents.items()
            if name in self.fit.draws.values
        }
        found = self._nuts(point, key, starts)
        values = held_still(program, found.values)
        if lacking := [n for n in program.latents if n in self.draws.values and n not in values]:
            values |= draw_enumerated(self.model_at(point), latents, values, lacking)
        values |= deterministic_values(program, values, set(self.draws.values) - set(values))
        # A `reparam` handler's own latents mean something else under the new prior.
        kept = [name for name in values if name in program.sites]
        return Draws({name: values[name] for name in kept}, divergences=found.divergences)
