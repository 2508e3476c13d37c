"""Where lpi steps into NumPyro and JAX: the only module that alters them or opens an `MCMC`.

Each library keeps some state for the whole process, which lpi needs to have its own way. So while
any thread is `inside`, three switches stand in that state's place. A switch looks up its caller:
it follows lpi's `Rules` on a thread that is inside, and does what the library would on any other.
The last thread to leave takes the switches out again.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax._src import dtypes
from numpyro import handlers, primitives
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import Distribution
from numpyro.distributions.distribution import COERCIONS
from numpyro.infer import MCMC, NUTS
from numpyro.primitives import Messenger

Message = dict[str, Any]
OnReparam = Callable[[Messenger, Message], None]
Constructor = Callable[[type, tuple[Any, ...], dict[str, Any]], Distribution]


@dataclass(frozen=True)
class Rules:
    """How NumPyro behaves for one thread. None leaves that part as NumPyro has it."""

    construct: Constructor | None = None  # makes each distribution
    reparam: OnReparam | None = None  # acts for each `reparam` handler
    handlers: list[Messenger] = field(default_factory=list)


class _Thread(threading.local):
    rules: Rules | None = None


_thread = _Thread()
_lock = threading.Lock()
_threads_inside = 0

# Funsor, which sums out discrete latents, and Python's warning filters have no state per thread.
one_at_a_time = threading.RLock()


@contextmanager
def inside(**changes: Any) -> Iterator[None]:
    """Runs this thread under its present rules, with `changes` to their fields."""
    outer = _thread.rules
    if outer is None:
        _count(+1)
    _thread.rules = replace(outer or Rules(), **changes)
    try:
        yield
    finally:
        _thread.rules = outer
        if outer is None:
            _count(-1)


def on_reparam() -> OnReparam:
    """What this thread now does for a `reparam` handler."""
    own = _thread.rules and _thread.rules.reparam
    return own or (lambda handler, message: handler.process_message(message))


@contextmanager
def ignoring(category: type[Warning]) -> Iterator[None]:
    with one_at_a_time, warnings.catch_warnings(action="ignore", category=category):
        yield


def unchecked(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Distribution:
    """A distribution with its validation off. NumPyro's own switch acts on every thread."""
    made: Distribution = object.__new__(kind)
    made._validate_args = False
    made.__init__(*args, **kwargs)
    return made


def check_values(distribution: Distribution, is_inside: Callable[[Any], Any]) -> None:
    """Makes this one distribution's density zero at the values that fail a test."""
    distribution._validate_args = True
    distribution._validate_sample = is_inside


def _construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Distribution | None:
    """The first switch. NumPyro offers each construction to the functions in `COERCIONS`."""
    rules = _thread.rules
    is_collapsing = COERCIONS[-1:] != [_construct]  # that handler has put its own function there
    if rules is None or rules.construct is None or is_collapsing:
        return None
    return rules.construct(kind, args, kwargs)


class _HandlerStack:
    """The second. Threads that shared NumPyro's one stack would see each other's sites."""

    def __init__(self, shared: list[Messenger]) -> None:
        self.shared = shared

    @property
    def _own(self) -> list[Messenger]:
        return self.shared if _thread.rules is None else _thread.rules.handlers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __len__(self) -> int:
        return len(self._own)

    def __getitem__(self, index: Any) -> Any:
        return self._own[index]

    def __reversed__(self) -> Iterator[Any]:
        """The handlers that a message goes to, in order. None outside a `reparam` sees a prior."""
        process = _thread.rules and _thread.rules.reparam
        for handler in reversed(self._own):
            if process and isinstance(handler, handlers.reparam):
                yield _StandIn(handler, process)
            else:
                yield handler


@dataclass
class _StandIn:
    handler: Messenger
    process: OnReparam

    def process_message(self, message: Message) -> None:
        self.process(self.handler, message)


def _convert(value: Any) -> Any:
    """The third. JAX caches its copy of a NumPy array by identity, whatever the precision.

    A user's array would reach lpi in the fit's float32, and lpi's float64 copy would then break
    the user's next fit. A view is a new identity.
    """
    if _thread.rules is not None and type(value) is np.ndarray:
        value = value.view()
    return _JAX_CONVERT(value)


_JAX_CONVERT = dtypes.canonicalize_value
_STACK = _HandlerStack(primitives._PYRO_STACK)
_HOLDERS_OF_THE_STACK = (vars(primitives), vars(handlers), cond.__globals__, scan.__globals__)


def _count(change: int) -> None:
    global _threads_inside
    with _lock:
        if _threads_inside == 0:
            COERCIONS.insert(0, _construct)
            _put(_STACK, _convert)
        _threads_inside += change
        if _threads_inside == 0:
            COERCIONS.remove(_construct)
            _put(_STACK.shared, _JAX_CONVERT)


def _put(stack: Any, convert: Callable[[Any], Any]) -> None:
    dtypes.canonicalize_value = convert
    for namespace in _HOLDERS_OF_THE_STACK:
        namespace["_PYRO_STACK"] = stack


class Insides(NamedTuple):
    """What an `MCMC` keeps in private attributes."""

    states: Any  # None before a run, and replaced by each
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: dict[str, Any]  # those of NUTS that a refit should keep
    params: dict[str, Any]  # the value at which each `numpyro.param` was frozen


def insides(mcmc: MCMC) -> Insides:
    kernel = getattr(mcmc.sampler, "inner_kernel", mcmc.sampler)
    names = ("target_accept_prob", "dense_mass", "max_tree_depth", "forward_mode_differentiation")
    settings = {name: getattr(kernel, f"_{name}") for name in names if type(kernel) is NUTS}
    potential = getattr(kernel, "_potential_fn_gen", None) or getattr(kernel, "_potential_fn", None)
    args, kwargs = (mcmc._args, mcmc._kwargs) if mcmc._states else ((), {})
    return Insides(mcmc._states, args, kwargs, settings, _frozen_params(potential))


def _frozen_params(potential: Any) -> dict[str, Any]:
    """A kernel's potential wraps the model in a `substitute` that holds them."""
    while isinstance(potential, partial | Messenger):
        if isinstance(potential, handlers.substitute) and potential.data:
            return dict(potential.data)
        if isinstance(potential, partial):
            potential = next(iter(potential.args), None)
        else:
            potential = potential.fn
    return {}
