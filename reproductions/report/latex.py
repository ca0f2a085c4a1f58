"""The report's tables as LaTeX floats that fit a two-column page. They need no package.

TeX is not at hand to measure the text, so widths are estimated from above. A table that fits one column takes one.
A wider one spans the page, wraps its rows' names, and if need be is cut into several tables.
"""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from tabulate import LATEX_ESCAPE_RULES

from reproductions.report.sheets import Number, Section, Sheet, Value

# In points, for a two-column `article` at 10 points. The pages of CVPR and of IEEE are wider.
COLUMN_WIDTH = 229
PAGE_WIDTH = 469
PADDING = 3  # on each side of a cell
LEAST_NAME_WIDTH = 80  # to which the rows' names may be wrapped
# The widths of characters at `\footnotesize`, by the first pattern that they match.
CHARACTER_WIDTHS = (
    (r"[0-9]", 4.3),
    ("[.]", 2.4),
    ("±", 6.7),
    (r"[ .,:;'!il\[\]]", 2.9),
    (r"[()tfjr]", 3.4),
    (r"[a-ln-vx-z0-9]", 4.8),
    (r"[A-LN-VX-Z]", 6.8),
)
WIDEST_CHARACTER = 8.8
HEADER_LETTERS = 10  # in one line
LONGEST_WORD = 14  # letters in one line of a header that is a single word
INDENT = 9  # of a wrapped name's later lines
BOLD_WIDENING = 1.16
FLOATS_PER_FLUSH = 16  # LaTeX can hold only so many floats that are not placed yet

SYMBOLS = LATEX_ESCAPE_RULES | {
    "[": "{[}",  # at the start of a row, a bracket or a star would be read as part of the line break before it
    "]": "{]}",
    "*": "{*}",
    "|": r"\textbar{}",
    "→": r"$\rightarrow$",
    "λ": r"$\lambda$",
    "ρ": r"$\rho$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$^\dagger$",
}


def _is_in_the_fonts(character: str) -> bool:
    without_accent = unicodedata.normalize("NFD", character)[0]
    is_accented = "À" <= character <= "ÿ" and without_accent.isascii()
    return " " <= character <= "~" or character in SYMBOLS or character in "ßæÆøØ" or is_accented


def _printable(text: str) -> str:
    """A character that pdfLaTeX's default fonts would stop at is written as its code point."""
    return "".join(one if _is_in_the_fonts(one) else f"U+{ord(one):04X}" for one in " ".join(text.split()))


def escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _printable(text).translate(str.maketrans(SYMBOLS)))


def _breakable(text: str, widest: float) -> str:
    """The escaped text, in which a word that is wider than `widest` may be broken anywhere."""
    words = _printable(text).split()
    return " ".join(r"\penalty500{}".join(map(escaped, word if _width(word) > widest else [word])) for word in words)


def _character_width(character: str) -> float:
    return next((width for pattern, width in CHARACTER_WIDTHS if re.match(pattern, character)), WIDEST_CHARACTER)


def _width(value: Value) -> float:
    if not isinstance(value, Number):
        return sum(map(_character_width, _printable(value or "-")))
    spread = _width(f"±{value.spread}") if value.spread else 0
    return _width(value.mean) * (BOLD_WIDENING if value.best else 1) + spread


def _header_lines(header: str) -> list[str]:
    return textwrap.wrap(
        _printable(header), HEADER_LETTERS if " " in header else LONGEST_WORD, break_on_hyphens=False
    ) or [""]


def _column_width(sheet: Sheet, column: int) -> float:
    values = [*_header_lines(sheet.headers[column]), *(row[column] for row in sheet.rows)]
    return max(map(_width, values)) + 2 * PADDING


