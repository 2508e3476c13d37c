"""Supply the latents that a set of draws lacks, where the model itself can."""

from collections.abc import Collection

import jax
from numpyro import handlers
from numpyro.infer import Predictive

from lpi.arrays import DrawArrays
from lpi.draws import Draws, merge_chains, split_chains
from lpi.models.model import Model
from lpi.models.program import Key, Program, Shapes
from lpi.runtime import patches
from lpi.runtime.batching import Mapped
from lpi.runtime.precision import precision


def undo_reparam(program: Program, draws: DrawArrays) -> DrawArrays:
    """Centred values, computed from the auxiliary latents that a `reparam` handler made."""
    missing = [name for name in program.latents if name not in draws]
    if not missing or not program.has_reparam:
        return {}
    return deterministic_values(program.as_sampled, draws, missing)


def deterministic_values(program: Program, draws: DrawArrays, names: Collection[str]) -> DrawArrays:
    """Those of the named deterministic sites that vary, and that these draws determine."""
    sites = [site for site in program.sites.values() if site.kind == "deterministic"]
    keys: list[Key] = [(site.name, "value") for site in sites if site.name in names]
    keys = [key for key in keys if (inputs := program.needs([key])) and set(inputs) <= set(draws)]
    if not keys:
        return {}
    needed = {name: draws[name] for name in program.needs(keys)}
    values = Mapped(lambda one: program.evaluate(keys, one))(merge_chains(needed))
    return split_chains(
        dict(zip((name for name, _ in keys), values, strict=True)), Draws(draws).shape
    )


def draw_enumerated(
    model: Model, latents: Shapes, draws: DrawArrays, missing: Collection[str]
) -> DrawArrays:
    """Discrete latents that the sampler summed out, drawn given each draw of the rest.

    Empty where NumPyro cannot do that, as inside `scan`.
    """
    given = merge_chains({name: draws[name] for name in latents if name in draws})
    function = handlers.block(model.function, hide_fn=lambda site: site["type"] == "deterministic")
    with precision(model.x64, validate=True), patches.one_at_a_time:
        try:
            predictive = Predictive(
                function, given, infer_discrete=True, return_sites=list(missing)
            )
            found = jax.device_get(predictive(jax.random.key(0), *model.args, **model.kwargs))
        except (AssertionError, ImportError, KeyError, NotImplementedError, ValueError):
            return {}
    shaped = {name: value.reshape(-1, *latents[name].shape) for name, value in found.items()}
    return split_chains(shaped, Draws(draws).shape)
