"""McCulloch's calibration: a KL divergence read as the bias of a coin."""

import numpy as np
from numpy.typing import ArrayLike

from lpi.errors import InputError

__all__ = ["kl_to_normal_shift", "kl_to_probability", "probability_to_kl"]


def kl_to_probability(k: ArrayLike) -> np.ndarray:
    """The q >= 1/2 for which a q-coin lies at KL divergence `k` from a fair coin.

    Args:
        k: a KL divergence in nats, or an array of them.

    Returns:
        q, between 1/2 and 1, in the shape of `k`.

    Raises:
        InputError: if `k` is negative.

    Example:
        >>> import lpi
        >>> print(f"{lpi.calibration.kl_to_probability(0.1):.3f}")
        0.713
    """
    return (1 + np.sqrt(-np.expm1(-2 * _divergence(k)))) / 2


def probability_to_kl(q: ArrayLike) -> np.ndarray:
    """KL(fair coin ‖ coin that shows heads with probability `q`).

    Args:
        q: a probability, or an array of them. `q` and `1 - q` give the same result.

    Returns:
        The divergence in nats, in the shape of `q`. It is infinite at 0 and 1.

    Raises:
        InputError: if `q` is below 0 or above 1.

    Example:
        >>> import lpi
        >>> print(f"{lpi.calibration.probability_to_kl(0.6):.4f}")
        0.0204
    """
    q = np.asarray(q, dtype=np.float64)
    if np.any((q < 0) | (q > 1)):
        raise InputError("q must be a probability between 0 and 1, such as 0.55.")
    with np.errstate(divide="ignore"):
        near_fair = np.log1p(-((2 * q - 1) ** 2))
        near_certain = np.log(4 * q * (1 - q))
    return np.abs(np.where(np.abs(q - 0.5) < 0.25, near_fair, near_certain)) / 2


def kl_to_normal_shift(k: ArrayLike) -> np.ndarray:
    """The shift of a standard Normal that lies at KL divergence `k` from it.

    Args:
        k: a KL divergence in nats, or an array of them.

    Returns:
        The shift √(2k) in standard deviations, in the shape of `k`.

    Raises:
        InputError: if `k` is negative.

    Example:
        >>> import lpi
        >>> print(f"{lpi.calibration.kl_to_normal_shift(0.125):.2f}")
        0.50
    """
    return np.sqrt(2 * _divergence(k))


def _divergence(k: ArrayLike) -> np.ndarray:
    k = np.asarray(k, dtype=np.float64)
    if np.any(k < 0):
        raise InputError("k is a KL divergence, so it must be 0 or more.")
    return k
