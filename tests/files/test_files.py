"""Draws and data, as other samplers, people and spreadsheets save them."""

import re

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import lpi
from lpi.files.draw_formats import load
from lpi.models.data_files import read_data
from tests.common import IGNORE_DOUBTS, assert_within, dirichlet_fisher, eigenvalues, generator

rng = generator(0)
BETA, SIGMA = rng.normal(size=(2, 300, 2)).round(4), rng.gamma(9, 0.1, (2, 300)).round(4)
PRIOR = {"beta": dist.Normal(0, 2), "sigma": dist.HalfNormal(1)}
TABLE = pd.DataFrame(
    {".chain": np.repeat([1, 2], 300), ".iteration": np.tile(np.arange(300), 2)}
    | {"beta[1]": BETA[..., 0].ravel(), "beta[2]": BETA[..., 1].ravel(), "sigma": SIGMA.ravel()}
)
CLEAN = TABLE.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)
STAN = (
    "# method = sample (Default)\n#   num_samples = 300\n#   num_warmup = 3\n#   save_warmup "
    "= true\n"
)


def assert_clean(draws):
    assert_array_equal(draws["beta"], BETA)
    assert_array_equal(draws["sigma"], SIGMA)
    assert set(draws) == {"beta", "sigma"}


SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "all quoted, with an index": TABLE.to_csv(quoting=1),
    "R's write.table": TABLE.set_axis(np.arange(1, 601)).to_csv(
        sep=" ", index_label=False, quoting=2
    ),
    "R's names": CLEAN.replace("[1]", ".1.").replace("[2]", ".2."),
    "title and empty rows": f"My draws, run 3\nSaved today,,,,\n\n{HEADER}\n,,,,\n{BODY}\n\n,,,,\n",
    "spaces and letter case": HEADER.upper().replace(",", " , ") + "\n" + BODY.replace(",", ", "),
    "remarks": TABLE.assign(note="checked").to_csv(index=False),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "shuffled": TABLE.sample(frac=1, axis=1, random_state=1)
    .sample(frac=1, random_state=1)
    .to_csv(index=False),
}


@pytest.mark.parametrize("form", SAME)
def test_forms_of_one_csv(tmp_path, form):
    (tmp_path / "draws.csv").write_bytes(SAME[form].encode())
    assert_clean(load(tmp_path / "draws.csv", PRIOR).values)


REFUSED = {
    "no rows": "",
    "header row": BODY,
    "two columns named": CLEAN.replace("beta[2]", "sigma"),
    "do not fill an array": CLEAN.replace("beta[2]", "beta[3]"),
    "different lengths": CLEAN + "1,2,3,4,5,6\n",
    "holds 'oops'": CLEAN + "2,300,oops,1,1\n",
    "cut short": CLEAN + "2,300,0.5",
    "chains in": CLEAN + "2,300,1,1,1\n",
    "decimal marks": "sigma\n0,5\n0,7\n1,25\n",
    "thousands separator": "sigma\tbeta\n1,250\t2\n3,100\t4\n",
    "mixes points and commas": "sigma;beta\n1.5;2,5\n",
    "promises 303": STAN + CLEAN,
    "not MCMC": "# method = variational\n" + CLEAN,
}


@pytest.mark.parametrize("message", REFUSED)
def test_damaged_or_ambiguous_csv(tmp_path, message):
    (tmp_path / "draws.csv").write_text(REFUSED[message])
    with pytest.raises(lpi.InputError, match=message):
        lpi.from_draws(tmp_path / "draws.csv", PRIOR)


def test_cmdstan_chains_with_saved_warmup(tmp_path):
    for chain in range(2):
        rows = np.column_stack([-np.ones(300), np.arange(300) < 2, BETA[chain], SIGMA[chain]])
        draws = "".join(",".join(map(str, row)) + "\n" for row in rows)
        text = (
            STAN
            + "lp__,divergent__,beta.1,beta.2,sigma\n"
            + "0,1,9,9,9\n" * 3
            + "# Adaptation terminated\n"
        )
        (tmp_path / f"{chain}.csv").write_text(text + draws + "#\n#  Elapsed Time: 1 s\n")
    found = load(sorted(tmp_path.iterdir()), PRIOR)
    assert_clean(found.values)
    assert found.divergences == 4


def test_a_variable_written_as_text_is_not_taken_for_a_remark():
    table = TABLE.assign(**{"beta[2]": "(1.5)"})
    with pytest.raises(lpi.InputError, match="not a plain number"):
        load(table, PRIOR)