def _parts(sheet: Sheet) -> Iterator[Sheet]:
    """The sheet, cut into as few as fit the page. Each repeats the rows' names."""
    room = PAGE_WIDTH - min(_column_width(sheet, 0), LEAST_NAME_WIDTH)
    groups: list[list[int]] = [[]]
    for column in range(1, len(sheet.headers)):
        if groups[-1] and sum(_column_width(sheet, one) for one in (*groups[-1], column)) > room:
            groups.append([])
        groups[-1].append(column)
    for index, group in enumerate(groups):
        columns = [0, *group]
        yield Sheet(
            kind=f"{sheet.kind}-{index + 1}" if index else sheet.kind,
            caption=f"Continued. {sheet.caption}" if index else sheet.caption,
            headers=[sheet.headers[column] for column in columns],
            rows=[[row[column] for column in columns] for row in sheet.rows],
        )


def _cell(value: Value) -> str:
    if not isinstance(value, Number):
        return "--" if value is None else escaped(value)
    text = escaped(value.mean).replace("-", "$-$")
    if value.best:
        text = rf"\textbf{{{text}}}"
    return rf"{text}{{\scriptsize$\pm${value.spread}}}" if value.spread else text


def _header(header: str, alignment: str) -> str:
    lines = [escaped(line) for line in _header_lines(header)]
    if len(lines) == 1:
        return lines[0]
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def _float(sheet: Sheet, title: str, label: str) -> str:
    name_width, *widths = (_column_width(sheet, column) for column in range(len(sheet.headers)))
    environment = "table" if name_width + sum(widths) <= COLUMN_WIDTH else "table*"
    alignments = ["r" if sheet.is_numeric(column) else "l" for column in range(len(sheet.headers))]
    lines = [[_header(header, alignment) for header, alignment in zip(sheet.headers, alignments, strict=True)]]
    lines += [[_cell(value) for value in row] for row in sheet.rows]
    if name_width + sum(widths) > PAGE_WIDTH:
        width = int(PAGE_WIDTH - sum(widths) - 2 * PADDING)
        alignments[0] = f"p{{{width}pt}}"
        for line, row in zip(lines[1:], sheet.rows, strict=True):
            name = _breakable(str(row[0]), width - INDENT)
            line[0] = rf"{{\raggedright\hangindent={INDENT}pt {name}\strut\par}}\vspace{{-\baselineskip}}"
    header, *body = (" & ".join(line) + r" \\" for line in lines)
    has_best = any(isinstance(value, Number) and value.best for row in sheet.rows for value in row)
    caption = f"{title}. {sheet.caption}" + (" The best row that is no oracle is in bold." if has_best else "")
    return "\n".join(
        [
            rf"\begin{{{environment}}}[tp]",
            r"\centering\sloppy",
            rf"\caption{{{_breakable(caption, COLUMN_WIDTH * 0.7)}}}",
            rf"\label{{{label}}}",
            rf"\smallskip\footnotesize\setlength{{\tabcolsep}}{{{PADDING}pt}}",
            r"\renewcommand{\arraystretch}{1.15}",
            rf"\begin{{tabular}}{{{''.join(alignments)}}}",
            r"\hline",
            header,
            r"\hline",
            *body,
            r"\hline",
            r"\end{tabular}",
            rf"\end{{{environment}}}",
        ]
    )


def _label(section: Section, sheet: Sheet, taken: set[str]) -> str:
    """A LaTeX label that is not `taken`, such as `tab:rpa-table-1-day-night-map`. It is added to `taken`."""
    words = re.findall("[a-z0-9]+", f"{section.title.partition(': ')[0]} {sheet.kind}".lower())
    label = "tab:" + "-".join(words)
    while label in taken:
        label += "-again"
    taken.add(label)
    return label


def latex(sections: Sequence[Section]) -> str:
    """A float for each sheet, to `\\input` into a document."""
    blocks = []
    labels: set[str] = set()
    parts = [(section, part) for section in sections for sheet in section.sheets for part in _parts(sheet)]
    for index, (section, part) in enumerate(parts):
        if index and index % FLOATS_PER_FLUSH == 0:
            blocks.append(r"\clearpage")
        blocks.append(_float(part, section.title, _label(section, part, labels)))
    return "\n\n".join(blocks) + "\n"
