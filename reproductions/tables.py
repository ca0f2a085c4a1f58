"""How a paper is written down: its scenarios, its tables' rows with the settings that produce them, and its claims."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from daod.data import ReadOptions
from daod.methods import Method

MEAN = "mAP"
"""At IoU 0.5. A column is this, a class's name, or one of the following."""
AP, AP75, TRUE_BOXES, RECALL = "AP", "AP75", "mAP with true boxes", "Proposal recall"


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
    released: Method
    """The same, as the authors' code sets it."""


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
    """The paper's own errors, by column of the first scenario."""


@dataclass(frozen=True)
class Claim:
    """That one row beats another, or stays near it."""

    row: str
    other: str
    column: str = MEAN
    other_column: str | None = None
    within: float | None = None
    """If given, the claim is that the two differ by no more than this."""
    scenario: str | None = None
    """If given, the only one that the claim is made for."""

    def __str__(self) -> str:
        if self.other_column:
            return f"{self.row}: {self.column} beats {self.other_column}"
        relation = "beats" if self.within is None else f"is within {self.within} of"
        return f"{self.row} {relation} {self.other}" + ("" if self.column == MEAN else f" in {self.column}")


@dataclass(frozen=True, kw_only=True)
class Table:
    number: int
    title: str
    columns: tuple[tuple[Scenario, str], ...]
    rows: tuple[Row, ...]
    claims: tuple[Claim, ...]
    unreliable: str | None = None
    """Why its published numbers get no verdict."""

    @property
    def scenarios(self) -> list[Scenario]:
        return list(dict.fromkeys(scenario for scenario, _ in self.columns))

    def row(self, name: str) -> Row:
        return next(row for row in self.rows if row.name == name)

    def published(self, row: Row) -> dict[tuple[str, str], float | None]:
        """By the scenario's name and the column."""
        pairs = zip(self.columns, row.published.split() or ["-"] * len(self.columns), strict=True)
        return {(scenario.name, column): None if value == "-" else float(value) for (scenario, column), value in pairs}


@dataclass(frozen=True, kw_only=True)
class Paper:
    name: str
    title: str
    eleven_point: bool
    variants: tuple[str, ...]
    """The ways in which its models are tested: keys of `measuring.VARIANTS`."""
    tables: tuple[Table, ...]
    pictured: tuple[str, ...]
    """The rows whose detections its figures show."""
    pictured_scenario: str
    exported: tuple[int, str] | None = None
    """The table and the row whose proposals another detector needs."""


def per_class(scenario: Scenario) -> tuple[tuple[Scenario, str], ...]:
    return tuple((scenario, column) for column in (*scenario.classes, MEAN))


def means(*scenarios: Scenario) -> tuple[tuple[Scenario, str], ...]:
    return tuple((scenario, MEAN) for scenario in scenarios)


def unchanged(method: Method) -> Method:
    return method
