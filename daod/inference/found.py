"""One image's detections, on the host."""

from typing import NamedTuple

import numpy as np


class Found(NamedTuple):
    """The scored boxes of one image, best first."""

    boxes: np.ndarray  # [N, 4], in the image's own pixels
    labels: np.ndarray  # [N]
    scores: np.ndarray  # [N]

    def select(self, which: np.ndarray) -> "Found":
        return Found(*(column[which] for column in self))

    def reaching(self, min_score: float) -> "Found":
        return self.select(self.scores >= min_score)
