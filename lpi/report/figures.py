"""The figures behind `lpi.plot`.

Series differ in line style or marker as well as in colour, so that they read in greyscale.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from lpi.calibration import kl_to_probability, probability_to_kl
from lpi.errors import InputError, unknown_name
from lpi.report.curves import curves

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#777777"
_SERIES = (("posterior", "λ**", BLUE, "-"), ("predictive", "λ*", ORANGE, "--"))
_MOST_ROWS = 15
_ERRORS = {
    "posterior_mean": "mean_mcse",
    "posterior_sd": "sd_mcse",
    "posterior_ratio": "ratio_mcse",
}


def calibration(result: Any, ax: "Axes | None" = None) -> "Axes":
    """The curve c(q), for a report, an influence record or a bare ratio."""
    ax, q = _axes(ax), np.linspace(0.5, 0.999, 200)
    records = [result.posterior, result.predictive] if hasattr(result, "posterior") else [result]
    for record, (name, symbol, colour, style) in zip(records, _SERIES, strict=False):
        if record is not None:
            ratio = getattr(record, "ratio", record)
            title = f"{name}, {symbol}" if len(records) > 1 else "λ"
            ax.plot(
                q,
                kl_to_probability(ratio * probability_to_kl(q)),
                style,
                c=colour,
                label=f"{title} = {ratio:.3g}",
            )
            if getattr(record, "mcse", 0):
                low, high = kl_to_probability(np.outer(record.interval, probability_to_kl(q)))
                ax.fill_between(q, low, high, color=colour, alpha=0.2, lw=0)
    ax.plot(q, q, ":", c=GREY, label="as large as the prior change")
    return _finish(ax, "change of prior, as a coin's probability q", "resulting change, c(q)")


def path(result: Any, ax: "Axes | None" = None, calibrated: bool = False) -> "Axes":
    """Posterior and predictive KL against prior KL along `lpi.path`, with the local slope."""
    ax, shown = _axes(ax), kl_to_probability if calibrated else np.asarray
    prior, steps = result.prior_kl.values, result.step.values
    nearest = np.argsort(np.where(steps == 0, np.inf, np.abs(steps)))[:2]
    reach = min(prior.max(), 1.5)
    for name, _, colour, style in _SERIES:
        if f"{name}_kl" not in result:
            continue
        values = result[f"{name}_kl"].values
        for side, marker, sign in ((steps >= 0, "^", "+"), (steps <= 0, "v", "−")):
            side = side & (prior <= reach)
            ax.plot(
                shown(prior[side]),
                shown(values[side]),
                style,
                c=colour,
                marker=marker,
                ms=4,
                markevery=3,
                label=f"{name}, {sign} steps",
            )
        slope, line = (
            np.mean(values[nearest] / prior[nearest]),
            np.linspace(0, reach**0.5, 100) ** 2,
        )
        if np.isfinite(slope):
            ax.plot(
                shown(line), shown(slope * line), ":", c=colour, label=f"local slope {slope:.3g}"
            )
    unit = "as a coin's probability" if calibrated else "KL divergence"
    return _finish(ax, f"change of prior ({unit})", f"resulting change ({unit})")


def ranking(report: Any, ax: "Axes | None" = None) -> "Axes":
    """Each hyperparameter's own ratio, largest first, beside the worst joint direction's."""
    if report.posterior is None:
        raise InputError("This report has no hyperparameters to rank.")
    ax, table = _axes(ax), report.summary().sort_values("ratio", ascending=False)
    top = table.head(_MOST_ROWS)
    ax.barh(
        range(len(top)),
        top["ratio"],
        xerr=1.96 * top["mcse"],
        color=BLUE,
        alpha=0.6,
        label="perturbed alone",
    )
    ax.axvline(
        report.posterior.ratio,
        c="black",
        ls="--",
        label=f"all together, λ** = {report.posterior.ratio:.3g}",
    )
    _label_rows(ax, list(top.index), len(table), "hyperparameter")
    return _finish(ax, "posterior KL per unit of prior KL")


def changes(report: Any, ax: "Axes | None" = None, quantity: str | None = None) -> "Axes":
    """A quantity's mean and 95% interval under the finite changes; by default the most moved."""
    ax, found, column = _axes(ax), report.findings.changes, _column(report, quantity)
    sizes = np.fmax(np.abs(found.shift), np.abs(found.first_order))[1:, column]
    rows = np.append(
        0, 1 + np.sort(np.argsort(-np.nan_to_num(sizes, nan=np.inf))[: _MOST_ROWS - 1])
    )
    shown = {name: values[rows, column] for name, values in found.estimates.items()}
    centre = (
        "mean"
        if np.isfinite(shown["mean"]).sum() == np.isfinite(shown["median"]).sum()
        else "median"
    )
    ax.axvline(shown[centre][0], c=GREY, ls=":")
    ends, what = (shown["lower"], shown["upper"]), f"posterior {centre} and 95% interval"
    if found.is_indicator[column]:
        reach = 1.96 * found.errors["mean"][rows, column]
        ends = (shown["mean"] - reach).clip(0), (shown["mean"] + reach).clip(max=1)
        what = "probability and 95% Monte Carlo interval"
    colours = ["black"] + [BLUE] * (len(rows) - 1)
    ax.hlines(range(len(rows)), *ends, color=colours)
    ax.scatter(shown[centre], range(len(rows)), c=colours, zorder=3)
    note: dict[str, Any] = {"c": GREY, "ha": "center", "va": "center", "style": "italic"}
    for place in np.flatnonzero(np.isnan(shown[centre])).tolist():
        status = found.status[rows[place], column]
        ax.text(0.5, place, status, transform=ax.get_yaxis_transform(), **note)
    titles = [found.changes[row].title for row in rows]
    _label_rows(ax, titles, len(found.changes), "change of prior")
    return _finish(ax, f"{found.labels[column]}: {what}")


