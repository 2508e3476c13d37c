"""Lay the report's sections out as text, Markdown or LaTeX. Names always stay text."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from lpi.report.narrative import Section, Table

_WIDTH = 100
_LATEX = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"},
    **{"λ**": r"$\lambda^{**}$", "λ*": r"$\lambda^{*}$", "*": "{*}", "\n": " "},
    **{"→": r"$\to$", "×": r"$\times$", "±": r"$\pm$", "−": "$-$", "--": "-{}-"},
    "≈": r"$\approx$",
}
for _letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ":
    _name = unicodedata.name(_letter).split()[-1].lower().replace("lamda", "lambda")
    _LATEX[_letter] = f"$\\{_name.title() if _letter.isupper() else _name}$"


def as_text(headline: str, sections: Sequence[Section]) -> str:
    lines = textwrap.wrap(headline, _WIDTH)
    for title, items in sections:
        lines += ["", title]
        for item in items:
            if isinstance(item, Table):
                lines += ["    " + line for line in _aligned(item)]
            else:
                lines += textwrap.wrap(item, _WIDTH, initial_indent="  ", subsequent_indent="  ")
    return "\n".join(lines)


def _aligned(table: Table) -> Iterator[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def as_markdown(headline: str, sections: Sequence[Section]) -> str:
    def escape(text: str) -> str:
        text = re.sub(r"([\\`*_\[\]|~$#!])", r"\\\1", text.replace("\n", " "))
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    def row(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(escape, cells)) + " |"

    blocks = [escape(headline)]
    for title, items in sections:
        blocks.append(f"### {title}")
        for item in items:
            if isinstance(item, Table):
                rule = "|" + "---|" * len(item.header)
                blocks.append("\n".join([row(item.header), rule, *map(row, item.rows)]))
            else:
                blocks.append(escape(item))
    return "\n\n".join(blocks) + "\n"


def as_latex(headline: str, sections: Sequence[Section]) -> str:
    """A fragment that needs no package."""
    pattern = "|".join(map(re.escape, sorted(_LATEX, key=len, reverse=True)))

    def escape(text: str) -> str:
        return re.sub(pattern, lambda match: _LATEX[match.group()], text)

    def row(cells: Sequence[str]) -> str:
        return " & ".join(map(escape, cells)) + r" \\"

    blocks = [escape(headline)]
    for title, items in sections:
        blocks.append(rf"\subsection*{{{title}}}")
        for item in items:
            if isinstance(item, Table):
                start = r"{\small\noindent\begin{tabular}{" + "l" * len(item.header) + r"}\hline"
                lines = [start, row(item.header) + r" \hline", *map(row, item.rows)]
                blocks.append("\n".join([*lines, r"\hline\end{tabular}}"]))
            else:
                blocks.append(escape(item))
    return "\n\n".join(blocks) + "\n"
