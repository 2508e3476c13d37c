"""A methods paragraph for a paper: the priors, what was left out, and how each figure was made."""

from collections import defaultdict

from lpi.analysis.findings import Findings
from lpi.distributions.written import show
from lpi.errors import listing
from lpi.posterior.interface import CARRIED, REFITTED
from lpi.report.strict_json import versions

_MOST_NAMED = 40
_ROUTES = {
    "kl": "as the Hessian of a closed-form KL divergence",
    "quadrature": "by adaptive quadrature, to a relative error below 1e-6",
    "monte_carlo": "by Monte Carlo",
}


def methods(findings: Findings) -> str:
    sampling = findings.sampling
    priors = [f"{site} ~ {family}" for site, family in findings.families.items()]
    values = [f"{n} = {show(v)}" for n, v in findings.hyper.items()]
    sentences = [
        "We assessed sensitivity to the prior by local prior influence (McCulloch, 1986): the "
        "largest ratio, over small changes of the hyperparameters, of the change in the posterior "
        "to the change in the prior, both measured by KL divergence.",
        f"The priors were {listing(priors, _MOST_NAMED)}." if priors else "",
        f"We perturbed {listing(values, _MOST_NAMED)}.",
    ]
    left_out = defaultdict(list)
    for name, omission in findings.omissions.items():
        if name.rpartition(".")[0] not in findings.omissions:  # its whole site is named
            left_out[omission.kind.value].append(name)
    sentences += [
        f"Left out ({kind}): {listing(names, _MOST_NAMED)}." for kind, names in left_out.items()
    ]
    if findings.posterior is not None:
        sentences.append(
            f"The prior's Fisher information was found {_ROUTES[findings.prior_method]}."
        )
    if sampling is not None:
        sentences.append(
            "The posterior's is the covariance of the prior's score over "
            f"{sampling.chains:,} chain(s) of {sampling.length:,} draws. λ** is corrected for bias "
            "by ten-fold cross-fitting, and its standard error allows for autocorrelation. Finite "
            "changes use importance sampling where at least five effective draws are expected "
            "beyond each end of the new 95% interval, with batch-means errors."
        )
        if carried := sampling.runs.get(CARRIED):
            sentences.append(
                f"For {carried} other(s), the draws were carried to the changed prior by "
                "independent short chains of Hamiltonian Monte Carlo."
            )
        if refitted := sampling.runs.get(REFITTED):
            sentences.append(f"For {refitted}, the model was fitted again by NUTS.")
    elif findings.posterior is not None:
        sentences.append(f"The posterior's was found {_ROUTES[findings.posterior.method]}.")
    if (predictive := findings.predictive) is not None and predictive.target:
        sentences.append(
            f"λ* is for {predictive.target}; its bias and error come from a ten-block jackknife."
        )
    elif predictive is not None:
        sentences.append(f"The predictive's was found {_ROUTES[predictive.method]}.")
    sentences.append(
        "We used " + ", ".join(f"{name} {number}" for name, number in versions().items()) + "."
    )
    return " ".join(filter(None, sentences))
