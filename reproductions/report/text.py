"""The report for a terminal, as Markdown and as CSV. Names are escaped, so none is read as markup or a formula."""

import csv
import io
import re
import statistics
from collections.abc import Callable, Sequence

from tabulate import tabulate

from reproductions.engine.cells import Cell
from reproductions.report.sheets import Number, Section, Sheet, Value

CSV_COLUMNS = (
    *("table", "scenario", "row", "column", "published", "measured", "spread", "status", "reason", "note"),
    *("oracle", "backbone", "training_seconds", "ap50_hard_nms", "ap50_soft_nms", "published_source"),
)


def _table(sheet: Sheet, style: str, escape: Callable[[str], str] = str, bold: str = "") -> str:
    """The sheet as text, in one of tabulate's styles. `bold` is put on both sides of a best value."""

    def text(value: Value) -> str:
        if isinstance(value, Number):
            return f"{bold}{value.text}{bold}" if value.best else value.text
        return "-" if value is None else escape(value)

    rows = [[text(value) for value in row] for row in sheet.rows]
    alignment = ["right" if sheet.is_numeric(column) else "left" for column in range(len(sheet.headers))]
    return tabulate(rows, list(map(escape, sheet.headers)), style, disable_numparse=True, colalign=alignment)


def terminal(sections: Sequence[Section]) -> str:
    blocks = []
    for section in sections:
        notes = "\n".join(section.notes)
        if not section.sheets:
            blocks.append(f"{section.title}: {notes}")
            continue
        blocks.append(section.title)
        blocks += [f"{sheet.caption}\n\n{_table(sheet, 'simple')}" for sheet in section.sheets]
        if notes:
            blocks.append(notes)
    return "\n\n".join(blocks)


def _as_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#!~$]", r"\\\g<0>", " ".join(text.split()))


def markdown(sections: Sequence[Section]) -> str:
    blocks = []
    for section in sections:
        blocks.append(f"## {_as_markdown(section.title)}")
        for sheet in section.sheets:
            blocks += [_as_markdown(sheet.caption), _table(sheet, "pipe", _as_markdown, bold="**")]
        if section.notes:
            blocks.append("\n".join(f"- {_as_markdown(note)}" for note in section.notes))
    return "\n\n".join(blocks) + "\n"


def _as_csv(value: object) -> object:
    """A list of the seeds' values becomes their mean. An apostrophe keeps a spreadsheet from reading a formula."""
    if isinstance(value, list):
        return statistics.mean(value)
    return re.sub(r"^(?=\s*[=+\-@])", "'", value) if isinstance(value, str) else value


def comma_separated(cells: Sequence[Cell]) -> str:
    """A line for each cell."""
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(CSV_COLUMNS)
    writer.writerows([_as_csv(cell.get(column)) for column in CSV_COLUMNS] for cell in cells)
    return file.getvalue()
