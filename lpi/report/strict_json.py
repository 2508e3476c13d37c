"""The report as strict JSON: NaN and infinity become null."""

import json
import math
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np

from lpi.posterior.local import Influence
from lpi.report.tables import Tables

FORMAT_VERSION = 1

_INFLUENCE_FIELDS = (
    *("ratio", "mcse", "interval", "eigenvalues", "direction", "whitened_direction"),
    *("fisher", "method", "pointwise", "pointwise_mcse", "target"),
)


def versions() -> dict[str, str]:
    return {package: version(package) for package in ("lpi", "numpyro", "jax")}


def as_json(report: Tables) -> str:
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, "versions": versions()}
    for name in ("labels", "hyper", "skipped", "prior_fisher", "posterior", "predictive"):
        content[name] = getattr(report, name)
    content["summary"] = report.summary().to_dict("index")
    for name in ("quantities", "gradient", "gradient_mcse", "bounds"):
        content[name] = getattr(report, name).to_dict("index")
    content["changes"] = report.changes.reset_index().to_dict("records")
    content |= {"changed_priors": report.changed_priors, "warnings": report.warnings}
    return json.dumps(_plain(content), allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, Influence):
        value = {name: getattr(value, name) for name in _INFLUENCE_FIELDS}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
