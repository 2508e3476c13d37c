"""Run the unedited model again under other hyperparameters, compiled once."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
from numpyro import handlers
from numpyro.primitives import Messenger

from lpi.arrays import Values
from lpi.distributions.recipe import describe
from lpi.errors import InputError
from lpi.families.sample import Draws, Refit
from lpi.models.fit import Fit, Model
from lpi.models.fitting import nuts_chain
from lpi.models.missing_latents import deterministic_values, draw_enumerated
from lpi.models.program import Program, reparam_replaced, survey, with_arguments
from lpi.models.sites import Site
from lpi.models.unchanged import check_unchanged
from lpi.problem import Bound
from lpi.sampling.nuts import Chains

_APPLY_REPARAM = handlers.reparam.process_message


class _Override(Messenger):
    """Puts other constants into the priors of some sites."""

    def __init__(self, sites: Sequence[Site], point: Values, bounds: Collection[str]) -> None:
        super().__init__()
        self.sites = {site.name: site for site in sites if set(site.bindings) & set(point)}
        self.point, self.bounds = point, bounds

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] != "sample" or message["name"] not in self.sites:
            return
        if message.get("overridden"):
            return
        recipe, values = describe(message["fn"])
        for name, binding in self.sites[message["name"]].bindings.items():
            if name in self.point:
                if name in self.bounds and message.get("_control_flow_done"):
                    raise InputError(f"A refit cannot move {name}, a bound inside scan or cond.")
                index = binding.argument.index
                values[index] = binding.fill(values[index], self.point[name])
        message["fn"], message["overridden"] = recipe.build(values), True

    def before_reparam(self, latents: Collection[str]) -> AbstractContextManager[Any]:
        """A `reparam` handler must see the new prior. If its site is in doubt, it stands down."""

        def process(handler: Any, message: dict[str, Any]) -> None:
            # An outer `scope` has yet to add its prefix.
            name = str(message.get("name"))
            meant = [full for full in latents if re.fullmatch(rf"(.*\W)?{re.escape(name)}", full)]
            if message["type"] == "sample" and any(full in self.sites for full in meant):
                if meant != [name] or "_scan_current_index" in message["infer"]:
                    return
                self.process_message(message)
            _APPLY_REPARAM(handler, message)

        return reparam_replaced(process)


class Refitter:
    """As many chains and draws as the fit had. Each chain starts where the fit's ended."""

    def __init__(
        self,
        fit: Fit,
        program: Program,
        sites: Sequence[Site],
        bounds: Mapping[str, Bound],
        draws: Draws,
    ) -> None:
        self.fit, self.program, self.sites, self.bounds = fit, program, sites, bounds
        self.draws = draws
        chains, self._count = next(iter(draws.values())).shape[:2]
        self._chains = Chains(self._chain, chains, fit.model.x64, validate=True)

    @cached_property
    def _latents(self) -> dict[str, jax.ShapeDtypeStruct]:
        latents = survey(self.fit.model, centred=False)
        return {name: shape for name, shape in latents.items() if name in self.fit.draws}

    def __call__(self, point: Values, key: Any) -> Refit:
        # A moved bound may leave a site's old value outside its support.
        moved = {bound.site for name, bound in self.bounds.items() if name in point}
        starts = {
            name: self.fit.draws[name][:, -1].astype(latent.dtype)
            for name, latent in self._latents.items()
            if name not in moved
        }
        draws, divergences = self._chains(point, key, starts)
        draws = dict(draws)
        if lacking := [
            name for name in self.draws if name in self.program.latents and name not in draws
        ]:
            draws |= draw_enumerated(self._model_at(point), draws, lacking)
        draws |= deterministic_values(self.program, draws, set(self.draws) - set(draws))
        return Refit(draws, int(divergences.sum()))

    def _chain(self, point: Values, key: Any, start: Values) -> Any:
        with jax.core.eval_context():
            check_unchanged(self.fit)  # the model is about to be read again
        return nuts_chain(self._model_at(point).function, self.fit, self._count, key, start)

    def _model_at(self, point: Values) -> Model:
        arguments = {name: value for name, value in point.items() if name in self.program.arguments}
        model = with_arguments(self.fit.model, arguments)

        def function() -> Any:
            override = _Override(self.sites, point, self.bounds)
            with override, override.before_reparam(self.program.latents):
                return model.function(*model.args, **model.kwargs)

        return replace(model, function=function, args=(), kwargs={})
