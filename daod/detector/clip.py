"""CLIP's ResNet-50 as a backbone and a region head that classifies by text embeddings: DA-Pro's detector."""

import re
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.conv import Conv, normal_
from daod.detector.parts import Backbone, Maps, RegionHead, Restyle, unchanged
from daod.detector.settings import DetectorSettings
from daod_kernels import Backend, PromptTerms, prompt_logits, prompt_loss, roi_align

STRIDE = 16
BINS = 14
NORM_EPSILON = 1e-5
SOURCE_HEAD_ALONE = PromptTerms(1, 0, 0, 0, 0, 0, 0, 0)


def embedding_width(width: int) -> int:
    return 16 * width


class Bottleneck(nn.Module):
    """Downsamples by average pooling. Every batch norm is frozen, and part of the convolution before it."""

    def __init__(self, inputs: int, planes: int, stride: int) -> None:
        super().__init__()
        self.conv1 = Conv(inputs, planes, 1, frozen_norm=True)
        self.conv2 = Conv(planes, planes, 3, frozen_norm=True)
        self.conv3 = Conv(planes, 4 * planes, 1, frozen_norm=True)
        self.downsample = Conv(inputs, 4 * planes, 1, frozen_norm=True) if inputs != 4 * planes else nn.Identity()
        self.pool = nn.AvgPool2d(stride) if stride > 1 else nn.Identity()

    def finish(self, reduced: Tensor, shortcut: Tensor) -> Tensor:
        return (self.conv3(self.pool(self.conv2(reduced.relu()).relu_())) + shortcut).relu_()

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.conv1(x), self.downsample(self.pool(x)))


def _layer(inputs: int, planes: int, blocks: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        Bottleneck(inputs, planes, stride), *(Bottleneck(4 * planes, planes, 1) for _ in range(blocks - 1))
    )


class ClipBackbone(Backbone):
    mean, std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

    def __init__(self, settings: DetectorSettings) -> None:
        super().__init__()
        width = settings.width
        self.conv1 = Conv(3, width // 2, 3, 2, frozen_norm=True)
        self.conv2 = Conv(width // 2, width // 2, 3, frozen_norm=True)
        self.conv3 = Conv(width // 2, width, 3, frozen_norm=True)
        self.layer1 = _layer(width, width, 3, 1)
        self.layer2 = _layer(4 * width, 2 * width, 4, 2)
        self.layer3 = _layer(8 * width, 4 * width, 6, 2)
        self.channels = {"top": 16 * width}

    def forward(self, x: Tensor, restyle: Restyle = unchanged) -> Maps:
        for conv in (self.conv1, self.conv2, self.conv3):
            x = conv(x).relu_()
        return {"top": restyle("top", self.layer3(self.layer2(self.layer1(F.avg_pool2d(x, 2)))))}


class AttentionPool(nn.Module):
    """CLIP's attention pool, of which only the mean token's output is used.

    With one query, the key projection folds into it (its bias shifts all scores alike, and drops out), and the value
    projection moves behind the weighted sum. Neither then runs on the 50 tokens.
    """

    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        self.heads = channels // 64
        self.positional_embedding = nn.Parameter(torch.randn((BINS // 2) ** 2 + 1, channels) / channels**0.5)
        self.q_proj, self.v_proj = nn.Linear(channels, channels), nn.Linear(channels, channels)
        self.k_proj, self.c_proj = nn.Linear(channels, channels, bias=False), nn.Linear(channels, outputs)

    def forward(self, x: Tensor) -> Tensor:
        positions = x.flatten(2).mT
        tokens = torch.cat([positions.mean(1, keepdim=True), positions], 1) + self.positional_embedding
        keys, values = (layer.weight.unflatten(0, (self.heads, -1)) for layer in (self.k_proj, self.v_proj))
        query = self.q_proj(tokens[:, 0]).unflatten(1, (self.heads, -1)) / keys.shape[1] ** 0.5
        attention = (torch.einsum("rhd,hdc->rhc", query, keys) @ tokens.mT).softmax(2)
        return self.c_proj(torch.einsum("rhc,hdc->rhd", attention @ tokens, values).flatten(1) + self.v_proj.bias)


class ClipHead(RegionHead):
    text: Tensor
    """`[classes + 1, D]`. The background's row is zero, and so is its logit."""

    def __init__(self, settings: DetectorSettings) -> None:
        super().__init__()
        width, classes = settings.width, len(settings.classes)
        self.layer4 = _layer(16 * width, 8 * width, 3, 2)
        self.attnpool = AttentionPool(32 * width, embedding_width(width))
        self.regressor = nn.Linear(embedding_width(width), 4)
        normal_(self.regressor, 0.001)
        self.register_buffer("text", torch.zeros(classes + 1, embedding_width(width)))

    def embed(self, levels: Sequence[Tensor], boxes: Sequence[Tensor], kernels: Backend) -> Tensor:
        def pool(feature_map: Tensor) -> Tensor:
            return roi_align(feature_map, boxes, BINS, 1 / STRIDE, aligned=True, backend=kernels)

        (top,), (first, *rest) = levels, self.layer4
        assert isinstance(first, Bottleneck)
        assert first.conv1.bias is not None
        # A 1×1 convolution commutes with RoIAlign, so it runs once on the map, not on every region.
        reduced = pool(first.conv1(top, bias=False)) + first.conv1.bias[:, None, None].to(top.dtype)
        x = first.finish(reduced, first.downsample(first.pool(pool(top))))
        for block in rest:
            x = block(x)
        return self.attnpool(x)

    def logits(self, embeddings: Tensor, kernels: Backend) -> Tensor:
        """DA-Pro's Eq. 1, before its softmax."""
        return prompt_logits(embeddings.float(), self.text[None], backend=kernels)[:, 0]

    def deltas(self, embeddings: Tensor) -> Tensor:
        return self.regressor(embeddings).float()[:, None].expand(-1, len(self.text) - 1, -1)

    def class_loss(self, embeddings: Tensor, labels: Tensor, kernels: Backend) -> Tensor:
        heads = self.text.expand(2, -1, -1)
        return prompt_loss(embeddings.float(), heads, labels, weights=SOURCE_HEAD_ALONE, backend=kernels)[0]


def from_open_clip(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """open_clip's image encoder under the detector's names, each batch norm as a scale and a bias."""
    visual = {name.removeprefix("visual."): tensor for name, tensor in weights.items() if name.startswith("visual.")}
    renamed = {}
    for name, tensor in visual.items():
        layer, _, kind = name.rpartition(".")
        part = "head" if layer.startswith(("layer4", "attnpool")) else "backbone"
        conv = f"{part}." + re.sub(r"downsample\.\d", "downsample", layer.replace("bn", "conv"))
        if not re.search(r"bn\d|downsample\.1", layer):
            renamed[f"{conv}.{kind}"] = tensor
        elif kind == "running_var" and all(
            f"{layer}.{other}" in visual for other in ("weight", "bias", "running_mean")
        ):
            scale = renamed[f"{conv}.scale"] = visual[f"{layer}.weight"] * (tensor.float() + NORM_EPSILON).rsqrt()
            renamed[f"{conv}.bias"] = visual[f"{layer}.bias"] - visual[f"{layer}.running_mean"] * scale
    return renamed
