"""Precision, recall and F1 against the score threshold, and the threshold at which F1 is highest."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from daod.scoring.voc import Matches

IOU = 0.5


def _shortest_decimal(above: float, at_most: float) -> float:
    """A number in this range that is easy to type, with two decimals or as few more as it takes."""
    rounded_down = (math.floor(at_most * 10**digits) / 10**digits for digits in range(2, 12))
    return next((number for number in rounded_down if above < number <= at_most), at_most)


class ThresholdCurves:
    """Precision, recall and F1 of some classes together. A threshold keeps detections that score at least that."""

    def __init__(self, matches: Matches, labels: Sequence[int]) -> None:
        true, false = matches.outcomes(IOU)
        rows = np.flatnonzero((true | false) & np.isin(matches.labels, labels))
        rows = rows[np.argsort(-matches.scores[rows], kind="stable")]
        self.scores = matches.scores[rows]
        self.objects = int(np.isin(matches.object_labels, labels).sum())
        self._true_among_best = np.append(0, true[rows].cumsum())

    def at(self, thresholds: np.ndarray) -> dict[str, np.ndarray]:
        """Each measure in percent. Precision is NaN at a threshold that keeps nothing."""
        kept = np.searchsorted(-self.scores, -thresholds, side="right")
        true = self._true_among_best[kept]
        return {
            "precision": 100 * true / np.where(kept, kept, np.nan),
            "recall": 100 * true / self.objects,
            "f1": 200 * true / (kept + self.objects),
        }

    def best(self) -> dict[str, float] | None:
        """The highest threshold that has the best F1, and its measures. None if no detection is true."""
        if not self._true_among_best[-1]:
            return None
        measures = self.at(self.scores)
        row = measures["f1"].argmax()
        score = float(self.scores[row])
        threshold = _shortest_decimal(self.scores[self.scores < score].max(initial=-1), score)
        return {"threshold": threshold} | {name: float(values[row]) for name, values in measures.items()}


def scored_labels(matches: Matches) -> list[int]:
    """The labels of the classes that have a true box. As in the mean AP, other classes are not scored."""
    return np.unique(matches.object_labels).tolist()


def best_thresholds(matches: Matches) -> dict[str, Any]:
    """The best single threshold for `all` classes together, and the best for each of the `classes`."""
    labels = scored_labels(matches)
    return {
        "all": ThresholdCurves(matches, labels).best(),
        "classes": {matches.classes[label]: ThresholdCurves(matches, [label]).best() for label in labels},
    }
