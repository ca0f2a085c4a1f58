"""`daod score`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from tyro.conf import Positional, arg

from daod.cli.running import JsonFlag, print_scores
from daod.data import ReadOptions, checked, read_dataset
from daod.scoring import score
from daod.scoring.results_reader import ResultsFile


@dataclass(frozen=True)
class Score:
    """Score a file of detections against a labelled data set."""

    truth: Positional[Path]
    """A labelled data set. A COCO file needs no images."""
    detections: Positional[Path]
    """A COCO results file."""
    classes: tuple[str, ...] = ()
    """Score these classes alone."""
    first_class_id: Literal[0, 1] | None = None
    """Against YOLO labels: the detections' number for the first class. Ultralytics writes 1."""
    json: JsonFlag = False
    read_options: Annotated[ReadOptions, arg(name="reader")] = field(default_factory=ReadOptions)

    def run(self) -> None:
        truth = read_dataset(self.truth, "truth", self.read_options)
        detections = ResultsFile.read(self.detections)
        checked(truth, other_classes=detections.class_names())
        detections = detections.renamed(self.read_options.renamed())
        truth = truth.for_testing(self.classes or truth.classes)
        results = detections.results(truth, self.first_class_id)
        if self.classes:  # the others are left out on purpose
            scores = score(replace(truth, unscored_classes=()), results)
        else:
            detected = [truth.classes[label] for label in np.unique(results.labels)]
            scores = score(truth, results, [*detected, *detections.unknown_classes(truth)])
        print_scores(scores, self.json)
