"""What defines a detector. A model file stores these settings, so that it needs no other file."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
PositiveFloats = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
PROPOSALS_PER_DETECTION = 2
FIXED = {"fixed": True}
"""Marks a field that says what a recipe is made of. It is no setting, so `--set` does not change it."""


@dataclass(frozen=True, kw_only=True)
class RpnSettings:
    """The anchors of the region proposal network, and how it is trained and used."""

    anchor_sizes: PositiveFloats
    """In the pixels of the resized image. They are shared out in order among the levels."""
    anchor_ratios: PositiveFloats = (0.5, 1.0, 2.0)
    """Height over width."""
    whole_pixel_anchors: bool = False
    """Round each shape at the size of one cell, and scale it up from there, as the original Faster R-CNN does."""
    channels: PositiveInt | None = None
    """The width of the hidden layer, and of a feature pyramid. By default it is that of the backbone's map."""
    standardise: bool = False
    """Centre each channel of the map, and scale all to variance 1. CLIP's maps vary little around large means."""
    loss: Literal["sampled", "quality"] = "sampled"
    """`sampled` is Faster R-CNN's, on a draw of 256 anchors. With `quality`, every anchor learns how well its box fits
    an object, and that estimate becomes part of each detection's score."""
    positive_iou: PositiveFraction = 0.7
    """This and the next two settings are for the `sampled` loss."""
    ignore_border_anchors: bool = False
    smooth_l1_beta: NonNegativeFloat = 0.0
    nms_iou: Fraction = 0.7
    train_proposals: tuple[PositiveInt, PositiveInt]
    """How many proposals of a training image are kept before and after NMS."""
    test_proposals: tuple[PositiveInt, PositiveInt]


@dataclass(frozen=True, kw_only=True)
class HeadSettings:
    """How the region head is trained, and how its outputs become detections."""

    samples: PositiveInt
    """The number of regions that are drawn from each training image."""
    foreground_fraction: Fraction = 0.25
    smooth_l1_beta: NonNegativeFloat = 0.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    min_score: Fraction
    nms_iou: Fraction
    max_detections: PositiveInt = 100
    """The most detections of one image."""
    more_for_tiles: bool = True
    """An image that is cut into tiles may have as many times more as it is larger."""


@dataclass(frozen=True, kw_only=True)
class DetectorSettings:
    """A Faster R-CNN: its network, the size of its images, and its classes."""

    network: Literal["fpn", "vgg16", "clip-rn50", "torchvision", "torchvision-v2"] = field(metadata=FIXED)
    """`fpn` is a feature pyramid on a timm backbone. Then come RPA's, DA-Pro's and two imported networks."""
    backbone: str | None = None
    """For `fpn`: the name of a timm model, with or without the tag of its weights."""
    width: PositiveInt | None = field(default=None, metadata=FIXED)
    """The channels of the first block, if a weights file has another number than the published network."""
    depths: tuple[PositiveInt, ...] | None = field(default=None, metadata=FIXED)
    """The blocks in each of a ConvNeXt's stages, likewise."""
    strides: tuple[PositiveInt, ...] = (16,)
    """The strides of the maps that the RPN and the region head read, finest first."""
    short_side: PositiveInt
    """Images are resized to this short side, unless the long side would then pass `long_side`."""
    long_side: PositiveInt
    image_size: tuple[PositiveInt, PositiveInt] | None = None
    """The width and height of the usual image, before resizing. Without it, an image is never cut into tiles."""
    rpn: RpnSettings
    head: HeadSettings
    classes: tuple[str, ...] = field(default=(), metadata=FIXED)

    @property
    def is_imported(self) -> bool:
        return self.network.startswith("torchvision")

    @property
    def usual_zoom(self) -> float:
        """The factor by which an image of `image_size` is resized."""
        assert self.image_size
        return min(self.short_side / min(self.image_size), self.long_side / max(self.image_size))

    def zoomed(self, factor: float) -> "DetectorSettings":
        """The settings for images that are resized to `factor` times their present size."""
        short_side, long_side = (max(round(factor * side), 1) for side in (self.short_side, self.long_side))
        return replace(self, short_side=short_side, long_side=long_side)

    def with_max_detections(self, count: int) -> "DetectorSettings":
        """The settings with another limit on an image's detections. A higher one gets the proposals that it needs."""
        before, after = self.rpn.test_proposals
        growth = max(PROPOSALS_PER_DETECTION * count / after, 1) if count > self.head.max_detections else 1
        rpn = replace(self.rpn, test_proposals=(round(growth * before), round(growth * after)))
        return replace(self, rpn=rpn, head=replace(self.head, max_detections=count))

    def check(self) -> None:
        """Raise a ValueError if the settings do not fit each other."""
        own_strides = (4, 8, 16, 32, 64) if self.is_imported else (16,)
        if self.network != "fpn" and (self.backbone or self.strides != own_strides):
            raise ValueError(f"the {self.network} network of this method has no other backbone or strides")
        if self.network == "fpn" and not (self.backbone and self.rpn.channels):
            raise ValueError("a feature pyramid needs a backbone and rpn.channels")
        if self.network == "fpn" and self.strides not in ((4, 8, 16, 32), (8, 16, 32), (16, 32), (32,)):
            raise ValueError(f"strides must double up to 32, such as [8, 16, 32], and are {list(self.strides)}")
        if len(self.rpn.anchor_sizes) % len(self.strides):
            raise ValueError(f"the number of anchor_sizes must be a multiple of the {len(self.strides)} strides")
