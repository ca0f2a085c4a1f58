"""Domain classifiers on maps and on regions, kept consistent: DA-Faster (Chen et al., CVPR 2018)."""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from daod.detector.heads.dense import DenseHead
from daod.detector.layers import init_normal
from daod.detector.outputs import Outputs
from daod.detector.padding import spatial_mean
from daod.detector.structures import masked_mean
from daod.errors import DaodError
from daod.techniques.adversarial import domain_log_loss
from daod.training.stage import Context, Step, Technique, TechniqueSettings

IMAGE_WIDTH = 512
INSTANCE_WIDTH = 1024


@dataclass(frozen=True, kw_only=True)
class ImageAndInstance(TechniqueSettings):
    """A classifier on each level tells the domain of every cell, and another tells that of every region.

    Both sit behind gradient reversal. A third term asks each region's verdict to agree with its image's.
    """

    key = "image_and_instance"
    cost = 0.45

    image_weight: NonNegativeFloat = 1.0
    instance_weight: NonNegativeFloat = 0.1
    consistency_weight: NonNegativeFloat = 0.1
    image_reversal: NonNegativeFloat = 0.1
    """The share of the image classifiers' gradient that reaches the detector."""
    instance_reversal: NonNegativeFloat = 0.1
    """The same for the region classifier."""
    consistency_gradient: NonNegativeFloat = 1.0
    """The consistency's gradient reaches the detector unreversed, at this multiple of those two shares."""

    def build(self, context: Context) -> Technique:
        return ImageAndInstanceAlignment(context, self)


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """The values of `x`, through which the backward pass multiplies the gradient by `factor`."""
    constant = x.detach()
    return constant + factor * (x - constant)


def _image_classifier(channels: int) -> nn.Sequential:
    hidden = nn.Conv2d(channels, IMAGE_WIDTH, 1)
    output = nn.Conv2d(IMAGE_WIDTH, 1, 1)
    init_normal(hidden, 0.001)
    init_normal(output, 0.001)
    return nn.Sequential(hidden, nn.ReLU(), output)


def _instance_classifier(features: int) -> nn.Sequential:
    first = nn.Linear(features, INSTANCE_WIDTH)
    second = nn.Linear(INSTANCE_WIDTH, INSTANCE_WIDTH)
    output = nn.Linear(INSTANCE_WIDTH, 1)
    init_normal(first, 0.01)
    init_normal(second, 0.01)
    init_normal(output, 0.05)
    return nn.Sequential(first, nn.ReLU(), nn.Dropout(), second, nn.ReLU(), nn.Dropout(), output)


class ImageAndInstanceAlignment(Technique):
    """See `ImageAndInstance`."""

    def __init__(self, context: Context, settings: ImageAndInstance) -> None:
        super().__init__(context)
        self.settings = settings
        backbone, head = context.detector.backbone, context.detector.head
        if not isinstance(head, DenseHead):
            raise DaodError(f"{settings.key}: needs a region head of dense layers, which DA-Pro's detector lacks")
        self.image_classifiers = nn.ModuleList(_image_classifier(backbone.channels[name]) for name in backbone.levels)
        self.instance_classifier = _instance_classifier(head.fc7.out_features)

    def _image_logits(self, outputs: Outputs, gradient: float) -> list[Tensor]:
        """`[B, 1, h, w]` for each level."""
        pairs = zip(self.image_classifiers, outputs.levels, strict=True)
        return [classifier(scale_gradient(level, gradient)).float() for classifier, level in pairs]

    def _instance_logits(self, embeddings: Tensor, gradient: float) -> Tensor:
        """`[B, R]`."""
        return self.instance_classifier(scale_gradient(embeddings, gradient)).float()[..., 0]

    def _image_loss(self, outputs: Outputs, label: int) -> Tensor:
        """Every image and every level counts alike, whatever its size."""
        levels = self._image_logits(outputs, -self.settings.image_reversal)
        means = [spatial_mean(domain_log_loss(logits, label), outputs.padding.mask(logits)) for logits in levels]
        return torch.stack(means).mean()

    def _consistency_loss(self, outputs: Outputs, embeddings: Tensor, valid: Tensor) -> Tensor:
        """The distance from each region's probability to its image's mean probability, averaged over the levels."""
        settings = self.settings
        levels = self._image_logits(outputs, settings.consistency_gradient * settings.image_reversal)
        means = [spatial_mean(logits.sigmoid(), outputs.padding.mask(logits)) for logits in levels]
        of_images = torch.stack(means).flatten(2)  # [levels, B, 1]
        of_regions = self._instance_logits(embeddings, settings.consistency_gradient * settings.instance_reversal)
        return masked_mean((of_images - of_regions.sigmoid()).abs().mean(0), valid)

    def _domain_losses(self, outputs: Outputs, label: int) -> dict[str, Tensor]:
        """The regions are each image's best proposals, as many as the region head trains on."""
        detector, settings = self.context.detector, self.settings
        count = detector.settings.head.samples
        embeddings = detector.embed(outputs, outputs.proposals.boxes[:, :count])
        valid = outputs.proposals.valid[:, :count]
        instance_logits = self._instance_logits(embeddings, -settings.instance_reversal)
        return {
            "image": settings.image_weight * self._image_loss(outputs, label),
            "instance": settings.instance_weight * masked_mean(domain_log_loss(instance_logits, label), valid),
            "consistency": settings.consistency_weight * self._consistency_loss(outputs, embeddings, valid),
        }

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Each term is the mean over both domains."""
        source = self._domain_losses(step.source, 0)
        target = self._domain_losses(step.target, 1)
        return {f"domain_{name}": (source[name] + target[name]) / 2 for name in source}
