"""The padded tensors that go into a detector and come out of it.

Every tensor has the batch as its first axis, and a mask says which rows are real. No shape depends on a tensor's
values, so the host never has to wait for the device. Boxes are (left, top, right, bottom) in the pixels of the batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Proposals(NamedTuple):
    """Each image's candidate boxes, best first. A row that is not valid holds zeros."""

    boxes: Tensor  # [B, P, 4]
    valid: Tensor  # [B, P]
    quality: Tensor | None = None  # [B, P]: the expected IoU with an object, if the RPN estimates it

    def _part(self, index: slice | tuple[slice, slice]) -> "Proposals":
        return Proposals(self.boxes[index], self.valid[index], None if self.quality is None else self.quality[index])

    def of(self, images: slice) -> "Proposals":
        return self._part(images)

    def first(self, count: int) -> "Proposals":
        """Each image's best."""
        return self._part((slice(None), slice(count)))


class ImageBatch(NamedTuple):
    """Images on one canvas. Each lies in the top left corner, and the rest is padding."""

    pixels: Tensor  # [B, 3, H, W], from 0 to 255
    sizes: Tensor  # [B, 2]: each image's own height and width
    padded: bool  # whether any image is smaller than the canvas
    proposals: Proposals | None = None  # given from outside, in place of the RPN's
    histograms: Tensor | None = None  # [B, 3, 256]: the share of each byte value in the image before it was cropped


class Targets(NamedTuple):
    """The boxes that a batch is trained towards: its true labels, or pseudo-labels."""

    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G]: classes, from 0
    valid: Tensor  # [B, G]: the row is an object
    ignored: Tensor  # [B, G]: the row is a region that counts neither as an object nor as background


class Detections(NamedTuple):
    """Scored boxes. After suppression, the valid rows of an image come first, best first."""

    boxes: Tensor  # [B, D, 4]
    labels: Tensor  # [B, D]: classes, from 0
    scores: Tensor  # [B, D]
    valid: Tensor  # [B, D]

    def as_targets(self) -> Targets:
        return Targets(self.boxes, self.labels, self.valid, torch.zeros_like(self.valid))


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """From `[B, N, ...]`, each image's rows at its own `[B, K]` indices: `[B, K, ...]`."""
    trailing = rows.shape[2:]
    expanded = indices.view(*indices.shape, *[1] * len(trailing)).expand(-1, -1, *trailing)
    return rows.gather(1, expanded)


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of `values` where `valid` holds, and 0 if it holds nowhere."""
    return torch.where(valid, values, 0).sum() / valid.sum().clamp_min(1)


def full_canvas(pixels: Tensor, proposals: Proposals | None = None) -> ImageBatch:
    """A batch of `[B, 3, H, W]` images that all have the same size."""
    count, _, height, width = pixels.shape
    sides = [torch.full((count,), side, device=pixels.device) for side in (height, width)]
    return ImageBatch(pixels, torch.stack(sides, 1), padded=False, proposals=proposals)


def concatenate(first: ImageBatch, second: ImageBatch) -> ImageBatch:
    """Two batches on the same canvas as one."""
    proposals = None
    if first.proposals and second.proposals:
        proposals = Proposals(
            torch.cat([first.proposals.boxes, second.proposals.boxes]),
            torch.cat([first.proposals.valid, second.proposals.valid]),
        )
    return ImageBatch(
        torch.cat([first.pixels, second.pixels]),
        torch.cat([first.sizes, second.sizes]),
        first.padded or second.padded,
        proposals,
    )
