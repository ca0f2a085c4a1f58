"""The stability of a detector's boxes when its images change, and which of two detectors has more of it.

A detector that is wrong about a domain tends to be wrong differently in each view of an image. So stability ranks
detectors without labels. It is no accuracy: a detector that makes the same mistake in every view is stable too.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from daod.inference.found import Found

SAME_OBJECT_IOU = 0.5
WEIGHT_POWER = 3  # of a detection's score, so that the many unlikely ones count for little
RESAMPLES = 1000
CERTAINTY = 0.95  # the share of resampled sets of images in which a detector must lead
LEAST_LEAD = 2.0  # in points of stability
FEWEST_IMAGES = 8


class Stability(NamedTuple):
    """Sums over the detections in each image, as `[images, classes]`."""

    weights: np.ndarray
    stable: np.ndarray  # the part of those weights that the other views confirm

    def of_classes(self, labels: Sequence[int]) -> "Stability":
        return Stability(self.weights[:, labels], self.stable[:, labels])

    def by_class(self, counts: np.ndarray | None = None) -> np.ndarray:
        """Each class's stability from 0 to 100, or 0 if it is never detected. `counts` weights the images."""
        counts = np.ones(len(self.weights)) if counts is None else counts
        return 100 * (counts @ self.stable) / (counts @ self.weights).clip(1e-12)

    @property
    def score(self) -> float:
        return float(self.by_class().mean())


def _confirmation(plain: Found, other: Found) -> np.ndarray:
    """For each plain detection, from 0 to 1: how well the other view's best match keeps its box and its score."""
    if not (len(plain.scores) and len(other.scores)):
        return np.zeros(len(plain.scores))
    overlaps = box_iou(torch.from_numpy(plain.boxes), torch.from_numpy(other.boxes)).numpy()
    matches = (overlaps > SAME_OBJECT_IOU) & (plain.labels[:, None] == other.labels)
    rows = np.arange(len(overlaps))
    best = (matches * other.scores).argmax(1)
    box_kept = (overlaps[rows, best] - SAME_OBJECT_IOU) / (1 - SAME_OBJECT_IOU)
    score_kept = np.minimum(other.scores[best] / plain.scores.clip(1e-12), 1)
    return np.where(matches[rows, best], box_kept * score_kept, 0)


def stability(by_image: Sequence[Sequence[Found]], classes: int) -> Stability:
    """Measure stability from each image's detections in several views, of which the first is the unchanged image."""
    weights, stable = np.zeros((2, len(by_image), classes))
    for row, (plain, *others) in enumerate(by_image):
        own_weights = plain.scores**WEIGHT_POWER
        confirmed = np.mean([_confirmation(plain, other) for other in others], 0)
        weights[row] = np.bincount(plain.labels, own_weights, classes)
        stable[row] = np.bincount(plain.labels, own_weights * confirmed, classes)
    return Stability(weights, stable)


def more_stable(first: Stability, second: Stability) -> Literal[0, 1] | None:
    """Which of the two leads on the same images and classes. None if the lead is small, or may be chance."""
    images = len(first.weights)
    lead = first.score - second.score
    if images < FEWEST_IMAGES or abs(lead) < LEAST_LEAD:
        return None
    counts = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    leads = (first.by_class(counts) - second.by_class(counts)).mean(1)
    if np.mean(leads * lead > 0) < CERTAINTY:
        return None
    return 0 if lead > 0 else 1
