"""A report's findings, labelled."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lpi.analysis.diagnostics import Pressure
from lpi.analysis.findings import Findings
from lpi.arrays import Array
from lpi.calibration import kl_to_probability
from lpi.families.hyperparameters import plain

if TYPE_CHECKING:
    from pandas import DataFrame

_CHANGE_COLUMNS = [
    *("hyperparameter", "value", "mean", "sd", "lower", "upper", "shift", "prior_kl", "q"),
    *("status", "mean_mcse", "sd_mcse", "lower_mcse", "upper_mcse", "median", "median_mcse"),
    *("log_evidence", "log_evidence_mcse", "route", "first_order_shift"),
]


def _frame(*arguments: Any) -> "DataFrame":
    import pandas

    return pandas.DataFrame(*arguments, copy=True)


class Tables:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.labels, self.hyper = findings.labels, findings.hyper
        self.prior_fisher = findings.prior_fisher
        self.posterior, self.predictive = findings.posterior, findings.predictive
        self.skipped = {name: str(omission) for name, omission in findings.omissions.items()}
        self.warnings = [str(doubt) for doubt in findings.doubts]

    def summary(self) -> "DataFrame":
        """A row per label: its own ratio, its share of the worst direction, and errors."""
        return _frame(self.findings.by_label, self.labels).rename_axis("label")

    @cached_property
    def quantities(self) -> "DataFrame":
        """A row per scalar quantity: its mean, sd and worst-case ratio, with errors."""
        changes, ratios = self.findings.changes, self.findings.ratios
        columns = {name: changes.estimates[name][0] for name in ("mean", "sd")}
        columns["ratio"] = ratios.ratio
        columns |= {f"{name}_mcse": changes.errors[name][0] for name in ("mean", "sd")}
        return self._by_quantity(columns | {"ratio_mcse": ratios.ratio_mcse})

    @cached_property
    def gradient(self) -> "DataFrame":
        """The derivative of each quantity's posterior mean in each label."""
        return self._by_quantity(self.findings.ratios.gradient, self.labels)

    @cached_property
    def gradient_mcse(self) -> "DataFrame":
        """The Monte Carlo error of each entry of `gradient`."""
        return self._by_quantity(self.findings.ratios.gradient_mcse, self.labels)

    def _by_quantity(self, data: object, columns: list[str] | None = None) -> "DataFrame":
        return _frame(data, self.findings.changes.labels, columns).rename_axis("quantity")

    @cached_property
    def bounds(self) -> "DataFrame":
        """How hard the posterior presses on each bound of a prior's support."""
        pressures = self.findings.pressures
        return _frame(list(pressures.values()), list(pressures), Pressure._fields).rename_axis(
            "bound"
        )

    @cached_property
    def changes(self) -> "DataFrame":
        """Each quantity under each named finite change, indexed by (change, quantity)."""
        return self._changes_of(*map(np.arange, self.findings.changes.status.shape))

    @property
    def changed_priors(self) -> dict[str, dict[str, Array | str]]:
        """For each named change, the constants that it moves, and any new priors as text."""
        found = self.findings.changes
        pairs = zip(found.changes, found.new_priors, strict=True)
        return {c.title: {**plain(c.values | c.constants), **priors} for c, priors in pairs}

    def largest_changes(self, count: int = 5) -> "DataFrame":
        """The finite changes that matter most.

        Args:
            count: how many changes.

        Returns:
            Rows of `changes`, worst first: for each change, the quantity that it moves most. Then
            those quantities' rows at the base.
        """
        found = self.findings.changes
        rows, columns = found.largest(count)
        table = self._changes_of(np.append(0, rows), np.unique(columns))
        pairs = zip(rows, columns, strict=True)
        keys = [(found.changes[row].title, found.labels[column]) for row, column in pairs]
        at_base = dict.fromkeys((found.changes[0].title, label) for _, label in keys)
        return table.loc[[*keys, *at_base]] if keys else table

    def _changes_of(self, rows: np.ndarray, columns: np.ndarray) -> "DataFrame":
        import pandas

        found = self.findings.changes
        own = found.estimates | {f"{name}_mcse": error for name, error in found.errors.items()}
        own |= {
            "shift": found.shift,
            "status": found.status,
            "first_order_shift": found.first_order,
        }
        shared = {
            "hyperparameter": [change.hyperparameter for change in found.changes],
            "value": [change.value for change in found.changes],
            "prior_kl": found.prior_kl,
            "q": kl_to_probability(found.prior_kl),
            "log_evidence": found.log_evidence,
            "log_evidence_mcse": found.log_evidence_mcse,
            "route": found.route,
        }
        data = {name: values[np.ix_(rows, columns)].ravel() for name, values in own.items()}
        data |= {name: np.repeat(np.asarray(x)[rows], len(columns)) for name, x in shared.items()}
        levels = [[found.changes[i].title for i in rows], [found.labels[i] for i in columns]]
        index = pandas.MultiIndex.from_product(levels, names=["change", "quantity"])
        return _frame(data, index, _CHANGE_COLUMNS)
