"""The status of each cell, and the verdict on each claim."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daod.data import Dataset
from reproductions.measuring import Measurement
from reproductions.tables import MEAN, RECALL, TRUE_BOXES, Claim, Paper, Row, Scenario, Table

TOLERANCE = 1.0
RESAMPLES = 1000
Side = tuple[Sequence[Measurement], str] | float
"""A row's measurements, one for each seed, and a column; or another method's published number."""


@dataclass
class Outcome:
    """What became of one scenario of one table."""

    not_run: str
    """Why a row that is in neither mapping was not run."""
    measured: dict[str, list[Measurement]] = field(default_factory=dict)
    """By row, one for each seed."""
    skipped: dict[str, str] = field(default_factory=dict)
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By row: its settings and departures."""
    differences: Sequence[str] = ()
    """How the run is not the paper's; nothing if its numbers can be compared."""
    test: Dataset | None = None


def status(published: float | None, measured: float, differences: Sequence[str]) -> tuple[str, str]:
    if reasons := [*differences, *(["the paper has no such value"] if published is None else [])]:
        return "not comparable", "; ".join(reasons)
    assert published is not None
    if round(abs(measured - published), 6) <= TOLERANCE:
        return "reproduced", f"within {TOLERANCE} of the published value"
    return "above" if measured > published else "below", f"by {abs(measured - published):.1f}"


def _measured(paper: Paper, runs: Sequence[Measurement], column: str) -> dict[str, Any]:
    seeds = [run.value(column, paper.eleven_point) for run in runs]
    if not seeds or np.isnan(seeds).any():
        return {}
    found: dict[str, Any] = {"measured": float(np.mean(seeds)), "seeds": seeds}
    found["spread"] = float(np.std(seeds, ddof=1)) if len(seeds) > 1 else None
    if column == MEAN:
        other = {
            "ap50": [run.value(MEAN, eleven_point=False) for run in runs],
            "ap50_voc07": [run.value(MEAN, eleven_point=True) for run in runs],
            "ap50_soft_nms": [run.matches["soft"].mean_ap() for run in runs if "soft" in run.matches],
            "with_true_boxes": [
                run.value(TRUE_BOXES, paper.eleven_point) for run in runs if "true_boxes" in run.matches
            ],
            "proposal_recall": [run.value(RECALL, paper.eleven_point) for run in runs],
        }
        found |= {name: float(np.mean(values)) for name, values in other.items() if values}
        found["models"] = [run.model.as_posix() for run in runs]
        found["training_seconds"] = [round(sum(stage["seconds"] for stage in run.stages)) for run in runs]
    return found


def cell(paper: Paper, table: Table, row: Row, scenario: Scenario, column: str, outcome: Outcome) -> dict[str, Any]:
    published = table.published(row)[scenario.name, column]
    found: dict[str, Any] = {"table": table.number, "row": row.name, "scenario": scenario.name, "column": column}
    found |= {"published": published, "measured": None, "status": "not run"}
    found["reason"] = row.not_run or outcome.skipped.get(row.name, outcome.not_run)
    if not row.change and not row.not_run:
        found |= {"status": "quoted", "reason": "another method's number, which the paper cites"}
    elif measured := _measured(paper, outcome.measured.get(row.name, []), column):
        found |= measured | {"departures": outcome.facts[row.name]["departures"]}
        found |= outcome.facts[row.name] if column == MEAN else {}
        differences = [*outcome.differences, *filter(None, [table.unreliable])]
        found["status"], found["reason"] = status(published, measured["measured"], differences)
    elif row.name in outcome.measured:
        found["reason"] = f"this run did not score the class {column}; {outcome.not_run}"
    if note := table.unreliable or (scenario == table.scenarios[0] and row.notes.get(column)):
        found["note"] = note
    return found


def gain_interval(better: Side, worse: Side, test: Dataset, eleven_point: bool) -> tuple[float, float, float]:
    """The gain and its 95% interval, by a paired bootstrap over the test set's scenes and over the seeds."""
    names = [sample.scene or f"/{index}" for index, sample in enumerate(test.samples)]
    scenes, random = np.unique(names, return_inverse=True)[1], np.random.default_rng(0)
    count, seeds = scenes.max() + 1, min(len(side[0]) for side in (better, worse) if isinstance(side, tuple))

    def value(side: Side, weights: np.ndarray | None, drawn: Sequence[int]) -> float:
        if not isinstance(side, tuple):
            return side
        return float(np.mean([side[0][seed].value(side[1], eleven_point, weights) for seed in drawn]))

    def gain(weights: np.ndarray | None, drawn: Sequence[int]) -> float:
        return value(better, weights, drawn) - value(worse, weights, drawn)

    gains = [
        gain(
            np.bincount(random.integers(count, size=count), minlength=count)[scenes],
            random.integers(seeds, size=seeds).tolist(),
        )
        for _ in range(RESAMPLES)
    ]
    low, high = np.nanpercentile(gains, [2.5, 97.5])  # a resample can miss every object of a rare class
    return gain(None, range(seeds)), float(low), float(high)


def verdict(low: float, high: float, within: float | None) -> str:
    if within is None:
        return "holds" if low > 0 else "fails" if high < 0 else "inconclusive"
    return (
        "holds" if -within <= low <= high <= within else "fails" if low > within or high < -within else "inconclusive"
    )


def judge(paper: Paper, table: Table, scenario: Scenario, claim: Claim, outcome: Outcome) -> dict[str, Any]:
    places = (claim.row, claim.column), (claim.other, claim.other_column or claim.column)
    first, second = (table.published(table.row(row)).get((scenario.name, column)) for row, column in places)
    stated = None if first is None or second is None or table.unreliable else round(first - second, 2)
    found = {"table": table.number, "scenario": scenario.name, "claim": str(claim), "published_gain": stated}
    found |= {"verdict": "not run", "gain": None, "interval": None}
    sides: list[Side] = []
    for (row, column), published in zip(places, (first, second), strict=True):
        if _measured(paper, outcome.measured.get(row, []), column):
            sides.append((outcome.measured[row], column))
        elif sides and not table.row(row).change and published is not None and not outcome.differences:
            sides.append(published)
        else:
            return found | {"reason": f"{row} has no number on this data" + f" for {column}" * (column != MEAN)}
    assert outcome.test
    gain, low, high = gain_interval(sides[0], sides[1], outcome.test, paper.eleven_point)
    return found | {"verdict": verdict(low, high, claim.within), "gain": gain, "interval": [low, high]}
