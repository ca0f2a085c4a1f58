"""RPA's pseudo-labels (§3.2): the detector's own most confident boxes, in the same proportion for every class."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from daod.detector.boxes import Objects
from daod.detector.suppression import Detections

MIN_SIDE = 5.0


def keep_top_fraction(scores: Tensor, labels: Tensor, fraction: float, min_score: float) -> Tensor:
    """A mask of each class's best `fraction` of the scores above `min_score`. A class with none keeps none."""
    kept = torch.zeros_like(scores, dtype=torch.bool)
    for label in labels.unique():
        candidates = ((labels == label) & (scores > min_score)).nonzero()[:, 0]
        ranked = candidates[scores[candidates].argsort(descending=True, stable=True)]
        kept[ranked[: math.ceil(round(fraction * len(ranked), 6))]] = True
    return kept


class PseudoLabels(nn.Module):
    """The boxes of a run of consecutive target views."""

    def __init__(self) -> None:
        super().__init__()
        self.rows = torch.zeros(0, 6, dtype=torch.float64)  # the view's position in the feed, four corners, the class

    def replace(self, first: int, views: Sequence[Detections], fraction: float, min_score: float) -> None:
        """Keep the best of what was detected in the views from position `first` on."""
        boxes, labels, scores = (torch.cat(parts).cpu() for parts in zip(*views, strict=True))
        positions = first + torch.repeat_interleave(torch.tensor([len(view.scores) for view in views]))
        kept = keep_top_fraction(scores, labels, fraction, min_score) & (
            (boxes[:, 2:] - boxes[:, :2]).amin(1) > MIN_SIDE
        )
        self.rows = torch.column_stack([positions, boxes.double(), labels])[kept]

    def objects(self, position: int, device: torch.device) -> Objects:
        rows = self.rows[self.rows[:, 0] == position]
        return Objects(rows[:, 1:5].float(), rows[:, 5].long(), torch.zeros(0, 4)).to(device)

    def get_extra_state(self) -> Tensor:
        return self.rows

    def set_extra_state(self, state: Tensor) -> None:
        self.rows = state.cpu().clone()
