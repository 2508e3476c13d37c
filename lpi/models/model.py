"""A NumPyro model with its arguments."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lpi.errors import InputError


@dataclass(frozen=True)
class Model:
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    x64: bool = False  # a float32 model can break in float64, so it runs as it was written

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def owning_arrays(self) -> "Model":
        """With copies of the arguments that the user could overwrite."""

        def own(value: Any) -> Any:
            return value.copy() if isinstance(value, np.ndarray) else value

        kwargs = {name: own(value) for name, value in self.kwargs.items()}
        return replace(self, args=tuple(map(own, self.args)), kwargs=kwargs)

    def arguments(self) -> dict[str, Any]:
        """By name, defaults included."""
        bound = self._bind()
        kinds = {name: parameter.kind for name, parameter in bound.signature.parameters.items()}
        found: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            if kinds[name] is inspect.Parameter.VAR_KEYWORD:
                found |= value
            elif kinds[name] is not inspect.Parameter.VAR_POSITIONAL:
                found[name] = value
        return found

    def with_arguments(self, values: Mapping[str, Any]) -> "Model":
        if not values:
            return self
        bound = self._bind()
        bound.arguments.update({name: v for name, v in values.items() if name in bound.arguments})
        extra = {name: v for name, v in values.items() if name not in bound.arguments}
        return replace(self, args=bound.args, kwargs=bound.kwargs | extra)

    def _bind(self) -> inspect.BoundArguments:
        try:
            bound = inspect.signature(self.function).bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise InputError(f"The model cannot be called with these arguments: {error}.") from None
        bound.apply_defaults()
        return bound
