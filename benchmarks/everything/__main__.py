"""Times every public function and the command: cold, warm and peak memory, at two sizes."""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import ROOT, peak_gigabytes, timed
from benchmarks.everything import families, fits

CASES = fits.CASES | families.CASES


def measure(name, size, side, folder):
    """NumPyro and the inputs are loaded beforehand. Every other import counts."""
    if name == "fit":
        return fits.prepare(size, folder)
    sides = CASES[name](size, folder)
    if side >= len(sides):
        return None
    cold, warm = (timed(sides[side]) for _ in range(2))
    # Like refits cost the same, so one is timed, and says how many the job needs.
    repeats = getattr(cold[1], "repeats", 1)
    times = [cold[0] + (repeats - 1) * warm[0], repeats * warm[0]]
    return [sides[side].__name__, *times, peak_gigabytes()]


def in_new_process(*arguments):
    command = [sys.executable, "-W", "ignore", "-m", __package__, "--one", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def row(name, size, folder):
    (_, cold, warm, peak), theirs = (in_new_process(name, size, side, folder) for side in (0, 1))
    cells = [name, size, f"{cold:.2f}", f"{warm:.3f}", f"{peak:.1f}"]
    if theirs is None:
        return [*cells, *[""] * 4]
    ratios = (
        f"{a / b:.2g}" if a < 10 * b else f"{a / b:.0f}"
        for a, b in zip(theirs[1:], (cold, warm), strict=False)
    )
    return [*cells, theirs[0].replace("_", " "), f"{theirs[1]:.2f}", *ratios]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="rows to time; by default all")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        name, size, side, folder = options.one
        return print(json.dumps(measure(name, int(size), int(side), Path(folder))))
    os.environ["JAX_PLATFORMS"] = {"cpu": "cpu", "gpu": "cuda,cpu"}[options.device]
    os.environ |= {"MPLBACKEND": "agg", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    compileall.compile_dir(ROOT / "lpi", quiet=1)

    print(
        "| Call | Size | Cold s | Warm s | Peak GB | Alternative | Its cold s | Cold x | Warm x |"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts or CASES:
            for size in options.sizes:
                if name in fits.CASES and not Path(folder, f"{size}.pickle").exists():
                    in_new_process("fit", size, 0, folder)  # or its memory would be inherited
                print("| " + " | ".join(map(str, row(name, size, folder))) + " |", flush=True)


main()
