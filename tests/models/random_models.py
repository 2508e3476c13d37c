"""A Hypothesis strategy for hierarchical priors, each known to NumPyro and, apart, to SciPy."""

from contextlib import nullcontext
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from hypothesis import strategies as st
from numpyro import handlers, plate, sample
from numpyro.distributions import transforms
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

from tests.common import generator


class Kind(NamedTuple):
    role: str  # "location", "scale" or "share"
    numpyro: object
    scipy: object
    constants: dict  # by name: the value in units of 1, and the power of the unit


def half(family):
    return lambda loc, scale, **more: dist.TruncatedDistribution(
        family(loc=loc, scale=scale, **more), low=0.0
    )


class HalfT:
    def __init__(self, df, loc, scale):
        self.whole = stats.t(df, loc, scale)

    def logpdf(self, x):
        return self.whole.logpdf(x) - self.whole.logsf(0)

    def ppf(self, q):
        return self.whole.isf((1 - q) * self.whole.sf(0))


PLACED = {"loc": (0.5, 1), "scale": (2, 1)}
SHAPED = {"concentration": (3, 0)}
KINDS = {
    "Normal": Kind("location", dist.Normal, stats.norm, PLACED),
    "Laplace": Kind("location", dist.Laplace, stats.laplace, PLACED),
    "Cauchy": Kind("location", dist.Cauchy, stats.cauchy, PLACED),
    "Logistic": Kind("location", dist.Logistic, stats.logistic, PLACED),
    "Gumbel": Kind("location", dist.Gumbel, stats.gumbel_r, PLACED),
    "StudentT": Kind("location", dist.StudentT, stats.t, {"df": (5, 0)} | PLACED),
    "HalfNormal": Kind("scale", dist.HalfNormal, lambda s: stats.halfnorm(0, s), {"scale": (1, 1)}),
    "HalfCauchy": Kind(
        "scale", dist.HalfCauchy, lambda s: stats.halfcauchy(0, s), {"scale": (1, 1)}
    ),
    "half-t": Kind("scale", half(dist.StudentT), HalfT, {"df": (5, 0)} | PLACED),
    "truncated Normal": Kind(
        "scale", half(dist.Normal), lambda m, s: stats.truncnorm(-m / s, np.inf, m, s), PLACED
    ),
    "Exponential": Kind(
        "scale", dist.Exponential, lambda r: stats.expon(0, 1 / r), {"rate": (1, -1)}
    ),
    "Gamma": Kind(
        "scale", dist.Gamma, lambda a, r: stats.gamma(a, 0, 1 / r), SHAPED | {"rate": (2, -1)}
    ),
    "InverseGamma": Kind(
        "scale", dist.InverseGamma, lambda a, r: stats.invgamma(a, 0, r), SHAPED | {"rate": (2, 1)}
    ),
    "Weibull": Kind(
        "scale", dist.Weibull, lambda s, k: stats.weibull_min(k, 0, s), {"scale": (2, 1)} | SHAPED
    ),
    "Beta": Kind(
        "share", dist.Beta, stats.beta, {"concentration1": (2, 0), "concentration0": (3, 0)}
    ),
}
NAMES = ["mu", "alpha", "chain", "draw", "point", "quantity", "a.b", "β", "theta", "x y"]
REPEATS = ["plate", "expand", "event", "ones", "sample_shape"]
FORMS = ["centred", "by hand", "reparam", "affine"]


class Node(NamedTuple):
    name: str
    kind: str
    size: int  # 0 for a scalar
    parents: dict  # from argument to an earlier node's name
    stretch: float
    repeat: str
    form: str

    @property
    def is_standardised(self):
        return self.kind == "Normal" and len(self.parents) == 2 and self.form != "centred"


@st.composite
def graphs(draw):
    nodes = []
    for name in draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=4, unique=True)):
        kind = draw(st.sampled_from([*KINDS, *["Normal"] * 3 * len(nodes)]))
        size, parents = draw(st.integers(0, 3)), {}
        for argument, role in (("loc", "location"), ("scale", "scale")):
            able = [n.name for n in nodes if KINDS[n.kind].role == role and n.size in (0, size)]
            is_free = argument in KINDS[kind].constants and KINDS[kind].role == "location"
            if able and is_free and draw(st.integers(0, 3)):
                parents[argument] = draw(st.sampled_from(able))
        styles = (draw(st.sampled_from(x)) for x in ([1.0, 0.75, 1.5], REPEATS, FORMS))
        nodes.append(Node(name, kind, size, parents, *styles))
    return nodes


def constants(nodes, unit):
    """Rounded to float32, as a model's constants may be."""
    return {
        f"{node.name}.{argument}": float(np.float32(value * node.stretch * unit**power))
        for node in nodes
        for argument, (value, power) in KINDS[node.kind].constants.items()
        if argument not in node.parents
    }


def arguments(node, values, latents):
    return {
        name: latents[node.parents[name]] if name in node.parents else values[f"{node.name}.{name}"]
        for name in KINDS[node.kind].constants
    }


def _by_scipy(node, values, draws):
    return KINDS[node.kind].scipy(*arguments(node, values, draws).values())


def simulate(nodes, values, count, seed=0):
    """From the prior, shaped (draw, element)."""
    rng, draws = generator(seed), {}
    for node in nodes:
        levels = rng.uniform(size=(count, max(node.size, 1)))
        draws[node.name] = _by_scipy(node, values, draws).ppf(levels)
    return draws


def log_prior(nodes, values, draws):
    return sum(_by_scipy(n, values, draws).logpdf(draws[n.name]).sum(-1) for n in nodes)


def as_saved(nodes, draws):
    """With a chain axis, and the standard variables that a sampler would have kept."""
    saved = {}
    for node in nodes:
        own = {node.name: draws[node.name]}
        if node.is_standardised and node.form == "by hand":
            loc, scale = (draws[name] for name in node.parents.values())
            own[f"{node.name}_z"] = (draws[node.name] - loc) / scale
        saved |= {name: x[None] if node.size else x[None, :, 0] for name, x in own.items()}
    return saved


def _site(name, build, given, node):
    shape = (node.size,) * bool(node.size)
    if node.repeat == "ones":
        return sample(name, build(**{n: x * jnp.ones(shape) for n, x in given.items()}))
    member = build(**given)
    if node.repeat == "sample_shape" and not member.batch_shape:
        return sample(name, member, sample_shape=shape)
    if node.repeat == "plate" and shape:
        with plate(f"{name} plate", node.size):
            return sample(name, member)
    return sample(name, member.expand(shape).to_event(len(shape) * (node.repeat == "event")))


def _affine(loc, scale):
    shape = jnp.broadcast_shapes(jnp.shape(loc), jnp.shape(scale))
    return dist.TransformedDistribution(
        dist.Normal().expand(shape), transforms.AffineTransform(loc, scale)
    )


def model_of(nodes, values):
    def model():
        latents = {}
        for node in nodes:
            given, form = arguments(node, values, latents), node.is_standardised and node.form
            if form == "by hand":
                z = _site(f"{node.name}_z", dist.Normal, {"loc": 0.0}, node)
                latents[node.name] = given["loc"] + given["scale"] * z
                continue
            config = {node.name: LocScaleReparam(0)}
            with handlers.reparam(config=config) if form == "reparam" else nullcontext():
                build = _affine if form == "affine" else KINDS[node.kind].numpyro
                latents[node.name] = _site(node.name, build, given, node)
        total = sum(jnp.sum(jnp.arctan(value)) for value in latents.values())
        sample("y", dist.Normal(total, 1e6), obs=0.0)  # so weak that the prior is the posterior

    return model
