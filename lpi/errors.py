"""The error and the warning that lpi raises."""

import difflib
import warnings
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """The input cannot be analysed. The message names the cause and the remedy.

    >>> import lpi
    >>> try:
    ...     lpi.calibration.probability_to_kl(2)
    ... except lpi.InputError as error:
    ...     print(error)
    q must be a probability between 0 and 1, such as 0.55.
    """


class ReliabilityWarning(UserWarning):
    """An estimate was made, but its draws give reason to doubt it.

    Each call warns at most once, with all its reasons. To make that an error:

    >>> import warnings, lpi
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", lpi.ReliabilityWarning)
    """


def unknown_name(name: object, known: Iterable[str], what: str) -> InputError:
    """The error for a name that is not among `known`, with the nearest that are."""
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=3, cutoff=0.5)
    hint = f"Did you mean {' or '.join(map(repr, nearest))}? " if nearest else ""
    return InputError(f"Unknown {what} {name!r}. {hint}The choices are: {listing(known, 12)}.")


def listing(names: Sequence[str], most: int = 4) -> str:
    """`names` joined by commas and cut short after `most`."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more if names else "none"


def warn_of(doubts: Sequence[object]) -> None:
    """One warning for all the doubts of a public call, attributed to its caller."""
    if doubts:
        warnings.warn(" ".join(map(str, doubts)), ReliabilityWarning, stacklevel=3)
