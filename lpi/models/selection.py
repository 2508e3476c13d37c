"""The user's choice of hyperparameters: `hyper`, `exclude` and `elementwise`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lpi.errors import InputError, unknown_name
from lpi.families.hyperparameters import as_finite
from lpi.models.constants import Argument
from lpi.models.model import Model
from lpi.models.program import Program
from lpi.notes import Omission, Omitted

Names = str | Sequence[str] | None

EXCLUDED = Omission(Omitted.NOT_CHOSEN, "it is in exclude")


@dataclass(frozen=True)
class Selection:
    hyper: list[str] | None
    exclude: list[str]
    elementwise: bool | list[str]

    @classmethod
    def of(cls, hyper: Names, exclude: Names, elementwise: bool | Names) -> "Selection":
        if isinstance(hyper, Mapping):
            raise InputError("For a model, hyper is a list of names; their values are the model's.")
        split = elementwise if isinstance(elementwise, bool) else _listed(elementwise)
        return cls(None if hyper is None else _listed(hyper), _listed(exclude), split)

    def program(self, model: Model) -> Program:
        """With the model's own arguments that are named. A site of the same name comes first."""
        named = [*(self.hyper or ()), *self.exclude]
        given = model.arguments() if named else {}
        if any(name in given for name in named):
            sites = Program(model).latents
            named = [name for name in named if name not in sites]
        return Program(model, {n: as_finite(n, given[n]) for n in named if n in given})

    def check(self, program: Program, arguments: Iterable[Argument]) -> None:
        names = [*(a.name for a in arguments if a.slot.constraint is not None), *program.latents]
        split = [] if isinstance(self.elementwise, bool) else self.elementwise
        for name in [*(self.hyper or ()), *self.exclude, *split]:
            if name not in names and name not in program.arguments:
                given = program.model.arguments()
                numbers = [n for n, value in given.items() if np.isscalar(value)]
                raise unknown_name(name, names + numbers, "hyperparameter, site or model argument")

    def names(self, argument: Argument) -> bool:
        """Whether the user asked for this argument, by its name or its site's."""
        return argument.name in (self.hyper or ()) or argument.site in (self.hyper or ())

    def rejects(self, argument: Argument) -> Omission | None:
        """Why the user's choice leaves this argument out, if it does."""
        if argument.name in self.exclude or argument.site in self.exclude:
            return EXCLUDED
        if self.hyper is not None and not self.names(argument):
            return Omission(Omitted.NOT_CHOSEN, "it is not in hyper")
        return None

    def splits(self, argument: Argument) -> bool:
        if isinstance(self.elementwise, bool):
            return self.elementwise
        return argument.name in self.elementwise or argument.site in self.elementwise


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
