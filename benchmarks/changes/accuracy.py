"""Each row of the default report, over many fits, in units of its own error."""

import warnings

import numpy as np
import pandas as pd
import xarray

import lpi
from benchmarks.changes.case import STATISTICS

SIZES = {1000: 2, 4000: 4}  # draws, and the chains that share them


def rows_of(case, seeds, sizes=SIZES, sources=("model", "draws")):
    """A row for each fit, source, change and followed quantity."""
    references, rows = {}, []
    sampler = case.sampler(1000)
    for size, seed in ((size, seed) for size in sizes for seed in seeds):
        values, diverging = sampler(size + seed, SIZES[size], {})
        tree = _as_saved(values, diverging, size // SIZES[size])
        for source in sources:
            fit = {"size": size, "seed": seed, "source": source}
            try:
                with warnings.catch_warnings(action="ignore", category=lpi.ReliabilityWarning):
                    problem = lpi.from_draws(
                        tree, case.model if source == "model" else case.without_data
                    )
                    report = lpi.influence(problem, rng_key=seed)
            except lpi.InputError:
                rows.append(fit | {"refused": True})
                continue
            for title, changed in report.changed_priors.items():
                # The worst direction differs from fit to fit, so only a grid can check it.
                if case.grid or not title.startswith("worst"):
                    key = repr(changed)
                    if key not in references:
                        references[key] = case.reference(changed)
                    truth = references[key]
                else:
                    truth = None
                for label in case.follow:
                    row = _compared(report.changes.loc[title, label], truth and truth[label])
                    rows.append(fit | {"refused": False, "change": title, "quantity": label} | row)
    return pd.DataFrame(rows)


def _as_saved(values, diverging, length):
    def dataset(arrays):
        return xarray.Dataset(
            {
                n: (("chain", "draw", *[f"{n}_dim"][: x.ndim - 2]), x[:, :length])
                for n, x in arrays.items()
            }
        )

    groups = {"posterior": dataset(values), "sample_stats": dataset({"diverging": diverging})}
    return xarray.DataTree.from_dict(groups)


def _compared(row, truth):
    # Without a mean, the median is followed, and the interval stands in for the sd.
    error = row["mean_mcse"] / row["sd"]
    if row["status"] == "no finite mean":
        error = row["median_mcse"] / (row["upper"] - row["lower"]) * 2 * 1.96
    found = {"status": row["status"], "route": row["route"], "error": error}
    for index, name in enumerate(STATISTICS):
        found[name] = np.nan
        if truth:
            found[name] = (row[name] - truth[0][index]) / np.hypot(
                row[f"{name}_mcse"], truth[1][index]
            )
    return found


def summary(rows):
    """Coverage and misses are shares of the estimates that were given."""
    fits = rows.groupby(["model", "size", "seed", "source"])["refused"].first()
    changes = rows[~rows["refused"] & (rows["change"] != "base")]
    by_change = changes.groupby(["model", "size", "seed", "source", "change"])["error"]
    is_answered = by_change.count() == by_change.size()
    misses = changes[list(STATISTICS)].abs()
    found = {
        "fits": len(fits),
        "refused": fits.sum(),
        "changes": len(is_answered),
        "answered": is_answered.mean(),
        "under 0.1 sd": (is_answered & (by_change.max() < 0.1)).mean(),
    }
    found |= {name: (misses[name].dropna() < 1.96).mean() for name in STATISTICS}
    return pd.Series(found | {"off by 4": (misses.stack().dropna() > 4).mean()})
