"""How hard a distribution presses on a bound of its support."""

import numpy as np

from lpi.numerics.mcse import mean_error

_HALVINGS = 6


def pressure(draws: np.ndarray, bound: np.ndarray | float) -> tuple[float, float, float]:
    """How far the mean moves per unit that the bound moves; its error; and that bound.

    It is the density at the bound times the mean distance from it. For draws shaped
    (chain, draw, ...) the worst element is taken.
    """
    place = np.broadcast_to(bound, draws.shape[2:]).ravel()
    distance = np.abs(draws.reshape(*draws.shape[:2], -1) - place)
    terms = _density_terms(distance, _window(distance)) * distance.mean(axis=(0, 1))
    worst = int(np.argmax(terms.mean(axis=(0, 1))))
    value = max(float(terms[..., worst].mean()), 0.0)
    return value, float(mean_error(terms[..., worst])), float(place[worst])


def _density_terms(distance: np.ndarray, width: np.ndarray) -> np.ndarray:
    """Their mean is a straight line fitted to the density near the bound, and read off at it."""
    return np.where(distance < width, 4 - 6 * distance / width, 0) / width


def _window(distance: np.ndarray) -> np.ndarray:
    """The widest that agrees with every narrower one (Lepski's rule), so that the line fits."""
    count = distance.shape[0] * distance.shape[1]
    widest = np.quantile(distance, min((500 / count) ** 0.2 / 3, 0.5), axis=(0, 1))
    widths = np.maximum(widest, 1e-300) / 2.0 ** np.arange(_HALVINGS)[:, None]
    densities = np.array([_density_terms(distance, w).mean(axis=(0, 1)) for w in widths])
    chosen = widths[-1]
    for index in reversed(range(_HALVINGS - 1)):
        errors = np.sqrt(4 * np.abs(densities[index]) / (count * widths[index + 1 :]))
        agrees = np.all(np.abs(densities[index + 1 :] - densities[index]) <= 2.5 * errors, axis=0)
        is_empty = np.all(distance >= widths[index], axis=(0, 1))
        chosen = np.where(agrees | is_empty, widths[index], chosen)
    return chosen


def room(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """How far each upper bound can rise and add no mass that these draws, one a row, would show.

    Without limit where they stop less than halfway from their median to the bound. Otherwise by as
    much as the stretch below it in which no draw fell.
    """
    highest = values.max(axis=0)
    gap = np.maximum(bounds - highest, 0)
    return np.where(gap > highest - np.median(values, axis=0), np.inf, gap)


def bound_scores(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """What stands for the score of each upper bound: the twentieth of draws nearest to it."""
    distance = bounds - values
    width = np.maximum(np.quantile(distance, 0.05, axis=0), 1e-300)
    return (distance <= width) / width
