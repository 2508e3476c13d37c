"""Under `obs_mask`, NumPyro makes a latent entry for each datum, the observed ones too.

No density reads those, so a sampler wanders in them without limit. lpi holds them still.
"""

import numpy as np

from lpi.arrays import DrawArrays
from lpi.models.program import Program
from lpi.runtime.precision import precision

OBSERVED, UNOBSERVED = "_observed", "_unobserved"  # what NumPyro adds to the site's name


def idle_entries(program: Program) -> dict[str, np.ndarray]:
    """For each such site, a mask of its own shape."""
    found = {}
    for name, latent in program.latents.items():
        is_half = f"{name.removesuffix(UNOBSERVED)}{OBSERVED}" in program.sites
        key = name, "mask"
        if name.endswith(UNOBSERVED) and is_half and program.has(key) and not program.needs([key]):
            with precision(program.model.x64):
                mask = np.asarray(program.evaluate([key], {})[0], bool)
            mask = mask.reshape(mask.shape + (1,) * program.sites[name].event_dim)
            found[name] = ~np.broadcast_to(mask, latent.shape)
    return found


def held_still(program: Program, draws: DrawArrays) -> DrawArrays:
    """Each idle entry keeps its first value. The draws are shaped (chain, draw, ...)."""
    return draws | {
        name: np.where(is_idle, draws[name][:1, :1], draws[name])
        for name, is_idle in idle_entries(program).items()
        if name in draws
    }