def tree(**groups):
    posterior = {
        "beta": (("term", "chain", "draw"), np.moveaxis(BETA, -1, 0)),
        "sigma": (("chain", "draw"), SIGMA),
    }
    return xr.DataTree.from_dict(
        {"posterior": xr.Dataset(posterior, {"term": ["age", "dose"]})} | groups
    )


def test_trees_frames_and_netcdf(tmp_path):
    tree().to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    for source in (
        TABLE,
        TABLE.set_index([".chain", ".iteration"]),
        tree(),
        tree()["posterior"].to_dataset(),
        str(tmp_path / "fit.nc"),
    ):
        assert_clean(load(source, PRIOR).values)
    report = lpi.influence(lpi.from_draws(tree(), PRIOR, elementwise=["beta"]))
    assert list(report.quantities.index) == ["beta[age]", "beta[dose]", "sigma"]
    assert report.labels[:2] == ["beta.loc[age]", "beta.loc[dose]"]
    assert "count from 0" in str(lpi.influence(lpi.from_draws(TABLE, PRIOR)))


def test_quantities_by_label():
    problem = lpi.from_draws(tree(), PRIOR)
    found = lpi.influence(problem, quantities=["beta[dose]", "sigma"]).quantities["mean"]
    assert found.to_dict() == pytest.approx(
        {"beta[dose]": BETA[..., 1].mean(), "sigma": SIGMA.mean()}
    )
    for quantities, message in [
        (["beta[2]"], "beta.age., beta.dose."),
        ({"last": lambda draw: draw["beta"][2]}, "index 2 is out of bounds"),
        (["beta", {}], "must map names"),
    ]:
        with pytest.raises(lpi.InputError, match=message):
            lpi.influence(problem, quantities)


def test_case_influence_from_a_saved_log_likelihood(tmp_path):
    terms = -((BETA[..., :1] - np.arange(3)) ** 2) / 2
    saved = tree(log_likelihood=xr.Dataset({"y": (("chain", "draw", "row"), terms)}))
    saved.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    for source in (tmp_path / "fit.nc", {"beta": BETA, "sigma": SIGMA, "log_lik": terms}):
        found = lpi.case_influence(lpi.from_draws(source, PRIOR))
        assert_allclose(found.pointwise, terms.var(axis=(0, 1), ddof=1))


def test_a_saved_log_prior_checks_the_stated_one():
    saved = tree(log_prior=xr.Dataset({"sigma": (("chain", "draw"), -(SIGMA**2) / 2)}))
    assert lpi.from_draws(saved, PRIOR).hyper["sigma.scale"] == 1
    with pytest.raises(lpi.InputError, match="stated for sigma does not match"):
        lpi.from_draws(saved, {"sigma": dist.HalfNormal(1.2)})
    table = TABLE.assign(lprior=(-(SIGMA**2) / 2 - (BETA**2).sum(-1) / 8).ravel())
    assert not lpi.influence(lpi.from_draws(table, PRIOR)).warnings
    with pytest.raises(lpi.InputError, match="do not add up"):
        lpi.from_draws(table, PRIOR | {"beta": dist.Normal(0, 3)})


def test_a_normal_prior_on_a_positive_parameter():
    draws = {"tau": np.abs(rng.normal(size=2000))}
    with pytest.warns(lpi.ReliabilityWarning, match="pile up against zero"):
        assert "HalfNormal" in str(lpi.influence(lpi.from_draws(draws, {"tau": dist.Normal(0, 2)})))


def test_data_files(tmp_path):
    def model(y, group, scale=1):
        pass

    (tmp_path / "data.csv").write_text("Trial\nid;Y;Group\n1;0,5;b\n;;\n2;-1,5;A\n3;2;B\n")
    found = read_data(tmp_path / "data.csv", model)
    assert {name: value.tolist() for name, value in found.items()} == {
        "y": [0.5, -1.5, 2],
        "group": [1, 0, 1],
    }
    late = "# wards\ny;group\n" + "1;Ward #1\n" * 50 + "0,5;Ward #2\n"
    (tmp_path / "data.csv").write_text(late)
    assert [value[-1] for value in read_data(tmp_path / "data.csv", model).values()] == [0.5, 1]
    (tmp_path / "data.csv").write_text("y,group\n1,São  Luís\n2,Sa\u0303o Luís\n", "utf-8")
    assert read_data(tmp_path / "data.csv", model)["group"].tolist() == [0, 0]
    for name, text, message in [
        ("a.csv", "y;group\n" + "900;1\n" * 50 + "1.250;1\n", "thousands separator"),
        ("a.csv", "y,group\n1,\n2,1\n", "empty in data row 1"),
        ("a.csv", "y,group\n1,1\n2x,1\n", "'2x'"),
        ("a.csv", "y,group\n1,east\n2,east.\n", "one way"),
        ("a.json", '{"y": [1]}', "needs group"),
        ("a.json", '{"y": [1, null], "group": 1}', "null"),
        ("a.json", '{"y": 1,}', "not valid JSON"),
    ]:
        (tmp_path / name).write_text(text)
        with pytest.raises(lpi.InputError, match=message):
            read_data(tmp_path / name, model)


