"""The numbers of a sensitivity analysis, labelled. Each table is computed when first asked for."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lpi.analysis import diagnostics
from lpi.analysis.changes import Changes
from lpi.analysis.evaluate import Evaluator
from lpi.analysis.local import Influence, metric_of, of_distribution
from lpi.analysis.predictive import Prediction
from lpi.analysis.quantity_ratios import QuantityRatios, quantity_ratios
from lpi.calibration import kl_to_probability
from lpi.families.hyperparameters import plain
from lpi.families.sample import Sample

if TYPE_CHECKING:
    from pandas import DataFrame

_CHANGE_COLUMNS = [
    *("hyperparameter", "value", "mean", "sd", "lower", "upper", "shift", "prior_kl", "q"),
    *("status", "mean_mcse", "sd_mcse", "lower_mcse", "upper_mcse"),
]


def frame(*arguments: Any, **options: Any) -> "DataFrame":
    import pandas

    return pandas.DataFrame(*arguments, **options)


class Tables:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self.problem = problem = evaluator.problem
        self.labels, self.hyper = list(problem.layout.labels), problem.hyper
        self.skipped = dict(problem.skipped)
        self.prior_fisher = problem.prior.fisher.matrix.copy()
        self.posterior: Influence | None = None
        self.predictive: Influence | None = None
        if self.labels:
            metric = metric_of(problem)
            self.posterior = of_distribution(problem.posterior, metric, "posterior")
            if problem.predictive is not None:
                self.predictive = of_distribution(problem.predictive, metric, "predictive")
            elif evaluator.predictand is not None:
                sample = problem.sample
                assert sample is not None
                prediction = Prediction(
                    evaluator.predictand, sample.flat, problem.layout, evaluator.key
                )
                self.predictive = prediction.influence(sample.scores, metric, self.posterior.ratio)

    @property
    def warnings(self) -> list[str]:
        """Every reason that was found to doubt the estimates."""
        return [*self._doubts_of_draws, *self._evaluator.doubts]

    @cached_property
    def _doubts_of_draws(self) -> list[str]:
        posterior = self.problem.posterior
        if not isinstance(posterior, Sample):
            if posterior.fisher.method != "monte_carlo":
                return []
            posterior = posterior.sample
        return diagnostics.doubts(posterior, self.posterior.vector if self.posterior else None)

    def summary(self) -> "DataFrame":
        """A row per label: its own ratio, its share of the worst direction, and errors."""
        return frame(self._summary, index=self.labels).rename_axis("label")

    @cached_property
    def _summary(self) -> dict[str, Any]:
        layout, information = self.problem.layout, np.diagonal(self.prior_fisher)
        prior_error = np.diagonal(self.problem.prior.fisher.mcse) / information
        columns: dict[str, Any] = {"value": layout.flatten(layout.values)}
        for prefix, influence in (("", self.posterior), ("predictive_", self.predictive)):
            if influence is not None:
                ratio = np.maximum(np.diagonal(influence.fisher), 0) / information
                columns[f"{prefix}ratio"] = ratio
                columns[f"{prefix}mcse"] = np.hypot(
                    influence.own_mcse / information, ratio * prior_error
                )
                columns[f"{prefix}share"] = influence.shares
                columns[f"{prefix}direction"] = influence.vector
        if self.posterior is not None and isinstance(self.problem.posterior, Sample):
            is_mixed = not any(doubt.startswith(diagnostics.UNMIXED) for doubt in self.warnings)
            found = diagnostics.diagnose(self.problem, self.posterior)
            columns["diagnosis"] = found if is_mixed else [""] * len(found)
        return columns

    @cached_property
    def _ratios(self) -> QuantityRatios:
        return quantity_ratios(self._evaluator.posterior.slope({}), self.posterior)

    @cached_property
    def quantities(self) -> "DataFrame":
        """A row per scalar quantity: its mean, sd and worst-case ratio, with errors."""
        names = ("mean", "sd", "ratio", "mean_mcse", "sd_mcse", "ratio_mcse")
        return self._by_quantity({name: getattr(self._ratios, name) for name in names})

    @cached_property
    def gradient(self) -> "DataFrame":
        """The derivative of each quantity's posterior mean in each label."""
        return self._by_quantity(self._ratios.gradient, self.labels)

    @cached_property
    def gradient_mcse(self) -> "DataFrame":
        return self._by_quantity(self._ratios.gradient_mcse, self.labels)

    def _by_quantity(self, data: Any, columns: list[str] | None = None) -> "DataFrame":
        return frame(data, self._evaluator.posterior.labels, columns).rename_axis("quantity")

    @cached_property
    def bounds(self) -> "DataFrame":
        """How hard the posterior presses on each bound of a prior's support."""
        rows = [(self.problem.bounds[name].site, *found) for name, found in self._pressures.items()]
        columns = ["site", *diagnostics.Pressure._fields]
        return frame(rows, list(self._pressures), columns).rename_axis("bound")

    @cached_property
    def _pressures(self) -> dict[str, diagnostics.Pressure]:
        sample = self.problem.sample
        return {
            name: diagnostics.pressure_on(bound, sample.draws[bound.site])
            for name, bound in self.problem.bounds.items()
            if sample is not None
        }

    @cached_property
    def _changes(self) -> Changes:
        return Changes(self._evaluator, self.posterior)

    @cached_property
    def changes(self) -> "DataFrame":
        """Each quantity under each named finite change, indexed by (change, quantity)."""
        return self._changes_of(*map(np.arange, self._changes.mean.shape))

    @property
    def changed_priors(self) -> dict[str, dict[str, Any]]:
        """For each named change, the hyperparameters that differ from the base."""
        return {move.title: plain(move.values) for move in self._changes.moves}

    def largest_changes(self, count: int = 5) -> "DataFrame":
        """Rows of `changes`, worst first: for each change, the quantity that it moves most."""
        found, (rows, columns) = self._changes, self._changes.largest(count)
        table = self._changes_of(np.append(0, rows), np.unique(columns))
        pairs = zip(rows, columns, strict=True)
        keys = [(found.moves[i].title, found.labels[j]) for i, j in pairs]
        return (
            table.loc[[*keys, *dict.fromkeys(("base", name) for _, name in keys)]]
            if keys
            else table
        )

    def _changes_of(self, rows: np.ndarray, columns: np.ndarray) -> "DataFrame":
        import pandas

        found = self._changes
        ends = found.intervals(rows, columns)
        own = {
            "mean": found.mean,
            "sd": found.sd,
            "shift": (found.mean - found.mean[0]) / found.sd[0],
        }
        own |= {"mean_mcse": found.mean_mcse, "sd_mcse": found.sd_mcse, "status": found.status}
        data = {name: values[np.ix_(rows, columns)].ravel() for name, values in own.items()}
        data |= dict(
            zip(("lower", "upper", "lower_mcse", "upper_mcse"), ends.reshape(4, -1), strict=True)
        )
        shared = {"prior_kl": found.prior_kl, "q": kl_to_probability(found.prior_kl)}
        shared |= {"hyperparameter": [move.hyperparameter for move in found.moves]}
        shared |= {"value": [move.value for move in found.moves]}
        data |= {
            name: np.repeat(np.asarray(values)[rows], len(columns))
            for name, values in shared.items()
        }
        levels = [[found.moves[i].title for i in rows], [found.labels[i] for i in columns]]
        index = pandas.MultiIndex.from_product(levels, names=["change", "quantity"])
        return frame(data, index, _CHANGE_COLUMNS)
