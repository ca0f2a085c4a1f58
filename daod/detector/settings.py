"""What defines a detector. A model file stores these, so that it needs nothing else."""

from dataclasses import dataclass
from typing import Any, Literal

VGG16_WEIGHTS = "timm/vgg16.tv_in1k"
CLIP_WEIGHTS = "timm/resnet50_clip.openai"
SMALL_CONVNEXT = "timm/convnext_atto.d2_in1k"
LARGE_CONVNEXT = "timm/convnext_tiny.fb_in22k"


@dataclass(frozen=True, kw_only=True)
class RpnSettings:
    anchor_sizes: tuple[float, ...]
    """Shared out in order among the levels."""
    anchor_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    channels: int | None = None
    """Of the hidden layer; by default, as many as the backbone's map has."""
    standardise: bool = False
    """Centre each channel of the map, and scale all to variance 1: CLIP's maps vary little around large means."""
    positive_iou: float = 0.7
    ignore_border_anchors: bool = False
    smooth_l1_beta: float = 0.0
    nms_iou: float = 0.7
    train_proposals: tuple[int, int]
    """How many are kept before and after NMS."""
    test_proposals: tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class HeadSettings:
    samples: int
    """Regions per training image."""
    foreground_fraction: float = 0.25
    smooth_l1_beta: float = 0.0
    dropout: float = 0.0
    min_score: float
    nms_iou: float
    detections: int = 100


@dataclass(frozen=True, kw_only=True)
class DetectorSettings:
    network: Literal["vgg16", "clip-rn50", "convnext-fpn"]
    width: int = 64
    """Channels of the first block. It follows from the pretrained weights."""
    depths: tuple[int, ...] = (1, 1, 1, 1)
    """ConvNeXt's blocks in each stage, likewise."""
    strides: tuple[int, ...] = (16,)
    """Of the maps that the RPN and the region head read."""
    short_side: int
    """Images are resized to this at test time, unless the long side would then pass `long_side`."""
    long_side: int
    rpn: RpnSettings
    head: HeadSettings
    classes: tuple[str, ...] = ()

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "DetectorSettings":
        def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

        parts: dict[str, Any] = {
            "rpn": RpnSettings(**with_tuples(stored["rpn"])),
            "head": HeadSettings(**with_tuples(stored["head"])),
        }
        return DetectorSettings(**with_tuples(stored) | parts)
