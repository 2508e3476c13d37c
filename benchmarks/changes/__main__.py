"""Finite changes on many models: how many get a number, whether its error holds, and the time."""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from numpyro.infer import MCMC, NUTS

import lpi
from benchmarks.changes import accuracy, first_models, later_models
from benchmarks.common import ROOT, peak_gigabytes, timed

HALVES = {"first": first_models.CASES, "later": later_models.CASES}
CASES = first_models.CASES | later_models.CASES


def speed_of(case):
    """In a fresh process, with compilation on both sides. One chain is the quickest way to fit."""

    def fit(seed, changed):
        kernel = NUTS(lambda: case.model(changed), **case.settings)
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=4000, progress_bar=False)
        mcmc.run(jax.random.key(seed))
        jax.block_until_ready(mcmc.get_samples())
        return mcmc

    fitting, mcmc = timed(lambda: fit(0, {}))
    memory = peak_gigabytes()
    with warnings.catch_warnings(action="ignore", category=lpi.ReliabilityWarning):
        analysing, report = timed(lambda: lpi.influence(mcmc))
    printing = timed(lambda: str(report))[0]
    memory = peak_gigabytes() - memory
    # Three of the refits are timed, and stand for the rest.
    changes = list(report.changed_priors.values())[1:]
    refit = np.mean([timed(lambda c=changed: fit(1, c))[0] for changed in changes[:3]])
    ours = analysing + printing
    return {
        "fit": fitting,
        "report": ours,
        "over fit": ours / fitting,
        "refits over report": refit * len(changes) / ours,
        "GB": memory,
    }


def in_a_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.changes", *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "speed"])
    parser.add_argument("models", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--seeds", type=int, default=10, help="fits of each size")
    parser.add_argument("--folder", type=Path, help="keep each model's rows here, and reuse them")
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.models or list(CASES)
    pd.set_option("display.width", 200, "display.max_rows", 200, "display.max_columns", 20)

    if options.part == "speed" and options.alone:
        return print(json.dumps(speed_of(CASES[names[0]])))
    if options.part == "speed":
        table = pd.DataFrame({n: json.loads(in_a_process("speed", n, "--alone")) for n in names}).T
        return print(pd.concat([table, table.agg(["min", "median", "max"])]).round(2))
    if options.alone:
        # Each fit would otherwise compile the same programs again.
        jax.config.update("jax_compilation_cache_dir", str(options.folder / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        rows = accuracy.rows_of(CASES[names[0]], range(options.seeds))
        return rows.assign(model=names[0]).to_csv(options.folder / f"{names[0]}.csv", index=False)

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        folder = options.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        shared = "--alone", "--seeds", options.seeds, "--folder", folder
        missing = [name for name in names if not (folder / f"{name}.csv").exists()]
        list(pool.map(lambda name: in_a_process("accuracy", name, *shared), missing))
        rows = pd.concat(pd.read_csv(folder / f"{name}.csv") for name in names)
    rows["half"] = np.where(rows["model"].isin(HALVES["first"]), "first", "later")
    for keys in (["source", "model"], ["source", "half"], ["source", "size"]):
        parts = {key: accuracy.summary(part) for key, part in rows.groupby(keys)}
        print(pd.DataFrame(parts).T.round(4), end="\n\n")


if __name__ == "__main__":
    main()
