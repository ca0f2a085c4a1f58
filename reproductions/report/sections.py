"""Chooses what the report shows of results.json: a section for each scenario of each table."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from reproductions.engine.cells import Cell
from reproductions.engine.results_file import Results
from reproductions.engine.sweep import Sweep
from reproductions.engine.verdicts import Judgement
from reproductions.report.sheets import Number, Section, Sheet, Value, number
from reproductions.tables import MEAN, MEASURES, Scenario, Table

ORACLE_MARK = "†"
OTHER_MEASURES = {
    "ap50_soft_nms": "With soft-NMS",
    "ap50_hard_nms": "With hard NMS",
    "with_true_boxes": "With true boxes",
    "proposal_recall": "Proposal recall",
}
Column = tuple[str, Sequence[Value]]
"""A header, and the values under it."""


def _any_measured(cells: Iterable[Cell]) -> bool:
    return any(cell["measured"] is not None for cell in cells)


def _sheet(kind: str, sentences: Iterable[str], columns: Sequence[Column]) -> Sheet:
    """A sheet of the columns that hold a value, with `sentences` as its caption."""
    filled = [(header, values) for header, values in columns if any(value is not None for value in values)]
    rows = [list(row) for row in zip(*(values for _, values in filled), strict=True)]
    return Sheet(kind, " ".join(sentences), [header for header, _ in filled], rows)


def _scores(cells: Sequence[Cell]) -> list[Value]:
    """One column's measured values. The best is marked, among two or more rows that are no oracles."""
    rivals = [round(cell["measured"], 1) for cell in cells if cell["measured"] is not None and not cell["oracle"]]
    best = max(rivals) if len(rivals) > 1 else None
    scores: list[Value] = []
    for cell in cells:
        is_best = cell["measured"] is not None and not cell["oracle"] and round(cell["measured"], 1) == best
        scores.append(number(cell["measured"], cell.get("spread"), best=is_best))
    return scores


def _interval(bounds: Sequence[float] | None) -> Number | None:
    return Number(f"{bounds[0]:z.1f} to {bounds[1]:z.1f}") if bounds else None


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """From pairs of a name and a text, the names that have each text."""
    groups: dict[str, list[str]] = {}
    for name, text in dict.fromkeys(pairs):
        groups.setdefault(text, []).append(name)
    return groups


