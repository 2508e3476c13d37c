"""The report as HTML: a fragment for notebooks, or a self-contained page with plots."""

import base64
import io
from collections.abc import Callable
from typing import Any

from lpi.report import figures, narrative
from lpi.report.methods import methods
from lpi.report.tables import Tables

_FIGURES = {
    figures.changes: "The quantity that moves most, under each finite change of the prior.",
    figures.worst_change: "That quantity before and after the change that moves it most.",
    figures.ranking: "Each hyperparameter's influence alone, with 95% Monte Carlo intervals.",
    figures.calibration: "The worst case, with both changes read as the bias of a coin.",
}


def as_html(report: Tables, whole_page: bool) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lpi.report", "."), autoescape=True
    )
    content: dict[str, Any] = {
        "headline": narrative.headline(report.findings),
        "sections": narrative.sections(report.findings),
    }
    if not whole_page:
        return environment.get_template("sections.html").render(content)
    drawn = (
        list(_FIGURES.items())[: 4 if report.posterior else 2]
        if report.findings.changes.labels
        else []
    )
    content["figures"] = [(_image(plot, report), caption) for plot, caption in drawn]
    return environment.get_template("page.html").render(
        content, methods=methods(report.findings), skipped=report.skipped
    )


def _image(plot: Callable[..., object], report: Tables) -> str:
    from matplotlib.figure import Figure

    figure, buffer = Figure((5.6, 3.8), layout="constrained"), io.BytesIO()
    plot(report, figure.subplots())
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
