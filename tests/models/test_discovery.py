"""One answer per model however it is written, and the user's own choice of hyperparameters."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from numpyro.infer import Predictive
from numpyro.infer.reparam import LocScaleReparam
from scipy import special

import lpi
from tests.common import IGNORE_DOUBTS, assert_within, gamma_fisher, generator, jax_key

pytestmark = pytest.mark.filterwarnings(IGNORE_DOUBTS)
rng = generator(0)
# Any draws serve for these identities. They are too few for lpi to see that no model made them.
VECTOR, POSITIVE = 0.5 + 0.3 * rng.normal(size=(1, 60, 3)), rng.gamma(4, 0.3, size=(1, 60))


def from_prior(model, **options):
    draws = jax.jit(lambda key: Predictive(model, num_samples=200)(key))(jax_key(0))
    return lpi.from_draws({name: value[None] for name, value in draws.items()}, model, **options)


def observe(mean):
    """So weakly that draws from the prior are draws from the posterior."""
    sample("y", dist.Normal(mean, 1e6), obs=jnp.ones(jnp.shape(mean)))


def in_a_plate():
    with plate("p", 3):
        sample("b", dist.Normal(0, 2))


def in_a_scan():
    scan(lambda carry, _: (carry, sample("b", dist.Normal(0, 2))), 0.0, None, length=3)


SAME_PRIOR = {
    "plate": in_a_plate,
    "scan": in_a_scan,
    "expand": lambda: sample("b", dist.Normal(0, 2).expand([3])),
    "to_event": lambda: sample("b", dist.Normal(0, 2).expand([3]).to_event(1)),
    "ones": lambda: sample("b", dist.Normal(jnp.zeros(3), 2 * jnp.ones(3))),
    "sample_shape": lambda: sample("b", dist.Normal(0, 2), sample_shape=(3,)),
    "affine": lambda: sample(
        "b",
        dist.TransformedDistribution(dist.Normal().expand([3]), transforms.AffineTransform(0, 2)),
    ),
    "reparam": handlers.reparam(in_a_plate, config={"b": LocScaleReparam(0)}),
    "dict": {"b": dist.Normal(0, 2)},
}


@pytest.mark.parametrize("form", SAME_PRIOR)
def test_one_prior_written_many_ways(form):
    draws = {"b_decentered": VECTOR / 2} if form == "reparam" else {"b": VECTOR}
    report = lpi.influence(lpi.from_draws(draws, SAME_PRIOR[form]))
    assert report.hyper == {"b.loc": 0, "b.scale": 2}
    assert_allclose(report.prior_fisher, np.diag([3, 6]) / 4)
    scores = np.stack([VECTOR[0].sum(1) / 4, (VECTOR[0] ** 2).sum(1) / 8])
    assert_allclose(report.posterior.fisher, np.cov(scores), rtol=1e-5)


def ratio(draws, prior, **options):
    return lpi.influence(lpi.from_draws(draws, prior, **options)).posterior.ratio


def test_log_normal_against_the_exponential_of_a_normal():
    assert ratio({"x": POSITIVE}, {"x": dist.LogNormal(1, 2)}) == pytest.approx(
        ratio({"x": np.log(POSITIVE)}, {"x": dist.Normal(1, 2)})
    )


def hierarchy(effects, loc=True):
    def model():
        mu, tau = sample("mu", dist.Normal(0, 5)) if loc else 0, sample("tau", dist.HalfNormal(1))
        observe(effects(mu, tau))

    return model


def standard(name="z", family=dist.Normal):
    return sample(name, family().expand([3]))


HYPER = ["mu.loc", "mu.scale", "tau.scale"]
FORMS = {
    "centred": (lambda mu, tau: sample("e", dist.Normal(mu, tau).expand([3])), HYPER),
    "zero-centred": (lambda mu, tau: mu + sample("e", dist.Normal(0, tau).expand([3])), HYPER),
    "non-centred": (lambda mu, tau: mu + tau * standard(), HYPER),
    "indexed": (lambda mu, tau: mu + standard()[np.array([0, 1, 1, 2])] * jnp.sqrt(tau), HYPER),
    "precision": (lambda mu, tau: mu + standard() / tau, HYPER),
    "shared scale": (
        lambda mu, tau: mu + tau * standard() + np.ones((3, 3)) @ (standard("w") * tau),
        HYPER,
    ),
    "random walk": (lambda mu, tau: mu + tau * jnp.cumsum(standard()), HYPER),
    "kernel": (
        lambda mu, tau: (
            mu + jnp.linalg.cholesky(jnp.exp(-(1 - np.eye(3)) / tau) + 0.1 * np.eye(3)) @ standard()
        ),
        HYPER,
    ),
    "centred kernel": (
        lambda mu, tau: mu + sample("f", dist.MultivariateNormal(jnp.zeros(3), tau * np.eye(3))),
        HYPER,
    ),
    "heavy tails": (
        lambda mu, tau: mu + tau * standard(family=lambda: dist.StudentT(4)),
        [*HYPER, "z.df"],
    ),
    "centred heavy tails": (
        lambda mu, tau: sample("z", dist.StudentT(4, mu, tau).expand([3])),
        [*HYPER, "z.df"],
    ),
    "fixed scale": (lambda mu, tau: mu + 2.5 * standard(), [*HYPER, "z.scale"]),
    "centred fixed scale": (
        lambda mu, tau: sample("z", dist.Normal(mu, 2.5).expand([3])),
        [*HYPER, "z.scale"],
    ),
    "stretched": (lambda mu, tau: 2.5 * standard(), [*HYPER, "z.loc", "z.scale"]),
    "ordinary": (lambda mu, tau: mu + np.ones((2, 3)) @ standard(), [*HYPER, "z.loc", "z.scale"]),
    "scaled in one use only": (
        lambda mu, tau: (lambda z: tau * z + z**2)(standard()),
        [*HYPER, "z.loc", "z.scale"],
    ),
    "part constant": (
        lambda mu, tau: sample("e", dist.Normal(jnp.stack([1.0, mu]), 2)),
        [*HYPER, "e.loc[0]", "e.scale"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_what_is_structure(form):
    assert from_prior(hierarchy(FORMS[form][0])).layout.labels == FORMS[form][1]


@pytest.mark.slow
def test_centred_and_non_centred_forms_agree():
    mu, tau = VECTOR[..., 0] - 1, POSITIVE
    shared = {"mu": mu, "tau": tau}
    for forms, scale in [
        (("centred heavy tails", "heavy tails"), tau[..., None]),
        (("centred fixed scale", "fixed scale"), 2.5),
    ]:
        centred = ratio(
            shared | {"z": mu[..., None] + scale * VECTOR}, hierarchy(FORMS[forms[0]][0])
        )
        assert ratio(shared | {"z": VECTOR}, hierarchy(FORMS[forms[1]][0])) == pytest.approx(
            centred, rel=1e-5
        )


def test_hyper_and_exclude_override():
    model = hierarchy(FORMS["non-centred"][0])
    assert list(from_prior(model, hyper=["z", "tau.scale"]).hyper) == [
        "tau.scale",
        "z.loc",
        "z.scale",
    ]
    problem = from_prior(model, exclude="mu")
    assert list(problem.hyper) == ["tau.scale"] and "exclude" in problem.skipped["mu.loc"]
    with pytest.raises(lpi.InputError, match="Did you mean 'tau.scale'"):
        from_prior(model, hyper=["tau.scal"])


def test_elementwise():
    report = lpi.influence(lpi.from_draws({"b": VECTOR}, in_a_plate, elementwise=["b"]))
    assert report.labels == [f"b.{name}[{i}]" for name in ("loc", "scale") for i in range(3)]
    assert_allclose(report.prior_fisher, np.diag([1, 1, 1, 2, 2, 2]) / 4)


def test_information_is_averaged_over_the_parents_prior():
    def model(parent):
        precision = sample("precision", parent)
        sample("mu", dist.Normal(1, precision**-0.5))

    draws = {"precision": POSITIVE, "mu": VECTOR[..., 0]}
    found = lpi.from_draws(draws, model, (dist.Gamma(3, 2),)).prior.fisher
    assert_allclose(found.matrix[:2, :2], gamma_fisher(2, 3)[::-1, ::-1])
    assert_within(found.matrix[2, 2], 3 / 2, found.mcse[2, 2])
    assert "infinite" in lpi.from_draws(draws, model, (dist.HalfCauchy(1),)).skipped["mu.loc"]


def with_arguments(y, prior_sd=2, mode=1.0, sd=0.5):
    rate = (mode + jnp.sqrt(mode**2 + 4 * sd**2)) / (2 * sd**2)
    sigma = sample("sigma", dist.Gamma(1 + mode * rate, rate))
    b = sample("a", dist.Normal(0, prior_sd)) + sample(
        "b", dist.Normal(0, prior_sd / 2).expand([3])
    )
    sample("y", dist.Normal(b, sigma), obs=y)


DRAWS = {"sigma": POSITIVE, "a": VECTOR[..., 0] ** 2, "b": VECTOR}


@pytest.mark.slow
def test_the_models_own_arguments():
    problem = lpi.from_draws(DRAWS, with_arguments, (np.ones(3),), hyper=["prior_sd"])
    assert problem.hyper == {"prior_sd": 2}
    assert_allclose(problem.prior.fisher.matrix, [[4 * 2 / 2**2]])
    score = DRAWS["a"] ** 2 / 8 + (VECTOR**2).sum(-1) / 2 - 2
    assert_allclose(problem.posterior.scores[..., 0], score, rtol=1e-6, atol=1e-6)
    through_helper = ratio(DRAWS, with_arguments, model_args=(np.ones(3),), hyper=["mode", "sd"])
    assert through_helper == pytest.approx(
        ratio(DRAWS, with_arguments, model_args=(np.ones(3),), hyper="sigma"), rel=1e-5
    )
    problem = lpi.from_draws(DRAWS, with_arguments, (np.ones(3),), exclude=["prior_sd"])
    assert list(problem.hyper) == ["sigma.concentration", "sigma.rate", "a.loc", "b.loc"]


def test_an_argument_that_reaches_the_likelihood_is_refused():
    with pytest.raises(lpi.InputError, match=r"reaches the likelihood of y.*Normal\(0, prior_sd\)"):
        from_prior(lambda prior_sd=2.0: observe(prior_sd * standard()), hyper=["prior_sd"])


def test_a_tempered_prior():
    problem = lpi.from_draws({"b": VECTOR}, handlers.scale(in_a_plate, 4.0))
    # Normal(0, 2) to the fourth power is Normal(0, 1).
    assert_allclose(problem.prior.fisher.matrix, np.diag([3, 6 / 4]), atol=1e-8)


class Rayleigh(dist.Distribution):
    arg_constraints, support = {"width": constraints.positive}, constraints.positive

    def __init__(self, width):
        self.width = width
        super().__init__(jnp.shape(width))

    def log_prob(self, value):
        return jnp.log(value / self.width**2) - (value / self.width) ** 2 / 2


class Forgetful(Rayleigh):
    def __init__(self, width):
        super().__init__(2 * width)


class ByMean(dist.Gamma):
    def __init__(self, centre):
        super().__init__(2.0, 2.0 / centre)


def test_users_own_classes():
    prior = {
        "a": Rayleigh(2),
        "b": Forgetful(1.0),
        "c": ByMean(4.0),
        "d": lpi.Density(lambda x: -x * x),
    }
    report = lpi.influence(lpi.from_draws(dict.fromkeys(prior, POSITIVE), prior))
    assert report.hyper == {"a.width": 2, "c.concentration": 2, "c.rate": 0.5}
    assert_allclose(np.diagonal(report.prior_fisher), [1, special.polygamma(1, 2), 8])
    assert "another density" in report.skipped["b"] and "no real-valued" in report.skipped["d"]
    assert "Not assessed: b" in str(report)


def test_factors_and_boundaries_are_listed():
    def model():
        x = sample(
            "x",
            dist.MixtureSameFamily(
                dist.Categorical(jnp.array([1.0, 0.0])),
                dist.Normal(jnp.zeros(2), jnp.array([1.0, 9])),
            ),
        )
        numpyro.factor("penalty", -x * x)

    report = lpi.influence(lpi.from_draws({"x": POSITIVE}, model))
    assert "boundary" in report.skipped["x.probs"] and "likelihood" in report.skipped["penalty"]
    assert report.labels == ["x.loc[0]", "x.scale[0]"]
    assert "penalty" in str(report)


def test_too_many_hyperparameters():
    with pytest.raises(lpi.InputError, match="limit is 5,000"):
        lpi.from_draws({"b": np.zeros((1, 20, 3000))}, {"b": dist.Normal()}, elementwise=True)
