"""Analysing a 500 MB file of draws with 10,000 columns, beside reading it with pandas."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import ROOT, choose

SIDE = """
import sys, lpi, pandas, numpyro.distributions as dist
from benchmarks.common import timed
path = sys.argv[1]
"""
READ = "print([timed(lambda: pandas.read_csv(path))[0]])"
ANALYSE = """
time, problem = timed(lambda: lpi.from_draws(path, {"b": dist.Normal()}))
print([time, time + timed(lambda: str(lpi.influence(problem)))[0]])
"""


def wide_csv():
    """A process's first read is slower than its second, so each side gets fresh ones, in turn."""
    values = np.random.default_rng(0).normal(0, 0.3, (5250, 10_000))
    header = ",".join(f"b.{i + 1}" for i in range(values.shape[1]))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "draws.csv"
        np.savetxt(path, values, fmt="%.6f", delimiter=",", header=header, comments="")

        def times(code):
            command = [sys.executable, "-c", SIDE + code, path]
            return json.loads(subprocess.check_output(command, cwd=ROOT))

        rounds = [times(READ) + times(ANALYSE) for _ in range(3)]
        size = path.stat().st_size / 1e6
    theirs, analysed, printed = np.median(rounds, axis=0)
    print(
        f"{size:.0f} MB: pandas reads it in {theirs:.2f} s; lpi has read and scored it after "
        f"{analysed:.2f} s ({analysed / theirs:.2f} times), and printed after {printed:.2f} s "
        f"({printed / theirs:.2f} times)"
    )


if __name__ == "__main__":
    choose({"csv": wide_csv}, __doc__)
