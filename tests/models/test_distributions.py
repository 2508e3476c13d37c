"""Every NumPyro distribution, as a prior: checked against finite differences, or refused."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import constraints, transforms
from numpyro.distributions.distribution import validation_enabled
from scipy import stats

import lpi
from lpi.runtime.compiling import compiled
from tests.common import assert_within, generator, jax_key

A = np.array
COVARIANCE, CORRELATION = A([[2.0, 0.5], [0.5, 1.0]]), A([[1, 0.3], [0.3, 1]])
FACTOR = np.linalg.cholesky(COVARIANCE)
PLACED = {"loc": 0.4, "scale": 1.5}
SHAPES = {"concentration1": 2.0, "concentration0": 3.0}
RATED = {"concentration": 2.5, "rate": 1.5}


def plain(name, fixed=(), **values):
    return lambda **moved: getattr(dist, name)(**dict(fixed), **moved), values


def around(name, base, values, **fixed):
    return lambda **moved: getattr(dist, name)(base(**moved), **fixed), values


def gated(name, gate, value):
    def family(rate, **moved):
        return getattr(dist, name)(dist.Poisson(rate), moved[gate])

    return family, {"rate": 2.0, gate: value}


PLAIN = {
    **dict.fromkeys(
        ["Cauchy", "Gumbel", "Laplace", "LogNormal", "Logistic", "Normal", "SoftLaplace"], PLACED
    ),
    **dict.fromkeys(["Beta", "Kumaraswamy"], SHAPES),
    **dict.fromkeys(["Gamma", "GammaPoisson", "Gompertz", "InverseGamma"], RATED),
    **dict.fromkeys(["BernoulliLogits", "GeometricLogits"], {"logits": 0.3}),
    **dict.fromkeys(["BernoulliProbs", "GeometricProbs"], {"probs": 0.3}),
    **dict.fromkeys(["HalfCauchy", "HalfNormal"], {"scale": 2.0}),
    **dict.fromkeys(["Exponential", "Poisson"], {"rate": 2.0}),
    **dict.fromkeys(["HurdlePoisson", "ZeroInflatedPoisson"], {"gate": 0.3, "rate": 2.0}),
    **dict.fromkeys(
        ["Wishart", "InverseWishartCholesky"], {"concentration": 5.0, "scale_matrix": COVARIANCE}
    ),
    "WishartCholesky": {"concentration": 5.0, "rate_matrix": COVARIANCE},
    "InverseWishart": {"concentration": 5.0, "scale_tril": FACTOR},
    "AsymmetricLaplace": PLACED | {"asymmetry": 1.3},
    "AsymmetricLaplaceQuantile": PLACED | {"quantile": 0.3},
    "BetaNegativeBinomial": {"concentration1": 6.0, "concentration0": 7.0, "n": 3.0},
    "BetaProportion": {"mean": 0.3, "concentration": 5.0},
    "CategoricalLogits": {"logits": A([0.1, 0.5, -0.3])},
    "CategoricalProbs": {"probs": A([0.2, 0.3, 0.5])},
    "Chi2": {"df": 4.0},
    "CirculantNormal": {"loc": A([0.1, 0.2, 0.3]), "covariance_rfft": jnp.array([2.0, 1.0])},
    "Dagum": {"concentration": 2.0, "sharpness": 3.0, "scale": 1.5},
    "Dirichlet": {"concentration": A([2.0, 3.0, 1.5])},
    "LowRankMultivariateNormal": {
        "loc": A([0.1, 0.2, 0.3]),
        "cov_factor": A([[1.0], [0.8], [-0.9]]),
        "cov_diag": A([0.5, 0.6, 0.7]),
    },
    "MatrixNormal": {
        "loc": A([[0.1, 0.2], [0.3, 0.4]]),
        "scale_tril_row": FACTOR,
        "scale_tril_column": FACTOR,
    },
    "MultivariateNormal": {"loc": A([0.1, 0.2]), "precision_matrix": COVARIANCE},
    "MultivariateStudentT": {"df": 4.0, "loc": A([0.1, 0.2]), "scale_tril": FACTOR},
    "NegativeBinomial2": {"mean": 3.0, "concentration": 2.0},
    "NegativeBinomialLogits": {"total_count": 3.0, "logits": 0.2},
    "NegativeBinomialProbs": {"total_count": 3.0, "probs": 0.4},
    "OrderedLogistic": {"predictor": 0.3, "cutpoints": A([-1.0, 0.8])},
    "ProjectedNormal": {"concentration": A([1.0, 0.5])},
    "RelaxedBernoulliLogits": {"temperature": 2.0, "logits": 0.3},
    "SineBivariateVonMises": {
        "phi_loc": 0.1,
        "psi_loc": 0.2,
        "phi_concentration": 2.0,
        "psi_concentration": 3.0,
        "correlation": 0.5,
    },
    "StudentT": PLACED | {"df": 4.0},
    "VonMises": {"loc": 0.4, "concentration": 2.0},
    "Weibull": {"scale": 1.5, "concentration": 2.0},
}
CHECKED = {name: plain(name, **values) for name, values in PLAIN.items()} | {
    "BetaBinomial": plain(
        "BetaBinomial", {"total_count": 6}, concentration1=2.2, concentration0=3.1
    ),
    "BinomialLogits": plain("BinomialLogits", {"total_count": 6}, logits=0.3),
    "BinomialProbs": plain("BinomialProbs", {"total_count": 6}, probs=0.3),
    "CAR": plain(
        "CAR",
        {"adj_matrix": A([[0, 1.0, 0], [1, 0, 1], [0, 1, 0]])},
        loc=A([0.1, 0.2, 0.3]),
        correlation=0.5,
        conditional_precision=2.0,
    ),
    "DirichletMultinomial": plain(
        "DirichletMultinomial", {"total_count": 6}, concentration=A([2.0, 3.0, 1.5])
    ),
    "DoublyTruncatedPowerLaw": plain(
        "DoublyTruncatedPowerLaw", {"low": 1.0, "high": 5.0}, alpha=-1.5
    ),
    "GaussianRandomWalk": plain("GaussianRandomWalk", {"num_steps": 4}, scale=1.5),
    "GaussianStateSpace": plain(
        "GaussianStateSpace",
        {"num_steps": 3},
        transition_matrix=CORRELATION / 2,
        scale_tril=FACTOR,
        initial_value=A([0.1, 0.2]),
    ),
    "LKJ": plain("LKJ", {"dimension": 3}, concentration=2.0),
    "LKJCholesky": plain(
        "LKJCholesky", {"dimension": 3, "sample_method": "cvine"}, concentration=2.0
    ),
    "Levy": plain("Levy", {"loc": 0.5}, scale=1.5),
    "LowerTruncatedPowerLaw": plain("LowerTruncatedPowerLaw", {"low": 1.0}, alpha=-2.5),
    "MultinomialLogits": plain("MultinomialLogits", {"total_count": 6}, logits=A([0.1, 0.5, -0.3])),
    "MultinomialProbs": plain("MultinomialProbs", {"total_count": 6}, probs=A([0.2, 0.3, 0.5])),
    "Pareto": plain("Pareto", {"scale": 1.5}, alpha=2.0),
    "ZeroSumNormal": plain("ZeroSumNormal", {"event_shape": (4,)}, scale=1.5),
    "ExpandedDistribution": around(
        "ExpandedDistribution", dist.Logistic, PLACED, batch_shape=(2, 3)
    ),
    "FoldedDistribution": around(
        "FoldedDistribution", dist.StudentT, {"df": 4.0, "loc": 2.0, "scale": 1.0}
    ),
    "Independent": around(
        "Independent",
        dist.Logistic,
        {"loc": A([0.1, 0.2]), "scale": 1.5},
        reinterpreted_batch_ndims=1,
    ),
    "MaskedDistribution": around(
        "MaskedDistribution", dist.Logistic, PLACED, mask=A([True, False, True])
    ),
    "LeftTruncatedDistribution": around("LeftTruncatedDistribution", dist.Cauchy, PLACED, low=-1.0),
    "RightTruncatedDistribution": around(
        "RightTruncatedDistribution", dist.Laplace, PLACED, high=2.0
    ),
    "TwoSidedTruncatedDistribution": around(
        "TwoSidedTruncatedDistribution", dist.Normal, PLACED, low=-1.0, high=2.0
    ),
    "LeftTruncatedGamma": around("LeftTruncatedGamma", dist.Gamma, RATED, low=0.5),
    "RightTruncatedGamma": around("RightTruncatedGamma", dist.Gamma, RATED, high=3.0),
    "TwoSidedTruncatedGamma": around(
        "TwoSidedTruncatedGamma", dist.Gamma, RATED, low=0.5, high=3.0
    ),
    "HurdleLogits": gated("HurdleLogits", "gate_logits", 0.3),
    "HurdleProbs": gated("HurdleProbs", "gate", 0.3),
    "ZeroInflatedLogits": gated("ZeroInflatedLogits", "gate_logits", 0.3),
    "ZeroInflatedProbs": gated("ZeroInflatedProbs", "gate", 0.3),
    "EulerMaruyama": (
        lambda **p: dist.EulerMaruyama(jnp.arange(3.0), lambda x, t: (-x, 1.0), dist.Normal(**p)),
        PLACED,
    ),
    "GaussianCopula": (
        lambda rate, correlation_cholesky: dist.GaussianCopula(
            dist.Exponential(rate), correlation_cholesky=correlation_cholesky
        ),
        {"rate": 2.0, "correlation_cholesky": np.linalg.cholesky(CORRELATION)},
    ),
    "MixtureSameFamily": (
        lambda probs, loc, scale: dist.MixtureSameFamily(
            dist.Categorical(probs), dist.Normal(loc, scale)
        ),
        {"probs": A([0.7, 0.3]), "loc": A([0.0, 3.0]), "scale": A([1.0, 1.0])},
    ),
    "MixtureGeneral": (
        lambda probs, **p: dist.MixtureGeneral(
            dist.Categorical(probs),
            [dist.HalfNormal(p["component0.scale"]), dist.Exponential(p["component1.rate"])],
        ),
        {"probs": A([0.7, 0.3]), "component0.scale": 1.0, "component1.rate": 0.1},
    ),
    "SineSkewed": (
        lambda loc, concentration, skewness: dist.SineSkewed(
            dist.VonMises(loc, concentration).expand([1]).to_event(1), skewness
        ),
        {"loc": 0.4, "concentration": 0.8, "skewness": A([0.7])},
    ),
    "TransformedDistribution": (
        lambda df, loc, scale: dist.TransformedDistribution(
            dist.StudentT(df), [transforms.AffineTransform(loc, scale), transforms.ExpTransform()]
        ),
        PLACED | {"df": 6.0},
    ),
}
BOUNDED = {
    "Uniform": (lambda: dist.Uniform(-1, 2), ["x.low", "x.high"]),
    "LogUniform": (lambda: dist.LogUniform(1, 5), ["x.low", "x.high"]),
}
REFUSED = {
    "Delta": (lambda: dist.Delta(1.0), "point mass"),
    "DiscreteUniform": (lambda: dist.DiscreteUniform(0, 5), "no real-valued constants"),
    "ImproperUniform": (lambda: dist.ImproperUniform(constraints.real, (), ()), "flat prior"),
    "TruncatedPolyaGamma": (lambda: dist.TruncatedPolyaGamma(), "no real-valued constants"),
    "GaussianCopulaBeta": (lambda: dist.GaussianCopulaBeta(2.0, 3.0, CORRELATION), "gradient"),
    "HurdleGamma": (lambda: dist.HurdleGamma(0.3, 2.0), "point mass"),
    "HurdleLogNormal": (lambda: dist.HurdleLogNormal(0.3), "point mass"),
    "LeftCensoredDistribution": (
        lambda: dist.LeftCensoredDistribution(dist.Normal(), True),
        "censor",
    ),
    "RightCensoredDistribution": (
        lambda: dist.RightCensoredDistribution(dist.Normal(), True),
        "censor",
    ),
    "IntervalCensoredDistribution": (
        lambda: dist.IntervalCensoredDistribution(dist.Normal(), False, False),
        "censor",
    ),
}
NOT_PRIORS = {"Distribution", "Unit"}


def test_every_class_is_accounted_for():
    classes = {
        name
        for name, kind in vars(dist).items()
        if inspect.isclass(kind) and issubclass(kind, dist.Distribution)
    }
    assert not classes - {*CHECKED, *BOUNDED, *REFUSED, *NOT_PRIORS}


def draws_of(name, member, count):
    """By SciPy where NumPyro's sampler needs TensorFlow Probability."""
    if "TruncatedGamma" in name:
        draws = generator(0).gamma(2.5, 1 / 1.5, 3 * count)
        return draws[member.support(draws)][:count]
    if name == "GaussianCopula":
        levels = stats.norm.cdf(generator(0).multivariate_normal([0, 0], CORRELATION, count))
        return stats.expon.ppf(levels) / 2
    return jax.jit(lambda key: member.sample(key, (count,)))(jax_key(1))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CHECKED if hasattr(dist, name)])
