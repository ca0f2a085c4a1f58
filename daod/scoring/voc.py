"""Pascal VOC's average precision. Matching runs once, for all images together; any threshold or resample reuses it."""

from typing import Any

import numpy as np

from daod.data import Dataset, Kind
from daod.data.dataset import EVERY_CLASS
from daod.scoring.overlaps import best_overlaps
from daod.scoring.results import Results

THRESHOLDS = np.linspace(0.5, 0.95, 10).round(2)


class Matches:
    """Each detection with the true box of its class that it overlaps most, in falling order of score within a class."""

    def __init__(self, truth: Dataset, results: Results) -> None:
        self.classes = truth.classes
        self.image_count = len(truth)
        boxes = truth.boxes()
        count = len(truth.classes)
        # A key stands for one class in one image.
        keys = results.images * count + results.labels
        true_keys = boxes.images * count + boxes.labels
        single = boxes.kinds != Kind.CROWD
        dont_care = boxes.labels == EVERY_CLASS
        overlap, nearest = best_overlaps(results.corners, keys, boxes.corners[single], true_keys[single])
        crowd = ~single & ~dont_care
        covered = np.maximum(
            best_overlaps(results.corners, keys, boxes.corners[crowd], true_keys[crowd], union=False)[0],
            best_overlaps(
                results.corners, results.images, boxes.corners[dont_care], boxes.images[dont_care], union=False
            )[0],
        )
        order = np.argsort(-results.scores, kind="stable")
        order = order[np.argsort(results.labels[order].astype(np.min_scalar_type(count)), kind="stable")]
        self.order = order  # the row of `results` that each of these detections is
        self.labels = results.labels[order]
        self.scores = results.scores[order]
        self.bounds = np.searchsorted(self.labels, np.arange(count + 1))  # where each class's detections start
        self.images = results.images[order]
        self.overlap = overlap[order]  # the IoU with the best true box
        self.nearest = nearest[order]  # that box's index among those that are not regions, or -1
        self.covered = covered[order]  # the largest share of the detection that one ignored region covers
        self.difficult = np.append(boxes.kinds[single] == Kind.DIFFICULT, False)[self.nearest]
        objects = boxes.kinds == Kind.OBJECT
        self.object_images = boxes.images[objects]
        self.object_labels = boxes.labels[objects]
        self._outcomes: dict[float, tuple[np.ndarray, np.ndarray]] = {}

    def outcomes(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the true positives and of the false positives. An ignored detection is in neither.

        The IoU must be strictly above the threshold, as in both papers' code.
        """
        if threshold not in self._outcomes:
            near = self.overlap > threshold
            claims = np.flatnonzero(near & ~self.difficult)
            true = np.zeros(len(near), bool)
            true[claims[np.unique(self.nearest[claims], return_index=True)[1]]] = True
            self._outcomes[threshold] = true, ~(true | (near & self.difficult) | (self.covered >= threshold))
        return self._outcomes[threshold]

    def curve(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """Recall and precision at IoU 0.5, at each true detection of a class."""
        true, false = (flags[slice(*self.bounds[label : label + 2])] for flags in self.outcomes(0.5))
        found = true.cumsum()[true]
        return found / max((self.object_labels == label).sum(), 1), found / (found + false.cumsum()[true])

    def class_ap(
        self, threshold: float = 0.5, *, eleven_point: bool = False, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        """The AP of each class that has a true box. `weights` says how often each image counts, as in a bootstrap."""
        weights = np.ones(self.image_count) if weights is None else weights
        true, false = (flags * weights[self.images] for flags in self.outcomes(threshold))
        totals = np.bincount(self.object_labels, weights[self.object_images], len(self.classes))
        scores = {}
        for label in np.flatnonzero(totals):
            rows = slice(*self.bounds[label : label + 2])
            hits = np.flatnonzero(true[rows])
            found = true[rows][hits].cumsum()
            precision = np.maximum.accumulate((found / (found + false[rows].cumsum()[hits]))[::-1])[::-1]
            if eleven_point:
                area = np.append(precision, 0)[np.searchsorted(10 * found, np.arange(11) * totals[label])].mean()
            else:
                area = (precision * true[rows][hits]).sum() / totals[label]
            scores[self.classes[label]] = 100 * float(area)
        return scores

    def mean_ap(
        self, threshold: float = 0.5, *, eleven_point: bool = False, weights: np.ndarray | None = None
    ) -> float:
        return float(np.mean(list(self.class_ap(threshold, eleven_point=eleven_point, weights=weights).values()) or 0))

    def summary(self) -> dict[str, Any]:
        """The VOC measures, in percent.

        `ap` averages the all-point AP over IoU 0.50 to 0.95, as in DA-Pro's Table 2, and is not COCO's.
        """
        return {
            "ap50": self.mean_ap(),
            "ap50_voc07": self.mean_ap(eleven_point=True),
            "ap75": self.mean_ap(0.75),
            "ap": float(np.mean([self.mean_ap(threshold) for threshold in THRESHOLDS])),
            "classes": self.class_ap(),
        }


def recalled(truth: Dataset, proposals: Results, threshold: float = 0.5) -> np.ndarray:
    """For each true object, whether some box, of whatever class, overlaps it by `threshold` or more."""
    boxes = truth.boxes()
    objects = boxes.kinds == Kind.OBJECT
    best, _ = best_overlaps(boxes.corners[objects], boxes.images[objects], proposals.corners, proposals.images)
    return best >= threshold


def proposal_recall(truth: Dataset, proposals: Results, threshold: float = 0.5) -> float:
    """The percentage of true objects that are `recalled`."""
    found = recalled(truth, proposals, threshold)
    return 100 * float(found.sum() / max(len(found), 1))
