"""Detections of a whole data set."""

from typing import NamedTuple

import numpy as np


class Results(NamedTuple):
    """One row per detection."""

    images: np.ndarray  # indices into the data set's samples
    corners: np.ndarray  # [N, 4]
    labels: np.ndarray  # indices into its classes
    scores: np.ndarray

    def select(self, which: np.ndarray) -> "Results":
        return Results(*(column[which] for column in self))


class FrameResults(NamedTuple):
    """The detections in one frame of a video, which is the sample that their `images` index."""

    results: Results
    number: int
    time: float


def as_xywh(corners: np.ndarray) -> np.ndarray:
    starts, ends = corners[:, :2], corners[:, 2:]
    return np.column_stack([starts, ends - starts])
