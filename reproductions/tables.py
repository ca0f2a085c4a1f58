"""How a paper is written down: its scenarios, its tables' rows with the settings that produce them, and its claims."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from daod.data import Dataset, ReadOptions
from daod.methods import Method
from daod.training.run import Run

MEAN = "mAP"
"""The mean AP at IoU 0.5. A column is this, a class's name, or one of the following."""
AP = "AP"
AP75 = "AP75"
TRUE_BOXES = "mAP with true boxes"
RECALL = "Proposal recall"
MEASURES = (MEAN, AP, AP75, TRUE_BOXES, RECALL)

VariantName = Literal["hard", "soft", "true_boxes"]
"""How a model is tested: with hard NMS, with soft-NMS, or with the true boxes among its proposals."""
Strip = list[tuple[str, bytes]]
"""A row of JPEG files with their captions."""
Pictures = Callable[[Mapping[str, Run], Dataset, Sequence[int]], list[tuple[str, list[Strip]]]]
"""Takes the runs by row, a test set and the indices of the images to show. Returns titled rows of pictures."""


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A pair of domains, and how the paper's method is set for it."""

    name: str
    source: str
    """A key of `daod.data.official.OFFICIAL`, whose training split is used."""
    target: str
    test_split: str
    classes: tuple[str, ...]
    read_options: ReadOptions = field(default_factory=ReadOptions)
    method: Method
    """The paper's full method."""
    released: Method
    """The same, as the authors' code sets it."""


@dataclass(frozen=True)
class Row:
    """One row of a table: a method that can be run, or another method's numbers that the paper quotes."""

    name: str
    published: str = ""
    """The row's values as printed, in the order of the table's columns, with `-` where there is none."""
    change: Callable[[Any], Method] | None = None
    """Turns the scenario's method into this row's. Without it, the row is only quoted."""
    trains_on_target: bool = False
    """Whether the labelled target takes the source's place, which makes the row an oracle."""
    not_run: str | None = None
    """Why one of the authors' own rows cannot be run."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """The paper's own errors, by column of the first scenario."""
    title: str | None = None
    """What the report calls the row, if not by its name."""
    aliases: tuple[str, ...] = ()
    """Other names by which an option or a plugin may ask for it."""
    departures: tuple[str, ...] = ()
    """How the row differs from its method as published."""
    published_source: str | None = None
    """Where its published value comes from, if that is not the table's own paper."""
    own_backbone: bool = False
    """Whether it keeps its backbone and its weights, whatever the options choose for the other rows."""
    plugin: str | None = None
    """The name of the file that added it."""

    def answers_to(self, name: str) -> bool:
        return name.casefold() in (own.casefold() for own in (self.name, self.title or self.name, *self.aliases))


@dataclass(frozen=True)
class Claim:
    """A paper's claim that one row beats another, or stays near it."""

    row: str
    other: str
    column: str = MEAN
    other_column: str | None = None
    within: float | None = None
    """If given, the claim is that the two differ by no more than this."""
    scenario: str | None = None
    """If given, the claim is made for this scenario alone."""
    bound: str | None = None
    """The oracle row that shows how much there is to gain, if it is not the table's own."""
    bounded: bool = True
    """False if none of the table's oracles limits this gain."""

    def __str__(self) -> str:
        if self.other_column:
            return f"{self.row}: {self.column} beats {self.other_column}"
        relation = "beats" if self.within is None else f"is within {self.within} of"
        return f"{self.row} {relation} {self.other}" + ("" if self.column == MEAN else f" in {self.column}")


@dataclass(frozen=True, kw_only=True)
class Table:
    """One of a paper's tables, with the claims that the paper draws from it."""

    number: int
    title: str
    columns: tuple[tuple[Scenario, str], ...]
    rows: tuple[Row, ...]
    claims: tuple[Claim, ...]
    bound: str | None = None
    """The oracle row that has the target's true labels in place of the method's pseudo-labels."""
    unreliable: str | None = None
    """Why its published numbers get no verdict."""
    spare_rows: tuple[Row, ...] = ()
    """Rows that the options left out. A plugin's row may still be based on one."""
    baseline: str | None = None
    """The row that every plugin's row claims to beat, besides its own rivals."""

    @property
    def scenarios(self) -> list[Scenario]:
        return list(dict.fromkeys(scenario for scenario, _ in self.columns))

    def row(self, name: str) -> Row:
        return next(row for row in self.rows if row.name == name)

    def published(self, row: Row) -> dict[tuple[str, str], float | None]:
        """The row's values, by the scenario's name and the column."""
        pairs = zip(self.columns, row.published.split() or ["-"] * len(self.columns), strict=True)
        return {(scenario.name, column): None if value == "-" else float(value) for (scenario, column), value in pairs}

    def bounded_by(self, oracle: Row) -> "Table":
        """The table with one more row, which is its `bound`."""
        return replace(self, rows=(*self.rows, oracle), bound=oracle.name)

    def bound_of(self, claim: Claim) -> str | None:
        """The oracle row that bounds a claim's gain. Only a gain of one trained row over another has one."""
        compares_two_runs = claim.row != claim.other and self.row(claim.other).change is not None
        if not (claim.bounded and compares_two_runs and claim.within is None):
            return None
        bound = claim.bound or self.bound
        return None if bound in (claim.row, claim.other) else bound


def _no_departures(method: Method) -> Iterable[str]:
    return ()


@dataclass(frozen=True, kw_only=True)
class Paper:
    """A paper's tables, and all that the engine and the report need to know of it."""

    name: str
    title: str
    eleven_point: bool
    """Whether its AP is the 11-point one, and not the all-point one."""
    variants: tuple[VariantName, ...] = ("hard",)
    """The ways in which its models are tested. The first gives the measured numbers and the verdicts."""
    tables: tuple[Table, ...]
    options: tuple[str, ...]
    """Those of `reproductions.options.PAPERS_OWN` that apply to it. The others are refused."""
    never_comparable: str | None = None
    """Why no run is a reproduction of its published numbers, if none can be."""
    own_data_arguments: tuple[str, ...] | None = None
    """What a command needs besides `--data-root` to run on official data. By default, the table's number."""
    mixed_titles: Mapping[str, str] = field(default_factory=dict)
    """Titles for the rows that the paper calls its own, where they stand among other methods."""
    departures: Callable[[Any], Iterable[str]] = _no_departures
    """Lists how a row's method is known to differ from the paper, in ways that leave its number comparable."""
    on_translated: Callable[[Any], Method | None] | None = None
    """Adapts a row's method to translated source images. It returns None if that row has no use for them."""
    pictured: tuple[str, ...]
    """The rows whose detections the report shows."""
    pictured_scenario: str
    pictures: Pictures | None = None
    """The paper's own figures."""
    exported: tuple[int, str] | None = None
    """The table and the row whose proposals another detector needs."""


def per_class(scenario: Scenario) -> tuple[tuple[Scenario, str], ...]:
    """A table's columns for one scenario: each class, and then the mAP."""
    return tuple((scenario, column) for column in (*scenario.classes, MEAN))


def means(*scenarios: Scenario) -> tuple[tuple[Scenario, str], ...]:
    """A table's columns with the mAP of each scenario."""
    return tuple((scenario, MEAN) for scenario in scenarios)


def unchanged(method: Method) -> Method:
    return method
