"""results.json: reading one, keeping an earlier one, and checking a run against one."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from daod.data.label_files import read_json
from daod.errors import DaodError
from daod.runtime.files import check_version, write_json
from daod.runtime.progress import say
from reproductions.engine.cells import Cell
from reproductions.engine.verdicts import Judgement

FORMAT = 1
Place = tuple[int, str, str, str]
"""A cell's table, scenario, row and column."""


class Results(TypedDict):
    """The whole of results.json."""

    format: int
    settings: dict[str, Any]
    cells: list[Cell]
    claims: list[Judgement]
    hardware: str | None
    seconds: int


def _place(cell: Cell) -> Place:
    return cell["table"], cell["scenario"], cell["row"], cell["column"]


def _measured(cells: Iterable[Cell]) -> dict[Place, float]:
    return {_place(cell): float(cell["measured"]) for cell in cells if cell["measured"] is not None}


def read_measured(path: Path, paper: str) -> dict[Place, float]:
    """The measured cells of a saved results file."""
    results = read_json(path)
    check_version(path, "results", results.get("format") if isinstance(results, dict) else None, FORMAT)
    try:
        cells = results["cells"] if results.get("settings", {}).get("paper", paper) == paper else []
        measured = _measured(cells)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DaodError(f"{path}: is not a daod results file: {error!r}") from error
    if not measured:
        raise DaodError(f"{path}: holds no measured cell of this paper to compare with")
    return measured


def _measured_in(path: Path) -> dict[Place, float] | None:
    """The measured cells of the file that is there. None if it is no results file that this release understands."""
    try:
        results = read_json(path)
        check_version(path, "results", results["format"], FORMAT)
        return _measured(results["cells"])
    except (DaodError, KeyError, TypeError, ValueError):
        return None


def holds_measurements(path: Path) -> bool:
    """Whether the file exists and has a measured cell. One that cannot be understood counts as having some."""
    return path.exists() and _measured_in(path) != {}


def _supersedes(before: Mapping[Place, float], now: Mapping[Place, float], path: Path, results: Results) -> bool:
    """Whether the new results lose no earlier value. With the same settings, a mean may differ by an added seed."""
    if before.items() <= now.items():
        return True
    return before.keys() <= now.keys() and read_json(path).get("settings") == results["settings"]


def write(path: Path, results: Results) -> None:
    """Write the results. An existing file with a measurement that they lack is first kept under another name."""
    if path.exists():
        before = _measured_in(path)
        now = _measured(results["cells"])
        if before is None or not _supersedes(before, now, path, results):
            kept = path.with_name(f"results-{path.stat().st_mtime_ns}.json")
            say(f"The earlier results are kept as {path.rename(kept)}")
    write_json(path, results)


def shortfalls(results: Results, saved: Mapping[Place, float], tolerance: float) -> Iterator[str]:
    """Each comparable cell that is below its published number, and each that has fallen against `saved`."""
    if saved and not saved.keys() & map(_place, results["cells"]):
        yield "the saved results have no cell in common with these"
    for cell in results["cells"]:
        name = "Table {}, {}, {}, {}".format(*_place(cell))
        measured = cell["measured"]
        before = saved.get(_place(cell))
        if cell["status"] == "below":
            yield f"{name}: {measured:.1f} is below the published {cell['published']}"
        if before is not None and (measured is None or measured < before - tolerance):
            yield f"{name}: has fallen from {before:.1f} to {'nothing' if measured is None else f'{measured:.1f}'}"
