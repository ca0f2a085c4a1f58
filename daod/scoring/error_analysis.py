"""What goes wrong at one score threshold. The kinds of error follow TIDE (Bolya et al., 2020)."""

from enum import IntEnum

import numpy as np

from daod.data import Dataset, Kind
from daod.data.dataset import Boxes
from daod.scoring.overlaps import best_overlaps
from daod.scoring.results import Results
from daod.scoring.thresholds import IOU, scored_labels
from daod.scoring.voc import Matches

LEAST_LOOSE_IOU = 0.1
SIZES = ("small", "medium", "large")
SIZE_LIMITS = (32**2, 96**2)  # COCO's, as areas in the image's own pixels


class Verdict(IntEnum):
    """Whether a detection is correct, or which kind of error it is. It gets the first value that applies."""

    CORRECT = 0
    DUPLICATE = 1  # on an object of its class that a better detection has found
    WRONG_CLASS = 2  # on an object of another class
    LOOSE_BOX = 3  # overlaps an object of its class, but too little
    BACKGROUND = 4


def _count_by_size(corners: np.ndarray) -> list[int]:
    areas = (corners[:, 2:] - corners[:, :2]).prod(1)
    return np.bincount(np.digitize(areas, SIZE_LIMITS), minlength=len(SIZES)).tolist()


class ErrorAnalysis:
    """A verdict on each detection that reaches the threshold, and which objects were found.

    A detection on a difficult object or in an ignored region is left out, as it is from the AP.
    """

    def __init__(self, truth: Dataset, results: Results, matches: Matches, threshold: float) -> None:
        self.class_count = len(truth.classes)
        self.image_count = len(truth)
        boxes = truth.boxes()
        self.objects = Boxes(*(column[boxes.kinds == Kind.OBJECT] for column in boxes))

        true, false = matches.outcomes(IOU)
        kept = (true | false) & (matches.scores >= threshold)
        self.detections = results.select(matches.order[kept])
        # A class without any true box may just not be labelled, so it shows in the confusion matrix alone.
        self.scored = np.isin(self.detections.labels, scored_labels(matches))

        own_class_iou = matches.overlap[kept]
        any_class_iou, self._nearest_objects = best_overlaps(
            self.detections.corners, self.detections.images, self.objects.corners, self.objects.images
        )
        conditions = {
            Verdict.CORRECT: true[kept],
            Verdict.DUPLICATE: own_class_iou > IOU,
            Verdict.WRONG_CLASS: any_class_iou > IOU,
            Verdict.LOOSE_BOX: own_class_iou >= LEAST_LOOSE_IOU,
        }
        self.verdicts = np.select(list(conditions.values()), list(conditions), Verdict.BACKGROUND)

        claimed = np.flatnonzero(boxes.kinds != Kind.CROWD)[matches.nearest[kept & true]]
        self.found = np.isin(np.flatnonzero(boxes.kinds == Kind.OBJECT), claimed)

    def detections_by_size(self, verdict: Verdict) -> list[int]:
        return _count_by_size(self.detections.corners[self.scored & (self.verdicts == verdict)])

    def objects_by_size(self, *, found: bool) -> list[int]:
        return _count_by_size(self.objects.corners[self.found == found])

    def errors_by_image(self) -> tuple[np.ndarray, np.ndarray]:
        """Each image's number of false detections, and of missed objects."""
        false = self.detections.images[self.scored & (self.verdicts != Verdict.CORRECT)]
        missed = self.objects.images[~self.found]
        return np.bincount(false, minlength=self.image_count), np.bincount(missed, minlength=self.image_count)

    def confusion_matrix(self) -> np.ndarray:
        """Counts by true class (rows) and detected class (columns). The last of each is the background.

        Each object and each detection counts once. An object that its own class missed goes to the best detection of
        another class that lies on it.
        """
        background = self.class_count
        wrong = np.flatnonzero(self.verdicts == Verdict.WRONG_CLASS)
        nearest = self._nearest_objects[wrong]
        wrong = wrong[~self.found[nearest]]
        wrong = wrong[np.argsort(-self.detections.scores[wrong], kind="stable")]
        confused, firsts = np.unique(self._nearest_objects[wrong], return_index=True)

        detected_as = np.where(self.found, self.objects.labels, background)
        detected_as[confused] = self.detections.labels[wrong[firsts]]
        unpaired = self.verdicts != Verdict.CORRECT
        unpaired[wrong[firsts]] = False

        matrix = np.zeros((background + 1, background + 1), np.int64)
        np.add.at(matrix, (self.objects.labels, detected_as), 1)
        np.add.at(matrix, (background, self.detections.labels[unpaired]), 1)
        return matrix
