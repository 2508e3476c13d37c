"""A result is data, and the work behind it is done once."""

import copy
import dataclasses
import logging
import pickle
import re
from collections import Counter

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import lpi
from tests.common import exponential_example, fit, generator


def test_results_pickle_and_copy(eight_schools):
    for source in (eight_schools, exponential_example()):
        report = lpi.influence(source)
        for other in (pickle.loads(pickle.dumps(report)), copy.deepcopy(report)):
            with jax.no_tracing(True):
                assert str(other) == str(report) and other.to_json() == report.to_json()
    assert "<img" in other.to_html()
    for result in (lpi.tipping_point(eight_schools, "mu", 4), lpi.case_influence(eight_schools)):
        assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_reusing_an_array_changes_nothing():
    draws = generator().normal(1, 0.5, (4, 1000))
    mean, problem = draws.mean(), lpi.from_draws({"m": draws}, {"m": dist.Normal()})
    report = lpi.influence(problem)
    draws += 2
    for found in (report, lpi.influence(problem)):
        assert found.changes.loc[("base", "m"), "mean"] == pytest.approx(mean)
    with pytest.raises(dataclasses.FrozenInstanceError):
        problem.prior = None


def test_one_trace_and_no_program_compiled_twice(caplog, monkeypatch):
    calls = []

    def model(y):
        calls.append(None)
        mu, sigma = sample("mu", dist.Normal()), sample("sigma", dist.HalfNormal(2))
        sample("y", dist.Normal(mu, sigma), obs=y)

    mcmc = fit(model, np.array([1.9, 0.4, 2.7, 1.1, 3.0, 1.6]), draws=3000)
    calls.clear()
    programs, compile_one = Counter(), jax._src.compiler.compile_or_get_cached

    def counted(backend, module, *rest, **options):
        programs[re.sub(r"@jit_\w+", "", str(module))] += 1
        return compile_one(backend, module, *rest, **options)

    monkeypatch.setattr(jax._src.compiler, "compile_or_get_cached", counted)
    with caplog.at_level(logging.ERROR):
        assert "carried" in set(lpi.influence(mcmc).changes["route"])
        for_report = len(programs)
        assert lpi.sweep(mcmc, {"mu.scale": np.geomspace(0.2, 5, 9)}).reliable.all()
    assert len(calls) == 1 and set(programs.values()) == {1}
    assert 0 < for_report <= 8 and for_report < len(programs)


def test_a_file_keeps_its_mode_and_a_read_only_one_is_refused(tmp_path):
    report, path = lpi.influence(exponential_example()), tmp_path / "report.json"
    path.touch(0o600)
    report.to_json(path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o400)
    with pytest.raises(lpi.InputError, match="read-only"):
        report.to_markdown(path)
    assert path.read_text().startswith("{")
