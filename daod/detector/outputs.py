"""What a detector has computed for a batch."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from daod.detector.backbones.base import Maps
from daod.detector.padding import Padding
from daod.detector.rpn import RpnOutput
from daod.detector.structures import ImageBatch, Proposals

ABSENT: Any = None
"""The value of a part that nothing asked for."""


class Depth(IntEnum):
    """How far images go through a detector. Each depth includes those before it."""

    NOTHING = 0  # the images are not even loaded
    IMAGES = 1
    MAPS = 2
    RPN = 3
    PROPOSALS = 4
    REGIONS = 5


class Regions(NamedTuple):
    """The region head's predictions for `[B, R]` boxes."""

    boxes: Tensor  # [B, R, 4]
    valid: Tensor  # [B, R]
    embeddings: Tensor  # [B, R, D]
    logits: Tensor  # [B, R, classes + 1], with the background last
    deltas: Tensor  # [B, R, classes, 4]
    quality: Tensor | None = None  # [B, R]: that of the proposals


@dataclass(frozen=True)
class Outputs:
    """The parts beyond the depth that was asked for are None."""

    images: ImageBatch
    maps: Maps
    """All of the backbone's named maps. Their padding holds arbitrary values: see `padding.mask`."""
    level_names: tuple[str, ...]
    padding: Padding
    rpn: RpnOutput = ABSENT
    proposals: Proposals = ABSENT
    regions: Regions = ABSENT
    """The region head's predictions for every proposal."""

    @property
    def levels(self) -> list[Tensor]:
        """The maps that the RPN and the region head read, finest first."""
        return [self.maps[name] for name in self.level_names]

    def split(self, first: ImageBatch, second: ImageBatch) -> tuple["Outputs", "Outputs"]:
        """The outputs of each of the two batches that were concatenated to give these, up to their proposals."""
        counts = [len(first.pixels), len(second.pixels)]
        rows = (slice(None, counts[0]), slice(counts[0], None))
        # One `split` for each tensor, and not two slices, so that the backward pass is one concatenation.
        maps = {name: feature_map.split(counts) for name, feature_map in self.maps.items()}
        rpn = _split_rpn(self.rpn, counts, rows) if self.rpn else (ABSENT, ABSENT)
        parts = [
            Outputs(
                images=images,
                maps={name: halves[half] for name, halves in maps.items()},
                level_names=self.level_names,
                padding=self.padding.of(rows[half]),
                rpn=rpn[half],
                proposals=self.proposals and self.proposals.of(rows[half]),
            )
            for half, images in enumerate((first, second))
        ]
        return parts[0], parts[1]


def _split_rpn(output: RpnOutput, counts: list[int], rows: tuple[slice, slice]) -> tuple[RpnOutput, ...]:
    hidden = [level.split(counts) for level in output.hidden]
    objectness = output.objectness.split(counts)
    deltas = output.deltas.split(counts)
    return tuple(
        RpnOutput(
            hidden=[halves[half] for halves in hidden],
            objectness=objectness[half],
            deltas=deltas[half],
            anchors=output.anchors,
            on_image=None if output.on_image is None else output.on_image[rows[half]],
        )
        for half in range(2)
    )
