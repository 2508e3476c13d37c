"""A methods paragraph for a paper: the priors, what was left out, and how each figure was made."""

from collections import defaultdict

from lpi.errors import listing
from lpi.families.hyperparameters import show
from lpi.report.strict_json import versions
from lpi.report.tables import Tables

_MOST_NAMED = 40
_ROUTES = {
    "kl": "as the Hessian of a closed-form KL divergence",
    "quadrature": "by adaptive quadrature, to a relative error below 1e-6",
    "monte_carlo": "by Monte Carlo",
}


def methods(report: Tables) -> str:
    problem, sample = report.problem, report.problem.sample
    priors = [f"{site} ~ {family}" for site, family in problem.families.items()]
    values = [f"{n} = {show(v)}" for n, v in report.hyper.items()]
    sentences = [
        "We assessed sensitivity to the prior by local prior influence (McCulloch, 1986): the "
        "largest ratio, over small changes of the hyperparameters, of the change in the posterior "
        "to the change in the prior, both measured by KL divergence.",
        f"The priors were {listing(priors, _MOST_NAMED)}." if priors else "",
        f"We perturbed {listing(values, _MOST_NAMED)}.",
    ]
    left_out = defaultdict(list)
    for name, reason in report.skipped.items():
        if name.rpartition(".")[0] not in report.skipped:  # its whole site is named
            left_out[reason.partition(": ")[0]].append(name)
    sentences += [
        f"Left out ({kind}): {listing(names, _MOST_NAMED)}." for kind, names in left_out.items()
    ]
    if report.posterior is not None:
        sentences.append(
            f"The prior's Fisher information was found {_ROUTES[problem.prior.fisher.method]}."
        )
    if sample is not None:
        sentences.append(
            "The posterior's is the covariance of the prior's score over {:,} chain(s) of {:,} "
            "draws. λ** is corrected for bias by ten-fold cross-fitting, and its standard error "
            "allows for autocorrelation. Finite changes use Pareto-smoothed importance sampling, "
            "with batch-means errors widened for the weights' tail, and no estimate is given "
            "where its diagnostic fails.".format(*sample.shape)
        )
        if refits := len(report._evaluator.pool.fits) - 1:  # type: ignore[union-attr]
            sentences.append(
                f"Draws from {refits} refits were pooled by multiple importance sampling."
            )
    elif report.posterior is not None:
        sentences.append(f"The posterior's was found {_ROUTES[report.posterior.method]}.")
    if (predictive := report.predictive) is not None and predictive.target:
        sentences.append(
            f"λ* is for {predictive.target}; its bias and error come from a ten-block jackknife."
        )
    elif predictive is not None:
        sentences.append(f"The predictive's was found {_ROUTES[predictive.method]}.")
    sentences.append(
        "We used " + ", ".join(f"{name} {number}" for name, number in versions().items()) + "."
    )
    return " ".join(filter(None, sentences))
