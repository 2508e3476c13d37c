"""The command line."""

import argparse
import contextlib
import runpy
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from lpi import verbs
from lpi.errors import InputError, ReliabilityWarning, unknown_name
from lpi.models.builder import problem_of
from lpi.models.data_files import read_data
from lpi.models.fit import Fit
from lpi.models.fitting import fit_by_nuts
from lpi.models.likelihood import observed_sites
from lpi.models.model import Model
from lpi.models.program import Key, Program
from lpi.models.selection import Selection
from lpi.problem import Problem
from lpi.runtime.index_checks import index_out_of_range
from lpi.sources import from_draws

_EXAMPLES = """examples:
  lpi model.py --data data.json                 fit by NUTS, then report
  lpi priors.py --draws chain*.csv              draws from Stan, PyMC or JAGS
  lpi model.py --data data.csv --predictive y --html report.html"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lpi",
        description="Which prior constants matter, in which direction, and by how much.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def count(text: str) -> int:
        if int(text) < 0:
            raise argparse.ArgumentTypeError("must be 0 or more")
        return int(text)

    add = parser.add_argument
    add(
        "model", type=Path, metavar="MODEL.py", help="defines `model` (NumPyro) or `prior` (a dict)"
    )
    add("--data", type=Path, metavar="FILE", help="JSON or CSV, passed to the model by keyword")
    add(
        "--draws",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="CSV or netCDF; without it, NUTS fits the model",
    )
    add = parser.add_argument_group("analysis").add_argument
    add(
        "--hyper",
        nargs="+",
        metavar="NAME",
        help="perturb only these: site.argument, site or model argument",
    )
    add("--exclude", nargs="+", metavar="NAME", help="leave these out")
    add(
        "--elementwise",
        nargs="*",
        metavar="SITE",
        help="split shared constants, of these sites or of all",
    )
    add("--quantities", nargs="+", metavar="NAME", help="follow only these sites or entries")
    add("--predictive", metavar="SITE", help="also assess predictions of this observed site")
    add(
        "--max-refits",
        type=lambda text: text if text == "auto" else count(text),
        default="auto",
        metavar="N",
        help="most runs for changes beyond reweighting; default: auto",
    )
    add = parser.add_argument_group("sampler").add_argument
    add("--chains", type=count, default=4, metavar="N", help="default: 4")
    add("--samples", type=count, default=1000, metavar="N", help="draws per chain; default: 1000")
    add("--warmup", type=count, default=1000, metavar="N", help="default: 1000")
    add("--target-accept", type=float, default=0.99, metavar="P", help="default: 0.99")
    add("--seed", type=count, default=0, metavar="N", help="default: 0")
    add("--x64", action="store_true", help="run the model in float64")
    add = parser.add_argument_group("output").add_argument
    add("--html", type=Path, metavar="FILE", help="also write a self-contained page")
    add("--json", action="store_true", help="print JSON in place of the report")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        # Whatever the model prints must not spoil the JSON.
        with (
            contextlib.redirect_stdout(sys.stderr),
            jax.enable_x64(options.x64 or jax.config.jax_enable_x64),
        ):
            text = _run(options)
    except Exception as error:  # a model is the user's code, and can raise anything
        print(f"lpi: {_explain(error, options.model)}", file=sys.stderr)
        return 2
    sys.stdout.flush()
    sys.stdout.buffer.write(f"{text}\n".encode())
    return 0


def _run(options: argparse.Namespace) -> str:
    if options.html and not options.html.resolve().parent.is_dir():
        raise InputError(f"Cannot write {options.html}: its folder does not exist.")
    problem = _problem(options)
    _progress("Analysing the prior.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ReliabilityWarning)  # the report holds them
        report = verbs.influence(
            problem,
            options.quantities,
            options.predictive,
            max_refits=options.max_refits,
            rng_key=options.seed,
        )
    if options.html:
        report.to_html(options.html)
        _progress(f"Wrote {options.html}.")
    if options.json and report.warnings:
        _progress("Warning: " + " ".join(report.warnings))
    return report.to_json() if options.json else str(report)


def _problem(options: argparse.Namespace) -> Problem:
    if not options.model.is_file():
        raise InputError(f"Cannot read {options.model}: there is no such file. Check the path.")
    sys.path.insert(0, str(options.model.resolve().parent))
    defined = runpy.run_path(str(options.model))
    prior = defined.get("model", defined.get("prior"))
    if prior is None or not (callable(prior) or options.draws):
        raise InputError(
            f"{options.model} must define `model`, a NumPyro model, or with --draws "
            "`prior`, a dict."
        )
    data = read_data(options.data, prior, _progress) if options.data and callable(prior) else {}
    elementwise = options.elementwise is not None and (options.elementwise or True)
    choice = {"hyper": options.hyper, "exclude": options.exclude, "elementwise": elementwise}
    if options.draws:
        _progress("Reading the draws.")
        return from_draws(options.draws, prior, (), data, **choice)
    selection = Selection.of(**choice)
    program = selection.program(Model(prior, (), data, bool(jax.config.jax_enable_x64)))
    return problem_of(_fit(program, options), program, selection)


def _fit(program: Program, options: argparse.Namespace) -> Fit:
    model = program.model
    unset = [name for name, value in model.arguments().items() if value is None]
    if not observed_sites(program):
        hint = f" that holds {', '.join(unset)}" if unset else ""
        raise InputError(
            f"The model observes nothing, so it would only sample its prior. Pass --data{hint}."
        )
    _check_before_fitting(program, options)
    if not (options.chains and options.samples and 0 < options.target_accept < 1):
        raise InputError(
            "--chains and --samples must be positive, and --target-accept between 0 and 1."
        )
    _progress(f"Fitting {options.chains} chains of {options.samples:,} draws by NUTS.")
    shape, settings = (
        (options.chains, options.samples),
        {"target_accept_prob": options.target_accept},
    )
    return fit_by_nuts(model, shape, options.warmup, settings, options.seed)


def _check_before_fitting(program: Program, options: argparse.Namespace) -> None:
    observed = [site.name for site in observed_sites(program)]
    if options.predictive not in (None, *observed, *program.latents):
        raise unknown_name(options.predictive, observed, "observed site")
    for name in options.quantities or ():
        if name not in program.sites and name.rpartition("[")[0] not in program.sites:
            raise unknown_name(name, program.sites, "site")
    arguments = program.model.arguments()
    for name in (*(options.hyper or ()), *(options.exclude or ()), *(options.elementwise or ())):
        if name not in arguments and not any(
            f"{name}.".startswith(f"{s}.") for s in program.latents
        ):
            raise unknown_name(name, program.latents, "site in the name")
    keys: list[Key] = [(name, "log_prob") for name in observed]
    example = {name: np.zeros(shape.shape, shape.dtype) for name, shape in program.latents.items()}
    if fault := index_out_of_range(lambda latents: program.evaluate(keys, latents), example):
        raise InputError(f"With these data, {fault}. Groups and categories count from 0.")


def _explain(error: Exception, model: Path) -> str:
    if isinstance(error, InputError):
        return str(error)
    own = [
        f"{frame.filename}, line {frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).resolve().parent == model.resolve().parent
        if frame.filename.endswith(".py")
    ]
    where = own[-1] if own else f"While analysing {model}"
    return f"{where}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
