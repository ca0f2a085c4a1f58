"""Which models the options ask for, and the data that each trains and is tested on."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from daod.errors import DaodError
from daod.methods import Method
from daod.runtime.progress import say
from daod.training.recipe import matching_keys, split_override, unknown_key
from daod.training.run import Run
from reproductions import demo_data
from reproductions.engine import domains
from reproductions.engine.domains import Domains
from reproductions.options import PAPERS_OWN, Options, flag
from reproductions.papers import load_paper
from reproductions.plugins import with_plugins
from reproductions.tables import Paper, Row, Scenario, Table

BACKBONE_KEYS = ("detector.backbone", "detector.strides")


@dataclass(frozen=True)
class Entry:
    """One row of one table, for one scenario and seed. Several entries can be the same model."""

    table: Table
    scenario: Scenario
    row: Row
    seed: int
    method: Method
    translated: bool
    """Whether it trains on the translated source images."""
    chosen: bool
    """Whether `--rows` lets it run. If it does not, it still shows what an earlier command measured."""

    @cached_property
    def is_oracle(self) -> bool:
        """It is read from the whole recipe, since `--set` or a plugin's technique can make a row an oracle."""
        stages = replace(self.method, weights=None).recipe(()).stages
        return self.row.trains_on_target or any(stage.is_oracle for stage in stages)


def _table_numbered(paper: Paper, number: str) -> Table:
    known = {str(table.number): table for table in paper.tables}
    if number not in known:
        raise DaodError(f"{paper.title}'s tables are {', '.join(known)}, and not {number}")
    return known[number]


def _asked_tables(paper: Paper, numbers: Sequence[str]) -> list[Table]:
    """In the paper's order."""
    named = [_table_numbered(paper, number).number for number in numbers if number != "all"]
    return [table for table in paper.tables if table.number in named or "all" in numbers]


