"""A feature pyramid on timm's ConvNeXt: the default method's detector.

ConvNeXt has no batch norm, so it trains on a few crops at a time, and keeps no statistics of one domain.
"""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.conv import Conv
from daod.detector.dense import DenseHead
from daod.detector.depthwise import Depthwise
from daod.detector.linear import Linear
from daod.detector.parts import Backbone, Maps, RegionHead, Restyle, unchanged
from daod.detector.settings import DetectorSettings

STAGE_STRIDES = (4, 8, 16, 32)


def _channels(settings: DetectorSettings) -> int:
    assert settings.rpn.channels
    return settings.rpn.channels


class Lateral(nn.Sequential):
    """Normalised, since ConvNeXt's stages differ a hundredfold in scale."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(nn.LayerNorm(inputs), nn.Linear(inputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Pyramid(Backbone):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    multiple = STAGE_STRIDES[-1]

    def __init__(self, settings: DetectorSettings) -> None:
        from timm.models.convnext import ConvNeXt  # takes a second, which the other networks need not wait for

        super().__init__()
        widths = {stride: settings.width * stride // 4 for stride in STAGE_STRIDES}
        body = ConvNeXt(depths=settings.depths, dims=tuple(widths.values()), num_classes=0)
        self.stem, self.stages = body.stem, body.stages
        for stage in body.stages:
            for block in stage.blocks:
                width, hidden = block.mlp.fc1.in_features, block.mlp.fc1.out_features
                block.conv_dw, block.mlp.fc1, block.mlp.fc2 = (
                    Depthwise(width),
                    Linear(width, hidden),
                    Linear(hidden, width),
                )
        self.levels = tuple(f"stride{stride}" for stride in settings.strides)
        channels = _channels(settings)
        self.channels = dict.fromkeys(self.levels, channels)
        self.lateral = nn.ModuleList(Lateral(widths[stride], channels) for stride in settings.strides)
        self.smooth = nn.ModuleList(Conv(channels, channels, 3) for _ in settings.strides)
        for layer in self.smooth:
            nn.init.kaiming_uniform_(layer.weight, a=1)  # type: ignore[arg-type]

    def forward(self, x: Tensor, restyle: Restyle = unchanged) -> Maps:
        x, stages = self.stem(x), []
        for stage in self.stages:
            stages.append(x := stage(x))
        maps, above = {}, None
        for name, lateral, smooth in reversed(list(zip(self.levels, self.lateral, self.smooth, strict=True))):
            merged = lateral(stages.pop())
            above = merged if above is None else merged + F.interpolate(above, scale_factor=2.0)
            maps[name] = restyle(name, smooth(above))
        return maps


def head(settings: DetectorSettings) -> RegionHead:
    return DenseHead(settings, _channels(settings), 4 * _channels(settings), aligned=True)


def from_timm(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """timm's ConvNeXt under the detector's names. Its smaller models store their dense layers as convolutions."""
    return {
        f"backbone.{name}": tensor.flatten(1) if ".mlp." in name and tensor.ndim == 4 else tensor
        for name, tensor in weights.items()
    }
