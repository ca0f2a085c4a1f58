"""How a paper is written down: its scenarios, its tables' rows with the settings that produce them, and its claims."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from daod.data import ReadOptions
from daod.methods import Method

MEAN = "mAP"


@dataclass(frozen=True, kw_only=True)
class Scenario:
    name: str
    source: str
    """A key of `daod.data.official.OFFICIAL`; its training split is used."""
    target: str
    test_split: str
    classes: tuple[str, ...]
    reading: ReadOptions = field(default_factory=ReadOptions)
    method: Method
    """The paper's full method, as set for this scenario."""
    departures: tuple[str, ...] = ()
    """Beside the paper's own, for the rows that adapt."""


@dataclass(frozen=True)
class Row:
    name: str
    published: str = ""
    """The row's values as printed, in the order of the table's columns; `-` where there is none."""
    change: Callable[[Any], Method] | None = None
    """Turns the scenario's method into this row's. Without it, the row is another method's, and only quoted."""
    oracle: bool = False
    """Trains on the target's labels."""
    not_run: str | None = None
    """Why one of the authors' own rows cannot be run."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """The paper's own errors, by column."""


@dataclass(frozen=True, kw_only=True)
class Table:
    number: int
    columns: tuple[tuple[Scenario, str], ...]
    """Each is a class's name, or MEAN."""
    rows: tuple[Row, ...]
    claims: tuple[tuple[str, str], ...]
    """Pairs of rows of which, the paper says, the first beats the second."""

    @property
    def scenarios(self) -> list[Scenario]:
        return list(dict.fromkeys(scenario for scenario, _ in self.columns))

    def published(self, row: Row) -> list[float | None]:
        values = row.published.split() or ["-"] * len(self.columns)
        return [None if value == "-" else float(value) for value, _ in zip(values, self.columns, strict=True)]


@dataclass(frozen=True, kw_only=True)
class Paper:
    name: str
    title: str
    eleven_point: bool
    soft_nms: bool
    """Whether scores after soft-NMS are reported as well."""
    departures: tuple[str, ...]
    tables: tuple[Table, ...]


def per_class(scenario: Scenario) -> tuple[tuple[Scenario, str], ...]:
    return tuple((scenario, column) for column in (*scenario.classes, MEAN))
