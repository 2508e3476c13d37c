"""Which arguments of a model's priors are constants, and what each constant is for."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from lpi.arrays import DrawArrays
from lpi.distributions.closures import Enclosed
from lpi.distributions.recipe import Slot
from lpi.distributions.structure import element_constraint, on_boundary
from lpi.errors import listing
from lpi.models.dataflow import Dataflow, Flow, Latent, Scale, Use
from lpi.models.program import Key, Program
from lpi.models.traced_sites import TracedSite
from lpi.notes import Omission, Omitted
from lpi.runtime.batching import Mapped

_PROBES = 8
_MATRIX_SCALES = {"covariance_matrix", "precision_matrix", "scale_tril"}
_SCALES = {"scale", "rate", "cov_factor", "cov_diag", "conditional_precision", *_MATRIX_SCALES}
_SCALES |= {"covariance_row", "covariance_rfft", "scale_tril_row", "scale_tril_column"}
_STANDARD_FAMILIES = (
    *(dist.Cauchy, dist.Laplace, dist.Logistic, dist.Normal, dist.SoftLaplace, dist.StudentT),
    *(dist.MultivariateNormal, dist.MultivariateStudentT, dist.GaussianRandomWalk),
    *(dist.Exponential, dist.Gamma, dist.HalfCauchy, dist.HalfNormal, dist.ZeroSumNormal),
)
_AFFINE = (transforms.AffineTransform, transforms.LowerCholeskyAffine)


@dataclass
class Argument:
    site: str
    index: int
    slot: Slot
    value: np.ndarray | None  # None where no entry is a constant
    constant: np.ndarray | None  # which entries are
    inputs: list[str]  # the latents and named model arguments that it is computed from
    name: str = ""
    omission: Omission | None = None  # why it is left out unless the user names it

    @property
    def is_partial(self) -> bool:
        return self.constant is not None and not self.constant.all()

    def equals(self, number: float | np.ndarray) -> bool:
        return self.value is not None and bool(np.all((self.value == number) | ~self.constant))  # type: ignore[operator]


class Constants:
    """The arguments of each latent site that could be read, and why the others could not."""

    def __init__(self, program: Program, flat_draws: DrawArrays) -> None:
        self.program = program
        self.unreadable: dict[str, str] = {}
        self.arguments: dict[str, list[Argument]] = {}
        latent = [site for site in program.sites.values() if site.kind == "latent"]
        self._flows = self._follow_latents()
        self._probed = self._probe([site for site in latent if site.recipe], flat_draws)
        for site in latent:
            mismatch = self._probed.get((site.name, "mismatch"), np.zeros(1))[:_PROBES]
            if site.recipe is None:
                self.unreadable[site.name] = site.unreadable
            elif not np.all(mismatch < 1e-3):
                kind = site.family.__name__  # type: ignore[union-attr]
                self.unreadable[site.name] = (
                    f"{kind} rebuilt from its attributes is another density"
                )
            elif self._encloses_a_latent(site):
                self.unreadable[site.name] = (
                    "its Density reads a latent, whose prior it changes unless it is normalised"
                )
            else:
                arguments = list(self._read(site))
                self._find_structure(site, arguments)
                _assign_names(arguments)
                self.arguments[site.name] = arguments

    def _encloses_a_latent(self, site: TracedSite) -> bool:
        assert site.recipe is not None
        slots = enumerate(site.recipe.slots)
        keys: list[Key] = [(site.name, i) for i, slot in slots if slot.owner is Enclosed]
        return bool(keys) and not self.program.latents.keys().isdisjoint(self.program.needs(keys))

    def _follow_latents(self) -> dict[Key, Flow]:
        latents = {}
        for name, shape in self.program.latents.items():
            site, size = self.program.sites[name], math.prod(shape.shape)
            scale = Scale(1, True) if site.event_dim == 2 else Scale(size)
            latents[name] = Latent(size, scale if site.is_scale else None)
        names = [name for name, _ in self.program.inputs]
        flows = Dataflow(latents).outputs(self.program.jaxpr, names)
        return dict(zip(self.program.keys, flows, strict=True))

    def _probe(
        self, sites: Collection[TracedSite], flat_draws: DrawArrays
    ) -> dict[Key, np.ndarray]:
        """Traced arguments at some draws, at far-off values, and at NaN."""
        names = {site.name for site in sites}
        keys = [key for key in self.program.keys if key[0] in names]
        keys = [key for key in keys if isinstance(key[1], int) or key[1] == "mismatch"]
        probes = {}
        for name in self.program.needs(keys):
            if name in self.program.latents:
                rows = spread_rows(flat_draws[name])
                is_float = self.program.latents[name].dtype.kind == "f"
                wild = [-rows[0], 1e3 * rows[0], np.nan * rows[0]] if is_float else rows[:3]
                probes[name] = np.concatenate([rows, wild])
        if not keys:
            return {}
        run = Mapped(lambda row: self.program.evaluate(keys, row[1]), _PROBES + 3)
        return dict(zip(keys, run((np.zeros(_PROBES + 3), probes)), strict=True))

    def _read(self, site: TracedSite) -> Iterator[Argument]:
        assert site.recipe is not None
        for index, slot in enumerate(site.recipe.slots):
            key = (site.name, index)
            inputs = self.program.needs([key])
            values = self._probed[key] if key in self._probed else self.program.constants[key][None]
            constant = np.all(values == values[0], axis=0)
            if inputs and not self._may_be_partial(slot, inputs):
                constant = np.zeros_like(constant)
            found = (
                (np.asarray(values[0]), np.asarray(constant)) if constant.any() else (None, None)
            )
            yield Argument(site.name, index, slot, found[0], found[1], inputs)

    def _may_be_partial(self, slot: Slot, inputs: list[str]) -> bool:
        """As `stack([0., mu])` is. Entries of a matrix, or those picked by a label, are not."""
        latents = self.program.latents
        if slot.constraint is None or not all(n in latents for n in inputs):
            return False
        is_continuous = all(latents[name].dtype.kind == "f" for name in inputs)
        is_free = constraints.is_dependent(slot.constraint)
        return is_continuous and (is_free or not element_constraint(slot.constraint).event_dim)

    def _find_structure(self, site: TracedSite, arguments: list[Argument]) -> None:
        uses = self._uses_of(site.name)
        for argument in arguments:
            if argument.slot.constraint is None:
                continue
            siblings = [a for a in arguments if a.slot.path[:-1] == argument.slot.path[:-1]]
            argument.omission = self._role(argument, siblings, arguments, uses)

    def _role(
        self, argument: Argument, siblings: list[Argument], every: list[Argument], uses: set[Use]
    ) -> Omission | None:
        slot, latents = argument.slot, self.program.latents
        if argument.value is None:
            flow = self._flows.get((argument.site, argument.index), Flow())
            if set(flow.uses.values()) == {Use.BARE} and set(argument.inputs) <= set(latents):
                return Omission(
                    Omitted.STRUCTURE, f"it is the latent {listing(argument.inputs)}", True
                )
            return Omission(
                Omitted.STRUCTURE,
                f"computed from {listing(argument.inputs)}; to perturb a constant in that formula, "
                "make it an argument of the model and name it in hyper",
            )
        if not np.isfinite(argument.value[argument.constant]).all():
            return Omission(Omitted.STRUCTURE, "an infinite bound")
        has_latent_scale = any(
            other.slot.name in _SCALES and set(other.inputs) & set(latents) for other in siblings
        )
        if slot.name == "loc" and argument.equals(0) and has_latent_scale:
            return Omission(Omitted.STRUCTURE, "the zero centre of a prior whose scale is latent")
        if slot.owner in _STANDARD_FAMILIES and _is_standard(siblings):
            is_affine_base = slot.path[0] == "base" and any(
                other.slot.path[0] == "transform0" and other.slot.owner in _AFFINE
                for other in every
            )
            is_whole = not any(part.startswith("component") for part in slot.path)
            if slot.name in {"loc", *_SCALES} and (
                is_affine_base or is_whole and uses == {Use.SCALED}
            ):
                return Omission(Omitted.STRUCTURE, "the standard variable of a non-centred prior")
            if slot.name == "loc" and is_whole and uses == {Use.RECENTRED}:
                return Omission(Omitted.STRUCTURE, "the zero centre of offsets from a latent mean")
        if on_boundary(slot.constraint, argument.value)[argument.constant].any():
            if slot.name in ("low", "high"):
                return None
            return Omission(
                Omitted.NOT_ASSESSED,
                "it lies on the boundary of its range, such as a weight of 0, where no Fisher "
                "information exists",
            )
        return None

    def _uses_of(self, name: str) -> set[Use]:
        """How a latent enters the densities of other sites."""
        uses = set()
        for (site_name, part), flow in self._flows.items():
            site = self.program.sites[site_name]
            if (
                site.kind == "deterministic"
                or site_name == name
                or part in ("mismatch", "pointwise", *site.support_parts)
            ):
                continue
            if name in flow.uses and (part != "log_prob" or site.recipe is None):
                uses.add(flow.uses[name])
        return uses


def spread_rows(values: np.ndarray) -> np.ndarray:
    """A few draws from across the run."""
    return values[np.linspace(0, len(values) - 1, _PROBES).astype(int)]


def _is_standard(siblings: list[Argument]) -> bool:
    for argument in siblings:
        name = argument.slot.name
        if name in _MATRIX_SCALES and argument.value is not None:
            standard = argument.equals(np.eye(argument.value.shape[-1]))
        else:
            standard = name not in ("loc", *_SCALES) or argument.equals(name != "loc")
        if not standard or (argument.is_partial and name in ("loc", *_SCALES)):
            return False
    return True


def _assign_names(arguments: list[Argument]) -> None:
    """`site.argument` where that is unambiguous, and the whole path otherwise."""
    everyone = Counter(argument.slot.name for argument in arguments)
    perturbed = Counter(argument.slot.name for argument in arguments if not argument.omission)
    for argument in arguments:
        short = argument.slot.name
        is_clear = everyone[short] == 1 or (not argument.omission and perturbed[short] == 1)
        is_clear &= argument.slot.path[0] == "component" or "component" not in argument.slot.path[0]
        argument.name = ".".join([argument.site, *([short] if is_clear else argument.slot.path)])
