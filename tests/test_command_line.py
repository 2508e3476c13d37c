import json
import subprocess
import sys

import numpy as np
import pytest

from lpi.__main__ import main
from tests.common import ROOT, assert_within, generator

MODEL, DATA = (str(ROOT / "notebooks" / f"eight_schools.{suffix}") for suffix in ("py", "json"))
COUNTS_FROM_ONE = """import numpyro, numpyro.distributions as d
def model(sigma):
    a = numpyro.sample("a", d.Normal().expand([2]))
    numpyro.sample("y", d.Normal(a[sigma]), obs=1.0)"""


def test_eight_schools(tmp_path):
    command = [
        sys.executable,
        "-m",
        "lpi",
        MODEL,
        "--data",
        DATA,
        "--json",
        "--predictive",
        "y",
        "--html",
        "r.html",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True)
    content = json.loads(done.stdout)
    assert_within(content["posterior"]["ratio"], 1.231931, content["posterior"]["mcse"])
    assert 0 < content["predictive"]["ratio"] < 0.1 and "Fitting" in done.stderr
    assert "mu ~ Normal" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_data_outside_the_support(tmp_path, capsys):
    (tmp_path / "m.py").write_text(
        "import numpyro, numpyro.distributions as d\ndef model():\n"
        "    numpyro.sample('y', d.HalfNormal(numpyro.sample('s', d.HalfNormal())), obs=-1.0)"
    )
    assert main([str(tmp_path / "m.py"), "--samples", "50", "--warmup", "50"]) == 2
    assert "data lie in the support" in capsys.readouterr().err


def test_draws_with_a_dict_of_priors(tmp_path, capfd):
    (tmp_path / "p.py").write_text(
        "import numpyro.distributions as d\nprint('hello')\nprior = {'x': d.Normal()}"
    )
    x = generator(0).normal(0, 0.5, 1000)
    np.savetxt(tmp_path / "x.csv", x, header="x", comments="")
    assert (
        main(
            [
                str(tmp_path / "p.py"),
                "--draws",
                str(tmp_path / "x.csv"),
                "--hyper",
                "x.loc",
                "--json",
            ]
        )
        == 0
    )
    assert json.loads(capfd.readouterr().out)["posterior"]["ratio"] == pytest.approx(x.var(ddof=1))


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (None, ["absent.py"], "Cannot read absent.py"),
        (None, [MODEL, "--data", "absent.json"], "Cannot read absent.json"),
        (None, [MODEL], "'sigma'"),
        (None, [MODEL, "--data", DATA, "--html", "no/r.html"], "folder does not exist"),
        (None, [MODEL, "--data", "only.json"], "observes nothing"),
        (None, [MODEL, "--data", DATA, "--predictive", "z1"], "Unknown observed site"),
        (None, [MODEL, "--data", DATA, "--hyper", "nu.loc"], "'nu.loc'"),
        (COUNTS_FROM_ONE, ["m.py", "--data", "only.json"], "index 2 is out of bounds"),
        ("x = 1", ["m.py"], "must define `model`"),
        ("def model(:", ["m.py"], "SyntaxError"),
        ("def model():\n    1 / 0", ["m.py"], "m.py, line 2: ZeroDivisionError"),
    ],
)
def test_bad_input_exits_with_a_message(tmp_path, monkeypatch, capsys, source, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(source or "")
    (tmp_path / "only.json").write_text('{"sigma": [1, 2]}')
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert message in printed.err and "Traceback" not in printed.err and not printed.out
    assert "Fitting" not in printed.err
