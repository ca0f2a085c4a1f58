"""Domain discriminators behind gradient reversal: the Baseline of both papers."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from daod.detector.outputs import Depth, Outputs
from daod.detector.structures import masked_mean
from daod.errors import DaodError
from daod.runtime import cpu
from daod.techniques.discriminators import Design, discriminate, discriminator_network
from daod.training.stage import Context, Step, Technique, TechniqueSettings

LOG_LOSS_DESIGNS = ("image", "patch", "convolutional")


class Discriminator(NamedTuple):
    """One discriminator. The designs in `LOG_LOSS_DESIGNS` have a log loss, and the others a squared error."""

    map: str
    """The name of the backbone's map that it reads."""
    design: Design
    weight: NonNegativeFloat
    target_label: Literal[0, 1] = 1
    """The source's label is 0. RPA's released code gives 0 to both domains."""


@dataclass(frozen=True, kw_only=True)
class Adversarial(TechniqueSettings):
    """Each discriminator learns to tell the domains apart, and the backbone learns to make that hard."""

    key = "adversarial"
    source_depth = Depth.MAPS
    target_depth = Depth.MAPS

    discriminators: tuple[Discriminator, ...]
    weight: NonNegativeFloat = 1.0
    """λ1 of RPA's Eq. 3."""
    adam_lr: PositiveFloat | None = None
    """If given, the discriminators train with Adam at this rate, and otherwise with the stage's solver."""

    def build(self, context: Context) -> Technique:
        return AdversarialAlignment(context, self)


class ReverseGradient(torch.autograd.Function):
    """The identity, whose backward pass changes the gradient's sign."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return -grad


def domain_log_loss(logits: Tensor, label: int) -> Tensor:
    """Each logit's binary cross-entropy with the label of its domain."""
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label), reduction="none")


class AdversarialAlignment(Technique):
    """See `Adversarial`."""

    def __init__(self, context: Context, settings: Adversarial) -> None:
        super().__init__(context)
        self.settings = settings
        channels = context.detector.backbone.channels
        self.networks = nn.ModuleDict()
        for one in settings.discriminators:
            if one.map not in channels:
                raise DaodError(f"discriminators: the backbone has no map {one.map!r}; it has {', '.join(channels)}")
            if one.map in self.networks:
                raise DaodError(f"discriminators: two of them read the map {one.map!r}, and each needs its own")
            self.networks[one.map] = discriminator_network(one.design, channels[one.map])
        self.networks.to(memory_format=torch.channels_last)
        if context.detector.device.type == "cpu":
            cpu.use_faster_layers(self.networks)

    def optimizer(self) -> torch.optim.Optimizer | None:
        if self.settings.adam_lr is None:
            return super().optimizer()
        return torch.optim.Adam(self.parameters(), self.settings.adam_lr, fused=True)

    def log_loss(self, logits: Tensor, label: int) -> Tensor:
        """A subclass may weight it."""
        return domain_log_loss(logits, label)

    def _loss(self, discriminator: Discriminator, outputs: Outputs, label: int) -> Tensor:
        feature_map = outputs.maps[discriminator.map]
        network: Any = self.networks[discriminator.map]
        logits, mask = discriminate(network, ReverseGradient.apply(feature_map), outputs.padding.mask(feature_map))

        def mean(values: Tensor) -> Tensor:
            return values.mean() if mask is None else masked_mean(values, mask)

        if discriminator.design in LOG_LOSS_DESIGNS:
            return mean(self.log_loss(logits, label))
        if discriminator.design == "averaged":
            return (mean(logits.sigmoid()) - label).square()
        return mean((logits.sigmoid() - label).square())

    def losses(self, step: Step) -> dict[str, Tensor]:
        """RPA's Eq. 1."""
        losses = {}
        for one in self.settings.discriminators:
            weight = self.settings.weight * one.weight
            losses[f"adversarial_{one.map}_source"] = weight * self._loss(one, step.source, 0)
            losses[f"adversarial_{one.map}_target"] = weight * self._loss(one, step.target, one.target_label)
        return losses
