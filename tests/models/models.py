"""Models in the styles of applied work. Each reads its constants from `c`, by lpi's names."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints, transforms
from numpyro.infer.reparam import LocScaleReparam, TransformReparam

from tests.common import generator

rng = generator(0)
N = 24
X = rng.normal(size=(N, 3))
GROUP = np.arange(N) % 4
TIME = np.linspace(0, 4, N)
Y = X @ [1, -0.5, 0] + 0.5 * rng.normal(size=N)
BINARY = (Y + rng.logistic(size=N) > 0).astype(int)
COUNT = rng.poisson(np.exp(0.5 + 0.4 * X[:, 0]))
MODELS = {}


def model(**constants):
    def register(function):
        named = {
            key.replace("__", "."): np.asarray(value, float) for key, value in constants.items()
        }
        MODELS[function.__name__] = function, named
        return function

    return register


def prior(c, name, family, **others):
    own = {key.rpartition(".")[2]: v for key, v in c.items() if key.rpartition(".")[0] == name}
    return family(**own, **others)


def draw(c, name, family, **others):
    return sample(name, prior(c, name, family, **others))


@model(a__loc=0, a__scale=5, b__loc=0, b__scale=1, sigma__rate=1)
def linear_regression(c):
    with plate("predictors", 3):
        b = draw(c, "b", dist.Normal)
    sample(
        "y",
        dist.Normal(draw(c, "a", dist.Normal) + X @ b, draw(c, "sigma", dist.Exponential)),
        obs=Y,
    )


@model(b__df=7, b__loc=0, b__scale=[2.5, 1, 3])
def autoscaled_logistic_regression(c):
    sample(
        "y",
        dist.Bernoulli(logits=X @ sample("b", prior(c, "b", dist.StudentT).to_event(1))),
        obs=BINARY,
    )


@model(
    b__loc=0,
    b__scale=1,
    nu__concentration=2,
    nu__rate=0.1,
    sigma__df=3,
    sigma__loc=0,
    sigma__scale=2,
)
def robust_regression_with_a_half_t(c):
    b = sample("b", prior(c, "b", dist.Laplace), sample_shape=(3,))
    sigma = sample("sigma", dist.TruncatedDistribution(prior(c, "sigma", dist.StudentT), low=0.0))
    sample("y", dist.StudentT(draw(c, "nu", dist.Gamma), X @ b, sigma), obs=Y)


@model(b__loc=0, b__scale=1, phi__concentration=0.4, phi__rate=0.3, g__scale=0.5)
def negative_binomial_with_zero_sum_groups(c):
    b = sample("b", prior(c, "b", dist.Normal).expand([3]))
    g = draw(c, "g", dist.ZeroSumNormal, event_shape=(4,))
    sample(
        "y",
        dist.NegativeBinomial2(jnp.exp(X @ b + g[GROUP]), draw(c, "phi", dist.InverseGamma)),
        obs=COUNT,
    )


@model(mu__loc=0, mu__scale=2, tau__rate=1, L__concentration=2, sigma__scale=1)
def varying_slopes_with_lkj(c):
    with plate("effects", 2):
        mu, tau = draw(c, "mu", dist.Normal), draw(c, "tau", dist.Exponential)
    factor = jnp.diag(tau) @ draw(c, "L", dist.LKJCholesky, dimension=2)
    effects = mu + (factor @ sample("z", dist.Normal().expand([2, 4]).to_event(2))).T
    mean = effects[GROUP, 0] + effects[GROUP, 1] * X[:, 0]
    sample("y", dist.Normal(mean, draw(c, "sigma", dist.HalfNormal)), obs=Y)


@model(tau__scale=0.1, slab__concentration=2, slab__rate=8, sigma__scale=1)
def regularised_horseshoe(c):
    tau, slab = draw(c, "tau", dist.HalfCauchy), draw(c, "slab", dist.InverseGamma)
    local = sample("local", dist.HalfCauchy(jnp.ones(3)))
    b = (
        sample("z", dist.Normal(jnp.zeros(3)))
        * tau
        * jnp.sqrt(slab * local**2 / (slab + tau**2 * local**2))
    )
    sample("y", dist.Normal(X @ b, draw(c, "sigma", dist.HalfNormal)), obs=Y)


@model(length__concentration=5, length__rate=5, amplitude__loc=0, amplitude__scale=1)
def latent_gaussian_process(c):
    distance = (TIME[:8, None] - TIME[:8]) / draw(c, "length", dist.InverseGamma)
    kernel = draw(c, "amplitude", dist.LogNormal) * jnp.exp(-(distance**2)) + 1e-2 * jnp.eye(8)
    f = jnp.linalg.cholesky(kernel) @ sample("z", dist.Normal(jnp.zeros(8)))
    sample("y", dist.Poisson(jnp.exp(f)), obs=COUNT[:8])


@model(phi__loc=0.5, phi__scale=0.3, x0__loc=0, x0__scale=1, x__scale=0.4)
def state_space_by_scan(c):
    phi = draw(c, "phi", dist.TruncatedNormal, low=-1.0, high=1.0)

    def step(last, y):
        x = sample("x", dist.Normal(phi * last, c["x.scale"]))
        sample("y", dist.Normal(x, 1), obs=y)
        return x, None

    scan(step, draw(c, "x0", dist.Normal), Y)


@model(phi__concentration1=8, phi__concentration0=2, log_sd__loc=-1, log_sd__scale=0.5)
def non_centred_stochastic_volatility(c):
    phi, sd = draw(c, "phi", dist.Beta), jnp.exp(draw(c, "log_sd", dist.Normal))
    _, h = jax.lax.scan(
        lambda h, z: (phi * h + sd * z,) * 2, 0.0, sample("z", dist.Normal(jnp.zeros(N)))
    )
    sample("y", dist.Normal(0, jnp.exp(h / 2)), obs=Y)


@model(stay__concentration=[[8, 2], [2, 8]], means__loc=[-1, 1], means__scale=0.5)
def enumerated_hidden_markov_model(c):
    stay = sample("stay", prior(c, "stay", dist.Dirichlet).to_event(1))
    means = sample("means", prior(c, "means", dist.Normal).to_event(1))

    def step(last, y):
        state = sample("state", dist.Categorical(stay[last]), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(means[state], 1), obs=y)
        return state, None

    scan(step, 0, jnp.asarray(Y))


@model(w__concentration=[2, 2], means__loc=0, means__scale=2)
def mixture_with_ordered_means(c):
    ordered = dist.TransformedDistribution(
        prior(c, "means", dist.Normal).expand([2]), transforms.OrderedTransform()
    )
    weights = dist.Categorical(draw(c, "w", dist.Dirichlet))
    sample("y", dist.MixtureSameFamily(weights, dist.Normal(sample("means", ordered), 1)), obs=Y)


@model(b__loc=0, b__scale=1, cuts__concentration=[2, 2, 2], cuts__anchor_point=0)
def ordinal_regression(c):
    cuts = dist.TransformedDistribution(
        dist.Dirichlet(c["cuts.concentration"]),
        transforms.SimplexToOrderedTransform(c["cuts.anchor_point"]),
    )
    sample(
        "y",
        dist.OrderedLogistic(draw(c, "b", dist.Normal) * X[:, 0], sample("cuts", cuts)),
        obs=np.minimum(COUNT, 2),
    )


@model(shape__loc=0, shape__scale=0.5, b__loc=0, b__scale=1)
def weibull_survival_with_censoring(c):
    time = dist.Weibull(
        jnp.exp(draw(c, "b", dist.Normal) * X[:, 0]), draw(c, "shape", dist.LogNormal)
    )
    sample("event", time.mask(BINARY == 1), obs=TIME + 0.1)
    numpyro.factor("censored", -(((TIME + 0.1) / time.scale) ** time.concentration) @ (1 - BINARY))


@model(mu__probs=[0.8, 0.2], mu__loc=[0.3, 0], mu__scale=[0.2, 2], tau__scale=0.5)
def meta_analysis_with_a_robust_mixture(c):
    borrowed = dist.MixtureSameFamily(
        dist.Categorical(c["mu.probs"]), dist.Normal(c["mu.loc"], c["mu.scale"])
    )
    mu, tau = sample("mu", borrowed), draw(c, "tau", dist.HalfNormal)
    with plate("studies", 6), handlers.reparam(config={"effect": LocScaleReparam(0)}):
        sample("y", dist.Normal(sample("effect", dist.Normal(mu, tau)), 0.5), obs=Y[:6])


@model(variance__concentration=4, variance__rate=3, mu__loc=1)
def normal_inverse_gamma(c):
    sd = jnp.sqrt(draw(c, "variance", dist.InverseGamma))
    sample("y", dist.Normal(draw(c, "mu", dist.Normal, scale=sd), sd), obs=Y)


@model(emax__loc=0, emax__scale=1, ed50__loc=0, ed50__scale=1, decay__rate=1, a__loc=0, a__scale=1)
def dose_response_and_decay(c):
    response = draw(c, "emax", dist.Normal) * TIME / (draw(c, "ed50", dist.LogNormal) + TIME)
    response += draw(c, "a", dist.Normal) * jnp.exp(-draw(c, "decay", dist.Exponential) * TIME)
    sample("y", dist.Normal(response, 1), obs=Y)


@model(mu__loc=0, mu__scale=2, b__loc=0, b__scale=1)
def imputed_covariate(c):
    mu = draw(c, "mu", dist.Normal)
    x = jnp.asarray(X[:, 0]).at[:3].set(sample("missing", dist.Normal().expand([3]).mask(False)))
    sample("x", dist.Normal(mu, 1), obs=x)
    with plate("rows", N):
        sample("y", dist.Normal(x, 1), obs=Y, obs_mask=np.arange(N) > 1)
    sample("w", dist.Bernoulli(logits=draw(c, "b", dist.Normal) * x), obs=BINARY)


@model(
    mean__loc=[0, 0],
    mean__covariance_matrix=[[4, 1], [1, 4]],
    precision__concentration=5,
    precision__scale_matrix=np.eye(2),
)
def normal_wishart(c):
    mean, precision = draw(c, "mean", dist.MultivariateNormal), draw(c, "precision", dist.Wishart)
    sample("y", dist.MultivariateNormal(mean, precision_matrix=precision), obs=X[:, :2])


@model(walk__scale=0.3, season__loc=0, season__scale=0.5)
def trend_with_nested_plates_and_a_flat_level(c):
    level = sample("level", dist.ImproperUniform(constraints.real, (), ()))
    with plate("month", 2, dim=-2), plate("day", 2, dim=-1):
        season = draw(c, "season", dist.Normal)
    walk = draw(c, "walk", dist.GaussianRandomWalk, num_steps=N)
    sample("y", dist.Normal(level + walk + season.ravel()[GROUP], 1), obs=Y)


@model(**{"left/b__loc": 5, "left/b__scale": 10, "right/b__loc": -1, "right/b__scale": 2})
def scoped_and_reparameterised(c):
    total = 0
    for side in ("left", "right"):
        with handlers.scope(prefix=side), handlers.reparam(config={"b": LocScaleReparam(0)}):
            total += sample("b", prior(c, f"{side}/b", dist.Normal))
    with handlers.scale(scale=0.5), handlers.condition(data={"y": Y}), plate("rows", N):
        sample("y", dist.Normal(total, 1))


@model(switch__loc=0, switch__scale=1, b__loc=1, b__scale=2, tau__scale=1)
def branches_and_a_transformed_site(c):
    switch, tau = draw(c, "switch", dist.Normal), draw(c, "tau", dist.HalfNormal)
    b = cond(
        X[0, 0] > 0, lambda _: draw(c, "b", dist.Normal), lambda _: draw(c, "b", dist.Normal), None
    )
    with plate("groups", 4), handlers.reparam(config={"g": TransformReparam()}):
        g = sample(
            "g", dist.TransformedDistribution(dist.Normal(), transforms.AffineTransform(b, tau))
        )
    sample("y", dist.Normal(g[GROUP] + jnp.where(switch > 0, switch, 0) * X[:, 1], 1), obs=Y)


@model(include__probs=0.3, b__loc=0, b__scale=1)
def spike_and_slab_by_gibbs(c):
    with plate("predictors", 3):
        b = draw(c, "include", dist.Bernoulli) * draw(c, "b", dist.Normal)
    sample("y", dist.Normal(X @ b, 1), obs=Y)