def test_data_keep_their_meaning_in_jax(tmp_path):
    def model(x, group, flag, n=None):
        numpyro.factor("y", jnp.square(x) + jnp.zeros(200)[group] + jnp.where(~flag, 1, 0))

    (tmp_path / "a.csv").write_text("x,group,flag\n70000,150.0,TRUE\n5000000000,0,false\n")
    (tmp_path / "a.json").write_text(
        '{"x": [70000, 5e9], "group": [150.0, 0], "flag": [true, false]}'
    )
    for name in ("a.csv", "a.json"):
        found = read_data(tmp_path / name, model)
        assert_allclose(jnp.square(found["x"]), [49e8, 25e18], rtol=1e-6)
        assert jnp.arange(200)[found["group"]].tolist() == [150, 0]
        assert (~found["flag"]).tolist() == [False, True]

    told = []
    (tmp_path / "a.csv").write_text("Survey\narm,y\ntreated,yes\ncontrol,no\n")
    assert read_data(tmp_path / "a.csv", lambda y: None, told.append)["y"].tolist() == [1, 0]
    assert told == ["Coded y: no = 0, yes = 1."]
    with pytest.raises(lpi.InputError, match="compares a column with 'treated'"):
        read_data(tmp_path / "a.csv", lambda arm: arm == "treated")


@pytest.mark.filterwarnings(IGNORE_DOUBTS)
def test_reference_files(reference_data):
    stan = reference_data / "cmdstan"
    found = lpi.influence(
        lpi.from_draws(sorted(stan.glob("bern-?.csv")), {"theta": dist.Beta(1, 1)})
    ).posterior
    assert_within(
        found.ratio, eigenvalues(dirichlet_fisher([3, 9]), dirichlet_fisher([1, 1]))[0], found.mcse
    )
    problem = lpi.from_draws(
        sorted(stan.glob("logistic_output_?.csv")), {"beta": dist.Cauchy(0, 2.5)}
    )
    assert problem.posterior.draws.values["beta"].shape == (4, 100, 2)

    table = pd.read_csv(stan / "multidim_vars.csv", comment="#")
    draws = lpi.from_draws(
        stan / "multidim_vars.csv", {"beta": dist.Cauchy(0, 2.5)}
    ).posterior.draws.values
    for column in table.filter(like="y_rep"):
        assert_array_equal(
            draws["y_rep"][(0, ..., *(int(i) - 1 for i in re.findall(r"\d+", column)))],
            table[column],
        )

    for name, message in {
        "output_bad_cols": "different lengths",
        "output_bad_rows": "damaged",
        "eta_big_output": "variational",
        "bernoulli-pathfinder": "pathfinder",
        "absent": "Cannot read",
    }.items():
        with pytest.raises(lpi.InputError, match=message):
            lpi.from_draws(stan / f"{name}.csv", {"theta": dist.Beta(1, 1)})

    prior = {"mu": dist.Normal(0, 1), "sigma": dist.HalfNormal(2.5)}
    report = lpi.influence(lpi.from_draws(reference_data / "arviz" / "univariate_normal.nc", prior))
    assert report.posterior.eigenvalues[0] == pytest.approx(8.165, abs=5e-4) and "conflicts" in str(
        report
    )


def test_export_runs_under_psense(eight_schools):
    from arviz_stats import psense

    exported = lpi.to_arviz(eight_schools)
    mu = exported["posterior"]["mu"].values
    assert set(exported["log_prior"]) == {"mu", "tau"} and exported["log_likelihood"][
        "y"
    ].shape == (4, 2000, 8)
    assert_allclose(exported["log_prior"]["mu"], dist.Normal(0, 5).log_prob(mu), rtol=1e-5)
    assert psense(exported, var_names="mu")["mu"] > 0.05
    assert lpi.from_draws(exported, {"mu": dist.Normal(0, 5)}).hyper["mu.scale"] == 5