class ScenarioReport:
    """One scenario of one table. On a stand-in, it leaves out the paper's classes and the rows that it only quotes."""

    def __init__(self, sweep: Sweep, table: Table, scenario: Scenario, results: Results) -> None:
        self.sweep = sweep
        self.paper = sweep.paper
        self.table = table
        self.scenario = scenario
        self.place = (table.number, scenario.name)
        self.data = sweep.data.get(scenario.name)
        self.stand_in_name = self.data.stand_in_name if self.data else None
        self.cells = [cell for cell in results["cells"] if self._is_here(cell) and self._is_shown(cell)]
        self.claims = [claim for claim in results["claims"] if self._is_here(claim) and claim["interval"]]
        self.means = self._column(MEAN)
        self.measured = [cell for cell in self.means if cell["measured"] is not None]

        rows = [table.row(cell["row"]) for cell in self.means]
        mixes_methods = any(row.plugin or not row.change for row in rows)
        renamed = self.paper.mixed_titles if mixes_methods else {}
        self.titles = {row.name: renamed.get(row.name) or row.title or row.name for row in rows}

    def _is_here(self, entry: Cell | Judgement) -> bool:
        return (entry["table"], entry["scenario"]) == self.place

    def _is_shown(self, cell: Cell) -> bool:
        if not (self.data and self.stand_in_name):
            return True
        is_own_class = cell["column"].casefold() in (name.casefold() for name in self.data.test.classes)
        return self.table.row(cell["row"]).change is not None and (cell["column"] in MEASURES or is_own_class)

    def _column(self, name: str) -> list[Cell]:
        return [cell for cell in self.cells if cell["column"] == name]

    def _is_oracle(self, cell: Cell) -> bool:
        """Whether the cell's row is an oracle. It asks the sweep, so the row need not have been measured."""
        entries = (entry for entry in self.sweep.entries if entry.table.number == self.table.number)
        return any(entry.is_oracle for entry in entries if entry.row.name == cell["row"])

    def _row_names(self, cells: Sequence[Cell]) -> list[Value]:
        return [self.titles[cell["row"]] + (f" {ORACLE_MARK}" if self._is_oracle(cell) else "") for cell in cells]

    @property
    def data_name(self) -> str:
        return self.stand_in_name or self.scenario.name

    @property
    def title(self) -> str:
        """The section's title. On a stand-in, a benchmark table's own title is left off, since it names other data."""
        if len(self.paper.tables) == 1:
            return f"{self.paper.title}, {self.data_name}"
        title = f"{self.paper.title}, Table {self.table.number}, {self.data_name}"
        is_benchmark = any(not row.change for row in self.table.rows)
        return title if self.stand_in_name and is_benchmark else f"{title}: {self.table.title}"

    def _legend(self, cells: Sequence[Cell]) -> Iterator[str]:
        """How to read the measured values of these rows."""
        seeds = sorted({len(cell["seeds"]) for cell in self.measured})
        if seeds and seeds[-1] > 1:
            yield f"Mean ± standard deviation over {' or '.join(map(str, seeds))} seeds."
        elif seeds:
            yield "One seed."
        if any(map(self._is_oracle, cells)):
            yield f"{ORACLE_MARK} An oracle, trained with the target's labels."

    def _detectors(self) -> Iterator[str]:
        """What most rows were trained with, and then each row that differs."""
        pairs = ((self.titles[cell["row"]], f"{cell['backbone']}, {cell['steps']:,} steps") for cell in self.measured)
        groups = sorted(_grouped(pairs).items(), key=lambda group: -len(group[1]))
        for index, (detector, names) in enumerate(groups):
            yield f"{', '.join(names) if index else 'Backbone and schedule'}: {detector}."

    def _provenance(self) -> Iterator[str]:
        """Why the measured values are not those of a reproduction."""
        if self.paper.never_comparable:
            yield from self._detectors()
            if changes := self.sweep.options.set:
                yield f"Changed settings: {', '.join(changes)}."
            if any(cell["published"] is not None for cell in self.means):
                yield "Published values come from other detectors and protocols, and are not comparable."
        elif self.measured and (differences := list(self.sweep.differences(self.scenario))):
            yield f"Not a reproduction: {'; '.join(differences)}."
        if self.table.unreliable:
            yield f"The published values are in doubt: {self.table.unreliable}."

    def _other_measures(self) -> Iterator[Column]:
        measures = dict(OTHER_MEASURES)
        measures |= {"ap50": "All-point"} if self.paper.eleven_point else {"ap50_voc07": "11-point"}
        for key, header in measures.items():
            yield header, [number(cell.get(key)) for cell in self.means]  # type: ignore[arg-type]

    def _minutes(self) -> list[Value]:
        seconds = [cell.get("training_seconds") for cell in self.means]
        return [number(statistics.mean(some) / 60) if some else None for some in seconds]

    def _means_sheet(self) -> Sheet:
        means = self.means
        published = [number(cell["published"]) for cell in means]
        columns: list[Column] = [
            ("Row", self._row_names(means)),
            ("Published on other data" if self.stand_in_name else "Published", published),
            ("Measured" if any(published) else MEAN, _scores(means)),
        ]
        sentences = [f"{'11-point' if self.paper.eleven_point else 'All-point'} mAP at IoU 0.5, in percent."]
        if self.paper.never_comparable:
            columns.append(("Training minutes", self._minutes()))
        else:
            columns += self._other_measures()
        if not (self.measured and (self.stand_in_name or self.paper.never_comparable)):
            columns.append(("Status", [cell["status"] for cell in means]))
        return _sheet("map", [*sentences, *self._legend(means), *self._provenance()], columns)

    def _columns_sheet(self) -> Sheet | None:
        """A sheet with a column for each class, or for each other measure that the paper's table has."""
        names = [name for name in dict.fromkeys(cell["column"] for cell in self.cells) if name != MEAN]
        if not _any_measured(cell for name in names for cell in self._column(name)):
            return None
        titles = self._row_names(self.means)
        scores = [_scores(self._column(name)) for name in (*names, MEAN)]
        published = [[number(cell["published"]) for cell in self._column(name)] for name in (*names, MEAN)]
        rows: list[list[Value]] = []
        for index, cell in enumerate(self.means):
            if cell["measured"] is None:
                continue
            rows.append([titles[index], *(column[index] for column in scores)])
            if not self.stand_in_name and any(column[index] for column in published[:-1]):
                rows.append([f"{titles[index]}, as published", *(column[index] for column in published)])
        what = "AP by class at IoU 0.5" if set(names) - set(MEASURES) else "AP at other thresholds"
        caption = " ".join([f"{what}, in percent.", *self._legend(self.measured), *self._provenance()])
        return Sheet("ap", caption, ["Row", *names, MEAN], rows)

    def _claim_text(self, judgement: Judgement) -> str:
        claim = next(claim for claim in self.table.claims if str(claim) == judgement["claim"])
        return str(replace(claim, row=self.titles[claim.row], other=self.titles[claim.other]))

    def _claims_sheet(self) -> Sheet | None:
        claims = self.claims
        if not claims:
            return None
        shares = [claim.get("share_of_room") for claim in claims]
        published = [number(claim["published_gain"]) for claim in claims]
        columns: list[Column] = [
            ("Claim", [self._claim_text(claim) for claim in claims]),
            ("Published on other data" if self.stand_in_name else "Published gain", published),
            ("Gain", [number(claim["gain"]) for claim in claims]),
            ("95% interval", [_interval(claim["interval"]) for claim in claims]),
            ("Room", [number(claim.get("room")) for claim in claims]),
            ("Room's interval", [_interval(claim.get("room_interval")) for claim in claims]),
            ("Share of room", [None if share is None else Number(f"{share:z.0%}") for share in shares]),
            ("Verdict", [claim["verdict"] for claim in claims]),
        ]
        sentences = ["Gains in points, with intervals from a paired bootstrap over test scenes and seeds."]
        if any("room" in claim for claim in claims):
            sentences.append("The room is what an oracle gains over the same rival.")
        if any(claim["verdict"] == "untestable" for claim in claims):
            sentences.append("A claim is untestable if the room's interval does not lie above zero.")
        if all(len(cell["seeds"]) == 1 for cell in self.measured):
            sentences.append("With one seed, the intervals leave out the variation between training runs.")
        return _sheet("claims", sentences, columns)

    def _by_row(self, label: str, pairs: Iterable[tuple[str, str]], everyone: Sequence[Cell]) -> Iterator[str]:
        """A note for each set of rows that have texts in common. It names the rows, unless they are `everyone`."""
        texts_by_rows: dict[tuple[str, ...], list[str]] = {}
        for text, names in _grouped(pairs).items():
            texts_by_rows.setdefault(tuple(names), []).append(text)
        for rows, texts in texts_by_rows.items():
            who = "" if len(rows) == len(everyone) else f" ({'; '.join(self.titles[name] for name in rows)})"
            yield f"{label}{who}: {'; '.join(texts)}"

    def _notes(self) -> Iterator[str]:
        own = [cell for cell in self.means if cell["status"] != "quoted"]
        not_run = [(cell["row"], cell["reason"]) for cell in own if cell["status"] == "not run"]
        yield from self._by_row("not run", not_run, own)
        if self.measured and not self.paper.never_comparable:
            reasons = (
                cell["reason"] for cell in self.measured if cell["status"] == "not comparable" and cell["published"]
            )
            yield from (f"not comparable: {reason}" for reason in dict.fromkeys(reasons))
        elif self.data and not self.stand_in_name:
            yield from (f"partial data: {text}" for text in self.data.differences)
        explained = ((self._claim_text(claim), claim["reason"]) for claim in self.claims if "reason" in claim)
        for reason, texts in _grouped(explained).items():
            yield f"{'every claim' if len(texts) == len(self.claims) > 1 else '; '.join(texts)}: {reason}"
        sources = [(cell["row"], cell["published_source"]) for cell in self.means if "published_source" in cell]
        yield from self._by_row("published", sources, self.means)
        departures = [(cell["row"], text) for cell in self.measured for text in cell["departures"]]
        yield from self._by_row("departures", departures, self.measured)
        remarks = [(cell["row"], cell["note"]) for cell in self.cells if "note" in cell]
        yield from self._by_row("in the paper", remarks, self.means)

    def section(self, *, brief: bool) -> Section:
        """The scenario's section. A `brief` one has no sheets, and only says why nothing was measured."""
        if brief:
            reason = next(cell["reason"] for cell in self.cells if cell["status"] == "not run")
            return Section(self.place, self.title, [], [f"not run: {reason}"])
        sheets = [self._means_sheet(), self._columns_sheet(), self._claims_sheet()]
        return Section(self.place, self.title, list(filter(None, sheets)), list(self._notes()), self.titles)


def _reports(sweep: Sweep, results: Results) -> list[ScenarioReport]:
    return [ScenarioReport(sweep, table, scenario, results) for table in sweep.tables for scenario in table.scenarios]


def sections(sweep: Sweep, results: Results) -> list[Section]:
    """A section for each scenario. If some were measured, each of the others only says why it was not."""
    measured = _any_measured(results["cells"])
    return [report.section(brief=measured and not report.measured) for report in _reports(sweep, results)]


def shown_cells(sweep: Sweep, results: Results) -> list[Cell]:
    """The cells that the sections draw on, with a stand-in's name in place of the scenario's."""
    return [{**cell, "scenario": report.data_name} for report in _reports(sweep, results) for cell in report.cells]
