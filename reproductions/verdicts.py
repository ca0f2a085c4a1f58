"""The status of each cell, and the verdict on each claim."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daod.data import Dataset
from reproductions.measuring import Measurement
from reproductions.tables import MEAN, Paper, Row, Scenario, Table

TOLERANCE = 1.0
RESAMPLES = 1000


@dataclass
class Outcome:
    """What became of one scenario of one table."""

    not_run: str
    """Why a row that is in neither mapping was not run."""
    measured: dict[str, list[Measurement]] = field(default_factory=dict)
    """By row, one for each seed."""
    skipped: dict[str, str] = field(default_factory=dict)
    differences: Sequence[str] = ()
    """How the run is not the paper's; nothing if its numbers can be compared."""
    test: Dataset | None = None


def status(published: float | None, measured: float, differences: Sequence[str]) -> tuple[str, str]:
    if differences or published is None:
        return "not comparable", "; ".join(
            [*differences, *(["the paper has no such value"] if published is None else [])]
        )
    if round(abs(measured - published), 6) <= TOLERANCE:
        return "reproduced", f"within {TOLERANCE} of the published value"
    return "above" if measured > published else "below", f"by {abs(measured - published):.1f}"


def _column(by_class: Mapping[str, float], column: str) -> float | None:
    if column == MEAN:
        return float(np.mean(list(by_class.values())))
    return next((value for name, value in by_class.items() if name.casefold() == column), None)


def _measured(paper: Paper, runs: Sequence[Measurement], column: str) -> dict[str, Any]:
    seeds = [
        value
        for run in runs
        if (value := _column(run.matches.class_ap(eleven_point=paper.eleven_point), column)) is not None
    ]
    if not seeds:
        return {}
    found: dict[str, Any] = {"measured": float(np.mean(seeds)), "seeds": seeds}
    found["spread"] = float(np.std(seeds, ddof=1)) if len(seeds) > 1 else None
    if column == MEAN:
        other = {
            "ap50": [run.matches.mean_ap() for run in runs],
            "ap50_voc07": [run.matches.mean_ap(eleven_point=True) for run in runs],
            "ap50_soft_nms": [run.soft_matches.mean_ap() for run in runs if run.soft_matches],
            "proposal_recall": [run.proposal_recall for run in runs],
        }
        found |= {name: float(np.mean(values)) for name, values in other.items() if values}
        found["models"] = [run.model.as_posix() for run in runs]
    return found


def cell(paper: Paper, table: Table, row: Row, position: int, outcome: Outcome) -> dict[str, Any]:
    (scenario, column), published = table.columns[position], table.published(row)[position]
    found = {
        "table": table.number,
        "row": row.name,
        "scenario": scenario.name,
        "column": column,
        "published": published,
    }
    found |= {
        "measured": None,
        "status": "not run",
        "reason": row.not_run or outcome.skipped.get(row.name, outcome.not_run),
    }
    if not row.change and not row.not_run:
        found |= {"status": "quoted", "reason": "another method's number, which the paper cites"}
    elif row.change and row.name in outcome.measured:
        if measured := _measured(paper, outcome.measured[row.name], column):
            adapts = any(stage.uses_target for stage in row.change(scenario.method).stages())
            found |= measured | {"departures": [*paper.departures, *(scenario.departures if adapts else ())]}
            found["status"], found["reason"] = status(published, measured["measured"], outcome.differences)
        else:
            found["reason"] = f"this run did not score the class {column}; {outcome.not_run}"
    if column in row.notes and scenario == table.scenarios[0]:
        found["note"] = row.notes[column]
    return found


def gain_interval(
    better: Sequence[Measurement], worse: Sequence[Measurement], test: Dataset, eleven_point: bool
) -> tuple[float, float, float]:
    """The gain in mAP and its 95% interval, by a paired bootstrap over the test set's scenes and over the seeds."""
    _, scenes = np.unique(
        [sample.scene or f"/{index}" for index, sample in enumerate(test.samples)], return_inverse=True
    )
    count, pairs, random = scenes.max() + 1, list(zip(better, worse, strict=False)), np.random.default_rng(0)

    def gain(weights: np.ndarray | None, seeds: Sequence[int]) -> float:
        values = [
            [run.matches.mean_ap(eleven_point=eleven_point, weights=weights) for run in pairs[seed]] for seed in seeds
        ]
        return float(np.mean([first - second for first, second in values]))

    gains = [
        gain(
            np.bincount(random.integers(count, size=count), minlength=count)[scenes],
            random.integers(len(pairs), size=len(pairs)).tolist(),
        )
        for _ in range(RESAMPLES)
    ]
    low, high = np.percentile(gains, [2.5, 97.5])
    return gain(None, range(len(pairs))), float(low), float(high)


def claim(paper: Paper, table: Table, scenario: Scenario, rows: tuple[str, str], outcome: Outcome) -> dict[str, Any]:
    found: dict[str, Any] = {"table": table.number, "scenario": scenario.name, "claim": f"{rows[0]} beats {rows[1]}"}
    if outcome.test is None or not all(name in outcome.measured for name in rows):
        return found | {"verdict": "not run", "gain": None, "interval": None}
    gain, low, high = gain_interval(
        outcome.measured[rows[0]], outcome.measured[rows[1]], outcome.test, paper.eleven_point
    )
    return found | {
        "verdict": "holds" if low > 0 else "fails" if high < 0 else "inconclusive",
        "gain": gain,
        "interval": [low, high],
    }
