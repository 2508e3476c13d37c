"""Numbers with only the digits that their errors support."""

import math

from lpi.numerics.quantiles import Z95


def with_error(value: float, error: float) -> str:
    if not error > 0 or not math.isfinite(error):
        return f"{value:.5g}"
    return f"{rounded(value, error)} ± {rounded(error, error)}"


def rounded(value: float, scale: float) -> str:
    """With two significant digits of `scale`, and every digit before the point."""
    if not (math.isfinite(value) and scale > 0):
        return f"{value:.3g}"
    place = math.floor(math.log10(scale)) - 1
    if -7 < place < 6:
        return f"{round(value, max(-place, 0)) + 0.0:.{max(-place, 0)}f}"
    return f"{value:.{max(math.floor(math.log10(max(abs(value), scale))) - place, 1)}e}"


def bound_on(probability: float, error: float) -> str:
    """The 95% limit for an event that every draw agrees on; empty for any other."""
    if not error > 0 or min(probability, 1 - probability) > 1e-12:
        return ""
    digits = -math.floor(math.log10(Z95 * error))
    limit = math.ceil(Z95 * error * 10**digits) / 10**digits
    digits = max(-math.floor(math.log10(limit) + 1e-9), 0)
    return f"> {1 - limit:.{digits}f}" if probability > 0.5 else f"< {limit:.{digits}f}"
