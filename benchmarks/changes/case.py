"""A model whose prior constants can be replaced, and its posterior by means that do not use lpi."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import jax
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density

STATISTICS = ("mean", "sd", "lower", "upper")
_LONG_CHAINS, _LONG_DRAWS = 2, 20_000


def line(centre, width, reach, count=600):
    """Nodes that are close near `centre`, and reach `reach` widths from it."""
    return centre + width * np.sinh(np.linspace(-1, 1, count) * np.arcsinh(reach))


def positive(low, high, count=600):
    return np.geomspace(low, high, count)


@dataclass
class Case:
    """`function(prior)` is the model. It samples by `prior(name, family, shape, **constants)`."""

    function: Callable
    follow: list[str]
    grid: dict[str, np.ndarray] | None = None  # for one or two latents; otherwise long refits serve
    settings: dict = field(default_factory=lambda: {"target_accept_prob": 0.9})

    def model(self, changed=None):
        def prior(name, family, shape=(), **constants):
            given = {key: (changed or {}).get(f"{name}.{key}", x) for key, x in constants.items()}
            return numpyro.sample(name, family(**given).expand(shape))

        self.function(prior)

    def without_data(self):
        handlers.block(self.model, hide_fn=lambda site: site.get("is_observed", False))()

    @cached_property
    def constants(self):
        found = {}

        def prior(name, family, shape=(), **constants):
            found.update({f"{name}.{key}": np.asarray(x, float) for key, x in constants.items()})
            return numpyro.sample(name, family(**constants).expand(shape))

        jax.eval_shape(handlers.seed(lambda: self.function(prior), 0))
        return found

    def sampler(self, length, **settings):
        """From a key and constants to one chain's draws and divergences, compiled once."""

        @jax.jit
        def chain(key, constants):
            kernel = NUTS(self.model, **self.settings | settings)
            mcmc = MCMC(kernel, num_warmup=700, num_samples=length, progress_bar=False)
            mcmc.run(key, constants)
            return mcmc.get_samples(), mcmc.get_extra_fields()["diverging"]

        def run(seed, chains, changed):
            keys = jax.random.split(jax.random.key(seed), chains)
            each = [chain(key, self.constants | changed) for key in keys]
            return jax.tree.map(lambda *x: np.stack(x), *each)

        return run

    def reference(self, changed):
        """From each followed label to its statistics and their errors."""
        changed = {name: np.asarray(value) for name, value in changed.items()}
        return self._on_grid(changed) if self.grid else self._by_long_refit(changed)

    @cached_property
    def _long(self):
        return self.sampler(
            _LONG_DRAWS, target_accept_prob=max(0.95, self.settings["target_accept_prob"])
        )

    def _by_long_refit(self, changed):
        draws, found = self._long(10_000, _LONG_CHAINS, changed)[0], {}
        for label in self.follow:
            site, _, index = label.rstrip("]").partition("[")
            values = np.float64(draws[site][..., int(index)] if index else draws[site]).ravel()
            parts = [_statistics(part) for part in np.split(values, 20)]
            found[label] = _statistics(values), np.std(parts, axis=0, ddof=1) / np.sqrt(20)
        return found

    @cached_property
    def _density(self):
        def at(nodes, constants):
            return log_density(self.model, (constants,), {}, nodes)[0]

        return jax.jit(jax.vmap(at, (0, None)))

    def _on_grid(self, changed):
        mesh = np.meshgrid(*self.grid.values(), indexing="ij")
        nodes = {name: x.ravel() for name, x in zip(self.grid, mesh, strict=True)}
        level = np.float64(self._density(nodes, self.constants | changed)).reshape(mesh[0].shape)
        level = np.where(np.isnan(level), -np.inf, level)
        widths = np.meshgrid(*map(np.gradient, self.grid.values()), indexing="ij")
        mass = np.exp(level - level.max()) * np.prod(widths, axis=0)
        found = {}
        for axis, (name, x) in enumerate(self.grid.items()):
            weights = np.moveaxis(mass, axis, 0).reshape(len(x), -1).sum(axis=1) / mass.sum()
            mean = weights @ x
            ends = np.interp([0.025, 0.975], np.cumsum(weights) - weights / 2, x)
            found[name] = np.array([mean, np.sqrt(weights @ (x - mean) ** 2), *ends]), np.zeros(4)
        return found


def _statistics(values):
    return np.array([values.mean(), values.std(), *np.quantile(values, [0.025, 0.975])])
