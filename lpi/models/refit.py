"""Run the unedited model again under other hyperparameters, compiled once."""

import re
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from numpyro.primitives import Messenger

from lpi.arrays import PRNGKey, Values
from lpi.distributions.recipe import describe
from lpi.draws import Draws
from lpi.models.discovery import Discovery
from lpi.models.fit import Fit
from lpi.models.missing_latents import deterministic_values, draw_enumerated
from lpi.models.model import Model
from lpi.models.sites import Site
from lpi.runtime import patches
from lpi.sampling.nuts import Job, Nuts, Plan

# Each chain starts inside the old posterior, so a short warm-up serves.
_CHAINS, _WARMUP, _LENGTH = 4, 400, 1024


class _Override(Messenger):
    """Puts other constants into the priors of some sites."""

    def __init__(self, sites: Sequence[Site], point: Values, bounds: Collection[str]) -> None:
        super().__init__()
        self.sites = {site.name: site for site in sites if set(site.bindings) & set(point)}
        self.point, self.bounds = point, bounds

    def process_message(self, message: patches.Message) -> None:
        if message["type"] != "sample" or message["name"] not in self.sites:
            return
        if message.get("overridden"):
            return
        recipe, values = describe(message["fn"])
        for name, binding in self.sites[message["name"]].bindings.items():
            if name in self.point:
                if name in self.bounds and message.get("_control_flow_done"):
                    raise NotImplementedError(f"{name} is a bound inside scan or cond")
                index = binding.argument.index
                values[index] = binding.fill(values[index], self.point[name])
        message["fn"], message["overridden"] = recipe.build(values), True

    def before_reparam(self, latents: Collection[str]) -> AbstractContextManager[None]:
        """A `reparam` handler must see the new prior. If its site is in doubt, it stands down."""

        def process(handler: Messenger, message: patches.Message) -> None:
            # An outer `scope` has yet to add its prefix.
            name = str(message.get("name"))
            meant = [full for full in latents if re.fullmatch(rf"(.*\W)?{re.escape(name)}", full)]
            if message["type"] == "sample" and any(full in self.sites for full in meant):
                if meant != [name] or "_scan_current_index" in message["infer"]:
                    return
                self.process_message(message)
            handler.process_message(message)

        return patches.inside(reparam=process)


class Refitter:
    """NUTS with the fit's settings, and Gibbs steps for discrete latents that the fit sampled."""

    def __init__(self, fit: Fit, found: Discovery, draws: Draws) -> None:
        self.fit, self.found, self.program, self.draws = fit, found, found.program, draws

    @cached_property
    def _nuts(self) -> Nuts:
        self.program.require_unchanged()
        plan = Plan(_CHAINS, _WARMUP, _LENGTH, self.fit.settings, self.fit.model.x64, validate=True)
        return Nuts(lambda point, start: Job(start, self._model_at(point)), plan)

    def __call__(self, point: Values, key: PRNGKey) -> Draws:
        program, latents = self.program, self.program.as_sampled.latents
        # A moved bound may leave a site's old value outside its support.
        moved = {bound.site for name, bound in self.found.bounds.items() if name in point}
        sampled = [name for name in latents if name in self.fit.draws.values]
        stride = self.draws.count // _CHAINS
        starts = {
            name: self.draws.flat[name][stride - 1 :: stride][:_CHAINS].astype(latents[name].dtype)
            for name in sampled
            if name not in moved
        }
        found = self._nuts(point, key, starts)
        values = dict(found.values)
        if lacking := [n for n in program.latents if n in self.draws.values and n not in values]:
            values |= draw_enumerated(self._model_at(point), latents, values, lacking)
        values |= deterministic_values(program, values, set(self.draws.values) - set(values))
        # A `reparam` handler's own latents mean something else under the new prior.
        kept = [name for name in values if name in program.sites]
        return Draws({name: values[name] for name in kept}, divergences=found.divergences)

    def _model_at(self, point: Values) -> Model:
        arguments = {name: value for name, value in point.items() if name in self.program.arguments}
        model = self.fit.model.with_arguments(arguments)

        def function() -> Any:
            override = _Override(self.found.varying, point, self.found.bounds)
            with override, override.before_reparam(self.program.latents):
                return model()

        return Model(function, x64=model.x64)