class Sweep:
    """The tables that one command runs."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.paper = paper = load_paper(options)
        if refused := [name for name in options.given(PAPERS_OWN) if name not in paper.options]:
            raise DaodError(f"{flag(refused[0])} does not apply to `daod-reproduce {paper.name}`")
        self.scale = options.scale or options.usual_scale()
        self.out = options.out or Path("runs", f"{paper.name}-{self.scale}")
        self.tables = with_plugins(paper, _asked_tables(paper, options.tables), options)
        self.settings_of = None
        if options.settings_of is not None:
            self.settings_of = _table_numbered(paper, str(options.settings_of)).scenarios[0]
        self._check_row_names("--methods", options.methods)
        self._check_row_names("--rows", options.rows)

        self.data: dict[str, Domains] = {}
        """By scenario, once `open_data` has run."""
        self.faulty_data: dict[str, str] = {}
        """What is wrong with each scenario's data that is there and cannot be used."""

    def _is_called(self, row: Row, name: str) -> bool:
        return row.answers_to(name) or name == self.paper.mixed_titles.get(row.name)

    def _check_row_names(self, option: str, names: Sequence[str]) -> None:
        rows = [row for table in self.tables for row in table.rows if row.change]
        unknown = [name for name in names if not any(self._is_called(row, name) for row in rows)]
        if unknown:
            if option == "--methods":
                rows += [row for table in self.tables for row in table.spare_rows]
            known = dict.fromkeys(repr(row.name) for row in rows)
            raise DaodError(f"{option}: the choice is among {', '.join(known)}, and not {unknown[0]!r}")

    def command(self, table: Table) -> str:
        """The command that runs a table on the paper's own data."""
        arguments = self.paper.own_data_arguments or ("--tables", str(table.number))
        return shlex.join(["daod-reproduce", self.paper.name, *arguments, "--scale", "paper", "--data-root", "DIR"])

    def title(self, entry: Entry) -> str:
        data = self.data.get(entry.scenario.name)
        title = f"{(data and data.stand_in_name) or entry.scenario.name}, {entry.row.name}"
        if len(self.paper.tables) > 1:
            title = f"Table {entry.table.number}, {title}"
        return f"{title}, seed {entry.seed}" if entry.seed else title

    def _full_method(self, scenario: Scenario) -> Method:
        like = self.settings_of or scenario
        return like.released if self.options.preset == "released-code" else like.method

    def _entry(self, table: Table, scenario: Scenario, row: Row, seed: int) -> Entry:
        assert row.change
        options = self.options
        method = row.change(self._full_method(scenario))
        method = replace(method, scale=self.scale)
        if options.steps is not None:
            method = replace(method, steps=options.steps)
        if options.weights and not row.own_backbone:
            method = replace(method, weights=options.weights)
        on_translated = self.paper.on_translated(method) if options.translated and self.paper.on_translated else None
        chosen = not options.rows or any(self._is_called(row, name) for name in options.rows)
        return Entry(table, scenario, row, seed, on_translated or method, on_translated is not None, chosen)

    def _with_overrides(self, entries: list[Entry]) -> list[Entry]:
        """Each row takes those of the `--set` changes that it has a setting for, unless it changes that itself."""
        overrides = {override: split_override(override)[0] for override in self.options.set}
        changed = []
        all_keys = []
        for entry in entries:
            keys = list(entry.method.usual_recipe(()).settings()) if overrides else []
            if entry.row.own_backbone:
                keys = [key for key in keys if key not in BACKBONE_KEYS]
            all_keys += keys
            own = [split_override(override)[0] for override in entry.method.overrides]
            fitting = [override for override, key in overrides.items() if matching_keys(key, keys) and key not in own]
            method = replace(entry.method, overrides=(*entry.method.overrides, *fitting))
            changed.append(replace(entry, method=method))
        for key in overrides.values():
            if not matching_keys(key, all_keys):
                raise unknown_key(key, all_keys)
        return changed

    @cached_property
    def entries(self) -> list[Entry]:
        """Other data than the paper's stands in for each table's first scenario."""
        options = self.options
        every_scenario = options.data_root or (options.plan and not options.stand_in and self.scale != "demo")
        entries = [
            self._entry(table, scenario, row, seed)
            for seed in range(options.seeds)
            for table in self.tables
            for scenario in table.scenarios[: None if every_scenario else 1]
            for row in table.rows
            if row.change
        ]
        if options.translated and not any(entry.translated for entry in entries):
            raise DaodError("--translated: no row of these tables trains on translated images")
        targets = {entry.scenario.target for entry in entries}
        if options.fog and options.data_root and "foggy-cityscapes" not in targets:
            raise DaodError("--fog: Foggy Cityscapes is not among the data sets of this run")
        return self._with_overrides(entries)

    def open_data(self) -> None:
        """Read and check every data set, before any training. A scenario without usable data is left out."""
        options = self.options
        scenarios = {entry.scenario.name: entry.scenario for entry in self.entries}
        if options.data_root is None:
            paths = options.stand_in or demo_data.generate_pair(self.out / "demo-data")
            difference = "other data than the paper's" if options.stand_in else "generated data"
            data = domains.stand_in(paths, options.classes, options.read_options(), difference)
            if not options.stand_in:
                data = replace(data, stand_in_name="generated shapes")
            self.data = dict.fromkeys(scenarios, data.with_given_files(options.translated, options.proposals))
            return
        messages = []
        for name, scenario in scenarios.items():
            translated = any(entry.translated and entry.scenario == scenario for entry in self.entries)
            try:
                data = domains.official(scenario, options.data_root, options.read_options(scenario.read_options))
                self.data[name] = data.with_given_files(options.translated if translated else None, options.proposals)
            except DaodError as error:
                messages.append(str(error))
                if not isinstance(error, domains.MissingDataError):
                    self.faulty_data[name] = str(error)
        if not self.data:
            raise DaodError("\n".join(dict.fromkeys(messages)))
        for message in dict.fromkeys(messages):
            say(message)

    def run_of(self, entry: Entry, run_class: type[Run] = Run) -> Run | str:
        """The entry's run. If it cannot have one, this gives the reason."""
        data = self.data.get(entry.scenario.name)
        if data is None:
            fault = self.faulty_data.get(entry.scenario.name)
            return f"its data cannot be used: {fault}" if fault else f"its data is missing: {self.command(entry.table)}"
        source = data.translated if entry.translated and data.translated else data.source
        target = data.target
        method = entry.method.for_source(source)  # an oracle too takes its sizes from the source, as its rivals do
        if entry.is_oracle:
            if isinstance(data.labelled_target, str):
                return data.labelled_target
            target = data.labelled_target
            source = target if entry.row.trains_on_target else source
        if run_class is not Run and not (method.weights and Path(method.weights).is_file()):
            method = replace(method, weights=None)  # a plan needs no weights
        return run_class(
            recipe=method.recipe(source.classes),
            source=source,
            target=target,
            seed=entry.seed,
            folder=self.out,
            machine=self.options.machine,
            weights=entry.method.weights,
        )

    def differences(self, scenario: Scenario) -> Iterator[str]:
        """Why a scenario's numbers cannot be compared with the paper's."""
        options = self.options
        yield from self.data[scenario.name].differences
        usual = self._full_method(scenario)
        if self.paper.never_comparable:
            yield self.paper.never_comparable
        elif self.scale != "paper":
            yield f"the {self.scale} scale in place of the paper's sizes and schedule"
        elif replace(usual, steps=options.steps).stages() != usual.stages():
            yield f"{options.steps:,} steps in place of the paper's schedule"
        if options.set:
            yield f"changed settings ({', '.join(options.set)})"
        if options.data_root and options.read_options(scenario.read_options).fog != scenario.read_options.fog:
            yield "another level of fog than the paper's"

    def departures(self, entry: Entry) -> Iterator[str]:
        """Known differences from the paper that leave a number comparable."""
        options = self.options
        if options.weights and not entry.row.own_backbone:
            yield f"initial weights from {Path(options.weights).name}"
        if options.proposals:
            yield f"proposals from {options.proposals.name}"
        yield from entry.row.departures
        yield from self.paper.departures(entry.method)
        yield from self.data[entry.scenario.name].corrections
        if options.preset == "released-code":
            yield "the released code's settings in place of the paper's"
