"""What the report is made of, before it has a format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Number(NamedTuple):
    """A value as it is printed, such as `41.2 ± 0.3`."""

    mean: str
    spread: str | None = None
    best: bool = False

    @property
    def text(self) -> str:
        return f"{self.mean} ± {self.spread}" if self.spread else self.mean


Value = str | Number | None
"""Text, a number, or no value."""


class Sheet(NamedTuple):
    """One grid of values. Its first column names the rows."""

    kind: str
    """One word that tells it from the other sheets of its section."""
    caption: str
    """All that a reader needs to understand this sheet by itself. Shell commands go in the section's notes."""
    headers: list[str]
    rows: list[list[Value]]

    def is_numeric(self, column: int) -> bool:
        return not any(isinstance(row[column], str) for row in self.rows)


@dataclass(frozen=True)
class Section:
    """All that the report says of one scenario of one table."""

    place: tuple[int, str]
    """The table's number and the scenario's name, as results.json has them."""
    title: str
    sheets: list[Sheet]
    notes: list[str]
    """Details that are too long for a caption, and may hold commands."""
    row_titles: Mapping[str, str] = field(default_factory=dict)
    """What the sheets call each row, by its name."""


def number(value: float | None, spread: float | None = None, *, best: bool = False) -> Number | None:
    if value is None:
        return None
    return Number(f"{value:z.1f}", None if spread is None else f"{spread:.1f}", best)
