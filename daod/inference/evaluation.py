"""Runs detectors over a labelled data set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from daod.data import Dataset
from daod.data.dataset import name_key
from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.settings import DetectorSettings
from daod.errors import DaodError
from daod.inference.batched import Variant, detect
from daod.inference.found import Found
from daod.inference.inputs import load_inputs
from daod.runtime import processes
from daod.runtime.progress import track
from daod.scoring import Matches, Results, proposal_recall, score
from daod.scoring.thresholds import best_thresholds


class Evaluation(NamedTuple):
    """The scores that `daod evaluate` prints, and what they come from."""

    scores: dict[str, Any]
    truth: Dataset  # with the scored classes alone
    results: Results  # whose labels index those classes


def _gathered(found: Mapping[int, Found]) -> Results:
    """The boxes that all processes found, each of which has them by image."""
    rows = [np.column_stack([np.full(len(some.scores), index), *some]) for index, some in found.items()]
    table = processes.gathered(torch.from_numpy(np.concatenate([np.zeros((0, 7)), *rows]))).numpy()
    images, boxes, labels, scores = np.split(table, [1, 5, 6], axis=1)
    return Results(images[:, 0].astype(np.int64), boxes, labels[:, 0].astype(np.int64), scores[:, 0])


def detect_dataset(
    dataset: Dataset, variants: Mapping[Any, Variant], title: str, *, half: bool = False
) -> tuple[Results, dict[Any, Results]]:
    """The proposals, and each variant's detections, in the images' own pixels. The processes share the images."""
    indices = processes.share(range(len(dataset)))
    settings = next(iter(variants.values())).detector.settings
    inputs = load_inputs((dataset.samples[index] for index in indices), settings)
    results = dict(zip(track(indices, title), detect(inputs, list(variants.values()), half=half), strict=True))
    proposals = _gathered({index: result.proposals for index, result in results.items()})
    detections = {
        name: _gathered({index: result.detections[place] for index, result in results.items()})
        for place, name in enumerate(variants)
    }
    return proposals, detections


def detect_at(detector: FasterRcnn, settings: DetectorSettings, dataset: Dataset, *, half: bool = False) -> Results:
    """The detections with other settings, such as another size of the images."""
    title = f"Detecting at a short side of {settings.short_side}"
    return detect_dataset(dataset, {"": Variant(detector.with_settings(settings))}, title, half=half)[1][""]


def _chosen_labels(own: Sequence[str], chosen: Sequence[str]) -> list[int]:
    keys = [name_key(name) for name in own]
    if unknown := [name for name in chosen if name_key(name) not in keys]:
        raise DaodError(f"--classes: the model has no class {', '.join(map(repr, unknown))}; it has {', '.join(own)}")
    return sorted({keys.index(name_key(name)) for name in chosen or own})


def evaluate(detector: FasterRcnn, dataset: Dataset, classes: Sequence[str] = (), *, half: bool = False) -> Evaluation:
    """Score all of the detector's classes, or these alone. Classes match by name."""
    labels = _chosen_labels(detector.settings.classes, classes)
    truth = dataset.for_testing([detector.settings.classes[label] for label in labels])
    if classes:  # the others are left out on purpose
        truth = replace(truth, unscored_classes=())
    proposals, found = detect_dataset(truth, {"": Variant(detector.eval())}, "Detecting", half=half)
    results = found[""].select(np.isin(found[""].labels, labels))
    results = results._replace(labels=np.searchsorted(labels, results.labels))
    scores = score(truth, results) | {
        "proposal_recall": proposal_recall(truth, proposals),
        "thresholds": best_thresholds(Matches(truth, results)),
    }
    return Evaluation(scores, truth, results)
