"""The result of a search for a tipping point."""

from dataclasses import dataclass, field

import numpy as np

from lpi.arrays import Array, Values
from lpi.calibration import kl_to_probability
from lpi.distributions.written import show


@dataclass(frozen=True)
class TippingPoint:
    """The nearest prior that was found to put a posterior mean on a threshold.

    Attributes:
        status: "found"; "none", if no prior within a KL of 8 was found to; or "unreliable", where
            the draws cannot follow the search. The next four are None or NaN unless it is "found".
        hyper: the prior found.
        interval: from each name to the two ends of its 95% Monte Carlo interval.
        prior_kl: its KL divergence from the base, with `prior_kl_mcse`, and `q` its calibration.
        mean: the posterior mean there, and its `mcse`.
        base_mean: the posterior mean at the base.
        trail: the prior's KL and the posterior mean along the way, as far as is reliable.
        message: all this in words.

    `lpi.tipping_point` has an example.
    """

    status: str
    threshold: float
    base_mean: float
    base_hyper: Values
    trail: np.ndarray = field(repr=False)
    hyper: Values | None = None
    interval: dict[str, tuple[Array, Array]] | None = None
    prior_kl: float = np.nan
    prior_kl_mcse: float = np.nan
    mean: float = np.nan
    mcse: float = np.nan

    @property
    def q(self) -> float:
        return float(kl_to_probability(self.prior_kl))

    @property
    def message(self) -> str:
        side, way = ("above", "lowers") if self.base_mean > self.threshold else ("below", "raises")
        lines = [
            f"The posterior mean is {self.base_mean:.4g}, {side} the threshold "
            f"{self.threshold:.4g}, so the search was for a prior that {way} it."
        ]
        if side == "below":
            lines.append("If your conclusion needs it above, the line has already been crossed.")
        reach = f"prior KL {self.trail[-1, 0]:.3g}, where the mean is {self.trail[-1, 1]:.4g}"
        if self.hyper is not None:
            error = f" (Monte Carlo error of the mean: {self.mcse:.2g})" if self.mcse else ""
            lines.append(f"It reaches the threshold{error} under this prior:")
            lines += [self._moved(name) for name in self.base_hyper]
            size = f"{self.prior_kl:.4g}"
            if self.prior_kl_mcse:
                size = f"{self.prior_kl:.3g} ± {self.prior_kl_mcse:.2g}"
            lines.append(f"That change has KL {size}, like a coin's from 0.5 to {self.q:.3f}.")
        elif self.status == "none":
            lines.append(f"No prior was found that reaches it. The nearest miss was at {reach}.")
        else:
            lines.append(
                f"The estimates are reliable only as far as {reach}. Going on needs a refit: "
                "give the model and its data, or raise max_refits."
            )
        lines.append(
            "The search is local, from several starts: a nearer prior may lie between them."
        )
        return "\n".join(lines)

    def _moved(self, name: str) -> str:
        assert self.hyper is not None and self.interval is not None
        line = f"  {name}: {show(self.base_hyper[name])} → {show(self.hyper[name])}"
        lower, upper = self.interval[name]
        if np.ndim(lower) or lower == upper:
            return line
        return f"{line} (95%: {lower:.3g} to {upper:.3g})"

    def __str__(self) -> str:
        return self.message
