"""Supply the latents that a set of draws lacks, where the model itself can."""

from collections.abc import Collection

import jax
from numpyro import handlers
from numpyro.infer import Predictive

from lpi.families.sample import Draws, merge_chains
from lpi.models.fit import Model
from lpi.models.program import Key, Program, survey
from lpi.runtime.batching import Mapped
from lpi.runtime.precision import precision


def undo_reparam(model: Model, draws: Draws, missing: Collection[str]) -> Draws:
    """Centred values, computed from the auxiliary latents that a `reparam` handler made."""
    latents = survey(model, centred=False)
    if all(name in latents for name in missing):
        return {}
    return deterministic_values(Program(model, latents, centred=False), draws, missing)


def deterministic_values(program: Program, draws: Draws, names: Collection[str]) -> Draws:
    """Those of the named deterministic sites that vary, and that these draws determine."""
    sites = [site for site in program.sites.values() if site.kind == "deterministic"]
    keys: list[Key] = [(site.name, "value") for site in sites if site.name in names]
    keys = [key for key in keys if (inputs := program.needs([key])) and set(inputs) <= set(draws)]
    if not keys:
        return {}
    needed = {name: draws[name] for name in program.needs(keys)}
    values = Mapped(lambda one: program.evaluate(keys, one))(merge_chains(needed))
    return _by_chain(dict(zip((name for name, _ in keys), values, strict=True)), draws)


def draw_enumerated(model: Model, draws: Draws, missing: Collection[str]) -> Draws:
    """Discrete latents that the sampler summed out, drawn given each draw of the rest.

    Empty where NumPyro cannot do that, as inside `scan`.
    """
    latents = survey(model, centred=False)
    given = merge_chains({name: draws[name] for name in latents if name in draws})
    function = handlers.block(model.function, hide_fn=lambda site: site["type"] == "deterministic")
    with precision(model.x64, validate=True):
        try:
            predictive = Predictive(
                function, given, infer_discrete=True, return_sites=list(missing)
            )
            found = jax.device_get(predictive(jax.random.key(0), *model.args, **model.kwargs))
        except (AssertionError, ImportError, KeyError, NotImplementedError, ValueError):
            return {}
    shaped = {name: value.reshape(-1, *latents[name].shape) for name, value in found.items()}
    return _by_chain(shaped, draws)


def _by_chain(flat: Draws, like: Draws) -> Draws:
    leading = next(iter(like.values())).shape[:2]
    return {name: value.reshape(*leading, *value.shape[1:]) for name, value in flat.items()}
