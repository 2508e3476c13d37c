"""What a sampler saved, whatever the format."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lpi.families.sample import Draws

TOTAL = ""  # the key of a log prior that covers every variable
LOG_PRIOR_NAMES = {"lprior", "log_prior"}


@dataclass(frozen=True)
class Saved:
    draws: Draws
    has_chains: bool = True  # False where the shapes must tell
    divergences: int = 0
    coordinates: dict[str, list[list[str]]] = field(default_factory=dict)
    log_prior: Draws = field(default_factory=dict)  # each shaped (chain, draw)
    counts_from_one: bool = False
    log_likelihood: Callable[[], Draws] = dict  # it can be large, so it is read only if needed