def worst_change(report: Any, ax: "Axes | None" = None, quantity: str | None = None) -> "Axes":
    """Prior and posterior densities before and after the change that moves a quantity most."""
    ax, found, column = _axes(ax), report.findings.changes, _column(report, quantity)
    widening = np.abs(found.spread - found.spread[0]) / np.fmax(found.spread[0], 1e-300)
    moved = np.fmax(np.abs(found.shift), widening * ~found.is_whole)[:, column]
    move = int(np.argmax(np.nan_to_num(moved)))
    drawn = curves(found, move, column)
    for name, pair, width in (("prior", drawn.prior, 1), ("posterior", drawn.posterior, 2.5)):
        for density, colour, style, when in zip(
            pair, (BLUE, ORANGE), ("-", "--"), ("before", "after"), strict=False
        ):
            marks: Any = {"marker": "o", "ms": 3 * width} if drawn.is_discrete else {}
            ax.plot(drawn.x, density, style, c=colour, lw=width, label=f"{name} {when}", **marks)
    ax.set_title(_text(found.changes[move].title), fontsize="medium")
    if drawn.is_discrete:
        ax.locator_params("x", integer=True)
    return _finish(ax, found.labels[column], "probability" if drawn.is_discrete else "density")


def sweep(
    result: Any, ax: "Axes | None" = None, variable: str | None = None, **select: Any
) -> "Axes":
    """A line over one swept name, or a heat map over two. Unreliable points are marked.

    `select` fixes other dimensions, as in `quantity="mu"`.
    """
    choices = [name for name in result if name not in ("reliable", "refitted")]
    variable = variable or (
        "posterior_mean" if "quantity" in select else choices[0] if choices else "reliable"
    )
    if variable not in result:
        raise unknown_name(variable, list(result), "variable")
    result = result.sel(select)
    values = result[variable].squeeze(
        [dim for dim, size in result[variable].sizes.items() if size == 1 < result[variable].size]
    )
    if not 0 < values.ndim <= 2 or not set(values.dims) <= set(result.reliable.dims):
        raise InputError(
            f"{variable} has the dimensions {values.dims}. Fix all but one or two by keyword, "
            "as in quantity='mu'."
        )
    ax, failed = _axes(ax), ~result.reliable.values.reshape(values.shape)
    title = variable.replace("_", " ") + "".join(
        f" of {v}" for key, v in select.items() if key == "quantity"
    )
    axes = [values[dim].values for dim in values.dims]
    base = [result.attrs.get(f"base_{dim}", np.nan) for dim in values.dims]
    for axis, set_scale in zip(axes, (ax.set_xscale, ax.set_yscale), strict=False):
        set_scale("log" if _is_geometric(axis) else "linear")
    is_inside = all(x.min() <= at <= x.max() for x, at in zip(axes, base, strict=True))
    if values.ndim == 1:
        ax.plot(axes[0], values, c=BLUE, marker="o", ms=3)
        if (error := _ERRORS.get(variable)) in result:
            reach = 1.96 * result[error].values.ravel()
            band: Any = {"color": BLUE, "alpha": 0.2, "lw": 0, "label": "95% Monte Carlo interval"}
            ax.fill_between(axes[0], values - reach, values + reach, **band)
        if failed.any():
            upright: Any = {"transform": ax.get_xaxis_transform(), "lw": 3, "label": "unreliable"}
            ax.vlines(axes[0][failed], 0, 1, "#dddddd", **upright)
        if is_inside:
            ax.axvline(base[0], c="black", ls=":", label="base")
        return _finish(ax, str(values.dims[0]), title)
    if is_inside:
        ax.plot(*base, "*", c=ORANGE, ms=12, mec="black", label="base")
    grid = np.meshgrid(*axes, indexing="ij")
    ax.figure.colorbar(
        ax.pcolormesh(*grid, values, cmap="cividis", shading="nearest"), ax=ax, label=_text(title)
    )
    if failed.any():
        ax.set_facecolor("white")
        ax.patch.set(hatch="xx", edgecolor="#bbbbbb")
        ax.fill_between(
            [], [], facecolor="white", edgecolor="#bbbbbb", hatch="xx", label="unreliable"
        )
    if "refitted" in result and (refitted := result.refitted.values.reshape(values.shape)).any():
        ax.plot(grid[0][refitted], grid[1][refitted], "o", c="white", mec="black", label="refitted")
    # Searching a large mesh for the best place is slow.
    return _finish(ax, str(values.dims[0]), str(values.dims[1]), "upper right")


