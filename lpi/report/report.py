"""The object that `lpi.influence` returns."""

from lpi.report import formats, narrative
from lpi.report.files import PathLike, written
from lpi.report.html import as_html
from lpi.report.methods import methods
from lpi.report.strict_json import as_json
from lpi.report.tables import Tables


class Report(Tables):
    """Which prior constants matter, in which direction, by how much, and with what error.

    It holds its own numbers: it can be pickled and copied, and nothing done later to the fit or
    its arrays changes it. `lpi.influence` makes one, and has an example.

    Attributes:
        labels: one per scalar hyperparameter, in the order of every matrix.
        hyper, skipped: what was perturbed; what was not, and why.
        prior_fisher: the prior's Fisher information.
        posterior, predictive: influence records. `predictive` is None when there is none.
        warnings: every reason that was found to doubt the estimates.
    """

    def __str__(self) -> str:
        return formats.as_text(*self._words())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(self, whole_page=False)

    def _words(self) -> tuple[str, list[narrative.Section]]:
        return narrative.headline(self.findings), narrative.sections(self.findings)

    def methods(self) -> str:
        """A paragraph for a paper: the priors, the exclusions, the methods and the versions."""
        return methods(self.findings)

    def to_html(self, path: PathLike | None = None) -> str:
        """One self-contained page, with figures and the methods paragraph.

        Args:
            path: a file to write it to, whole or not at all.

        Returns:
            The text.

        Raises:
            InputError: if the file cannot be written.
        """
        return written(as_html(self, whole_page=True), path)

    def to_markdown(self, path: PathLike | None = None) -> str:
        """The printed report as Markdown.

        Args:
            path: a file to write it to, whole or not at all.

        Returns:
            The text.

        Raises:
            InputError: if the file cannot be written.
        """
        return written(formats.as_markdown(*self._words()), path)

    def to_latex(self, path: PathLike | None = None) -> str:
        """The printed report as a LaTeX fragment that needs no package.

        Args:
            path: a file to write it to, whole or not at all.

        Returns:
            The text.

        Raises:
            InputError: if the file cannot be written.
        """
        return written(formats.as_latex(*self._words()), path)

    def to_json(self, path: PathLike | None = None) -> str:
        """Every field and table as strict JSON, with null for NaN and infinity.

        Args:
            path: a file to write it to, whole or not at all.

        Returns:
            The text.

        Raises:
            InputError: if the file cannot be written.
        """
        return written(as_json(self), path)
