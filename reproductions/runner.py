"""Reruns a paper's tables, and keeps results.json up to date."""

import dataclasses
import importlib.metadata
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from daod.data.label_files import read_json
from daod.errors import DaodError
from daod.files import owning, write_json
from daod.machine import keep_freed_memory
from daod.methods import Method
from daod.progress import say
from daod.training.runs import Run, code_version
from reproductions import demo_data, domains, verdicts
from reproductions.domains import Domains
from reproductions.measuring import measure
from reproductions.options import Options
from reproductions.papers import PAPERS
from reproductions.report import terminal_report
from reproductions.tables import Row, Scenario, Table

FORMAT = 1


class Reproduction:
    def __init__(self, options: Options) -> None:
        self.options, self.paper = options, PAPERS[options.paper]
        self.scale = options.scale or (options.machine.default_scale() if options.names_data else "demo")
        self.out = options.out or Path("runs", f"{self.paper.name}-{self.scale}")
        known = {str(table.number): table for table in self.paper.tables}
        if unknown := [number for number in options.tables if number not in (*known, "all")]:
            raise DaodError(
                f"--tables: {self.paper.title}'s tables that can be run are {', '.join(known)}, and not {unknown[0]}"
            )
        self.tables = [table for number, table in known.items() if number in options.tables or "all" in options.tables]
        self.outcomes = {
            (table.number, scenario.name): verdicts.Outcome(f"it needs the paper's data: {self._command(table)}")
            for table, scenario in self._places()
        }
        self.data: dict[str, Domains] = {}
        self.started = time.monotonic()
        self.failures: list[str] = []

    def _places(self) -> list[tuple[Table, Scenario]]:
        return [(table, scenario) for table in self.tables for scenario in table.scenarios]

    def _command(self, table: Table) -> str:
        return shlex.join(
            ["daod-reproduce", self.paper.name, "--tables", str(table.number), "--scale", "paper", "--data-root", "DIR"]
        )

    def _method(self, scenario: Scenario, row: Row) -> Method:
        assert row.change
        method = row.change(scenario.method)
        return dataclasses.replace(
            method, scale=self.scale, steps=self.options.steps, weights=self.options.weights or method.weights
        )

    def _open_data(self) -> None:
        """Read and check every data set before any training."""
        options, oracle = self.options, any(row.oracle for table in self.tables for row in table.rows)
        if options.data_root is None:
            paths = options.stand_in or demo_data.generate_pair(self.out / "demo-data")
            what = "other data than the paper's" if options.stand_in else "generated data"
            data = domains.stand_in(paths, options.classes, options.reading(), what, oracle=oracle)
            self.data = {table.scenarios[0].name: data for table in self.tables}
            return
        missing = []
        for table, scenario in self._places():
            try:
                self.data[scenario.name] = domains.official(
                    scenario, options.data_root, options.reading(scenario.reading), oracle=oracle
                )
            except domains.MissingDataError as error:
                missing.append(str(error))
                self.outcomes[table.number, scenario.name].not_run = f"its data is missing: {self._command(table)}"
        if not self.data:
            raise DaodError("\n".join(dict.fromkeys(missing)))
        for message in dict.fromkeys(missing):
            say(message)

    def _differences(self, scenario: Scenario) -> Iterator[str]:
        yield from self.data[scenario.name].differences
        if self.scale != "paper":
            yield f"the {self.scale} scale in place of the paper's sizes and schedule"
        elif dataclasses.replace(scenario.method, steps=self.options.steps).stages() != scenario.method.stages():
            yield f"{self.options.steps:,} steps in place of the paper's schedule"
        if self.options.data_root and self.options.reading(scenario.reading).fog != scenario.reading.fog:
            yield "another level of fog than the paper's"

    def _runs(self, table: Table, scenario: Scenario) -> dict[str, tuple[Row, Run]]:
        data, outcome, runs = self.data[scenario.name], self.outcomes[table.number, scenario.name], {}
        outcome.test, outcome.differences = data.test, list(self._differences(scenario))
        for seed in range(self.options.seeds):
            for row in filter(lambda row: row.change, table.rows):
                source = data.oracle if row.oracle else data.source
                if isinstance(source, str):
                    outcome.skipped[row.name] = source
                    continue
                recipe = self._method(scenario, row).recipe(source.classes)
                run = Run(
                    recipe=recipe,
                    source=source,
                    target=data.target,
                    seed=seed,
                    folder=self.out,
                    machine=self.options.machine,
                )
                runs[f"{scenario.name} {row.name}" + (f", seed {seed}" if self.options.seeds > 1 else "")] = row, run
        return runs

    def _measure(self) -> None:
        places = [
            (table, scenario, self._runs(table, scenario))
            for table, scenario in self._places()
            if scenario.name in self.data
        ]
        models = sum(len(runs) for *_, runs in places)
        stages = {folder for *_, runs in places for _, run in runs.values() for folder in run.stage_folders}
        say(f"{models} models from {len(stages)} stages, on {self.options.machine.describe()}")
        self._set_aside()
        for table, scenario, runs in places:
            outcome, test = self.outcomes[table.number, scenario.name], self.data[scenario.name].test
            for title, result in measure(
                {title: run for title, (_, run) in runs.items()}, test, with_soft_nms=self.paper.soft_nms
            ):
                if isinstance(result, DaodError):
                    outcome.skipped[runs[title][0].name] = f"failed: {result}"
                    self.failures.append(f"{title}: {result}")
                    say(self.failures[-1])
                else:
                    outcome.measured.setdefault(runs[title][0].name, []).append(result)
                    say(f"{title}: {result.matches.mean_ap(eleven_point=self.paper.eleven_point):.1f} mAP")
                self._write(judge=False)

    def _settings(self) -> dict[str, Any]:
        options = self.options
        return {
            "paper": self.paper.name,
            "tables": [table.number for table in self.tables],
            "scale": self.scale,
            "steps": options.steps,
            "seeds": list(range(options.seeds)),
            "weights": options.weights and Path(options.weights).name,
            "data": {name: data.record() for name, data in self.data.items()},
            "version": importlib.metadata.version("daod-suite"),
            "code": code_version(),
        }

    def _set_aside(self) -> None:
        """Keep measurements of other settings, or of any settings under a plan, in a file of their own."""
        path = self.out / "results.json"
        if path.exists():
            before = read_json(path)
            if not isinstance(before, dict) or (
                before.get("settings") != self._settings() and before.get("hardware", True)
            ):
                kept = path.with_name(f"results-{path.stat().st_mtime_ns}.json")
                say(f"The earlier results are kept as {path.rename(kept)}")

    def _write(self, *, judge: bool) -> dict[str, Any]:
        cells = [
            verdicts.cell(self.paper, table, row, position, self.outcomes[table.number, scenario.name])
            for table in self.tables
            for row in table.rows
            for position, (scenario, _) in enumerate(table.columns)
        ]
        claims = [
            verdicts.claim(self.paper, table, scenario, rows, self.outcomes[table.number, scenario.name])
            for table, scenario in self._places()
            for rows in (table.claims if judge else ())
        ]
        results = {"format": FORMAT, "settings": self._settings(), "cells": cells, "claims": claims}
        results |= {
            "hardware": self.options.machine.describe() if self.data else None,
            "seconds": round(time.monotonic() - self.started),
        }
        write_json(self.out / "results.json", results)
        return results

    def _say_plan(self) -> None:
        for table, scenario in self._places():
            for row in filter(lambda row: row.change, table.rows):
                stages = ", ".join(
                    f"{stage.name} ({len(stage.steps):,} steps)" for stage in self._method(scenario, row).stages()
                )
                say(f"Table {table.number}, {scenario.name} {row.name}: {stages}")

    def run(self) -> None:
        keep_freed_memory()
        with owning(self.out):
            if self.options.plan:
                self._say_plan()
                self._set_aside()
            else:
                self._open_data()
                self._measure()
            print(terminal_report(self.paper, self._write(judge=True)))
        if not self.options.names_data and not self.options.plan:
            print("\nThis demo ran on generated shapes. It is not a reproduction, and says nothing of the paper.")
            print(f"To run one: {self._command(self.tables[0])}")
        say(f"Wrote {self.out / 'results.json'}")
        if self.failures:
            raise DaodError("\n".join(self.failures))
