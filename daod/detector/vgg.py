"""VGG16 as a backbone, and its two dense layers as a region head: RPA's detector."""

from collections.abc import Mapping

from torch import Tensor, nn

from daod.detector.conv import Conv
from daod.detector.dense import DenseHead
from daod.detector.parts import Backbone, Maps, RegionHead, Restyle, unchanged
from daod.detector.settings import DetectorSettings

BLOCKS = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))  # each block's multiple of the width, and its convolutions
TAPS = {4: "pool1", 9: "pool2", 13: "relu3_2", 20: "relu4_2", 29: "top"}  # by torchvision's layer numbers


class VggBackbone(Backbone):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

    def __init__(self, settings: DetectorSettings) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels, width = 3, settings.width
        for multiple, convolutions in BLOCKS:
            for _ in range(convolutions):
                layers += [Conv(channels, multiple * width, 3), nn.ReLU(inplace=True)]
                channels = multiple * width
            layers.append(nn.MaxPool2d(2))
        self.features = nn.Sequential(*layers[:-1])
        self.channels = {name: multiple * width for name, (multiple, _) in zip(TAPS.values(), BLOCKS, strict=True)}

    def forward(self, x: Tensor, restyle: Restyle = unchanged) -> Maps:
        maps = {}
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in TAPS:
                x = maps[TAPS[index]] = restyle(TAPS[index], x)
        return maps


def head(settings: DetectorSettings) -> RegionHead:
    return DenseHead(settings, 8 * settings.width, 64 * settings.width, aligned=False)


def from_timm(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """timm's VGG16 under the detector's names. It stores the dense layers as convolutions."""
    dense = {"pre_logits.fc1": "head.fc6", "pre_logits.fc2": "head.fc7"}
    renamed = {}
    for name, tensor in weights.items():
        layer, _, kind = name.rpartition(".")
        if layer in dense:
            renamed[f"{dense[layer]}.{kind}"] = tensor.flatten(1) if kind == "weight" else tensor
        else:
            renamed[f"backbone.{name}"] = tensor
    return renamed
