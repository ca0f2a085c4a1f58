"""A researcher's own rows, which `--plugin FILE.py` adds to `compare` or to a paper's table."""

import hashlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from daod.errors import DaodError
from daod.methods import Method
from daod.runtime.progress import say
from daod.training.recipe import as_overrides
from daod.training.stage import TechniqueSettings
from reproductions.options import Options
from reproductions.tables import Claim, Paper, Row, Table, unchanged


def _is_technique(thing: object) -> bool:
    return isinstance(thing, TechniqueSettings) and is_dataclass(thing)


@dataclass(frozen=True, kw_only=True)
class NewRow:
    """A row that starts from one of a table's own. A plugin lists its rows in a variable named `ROWS`."""

    name: str
    based_on: str
    """The name of the row to start from. In `compare` that is a method, such as `teacher`."""
    paper: str = "compare"
    table: int = 1
    techniques: Sequence[TechniqueSettings] = ()
    """Techniques to add to the last stage."""
    set: Mapping[str, Any] = field(default_factory=dict)
    """Settings to change, by the keys of `--set`."""
    change: Callable[[Any], Method] = unchanged
    """Any other change to the method. It may return a `Method` of your own."""
    beats: Sequence[str] = ()
    """The rows that it claims to beat. By default, the one that it is based on, if that is in the table."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError("a row needs a name")
        if isinstance(self.beats, str):
            raise TypeError(f"beats takes a list of names, such as [{self.beats!r}]")
        if not isinstance(self.techniques, Sequence) or not all(map(_is_technique, self.techniques)):
            raise TypeError("techniques takes a list of instances of dataclasses that subclass TechniqueSettings")

    def method_from(self, base: Method) -> Method:
        method = self.change(base)
        if not isinstance(method, Method):
            raise TypeError(f"change must return a Method, and returned {method!r}")
        return replace(
            method,
            extra_techniques=(*method.extra_techniques, *self.techniques),
            overrides=(*method.overrides, *as_overrides(self.set)),
        )


@contextmanager
def _reporting_errors_of(path: Path) -> Iterator[None]:
    """Whatever goes wrong inside is reported with the plugin's file, and with its line if one of them ran."""
    try:
        yield
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {frames[-1].lineno}" if frames else path
        cause = error if isinstance(error, DaodError) else f"{type(error).__name__}: {error}"
        raise DaodError(f"{place}: {cause}") from error


def read_plugin(path: Path) -> list[NewRow]:
    """Run the file, as the user asks by naming it, and give its rows.

    The module's name holds a digest of the file. That name is part of the identity of every stage that uses one of
    its techniques, so an edit trains those stages again, and no others.
    """
    try:
        source = path.read_bytes()
    except OSError as error:
        raise DaodError(f"{path}: cannot be read: {error.strerror}") from error
    module = ModuleType(f"daod_plugin_{hashlib.sha256(source).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with _reporting_errors_of(path):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    rows = getattr(module, "ROWS", None)
    if not isinstance(rows, list | tuple) or not rows or not all(isinstance(row, NewRow) for row in rows):
        raise DaodError(f"{path}: must define ROWS, a list of `reproductions.plugins.NewRow`")
    cloudpickle.register_pickle_by_value(module)  # so that --jobs can hand its classes to other processes
    return list(rows)


def _find(rows: Sequence[Row], name: str) -> Row | None:
    return next((row for row in rows if row.answers_to(name)), None)


def _table_row(table: Table, new: NewRow, path: Path) -> Row:
    known = (*table.rows, *table.spare_rows)
    if _find(known, new.name):
        raise DaodError(f"{path}: the table has a row {new.name!r} already")
    runnable = [row for row in known if row.change]
    base = _find(runnable, new.based_on)
    if base is None:
        names = ", ".join(repr(row.name) for row in runnable)
        raise DaodError(f"{path}: {new.name!r} can be based on {names}, and not on {new.based_on!r}")

    def change(full: Method) -> Method:
        assert base.change
        with _reporting_errors_of(path):
            method = new.method_from(base.change(full))
            last_stage = replace(method, weights=None).recipe(()).stages[-1]  # which also checks the settings
            if new.techniques and not last_stage.steps:
                raise DaodError(f"the last stage of {base.name!r} has no steps, so a technique would never run there")
        return method

    return Row(
        new.name,
        change=change,
        trains_on_target=base.trains_on_target,
        departures=base.departures,
        own_backbone=base.own_backbone,
        plugin=path.name,
    )


def _rivals(table: Table, new: NewRow, path: Path) -> list[str]:
    """The names of the rows that the new one claims to beat."""
    rivals = [table.baseline] if table.baseline else []
    for name in new.beats or [new.based_on]:
        if rival := _find(table.rows, name):
            rivals.append(rival.name)
        elif new.beats:
            names = ", ".join(repr(row.name) for row in table.rows)
            raise DaodError(f"{path}: {new.name!r} claims to beat {name!r}, and the table's rows are {names}")
    return list(dict.fromkeys(rivals))


def _with_row(table: Table, new: NewRow, path: Path) -> Table:
    """The table with the new row and its claims. The row goes before the oracle that ends the table.

    A paper's own oracle bounds only that paper's mechanism, so a new row is bounded by the row that trains on the
    target's labels, if there is one.
    """
    row = _table_row(table, new, path)
    bound = next((other.name for other in table.rows if other.trains_on_target), None)
    claims = [Claim(row.name, rival, bound=bound, bounded=bound is not None) for rival in _rivals(table, new, path)]
    place = len(table.rows) - (table.rows[-1].name == table.bound)
    return replace(table, rows=(*table.rows[:place], row, *table.rows[place:]), claims=(*table.claims, *claims))


def _rows_to_add(paper: Paper, numbers: Sequence[int], path: Path) -> list[NewRow]:
    """The file's rows for the tables of these numbers. The user is told of each other row."""
    fitting = []
    left_out = []
    for row in read_plugin(path):
        if row.paper == paper.name and row.table not in (table.number for table in paper.tables):
            raise DaodError(f"{path}: {row.name!r} is for Table {row.table!r}, which {paper.name} does not have")
        if row.paper == paper.name and row.table in numbers:
            fitting.append(row)
        else:
            left_out.append(f"{path}: {row.name!r} is for `{row.paper} --tables {row.table}`, which is not being run")
    if not fitting:
        raise DaodError("\n".join(left_out))
    for message in left_out:
        say(message)
    return fitting


def with_plugins(paper: Paper, tables: Sequence[Table], options: Options) -> list[Table]:
    """The tables with the plugins' rows. If `--methods` names some of those rows, the others are left out."""
    by_number = {table.number: table for table in tables}
    found = [(path, row) for path in options.plugin for row in _rows_to_add(paper, list(by_number), path)]
    named = {row.name.casefold() for _, row in found} & {name.casefold() for name in options.methods}
    for path, row in found:
        table = by_number[row.table]
        if named and row.name.casefold() not in named:
            say(f"{path}: {row.name!r} is left out, since --methods names other plugin rows and not this one")
            by_number[row.table] = replace(table, spare_rows=(*table.spare_rows, _table_row(table, row, path)))
        else:
            by_number[row.table] = _with_row(table, row, path)
    return list(by_number.values())