def tipping_point(result: Any, ax: "Axes | None" = None) -> "Axes":
    """The posterior mean along the search, against the change of prior."""
    ax = _axes(ax)
    ax.plot(
        kl_to_probability(result.trail[:, 0]),
        result.trail[:, 1],
        "o-",
        c=BLUE,
        label="along the search",
    )
    ax.axhline(result.threshold, c=GREY, ls="--", label=f"threshold {result.threshold:g}")
    if result.status == "found":
        ax.plot(
            result.q,
            result.mean,
            "*",
            c=ORANGE,
            ms=16,
            mec="black",
            label=f"tipping point, q = {result.q:.2f}",
        )
    else:
        ax.set_title(f"status: {result.status}", fontsize="medium")
    return _finish(
        ax, "change of prior, as a coin's probability q", "posterior mean of the quantity"
    )


def case_influence(result: Any, ax: "Axes | None" = None) -> "Axes":
    """Each observation's influence, with the largest named."""
    ax, values = _axes(ax), result.pointwise
    ax.plot(values, "o", c=BLUE, ms=4 if len(values) < 500 else 1, rasterized=len(values) > 2000)
    for place, index in enumerate(sorted(np.argsort(-values)[:3])):
        side, offset = (("right", (-4, 2)), ("center", (0, 6)), ("left", (4, -8)))[place]
        label = _text(result.labels[index])
        ax.annotate(label, (index, values[index]), offset, textcoords="offset points", ha=side)
    ax.margins(0.12, 0.08)
    return _finish(ax, "observation", "posterior variance of its log-likelihood")


def rate_distortion(result: Any, ax: "Axes | None" = None) -> "Axes":
    ax = _axes(ax)
    loss, rate, converged = map(np.ravel, (result.distortion, result.rate, result.converged))
    order = np.argsort(loss)
    ax.plot(loss[order], rate[order], "o-", c=BLUE, ms=3)
    if not converged.all():
        ax.plot(loss[~converged], rate[~converged], "x", c="black", ms=8, label="not converged")
    return _finish(ax, "expected distortion", "rate (nats)")


def _is_geometric(x: np.ndarray) -> bool:
    return len(x) > 2 and x.min() > 0 and np.allclose(x[1:] / x[:-1], x[1] / x[0], rtol=1e-4)


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(6.4, 4.2), layout="constrained")[1]


def _column(report: Any, quantity: str | None) -> int:
    labels = report.findings.changes.labels
    if quantity is None:
        return int(next(iter(report.findings.changes.largest(1)[1]), 0))
    if quantity not in labels:
        raise unknown_name(quantity, labels, "quantity")
    return labels.index(quantity)


def _label_rows(ax: "Axes", labels: list[str], total: int, what: str) -> None:
    ax.set_yticks(range(len(labels)), list(map(_text, labels)))
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.set_ylabel(what + (f" ({len(labels)} of {total:,})" if total > len(labels) else ""))


def _finish(ax: "Axes", xlabel: str, ylabel: str | None = None, place: Any = "best") -> "Axes":
    ax.set_xlabel(_text(xlabel))
    if ylabel is not None:
        ax.set_ylabel(_text(ylabel))
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc=place, fontsize="small", framealpha=0.9)
    return ax


def _text(name: str) -> str:
    """Matplotlib would read a name with dollar signs as mathematics."""
    return name.replace("$", r"\$")