def test_scores_and_information(name):
    family, values = CHECKED[name]
    with jax.enable_x64(True), validation_enabled(False):
        member = family(**values)
        draws = np.asarray(draws_of(name, member, 20_000))
    problem = lpi.from_draws({"x": draws[None]}, {"x": member})
    assert sorted(problem.hyper) == sorted(f"x.{key}" for key in values), problem.skipped
    layout = problem.layout

    @compiled
    def log_density(step):
        moved = layout.shift(layout.values, step)
        each = family(
            **{key: moved[f"x.{key}"].reshape(np.shape(values[key])) for key in values}
        ).log_prob(draws)
        return each.reshape(len(draws), -1).sum(axis=1)

    scores = (
        np.stack([log_density(h) - log_density(-h) for h in 1e-6 * np.eye(layout.size)], axis=1)
        / 2e-6
    )
    assert_allclose(problem.posterior.scores[0], scores, rtol=1e-4, atol=1e-5)
    products = scores[:, :, None] * scores[:, None, :]
    error = np.hypot(products.std(axis=0) / np.sqrt(len(draws)), problem.prior.fisher.mcse)
    assert_within(problem.prior.fisher.matrix, products.mean(axis=0), error + 1e-9, sigmas=4.5)


@pytest.mark.parametrize("name", BOUNDED)
def test_bounds_stay_out_of_the_eigenproblem(name):
    make, expected = BOUNDED[name]
    report = lpi.influence(lpi.from_draws({"x": generator(0).uniform(1, 2, 1000)}, {"x": make()}))
    assert report.posterior is None and list(report.bounds.index) == expected
    assert "nothing to perturb" in str(report)


@pytest.mark.parametrize("name", [name for name in REFUSED if hasattr(dist, name)])
def test_refusals_give_a_reason_and_spare_the_rest(name):
    member, reason = REFUSED[name][0](), REFUSED[name][1]
    draws = {
        "x": jnp.ones((1, 1000, *member.shape())),
        "y": generator(0).normal(size=(1, 1000)),
    }
    problem = lpi.from_draws(draws, {"x": member, "y": dist.Normal()})
    assert reason in problem.skipped["x"] and list(problem.hyper) == ["y.loc", "y.scale"]
