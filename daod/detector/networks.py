"""The networks that a detector can be built on."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from daod.detector import clip, pyramid, vgg
from daod.detector.parts import Backbone, RegionHead
from daod.detector.settings import DetectorSettings


class Network(NamedTuple):
    backbone: Callable[[DetectorSettings], Backbone]
    head: Callable[[DetectorSettings], RegionHead]
    rename: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
    """Gives published weights the detector's names."""
    new_layers: tuple[str, ...]
    """All others start from the published weights."""


NETWORKS = {
    "vgg16": Network(vgg.VggBackbone, vgg.head, vgg.from_timm, ("rpn.", "head.classifier.", "head.regressor.")),
    "clip-rn50": Network(
        clip.ClipBackbone, clip.ClipHead, clip.from_open_clip, ("rpn.", "head.regressor.", "head.text")
    ),
    "convnext-fpn": Network(
        pyramid.Pyramid, pyramid.head, pyramid.from_timm, ("rpn.", "head.", "backbone.lateral.", "backbone.smooth.")
    ),
}
