import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import lpi
from tests.common import exponential_example, generator

NAMES = ["<script>alert(1)</script>", r"a_b%|$\x$"]


@pytest.fixture(scope="module")
def awkward():
    draws = generator(0).normal(size=(2, 2000))
    return lpi.influence(
        lpi.from_draws(dict(zip(NAMES, draws, strict=True)), dict.fromkeys(NAMES, dist.Normal()))
    )


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_names_stay_text(awkward):
    for page in (Page(awkward.to_html()), Page(awkward._repr_html_())):
        assert "script" not in dict(page.tags) and all(name in page.text for name in NAMES)
    markdown, latex = awkward.to_markdown(), awkward.to_latex()
    assert "<script" not in markdown and r"a\_b%\|\$\\x\$" in markdown
    assert r"a\_b\%\textbar{}\$\textbackslash{}x\$" in latex and latex.isascii()


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_in_a_browser(awkward, tmp_path):
    probe = (
        "<script>onload = () => document.title = [...document.images].map(i => i.naturalWidth > "
        "0)</script>"
    )
    (tmp_path / "page.html").write_text(
        awkward.to_html().replace("</body>", probe + "</body>"), encoding="utf-8"
    )
    flags = [
        "headless",
        "disable-gpu",
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
        "dump-dom",
        f"user-data-dir={tmp_path / 'profile'}",
    ]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "page.html").as_uri()]
    page = Page(
        subprocess.run(
            command, capture_output=True, encoding="utf-8", timeout=120, check=True
        ).stdout
    )
    assert "true,true,true,true" in page.text and NAMES[0] in page.text and "McCulloch" in page.text
    assert [tag for tag, _ in page.tags].count("script") == 1
    assert all(
        found.get("src", "data:").startswith("data:") and "href" not in found
        for _, found in page.tags
    )


def test_json_is_strict(awkward):
    content = json.loads(awkward.to_json(), parse_constant=pytest.fail)
    assert content["format_version"] == 1 and content["predictive"] is None
    assert (
        content["posterior"]["ratio"] == awkward.posterior.ratio
        and content["labels"] == awkward.labels
    )
    assert content["gradient"][NAMES[1]] == awkward.gradient.loc[NAMES[1]].to_dict()
    assert any(
        row["status"] == "needs a refit" and row["mean"] is None for row in content["changes"]
    )


def test_a_failed_write_leaves_nothing_behind(awkward, tmp_path):
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "folder", tmp_path / "missing" / "a.md"):
        with pytest.raises(lpi.InputError, match="Cannot write"):
            awkward.to_markdown(path)
    assert awkward.to_latex(tmp_path / "a.tex") == (tmp_path / "a.tex").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tex", "folder"]


def draw(plot, result, **options):
    figure = Figure()
    ax = plot(result, figure.subplots(), **options)
    figure.draw_without_rendering()
    assert ax.get_xlabel() and ax.get_ylabel()
    return ax


def test_plots_show_their_results(eight_schools):
    plot, problem = lpi.plot, exponential_example()
    report = lpi.influence(problem)
    q, c = draw(plot.calibration, report).lines[0].get_data()
    assert np.interp(0.65, q, c) == pytest.approx(0.97177, abs=1e-3)
    assert (
        draw(plot.path, lpi.path(problem), calibrated=True).get_legend_handles_labels()[1][2]
        == "local slope 23.4"
    )
    assert [bar.get_width() for bar in draw(plot.ranking, report).patches] == sorted(
        report.summary()["ratio"]
    )[::-1]
    assert draw(plot.changes, report).get_yticklabels()[1].get_text() == "rho 10 → 5"
    lines = draw(plot.worst_change, report).lines
    assert_allclose(
        [np.average(line.get_xdata(), weights=line.get_ydata()) for line in lines[2:]],
        [1, 65 / 35],
        rtol=0.01,
    )

    swept = lpi.sweep(eight_schools, {"mu.loc": [0, 1, 40], "mu.scale": [4, 5]}, max_refits=0)
    assert "unreliable" in draw(plot.sweep, swept, quantity="mu").get_legend_handles_labels()[1]
    (marks,) = draw(plot.sweep, swept, variable="prior_kl", **{"mu.scale": 5}).collections
    assert [segment[0, 0] for segment in marks.get_segments()] == [40]
    assert draw(plot.tipping_point, lpi.tipping_point(eight_schools, "mu", 3)).lines[
        -1
    ].get_ydata() == pytest.approx(3, abs=0.02)
    named = draw(plot.case_influence, lpi.case_influence(eight_schools)).texts
    assert max(named, key=lambda text: text.xy[1]).get_text() == "y[6]"
    curve = lpi.information.rate_distortion([0.5, 0.5], 1 - np.eye(2), slope=[0, 1, 30])
    assert draw(plot.rate_distortion, curve).lines[0].get_ydata()[0] == pytest.approx(np.log(2))
