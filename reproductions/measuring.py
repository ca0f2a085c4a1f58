"""Trains and scores rows. Whatever is already under the output folder is used, and not made again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from daod import tensor_files
from daod.data import Dataset
from daod.detector.suppression import hard_nms, soft_nms
from daod.errors import DaodError
from daod.evaluation import Suppression, detect
from daod.scoring import Matches, Results, proposal_recall
from daod.training.runs import CHECKPOINT, Run
from daod.training.solver import FROZEN_DETECTOR


@dataclass(frozen=True)
class Measurement:
    """One model's detections on the test set."""

    matches: Matches
    soft_matches: Matches | None
    proposal_recall: float
    model: Path


def _trunk(run: Run) -> Path:
    """The last stage that trained the detector's layers. Models that share it see the same regions and embeddings."""
    stages = zip(run.stage_folders, run.recipe.stages, strict=True)
    return [folder for folder, stage in stages if stage.solver.layer_rates != FROZEN_DETECTOR][-1]


def _detections_file(run: Run, test: Dataset) -> Path:
    return run.stage_folders[-1] / f"detections-{test.fingerprint}.safetensors"


def _detect(runs: Mapping[str, Run], test: Dataset, suppressions: Mapping[str, Suppression]) -> None:
    detectors = [run.train(title) for title, run in runs.items()]
    variants = [(detector, suppress) for detector in detectors for suppress in suppressions.values()]
    proposals, results = detect(test, variants, f"{' and '.join(runs)}, testing")
    for run in runs.values():
        found = {
            f"{name}.{column}": torch.from_numpy(values)
            for name in suppressions
            for column, values in results.pop(0)._asdict().items()
        }
        tensor_files.save(
            _detections_file(run, test), "detections", found, proposal_recall=proposal_recall(test, proposals)
        )


def _measurement(run: Run, test: Dataset) -> Measurement:
    found, header = tensor_files.load(_detections_file(run, test), "detections")
    hard, soft = (
        Matches(test, Results(*(found[f"{name}.{column}"].numpy() for column in Results._fields)))
        if f"{name}.scores" in found
        else None
        for name in ("hard", "soft")
    )
    assert hard is not None
    return Measurement(
        hard, soft, header["proposal_recall"], (run.stage_folders[-1] / CHECKPOINT).relative_to(run.folder)
    )


def measure(
    runs: Mapping[str, Run], test: Dataset, *, with_soft_nms: bool
) -> Iterator[tuple[str, Measurement | DaodError]]:
    """Each titled run's measurement as it becomes known, or the error that stopped it."""
    suppressions: dict[str, Suppression] = {"hard": hard_nms} | ({"soft": soft_nms} if with_soft_nms else {})
    for trunk in dict.fromkeys(map(_trunk, runs.values())):
        group = {title: run for title, run in runs.items() if _trunk(run) == trunk}
        for title, run in list(group.items()):
            try:
                if not _detections_file(run, test).exists():
                    run.train(title)
            except DaodError as error:
                del group[title]
                yield title, error
        if untested := {title: run for title, run in group.items() if not _detections_file(run, test).exists()}:
            _detect(untested, test, suppressions)
        yield from ((title, _measurement(run, test)) for title, run in group.items())
