"""Records of what was left out and of what is doubted. Code reads their kind, never their words."""

import enum
from dataclasses import dataclass


class Omitted(enum.Enum):
    STRUCTURE = "model structure"
    NOT_ASSESSED = "not assessed"
    LIKELIHOOD = "treated as likelihood"
    BOUND = "bound"
    NOT_CHOSEN = "not chosen"


@dataclass(frozen=True)
class Omission:
    """Why a constant or a site stays out of λ**."""

    kind: Omitted
    reason: str
    is_obvious: bool = False  # such as a scale that is itself a latent, which no reader asks about

    def __str__(self) -> str:
        return f"{self.kind.value}: {self.reason}"


class Doubted(enum.Enum):
    UNMIXED = enum.auto()
    DIVERGENCES = enum.auto()
    FEW_DRAWS = enum.auto()
    HEAVY_SCORES = enum.auto()
    UNSCORED_SITE = enum.auto()
    STATED_PRIOR = enum.auto()
    NOT_THE_POSTERIOR = enum.auto()
    MISSED_MODE = enum.auto()
    FAILED_RUN = enum.auto()


@dataclass(frozen=True)
class Doubt:
    """A reason to distrust the estimates."""

    kind: Doubted
    text: str

    def __str__(self) -> str:
        return self.text
