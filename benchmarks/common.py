"""Timing helpers. Run any benchmark from the checkout: python -m benchmarks.NAME"""

import argparse
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def choose(parts, description):
    """Parses --device and the names of parts, before JAX starts. Runs each in its own process."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(parts)}")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    options = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = {"cpu": "cpu", "gpu": "cuda,cpu"}[options.device]
    if len(options.parts) == 1:
        return parts[options.parts[0]]()
    module = sys.modules["__main__"].__spec__.name
    for name in options.parts or parts:
        command = [sys.executable, "-m", module, name, "--device", options.device]
        subprocess.run(command, cwd=ROOT, check=True)


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def first_and_warm(function, repeats=3):
    """The first call's time, the best of the next few, and the result."""
    first, result = timed(function)
    return first, min(timed(function)[0] for _ in range(repeats)), result


def peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return max(resource.getrusage(who).ru_maxrss for who in whose) * unit / 1e9


def fit(model, *args, chains=4, draws=1000, warmup=1000, **kwargs):
    import jax
    from numpyro.infer import MCMC, NUTS

    kernel = NUTS(model, target_accept_prob=0.9)
    options = {"num_chains": chains, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, **options)
    mcmc.run(jax.random.key(0), *args, **kwargs)
    jax.block_until_ready(mcmc.get_samples())
    return mcmc


def refitter(model, chains=4, draws=1000, warmup=1000, **settings):
    """NUTS as a function of the model's keyword arguments, compiled once: the best alternative."""
    import jax
    from numpyro.infer import MCMC, NUTS

    @jax.jit
    def run(key, constants):
        def chain(key):
            kernel = NUTS(model, target_accept_prob=0.9, **settings)
            mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
            mcmc.run(key, **constants)
            return mcmc.get_samples()

        return jax.lax.map(chain, jax.random.split(key, chains))

    return lambda seed, **constants: jax.device_get(run(jax.random.key(seed), constants))
