"""The report in words: sections of plain text and small tables, for any format to lay out."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lpi.analysis import diagnostics
from lpi.analysis.changes import NEEDS_REFIT, NO_MEAN, NOT_CONVERGED, OK, Changes
from lpi.analysis.findings import Findings
from lpi.errors import listing
from lpi.notes import Omitted
from lpi.posterior.local import Influence
from lpi.report.numbers import bound_on, rounded, with_error

_ROWS = 4
_MOST_INDICATORS = 10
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


def sections(findings: Findings) -> list[Section]:
    found = [
        Section("Warnings", [str(doubt) for doubt in findings.doubts]),
        Section("What moves", list(_finite_changes(findings))),
        Section("Local influence", list(_local(findings))),
        Section("Bounds", list(_bounds(findings))),
        Section("Left out", list(_left_out(findings))),
    ]
    return [section for section in found if section.items]


def headline(findings: Findings) -> str:
    count, sampling = len(findings.labels), findings.sampling
    source = f", from {sampling.chains:,} × {sampling.length:,} draws" if sampling else ""
    names = listing([f"{n} = {v:.4g}" if not np.ndim(v) else n for n, v in findings.hyper.items()])
    what = (
        f"{count:,} hyperparameter{'s' * (count != 1)} perturbed" if count else "only bounds vary"
    )
    return f"Prior sensitivity{source}: {what}" + (f" ({names})." if count else ".")


def _finite_changes(findings: Findings) -> Iterator[str | Table]:
    changes, sampling = findings.changes, findings.sampling
    largest = list(zip(*changes.largest(_ROWS), strict=True))
    if largest and sampling and sampling.counts_from_one:
        yield "Indices count from 0 here, so x[0] is the first entry: x[1] in the draws' own names."
    if largest:
        yield (
            f"The largest effects of {len(changes.changes) - 1} finite prior changes, on the "
            "quantity whose mean or sd each moves most:"
        )
        rows = [
            [changes.changes[row].title, changes.labels[column], *_effect(changes, row, column)]
            for row, column in largest
        ]
        yield Table(["change", "quantity", "mean", "in sds", "sd", "new 95% interval"], rows)
    for column in np.flatnonzero(changes.is_indicator)[:_MOST_INDICATORS]:
        mean, error = changes.estimates["mean"][0, column], changes.errors["mean"][0, column]
        if limit := bound_on(mean, error):
            value = "true" if mean > 0.5 else "false"
            yield f"{changes.labels[column]} is {value} in every draw: its probability is {limit}."
    if (is_heavy := changes.status == NO_MEAN).any():
        heavy = listing([changes.labels[i] for i in np.flatnonzero(is_heavy.any(axis=0))])
        when = "" if is_heavy[0].any() else " under some changes"
        yield (
            f"No mean is given for {heavy}{when}: the posterior's tails are too heavy. The median "
            "is followed, in units of the sd of a Normal whose middle is as wide."
        )
    yield from _unanswered(findings)


def _effect(changes: Changes, row: int, column: int) -> list[str]:
    """The cells for the mean, its shift, the sd and the interval."""
    if changes.status[row, column] not in (OK, NO_MEAN):
        size = f"≈ {changes.first_order[row, column]:+.1f}"
        return ["no estimate", size, "", "first-order size only"]
    found = {name: values[[0, row], column] for name, values in changes.estimates.items()}
    shift, scale = f"{changes.shift[row, column]:+.2f}", changes.unit[row, column] / 2
    if changes.is_indicator[column]:
        (before, after), errors = found["mean"], changes.errors["mean"][[0, row], column]
        start = bound_on(before, errors[0]) or rounded(before, errors[1] or scale / 10)
        end = bound_on(after, errors[1]) or with_error(after, errors[1])
        return [f"{start} → {end}", shift, "", "a probability"]

    def moved(name: str) -> str:
        return " → ".join(rounded(value, scale) for value in found[name])

    interval = " to ".join(rounded(found[end][1], scale) for end in ("lower", "upper"))
    if not changes.has_moments[row, column]:
        return [f"median {moved('median')}", shift, "", interval]
    return [moved("mean"), shift, moved("sd"), interval]


def _unanswered(findings: Findings) -> Iterator[str]:
    changes, sampling = findings.changes, findings.sampling
    for status in (NEEDS_REFIT, NOT_CONVERGED):
        is_hit = changes.status == status
        sizes = np.nan_to_num(np.abs(changes.first_order)).max(axis=1, initial=0)
        titles = []
        for row in sorted(np.flatnonzero(is_hit.any(axis=1)), key=lambda row: -sizes[row]):
            some = listing([changes.labels[i] for i in np.flatnonzero(is_hit[row])], 1)
            titles.append(
                changes.changes[row].title + ("" if is_hit[row].all() else f" (for {some})")
            )
        if not titles:
            continue
        if sampling is None:
            remedy = "These may matter most."
        elif sampling.can_sample:
            remedy = "A first-order size can be far off; a higher max_refits may answer them."
        else:
            remedy = "A first-order size can be far off; the model with its data would answer them."
        yield f"No number, {status}: {listing(titles, 3)}. {remedy}"


def _local(findings: Findings) -> Iterator[str | Table]:
    posterior = findings.posterior
    if posterior is None:
        yield "There is nothing to perturb locally: no constant has Fisher information."
        return
    yield _ratio("Posterior", "λ**", posterior)
    if findings.predictive is not None:
        target = f" This is for {findings.predictive.target}." if findings.predictive.target else ""
        yield _ratio("Predictive", "λ*", findings.predictive) + target
    summary = findings.by_label
    order = np.argsort(-summary["share"], kind="stable")
    rows = [
        [findings.labels[i], f"{summary['share'][i]:.0%}", f"{summary['direction'][i]:+.3g}"]
        + [with_error(summary["ratio"][i], summary["mcse"][i])]
        for i in order[:_ROWS]
    ]
    yield Table(["driver", "share of worst direction", "its step", "own ratio"], rows)
    if (lost := len(findings.labels) - len(posterior.eigenvalues)) > 0:
        yield (
            f"The hyperparameters are redundant: {lost} combination(s) leave the prior as it is, "
            "and are left out."
        )
    yield from _diagnoses(findings, order)


def _ratio(subject: str, symbol: str, influence: Influence) -> str:
    error, (lower, upper) = influence.mcse, influence.interval
    coin = float(influence.calibrate(0.6))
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


def _diagnoses(findings: Findings, order: np.ndarray) -> Iterator[str]:
    if (diagnoses := findings.by_label.get("diagnosis")) is None:
        return
    told: set[str] = set()
    for kind, sentence in _DIAGNOSES.items():
        labels = [findings.labels[i] for i in order if diagnoses[i] == kind]
        sites = dict.fromkeys(site for label in labels for site in findings.sites[label])
        if untold := [site for site in sites if site not in told]:
            yield sentence.format(listing(untold))
        told |= set(sites)
    if diagnostics.CONFLICT in diagnoses and findings.sampling and not findings.sampling.can_sample:
        yield (
            "A conflict can hide a second mode that the draws never visited, and a changed prior "
            "can favour it. Pass the model with its data, and lpi will search for one."
        )


def _bounds(findings: Findings) -> Iterator[str]:
    found = findings.pressures
    pressed = sorted((n for n in found if found[n].pressed), key=lambda n: -found[n].pressure)
    for name in pressed[:3]:
        site, place, pressure, error, _ = found[name]
        natural = f" That is harmless if {site} cannot pass 0." if place == 0 else ""
        yield (
            f"The posterior presses on the bound {name} = {place:.4g}: the mean of {site} moves "
            f"{with_error(pressure, error)} per unit that it moves.{natural}"
        )
    if pressed[3:]:
        yield f"It also presses on {listing(pressed[3:])}."
    if free := [name for name in found if name not in pressed]:
        yield f"The posterior stays clear of {listing(free)}."


def _left_out(findings: Findings) -> Iterator[str]:
    by_kind: dict[Omitted, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, omission in findings.omissions.items():
        is_structure = omission.kind is Omitted.STRUCTURE
        is_covered = is_structure and name.rpartition(".")[0] in findings.omissions
        if not (name in findings.pressures or is_covered or omission.is_obvious):
            by_kind[omission.kind][omission.reason].append(name)
    unassessed = list(by_kind.pop(Omitted.NOT_ASSESSED, {}).items())
    for reason, names in unassessed[:3]:
        yield f"Not assessed: {listing(names)} ({reason})."
    if rest := [name for _, names in unassessed[3:] for name in names]:
        yield f"Also not assessed: {listing(rest)}. See report.skipped."
    kinds = []
    for kind, reasons in by_kind.items():
        names = [name for each in reasons.values() for name in each]
        kinds.append(f"{kind.value.capitalize()}: {listing(names, 6)}.")
    if kinds:
        yield " ".join(kinds) + " The reasons are in report.skipped."
