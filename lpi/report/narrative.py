"""The report in words: sections of plain text and small tables, for any format to lay out."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lpi.analysis import diagnostics
from lpi.analysis.changes import NO_MEAN, OK
from lpi.analysis.local import Influence
from lpi.errors import listing
from lpi.report.tables import Tables

_ROWS = 4
_METHODS = {"kl": "closed form", "quadrature": "quadrature", "monte_carlo": "Monte Carlo"}
_DIAGNOSES = {
    diagnostics.CONFLICT: (
        "The prior conflicts with the data on {}: they favour values that it finds unlikely."
    ),
    diagnostics.UNINFORMED: (
        "The data say too little about {} to override the prior; no conflict shows."
    ),
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class Section(NamedTuple):
    title: str
    items: list[str | Table]


def sections(report: Tables) -> list[Section]:
    found = [
        Section("Warnings", list(report.warnings)),
        Section("What moves", list(_finite_changes(report))),
        Section("Local influence", list(_local(report))),
        Section("Bounds", list(_bounds(report))),
        Section("Left out", list(_left_out(report))),
    ]
    return [section for section in found if section.items]


def headline(report: Tables) -> str:
    count, sample = len(report.labels), report.problem.sample
    source = "" if sample is None else ", from {:,} × {:,} draws".format(*sample.shape)
    names = listing([f"{n} = {v:.4g}" if not np.ndim(v) else n for n, v in report.hyper.items()])
    what = (
        f"{count:,} hyperparameter{'s' * (count != 1)} perturbed" if count else "only bounds vary"
    )
    return f"Prior sensitivity{source}: {what}" + (f" ({names})." if count else ".")


def with_error(value: float, error: float) -> str:
    """To the precision that the error allows."""
    if not error > 0 or not math.isfinite(error):
        return f"{value:.5g}"
    return f"{rounded(value, error)} ± {rounded(error, error)}"


def rounded(value: float, scale: float) -> str:
    """With two significant digits of `scale`, and every digit before the point."""
    if not (math.isfinite(value) and scale > 0):
        return f"{value:.3g}"
    place = math.floor(math.log10(scale)) - 1
    if -7 < place < 6:
        return f"{round(value, max(-place, 0)) + 0.0:.{max(-place, 0)}f}"
    return f"{value:.{max(math.floor(math.log10(max(abs(value), scale))) - place, 1)}e}"


def _finite_changes(report: Tables) -> Iterator[str | Table]:
    changes, rows = report._changes, []
    moves, columns = changes.largest(_ROWS)
    ends = changes.intervals(moves, columns)
    for place, (move, column) in enumerate(zip(moves, columns, strict=True)):
        mean, sd = changes.mean[[0, move], column], changes.sd[[0, move], column]
        unit, error = sd[0] / 2, changes.mean_mcse[move, column]
        means, sds = (" → ".join(rounded(x, unit) for x in pair) for pair in (mean, sd))
        interval = " to ".join(rounded(x, unit) for x in ends[:2, place, place])
        if changes.is_indicator[column]:
            before = rounded(mean[0], error or unit / 10)
            means, sds, interval = f"{before} → {with_error(mean[1], error)}", "", "a probability"
        shift = f"{(mean[1] - mean[0]) / sd[0]:+.2f}"
        rows.append(
            [changes.moves[move].title, changes.labels[column], means, shift, sds, interval]
        )
    if rows and report.problem.counts_from_one:
        yield "Indices count from 0 here, so x[0] is the first entry: x[1] in the draws' own names."
    if rows:
        tried = len(changes.moves) - 1
        yield (
            f"The largest effects of {tried} finite prior changes, on the quantity whose mean or "
            "sd each moves most:"
        )
        yield Table(["change", "quantity", "mean", "in sds", "sd", "new 95% interval"], rows)
    for status in dict.fromkeys(changes.status.ravel().tolist()):
        hit = changes.status == status
        if status == NO_MEAN:
            heavy = [changes.labels[i] for i in np.flatnonzero(hit.any(axis=0))]
            yield f"No mean is given for {listing(heavy)}: the posterior's tails are too heavy."
        elif status != OK:
            titles = [
                move.title
                + (
                    ""
                    if row.all()
                    else f" (for {listing([changes.labels[i] for i in np.flatnonzero(row)], 1)})"
                )
                for move, row in zip(changes.moves, hit, strict=True)
                if row.any()
            ]
            can_refit = (
                report.problem.sample is not None and report.problem.sample.refit is not None
            )
            remedy = " These may matter most" + (
                "; max_refits fills them in." if can_refit else "."
            )
            yield f"No number, {status}: {listing(titles, 3)}.{remedy}"


def _local(report: Tables) -> Iterator[str | Table]:
    posterior = report.posterior
    if posterior is None:
        yield "There is nothing to perturb locally: no constant has Fisher information."
        return
    yield _ratio("Posterior", "λ**", posterior)
    if report.predictive is not None:
        target = f" This is for {report.predictive.target}." if report.predictive.target else ""
        yield _ratio("Predictive", "λ*", report.predictive) + target
    summary = report._summary
    order = np.argsort(-summary["share"], kind="stable")
    rows = [
        [report.labels[i], f"{summary['share'][i]:.0%}", f"{summary['direction'][i]:+.3g}"]
        + [with_error(summary["ratio"][i], summary["mcse"][i])]
        for i in order[:_ROWS]
    ]
    yield Table(["driver", "share of worst direction", "its step", "own ratio"], rows)
    if (lost := len(report.labels) - len(posterior.eigenvalues)) > 0:
        yield (
            f"The hyperparameters are redundant: {lost} combination(s) leave the prior as it is, "
            "and are left out."
        )
    yield from _diagnoses(report, order)


def _ratio(subject: str, symbol: str, influence: Influence) -> str:
    error, (lower, upper) = influence.mcse, influence.interval
    coin = influence.calibrate(0.6)
    how = (
        f"95%: {rounded(lower, error)} to {rounded(upper, error)}"
        if error
        else _METHODS[influence.method]
    )
    return (
        f"{subject}: {symbol} = {with_error(influence.ratio, error)} ({how}). At worst, a small "
        f"prior change like a coin's from 0.50 to 0.60 moves the {subject.lower()} like 0.50 to "
        f"{coin:.{2 if coin > 0.51 else 3}f}."
    )


def _diagnoses(report: Tables, order: np.ndarray) -> Iterator[str]:
    problem, summary = report.problem, report._summary
    owners = {
        label: name for name, member in problem.layout.members.items() for label in member.labels
    }
    told: set[str] = set()
    for kind, sentence in _DIAGNOSES.items() if "diagnosis" in summary else ():
        labels = [report.labels[i] for i in order if summary["diagnosis"][i] == kind]
        sites = [
            s
            for s in dict.fromkeys(s for x in labels for s in problem.sites[owners[x]])
            if s not in told
        ]
        told |= set(sites)
        if sites:
            yield sentence.format(listing(sites))


def _bounds(report: Tables) -> Iterator[str]:
    found = report._pressures
    pressed = sorted((n for n in found if found[n].pressed), key=lambda n: -found[n].pressure)
    for name in pressed[:3]:
        site, (place, pressure, error, _) = report.problem.bounds[name].site, found[name]
        natural = f" That is harmless if {site} cannot pass 0." if place == 0 else ""
        yield (
            f"The posterior presses on the bound {name} = {place:.4g}: the mean of {site} moves "
            f"{with_error(pressure, error)} per unit that it moves.{natural}"
        )
    if pressed[3:]:
        yield f"It also presses on {listing(pressed[3:])}."
    if free := [name for name in found if name not in pressed]:
        yield f"The posterior stays clear of {listing(free)}."


def _left_out(report: Tables) -> Iterator[str]:
    by_kind: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, text in report.skipped.items():
        kind, _, reason = text.partition(": ")
        is_covered = kind == "model structure" and name.rpartition(".")[0] in report.skipped
        if (
            name not in report.problem.bounds
            and not is_covered
            and "it is the latent" not in reason
        ):
            by_kind[kind][reason].append(name)
    unassessed = list(by_kind.pop("not assessed", {}).items())
    for reason, names in unassessed[:3]:
        yield f"Not assessed: {listing(names)} ({reason})."
    if rest := [name for _, names in unassessed[3:] for name in names]:
        yield f"Also not assessed: {listing(rest)}. See report.skipped."
    kinds = [
        (
            f"{kind.capitalize()}: "
            f"{listing([name for names in reasons.values() for name in names], 6)}."
        )
        for kind, reasons in by_kind.items()
    ]
    if kinds:
        yield " ".join(kinds) + " The reasons are in report.skipped."
