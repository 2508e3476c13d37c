"""The draws of `Problem(draws=)`, read and checked as those of `from_draws` are."""

from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist

from lpi.families.family import Family
from lpi.families.sample import of_given_draws
from lpi.models.draw_checks import check_posterior, check_shapes
from lpi.models.foreign_draws import read_draws
from lpi.models.selection import Selection
from lpi.sampling.diagnostics import in_dependent_order
from lpi.sampling.sample import Sample


def sample_of(source: object, family: Family, is_posterior: bool) -> Sample:
    """`family` is the posterior's density where the likelihood is known, and else the prior."""
    example = family.naming.named(family.example())
    if isinstance(source, np.ndarray | jax.Array):
        source = {"theta": source}
    # Only the names and shapes of these matter to the reader.
    stand_ins = {name: dist.Normal().expand(value.shape) for name, value in example.items()}
    fit, _ = read_draws(source, stand_ins, (), {}, Selection.of(None, None, False))
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in example.items()}
    check_shapes(fit.draws.values, shapes)
    continuous = [name for name, value in example.items() if value.dtype.kind == "f"]
    draws = in_dependent_order(fit.draws, continuous)
    sample = of_given_draws(family, draws, is_posterior and len(continuous) == len(example))
    target = sample.target() if sample.target else None
    if target is None:
        return sample
    doubts = check_posterior(fit, target, draws, sample.doubts)
    return replace(sample, doubts=[*sample.doubts, *doubts])
